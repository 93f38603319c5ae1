"""Operations across the elements of tiles: products, transposes, reductions and running sums."""

from __future__ import annotations

from typing import Any

from tilec.ir import F32, Arrange, Dot, Reduce, Scan
from tilec.ir.ops import neutral
from tilec.ir.types import PRODUCTS
from tilec.language.arithmetic import apply
from tilec.language.coercion import (
    broadcast_axes,
    dim_of,
    joined_axes,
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
    if isinstance(precision, Tile):
        raise cx.error("tc.dot takes no accumulator", "write `acc += a @ b`")
    if precision not in ("f32", "tf32"):
        raise cx.error(f"there is no precision {precision!r}", 'use "tf32", or leave it out for true f32')
    left, right = a.axes[-2:], b.axes[-2:]
    if not matches(left[-1], right[0]):
        message = (
            f"cannot multiply {show_axes(a.axes)} @ {show_axes(b.axes)}: "
            f"the inner axes `{left[-1]}` and `{right[0]}` differ"
        )
        raise cx.error(message, _transpose_hint(left, right))
    if a.dtype != b.dtype or a.dtype not in PRODUCTS:
        floats = (each.dtype for each in (a, b) if each.dtype.kind == "float" and each.dtype in PRODUCTS)
        shortest = min(floats, key=lambda dtype: dtype.itemsize, default=F32)
        message = f"`@` takes operands of one float dtype, or of i8, not {a.dtype} and {b.dtype}"
        raise cx.error(message, f"convert with `.to(tc.{shortest})`; arithmetic on floats gives f32")
    batch = broadcast_axes(cx, [Tile(each.value, each.axes[:-2]) for each in (a, b)])
    if len(left) == len(right) == 2 and all((*left, *right)):
        inner = (joined_axes(left[1:], right[:1]) or left)[-1] if isinstance(right[0], Part) else left[1]
        a = filled(cx, stretch(cx, a, (*batch, left[0], inner)), len(batch) + 1, 0)
        b = filled(cx, stretch(cx, b, (*batch, inner, right[1])), len(batch), 0)
        tf32 = precision == "tf32" and a.dtype == F32
        return cx.make(Dot, PRODUCTS[a.dtype], (*batch, left[0], right[1]), a.value, b.value, None, tf32)
    if len(right) == 1:
        return reduce(cx, "sum", apply(cx, "mul", a, b), -1)
    spaced = (*b.axes[:-2], None, *right) if len(left) == 2 else b.axes
    return reduce(cx, "sum", apply(cx, "mul", Tile(a.value, (*a.axes, None)), Tile(b.value, spaced)), -2)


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
