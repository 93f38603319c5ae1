"""Loads an accumulator from TMEM a subtile at a time, so that a thread never holds all its share of it.

    acc = load_tmem;  y = f(acc)                acc = load_tmem [:, :64];  y = f(acc);  store y
    store y[:, :64];  store y[:, 64:]     ->    acc = load_tmem [:, 64:];  y = f(acc);  store y

Only elementwise arithmetic is repeated for each subtile. A reduction of the accumulator still needs it whole.
"""

from __future__ import annotations

from dataclasses import replace
from math import lcm, prod

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import (
    Advance,
    LoadTmem,
    Plan,
    Slice,
    StoreGlobal,
    StoreShared,
    Subtile,
    layout_of,
)
from tilec.backends.cutedsl.plan.memory import narrowed, transfer
from tilec.ir import Block, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, walk

SUBTILE_REGISTERS = 64


def epilogue_subtiles(plan: Plan) -> Plan:
    body = plan.compute.body
    divisible: set[Value] = set()  # accumulators, and what is made of them element by element
    for op in walk(body):
        if isinstance(op, LoadTmem) or (isinstance(op, Map) and divisible.intersection(op.operands)):
            divisible.add(op.result)
    if not divisible:
        return plan
    defined = definitions(body)

    def divide(op: Op) -> Block:
        if not isinstance(op, (StoreGlobal, StoreShared)) or op.value not in divisible:
            return (op,)
        cutter = _Cutter(defined, divisible, Builder(op.location))
        return (cutter.direct(op) if isinstance(op, StoreGlobal) else cutter.staged(op)) or (op,)

    return plan.with_compute(Dataflow(expand(body, divide)).slice(lambda op: op.has_effect or isinstance(op, Advance)))


class _Cutter:
    """Rewrites one store. Each method gives nothing if the store is better left whole."""

    def __init__(self, defined: dict[Value, Op], divisible: set[Value], builder: Builder) -> None:
        self.defined, self.divisible, self.builder = defined, divisible, builder
        self.made: dict[tuple[Value, int], Value] = {}

    def staged(self, op: StoreShared) -> Block:
        extents = layout_of(op.value).extents
        for dim, stored in enumerate(op.view.dims):
            if (width := op.view.buffer.extents[stored]) < extents[dim]:
                subtile = self.subtile(op.value, dim, op.shift[dim], width)
                self.builder.emit(replace(op, value=subtile, shift=(), transfer=transfer(op.view, layout_of(subtile))))
        return self.builder.finish()

    def direct(self, op: StoreGlobal) -> Block:
        layout, builder = layout_of(op.value), self.builder
        slices = {
            dim: index for dim, at in enumerate(op.access.tiled) if isinstance(index := op.access.indices[at], Slice)
        }
        dims = [dim for dim in slices if not layout.axes[dim][-1].stride]
        if not dims or prod(layout.fragment) <= SUBTILE_REGISTERS:
            return ()
        dim = max(dims, key=lambda dim: layout.axes[dim][-1].size)
        extent, index = layout.extents[dim], slices[dim]
        step = lcm(layout.period(dim), 8)
        widths = [width for width in range(step, extent + 1, step) if extent % width == 0]
        width = max((n for n in widths if prod(layout.fragment) * n <= SUBTILE_REGISTERS * extent), default=widths[0])
        for first in range(0, extent, width):
            subtile, indices = self.subtile(op.value, dim, first, width), list(op.access.indices)
            low, high = (limit and builder.map("sub", limit, first) for limit in (index.low, index.high))
            indices[op.access.tiled[dim]] = Slice(
                builder.map("add", index.offset, first), subtile.shape[dim], low, high
            )
            builder.emit(replace(op, access=replace(op.access, indices=tuple(indices)), value=subtile))
        return builder.finish()

    def subtile(self, value: Value, dim: int, first: int, width: int) -> Value:
        if not value.shape:
            return value
        if (value, first) not in self.made:
            op, result = self.defined.get(value), narrowed(value, dim, width)
            if isinstance(op, Map) and value in self.divisible:
                operands = tuple(self.subtile(operand, dim, first, width) for operand in op.operands)
                self.builder.emit(replace(op, result=result, operands=operands))
            elif isinstance(op, LoadTmem):
                self.builder.emit(replace(op, result=result, shift=(0, first) if dim else (first, 0)))
            else:
                self.builder.emit(Subtile(result, value, dim, first, location=self.builder.location))
            self.made[value, first] = result
        return self.made[value, first]
