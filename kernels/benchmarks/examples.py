"""The examples of quantised products, a mixture of experts, a paged cache and short streaming kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilec.harness.bench import Case, Inputs
from tilec.harness.example_cases import example_setup
from tilec.kernels.benchmarks import streaming
from tilec.kernels.benchmarks.sources import EXAMPLES, peer, source_case
from tilec.kernels.gemm import matmul

_QUANTISED, _STREAMING = EXAMPLES / "quantised.tile", EXAMPLES / "streaming.tile"
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_VALUES = {"w4a16": list(range(-8, 8)), "mxfp4": _E2M1}  # of each 4-bit code
_PAGE = 16


def quantised() -> list[Case]:
    return [*(four_bits(kernel, m, 14336, 4096) for kernel in _VALUES for m in (1, 16)), eight_bits(4096, 4096, 4096)]


def mixtures() -> list[Case]:
    return [mixture(4096, 32, 1024, 2048), mixture(4096, 128, 768, 2048)]


def memory_bound() -> list[Case]:
    return [
        paged_decode(32, 512),
        recurrence(8, 4096, 4096),
        rope(16384, 32),
        dropout(2**26),
        embedding_backward(16384, 4096, 32000),
    ]


# Quantised products


def four_bits(kernel: str, m: int, n: int, k: int) -> Case:
    """The weights count as half a byte each, and their scales as a thirty-second."""
    return source_case(
        _QUANTISED,
        kernel,
        {"M": m, "N": n, "K": k},
        partial(_four_bit_product, kernel),
        peer("tilec's bf16 matmul", partial(_widened_beforehand, kernel), compile_parts=1),
        moved=n * k * 33 // 64 + 2 * m * (n + k),
    )


def eight_bits(m: int, n: int, k: int) -> Case:
    sizes, moved = {"M": m, "N": n, "K": k}, (m + n) * k + 2 * m * n
    scaled = peer("_int_mm, and compiled scales", _int_mm_then_scales, compile_parts=1)
    return source_case(_QUANTISED, "w8a8", sizes, _eight_bit_product, scaled, moved=moved, operations=m * n * k)


def _dequantised(kernel: str, w: Tensor, scales: Tensor) -> Tensor:
    values = torch.tensor(_VALUES[kernel], device=w.device)[torch.stack([w & 15, w >> 4], dim=-1).int()]
    return (values.view(*scales.shape, -1) * scales.float()[..., None]).flatten(1)


def _four_bit_product(kernel: str, a: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    return a.float() @ _dequantised(kernel, w, scales).T


def _widened_beforehand(kernel: str, a: Tensor, w: Tensor, scales: Tensor) -> Callable[[], Any]:
    return partial(matmul, a, _dequantised(kernel, w, scales).to(a.dtype).T)


def _scaled(product: Tensor, a_scales: Tensor, w_scales: Tensor) -> Tensor:
    return (product * a_scales[:, None] * w_scales).bfloat16()


def _eight_bit_product(a: Tensor, w: Tensor, a_scales: Tensor, w_scales: Tensor) -> Tensor:
    return (a.float() * a_scales[:, None]) @ (w.float() * w_scales[:, None]).T


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)


def _int_mm_then_scales(a: Tensor, w: Tensor, a_scales: Tensor, w_scales: Tensor) -> Callable[[], Any]:
    return lambda: _compiled(_scaled)(torch._int_mm(a, w.T), a_scales, w_scales)


# A mixture of experts


def mixture(tokens: int, experts: int, i: int, k: int, top: int = 4) -> Case:
    case = source_case(
        EXAMPLES / "moe.tile",
        "moe",
        {"Tokens": tokens, "E": experts, "I": i, "K": k},
        _mixed,
        peer("torch.compile with _grouped_mm", _compiled_mixture, compile_parts=1),
        moved=6 * (experts * i * k + tokens * k),
        operations=6 * tokens * top * i * k,
    )
    return replace(case, make=partial(_with_skewed_routing, case.make))


def _with_skewed_routing(make: Callable[[torch.device], Inputs], device: torch.device) -> Inputs:
    """An expert's odds fall with its rank, by Zipf's law."""
    inputs = make(device)
    inputs["logits"] -= torch.randperm(inputs["logits"].shape[1]).add(1).log().to(device)
    return inputs


def _mixed(x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor, top: int) -> Tensor:
    best, experts = logits.topk(top)
    out, weights = torch.zeros_like(x, dtype=torch.float32), best.softmax(dim=1)
    for expert in range(len(down)):
        tokens, ranks = (experts == expert).nonzero().unbind(1)
        gate, up = (x[tokens].float() @ gate_up[expert].float().T).chunk(2, dim=1)
        out[tokens] += (functional.silu(gate) * up) @ down[expert].float().T * weights[tokens, ranks, None]
    return out


def _grouped_mixture(x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor, top: int) -> Tensor:
    best, experts = logits.topk(top)
    ordered, order = experts.flatten().sort()
    ends = torch.searchsorted(ordered, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // top], gate_up.mT, offs=ends).chunk(2, dim=1)
    results = torch._grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (results[places.view(-1, top)] * best.softmax(dim=1)[..., None]).sum(1)


def _compiled_mixture(**inputs: Any) -> Callable[[], Any]:
    return partial(_compiled(_grouped_mixture), **inputs)


# Kernels that memory bounds


def paged_decode(batch: int, pages: int) -> Case:
    lengths = streaming.spread_lengths(batch, pages * _PAGE)
    sizes, moved = {"B": batch, "MaxPages": pages}, 4 * sum(lengths) * 8 * 128
    case = source_case(EXAMPLES / "paged_decode.tile", "paged_decode", sizes, _paged_attention, moved=moved)
    return replace(case, make=partial(streaming.with_own_pages, case.make, lengths, name="lengths"))


def recurrence(batch: int, tokens: int, channels: int) -> Case:
    sizes = {"B": batch, "T": tokens, "C": channels}
    return source_case(_STREAMING, "recurrence", sizes, streaming.scanned, moved=6 * batch * tokens * channels)


def rope(tokens: int, heads: int) -> Case:
    return source_case(_STREAMING, "rope", {"T": tokens, "H": heads}, _rotated, moved=4 * tokens * (heads + 1) * 128)


def dropout(elements: int) -> Case:
    return source_case(_STREAMING, "dropout", {"T": elements}, _dropped, moved=4 * elements)


def embedding_backward(tokens: int, channels: int, vocabulary: int) -> Case:
    case = source_case(
        _STREAMING,
        "embedding_backward",
        {"T": tokens, "C": channels, "Vocabulary": vocabulary},
        _accumulated,
        peer("index_add_", _index_add),
        moved=10 * tokens * channels,
    )
    return replace(case, ours=partial(example_setup, _STREAMING, "embedding_backward", ["into"]))


def _paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor, scale: float, splits: int | None
) -> Tensor:
    return streaming.paged_attention(q, keys.flatten(0, 1), values.flatten(0, 1), table, lengths, scale, splits)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin)[:, None]).flatten(-2)


def _dropped(x: Tensor, p: float, seed: int) -> Tensor:
    """Philox2x32-10, for a seed and indices of 32 bits."""
    low = torch.arange(-(-len(x) // 2), device=x.device)
    high = torch.zeros_like(low)
    for step in range(10):
        product = low * 0xD256D193
        low, high = (product >> 32 ^ high ^ seed + step * 0x9E3779B9) % 2**32, product
    words = torch.stack([low, high % 2**32], dim=1).flatten()[: len(x)]
    return torch.where((words >> 8) / 2**24 >= p, x.float() / (1 - p), 0)


def _accumulated(grad: Tensor, ids: Tensor, into: Tensor) -> Tensor:
    return into.double().index_add(0, ids, grad.double())


def _index_add(grad: Tensor, ids: Tensor, into: Tensor) -> Callable[[], Any]:
    """It takes only the gradient's own dtype, and the conversion is not timed."""
    return partial(into.index_add_, 0, ids, grad.float())
