"""Causal attention, written in two ways, beside FlashAttention-4 and torch's SDPA backends."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilec.harness.bench import Case, Inputs, Peer
from tilec.harness.example_cases import example_setup
from tilec.kernels.benchmarks.sources import EXAMPLES, HERE

TWO_LOOPS = (EXAMPLES / "flash_attention.tile", "flash_attention")
ONE_LOOP = (HERE / "attention.tile", "attention")

_TOKENS = 16384
_MODEL_WIDTH = 2048


def causal() -> list[Case]:
    return [case(2, 16, 8192, 128), case(8, 16, 2048, 128), case(2, 32, 8192, 64)]


def one_loop() -> list[Case]:
    shapes = product((64, 128, 256), (2048, 4096, 8192, 16384))
    return [case(_TOKENS // length, _MODEL_WIDTH // width, length, width, ONE_LOOP) for width, length in shapes]


def case(batch: int, heads: int, length: int, width: int, kernel: tuple[Path, str] = TWO_LOOPS) -> Case:
    peers = (
        Peer("FlashAttention-4", _flash_attention_4),
        Peer("SDPA cuDNN", partial(_sdpa, "CUDNN_ATTENTION")),
        Peer("SDPA flash", partial(_sdpa, "FLASH_ATTENTION")),
    )
    return Case(
        f"b={batch} H={heads} L={length} D={width}",
        partial(_inputs, (batch, heads, length, width)),
        partial(_ours, *kernel),
        peers,
        _expected,
        moved=8 * batch * heads * length * width,
        operations=2 * batch * heads * length * length * width,
    )


def _inputs(shape: tuple[int, ...], device: torch.device) -> Inputs:
    return {name: torch.randn(shape, dtype=torch.bfloat16, device=device) for name in "qkv"}


def _expected(inputs: Inputs) -> torch.Tensor:
    return scaled_dot_product_attention(inputs["q"].float(), inputs["k"].float(), inputs["v"].float(), is_causal=True)


def _ours(source: Path, kernel: str, inputs: Inputs) -> Callable[[], Any]:
    return example_setup(source, kernel, [], inputs | {"scale": inputs["q"].shape[-1] ** -0.5})


def _flash_attention_4(inputs: Inputs) -> Callable[[], Any]:
    """It takes the heads after the tokens, so it is given views."""
    from flash_attn.cute import flash_attn_func

    views = [inputs[name].transpose(1, 2) for name in "qkv"]

    def call() -> torch.Tensor:
        out, _ = flash_attn_func(*views, causal=True)
        return out.transpose(1, 2)  # type: ignore[no-any-return]

    return call


def _sdpa(backend: str, inputs: Inputs) -> Callable[[], Any]:
    def call() -> torch.Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return scaled_dot_product_attention(inputs["q"], inputs["k"], inputs["v"], is_causal=True)

    return call
