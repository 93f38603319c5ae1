"""Operations across the elements of tiles: products, transposes, reductions, scans and joins."""

from __future__ import annotations

from typing import Any

from tilec.ir import F32, I64, Arrange, Dot, Iota, Reduce, Scan, Window
from tilec.language.arithmetic import apply, where
from tilec.language.coercion import (
    anonymous_axis,
    broadcast_axes,
    cast,
    common_dtype,
    matches,
    need_numeric,
    position,
    replaced,
    stretch,
    warn_of_fraction,
)
from tilec.language.context import Context
from tilec.language.values import Axes, Tile, describe, show_axes


def _need_tile(
    cx: Context, item: Any, what: str, hint: str = "load a tile by indexing with a loop tile or `:`"
) -> Tile:
    need_numeric(cx, item)
    if not isinstance(item, Tile) or not item.axes:
        raise cx.error(f"{what} needs a tile, not {describe(item)}", hint)
    return item


def _dim(cx: Context, axes: Axes, axis: Any) -> int:
    if type(axis) is not int or not -len(axes) <= axis < len(axes):
        raise cx.error(
            f"a tile {show_axes(axes)} has no axis {axis if isinstance(axis, int) else describe(axis)}",
            f"`axis` is a number from {-len(axes)} to {len(axes) - 1}; an index that is a scalar leaves no axis",
        )
    return axis % len(axes)


def _widened(cx: Context, tile: Tile) -> Tile:
    warn_of_fraction(cx, tile)
    return cast(cx, tile, F32 if tile.dtype.kind == "float" else I64)


def transpose(cx: Context, tile: Tile) -> Tile:
    if len(tile.axes) > 2:
        raise cx.error(f"`.T` needs a matrix, not {describe(tile)}", "index the other axes with scalars")
    if len(tile.value.shape) < 2:
        return Tile(tile.value, tile.axes[::-1])
    return cx.make(Arrange, tile.dtype, tile.axes[::-1], tile.value, (1, 0))


def dot(cx: Context, a: Any, b: Any, precision: Any = "f32") -> Tile:
    a, b = (_need_tile(cx, each, "`@`", "multiply by a scalar with `*`") for each in (a, b))
    if precision not in ("f32", "tf32"):
        raise cx.error(f"there is no precision {precision!r}", 'use "tf32", or leave it out for true f32')
    if len(a.axes) > 2 or len(b.axes) > 2:
        message = f"`@` takes matrices and vectors, not {show_axes(a.axes)} @ {show_axes(b.axes)}"
        raise cx.error(message, "loop over the batch axis, and index it with a scalar")
    if not matches(a.axes[-1], b.axes[0]):
        message = (
            f"cannot multiply {show_axes(a.axes)} @ {show_axes(b.axes)}: "
            f"the inner axes `{a.axes[-1]}` and `{b.axes[0]}` differ"
        )
        raise cx.error(message, _transpose_hint(a.axes, b.axes))
    if a.dtype != b.dtype or a.dtype.kind != "float":
        half = min((each.dtype for each in (a, b) if each.dtype.kind == "float"), key=lambda d: d.itemsize, default=F32)
        message = f"`@` takes operands of one float dtype, not {a.dtype} and {b.dtype}"
        raise cx.error(message, f"convert with `.to(tc.{half})`; arithmetic on floats gives f32")
    inner, axes = a.axes[-1], (*a.axes[:-1], *b.axes[1:])
    if len(a.value.shape) == len(b.value.shape) == 2:
        b = stretch(cx, b, (inner, b.axes[1]))
        return cx.make(Dot, F32, axes, a.value, b.value, None, precision == "tf32" and a.dtype == F32)
    products = apply(cx, "mul", Tile(a.value, a.axes + (None,) * (len(b.axes) - 1)), b)
    return reduce(cx, "sum", products, len(a.axes) - 1)


def _transpose_hint(left: Axes, right: Axes) -> str:
    if matches(left[-1], right[-1]):
        return "transpose the right operand with `.T`"
    if matches(left[0], right[0]):
        return "transpose the left operand with `.T`"
    if matches(left[0], right[-1]):
        return "swap the operands, or transpose both with `.T`"
    return "index both operands' inner axis with the same loop tile, or give both the same dimension"


def reduce(cx: Context, kind: str, item: Any, axis: Any = None) -> Tile:
    if kind != "sum" and isinstance(axis, (Tile, float)):
        raise cx.error(f"tc.{kind} reduces one tile along an axis", f"to compare two values use tc.{kind}imum")
    tile = _widened(cx, _need_tile(cx, item, f"tc.{kind}"))
    chosen = range(len(tile.axes)) if axis is None else axis if isinstance(axis, (tuple, list)) else [axis]
    for dim in sorted({_dim(cx, tile.axes, each) for each in chosen}, reverse=True):
        rest = replaced(tile.axes, dim)
        if tile.axes[dim] is None:
            tile = Tile(tile.value, rest)
        else:
            tile = cx.make(Reduce, tile.dtype, rest, kind, tile.value, position(tile.axes, dim))
    return tile


def cumsum(cx: Context, tile: Any, axis: Any = None, reverse: Any = False) -> Tile:
    operand = _widened(cx, _need_tile(cx, tile, "tc.cumsum"))
    if axis is None and len(operand.axes) > 1:
        raise cx.error(f"tc.cumsum of {describe(tile)} needs an axis", "add `axis=0` or `axis=1`")
    if not isinstance(reverse, bool):
        raise cx.error(f"`reverse` must be True or False, not {describe(reverse)}", "make it a tc.Const")
    dim = _dim(cx, operand.axes, 0 if axis is None else axis)
    if operand.axes[dim] is None:
        return operand
    return cx.make(Scan, operand.dtype, operand.axes, operand.value, position(operand.axes, dim), reverse)


def cat(cx: Context, tiles: Any, axis: Any = 0) -> Tile:
    if not isinstance(tiles, (tuple, list)) or not tiles:
        raise cx.error(f"tc.cat takes a list of tiles, not {describe(tiles)}", "write `tc.cat([a, b], axis=1)`")
    parts = [_need_tile(cx, each, "tc.cat") for each in tiles]
    if len({len(part.axes) for part in parts}) > 1:
        shapes = " and ".join(show_axes(part.axes) for part in parts)
        raise cx.error(f"tc.cat cannot join {shapes}, whose ranks differ", "add an axis with `None`")
    dim = _dim(cx, parts[0].axes, axis)
    broadcast_axes(cx, [Tile(part.value, replaced(part.axes, dim, None)) for part in parts])
    lengths = [(own.size or 0) if (own := part.axes[dim]) else 1 for part in parts]
    if not all(lengths):
        message = f"tc.cat cannot join along the tiled axis `{parts[lengths.index(0)].axes[dim]}`"
        raise cx.error(message, "join along an axis that is taken whole, or store each part by itself")
    if len(parts) == 1:
        return parts[0]
    joined, dtype = anonymous_axis(sum(lengths)), common_dtype(parts)
    positions = cx.make(Iota, I64, replaced((None,) * len(parts[0].axes), dim, joined))
    result, start = None, 0
    for part, length in zip(parts, lengths, strict=True):
        if dtype.kind == "int":
            warn_of_fraction(cx, part)
        part = cast(cx, part, dtype)
        if part.axes[dim]:
            part = cx.make(
                Window, dtype, replaced(part.axes, dim, joined), part.value, position(part.axes, dim), -start
            )
        result = part if result is None else where(cx, apply(cx, "lt", positions, start), result, part)
        start += length
    assert result
    return result
