"""Operations across the elements of tiles: products, transposes, reductions and running sums."""

from __future__ import annotations

from typing import Any

from tilec.ir import E8M0, F32, Arrange, Dot, Reduce, Scan
from tilec.ir.ops import neutral
from tilec.language.arithmetic import apply
from tilec.language.coercion import (
    broadcast_axes,
    dim_of,
    matches,
    need_flag,
    need_tile,
    position,
    replaced,
    stretch,
    widened,
)
from tilec.language.context import Context
from tilec.language.missing import filled
from tilec.language.values import Axes, Part, Tile, describe, show_axes


def transpose(cx: Context, tile: Tile) -> Tile:
    if len(tile.axes) > 2:
        raise cx.error(f"`.T` needs a matrix, not {describe(tile)}", "order its axes with `.permute(...)`")
    if len(tile.value.shape) < 2:
        return Tile(tile.value, tile.axes[::-1])
    return cx.make(Arrange, tile.dtype, tile.axes[::-1], tile.value, (1, 0))


def dot(cx: Context, a: Any, b: Any, precision: Any = "f32") -> Tile:
    a, b = (need_tile(cx, each, "`@`", "multiply by a scalar with `*`") for each in (a, b))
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
    if a.dtype != b.dtype or a.dtype.kind != "float" or a.dtype == E8M0:
        half = min((each.dtype for each in (a, b) if each.dtype.kind == "float"), key=lambda d: d.itemsize, default=F32)
        message = f"`@` takes operands of one float dtype, not {a.dtype} and {b.dtype}"
        raise cx.error(message, f"convert with `.to(tc.{half})`; arithmetic on floats gives f32")
    (inner,), axes = (
        broadcast_axes(cx, [Tile(a.value, a.axes[-1:]), Tile(b.value, b.axes[:1])]),
        (*a.axes[:-1], *b.axes[1:]),
    )
    if len(a.value.shape) == len(b.value.shape) == 2:
        inner = inner if isinstance(inner, Part) else a.axes[1]
        a = filled(cx, stretch(cx, a, (a.axes[0], inner)), 1, 0)
        b = filled(cx, stretch(cx, b, (inner, b.axes[1])), 0, 0)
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


def reduce(cx: Context, kind: str, item: Any, axis: Any = None, keepdim: Any = False) -> Tile:
    if kind != "sum" and isinstance(axis, (Tile, float)):
        raise cx.error(f"tc.{kind} reduces one tile along an axis", f"to compare two values use tc.{kind}imum")
    tile = widened(cx, need_tile(cx, item, f"tc.{kind}"))
    chosen = range(len(tile.axes)) if axis is None else axis if isinstance(axis, (tuple, list)) else [axis]
    for dim in sorted({dim_of(cx, tile.axes, each) for each in chosen}, reverse=True):
        rest = replaced(tile.axes, dim, *[None] * need_flag(cx, keepdim, "keepdim"))
        if tile.axes[dim] is None:
            tile = Tile(tile.value, rest)
        else:
            operand = filled(cx, tile, dim, neutral(kind, tile.dtype))
            tile = cx.make(Reduce, tile.dtype, rest, kind, operand.value, position(tile.axes, dim))
    return tile


def cumsum(cx: Context, tile: Any, axis: Any = None, reverse: Any = False) -> Tile:
    operand = widened(cx, need_tile(cx, tile, "tc.cumsum"))
    if axis is None and len(operand.axes) > 1:
        raise cx.error(f"tc.cumsum of {describe(tile)} needs an axis", "add `axis=0` or `axis=1`")
    need_flag(cx, reverse, "reverse")
    dim = dim_of(cx, operand.axes, 0 if axis is None else axis)
    if operand.axes[dim] is None:
        return operand
    operand = filled(cx, operand, dim, 0)
    return cx.make(Scan, operand.dtype, operand.axes, operand.value, position(operand.axes, dim), reverse)
