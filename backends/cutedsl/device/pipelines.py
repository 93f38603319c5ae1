"""Rings as CuTe DSL's pipelines, which choose the arrival counts, the masks and the block that is signalled."""

from dataclasses import replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from tilec.backends.cutedsl.device.blackwell import cluster_layout, in_first_warp
from tilec.backends.cutedsl.device.collectives import Team
from tilec.backends.cutedsl.device.hopper import Cursor, Ring, shared_pointer
from tilec.backends.cutedsl.device.scalars import Scalar
from tilec.backends.cutedsl.device.tiles import value

pipelines = cutlass.pipeline


def make_pipeline(
    kind: Any,
    ring: Ring,
    warps: int = 0,
    cluster: int = 1,
    paired: bool = False,
    multicast: bool = False,
    tx_count: int = 0,
) -> Any:
    """The first warp sets up its barriers. In each block, one thread of each of `warps` warps releases a slot."""

    def threads(count: int) -> Any:
        return pipelines.CooperativeGroup(pipelines.Agent.Thread, count)

    def whole_warps(count: int) -> Any:
        return pipelines.CooperativeGroup(pipelines.Agent.Warp, count)

    storage = shared_pointer(Int64, ring.address, 8)
    common = {"num_stages": ring.slots, "barrier_storage": storage, "producer_group": threads(1), "defer_sync": True}
    if kind is pipelines.PipelineAsync:
        return kind.create(**common, consumer_group=threads(warps))
    common["cta_layout_vmnk"] = cluster_layout(cluster, paired)
    if kind is pipelines.PipelineUmmaAsync:  # a role that waits for its own dots releases nothing
        return kind.create(**common, consumer_group=threads(warps * (1 + paired) or 1))
    if kind is pipelines.PipelineClcFetchAsync:  # the one scheduler reads its answers too
        return kind.create(**common, consumer_group=threads(warps * cluster + 1), tx_count=16)
    common |= {"tx_count": tx_count, "mcast_mode_mn": (1, int(multicast)), "enable_multicast_signaling": True}
    if kind is pipelines.PipelineTmaMultiConsumersAsync:
        return kind.create(**common, consumer_group_umma=whole_warps(1), consumer_group_async=whole_warps(warps))
    return kind.create(**common, consumer_group=whole_warps(1 if kind is pipelines.PipelineTmaUmma else warps))


def check_arrivals(pipeline: Any, fillers: int, drainers: int) -> None:
    counts = (pipeline.sync_object_full.arrive_count, pipeline.sync_object_empty.arrive_count)
    assert counts == (fillers, drainers), f"a pipeline counts {counts} arrivals, and the plan {(fillers, drainers)}"


def with_tx_count(pipeline: Any, count: int) -> Any:
    """For a later loop that takes over a ring, and moves another number of rows."""
    full = pipeline.sync_object_full.recast_to_new_op_type(pipelines.PipelineOp.TmaLoad)
    full.tx_count = count
    return replace(pipeline, sync_object_full=full)


def pipeline_state(pipeline: Any, slot: Scalar, phase: Scalar = 0) -> Any:
    return pipelines.PipelineState(pipeline.num_stages, Int32(0), Int32(slot), Int32(phase))


def producer_acquire(pipeline: Any, slot: Scalar, phase: Scalar, expect: int = 0) -> None:
    """Waits for the phase before. A pipeline that counts bytes then also expects them."""
    count = pipeline.sync_object_full.tx_count
    assert count == expect, f"a pipeline expects {count} bytes, and the plan {expect}"
    pipeline.producer_acquire(pipeline_state(pipeline, slot, phase ^ 1))


def producer_barrier(pipeline: Any, slot: Scalar) -> Any:
    return pipeline.producer_get_barrier(pipeline_state(pipeline, slot))


def producer_commit(pipeline: Any, slot: Scalar) -> None:
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        pipeline.producer_commit(pipeline_state(pipeline, slot))


def producer_tail(pipeline: Any, cursor: Cursor) -> None:
    """Waits for every slot, as the plan does. `PipelineUmmaAsync`'s own method would wait only for the last."""
    pipelines.PipelineAsync.producer_tail(
        pipeline, pipeline_state(pipeline, value(cursor.slot), value(cursor.phase) ^ 1)
    )


def consumer_wait(pipeline: Any, slot: Scalar, phase: Scalar) -> None:
    pipeline.consumer_wait(pipeline_state(pipeline, slot, phase))


def consumer_release(pipeline: Any, slot: Scalar) -> None:
    """One arrival for this warp. The pipelines that the copy engine fills pick their own lanes."""
    state = pipeline_state(pipeline, slot)
    cute.arch.sync_warp()
    if isinstance(pipeline, pipelines.PipelineTmaMultiConsumersAsync):
        pipeline.consumer_release(state, pipelines.PipelineOp.AsyncThread)
    elif isinstance(pipeline, pipelines.PipelineTmaAsync):
        pipeline.consumer_release(state)
    else:
        with cute.arch.elect_one():
            pipeline.consumer_release(state)


def commit_dots(pipeline: Any, slot: Scalar, team: Team) -> None:
    """When the role's dots so far have finished, their sums are full, or their operands are released."""
    with in_first_warp(team):
        if isinstance(pipeline, pipelines.PipelineUmmaAsync):
            pipeline.producer_commit(pipeline_state(pipeline, slot))
        else:
            pipeline.consumer_release(pipeline_state(pipeline, slot))
