"""Records which elements each iteration of a grid loads and stores, without computing the kernel's results.

The program is first cut down to what its addresses depend on. Of a matrix product, that leaves

    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        record a store to out[m, n]

so a trace costs little even at real sizes. The caller says which tensors' accesses are recorded.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch

from tilec.harness.memory import Arena, TensorSpec
from tilec.harness.problems import Problem
from tilec.interpreter import Machine, Step, check_host
from tilec.ir import Assert, Block, Empty, Grid, Index, Load, Op, Print, Program, Range, Span, Store, Tensor, Tiling
from tilec.ir.walk import expand, read, results, tile_dims, written
from tilec.passes.dead_code import remove_dead_code
from tilec.passes.specialise import tile_sizes

_TILE_COST = 10  # of an access or an operation on tiles, where an operation on scalars costs 1
_LEAST_ITERATIONS = 8  # that share a grid's budget, however long their loops are

Indices = range | numpy.ndarray  # along one axis of a tensor; an array is a gather or a scatter


@dataclass(frozen=True, eq=False)
class Record(Op):
    """Stands for a load or a store whose elements are to be recorded."""

    tensor: Tensor
    indices: tuple[Index, ...]
    is_store: bool
    atomic: bool
    ordered = True


@dataclass(frozen=True, eq=False)
class Access:
    """One execution of a load or a store. Indices that are out of range are left out."""

    op: Record
    iteration: tuple[int, ...]  # the index of each of the grid's ranges
    indices: tuple[Indices, ...]
    dims: tuple[int | None, ...] = (0,)  # the axis of the tile that each index runs along

    def coordinates(self) -> list[numpy.ndarray]:
        """The indices as arrays that broadcast to the tile."""
        rank = len(set(self.dims) - {None})
        shapes = ([-1 if each == dim else 1 for each in range(rank)] or [1] for dim in self.dims)
        return [numpy.asarray(along).reshape(shape) for along, shape in zip(self.indices, shapes, strict=True)]


@dataclass(frozen=True)
class GridTrace:
    grid: Grid  # of the address program
    accesses: list[Access]


@dataclass(frozen=True)
class AddressProgram:
    program: Program
    inputs: frozenset[Tensor]  # the tensors whose values decide an address, a loop's bounds or a branch

    @staticmethod
    def of(program: Program, watched: Callable[[Grid], Collection[Tensor]]) -> AddressProgram:
        """A store is kept only if an address depends on its tensor, and then the tensors that it needs are kept too."""
        inputs: frozenset[Tensor] = frozenset()
        while True:
            body = tuple(_with_records(op, watched(op), inputs) if isinstance(op, Grid) else op for op in program.body)
            reduced = remove_dead_code(replace(program, body=body))
            loaded = frozenset(read(reduced.body))
            if loaded <= inputs:
                return AddressProgram(reduced, inputs)
            inputs |= loaded

    def input_elements(self, problem: Problem) -> int:
        pairs = zip(self.program.parameters, problem.specs, strict=True)
        return sum(spec.extent for each, spec in pairs if each in self.inputs and isinstance(spec, TensorSpec))


def _with_records(grid: Grid, watched: Collection[Tensor], inputs: frozenset[Tensor]) -> Grid:
    def recorded(op: Op) -> Iterator[Op]:
        if isinstance(op, Load | Store) and op.tensor in watched:
            is_store, atomic = isinstance(op, Store), isinstance(op, Store) and bool(op.atomic)
            yield Record(op.tensor, op.indices, is_store, atomic, location=op.location)
        unneeded = isinstance(op, (Print, Assert)) or (isinstance(op, Store) and op.tensor not in inputs)
        if not unneeded:
            yield op

    return replace(grid, body=expand(grid.body, recorded))


class Recorder(Machine):
    """The interpreter, on an address program. It runs on copies of the arguments that it needs, on the CPU."""

    def __init__(self, addresses: AddressProgram, arguments: Sequence[Any], sizes: Mapping[Tiling, int]) -> None:
        def copied(parameter: object, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return value.to("cpu", copy=True) if parameter in addresses.inputs else _shape_only(value.shape)

        copies = list(map(copied, addresses.program.parameters, arguments))
        super().__init__(addresses.program, copies, sizes, float64=False, empty=Arena(torch.device("cpu")).empty)
        self.inputs = addresses.inputs
        self.accesses: list[Access] = []
        self.iteration: tuple[int, ...] = ()

    def allocate(self, op: Empty) -> None:
        if op.tensor in self.inputs:
            super().allocate(op)
        else:
            self.tensors[op.tensor] = _shape_only(self.reader(op.tensor.sizes)())

    def prepare(self, op: Op) -> Step:
        if not isinstance(op, Record):
            return super().prepare(op)
        readers = list(map(self.index_reader, op.indices, self.tensors[op.tensor].shape))

        vectors = [dim for dim, index in enumerate(op.indices) if not isinstance(index, Span) and index.shape]
        sizes, dims = self.tensors[op.tensor].shape, tile_dims(op.indices)

        def record() -> None:
            indices = [reader() for reader in readers]
            for dim in vectors:
                along = numpy.asarray(indices[dim])
                kept = (along >= 0) & (along < sizes[dim])
                indices = [each[kept] if dims[at] == dims[dim] else each for at, each in enumerate(indices)]  # type: ignore[call-overload]
            if all(map(len, indices)):
                self.accesses.append(Access(op, self.iteration, tuple(indices), tuple(dims)))

        return record

    def index_reader(self, index: Index, size: int) -> Callable[[], Indices]:
        values = self.values
        if isinstance(index, Span):
            offset, count = self.slot(index.offset), self.slot(index.axis)
            return lambda: _clipped(values[offset], values[count], size)
        slot = self.slot(index)
        if index.shape:
            return lambda: values[slot].numpy()
        return lambda: _clipped(values[slot], 1, size)


class _OverBudget(Exception):
    """Ends an iteration early."""


class Tracer(Recorder):
    """Records every grid on random arguments. A grid that would cost more than `budget` is traced in part."""

    def __init__(
        self, addresses: AddressProgram, problem: Problem, tiles: Mapping[str, int], seed: int, budget: int
    ) -> None:
        check_host(problem.program, problem.meta_arguments(), tiles)
        arena, generator = Arena(torch.device("cpu")), torch.Generator().manual_seed(seed)

        def argument(parameter: object, spec: TensorSpec | float) -> Any:
            if not isinstance(spec, TensorSpec):
                return spec
            return arena.argument(spec, generator) if parameter in addresses.inputs else spec.meta()

        arguments = list(map(argument, problem.program.parameters, problem.specs))
        super().__init__(addresses, arguments, tile_sizes(problem.program, tiles))
        self.budget = budget
        self.longest: dict[str, int] = {}  # the most elements that a loop covered, by the name of its tiles
        self.spent = self.allowed = 0

    def traces(self) -> Iterator[GridTrace]:
        for op in self.launches():
            self.accesses = []
            complete = self.run_grid(op)
            yield GridTrace(op, self.accesses)
            if not complete and written(op.body):
                return  # later addresses would come from values that were never stored

    def run_grid(self, grid: Grid) -> bool:
        """Says whether all of it ran."""
        steppers, body = [self.stepping(each) for each in grid.ranges], self.block(grid.body)
        complete, self.spent = True, 0
        for iteration in _axes_first([indices() for indices, _ in steppers]):
            if self.spent > self.budget:
                return False
            self.iteration, self.allowed = iteration, self.spent + self.budget // _LEAST_ITERATIONS
            for (_, enter), index in zip(steppers, iteration):
                enter(index)
            try:
                body()
            except _OverBudget:
                complete = False
        return complete

    def block(self, block: Block) -> Step:
        run, cost = super().block(block), 1 + sum(map(_cost, block))

        def counted() -> None:
            if self.spent > self.allowed:
                raise _OverBudget
            self.spent += cost
            run()

        return counted

    def stepping(self, each: Range) -> tuple[Callable[[], range], Callable[[int], None]]:
        indices, enter = super().stepping(each)
        if not each.axis or not each.axis.tiling:
            return indices, enter
        name, bounds = each.axis.tiling.name, self.reader((each.start, each.stop))

        def measured() -> range:
            start, stop = bounds()
            self.longest[name] = max(self.longest.get(name, 0), stop - start)
            return indices()

        return measured, enter


def _clipped(start: int, count: int, size: int) -> range:
    return range(max(start, 0), min(start + count, size))


def _cost(op: Op) -> int:
    return _TILE_COST if isinstance(op, Record) or any(result.shape for result in results(op)) else 1


def _shape_only(shape: Sequence[int]) -> torch.Tensor:
    """Takes no memory, for a tensor that is never loaded or stored."""
    return torch.empty(()).expand(tuple(shape))


def _axes_first(ranges: Sequence[range]) -> Iterator[tuple[int, ...]]:
    """Every iteration, starting with those along each single axis, so that even a partial trace varies every axis."""
    if not all(ranges):
        return
    first = tuple(each[0] for each in ranges)

    def along(axis: int) -> Iterable[tuple[int, ...]]:
        return ((*first[:axis], index, *first[axis + 1 :]) for index in ranges[axis][1:])

    yield first
    for group in itertools.zip_longest(*map(along, range(len(ranges)))):
        yield from filter(None, group)
    for iteration in itertools.product(*ranges):
        if sum(index != start for index, start in zip(iteration, first)) > 1:
            yield iteration
