"""Keeps the elements that a short loop tile lacks out of the results, once it has been sliced or reshaped.

Its axes are then `Part`s, which the IR takes for whole ones. So whatever combines or stores their elements first
works out where each lay in the loop tile:

    groups = x[t].reshape([4, 16])        element [i, j] lay at 16 * i + j, and is real if that is less than len(t)
    tc.max(groups, axis=1)                max(where(16 * i + j < len(t), groups, -inf))
"""

from __future__ import annotations

from typing import Any

from tilec.ir import I64, Axis, Iota
from tilec.language import tiling
from tilec.language.arithmetic import apply, where
from tilec.language.coercion import cast, replaced
from tilec.language.context import Context
from tilec.language.values import Axes, Part, Tile


def length_of(axis: Axis | None) -> int | None:
    """How many elements an axis has room for, if the source fixes that."""
    return 1 if axis is None else axis.size or (axis.tiling.fixed if axis.tiling else None)


def positions(cx: Context, axes: Axes, dim: int) -> Any:
    """0, 1, 2, ... along one of these axes."""
    return cx.make(Iota, I64, replaced((None,) * len(axes), dim, axes[dim])) if axes[dim] else 0


def part_of(axis: Axis | None, size: int, first: int = 0, step: int = 1, split: bool = False) -> Part | None:
    """The axis of every `step`th element from `first` on, if `axis` may lack some."""
    if isinstance(axis, Part):
        return Part.of(axis.loop, size, axis.first + axis.step * first, axis.step * step, split or axis.split)
    return Part.of(axis, size, first, step, split) if axis and axis.tiling else None


def siblings(axes: Axes, dim: int) -> dict[int, Part]:
    """By their places: the part at `dim`, and those that were split from the same axis."""
    own = axes[dim]
    assert isinstance(own, Part)
    by_step = {own.step: (dim, own)}
    for other, axis in enumerate(axes):
        if own.split and isinstance(axis, Part) and axis.split and axis.loop == own.loop:
            by_step.setdefault(axis.step, (other, axis))
    return dict(by_step.values())


def is_real(cx: Context, axes: Axes, dim: int) -> Any:
    """A tile that says which elements along `dim` exist, or True if the IR knows that by itself."""
    own = axes[dim]
    if not isinstance(own, Part):
        return True
    place: Any = 0
    for other, part in siblings(axes, dim).items():
        place = apply(cx, "add", place, apply(cx, "mul", positions(cx, axes, other), part.step))
        place = apply(cx, "add", place, part.first)
    return apply(cx, "lt", place, tiling.length(cx, cx.loop_tiles[own.loop]))


def filled(cx: Context, tile: Tile, dim: int, fill: float) -> Tile:
    """`tile`, with `fill` in place of the elements that are missing along `dim`."""
    real = is_real(cx, tile.axes, dim)
    return tile if real is True else where(cx, real, tile, cast(cx, fill, tile.dtype))
