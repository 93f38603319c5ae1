"""What run-time branches, loops and grids share in handling the variables that they assign."""

from __future__ import annotations

from typing import Any

from tilec.errors import CompileError
from tilec.language.context import Context, Place
from tilec.language.source import Scope
from tilec.language.values import Unavailable


def label(place: Place) -> str:
    return f"`{place.key}`" if isinstance(place.owner, Scope) else f"item {place.key} of a list"


def identical(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and first == second)


def unavailable(cx: Context, place: Place, message: str, hint: str) -> Unavailable:
    """What a variable holds if reading it is an error. For an item of a list it is an error at once."""
    if not isinstance(place.owner, Scope):
        raise cx.error(message, hint)
    return Unavailable(CompileError(message, None, hint))


def retire(cx: Context, place: Place, message: str, hint: str) -> None:
    """Makes it an error to read a variable from here on."""
    cx.write(place, unavailable(cx, place, message, hint))
