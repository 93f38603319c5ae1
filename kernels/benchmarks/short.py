"""Kernels whose dots are short on both sides, which CuTe DSL gives to `mma.sync`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tilec.harness.bench import Case
from tilec.kernels.benchmarks.sources import HERE, peer, source_case

_FILE = HERE / "short.tile"
_CHUNK = 128


def cases() -> list[Case]:
    return [products(16), products(32), windows(16, 32), windows(32, 32), chunks()]


def products(size: int) -> Case:
    count = 2**26 // size**2
    sizes, bmm = {"B": count, "M": size, "N": size, "K": size}, peer("torch.bmm", _bmm)
    return source_case(_FILE, "small_products", sizes, _products, bmm, moved=6 * count * size**2)


def windows(tokens: int, width: int) -> Case:
    sizes, moved = {"B": 4096, "H": 8, "M": tokens, "D": width}, 8 * 4096 * 8 * tokens * width
    return source_case(_FILE, "window_attention", sizes, _attention, peer("SDPA", _sdpa), moved=moved)


def chunks() -> Case:
    sizes = {"B": 16, "H": 32, "T": 2048, "D": 64}
    return source_case(_FILE, "short_chunks", sizes, _linear_attention, moved=8 * 16 * 32 * 2048 * 64)


def _products(a: Tensor, b: Tensor) -> Tensor:
    return a.float() @ b.float()


def _bmm(a: Tensor, b: Tensor) -> Callable[[], Any]:
    return partial(torch.bmm, a, b)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.float()


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Any]:
    return partial(scaled_dot_product_attention, q, k, v)


def _linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    state, outs = q.new_zeros(*q.shape[:2], q.shape[3], q.shape[3], dtype=torch.float32), []
    for qs, ks, vs in zip(*(each.float().split(_CHUNK, dim=2) for each in (q, k, v))):
        outs.append(qs @ state + (qs @ ks.mT).tril() @ vs)
        state = state + ks.mT @ vs
    return torch.cat(outs, dim=2)
