"""Unpacks and scales quantised weights in 16 bits, two to an instruction, where that gives the same bits as f32 does.

    f = bitcast(and_xor w, 15, 0x4B000000) - 8388616.0      ->      h = bf16_field(w, 15, 0x4300) - 136.0
    y = cast(f * cast(scale: bf16), bf16)                           y = h * scale

The weight is exact in 16 bits, and its product with such a scale is exact in f32. So both ways round once.

The two halves of a byte are neighbours in one register of a dot's operand, so they are unpacked together:

    w = cast(bytes) >> iota % 2 * 4      ->      y = bf16_nibble(bytes, upper, flips=0, zero=8) * (scale * 4)

That gives quarters in bf16, and so differs for a scale of 2 ** 126 or more, at which half of the weights overflow.

A dot's operand that is the product of two 16-bit tiles is likewise computed without widening them.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow, untransposed
from tilec.backends.cutedsl.plan import Plan
from tilec.ir import BF16, F16, F32, I32, U8, Arrange, Block, Dot, DType, Iota, Map, Mask, Op, Reshape, Value
from tilec.ir.builder import Builder
from tilec.ir.functions import E2M1_BIAS, E2M1_BITS, NIBBLE_UNITS
from tilec.ir.types import E4M3, E5M2, E8M0
from tilec.ir.walk import definitions, expand, walk
from tilec.passes.unpack import FIELD_LIMIT, FIELD_LIMIT_BITS

# The float from which the fraction counts in ones, and its bits.
_LIMITS = {BF16: (2**7, 0x4300), F16: (2**10, 0x6400)}
_HOLDS = {BF16: (BF16, E4M3, E5M2, E8M0), F16: (F16, E4M3, E5M2)}  # every value of these dtypes


def dequantise(plan: Plan) -> Plan:
    body, matcher = plan.compute.body, _Matcher(plan)
    if not (new := {op: ops for op in walk(body) if (ops := matcher.rewrite(op)) != (op,)}):
        return plan
    return plan.with_compute(Dataflow(expand(body, lambda op: new.get(op, (op,)))).slice(lambda op: op.has_effect))


class _Matcher:
    def __init__(self, plan: Plan) -> None:
        self.bounds, self.defined = plan.bounds, definitions(plan.compute.body)
        dots = [op for op in walk(plan.compute.body) if isinstance(op, Dot)]
        self.multiplied = {untransposed(operand, self.defined) for dot in dots for operand in (dot.a, dot.b)}

    def operands(self, value: Value, function: str) -> tuple[Value, ...]:
        op = self.defined.get(value)
        return op.operands if isinstance(op, Map) and op.function == function else ()

    def before(self, value: Value | None, *steps: tuple[str, float | None]) -> Value | None:
        """What gave `value` by these functions, the last one first, each with its constant second operand if any."""
        for function, constant in steps:
            operands = self.operands(value, function) if value else ()
            fits = operands and (constant is None or self.bounds.equals(operands[1], constant))
            value = operands[0] if fits else None
        return value

    def rewrite(self, op: Op) -> Block:
        if isinstance(op, Map) and op.function == "cast" and op.result.dtype in _LIMITS:
            mask, dtype = self.defined.get(op.operands[0]), op.result.dtype
            product = mask.operand if isinstance(mask, Mask) else op.operands[0]
            factors = self.operands(product, "mul")
            for weight, scale in (factors, factors[::-1]) if factors else ():
                builder = Builder(op.location)
                found = self.integer(weight, dtype, builder) or self.e2m1(weight, dtype, builder)
                if not found and op.result in self.multiplied and scale.shape:
                    found = self.widened(weight, dtype, builder)
                if found and self.source(scale).dtype in _HOLDS[dtype]:
                    half, unit = found
                    first = Builder(op.location)  # so that the scales are waited for before any arithmetic
                    operands = (half, self.narrowed(scale, dtype, 1 / unit, first))
                    if isinstance(mask, Mask):
                        masked = replace(mask, result=op.result, operand=builder.map("mul", *operands))
                        return (*first.finish(), *builder.finish(), masked)
                    return (*first.finish(), *builder.finish(), replace(op, function="mul", operands=operands))
        return (op,)

    def step_back(self, value: Value) -> Value | None:
        """The operand, if `value` only repeats it or widens it."""
        op = self.defined.get(value)
        if isinstance(op, (Arrange, Reshape)):
            return op.operand
        return self.before(value, ("cast", None)) if value.dtype == F32 else None

    def source(self, value: Value) -> Value:
        return self.source(earlier) if (earlier := self.step_back(value)) else value

    def narrowed(self, scale: Value, dtype: DType, factor: float, builder: Builder) -> Value:
        """`scale * factor` in `dtype`. It is computed before it is repeated, where a producer warp can do that."""
        op, earlier = self.defined.get(scale), self.step_back(scale)
        if not earlier:
            scaled = builder.map("mul", builder.cast(scale, F32), factor) if factor != 1 else scale
            return builder.cast(scaled, dtype)
        operand = self.narrowed(earlier, dtype, factor, builder)
        if isinstance(op, (Arrange, Reshape)):
            return builder.define(replace(op, result=replace(scale, dtype=dtype), operand=operand))
        return operand

    def widened(self, value: Value, dtype: DType, builder: Builder) -> tuple[Value, float] | None:
        fits = value.shape and self.source(value).dtype == dtype
        return (self.narrowed(value, dtype, 1, builder), 1) if fits else None

    def integer(self, value: Value, dtype: DType, builder: Builder) -> tuple[Value, float] | None:
        """`value * unit` in `dtype`, and that unit, if the `unpack` pass made it of a field that is narrow enough."""
        terms = self.operands(value, "sub")
        bits = self.operands(terms[0], "bitcast") if terms else ()
        parts = self.operands(bits[0], "and_xor") if bits else ()
        if not parts:
            return None
        (limit, limit_bits), (word, mask, flips) = _LIMITS[dtype], parts
        flipped, offset = int(self.bounds.number(flips)) ^ FIELD_LIMIT_BITS, self.bounds.number(terms[1]) - FIELD_LIMIT
        if max(self.bounds.number(mask), flipped, offset) >= limit:
            return None
        if self.bounds.number(mask) == 15 and max(flipped, offset) < 16 and (nibbles := self.nibbles(word, builder)):
            return builder.map(f"{dtype}_nibble", *nibbles, flipped, offset), NIBBLE_UNITS[dtype]
        biased = builder.map(f"{dtype}_field", word, mask, limit_bits | flipped)
        return builder.map("sub", biased, limit + offset), 1

    def e2m1(self, value: Value, dtype: DType, builder: Builder) -> tuple[Value, float] | None:
        """Likewise, if the checker made `value` of a 4-bit float."""
        bits = self.before(value, ("mul", E2M1_BIAS), ("bitcast", None), ("and", E2M1_BITS))
        word = self.before(bits, ("shr", 6), ("cast", None), ("shl", 28), ("cast", None))
        if not word:
            return None
        return builder.map(f"{dtype}_e2m1", *(self.nibbles(word, builder) or (builder.cast(word, U8), 0))), 1

    def nibbles(self, word: Value, builder: Builder) -> tuple[Value, Value] | None:
        """If `word` is each byte of a tile and then its upper half: the bytes, twice each, and 1 for the second."""
        terms = self.operands(word, "shr")
        twice = self.before(terms[0], ("cast", None)) if terms else None
        if not twice or twice.dtype.kind != "int" or twice.dtype.itemsize != 1:
            return None
        repeat, shifts = self.defined.get(twice), self.defined.get(terms[1])
        if not (isinstance(repeat, Reshape) and isinstance(shifts, Arrange) and shifts.dims == (repeat.dim,)):
            return None
        index = self.before(shifts.operand, ("mul", 4), ("umod", 2))
        if repeat.splits or repeat.inner.capacity != 2 or not (index and isinstance(self.defined.get(index), Iota)):
            return None
        upper = builder.cast(builder.define(Iota(Value(I32, (repeat.inner,)), location=builder.location)), twice.dtype)
        spread = builder.arrange(upper, repeat.operand.shape, (repeat.dim + 1,))
        return twice, builder.define(replace(repeat, result=replace(twice, name="upper"), operand=spread))
