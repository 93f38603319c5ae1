"""Lets a warp skip the rescaling of a wide accumulator while none of its rows has a new maximum.

    new = maximum(top, x);  acc = acc * exp(top - new)      ->      acc = rescale acc, exp(top - new)

The factor is then exactly 1, so no bit changes. A running maximum moves ever more seldom as its loop goes on. The
branch keeps the multiplications apart from the exponentials, under which those of a narrow accumulator are hidden.
"""

from __future__ import annotations

from collections.abc import Mapping

from tilec.backends.cutedsl.plan import Mma, Plan, Rescale
from tilec.backends.cutedsl.plan.registers import registers_of
from tilec.ir import F32, Arrange, Block, For, Map, Op, Value
from tilec.ir.walk import definitions, expand, walk

LEAST_REGISTERS = 128


def skip_rescales(plan: Plan) -> Plan:
    loops = [op for op in walk(plan.compute.body) if isinstance(op, For)]
    repeated = {op for loop in loops if any(isinstance(op, Mma) for op in loop.body) for op in loop.body}
    defined = definitions(plan.compute.body)

    def rewrite(op: Op) -> Block:
        if op in repeated and isinstance(op, Map) and op.function == "mul" and op.result.dtype == F32:
            for operand, factor in (op.operands, op.operands[::-1]):
                if registers_of(operand) >= LEAST_REGISTERS and _is_usually_one(factor, defined):
                    return (Rescale(op.result, operand, factor, location=op.location),)
        return (op,)

    return plan.with_compute(expand(plan.compute.body, rewrite)) if repeated else plan


def _is_usually_one(factor: Value, defined: Mapping[Value, Op]) -> bool:
    stretch = defined.get(factor)
    match defined.get(stretch.operand) if isinstance(stretch, Arrange) else None:
        case Map(function="exp" | "exp2", operands=(exponent,)):
            return _is_usually_zero(exponent, defined)
    return False


def _is_usually_zero(value: Value, defined: Mapping[Value, Op]) -> bool:
    match defined.get(value):
        case Map(function="mul", operands=operands):
            return any(_is_usually_zero(operand, defined) for operand in operands)
        case Map(function="sub", operands=(old, new)):
            update = defined.get(new)
            return isinstance(update, Map) and update.function == "maximum" and old in update.operands
    return False
