"""Products of scaled 8-bit floats."""

from __future__ import annotations

from pathlib import Path

import torch

import tilec as tc
from tilec.kernels.gemm import as_rows, find_activation, with_leading_axes

_kernels = tc.load(Path(__file__).with_name("scaled_gemm.tile"))
_OPERANDS = (torch.float8_e4m3fn, torch.float8_e5m2)
_RESULTS = (torch.bfloat16, torch.float16, torch.float32)


def scaled_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias`, for 8-bit `a` `[..., K]` and `b` `[K, N]`.

    `scale_a` has one element or one for each row, and `scale_b` one or one for each column.
    """
    _check_operands(out_dtype, a=a, b=b)
    rows = as_rows(a)
    scales = _spread("scale_a", scale_a, rows.shape[0]), _spread("scale_b", scale_b, b.shape[-1])
    return with_leading_axes(a, _kernels.scaled_matmul(rows, b, *scales, bias, out_dtype))


def scaled_dual_gemm(
    x: torch.Tensor,
    gate_up_weight: torch.Tensor,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    activation: str = "silu",
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`dual_gemm` of 8-bit operands. A scale has one element or one for each row; the weight's may have one a half."""
    _check_operands(out_dtype, x=x, gate_up_weight=gate_up_weight)
    rows, inner = as_rows(x), gate_up_weight.shape[0] // 2
    if isinstance(weight_scale, torch.Tensor) and weight_scale.numel() in (1, 2):
        halves = weight_scale.reshape(-1, 1).expand(2, inner)
    else:
        halves = _spread("weight_scale", weight_scale, 2 * inner).unflatten(0, (2, inner))
    scales = _spread("x_scale", x_scale, rows.shape[0]), halves
    out = _kernels.scaled_dual_gemm(rows, gate_up_weight, *scales, find_activation(activation), out_dtype)
    return with_leading_axes(x, out)


def _check_operands(out_dtype: torch.dtype, **operands: torch.Tensor) -> None:
    for name, operand in operands.items():
        if operand.dtype not in _OPERANDS or operand.ndim == 0:
            found = f"{operand.dtype} with {operand.ndim} axes"
            raise tc.ArgumentError(f"{name} must hold rows of float8_e4m3fn or float8_e5m2, and it is {found}")
    if out_dtype not in _RESULTS:
        raise tc.ArgumentError(f"out_dtype is {out_dtype}, not bfloat16, float16 or float32")


def _spread(name: str, scale: torch.Tensor, count: int) -> torch.Tensor:
    if not isinstance(scale, torch.Tensor) or scale.numel() not in (1, count):
        found = f"the shape {list(scale.shape)}" if isinstance(scale, torch.Tensor) else f"a {type(scale).__name__}"
        raise tc.ArgumentError(f"{name} must be a tensor of 1 or {count} elements, not {found}")
    return scale.reshape(-1).expand(count)
