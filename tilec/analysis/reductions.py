"""Finds a grid's reduction loop: one that only adds to f32 sums, so that its iterations may run in any grouping."""

from __future__ import annotations

from tilec.ir import F32, Dot, For, Grid, Map
from tilec.ir.walk import users, written


def reduction_loop(grid: Grid) -> For | str:
    """The first loop that can be split, or the reason why there is none."""
    reason = "it has no loop"
    for position, op in enumerate(grid.body):
        if isinstance(op, For):
            if written(grid.body[: position + 1]):
                return "it stores before its loop has ended"
            if op.carried and _only_sums(op):
                return op
            reason = "its loop carries something other than f32 sums that it does not read"
    return reason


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
