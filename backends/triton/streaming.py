"""Orders the straight-line code of a grid with no dots, where ptxas does that badly.

It moves no load above a store or a barrier, so each small load between them costs a trip to memory. And it may put
off every reduction until its result is needed, which keeps all their operands in registers.

    %s = sum %x;  store out[0], %x              %a = load gain[1]
    %a = load gain[1]                   ->      %s = sum %x;  store out[0], %x;  |
    %t = sum %y;  store out[1], %y              %t = sum %y;  store out[1], %y

The | is a scheduling barrier.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tilec.analysis.dataflow import closure
from tilec.backends.triton.survey import Sizes, elements
from tilec.ir import Arrange, Block, Iota, Load, Map, Op, Reduce, Store, Tensor, Value, Window
from tilec.ir.walk import definitions, map_blocks, results, uses, written

_MOST_REGISTERS = 64  # that early loads may fill


@dataclass(frozen=True, eq=False)
class SchedulingBarrier(Op):
    """Ends a basic block, so that ptxas moves no shuffle past it."""

    ordered = True


def hoist_small_loads(body: Block, size: Sizes, threads: int) -> Block:
    stored = set(written(body))

    def hoisted(block: Block) -> Block:
        early = _early(block, stored, size, threads)
        return (*early, *(map_blocks(op, hoisted) for op in block if op not in early))

    return hoisted(body)


def _early(block: Block, stored: Collection[Tensor], size: Sizes, threads: int) -> list[Op]:
    """The loads of scalars and vectors that can go first, with their addresses. A chain's first loads come first."""
    own, room = definitions(block), _MOST_REGISTERS
    waits: dict[Op, int] = {}  # for each operation that can move, the length of the chain of loads that it waits for
    makers: dict[Op, list[Op]] = {}
    for op in block:
        if not isinstance(op, (Load, Map, Iota, Arrange)) or len(op.result.shape) > 1:
            continue
        makers[op] = [own[value] for value in uses(op) if value in own]
        registers = -(-elements(op.result, size) // threads) if isinstance(op, Load) else 0
        is_fixed = isinstance(op, Load) and op.tensor in stored
        if not is_fixed and registers <= room and all(maker in waits for maker in makers[op]):
            waits[op] = max((waits[maker] + isinstance(maker, Load) for maker in makers[op]), default=0)
            room -= registers
    needed = closure((op for op in waits if isinstance(op, Load)), makers)
    return sorted((op for op in waits if op in needed), key=waits.__getitem__)


def join_early(body: Block) -> Block:
    """Spreads each part of a joined vector over the threads at once. Until then, a row's sum is in all its lanes."""
    own = {value for op in body for value in results(op)}
    parts: dict[Value, list[Op]] = {}
    for op in body:
        if isinstance(op, Window) and len(op.result.shape) == 1 and op.operand in own:
            if op.result.shape[0].capacity > op.operand.shape[0].capacity:
                parts.setdefault(op.operand, []).append(op)
    moved = {op for windows in parts.values() for op in windows}

    def with_parts(op: Op) -> Iterator[Op]:
        yield map_blocks(op, join_early)
        yield from (new for value in results(op) for window in parts.get(value, ()) for new in with_parts(window))

    return tuple(new for op in body if op not in moved for new in with_parts(op))


def keep_reductions_in_place(body: Block) -> Block:
    """Puts a scheduling barrier between a matrix's reduction and the next, if a matrix is stored between them."""
    ordered: list[Op] = []
    is_pending, place = False, None
    for op in body:
        if isinstance(op, Reduce) and len(op.operand.shape) > 1:
            if place is not None:
                ordered.insert(place, SchedulingBarrier(location=op.location))
            is_pending, place = True, None
        ordered.append(map_blocks(op, keep_reductions_in_place))
        if is_pending and isinstance(op, Store) and len(op.value.shape) > 1:
            place = len(ordered)
    return tuple(ordered)
