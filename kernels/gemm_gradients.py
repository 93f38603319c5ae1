"""The matmul kernels, whose gradients are matmuls again. Unlike a derived backward, that has a second derivative."""

from __future__ import annotations

from pathlib import Path

import torch

import tilec as tc

_products = tc.load(Path(__file__).with_name("matmul.tile"))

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


matrix_product = _products.matmul.with_backward(_product_backward)
batched_product = _products.batched_matmul.with_backward(_product_backward)
