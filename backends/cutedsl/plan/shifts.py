"""Loads of one tensor that are shifted against each other by constants, as a stencil's or a convolution's are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tilec.analysis.bounds import Bounds
from tilec.analysis.sums import Sum, as_sum
from tilec.backends.cutedsl.plan.memory import Slice
from tilec.backends.cutedsl.plan.operations import LoadGlobal
from tilec.ir import Op, Value


@dataclass(frozen=True)
class Stencil:
    """Loads whose indices on the tensor's axis `position` are one value plus their shifts, and otherwise the same."""

    position: int
    shifts: dict[LoadGlobal, int]

    @property
    def dim(self) -> int:
        """The tile's axis at that position, unless the indices are scalars."""
        return next(iter(self.shifts)).access.tiled.index(self.position)


def stencils(ops: Iterable[Op], defined: Mapping[Value, Op], bounds: Bounds, scalars: bool = False) -> list[Stencil]:
    """Those along a tile's axes, or with `scalars` those of loads that each take one index of the axis."""
    found: dict[object, Stencil] = {}
    for op in ops:
        if not isinstance(op, LoadGlobal):
            continue
        access = op.access
        starts = [each.offset if isinstance(each, Slice) else each for each in access.indices]
        places = [as_sum(each, defined, bounds) if isinstance(each, Value) else each for each in starts]
        for position, (place, dim) in enumerate(zip(places, access.dims, strict=True)):
            if isinstance(place, Sum) and (dim is None) == scalars:
                key = (access.tensor, access.shape, position, place.terms, *places[:position], *places[position + 1 :])
                found.setdefault(key, Stencil(position, {})).shifts[op] = place.constant
    return [each for each in found.values() if len(set(each.shifts.values())) > 1]
