"""Finds an element that one iteration of a grid writes and another reads or writes, or that one store writes twice.

The interpreter runs iterations in order, and so do the CPU's stand-ins for a GPU, so their results hide a race.
This looks at the addresses instead.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy

from tilec.errors import ArgumentError, TilecError
from tilec.harness.accesses import Access, AddressProgram, GridTrace, Indices, Tracer
from tilec.harness.memory import TensorSpec
from tilec.harness.problems import LARGE, OTHER_TILE, Problem
from tilec.ir import Grid, Load, Store, Tensor
from tilec.ir.walk import walk
from tilec.passes import tilings
from tilec.runtime.launchers import INTERPRETER_TILE, interpreter_tiles

# What one grid's trace may cost, in scalar operations of the interpreter.
SMALL_BUDGET = 1_000_000
LARGE_BUDGET = 100_000
_MOST_INPUT_ELEMENTS = 2**26  # that are drawn to compute addresses from
_LARGEST_TILES = (INTERPRETER_TILE, OTHER_TILE, 32)  # one trace for each
_LEAST_TILES = 3

_NOBODY = -1


@dataclass(frozen=True)
class Race:
    problem: Problem
    tiles: Mapping[str, int]
    message: str


@dataclass(frozen=True)
class _Conflict:
    write: Access
    other: Access  # the same as `write` if one store repeats an element
    element: tuple[int, ...]


def _may_race(grid: Grid) -> set[Tensor]:
    """A tensor that a grid only reads cannot. Nor can one that it gives atomics, as it then has no other access."""
    return {op.tensor for op in walk(grid.body) if isinstance(op, Store) and not op.atomic}


def traceable(problem: Problem) -> bool:
    return AddressProgram.of(problem.program, _may_race).input_elements(problem) <= _MOST_INPUT_ELEMENTS


def find_race(problems: Sequence[Problem], pinned: Mapping[str, int]) -> Race | None:
    """The first race in these calls. `pinned` holds the tile sizes that are not to be varied."""
    seeds = itertools.count()
    for problem in problems:
        for tiles, trace in _traces(problem, pinned, seeds):
            if message := _race_in(trace, problem, tiles):
                return Race(problem, tiles, message)
    return None


def _traces(
    problem: Problem, pinned: Mapping[str, int], seeds: Iterator[int]
) -> Iterator[tuple[Mapping[str, int], GridTrace]]:
    """The grids' traces at several tile sizes, with other random values each time."""
    program, addresses = problem.program, AddressProgram.of(problem.program, _may_race)
    budget = LARGE_BUDGET if problem.elements > LARGE else SMALL_BUDGET
    longest: dict[str, int] = {}
    traced: list[Mapping[str, int]] = []
    for largest in _LARGEST_TILES:
        # The first trace measures the loops. The later ones cut even a short loop into several tiles.
        cut = {name: max(length // _LEAST_TILES, 1) for name, length in longest.items()}
        free = {each.name: min(cut.get(each.name, largest), largest) for each in tilings(program)}
        tiles = interpreter_tiles(program, {**free, **pinned})
        if tiles in traced and not addresses.inputs:
            continue
        traced.append(tiles)
        try:
            tracer = Tracer(addresses, problem, tiles, next(seeds), budget)
        except ArgumentError:
            continue  # a `tc.require` rules out these tile sizes
        yield from ((tiles, trace) for trace in tracer.traces())
        longest = tracer.longest


def _race_in(trace: GridTrace, problem: Problem, tiles: Mapping[str, int]) -> str:
    by_tensor: dict[Tensor, list[Access]] = {}
    for access in trace.accesses:
        by_tensor.setdefault(access.op.tensor, []).append(access)
    specs = dict(zip(problem.program.parameters, problem.specs, strict=True))
    for tensor, accesses in by_tensor.items():
        spec = specs.get(tensor)
        if isinstance(spec, TensorSpec) and spec.overlaps_itself:
            if conflict := _conflict([_by_address(each, spec.strides) for each in accesses]):
                element = f"the element at offset {conflict.element[0]} of `{tensor.name}`"
                hint = f"the strides {list(spec.strides)} give several indices one address, which a call refuses"
                return _describe(conflict, element, trace.grid, tiles, hint)
        elif conflict := _conflict(accesses):
            hint = _hint(conflict, loaded_indices=any(isinstance(op, Load) for op in walk(trace.grid.body)))
            return _describe(conflict, f"{tensor.name}{list(conflict.element)}", trace.grid, tiles, hint)
    return ""


def _by_address(access: Access, strides: Sequence[int]) -> Access:
    """The same access, as a gather or a scatter of offsets in memory."""
    offsets = sum(along * stride for along, stride in zip(access.coordinates(), strides, strict=True))
    return replace(access, indices=(numpy.ravel(offsets),), dims=(0,))


def _conflict(accesses: Sequence[Access]) -> _Conflict | None:
    """Among one grid's accesses to one tensor. Stores go first, so it does not matter whether a read came before."""
    cells = _Cells(accesses)
    numbers: dict[tuple[int, ...], int] = {}
    iterations = [numbers.setdefault(each.iteration, len(numbers)) for each in accesses]
    writing_iteration = numpy.full(cells.shape, _NOBODY, dtype=numpy.int32)
    writing_access = numpy.full(cells.shape, _NOBODY, dtype=numpy.int32)
    for position in sorted(range(len(accesses)), key=lambda position: not accesses[position].op.is_store):
        access, iteration = accesses[position], iterations[position]
        if access.op.is_store and (element := _repeated_element(access)):
            return _Conflict(access, access, element)
        key = cells.key(access)
        writers = writing_iteration[key]
        foreign = (writers != _NOBODY) & (writers != iteration)
        if foreign.any():
            first = tuple(numpy.argwhere(foreign)[0])
            return _Conflict(accesses[writing_access[key][first]], access, cells.element(key, first))
        if access.op.is_store:
            writing_iteration[key], writing_access[key] = iteration, position
    return None


def _repeated_element(store: Access) -> tuple[int, ...] | None:
    for dim in {dim for dim, along in zip(store.dims, store.indices) if isinstance(along, numpy.ndarray)}:
        paired = numpy.stack([along for each, along in zip(store.dims, store.indices) if each == dim], axis=1)
        _, firsts, counts = numpy.unique(paired, axis=0, return_index=True, return_counts=True)
        if len(firsts) < len(paired):
            position = firsts[counts > 1][0]
            return tuple(int(along[position if each == dim else 0]) for each, along in zip(store.dims, store.indices))
    return None


class _Cells:
    """A tensor, cut along each axis wherever an access starts or stops.

    An access covers a cell wholly or not at all, so a cell can stand for its elements. A 4096 x 4096 result that is
    stored in tiles of 128 x 128 has 32 x 32 cells.
    """

    def __init__(self, accesses: Sequence[Access]) -> None:
        self._cuts = [self._cuts_of(along) for along in zip(*(each.indices for each in accesses))]
        self._cell_at = [{cut: cell for cell, cut in enumerate(cuts.tolist())} for cuts in self._cuts]
        self.shape = tuple(len(cuts) - 1 for cuts in self._cuts)

    @staticmethod
    def _cuts_of(along: Sequence[Indices]) -> numpy.ndarray:
        ends = [end for each in along if isinstance(each, range) for end in (each.start, each.stop)]
        gathered = [end for each in along if isinstance(each, numpy.ndarray) for end in (each, each + 1)]
        return numpy.unique(numpy.concatenate([numpy.array(ends, dtype=numpy.int64), *gathered]))

    def key(self, access: Access) -> tuple[slice | numpy.ndarray, ...]:
        """Indexes the cells that the access covers."""
        if sum(isinstance(each, numpy.ndarray) for each in access.indices) > 1:
            return tuple(cuts.searchsorted(each, "right") - 1 for each, cuts in zip(access.coordinates(), self._cuts))
        return tuple(
            slice(cell_at[each.start], cell_at[each.stop]) if isinstance(each, range) else cuts.searchsorted(each)
            for each, cuts, cell_at in zip(access.indices, self._cuts, self._cell_at)
        )

    def element(self, key: tuple[slice | numpy.ndarray, ...], position: tuple[int, ...]) -> tuple[int, ...]:
        """The first element of the cell at this position among those of `key`."""
        corners = (numpy.broadcast_to(along, self.shape) for along in numpy.ix_(*(cuts[:-1] for cuts in self._cuts)))
        return tuple(int(along[key][position]) for along in corners)


def _describe(conflict: _Conflict, element: str, grid: Grid, tiles: Mapping[str, int], hint: str) -> str:
    def shown(access: Access, does: str) -> str:
        return str(TilecError(f"iteration {_iteration(grid, access.iteration, tiles)} {does}", access.op.location))

    write, other = conflict.write, conflict.other
    if other is write:
        lines = [f"race on {element}: one store writes it twice", shown(write, "has equal indices in this store")]
    elif other.op.is_store:
        lines = [f"race on {element}: two iterations of a grid write it"]
        lines += [shown(write, "writes it"), shown(other, "writes it too")]
    else:
        lines = [f"race on {element}: one iteration of a grid writes it and another reads it"]
        lines += [shown(write, "writes it"), shown(other, "reads it")]
    return "\n".join([*lines, f"hint: {hint}"])


def _iteration(grid: Grid, indices: tuple[int, ...], tiles: Mapping[str, int]) -> str:
    """Such as "(b=1, m=128:256)". A tile is shown at its full size."""
    parts = []
    for each, index in zip(grid.ranges, indices, strict=True):
        stop = f":{index + tiles[each.axis.tiling.name]}" if each.axis and each.axis.tiling else ""
        parts.append(f"{each.index.name}={index}{stop}")
    return f"({', '.join(parts)})"


def _hint(conflict: _Conflict, loaded_indices: bool) -> str:
    if not conflict.other.op.is_store:
        return "iterations run in any order, so store to another tensor, or read this one in an earlier or later grid"
    if conflict.other is conflict.write:
        hint = "a scatter does not sum or order equal indices, so take them one at a time in a loop"
    else:
        hint = "give each element to one iteration, or store parts in a workspace and sum them in a later grid"
    if loaded_indices:
        hint += "; if real indices never repeat, say so in the example with tc.draw(..., distinct=True)"
    return hint
