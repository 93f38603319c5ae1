"""`==`, `is` and `in`, which apply to lists and to Python's own objects as well as to numbers."""

from __future__ import annotations

import ast
from typing import Any

from tilec.language import lists
from tilec.language.arithmetic import apply, python_truth
from tilec.language.coercion import need_numeric
from tilec.language.conditions import combined, negation
from tilec.language.context import Context
from tilec.language.lists import sequence
from tilec.language.sizes import Size
from tilec.language.values import (
    Foreign,
    IntRange,
    Items,
    LoopTile,
    OneShot,
    TensorRef,
    Tile,
    is_numeric,
)

_OPERATORS: dict[type[ast.AST], str] = {ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, Foreign) and isinstance(right, Foreign):
        return left.item is right.item
    return left is right or (type(left) is type(right) and left == right)


def _is(cx: Context, left: Any, right: Any) -> bool:
    """A global list is read anew at each use, so it is known by its items, as a tuple is."""
    if not isinstance(left, Items) or not isinstance(right, Items) or max(left.born, right.born) < 0:
        if type(left) is type(right):
            lists.afford_walk(cx, left)
        return _same(left, right)
    if left is not right and lists.may_be_same(left, right):
        raise cx.error("a run-time branch or loop decides whether these are one list", "compare their items with `==`")
    return left is right


def _equal(cx: Context, left: Any, right: Any) -> Any:
    if isinstance(left, (tuple, list)) and isinstance(right, (tuple, list)):
        lists.afford_walk(cx, left)
    return _items_equal(cx, left, right)


def _items_equal(cx: Context, left: Any, right: Any) -> Any:
    if any(isinstance(each, (OneShot, IntRange)) for each in (left, right)) and None not in (left, right):
        raise cx.error("`==` cannot compare a range or an iterator", "compare its items: `list(...)`")
    if isinstance(left, (tuple, list)) and isinstance(right, (tuple, list)):
        if isinstance(left, list) != isinstance(right, list) or len(lists.use(cx, left)) != len(lists.use(cx, right)):
            return False
        result = True
        for pair in zip(left, right, strict=True):
            result = combined(cx, "and", result, _items_equal(cx, *pair))
        return result
    if isinstance(left, Foreign) or isinstance(right, Foreign):
        return _objects_equal(cx, left, right)
    misused = any(isinstance(each, (LoopTile, TensorRef)) for each in (left, right))
    numeric = (is_numeric(left), is_numeric(right))
    if all(numeric) or (misused and any(numeric)):
        return apply(cx, "eq", left, right)
    return _same(left, right)


def _objects_equal(cx: Context, left: Any, right: Any) -> bool:
    """Of one of Python's own objects, such as an enum's member or a NumPy bool, and anything."""
    if isinstance(left, (Tile, Size)) or isinstance(right, (Tile, Size)):
        need_numeric(cx, left)
        need_numeric(cx, right)
    first, second = (each.item if isinstance(each, Foreign) else each for each in (left, right))
    return first is second or python_truth(cx, lambda: first == second)


def compare(cx: Context, operator: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(operator, (ast.Is, ast.IsNot)):
        if is_numeric(left) and is_numeric(right) and any(isinstance(each, (Tile, Size)) for each in (left, right)):
            raise cx.error("`is` cannot compare run-time values", "use `==`")
        return _is(cx, left, right) == isinstance(operator, ast.Is)
    if isinstance(operator, (ast.In, ast.NotIn)):
        found = False
        for item in sequence(cx, right):
            found = combined(cx, "or", found, _equal(cx, left, item))
        return found if isinstance(operator, ast.In) else negation(cx, found)
    if isinstance(operator, ast.Eq):
        return _equal(cx, left, right)
    if isinstance(operator, ast.NotEq) and not (is_numeric(left) and is_numeric(right)):
        return negation(cx, _equal(cx, left, right))
    return apply(cx, _OPERATORS[type(operator)], left, right)
