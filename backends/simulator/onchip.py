"""A block's shared memory, and the log of touches by which races on it are found."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator.faults import (
    EARLY_READ,
    NO_FENCE,
    NO_SYNC,
    OUT_OF_BOUNDS,
    OVERWRITE,
    describe,
    fault,
    require,
)
from tilec.backends.simulator.ordering import Clock, Moment
from tilec.ir import Op
from tilec.ir.functions import torch_dtype

POISON = 0xFF  # a NaN in every float type


@dataclass(eq=False)
class Touch:
    """One operation's use of some memory, by a warp group's threads or by an asynchronous unit that it started."""

    group: Hashable
    op: Op
    writes: bool
    asynchronous: bool = False
    done: list[Moment] = field(default_factory=list)  # knowing any of these, one knows that it is over
    fenced: Moment | None = None
    copied: bool = False  # by `cp.async`: the fence must be the reader's, after it has waited
    fenced_for: set[Hashable] = field(default_factory=set)  # the warp groups that have made such a fence
    buffer: p.Buffer | None = None
    lap: int = 0
    start: int = 0
    stop: int = 0

    def precedes(self, clock: Clock) -> bool:
        return any(map(clock.knows, self.done))

    def __str__(self) -> str:
        return f"{describe(self.op)} in {self.group}"


def clash(new: Touch, old: Touch, name: str) -> Exception:
    """The fault for two touches that nothing orders."""
    if old.group is new.group and not old.asynchronous:
        return fault(NO_SYNC, f"{name} is {'written' if new.writes else 'read'} with no barrier after {old}")
    if new.writes:
        return fault(OVERWRITE, f"{name} is written while {old} may still use it")
    return fault(EARLY_READ, f"{name} is read while {old} may still write it")


class Log:
    """The touches of one memory that a later one could still race with."""

    def __init__(self) -> None:
        self.touches: list[Touch] = []

    def add(self, new: Touch, clock: Clock) -> None:
        assert new.buffer
        name = new.buffer.name or "a tile"
        overlapping = [old for old in self.touches if old.start < new.stop and new.start < old.stop]
        for old in overlapping:
            if old.writes or new.writes:
                self.check_order(new, old, clock, name)
        if not new.writes:
            self._check_contents(new, [old for old in overlapping if old.writes], name)
        self.touches = [*(old for old in self.touches if not _supersedes(new, old)), new]

    def check_order(self, new: Touch, old: Touch, clock: Clock, name: str) -> None:
        if not old.precedes(clock):
            raise clash(new, old, name)
        fenced = new.group in old.fenced_for or (old.fenced and clock.knows(old.fenced))
        if new.asynchronous and not old.asynchronous and not fenced:
            raise fault(NO_FENCE, f"{name} goes to an asynchronous unit with no fence and barrier after {old}")

    def _check_contents(self, new: Touch, writes: list[Touch], name: str) -> None:
        """Going back from the latest write, the buffer's own must cover it before any other's is met."""
        missing = [(new.start, new.stop)]
        for old in reversed(writes):
            if not any(start < old.stop and old.start < stop for start, stop in missing):
                continue
            if old.buffer is not new.buffer or old.lap > new.lap:
                raise fault(OVERWRITE, f"{name} is read after {old} has taken its memory")
            if old.lap == new.lap:
                parts = ((each[0], min(each[1], old.start)) for each in missing)
                others = ((max(each[0], old.stop), each[1]) for each in missing)
                missing = [(start, stop) for start, stop in (*parts, *others) if start < stop]
        if missing:
            raise fault(EARLY_READ, f"{name} is read before it is written")


def _supersedes(new: Touch, old: Touch) -> bool:
    if old.start < new.start or new.stop < old.stop:
        return False
    return new.writes or (not old.writes and old.group is new.group and old.op is new.op and bool(old.done))


class SharedMemory:
    """Buffers lie at their planned offsets, each in row-major order: swizzles are not modelled."""

    def __init__(self, plan: p.Plan) -> None:
        self.memory, self.packing, self.log = plan.memory, plan.packing, Log()
        size = self.memory.bytes + self.packing.shared_bytes * (self.packing.count - 1)
        self.bytes = torch.full((size,), POISON, dtype=torch.uint8)
        self.limit = min([self.memory.bytes, *self.memory.barriers.values()])
        apart = self.packing.count == 1 or self.packing.shared_bytes >= self.memory.bytes
        require(apart, OVERWRITE, "the shared memory of one packed CTA overlaps the next one's")

    def address(self, buffer: p.Buffer, stage: int, copy: int, packed: int) -> int:
        memory = self.memory
        stages = memory.stages[buffer.pipeline] if buffer.pipeline else 1
        start = memory.offsets[buffer] + stage * memory.strides[buffer]
        if buffer.private:
            start += copy * memory.private_bytes
        inside = 0 <= stage < stages and start + buffer.bytes <= self.limit
        require(inside, OUT_OF_BOUNDS, f"stage {stage} of {buffer.name} lies outside the block's buffers")
        return start + packed * self.packing.shared_bytes

    def tile(self, buffer: p.Buffer, address: int) -> torch.Tensor:
        elements = self.bytes[address : address + buffer.bytes].view(torch_dtype(buffer.dtype))
        return elements[:: buffer.element_bytes // buffer.dtype.itemsize].view(buffer.extents)
