"""Divides by a launch's arguments with two multiplications, as a division is a chain of thirty instructions.

    q = x // d      ->      host:  r = 2**62 // d + 1          kernel:  q = x * r >> 62

That is exact for `x` and `d` below 2**31. A constant divisor is left to the compiler.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import Divisor, FastDivide, Plan, Reciprocal, TileOrder
from tilec.ir import I32, I64, Block, Const, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand


def fast_divide(plan: Plan) -> Plan:
    host, divisors = Builder(), dict[Value, Divisor]()
    on_device = {value for role in plan.roles for value in definitions(role.body)}
    constants = {op.result for op in plan.host if isinstance(op, Const)}

    def divisor_for(value: Value) -> Divisor:
        if value in on_device or value in constants or plan.bounds.constant(value) is not None:
            return Divisor(value)
        if value not in divisors:
            reciprocal = Value(I64, name=f"{value.name}_reciprocal" if value.name else "")
            divisors[value] = Divisor(value, host.define(Reciprocal(reciprocal, value)))
        return divisors[value]

    def multiply(op: Op) -> Block:
        match op:
            case TileOrder():
                bands = op.bands and replace(op.bands, size=divisor_for(op.bands.size.value))
                return (replace(op, counts=tuple(divisor_for(count.value) for count in op.counts), bands=bands),)
            case Map(function="udiv" | "umod", operands=(dividend, value)) if op.result.dtype == I32:
                if (divisor := divisor_for(value)).reciprocal:
                    return (FastDivide(op.result, dividend, divisor, op.function == "umod", location=op.location),)
        return (op,)

    plan = plan.map_roles(lambda role: expand(role.body, multiply))
    return replace(plan, host=plan.host + host.finish())
