"""Whether a result is right: its error may be a small multiple of the interpreter's own at the same dtypes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tilec.ir import Dot, Program, Span, Store
from tilec.ir.walk import walk

NORM_MULTIPLE = 4
WORST_MULTIPLE = 8
# The interpreter's relative error is taken to be at least this, since on a few elements it can be lucky.
# The short floats' figures are a quarter of the type's spacing; f32 leaves room for a tensor core's truncating adds.
LEAST_ERROR = {
    torch.float8_e8m0fnu: 2.0**-2,
    torch.float8_e5m2: 2.0**-4,
    torch.float8_e4m3fn: 2.0**-5,
    torch.bfloat16: 2.0**-9,
    torch.float16: 2.0**-12,
    torch.float32: 2.0**-18,
}
EIGHT_BIT_DOT_ERROR = 2.0**-13  # Hopper's tensor cores sum such products with 13 bits of fraction


@dataclass(frozen=True)
class Comparison:
    """Errors as multiples of the interpreter's own."""

    norm: float = 0.0
    worst: float = 0.0
    index: tuple[int, ...] = ()  # of the worst element

    @property
    def passed(self) -> bool:
        return self.norm <= NORM_MULTIPLE and self.worst <= WORST_MULTIPLE


def least_error(program: Program) -> float:
    """What the hardware adds to the interpreter's relative error, whatever the result's dtype."""
    return EIGHT_BIT_DOT_ERROR * any(
        isinstance(op, Dot) and op.a.dtype.saturation is not None for op in walk(program.body)
    )


def compare(
    result: torch.Tensor, exact: torch.Tensor, rounded: torch.Tensor, known: torch.Tensor, least: float = 0.0
) -> Comparison:
    """`exact` and `rounded` are the interpreter's results in float64 and at the kernel's dtypes.

    Only the elements where `known` holds count. A value that is not finite must be the same in the interpreter.
    """
    if not result.numel():
        return Comparison()
    if not result.is_floating_point():
        error = ((result != exact) & (result != rounded) & known).to(torch.uint8)
        multiple = torch.inf if error.any() else 0.0
        return Comparison(multiple, multiple, index_of_most(error))
    least, limits = max(least, LEAST_ERROR[result.dtype]), torch.finfo(result.dtype)
    if result.itemsize == 1:
        result, rounded = result.float(), rounded.float()
    finite = exact.isfinite() & rounded.isfinite() & known
    least_errors = torch.where(finite, exact, 0).abs() * least
    own_errors = torch.where(finite, rounded - exact, 0).abs()
    agrees = _same(result, rounded) | _same(result, exact) | ~known
    error = (result - exact).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    error = torch.where(agrees & ~finite, 0, error)
    error = torch.where(known, error, 0)
    tiny = limits.smallest_normal * limits.eps  # the smallest subnormal, so that nothing is divided by zero
    norm = float(error.norm()) / max(float(own_errors.norm()), float(least_errors.norm()), tiny)
    worst = float(error.max()) / max(float(own_errors.max()), float(least_errors.max()), tiny)
    return Comparison(norm, worst, index_of_most(error))


def tile_of(program: Program, tensor: str, index: tuple[int, ...], tiles: Mapping[str, int]) -> str:
    """Such as "m=2, n=0": which tile of each loop holds the element, counting from the start of the axis."""
    for op in walk(program.body):
        if isinstance(op, Store) and op.tensor.name == tensor:
            places = [
                f"{tiling.name}={position // size}"
                for each, position in zip(op.indices, index)
                if isinstance(each, Span) and (tiling := each.axis.tiling)
                if (size := tiling.fixed or tiles.get(tiling.name))
            ]
            if places:
                return ", ".join(places)
    return ""


def _same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def index_of_most(error: torch.Tensor) -> tuple[int, ...]:
    position, index = int(error.argmax()), []
    for size in reversed(error.shape):
        position, last = divmod(position, size)
        index.append(last)
    return tuple(reversed(index))
