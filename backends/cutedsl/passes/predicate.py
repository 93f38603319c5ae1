"""Predicates every access: the edges of tiles and tensors become explicit scalar arithmetic.

    for t in tiles(lo, hi):             for t in tiles(lo, hi):
        v = load x[i, t]                    count = min(hi - t, 64)
        w = mask v                          v = load_global x[i, slice(t, high=min(count, L - t))] if 0 <= i < rows
        last = pick w, j                    w = mask_tail v, count
                                            last = sum(where(iota == j, w, -0.0))

A check is left out where the index is known to be in range. Reversed loops become forward ones.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.aliasing import written_once
from tilec.backends.cutedsl.plan import Access, Gather, LoadGlobal, MaskTail, Plan, Slice, StoreGlobal
from tilec.ir import (
    F32,
    I32,
    I64,
    Axis,
    Block,
    For,
    Index,
    Iota,
    Load,
    Map,
    Mask,
    Op,
    Pick,
    Range,
    Reduce,
    Span,
    Store,
    Value,
)
from tilec.ir.builder import Builder
from tilec.ir.walk import map_blocks, ranges, walk


def predicate(plan: Plan) -> Plan:
    return plan.with_compute(_Predicator(plan).block(plan.compute.body, plan.grid.ranges))


def count_of(builder: Builder, each: Range) -> Value:
    """How many values a range takes, if it takes any."""
    length = builder.map("sub", each.stop, each.start)
    if not each.axis:
        return length
    return builder.map("udiv", builder.map("add", length, each.axis.capacity - 1), each.axis.capacity)


def real_count(builder: Builder, each: Range) -> Value:
    """How many elements the present tile of a range holds."""
    assert each.axis
    left = builder.map("sub", each.stop, each.index)
    return builder.cast(builder.map("minimum", left, each.axis.capacity, name=f"{each.axis.name}_real"), I32)


class _Predicator:
    def __init__(self, plan: Plan) -> None:
        self.bounds, self.padded = plan.bounds, plan.geometry.padded
        self.unordered = written_once(plan.compute.body, plan.bounds)
        self.ranges = {each.index: each for op in walk([plan.grid]) for each in ranges(op)}
        self.counts: dict[Axis, Value] = {}  # of the axes whose tiles may be short
        self.builder = Builder()

    def block(self, block: Block, entered: tuple[Range, ...] = ()) -> Block:
        outer, self.builder = self.builder, Builder()
        for each in entered:
            if each.axis and not self.bounds.is_full(each):
                self.counts[each.axis] = real_count(self.builder, each)
        for op in block:
            self.builder.location = op.location
            self.builder.emit(self.rewrite(op))
        rewritten, self.builder = self.builder.finish(), outer
        return rewritten

    def rewrite(self, op: Op) -> Op:
        match op:
            case Load():
                return LoadGlobal(op.result, self.access(op), location=op.location)
            case Store():
                unordered = bool(op.atomic) or op.tensor in self.unordered
                return StoreGlobal(
                    self.access(op), op.value, unordered=unordered, atomic=op.atomic, location=op.location
                )
            case Mask():
                count = self.count(op.operand.shape[op.dim])
                if count is None:
                    return Map(op.result, "cast", (op.operand,), location=op.location)
                return MaskTail(op.result, op.operand, op.dim, count, op.fill, location=op.location)
            case Pick():
                return self.pick(op)
            case For():
                loop = replace(op, body=self.block(op.body, (op.range,)))
                return self.forwards(loop) if op.range.reverse else loop
        return map_blocks(op, self.block)

    def count(self, axis: Axis) -> Value | None:
        """The real elements of an axis; None if it never has padding."""
        if axis in self.counts:
            return self.counts[axis]
        return None if axis.capacity == self.padded[axis] else self.builder.const(axis.capacity, I32)

    def access(self, op: Load | Store) -> Access:
        indices: list[Slice | Gather | Value] = []
        valid = None
        for index, size in zip(op.indices, op.tensor.sizes, strict=True):
            indices.append(self.index(index, size))
            if isinstance(index, Value) and not index.shape:
                for check in self.checks(index, size):
                    valid = self.builder.map("and", valid, check, name=f"{op.tensor.name}_valid") if valid else check
        return Access(op.tensor, tuple(indices), valid)

    def index(self, index: Index, size: Value) -> Slice | Gather | Value:
        if isinstance(index, Span):
            return self.slice(index, size)
        return Gather(index, size, self.count(index.shape[0])) if index.shape else index

    def checks(self, index: Value, size: Value) -> list[Value]:
        from_zero, below_size = self.bounds.inside(index, size)
        found = [] if from_zero else [self.builder.map("ge", index, 0)]
        if not below_size:
            found.append(self.builder.map("lt", *self.alike(index, size)))
        return found

    def alike(self, a: Value, b: Value) -> tuple[Value, Value]:
        return (a, b) if a.dtype == b.dtype else (self.builder.cast(a, I64), self.builder.cast(b, I64))

    def slice(self, span: Span, size: Value) -> Slice:
        builder, offset, axis = self.builder, span.offset, span.axis
        (from_zero, below_size), count = self.bounds.inside(span, size), self.count(axis)
        low, high = None, count
        if not from_zero:
            low = self.clamped(builder.map("neg", builder.cast(offset, I64)), axis)
        if not below_size:
            wide = self.alike(size, offset) if from_zero else (builder.cast(size, I64), builder.cast(offset, I64))
            room = self.clamped(builder.map("sub", *wide), axis)
            high = builder.map("minimum", room, count) if count else room
        return Slice(offset, axis, low, high, None if self.padding_is_outside(span, size) else count)

    def padding_is_outside(self, span: Span, size: Value) -> bool:
        """Whether a tile's padding always lies beyond the end of the tensor, where TMA gives zeros for it."""
        axis, own = span.axis, self.ranges.get(span.offset)
        if own and own.axis == axis and axis.capacity == self.padded[axis] and self.bounds.short_only_at(own, size):
            return True
        earliest_end = self.bounds.interval(span.offset).low + axis.capacity
        return axis not in self.counts and earliest_end >= self.bounds.interval(size).high

    def clamped(self, limit: Value, axis: Axis) -> Value:
        inside = self.builder.map(
            "minimum", self.builder.map("maximum", limit, 0), self.padded[axis], name=f"{axis.name}_limit"
        )
        return self.builder.cast(inside, I32)

    def pick(self, op: Pick) -> Op:
        builder, shape, dtype = self.builder, op.operand.shape, op.operand.dtype
        axis, summed = shape[op.dim], F32 if dtype.kind == "float" else I64 if dtype == I64 else I32
        positions = builder.define(Iota(Value(I32, (axis,)), location=op.location))
        chosen = builder.map("eq", *self.alike(positions, op.index))
        if count := self.count(axis):
            chosen = builder.map("and", chosen, builder.map("lt", *self.alike(op.index, count)))
        if len(shape) > 1:
            chosen = builder.arrange(chosen, shape, (op.dim,))
        only = builder.map("where", chosen, builder.cast(op.operand, summed), -0.0)  # x + -0.0 is always x
        total = Value(summed, op.result.shape, op.result.name)
        builder.emit(Reduce(total, "sum", only, op.dim, location=op.location))
        return Map(op.result, "cast", (total,), location=op.location)

    def forwards(self, loop: For) -> For:
        each, builder = loop.range, self.builder
        nonempty = replace(each, stop=builder.map("maximum", each.stop, each.start))
        count, iteration = count_of(builder, nonempty), Value(each.index.dtype, name="iteration")
        head = Builder(loop.location)
        later = head.map("sub", head.map("sub", count, 1), iteration)
        distance = head.map("mul", later, each.axis.capacity if each.axis else 1)
        head.emit(Map(each.index, "add", (each.start, distance), location=loop.location))
        upwards = Range(iteration, builder.const(0, iteration.dtype), count)
        return replace(loop, range=upwards, body=head.finish() + loop.body)
