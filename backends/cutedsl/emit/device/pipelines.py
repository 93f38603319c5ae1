"""The operations on pipelines. A pipeline is one of `cutlass.pipeline`'s classes, or plain mbarriers."""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from tilec.backends.cutedsl.emit.device.blackwell import cluster_layout, in_first_warp
from tilec.backends.cutedsl.emit.device.roles import WarpGroup
from tilec.backends.cutedsl.emit.device.scalars import Scalar, choose, shared_pointer
from tilec.backends.cutedsl.emit.device.source_lines import ptx_block
from tilec.backends.cutedsl.emit.device.tiles import Variable, assign, loop, value, when

pipelines = cutlass.pipeline


class PipelineState:
    """One role's place in a pipeline. Unlike CuTe's, it keeps no count and need not be carried through loops."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.stage = Variable(Int32, (), 0)
        self.phase = Variable(Int32, (), 0)


def advance(state: PipelineState) -> tuple[Scalar, Scalar]:
    """Gives the next stage and its phase."""
    stage, phase = value(state.stage), value(state.phase)
    wraps = stage == state.stages - 1
    assign(state.stage, choose(wraps, 0, stage + 1))
    assign(state.phase, choose(wraps, phase ^ 1, phase))
    return stage, phase


@dataclass(frozen=True)
class MbarrierPipeline:
    """At `address` is a "full" mbarrier for each stage, and then an "empty" one. `arrivals` has the count of each.

    A warp that commits or releases a stage arrives in that many blocks of its cluster. With `sharers`, a release
    reaches only those that lie along one of these axes, each given by its blocks and the stride of their ranks.

    Hopper uses this in place of CuTe's `PipelineTmaAsync`, which compiles to other machine code: it works out the
    signalling lanes once and keeps them in registers, and it elects a thread to set up each array of mbarriers.
    """

    stages: int
    address: Scalar
    arrivals: tuple[int, int]
    commit_blocks: int = 1
    release_blocks: int = 1
    sharers: tuple[tuple[int, int], ...] = ()

    def full(self, stage: Scalar) -> Any:
        return shared_pointer(Int64, self.address + stage * 8, 8)

    def empty(self, stage: Scalar) -> Any:
        return shared_pointer(Int64, self.address + 8 * self.stages + stage * 8, 8)


def init_barriers(*uninitialised: MbarrierPipeline) -> None:
    """The first thread of each CTA, packed or not, sets up its mbarriers."""
    with when(cute.arch.thread_idx()[0] == 0):
        for pipeline in uninitialised:
            for stage in range(pipeline.stages):
                cute.arch.mbarrier_init(pipeline.full(stage), pipeline.arrivals[0])
                cute.arch.mbarrier_init(pipeline.empty(stage), pipeline.arrivals[1])


def warp_arrive(barrier: Any, blocks: int, warp_group: WarpGroup, sharers: tuple[tuple[int, int], ...] = ()) -> None:
    """One arrival for this warp in each of the cluster's first `blocks` blocks, or with 1 in its own."""
    cute.arch.sync_warp()
    if blocks == 1:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(barrier)
        return
    lane = warp_group.thread & 31
    signals = lane < blocks
    if sharers:
        # Both numbers are powers of two, so the ranks along an axis differ only in some of their bits.
        differing = lane ^ cute.arch.block_idx_in_cluster()
        along = [differing & ~((count - 1) * stride) == 0 for count, stride in sharers]
        signals = along[0] | along[-1]
    with when(signals):
        cute.arch.mbarrier_arrive(barrier, lane)


def make_pipeline(
    kind: Any,
    stages: int,
    address: Scalar,
    arrivals: tuple[int, int],
    warps: int = 0,
    cluster: int = 1,
    paired: bool = False,
    commit: str = "block",
    release: str = "block",
    producers: int = 1,
) -> Any:
    """A pipeline of CuTe's class `kind`, whose mbarriers the first warp sets up.

    In each block, one thread of each of `warps` warps releases a stage, and of `producers` warps commits it.
    `commit` and `release` say which blocks those signals reach. CuTe works out the full and the empty barriers'
    `arrivals` for itself, and must agree with the plan.
    """

    def threads(count: int) -> Any:
        return pipelines.CooperativeGroup(pipelines.Agent.Thread, count)

    def whole_warps(count: int) -> Any:
        return pipelines.CooperativeGroup(pipelines.Agent.Warp, count)

    if commit == release == "block":
        cluster = 1
    options = {"num_stages": stages, "barrier_storage": shared_pointer(Int64, address, 8)}
    options["producer_group"] = threads(producers)
    if kind is not pipelines.PipelineAsync:
        options["cta_layout_vmnk"] = cluster_layout(cluster, paired)

    if kind is pipelines.PipelineAsync:
        options["consumer_group"] = threads(warps)
    elif kind is pipelines.PipelineAsyncUmma:
        options["consumer_group"] = threads(1)
    elif kind is pipelines.PipelineUmmaAsync:  # a role that waits for its own dots releases nothing
        options["consumer_group"] = threads(warps * (1 + paired) or 1)
    elif kind is pipelines.PipelineClcFetchAsync:  # the one scheduler reads its responses too
        options |= {"consumer_group": threads(warps * cluster + 1), "tx_count": 16}
    else:
        multicast = int(release == "cluster")
        options |= {"tx_count": 0, "mcast_mode_mn": (1, multicast), "enable_multicast_signaling": True}
        if kind is pipelines.PipelineTmaMultiConsumersAsync:
            options |= {"consumer_group_umma": whole_warps(1), "consumer_group_async": whole_warps(warps)}
        else:
            options["consumer_group"] = whole_warps(1 if kind is pipelines.PipelineTmaUmma else warps)

    pipeline = kind.create(**options, defer_sync=True)
    counted = (pipeline.sync_object_full.arrive_count, pipeline.sync_object_empty.arrive_count)
    assert counted == arrivals, f"a pipeline counts {counted} arrivals, and the plan {arrivals}"
    return pipeline


def with_tx_count(pipeline: Any, count: int) -> Any:
    """Loops that share a pipeline may load different numbers of rows, so each acquisition gives its own bytes."""
    full = pipeline.sync_object_full.recast_to_new_op_type(pipelines.PipelineOp.TmaLoad)
    full.tx_count = count
    return replace(pipeline, sync_object_full=full)


def cute_state(pipeline: Any, stage: Scalar, phase: Scalar = 0) -> Any:
    return pipelines.PipelineState(pipeline.num_stages, Int32(0), Int32(stage), Int32(phase))


def full_barrier(pipeline: Any, stage: Scalar) -> Any:
    if isinstance(pipeline, MbarrierPipeline):
        return pipeline.full(stage)
    return pipeline.producer_get_barrier(cute_state(pipeline, stage))


def producer_acquire(pipeline: Any, stage: Scalar, phase: Scalar, tx_count: int = 0) -> None:
    """Waits for the stage's release in the phase before, and has its full barrier expect `tx_count` bytes."""
    if isinstance(pipeline, MbarrierPipeline):
        ptx_block(cute.arch.mbarrier_wait, pipeline.empty(stage), phase ^ 1)
        if tx_count:
            barrier = pipeline.full(stage)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(barrier, tx_count)
        return
    if pipeline.sync_object_full.tx_count != tx_count:
        pipeline = with_tx_count(pipeline, tx_count)
    ptx_block(pipeline.producer_acquire, cute_state(pipeline, stage, phase ^ 1))


def producer_commit(pipeline: Any, stage: Scalar, warp_group: WarpGroup) -> None:
    if isinstance(pipeline, MbarrierPipeline):
        warp_arrive(pipeline.full(stage), pipeline.commit_blocks, warp_group)
        return
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        pipeline.producer_commit(cute_state(pipeline, stage))


def producer_tail(pipeline: Any, state: PipelineState) -> None:
    """Waits for every stage, as the plan does. `PipelineUmmaAsync`'s own method would wait only for the last."""
    if isinstance(pipeline, MbarrierPipeline):
        with loop(0, pipeline.stages):
            producer_acquire(pipeline, *advance(state))
        return
    following = cute_state(pipeline, value(state.stage), value(state.phase) ^ 1)
    pipelines.PipelineAsync.producer_tail(pipeline, following)


def consumer_wait(pipeline: Any, stage: Scalar, phase: Scalar) -> None:
    if isinstance(pipeline, MbarrierPipeline):
        ptx_block(cute.arch.mbarrier_wait, pipeline.full(stage), phase)
    else:
        ptx_block(pipeline.consumer_wait, cute_state(pipeline, stage, phase))


def consumer_release(pipeline: Any, stage: Scalar, warp_group: WarpGroup) -> None:
    """One arrival for this warp. CuTe's pipelines that TMA fills pick their own lanes."""
    if isinstance(pipeline, MbarrierPipeline):
        warp_arrive(pipeline.empty(stage), pipeline.release_blocks, warp_group, pipeline.sharers)
        return
    state = cute_state(pipeline, stage)
    cute.arch.sync_warp()
    if isinstance(pipeline, pipelines.PipelineTmaMultiConsumersAsync):
        pipeline.consumer_release(state, pipelines.PipelineOp.AsyncThread)
    elif isinstance(pipeline, pipelines.PipelineTmaAsync):
        pipeline.consumer_release(state)
    else:
        with cute.arch.elect_one():
            pipeline.consumer_release(state)


def umma_commit(pipeline: Any, stage: Scalar, warp_group: WarpGroup) -> None:
    """When the role's dots so far have finished, their accumulator is full, or their operands are released."""
    with in_first_warp(warp_group):
        if isinstance(pipeline, pipelines.PipelineUmmaAsync):
            pipeline.producer_commit(cute_state(pipeline, stage))
        else:
            pipeline.consumer_release(cute_state(pipeline, stage))
