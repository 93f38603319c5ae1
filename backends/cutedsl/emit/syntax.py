"""Types, constants and calls as CuTe DSL source."""

from __future__ import annotations

import ast

from tilec.backends.naming import literal
from tilec.ir import I64, DType
from tilec.ir.functions import Number

TYPES = {
    "f32": "Float32", "f16": "Float16", "bf16": "BFloat16", "e4m3": "Float8E4M3FN", "e5m2": "Float8E5M2",
    "e8m0": "Float8E8M0FNU", "i8": "Int8", "u8": "Uint8", "i32": "Int32", "i64": "Int64", "bool": "Boolean",
}  # fmt: skip


def constant(number: Number, dtype: DType) -> str:
    """Device functions take Python's own numbers for bool, i32 and f32."""
    if dtype.is_short:
        return f"cast({literal(number)}, {TYPES[dtype.name]})"
    return f"Int64({number})" if dtype == I64 else literal(number)


def call(function: str, *arguments: object, **keywords: object) -> str:
    """Keywords that are false are left to their defaults."""
    named = [f"{name}={argument}" for name, argument in keywords.items() if argument]
    return f"{function}({', '.join([*map(str, arguments), *named])})"


def unless_one(count: int) -> int | None:
    """For a keyword of `call` whose default is 1."""
    return count if count > 1 else None


def scaled(operand: str, factor: int) -> str:
    return operand if factor == 1 else f"{operand} * {factor}"


def without_brackets(source: str) -> str:
    """An expression or a simple statement, without the brackets that it does not need."""
    return ast.unparse(ast.parse(source))
