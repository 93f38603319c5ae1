"""Rearranges a tile: slices, picks, reshapes, permutations and joins."""

from __future__ import annotations

from math import prod
from typing import Any

from tilec.ir import I64, Arrange, Axis, Pick, Reshape, Window
from tilec.language import tiling
from tilec.language.arithmetic import apply, where
from tilec.language.coercion import (
    anonymous_axis,
    broadcast_axes,
    cast,
    common_dtype,
    dim_of,
    need_numeric,
    need_tile,
    position,
    replaced,
    static,
    stretch,
    warn_of_fraction,
    whole_axis,
)
from tilec.language.context import Context
from tilec.language.missing import filled, length_of, part_of, positions
from tilec.language.values import Axes, LoopTile, Part, Tile, describe, is_integer_scalar, show_axes

_FIX_THE_SIZE = "give its loop a size, as in `tc.tiles(N, size=128)`"


def window(cx: Context, tile: Tile, dim: int, axis: Axis, offset: int = 0) -> Tile:
    if tile.axes[dim] == axis and not offset:
        return tile
    return cx.make(Window, tile.dtype, replaced(tile.axes, dim, axis), tile.value, position(tile.axes, dim), offset)


def _split(cx: Context, tile: Tile, dim: int, outer: Axis, inner: Axis) -> Tile:
    axes = replaced(tile.axes, dim, outer, inner)
    return cx.make(Reshape, tile.dtype, axes, tile.value, position(tile.axes, dim))


def _merged(cx: Context, tile: Tile, dim: int, axis: Axis) -> Tile:
    axes = (*tile.axes[:dim], axis, *tile.axes[dim + 2 :])
    return cx.make(Reshape, tile.dtype, axes, tile.value, position(tile.axes, dim))


def sliced(cx: Context, tile: Tile, dim: int, chosen: range) -> Tile:
    """The elements of a range with a positive step."""
    count, step = len(chosen), chosen.step
    axis = part_of(tile.axes[dim], count, chosen.start, step) or anonymous_axis(count)
    if step == 1 or count == 1:
        return window(cx, tile, dim, axis, chosen.start)
    # The window starts at a multiple of the step, so that it usually moves nothing between threads.
    skipped = chosen.start % step
    rows = window(cx, tile, dim, anonymous_axis(count * step), chosen.start - skipped)
    return pick(cx, _split(cx, rows, dim, axis, anonymous_axis(step)), dim + 1, skipped)


def pick(cx: Context, tile: Tile, dim: int, item: Any) -> Tile:
    axis, rest = tile.axes[dim], replaced(tile.axes, dim)
    if not is_integer_scalar(item):
        hint = "a tile takes integers, constant slices and None; only a tensor takes loop tiles and gathers"
        raise cx.error(f"a tile cannot be indexed with {describe(item)}", hint)
    size = 1 if axis is None else axis.size
    if isinstance(item, int) and size and not -size <= item < size:
        raise cx.error(f"index {item} is outside an axis of length {size}", f"use one from {-size} to {size - 1}")
    if axis is None:
        static(cx, item, "an index of a `None` axis")
        return Tile(tile.value, rest)
    if isinstance(item, int) and item < 0:
        item = apply(cx, "add", size or tiling.length(cx, cx.loop_tiles[axis]), item)
    operand = filled(cx, tile, dim, 0).value
    return cx.make(Pick, tile.dtype, rest, operand, position(tile.axes, dim), cast(cx, item, I64).value)


def permute(cx: Context, tile: Tile, order: list[Any]) -> Tile:
    dims = [dim_of(cx, tile.axes, each) for each in order]
    if sorted(dims) != list(range(len(tile.axes))):
        message = f"{tuple(order)} is not an order of the axes of {describe(tile)}"
        raise cx.error(message, "name each axis once, as in `x.permute(1, 0, 2)`")
    axes = tuple(tile.axes[dim] for dim in dims)
    moved = tuple(position(axes, dims.index(dim)) for dim, axis in enumerate(tile.axes) if axis)
    return (
        Tile(tile.value, axes)
        if list(moved) == sorted(moved)
        else cx.make(Arrange, tile.dtype, axes, tile.value, moved)
    )


def reshape(cx: Context, tile: Tile, shape: list[Any]) -> Tile:
    """Takes the axes in runs of equal products, as torch does. Each run is merged into one axis, and then split."""
    wanted, original = _wanted_axes(cx, tile, shape), tile
    for dim in reversed(range(len(tile.axes))):
        if _is_unit(tile.axes[dim]):
            tile = pick(cx, tile, dim, 0)
    left, done = [axis for axis in wanted if axis and not _is_unit(axis)], 0
    while left or done < len(tile.axes):
        sources = tile.axes[done:]
        counts = next(
            (
                (taken, given)
                for taken in range(1, len(sources) + 1)
                for given in range(1, len(left) + 1)
                if _hold_as_many(sources[:taken], tuple(left[:given]))
            ),
            None,
        )
        if counts is None:
            raise _does_not_divide(cx, original, shape, wanted)
        tile = _regrouped(cx, tile, done, counts[0], left[: counts[1]])
        left, done = left[counts[1] :], done + counts[1]
    found = iter(tile.axes)
    spaced = tuple(None if _is_unit(axis) else next(found) for axis in wanted)
    return stretch(cx, Tile(tile.value, spaced), tuple(own or axis for own, axis in zip(spaced, wanted, strict=True)))


def _is_unit(axis: Axis | None) -> bool:
    return axis is None or axis.size == 1


def _hold_as_many(sources: Axes, targets: Axes) -> bool:
    lengths = [[length_of(axis) or 0 for axis in axes] for axes in (sources, targets)]
    return prod(lengths[0]) == prod(lengths[1]) > 0 or (len(sources) == 1 and sources == targets)


def _does_not_divide(cx: Context, tile: Tile, shape: list[Any], wanted: Axes) -> Exception:
    shown = ", ".join("-1" if _is_open(size) else str(axis or 1) for size, axis in zip(shape, wanted))
    written = [axis for size, axis in zip(shape, wanted) if not _is_open(size)]
    lengths = [length for axis in tile.axes if (length := length_of(axis))]
    free = [axis for axis in (*tile.axes, *wanted) if not length_of(axis)]
    moved = [axis for axis in free if axis not in tile.axes or axis not in written]
    if not moved and prod(lengths) != prod(length_of(axis) or 1 for axis in wanted):
        hint = f"the fixed lengths {lengths} hold {prod(lengths)} elements, and so must the new ones"
    else:
        hint = f"the schedule sizes `{(moved or free)[0]}`, so keep it as an axis of its own, or {_FIX_THE_SIZE}"
    return cx.error(f"{describe(tile)} cannot be reshaped to [{shown}]", hint)


def _is_open(size: Any) -> bool:
    return type(size) is int and size == -1


def _wanted_axes(cx: Context, tile: Tile, shape: list[Any]) -> Axes:
    def axis_of(size: Any) -> Axis | None:
        if size is None or (type(size) is int and size in (1, -1)):
            return None
        return size.axis if isinstance(size, LoopTile) else whole_axis(cx, size)

    axes, gaps = tuple(map(axis_of, shape)), [dim for dim, size in enumerate(shape) if _is_open(size)]
    if len(gaps) > 1:
        raise cx.error("only one length of a reshape may be -1", "write the others out")
    if not gaps:
        return axes
    if unnamed := [axis for axis in tile.axes if not length_of(axis) and axis not in axes]:
        return replaced(axes, gaps[0], unnamed[0])
    have, known = (prod(length_of(axis) or 1 for axis in each) for each in (tile.axes, axes))
    if have % known:
        raise _does_not_divide(cx, tile, shape, axes)
    return replaced(axes, gaps[0], anonymous_axis(have // known))


def _regrouped(cx: Context, tile: Tile, dim: int, count: int, targets: list[Axis]) -> Tile:
    """`count` axes from `dim` on become `targets`."""
    sources = tile.axes[dim : dim + count]
    if sources == tuple(targets):
        return tile
    if len(targets) > 1 and any(axis.tiling for axis in targets):
        raise cx.error(
            f"a reshape cannot split {show_axes(sources)} into a loop tile and more", "give lengths as numbers"
        )
    size = prod(length_of(axis) or 1 for axis in sources)
    whole = None if targets[0].tiling else _as_one_part(cx, sources, size)
    for at, axis in enumerate(sources, dim):
        if axis and axis.tiling:
            tile = window(cx, tile, at, anonymous_axis(length_of(axis) or 1))
    for _ in range(count - 1):
        tile = _merged(cx, tile, dim, anonymous_axis(prod(length_of(axis) or 1 for axis in tile.axes[dim : dim + 2])))
    if whole:
        targets, step = list(targets), size
        for number, axis in enumerate(targets):
            step //= axis.capacity
            first = 0 if number else whole.first
            targets[number] = Part.of(
                whole.loop, axis.capacity, first, whole.step * step, whole.split or len(targets) > 1
            )
        if whole.first == 0 and whole.step == 1 and not whole.split and len(targets) == 1:
            targets = [whole.loop] if size == length_of(whole.loop) else targets
    if len(targets) == 1:
        return window(cx, tile, dim, targets[0])
    for at, axis in enumerate(targets[:-1], dim):
        size //= axis.capacity
        tile = _split(cx, tile, at, axis, targets[-1] if at == dim + len(targets) - 2 else anonymous_axis(size))
    return tile


def _as_one_part(cx: Context, axes: Axes, size: int) -> Part | None:
    """The part of a loop tile that these axes cover together, or None if they are whole."""
    found = [part_of(axis, length_of(axis) or 1) for axis in axes]
    parts = [part for part in found if part]
    if not parts:
        return None
    nested = all(a.loop == b.loop and a.step == b.step * b.capacity for a, b in zip(parts, parts[1:], strict=False))
    if len(parts) < len(axes) or not nested:
        message = f"a reshape cannot merge {show_axes(axes)}, as a short tile's missing elements would be scattered"
        raise cx.error(message, "name a loop tile of that size as the new axis, or keep the axes apart")
    split = any(part.split for part in parts) and size * parts[-1].step < (length_of(parts[0].loop) or 1)
    return Part.of(parts[0].loop, size, sum(part.first for part in parts), parts[-1].step, split)


def stack(cx: Context, tiles: Any, axis: Any = 0) -> Tile:
    if not isinstance(tiles, (tuple, list)) or not tiles:
        raise cx.error(f"tc.stack takes a list of tiles, not {describe(tiles)}", "write `tc.stack([a, b], axis=-1)`")
    for each in tiles:
        need_numeric(cx, each)
    common, dtype = broadcast_axes(cx, tiles), common_dtype(tiles)
    dim = dim_of(cx, (*common, None), axis)
    spaced = (*common[:dim], None, *common[dim:])
    axes = replaced(spaced, dim, anonymous_axis(len(tiles)))
    numbers, result = positions(cx, axes, dim), None
    for number, each in enumerate(tiles):
        if dtype.kind == "int":
            warn_of_fraction(cx, each)
        part = Tile(stretch(cx, cast(cx, each, dtype), common).value, spaced)
        result = where(cx, apply(cx, "lt", numbers, number), result, part) if result else part
    assert result
    return stretch(cx, result, axes)


def cat(cx: Context, tiles: Any, axis: Any = 0) -> Tile:
    if not isinstance(tiles, (tuple, list)) or not tiles:
        raise cx.error(f"tc.cat takes a list of tiles, not {describe(tiles)}", "write `tc.cat([a, b], axis=1)`")
    parts = [need_tile(cx, each, "tc.cat") for each in tiles]
    if len({len(part.axes) for part in parts}) > 1:
        shapes = " and ".join(show_axes(part.axes) for part in parts)
        raise cx.error(f"tc.cat cannot join {shapes}, whose ranks differ", "add an axis with `None`")
    dim = dim_of(cx, parts[0].axes, axis)
    broadcast_axes(cx, [Tile(part.value, replaced(part.axes, dim, None)) for part in parts])
    lengths = [0 if isinstance(own := part.axes[dim], Part) else (own.size or 0) if own else 1 for part in parts]
    if not all(lengths):
        message = f"tc.cat cannot join along the tiled axis `{parts[lengths.index(0)].axes[dim]}`"
        raise cx.error(message, "join along an axis that is taken whole, or store each part by itself")
    if len(parts) == 1:
        return parts[0]
    joined, dtype = anonymous_axis(sum(lengths)), common_dtype(parts)
    numbers = positions(cx, replaced(parts[0].axes, dim, joined), dim)
    result, start = None, 0
    for part, length in zip(parts, lengths, strict=True):
        if dtype.kind == "int":
            warn_of_fraction(cx, part)
        part = cast(cx, part, dtype)
        if part.axes[dim]:
            part = window(cx, part, dim, joined, -start)
        result = part if result is None else where(cx, apply(cx, "lt", numbers, start), result, part)
        start += length
    assert result
    return result
