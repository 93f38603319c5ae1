"""What a grid's dots need, summarised for the cost model."""

from __future__ import annotations

from collections.abc import Mapping

from tilec.analysis import grid as grid_analysis
from tilec.backends.cutedsl.passes.eight_bits import is_eight_bit, widen_unfit_dots
from tilec.backends.cutedsl.passes.orient import Orientation
from tilec.ir import Grid, Value
from tilec.ir.functions import Number
from tilec.variant import Variant


class Workload(grid_analysis.Workload):
    def __init__(self, grid: Grid, host: Mapping[Value, Number], variant: Variant) -> None:
        super().__init__(widen_unfit_dots(grid, variant), host, variant)
        self.orientation = Orientation(self.grid.body)
        self.unbroken = self.accumulates_only and not any(map(is_eight_bit, self.dots))  # by waits, on Hopper
