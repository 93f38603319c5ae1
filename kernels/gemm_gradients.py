"""The product kernels, with their backward passes."""

from __future__ import annotations

from pathlib import Path

import torch

import tilec as tc

_products = tc.load(Path(__file__).with_name("matmul.tile"))
_gated = tc.load(Path(__file__).with_name("dual_gemm.tile")).dual_gemm
_gated_apart = tc.load(Path(__file__).with_name("dual_gemm_apart.tile")).dual_gemm_apart
_gated_gradients = tc.load(Path(__file__).with_name("dual_gemm_backward.tile")).dual_gemm_backward

Gradients = dict[str, torch.Tensor | None]


def unbroadcast(gradient: torch.Tensor) -> torch.Tensor:
    """A sum's gradient has strides of 0, which TMA cannot follow."""
    return gradient.contiguous() if any(stride == 0 for stride in gradient.stride()) else gradient


def _product_backward(grad: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, needs: frozenset[str]) -> Gradients:
    grad = unbroadcast(grad)
    return {
        "a": _product_like(a, grad, b.mT) if "a" in needs else None,
        "b": _product_like(b, a.mT, grad) if "b" in needs else None,
    }


def _product_like(operand: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right`, laid out as the operand is. Otherwise autograd would copy a transposed weight's gradient."""
    product = matrix_product if operand.ndim == 2 else batched_product
    return product(right.mT, left.mT).mT if operand.stride(-2) == 1 else product(left, right)


def _gated_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, activation: object, *, needs: frozenset[str]
) -> Gradients:
    dproducts = _gated_gradients(unbroadcast(grad), x, weight, activation).flatten(1)
    return {
        "x": _product_like(x, dproducts, weight) if "x" in needs else None,
        "weight": _product_like(weight, dproducts.mT, x) if "weight" in needs else None,
    }


def _gated_apart_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    gate_weight: torch.Tensor,
    up_weight: torch.Tensor,
    activation: object,
    *,
    needs: frozenset[str],
) -> Gradients:
    needs |= {"weight"} if needs - {"x"} else set()
    found = _gated_backward(grad, x, torch.cat([gate_weight, up_weight]), activation, needs=needs)
    gate, up = (None, None) if found["weight"] is None else found["weight"].tensor_split(2)
    return {"x": found["x"], "gate_weight": gate, "up_weight": up}


matrix_product = _products.matmul.with_backward(_product_backward)
batched_product = _products.batched_matmul.with_backward(_product_backward)
gated_product = _gated.with_backward(_gated_backward)
gated_product_apart = _gated_apart.with_backward(_gated_apart_backward)
