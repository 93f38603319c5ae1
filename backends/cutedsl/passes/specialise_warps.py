"""Gives the asynchronous loads to a producer role, the loader. It is the backward slice of what it hands over.

    for k:                                  loader:   r = load rows[m]
        x = async_load a[rows[m], k]                  for k: acquire; tma_load b; acquire; copy_async a[r, k]; commit
        acc += x @ async_load b[k, n]       compute:  for k: acc += a's stage @ b's stage

One warp is enough to start TMA copies. A warp starts a `cp.async` only every 50 cycles or so, so for those the loader
is a whole warpgroup, and it keeps a gather's indices in registers for as long as they do not change. `schedule` places
the compute role's waits and releases.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from tilec.analysis.dataflow import untransposed
from tilec.backends.cutedsl.passes.allocate_shared import mainloop_depth
from tilec.backends.cutedsl.passes.delay_dots import final_accumulation
from tilec.backends.cutedsl.passes.partial_boxes import partial_boxes_for
from tilec.backends.cutedsl.plan import (
    Advance,
    AsyncLoad,
    Buffer,
    ClearShared,
    CopyAsync,
    LoadShared,
    Pipeline,
    Plan,
    ProducerAcquire,
    ProducerCommit,
    ProxyFence,
    Role,
    Slice,
    Sync,
    TmaLoad,
    View,
    advance,
)
from tilec.backends.cutedsl.plan.cp_async import chunk_layout
from tilec.backends.cutedsl.plan.handover import Handover, consumer_body, producer_body
from tilec.backends.cutedsl.plan.lookahead import work_ahead
from tilec.backends.cutedsl.plan.pipelines import MOST_STAGES
from tilec.backends.cutedsl.plan.tma import origin_of, tensor_map
from tilec.ir import Arrange, Block, Dot, For, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import blocks, defines, definitions, expand, free_values, results, users, uses, walk
from tilec.variant import ALIGNMENT

PRODUCER_WARPS = 4  # one warpgroup for all producers, as a second would take registers from the compute role


def specialise_warps(plan: Plan) -> Plan:
    specialised = _with_loader(plan)
    if specialised is plan or plan.uses_tmem or mainloop_depth(specialised) >= 0:
        return specialised
    return _with_loader(plan, _lesser_loads(plan.compute.body))


def _with_loader(plan: Plan, lesser: frozenset[Op] = frozenset()) -> Plan:
    body, loads = plan.compute.body, _Loads(plan, lesser)
    loads.find(body)
    if not loads.handovers:
        return plan
    loader = Role("loader", 1, producer_body(body, loads.handovers))
    if any(isinstance(op, CopyAsync) for op in walk(loader.body)):
        loader = replace(loader, warps=PRODUCER_WARPS, body=_with_invariants_hoisted(loader.body))
    compute = replace(plan.compute, body=consumer_body(body, loads.handovers))
    return replace(plan, roles=(compute, loader)).with_pipelines(*loads.pipelines)


def _with_invariants_hoisted(block: Block) -> Block:
    """A producer reads no tensor that the grid writes, and a load is safe at any address, so loads may move too."""

    def hoist(op: Op) -> Block:
        if not isinstance(op, For):
            return (op,)
        varying = set(defines(op))
        before, inside = list[Op](), list[Op]()
        for each in op.body:
            stays = each.has_effect or blocks(each) or isinstance(each, Advance) or varying.intersection(uses(each))
            (inside if stays else before).append(each)
            varying.update(results(each) if stays else ())
        return (*before, replace(op, body=tuple(inside)))

    return expand(block, hoist)


def _has_async_load(op: Op) -> bool:
    return any(isinstance(each, AsyncLoad) for each in walk([op]))


def _ways_to_go(block: Block) -> dict[Value, int]:
    """For each value, the most steps of arithmetic that follow from it, one after another, in this block."""
    ways: dict[Value, int] = {}
    for op in reversed(block):
        way = max((ways.get(value, 0) for value in results(op)), default=0) + (not isinstance(op, Arrange))
        ways |= {value: max(way, ways.get(value, 0)) for value in free_values((op,))}
    return ways


def _late_operands(body: Block) -> set[Value]:
    """The loads that only a loop's last dot reads. That may run late or in another warp, so they share no stage."""
    defined, readers = definitions(body), users(body)
    dots = filter(None, (final_accumulation(op) for op in walk(body) if isinstance(op, For)))
    sources = {
        untransposed(operand, defined) for dot in dots for operand in (dot.a, dot.b) if isinstance(operand, Value)
    }
    return {value for value in sources if len(readers[value]) == 1}


class _Kind(NamedTuple):
    """Neighbouring loads of one kind share a pipeline."""

    operand: bool
    late: bool
    method: str


def _kinds(plan: Plan) -> dict[AsyncLoad, _Kind]:
    """A load is of one kind in all the loops that a mask was split into, so that they can share their stages.

    Not on Blackwell, where the kind also decides which role releases a stage.
    """
    body, late = plan.compute.body, _late_operands(plan.compute.body)
    kinds = {op: _Kind(op.operand, op.result in late, op.method) for op in walk(body) if isinstance(op, AsyncLoad)}
    copies: dict[Hashable, list[list[AsyncLoad]]] = {}
    for loop in (op for op in walk(body) if isinstance(op, For) and not plan.uses_tmem):
        loads = [op for op in loop.body if isinstance(op, AsyncLoad)]
        copies.setdefault(tuple((op.access.tensor, op.location, op.method) for op in loads), []).append(loads)
    for alike in (each for loops in copies.values() for each in zip(*loops, strict=True)):
        kind = _Kind(any(op.operand for op in alike), any(op.result in late for op in alike), alike[0].method)
        kinds |= dict.fromkeys(alike, kind)
    return kinds


def _lesser_loads(body: Block) -> frozenset[Op]:
    """Those of the loops with fewer dots than another. They can do with one stage, unless a dot of theirs runs late."""
    dots = {op: sum(isinstance(each, Dot) for each in op.body) for op in walk(body) if isinstance(op, For)}
    lesser = (loop for loop, count in dots.items() if count < max(dots.values()) and not final_accumulation(loop))
    return frozenset(op for loop in lesser for op in loop.body if isinstance(op, AsyncLoad))


class _Loads:
    """Gives each asynchronous load a pipeline, a buffer and a copy."""

    def __init__(self, plan: Plan, lesser: frozenset[Op]) -> None:
        self.plan, self.lesser = plan, lesser
        self.kinds = _kinds(plan)
        # The compute role never enters a loop that runs ahead, so it could not release stages that the two shared.
        self.ahead = {op for _, ops in work_ahead(plan.compute.body, plan.ahead) for op in walk(ops)}
        self.handovers: dict[Op, Handover] = {}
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
            loads = [op for op in ops if isinstance(op, AsyncLoad)]
            has_operands = any(self.kinds[load].operand for load in loads)
            groups = []
            for operand, late, method in itertools.product((True, False), (False, True), ("tma", "cp.async")):
                if group := [load for load in loads if self.kinds[load] == (operand, late, method)]:
                    mainloop = innermost and (operand or not has_operands) and group[0] not in self.lesser
                    reuses = innermost and is_loop_body and group[0] not in self.ahead
                    buffers = self.buffers(group, mainloop, most_stages, reuses)
                    self.hand_over(group, buffers, in_loop)
                    groups.append(group)
            if in_loop:
                self.start_in_order_of_need(loads, groups, block)
        if innermost and is_loop_body and any(map(_has_async_load, block)):
            self.spare, self.in_use = self.spare | self.in_use, {}

    def start_in_order_of_need(self, loads: list[AsyncLoad], groups: list[list[AsyncLoad]], block: Block) -> None:
        """The loader waits for each stage in turn, and that of the load with the longest way to go is free first."""
        ways = _ways_to_go(block)
        urgency = {load: max(ways.get(each.result, 0) for each in group) for group in groups for load in group}
        if (ordered := sorted(loads, key=lambda load: -urgency[load])) != loads:
            copies = tuple(op for load in ordered for op in self.handovers[load].producer)
            for load in loads:
                self.handovers[load] = replace(self.handovers[load], producer=copies if load is loads[-1] else ())

    def buffers(self, loads: list[AsyncLoad], mainloop: bool, most_stages: int, reuses: bool) -> list[Buffer]:
        method, cluster = loads[0].method, self.plan.cluster
        sharers = tuple(sorted({(load.multicast.blocks, load.multicast.stride) for load in loads if load.multicast}))
        pipeline = Pipeline(
            "_".join(dict.fromkeys(load.access.tensor.name for load in loads)),
            producer=method,
            producer_warps=1 if method == "tma" else PRODUCER_WARPS,
            plain=method == "cp.async",
            consumer_warps=self.plan.compute.warps,
            release_reach="cluster" if sharers == ((cluster, 1),) else "sharers" if sharers else "block",
            cluster=cluster,
            sharers=sharers,
            most_stages=most_stages,
            mainloop=mainloop,
        )
        buffers = [self.buffer(load, pipeline) for load in loads]
        kind = (
            method,
            self.kinds[loads[0]].late,
            mainloop,
            sharers,
            *((buffer.dtype, buffer.extents, buffer.panel) for buffer in buffers),
        )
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
        by_tma = pipeline.producer == "tma"
        total = sum(view.buffer.bytes_moved(self.skipped_rows(load, view)) for load, view in views.items())
        for load, view in views.items():
            producer, consumer = Builder(load.location), Builder(load.location)
            if load is loads[0]:
                producer.ops += [
                    step,
                    ProducerAcquire(pipeline, *step.results, total if by_tma else 0, location=load.location),
                ]
                consumer.emit(step)
            if by_tma:
                self.tma_copy(load, view, in_loop, producer)
            else:
                layout, aligned = chunk_layout(view, PRODUCER_WARPS), self.plan.alignment(load.access) == ALIGNMENT
                producer.emit(CopyAsync(view, load.access, layout, aligned, location=load.location))
            if not by_tma and load is loads[-1]:
                producer.emit(ProducerCommit(pipeline, step.stage, location=load.location))
            self.clear_tails(load, view, consumer)
            consumer.emit(LoadShared(load.result, view, location=load.location))
            self.handovers[load] = Handover(producer.finish(), consumer.finish())

    def skipped_rows(self, load: AsyncLoad, view: View) -> int:
        """Rows that only pad a tile to the tensor cores' height are not loaded, unless they are summed."""
        dim = view.dims.index(0)
        if dim in load.summed:
            return 0
        multiple = 8 * (load.multicast.blocks if load.multicast else 1)
        return view.buffer.extents[0] - -(-max(load.result.shape[dim].capacity, 1) // multiple) * multiple

    def tma_copy(self, load: AsyncLoad, view: View, in_loop: bool, builder: Builder) -> None:
        plan, skipped, dim = self.plan, self.skipped_rows(load, view), view.dims.index(0)
        rows = view.buffer.extents[0] - skipped
        share = rows // load.multicast.blocks if load.multicast else rows
        described = tensor_map(load.access, view, "multicast" if load.multicast else "load", share)
        origin = origin_of(load.access, described, builder, plan.bounds)
        real, partial = load.real[dim], None
        if real and in_loop and dim not in load.summed and plan.architecture.partial_boxes:
            partial = partial_boxes_for(real, described, rows, rows // share)
        assert view.stage
        copy = TmaLoad(view.buffer, view.stage, described, origin, load.multicast, skipped, partial)
        builder.emit(replace(copy, location=load.location))

    def clear_tails(self, load: AsyncLoad, view: View, builder: Builder) -> None:
        """TMA zeroes only what is beyond the tensor, and a loop may stop before that."""
        slices = [index for index in load.access.indices if isinstance(index, Slice)]
        for dim, each in enumerate(slices):
            if each.count and dim in load.summed:
                short = builder.map("lt", each.count, self.plan.geometry.padded[each.axis], name="short")
                clear = ClearShared(view, dim, each.count, location=load.location)
                builder.emit(If((), short, (clear, ProxyFence(), Sync()), location=load.location))
