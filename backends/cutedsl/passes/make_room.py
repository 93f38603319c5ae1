"""Waits for a loop's running dots before it starts one that would not fit the registers beside them.

    a = k @ s;  b = q @ s;  c = t @ narrow(a)     ->     a = k @ s;  wait;  narrow(a);  b = q @ s;  wait;  c = t @ …

What a stage holds is loaded again afterwards, and not kept. If that is too little, a wait frees the dots' operands, and
if that is too, the arithmetic that rounds a result to 16 bits is done at once. Without this ptxas spills, and then
waits for every instruction of every dot in the kernel. ptxas is then held to this order, which it would undo.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.passes.reload import advances_twice, reloadable, reloading
from tilec.backends.cutedsl.plan import Advance, LoadShared, MaskTail, Materialise, Mma, MmaWait
from tilec.backends.cutedsl.plan.registers import LEAST_REALLOCATED, tile_registers
from tilec.ir import Arrange, Block, Const, For, Iota, Map, Op, Value
from tilec.ir.walk import expand, free_values, results

MOVABLE = (Const, Map, Iota, Arrange, MaskTail, LoadShared, Advance)


def room_at_dots(registers: int) -> int:
    return registers - LEAST_REALLOCATED  # ptxas puts no accumulator in the first 24


def make_room(body: Block, registers: int) -> Block:
    """Each wait that it adds is an `MmaWait(0)` that lists nothing yet."""
    room = room_at_dots(registers)

    def rewrite(op: Op) -> Block:
        if isinstance(op, For):
            for number in range(sum(isinstance(each, Mma) for each in op.body)):
                op = _with_room_for([each for each in op.body if isinstance(each, Mma)][number], op, room)
            op = _held_to_order(op)
        return (op,)

    return expand(body, rewrite)


def _with_room_for(dot: Mma, loop: For, room: int) -> For:
    def fits(before: Block, rest: Block) -> bool:
        sizes = tile_registers((replace(loop, body=(*before, *rest)),))
        live = {*free_values(rest), *loop.yields} - {value for op in rest for value in results(op)}
        held = {operand for each in _running(before, dot) for operand in (each.a, each.b) if isinstance(operand, Value)}
        return sum(sizes.get(value, 0) for value in (live | held | {dot.result}) - {dot.accumulator}) <= room

    position = loop.body.index(dot)
    before, rest = loop.body[:position], loop.body[position:]
    if fits(before, rest) or advances_twice(loop):
        return loop
    for early in ((), (MmaWait(0),), (MmaWait(0), *narrowing(before, rest))):
        start = (*before, *early)
        end = reloading(tuple(op for op in rest if op not in early), reloadable(start))
        if fits(start, end):
            return replace(loop, body=(*start, *end))
    return loop


def _held_to_order(loop: For) -> For:
    """ptxas would put off narrowing a tile until the next dot is running, unless that dot takes it."""
    body, narrow = list[Op](), list[Value]()
    for position, op in enumerate(loop.body):
        if isinstance(op, Mma):
            later = {*free_values(loop.body[position:]), *loop.yields}
            if waiting := [tile for tile in narrow if tile in later - {op.a, op.b}]:
                op = replace(op, overwrites=_spent_product(tuple(body), op, later - set(narrow), loop))
                body += (Materialise(tile, location=op.location) for tile in waiting)
            narrow = []
        elif isinstance(op, Map) and len(op.result.shape) > 1 and op.result.dtype.itemsize == 2:
            narrow.append(op.result)
        body.append(op)
    return replace(loop, body=tuple(body))


def _spent_product(before: Block, dot: Mma, kept: set[Value], loop: For) -> Value | None:
    """The last product, if nothing wide is left of it, for a dot that starts a sum of products.

    ptxas gives such a sum other registers than these, though none are free. Other dots find them, and would only lose
    the use of them for the arithmetic in between.
    """
    last = next((op for op in reversed(before) if isinstance(op, Mma)), None)
    starts_sum = not dot.accumulator and any(isinstance(op, Mma) and op.accumulator is dot.result for op in loop.body)
    if not (last and starts_sum and last.tiled == dot.tiled):
        return None
    return last.result if kept.isdisjoint({last.result, *Dataflow(before).dependents([last.result])}) else None


def _running(before: Block, dot: Mma) -> list[Mma]:
    """The dots that nothing has waited for when this one starts. They finish in order."""
    running: list[Mma] = []
    for op in (*before, dot):
        needed = set(free_values((op,))) - {getattr(op, "accumulator", None)}
        awaited = [n for n, each in enumerate(running) if each.result in needed or isinstance(op, MmaWait)]
        running = running[awaited[-1] + 1 :] if awaited else running
        running += [op] if isinstance(op, Mma) and op is not dot else []
    return running


def narrowing(before: Block, rest: Block) -> Block:
    """The later arithmetic that takes earlier dots' results to 16 bits, as far as it needs nothing else to happen."""
    dataflow = Dataflow(rest)
    written = {place for op in rest for place in op.writes}
    fixed = (op for op in rest if not isinstance(op, MOVABLE) or written.intersection(op.reads))
    ready = Dataflow((*before, *rest)).dependents(op.result for op in before if isinstance(op, Mma))
    ready -= dataflow.dependents(value for op in fixed for value in results(op))
    return dataflow.slice(lambda op: isinstance(op, Map) and op.result in ready and op.result.dtype.itemsize == 2)
