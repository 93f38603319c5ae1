"""Rewrites each role's tiles into fragments and buffers, as `infer_layouts` decides, and its dots into instructions.

    p = exp(s)                  p: [rows, columns] = exp(s)
    o = v.T @ p.T               store_shared p_buffer, p
                                o = mma v_stage.T, p_buffer.T

Everything is made where the tile was defined, which keeps accesses to memory in program order.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import dropwhile
from math import prod

from tilec.analysis.dataflow import invariant_operands
from tilec.backends.cutedsl.passes.allocate_shared import mainloop_depth
from tilec.backends.cutedsl.passes.infer_layouts import LayoutInference, before_reshape
from tilec.backends.cutedsl.plan import (
    Access,
    Buffer,
    CopyAsync,
    FmaDot,
    FoldAcrossWarps,
    Fragment,
    Gather,
    LoadGlobal,
    LoadShared,
    Mma,
    Plan,
    ReduceAcrossWarps,
    ScanAcrossWarps,
    StoreGlobal,
    StoreShared,
    Subtile,
    View,
    WarpMma,
    layout_of,
)
from tilec.backends.cutedsl.plan.layout import Layout
from tilec.backends.cutedsl.plan.memory import transfer
from tilec.backends.cutedsl.plan.registers import registers_of
from tilec.errors import Location, ScheduleError
from tilec.ir import I32, Arrange, Block, Dot, Fold, For, If, Op, Reduce, Reshape, Scan, Value, Window
from tilec.ir.walk import results, substitute, uses, walk
from tilec.variant import WORD

LARGEST_FRAGMENT = 1024  # registers; beyond 255 they spill, and ptxas takes ever longer
LARGEST_WIDENED = 4096  # elements


def assign_layouts(plan: Plan) -> Plan:
    plan, unassigned = _assigned(plan, may_park=True), plan
    if invariant_operands(unassigned.compute.body) and mainloop_depth(plan) < 0:
        plan = _assigned(unassigned, may_park=False)
    for op in walk(plan.compute.body):
        for value in results(op):
            if registers_of(value) > LARGEST_FRAGMENT:
                shape = " x ".join(f"{axis.name} ({axis.capacity})" for axis in value.shape)
                hint = "loop over a large dimension with tc.tiles, or use smaller tiles or more warps"
                raise ScheduleError(f"a tile of {shape} is too large for a block to hold", op.location, hint)
    return plan


def _assigned(plan: Plan, may_park: bool) -> Plan:
    return plan.map_roles(lambda role: _Rewriter(LayoutInference(role, plan, may_park)).block(role.body))


class _Rewriter:
    def __init__(self, inferred: LayoutInference) -> None:
        self.inferred, self.geometry, self.is_spread = inferred, inferred.geometry, inferred.plan.spread > 1
        self.fragments: dict[tuple[Value, Layout], Value] = {}
        self.views: dict[Value, View] = {}
        self.ops: list[Op] = []

    def get(self, value: Value, layout: Layout) -> Value:
        return self.fragments[value, layout] if value.shape else value

    def new(self, value: Value, layout: Layout) -> Value:
        if value.shape:
            self.fragments[value, layout] = Fragment(value.dtype, value.shape, value.name, layout)
        return self.get(value, layout)

    def block(self, block: Block, loop: For | None = None) -> Block:
        outer, self.ops = self.ops, []
        if loop:
            self.convert(loop.carried, loop.location)
        for op in block:
            self.rewrite(op)
        rewritten, self.ops = tuple(self.ops), outer
        return rewritten

    def convert(self, values: tuple[Value, ...], location: Location) -> None:
        """Brings values that were just computed to shared memory, and from there into their other layouts."""
        for value in values:
            if value in self.inferred.shared and value not in self.views:
                layout = self.inferred.computed[value][0]
                view = self.views[value] = self.buffer(value, layout)
                self.ops.append(
                    StoreShared(view, self.get(value, layout), (), transfer(view, layout), location=location)
                )
            for layout in self.inferred.wanted.get(value, ()):
                if (value, layout) not in self.fragments:
                    view, result = self.views[value], self.new(value, layout)
                    self.ops.append(LoadShared(result, view, (), transfer(view, layout), location=location))

    def buffer(self, value: Value, layout: Layout) -> View:
        """Its contiguous axis is the one along which neighbouring lanes lie, or that an 8-bit dot sums over."""
        order = sorted(range(len(value.shape)), key=lambda dim: any(d.stride == 1 for d in layout.axes[dim]))
        order.sort(key=lambda dim: dim in self.inferred.k_major.get(value, ()))
        stored = tuple(value.shape[dim] for dim in order)
        buffer = Buffer(
            value.name, value.dtype, self.geometry.extents(stored), self.geometry.panel(value.dtype, stored)
        )
        view = View(buffer, tuple(order.index(dim) for dim in range(len(order))))
        is_narrow = transfer(view, layout).vector * value.dtype.itemsize < WORD
        if self.is_spread and is_narrow and prod(buffer.extents) <= LARGEST_WIDENED:  # `st.async` moves whole words
            return replace(view, buffer=replace(buffer, panel=None, widened=True))
        return view

    def rewrite(self, op: Op) -> None:
        match op:
            case For():
                self.rewrite_loop(op)
            case If():
                self.rewrite_branch(op)
            case StoreGlobal():
                layout = self.inferred.operand_layouts[op]
                self.ops.append(replace(op, access=self.access(op.access, layout), value=self.get(op.value, layout)))
            case CopyAsync():
                self.ops.append(replace(op, access=self.access(op.access, op.layout)))
            case StoreShared():
                layout = self.inferred.operand_layouts[op]
                self.ops.append(replace(op, value=self.get(op.value, layout), transfer=transfer(op.view, layout)))
            case Fold():
                self.rewrite_fold(op)
            case _ if (result := getattr(op, "result", None)) in self.inferred.computed:
                self.ops += [self.in_layout(op, layout) for layout in self.inferred.computed[result]]
                self.record_view(op)
                self.convert((result,), op.location)
            case _:
                self.ops.append(op)

    def record_view(self, op: Op) -> None:
        if isinstance(op, LoadShared):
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
                return self.collective(
                    replace(op, result=result, operand=self.get(op.operand, self.inferred.operand_layouts[op]))
                )
            case LoadGlobal():
                return replace(op, result=result, access=self.access(op.access, layout))
            case LoadShared():
                return replace(op, result=result, transfer=transfer(op.view, layout))
            case Window() if source := self.inferred.window_source(op, layout):
                return Subtile(result, self.get(op.operand, source), op.dim, op.offset, location=op.location)
            case Window():
                shift = tuple(op.offset if dim == op.dim else 0 for dim in range(len(result.shape)))
                return LoadShared(result, self.views[op.operand], shift, location=op.location)
            case Reshape():
                return replace(op, result=result, operand=self.get(op.operand, before_reshape(op, layout)))
            case Arrange():
                return replace(op, result=result, operand=self.get(op.operand, layout.select(op.dims)))
        return replace(substitute(op, {value: self.get(value, layout) for value in uses(op)}), result=result)  # type: ignore[call-arg]

    def access(self, access: Access, layout: Layout) -> Access:
        laid_out = {
            index: replace(index, indices=self.get(index.indices, layout.select([dim])))
            for index, dim in access.gathers
        }
        return replace(
            access, indices=tuple(laid_out[each] if isinstance(each, Gather) else each for each in access.indices)
        )

    def dot(self, op: Dot, result: Value) -> Op:
        accumulator = op.accumulator and self.get(op.accumulator, layout_of(result))
        tiled = self.geometry.mmas[op.result]
        if tiled.atom.issuer == "every thread":
            return FmaDot(result, self.views[op.a], self.views[op.b], accumulator, location=op.location)
        a, b = self.geometry.operands(op)
        in_registers = op in self.inferred.in_registers
        first = self.get(a, self.geometry.register_operand(op)) if in_registers else self.views[a]
        left, right = (self.views[b], first) if tiled.swapped else (first, self.views[b])
        kind = Mma if tiled.atom.asynchronous else WarpMma
        return kind(result, left, right, accumulator, tiled, location=op.location)

    def collective(self, op: Reduce | Scan) -> Op:
        layout = layout_of(op.operand)
        if not layout.crosses_warps(op.dim):
            return op
        axis = layout.axes[op.dim]
        first = next(position for position, digit in enumerate(axis) if digit.across_warps)
        totals = axis[first].size if isinstance(op, Reduce) else prod(digit.size for digit in axis[first:])
        scratch = Buffer("totals", op.result.dtype, (totals * prod(layout.without(op.dim).extents),))
        return (ReduceAcrossWarps if isinstance(op, Reduce) else ScanAcrossWarps)(**vars(op), scratch=scratch)

    def rewrite_fold(self, op: Fold) -> None:
        layout = self.inferred.operand_layouts[op]
        folded = tuple(self.new(value, self.inferred.computed[value][0]) for value in op.results)
        new = replace(op, results=folded, operands=tuple(self.get(value, layout) for value in op.operands))
        if layout.crosses_warps(op.dim):
            totals = prod(digit.size for digit in dropwhile(lambda each: not each.across_warps, layout.axes[op.dim]))
            words = sum(-(-value.dtype.itemsize // 4) for value in op.operands)
            scratch = Buffer("totals", I32, (words * totals * prod(layout.without(op.dim).extents),))
            new = FoldAcrossWarps(**vars(new), scratch=scratch)
        self.ops.append(new)
        self.convert(op.results, op.location)

    def rewrite_loop(self, op: For) -> None:
        layouts = [self.inferred.computed[value][0] for value in op.results]
        initial = tuple(map(self.get, op.initial, layouts))
        carried = tuple(map(self.new, op.carried, layouts))
        body = self.block(op.body, op)
        finals, yields = tuple(map(self.new, op.results, layouts)), tuple(map(self.get, op.yields, layouts))
        self.ops.append(replace(op, results=finals, initial=initial, carried=carried, body=body, yields=yields))
        self.convert(op.results, op.location)

    def rewrite_branch(self, op: If) -> None:
        layouts = [self.inferred.computed[value][0] for value in op.results]
        then, otherwise = self.block(op.then), self.block(op.otherwise)
        first, second = (tuple(map(self.get, each, layouts)) for each in (op.then_yields, op.otherwise_yields))
        merged = tuple(map(self.new, op.results, layouts))
        self.ops.append(If(merged, op.condition, then, first, otherwise, second, location=op.location))
        self.convert(op.results, op.location)
