"""Scales small integers in 16 bits, two to an instruction, where that gives the same bits as f32 does.

    f = bitcast(and_xor w, 15, 0x4B000000) - 8388616.0      ->      h = bf16_field(w, 15, 0x4300) - 136.0
    y = cast(f * cast(scale: bf16), bf16)                           y = h * scale

The integer is exact in 16 bits, and its product with such a scale is exact in f32. So both ways round once.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import Plan
from tilec.ir import BF16, F16, Arrange, Block, DType, Map, Mask, Op, Reshape, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, walk
from tilec.passes.unpack import FIELD_LIMIT, FIELD_LIMIT_BITS

# The float from which the fraction counts in ones, and its bits.
_LIMITS = {BF16: (2**7, 0x4300), F16: (2**10, 0x6400)}


def dequantise(plan: Plan) -> Plan:
    body = plan.compute.body
    if not any(isinstance(op, Map) and op.function == "and_xor" for op in walk(body)):
        return plan
    matcher = _Matcher(plan)
    return plan.with_compute(Dataflow(expand(body, matcher.rewrite)).slice(lambda op: op.has_effect))


class _Matcher:
    def __init__(self, plan: Plan) -> None:
        self.bounds, self.defined = plan.bounds, definitions(plan.compute.body)

    def operands(self, value: Value, function: str) -> tuple[Value, ...]:
        op = self.defined.get(value)
        return op.operands if isinstance(op, Map) and op.function == function else ()

    def rewrite(self, op: Op) -> Block:
        if isinstance(op, Map) and op.function == "cast" and op.result.dtype in _LIMITS:
            mask = self.defined.get(op.operands[0])
            product = mask.operand if isinstance(mask, Mask) else op.operands[0]
            factors, builder = self.operands(product, "mul"), Builder(op.location)
            for integer, scale in (factors, factors[::-1]) if factors else ():
                if self.is_widened(scale, op.result.dtype) and (half := self.field(integer, op.result.dtype, builder)):
                    operands = (half, builder.cast(scale, half.dtype))
                    if isinstance(mask, Mask):
                        masked = replace(mask, result=op.result, operand=builder.map("mul", *operands))
                        return (*builder.finish(), masked)
                    return (*builder.finish(), replace(op, function="mul", operands=operands))
        return (op,)

    def is_widened(self, value: Value, dtype: DType) -> bool:
        while isinstance(op := self.defined.get(value), (Arrange, Reshape)):
            value = op.operand
        return [operand.dtype for operand in self.operands(value, "cast")] == [dtype]

    def field(self, value: Value, dtype: DType, builder: Builder) -> Value | None:
        """`value` in `dtype`, if the `unpack` pass made it of a field that is narrow enough."""
        terms = self.operands(value, "sub")
        bits = self.operands(terms[0], "bitcast") if terms else ()
        parts = self.operands(bits[0], "and_xor") if bits else ()
        if not parts:
            return None
        (limit, limit_bits), (word, mask, flips) = _LIMITS[dtype], parts
        flipped, offset = int(self.bounds.number(flips)) ^ FIELD_LIMIT_BITS, self.bounds.number(terms[1]) - FIELD_LIMIT
        if max(self.bounds.number(mask), flipped, offset) >= limit:
            return None
        biased = builder.map(f"{dtype}_field", word, mask, limit_bits | flipped)
        return builder.map("sub", biased, limit + offset)
