"""The backward pass of Mamba-2's scan."""

from __future__ import annotations

from pathlib import Path

import torch

import tilec as tc
from tilec.kernels.gemm_gradients import unbroadcast

scan = tc.load(Path(__file__).with_name("mamba2.tile")).mamba2
_kernels = tc.load(Path(__file__).with_name("mamba2_backward.tile"))


def _backward(
    incoming: torch.Tensor | tuple[torch.Tensor | None, torch.Tensor | None],
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    span: int,
    D: torch.Tensor | None,
    D_channel: torch.Tensor | None,
    z: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    initial_states: torch.Tensor | None,
    seq_idx: torch.Tensor | None,
    softplus: bool,
    dt_min: float,
    dt_max: float,
) -> dict[str, torch.Tensor | None]:
    dy, dfinal = incoming if isinstance(incoming, tuple) else (incoming, None)
    dy = x.new_zeros(x.shape) if dy is None else unbroadcast(dy)
    shared = {"dt_bias": dt_bias, "initial_states": initial_states, "seq_idx": seq_idx}
    options = shared | {"softplus": softplus, "dt_min": dt_min, "dt_max": dt_max}
    dz = None
    if z is not None:
        ungated = scan(x, dt, A, B, C, span, D, D_channel, **options)
        dy, dz = _kernels.silu_gate_backward(dy, ungated, z)
    found = _kernels.mamba2_backward(dy, x, dt, A, B, C, D, D_channel, dfinal=dfinal, chunk=_chunk(x, B), **options)
    names = ("x", "dt", "A", "B", "C", "D", "D_channel", "dt_bias", "initial_states")
    return dict(zip(names, found, strict=True)) | {"z": dz}


def _chunk(x: torch.Tensor, B: torch.Tensor) -> int:
    """The longer chunk halves the stored states, if its tiles fit in shared memory."""
    return 128 if x.element_size() == 2 and x.shape[3] <= 64 and B.shape[3] <= 128 else 64


differentiable_scan = scan.with_backward(_backward)


def _packed_backward(
    dy: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor,
    dt_bias: torch.Tensor,
    cu_seqlens: torch.Tensor,
    dt_min: float,
    dt_max: float,
) -> dict[str, torch.Tensor | None]:
    tokens = torch.arange(x.shape[1], dtype=cu_seqlens.dtype, device=x.device)
    seq_idx = torch.searchsorted(cu_seqlens.contiguous(), tokens, right=True, out_int32=True)[None]
    found = _backward(dy, x, dt, A, B, C, 0, D, None, None, dt_bias, None, seq_idx, True, dt_min, dt_max)
    return {name: found[name] for name in ("x", "dt", "A", "B", "C", "D", "dt_bias")}


packed_scan = tc.load(Path(__file__).with_name("mamba2_packed.tile")).mamba2_packed.with_backward(_packed_backward)
