"""Feeds a work loop by cluster launch control.

    for item in range(worker, items):       scheduler:   acquire;  try to cancel a cluster that has not started
        body                                every role:  body;  wait;  item = the response;  release

A cluster is launched for each item, and those that run take over the items of those that have yet to. Only a
cluster's first block has a scheduler. It reads each response before it asks again, as asking after a refusal is
undefined.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import (
    Buffer,
    ConsumerRelease,
    ConsumerWait,
    Identity,
    Pipeline,
    Plan,
    ProducerAcquire,
    ProxyFence,
    QueryCancel,
    Role,
    TryCancel,
    View,
    WorkLoop,
    advance,
)
from tilec.backends.cutedsl.plan.launch import RESPONSE_BYTES
from tilec.ir import I32, Block, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, results

STAGES = 2  # so that the loader need not wait for the epilogue to read the previous response


def launch_control(plan: Plan) -> Plan:
    loops = [op for op in plan.ops if isinstance(op, WorkLoop)]
    if not loops:
        return plan
    pipeline = Pipeline(
        "work",
        producer="clc",
        consumer_warps=sum(role.all_warps for role in plan.roles if any(op in loops for op in role.body)),
        commit_reach="cluster",
        release_reach="cluster leader",
        cluster=plan.cluster,
        least_stages=STAGES,
        most_stages=STAGES,
    )
    step = advance(pipeline)
    response = View(Buffer("response", I32, (RESPONSE_BYTES // I32.itemsize,), pipeline=pipeline), (0,), step.stage)

    def following(loop: WorkLoop, *asking: Op) -> WorkLoop:
        query = QueryCancel(Value(I32, name="next_item"), response, loop.range.stop, location=loop.location)
        reading = (ConsumerWait(pipeline, *step.results), query, ProxyFence(), ConsumerRelease(pipeline, step.stage))
        return replace(loop, body=(*loop.body, step, *asking, *reading), following=query.result)

    def follow(op: Op) -> Block:
        return (following(op) if isinstance(op, WorkLoop) else op,)

    builder = Builder(loops[0].location)
    role = next(role for role in plan.roles if loops[0] in role.body)
    builder.ops += Dataflow(role.body).slice(lambda op: loops[0].range.start in results(op))
    block = next(op.result for op in builder.ops if isinstance(op, Identity))
    asking = (ProducerAcquire(pipeline, *step.results, RESPONSE_BYTES), TryCancel(response))
    is_first = builder.map("eq", builder.map("umod", block, plan.cluster), 0, name="is_first")
    builder.emit(If((), is_first, (following(replace(loops[0], body=()), *asking),)))

    plan = plan.map_roles(lambda role: expand(role.body, follow))
    return replace(plan, roles=(*plan.roles, Role("scheduler", 1, builder.finish()))).with_pipelines(pipeline)
