"""Choices inside an expression, as in `a if c else b`, `and` and `or`. Both arms are computed, and one is selected."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilec.ir import BOOL, Assert, If, Map, Op, Print, Require, Store, Value
from tilec.ir.walk import expand, walk
from tilec.language import lists
from tilec.language.arithmetic import apply, truth, where
from tilec.language.context import Context
from tilec.language.values import (
    Tile,
    describe,
    is_numeric,
)


def negation(cx: Context, item: Any) -> Any:
    return apply(cx, "not", truth(cx, item))


def speculate(cx: Context, compute: Callable[[], Any], test: Tile, taken_if: bool) -> Any:
    """Evaluates what Python skips unless `test` is `taken_if`. It is always computed; its effects are conditional."""
    with cx.region(inlined=True) as region:
        item = compute()
    kinds = {type(op) for op in walk(region.ops)}
    if Store in kinds:
        raise cx.error("a helper that stores cannot be called on one side of a condition", "use an `if` statement")
    ops = tuple(region.ops)
    has_effects = bool(region.changes or kinds & {Print, Assert, Require})
    if has_effects and test.value.shape:
        message = f"a helper that prints, asserts or changes a list cannot depend on {describe(test)}"
        raise cx.error(message, "call it first, and choose with tc.where")
    if has_effects:
        skipped = negation(cx, test) if taken_if else test
        ops = expand(ops, lambda op: _unless(skipped.value, op))
    cx.regions[-1].ops += ops
    cx.regions[-1].sizes |= region.sizes
    cx.keep_stale(region)
    for place, changed in region.changes.items():
        cx.write(place, select(cx, skipped, place.get(), changed))
    return item


def _unless(skipped: Value, op: Op) -> list[Op]:
    if isinstance(op, (Print, Assert)):
        return [If((), skipped, (), (), (op,), (), location=op.location)]
    if isinstance(op, Require):
        holds = Map(Value(BOOL), "or", (skipped, op.condition), location=op.location)
        return [holds, replace(op, condition=holds.result)]
    return [op]


def select(cx: Context, test: Tile, chosen: Any, otherwise: Any) -> Any:
    if chosen is otherwise:
        return chosen
    if isinstance(chosen, tuple) and isinstance(otherwise, tuple) and len(chosen) == len(otherwise):
        lists.afford_walk(cx, chosen)
        return tuple(select(cx, test, *pair) for pair in zip(chosen, otherwise, strict=True))
    if not is_numeric(chosen) or not is_numeric(otherwise):
        message = f"a run-time condition cannot choose between {describe(chosen)} and {describe(otherwise)}"
        raise cx.error(message, "choose between tiles or scalars, or make the condition a tc.Const")
    return where(cx, test, chosen, otherwise)


def combined(cx: Context, function: str, left: Any, right: Any) -> Any:
    """`and` or `or` of two bools, which stays known if one side decides it."""
    for known, other in ((left, right), (right, left)):
        if isinstance(known, bool):
            return other if known == (function == "and") else known
    return apply(cx, function, left, right)
