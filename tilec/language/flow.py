"""Turns assignments inside run-time loops and branches into the IR's carried values and results."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tilec.errors import CompileError
from tilec.ir import I64, For, If, Range, Value
from tilec.ir.walk import expand, substitute
from tilec.language.calls import give_name
from tilec.language.coercion import as_tile, broadcast_axes, cast, common_dtype, matches, stretch
from tilec.language.context import MISSING, Context, Place, Region
from tilec.language.source import Scope
from tilec.language.values import Items, Tile, Unavailable, Watched, axes_of, describe, is_numeric, kind_of


def _unwatched(item: Any) -> Any:
    return item.item if isinstance(item, Watched) else item


def _label(place: Place) -> str:
    return f"`{place.key}`" if isinstance(place.owner, Scope) else f"item {place.key} of a list"


def _rebuilt(cx: Context, item: Any, leaf: Callable[[Any], Any]) -> Any:
    if not isinstance(item, (tuple, list)):
        return leaf(item)
    parts = [_rebuilt(cx, part, leaf) for part in item]
    return tuple(parts) if isinstance(item, tuple) else cx.new_list(parts)


def _leaves(item: Any) -> list[Any]:
    return [leaf for part in item for leaf in _leaves(part)] if isinstance(item, (tuple, list)) else [item]


def _outline(item: Any) -> Any:
    return [_outline(part) for part in item] if isinstance(item, (tuple, list)) else None


def _identical(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and first == second)


def retire(cx: Context, place: Place, message: str, hint: str) -> None:
    """Makes it an error to read a variable from here on. For an item of a list it is an error at once."""
    if not isinstance(place.owner, Scope):
        raise cx.error(message, hint)
    cx.write(place, Unavailable(CompileError(message, None, hint)))


class Branches:
    """Joins what the two regions of a run-time `if` have left behind."""

    def __init__(self, cx: Context, then: Region, otherwise: Region) -> None:
        self.cx, self.regions = cx, (then, otherwise)
        self.results: list[Value] = []
        self.yields: tuple[list[Value], list[Value]] = ([], [])

    def join(self, first: Any, second: Any) -> Any:
        """One value for two, or a `CompileError`."""
        if _identical(first, second) and not isinstance(first, list):
            return first
        if _outline(first) != _outline(second) or not all(map(self._joinable, _leaves(first), _leaves(second))):
            raise self.cx.error(
                f"is {describe(first)} if the condition on line {self.cx.location.line} holds "
                f"and {describe(second)} if not",
                "give it the same axes in both branches; only tiles and scalars can depend on a run-time condition",
            )
        others = iter(_leaves(second))
        return _rebuilt(self.cx, first, lambda leaf: self._result(leaf, next(others)))

    def _joinable(self, first: Any, second: Any) -> bool:
        if not is_numeric(first) or not is_numeric(second):
            return _identical(first, second)
        a, b = axes_of(first), axes_of(second)
        return not a or not b or (len(a) == len(b) and all(map(matches, a, b)))

    def _result(self, first: Any, second: Any) -> Any:
        if _identical(first, second):
            return first
        cx = self.cx
        dtype, axes = common_dtype([first, second]), broadcast_axes(cx, [first, second])
        for region, item, yields in zip(self.regions, (first, second), self.yields, strict=True):
            with cx.inside(region):
                yields.append(stretch(cx, cast(cx, item, dtype), axes).value)
        self.results.append(Value(dtype, yields[-1].shape))
        return Tile(self.results[-1], axes)

    def join_variables(self) -> None:
        cx = self.cx
        for place in {**self.regions[0].changes, **self.regions[1].changes}:
            held = [region.changes.get(place, place.get()) for region in self.regions]
            if lost := [item for item in held if isinstance(item, Unavailable)]:
                cx.write(place, lost[0] if len(lost) == 2 or lost[0] is not place.get() else self._partial(place))
            elif any(item is MISSING for item in held):
                cx.write(place, self._partial(place))
            else:
                self._join_variable(place, held)

    def _partial(self, place: Place) -> Unavailable:
        message = f"{_label(place)} is assigned in only one branch of the `if` on line {self.cx.location.line}"
        return Unavailable(CompileError(message, None, "give it a value before the `if`, or in an `else`"))

    def _join_variable(self, place: Place, held: list[Any]) -> None:
        try:
            joined = self.join(*map(_unwatched, held))
        except CompileError as error:
            if not error.message.startswith("is "):
                raise
            retire(self.cx, place, f"{_label(place)} {error.message}", error.hint or "")
            return
        for item in held:
            self.cx.read(item)
        if isinstance(place.owner, Scope):
            give_name(self.cx, joined, place.key)
        self.cx.write(place, joined)

    def emit(self, condition: Tile) -> None:
        (then, otherwise), (first, second) = self.regions, self.yields
        blocks = tuple(then.ops), tuple(first), tuple(otherwise.ops), tuple(second)
        self.cx.emit(If, tuple(self.results), condition.value, *blocks)


@dataclass
class _Carry:
    """A place that a loop may change. The lists hold one entry for each leaf of its value."""

    place: Place
    outside: Any
    initial: list[Any]
    carried: list[Any]
    watched: Watched


def _targets(nodes: list[ast.stmt]) -> Iterator[ast.Name | ast.Subscript]:
    pending: list[ast.AST] = list(reversed(nodes))
    while pending:
        node = pending.pop()
        if isinstance(node, (ast.Name, ast.Subscript)):
            yield node
        elif isinstance(node, (ast.Tuple, ast.List)):
            pending += reversed(node.elts)
        elif isinstance(node, ast.Assign):
            pending += node.targets
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign)):
            pending.append(node.target)
        elif isinstance(node, ast.If):
            pending += reversed([*node.body, *node.orelse])
        elif isinstance(node, ast.For):
            pending += reversed([node.target, *node.body])


def _items_of(items: Any) -> Iterator[Place]:
    for index, item in enumerate(items):
        if isinstance(item, (tuple, list)) and any(isinstance(part, list) for part in (item, *item)):
            yield from _items_of(item)
        elif isinstance(items, Items):
            yield Place.of(items, index)


def _changeable(cx: Context, body: list[ast.stmt]) -> list[Place]:
    """The variables that a loop's body assigns, and the items of the lists that it assigns into."""
    scope, targets = cx.frame.scope, list(_targets(body))
    names = dict.fromkeys(target.id for target in targets if isinstance(target, ast.Name))
    places = [Place.of(scope, name) for name in names if name in scope.variables]
    for target in targets:
        base: ast.expr = target
        while isinstance(base, ast.Subscript):
            base = base.value
        holder = scope.holder(base.id) if isinstance(base, ast.Name) and base.id not in names else None
        if holder and not holder.foreign and isinstance(_unwatched(held := holder.variables[base.id]), (tuple, list)):  # type: ignore[attr-defined]
            places += _items_of(cx.read(held))
    return [place for place in dict.fromkeys(places) if not isinstance(place.get(), Unavailable)]


class Loop:
    """Builds one `For`: make it before the body's region, and call the methods in order."""

    def __init__(self, cx: Context, body: list[ast.stmt], variable: str) -> None:
        self.cx = cx
        self.places = [place for place in _changeable(cx, body) if place.key != variable]
        self.initial = [[self._entering(leaf) for leaf in _leaves(_unwatched(each.get()))] for each in self.places]
        self.carries: list[_Carry] = []
        self.yields: dict[Value, Value] = {}
        self.lost: dict[Place, CompileError] = {}

    def _entering(self, item: Any) -> Any:
        """Integers are carried as i64, which is what arithmetic on them gives."""
        if not is_numeric(item):
            return item
        return cast(self.cx, item, I64) if kind_of(item) == "int" else as_tile(self.cx, item)

    def enter(self) -> None:
        for place, initial in zip(self.places, self.initial, strict=True):
            carried = [_fresh(leaf) if isinstance(leaf, Tile) else leaf for leaf in initial]
            variable, outside = isinstance(place.owner, Scope), place.get()
            watched = Watched(self._shaped_like(outside, carried), read=not variable)
            if variable:
                give_name(self.cx, watched.item, place.key)
            self.carries.append(_Carry(place, outside, initial, carried, watched))
            self.cx.write(place, watched if variable else watched.item)

    def _shaped_like(self, model: Any, leaves: list[Any]) -> Any:
        remaining = iter(leaves)
        return _rebuilt(self.cx, _unwatched(model), lambda _: next(remaining))

    def leave(self) -> None:
        """Finds what each turn hands to the next."""
        for carry in self.carries:
            final = _unwatched(carry.place.get())
            if error := self._mismatch(carry, final):
                if carry.watched.read:
                    raise error
                self.lost[carry.place] = error
                continue
            for carried, leaf in zip(carry.carried, _leaves(final), strict=True):
                if isinstance(carried, Tile):
                    self.yields[carried.value] = stretch(
                        self.cx, cast(self.cx, leaf, carried.dtype), carried.axes
                    ).value

    def _mismatch(self, carry: _Carry, final: Any) -> CompileError | None:
        before = _unwatched(carry.outside)
        if isinstance(final, Unavailable):
            return self.cx.error(final.error.message, final.error.hint)
        pairs = [(before, final)]
        if _outline(before) == _outline(final):
            pairs = [pair for pair in zip(carry.carried, _leaves(final), strict=True) if not _can_carry(*pair)]
        if not pairs:
            return None
        first, last = pairs[0]
        hint = "only tiles and scalars, and lists of a fixed length, can change in a run-time loop"
        if isinstance(first, Tile) and is_numeric(last):
            hint = (
                "start it with the axes that it keeps, as in `tc.zeros([m, n])`; a loop's own tile cannot be among them"
            )
            if len(first.axes) == len(axes_of(last)) and all(map(matches, first.axes, axes_of(last))):
                hint = "convert it with `.to(...)` before the loop or at the end of the turn; start a float from 0.0"
        message = f"{_label(carry.place)} enters the loop as {describe(first)} but ends a turn as {describe(last)}"
        return self.cx.error(message, hint)

    def emit(self, over: Range, region: Region) -> None:
        cx, line = self.cx, self.cx.location.line
        rows: list[tuple[Value, Value, Value, Value]] = []
        unchanged: dict[Value, Value] = {}
        for carry in self.carries:
            if carry.place in self.lost:
                cx.write(carry.place, Unavailable(self.lost[carry.place]))
                continue
            cx.read(carry.outside)
            after = _leaves(_unwatched(carry.outside))
            for number, (initial, carried) in enumerate(zip(carry.initial, carry.carried, strict=True)):
                if not isinstance(carried, Tile):
                    continue
                if self.yields[carried.value] is carried.value:
                    unchanged[carried.value] = initial.value
                else:
                    after[number] = _fresh(carried)
                    rows.append((after[number].value, initial.value, carried.value, self.yields[carried.value]))
            cx.write(carry.place, self._shaped_like(carry.outside, after))
        known = set(self.places)
        for place in region.changes:
            if place not in known and isinstance(place.owner, Scope):
                message = f"{_label(place)} exists only inside the loop on line {line}"
                retire(cx, place, message, "give it a value before the loop, which then carries it")
            elif place not in known:
                message = "a list is changed inside this loop through another name, or by a helper"
                raise cx.error(message, "assign to its items by the name it has before the loop, or return a new list")
        results, initial_values, carried_values, yields = zip(*rows, strict=True) if rows else ((), (), (), ())
        body = tuple(region.ops)
        if unchanged:
            body = expand(body, lambda op: [substitute(op, unchanged)])
            yields = tuple(unchanged.get(value, value) for value in yields)
        cx.emit(For, results, over, initial_values, carried_values, body, yields)


def _fresh(tile: Tile) -> Tile:
    return Tile(Value(tile.dtype, tile.value.shape, tile.value.name), tile.axes)


def _can_carry(carried: Any, final: Any) -> bool:
    if not isinstance(carried, Tile) or not is_numeric(final):
        return _identical(carried, final)
    if len(carried.axes) != len(axes_of(final)) or not all(map(matches, carried.axes, axes_of(final))):
        return False
    if kind_of(final) == "int" and (carried.dtype == I64 or not isinstance(final, Tile)):
        return carried.dtype.kind != "bool"
    return final.dtype == carried.dtype if isinstance(final, Tile) else kind_of(final) == carried.dtype.kind
