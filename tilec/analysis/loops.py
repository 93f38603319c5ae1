"""Finds the loop of a grid whose iterations several blocks could share."""

from __future__ import annotations

from tilec.analysis.reductions import Sum, reductions
from tilec.ir import Block, Dot, For, Grid, Load, Span, Store
from tilec.ir.walk import walk, written


def splittable_loop(grid: Grid) -> For | str:
    """The first loop whose iterations may run in any grouping. If there is none, the reason why.

    It carries only reductions, or nothing, and no iteration reads or writes what another stores.
    """
    reason = "it has no loop"
    for position, op in enumerate(grid.body):
        if isinstance(op, For):
            if written(grid.body[:position]):
                return "it stores before its loop"
            if not (reason := _obstacle(grid, op, position)):
                return op
    return reason


def independent_loop(grid: Grid) -> For | None:
    """A loop that carries nothing and has all of the grid's effects, each iteration's in its own part of a tensor."""
    loops = [op for op in grid.body if any(each.has_effect for each in walk([op]))]
    if len(loops) != 1 or not isinstance(loop := loops[0], For) or loop.carried:
        return None
    has_atomics = any(isinstance(op, Store) and op.atomic for op in walk(loop.body))
    return loop if not has_atomics and _stores_apart(loop, grid.body[: grid.body.index(loop)]) else None


def _obstacle(grid: Grid, loop: For, position: int) -> str:
    kinds, before, after = reductions(loop), grid.body[:position], grid.body[position + 1 :]
    if loop.carried and not kinds:
        return "its loop carries something other than sums, maxima, minima and an online softmax"
    if not _stores_apart(loop, before):
        return "an iteration of its loop may read or write what another stores"
    if grid.loops and any(op.has_effect for op in walk(after)):  # a workspace cannot change size between launches
        return "it is inside a loop on the host"
    # The merging launch has no more blocks than the grid had, and would have to do that work.
    follows_loop = any(isinstance(op, For) for op in walk(before))
    leaves_work = any(isinstance(op, (For, Dot)) for op in walk(after))
    if (follows_loop or leaves_work) and not all(isinstance(kind, Sum) for kind in kinds):
        return "it has another loop, or a dot after its running maximum"
    return ""


def _stores_apart(loop: For, before: Block) -> bool:
    """Whether each iteration keeps to its own slice of every tensor that the loop stores to. Atomics may meet."""
    each, ops = loop.range, list(walk(loop.body))
    own_part = Span(each.index, each.axis) if each.axis else each.index
    stored = {op.tensor for op in ops if isinstance(op, Store) and not op.atomic}

    def own_dims(op: Load | Store) -> set[int]:
        return {dim for dim, index in enumerate(op.indices) if index == own_part}

    accesses = [op for op in (*walk(before), *ops) if isinstance(op, (Load, Store))]
    return not any(op.ordered for op in ops) and all(
        set.intersection(*(own_dims(op) for op in accesses if op.tensor is tensor)) for tensor in stored
    )
