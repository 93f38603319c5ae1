"""What each function of the language does. The signatures here are the ones that kernels call."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

from tilec.errors import ArgumentError, CompileError
from tilec.ir import DTYPES, F32, I64, Axis, DType, Empty, Iota, Print, Require, Tensor, Value
from tilec.ir.types import PACKED
from tilec.language import algebra, bits, folds, gradients, indexing, reshaping, sizes, surface, tiling
from tilec.language.arithmetic import FLOAT_FUNCTIONS, apply, truth, where
from tilec.language.coercion import (
    WIDEST,
    as_tile,
    cast,
    fit,
    need_dtype,
    need_integer,
    need_numeric,
    static,
    whole_axis,
)
from tilec.language.context import Context
from tilec.language.lists import consume, iterate, one_shot, sequence, use
from tilec.language.sizes import Size
from tilec.language.values import (
    IntOrFloat,
    IntRange,
    Items,
    Launch,
    LoopTile,
    Ragged,
    SharedTiling,
    TensorRef,
    Tile,
    Tiles,
    axes_of,
    describe,
    is_number,
    kind_of,
)


def _need_shape(cx: Context, shape: Any) -> list[Any]:
    if not isinstance(shape, (tuple, list)):
        raise cx.error(f"a shape is a list, not {describe(shape)}", "put the sizes in brackets: `[m, n]`")
    return list(shape)


def _empty(cx: Context, shape: Any, dtype: Any = F32) -> TensorRef:
    cx.need_host("tc.empty")
    return _allocate(cx, shape, dtype)


def _allocate(cx: Context, shape: Any, dtype: Any, fill: Value | None = None) -> TensorRef:
    extents = tuple(need_integer(cx, size, "the size of a tensor") for size in _need_shape(cx, shape))
    if any(isinstance(size, int) and size < 0 for size in extents):
        raise cx.error("the size of a tensor cannot be negative", "check the shape")
    tensor = Tensor("", need_dtype(cx, dtype), tuple(cast(cx, size, I64).value for size in extents))
    cx.emit(Empty, tensor, fill)
    return TensorRef(tensor, extents)


def _require(cx: Context, condition: Any, message: Any = None) -> None:
    cx.need_host("tc.require")
    if not isinstance(message, str):
        raise cx.error(f"the message must be a string, not {describe(message)}", "join conditions with `and`")
    holds = truth(cx, condition)
    if isinstance(holds, Tile):
        cx.emit(Require, holds.value, message)
    elif not holds:
        raise ArgumentError(f"the kernel requires {message}", cx.location)


def _grid(cx: Context, *axes: Any) -> Launch:
    if not axes:
        raise cx.error("tc.grid needs at least one axis", "for a single iteration write `tc.grid(1)`")
    parts = (
        axis
        if isinstance(axis, (Tiles, IntRange, Ragged))
        else IntRange(0, need_integer(cx, axis, "an axis of a grid"), 1)
        for axis in axes
    )
    return Launch(tuple(parts))


def _tiles(cx: Context, start: Any, stop: Any = None, /, *, size: Any = None) -> Tiles:
    bounds = [
        need_integer(cx, each, "the bound of tc.tiles") for each in ((0, start) if stop is None else (start, stop))
    ]
    fixed = None if size is None else static(cx, size, "the size of a tile")
    if fixed is not None and not 1 <= fixed < 2**30:
        message = f"the size of a tile must be positive and less than 2 ** 30, not {fixed}"
        raise cx.error(message, "leave it out to let the schedule choose")
    return Tiles(bounds[0], bounds[1], SharedTiling(fixed))


def _ragged(cx: Context, offsets: Any, *, size: Any = None) -> Ragged:
    cx.need_host("tc.ragged")
    if type(offsets) is not TensorRef or len(offsets.sizes) != 1 or offsets.tensor.dtype.kind != "int":
        message = f"tc.ragged takes a tensor of integers with one axis, not {describe(offsets)}"
        raise cx.error(message, "pass the offsets of the segments, as `cu_seqlens` holds them")
    return Ragged(offsets, _tiles(cx, 0, size=size).shared)


def _axis(cx: Context, size: Any) -> Axis | None:
    if isinstance(size, Tiles):
        raise cx.error("a tile's axis is one tile of a loop, not the whole tc.tiles(...)", "use the loop's variable")
    return None if size is None else size.axis if isinstance(size, LoopTile) else whole_axis(cx, size)


def _full(cx: Context, shape: Any, value: Any, dtype: Any = F32) -> Tile | TensorRef:
    if not cx.in_grid:
        filler = convert_to(cx, value, dtype) if need_dtype(cx, dtype).kind == "int" else value
        return _allocate(cx, shape, dtype, cast(cx, filler, WIDEST[dtype.kind]).value)
    axes = tuple(_axis(cx, size) for size in _need_shape(cx, shape))
    return fit(cx, value, need_dtype(cx, dtype), axes, "the shape")


def _arange(cx: Context, size: Any) -> Tile:
    cx.need_grid("tc.arange")
    return cx.make(Iota, I64, (whole_axis(cx, size),))


def _range(cx: Context, start: Any, stop: Any = None, step: Any = 1, /) -> IntRange:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if step == 0:
        raise cx.error("the step of a range cannot be zero", "give it a positive or a negative step")
    start, stop, step = (need_integer(cx, each, "the bound of a range") for each in bounds)
    return IntRange(start, stop, step)


def _reversed(cx: Context, items: Any, /) -> Any:
    if isinstance(items, (Tiles, IntRange)):
        return replace(items, reverse=not items.reverse)
    if isinstance(items, Items):
        return one_shot(cx, lambda: (item for item in reversed(items) if use(cx, items)))
    backwards = sequence(cx, items)[::-1]
    return one_shot(cx, lambda: iter(backwards))


def _len(cx: Context, item: Any, /) -> Any:
    if isinstance(item, (tuple, list)):
        return len(item)
    if isinstance(item, Tiles):
        return tiling.count(cx, item)
    if isinstance(item, IntRange):
        return apply(cx, "maximum", tiling.iterations(cx, item), 0)
    if isinstance(item, LoopTile):
        return tiling.length(cx, item)
    if isinstance(item, TensorRef) and item.sizes:
        return item.sizes[0]
    if not axes_of(item):
        raise cx.error(f"{describe(item)} has no length", "len takes a list, a tile, a tensor or a tc.tiles(...)")
    axis = item.axes[0]
    return 1 if axis is None else axis.size or tiling.length(cx, cx.loop_tiles[axis])


def _extreme(name: str) -> Callable[..., Any]:
    def better(cx: Context, first: Any, second: Any) -> Any:
        """Python keeps the first unless the second beats it, which matters if either is NaN."""
        pair = (first, second)
        if any(map(axes_of, pair)) or "float" not in map(kind_of, pair):
            return apply(cx, f"{name}imum", first, second)
        beats = apply(cx, "gt" if name == "max" else "lt", second, first)
        if isinstance(beats, bool):
            return float(second if beats else first)
        return where(cx, beats, cast(cx, second, F32), cast(cx, first, F32))

    def extreme(cx: Context, *items: Any) -> Any:
        if len(items) == 1 and isinstance(items[0], (tuple, list)) and items[0]:
            items = tuple(sequence(cx, items[0]))
        elif len(items) < 2:
            raise cx.error(f"{name} compares two values or more", f"to reduce a tile use tc.{name}")
        return reduce(lambda a, b: better(cx, a, b), items)

    return extreme


def _sum(cx: Context, items: Any, start: Any = None) -> Any:
    if isinstance(items, Tile):
        raise cx.error("sum adds the items of a list", "to reduce a tile use tc.sum")
    terms = ([] if start is None else [start]) + sequence(cx, items)
    if not terms or (start is None and kind_of(terms[0]) == "bool"):
        terms.insert(0, 0)
    return reduce(lambda a, b: apply(cx, "add", a, b), terms)


def _int(cx: Context, value: Any, /) -> Any:
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return int(value)
    return value if isinstance(value, Size) else cast(cx, value, I64)


def _float(cx: Context, value: Any, /) -> Any:
    if not isinstance(value, (str, int, float)):
        return cast(cx, value, F32)
    try:
        return float(value)
    except ValueError:
        raise cx.error(f"{value!r} is not a number", "infinity is tc.inf") from None


def _zip(cx: Context, *lists: Any, strict: Any = False) -> tuple[Any, ...]:
    columns = [sequence(cx, each) for each in lists]
    if strict and len(set(map(len, columns))) > 1:
        raise cx.error("the lists have different lengths", "make them equal, or leave out `strict`")
    return one_shot(cx, lambda: zip(*(iterate(cx, each) for each in lists), strict=False))


def _enumerate(cx: Context, items: Any, start: Any = 0) -> tuple[Any, ...]:
    if isinstance(items, Tiles):
        raise cx.error("tiles cannot be enumerated", "a tile's number is its `.id`")
    consume(cx, items)
    first = static(cx, start, "the start of enumerate")
    return one_shot(cx, lambda: enumerate(iterate(cx, items), first))


def _print(cx: Context, *items: Any) -> None:
    cx.need_grid("print")
    parts = []
    for item in items:
        if isinstance(item, LoopTile):
            item = tiling.index(cx, item)
        elif isinstance(item, IntOrFloat) and item.is_float:
            item = item.real
        plain = item is None or isinstance(item, (str, int, float, DType))
        parts.append(
            as_tile(cx, item).value if isinstance(item, (Tile, Size)) else str(item) if plain else describe(item)
        )
    cx.emit(Print, tuple(parts))


def _with_location(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that Python modules call as well, and whose errors therefore have no place."""

    def call(cx: Context, *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except CompileError as error:
            raise cx.error(error.message, error.hint) from None
        except TypeError as error:
            raise cx.error(f"tc.{error}", "see the language reference") from None

    return call


def _unary(function: str) -> Callable[..., Any]:
    return lambda cx, x: apply(cx, function, x)


def _reduction(kind: str) -> Callable[..., Any]:
    return lambda cx, tile, axis=None, keepdim=False: algebra.reduce(cx, kind, tile, axis, keepdim)


def convert_to(cx: Context, item: Any, dtype: Any) -> Tile:
    need_numeric(cx, item)
    if is_number(item) and kind_of(item) == "float" and need_dtype(cx, dtype).kind == "int":
        item = _int(cx, item)
    return cast(cx, item, need_dtype(cx, dtype))


IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in (*FLOAT_FUNCTIONS, "abs")},
    **{kind: _reduction(kind) for kind in ("sum", "max", "min")},
    "maximum": lambda cx, a, b: apply(cx, "maximum", a, b),
    "minimum": lambda cx, a, b: apply(cx, "minimum", a, b),
    "atomic_add": lambda cx, elements, /, value: indexing.atomic(cx, "add", elements, value),
    "atomic_max": lambda cx, elements, /, value: indexing.atomic(cx, "max", elements, value),
    "atomic_min": lambda cx, elements, /, value: indexing.atomic(cx, "min", elements, value),
    "where": where,
    "detach": lambda cx, x: gradients.detach(cx, x),
    "dot": algebra.dot,
    "cumsum": algebra.cumsum,
    "scan": folds.scan,
    "reduce": folds.reduce,
    "argmax": lambda cx, x, axis=None, keepdim=False: folds.arg_extreme(cx, "max", x, axis, keepdim),
    "argmin": lambda cx, x, axis=None, keepdim=False: folds.arg_extreme(cx, "min", x, axis, keepdim),
    "topk": folds.topk,
    "cat": reshaping.cat,
    "stack": reshaping.stack,
    "bitcast": bits.bitcast,
    "rand": bits.rand,
    "arange": _arange,
    "zeros": lambda cx, shape, dtype=F32: _full(cx, shape, 0, dtype),
    "full": _full,
    "empty": _empty,
    "require": _require,
    "grid": _grid,
    "tiles": _tiles,
    "ragged": _ragged,
    "dims": _with_location(sizes.dims),
    "draw": _with_location(surface.draw),
    "python.abs": _unary("abs"),
    "python.bool": truth,
    "python.enumerate": _enumerate,
    "python.float": _float,
    "python.int": _int,
    "python.len": _len,
    "python.list": lambda cx, items=(): cx.new_list(sequence(cx, items)),
    "python.max": _extreme("max"),
    "python.min": _extreme("min"),
    "python.print": _print,
    "python.range": _range,
    "python.reversed": _reversed,
    "python.sum": _sum,
    "python.tuple": lambda cx, items=(): tuple(sequence(cx, items)),
    "python.zip": _zip,
}

# What `tc.` reaches. A `.tile` file gets at nothing else of the package.
PACKAGE: dict[str, Any] = {
    **{name: surface.Builtin(name) for name in (*IMPLEMENTATIONS, "kernel", "example", "gradient") if "." not in name},
    **{name: getattr(surface, name) for name in ("Tensor", "Const", "inf")},
    **{dtype.name: dtype for dtype in (*DTYPES, *PACKED) if dtype.kind != "bool"},
}
