"""KDA's prefill at Kimi Linear's heads, beside fla-core's and cuDNN's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilec import kernels
from tilec.harness.bench import Case, Inputs, Peer
from tilec.kernels import reference

WIDTH = 128  # of keys and of values
_LEAST_GATE = -5.0  # cuDNN's kernel takes no stronger decay.


def cases() -> list[Case]:
    return [case(1, 8192), case(8, 2048)]


def options() -> list[Case]:
    return [case(32, 512), case(128, 128)]


def case(sequences: int, length: int, heads: int = 32) -> Case:
    tokens = sequences * length
    return Case(
        f"b={sequences} L={length} H={heads}",
        partial(_inputs, sequences, length, heads),
        _ours,
        (Peer("fla-core", _fla, compile_parts=4), Peer("cuDNN", _cudnn)),
        _expected,
        moved=heads * WIDTH * (12 * tokens + 8 * sequences * WIDTH),
        operations=6 * tokens * heads * WIDTH * WIDTH,
    )


def _inputs(sequences: int, length: int, heads: int, device: torch.device) -> Inputs:
    normal = partial(torch.randn, device=device)
    q, k, v = normal(3, sequences, length, heads, WIDTH, dtype=torch.bfloat16)
    rates = torch.logspace(-3, 0, heads, device=device)[:, None]
    return {
        "q": q,
        "k": k,
        "v": v,
        "g": _LEAST_GATE * rates * normal(q.shape).sigmoid(),
        "beta": normal(sequences, length, heads).sigmoid(),
        "initial_state": normal(sequences, heads, WIDTH, WIDTH),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "state_v_first": True,
    }


def _expected(inputs: Inputs) -> Any:
    return reference.chunk_kda(**inputs)


def _ours(inputs: Inputs) -> Callable[[], Any]:
    return partial(kernels.chunk_kda, **inputs)


def _fla(inputs: Inputs) -> Callable[[], Any]:
    from fla.ops.kda import chunk_kda

    return partial(chunk_kda, **inputs, safe_gate=True)


def _cudnn(inputs: Inputs) -> Callable[[], Any]:
    """With whole sequences. Its default cuts them and truncates each piece's history, which is not exact."""
    from cudnn.linear_attention.hopper import cuda_host

    sequences, length, heads, _ = inputs["v"].shape
    tensors = {name: inputs[name] for name in ("q", "k", "v", "g", "beta", "initial_state")}
    tensors["cu_seqlens"] = torch.arange(sequences + 1, dtype=torch.int32, device=inputs["v"].device) * length
    tensors |= {"o": torch.empty_like(inputs["v"]), "final_state": torch.empty_like(inputs["initial_state"])}

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        cuda_host.launch(
            **{name: each.data_ptr() for name, each in tensors.items()}, stream=torch.cuda.current_stream().cuda_stream,
            total_tokens=sequences * length, n_seqs=sequences, n_heads=heads, n_qk_heads=heads, scalar_gate=False,
            device=inputs["v"].device.index, pieces=1, flags=cuda_host.FLAG_L2NORM,
        )  # fmt: skip
        return tensors["o"], tensors["final_state"]

    return call
