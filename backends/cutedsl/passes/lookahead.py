"""Gives the dots of a recurrence that do not need its state to a warpgroup that runs ahead of the compute role.

    for t:                              lookahead:  for t: w = invert(k @ k.T);  acquire;  w -> stage;  commit
        w = invert(k @ k.T)             compute:    for t: w = stage;  s += k.T @ (w @ (v - k @ s))
        s += k.T @ (w @ (v - k @ s))

Each of the two is a chain of dots that wait for each other, and the tensor cores now have both to choose from. Both
roles read the loader's stages, and each computes for itself whatever else needs no dot.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import (
    Advance,
    Buffer,
    LoadShared,
    Pipeline,
    Plan,
    Role,
    StoreShared,
    View,
    advance,
    buffers_of,
)
from tilec.backends.cutedsl.plan.handover import with_stand_ins
from tilec.backends.cutedsl.plan.issuer import clears
from tilec.backends.cutedsl.plan.lookahead import LOOKAHEAD_WARPS, work_ahead
from tilec.backends.cutedsl.plan.rewriting import shared_pipelines_in, with_properties
from tilec.ir import Block, For, Op, Value
from tilec.ir.walk import results, walk

STAGES = 2


def lookahead(plan: Plan) -> Plan:
    if not plan.ahead:
        return plan
    split = _Split(plan)
    ahead, behind = split.bodies()
    roles = (replace(plan.compute, body=behind), Role("lookahead", LOOKAHEAD_WARPS, ahead, computes=True))
    counted = {
        pipeline: replace(pipeline, consumer_warps=warps)
        for pipeline in plan.pipelines
        if (warps := sum(role.warps for role in roles if pipeline in shared_pipelines_in(role.body)))
    }
    plan = replace(plan, roles=(*roles, *plan.roles[1:])).with_pipelines(
        *(step.pipeline for step in split.steps.values())
    )
    return with_properties(plan, counted)


class _Split:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.body = plan, plan.compute.body
        self.steps: dict[Op, Advance] = {}  # by the first operation of their loop
        self.fetches: dict[Op, tuple[LoadShared, ...]] = {}
        for loop, ops in work_ahead(self.body, plan.ahead):
            self.offer(loop, ops)

    def offer(self, loop: For, ops: list[Op]) -> None:
        """Every result gets a buffer. Only those that the compute role reads are ever filled or allocated."""
        pipeline = Pipeline(
            "lookahead",
            producer="warps",
            producer_warps=LOOKAHEAD_WARPS,
            consumer_warps=self.plan.compute.warps,
            least_stages=STAGES,
            most_stages=STAGES,
            awaited_first=True,
        )
        step = self.steps[loop.body[0]] = advance(pipeline)
        for op in ops:
            self.fetches[op] = tuple(
                LoadShared(value, self.view(value, step), location=op.location) for value in results(op)
            )

    def view(self, value: Value, step: Advance) -> View:
        geometry = self.plan.geometry
        panel = geometry.panel(value.dtype, value.shape)
        buffer = Buffer(value.name, value.dtype, geometry.extents(value.shape), panel, step.pipeline)
        return View(buffer, tuple(range(len(value.shape))), step.stage)

    def bodies(self) -> tuple[Block, Block]:
        """The lookahead role zeroes the padding of the stages that it reads, so the other waits for it first."""
        fetching = self.rewritten(dict(self.fetches))
        fetched = set(walk(Dataflow(fetching).slice(lambda op: op.has_effect)))
        stores = {
            op: [StoreShared(each.view, each.result, location=op.location) for each in fetches if each in fetched]
            for op, fetches in self.fetches.items()
        }
        storing = self.rewritten({op: (op, *each) for op, each in stores.items()})
        roots: set[Op] = {store for each in stores.values() for store in each}
        read = {buffer for op in walk(Dataflow(storing).slice(roots.__contains__)) for buffer in buffers_of(op)}
        clearing = {each for op in walk(self.body) if clears(op, read) for each in walk([op])}
        behind = {op for op in walk(fetching) if op.has_effect} - clearing
        return _with_every_stage(storing, roots | clearing), _with_every_stage(fetching, behind)

    def rewritten(self, stand_ins: dict[Op, Block]) -> Block:
        opened = {first: (step, *stand_ins.get(first, (first,))) for first, step in self.steps.items()}
        return with_stand_ins(self.body, stand_ins | opened)


def _with_every_stage(body: Block, roots: set[Op]) -> Block:
    """The slice. A role that reads one stage of a pipeline must release them all, in whichever loop."""
    dataflow = Dataflow(body)
    used = shared_pipelines_in(dataflow.slice(roots.__contains__))
    return dataflow.slice(lambda op: op in roots or (isinstance(op, Advance) and op.pipeline in used))
