"""Brings values to the dtype and the axes that an operation needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilec.errors import ArgumentError, CompileError
from tilec.ir import BOOL, F32, I8, I32, I64, U8, Arrange, Axis, Const, DType, Map, Value, Window
from tilec.ir.types import PACKED
from tilec.language import limits
from tilec.language.context import Context
from tilec.language.sizes import Dim, Formula, Size, evaluate, names_in
from tilec.language.values import (
    DTYPE_NAMES,
    Axes,
    IntOrFloat,
    LoopTile,
    Part,
    TensorRef,
    Tile,
    axes_of,
    describe,
    is_integer_scalar,
    is_numeric,
    kind_of,
    show_axes,
)

WIDEST = {"bool": BOOL, "int": I64, "float": F32}
SIZE_FUNCTIONS = {"+": "add", "-": "sub", "*": "mul", "//": "floordiv", "%": "mod"}


def need_numeric(cx: Context, item: Any) -> None:
    if isinstance(item, int) and item.bit_length() >= limits.CONSTANT_BITS:
        raise cx.error(f"this constant is too large: it is {describe(item)}", "infinity is tc.inf")
    if is_numeric(item):
        return
    hint = "use a tile, a scalar or a number here"
    if isinstance(item, TensorRef):
        hint = f"load a tile of it by indexing: `{item.tensor.name}[...]`"
    elif isinstance(item, LoopTile):
        hint = "its positions are `.index`, and its first position is `.start`"
    elif item is None:
        hint = "guard an optional argument with `if ... is not None:`, and end a helper with `return`"
    raise cx.error(f"{describe(item)} cannot be computed with", hint)


def need_integer(cx: Context, item: Any, what: str) -> Any:
    if isinstance(item, int) and not -(2**63) <= item < 2**63:
        raise cx.error(f"{what} must fit in 64 bits, but it is {describe(item)}", "use a smaller integer")
    if not is_integer_scalar(item):
        hint = "divide integers with `//`, or convert with int(...)"
        if isinstance(item, LoopTile):
            hint = "use its `.start`, `.stop` or `.id`"
        raise cx.error(f"{what} must be an integer, not {describe(item)}", hint)
    return item


def static(cx: Context, item: Any, what: str) -> int:
    """An integer that is needed at compile time. The program is specialised on the dimensions in it."""
    if isinstance(need_integer(cx, item, what), Tile):
        raise cx.error(
            f"{what} must be known at compile time, but this is {describe(item)}",
            "use a number, a tc.Const parameter or a dimension",
        )
    for name in names_in(item):
        _dimension(cx, name)
        cx.whole.add(name)
    try:
        return int(evaluate(item, cx.sizes))
    except ZeroDivisionError:
        raise ArgumentError(f"`{item}` divides by zero", cx.location) from None


def _dimension(cx: Context, name: str) -> Value:
    if name not in cx.dimensions:
        raise cx.error(
            f"the dimension `{name}` has no size here, as no tensor argument that is present has it",
            "name it in a parameter's tc.Tensor[...], or pass it as an `int` parameter",
        )
    return cx.dimensions[name]


def _computed(cx: Context, size: Size) -> Tile:
    if isinstance(size, Dim):
        return Tile.of(_dimension(cx, size.name))
    assert isinstance(size, Formula)
    for region in cx.regions:
        if size in region.sizes:
            return Tile.of(region.sizes[size])
    operands = tuple(cast(cx, side, I64).value for side in (size.left, size.right))
    tile = cx.make(Map, I64, (), SIZE_FUNCTIONS[size.symbol], operands)
    cx.regions[-1].sizes[size], cx.formulas[tile.value] = tile.value, size
    return tile


def _constant(cx: Context, number: float, dtype: DType) -> Tile:
    if dtype.kind == "int" and not dtype.least <= number < dtype.greatest + 1:
        raise cx.error(f"{number} does not fit in {dtype}", "use a float, or a smaller integer")
    return cx.make(Const, dtype, (), {"bool": bool, "int": int, "float": float}[dtype.kind](number))


def cast(cx: Context, item: Any, dtype: DType) -> Tile:
    need_numeric(cx, item)
    if isinstance(item, (int, float)):
        return _constant(cx, item, dtype)
    if isinstance(item, IntOrFloat):
        item = item.integer if dtype.kind == "int" else item.real
    tile = _computed(cx, item) if isinstance(item, Size) else item
    kinds = {each.kind for each in (tile.dtype, dtype)}
    if kinds == {"int", "float"} and {I8, U8} & {tile.dtype, dtype}:  # so that every backend wraps alike
        tile = cast(cx, tile, I32)
    return tile if tile.dtype == dtype else cx.make(Map, dtype, tile.axes, "cast", (tile.value,))


def as_tile(cx: Context, item: Any) -> Tile:
    return item if isinstance(item, Tile) else cast(cx, item, WIDEST[kind_of(item)])


def may_be_float(item: Any) -> bool:
    return isinstance(item, IntOrFloat) and item.is_float is not None


def warn_of_fraction(cx: Context, item: Any) -> None:
    """For the operations that take only the integer of an `IntOrFloat`."""
    if may_be_float(item):
        message = "this takes a result of `2 ** n` as an integer, which drops the fraction if n is negative"
        cx.warn(message, "write `2.0 ** n` for a float, or `1 << n` for an integer")


def rearranged(function: Callable[[Tile], Tile], tile: Tile) -> Tile:
    """Applies a function that only moves elements."""
    if not isinstance(tile, IntOrFloat):
        return function(tile)
    integer = function(tile.integer)
    return IntOrFloat(integer.value, integer.axes, function(tile.real), tile.is_float and function(tile.is_float))


def either_of(cx: Context, choose: Callable[[Any, Any], Tile], first: Any, second: Any) -> Tile:
    """Applies a function that takes each element from one of two values."""
    pair = (first, second)
    if "float" in map(kind_of, pair) or not any(map(may_be_float, pair)):
        return choose(first, second)
    integer = choose(*(each.integer if isinstance(each, IntOrFloat) else each for each in pair))
    # The float 0.0 stands in for an integer, whose float is its own conversion.
    real = choose(*(each.real if may_be_float(each) else 0.0 for each in pair))
    is_float = choose(*(each.is_float if may_be_float(each) else False for each in pair))
    return int_or_float(cx, integer, real, is_float)


def int_or_float(cx: Context, integer: Tile, real: Tile, is_float: Tile) -> IntOrFloat:
    """The number that is `real` where `is_float` holds, and `integer` elsewhere."""
    axes = integer.axes
    real, is_float = stretch(cx, real, axes), stretch(cx, is_float, axes)

    def select(dtype: DType) -> Tile:
        operands = (is_float, cast(cx, real, dtype), cast(cx, integer, dtype))
        return cx.make(Map, dtype, axes, "where", tuple(each.value for each in operands))

    return IntOrFloat(select(I64).value, axes, select(F32), is_float)


def common_dtype(items: Sequence[Any]) -> DType:
    """For values that are chosen between, not computed with: a short float stays one if nothing is rounded."""
    dtypes = {item.dtype for item in items if isinstance(item, Tile)}
    if len(dtypes) == 1 and all(isinstance(item, Tile) or _is_exact(item, *dtypes) for item in items):
        return dtypes.pop()
    kinds = {kind_of(item) for item in items}
    return F32 if "float" in kinds else I64 if "int" in kinds else BOOL


def _is_exact(number: Any, dtype: DType) -> bool:
    if not dtype.is_short_float or isinstance(number, Size):
        return False
    from tilec.ir.functions import fit as rounded  # it brings in torch, which `import tilec` does not

    if isinstance(number, int) and number.bit_length() >= limits.CONSTANT_BITS:
        return False
    return math.isnan(number) or rounded(number, dtype) == number


def anonymous_axis(size: int) -> Axis:
    return Axis(str(size), size)


def is_anonymous(axis: Axis) -> bool:
    return axis.name.isdigit() or isinstance(axis, Part)


def whole_axis(cx: Context, size: Any) -> Axis:
    """A dimension gives its name to the axis. Any other size gives an axis that matches all of its length."""
    length = static(cx, size, "the length of an axis that is taken whole")
    if length < 1:
        kind = ArgumentError if isinstance(size, Size) else CompileError
        message = f"an axis that is taken whole cannot be empty, but `{size}` is {length}"
        raise kind(message, cx.location, "tile it with tc.tiles(...), which may be empty")
    return Axis(size.name, length) if isinstance(size, Dim) else anonymous_axis(length)


def matches(first: Axis | None, second: Axis | None) -> bool:
    if first is None or second is None or first == second:
        return first == second
    if isinstance(first, Part) and isinstance(second, Part):
        return (first.loop, first.size, first.step, first.split) == (
            second.loop,
            second.size,
            second.step,
            second.split,
        )
    return first.size == second.size and (is_anonymous(first) or is_anonymous(second))


def _prevailing(first: Axis | None, second: Axis | None) -> Axis | None:
    """Of two axes that match, the one that a result has: that which lacks more elements, or else that with a name."""
    if parts := [axis for axis in (first, second) if isinstance(axis, Part)]:
        return max(parts, key=lambda part: part.first)
    return first if first and not (second and is_anonymous(first)) else second


def _padded(axes: Axes, rank: int) -> Axes:
    return (None,) * (rank - len(axes)) + axes


def joined_axes(first: Axes, second: Axes) -> Axes | None:
    rank = max(len(first), len(second))
    pairs = list(zip(_padded(first, rank), _padded(second, rank), strict=True))
    if any(a and b and not matches(a, b) for a, b in pairs):
        return None
    return tuple(_prevailing(a, b) for a, b in pairs)


def _mismatch_hint(first: Axes, second: Axes) -> str:
    short, long = sorted((first, second), key=len)
    if len(short) == 2 and joined_axes(short[::-1], long):
        return "transpose one of them with `.T`"
    if len(short) == 1 and len(long) == 2 and matches(short[0], long[0]):
        return "axes line up from the right; index the vector with `[:, None]` to stretch it along the rows"
    return "axes match by position and must come from the same loop or dimension; only `None` axes stretch"


def broadcast_axes(cx: Context, items: Sequence[Any]) -> Axes:
    axes: Axes = ()
    for item in items:
        joined = joined_axes(axes, axes_of(item))
        if joined is None:
            message = f"the axes {show_axes(axes)} and {show_axes(axes_of(item))} do not match"
            raise cx.error(message, _mismatch_hint(axes, axes_of(item)))
        axes = joined
    return axes


def position(axes: Axes, dim: int) -> int:
    """Where axis `dim` is in the IR's value, which has no axes of length one."""
    return sum(axis is not None for axis in axes[:dim])


def replaced(axes: Axes, dim: int, *new: Axis | None) -> Axes:
    return (*axes[:dim], *new, *axes[dim + 1 :])


def stretch(cx: Context, tile: Tile, axes: Axes) -> Tile:
    """`tile`, relabelled and broadcast to `axes`, which it is known to fit."""
    tile = Tile(tile.value, _padded(tile.axes, len(axes)))
    for dim, (own, wanted) in enumerate(zip(tile.axes, axes, strict=True)):
        if isinstance(own, Part) and _prevailing(wanted, own) != wanted:
            message = f"the axis `{own}` may lack elements, so it cannot stand for `{wanted}`"
            raise cx.error(message, "reduce it first, or reshape the tile back to its loop's axis")
        if own and own != wanted:
            relabelled = replaced(tile.axes, dim, wanted)
            tile = cx.make(Window, tile.dtype, relabelled, tile.value, position(tile.axes, dim), 0)
    if tile.axes == axes:
        return tile
    dims = tuple(position(axes, dim) for dim, own in enumerate(tile.axes) if own)
    return cx.make(Arrange, tile.dtype, axes, tile.value, dims)


def fit(cx: Context, item: Any, dtype: DType, axes: Axes, what: str) -> Tile:
    """`item` as exactly this type, for a store or a fill."""
    tile = cast(cx, item, dtype)
    own = tile.axes
    while len(own) > len(axes) and own[0] is None:
        own = own[1:]
    from_the_right = zip(own[::-1], axes[::-1], strict=False)
    if len(own) > len(axes) or any(a and not matches(a, b) for a, b in from_the_right):
        hint = _mismatch_hint(own, axes)
        if len(tile.value.shape) > position(axes, len(axes)):
            hint = "reduce the extra axes first, with tc.sum, tc.max or tc.min"
        raise cx.error(f"a tile {show_axes(tile.axes)} does not fit {what} {show_axes(axes)}", hint)
    return stretch(cx, Tile(tile.value, own), axes)


def need_tile(cx: Context, item: Any, what: str, hint: str = "load a tile by indexing with a loop tile or `:`") -> Tile:
    need_numeric(cx, item)
    if not isinstance(item, Tile) or not item.axes:
        raise cx.error(f"{what} needs a tile, not {describe(item)}", hint)
    return item


def dim_of(cx: Context, axes: Axes, axis: Any) -> int:
    if type(axis) is not int or not -len(axes) <= axis < len(axes):
        raise cx.error(
            f"a tile {show_axes(axes)} has no axis {axis if isinstance(axis, int) else describe(axis)}",
            f"`axis` is a number from {-len(axes)} to {len(axes) - 1}; an index that is a scalar leaves no axis",
        )
    return axis % len(axes)


def widened(cx: Context, tile: Tile) -> Tile:
    warn_of_fraction(cx, tile)
    return cast(cx, tile, F32 if tile.dtype.kind == "float" else I64)


def need_flag(cx: Context, item: Any, name: str) -> bool:
    if not isinstance(item, bool):
        raise cx.error(f"`{name}` must be True or False, not {describe(item)}", "make it a tc.Const")
    return item


def need_dtype(cx: Context, dtype: Any) -> DType:
    if not isinstance(dtype, DType):
        raise cx.error(f"expected a dtype, not {describe(dtype)}", f"use {DTYPE_NAMES} or a tensor's `.dtype`")
    if dtype in PACKED:
        raise cx.error(f"no tile or tensor is of {dtype}", f"see a tensor of integers as `w.view(tc.{dtype})`")
    return dtype
