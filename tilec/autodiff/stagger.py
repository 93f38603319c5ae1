"""Finishes with a recurrence's states before their gradients go on a tape, so that the two are never kept together.

    for %t reversed with %ds:                         early:       atomic_add dq[%t], %g @ %s.T
      %s = load state_tape[%t]
      atomic_add dq[%t], %g @ %s.T + %a @ %k    ->    recurrence:  %through = sum(%s * %ds)
      atomic_add dk[%t], %v @ %ds.T
      atomic_add ddecay[%t], sum(%s * %ds)            late:        atomic_add dq[%t], %a @ %k
                                                                   atomic_add dk[%t], %v @ %ds.T
                                                                   atomic_add ddecay[%t], %through

The terms that need a whole state become stores of their own, which run before the recurrence. The vectors and scalars
that come from a state are computed in the recurrence. `distribute` makes the grids, if that repeats no dot. The states'
tape is then released, or `overlay` writes their gradients over it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilec.autodiff.overlay import is_large, is_total
from tilec.autodiff.symbolic import Facts
from tilec.ir import Block, Dot, For, Grid, Load, Map, Op, Reduce, Store, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import free_values, results, users, written


@dataclass(frozen=True)
class Staggered:
    """A transposed grid, and what is to run when."""

    grid: Grid
    states: frozenset[Op] = frozenset()  # the loads that nothing after the recurrence may repeat
    early: frozenset[Store] = frozenset()
    kept: frozenset[Value] = frozenset()  # what the recurrence computes from the states, and puts on tapes


def staggered(facts: Facts) -> Iterator[Staggered]:
    """A way for each recurrence that lies directly in the grid and has large states."""
    for loop in facts.grid.body:
        if not isinstance(loop, For) or not any(map(is_large, loop.carried)):
            continue
        loads = (op for op in loop.body if isinstance(op, Load) and op.tensor.name in facts.draft.states)
        states = {op.result: op for op in loads if is_large(op.result)}
        matrices, kept = _from_states(loop.body, set(states))
        # Loaded segments share the slots of one tape, so it has no spare ones between them for `overlay`.
        can_overlay = not facts.is_loaded(loop.range.start) and any(is_total(each, facts.defined) for each in kept)
        if not states or (kept and not can_overlay):
            continue
        build, early = Builder(), set()
        for op in loop.body:
            build.location = op.location
            if isinstance(op, Store) and op.value in matrices:
                first, rest = _split(build, op.value, matrices, facts.defined)
                assert first
                early.add(store := replace(op, value=first))
                build.ops += [store, replace(op, value=rest)] if rest else [store]
            else:
                build.emit(op)
        body = tuple(replace(loop, body=build.finish()) if op is loop else op for op in facts.grid.body)
        yield Staggered(replace(facts.grid, body=body), frozenset(states.values()), frozenset(early), frozenset(kept))


def _from_states(body: Block, states: set[Value]) -> tuple[set[Value], set[Value]]:
    """The matrices that come from the states by way of matrices, and the smaller values in which those end."""
    matrices, readers = set(states), users(body)
    smaller: set[Value] = set()
    for op in body:
        if not written((op,)) and matrices.intersection(free_values((op,))):
            for value in results(op):
                (matrices if len(value.shape) > 1 else smaller).add(value)
        elif isinstance(op, Reduce) and op.operand in smaller and readers[op.operand] == [op]:
            smaller ^= {op.operand, op.result}
    return matrices, smaller


def _split(
    build: Builder, value: Value, matrices: set[Value], defined: Mapping[Value, Op]
) -> tuple[Value | None, Value | None]:
    """A sum's terms that are among the `matrices`, and its other terms."""
    op = defined.get(value)
    if value not in matrices:
        return None, value
    if isinstance(op, Map) and op.function == "add" and all(each.shape for each in op.operands):
        firsts, rests = zip(*(_split(build, each, matrices, defined) for each in op.operands))
        return _sum(build, *firsts), _sum(build, *rests)
    if not isinstance(op, Dot) or not op.accumulator:
        return value, None
    first, rest = _split(build, op.accumulator, matrices, defined)
    if matrices.isdisjoint((op.a, op.b)):
        return first, build.define(replace(op, result=replace(value), accumulator=rest))
    return build.define(replace(op, result=replace(value), accumulator=first)), rest


def _sum(build: Builder, first: Value | None, second: Value | None) -> Value | None:
    return build.map("add", first, second) if first and second else first or second
