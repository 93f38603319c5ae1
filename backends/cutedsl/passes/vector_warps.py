"""Gives the one-dimensional work of a loop with a dot to warps that run ahead of the compute role.

    for t:                              vectors:  for t: w = exp(cumsum(load d[t]));  acquire;  w -> stage;  commit
        w = exp(cumsum(load d[t]))      compute:  for t: w = stage;  acc += (xs * w).T @ xs
        acc += (xs * w).T @ xs

That work is a chain of latencies, so the warps that the other producers leave of their warpgroup take the loop's
iterations in rotation.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from tilec.analysis.dataflow import Dataflow, read_after_write
from tilec.backends.cutedsl.passes.specialise_warps import PRODUCER_WARPS
from tilec.backends.cutedsl.plan import (
    Buffer,
    Identity,
    LoadGlobal,
    LoadShared,
    Pipeline,
    Plan,
    ProducerAcquire,
    ProducerCommit,
    Role,
    StoreShared,
    View,
    advance,
)
from tilec.backends.cutedsl.plan.handover import Handover, consumer_body, producer_body
from tilec.backends.cutedsl.plan.pipelines import counter
from tilec.ir import I32, Block, Dot, For, If, Op, Value, Window
from tilec.ir.builder import Builder
from tilec.ir.walk import blocks, results, users, uses, walk

LEAST_STAGES = 3
LONGEST_VECTOR = 256
MOST_SCALES = 1024


def vector_warps(plan: Plan) -> Plan:
    compute, *producers = plan.roles
    spare = PRODUCER_WARPS - sum(role.all_warps for role in producers)
    if not producers or not spare:
        return plan
    vectors = _Vectors(plan, spare)
    vectors.find(compute.body)
    if not vectors.handovers:
        return plan
    role = Role("vectors", 1, producer_body(compute.body, vectors.handovers), copies=spare)
    plan = plan.with_compute(consumer_body(compute.body, vectors.handovers))
    return replace(plan, roles=(*plan.roles, role)).with_pipelines(*vectors.pipelines)


def _inner_first(block: Block) -> Iterator[For]:
    for op in block:
        for inner in blocks(op):
            yield from _inner_first(inner)
        if isinstance(op, For):
            yield op


class _Vectors:
    """Finds the work on vectors and scalars that needs no matrix and no carried value, and so can run ahead."""

    def __init__(self, plan: Plan, warps: int) -> None:
        self.plan, self.warps = plan, warps
        self.handovers: dict[Op, Handover] = {}
        self.pipelines: list[Pipeline] = []

    def find(self, body: Block) -> None:
        tied, readers = self.tied_to_compute(body), users(body)
        for loop in _inner_first(body):
            # The compute role would wait for this loop's stage before it freed those that the warps fill first.
            if not self.handovers.keys().isdisjoint(walk(loop.body)):
                continue
            ahead: dict[Value, Op] = {}
            for op in loop.body:
                made = results(op)
                loads_vector = isinstance(op, LoadGlobal) and bool(op.result.shape)
                if made and not blocks(op) and made[0] not in tied and (loads_vector or ahead.keys() & uses(op)):
                    ahead |= dict.fromkeys(made, op)
            inside = set(ahead.values())
            handed_over = [value for value in ahead if not inside.issuperset(readers.get(value, ()))]
            if handed_over and any(isinstance(op, Dot) for op in loop.body):
                self.hand_over(ahead, handed_over)

    def tied_to_compute(self, body: Block) -> set[Value]:
        dataflow = Dataflow(body)
        seeds = [value for value in dataflow.inputs if not self.fits_a_warp(value)]
        for op in walk(body):
            if isinstance(op, (For, If, Window)):
                seeds += [value for value in results(op) if value.shape]
            # Every role can repeat a loop with no dot, such as a search for the bounds of the main one.
            if isinstance(op, For) and any(isinstance(inner, Dot) for inner in walk(op.body)):
                seeds += op.carried
        return dataflow.dependents([*seeds, *read_after_write(body)])

    def fits_a_warp(self, value: Value) -> bool:
        """A vector does, and so do the few scales that each row of a tile repeats, which are too narrow for TMA."""
        elements = prod(self.plan.geometry.extents(value.shape))
        if len(value.shape) == 2 and any(axis.groups for axis in value.shape):
            return elements <= MOST_SCALES
        return len(value.shape) < 2 and elements <= LONGEST_VECTOR

    def hand_over(self, ahead: dict[Value, Op], handed_over: list[Value]) -> None:
        # Each stage belongs to one warp. Warps that shared a stage could mistake each other's phase for their own.
        stages = -(-LEAST_STAGES // self.warps) * self.warps
        pipeline = replace(counter("vectors", stages), producer="warps", consumer_warps=self.plan.compute.warps)
        rotation = counter("rotation", self.warps)
        self.pipelines += [pipeline, rotation]
        step, rotate, ops = advance(pipeline), advance(rotation), list(dict.fromkeys(ahead.values()))
        views = {}
        for value in handed_over:
            buffer = Buffer(value.name, value.dtype, self.plan.geometry.extents(value.shape), pipeline=pipeline)
            views[value] = View(buffer, tuple(range(len(value.shape))), step.stage)
        for op in ops:
            fetch = tuple(LoadShared(each, views[each], location=op.location) for each in results(op) if each in views)
            self.handovers[op] = Handover((), (step, *fetch) if op is ops[0] else fetch)

        stores = [StoreShared(views[value], value, location=ahead[value].location) for value in handed_over]
        work = (*ops, ProducerAcquire(pipeline, *step.results), *stores, ProducerCommit(pipeline, step.stage))
        builder = Builder(ops[0].location)
        builder.ops += [step, rotate]
        copy = builder.define(Identity(Value(I32, name="copy"), "copy"))
        builder.emit(If((), builder.map("eq", rotate.stage, copy, name="mine"), work))
        self.handovers[ops[-1]] = replace(self.handovers[ops[-1]], producer=builder.finish())
