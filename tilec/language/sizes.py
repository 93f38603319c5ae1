"""Named dimensions, and the integer expressions that signatures and examples make of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tilec.errors import CompileError

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}


def _operator(symbol: str, reflected: bool = False) -> Callable[[Size, Size | int], Size]:
    def method(self: Size, other: Size | int) -> Size:
        if isinstance(other, bool) or not isinstance(other, (Size, int)):
            return NotImplemented  # type: ignore[no-any-return]
        return Formula(symbol, other, self) if reflected else Formula(symbol, self, other)

    return method


class Size:
    """An integer that is known once the dimensions are."""

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)

    def __neg__(self) -> Size:
        return Formula("-", 0, self)


@dataclass(frozen=True, repr=False)
class Dim(Size):
    """One name from `tc.dims`."""

    name: str

    def __iter__(self) -> Iterator[Dim]:
        """`N = tc.dims("N")` and `(N,) = tc.dims("N")` both work."""
        yield self

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class Formula(Size):
    symbol: str
    left: Size | int
    right: Size | int

    def __repr__(self) -> str:
        additive = self.symbol in "+-"
        left, right = repr(self.left), repr(self.right)
        if isinstance(self.left, Formula) and self.left.symbol in "+-" and not additive:
            left = f"({left})"
        if isinstance(self.right, Formula) and (self.right.symbol in "+-" or not additive):
            right = f"({right})"
        return f"{left} {self.symbol} {right}"


def dims(names: str) -> Any:
    """Declares dimensions: `M, N = tc.dims("M N")`."""
    parts = names.replace(",", " ").split() if isinstance(names, str) else []
    if not parts or not all(part.isidentifier() for part in parts):
        raise CompileError(f"tc.dims takes names in one string, not {names!r}", hint='write `M, N = tc.dims("M N")`')
    return Dim(parts[0]) if len(parts) == 1 else tuple(Dim(part) for part in parts)


def evaluate(item: Any, sizes: Mapping[str, int]) -> Any:
    """`item` with every size expression in it worked out. Anything else is returned as it is."""
    if isinstance(item, Dim):
        return sizes[item.name]
    if isinstance(item, Formula):
        return _OPERATORS[item.symbol](evaluate(item.left, sizes), evaluate(item.right, sizes))
    if isinstance(item, tuple):
        return tuple(evaluate(part, sizes) for part in item)
    return item


def names_in(item: object) -> tuple[str, ...]:
    """The dimensions that an expression, or a tuple of them, mentions, in order."""
    if isinstance(item, Dim):
        return (item.name,)
    parts = (item.left, item.right) if isinstance(item, Formula) else item if isinstance(item, tuple) else ()
    return tuple(dict.fromkeys(name for part in parts for name in names_in(part)))


def linear(size: Size | int) -> tuple[str | None, int, int] | None:
    """`(name, scale, offset)` if `size` is `scale * name + offset`, with at most one name in it."""
    if isinstance(size, int):
        return None, 0, size
    if isinstance(size, Dim):
        return size.name, 1, 0
    assert isinstance(size, Formula)
    left, right = linear(size.left), linear(size.right)
    if left is None or right is None:
        return None
    (first, a, b), (second, c, d) = left, right
    apply = _OPERATORS[size.symbol]
    if size.symbol in "+-" and (first == second or None in (first, second)):
        return first or second, apply(a, c), apply(b, d)
    if size.symbol == "*" and None in (first, second):
        return first or second, a * d + b * c, b * d
    return (None, 0, apply(b, d)) if first is None and second is None and d else None
