"""What a grid asks of memory at given tile sizes: the bytes that it moves, and the atomics that must take turns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from math import prod

from tilec.analysis.grid import Step, Workload, free_tiling, size_of
from tilec.ir import If, Load, Range, Span, Store, Tensor
from tilec.ir.walk import walk

BYTES_PER_CYCLE = 2800  # of an H200's memory
_SECTOR_BYTES, _LINE_SECTORS = 32, 4
_ATOMIC_CYCLES = 5  # for a sector. The L2 takes those of a line in turn.


@dataclass(frozen=True)
class Contention:
    """An atomic that reaches the same elements in every iteration of these ranges."""

    step: Step
    ranges: tuple[Range, ...]

    @property
    def tilings(self) -> set[str | None]:
        return {free_tiling(each.axis) for each in self.ranges}

    def visits(self, work: Workload, tiles: Mapping[str, int]) -> int:
        return prod(work.count(each, tiles) for each in self.ranges)

    def cycles(self, work: Workload, tiles: Mapping[str, int]) -> int:
        assert isinstance(op := self.step.op, Store)
        size = prod(size_of(axis, tiles) for axis in self.step.shape) * op.tensor.dtype.itemsize
        return self.visits(work, tiles) * min(-(-size // _SECTOR_BYTES), _LINE_SECTORS) * _ATOMIC_CYCLES


def contentions(work: Workload) -> Iterator[Contention]:
    """Of the atomics that are in no branch."""
    conditional = {op for step in work.steps if isinstance(step.op, If) for op in walk([step.op])}
    for step in work.steps:
        if isinstance(op := step.op, Store) and op.atomic and op not in conditional:
            place = {index.offset if isinstance(index, Span) else index for index in op.indices}
            varying = dict(zip(work.grid.ranges, work.varies_with, strict=True)) | work.varies_in
            around = (*work.grid.ranges, *step.loops)
            yield Contention(step, tuple(each for each in around if place.isdisjoint(varying[each])))


def handled(step: Step, work: Workload, tiles: Mapping[str, int]) -> int:
    """The elements that an operation works on in one iteration of the grid."""
    return prod(work.count(each, tiles) for each in step.loops) * prod(size_of(axis, tiles) for axis in step.shape)


def accesses(work: Workload) -> list[Step]:
    """The loads and stores that take the time. Those of scalars count only in a grid that moves no tile."""
    steps = [step for step in work.steps if isinstance(step.op, (Load, Store))]
    return [step for step in steps if step.shape] or steps


def memory_bytes(work: Workload, tiles: Mapping[str, int]) -> float:
    """What a grid moves to and from memory, if the L2 serves every repeat."""
    counts = [work.count(each, tiles) for each in work.grid.ranges]
    moved: dict[tuple[Tensor, bool], float] = {}
    for step in accesses(work):
        if isinstance(op := step.op, (Load, Store)):
            varies = [isinstance(op, Store) or op.result in values for values in work.varies_with]
            key = (op.tensor, isinstance(op, Store))
            moved[key] = moved.get(key, 0) + handled(step, work, tiles) * prod(compress(counts, varies))
    return sum(min(count * tensor.dtype.itemsize, work.bytes_of(tensor)) for (tensor, _), count in moved.items())
