"""Unrolls the leading axes of products, so that the IR has only products of matrices.

Each tile with such an axis becomes one tile for each of its elements, from the loads to the stores:

    %a: [h, m, k] = load a[0:+h, ...]            %a0 = load a[0, ...];  %a1 = load a[1, ...]
    %c: [h, m, n] = dot %a, %b            ->     %c0 = dot %a0, %b0;    %c1 = dot %a1, %b1
    store c[0:+h, ...], %c                       store c[0, ...], %c0;  store c[1, ...], %c1

An operation along that axis gets the slices stacked again. An axis that the schedule would size gets tiles of 1.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilec.errors import CompileError
from tilec.ir import (
    I64,
    Arrange,
    Axis,
    Block,
    Const,
    Dot,
    For,
    Grid,
    If,
    Iota,
    Load,
    Map,
    Op,
    Pick,
    Reduce,
    Reshape,
    Scan,
    Span,
    Store,
    TileSize,
    Tiling,
    Value,
    Window,
)
from tilec.ir.builder import Builder
from tilec.ir.walk import axis_ranges, expand, results, substitute, uses, walk
from tilec.language import limits
from tilec.passes.rebuild import rebuild


def unroll_batches(body: Block) -> Block:
    while dot := next(filter(_is_batched, walk(body)), None):
        axis = results(dot)[0].shape[0]
        if axis.tiling and not axis.tiling.fixed:
            body = _with_tiles_of_one(body, axis.tiling)
            continue
        body = tuple(_Unroller(op, axis).grid() if isinstance(op, Grid) and dot in walk(op.body) else op for op in body)
        if sum(1 for _ in walk(body)) > limits.OPERATIONS:
            message = f"the kernel has more than {limits.OPERATIONS} operations once `{axis}` is unrolled"
            raise CompileError(message, dot.location, "make the batch an axis of the grid")
    return body


def _is_batched(op: Op) -> bool:
    return isinstance(op, Dot) and len(op.result.shape) > 2


def _with_tiles_of_one(body: Block, tiling: Tiling) -> Block:
    fixed = replace(tiling, fixed=1)

    def rule(item: Any) -> Any:
        if isinstance(item, Value) and item.shape:
            return replace(item, shape=tuple(map(rule, item.shape)))
        return replace(item, tiling=fixed) if isinstance(item, Axis) and item.tiling == tiling else item

    def sized(op: Op) -> list[Op]:
        return [replace(op, tiling=fixed) if isinstance(op, TileSize) and op.tiling == tiling else op]

    return expand(rebuild(body, rule), sized)


class _Unroller:
    """A value that has the axis exactly once exists only as its `slices`."""

    def __init__(self, grid: Grid, axis: Axis) -> None:
        self.original, self.axis, self.range = grid, axis, axis_ranges((grid,)).get(axis)
        self.numbers = range(axis.size or (axis.tiling and axis.tiling.fixed) or 1)
        self.known: dict[Value, list[Value]] = {}
        self.builder = Builder()

    def grid(self) -> Grid:
        return replace(self.original, body=self.block(self.original.body))

    def is_sliced(self, value: Value) -> bool:
        return value.shape.count(self.axis) == 1

    def slices(self, value: Value) -> list[Value]:
        if value not in self.known:
            shape = tuple(axis for axis in value.shape if axis != self.axis)
            self.known[value] = [replace(value, shape=shape) for _ in self.numbers]
        return self.known[value]

    def spread(self, op: For | If, *names: str) -> dict[str, Any]:
        return {
            name: tuple(part for v in getattr(op, name) for part in (self.slices(v) if self.is_sliced(v) else [v]))
            for name in names
        }

    def block(self, block: Block) -> Block:
        outer, self.builder = self.builder, Builder()
        for op in block:
            self.builder.location = op.location
            if isinstance(op, For):
                lists = self.spread(op, "results", "initial", "carried", "yields")
                self.builder.emit(replace(op, body=self.block(op.body), **lists))
            elif isinstance(op, If):
                lists = self.spread(op, "results", "then_yields", "otherwise_yields")
                self.builder.emit(replace(op, then=self.block(op.then), otherwise=self.block(op.otherwise), **lists))
            elif self.works_on_slices(op):
                for number in self.numbers:
                    self.builder.emit(self.on_slice(op, number))
            else:
                self.on_whole_tiles(op)
        inner, self.builder = self.builder, outer
        return inner.finish()

    def works_on_slices(self, op: Op) -> bool:
        tiles = [value for value in (*uses(op), *results(op)) if self.axis in value.shape]
        if not tiles or not all(map(self.is_sliced, tiles)):
            return False
        if isinstance(op, Dot):
            return self.axis not in (*op.a.shape[-2:], *op.b.shape[-2:])
        if isinstance(op, (Window, Reshape, Pick, Reduce, Scan)):
            untouched = op.dim + (2 if isinstance(op, Reshape) and not op.splits else 1)
            return self.axis in op.operand.shape[: op.dim] + op.operand.shape[untouched:]
        return isinstance(op, (Map, Iota, Arrange, Load, Store))

    def on_slice(self, op: Op, number: int) -> Op:
        builder = self.builder
        new: Any = substitute(op, {value: self.slices(value)[number] for value in uses(op) if self.is_sliced(value)})
        if isinstance(op, (Load, Store)):
            indices = tuple(
                builder.map("add", index.offset, number)
                if isinstance(index, Span) and index.axis == self.axis
                else index
                for index in new.indices
            )
            new = replace(new, indices=indices)
        if isinstance(op, Store):
            if not self.range or not number:
                return new  # type: ignore[no-any-return]
            is_real = builder.map("lt", builder.map("add", self.range.index, number), self.range.stop)
            return If((), is_real, (new,), location=op.location)
        (result,) = results(op)
        new = replace(new, result=self.slices(result)[number])
        if isinstance(op, Iota):
            return Const(new.result, number, location=op.location)
        if isinstance(op, Arrange):
            gone = result.shape.index(self.axis)
            return replace(new, dims=tuple(dim - (dim > gone) for dim in op.dims if dim != gone))  # type: ignore[no-any-return]
        if isinstance(op, (Window, Reshape, Pick, Reduce, Scan)):
            new = replace(new, dim=op.dim - (self.axis in op.operand.shape[: op.dim]))
        return new  # type: ignore[no-any-return]

    def on_whole_tiles(self, op: Op) -> None:
        builder = self.builder
        sliced = [value for value in uses(op) if self.is_sliced(value)]
        op = substitute(
            op, {value: self.stacked(value, self.slices(value), value.shape.index(self.axis)) for value in sliced}
        )
        if isinstance(op, Dot) and _is_batched(op) and op.result.shape[0] == self.axis:  # a matrix has the axis too
            products = []
            for number in self.numbers:
                a, b = (self.pick(replace(tile, shape=tile.shape[1:]), tile, 0, number) for tile in (op.a, op.b))
                products.append(
                    builder.define(replace(op, result=replace(op.result, shape=op.result.shape[1:]), a=a, b=b))
                )
            op = Map(op.result, "cast", (self.stacked(op.result, products, 0),), location=op.location)
        builder.emit(op)
        for result in filter(self.is_sliced, results(op)):
            for number, part in enumerate(self.slices(result)):
                self.pick(part, result, result.shape.index(self.axis), number)

    def pick(self, result: Value, tile: Value, dim: int, number: int) -> Value:
        return self.builder.define(
            Pick(result, tile, dim, self.builder.const(number, I64), location=self.builder.location)
        )

    def stacked(self, like: Value, parts: list[Value], dim: int) -> Value:
        builder, shape = self.builder, like.shape
        kept = tuple(each for each in range(len(shape)) if each != dim)
        positions = builder.define(Iota(Value(I64, (self.axis,)), location=builder.location))
        result = builder.arrange(parts[0], shape, kept)
        for number, part in enumerate(parts[1:], 1):
            here = builder.arrange(builder.map("eq", positions, number), shape, (dim,))
            result = builder.map("where", here, builder.arrange(part, shape, kept), result)
        return result
