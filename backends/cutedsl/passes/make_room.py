"""Waits for a loop's running dots before it starts one that would not fit the registers beside them.

    a = k @ s;  b = q @ s;  c = t @ narrow(a)     ->     a = k @ s;  wait;  narrow(a);  b = q @ s;  wait;  c = t @ …

A wait frees the dots' operands. If that is too little, the arithmetic that rounds a result to 16 bits is done at once.
Vectors are loaded again afterwards, and not kept. Without this ptxas spills, and then waits for every instruction of
every dot in the kernel.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import Advance, LoadShared, MaskTail, Mma, MmaWait
from tilec.backends.cutedsl.plan.registers import LEAST_REALLOCATED, tile_registers
from tilec.backends.cutedsl.plan.rewriting import renamed
from tilec.ir import Arrange, Block, Const, For, Iota, Map, Op, Value
from tilec.ir.walk import definitions, expand, free_values, results

MOVABLE = (Const, Map, Iota, Arrange, MaskTail, LoadShared, Advance)


def make_room(body: Block, registers: int) -> Block:
    """Each wait that it adds is an `MmaWait(0)` that lists nothing yet."""
    room = registers - LEAST_REALLOCATED  # ptxas puts no accumulator in the first 24

    def rewrite(op: Op) -> Block:
        if isinstance(op, For):
            for number in range(sum(isinstance(each, Mma) for each in op.body)):
                op = _with_room_for([each for each in op.body if isinstance(each, Mma)][number], op, room)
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
    running = _running(before, dot)
    if not running or fits(before, rest):
        return loop
    # A pipeline's second stage in an iteration may be waiting for the release of its first, so nothing may move.
    pipelines = [op.pipeline for op in loop.body if isinstance(op, Advance) and op.pipeline.has_barriers]
    if len(pipelines) > len(set(pipelines)):
        return loop
    for early in ((), _narrowing(running, rest)):
        start = (*before, MmaWait(0), *early)
        end = _reloading(tuple(op for op in rest if op not in early), definitions(start))
        if fits(start, end):
            return replace(loop, body=(*start, *end))
    return loop


def _reloading(block: Block, earlier: Mapping[Value, Op]) -> Block:
    """The block with its own loads of the vectors that it would take from earlier loads of a pipeline's stage."""
    for value in free_values(block):
        last = earlier.get(value)
        first = earlier.get(last.operand) if isinstance(last, Arrange) else last
        if last and isinstance(first, LoadShared) and len(first.result.shape) == 1 and not first.view.buffer.private:
            making = tuple(dict.fromkeys((first, last)))
            again, copy = renamed((making, value), definitions(making), {})
            use = next(n for n, op in enumerate(block) if value in free_values((op,)))
            block = (*block[:use], *again, *renamed(block[use:], {}, {value: copy}))
    return block


def _running(before: Block, dot: Mma) -> list[Mma]:
    """The dots that nothing has waited for when this one starts. They finish in order."""
    running: list[Mma] = []
    for op in (*before, dot):
        needed = set(free_values((op,))) - {getattr(op, "accumulator", None)}
        awaited = [n for n, each in enumerate(running) if each.result in needed or isinstance(op, MmaWait)]
        running = running[awaited[-1] + 1 :] if awaited else running
        running += [op] if isinstance(op, Mma) and op is not dot else []
    return running


def _narrowing(running: list[Mma], rest: Block) -> Block:
    """The later arithmetic that takes these dots' results to 16 bits, as far as it needs nothing else to happen."""
    dataflow = Dataflow(rest)
    written = {place for op in rest for place in op.writes}
    fixed = (op for op in rest if not isinstance(op, MOVABLE) or written.intersection(op.reads))
    ready = dataflow.dependents(dot.result for dot in running)
    ready -= dataflow.dependents(value for op in fixed for value in results(op))
    return dataflow.slice(lambda op: isinstance(op, Map) and op.result in ready and op.result.dtype.itemsize == 2)
