"""Starts the loads of a grid without dots as early as their addresses allow, so that they wait together.

    i = read index[b];  s = read x[i]        i = read index[b];  u = read y[first] if first < stop
    for t in range(first, stop):             pin;  s = read x[i];  pin
        u = read y[t];  s = f(s, u)          if first < stop: s = f(s, u)
                                             for t in range(first + 1, stop): u = read y[t];  pin;  s = f(s, u)

Such a block lasts as long as its chain of memory latencies. Only the first turn of a short, innermost
loop is taken out, and nothing moves past a store that it could see or a barrier.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from tilec.backends.cutedsl.passes.allocate import registers_of
from tilec.backends.cutedsl.plan import Identity, Pin, Read, Write
from tilec.ir import Arrange, Block, Const, For, If, Iota, Map, Op, Tensor, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import blocks, definitions, free_values, map_blocks, results, walk
from tilec.passes.rebuild import rebuild

ARITHMETIC = (Const, Map, Iota, Arrange, Identity)
MOST_REGISTERS = 96  # that early loads may fill
LONGEST_PEELED = 400  # operations


def loads_first(body: Block) -> Block:
    written = {op.access.tensor for op in walk(body) if isinstance(op, Write)}
    loop = next((op for op in body if isinstance(op, For)), None)
    if loop and any(isinstance(op, Read) for op in body[: body.index(loop)]) and _is_short(loop):
        body = tuple(new for op in body for new in (_peeled(loop, written) if op is loop else (op,)))
    return _hoisted(body, written)


def _is_short(loop: For) -> bool:
    inner = list(walk(loop.body))
    return len(inner) <= LONGEST_PEELED and not any(isinstance(op, For) for op in inner)


def _early(block: Block, written: set[Tensor], late: set[Value]) -> dict[Op, int]:
    """The loads that may go first and what they need, each with the number of loads that it waits for."""
    depths: dict[Value, int] = {}
    movable: dict[Value, Op] = {}
    chosen: dict[Op, int] = {}
    stored, room = False, MOST_REGISTERS
    for op in block:
        inputs, load = free_values((op,)), isinstance(op, Read)
        stale = stored and isinstance(op, Read) and op.access.tensor in written
        size = registers_of(results(op)[0]) if load else 0
        if not (load or isinstance(op, ARITHMETIC)) or stale or size > room or late.intersection(inputs):
            late = late | set(results(op))
            stored = stored or not results(op) or bool(blocks(op))
            continue
        depth = max((depths.get(value, 0) for value in inputs), default=0)
        depths[results(op)[0]], movable[results(op)[0]] = depth + load, op
        room, frontier = room - size, [op] if load else []
        while frontier:
            needed = frontier.pop()
            if needed not in chosen:
                chosen[needed] = depths[results(needed)[0]] - isinstance(needed, Read)
                frontier += [movable[value] for value in free_values((needed,)) if value in movable]
    return {op: chosen[op] for op in block if op in chosen}


def _hoisted(block: Block, written: set[Tensor]) -> Block:
    early, ops = _early(block, written, set()), list[Op]()
    for _, wave in itertools.groupby(sorted(early, key=early.__getitem__), key=early.__getitem__):
        ops += [*wave, Pin()]
    return (*ops, *(map_blocks(op, lambda inner: _hoisted(inner, written)) for op in block if op not in early))


def _peeled(loop: For, written: set[Tensor]) -> Block:
    each, builder = loop.range, Builder(loop.location)
    own, entering = (
        definitions(loop.body),
        {each.index: each.start, **dict(zip(loop.carried, loop.initial, strict=True))},
    )

    def renamed(item: Any) -> Any:
        return replace(item) if item in own else entering.get(item, item)

    first, yields = rebuild((loop.body, loop.yields), renamed)
    runs = builder.map("lt", each.start, each.stop, name="runs")
    early = _early((Pin(), *first), written, {value for value in loop.initial if value.shape})

    def guarded(op: Op) -> Op:
        """Checks that the loop's bounds made needless are needed outside it."""
        if not isinstance(op, Read):
            return op
        valid = builder.map("and", op.access.valid, runs) if op.access.valid else runs
        return replace(op, access=replace(op.access, valid=valid))

    for op in early:
        builder.emit(guarded(op))
    after = tuple(replace(value) for value in loop.results)
    rest = tuple(op for op in first if op not in early)
    builder.emit(If(after, runs, rest, yields, (), loop.initial, location=loop.location))
    second = builder.map("add", each.start, each.axis.capacity if each.axis else 1)
    second = builder.map("where", runs, second, each.start)
    return (*builder.finish(), replace(loop, range=replace(each, start=second), initial=after))
