"""Kernels that memory bounds. Their yardstick is the bandwidth that is measured in the same run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tilec.harness.bench import Case, Inputs
from tilec.kernels.benchmarks.sources import EVERYDAY, source_case

_PAGE = 16
_LATENT_PAGE = 64
_LATENT = 512  # channels of a latent cache, which are its values
_LATENT_KEY = 576  # those, and the channels that carry the position


def cases() -> list[Case]:
    return [convolution(16384, 6144), rope(16384, 40), paged_decode(32, 512)]


def recurrences() -> list[Case]:
    return [linear_scan(4, 4096, 4096)]


def convolution(tokens: int, channels: int) -> Case:
    sizes = {"T": tokens, "C": channels}
    return source_case(EVERYDAY, "conv1d_seqidx", sizes, _convolved, moved=4 * tokens * channels)


def rope(tokens: int, heads: int) -> Case:
    """Only x and the result count, since tokens can share their rows of the tables."""
    return source_case(EVERYDAY, "rope", {"T": tokens, "H": heads}, _rotated, moved=4 * tokens * heads * 128)


def linear_scan(batch: int, tokens: int, channels: int) -> Case:
    sizes = {"B": batch, "T": tokens, "C": channels}
    return source_case(EVERYDAY, "linear_scan", sizes, scanned, moved=6 * batch * tokens * channels)


def paged_decode(batch: int, pages: int) -> Case:
    lengths = spread_lengths(batch, pages * _PAGE)
    sizes = {"B": batch, "MaxPages": pages}
    case = source_case(EVERYDAY, "paged_decode", sizes, paged_attention, moved=4 * sum(lengths) * 8 * 128)
    return replace(case, make=partial(with_own_pages, case.make, lengths))


def mla_decode(batch: int, heads: int, pages: int) -> Case:
    lengths = spread_lengths(batch, pages * _LATENT_PAGE)
    case = source_case(
        EVERYDAY,
        "mla_decode",
        {"B": batch, "H": heads, "MaxPages": pages},
        _latent_attention,
        moved=2 * sum(lengths) * _LATENT_KEY,
        operations=2 * heads * sum(lengths) * (_LATENT_KEY + _LATENT),
    )
    return replace(case, make=partial(with_own_pages, case.make, lengths))


def spread_lengths(batch: int, longest: int) -> list[int]:
    """They are spread evenly from half of the longest, so that the bytes to be read are known."""
    return torch.linspace(longest // 2, longest - 1, batch).int().tolist()


def with_own_pages(
    make: Callable[[torch.device], Inputs], lengths: list[int], device: torch.device, name: str = "lens"
) -> Inputs:
    """No two sequences share a page, which the second would find in the L2."""
    inputs = make(device)
    table = inputs["table"]
    table.copy_(torch.randperm(table.numel()).view(table.shape))
    inputs[name].copy_(torch.tensor(lengths)[torch.randperm(len(lengths))])
    return inputs


def _convolved(x: Tensor, w: Tensor, bias: Tensor, seq: Tensor) -> Tensor:
    out = bias.float() + x.float() * w[:, -1]
    for lag in range(1, w.shape[1]):
        same = seq[:-lag] == seq[lag:]
        out[lag:] += x[:-lag].float() * same[:, None] * w[:, -1 - lag]
    return functional.silu(out)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, pos: Tensor) -> Tensor:
    rotated = torch.complex(*x.float().chunk(2, dim=-1)) * torch.complex(cos[pos], sin[pos])[:, None]
    return torch.cat([rotated.real, rotated.imag], dim=-1)


def scanned(a: Tensor, x: Tensor) -> Tensor:
    out = x.float()
    for t in range(1, x.shape[1]):
        out[:, t].addcmul_(a[:, t], out[:, t - 1])
    return out


def paged_attention(
    q: Tensor, kc: Tensor, vc: Tensor, table: Tensor, lens: Tensor, scale: float, splits: int | None
) -> Tensor:
    outs = []
    for queries, pages, length in zip(q.float(), table, lens.tolist()):
        keys, values = (cache.unflatten(0, (-1, _PAGE))[pages].flatten(0, 1)[:length].float() for cache in (kc, vc))
        grouped = queries.unflatten(0, (kc.shape[1], -1))
        weights = (grouped @ keys.permute(1, 2, 0) * scale).softmax(dim=-1)
        outs.append((weights @ values.transpose(0, 1)).flatten(0, 1))
    return torch.stack(outs)


def _latent_attention(q: Tensor, cache: Tensor, table: Tensor, lens: Tensor, scale: float) -> Tensor:
    outs = []
    for queries, pages, length in zip(q.float(), table, lens.tolist()):
        keys = cache[pages].flatten(0, 1)[:length].float()
        outs.append((queries @ keys.T * scale).softmax(dim=-1) @ keys[:, :_LATENT])
    return torch.stack(outs)
