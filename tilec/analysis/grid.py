"""One account of a grid, which the cost models and planners of both backends read.

`GridAnalysis` has what holds at any size: the grid's operations, its dots and where their operands come from.
`Workload` adds the lengths of its ranges in one call. Neither depends on the tile sizes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, prod

from tilec.analysis.dataflow import Dataflow, untransposed
from tilec.analysis.loops import independent_loop, splittable_loop
from tilec.ir import (
    I64,
    Axis,
    Block,
    Dot,
    Fold,
    For,
    Grid,
    Load,
    Map,
    Op,
    Range,
    Reduce,
    Scan,
    Shape,
    Store,
    Tensor,
    Value,
)
from tilec.ir.functions import FUNCTIONS, Number
from tilec.ir.walk import blocks, defines, definitions, expand, ranges, sizes_along, users, walk
from tilec.variant import Variant

UNKNOWN_LENGTH = 512  # assumed for a loop over tiles whose bounds are loaded
UNEVEN_BAND = 4  # rows of a grid that run together if its tiles take unequal times, so that their longest start first


def axes_of(grid: Grid) -> list[Axis]:
    ops = list(walk([grid]))
    looped = [each.axis for op in ops for each in ranges(op) if each.axis]
    held = [axis for op in ops for value in defines(op) for axis in value.shape]
    return list(dict.fromkeys(looped + held))


def free_tiling(axis: Axis | None) -> str | None:
    """The name under which a schedule sizes this axis, if it may."""
    return axis.tiling.name if axis and axis.tiling and not axis.tiling.fixed else None


def size_of(axis: Axis, tiles: Mapping[str, int]) -> int:
    if axis.groups:
        return -(-size_of(axis.groups[0], tiles) // axis.groups[1])
    name = free_tiling(axis)
    return tiles[name] if name else axis.capacity


@dataclass(frozen=True)
class Step:
    """An operation and the loops around it, outermost first."""

    op: Op
    loops: tuple[Range, ...]

    @property
    def shape(self) -> Shape:
        """The axes of the tile that the operation works on. It is empty if no arithmetic or memory access is done."""
        match self.op:
            case Store(value=tile) | Reduce(operand=tile) | Fold(operands=(tile, *_)):
                return tile.shape
            case Dot(result=tile) | Load(result=tile) | Map(result=tile) | Scan(result=tile):
                return tile.shape
        return ()

    @property
    def instructions(self) -> int:
        """For each element."""
        function = FUNCTIONS.get(self.op.function) if isinstance(self.op, Map) else None
        return function.instructions if function else 1


class GridAnalysis:
    """`grid` is from a program that was specialised with any tile sizes."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.axes = grid, axes_of(grid)
        self.definitions, self.users = definitions(grid.body), users(grid.body)
        self.steps = list(_steps(grid.body, ()))
        self.tile_steps = [step for step in self.steps if step.shape]
        self.loops = [step.op for step in self.steps if isinstance(step.op, For)]
        self.ranges = [*grid.ranges, *(loop.range for loop in self.loops)]
        self.dots = [step.op for step in self.steps if isinstance(step.op, Dot)]
        self.operands = {self.source(operand) for dot in self.dots for operand in (dot.a, dot.b)}
        self.loaded_operands = {value for value in self.operands if isinstance(self.definitions.get(value), Load)}
        self.computed_operands = self.operands - self.loaded_operands

    def source(self, value: Value) -> Value:
        """`value` before any transposition."""
        return untransposed(value, self.definitions)

    def is_computed(self, operand: Value) -> bool:
        return self.source(operand) in self.computed_operands

    def only_accumulates(self, dot: Dot) -> bool:
        """Whether a dot adds a product of loaded tiles to a sum. Nothing in a loop need wait for such a dot."""
        return dot.accumulator is not None and not self.is_computed(dot.a) and not self.is_computed(dot.b)

    @cached_property
    def accumulates_only(self) -> bool:
        return all(map(self.only_accumulates, self.dots))

    @cached_property
    def only_multiplies(self) -> bool:
        """Whether the threads do nothing to a matrix but move or convert it, in the loops that have dots."""
        nests = {step.loops for step in self.steps if isinstance(step.op, Dot)}
        ops = (step.op for step in self.steps if len(step.shape) > 1 and step.loops in nests)
        moves = (isinstance(op, (Dot, Load, Store)) or (isinstance(op, Map) and op.function == "cast") for op in ops)
        return all(moves) and not self.computed_operands

    @cached_property
    def split_loop(self) -> For | None:
        """The loop that a default schedule may split. It is the only one at its level, so all work is divided."""
        loop = splittable_loop(self.grid)
        is_alone = isinstance(loop, For) and sum(isinstance(op, For) for op in walk([loop])) == len(self.loops)
        return loop if isinstance(loop, For) and is_alone else None

    @cached_property
    def ragged_range(self) -> Range | None:
        """If the grid's work is a loop of independent iterations whose number is loaded, that loop's range."""
        loop = independent_loop(self.grid)
        loaded = Dataflow(self.grid.body).dependents(step.op.result for step in self.steps if isinstance(step.op, Load))
        return loop.range if loop and loaded & {loop.range.start, loop.range.stop} else None

    @cached_property
    def carried_tiles(self) -> list[list[Value]]:
        """For each loop, the tiles that it carries."""
        return [[value for value in loop.carried if value.shape] for loop in self.loops]

    @cached_property
    def varies_with(self) -> list[set[Value]]:
        """For each of the grid's own ranges, the values that depend on its index."""
        dataflow = Dataflow(self.grid.body)
        return [dataflow.dependents([each.index]) for each in self.grid.ranges]

    @cached_property
    def varies_in(self) -> dict[Range, set[Value]]:
        """For each loop, the values that depend on its index or on what it carries."""
        dataflow = Dataflow(self.grid.body)
        return {loop.range: dataflow.dependents([loop.range.index, *loop.carried]) for loop in self.loops}


class Workload(GridAnalysis):
    """A grid in one call. `host` has the values of the host program's scalars."""

    def __init__(self, grid: Grid, host: Mapping[Value, Number], variant: Variant) -> None:
        self.is_ragged = any(each.independent for op in walk(grid.body) for each in ranges(op))
        self.segments: dict[Range, tuple[int, int]] = {}  # of a ragged axis: its elements, and its segments
        if self.is_ragged:
            grid, host, self.segments = _as_dense(grid, host)
        super().__init__(grid)
        self.split_loop = None if self.is_ragged else self.split_loop
        self.host, self.variant = host, variant
        self.lengths = lengths_at(grid, host, progress=0.5)
        first, last = (sum(lengths_at(grid, host, progress).values()) for progress in (0, 1))
        self.is_even = abs(first - last) <= min(first, last) / 8  # its iterations take about equally long

    @property
    def runs(self) -> bool:
        """Whether the grid has any iteration."""
        return all(self.lengths[each] for each in self.grid.ranges)

    def count(self, each: Range, tiles: Mapping[str, int]) -> int:
        """How many iterations a range has. Segments are often short, so a last tile is taken to be a third full."""
        step = size_of(each.axis, tiles) if each.axis else 1
        if each in self.segments:
            elements, segments = self.segments[each]
            return max(1, elements // step + min(segments, elements) * 2 // 3)
        return max(1, -(-self.lengths[each] // step))

    def items(self, tiles: Mapping[str, int]) -> int:
        """How many iterations the grid has."""
        return prod(self.count(each, tiles) for each in self.grid.ranges)

    def split_iterations(self, tiles: Mapping[str, int]) -> int:
        """How many iterations there are to share among the parts of a split."""
        return self.count(self.split_loop.range, tiles) if self.split_loop else 1

    def open_tilings(self, tiles: Mapping[str, int]) -> list[str]:
        """The tilings that `tiles` has yet to size."""
        return list(dict.fromkeys(name for name in map(free_tiling, self.axes) if name and name not in tiles))

    def longest(self, tiling: str) -> int:
        return max((length for each, length in self.lengths.items() if free_tiling(each.axis) == tiling), default=1)

    def real_share(self, shape: Shape, tiles: Mapping[str, int]) -> float:
        """How much of the tiles of this shape lies inside the grid's ranges."""
        tiled = [(each, each.axis) for each in self.grid.ranges if each.axis and each.axis in shape]
        return prod(self.lengths[each] / (self.count(each, tiles) * size_of(axis, tiles)) for each, axis in tiled)

    def bytes_of(self, tensor: Tensor) -> float:
        return prod(self.host.get(size, inf) for size in tensor.sizes) * tensor.dtype.itemsize

    def contiguous_axis(self, op: Load | Store) -> Axis | None:
        """The axis along which an access has a stride of 1."""
        dim = self.variant.storage_of(op.tensor).unit_dim
        return None if dim is None else getattr(op.indices[dim], "axis", None)


def _as_dense(
    grid: Grid, host: Mapping[Value, Number]
) -> tuple[Grid, dict[Value, Number], dict[Range, tuple[int, int]]]:
    """A ragged grid as one over plain tiles. Each iteration has about one, so its two loops are taken away."""
    own, values, dataflow = list(grid.ranges), dict(host), Dataflow(grid.body)
    segments: dict[Range, tuple[int, int]] = {}

    def inlined(op: Op) -> Block:
        if not isinstance(op, For) or not op.range.independent:
            return (op,)
        each = op.range
        sources = [at for at, slots in enumerate(own) if each.start in dataflow.dependents([slots.index])]
        for at in [at for at in sources if not own[at].axis][-1:] if each.axis else ():
            rows, slots = Value(I64), int(values.get(own[at].stop, 1))
            values[rows] = slots * each.step
            own[at] = replace(own[at], stop=rows, axis=each.axis)
            if elements := max((int(host.get(size, 0)) for size in sizes_along(op.body, each.axis)), default=0):
                segments[own[at]] = elements, max(slots - elements // each.step, 1)
        return (Map(each.index, "cast", (each.start,)), *op.body)

    body = expand(grid.body, inlined)
    return replace(grid, ranges=tuple(own), body=body), values, segments


def _steps(block: Block, loops: tuple[Range, ...]) -> Iterator[Step]:
    for op in block:
        yield Step(op, loops)
        for inner in blocks(op):
            yield from _steps(inner, (*loops, *ranges(op)))


def lengths_at(
    grid: Grid, host: Mapping[Value, Number], progress: float, unknown: tuple[int, int] = (UNKNOWN_LENGTH, 1)
) -> dict[Range, int]:
    """How long each range is when those around it have gone the share `progress` of their way.

    `unknown` has the lengths to assume where the bounds are loaded: of a range of tiles, and of one of integers.
    """
    values, lengths, defined = dict(host), {}, definitions(grid.body)

    def outermost(bound: Value, function: str) -> Number | None:
        """A range that something loaded may shorten, by adding to its start or capping its stop, is taken whole."""
        op = defined.get(bound)
        choices = (bound, *(op.operands if isinstance(op, Map) and op.function == function else ()))
        return next((values[choice] for choice in choices if choice in values), None)

    for op in walk([grid]):
        for each in ranges(op):
            lengths[each] = unknown[0] if each.axis else unknown[1]
            start, stop = outermost(each.start, "add"), outermost(each.stop, "minimum")
            if start is not None and stop is not None:
                lengths[each] = max(0, int(stop - start))
                values[each.index] = start + int(max(0, lengths[each] - 1) * progress)
        if isinstance(op, Map) and op.result.dtype.kind != "float":
            known = [values[operand] for operand in op.operands if operand in values]
            if len(known) == len(op.operands):
                values[op.result] = FUNCTIONS[op.function].scalar(*known)
    return lengths
