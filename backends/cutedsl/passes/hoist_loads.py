"""Starts the loads of a grid without dots as early as their addresses allow, so that their latencies overlap.

    i = load index[b];  s = load x[i]        i = load index[b];  u = load y[first] if first < stop;  |
    for t in range(first, stop):       ->    s = load x[i];  |
        u = load y[t];  s = f(s, u)          if first < stop: s = f(s, u)
                                             for t in range(first + 1, stop): u = load y[t];  |  s = f(s, u)

Each | is a scheduling barrier. Such a block lasts as long as its chain of memory latencies. Only the first iteration
of a short, innermost loop is taken out, and nothing moves past a store that it could see or a barrier.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilec.backends.cutedsl.plan import FastDivide, Identity, LoadGlobal, Plan, SchedulingBarrier, TileOrder, layout_of
from tilec.backends.cutedsl.plan.registers import registers_of
from tilec.backends.cutedsl.plan.rewriting import only_if, renamed
from tilec.ir import Arrange, Block, Const, For, If, Iota, Map, Op, Tensor, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import blocks, definitions, free_values, map_blocks, results, walk, written

ARITHMETIC = (Const, Map, Iota, Arrange, Identity, FastDivide, TileOrder)
MOST_REGISTERS = 96  # that early loads may fill
LONGEST_PEELED = 400  # operations


def hoist_loads(plan: Plan) -> Plan:
    if plan.atoms:
        return plan
    body = plan.compute.body
    changed = set(written(body))
    loop = next((op for op in body if isinstance(op, For)), None)
    if loop and any(isinstance(op, LoadGlobal) for op in body[: body.index(loop)]) and _is_short(loop):
        position = body.index(loop)
        body = (*body[:position], *_peeled(loop, changed), *body[position + 1 :])
    return plan.with_compute(_hoisted(body, changed))


def _is_short(loop: For) -> bool:
    inner = list(walk(loop.body))
    return len(inner) <= LONGEST_PEELED and not any(isinstance(op, For) for op in inner)


def _filled_registers(op: LoadGlobal) -> int:
    if not op.overlap:
        return registers_of(op.result)
    return -(-registers_of(op.result) * abs(op.overlap.shift) // layout_of(op.result).run(op.overlap.dim))


def _early(block: Block, changed: set[Tensor], late: set[Value]) -> dict[Op, int]:
    """The loads that may go first and what they need, each with the length of the chain of loads that it waits for."""
    waits: dict[Op, int] = {}
    movable: dict[Value, Op] = {}
    chosen: set[Op] = set()
    stored, room = False, MOST_REGISTERS
    for op in block:
        inputs, is_load = free_values((op,)), isinstance(op, LoadGlobal)
        stale = stored and not changed.isdisjoint(op.reads)
        size = _filled_registers(op) if isinstance(op, LoadGlobal) else 0
        if not (is_load or isinstance(op, ARITHMETIC)) or stale or size > room or late.intersection(inputs):
            late = late | set(results(op))
            stored = stored or not results(op) or bool(blocks(op))
            continue
        makers = [movable[value] for value in inputs if value in movable]
        awaits = not getattr(op, "overlap", None)  # registers that are only renamed need not have arrived
        waits[op] = max((waits[maker] + (awaits and isinstance(maker, LoadGlobal)) for maker in makers), default=0)
        movable |= dict.fromkeys(results(op), op)
        room -= size
        frontier = [op] if is_load else []
        while frontier:
            needed = frontier.pop()
            if needed not in chosen:
                chosen.add(needed)
                frontier += [movable[value] for value in free_values((needed,)) if value in movable]
    return {op: waits[op] for op in block if op in chosen}


def _hoisted(block: Block, changed: set[Tensor]) -> Block:
    early = _early(block, changed, late=set())
    ops: list[Op] = []
    for _, wave in itertools.groupby(sorted(early, key=early.__getitem__), key=early.__getitem__):
        ops += [*wave, SchedulingBarrier()]
    return (*ops, *(map_blocks(op, lambda inner: _hoisted(inner, changed)) for op in block if op not in early))


def _peeled(loop: For, changed: set[Tensor]) -> Block:
    each, builder, own = loop.range, Builder(loop.location), definitions(loop.body)
    entering = {each.index: each.start, **dict(zip(loop.carried, loop.initial, strict=True))}
    first, yields = renamed((loop.body, loop.yields), own, entering)
    runs = builder.map("lt", each.start, each.stop, name="runs")
    # The barrier stands for whatever was stored before the loop.
    early = _early((SchedulingBarrier(), *first), changed, late={value for value in loop.initial if value.shape})
    for op in early:
        # Checks that the loop's bounds made needless are needed outside it.
        builder.emit(replace(op, access=only_if(op.access, runs, builder)) if isinstance(op, LoadGlobal) else op)
    after_first = tuple(replace(value) for value in loop.results)
    rest = tuple(op for op in first if op not in early)
    builder.emit(If(after_first, runs, rest, yields, (), loop.initial, location=loop.location))
    second = builder.map("add", each.start, each.axis.capacity if each.axis else 1)
    second = builder.map("where", runs, second, each.start, name="second")
    return (*builder.finish(), replace(loop, range=replace(each, start=second), initial=after_first))
