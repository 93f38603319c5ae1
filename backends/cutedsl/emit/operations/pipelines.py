"""Pipelines: setting them up, and their producers' and consumers' operations."""

from __future__ import annotations

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.emit.printer import Printer, spell
from tilec.backends.cutedsl.emit.syntax import call, unless_one

_CLASSES_BY_PRODUCER = {"tma": "PipelineTmaAsync", "umma": "PipelineUmmaAsync", "clc": "PipelineClcFetchAsync"}


def cute_class(pipeline: p.Pipeline, plan: p.Plan) -> str | None:
    """The class of `cutlass.pipeline` that a pipeline is printed as, or None for an `MbarrierPipeline`."""
    if pipeline.plain or not pipeline.producer or not plan.uses_tmem:
        return None
    if pipeline.producer == "tma" and pipeline.umma_consumer:
        return "PipelineTmaMultiConsumersAsync" if pipeline.consumer_warps else "PipelineTmaUmma"
    if pipeline.umma_consumer:
        return "PipelineAsyncUmma"
    return _CLASSES_BY_PRODUCER.get(pipeline.producer, "PipelineAsync")


@spell.register
def init_barriers(op: p.InitBarriers, printer: Printer) -> None:
    plan, out = printer.plan, printer.out
    with out.block(f"if warp == {plan.compute.all_warps}:"):
        for tensor_map in dict.fromkeys(each.map for each in plan.ops if isinstance(each, (p.TmaLoad, p.TmaStore))):
            out.line(f"cpasync.prefetch_descriptor({printer.names.of(tensor_map)}[0])")
    for pipeline in plan.memory.barriers:
        out.line(f"{printer.pipeline(pipeline)} = {_constructor(pipeline, plan)}")
    if plain := [pipeline for pipeline in plan.memory.barriers if not cute_class(pipeline, plan)]:
        out.line(call("init_barriers", *map(printer.pipeline, plain)))
    out.line("cute.arch.mbarrier_init_fence()")


def _constructor(pipeline: p.Pipeline, plan: p.Plan) -> str:
    storage = (plan.memory.stages[pipeline], f"shared + {plan.memory.barriers[pipeline]}")
    arrivals = (pipeline.full_arrivals, pipeline.empty_arrivals)
    commit, release = pipeline.commit_reach, pipeline.release_reach
    if kind := cute_class(pipeline, plan):
        return call(
            "make_pipeline",
            f"pipelines.{kind}",
            *storage,
            arrivals=arrivals,
            warps=pipeline.consumer_warps,
            producers=pipeline.producer == "warps" and unless_one(pipeline.producer_warps),
            cluster=unless_one(pipeline.cluster),
            paired=pipeline.paired,
            commit=commit != "block" and repr(commit),
            release=release != "block" and repr(release),
        )
    return call(
        "MbarrierPipeline",
        *storage,
        arrivals=arrivals,
        commit_blocks=unless_one(pipeline.blocks_in(commit)),
        release_blocks=unless_one(pipeline.cluster if release == "sharers" else pipeline.blocks_in(release)),
        sharers=release == "sharers" and pipeline.sharers,
    )


@spell.register
def advance(op: p.Advance, printer: Printer) -> str:
    return call("advance", printer.state(op.pipeline))


@spell.register
def producer_acquire(op: p.ProducerAcquire, printer: Printer) -> str:
    stage, phase = printer.text(op.stage), printer.text(op.phase)
    return call("producer_acquire", printer.pipeline(op.pipeline), stage, phase, tx_count=op.bytes)


@spell.register
def producer_commit(op: p.ProducerCommit, printer: Printer) -> str:
    if op.pipeline.producer == "cp.async":
        barrier = call("full_barrier", printer.pipeline(op.pipeline), printer.text(op.stage))
        return call("cute.arch.cp_async_mbarrier_arrive_noinc", barrier)
    return call("producer_commit", printer.pipeline(op.pipeline), printer.text(op.stage), "warp_group")


@spell.register
def producer_tail(op: p.ProducerTail, printer: Printer) -> str:
    return call("producer_tail", printer.pipeline(op.pipeline), printer.state(op.pipeline))


@spell.register
def consumer_wait(op: p.ConsumerWait, printer: Printer) -> str:
    return call("consumer_wait", printer.pipeline(op.pipeline), printer.text(op.stage), printer.text(op.phase))


@spell.register
def consumer_release(op: p.ConsumerRelease, printer: Printer) -> str:
    return call("consumer_release", printer.pipeline(op.pipeline), printer.text(op.stage), "warp_group")


@spell.register
def umma_commit(op: p.UmmaCommit, printer: Printer) -> str:
    return call("umma_commit", printer.pipeline(op.pipeline), printer.text(op.stage), "warp_group")
