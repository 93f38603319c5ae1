"""Turns a field of bits into a float without the conversion instruction, which has half the rate of an addition.

    %code = and %word, 15                       %code = and %word, 15
    %w = sub %code, 8                    ->     %bits = bitcast (and_xor %word, 15, 0x4B000000)
    %f: f32 = cast %w                           %f: f32 = sub %bits, 8388616.0

Those bits are the float 2 ** 23 + code. One instruction makes them, and the offset costs nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilec.ir import F32, I32, I64, Const, Map, Op, Program, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand

FIELD_LIMIT = 2**23  # from where an f32's fraction counts in ones
FIELD_LIMIT_BITS = 0x4B000000


def convert_fields(program: Program) -> Program:
    defined = definitions(program.body)

    def with_constant(value: Value, function: str) -> tuple[Value, int] | None:
        op = defined.get(value)
        if isinstance(op, Map) and op.function == function and isinstance(last := defined.get(op.operands[1]), Const):
            return (op.operands[0], int(last.value)) if 0 <= last.value < FIELD_LIMIT else None
        return None

    def convert(op: Op) -> Iterable[Op]:
        match op:
            case Map(function="cast", operands=(integer,)) if (integer.dtype, op.result.dtype) == (I64, F32):
                field, offset = with_constant(integer, "sub") or (integer, 0)
                masked, flipped = with_constant(field, "xor") or (field, 0)
                if len(field.shape) > 1 and (found := with_constant(masked, "and")):
                    builder, (word, mask) = Builder(op.location), found
                    bits = builder.map("and_xor", builder.cast(word, I32), mask, FIELD_LIMIT_BITS | flipped)
                    biased = builder.define(Map(Value(F32, field.shape), "bitcast", (bits,), location=op.location))
                    bias = builder.const(FIELD_LIMIT + offset, F32)
                    return [*builder.finish(), replace(op, function="sub", operands=(biased, bias))]
        return [op]

    return replace(program, body=expand(program.body, convert))
