"""Divides by a launch's arguments with two multiplications, as a division is a chain of thirty instructions.

    q = x // d          host: m = 2**62 // d + 1        q = x * m >> 62, in two halves

That is exact for `x` and `d` below 2**31.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.bounds import Bounds
from tilec.backends.cutedsl.plan import Role
from tilec.ir import I32, I64, Block, Const, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, walk

LOW_HALF = 2**32 - 1


def use_reciprocals(setup: Block, roles: list[Role], bounds: Bounds) -> tuple[Block, list[Role]]:
    """The host's block and the roles. A constant divisor is left to the compiler."""
    body = tuple(op for role in roles for op in role.body)
    host, reciprocals = Builder(), dict[Value, Value]()
    skipped = {*definitions(body), *(op.result for op in walk(setup) if isinstance(op, Const))}

    def multiply(op: Op) -> Block:
        if not isinstance(op, Map) or op.function not in ("udiv", "umod") or op.result.dtype != I32:
            return (op,)
        (dividend, divisor), builder = op.operands, Builder(op.location)
        if divisor in skipped or bounds.constant(divisor) is not None:
            return (op,)
        if divisor not in reciprocals:
            rounded_down = host.map("udiv", 2**62, host.cast(divisor, I64))
            reciprocals[divisor] = host.map("add", rounded_down, 1, name=f"{divisor.name or 'divisor'}_reciprocal")
        wide, reciprocal = builder.map("and", builder.cast(dividend, I64), LOW_HALF), reciprocals[divisor]
        low = builder.map("mul", wide, builder.map("and", reciprocal, LOW_HALF))
        high = builder.map("mul", wide, builder.map("and", builder.map("shr", reciprocal, 32), LOW_HALF))
        quotient = builder.map("shr", builder.map("add", high, builder.map("shr", low, 32)), 30)
        if op.function == "udiv":
            return (*builder.finish(), Map(op.result, "cast", (quotient,), location=op.location))
        whole = builder.map("mul", builder.cast(quotient, I32), divisor)
        return (*builder.finish(), Map(op.result, "sub", (dividend, whole), location=op.location))

    roles = [replace(role, body=expand(role.body, multiply)) for role in roles]
    return setup + host.finish(), roles
