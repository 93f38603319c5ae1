"""A grid in one call, with what the cost model needs to know of its dots."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilec.analysis.grid import Workload, size_of
from tilec.backends.cutedsl.passes.pad import padded_geometry
from tilec.backends.cutedsl.passes.select_atoms import fit_operands
from tilec.backends.cutedsl.passes.swap_operands import DotGroups
from tilec.backends.cutedsl.plan.geometry import Geometry
from tilec.backends.cutedsl.targets import Architecture, architecture_of
from tilec.ir import Grid, Program, Value
from tilec.ir.evaluate import evaluate_host, read_sizes
from tilec.ir.functions import Number
from tilec.passes import canonical, tilings
from tilec.variant import Variant

PROBE_TILE = 64


class DotWorkload(Workload):
    def __init__(self, grid: Grid, host: Mapping[Value, Number], variant: Variant) -> None:
        self.architecture = architecture_of(variant.target)
        super().__init__(replace(grid, body=fit_operands(grid.body, self.architecture, variant)), host, variant)
        self.groups = DotGroups(self.grid.body)
        self.uses_tmem = any(self.architecture.atom_for(dot).accumulator == "tmem" for dot in self.dots)

    def geometry(self, tiles: Mapping[str, int], warps: int, architecture: Architecture) -> Geometry:
        """What the passes `swap_operands` and `pad` will decide."""
        sizes = {axis: size_of(axis, tiles) for axis in self.axes}
        atoms = {dot: architecture.atom_for(dot) for dot in self.dots}
        return padded_geometry(sizes, atoms, self.groups.choose(sizes.__getitem__, warps // 4), warps)


def workloads(variant: Variant, sizes: Mapping[str, int]) -> list[DotWorkload]:
    """One for each of the program's grids."""
    probe = canonical(variant, filled(variant.program, {}))
    host = evaluate_host(probe, read_sizes(probe, sizes), lambda _: PROBE_TILE)
    return [DotWorkload(op, host, variant) for op in probe.body if isinstance(op, Grid)]


def filled(program: Program, tiles: Mapping[str, int]) -> dict[str, int]:
    """`tiles`, and a middling size for each tiling that it leaves open."""
    return {**{tiling.name: tiling.fixed or PROBE_TILE for tiling in tilings(program)}, **tiles}
