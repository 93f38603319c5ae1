"""Chooses iterations of a kernel's grids that can run without the others, and still store their true results.

An iteration needs those of earlier launches that store what it loads, and those of later launches that overwrite its
outputs. In a chunked recurrence, one head's walk over the chunks thus needs that head's part of the grid that prepared
them, and no other head's. Which elements an iteration reaches is found by tracing addresses, which computes no results.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy

from tilec.harness.accesses import Access, AddressProgram, Recorder
from tilec.interpreter import Sample, tile_sizes_of
from tilec.ir import Grid, Load, Program, Store, Tensor
from tilec.ir.walk import accessed, walk, written

# For all iterations but a final grid's own sample, in operations of the interpreter. A loop's body counts once.
BUDGET = 160_000

_Iteration = tuple[int, int]  # the number of a launch, and of an iteration of its grid
_Box = tuple[tuple[int, int], ...]  # a start and a stop along each axis of a tensor


class _Reach(NamedTuple):
    """A box that holds every element which one load or store reaches in one iteration."""

    tensor: Tensor
    loads: bool  # an atomic does both
    stores: bool
    box: _Box


@dataclass(frozen=True)
class _Launch:
    count: int  # of iterations
    cost: int  # of one
    final: bool  # whether nothing that it stores is loaded or stored again
    candidates: list[int]  # the iterations to compare, in order of preference
    reaches: dict[int, list[_Reach]]  # by iteration, of the tensors that launches share


def choose_sample(program: Program, arguments: Sequence[Any], tiles: Mapping[str, int], most: int) -> Sample:
    """Up to `most` iterations of each final grid, and as many of the others that store outputs as `BUDGET` allows.

    The first and the last iteration of a final grid are taken whatever they need.
    """
    launches = list(_trace(program, arguments, tiles, most))
    dependences = _Dependences(launches, _outputs(program))
    own = {(number, each) for number, launch in enumerate(launches) if launch.final for each in launch.candidates}
    chosen: set[_Iteration] = set()
    spent = 0
    for rank, (number, candidate) in _in_turn(launches):
        allowed = math.inf if launches[number].final and rank < 2 else max(BUDGET - spent, 0)
        added, cost = [], 0
        for iteration in dependences.closure((number, candidate), chosen):
            added.append(iteration)
            cost += 0 if iteration in own else launches[iteration[0]].cost
            if cost > allowed and chosen:
                break
        else:
            chosen.update(added)
            spent += cost
    iterations = [sorted(each for at, each in chosen if at == number) for number in range(len(launches))]
    return Sample({number: each for number, each in enumerate(iterations) if len(each) < launches[number].count})


def _in_turn(launches: Sequence[_Launch]) -> Iterator[tuple[int, _Iteration]]:
    """Each launch's first candidate, the last launch first, then each one's second, and so on. Gives their ranks."""
    queues = [[(number, each) for each in launch.candidates] for number, launch in enumerate(launches)]
    for rank, group in enumerate(itertools.zip_longest(*reversed(queues))):
        yield from ((rank, iteration) for iteration in group if iteration)


class _Dependences:
    def __init__(self, launches: Sequence[_Launch], outputs: set[Tensor]) -> None:
        self._launches, self._outputs = launches, outputs
        stores: dict[Tensor, list[tuple[_Iteration, _Box]]] = {}
        for number, launch in enumerate(launches):
            for iteration, reaches in launch.reaches.items():
                for reach in reaches:
                    if reach.stores:
                        stores.setdefault(reach.tensor, []).append(((number, iteration), reach.box))
        self._writers = {tensor: numpy.array([writer for writer, _ in each]) for tensor, each in stores.items()}
        self._boxes = {tensor: numpy.array([box for _, box in each]) for tensor, each in stores.items()}

    def closure(self, first: _Iteration, known: set[_Iteration]) -> Iterator[_Iteration]:
        """It and all that it needs, directly or not, except those that are `known` with all that they need."""
        pending = [] if first in known else [first]
        found, asked = set(pending), set()
        yield from pending
        while pending:
            number, iteration = pending.pop()
            for reach in self._launches[number].reaches.get(iteration, ()):
                if (number, reach) not in asked:
                    asked.add((number, reach))
                    new = [each for each in self._needed(number, reach) if each not in found and each not in known]
                    found.update(new)
                    pending += new
                    yield from new

    def _needed(self, number: int, reach: _Reach) -> set[_Iteration]:
        if reach.tensor not in self._writers:
            return set()
        writers, boxes = self._writers[reach.tensor], self._boxes[reach.tensor]
        needed = (writers[:, 0] < number) & reach.loads
        needed |= (writers[:, 0] > number) & (reach.stores and reach.tensor in self._outputs)
        needed |= (writers[:, 0] == number) & (reach.loads and reach.stores)
        if not needed.any():
            return set()
        for axis, (start, stop) in enumerate(reach.box):
            needed &= (boxes[:, axis, 0] < stop) & (start < boxes[:, axis, 1])
        return {(launch, iteration) for launch, iteration in writers[needed].tolist()}


def _trace(program: Program, arguments: Sequence[Any], tiles: Mapping[str, int], most: int) -> Iterator[_Launch]:
    grids = [op for op in program.body if isinstance(op, Grid)]
    users = Counter(tensor for grid in grids for tensor in accessed(grid.body))
    shared = {tensor for tensor in written(program.body) if users[tensor] > 1}
    shared.update(tensor for grid in grids for tensor in _stored_repeatedly(grid))
    addresses = AddressProgram.of(program, lambda grid: shared)
    # Addresses that floats decide, as a top-k's, would cost as much to trace as to run, and depend on the precision.
    traceable = all(tensor.dtype.kind != "float" for tensor in addresses.inputs)
    if not traceable:
        addresses = AddressProgram.of(program, lambda grid: ())
    recorder = Recorder(addresses, arguments, tile_sizes_of(program, tiles))
    originals = dict(zip((op for op in addresses.program.body if isinstance(op, Grid)), grids, strict=True))
    for traced in recorder.launches():
        grid = originals[traced]
        (count, run), cost = recorder.iterations(traced), sum(1 for _ in walk(grid.body))
        stored, later = set(written(grid.body)), grids[grids.index(grid) + 1 :]
        final = not _stored_repeatedly(grid) and all(stored.isdisjoint(accessed(each.body)) for each in later)
        wanted = 0 if stored.isdisjoint(_outputs(program)) else most if final else BUDGET // max(cost, 1)
        candidates = _candidates(count, wanted)
        reaches = {}
        for iteration in range(count) if _may_be_needed(grid, grids, program) else candidates:
            recorder.accesses = []
            run(iteration)
            reaches[iteration] = _reaches(recorder.accesses) if traceable else _anywhere(grid, shared)
        yield _Launch(count, cost, final, candidates, reaches)


def _outputs(program: Program) -> set[Tensor]:
    return {each for each in (*program.parameters, *program.returned) if isinstance(each, Tensor)}


def _stored_repeatedly(grid: Grid) -> list[Tensor]:
    """The tensors in which several of the grid's iterations, or launches, may store one element."""
    return [op.tensor for op in walk(grid.body) if isinstance(op, Store) and (op.atomic or grid.loops)]


def _may_be_needed(grid: Grid, grids: Sequence[Grid], program: Program) -> bool:
    """Whether another iteration can need one of this grid's, so that all of them have to be traced."""
    position = grids.index(grid)
    loaded_later = {tensor for each in grids[position + 1 :] for op in walk(each.body) for tensor in _loaded(op)}
    stored_earlier = {tensor for each in grids[:position] for tensor in written(each.body)}
    linking = loaded_later | stored_earlier.intersection(_outputs(program))
    return bool(_stored_repeatedly(grid)) or not linking.isdisjoint(written(grid.body))


def _loaded(op: object) -> list[Tensor]:
    return [op.tensor] if isinstance(op, Load) or (isinstance(op, Store) and op.atomic) else []


def _candidates(count: int, wanted: int) -> list[int]:
    """The first, the last, and others in a random order that is the same every time."""
    between = range(1, count - 1)
    others = random.Random(0).sample(between, min(max(wanted - 2, 0), len(between)))
    return list(dict.fromkeys([0, count - 1, *others])) if count and wanted else []


def _reaches(accesses: Sequence[Access]) -> list[_Reach]:
    boxes: dict[Any, list[_Box]] = {}
    for access in accesses:
        box = tuple(
            (each.start, each.stop) if isinstance(each, range) else (int(each.min()), int(each.max()) + 1)
            for each in access.indices
        )
        boxes.setdefault(access.op, []).append(box)
    return [_Reach(op.tensor, op.atomic or not op.is_store, op.is_store, _around(each)) for op, each in boxes.items()]


def _around(boxes: Sequence[_Box]) -> _Box:
    return tuple((min(start for start, _ in along), max(stop for _, stop in along)) for along in zip(*boxes))


def _anywhere(grid: Grid, shared: set[Tensor]) -> list[_Reach]:
    """What an iteration must be taken to reach if its addresses are unknown. A box with no axes meets every other."""
    accesses = (op for op in walk(grid.body) if isinstance(op, (Load, Store)) and op.tensor in shared)
    return [_Reach(op.tensor, bool(_loaded(op)), isinstance(op, Store), ()) for op in accesses]
