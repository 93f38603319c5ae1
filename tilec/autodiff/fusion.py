"""Makes one loop of the stores that several loops of a grid add to the same tensor.

    for %n: atomic_add dx[%m, %n], %a  ...                 for %n: ...
    for %k: atomic_add dx[%m, %k], %b  ...        ->       for %k: ...
                                                           for %n: atomic_add dx[%m, %n], %a
                                                                   atomic_add dx[%m, %n], %b

`sums` then makes them one plain store. A softmax's gradient is so written once, while its rows are still in the L2.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.autodiff.draft import Draft, only_sums, renamed
from tilec.autodiff.invariance import is_free
from tilec.ir import Block, Dot, For, Grid, Store
from tilec.ir.walk import expand, free_values, walk


def fuse_loops(draft: Draft) -> None:
    draft.grids = [_fused(draft, grid) if only_sums(grid) else grid for grid in draft.grids]


def _fused(draft: Draft, grid: Grid) -> Grid:
    groups: dict[Hashable, list[tuple[For, Store, Block]]] = {}
    for loop in (op for op in grid.body if isinstance(op, For)):
        each = loop.range
        for store in (op for op in loop.body if isinstance(op, Store)):
            needed = _needed(loop, store)
            repeats_work = any(isinstance(op, Dot) for op in walk(needed))
            if repeats_work or set(loop.carried) & set(free_values(needed)):
                continue
            tiling = each.axis and not is_free(draft, needed, each) and each.axis.tiling
            groups.setdefault((store.tensor, each.start, each.stop, bool(each.axis), tiling), []).append(
                (loop, store, needed)
            )
    moving = [group for group in groups.values() if len({loop for loop, _, _ in group}) > 1]
    gone = {store for group in moving for _, store, _ in group}
    body = expand(grid.body, lambda op: [] if op in gone else [op])
    for group in moving:
        first = group[0][0]
        over = replace(first.range, reverse=False)
        parts = (
            renamed(needed, {loop.range.index: over.index, loop.range.axis: over.axis}) for loop, _, needed in group
        )
        body += (For((), over, (), (), sum(parts, ()), (), location=first.location),)
    return replace(grid, body=body)


def _needed(loop: For, store: Store) -> Block:
    return Dataflow(loop.body).slice(lambda op: op is store)
