"""Keeps Triton from computing a costly vector again in the layout of each matrix that it is stretched over.

Along an accumulator's columns every thread holds a quarter of the vector, so it would take that many
exponentials, where one and a trip through shared memory will do.

    %s: f32[t] = softplus %x                    %s: f32[t] = softplus %x
    %m: f32[t, t] = arrange %s, dims=(1)   ->   %p: f32[t] = pin %s
                                                %m: f32[t, t] = arrange %p, dims=(1)

A vector that comes from a reduction or a scan, or is carried, already has a layout, and is left alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilec.ir import F32, Arrange, Block, Dot, Iota, Load, Map, Mask, Op, Value
from tilec.ir.walk import expand, uses, walk

_CHEAP = ("cast", "add", "sub", "mul", "neg", "abs", "maximum", "minimum", "where")


@dataclass(frozen=True, eq=False)
class Pin(Op):
    """The operand, through an operation that Triton does not move to another layout."""

    result: Value
    operand: Value


def pin_vectors(body: Block, loaded: bool) -> Block:
    """With `loaded`, a vector that is only loaded counts as costly too, for the registers that it would take."""
    if not any(isinstance(op, Dot) for op in walk(body)):
        return body
    costly: dict[Value, bool] = {}  # for each vector that has no layout of its own
    for op in walk(body):
        if isinstance(op, (Load, Iota, Map, Mask)) and len(op.result.shape) == 1:
            sources = [value for value in uses(op) if value.shape]
            if all(value in costly for value in sources):
                own = loaded if isinstance(op, Load) else _is_costly(op)
                costly[op.result] = own or any(costly[value] for value in sources)

    def pinned(op: Op) -> Iterator[Op]:
        if isinstance(op, Arrange) and costly.get(op.operand) and op.operand.dtype == F32:
            pin = Pin(replace(op.operand), op.operand, location=op.location)
            yield pin
            op = replace(op, operand=pin.result)
        yield op

    return expand(body, pinned)


def _is_costly(op: Op) -> bool:
    return isinstance(op, Map) and op.result.dtype == F32 and op.function not in _CHEAP
