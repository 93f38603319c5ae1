"""A grid in one call, with what the cost model needs to know of its dots."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from math import prod

from tilec.analysis.dataflow import Dataflow, closure, invariant_operands
from tilec.analysis.grid import Workload, size_of
from tilec.backends.cutedsl.passes.delay_dots import final_accumulation
from tilec.backends.cutedsl.passes.pad import padded_geometry
from tilec.backends.cutedsl.passes.select_atoms import fit_operands
from tilec.backends.cutedsl.passes.swap_operands import DotGroups
from tilec.backends.cutedsl.plan.geometry import Geometry
from tilec.backends.cutedsl.plan.lookahead import is_chain, lookahead_obstacle, stateless_dots, work_ahead
from tilec.backends.cutedsl.targets import SM90, Architecture, architecture_of
from tilec.ir import Grid, Load, Program, Range, Span, Store, Value
from tilec.ir.evaluate import evaluate_host, read_sizes
from tilec.ir.functions import Number
from tilec.ir.walk import results, walk
from tilec.passes import canonical, tilings
from tilec.variant import Variant

PROBE_TILE = 64


class DotWorkload(Workload):
    def __init__(self, grid: Grid, host: Mapping[Value, Number], variant: Variant) -> None:
        self.architecture = architecture_of(variant.target).for_grid(grid)
        super().__init__(replace(grid, body=fit_operands(grid.body, self.architecture, variant)), host, variant)
        self.hopper = SM90.for_grid(grid)  # whose model also sizes the tiles of other architectures
        self.uses_tmem = any(self.architecture.atom_for(dot).accumulator == "tmem" for dot in self.dots)

    @cached_property
    def sums_products(self) -> bool:
        """Whether every dot adds to a sum, and none waits for another. Its operands may still be computed."""
        later = Dataflow(self.grid.body).dependents(dot.result for dot in self.dots)
        return all(dot.accumulator and later.isdisjoint((dot.a, dot.b)) for dot in self.dots)

    @cached_property
    def unpacks(self) -> bool:
        """Whether an operand of a sum of products is computed from integers."""
        loads = (op.result for op in walk(self.grid.body) if isinstance(op, Load) and len(op.result.shape) == 2)
        unpacked = Dataflow(self.grid.body).dependents(each for each in loads if each.dtype.kind == "int")
        return self.sums_products and not unpacked.isdisjoint(self.computed_operands)

    @cached_property
    def stateless(self) -> frozenset[Value]:
        """The results of the dots that a lookahead role would run."""
        return stateless_dots(self.grid.body)

    @cached_property
    def can_look_ahead(self) -> bool:
        return self.has_stateless_chain and not lookahead_obstacle(self.dots, self.architecture)

    @cached_property
    def has_stateless_chain(self) -> bool:
        return is_chain(self.grid.body, self.stateless)

    @cached_property
    def lookahead_values(self) -> set[Value]:
        """All that such a role would compute."""
        made = (value for _, ops in work_ahead(self.grid.body, self.stateless) for op in ops for value in results(op))
        return closure(made, Dataflow(self.grid.body).inputs)

    @cached_property
    def _groups(self) -> dict[frozenset[Value], DotGroups]:
        return {ahead: DotGroups(self.grid.body, self.architecture, ahead) for ahead in {frozenset(), self.stateless}}

    @cached_property
    def invariant_operands(self) -> set[tuple[Value, Value]]:
        return invariant_operands(self.grid.body)

    @cached_property
    def delays_a_dot(self) -> bool:
        return any(map(final_accumulation, self.loops))

    def useful_splits(self, tiles: Mapping[str, int], offered: Iterable[int]) -> list[int]:
        """The numbers of parts that give each multiprocessor at most two blocks, and leave them something to do."""
        most = min(2 * self.variant.target.multiprocessors // self.items(tiles), self.split_iterations(tiles) - 1)
        return [parts for parts in offered if parts <= max(most, 1)]

    def repeats(self, loops: Iterable[Range], tiles: Mapping[str, int]) -> float:
        """How often the body of these nested loops runs. A ragged loop's last tile is half full on average."""

        def iterations(each: Range) -> float:
            if each.axis and each is self.ragged_range:
                return self._mean_segment / size_of(each.axis, tiles) + 0.5
            return self.count(each, tiles)

        return prod(map(iterations, loops))

    @cached_property
    def _mean_segment(self) -> float:
        """The ragged loop's mean length, if its segments between them cover the axis that it stores along."""
        each = self.ragged_range
        assert each and each.axis
        store = next(op for op in walk(self.grid.body) if isinstance(op, Store))
        size = store.tensor.sizes[store.indices.index(Span(each.index, each.axis))]
        owners = (own for own, values in zip(self.grid.ranges, self.varies_with, strict=True) if each.stop in values)
        segments = prod(self.lengths[own] for own in owners if not own.axis)
        return self.host.get(size, self.lengths[each]) / max(segments, 1)

    def geometry(
        self, tiles: Mapping[str, int], warps: int, architecture: Architecture, lookahead: bool = False
    ) -> Geometry:
        """What the passes `swap_operands` and `pad` will decide."""
        sizes = {axis: size_of(axis, tiles) for axis in self.axes}
        atoms = {dot: architecture.atom_for(dot) for dot in self.dots}
        ahead = self.stateless if lookahead else frozenset()
        return padded_geometry(
            sizes, atoms, self._groups[ahead].choose(sizes.__getitem__, warps // 4), warps, None, ahead
        )


def workloads(variant: Variant, sizes: Mapping[str, int]) -> list[DotWorkload]:
    """One for each of the program's grids."""
    probe = canonical(variant, filled(variant.program, {}))
    host = evaluate_host(probe, read_sizes(probe, sizes), lambda _: PROBE_TILE)
    return [DotWorkload(op, host, variant) for op in probe.body if isinstance(op, Grid)]


def filled(program: Program, tiles: Mapping[str, int]) -> dict[str, int]:
    """`tiles`, and a middling size for each tiling that it leaves open."""
    return {**{tiling.name: tiling.fixed or PROBE_TILE for tiling in tilings(program)}, **tiles}
