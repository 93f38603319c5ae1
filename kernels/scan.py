"""Mamba-2's chunk scan."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import torch

import tilec as tc
from tilec.kernels.scan_gradients import differentiable_scan, scan

_STATE_BYTES = 65536  # in x's dtype, that fit in shared memory beside a chunk
_GRAIN = 128  # segments are multiples of this, so that only the last has a short chunk
_RESIDENT = 2  # blocks on one multiprocessor
# Costs, in the time that one block takes to scan one token.
_ALONE_COST = 0.7  # of a token, to a block that has its multiprocessor to itself
_SUMMARY_COST = 0.5  # of a token in the first grid, which makes no output
_LAUNCH_COST = 200
_FOLD_COST = 20  # of each earlier segment


def mamba_chunk_scan_combined(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    chunk_size: int,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """The scan, with mamba-ssm's arguments. `chunk_size` changes nothing: the schedule picks the chunk.

    Returns `y`, followed by the final states (f32) and the state at the end of each sequence of
    `cu_seqlens` (in `C`'s dtype) if they are asked for. With the latter it has no gradients.
    """
    if x.ndim != 4 or B.ndim != 4:
        shapes = f"{list(x.shape)} and {list(B.shape)}"
        raise tc.ArgumentError(f"x must be [batch, length, heads, P] and B [batch, length, groups, N], not {shapes}")
    batch, length, heads, _ = x.shape
    if not return_varlen_states:
        cu_seqlens = None
    elif cu_seqlens is None or cu_seqlens.numel() == 0:
        raise tc.ArgumentError("return_varlen_states needs cu_seqlens, with at least one entry")
    per_head, per_channel = (D, None) if D is None or D.ndim == 1 else (None, D)
    span = (_traced_segment_length if torch.compiler.is_compiling() else segment_length)(
        batch * heads, length, x.device
    )

    def run(x: torch.Tensor, skip: torch.Tensor | None, z: torch.Tensor | None, states: torch.Tensor | None) -> Any:
        return (scan if return_varlen_states else differentiable_scan)(
            x, dt, A, B, C, span, per_head, skip, z, dt_bias, states, seq_idx, cu_seqlens,
            bool(return_final_states), bool(dt_softplus), *dt_limit,
        )  # fmt: skip

    if x.shape[3] * B.shape[3] * x.element_size() <= _STATE_BYTES:
        return run(x, per_channel, z, initial_states)
    # A head's channels are independent, so a state that is too large for the chip is scanned in halves.
    parts = (_halves(x, -1), _halves(per_channel, -1), _halves(z, -1), _halves(initial_states, -2))
    first, second = (run(*half) for half in zip(*parts))
    if not isinstance(first, tuple):
        return torch.cat([first, second], -1)
    return tuple(torch.cat(pair, -2 if position else -1) for position, pair in enumerate(zip(first, second)))


def _halves(tensor: torch.Tensor | None, dim: int) -> Any:
    return (None, None) if tensor is None else tensor.tensor_split(2, dim)


@lru_cache(maxsize=4096)
def segment_length(scans: int, length: int, device: torch.device) -> int:
    """How many tokens one block scans. Cutting fills an idle GPU, at the price of reading x and B twice."""
    wave = _wave(device)

    def rounds(blocks: int) -> float:
        whole, rest = divmod(blocks, wave)
        return whole + (0 if not rest else _ALONE_COST if rest <= wave // _RESIDENT else 1)

    def cost(span: int) -> float:
        segments = math.ceil(length / span)
        scan = rounds(scans * segments) * (span + _FOLD_COST * (segments - 1))
        summaries = rounds(scans * (segments - 1)) * span * _SUMMARY_COST
        return scan + summaries + _LAUNCH_COST * (segments > 1)

    grains = max(math.ceil(length / _GRAIN), 1)
    return min((math.ceil(grains / parts) * _GRAIN for parts in range(1, min(grains, wave) + 1)), key=cost)


def _traced_segment_length(scans: int, length: int, device: torch.device) -> int:
    """A search would tie torch.compile's graph to these sizes, so this only fills one wave."""
    grains = torch.sym_max((length + _GRAIN - 1) // _GRAIN, 1)
    parts = torch.sym_max(torch.sym_min(_wave(device) // torch.sym_max(scans, 1), grains // 4), 1)
    return (grains + parts - 1) // parts * _GRAIN


def _wave(device: torch.device) -> int:
    return _RESIDENT * (torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1)
