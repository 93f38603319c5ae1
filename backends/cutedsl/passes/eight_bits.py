"""Fits dots of 8-bit floats to the tensor cores.

These take such operands only from shared memory, and contiguous along the depth. Any other dot is made in f16, which
holds both formats exactly. Hopper's also keep only about 14 bits of a sum, so each product is added in f32:

    acc = dot a, b, accumulator=acc             part = dot a, b;  acc = add acc, part
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilec.ir import F16, Arrange, Block, Dot, Grid, Load, Map, Op, Span, Value
from tilec.ir.walk import definitions, expand, walk
from tilec.variant import Variant

DEEPEST = 128  # products that the tensor cores may sum alone


def is_eight_bit(op: Op) -> bool:
    return isinstance(op, Dot) and op.a.dtype.itemsize == 1


def depth_dims(body: Block) -> dict[Value, set[int]]:
    """The tiles that 8-bit dots read, transposed or not, and the axes of each that they sum over."""
    defined = definitions(body)
    found: dict[Value, set[int]] = {}
    for op in walk(body):
        for source, dim in _sources(op, defined):
            found.setdefault(source, set()).add(dim)
    return found


def widen_unfit_dots(grid: Grid, variant: Variant) -> Grid:
    if not any(map(is_eight_bit, walk(grid.body))):
        return grid
    defined, dims = definitions(grid.body), depth_dims(grid.body)

    def fits(source: Value, dim: int) -> bool:
        stored = _contiguous_dim(defined.get(source), variant)
        return dims[source] == {dim} and stored in (None, dim) and source.shape[dim].capacity <= DEEPEST

    def widen(op: Op) -> Block:
        if not isinstance(op, Dot) or all(fits(*each) for each in _sources(op, defined)):
            return (op,)
        a, b = (Map(Value(F16, x.shape, x.name), "cast", (x,), location=op.location) for x in (op.a, op.b))
        return a, b, replace(op, a=a.result, b=b.result)

    return replace(grid, body=expand(grid.body, widen))


def promote_sums(grid: Grid) -> Grid:
    def promote(op: Op) -> Block:
        if not (isinstance(op, Dot) and is_eight_bit(op) and op.accumulator):
            return (op,)
        part = replace(op, result=replace(op.result, name="part"), accumulator=None)
        return part, Map(op.result, "add", (op.accumulator, part.result), location=op.location)

    return replace(grid, body=expand(grid.body, promote)) if any(map(is_eight_bit, walk(grid.body))) else grid


def _sources(op: Op, defined: dict[Value, Op]) -> Iterator[tuple[Value, int]]:
    if isinstance(op, Dot) and is_eight_bit(op):
        for value, dim in ((op.a, 1), (op.b, 0)):
            while isinstance(turn := defined.get(value), Arrange) and len(turn.dims) == 2:
                value, dim = turn.operand, turn.dims.index(dim)
            yield value, dim


def _contiguous_dim(op: Op | None, variant: Variant) -> int | None:
    """The axis along which the copy engine would lay a loaded tile."""
    if not isinstance(op, Load):
        return None
    tiled = [dim for dim, index in enumerate(op.indices) if isinstance(index, Span) or index.shape]
    unit = variant.storage_of(op.tensor).unit_dim
    return tiled.index(unit) if unit in tiled else None
