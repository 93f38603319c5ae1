"""Reads sums out of tensor memory a piece at a time, so that a thread never holds all its share of them.

    acc = sums;  y = f(acc)             acc = sums[:, :64];  y = f(acc);  store y
    store y[:, :64];  store y[:, 64:]   acc = sums[:, 64:];  y = f(acc);  store y

Only elementwise arithmetic is repeated for each piece. A reduction of the sums still needs them whole.
"""

from __future__ import annotations

from dataclasses import replace
from math import lcm, prod

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.blackwell.plan import Part, TensorBuffer
from tilec.backends.cutedsl.layout import Layout, digits
from tilec.backends.cutedsl.passes.layouts import transfer
from tilec.backends.cutedsl.plan import Advance, Cut, Fragment, ReadShared, Write, WriteShared, layout_of
from tilec.ir import Axis, Block, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, results, walk

PIECE_REGISTERS = 64


def read_in_pieces(body: Block) -> Block:
    defined = definitions(body)
    sources: set[Value] = set()  # the sums, and what is made of them element by element
    for op in walk(body):
        if _reads_sums(op) or (isinstance(op, Map) and sources.intersection(op.operands)):
            sources.add(op.result)  # type: ignore[attr-defined]

    def divide(op: Op) -> Block:
        if not isinstance(op, (Write, WriteShared)) or op.value not in sources:
            return (op,)
        cutter = _Cutter(defined, sources, Builder(op.location))
        return (cutter.direct(op) if isinstance(op, Write) else cutter.staged(op)) or (op,)

    return Dataflow(expand(body, divide)).slice(lambda op: (not results(op)) or isinstance(op, Advance))


def _reads_sums(op: Op | None) -> bool:
    return isinstance(op, ReadShared) and isinstance(op.view.buffer, TensorBuffer)


class _Cutter:
    def __init__(self, defined: dict[Value, Op], sources: set[Value], builder: Builder) -> None:
        self.defined, self.sources, self.builder = defined, sources, builder
        self.made: dict[tuple[Value, int], Value] = {}

    def staged(self, op: WriteShared) -> Block:
        extents = layout_of(op.value).extents
        for dim, stored in enumerate(op.view.dims):
            if (width := op.view.buffer.extents[stored]) < extents[dim]:
                piece = self.piece(op.value, dim, op.shift[dim], width)
                self.builder.emit(replace(op, value=piece, shift=(), transfer=transfer(op.view, layout_of(piece))))
        return self.builder.finish()

    def direct(self, op: Write) -> Block:
        layout, builder = layout_of(op.value), self.builder
        cuts = {dim: cut for dim, at in enumerate(op.access.tiled) if isinstance(cut := op.access.indices[at], Cut)}
        dims = [dim for dim in cuts if not layout.axes[dim][-1].stride]
        if not dims or prod(layout.fragment) <= PIECE_REGISTERS:
            return ()
        dim = max(dims, key=lambda dim: layout.axes[dim][-1].size)
        extent, cut = layout.extents[dim], cuts[dim]
        step = lcm(extent // layout.axes[dim][-1].size, 8)
        widths = [width for width in range(step, extent + 1, step) if extent % width == 0]
        width = max((n for n in widths if prod(layout.fragment) * n <= PIECE_REGISTERS * extent), default=widths[0])
        for first in range(0, extent, width):
            piece, indices = self.piece(op.value, dim, first, width), list(op.access.indices)
            low, high = (limit and builder.map("sub", limit, first) for limit in (cut.low, cut.high))
            indices[op.access.tiled[dim]] = Cut(builder.map("add", cut.offset, first), piece.shape[dim], low, high)
            builder.emit(replace(op, access=replace(op.access, indices=tuple(indices)), value=piece))
        return builder.finish()

    def piece(self, value: Value, dim: int, first: int, width: int) -> Value:
        if not value.shape:
            return value
        if (value, first) not in self.made:
            op, result = self.defined.get(value), _narrowed(value, dim, width)
            if isinstance(op, Map) and value in self.sources:
                operands = tuple(self.piece(operand, dim, first, width) for operand in op.operands)
                self.builder.emit(replace(op, result=result, operands=operands))
            elif isinstance(op, ReadShared) and _reads_sums(op):
                self.builder.emit(replace(op, result=result, shift=(0, first) if dim else (first, 0)))
            else:
                self.builder.emit(Part(result, value, dim, first, location=self.builder.location))
            self.made[value, first] = result
        return self.made[value, first]


def _narrowed(value: Value, dim: int, width: int) -> Fragment:
    layout = layout_of(value)
    axes, shape = list(layout.axes), list(value.shape)
    *lesser, top = axes[dim]
    axes[dim], shape[dim] = digits(*lesser, (top.size * width // layout.extents[dim], 0)), Axis(shape[dim].name, width)
    return Fragment(value.dtype, tuple(shape), value.name, Layout(tuple(axes)))
