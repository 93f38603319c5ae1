"""Pipelines: each role's state, and the waits and arrivals on their mbarriers."""

from __future__ import annotations

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.pipelines import Reach
from tilec.backends.simulator.cp_async import arrive_when_copied
from tilec.backends.simulator.faults import BARRIER, ILLEGAL, fault, require
from tilec.backends.simulator.ordering import Barrier, Phase, Stage
from tilec.backends.simulator.warp_group import Pause, Steps, ThreadBlock, WarpGroup, executes
from tilec.ir import Op


def barrier_of(
    group: WarpGroup, pipeline: p.Pipeline | None, side: str, stage: int, block: ThreadBlock | None = None
) -> Barrier:
    block = block or group.block
    barrier = block.barriers.get((pipeline, side, stage)) if pipeline else None
    if barrier is None:
        raise fault(BARRIER, f"{pipeline.name if pipeline else 'the buffer'} has no barrier for stage {stage}")
    initialised = block.initialised and group.clock.knows(block.initialised)
    require(initialised, BARRIER, f"{barrier.name} is used before it is known to be initialised")
    return barrier


def neighbours(group: WarpGroup, size: int) -> list[ThreadBlock]:
    """The `size` consecutive blocks of the cluster that this one is among."""
    blocks = group.cluster.blocks if group.cluster.plan.cluster > 1 else [group.block]
    require(len(blocks) % size == 0, ILLEGAL, f"a cluster of {len(blocks)} has no groups of {size} blocks")
    first = blocks.index(group.block) // size * size
    return blocks[first : first + size]


def reached(group: WarpGroup, pipeline: p.Pipeline, reach: Reach) -> list[ThreadBlock]:
    if reach == "sharers":
        blocks = neighbours(group, pipeline.cluster)
        own = blocks.index(group.block)
        axes = ((own - own // stride % count * stride, count, stride) for count, stride in pipeline.sharers)
        return list(dict.fromkeys(block for first, count, stride in axes for block in blocks[first::stride][:count]))
    blocks = neighbours(group, pipeline.blocks_in(reach))
    return blocks[:1] if reach.endswith("leader") else blocks


def _next_state(group: WarpGroup, pipeline: p.Pipeline) -> tuple[Stage, Phase]:
    lap, number = divmod(group.advances[pipeline], group.cluster.plan.memory.stages[pipeline])
    group.advances[pipeline] += 1
    stage, phase = Stage(number), Phase(lap & 1)
    stage.lap = phase.lap = lap
    return stage, phase


def _wait(group: WarpGroup, pipeline: p.Pipeline, side: str, stage: int, phase: int) -> Steps:
    barrier = barrier_of(group, pipeline, side, stage)
    wanted = getattr(phase, "lap", phase) + (side == "full")  # phases that must have ended
    yield Pause(lambda: barrier.passes(~wanted & 1), lambda: f"waits on {barrier.name} ({barrier.state()})")
    ambiguous = f"{barrier.name} may be two phases short, which its one bit cannot tell from none"
    require(barrier.known_to_reach(wanted - 1, group.clock), BARRIER, ambiguous)
    require(barrier.phases == wanted, BARRIER, f"{barrier.name} has run on past the phase that is waited for")
    group.clock.learn(barrier.published.items())


def _arrive(group: WarpGroup, op: Op, pipeline: p.Pipeline, side: str, stage: int, expect: int = 0) -> Steps:
    """Once for each warp, in each block that the pipeline reaches."""
    warps = group.warps_at(op)
    for block in reached(group, pipeline, pipeline.commit_reach if side == "full" else pipeline.release_reach):
        yield Pause()
        barrier = barrier_of(group, pipeline, side, stage, block)
        if block is not group.block:
            block.incoming[barrier] = barrier.ending, op
        barrier.arrive(warps, group.clock, group.now, warps * expect)


@executes(p.Advance)
def _advance(group: WarpGroup, op: p.Advance) -> None:
    group.values.update(zip(op.results, _next_state(group, op.pipeline), strict=True))


@executes(p.ProducerAcquire)
def _acquire(group: WarpGroup, op: p.ProducerAcquire) -> Steps:
    pipeline, stage = op.pipeline, group.get(op.stage)
    yield from _wait(group, pipeline, "empty", stage, group.get(op.phase))
    if op.bytes and (not pipeline.paired or neighbours(group, 2)[0] is group.block):
        yield from _arrive(group, op, pipeline, "full", stage, op.bytes)


@executes(p.ProducerCommit)
def _commit(group: WarpGroup, op: p.ProducerCommit) -> Steps:
    if op.pipeline.producer == "cp.async":
        arrive_when_copied(group, op, barrier_of(group, op.pipeline, "full", group.get(op.stage)))
    else:
        yield from _arrive(group, op, op.pipeline, "full", group.get(op.stage))


@executes(p.ConsumerWait)
def _consumer_wait(group: WarpGroup, op: p.ConsumerWait) -> Steps:
    yield from _wait(group, op.pipeline, "full", group.get(op.stage), group.get(op.phase))


@executes(p.ConsumerRelease)
def _release(group: WarpGroup, op: p.ConsumerRelease) -> Steps:
    yield from _arrive(group, op, op.pipeline, "empty", group.get(op.stage))


@executes(p.ProducerTail)
def _tail(group: WarpGroup, op: p.ProducerTail) -> Steps:
    for _ in range(group.cluster.plan.memory.stages[op.pipeline]):
        yield from _wait(group, op.pipeline, "empty", *_next_state(group, op.pipeline))
