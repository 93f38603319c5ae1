"""Matrix products."""

from __future__ import annotations

import math
from pathlib import Path

import torch

import tilec as tc
from tilec.kernels.gemm_gradients import batched_product, matrix_product
from tilec.kernels.keywords import check_keywords

gated_product = tc.load(Path(__file__).with_name("dual_gemm.tile")).dual_gemm
gated_product_apart = tc.load(Path(__file__).with_name("dual_gemm_apart.tile")).dual_gemm_apart

_ACTIVATIONS = {"silu": tc.silu, "gelu": tc.gelu, "gelu_tanh": tc.gelu_tanh}

# The keywords that other libraries' products take and that would change the result. None is each one's neutral value.
_UNSUPPORTED = dict.fromkeys(["out", "out_dtype", "bias"])

_may_autocast = torch._C._is_any_autocast_enabled  # on any device, which is quicker to ask


def matmul(a: torch.Tensor, b: torch.Tensor, **keywords: object) -> torch.Tensor:
    """`torch.matmul` for bf16, fp16 or f32 operands of any strides, accumulated in f32. It follows autocast."""
    if keywords:
        check_keywords(matmul, keywords, _UNSUPPORTED)
    if _may_autocast():
        a, b = _autocast(a, b)
    if a.dtype != b.dtype:
        raise tc.ArgumentError(f"matmul: a is {a.dtype} and b is {b.dtype}; they must have one dtype")
    if a.ndim == 2 == b.ndim:
        return matrix_product(a, b)
    if a.ndim == 0 or b.ndim == 0:
        raise tc.ArgumentError("matmul: both operands need at least one axis")
    if a.ndim == 1:
        return matmul(a[None], b).squeeze(-2 if b.ndim > 1 else -1)
    if b.ndim == 1:
        return matmul(a, b[:, None]).squeeze(-1)
    if b.ndim == 2 and _merges(a, 0, a.ndim - 1):
        return matrix_product(a.flatten(0, -2), b).unflatten(0, a.shape[:-1])
    return _batched(a, b)


def dual_gemm(
    x: torch.Tensor, gate_up_weight: torch.Tensor, activation: str = "silu", **keywords: object
) -> torch.Tensor:
    """`activation(x @ gate.T) * (x @ up.T)`, for `x` `[..., K]` and a weight `[2 * I, K]`, the gate's rows first."""
    if keywords:
        check_keywords(dual_gemm, keywords, _UNSUPPORTED)
    if _may_autocast():
        x, gate_up_weight = _autocast(x, gate_up_weight)
    if x.dtype != gate_up_weight.dtype:
        raise tc.ArgumentError(f"dual_gemm: x is {x.dtype} and the weight is {gate_up_weight.dtype}; they must match")
    return with_leading_axes(x, gated_product(as_rows(x), gate_up_weight, find_activation(activation)))


def dual_gemm_apart(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
    """`dual_gemm` for a switched model, whose two weights stay as they are."""
    x, gate, up = _autocast(x, gate, up)
    return with_leading_axes(x, gated_product_apart(as_rows(x), gate, up, find_activation(activation)))


def find_activation(name: str) -> object:
    if name not in _ACTIVATIONS:
        raise tc.ArgumentError(f"activation is {name!r}, not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim in (0, 2) else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def with_leading_axes(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return rows if x.ndim == 2 else rows.view(*x.shape[:-1], rows.shape[-1])


def _autocast(*operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The operands as torch's own products take them under autocast, which leaves f64 and integers alone."""
    device = "cuda" if operands[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device) or operands[0].device.type != device:
        return operands
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in operands)


def _merges(tensor: torch.Tensor, start: int, stop: int) -> bool:
    """Whether a view can join these axes into one."""
    axes = [(tensor.shape[dim], tensor.stride(dim)) for dim in range(start, stop) if tensor.shape[dim] != 1]
    return all(outer == size * stride for (_, outer), (size, stride) in zip(axes, axes[1:]))


def _batched(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    try:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except RuntimeError:
        raise tc.ArgumentError(f"matmul: the batches of {list(a.shape)} and {list(b.shape)} do not broadcast") from None
    operands = [each.expand(*batch, *each.shape[-2:]) for each in (a, b)]

    def fits(cut: int) -> bool:
        return all(_merges(each, 0, cut) and _merges(each, cut, len(batch)) for each in operands)

    # The kernel has two batch axes, so the batch is cut in two. Operands are copied only if no cut gives views.
    cut = next((cut for cut in range(len(batch)) if fits(cut)), 0)
    outer, inner = math.prod(batch[:cut]), math.prod(batch[cut:])
    out = batched_product(*(each.reshape(outer, inner, *each.shape[-2:]) for each in operands))
    return out.view(*batch, *out.shape[-2:])
