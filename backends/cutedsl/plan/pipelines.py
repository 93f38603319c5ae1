"""Pipelines, and the operations on them. The names and the protocol are those of `cutlass.pipeline`.

    producer:  stage, phase = advance;  producer_acquire;  fill the stage;  producer_commit
    consumer:  stage, phase = advance;  consumer_wait;  use the stage;  consumer_release

TMA commits a stage itself, as its bytes land. `tcgen05.commit` commits or releases one for the tensor cores.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilec.backends.cutedsl.plan.layout import WARP
from tilec.ir import I32, Op, Value

# The blocks in whose barrier an arrival is made: this one, both of its pair, all of its cluster, or only their first.
# In a cluster with two axes it is made in the blocks that fill the stage, as the others may be a phase behind.
Reach = Literal["block", "pair", "cluster", "pair leader", "cluster leader", "sharers"]
MOST_STAGES = 8


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Stages that are used in rotation, each with a "full" and an "empty" mbarrier. Each role keeps its own state.

    One with no `producer` stays inside a role and has no barriers.
    """

    name: str
    producer: Literal["tma", "cp.async", "warps", "umma", "clc"] | None = None
    producer_warps: int = 1  # in each block, that commit a stage if the producer is "warps" or "cp.async"
    consumer_warps: int = 0  # in each block, that release a stage
    umma_consumer: bool = False  # `tcgen05.commit` releases it too
    commit_reach: Reach = "block"
    release_reach: Reach = "block"
    cluster: int = 1
    sharers: tuple[tuple[int, int], ...] = ()  # for each axis of multicast, its blocks and the stride of their ranks
    paired: bool = False  # it serves `cta_group::2` instructions, which only a pair's even block issues
    plain: bool = False  # no class of `cutlass.pipeline` has its protocol
    least_stages: int = 1
    most_stages: int = 1
    mainloop: bool = False  # it takes the schedule's `stages`
    awaited_first: bool = False  # its consumer waits for a stage at once, and not only when it needs it
    overlays: bool = False  # its stages lie over those of the pipelines with barriers, once all of them are finished

    @property
    def has_barriers(self) -> bool:
        return self.producer is not None

    @property
    def full_arrivals(self) -> int:
        if self.producer == "cp.async":
            return self.producer_warps * WARP
        return self.producer_warps * self.blocks_in(self.commit_reach) if self.producer == "warps" else 1

    @property
    def empty_arrivals(self) -> int:
        blocks = self.blocks_in(self.release_reach)
        commits = blocks // (2 if self.paired else 1) if self.umma_consumer else 0
        scheduler = 1 if self.producer == "clc" else 0  # a cluster has one, and it reads its own responses
        return max(1, self.consumer_warps * blocks + commits + scheduler)

    def blocks_in(self, reach: Reach) -> int:
        """The size of the group of blocks that signal each other, or their leader."""
        if reach == "sharers":
            return 1 + sum(blocks - 1 for blocks, _ in self.sharers)
        return 1 if reach == "block" else 2 if reach.startswith("pair") else self.cluster


def counter(name: str, stages: int) -> Pipeline:
    """A pipeline without barriers, which only counts round."""
    return Pipeline(name, least_stages=stages, most_stages=stages)


@dataclass(frozen=True, eq=False)
class Advance(Op):
    """Gives this role's next (stage, phase) of a pipeline. The phase starts at 0 and flips each time round.

    It has no effect that another role can see, so a role that uses no stage of a pipeline need not advance it.
    """

    results: tuple[Value, Value]
    pipeline: Pipeline

    @property
    def stage(self) -> Value:
        return self.results[0]


def advance(pipeline: Pipeline) -> Advance:
    stage, phase = (Value(I32, name=f"{pipeline.name}_{part}") for part in ("stage", "phase"))
    return Advance((stage, phase), pipeline)


@dataclass(frozen=True, eq=False)
class PipelineOp(Op):
    pipeline: Pipeline
    ordered = True


@dataclass(frozen=True, eq=False)
class ProducerAcquire(PipelineOp):
    """Waits until a stage was released in the phase before, or passes at once the first time round.

    With `bytes`, it then arrives on the full barrier and has it expect that many. In a pair, only the even block does.
    """

    stage: Value
    phase: Value
    bytes: int = 0


@dataclass(frozen=True, eq=False)
class ProducerCommit(PipelineOp):
    """Each warp of the role arrives on a stage's full barrier; after `cp.async`, each thread as its copies land."""

    stage: Value


@dataclass(frozen=True, eq=False)
class ConsumerWait(PipelineOp):
    """Waits until a stage is full in this phase."""

    stage: Value
    phase: Value


@dataclass(frozen=True, eq=False)
class ConsumerRelease(PipelineOp):
    """Each warp of the role arrives on a stage's empty barrier."""

    stage: Value


@dataclass(frozen=True, eq=False)
class UmmaCommit(PipelineOp):
    """Arrives once when all of the role's `Umma`s so far have finished.

    That commits the stage if the tensor cores are the pipeline's producer, and otherwise releases it.
    """

    stage: Value


@dataclass(frozen=True, eq=False)
class ProducerTail(PipelineOp):
    """Acquires every stage once more, so that every release has arrived."""
