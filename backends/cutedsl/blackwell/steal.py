"""Feeds the work loop by cluster launch control.

    for item in range(worker, items):       scheduler:   wait empty;  try to cancel a cluster that has not started
        body                                every role:  body;  wait full;  item = the answer;  release

A cluster is launched for each item, and those that run take over the items of those that have yet to. Only the
first block has a scheduler. It reads each answer before it asks again, as asking after a refusal is undefined.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.blackwell.plan import ArriveAtLeader, ReadWork, StealWork, WorkLoop
from tilec.backends.cutedsl.blackwell.rewriting import Draft
from tilec.backends.cutedsl.passes.persist import Launch
from tilec.backends.cutedsl.passes.roles import Pipeline, advance
from tilec.backends.cutedsl.plan import Buffer, Fence, Ring, Role, View, Wait
from tilec.ir import I32, Block, For, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, walk

SLOTS = 2  # so that the loader need not wait for the epilogue to read the answer before


def steal_work(draft: Draft, launch: Launch, cluster: int) -> Draft:
    def loops(op: Op) -> bool:
        return isinstance(op, For) and op.range.index is launch.item

    if not any(map(loops, draft.ops)):
        return draft
    warps = sum(role.warps * role.copies for role in draft.roles if any(map(loops, role.body)))
    ring = Ring("work", 1, warps * cluster + 1)
    step = advance(ring)
    view = View(Buffer("work", I32, (4,), ring=ring), (0,), step.results[0])

    def follow(loop: Op, *before: Op) -> Block:
        if not (isinstance(loop, For) and loops(loop)):
            return (loop,)
        read = ReadWork(Value(I32, name="following"), view, loop.range.stop, location=loop.location)
        answer = (Wait(ring, "full", *step.results), read, Fence(), ArriveAtLeader(ring, step.results[0], cluster))
        return (WorkLoop(**vars(replace(loop, body=(*loop.body, step, *before, *answer))), following=read.result),)

    roles = [replace(role, body=expand(role.body, follow)) for role in draft.roles]
    *head, work = launch.body
    builder = Builder(work.location)
    asking = follow(replace(work, body=()), Wait(ring, "empty", *step.results), StealWork(view))  # type: ignore[call-arg]
    builder.emit(If((), builder.map("eq", launch.rank, 0, name="first"), asking) if launch.rank else asking[0])
    scheduler = Dataflow((*head, *builder.finish())).slice(lambda op: op in set(walk(asking)))
    return Draft([*roles, Role("scheduler", 1, scheduler)], [*draft.pipelines, Pipeline(ring, SLOTS, SLOTS)])
