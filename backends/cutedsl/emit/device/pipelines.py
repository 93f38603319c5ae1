"""Pipelines as CuTe DSL's pipelines, which choose the arrival counts, the masks and the block that is signalled."""

from dataclasses import replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from tilec.backends.cutedsl.emit.device.blackwell import cluster_layout, in_first_warp
from tilec.backends.cutedsl.emit.device.collectives import WarpGroup
from tilec.backends.cutedsl.emit.device.hopper import Pipeline, PipelineState, shared_pointer
from tilec.backends.cutedsl.emit.device.scalars import Scalar
from tilec.backends.cutedsl.emit.device.tiles import value

pipelines = cutlass.pipeline


def make_pipeline(
    kind: Any,
    pipeline: Pipeline,
    warps: int = 0,
    cluster: int = 1,
    paired: bool = False,
    commit: str = "block",
    release: str = "block",
) -> Any:
    """The first warp sets up its barriers. In each block, one thread of each of `warps` warps releases a stage.

    `commit` and `release` say which blocks those signals reach.
    """
    multicast = release == "cluster"
    if commit == release == "block":
        cluster = 1

    def threads(count: int) -> Any:
        return pipelines.CooperativeGroup(pipelines.Agent.Thread, count)

    def whole_warps(count: int) -> Any:
        return pipelines.CooperativeGroup(pipelines.Agent.Warp, count)

    storage = shared_pointer(Int64, pipeline.address, 8)
    common = {
        "num_stages": pipeline.stages,
        "barrier_storage": storage,
        "producer_group": threads(1),
        "defer_sync": True,
    }
    if kind is pipelines.PipelineAsync:
        return kind.create(**common, consumer_group=threads(warps))
    common["cta_layout_vmnk"] = cluster_layout(cluster, paired)
    if kind is pipelines.PipelineUmmaAsync:  # a role that waits for its own dots releases nothing
        return kind.create(**common, consumer_group=threads(warps * (1 + paired) or 1))
    if kind is pipelines.PipelineClcFetchAsync:  # the one scheduler reads its answers too
        return kind.create(**common, consumer_group=threads(warps * cluster + 1), tx_count=16)
    common |= {"tx_count": 0, "mcast_mode_mn": (1, int(multicast)), "enable_multicast_signaling": True}
    if kind is pipelines.PipelineTmaMultiConsumersAsync:
        return kind.create(**common, consumer_group_umma=whole_warps(1), consumer_group_async=whole_warps(warps))
    return kind.create(**common, consumer_group=whole_warps(1 if kind is pipelines.PipelineTmaUmma else warps))


def check_arrivals(pipeline: Any, full_arrivals: int, empty_arrivals: int) -> None:
    counts = (pipeline.sync_object_full.arrive_count, pipeline.sync_object_empty.arrive_count)
    assert counts == (full_arrivals, empty_arrivals), (
        f"a pipeline counts {counts} arrivals, and the plan {(full_arrivals, empty_arrivals)}"
    )


def with_tx_count(pipeline: Any, count: int) -> Any:
    """Loops that share a pipeline may load different numbers of rows, so each acquisition gives its own bytes."""
    full = pipeline.sync_object_full.recast_to_new_op_type(pipelines.PipelineOp.TmaLoad)
    full.tx_count = count
    return replace(pipeline, sync_object_full=full)


def pipeline_state(pipeline: Any, stage: Scalar, phase: Scalar = 0) -> Any:
    return pipelines.PipelineState(pipeline.num_stages, Int32(0), Int32(stage), Int32(phase))


def producer_acquire(pipeline: Any, stage: Scalar, phase: Scalar, expect: int = 0) -> None:
    """Waits for the phase before. A pipeline that counts bytes then also expects them."""
    if pipeline.sync_object_full.tx_count != expect:
        pipeline = with_tx_count(pipeline, expect)
    pipeline.producer_acquire(pipeline_state(pipeline, stage, phase ^ 1))


def producer_barrier(pipeline: Any, stage: Scalar) -> Any:
    return pipeline.producer_get_barrier(pipeline_state(pipeline, stage))


def producer_commit(pipeline: Any, stage: Scalar) -> None:
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        pipeline.producer_commit(pipeline_state(pipeline, stage))


def producer_tail(pipeline: Any, state: PipelineState) -> None:
    """Waits for every stage, as the plan does. `PipelineUmmaAsync`'s own method would wait only for the last."""
    pipelines.PipelineAsync.producer_tail(
        pipeline, pipeline_state(pipeline, value(state.stage), value(state.phase) ^ 1)
    )


def consumer_wait(pipeline: Any, stage: Scalar, phase: Scalar) -> None:
    pipeline.consumer_wait(pipeline_state(pipeline, stage, phase))


def consumer_release(pipeline: Any, stage: Scalar) -> None:
    """One arrival for this warp. The pipelines that TMA fills pick their own lanes."""
    state = pipeline_state(pipeline, stage)
    cute.arch.sync_warp()
    if isinstance(pipeline, pipelines.PipelineTmaMultiConsumersAsync):
        pipeline.consumer_release(state, pipelines.PipelineOp.AsyncThread)
    elif isinstance(pipeline, pipelines.PipelineTmaAsync):
        pipeline.consumer_release(state)
    else:
        with cute.arch.elect_one():
            pipeline.consumer_release(state)


def umma_commit(pipeline: Any, stage: Scalar, warp_group: WarpGroup) -> None:
    """When the role's dots so far have finished, their sums are full, or their operands are released."""
    with in_first_warp(warp_group):
        if isinstance(pipeline, pipelines.PipelineUmmaAsync):
            pipeline.producer_commit(pipeline_state(pipeline, stage))
        else:
            pipeline.consumer_release(pipeline_state(pipeline, stage))
