"""Elementwise functions: their promotion rules, and folding when the operands are known."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

from tilec.ir import BOOL, F32, I32, I64, DType, Map
from tilec.language.coercion import (
    SIZE_FUNCTIONS,
    broadcast_axes,
    cast,
    common_dtype,
    either_of,
    int_or_float,
    may_be_float,
    need_numeric,
    stretch,
)
from tilec.language.context import Context
from tilec.language.limits import CONSTANT_BITS
from tilec.language.signs import NOT_NEGATIVE, signs
from tilec.language.sizes import Formula, Size
from tilec.language.values import (
    Foreign,
    IntOrFloat,
    IntRange,
    LoopTile,
    Tile,
    Tiles,
    describe,
    is_integer_scalar,
    is_number,
    kind_of,
)

_ROUNDINGS = ("floor", "ceil", "round")
FLOAT_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "erf", "tanh"),
    *("sigmoid", "silu", "gelu", "gelu_tanh", "softplus", *_ROUNDINGS),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BITWISE = ("and", "or", "xor", "not")
_SHIFTS = ("shl", "shr")
_SIZE_SYMBOLS = {function: symbol for symbol, function in SIZE_FUNCTIONS.items()}
# Python does these in integers or in floats, as their operands are.
_INT_OR_FLOAT = ("add", "sub", "mul", "floordiv", "mod", "pow", "neg", "abs", "maximum", "minimum", *COMPARISONS)
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}

# Larger size expressions are computed like any integer, so that `n = n + n` cannot blow one up.
_FORMULA_NODES = 32

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in COMPARISONS},
    **{"div": operator.truediv, "and": operator.and_, "or": operator.or_},
    **{"shl": lambda a, b: a << min(b, CONSTANT_BITS), "shr": operator.rshift},
    "not": lambda a: not a if isinstance(a, bool) else ~a,
    "pow": lambda a, b: a ** min(b, CONSTANT_BITS) if isinstance(a * b, int) and abs(a) > 1 and b > 0 else a**b,
    "maximum": lambda a, b: a + b if math.isnan(a) or math.isnan(b) else type(a + b)(max(a, b)),
    "minimum": lambda a, b: a + b if math.isnan(a) or math.isnan(b) else type(a + b)(min(a, b)),
}


def apply(cx: Context, function: str, *operands: Any) -> Any:
    """One of the IR's elementwise functions, on any values."""
    if function in ("add", "sub") and (moved := _moved_tile(cx, function, *operands)):
        return moved
    for operand in operands:
        need_numeric(cx, operand)
    kinds = {kind_of(operand) for operand in operands}
    if function in (*_BITWISE, *_SHIFTS) and "float" in kinds:
        culprit = next(operand for operand in operands if kind_of(operand) == "float")
        hint = "put comparisons in brackets, as in `(a < b) & (c < d)`; a power is `**`"
        raise cx.error(f"bitwise operators take integers and bools, not {describe(culprit)}", hint)
    if function in _ROUNDINGS and kinds == {"int"} and not may_be_float(operands[0]):
        return operands[0]
    if function in _FOLDS and all(map(is_number, operands)):
        return _fold(cx, function, operands)
    if function in ("floordiv", "mod") and "float" not in kinds and is_number(operands[1]) and operands[1] == 0:
        raise cx.error("this divides by zero", "change the divisor")
    if function in _SHIFTS and is_number(operands[1]) and operands[1] < 0:
        raise cx.error("a shift cannot be by a negative count", "shift the other way")
    if "float" not in kinds and function in _INT_OR_FLOAT and any(map(may_be_float, operands)):
        return _both_ways(cx, function, operands)
    if kinds == {"int"} and (simple := _integer_shortcut(cx, function, operands)) is not None:
        return simple
    if function == "pow" and (power := _power(cx, *operands)) is not None:
        return power
    if function in ("floordiv", "mod") and "float" in kinds:
        return _floored(cx, function, *operands)
    dtype = F32 if "float" in kinds or function in ("div", "fmod", "pow", *FLOAT_FUNCTIONS) else I64
    if function in _BITWISE and kinds == {"bool"}:
        dtype = BOOL
    return _map(cx, function, BOOL if function in COMPARISONS else dtype, [cast(cx, each, dtype) for each in operands])


def _map(cx: Context, function: str, dtype: DType, tiles: list[Tile]) -> Tile:
    axes = broadcast_axes(cx, tiles)
    values = tuple(stretch(cx, tile, axes).value if tile.value.shape else tile.value for tile in tiles)
    return cx.make(Map, dtype, axes, function, values)


def _both_ways(cx: Context, function: str, operands: tuple[Any, ...]) -> Tile:
    """Computes in integers and in floats. The float is the result where any operand is a float."""
    flags = [each.is_float for each in operands if may_be_float(each)]
    real = apply(cx, function, *(float(each) if is_number(each) else cast(cx, each, F32) for each in operands))
    result = apply(cx, function, *(each.integer if isinstance(each, IntOrFloat) else each for each in operands))
    if kind_of(result) == "float":
        return real  # type: ignore[no-any-return]
    flags += [result.is_float] if may_be_float(result) else []
    is_float = reduce(lambda a, b: apply(cx, "or", a, b), flags)
    return where(cx, is_float, real, result) if function in COMPARISONS else int_or_float(cx, result, real, is_float)


def _fold(cx: Context, function: str, operands: tuple[Any, ...]) -> Any:
    try:
        result = _FOLDS[function](*operands)
    except ZeroDivisionError:
        raise cx.error("this divides by zero", "change the divisor; infinity is tc.inf") from None
    except (OverflowError, ValueError):
        result = None
    if not is_number(result) or (isinstance(result, int) and result.bit_length() >= CONSTANT_BITS):
        raise cx.error("this constant is too large, or is not a real number", "check its operands; infinity is tc.inf")
    return result


def _moved_tile(cx: Context, function: str, left: Any, right: Any) -> LoopTile | None:
    if function == "add" and isinstance(right, LoopTile):
        left, right = right, left
    if isinstance(left, LoopTile) and is_integer_scalar(right):
        return replace(left, offset=apply(cx, function, left.offset, right))
    return None


def _nodes(size: Any) -> int:
    return 1 + _nodes(size.left) + _nodes(size.right) if isinstance(size, Formula) else 1


def _integer_shortcut(cx: Context, function: str, operands: tuple[Any, ...]) -> Any:
    if function == "neg" and isinstance(operands[0], Size):
        return apply(cx, "sub", 0, operands[0])
    if function not in _SIZE_SYMBOLS:
        return None
    left, right = operands
    orders = ((left, right), (right, left)) if function in ("add", "mul") else ((left, right),)
    for kept, other in orders:
        if is_number(other) and other == _RIGHT_IDENTITY.get(function):
            return cast(cx, kept, I64) if isinstance(kept, Tile) else kept
    if not isinstance(left, Tile) and not isinstance(right, Tile) and _nodes(left) + _nodes(right) < _FORMULA_NODES:
        return Formula(_SIZE_SYMBOLS[function], left, right)
    return None


def _power(cx: Context, base: Any, exponent: Any) -> Any:
    """Integer powers and the usual float ones are products and roots. None leaves it to the IR's `pow`."""
    integers = "float" not in (kind_of(base), kind_of(exponent))
    if not is_number(exponent):
        if integers and base == 2:
            return _power_of_two(cx, exponent)
        if integers:
            raise cx.error("an integer's exponent must be a constant", "make the base a float, or shift with `<<`")
        return None
    if exponent in (0.5, -0.5):
        return apply(cx, "sqrt" if exponent > 0 else "rsqrt", base)
    if exponent not in (2, 3, 4) and not (integers and exponent >= 0):
        return None
    base = cast(cx, base, I64 if integers else F32)
    result = base if exponent else apply(cx, "add", apply(cx, "mul", base, 0), 1)
    for bit in bin(int(exponent))[3:]:
        result = apply(cx, "mul", result, result)
        result = apply(cx, "mul", result, base) if bit == "1" else result
    return result


def _power_of_two(cx: Context, exponent: Any) -> Tile:
    """Python's `2 ** n` is an integer, unless `n` is negative."""
    real = apply(cx, "exp2", exponent)
    exponent = cast(cx, exponent, I64)
    possible = signs(cx, exponent.value)
    if -1 in possible and 1 not in possible:
        return real  # type: ignore[no-any-return]
    shifted = apply(cx, "shl", 1, exponent)
    is_float = None if possible <= NOT_NEGATIVE else apply(cx, "lt", exponent, 0)
    return IntOrFloat(shifted.value, shifted.axes, real, is_float)


def _floored(cx: Context, function: str, a: Any, b: Any) -> Any:
    """`//` and `%` on floats. Both start from the exact remainder, which has the sign of `a`."""
    remainder = apply(cx, "fmod", a, b)
    signs_differ = apply(cx, "xor", apply(cx, "lt", remainder, 0.0), apply(cx, "lt", b, 0.0))
    wraps = apply(cx, "and", apply(cx, "gt", apply(cx, "abs", remainder), 0.0), signs_differ)
    if function == "mod":
        return where(cx, wraps, apply(cx, "add", remainder, b), remainder)
    truncated = _nearest_integer(cx, apply(cx, "div", apply(cx, "sub", a, remainder), b))
    return where(cx, apply(cx, "eq", b, 0.0), apply(cx, "div", a, b), apply(cx, "sub", truncated, wraps))


def _nearest_integer(cx: Context, x: Tile) -> Tile:
    """From 2 ** 23 on, every f32 is an integer."""
    half = where(cx, apply(cx, "lt", x, 0.0), -0.5, 0.5)
    rounded = cast(cx, cast(cx, apply(cx, "add", x, half), I32), F32)
    return where(cx, apply(cx, "lt", apply(cx, "abs", x), 2.0**23), rounded, x)


def truth(cx: Context, item: Any) -> bool | Tile:
    """Python's truth of a value: a bool if it is known now."""
    if isinstance(item, (Tile, Size)):
        return item if isinstance(item, Tile) and item.dtype == BOOL else apply(cx, "ne", item, 0)
    if isinstance(item, LoopTile):
        need_numeric(cx, item)
    if isinstance(item, (IntRange, Tiles)):
        step = item.step if isinstance(item, IntRange) else 1
        rising = apply(cx, "and", apply(cx, "gt", step, 0), apply(cx, "lt", item.start, item.stop))
        falling = apply(cx, "and", apply(cx, "lt", step, 0), apply(cx, "gt", item.start, item.stop))
        return apply(cx, "or", rising, falling)  # type: ignore[no-any-return]
    if isinstance(item, Foreign):
        return python_truth(cx, lambda: item.item)
    return bool(item)


def python_truth(cx: Context, compute: Callable[[], Any]) -> bool:
    """The truth of an expression on Python's own objects, which may be arrays that have none."""
    try:
        return bool(compute())
    except (RuntimeError, TypeError, ValueError) as error:
        raise cx.error(f"Python cannot decide this condition: {error}", "pass a tensor as an argument") from None


def where(cx: Context, condition: Any, chosen: Any, otherwise: Any) -> Tile:
    for operand in (condition, chosen, otherwise):
        need_numeric(cx, operand)
    if kind_of(condition) != "bool":
        raise cx.error(f"the condition must be a bool, not {describe(condition)}", "compare it: `x != 0`")

    def select(first: Any, second: Any) -> Tile:
        dtype = common_dtype([first, second])
        return _map(cx, "where", dtype, [cast(cx, condition, BOOL), cast(cx, first, dtype), cast(cx, second, dtype)])

    return either_of(cx, select, chosen, otherwise)
