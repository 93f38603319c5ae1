"""Scans and reductions by a combiner, and the positions of extremes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tilec.ir import I64, Block, Combiner, Const, DType, Fold, If, Map, Value
from tilec.ir.ops import neutral
from tilec.ir.walk import definitions, free_values
from tilec.language import algebra, reshaping
from tilec.language.arithmetic import apply, where
from tilec.language.coercion import (
    WIDEST,
    broadcast_axes,
    cast,
    dim_of,
    need_flag,
    need_tile,
    position,
    replaced,
    static,
    stretch,
    whole_axis,
    widened,
)
from tilec.language.context import Context
from tilec.language.missing import filled, is_real, length_of, positions
from tilec.language.values import Tile, axes_of, describe, is_number, is_numeric, kind_of

Call = Callable[[list[Any]], Any]  # of the combining helper

_NOWHERE = 2**30  # a position beyond every tile
_KINDS = {"add": "sum", "maximum": "max", "minimum": "min"}


def scan(cx: Context, combine: Call, x: Any, axis: Any, identity: Any, reverse: Any = False) -> Any:
    return _fold(cx, combine, x, axis, identity, running=True, reverse=need_flag(cx, reverse, "reverse"))


def reduce(cx: Context, combine: Call, x: Any, axis: Any, identity: Any, keepdim: Any = False) -> Any:
    return _fold(cx, combine, x, axis, identity, keepdim=need_flag(cx, keepdim, "keepdim"))


def _fold(
    cx: Context,
    combine: Call,
    x: Any,
    axis: Any,
    identity: Any,
    running: bool = False,
    reverse: bool = False,
    keepdim: bool = False,
) -> Any:
    several, name = isinstance(x, (tuple, list)), "tc.scan" if running else "tc.reduce"
    tiles = [need_tile(cx, each, name) for each in (x if several and x else [x])]
    axes = broadcast_axes(cx, tiles)
    dim, dtypes = dim_of(cx, axes, axis), [WIDEST[tile.dtype.kind] for tile in tiles]
    combiner = _combiner(cx, combine, dtypes, _identity(cx, identity, dtypes, several), several)
    tiles = [stretch(cx, cast(cx, tile, dtype), axes) for tile, dtype in zip(tiles, dtypes, strict=True)]
    kind = None if several else _known_kind(combiner)
    if kind and not running:
        return algebra.reduce(cx, kind, tiles[0], dim, keepdim)
    if kind == "sum":
        return algebra.cumsum(cx, tiles[0], dim, reverse)
    left = axes if running else replaced(axes, dim, *[None] * keepdim)
    values = tuple(filled(cx, tile, dim, fill).value for tile, fill in zip(tiles, combiner.identity, strict=True))
    if axes[dim]:
        operands, values = values, tuple(Value(dtype, tuple(filter(None, left))) for dtype in dtypes)
        cx.emit(Fold, values, operands, combiner, position(axes, dim), running, reverse)
    results = tuple(Tile(value, left) for value in values)
    return results if several else results[0]


def _known_kind(combiner: Combiner) -> str | None:
    """A plain sum or extreme becomes the IR's own, which commutes and which the passes can reason about."""
    match combiner.steps:
        case [Map() as op] if set(op.operands) == set(combiner.parameters) and combiner.yields == (op.result,):
            return _KINDS.get(op.function)
    return None


def _identity(cx: Context, identity: Any, dtypes: list[DType], several: bool) -> tuple[Any, ...]:
    numbers = identity if several and isinstance(identity, (tuple, list)) else [identity]
    if len(numbers) != len(dtypes) or not all(map(is_number, numbers)):
        wanted = f"{len(dtypes)} constants" if several else "a constant"
        raise cx.error(f"the identity must be {wanted}, not {describe(identity)}", "give one number for each tile")
    for number, dtype in zip(numbers, dtypes, strict=True):
        if isinstance(number, float) and dtype.kind != "float":
            raise cx.error(
                f"the identity of a tile of {dtype} cannot be {number}", "convert the tile with `.to(tc.f32)`"
            )
        cast(cx, number, dtype)  # which refuses an integer that is too large
    return tuple({"bool": bool, "int": int, "float": float}[dtype.kind](n) for n, dtype in zip(numbers, dtypes))


def _combiner(cx: Context, combine: Call, dtypes: list[DType], identity: tuple[Any, ...], several: bool) -> Combiner:
    """Checks the helper once, on scalars."""
    sides = [tuple(Tile.of(Value(dtype, (), name)) for dtype in dtypes) for name in ("earlier", "later")]
    with cx.region() as region:
        returned = combine([side if several else side[0] for side in sides])
        parts = returned if several and isinstance(returned, (tuple, list)) else [returned]
        if len(parts) != len(dtypes) or not all(is_numeric(part) and not axes_of(part) for part in parts):
            wanted = f"{len(dtypes)} scalars" if several else "a scalar"
            raise cx.error(f"the combiner must return {wanted}, not {describe(returned)}", "return what it is given")
        for part, dtype in zip(parts, dtypes, strict=True):
            if dtype.kind not in ("float", kind_of(part)):
                raise cx.error(f"the combiner is given {dtype} and returns {describe(part)}", "convert the tile first")
        yields = tuple(cast(cx, part, dtype).value for part, dtype in zip(parts, dtypes, strict=True))
    parameters, steps = tuple(tile.value for side in sides for tile in side), tuple(_steps(cx, tuple(region.ops)))
    outer = [value for value in (*free_values(steps), *yields) if value not in (*parameters, *definitions(steps))]
    if outer or region.changes:
        what = f"`{outer[0].name}`" if outer and outer[0].name else "a variable from outside"
        message = f"a combiner may use only its arguments and constants, and this one uses {what}"
        raise cx.error(message, "apply it to the tiles beforehand, or fold it along as one more of them")
    return Combiner(parameters, steps, yields, identity)


def _steps(cx: Context, block: Block) -> Iterator[Const | Map]:
    """Both arms of a branch are computed, and one is selected."""
    for op in block:
        if isinstance(op, If):
            yield from _steps(cx, op.then + op.otherwise)
            for result, *either in zip(op.results, op.then_yields, op.otherwise_yields, strict=True):
                yield Map(result, "where", (op.condition, *either), location=op.location)
        elif isinstance(op, (Const, Map)):
            yield op
        else:
            message = f"a combiner can only do arithmetic on scalars, and line {op.location.line} does more"
            raise cx.error(message, "load, loop and make tiles outside it")


def arg_extreme(cx: Context, kind: str, x: Any, axis: Any = None, keepdim: Any = False) -> Tile:
    tile = widened(cx, need_tile(cx, x, f"tc.arg{kind}"))
    if axis is None and len(tile.axes) > 1:
        raise cx.error(f"tc.arg{kind} of {describe(tile)} needs an axis", "add `axis=0` or `axis=1`")
    dim = dim_of(cx, tile.axes, axis or 0)
    first = _first_extreme(cx, kind, tile, dim, is_real(cx, tile.axes, dim))
    return first if need_flag(cx, keepdim, "keepdim") else Tile(first.value, replaced(first.axes, dim))


def _first_extreme(cx: Context, kind: str, tile: Tile, dim: int, allowed: Any) -> Tile:
    """Among the `allowed` elements, or `_NOWHERE`. Two plain reductions cost less than one of pairs."""
    rivals = tile if allowed is True else where(cx, allowed, tile, neutral(kind, tile.dtype))
    wins = apply(cx, "eq", tile, algebra.reduce(cx, kind, rivals, dim, keepdim=True))
    if tile.dtype.kind == "float":
        wins = apply(cx, "or", wins, apply(cx, "ne", tile, tile))
    wins = wins if allowed is True else apply(cx, "and", wins, allowed)
    return algebra.reduce(cx, "min", where(cx, wins, positions(cx, tile.axes, dim), _NOWHERE), dim, keepdim=True)


def topk(cx: Context, x: Any, k: Any, axis: Any = -1) -> tuple[Tile, Tile]:
    """Takes the greatest that is left, `k` times. A short tile runs out, and then gives zero at position -1."""
    tile = widened(cx, need_tile(cx, x, "tc.topk"))
    dim, count = dim_of(cx, tile.axes, axis), static(cx, k, "the `k` of tc.topk")
    length = length_of(tile.axes[dim])
    if count < 1 or (length and count > length):
        raise cx.error(f"tc.topk cannot take {count} along axis {dim} of {describe(tile)}", "take from 1 to its length")
    cx.expand(count)
    left, numbers, values, places = is_real(cx, tile.axes, dim), positions(cx, tile.axes, dim), [], []
    for _ in range(count):
        first = _first_extreme(cx, "max", tile, dim, left)
        taken = apply(cx, "eq", numbers, first)
        # Selected again, so that a gradient goes to this element alone, and not to its equals.
        values.append(algebra.reduce(cx, "sum", where(cx, taken, tile, 0), dim))
        place = cast(cx, where(cx, apply(cx, "lt", first, _NOWHERE), first, -1), I64)
        places.append(Tile(place.value, replaced(place.axes, dim)))
        left = apply(cx, "not", taken) if left is True else apply(cx, "and", left, apply(cx, "not", taken))
    chosen = whole_axis(cx, k)
    stacked = (reshaping.window(cx, reshaping.stack(cx, each, dim), dim, chosen) for each in (values, places))
    return next(stacked), next(stacked)
