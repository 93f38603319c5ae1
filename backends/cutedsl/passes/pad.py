"""Pads each axis to a size that threads and tensor cores can divide.

An axis of a dot grows to a multiple of 64, 16 (32 for bytes) or 8, as it gives the rows, the depth or the columns, so
that tiles such as 128 x 224 are exact. Any other grows to a power of two, or a multiple of a large one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import gcd

from tilec.backends.cutedsl.context import Geometry
from tilec.backends.cutedsl.layout import MMA_COLUMNS, MMA_ROWS, MmaShape
from tilec.ir import Axis, Dot, Value

LARGE = 2048


def pad(
    axes: Iterable[Axis],
    dots: list[Dot],
    transposed: frozenset[Value],
    warps: int,
    size: Callable[[Axis], int],
    widest: int = MMA_COLUMNS,
    kind: type[MmaShape] = MmaShape,
) -> Geometry:
    oriented = {dot: dot.result.shape[:: -1 if dot.result in transposed else 1] for dot in dots}
    multiples: dict[Axis, int] = {}
    for dot, (rows, columns) in oriented.items():
        depth = 32 if dot.a.dtype.itemsize == 1 else 16
        for axis, multiple in ((rows, MMA_ROWS), (dot.a.shape[1], depth), (columns, 8)):
            multiples[axis] = max(multiples.get(axis, 1), multiple)
    padded = {}
    for axis in axes:
        held = max(size(axis), 1)
        multiple = multiples.get(axis) or min(1 << (held - 1).bit_length(), LARGE)
        padded[axis] = -(-held // multiple) * multiple

    shapes: dict[Value, MmaShape] = {}
    widths: dict[Axis, int] = {}
    for dot, (rows, columns) in oriented.items():
        shape = shapes[dot.result] = kind.divide(padded[rows], padded[columns], warps // 4, widest)
        widths[columns] = gcd(widths.get(columns, 0), shape.width)
    return Geometry(warps, padded, transposed, shapes, widths)
