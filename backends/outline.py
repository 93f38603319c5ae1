"""A grid's operations and the lengths of its ranges, before any tile has a size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod

from tilec.ir import Axis, Block, Dot, Grid, Load, Map, Op, Range, Reduce, Scan, Shape, Store, Value
from tilec.ir.functions import FUNCTIONS, Number
from tilec.ir.walk import blocks, defines, ranges, walk
from tilec.passes import can_split
from tilec.variant import Variant

UNKNOWN_LENGTH = 512  # of a loop over tiles whose bounds are loaded


def axes_of(grid: Grid) -> list[Axis]:
    ops = list(walk([grid]))
    held = [axis for op in ops for value in defines(op) for axis in value.shape]
    return list(dict.fromkeys([*(each.axis for op in ops for each in ranges(op) if each.axis), *held]))


def free_tiling(axis: Axis | None) -> str | None:
    """The name under which a schedule sizes this axis, if it may."""
    return axis.tiling.name if axis and axis.tiling and not axis.tiling.fixed else None


def size_of(axis: Axis, tiles: Mapping[str, int]) -> int:
    name = free_tiling(axis)
    return tiles[name] if name else axis.capacity


@dataclass(frozen=True)
class Step:
    """An operation on a tile of `shape`, and the loops around it."""

    op: Op
    shape: Shape
    loops: tuple[Range, ...]


class Outline:
    """`grid` is from a program that was specialised with any tile sizes; `host` has its host scalars."""

    def __init__(self, grid: Grid, host: Mapping[Value, Number], variant: Variant) -> None:
        self.grid, self.variant, self.axes = grid, variant, axes_of(grid)
        self.steps = list(_steps(grid.body, ()))
        self.splits = can_split(grid)
        self.lengths = _lengths(grid, host, 0.5)
        first, last = (sum(_lengths(grid, host, place).values()) for place in (0, 1))
        self.is_even = abs(first - last) <= min(first, last) / 8  # its iterations take about equally long

    def count(self, each: Range, tiles: Mapping[str, int]) -> int:
        return max(1, -(-self.lengths[each] // (size_of(each.axis, tiles) if each.axis else 1)))

    def items(self, tiles: Mapping[str, int]) -> int:
        return prod(self.count(each, tiles) for each in self.grid.ranges)

    def open_tilings(self, tiles: Mapping[str, int]) -> list[str]:
        return list(dict.fromkeys(name for name in map(free_tiling, self.axes) if name and name not in tiles))

    def longest(self, tiling: str) -> int:
        return max((length for each, length in self.lengths.items() if free_tiling(each.axis) == tiling), default=1)

    def contiguous_axis(self, op: Load | Store) -> Axis | None:
        """The axis along which an access has a stride of 1."""
        dim = self.variant.storage_of(op.tensor).unit_dim
        return None if dim is None else getattr(op.indices[dim], "axis", None)


def _steps(block: Block, loops: tuple[Range, ...]) -> Iterator[Step]:
    for op in block:
        for inner in blocks(op):
            yield from _steps(inner, (*loops, *ranges(op)))
        if isinstance(op, (Dot, Load, Map, Reduce, Scan, Store)):
            tile = op.value if isinstance(op, Store) else op.operand if isinstance(op, Reduce) else op.result
            if tile.shape:
                yield Step(op, tile.shape, loops)


def _lengths(grid: Grid, host: Mapping[Value, Number], place: float) -> dict[Range, int]:
    """How long each range is, when those around it have gone the share `place` of their way."""
    values, lengths = dict(host), {}
    for op in walk([grid]):
        for each in ranges(op):
            lengths[each] = UNKNOWN_LENGTH if each.axis else 1
            if each.start in values and each.stop in values:
                lengths[each] = max(0, int(values[each.stop] - values[each.start]))
                values[each.index] = values[each.start] + int(max(0, lengths[each] - 1) * place)
        if isinstance(op, Map) and op.result.dtype.kind != "float":
            with suppress(KeyError):
                values[op.result] = FUNCTIONS[op.function].scalar(*(values[operand] for operand in op.operands))
    return lengths
