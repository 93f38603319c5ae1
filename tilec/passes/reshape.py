"""Leaves only reshapes that move no element, however a backend pads their axes.

That holds if the inner axis is a power of two, and each axis is padded to the next power of two and no further.
The axes of a dot may be padded otherwise, so they are first renamed by a `Window`:

    %y: [48, 2] = reshape %x: [96]     ->     %0: [128'] = window %x;  %1: [64', 2'] = reshape %0;  %y = window %1

With any other inner axis the rows do not line up, and each is moved by a window of its own, which is slow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from tilec.ir import I64, Axis, Dot, Iota, Map, Op, Pick, Program, Reshape, Shape, Value, Window
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, walk

_WIDEST_ATOM = 64  # no axis of a dot is padded to a multiple of more than this
_LONGEST_ROUNDED = 2048  # a longer axis may be padded to less than a power of two


def is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


def private_axis(size: int) -> Axis:
    """An axis that no source can name, and that no dot has."""
    return Axis(f"{size}'", size)


def align_reshapes(program: Program) -> Program:
    ops = list(walk(program.body))
    if not any(isinstance(op, Reshape) for op in ops):
        return program
    dot_axes = {axis for op in ops if isinstance(op, Dot) for axis in (*op.a.shape, *op.b.shape)}

    def rounded(axis: Axis) -> Axis:
        size, exact = axis.capacity, is_power_of_two(axis.capacity)
        stays = (exact and size >= _WIDEST_ATOM) if axis in dot_axes else (exact or size <= _LONGEST_ROUNDED)
        return axis if stays else private_axis(1 << (size - 1).bit_length())

    def align(op: Op) -> Iterable[Op]:
        if not isinstance(op, Reshape):
            return [op]
        builder = Builder(op.location)
        if is_power_of_two(op.inner.capacity):
            operand = _renamed(builder, op.operand, _changed(op, op.operand, rounded))
            result = replace(op.result, shape=_changed(op, op.result, rounded))
            result = _renamed(builder, builder.define(replace(op, result=result, operand=operand)), op.result.shape)
        else:
            result = _split_by_rows(builder, op) if op.splits else _merged_by_rows(builder, op)
        return [*builder.finish(), Map(op.result, "cast", (result,), location=op.location)]

    return replace(program, body=expand(program.body, align))


def _changed(op: Reshape, tile: Value, change: Callable[[Axis], Axis]) -> Shape:
    """The shape of the operand or the result, with the axes that the reshape concerns changed."""
    stop = op.dim + (2 if (tile is op.result) == op.splits else 1)
    return (*tile.shape[: op.dim], *map(change, tile.shape[op.dim : stop]), *tile.shape[stop:])


def _window(builder: Builder, tile: Value, dim: int, axis: Axis, offset: int = 0) -> Value:
    result = replace(tile, shape=(*tile.shape[:dim], axis, *tile.shape[dim + 1 :]))
    return builder.define(Window(result, tile, dim, offset, location=builder.location))


def _renamed(builder: Builder, tile: Value, shape: Shape) -> Value:
    for dim, axis in enumerate(shape):
        if tile.shape[dim] != axis:
            tile = _window(builder, tile, dim, axis)
    return tile


def _joined(builder: Builder, rows: list[Value], dim: int, step: int) -> Value:
    """Row `i` from position `i * step` of `dim` onwards."""
    result, shape = rows[0], rows[0].shape
    positions = builder.define(Iota(Value(I64, (shape[dim],)), location=builder.location))
    for number, row in enumerate(rows[1:], 1):
        reached = builder.arrange(builder.map("ge", positions, number * step), shape, (dim,))
        result = builder.map("where", reached, row, result)
    return result


def _split_by_rows(builder: Builder, op: Reshape) -> Value:
    shape, length = op.result.shape, op.inner.capacity
    kept = tuple(dim for dim in range(len(shape)) if dim != op.dim)
    rows = [_window(builder, op.operand, op.dim, op.inner, i * length) for i in range(shape[op.dim].capacity)]
    return _joined(builder, [builder.arrange(row, shape, kept) for row in rows], op.dim, 1)


def _merged_by_rows(builder: Builder, op: Reshape) -> Value:
    shape, length, rows = op.operand.shape, op.inner.capacity, []
    for number in range(shape[op.dim].capacity):
        row = replace(op.operand, shape=shape[: op.dim] + shape[op.dim + 1 :])
        builder.emit(Pick(row, op.operand, op.dim, builder.const(number, I64), location=op.location))
        rows.append(_window(builder, row, op.dim, op.result.shape[op.dim], -number * length))
    return _joined(builder, rows, op.dim, length)
