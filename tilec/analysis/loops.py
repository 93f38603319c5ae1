"""Finds the loop of a grid whose iterations several blocks could share."""

from __future__ import annotations

from tilec.analysis.reductions import Sum, reductions
from tilec.ir import Block, Dot, For, Grid, Span, Store, Tensor
from tilec.ir.walk import read, walk, written


def reduction_loop(grid: Grid) -> For | str:
    """The first loop that carries only reductions, so that its iterations may run in any grouping.

    If there is none, the reason why.
    """
    if grid.loops:  # the size of a workspace cannot change between its launches
        return "it is inside a loop on the host"
    reason = "it has no loop"
    for position, op in enumerate(grid.body):
        if isinstance(op, For):
            if written(grid.body[: position + 1]):
                return "it stores before its loop has ended"
            kinds = reductions(op)
            if not kinds:
                reason = "its loop carries something other than sums, maxima, minima and an online softmax"
            elif all(isinstance(kind, Sum) for kind in kinds) or not _is_heavy(grid.body[position + 1 :]):
                return op
            else:  # that would all fall to the launch which merges the parts, and which has no more blocks
                return "a loop or a dot follows its running maximum"
    return reason


def _is_heavy(block: Block) -> bool:
    return any(isinstance(op, (For, Dot)) for op in walk(block))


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
