"""The causal attention of `examples/`, beside torch's SDPA backends. No part of the compiler was written for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tilec as tc
from tilec.harness.bench import Case, Inputs, Peer

_SOURCE = Path(__file__).resolve().parents[2] / "examples" / "flash_attention.tile"


def causal() -> list[Case]:
    return [case(2, 16, 8192, 128), case(8, 16, 2048, 128), case(2, 32, 8192, 64)]


def case(batch: int, heads: int, length: int, width: int) -> Case:
    return Case(
        f"b={batch} H={heads} L={length} D={width}",
        partial(_inputs, (batch, heads, length, width)),
        _ours,
        (Peer("SDPA cuDNN", partial(_sdpa, "CUDNN_ATTENTION")), Peer("SDPA flash", partial(_sdpa, "FLASH_ATTENTION"))),
        _expected,
        moved=8 * batch * heads * length * width,
        operations=2 * batch * heads * length * length * width,
    )


def _inputs(shape: tuple[int, ...], device: torch.device) -> Inputs:
    return {name: torch.randn(shape, dtype=torch.bfloat16, device=device) for name in "qkv"}


def _expected(inputs: Inputs) -> torch.Tensor:
    return scaled_dot_product_attention(inputs["q"].float(), inputs["k"].float(), inputs["v"].float(), is_causal=True)


@cache
def _kernel() -> tc.Kernel:
    if not _SOURCE.exists():
        raise tc.TilecError("this workload needs examples/, which a checkout has and a wheel does not")
    return tc.load(_SOURCE).flash_attention


def _ours(inputs: Inputs) -> Callable[[], Any]:
    return partial(_kernel(), *inputs.values(), inputs["q"].shape[-1] ** -0.5)


def _sdpa(backend: str, inputs: Inputs) -> Callable[[], Any]:
    def call() -> torch.Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return scaled_dot_product_attention(inputs["q"], inputs["k"], inputs["v"], is_causal=True)

    return call
