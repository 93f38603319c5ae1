"""Products of scaled 8-bit floats."""

from __future__ import annotations

from pathlib import Path

import torch

import tilec as tc
from tilec.kernels.gemm import as_rows, find_activation, with_leading_axes
from tilec.kernels.keywords import check_keywords, warn

_kernels = tc.load(Path(__file__).with_name("scaled_gemm.tile"))
_OPERANDS = (torch.float8_e4m3fn, torch.float8_e5m2)
_RESULTS = (torch.bfloat16, torch.float16, torch.float32)

# The keywords of torch's scaled products that would change the result. None is each one's neutral value.
_UNSUPPORTED = dict.fromkeys(["out", "bias", "scale_result", "output_dtype"])
_HARMLESS = ("use_fast_accum",)  # It allows a less exact sum, and does not ask for one.

Shape = tuple[int, ...]


def scaled_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    **keywords: object,
) -> torch.Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias`, for 8-bit `a` `[..., K]` and `b` `[K, N]`.

    `scale_a` has one element or one for each row, and `scale_b` one or one for each column.
    """
    if keywords:
        check_keywords(scaled_matmul, keywords, _UNSUPPORTED, _HARMLESS)
    _check_operands(out_dtype, a=a, b=b)
    rows = as_rows(a)
    row_scales = _row_scales("scale_a", scale_a, a, rows.shape[0])
    column_scales = _column_scales(scale_b, b)
    return with_leading_axes(a, _kernels.scaled_matmul(rows, b, row_scales, column_scales, bias, out_dtype))


def scaled_dual_gemm(
    x: torch.Tensor,
    gate_up_weight: torch.Tensor,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    activation: str = "silu",
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    **keywords: object,
) -> torch.Tensor:
    """`dual_gemm` of 8-bit operands.

    A scale has one element or one for each row. The weight's may also have two: the gate's and the other half's.
    """
    if keywords:
        check_keywords(scaled_dual_gemm, keywords, _UNSUPPORTED, _HARMLESS)
    _check_operands(out_dtype, x=x, gate_up_weight=gate_up_weight)
    rows = as_rows(x)
    scales = _row_scales("x_scale", x_scale, x, rows.shape[0]), _weight_scales(weight_scale, gate_up_weight)
    out = _kernels.scaled_dual_gemm(rows, gate_up_weight, *scales, find_activation(activation), out_dtype)
    return with_leading_axes(x, out)


def _check_operands(out_dtype: torch.dtype, **operands: torch.Tensor) -> None:
    for name, operand in operands.items():
        if operand.dtype not in _OPERANDS or operand.ndim == 0:
            found = f"{operand.dtype} with {operand.ndim} axes"
            raise tc.ArgumentError(f"{name} must hold rows of float8_e4m3fn or float8_e5m2, and it is {found}")
    if out_dtype not in _RESULTS:
        raise tc.ArgumentError(f"out_dtype is {out_dtype}, not bfloat16, float16 or float32")


def _row_scales(name: str, scale: torch.Tensor, operand: torch.Tensor, rows: int) -> torch.Tensor:
    """`[rows]`, for an operand `[..., K]`."""
    leading = tuple(operand.shape[:-1])
    _check_scale(name, scale, [(*leading, 1), leading, (rows, 1), (rows,)])
    return scale.reshape(-1).expand(rows)


def _column_scales(scale: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`[N]`, for `b` `[K, N]`. A scale `[N, 1]` is that of the weight whose transpose `b` is."""
    columns = b.shape[-1]
    _check_scale("scale_b", scale, [(1, columns), (columns,), (columns, 1)])
    if columns > 1 and scale.shape == (b.shape[0], 1):
        warn("b is square, and a scale_b of [N, 1] scales its columns, not its rows; pass [1, N] to say so")
    return scale.reshape(-1).expand(columns)


def _weight_scales(scale: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`[2, I]`, for a weight `[2 * I, K]`. A scale `[1, 2 * I]` is that of its transpose."""
    half = weight.shape[0] // 2
    by_row = [(2 * half, 1), (2 * half,), (2, half), (2, half, 1), (1, 2 * half)]
    _check_scale("weight_scale", scale, [(2,), (2, 1), (2, 1, 1), *by_row])
    if weight.shape[-1] > 1 and scale.shape == (1, weight.shape[-1]):
        warn("the weight is square, and a weight_scale of [1, 2 * I] scales its rows, not its columns; pass [2 * I, 1]")
    if scale.numel() in (1, 2):
        return scale.reshape(-1, 1).expand(2, half)
    return scale.reshape(2, half)


def _check_scale(name: str, scale: torch.Tensor, shapes: list[Shape]) -> None:
    """A count would not do, as scales along K or for blocks can have as many elements as there are rows."""
    if not isinstance(scale, torch.Tensor):
        found = f"a {type(scale).__name__}"
    elif scale.numel() == 1 or any(scale.shape == shape for shape in shapes):
        return
    else:
        found = f"the shape {list(scale.shape)}"
    allowed = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
    raise tc.ArgumentError(f"{name} must be a tensor of one element or of the shape {allowed}, not {found}")
