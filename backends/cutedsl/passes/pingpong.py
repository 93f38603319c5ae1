"""Makes two copies of the compute role take the persistent loop's work items alternately.

    for item:                       for item:
        main loop; epilogue             if it is mine: wait at the order barrier; main loop; arrive there; epilogue
                                        else: only advance past the stages that the other copy takes

So one copy's epilogue runs under the other's dots. The order barrier also keeps a copy from waiting on a stage more
than one phase ahead, which an mbarrier's single phase bit could not tell from the current one.

A work item of a ragged grid has any number of tiles, often none. There both copies find each tile, and take those
alternately.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import (
    Advance,
    ConsumerRelease,
    ConsumerWait,
    Identity,
    Pipeline,
    Plan,
    ProducerAcquire,
    Sync,
    advance,
)
from tilec.backends.cutedsl.plan.pipelines import counter
from tilec.ir import I32, For, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, walk


def pingpong(plan: Plan) -> Plan:
    if not plan.options.pingpong:
        return plan
    compute = plan.compute
    work = _items(next(op for op in compute.body if isinstance(op, For)))
    # The order barrier is the empty barrier of a pipeline with one stage: the right to run the main loop.
    order = Pipeline("order", producer="warps", consumer_warps=compute.warps, plain=True)
    rotation = counter("rotation", 2)
    step, rotate = advance(order), advance(rotation)

    waits = [n for n, op in enumerate(work.body) if _waits(op)]
    before, mainloop, after = work.body[: waits[0]], work.body[waits[0] : waits[-1] + 1], work.body[waits[-1] + 1 :]
    # Until all of this copy's warps have arrived, the barrier looks as it will when the other copy has. Hence `Sync`.
    enter, leave = (Sync(), ProducerAcquire(order, *step.results)), ConsumerRelease(order, step.stage)
    mine = (*before, *enter, *mainloop, leave, *after)
    theirs = Dataflow(work.body).slice(lambda op: isinstance(op, Advance) and op.pipeline.has_barriers)

    builder = Builder(work.location)
    builder.ops += [step, rotate]
    copy = builder.define(Identity(Value(I32, name="copy"), "copy"))
    builder.emit(If((), builder.map("eq", rotate.stage, copy, name="mine"), mine, (), theirs))
    alternating = replace(work, body=builder.finish())
    body = expand(compute.body, lambda op: (alternating if isinstance(op, For) and op.range is work.range else op,))
    compute = replace(compute, body=body, copies=2)
    return replace(plan, roles=(compute, *plan.roles[1:])).with_pipelines(order, rotation)


def _waits(op: Op) -> bool:
    return any(isinstance(each, ConsumerWait) for each in walk([op]))


def _items(loop: For) -> For:
    """The innermost loop of independent iterations that has all the work of this one."""
    match [op for op in loop.body if any(each.has_effect or isinstance(each, Advance) for each in walk([op]))]:
        case [For(carried=()) as inner] if inner.range.independent:
            return _items(inner)
    return loop
