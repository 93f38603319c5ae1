"""Finds the loop of a grid whose iterations several blocks could share."""

from __future__ import annotations

from tilec.ir import F32, Dot, For, Grid, Map, Span, Store, Tensor
from tilec.ir.walk import read, users, walk, written


def reduction_loop(grid: Grid) -> For | str:
    """The first loop that only adds to f32 sums, so that its iterations may run in any grouping.

    If there is none, the reason why.
    """
    if grid.loops:  # the size of a workspace cannot change between its launches
        return "it is inside a loop on the host"
    reason = "it has no loop"
    for position, op in enumerate(grid.body):
        if isinstance(op, For):
            if written(grid.body[: position + 1]):
                return "it stores before its loop has ended"
            if op.carried and _only_sums(op):
                return op
            reason = "its loop carries something other than f32 sums that it does not read"
    return reason


def independent_loop(grid: Grid) -> For | None:
    """A loop that carries nothing and has all of the grid's effects, each iteration's in its own part of a tensor."""
    loops = [op for op in grid.body if any(each.has_effect for each in walk([op]))]
    if len(loops) != 1 or not isinstance(loop := loops[0], For) or loop.carried:
        return None
    each = loop.range
    own_part = Span(each.index, each.axis) if each.axis else each.index
    dims: dict[Tensor, int] = {}
    for op in (op for op in walk(loop.body) if op.has_effect):
        if not isinstance(op, Store) or own_part not in op.indices:
            return None
        if dims.setdefault(op.tensor, op.indices.index(own_part)) != op.indices.index(own_part):
            return None
    return loop if dims.keys().isdisjoint(read(grid.body)) else None


def _only_sums(loop: For) -> bool:
    readers, own = users(loop.body), set(loop.body)
    for value, last in zip(loop.carried, loop.yields, strict=True):
        while value is not last:
            match readers.get(value, []):
                case [Map(function="add") as op] if op in own and op.result.shape == value.shape:
                    following = op.result
                case [Dot() as op] if op in own and op.accumulator is value:
                    following = op.result
                case _:
                    return False
            if value in loop.yields:
                return False
            value = following
        if last.dtype != F32 or last in readers or loop.yields.count(last) > 1:
            return False
    return True
