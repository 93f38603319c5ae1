"""Splits a grid's reduction loop into parts that run side by side, and merges them in a fixed order.

    grid %m in tiles(0, %M):                  empty partial: f32[2, %M]
      %s = for %k in tiles(0, %K) ...         grid %part in range(0, 2), %m in tiles(0, %M):
      %y = exp %s                       ->      %s = for %k in tiles(the part's share of 0 to %K) ...
      store out[%m:+m], %y                      store partial[%part, %m:+m], %s
                                              grid %m in tiles(0, %M):
                                                %s = partial[0, %m:+m] + partial[1, %m:+m]
                                                %y = exp %s
                                                store out[%m:+m], %y

The loop must lie directly in the grid, with no store before it, and carry only reductions: sums, extremes, what is
selected with an extreme, and the sums of an online softmax, for which this is Flash-Decoding. It may have atomics, and
stores to each iteration's own slice.

The second launch takes smaller tiles where nothing in it can tell, so that it too fills the GPU. There is none if
nothing is stored after the loop.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache

from tilec.analysis.loops import splittable_loop
from tilec.analysis.reductions import RescaledSum, Sum, reductions
from tilec.errors import ScheduleError
from tilec.ir import (
    I64,
    Arrange,
    Axis,
    Block,
    Dot,
    Empty,
    Fold,
    For,
    Grid,
    Index,
    Iota,
    Load,
    Map,
    Op,
    Pick,
    Program,
    Range,
    Reduce,
    Reshape,
    Scan,
    Span,
    Store,
    Tensor,
    Tiling,
    Value,
    Window,
)
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, results, substitute, uses, walk
from tilec.passes.dead_code import remove_dead_code
from tilec.passes.merge import Merge
from tilec.passes.rebuild import copied
from tilec.passes.simplify import simplify
from tilec.schedule import Schedule
from tilec.variant import ALIGNMENT

MOST_PARTS = 64
_SUM_TILE, _SUM_ROW = 1024, 128  # elements in a tile of the second launch, and along its last axis
_LOADED_ELEMENTS = 128 * 128  # in all its loads: 128 registers of each of 128 threads
_LEAST_SHARED_TILE, _WARPS = 512, 4  # Each warp may hold all of a smaller tile.


def split(program: Program, schedule: Schedule) -> Program:
    """Also gives each grid its `position`."""
    names = {p.name for p in program.parameters} | {op.tensor.name for op in program.body if isinstance(op, Empty)}
    grids = {op: position for position, op in enumerate(op for op in program.body if isinstance(op, Grid))}
    if len(schedule.grids) > len(grids):
        raise ScheduleError(
            f"the schedule has options for {len(schedule.grids)} grids, and {program.name} has {len(grids)}"
        )
    body: list[Op] = []
    for op in program.body:
        if isinstance(op, Grid):
            parts = schedule.grid(grids[op]).split
            op = replace(op, position=grids[op])
            body += [op] if parts is None or parts == 1 else _in_parts(op, parts, names)
        else:
            body.append(op)
    if len(body) == len(program.body):
        return replace(program, body=tuple(body))
    program = remove_dead_code(simplify(replace(program, body=tuple(body))))
    summing = [op for op in program.body if isinstance(op, Grid) and op.position is None]
    return replace(program, body=tuple(_with_small_tiles(op) if op in summing else op for op in program.body))  # type: ignore[arg-type]


def _in_parts(grid: Grid, parts: int, names: set[str]) -> Block:
    if not 1 <= parts <= MOST_PARTS:
        raise ScheduleError(f"split must be from 1 to {MOST_PARTS}, not {parts}", grid.location)
    loop = splittable_loop(grid)
    if isinstance(loop, str):
        raise ScheduleError(f"this grid cannot be split: {loop}", grid.location)
    return _Splitter(grid, loop, parts, names).launches()


def _share(build: Builder, each: Range, part: Value, parts: int) -> Range:
    """One of `parts` consecutive parts of a range, in whole tiles."""
    length = build.map("maximum", build.map("sub", each.stop, each.start), 0)
    share = build.map("mul", _ceil_div(build, length, each.step * parts), each.step, name="share")
    start = build.map("add", each.start, build.map("mul", part, share), name="start")
    stop = build.map("minimum", build.map("add", start, share), each.stop, name="stop")
    return replace(each, start=start, stop=stop)


class _Splitter:
    def __init__(self, grid: Grid, loop: For, parts: int, names: set[str]) -> None:
        self.grid, self.loop, self.parts, self.names = grid, loop, parts, names
        self.host = Builder(loop.location)
        self.kinds = reductions(loop)
        position = grid.body.index(loop)
        self.before, self.after = grid.body[:position], grid.body[position + 1 :]

    def launches(self) -> Block:
        grid, merges = self.grid, any(op.has_effect for op in walk(self.after))
        workspaces = [self.workspace(value) for value in self.loop.results if merges]
        part = Range(Value(I64, name="part"), self.host.const(0, I64), self.host.const(self.parts, I64))
        # Blocks that run together should share an operand, which the parts of a reduction do not.
        ranges = (part, *grid.ranges) if self.loop.carried else (*grid.ranges[:-1], part, *grid.ranges[-1:])
        launches = [replace(grid, ranges=ranges, body=self.one_part(part.index, workspaces))]
        if merges:
            second = replace(grid, body=self.merged(workspaces), position=None)
            launches.append(_copy(second, {each.axis: _renamed(each.axis) for each in second.ranges if each.axis}))
        return (*self.host.finish(), *launches)

    def layout(self, value: Value) -> list[tuple[Range | None, Axis | None]]:
        """The axes of a workspace after the first: the grid's iterations, then the value's own axes."""
        by_axis = {each.axis: each for each in self.grid.ranges if each.axis in value.shape}
        others = [(each, None) for each in self.grid.ranges if each.axis not in value.shape]
        return [*others, *((by_axis.pop(axis, None), axis) for axis in value.shape)]

    def workspace(self, value: Value) -> Tensor:
        build = self.host
        sizes = [build.const(self.parts, I64)]
        for each, axis in self.layout(value):
            if each is None:
                sizes.append(build.const(axis.capacity if axis else 1, I64))
                continue
            length = build.map("maximum", build.map("sub", each.stop, each.start), 0)
            sizes.append(length if axis else _ceil_div(build, length, each.step))
        row = ALIGNMENT // value.dtype.itemsize
        sizes[-1] = build.map("mul", _ceil_div(build, sizes[-1], row), row)
        name = f"{value.name or 'sum'}_parts"
        while name in self.names:
            name += "_"
        self.names.add(name)
        tensor = Tensor(name, value.dtype, tuple(sizes))
        build.emit(Empty(tensor, location=build.location))
        return tensor

    def indices(self, build: Builder, value: Value, part: Value) -> tuple[Index, ...]:
        indices: list[Index] = [part]
        for each, axis in self.layout(value):
            offset = build.map("sub", each.index, each.start) if each else build.const(0, I64)
            indices.append(Span(offset, axis) if axis else build.map("floordiv", offset, each.step if each else 1))
        return tuple(indices)

    def one_part(self, part: Value, workspaces: list[Tensor]) -> Block:
        """Sums start from zero. The rest start as the whole loop would, since counting that again changes nothing."""
        build, loop = Builder(self.loop.location), self.loop
        share = _share(build, loop.range, part, self.parts)
        initial = tuple(
            _zeros(build, value) if isinstance(kind, (Sum, RescaledSum)) else value
            for kind, value in zip(self.kinds, loop.initial, strict=True)
        )
        body = loop.body
        for top in {kind.top for kind in self.kinds if isinstance(kind, RescaledSum)}:
            body = _guarded(body, loop.yields[top])
        build.emit(replace(loop, range=share, initial=initial, body=body))
        for tensor, value in zip(workspaces, loop.results):
            build.emit(Store(tensor, self.indices(build, value, part), value, location=build.location))
        return (*self.before, *build.finish())

    def merged(self, workspaces: list[Tensor]) -> Block:
        build, loop = Builder(self.loop.location), self.loop

        @cache
        def of_part(position: int, turn: int) -> Value:
            result, part = loop.results[position], self.parts - 1 - turn if loop.range.reverse else turn
            indices = self.indices(build, result, build.const(part, I64))
            return build.define(Load(replace(result), workspaces[position], indices, location=build.location))

        merge = Merge(build, self.kinds, loop.initial, of_part, self.parts)
        for position, result in enumerate(loop.results):
            build.emit(Map(result, "cast", (merge.total(position),), location=build.location))
        return (*self.before, *build.finish(), *self.after)


def _zeros(build: Builder, like: Value) -> Value:
    zero = build.const(0, like.dtype)
    return build.arrange(zero, like.shape) if like.shape else zero


def _guarded(body: Block, top: Value) -> Block:
    """A mask may hide a whole part, whose maximum then stays -inf. Its exponents are taken from 0, and not NaN."""
    after = next(at for at, op in enumerate(body) if top in results(op)) + 1
    build = Builder(body[after - 1].location)
    finite = build.map("where", build.map("eq", top, -math.inf), 0.0, top, name=top.name)
    return (*body[:after], *build.finish(), *expand(body[after:], lambda op: (substitute(op, {top: finite}),)))


def _ceil_div(build: Builder, value: Value, divisor: int) -> Value:
    return build.map("floordiv", build.map("add", value, divisor - 1), divisor)


def _renamed(axis: Axis) -> Axis:
    return replace(axis, name=f"{axis.name}'")


def _copy(grid: Grid, axes: dict[Axis, Axis]) -> Grid:
    """`grid` with values of its own, and with these axes. The axes of its loops are renamed."""
    inner = [op.range.axis for op in walk(grid.body) if isinstance(op, For) and op.range.axis]
    return copied(grid, {**{axis: _renamed(axis) for axis in inner}, **axes})


def _with_small_tiles(grid: Grid) -> Grid:
    axes: dict[Axis, Axis] = {}
    room = _merged_elements(grid)
    for each in reversed(grid.ranges):
        if each.axis and _is_elementwise(grid, each):
            size = min(each.axis.capacity & -each.axis.capacity, _SUM_ROW, room)
            tiling = Tiling(f"{each.axis.name}{size}", fixed=size)  # which no schedule sizes
            axes[each.axis], room = replace(each.axis, size=size, tiling=tiling), max(room // size, 1)
    return _copy(grid, axes)


def _merged_elements(grid: Grid) -> int:
    """How many elements a tile may have along the grid's own axes. ptxas starts all the parts' loads at once."""
    own = {each.axis for each in grid.ranges}
    shapes = [op.result.shape for op in walk(grid.body) if isinstance(op, Load)]
    rank = max(map(len, shapes), default=0)
    widest = [math.prod(axis.capacity for axis in shape if axis not in own) for shape in shapes if len(shape) == rank]
    largest, fitting = max(widest, default=1), _LOADED_ELEMENTS // max(sum(widest), 1)
    if fitting * largest < _LEAST_SHARED_TILE:
        fitting //= _WARPS
    most = min(_SUM_TILE // largest, fitting)
    return 1 << max(most, 1).bit_length() - 1


def _is_elementwise(grid: Grid, each: Range) -> bool:
    """Whether the grid uses a range only to name elements, so that where its tiles begin cannot matter."""
    moving = {each.index}  # the tile's first index plus something fixed
    positions: set[Value] = set()  # its iotas
    for op in walk(grid.body):
        used = uses(op)
        if any(value.shape.count(each.axis) > 1 for value in used):
            return False
        if isinstance(op, (Load, Store)):
            offsets = [index.offset for index in op.indices if isinstance(index, Span) and index.axis == each.axis]
            if offsets != [value for value in used if value in moving] or positions.intersection(used):
                return False
        elif isinstance(op, Iota) and op.result.shape == (each.axis,):
            positions.add(op.result)
        elif moving.intersection(used) or positions.intersection(used):
            if not isinstance(op, Map) or op.function not in ("add", "sub"):
                return False
            left, right = op.operands if op.function == "sub" or op.operands[0] in moving else op.operands[::-1]
            if (
                left not in moving
                or right in moving
                or (right.shape and (right not in positions or op.function == "sub"))
            ):
                return False
            moving.update(() if right.shape else (op.result,))
        elif isinstance(op, (Reduce, Scan, Pick)) and op.operand.shape[op.dim] == each.axis:
            return False
        elif isinstance(op, (Fold, Window, Reshape)) and any(each.axis in tile.shape for tile in (*used, *results(op))):
            return False
        elif isinstance(op, Dot) and each.axis in (*op.a.shape, *op.b.shape):
            return False
        elif isinstance(op, Arrange) and op.result.shape.count(each.axis) > 1:
            return False
    return True
