"""Waits for a loop's running dots before it starts one that would not fit the registers beside them.

    a = k @ s;  b = q @ s;  c = t @ narrow(a)     ->     a = k @ s;  wait;  narrow(a);  b = q @ s;  wait;  c = t @ …

A wait frees the dots' operands. If that is too little, the arithmetic that rounds a result to 16 bits is done at once.
Without this ptxas spills, and then waits for every instruction of every dot in the kernel.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import Advance, LoadShared, MaskTail, Mma, MmaWait
from tilec.backends.cutedsl.plan.registers import LEAST_REALLOCATED, tile_registers
from tilec.ir import Arrange, Block, Const, For, Iota, Map, Op, Value
from tilec.ir.walk import expand, free_values, results

MOVABLE = (Const, Map, Iota, Arrange, MaskTail, LoadShared, Advance)


def make_room(body: Block, registers: int) -> Block:
    """Each wait that it adds is an `MmaWait(0)` that lists nothing yet."""
    sizes, room = tile_registers(body), registers - LEAST_REALLOCATED  # ptxas puts no accumulator in the first 24

    def rewrite(op: Op) -> Block:
        if isinstance(op, For):
            for dot in [each for each in op.body if isinstance(each, Mma)]:
                op = _with_room_for(dot, op, sizes, room)
        return (op,)

    return expand(body, rewrite)


def _with_room_for(dot: Mma, loop: For, sizes: Mapping[Value, int], room: int) -> For:
    def fits(before: Block, rest: Block) -> bool:
        live = {*free_values(rest), *loop.yields} - {value for op in rest for value in results(op)}
        held = {operand for each in _running(before, dot) for operand in (each.a, each.b) if isinstance(operand, Value)}
        return sum(sizes.get(value, 0) for value in (live | held | {dot.result}) - {dot.accumulator}) <= room

    position = loop.body.index(dot)
    before, rest = loop.body[:position], loop.body[position:]
    running = _running(before, dot)
    if not running or fits(before, rest):
        return loop
    # A pipeline's second stage in an iteration may be waiting for the release of its first.
    pipelines = [op.pipeline for op in loop.body if isinstance(op, Advance) and op.pipeline.has_barriers]
    for early in ((), _narrowing(running, rest) if len(pipelines) == len(set(pipelines)) else ()):
        start, end = (*before, MmaWait(0), *early), tuple(op for op in rest if op not in early)
        if fits(start, end):
            return replace(loop, body=(*start, *end))
    return loop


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
