"""Splits the body into roles of warps. Each producer is the backward slice of what it hands over.

    for t:                          loader:   for t: acquire; tma_load x -> stage
        xs = async_load x[t, :]     vectors:  for t: w = exp(cumsum(load d[t])); acquire; w -> stage; commit
        w = exp(cumsum(load d[t]))  compute:  for t: xs = stage; w = stage; acc += (xs * w).T @ xs
        acc += (xs * w).T @ xs

The vectors role takes the one-dimensional work of an innermost loop with a dot. That work is a chain of latencies,
so three warps take the loop's iterations in rotation. `schedule` places the compute role's waits and releases.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from tilec.analysis.dataflow import Dataflow, read_after_write
from tilec.backends.cutedsl.passes.partial_boxes import partial_boxes_for
from tilec.backends.cutedsl.plan import (
    AsyncLoad,
    Buffer,
    ClearShared,
    Identity,
    LoadGlobal,
    LoadShared,
    Pipeline,
    Plan,
    ProducerAcquire,
    ProducerCommit,
    ProxyFence,
    Role,
    Slice,
    StoreShared,
    Sync,
    TmaLoad,
    View,
    advance,
)
from tilec.backends.cutedsl.plan.pipelines import MOST_STAGES, counter
from tilec.backends.cutedsl.plan.tma import origin_of, tensor_map
from tilec.ir import I32, Block, Dot, For, If, Op, Value, Window
from tilec.ir.builder import Builder
from tilec.ir.walk import blocks, map_blocks, results, users, uses, walk

VECTOR_WARPS = 3  # with the loader, one warpgroup
LONGEST_VECTOR = 256


@dataclass(frozen=True)
class _Handover:
    """The operations that stand in for one, in the producer and in the consumer."""

    producer: Block
    consumer: Block


def specialise_warps(plan: Plan) -> Plan:
    body = plan.compute.body
    loads, vectors = _Loads(plan), _Vectors(plan)
    loads.find(body)
    if loads.handovers:
        vectors.find(body)

    def producer(name: str, handovers: Mapping[Op, _Handover], copies: int = 1) -> Role:
        stand_ins = {op: each.producer for op, each in handovers.items()}
        own = set(walk(op for block in stand_ins.values() for op in block))
        return Role(name, 1, Dataflow(_replaced(body, stand_ins)).slice(lambda op: op.has_effect and op in own), copies)

    stand_ins = {op: each.consumer for op, each in (loads.handovers | vectors.handovers).items()}
    roles = [replace(plan.compute, body=Dataflow(_replaced(body, stand_ins)).slice(lambda op: op.has_effect))]
    if loads.handovers:
        roles.append(producer("loader", loads.handovers))
    if vectors.handovers:
        roles.append(producer("vectors", vectors.handovers, VECTOR_WARPS))
    return replace(plan, roles=tuple(roles)).with_pipelines(*loads.pipelines, *vectors.pipelines)


def _replaced(block: Block, stand_ins: Mapping[Op, Block]) -> Block:
    ops: list[Op] = []
    for op in block:
        ops += stand_ins[op] if op in stand_ins else [map_blocks(op, lambda inner: _replaced(inner, stand_ins))]
    return tuple(ops)


def _has_async_load(op: Op) -> bool:
    return any(isinstance(each, AsyncLoad) for each in walk([op]))


class _Loads:
    """Gives each asynchronous load a pipeline, a buffer and a TMA copy."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.handovers: dict[Op, _Handover] = {}
        self.pipelines: list[Pipeline] = []
        # An innermost loop has released its stages when it ends, so the next with like loads takes over its buffers.
        self.spare: dict[Hashable, list[Buffer]] = {}
        self.in_use: dict[Hashable, list[Buffer]] = {}

    def find(self, block: Block, in_loop: bool = False, is_loop_body: bool = False) -> None:
        """Loads share a pipeline unless a nested block lies between them, whose own loads could deadlock with it."""
        innermost = in_loop and not any(isinstance(op, For) and _has_async_load(op) for op in block)
        most_stages = MOST_STAGES if innermost else 2 if in_loop else 1
        for _, run in itertools.groupby(block, key=lambda op: bool(blocks(op))):
            ops = list(run)
            for op in ops:
                for inner in blocks(op):
                    self.find(inner, in_loop or isinstance(op, For), isinstance(op, For))
            operands = [op for op in ops if isinstance(op, AsyncLoad) and op.operand]
            others = [op for op in ops if isinstance(op, AsyncLoad) and not op.operand]
            for group in filter(None, (operands, others)):
                mainloop = innermost and (group is operands or not operands)
                buffers = self.buffers(group, mainloop, most_stages, reuses=innermost and is_loop_body)
                self.hand_over(group, buffers, in_loop)
        if innermost and is_loop_body and any(map(_has_async_load, block)):
            self.spare, self.in_use = self.spare | self.in_use, {}

    def buffers(self, loads: list[AsyncLoad], mainloop: bool, most_stages: int, reuses: bool) -> list[Buffer]:
        multicast = any(load.rank for load in loads)
        pipeline = Pipeline(
            "_".join(dict.fromkeys(load.access.tensor.name for load in loads)),
            producer="tma",
            consumer_warps=self.plan.compute.warps,
            release_reach="cluster" if multicast else "block",
            cluster=self.plan.cluster,
            most_stages=most_stages,
            mainloop=mainloop,
        )
        buffers = [self.buffer(load, pipeline) for load in loads]
        kind = (mainloop, multicast, *((buffer.dtype, buffer.extents, buffer.panel) for buffer in buffers))
        if reuses and kind in self.spare:
            buffers = self.spare.pop(kind)
        else:
            self.pipelines.append(pipeline)
        if reuses:
            self.in_use[kind] = buffers
        return buffers

    def dims(self, load: AsyncLoad) -> tuple[int, int]:
        return (0, 1) if self.plan.contiguous(load.access) else (1, 0)

    def buffer(self, load: AsyncLoad, pipeline: Pipeline) -> Buffer:
        geometry, dtype = self.plan.geometry, load.result.dtype
        stored = tuple(load.result.shape[dim] for dim in self.dims(load))
        name = load.result.name or load.access.tensor.name
        return Buffer(name, dtype, geometry.extents(stored), geometry.panel(dtype, stored), pipeline)

    def hand_over(self, loads: list[AsyncLoad], buffers: list[Buffer], in_loop: bool) -> None:
        pipeline = buffers[0].pipeline
        assert pipeline
        step = advance(pipeline)
        views = {load: View(buffer, self.dims(load), step.stage) for load, buffer in zip(loads, buffers, strict=True)}
        total = sum(view.buffer.bytes_moved(self.skipped_rows(load, view)) for load, view in views.items())
        for load, view in views.items():
            producer, consumer = Builder(load.location), Builder(load.location)
            if load is loads[0]:
                producer.ops += [step, ProducerAcquire(pipeline, *step.results, total, location=load.location)]
                consumer.emit(step)
            self.copy(load, view, in_loop, producer)
            self.clear_tails(load, view, consumer)
            consumer.emit(LoadShared(load.result, view, location=load.location))
            self.handovers[load] = _Handover(producer.finish(), consumer.finish())

    def skipped_rows(self, load: AsyncLoad, view: View) -> int:
        """Rows that only pad a tile to the tensor cores' height are not loaded, unless they are summed."""
        dim = view.dims.index(0)
        if dim in load.summed:
            return 0
        multiple = 8 * (self.plan.cluster if load.rank else 1)
        return view.buffer.extents[0] - -(-max(load.result.shape[dim].capacity, 1) // multiple) * multiple

    def copy(self, load: AsyncLoad, view: View, in_loop: bool, builder: Builder) -> None:
        plan, skipped, dim = self.plan, self.skipped_rows(load, view), view.dims.index(0)
        rows = view.buffer.extents[0] - skipped
        share = rows // plan.cluster if load.rank else rows
        described = tensor_map(load.access, view, "multicast" if load.rank else "load", share)
        origin = origin_of(load.access, described, builder, plan.bounds)
        real, partial = load.real[dim], None
        if real and in_loop and dim not in load.summed and plan.architecture.partial_boxes:
            partial = partial_boxes_for(real, described, rows)
        assert view.stage
        copy = TmaLoad(view.buffer, view.stage, described, origin, load.rank, skipped, partial, location=load.location)
        builder.emit(copy)

    def clear_tails(self, load: AsyncLoad, view: View, builder: Builder) -> None:
        """TMA zeroes only what is beyond the tensor, and a loop may stop before that."""
        slices = [index for index in load.access.indices if isinstance(index, Slice)]
        for dim, each in enumerate(slices):
            if each.count and dim in load.summed:
                short = builder.map("lt", each.count, self.plan.geometry.padded[each.axis], name="short")
                clear = ClearShared(view, dim, each.count, location=load.location)
                builder.emit(If((), short, (clear, ProxyFence(), Sync()), location=load.location))


class _Vectors:
    """Finds the work on vectors and scalars that needs no matrix and no carried value, and so can run ahead."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.handovers: dict[Op, _Handover] = {}
        self.pipelines: list[Pipeline] = []

    def find(self, body: Block) -> None:
        tied, readers = self.tied_to_compute(body), users(body)
        for loop in walk(body):
            if not isinstance(loop, For) or any(isinstance(op, For) for op in walk(loop.body)):
                continue
            ahead: dict[Value, Op] = {}
            for op in loop.body:
                made = results(op)
                loads_vector = isinstance(op, LoadGlobal) and len(op.result.shape) == 1
                if made and not blocks(op) and made[0] not in tied and (loads_vector or ahead.keys() & uses(op)):
                    ahead[made[0]] = op
            inside = set(ahead.values())
            handed_over = [value for value in ahead if not inside.issuperset(readers.get(value, ()))]
            if handed_over and any(isinstance(op, Dot) for op in loop.body):
                self.hand_over(ahead, handed_over)

    def tied_to_compute(self, body: Block) -> set[Value]:
        dataflow, geometry = Dataflow(body), self.plan.geometry
        seeds = [
            value
            for value in dataflow.inputs
            if len(value.shape) > 1 or any(extent > LONGEST_VECTOR for extent in geometry.extents(value.shape))
        ]
        for op in walk(body):
            if isinstance(op, (For, If, Window)):
                seeds += [value for value in results(op) if value.shape]
            if isinstance(op, For):
                seeds += op.carried
        return dataflow.dependents([*seeds, *read_after_write(body)])

    def hand_over(self, ahead: dict[Value, Op], handed_over: list[Value]) -> None:
        # Each warp has a stage to itself. One that shared stages could mistake another's phase for its own.
        pipeline = replace(counter("vectors", VECTOR_WARPS), producer="warps", consumer_warps=self.plan.compute.warps)
        rotation = counter("rotation", VECTOR_WARPS)
        self.pipelines += [pipeline, rotation]
        step, rotate, ops = advance(pipeline), advance(rotation), list(ahead.values())
        views = {}
        for value in handed_over:
            buffer = Buffer(value.name, value.dtype, self.plan.geometry.extents(value.shape), pipeline=pipeline)
            views[value] = View(buffer, (0,) * len(value.shape), step.stage)
        for value, op in ahead.items():
            fetch = (LoadShared(value, views[value], location=op.location),) if value in views else ()
            self.handovers[op] = _Handover((), (step, *fetch) if op is ops[0] else fetch)

        stores = [StoreShared(views[value], value, location=ahead[value].location) for value in handed_over]
        work = (*ops, ProducerAcquire(pipeline, *step.results), *stores, ProducerCommit(pipeline, step.stage))
        builder = Builder(ops[0].location)
        builder.ops += [step, rotate]
        copy = builder.define(Identity(Value(I32, name="copy"), "copy"))
        builder.emit(If((), builder.map("eq", rotate.stage, copy, name="mine"), work))
        self.handovers[ops[-1]] = replace(self.handovers[ops[-1]], producer=builder.finish())
