"""Lets the tensor cores and the producers run ahead of the compute role.

Loads, stores and dots keep the order of the source. Arithmetic sinks to its first use and so does every
wait, and a slot is released after its last reader:

    s = q @ k;  p = exp(s);  u = a @ b;  o = p @ v        mma s;  mma u;  wait for s;  p = exp(s);  mma o

A loop that only accumulates leaves its dots running into the next turn, and releases each slot a turn late.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tilec.backends.cutedsl.passes.roles import Pipeline
from tilec.backends.cutedsl.plan import (
    Advance,
    Arrive,
    Buffer,
    Fill,
    Mma,
    MmaWait,
    ReadShared,
    Ring,
    View,
    Wait,
    WriteShared,
    buffers_of,
)
from tilec.ir import I32, Arrange, Block, Const, For, If, Iota, Map, Op, Reduce, Scan, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import free_values, map_blocks, results, uses, walk

SINKS: tuple[type[Op], ...] = (Const, Map, Iota, Arrange, Fill, ReadShared)


def overlap(body: Block, pipelines: list[Pipeline], may_lag: bool) -> Block:
    """Releasing late takes a second slot, without which `may_lag` must be false."""
    # Reducing early frees registers for the dots; with no dots, it is better to have all loads in flight.
    sinks = SINKS if any(isinstance(op, Mma) for op in walk(body)) else (*SINKS, Reduce, Scan)
    body = _sink(body, sinks)
    return _Scheduler(body, pipelines, may_lag).block(body)


def _sink(block: Block, sinks: tuple[type[Op], ...]) -> Block:
    position = {op: number for number, op in enumerate(block)}
    waiting: dict[Value, Op] = {}
    ordered: list[Op] = []
    for op in block:
        if type(op) in sinks:
            waiting[results(op)[0]] = op
            continue
        needed, frontier = [], free_values((op,))
        while frontier:
            if earlier := waiting.pop(frontier.pop(), None):
                needed.append(earlier)
                frontier += uses(earlier)
        ordered += sorted(needed, key=position.__getitem__)
        ordered.append(map_blocks(op, lambda inner: _sink(inner, sinks)))
    return (*ordered, *waiting.values())


def _touched(op: Op) -> list[Buffer]:
    return [buffer for each in walk([op]) for buffer in buffers_of(each)]


def _finish(running: list[Mma], count: int) -> MmaWait:
    """Waits for the first `count` of the running dots, and takes them off the list."""
    done, running[:] = running[:count], running[count:]
    chained = {mma.accumulator for mma in done + running}
    ready = tuple(mma.result for mma in done if mma.result not in chained)
    return MmaWait(len(running), ready, tuple(buffer for mma in done for buffer in buffers_of(mma)))


class _Scheduler:
    def __init__(self, body: Block, pipelines: list[Pipeline], may_lag: bool) -> None:
        self.everywhere = {pipeline.ring for pipeline in pipelines if pipeline.everywhere}
        self.shallow = {pipeline.ring for pipeline in pipelines if not pipeline.deepens}
        self.use_counts = Counter(value for op in walk(body) for value in uses(op))
        self.may_lag = may_lag
        sums = {op.result for op in walk(body) if isinstance(op, Mma)}
        loops = [op for op in walk(body) if isinstance(op, For) and not (may_lag and self.only_accumulates(op))]
        self.carried = {old for op in loops for old, new in zip(op.carried, op.yields, strict=True) if new in sums}

    def block(self, block: Block) -> Block:
        running: list[Mma] = []
        ops = self.with_waits(block, running)
        return self.with_rings([*ops, _finish(running, len(running))] if running else ops)

    def with_waits(self, block: Block, running: list[Mma]) -> list[Op]:
        ops: list[Op] = []
        for op in block:
            needed = set(free_values((op,)))
            if isinstance(op, Mma):
                needed -= {mma.result for mma in running if self.continues(op, mma.result, mma)}
            nested = not isinstance(op, Mma) and any(isinstance(each, (Mma, For)) for each in walk([op]))
            if count := max((n + 1 for n, mma in enumerate(running) if nested or mma.result in needed), default=0):
                ops.append(_finish(running, count))
            elif running and needed & self.carried and not any(isinstance(each, MmaWait) for each in ops):
                # It waits for nothing. Without it ptxas takes the last turn's sums for unfinished, and drains the pipe.
                ops.append(MmaWait(len(running)))
            if isinstance(op, Mma):
                running.append(op)
            ops += self.loop(op) if isinstance(op, For) else [map_blocks(op, self.block)]
        return ops

    def continues(self, mma: Mma, value: Value, earlier: Mma) -> bool:
        """Whether `mma` may add to `value` while `earlier` is still making it."""
        alike = (mma.shape, mma.transposed) == (earlier.shape, earlier.transposed)
        return alike and mma.accumulator is value and self.use_counts[value] == 1

    def only_accumulates(self, loop: For) -> bool:
        mmas = {op.result: op for op in loop.body if isinstance(op, Mma)}
        written = {op.view.buffer for op in walk(loop.body) if isinstance(op, WriteShared)}
        previous = {carried: mmas[new] for carried, new in zip(loop.carried, loop.yields, strict=True) if new in mmas}
        kept = {mma.accumulator for mma in mmas.values()} | set(loop.yields)
        for mma in mmas.values():
            earlier = mma.accumulator and (mmas | previous).get(mma.accumulator)
            if not (mma.accumulator and earlier and self.continues(mma, mma.accumulator, earlier)):
                return False
            if self.use_counts[mma.result] != 1 or mma.result not in kept:
                return False
            if not all(isinstance(operand, View) and operand.buffer not in written for operand in (mma.a, mma.b)):
                return False
        rings = {buffer.ring for mma in mmas.values() for buffer in buffers_of(mma)}
        if any(isinstance(op, Advance) and op.ring in rings & self.shallow for op in loop.body):
            return False
        return bool(mmas) and sum(isinstance(op, (Mma, For)) for op in walk(loop.body)) == len(mmas)

    def loop(self, loop: For) -> Iterable[Op]:
        if not (self.may_lag and self.only_accumulates(loop)):
            return [map_blocks(loop, self.block)]
        running: list[Mma] = []
        ops = self.with_waits(loop.body, running)
        buffers = tuple(buffer for mma in running for buffer in buffers_of(mma))
        late = {
            op.ring: op.results[0] for op in ops if isinstance(op, Advance) and op.ring in {b.ring for b in buffers}
        }
        held, last = ([Value(I32, name=f"{ring.name}_held") for ring in late] for _ in range(2))
        builder = Builder(loop.location)
        nothing = [builder.const(-1, I32) for _ in late]
        body = (*self.with_rings(ops, late), MmaWait(len(running)), *self.release_held(late, held))
        lists = {"results": last, "initial": nothing, "carried": held, "yields": list(late.values())}
        extended = {name: (*getattr(loop, name), *values) for name, values in lists.items()}
        made = {mma.result for mma in running}
        ready = tuple(result for result, new in zip(loop.results, loop.yields, strict=True) if new in made)
        drain = MmaWait(0, ready, buffers)
        return [*builder.finish(), replace(loop, body=body, **extended), drain, *self.release_held(late, last)]  # type: ignore[arg-type]

    def release(self, ring: Ring, slot: Value) -> Arrive:
        return Arrive(ring, "empty", slot, everywhere=ring in self.everywhere)

    def release_held(self, rings: Iterable[Ring], slots: list[Value]) -> Block:
        builder = Builder()
        for ring, slot in zip(rings, slots, strict=True):
            builder.emit(If((), builder.map("ge", slot, 0, name="holds"), (self.release(ring, slot),)))
        return builder.finish()

    def with_rings(self, ops: list[Op], late: Iterable[Ring] = ()) -> Block:
        touched = [{buffer.ring for buffer in _touched(op)} for op in ops]
        before: dict[int, list[Op]] = {}
        after: dict[int, list[Op]] = {}
        for position, op in enumerate(ops):
            if isinstance(op, Advance) and op.ring.fillers:
                readers = [number for number, rings in enumerate(touched) if op.ring in rings] or [position + 1]
                before.setdefault(readers[0], []).append(Wait(op.ring, "full", *op.results))
                if op.ring not in late:
                    after.setdefault(readers[-1], []).append(self.release(op.ring, op.results[0]))
        return tuple(new for n, op in enumerate(ops) for new in (*before.get(n, ()), op, *after.get(n, ())))
