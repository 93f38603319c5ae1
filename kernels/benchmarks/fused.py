"""Products with other work inside them, each beside what a torch user would call."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tilec.harness.bench import Case
from tilec.kernels.benchmarks import streaming
from tilec.kernels.benchmarks.sources import EVERYDAY, peer, source_case

_BLOCK = 128  # elements along an axis that share a scale
_HEAD = 128


def cases() -> list[Case]:
    return [block_scaled(4096, 7168, 4096), cross_entropy(4096, 4096, 128256)]


def others() -> list[Case]:
    return [four_bits(16, 14336, 4096), eight_bits(4096, 4096, 4096), kda(8192, 32), streaming.mla_decode(64, 128, 64)]


def block_scaled(m: int, n: int, k: int) -> Case:
    return source_case(
        EVERYDAY,
        "fp8_block_gemm",
        {"M": m, "N": n, "K": k},
        _block_scaled_product,
        peer("cuBLAS _scaled_mm", _scaled_mm),
        moved=m * k + n * k + 2 * m * n,
        operations=m * n * k,  # the roofline is measured in 16 bits, at half the rate
    )


def cross_entropy(m: int, k: int, vocabulary: int) -> Case:
    return source_case(
        EVERYDAY,
        "linear_ce",
        {"M": m, "K": k, "V": vocabulary},
        _exact_losses,
        peer("torch.compile", _compiled_losses, compile_parts=1),
        moved=2 * (m + vocabulary) * k,
        operations=2 * m * k * vocabulary,
    )


def four_bits(m: int, n: int, k: int) -> Case:
    return source_case(
        EVERYDAY,
        "w4a16_gemm",
        {"M": m, "N": n, "K": k},
        _four_bit_product,
        peer("cuBLAS, bf16 weights", _with_wide_weights),
        moved=2 * m * (k + n) + k * n // 2 + 2 * (k // _BLOCK) * n,
        operations=2 * m * n * k,
    )


def eight_bits(m: int, n: int, k: int) -> Case:
    return source_case(
        EVERYDAY,
        "int8_gemm",
        {"M": m, "N": n, "KP": k // 4},
        _eight_bit_product,
        peer("torch.compile", _compiled_int_mm, compile_parts=1),
        moved=m * k + n * k + 2 * m * n,
        operations=2 * m * n * k,  # the kernel multiplies in 16 bits
    )


def kda(tokens: int, heads: int) -> Case:
    return source_case(
        EVERYDAY,
        "kda_chunk",
        {"T": tokens, "H": heads},
        _kda_recurrence,
        peer("fla-core", _fla, compile_parts=4),
        moved=12 * tokens * heads * _HEAD,
        operations=6 * tokens * heads * _HEAD * _HEAD,
    )


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def _block_scaled_product(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor) -> Tensor:
    a_scales = sa.repeat_interleave(_BLOCK, dim=1)
    b_scales = sb.repeat_interleave(_BLOCK, dim=0).repeat_interleave(_BLOCK, dim=1)
    return (a.float() * a_scales) @ (b.float() * b_scales).T


def _scaled_mm(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor) -> Callable[[], Any]:
    """cuBLAS wants the scales of `a` by columns. They are reordered outside the timing."""
    return partial(torch._scaled_mm, a, b.T, sa.T.contiguous().T, sb.T, out_dtype=torch.bfloat16)


def _losses(x: Tensor, w: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    logits = (x @ w.T).float()
    lse = logits.logsumexp(dim=1)
    return lse - logits.gather(1, target[:, None])[:, 0], lse


def _exact_losses(x: Tensor, w: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    return _losses(x.float(), w.float(), target)


def _compiled_losses(x: Tensor, w: Tensor, target: Tensor) -> Callable[[], Any]:
    return partial(_compiled(_losses), x, w, target)


def _unpacked(w: Tensor, scales: Tensor) -> Tensor:
    nibbles = torch.stack([(w >> shift) & 15 for shift in range(0, 32, 4)], dim=1).flatten(0, 1)
    return (nibbles - 8) * scales.float().repeat_interleave(_BLOCK, dim=0)


def _four_bit_product(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    return x.float() @ _unpacked(w, scales)


def _with_wide_weights(x: Tensor, w: Tensor, scales: Tensor) -> Callable[[], Any]:
    return partial(torch.matmul, x, _unpacked(w, scales).to(x.dtype))


def _eight_bit_product(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor) -> Tensor:
    return a.view(torch.int8).float() @ b.view(torch.int8).float().T * sa[:, None] * sb


def _scaled_int_mm(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor) -> Tensor:
    return (torch._int_mm(a, b.T) * sa[:, None] * sb).bfloat16()


def _compiled_int_mm(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor) -> Callable[[], Any]:
    return partial(_compiled(_scaled_int_mm), a.view(torch.int8), b.view(torch.int8), sa, sb)


def _kda_recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """In f32, a token at a time. Each token's vectors are rows."""
    state = q.new_zeros(len(q), *q.shape[2:], v.shape[3], dtype=torch.float32)
    rows = (each.float()[..., None, :].unbind(1) for each in (q, k, v, g.exp(), beta[..., None]))
    outs = []
    for query, key, value, decay, strength in zip(*rows):
        state *= decay.mT
        state.addcmul_(key.mT, strength * (value - key @ state))
        outs.append(query @ state)
    return torch.stack(outs, dim=1).squeeze(3) * scale, state


def _fla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float) -> Callable[[], Any]:
    from fla.ops.kda import chunk_kda

    return partial(chunk_kda, q, k, v, g, beta, scale=scale, output_final_state=True)
