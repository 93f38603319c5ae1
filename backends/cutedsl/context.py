"""What every pass may know about the launch that is being planned."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import gcd

from tilec.analysis.bounds import Bounds
from tilec.backends.cutedsl.layout import Layout, MmaShape
from tilec.backends.cutedsl.plan import Access, Cut
from tilec.ir import Axis, Dot, DType, Shape, Value
from tilec.variant import ALIGNMENT, Variant

SWIZZLE_BYTES = 128


@dataclass(frozen=True)
class Geometry:
    """The padded size of each axis, and how each dot (known by its result) is given to the warpgroups."""

    warps: int
    padded: Mapping[Axis, int]
    transposed: frozenset[Value]
    shapes: Mapping[Value, MmaShape]
    widths: Mapping[Axis, int]  # divides the width of every instruction whose columns run along the axis

    def extents(self, shape: Shape) -> tuple[int, ...]:
        return tuple(self.padded[axis] for axis in shape)

    def accumulator(self, dot: Dot) -> Layout:
        return self._as_written(dot, self.shapes[dot.result].accumulator())

    def register_operand(self, dot: Dot) -> Layout:
        return self._as_written(dot, self.shapes[dot.result].left_operand(self.padded[dot.a.shape[1]]))

    def _as_written(self, dot: Dot, layout: Layout) -> Layout:
        return layout.select((1, 0)) if dot.result in self.transposed else layout

    def panel(self, dtype: DType, stored: Shape) -> int | None:
        """The widest swizzled panel that a matrix can have in shared memory."""
        if len(stored) != 2 or dtype.kind == "bool" or dtype.itemsize > 4 or self.padded[stored[0]] % 8:
            return None
        width = self.widths.get(stored[1], 0) if dtype.itemsize > 1 else 0  # bytes are multiplied only along the depth
        panel = gcd(SWIZZLE_BYTES // dtype.itemsize, self.padded[stored[1]], width)
        return panel if panel * dtype.itemsize >= ALIGNMENT else None


@dataclass(frozen=True)
class Context:
    variant: Variant
    bounds: Bounds
    geometry: Geometry
    notes: list[str] = field(default_factory=list)

    def contiguous(self, access: Access) -> int | None:
        """The axis of the tile whose elements are neighbours in memory."""
        unit = self.variant.storage_of(access.tensor).unit_dim
        return access.tiled.index(unit) if unit is not None and isinstance(access.indices[unit], Cut) else None

    def bulk_obstacle(self, access: Access) -> str | None:
        """Why the copy engine cannot move this tile, if it cannot."""
        tensor, contiguous = access.tensor, self.contiguous(access)
        storage = self.variant.storage_of(tensor)
        cuts = [index for index in access.indices if isinstance(index, Cut)]
        if len(cuts) != 2 or len(access.tiled) != 2:
            return "it is not a matrix of consecutive rows and columns"
        if contiguous is None:
            return "neither of its axes has a stride of 1"
        if not storage.aligned or storage.broadcast:
            return f"the address or a stride of {tensor.name} is not a positive multiple of {ALIGNMENT} bytes"
        if self.bounds.multiple(cuts[contiguous].offset) * tensor.dtype.itemsize % ALIGNMENT:
            return f"its first column is not known to lie at a multiple of {ALIGNMENT} bytes"
        if len(tensor.sizes) > 5 or self.variant.wide:
            return f"{tensor.name} has too many axes, or a size is too great for 32-bit coordinates"
        if not self.geometry.panel(tensor.dtype, (cuts[1 - contiguous].axis, cuts[contiguous].axis)):
            return "its size or dtype fits no swizzle"
        return None
