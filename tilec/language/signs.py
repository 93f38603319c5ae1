"""Which signs an integer can have, as far as the few operations before it show. Overflow is ignored."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

from tilec.ir import Arrange, Const, Iota, Map, Range, Value, Window
from tilec.language.context import Context

Signs = frozenset[int]  # of -1, 0 and 1

ANY_SIGN, NOT_NEGATIVE = frozenset((-1, 0, 1)), frozenset((0, 1))
_DEEPEST = 6


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)


def _of_sum(a: int, b: int) -> Signs:
    return ANY_SIGN if a * b < 0 else frozenset([a or b])


# The signs that a result can have, given one sign for each operand.
_RULES: dict[str, Callable[..., Signs | set[int]]] = {
    "add": _of_sum,
    "sub": lambda a, b: _of_sum(a, -b),
    "mul": lambda a, b: {a * b},
    "floordiv": lambda a, b: {a * b, 0},
    "mod": lambda a, b: {b, 0},
    "and": lambda a, b: ANY_SIGN if a < 0 and b < 0 else NOT_NEGATIVE,
    "neg": lambda a: {-a},
    "abs": lambda a: {abs(a)},
    "maximum": lambda a, b: {max(a, b)},
    "minimum": lambda a, b: {min(a, b)},
    "cast": lambda a: {a, 0},
}


def signs(cx: Context, value: Value, depth: int = 0) -> Signs:
    if value.dtype.kind == "bool" or value in cx.dimensions.values():
        return NOT_NEGATIVE
    match cx.definitions.get(value) if depth < _DEEPEST else None:
        case Const() as constant:
            return frozenset([_sign(constant.value)])
        case Iota():
            return NOT_NEGATIVE
        case Arrange() | Window() as op:
            return signs(cx, op.operand, depth + 1)
        case Range() as each if signs(cx, each.start, depth + 1) <= NOT_NEGATIVE:
            return NOT_NEGATIVE
        case Map() as op if op.function in _RULES:
            choices = product(*(signs(cx, operand, depth + 1) for operand in op.operands))
            return frozenset(sign for choice in choices for sign in _RULES[op.function](*choice))
    return ANY_SIGN
