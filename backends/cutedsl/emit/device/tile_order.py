"""Division by a launch's arguments, and the order in which blocks take tiles."""

from dataclasses import dataclass

from cutlass import Int32, Int64

from tilec.backends.cutedsl.emit.device.scalars import Scalar
from tilec.backends.cutedsl.emit.device.tiles import cast, minimum, shr, udiv, umod


@dataclass(frozen=True)
class Divisor:
    """An Int32 of at least 0. The host may have computed its `divisor_reciprocal`.

    CuTe's `FastDivmodDivisor` compiles to other machine code, which loads a multiplier and two shifts for a division.
    """

    value: Scalar
    reciprocal: Scalar = None


def divisor_reciprocal(divisor: Scalar) -> Scalar:
    """On the host. A divisor of 0 acts as 1."""
    return udiv(Int64(2**62), cast(divisor, Int64)) + Int64(1)


def fast_divide(x: Scalar, divisor: Divisor) -> Scalar:
    """`x * reciprocal >> 62`, from two 32 x 32-bit products."""
    if divisor.reciprocal is None:
        return udiv(x, divisor.value)
    word = Int64(2**32 - 1)
    wide = cast(x, Int64) & word
    low = wide * (divisor.reciprocal & word)
    high = wide * (shr(divisor.reciprocal, Int64(32)) & word)
    return cast(shr(high + shr(low, Int64(32)), Int64(30)), Int32)


def fast_remainder(x: Scalar, divisor: Divisor) -> Scalar:
    return umod(x, divisor.value) if divisor.reciprocal is None else x - fast_divide(x, divisor) * divisor.value


def tile_order(item: Scalar, *counts: Divisor, bands: tuple[Scalar, int, Divisor] | None = None) -> list[Scalar]:
    """The digits of `item`, the last one fastest, where `counts` has the radices of all but the first.

    With `bands` of (rows in all, rows in a band, tiles in a band), the last digit becomes a row and a column, in an
    order that goes down a band before it goes across.
    """
    digits = [item]
    for count in reversed(counts):
        digits[:1] = fast_divide(digits[0], count), fast_remainder(digits[0], count)
    if bands:
        rows, height, size = bands
        top, inside = fast_divide(digits[-1], size) * height, fast_remainder(digits[-1], size)
        rows_here = minimum(rows - top, height)
        digits[-1:] = top + umod(inside, rows_here), udiv(inside, rows_here)
    return digits
