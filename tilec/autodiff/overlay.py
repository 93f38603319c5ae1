"""Lets a loop that is the last to read one tape, and the first to write another, write the second over the first.

    empty state_tape[%T]                               empty state_tape[%T + 2]
    empty dstate_tape[%T]                              empty dstate_tape[%T + 2] in state_tape
    for %t reversed:                          ->       for %t reversed:
      %s = load state_tape[%t]                           %s = load state_tape[%t]
      store dstate_tape[%t], %ds                         store dstate_tape[%t + 2], %ds

They stay two tensors, so a backend still loads the one ahead and stores the other by TMA, and puts no barrier between
the two. The lag is what orders them. A slot is overwritten two iterations after it was read, and in the iteration
between those all the block's warps meet, to reduce a large tile to a scalar. The simulator checks that order.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

from tilec.autodiff.draft import Draft
from tilec.autodiff.symbolic import Facts
from tilec.ir import Block, For, Grid, Load, Map, Op, Reduce, Store, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import accessed, definitions, expand, walk

_LAG = 2
_LARGE_TILE = 64 * 64  # elements, which every backend spreads over all of a block's warps


def is_large(value: Value) -> bool:
    """Whether it is a large matrix under every schedule."""
    return len(value.shape) > 1 and prod(axis.size or 1 for axis in value.shape) >= _LARGE_TILE


def is_total(value: Value, defined: Mapping[Value, Op]) -> bool:
    """Whether it is a scalar that a large tile was reduced to, which takes a barrier among the block's warps."""
    tile = value
    while isinstance(op := defined.get(tile), Reduce):
        tile = op.operand
    return not value.shape and is_large(tile)


def overlay_tapes(draft: Draft) -> None:
    for position in range(len(draft.grids)):
        while found := next(_pairs(draft, position), None):
            _overlay(draft, *found)


def _pairs(draft: Draft, position: int) -> Iterator[tuple[For, Load, Store, int]]:
    """Each with the axis of the two tapes that counts the loop's iterations."""
    grid = draft.grids[position]
    earlier, later = (accessed(tuple(grids)) for grids in (draft.grids[:position], draft.grids[position + 1 :]))
    taken = {name for op in draft.allocations.values() if op.reuses for name in (op.reuses, op.tensor.name)}
    for loop in (op for op in walk(grid.body) if isinstance(op, For)):
        accesses = [op for op in loop.body if isinstance(op, (Load, Store)) and op.tensor.name in draft.states - taken]
        accesses = [op for op in accesses if _is_only_access(grid, op)]
        loads = [op for op in accesses if isinstance(op, Load) and op.tensor not in later]
        stores = [op for op in accesses if isinstance(op, Store) and op.tensor not in earlier]
        for load in loads if stores and _stores_a_total(loop) else ():
            for store in stores:
                old, new = load.tensor, store.tensor
                if (old.dtype, old.sizes, load.indices) == (new.dtype, new.sizes, store.indices):
                    yield from ((loop, load, store, dim) for dim in _counting(Facts(draft, grid), loop, load))


def _stores_a_total(loop: For) -> bool:
    """One that is only summed over the loop would not do, as each thread may keep its own part until the loop ends."""
    defined = definitions(loop.body)
    return any(isinstance(op, Store) and is_total(op.value, defined) for op in loop.body)


def _is_only_access(grid: Grid, access: Load | Store) -> bool:
    return all(op is access or access.tensor not in (*op.reads, *op.writes) for op in walk(grid.body))


def _counting(facts: Facts, loop: For, load: Load) -> Iterator[int]:
    distance = facts.poly(loop.range.index) - facts.poly(loop.range.start)
    for dim, index in enumerate(load.indices):
        op = facts.definition(index) if isinstance(index, Value) else None
        if isinstance(op, Map) and op.function == "floordiv":
            if [facts.poly(each) for each in op.operands] == [distance, facts.step(loop.range)]:
                yield dim
        elif isinstance(index, Value) and not loop.range.axis and facts.poly(index) == distance:
            yield dim


def _overlay(draft: Draft, loop: For, load: Load, store: Store, dim: int) -> None:
    old, new = load.tensor, store.tensor
    sizes = (*old.sizes[:dim], draft.host.map("add", old.sizes[dim], _LAG), *old.sizes[dim + 1 :])
    longer = {tensor: replace(tensor, sizes=sizes) for tensor in (old, new)}
    shifted = new if loop.range.reverse else old
    for tensor, reuses in ((old, ""), (new, old.name)):
        draft.allocations[longer[tensor]] = replace(draft.allocations.pop(tensor), tensor=longer[tensor], reuses=reuses)

    def rewritten(op: Op) -> Block:
        if not isinstance(op, (Load, Store)) or op.tensor not in longer:
            return (op,)
        build, indices = Builder(op.location), list(op.indices)
        if op.tensor is shifted:
            slot = indices[dim]
            assert isinstance(slot, Value)
            indices[dim] = build.map("add", slot, _LAG)
        build.emit(replace(op, tensor=longer[op.tensor], indices=tuple(indices)))
        return build.finish()

    draft.grids = [replace(grid, body=expand(grid.body, rewritten)) for grid in draft.grids]
