"""Turns the assignments in a run-time loop into the carried values and results of the IR's `For`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilec.errors import CompileError
from tilec.ir import I64, For, Range, Value
from tilec.ir.walk import expand, substitute
from tilec.language import lists
from tilec.language.calls import give_name
from tilec.language.coercion import (
    as_tile,
    cast,
    matches,
    stretch,
    warn_of_fraction,
)
from tilec.language.context import Context, Place, Region
from tilec.language.flow import identical, label, retire
from tilec.language.source import Scope
from tilec.language.values import Items, Tile, Unavailable, Watched, axes_of, describe, is_numeric, kind_of, unwatched


def _rebuilt(cx: Context, model: Any, leaves: list[Any]) -> Any:
    """New tuples and lists that are nested as those of `model` are."""
    remaining = iter(leaves)

    def build(item: Any) -> Any:
        if not isinstance(item, (tuple, list)):
            return next(remaining)
        parts = [build(part) for part in item]
        return tuple(parts) if isinstance(item, tuple) else cx.new_list(parts)

    return build(model)


def _copies(copy: Any, original: Any) -> list[lists.Copy]:
    """The lists in `copy`, each with the one that is in its place in `original`."""
    if not isinstance(copy, (tuple, list)):
        return []
    inner = [pair for parts in zip(copy, original, strict=False) for pair in _copies(*parts)]
    return [(copy, original), *inner] if isinstance(copy, Items) and isinstance(original, Items) else inner


def _leaves(item: Any) -> list[Any]:
    return [leaf for part in item for leaf in _leaves(part)] if isinstance(item, (tuple, list)) else [item]


def _outline(item: Any) -> Any:
    return [_outline(part) for part in item] if isinstance(item, (tuple, list)) else None


@dataclass
class _Carry:
    """A place that a loop may change. The lists hold one entry for each leaf of its value."""

    place: Place
    outside: Any
    initial: list[Any]
    carried: list[Any]
    watched: Watched
    final: Any = None  # what the place holds at the end of the body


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
        elif isinstance(node, ast.FunctionDef):
            yield ast.Name(node.name)
        elif isinstance(node, ast.If):
            pending += reversed([*node.body, *node.orelse])
        elif isinstance(node, ast.For):
            pending += reversed([node.target, *node.body])


def _items_of(items: Any) -> Iterator[Place]:
    """The items of the lists in `items`, at any depth, but for those that hold lists themselves."""
    for index, item in enumerate(items):
        if isinstance(item, (tuple, list)) and any(isinstance(part, list) for part in (item, *item)):
            yield from _items_of(item)
        elif isinstance(items, Items):
            yield Place.of(items, index)


def _root_name(target: ast.expr) -> str | None:
    """The `s` of `s[i][j]`."""
    while isinstance(target, ast.Subscript):
        target = target.value
    return target.id if isinstance(target, ast.Name) else None


def _changeable(cx: Context, body: list[ast.stmt]) -> list[Place]:
    """The variables that a loop's body assigns, and the items of the lists that it assigns into."""
    scope, targets = cx.frame.scope, list(_targets(body))
    names = dict.fromkeys(target.id for target in targets if isinstance(target, ast.Name))
    places = [Place.of(scope, name) for name in names if name in scope.variables]
    for target in targets:
        name = _root_name(target)
        holder = scope.holder(name) if name and name not in names else None
        if name and holder and not holder.foreign:
            held = holder.variables[name]
            if isinstance(unwatched(held), (tuple, list)):
                lists.afford_walk(cx, unwatched(held))
                places += _items_of(cx.read(held))
    return [place for place in dict.fromkeys(places) if not isinstance(place.get(), Unavailable)]


class Loop:
    """Builds one `For`: make it before the body's region, and call the methods in order."""

    def __init__(self, cx: Context, body: list[ast.stmt], variable: str) -> None:
        self.cx = cx
        self.places = [place for place in _changeable(cx, body) if place.key != variable]
        lists.afford_walk(cx, tuple(unwatched(place.get()) for place in self.places))
        assigned = (target.id for target in _targets(body) if isinstance(target, ast.Name))
        scope = cx.frame.scope
        self.shadowing = [name for name in assigned if name != variable and scope.holder(name) not in (None, scope)]
        self.initial = [[self._entering(leaf) for leaf in _leaves(unwatched(each.get()))] for each in self.places]
        self.carries: list[_Carry] = []
        self.yields: dict[Value, Value] = {}
        self.lost: dict[Place, CompileError] = {}

    def _entering(self, item: Any) -> Any:
        """Integers are carried as i64, which is what arithmetic on them gives."""
        if not is_numeric(item):
            return item
        warn_of_fraction(self.cx, item)
        return cast(self.cx, item, I64) if kind_of(item) == "int" else as_tile(self.cx, item)

    def enter(self) -> None:
        for name in self.shadowing:  # Python would read what the last iteration assigned, and never the outer one
            message = f"`{name}` is assigned in the loop on line {self.cx.location.line}, and read before that"
            retire(self.cx, Place.of(self.cx.frame.scope, name), message, "give it a value before the loop")
        for place, initial in zip(self.places, self.initial, strict=True):
            carried = [_fresh(leaf) if isinstance(leaf, Tile) else leaf for leaf in initial]
            variable, outside = isinstance(place.owner, Scope), place.get()
            watched = Watched(_rebuilt(self.cx, unwatched(outside), carried), read=not variable)
            if variable:
                give_name(self.cx, watched.item, place.key)
            self.carries.append(_Carry(place, outside, initial, carried, watched))
            self.cx.write(place, watched if variable else watched.item)
        copies = [pair for each in self.carries for pair in _copies(each.watched.item, unwatched(each.outside))]
        self._relate(copies, [], self.cx.regions[-1])

    def _relate(self, from_outside: list[lists.Copy], from_inside: list[lists.Copy], region: Region) -> None:
        """Copies stand for the lists from before the loop, or for those that an iteration ends with."""
        for copy, original in from_outside:
            copy.stale = original.stale
        lists.relate(self.cx, (from_outside, from_inside), born_before=region.number)

    def leave(self, region: Region) -> None:
        """Finds what each iteration hands to the next."""
        for carry in self.carries:
            final = carry.final = unwatched(carry.place.get())
            lists.afford_walk(self.cx, final)
            if error := self._mismatch(carry, final):
                if carry.watched.read:
                    raise error
                self.lost[carry.place] = error
                continue
            for carried, leaf in zip(carry.carried, _leaves(final), strict=True):
                if isinstance(carried, Tile):
                    if carried.dtype.kind == "int":
                        warn_of_fraction(self.cx, leaf)
                    converted = cast(self.cx, leaf, carried.dtype)
                    self.yields[carried.value] = stretch(self.cx, converted, carried.axes).value
        self._check_aliases(region)

    def _check_aliases(self, region: Region) -> None:
        """The body was checked with the aliases of the first iteration. Later ones may have more."""
        cx, line = self.cx, self.cx.location.line
        kept = [carry for carry in self.carries if carry.place not in self.lost]
        copies = [pair for carry in kept for pair in _copies(carry.watched.item, carry.final)]
        changed = {place.identity for place in region.before}
        changed |= {id(copy) for copy, _ in copies if copy.changed or copy.stale}
        message = f"the loop on line {line} may give one list two names, and changes it through one of them"
        error = CompileError(message, None, lists.ALIAS_HINT)
        while pairs := lists.relate(cx, [copies], born_before=region.number):
            for first, second in pairs:
                for one, other in ((first, second), (second, first)):
                    if id(one) in changed:
                        cx.make_stale(other, error)
        for items, cause in (*region.stale, *((copy, error) for copy, _ in copies if copy.stale is error)):
            if items.last_used >= region.number:  # the next iteration would use it again
                raise cx.error(cause.message, cause.hint)

    def _mismatch(self, carry: _Carry, final: Any) -> CompileError | None:
        before = unwatched(carry.outside)
        if isinstance(final, Unavailable):
            return self.cx.error(final.error.message, final.error.hint)
        for items in lists.lists_in(final):
            if items.stale:
                return self.cx.error(items.stale.message, items.stale.hint)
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
                hint = "convert it with `.to(...)` before the loop or at the end of its body; start a float from 0.0"
        change = f"enters the loop as {describe(first)} but ends an iteration as {describe(last)}"
        return self.cx.error(f"{label(carry.place)} {change}", hint)

    def emit(self, over: Range, region: Region) -> None:
        cx, line = self.cx, self.cx.location.line
        rows: list[tuple[Value, Value, Value, Value]] = []
        unchanged: dict[Value, Value] = {}
        from_outside: list[lists.Copy] = []
        from_inside: list[lists.Copy] = []
        for carry in self.carries:
            if carry.place in self.lost:
                cx.write(carry.place, Unavailable(self.lost[carry.place]))
                continue
            cx.read(carry.outside)
            after = _leaves(unwatched(carry.outside))
            for number, (initial, carried) in enumerate(zip(carry.initial, carry.carried, strict=True)):
                if not isinstance(carried, Tile):
                    continue
                if self.yields[carried.value] is carried.value:
                    unchanged[carried.value] = initial.value
                else:
                    after[number] = _fresh(carried)
                    rows.append((after[number].value, initial.value, carried.value, self.yields[carried.value]))
            result = _rebuilt(cx, unwatched(carry.outside), after)
            from_outside += _copies(result, unwatched(carry.outside))
            from_inside += _copies(result, carry.final)
            cx.write(carry.place, result)
        self._relate(from_outside, from_inside, region)
        cx.keep_stale(region)
        known = set(self.places)
        for place in region.changes:
            if place not in known and isinstance(place.owner, Scope):
                message = f"{label(place)} exists only inside the loop on line {line}"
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
        return identical(carried, final)
    if len(carried.axes) != len(axes_of(final)) or not all(map(matches, carried.axes, axes_of(final))):
        return False
    if kind_of(final) == "int" and (carried.dtype == I64 or not isinstance(final, Tile)):
        return carried.dtype.kind != "bool"
    return final.dtype == carried.dtype if isinstance(final, Tile) else kind_of(final) == carried.dtype.kind
