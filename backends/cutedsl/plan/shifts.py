"""Loads of one tensor that are shifted against each other by constants, as a stencil's or a convolution's are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tilec.analysis.bounds import Bounds
from tilec.backends.cutedsl.plan.memory import Slice
from tilec.backends.cutedsl.plan.operations import LoadGlobal
from tilec.ir import Const, Map, Op, Value


@dataclass(frozen=True)
class Stencil:
    """Loads whose offsets along the tile's axis `dim` are one value plus their shifts, and otherwise the same."""

    dim: int
    shifts: dict[LoadGlobal, int]


def displacement(value: Value, defined: Mapping[Value, Op], bounds: Bounds) -> tuple[Value, int]:
    """An integer as another one and a constant that is added to it."""
    op = defined.get(value)
    if not isinstance(op, Map) or op.function not in ("add", "sub"):
        return value, 0
    for term, rest in (op.operands[::-1], op.operands)[: 2 if op.function == "add" else 1]:
        maker = defined.get(term)
        constant = int(maker.value) if isinstance(maker, Const) else bounds.constant(term)
        if constant:
            origin, shift = displacement(rest, defined, bounds)
            return origin, shift + (constant if op.function == "add" else -constant)
    return value, 0


def stencils(ops: Iterable[Op], defined: Mapping[Value, Op], bounds: Bounds) -> list[Stencil]:
    found: dict[object, Stencil] = {}
    for op in ops:
        if not isinstance(op, LoadGlobal):
            continue
        access = op.access
        places = [each.offset if isinstance(each, Slice) else each for each in access.indices]
        for dim, position in enumerate(access.tiled):
            if isinstance(index := access.indices[position], Slice):
                origin, shift = displacement(index.offset, defined, bounds)
                key = (access.tensor, access.shape, dim, origin, *places[:position], *places[position + 1 :])
                found.setdefault(key, Stencil(dim, {})).shifts[op] = shift
    return [each for each in found.values() if len(set(each.shifts.values())) > 1]
