"""Refuses a store that plainly hits the same elements in several iterations of a grid.

That is a store whose address, and whose being run at all, do not depend on one of the grid's axes.
Overlaps that depend on values, such as `out[i // 2]` or repeated indices in a scatter, are not found.
It also refuses an atomic on a tensor that the same grid accesses in another way.
"""

from __future__ import annotations

from collections.abc import Iterable

from tilec.errors import CompileError
from tilec.ir import Block, Const, For, Grid, If, Load, Range, Span, Store, Value
from tilec.ir.walk import defines, mixed_atomics, uses

Varying = frozenset[Value]


def check_races(body: Block) -> None:
    constants = {op.result: op.value for op in body if isinstance(op, Const)}
    for op in body:
        if isinstance(op, Grid):
            _check_atomics(op)
            axes = [each.index for each in op.ranges if not _runs_once(each, constants)]
            _visit(op.body, axes, {index: frozenset([index]) for index in axes}, frozenset())


def _check_atomics(grid: Grid) -> None:
    for store, other in mixed_atomics(grid.body):
        verb = "loaded" if isinstance(other, Load) else f"given tc.atomic_{other.atomic}" if other.atomic else "stored"
        raise CompileError(
            f"`{store.tensor.name}` is {verb} in the grid that gives it tc.atomic_{store.atomic} "
            f"on line {store.location.line}, and the two have no order",
            other.location,
            "do this in an earlier or a later grid; tc.zeros and tc.full outside the grids give a filled tensor",
        )


def _runs_once(over: Range, constants: dict[Value, float]) -> bool:
    if over.start not in constants or over.stop not in constants:
        return False
    step = over.axis.tiling.fixed if over.axis and over.axis.tiling else None
    return constants[over.stop] - constants[over.start] <= (step or 1)


def _visit(block: Block, axes: list[Value], varying: dict[Value, Varying], control: Varying) -> None:
    """`varying` holds the axes that each value may depend on, and `control` those that decide if `block` runs."""

    def sources(values: Iterable[Value]) -> Varying:
        return frozenset().union(*(varying.get(value, ()) for value in values))

    for op in block:
        if isinstance(op, Store) and not op.atomic:
            address = sources(index.offset if isinstance(index, Span) else index for index in op.indices)
            for axis in axes:
                if axis not in address | control:
                    raise CompileError(
                        f"every `{axis.name}` of the grid writes the same elements of `{op.tensor.name}`",
                        op.location,
                        f"index the store with `{axis.name}`, let one iteration store under an `if`, "
                        f"make `{axis.name}` a loop inside the grid, or sum with tc.atomic_add",
                    )
        elif isinstance(op, If):
            for inner in (op.then, op.otherwise):
                _visit(inner, axes, varying, control | sources([op.condition]))
        elif isinstance(op, For):
            bounds = varying[op.range.index] = sources([op.range.start, op.range.stop])
            varying.update(dict.fromkeys((*op.carried, *op.results), frozenset(axes)))
            _visit(op.body, axes, varying, control | bounds)
            continue
        varying.update(dict.fromkeys(defines(op), sources(uses(op))))
