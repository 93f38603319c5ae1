"""What a grid's dots need, summarised for the cost model."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from tilec.backends.cutedsl.flow import Flow
from tilec.backends.cutedsl.passes.eight_bits import is_eight_bit, widen_unfit_dots
from tilec.backends.cutedsl.passes.orient import Orientation
from tilec.backends.cutedsl.passes.place import untransposed
from tilec.backends.outline import Outline, size_of
from tilec.ir import Dot, For, Grid, Load, Shape, Value
from tilec.ir.functions import Number
from tilec.ir.walk import definitions, walk
from tilec.variant import Variant


class Workload(Outline):
    def __init__(self, grid: Grid, host: Mapping[Value, Number], variant: Variant) -> None:
        grid = widen_unfit_dots(grid, variant)
        super().__init__(grid, host, variant)
        self.dots = [step.op for step in self.steps if isinstance(step.op, Dot)]
        self.orientation = Orientation(grid.body)
        defined, flow = definitions(grid.body), Flow(grid.body)
        self.sources = {operand: untransposed(operand, defined) for dot in self.dots for operand in (dot.a, dot.b)}
        operands = set(self.sources.values())
        self.loaded_operands = {value for value in operands if isinstance(defined.get(value), Load)}
        self.computed_operands = operands - self.loaded_operands
        self.carried = [[value for value in op.carried if value.shape] for op in walk(grid.body) if isinstance(op, For)]
        self.accumulates_only = all(dot.accumulator for dot in self.dots) and not self.computed_operands
        self.unbroken = self.accumulates_only and not any(map(is_eight_bit, self.dots))  # by waits, on Hopper
        self.varies_with = [flow.dependents([each.index]) for each in grid.ranges]

    def real_share(self, shape: Shape, tiles: Mapping[str, int]) -> float:
        """How much of the tiles of this shape is inside their ranges."""
        tiled = [(each, each.axis) for each in self.grid.ranges if each.axis and each.axis in shape]
        return prod(self.lengths[each] / (self.count(each, tiles) * size_of(axis, tiles)) for each, axis in tiled)

    def is_computed(self, operand: Value) -> bool:
        return self.sources[operand] in self.computed_operands
