"""The padded size of each axis, and how each dot is given to the tensor cores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import gcd

from tilec.backends.cutedsl.plan.layout import Layout
from tilec.backends.cutedsl.plan.mma import TiledMma
from tilec.ir import Axis, Dot, DType, Shape, Value
from tilec.variant import ALIGNMENT

SWIZZLE_BYTES = 128


@dataclass(frozen=True)
class Geometry:
    padded: Mapping[Axis, int] = field(default_factory=dict)
    mmas: Mapping[Value, TiledMma] = field(default_factory=dict)  # by each dot's result
    widths: Mapping[Axis, int] = field(default_factory=dict)  # divides every instruction whose columns run along it

    def extents(self, shape: Shape) -> tuple[int, ...]:
        return tuple(self.padded[axis] for axis in shape)

    def operands(self, dot: Dot) -> tuple[Value, Value]:
        """The instruction's A and B."""
        return (dot.b, dot.a) if self.mmas[dot.result].swapped else (dot.a, dot.b)

    def accumulator(self, dot: Dot) -> Layout:
        return self.mmas[dot.result].accumulator()

    def register_operand(self, dot: Dot) -> Layout:
        return self.mmas[dot.result].register_operand(self.padded[dot.a.shape[1]])

    def panel(self, dtype: DType, stored: Shape) -> int | None:
        """The widest swizzled panel that a matrix can have in shared memory."""
        if len(stored) != 2 or dtype.kind == "bool" or dtype.itemsize > 4 or self.padded[stored[0]] % 8:
            return None
        # An 8-bit operand is contiguous along the depth, so no instruction's width can limit its panel.
        width = self.widths.get(stored[1], 0) if dtype.itemsize > 1 else 0
        panel = gcd(SWIZZLE_BYTES // dtype.itemsize, self.padded[stored[1]], width)
        return panel if panel * dtype.itemsize >= ALIGNMENT else None
