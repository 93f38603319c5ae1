"""Splits the body into roles. Each producer is the backward slice of what it hands over.

    for t:                          loader:   for t: wait empty; bulk read x -> slot
        xs = read x[t, :]           vectors:  for t: w = exp(cumsum(read d[t])); wait empty; w -> slot; arrive
        w = exp(cumsum(read d[t]))  compute:  for t: xs = slot; w = slot; acc += (xs * w).T @ xs
        acc += (xs * w).T @ xs

The vectors role takes the one-dimensional work of an innermost loop with a dot. That work is a chain of
latencies, so three warps take the turns of the loop in rotation. The compute role's waits and releases
are left to `overlap`.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.blackwell.target import BLACKWELL
from tilec.backends.cutedsl.context import Context
from tilec.backends.cutedsl.passes.persist import Launch
from tilec.backends.cutedsl.passes.place import Placement, read_after_write
from tilec.backends.cutedsl.passes.strips import strips_for
from tilec.backends.cutedsl.passes.tensor_maps import origin_of, tensor_map
from tilec.backends.cutedsl.plan import (
    Advance,
    Arrive,
    Buffer,
    BulkRead,
    ClearShared,
    Cut,
    Fence,
    Identity,
    Read,
    ReadShared,
    Ring,
    Role,
    Strips,
    Sync,
    TensorMap,
    View,
    Wait,
    WriteShared,
)
from tilec.ir import I32, Block, Dot, For, If, Op, Value, Window
from tilec.ir.builder import Builder
from tilec.ir.walk import blocks, map_blocks, results, users, uses, walk

DEEPEST = 8
VECTOR_WARPS = 3
LONGEST_VECTOR = 256


@dataclass(frozen=True)
class Pipeline:
    """What `allocate` must know to give a ring its slots."""

    ring: Ring
    least: int
    most: int
    deepens: bool = False  # it takes the schedule's `stages`
    everywhere: bool = False  # it is released in every block of the cluster


@dataclass(frozen=True)
class _Handover:
    """The operations that stand in for one, in the producer and in the consumer."""

    producer: Block
    consumer: Block


def split_roles(
    launch: Launch, placement: Placement, cluster: int, context: Context
) -> tuple[list[Role], list[Pipeline]]:
    splitter = _Splitter(launch, placement, cluster, context)
    splitter.find_bulk(launch.body, in_loop=False)
    if placement.bulk:
        splitter.find_vectors()

    def role(name: str, warps: int, stand_ins: dict[Op, Block], copies: int = 1) -> Role:
        own = set(walk(op for block in stand_ins.values() for op in block))
        keep = (lambda op: (not results(op)) and op in own) if name != "compute" else (lambda op: not results(op))
        return Role(name, warps, Dataflow(_replaced(launch.body, stand_ins)).slice(keep), copies)

    consumer = {op: each.consumer for op, each in (splitter.bulk | splitter.vectors).items()}
    roles = [role("compute", context.geometry.warps, consumer)]
    if splitter.bulk:
        roles.append(role("loader", 1, {op: each.producer for op, each in splitter.bulk.items()}))
    if splitter.vectors:
        roles.append(role("vectors", 1, {op: each.producer for op, each in splitter.vectors.items()}, VECTOR_WARPS))
    return roles, splitter.pipelines


def _replaced(block: Block, stand_ins: dict[Op, Block]) -> Block:
    return tuple(
        new for op in block for new in stand_ins.get(op, (map_blocks(op, lambda inner: _replaced(inner, stand_ins)),))
    )


def advance(ring: Ring) -> Advance:
    return Advance((Value(I32, name=f"{ring.name}_slot"), Value(I32, name=f"{ring.name}_phase")), ring)


class _Splitter:
    def __init__(self, launch: Launch, placement: Placement, cluster: int, context: Context) -> None:
        self.launch, self.placement, self.cluster, self.context = launch, placement, cluster, context
        self.bulk: dict[Op, _Handover] = {}
        self.vectors: dict[Op, _Handover] = {}
        self.pipelines: list[Pipeline] = []
        # An innermost loop has released its slots when it ends, so the next one with like loads takes its rings.
        self.spare: dict[Hashable, list[Buffer]] = {}
        self.held: dict[Hashable, list[Buffer]] = {}

    def find_bulk(self, block: Block, in_loop: bool, loop_body: bool = False) -> None:
        """Loads share a ring unless a nested block lies between them, whose own loads could deadlock with it."""
        innermost = in_loop and not any(isinstance(op, For) and any(map(self.is_bulk, walk([op]))) for op in block)
        for nested, run in itertools.groupby(block, key=lambda op: bool(blocks(op))):
            ops = list(run)
            for op in ops if nested else ():
                for inner in blocks(op):
                    self.find_bulk(inner, in_loop or isinstance(op, For), isinstance(op, For))
            reads = [op for op in ops if isinstance(op, Read) and self.is_bulk(op)]
            operands = [read for read in reads if read.result in self.placement.operands]
            others = [read for read in reads if read not in operands]
            for group in filter(None, (operands, others)):
                deepens = innermost and (group is operands or not operands)
                most = DEEPEST if innermost else 2 if in_loop else 1
                buffers = self.buffers(group, deepens, most, reuses=innermost and loop_body)
                self.hand_over_bulk(group, buffers, in_loop)
        if innermost and loop_body and any(map(self.is_bulk, walk(block))):
            self.spare, self.held = self.spare | self.held, {}

    def is_bulk(self, op: Op) -> bool:
        return isinstance(op, Read) and op.result in self.placement.bulk

    def buffers(self, reads: list[Read], deepens: bool, most: int, reuses: bool) -> list[Buffer]:
        everywhere = any(read.result in self.launch.multicast for read in reads)
        name = "_".join(dict.fromkeys(read.access.tensor.name for read in reads))
        ring = Ring(name, 1, self.context.geometry.warps * (self.cluster if everywhere else 1))
        buffers = [self.buffer(read, ring) for read in reads]
        kind = (deepens, everywhere, *((buffer.dtype, buffer.extents, buffer.panel) for buffer in buffers))
        if reuses and kind in self.spare:
            buffers = self.spare.pop(kind)
        else:
            self.pipelines.append(Pipeline(ring, 1, most, deepens, everywhere))
        if reuses:
            self.held[kind] = buffers
        return buffers

    def hand_over_bulk(self, reads: list[Read], buffers: list[Buffer], in_loop: bool) -> None:
        ring = buffers[0].ring
        assert ring
        step = advance(ring)
        slot, phase = step.results
        views = {read: View(buffer, self.dims(read), slot) for read, buffer in zip(reads, buffers, strict=True)}
        rows = {read: self.rows_to_move(read, view) for read, view in views.items()}
        total = sum(view.buffer.bytes // view.buffer.extents[0] * rows[read] for read, view in views.items())
        for read, view in views.items():
            producer, consumer = Builder(read.location), Builder(read.location)
            if read is reads[0]:
                producer.ops += [step, Wait(ring, "empty", slot, phase), Arrive(ring, "full", slot, total)]
                consumer.emit(step)
            shared = read.result in self.launch.multicast
            sharers = self.cluster if shared else 1
            copier = tensor_map(read.access, view, "multicast" if shared else "read", rows[read] // sharers)
            origin = origin_of(read.access, copier, producer, self.context)
            rank = self.launch.rank if shared else None
            skipped = view.buffer.extents[0] - rows[read]
            strips = self.strips(read, view, copier) if in_loop else None
            producer.emit(BulkRead(view.buffer, slot, copier, origin, rank, skipped, strips, location=read.location))
            self.clear_tails(read, view, consumer)
            consumer.emit(ReadShared(read.result, view, location=read.location))
            self.bulk[read] = _Handover(producer.finish(), consumer.finish())

    def rows_to_move(self, read: Read, view: View) -> int:
        """Rows that only pad a tile to the tensor cores' height are left alone, unless they are summed."""
        dim, grain = view.dims.index(0), 8 * (self.cluster if read.result in self.launch.multicast else 1)
        if (read.result, dim) in self.placement.summed:
            return view.buffer.extents[0]
        return -(-max(read.result.shape[dim].capacity, 1) // grain) * grain

    def strips(self, read: Read, view: View, whole: TensorMap) -> Strips | None:
        dim = view.dims.index(0)
        real = self.launch.real.get(read.result.shape[dim])
        if not real or (read.result, dim) in self.placement.summed or self.context.variant.target.arch in BLACKWELL:
            return None
        return strips_for(real, whole, self.rows_to_move(read, view))

    def dims(self, read: Read) -> tuple[int, int]:
        return (0, 1) if self.context.contiguous(read.access) else (1, 0)

    def buffer(self, read: Read, ring: Ring) -> Buffer:
        stored = tuple(read.result.shape[dim] for dim in self.dims(read))
        name, dtype, geometry = read.result.name or read.access.tensor.name, read.result.dtype, self.context.geometry
        return Buffer(name, dtype, geometry.extents(stored), geometry.panel(dtype, stored), ring)

    def clear_tails(self, read: Read, view: View, builder: Builder) -> None:
        """The copy engine zeroes only what is beyond the tensor, and a loop may stop before that."""
        cuts = [index for index in read.access.indices if isinstance(index, Cut)]
        for dim, cut in enumerate(cuts):
            if cut.count and (read.result, dim) in self.placement.summed:
                short = builder.map("lt", cut.count, self.context.geometry.padded[cut.axis], name="short")
                clear = ClearShared(view, dim, cut.count, location=read.location)
                builder.emit(If((), short, (clear, Fence(), Sync()), location=read.location))

    def find_vectors(self) -> None:
        body, padded = self.launch.body, self.context.geometry.padded
        flow, readers = Dataflow(body), users(body)
        seeds = [v for v in flow.inputs if len(v.shape) > 1 or any(padded[axis] > LONGEST_VECTOR for axis in v.shape)]
        seeds += [v for op in walk(body) if isinstance(op, (For, If, Window)) for v in results(op) if v.shape]
        seeds += [value for op in walk(body) if isinstance(op, For) for value in op.carried]
        late = flow.dependents([*seeds, *read_after_write(body)])
        for loop in walk(body):
            if not isinstance(loop, For) or any(isinstance(op, For) for op in walk(loop.body)):
                continue
            ahead: dict[Value, Op] = {}
            for op in loop.body:
                made = results(op)
                starts = isinstance(op, Read) and len(op.result.shape) == 1
                if made and not blocks(op) and made[0] not in late and (starts or ahead.keys() & uses(op)):
                    ahead[made[0]] = op
            inside = set(ahead.values())
            crossing = [value for value in ahead if not inside.issuperset(readers.get(value, ()))]
            if crossing and any(isinstance(op, Dot) for op in loop.body):
                self.hand_over_vectors(ahead, crossing)

    def hand_over_vectors(self, ahead: dict[Value, Op], crossing: list[Value]) -> None:
        ring, turns = Ring("vectors", 1, self.context.geometry.warps), Ring("turn")
        # A slot for each warp. One that shared slots could mistake another's phase for its own.
        self.pipelines += [Pipeline(each, VECTOR_WARPS, VECTOR_WARPS) for each in (ring, turns)]
        step, turn, ops = advance(ring), advance(turns), list(ahead.values())
        slot, phase = step.results
        views = {
            v: View(
                Buffer(v.name, v.dtype, self.context.geometry.extents(v.shape), ring=ring), (0,) * len(v.shape), slot
            )
            for v in crossing
        }
        for value, op in ahead.items():
            arrival = (ReadShared(value, views[value], location=op.location),) if value in views else ()
            self.vectors[op] = _Handover((), (step, *arrival) if op is ops[0] else arrival)
        writes = [WriteShared(views[value], value, location=ahead[value].location) for value in crossing]
        work = (*ops, Wait(ring, "empty", slot, phase), *writes, Arrive(ring, "full", slot))
        builder = Builder(ops[0].location)
        builder.ops += [step, turn]
        copy = builder.define(Identity(Value(I32, name="copy"), "copy"))
        builder.emit(If((), builder.map("eq", turn.results[0], copy, name="mine"), work))
        self.vectors[ops[-1]] = replace(self.vectors[ops[-1]], producer=builder.finish())
