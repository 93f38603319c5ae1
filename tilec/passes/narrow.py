"""Does in i32 the integer arithmetic that provably fits, and divides without sign where nothing is negative.

    %s: i32 = load slots[%b]                %s: i32 = load slots[%b]
    %0: i64 = cast %s                 ->    %1: bool = ge %s, 0
    %1: bool = ge %0, 0                     %g: i32 = udiv %b, 4
    %g: i64 = floordiv %b, 4

Afterwards the index, start and stop of a `Range` have one dtype. If that is i32, then the index plus twice the
tile size, and `stop - start` plus the same, fit it, as does an i32 `Span` offset plus twice its axis's size.
A range whose bounds are loaded stays i64, because even i32 bounds leave no such room. Carried values keep their dtype.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.bounds import Bounds, Interval, range_of
from tilec.ir import (
    I32,
    I64,
    Arrange,
    Block,
    Const,
    DType,
    Fold,
    For,
    Grid,
    If,
    Index,
    Iota,
    Load,
    Map,
    Mask,
    Op,
    Pick,
    Program,
    Range,
    Reduce,
    Reshape,
    Scan,
    Span,
    Store,
    Value,
    Window,
)
from tilec.ir.builder import Builder
from tilec.ir.walk import substitute
from tilec.passes.rebuild import resize_tensors

_I32_RANGE, _U32_RANGE = range_of(I32), Interval(0, 2**32 - 1)
_UNSIGNED = {"floordiv": "udiv", "mod": "umod"}


def narrow(program: Program, wide: bool) -> Program:
    narrower = _Narrower(Bounds(program, wide))
    parameters = tuple(narrower.define(p) if isinstance(p, Value) else p for p in program.parameters)
    dimensions = tuple(replace(each, value=narrower.define(each.value)) for each in program.dimensions)
    body, _ = narrower.block(program.body)
    return resize_tensors(replace(program, parameters=parameters, dimensions=dimensions, body=body), narrower.new)


class _Narrower:
    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.new: dict[Value, Value] = {}
        self.builder = Builder()
        self.on_device = False

    def fits(self, value: Value, room: int = 0) -> bool:
        low, high = self.bounds.interval(value)
        return value.dtype.kind == "int" and Interval(low, high + room).within(_I32_RANGE)

    def least(self, value: Value) -> DType:
        return I32 if value.dtype == I64 and self.fits(value) else value.dtype

    def define(self, value: Value, dtype: DType | None = None) -> Value:
        self.new[value] = replace(value, dtype=dtype or self.least(value))
        return self.new[value]

    def get(self, value: Value, dtype: DType | None = None) -> Value:
        new = self.new.get(value, value)
        return self.builder.cast(new, dtype or new.dtype)

    def block(self, block: Block, yields: tuple[Value, ...] = ()) -> tuple[Block, tuple[Value, ...]]:
        outer, self.builder = self.builder, Builder(self.builder.location)
        for op in block:
            self.builder.location = op.location
            if new := self.operation(op):
                self.builder.emit(new)
        yields = tuple(self.get(value, value.dtype) for value in yields)
        inner, self.builder = self.builder, outer
        return inner.finish(), yields

    def operation(self, op: Op) -> Op | None:
        match op:
            case Const() | Iota():
                return replace(op, result=self.define(op.result))
            case Map():
                return self.map(op)
            case Arrange() | Reshape() | Window() | Pick() | Mask() | Reduce() | Scan():
                return self.movement(op)
            case Fold():
                return replace(op, operands=tuple(self.get(value, value.dtype) for value in op.operands))
            case Load():
                return replace(op, indices=tuple(map(self.index, op.indices)))
            case Store():
                return replace(op, indices=tuple(map(self.index, op.indices)), value=self.get(op.value, op.value.dtype))
            case For():
                each, initial = self.range(op.range), tuple(self.get(value, value.dtype) for value in op.initial)
                body, yields = self.block(op.body, op.yields)
                return replace(op, range=each, initial=initial, body=body, yields=yields)
            case If():
                then, then_yields = self.block(op.then, op.then_yields)
                otherwise, otherwise_yields = self.block(op.otherwise, op.otherwise_yields)
                return If(
                    op.results,
                    self.get(op.condition),
                    then,
                    then_yields,
                    otherwise,
                    otherwise_yields,
                    location=op.location,
                )
            case Grid():
                ranges = tuple(map(self.range, op.ranges))
                self.on_device = True
                body, _ = self.block(op.body)
                self.on_device = False
                return replace(op, ranges=ranges, body=body)
        return substitute(op, self.new)

    def map(self, op: Map) -> Op | None:
        integers = [value for value in (*op.operands, op.result) if value.dtype.kind == "int"]
        if op.function == "cast":
            operand = self.get(op.operands[0])
            return replace(op, result=self.define(op.result), operands=(operand,))
        if not integers or integers[0].dtype != I64:
            return substitute(op, self.new)
        shifts_far = op.function in ("shl", "shr") and not self.bounds.interval(op.operands[1]).within(Interval(0, 31))
        dtype = I32 if all(map(self.fits, integers)) and not shifts_far else I64
        operands = tuple(self.get(value, dtype if value in integers else None) for value in op.operands)
        if op.function in _UNSIGNED and self.on_device and all(self.bounds.interval(x).low >= 0 for x in op.operands):
            self.new[op.result] = self.unsigned(op, *operands)
            return None
        wraps = op.function == "mul" and self.bounds.interval(op.result) == range_of(I64)
        if wraps and self.on_device and all(self.bounds.interval(x).within(_U32_RANGE) for x in op.operands):
            op = replace(op, function="umul") if op.result.shape else op
        if shifts_far and self.on_device and not self.bounds.interval(op.operands[1]).within(Interval(0, 63)):
            self.new[op.result] = self.guarded_shift(op, *operands)
            return None
        return replace(op, result=self.define(op.result, dtype if op.result in integers else None), operands=operands)

    def guarded_shift(self, op: Map, number: Value, count: Value) -> Value:
        """LLVM leaves a shift by less than 0 or more than 63 undefined, where it must shift every bit out."""
        build = self.builder
        low_bits = build.map("and", count, 63)
        in_range = build.map("eq", count, low_bits)
        shifted_out = build.map("shr", number, 63) if op.function == "shr" else 0
        return build.map("where", in_range, build.map(op.function, number, low_bits), shifted_out, name=op.result.name)

    def unsigned(self, op: Map, dividend: Value, divisor: Value) -> Value:
        build, function = self.builder, _UNSIGNED[op.function]
        if self.bounds.interval(op.operands[1]).low > 0:
            return build.map(function, dividend, divisor, name=op.result.name)
        quotient = build.map(function, dividend, build.map("maximum", divisor, 1), name=op.result.name)
        # The remainder by 1 is 0 already.
        return (
            quotient
            if function == "umod"
            else build.map("mul", quotient, build.map("minimum", divisor, 1), name=op.result.name)
        )

    def movement(self, op: Arrange | Reshape | Window | Pick | Mask | Reduce | Scan) -> Op:
        dtype = self.least(op.result) if self.least(op.operand) == self.least(op.result) else op.result.dtype
        op = replace(op, operand=self.get(op.operand, dtype), result=self.define(op.result, dtype))
        if isinstance(op, Pick):
            return replace(op, index=self.get(op.index, self.least(op.index)))
        if isinstance(op, Mask) and dtype == I32:
            return replace(op, fill=min(max(op.fill, _I32_RANGE.low), _I32_RANGE.high))
        return op

    def index(self, index: Index) -> Index:
        if isinstance(index, Span):
            dtype = I32 if self.fits(index.offset, 2 * index.axis.capacity) else I64
            return Span(self.get(index.offset, dtype), index.axis)
        return self.get(index, self.least(index))

    def range(self, each: Range) -> Range:
        start, stop = self.bounds.interval(each.start), self.bounds.interval(each.stop)
        room = 2 * (each.axis.capacity if each.axis else 1)
        span = Interval(start.low, stop.high + room)
        if start.low > stop.high or not span.within(_I32_RANGE) or span.high - span.low > _I32_RANGE.high:
            return replace(
                each, start=self.get(each.start, I64), stop=self.get(each.stop, I64), index=self.define(each.index, I64)
            )
        # A start beyond every stop, or a stop before every start, may be drawn in: the range stays empty.
        first, last = self.get(each.start), self.get(each.stop)
        if start.high > stop.high + room or not self.fits(each.start):
            grain = 1 << (room // 2).bit_length() - 1  # so that the start stays the multiple that it was
            first = self.builder.map("minimum", first, -(-stop.high // grain) * grain, name=first.name)
        if stop.low - min(start.high, span.high) < _I32_RANGE.low or not self.fits(each.stop):
            last = self.builder.map("maximum", last, start.low, name=last.name)
        first, last = self.builder.cast(first, I32), self.builder.cast(last, I32)
        return replace(each, start=first, stop=last, index=self.define(each.index, I32))
