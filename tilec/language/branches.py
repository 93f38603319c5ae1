"""Turns the assignments in the two arms of a run-time `if` into the results of the IR's `If`."""

from __future__ import annotations

from typing import Any

from tilec.errors import CompileError
from tilec.ir import If, Value
from tilec.language import lists
from tilec.language.calls import give_name
from tilec.language.coercion import (
    broadcast_axes,
    cast,
    common_dtype,
    either_of,
    matches,
    stretch,
)
from tilec.language.context import MISSING, Context, Place, Region
from tilec.language.flow import identical, label, unavailable
from tilec.language.source import Scope
from tilec.language.values import Items, Tile, Unavailable, axes_of, describe, is_numeric, unwatched


class Mismatch(CompileError):
    """Two branches leave values that cannot be joined. The message lacks its subject."""


class Branches:
    """Joins what the two regions of a run-time `if` have left behind."""

    def __init__(self, cx: Context, then: Region, otherwise: Region) -> None:
        self.cx, self.regions = cx, (then, otherwise)
        self.position = len(cx.regions[-1].ops)  # of the `If`, as a join may compute with its results
        self.results: list[Value] = []
        self.yields: tuple[list[Value], list[Value]] = ([], [])
        self.joined: dict[tuple[int, int], Items] = {}  # by the `id`s of the two lists, so that aliases stay aliases
        self.copies: tuple[list[lists.Copy], list[lists.Copy]] = ([], [])

    def join(self, first: Any, second: Any) -> Any:
        """One value for two, or a `Mismatch`."""
        if first is not second:
            lists.afford_walk(self.cx, first)
        if not self._joinable(first, second):
            raise Mismatch(
                f"is {describe(first)} if the condition on line {self.cx.location.line} holds "
                f"and {describe(second)} if not",
                self.cx.location,
                "give it the same axes in both branches; only tiles and scalars can depend on a run-time condition",
            )
        return self._joined(first, second)

    def _parts(self, first: Any, second: Any) -> list[tuple[Any, Any]]:
        """The items of two tuples or lists, as each branch left its own."""

        def left_by(region: Region, items: Any) -> Any:
            if not isinstance(items, Items):
                return items
            return [region.changes.get(Place.of(items, index), item) for index, item in enumerate(items)]

        return list(zip(*map(left_by, self.regions, (first, second)), strict=True))

    def _joinable(self, first: Any, second: Any) -> bool:
        if first is second:
            return True
        if isinstance(first, (tuple, list)) and isinstance(second, (tuple, list)):
            return len(first) == len(second) and all(self._joinable(*pair) for pair in self._parts(first, second))
        if not is_numeric(first) or not is_numeric(second):
            return identical(first, second)
        a, b = axes_of(first), axes_of(second)
        return not a or not b or (len(a) == len(b) and all(map(matches, a, b)))

    def _joined(self, first: Any, second: Any) -> Any:
        if first is second:
            return first
        if not isinstance(first, (tuple, list)):
            return first if identical(first, second) else either_of(self.cx, self._result, first, second)
        if (id(first), id(second)) in self.joined:
            return self.joined[id(first), id(second)]
        parts = [self._joined(*pair) for pair in self._parts(first, second)]
        if isinstance(first, tuple):
            return tuple(parts)
        copy = self.joined[id(first), id(second)] = self.cx.new_list(parts)
        for region, original, copies in zip(self.regions, (first, second), self.copies, strict=True):
            if isinstance(original, Items) and original.born >= 0:
                copies.append((copy, original))
                original.last_used = self.cx.opened
                made_stale = next((error for items, error in region.stale if items is original), None)
                copy.stale = copy.stale or original.stale or made_stale
        return copy

    def _result(self, first: Any, second: Any) -> Tile:
        cx = self.cx
        dtype, axes = common_dtype([first, second]), broadcast_axes(cx, [first, second])
        for region, item, yields in zip(self.regions, (first, second), self.yields, strict=True):
            with cx.inside(region):
                yields.append(stretch(cx, cast(cx, item, dtype), axes).value)
        self.results.append(Value(dtype, yields[-1].shape))
        return Tile(self.results[-1], axes)

    def join_variables(self) -> None:
        """Joins every place before it writes any, because a join reads the lists as they were before the `if`."""
        places = {**self.regions[0].changes, **self.regions[1].changes}
        for place, item in [(place, self._joined_place(place)) for place in places]:
            self.cx.write(place, item)

    def _joined_place(self, place: Place) -> Any:
        held = [region.changes.get(place, place.get()) for region in self.regions]
        if lost := [item for item in held if isinstance(item, Unavailable)]:
            return lost[0] if len(lost) == 2 or lost[0] is not place.get() else self._partial(place)
        if any(item is MISSING for item in held):
            return self._partial(place)
        try:
            joined = self.join(*map(unwatched, held))
        except Mismatch as error:
            return unavailable(self.cx, place, f"{label(place)} {error.message}", error.hint or "")
        for item in held:
            self.cx.read(item)
        if isinstance(place.owner, Scope):
            give_name(self.cx, joined, place.key)
        return joined

    def _partial(self, place: Place) -> Unavailable:
        message = f"{label(place)} is assigned in only one branch of the `if` on line {self.cx.location.line}"
        return Unavailable(CompileError(message, None, "give it a value before the `if`, or in an `else`"))

    def emit(self, condition: Tile) -> None:
        (then, otherwise), (first, second) = self.regions, self.yields
        blocks = tuple(then.ops), tuple(first), tuple(otherwise.ops), tuple(second)
        self.cx.emit(If, tuple(self.results), condition.value, *blocks)
        ops = self.cx.regions[-1].ops
        ops.insert(self.position, ops.pop())
        lists.relate(self.cx, self.copies, born_before=then.number)
        for region in self.regions:
            self.cx.keep_stale(region)
