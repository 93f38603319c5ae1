"""Lists, which exist only at compile time, and what keeps their aliases as Python has them.

A variable that holds one list or another, by a run-time branch or loop, is given a copy:

    if n > 0:
        s = a        # After the `if`, `s` is a new list whose items are the results of the branch.
    else:            # It is a *partner* of `a` and of `b`, because it may be either of them.
        s = b
    s[0] = 1.0       # The copy changes. Whether `a` and `b` do depends on `n`, so both are now *stale*.

Using a stale list is an error. So a program is refused only if it could tell the copy from the original.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tilec.errors import CompileError
from tilec.language import limits
from tilec.language.coercion import static
from tilec.language.context import Context, Place
from tilec.language.sizes import Dim
from tilec.language.values import IntRange, Items, OneShot, describe

Copy = tuple[Items, Items]  # a copy, and the list that it stands for on one path through the program

ALIAS_HINT = "reach the list through one name only, or give each name its own copy with `list(...)`"


def need_length(cx: Context, length: int) -> None:
    if length > limits.EXPANSIONS:
        message = f"a list or an unrolled loop may have at most {limits.EXPANSIONS} items, not {length}"
        raise cx.error(message, "loop up to a dimension or an `int` parameter, which does not unroll")


def afford_walk(cx: Context, item: Any) -> None:
    """Accounts for a walk through `item` and all that it holds. A list that is held twice counts twice."""
    sizes: dict[int, int] = {}

    def size(part: Any, depth: int) -> int:
        if not isinstance(part, (tuple, list)):
            return 1
        if depth > limits.SYNTAX_DEPTH:
            message = f"this list holds itself, or is nested more than {limits.SYNTAX_DEPTH} deep"
            raise cx.error(message, "use a flat list")
        if id(part) not in sizes:
            sizes[id(part)] = 1 + sum(size(each, depth + 1) for each in part)
        return sizes[id(part)]

    cx.visit(size(item, 0) - 1)


def lists_in(item: Any) -> list[Items]:
    """`item` if it is a list, and the lists at any depth inside it."""
    if not isinstance(item, (tuple, list)):
        return []
    inner = [found for part in item for found in lists_in(part)]
    return [item, *inner] if isinstance(item, Items) else inner


def use(cx: Context, item: Any) -> Any:
    """`item`, unless it is a stale list."""
    if isinstance(item, Items) and item.born >= 0:
        if item.stale:
            raise cx.error(item.stale.message, item.stale.hint)
        item.last_used = cx.opened
    return item


def may_be_same(first: Items, second: Items) -> bool:
    return first is second or id(second) in first.partners


def _changing(cx: Context, items: Items) -> None:
    items.changed = True
    cx.writes += 1
    if items.partners:
        message = f"a run-time branch or loop decides whether this is the list that line {cx.location.line} changed"
        cx.visit(len(items.partners))
        for partner in items.partners.values():
            cx.make_stale(partner, CompileError(message, None, ALIAS_HINT))


def set_item(cx: Context, items: Items, index: int, item: Any) -> None:
    _changing(cx, items)
    cx.write(Place.of(items, index), item)


def append(cx: Context, items: Items, item: Any) -> None:
    if cx.predates_region(use(cx, items)):
        message = "a list cannot grow inside a run-time loop or branch that it was made outside of"
        raise cx.error(message, "unroll the loop by ranging over a tc.Const, or store into a tensor")
    need_length(cx, len(items) + 1)
    _changing(cx, items)
    items.append(item)


def updated(cx: Context, items: Items, result: Items) -> Items:
    """What `items += ...` or `items *= ...` assigns, where `result` is what `+` or `*` gave."""
    if items.born < 0:  # a global, which every check shares
        return result
    _changing(cx, items)
    if not cx.predates_region(items):
        items[:] = result
        return items
    message = f"the length of this list depends on whether line {cx.location.line} runs"
    cx.make_stale(items, CompileError(message, None, "make the list at its full length, and assign to its items"))
    return result


def relate(cx: Context, paths: Iterable[Sequence[Copy]], born_before: int) -> list[tuple[Items, Items]]:
    """Makes partners of each copy and all that it may be, on any of these paths. Gives the pairs that are new.

    Of the lists that are not among the copies, only those from before the region `born_before` count.
    """
    pairs = []
    for copies in paths:
        copies_of = defaultdict(list)
        for copy, original in copies:
            copies_of[id(original)].append(copy)
        for copy, original in copies:
            for other in (original, *original.partners.values()):
                found = list(copies_of[id(other)])
                if 0 <= other.born < born_before:
                    found.append(other)
                cx.visit(len(found))
                pairs += [(copy, each) for each in found]
    new = []
    for first, second in pairs:
        if not may_be_same(first, second):
            first.partners[id(second)], second.partners[id(first)] = second, first
            new.append((first, second))
    return new


def one_shot(cx: Context, start: Callable[[], Iterator[Any]]) -> OneShot:
    made = OneShot(start())
    made.start, made.token = start, cx.new_list(())
    return made


def consume(cx: Context, item: Any) -> None:
    """Notes that a loop or a function is about to go through `item`."""
    if isinstance(item, OneShot):
        message = "this iterator is used a second time, when Python would find it empty"
        cx.make_stale(use(cx, item.token), CompileError(message, None, "keep its items with `list(...)`"))


def iterate(cx: Context, item: Any) -> Iterator[Any]:
    """The items of something that is unrolled. As in Python, a list is read as the iteration goes."""
    if isinstance(item, OneShot):
        return item.start()
    if isinstance(item, list):
        return (part for part in item if use(cx, item))
    if isinstance(item, (tuple, Dim)):
        return iter(item)
    if not isinstance(item, IntRange):
        hint = "lists, tuples and constant ranges have items; index a tile or a tensor inside `for i in range(...)`"
        raise cx.error(f"{describe(item)} has no items that are known at compile time", hint)
    start, stop, step = (
        static(cx, each, "the bound of an unrolled range") for each in (item.start, item.stop, item.step)
    )
    if step == 0:
        raise cx.error("the step of a range cannot be zero", "give it a positive or a negative step")
    need_length(cx, -((start - stop) // step))
    return iter(range(start, stop, step)[:: -1 if item.reverse else 1])


def sequence(cx: Context, item: Any) -> list[Any]:
    """All the items of something that is unrolled, at once."""
    consume(cx, use(cx, item))
    items = list(iterate(cx, item))
    cx.visit(len(items))
    return items


def unrolled(cx: Context, item: Any) -> Iterator[Any]:
    """The items for a `for` statement or a comprehension, each of which counts as an expansion."""
    expected = len(sequence(cx, item))
    cx.expand(expected)
    for number, part in enumerate(iterate(cx, item)):
        if number >= expected:  # the list has grown meanwhile
            cx.expand(1)
        yield part
