"""The 8-bit products, beside `torch._scaled_mm` at its default, accurate accumulation, and tilec's own bf16."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilec import kernels
from tilec.harness.bench import Case, Inputs, Peer
from tilec.kernels.benchmarks.gemm import GATED, GEMMA_3_27B
from tilec.kernels.reference import ACTIVATIONS


def gemma_layers() -> list[Case]:
    shapes = [(m, n, k) for m in (128, 2048, 8192) for n, k in GEMMA_3_27B]
    return [matmul_case(*shape, per_row) for per_row in (False, True) for shape in shapes]


def gated_decode() -> list[Case]:
    return [gated_case(m, k, i) for m in (1, 16) for k, i in GATED[-3:]]


def matmul_case(m: int, n: int, k: int, per_row: bool) -> Case:
    return Case(
        f"{m}x{n}x{k} per {'row' if per_row else 'tensor'}",
        partial(_inputs, m, n, k, per_row),
        partial(_matmul, kernels.scaled_matmul),
        (Peer("cuBLAS _scaled_mm", partial(_matmul, torch._scaled_mm)),),
        _product,
        moved=m * k + k * n + 2 * m * n,
        operations=m * n * k,  # the roofline is measured in 16 bits, at half the rate
    )


def gated_case(m: int, k: int, i: int) -> Case:
    peers = Peer("tilec bf16", _gated_in_bf16, 1), Peer("cuBLAS _scaled_mm + activation", _cublas_then_activation, 1)
    return Case(
        f"M={m} K={k} I={i}",
        partial(_inputs, m, 2 * i, k, True),
        _gated,
        peers,
        _gated_expected,
        moved=m * k + 2 * i * k + 2 * m * i,
        operations=2 * m * i * k,
    )


def _inputs(m: int, n: int, k: int, per_row: bool, device: torch.device) -> Inputs:
    x, weight = (torch.randn(rows, k, dtype=torch.bfloat16, device=device).to(torch.float8_e4m3fn) for rows in (m, n))
    x_scale, weight_scale = (torch.rand(shape if per_row else (), device=device) + 0.5 for shape in ((m, 1), (1, n)))
    return {"x": x, "weight": weight, "x_scale": x_scale, "weight_scale": weight_scale * k**-0.5}


def _product(inputs: Inputs) -> torch.Tensor:
    return (inputs["x"].float() @ inputs["weight"].float().T) * inputs["x_scale"] * inputs["weight_scale"]


def _matmul(function: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
    x, weight, *scales = inputs.values()
    return partial(function, x, weight.T, *scales, out_dtype=torch.bfloat16)


def _gated(inputs: Inputs) -> Callable[[], Any]:
    return partial(kernels.scaled_dual_gemm, *inputs.values())


def _gated_expected(inputs: Inputs) -> torch.Tensor:
    gate, up = _product(inputs).chunk(2, dim=-1)
    return ACTIVATIONS["silu"](gate) * up  # type: ignore[operator]


def _gated_in_bf16(inputs: Inputs) -> Callable[[], Any]:
    x, weight = inputs["x"].float() * inputs["x_scale"], inputs["weight"].float() * inputs["weight_scale"].T
    return partial(kernels.dual_gemm, x.bfloat16(), weight.bfloat16())


def _cublas_then_activation(inputs: Inputs) -> Callable[[], Any]:
    from tilec.kernels.benchmarks.activation import silu_and_multiply

    product = _matmul(torch._scaled_mm, inputs)
    return lambda: silu_and_multiply(product())
