"""Rewrites a role's tiles into fragments and buffers, as `homes` decided.

    p = exp(s)                  p: [rows, columns] = exp(s)
    o = v.T @ p.T               write_shared p_buffer, p
                                o = mma v_slot.T, p_buffer.T

Everything is made where the tile was defined, which keeps memory in program order.
"""

from __future__ import annotations

from dataclasses import replace
from math import gcd, prod

from tilec.backends.cutedsl.context import Context
from tilec.backends.cutedsl.layout import Digit, Layout
from tilec.backends.cutedsl.passes.homes import Homes
from tilec.backends.cutedsl.plan import (
    Access,
    Buffer,
    Fill,
    FmaDot,
    Fragment,
    Gather,
    Mma,
    Read,
    ReadShared,
    Transfer,
    View,
    WarpsReduce,
    WarpsScan,
    Write,
    WriteShared,
    layout_of,
)
from tilec.errors import Location
from tilec.ir import F32, Arrange, Block, Dot, For, If, Map, Op, Reduce, Scan, Value, Window
from tilec.ir.walk import substitute, uses
from tilec.variant import ALIGNMENT


def assign_layouts(body: Block, warps: int, context: Context) -> Block:
    return _Rewriter(Homes(body, warps, context), context).block(body)


def transfer(view: View, layout: Layout) -> Transfer:
    """The widest instructions that move a fragment to or from a buffer."""
    buffer = view.buffer
    if buffer.panel and buffer.dtype.itemsize == 2:
        for rows, columns in (layout.axes, layout.axes[::-1]):
            if rows[:1] == (Digit(8, 4),) and _paired(rows[1:]) and columns[:2] == (Digit(2), Digit(4, 1)):
                return Transfer(matrices=4 if _paired(columns[2:]) else 2)
    if not view.dims or buffer.dtype.kind == "bool":
        return Transfer()
    return Transfer(gcd(layout.run(view.dims.index(len(view.dims) - 1)), ALIGNMENT // buffer.dtype.itemsize))


def _paired(digits: tuple[Digit, ...]) -> bool:
    return bool(digits) and not digits[0].stride and digits[0].size % 2 == 0


class _Rewriter:
    def __init__(self, homes: Homes, context: Context) -> None:
        self.homes, self.geometry = homes, context.geometry
        self.fragments: dict[tuple[Value, Layout], Value] = {}
        self.views: dict[Value, View] = {}
        self.stored: set[Value] = set()  # before any casts and transposes
        self.ops: list[Op] = []

    def origin(self, value: Value) -> Value:
        while True:
            match self.homes.defined.get(value):
                case Map(function="cast", operands=(operand,)) | Arrange(operand=operand) | Fill(operand=operand):
                    value = operand
                case _:
                    return value

    def get(self, value: Value, layout: Layout) -> Value:
        return self.fragments[value, layout] if value.shape else value

    def new(self, value: Value, layout: Layout) -> Value:
        if value.shape:
            self.fragments[value, layout] = Fragment(value.dtype, value.shape, value.name, layout)
        return self.get(value, layout)

    def block(self, block: Block, loop: For | None = None) -> Block:
        outer, self.ops = self.ops, []
        if loop:
            self.spread(loop.carried, loop.location)
        for op in block:
            self.rewrite(op)
        rewritten, self.ops = tuple(self.ops), outer
        return rewritten

    def spread(self, values: tuple[Value, ...], location: Location) -> None:
        """Brings values that were just computed to shared memory, and from there into their other layouts."""
        for value in values:
            if value in self.homes.shared and value not in self.views:
                layout = self.homes.computed[value][0]
                view = self.views[value] = self.buffer(value, layout)
                self.stored.add(self.origin(value))
                self.ops.append(
                    WriteShared(view, self.get(value, layout), (), transfer(view, layout), location=location)
                )
            for layout in self.homes.wanted.get(value, ()):
                if (value, layout) not in self.fragments:
                    view, result = self.views[value], self.new(value, layout)
                    self.ops.append(ReadShared(result, view, (), transfer(view, layout), location=location))

    def buffer(self, value: Value, layout: Layout) -> View:
        """Its contiguous axis is the one along which neighbouring lanes lie, or that an 8-bit dot sums over."""
        order = sorted(range(len(value.shape)), key=lambda dim: any(d.stride == 1 for d in layout.axes[dim]))
        order.sort(key=lambda dim: dim in self.homes.depths.get(value, ()))
        stored = tuple(value.shape[dim] for dim in order)
        buffer = Buffer(
            value.name, value.dtype, self.geometry.extents(stored), self.geometry.panel(value.dtype, stored)
        )
        return View(buffer, tuple(order.index(dim) for dim in range(len(order))))

    def rewrite(self, op: Op) -> None:
        match op:
            case For():
                self.rewrite_loop(op)
            case If():
                self.rewrite_branch(op)
            case Write():
                self.stored.add(self.origin(op.value))
                layout = self.homes.input[op]
                self.ops.append(replace(op, access=self.access(op.access, layout), value=self.get(op.value, layout)))
            case WriteShared():
                layout = self.homes.input[op]
                self.ops.append(replace(op, value=self.get(op.value, layout), transfer=transfer(op.view, layout)))
            case _ if (result := getattr(op, "result", None)) in self.homes.computed:
                self.ops += [self.in_layout(op, layout) for layout in self.homes.computed[result]]
                self.record_view(op)
                self.spread((result,), op.location)
            case _:
                self.ops.append(op)

    def record_view(self, op: Op) -> None:
        if isinstance(op, ReadShared):
            self.views[op.result] = op.view
        elif isinstance(op, Arrange) and op.operand in self.views and len(op.dims) == len(op.result.shape):
            view = self.views[op.operand]
            dims = tuple(view.dims[op.dims.index(dim)] for dim in range(len(op.dims)))
            self.views[op.result] = replace(view, dims=dims)

    def in_layout(self, op: Op, layout: Layout) -> Op:
        result = self.new(op.result, layout)  # type: ignore[attr-defined]
        match op:
            case Dot():
                return self.dot(op, result)
            case Reduce() | Scan():
                return self.collective(replace(op, result=result, operand=self.get(op.operand, self.homes.input[op])))
            case Read():
                return replace(op, result=result, access=self.access(op.access, layout))
            case ReadShared():
                return replace(op, result=result, transfer=transfer(op.view, layout))
            case Window():
                shift = tuple(op.offset if dim == op.dim else 0 for dim in range(len(result.shape)))
                return ReadShared(result, self.views[op.operand], shift, location=op.location)
            case Arrange():
                return replace(op, result=result, operand=self.get(op.operand, layout.select(op.dims)))
        return replace(substitute(op, {value: self.get(value, layout) for value in uses(op)}), result=result)  # type: ignore[call-arg]

    def access(self, access: Access, layout: Layout) -> Access:
        indices = list(access.indices)
        for dim, tensor_dim in enumerate(access.tiled):
            if isinstance(index := indices[tensor_dim], Gather):
                indices[tensor_dim] = replace(index, indices=self.get(index.indices, layout.select([dim])))
        return replace(access, indices=tuple(indices))

    def dot(self, op: Dot, result: Value) -> Op:
        accumulator = op.accumulator and self.get(op.accumulator, layout_of(result))
        if op.a.dtype == F32:
            return FmaDot(result, self.views[op.a], self.views[op.b], accumulator, location=op.location)
        transposed = op.result in self.geometry.transposed
        first, second = (op.b, op.a) if transposed else (op.a, op.b)
        held = op in self.homes.in_registers
        operands = (
            self.get(first, self.geometry.register_operand(op)) if held else self.views[first],
            self.views[second],
        )
        a, b = operands[:: -1 if transposed else 1]
        shape, copied = self.geometry.shapes[op.result], held and self.origin(first) in self.stored
        return Mma(result, a, b, accumulator, shape, transposed, copied, location=op.location)

    def collective(self, op: Reduce | Scan) -> Op:
        layout = layout_of(op.operand)
        if not layout.crosses_warps(op.dim):
            return op
        axis = layout.axes[op.dim]
        first = next(position for position, digit in enumerate(axis) if digit.across_warps)
        totals = axis[first].size if isinstance(op, Reduce) else prod(digit.size for digit in axis[first:])
        scratch = Buffer("totals", op.result.dtype, (totals * prod(layout.without(op.dim).extents),))
        return (WarpsReduce if isinstance(op, Reduce) else WarpsScan)(**vars(op), scratch=scratch)

    def rewrite_loop(self, op: For) -> None:
        layouts = [self.homes.computed[value][0] for value in op.results]
        initial = tuple(map(self.get, op.initial, layouts))
        carried = tuple(map(self.new, op.carried, layouts))
        body = self.block(op.body, op)
        results, yields = tuple(map(self.new, op.results, layouts)), tuple(map(self.get, op.yields, layouts))
        self.ops.append(For(results, op.range, initial, carried, body, yields, location=op.location))
        self.spread(op.results, op.location)

    def rewrite_branch(self, op: If) -> None:
        layouts = [self.homes.computed[value][0] for value in op.results]
        then, otherwise = self.block(op.then), self.block(op.otherwise)
        first, second = (tuple(map(self.get, each, layouts)) for each in (op.then_yields, op.otherwise_yields))
        results = tuple(map(self.new, op.results, layouts))
        self.ops.append(If(results, op.condition, then, first, otherwise, second, location=op.location))
        self.spread(op.results, op.location)
