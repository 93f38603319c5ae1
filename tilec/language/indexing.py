"""Subscripts: loads and stores of tensors, and picks and slices of tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilec.ir import BF16, F16, F32, I32, I64, Atomic, Axis, Index, Load, Pick, Span, Store, Window
from tilec.language import tiling
from tilec.language.arithmetic import apply
from tilec.language.coercion import anonymous_axis, cast, fit, position, replaced, static, whole_axis
from tilec.language.context import Context
from tilec.language.values import Axes, Elements, LoopTile, TensorRef, Tile, describe, is_integer_scalar, show_axes

_ALL = slice(None)
_ATOMIC_DTYPES = {"add": (F32, F16, BF16, I32, I64), "max": (F32, I32, I64), "min": (F32, I32, I64)}


@dataclass(frozen=True)
class SizedSlice:
    """The slice `start : start + length`, whose start alone may be a run-time value."""

    start: Any
    length: Any


def _spelled_out(cx: Context, key: Any, rank: int) -> list[Any]:
    """The indices, with `...` replaced."""
    items = list(key) if isinstance(key, tuple) else [key]
    gaps = [dim for dim, item in enumerate(items) if item is ...]
    if len(gaps) > 1:
        raise cx.error("an index may have only one `...`", "write `:` for the other axes")
    if gaps:
        items[gaps[0] : gaps[0] + 1] = [_ALL] * (rank + 1 - _count(items))
    return items


def _count(items: list[Any]) -> int:
    return sum(item is not None for item in items)


def _window(cx: Context, item: slice | SizedSlice, size: Any) -> tuple[Any, Axis]:
    """The start and the axis of a slice. As in Python, negative bounds count from the end."""
    if isinstance(item, SizedSlice):
        return item.start, whole_axis(cx, item.length)
    if item.step not in (None, 1):
        raise cx.error("a slice cannot have a step", "load with a tile of indices, such as `2 * tc.arange(n)`")
    if item.start is None and item.stop is None:
        if isinstance(size, Tile):
            raise cx.error("`:` cannot take an axis whose size is computed at run time", "loop over it with tc.tiles")
        return 0, whole_axis(cx, size)
    start, stop = (None if end is None else static(cx, end, "the bound of a slice") for end in (item.start, item.stop))
    if stop is None or stop < 0 or (start or 0) < 0 or isinstance(size, int):
        start, stop, _ = slice(start, stop).indices(static(cx, size, "the size of an axis sliced from its end"))
    start = start or 0
    if stop <= start:
        raise cx.error(f"the slice {start}:{stop} is empty", "a tile needs at least one element along each axis")
    return start, anonymous_axis(stop - start)


def _index(cx: Context, item: Any, size: Any) -> tuple[Index, Axes]:
    if isinstance(item, LoopTile):
        return Span(cast(cx, tiling.start(cx, item), I64).value, item.axis), (item.axis,)
    if isinstance(item, (slice, SizedSlice)):
        start, axis = _window(cx, item, size)
        return Span(cast(cx, start, I64).value, axis), (axis,)
    if is_integer_scalar(item) or (isinstance(item, Tile) and item.dtype.kind == "int" and len(item.axes) == 1):
        tile = cast(cx, item, I64)
        return tile.value, tile.axes
    hint = "an index is an integer, a loop tile, `:`, or a vector of integers"
    if isinstance(item, Tile) and item.dtype.kind != "int":
        hint = (
            "select with tc.where" if item.dtype.kind == "bool" else "divide with `//`, or convert with `.to(tc.i32)`"
        )
    raise cx.error(f"a tensor cannot be indexed with {describe(item)}", hint)


def _address(cx: Context, memory: TensorRef, key: Any) -> tuple[tuple[Index, ...], Axes]:
    rank = len(memory.sizes)
    items = _spelled_out(cx, key, rank)
    if _count(items) != rank:
        raise cx.error(
            f"{describe(memory)} has {rank} {'axis' if rank == 1 else 'axes'}, but is indexed along {_count(items)}",
            "give one index for each axis; `:` takes an axis whole",
        )
    if sum(isinstance(item, Tile) and bool(item.axes) for item in items) > 1:
        raise cx.error(
            "only one axis may be indexed with a tile of indices",
            "index the others with a loop tile itself (`t`, not `t.index`), a scalar or `:`",
        )
    indices: list[Index] = []
    axes: Axes = ()
    for item in items:
        if item is None:
            axes += (None,)
        else:
            index, added = _index(cx, item, memory.sizes[len(indices)])
            indices.append(index)
            axes += added
    return tuple(indices), axes


def load(cx: Context, memory: TensorRef, key: Any) -> Tile:
    cx.need_grid("a load")
    indices, axes = _address(cx, memory, key)
    return cx.make(Load, memory.tensor.dtype, axes, memory.tensor, indices)


def store(cx: Context, memory: TensorRef, key: Any, item: Any) -> None:
    cx.need_grid("a store")
    indices, axes = _address(cx, memory, key)
    cx.emit(Store, memory.tensor, indices, fit(cx, item, memory.tensor.dtype, axes, "the stored axes").value)


def atomic(cx: Context, kind: Atomic, place: Any, item: Any) -> None:
    name = f"tc.atomic_{kind}"
    cx.need_grid(name)
    if not isinstance(place, Elements):
        hint = f"index the tensor inside the call: `{name}(out[m, n], value)`"
        raise cx.error(f"{name} changes elements of a tensor, not {describe(place)}", hint)
    tensor, allowed = place.ref.tensor, _ATOMIC_DTYPES[kind]
    if tensor.dtype not in allowed:
        message = f"{name} takes a tensor of {', '.join(map(str, allowed))}, but `{tensor.name}` is {tensor.dtype}"
        raise cx.error(message, "combine in a wider tensor, and convert it in a later grid")
    indices, axes = _address(cx, place.ref, place.key)
    cx.emit(Store, tensor, indices, fit(cx, item, tensor.dtype, axes, "the indexed axes").value, kind)


def index_tile(cx: Context, tile: Tile, key: Any) -> Tile:
    items = _spelled_out(cx, key, len(tile.axes))
    if _count(items) > len(tile.axes):
        message = f"{describe(tile)} has too few axes for this index"
        raise cx.error(message, "a scalar stretches by itself" if not tile.axes else "add an axis with `None`")
    dim = 0
    for item in items:
        if item is None:
            tile = Tile(tile.value, (*tile.axes[:dim], None, *tile.axes[dim:]))
        elif isinstance(item, (slice, SizedSlice)):
            tile = _slice(cx, tile, dim, item)
        else:
            tile, dim = _pick(cx, tile, dim, item), dim - 1
        dim += 1
    return tile


def _slice(cx: Context, tile: Tile, dim: int, item: slice | SizedSlice) -> Tile:
    axis = tile.axes[dim]
    if item == _ALL:
        return tile
    if axis is None or axis.size is None:
        message = f"axis {dim} of {show_axes(tile.axes)} cannot be sliced, as it is not taken whole"
        raise cx.error(message, "load the tensor again with an offset, as in `x[t + 1]`, or select with tc.where")
    if isinstance(item, SizedSlice):
        item = slice(item.start, apply(cx, "add", item.start, item.length))
    start, window = _window(cx, item, axis.size)
    return cx.make(Window, tile.dtype, replaced(tile.axes, dim, window), tile.value, position(tile.axes, dim), start)


def _pick(cx: Context, tile: Tile, dim: int, item: Any) -> Tile:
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
    return cx.make(Pick, tile.dtype, rest, tile.value, position(tile.axes, dim), cast(cx, item, I64).value)
