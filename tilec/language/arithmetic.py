"""Elementwise functions: their promotion rules, and folding when the operands are known."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilec.ir import BOOL, F32, I64, DType, Map
from tilec.language.coercion import SIZE_FUNCTIONS, broadcast_axes, cast, common_dtype, need_numeric, stretch
from tilec.language.context import Context
from tilec.language.sizes import Formula, Size
from tilec.language.values import LoopTile, Tile, describe, is_integer_scalar, is_number, kind_of

FLOAT_FUNCTIONS = ("exp", "exp2", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh", "softplus")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BITWISE = ("and", "or", "xor", "not")
_SHIFTS = ("shl", "shr")
_SIZE_SYMBOLS = {function: symbol for symbol, function in SIZE_FUNCTIONS.items()}
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}

# Larger size expressions are computed like any integer, so that `n = n + n` cannot blow one up.
_FORMULA_NODES = 32
_CONSTANT_BITS = 1000

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in COMPARISONS},
    **{"div": operator.truediv, "and": operator.and_, "or": operator.or_},
    **{"shl": lambda a, b: a << min(b, _CONSTANT_BITS), "shr": operator.rshift},
    "not": lambda a: not a if isinstance(a, bool) else ~a,
    "pow": lambda a, b: a ** min(b, _CONSTANT_BITS) if isinstance(a * b, int) and abs(a) > 1 and b > 0 else a**b,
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
    if function in _FOLDS and all(map(is_number, operands)):
        return _fold(cx, function, operands)
    if function in ("floordiv", "mod") and "float" not in kinds and is_number(operands[1]) and operands[1] == 0:
        raise cx.error("this divides by zero", "change the divisor")
    if kinds == {"int"} and (simple := _integer_shortcut(cx, function, operands)) is not None:
        return simple
    if function == "pow" and (power := _power(cx, *operands)) is not None:
        return power
    if function in ("floordiv", "mod") and "float" in kinds:
        return _floored(cx, function, *operands)
    dtype = F32 if "float" in kinds or function in ("div", "pow", *FLOAT_FUNCTIONS) else I64
    if function in _BITWISE and kinds == {"bool"}:
        dtype = BOOL
    return _map(cx, function, BOOL if function in COMPARISONS else dtype, [cast(cx, each, dtype) for each in operands])


def _map(cx: Context, function: str, dtype: DType, tiles: list[Tile]) -> Tile:
    axes = broadcast_axes(cx, tiles)
    values = tuple(stretch(cx, tile, axes).value if tile.value.shape else tile.value for tile in tiles)
    return cx.make(Map, dtype, axes, function, values)


def _fold(cx: Context, function: str, operands: tuple[Any, ...]) -> Any:
    try:
        result = _FOLDS[function](*operands)
    except ZeroDivisionError:
        raise cx.error("this divides by zero", "change the divisor; infinity is tc.inf") from None
    except (OverflowError, ValueError):
        result = None
    if not is_number(result) or (isinstance(result, int) and result.bit_length() >= _CONSTANT_BITS):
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
            return apply(cx, "shl", 1, exponent)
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


def _floored(cx: Context, function: str, a: Any, b: Any) -> Any:
    """`//` and `%` on floats, which the IR has only for integers."""
    quotient = apply(cx, "div", a, b)
    truncated = cast(cx, cast(cx, quotient, I64), F32)
    floor = apply(cx, "sub", truncated, apply(cx, "gt", truncated, quotient))
    floor = where(cx, apply(cx, "lt", apply(cx, "abs", quotient), 2.0**52), floor, quotient)
    return floor if function == "floordiv" else apply(cx, "sub", a, apply(cx, "mul", floor, b))


def truth(cx: Context, item: Any) -> bool | Tile:
    """Python's truth of a value: a bool if it is known now."""
    if isinstance(item, (Tile, Size)):
        return item if isinstance(item, Tile) and item.dtype == BOOL else apply(cx, "ne", item, 0)
    if isinstance(item, LoopTile):
        need_numeric(cx, item)
    return bool(item)


def where(cx: Context, condition: Any, chosen: Any, otherwise: Any) -> Tile:
    for operand in (condition, chosen, otherwise):
        need_numeric(cx, operand)
    if kind_of(condition) != "bool":
        raise cx.error(f"the condition must be a bool, not {describe(condition)}", "compare it: `x != 0`")
    dtype = common_dtype([chosen, otherwise])
    return _map(cx, "where", dtype, [cast(cx, condition, BOOL), cast(cx, chosen, dtype), cast(cx, otherwise, dtype)])
