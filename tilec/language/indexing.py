"""Subscripts: loads and stores of tensors, and picks and slices of tiles."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tilec.ir import BF16, F16, F32, I32, I64, Atomic, Axis, Index, Load, Span, Store, Value
from tilec.language import tiling
from tilec.language.arithmetic import apply, where
from tilec.language.bits import unpacked, values_in
from tilec.language.coercion import (
    anonymous_axis,
    cast,
    fit,
    joined_axes,
    matches,
    replaced,
    static,
    stretch,
    whole_axis,
)
from tilec.language.context import Context
from tilec.language.missing import is_real, length_of, positions, siblings
from tilec.language.reshaping import pick, sliced
from tilec.language.values import (
    Axes,
    Elements,
    LoopTile,
    PackedRef,
    Part,
    TensorRef,
    Tile,
    axes_of,
    describe,
    is_integer_scalar,
    show_axes,
)

_ALL = slice(None)
_SHORT_STEPS = (2, 4, 8)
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


def _step(cx: Context, item: Any) -> int:
    step = static(cx, item.step, "the step of a slice") if isinstance(item, slice) and item.step is not None else 1
    if step < 1:
        raise cx.error(f"the step of a slice must be positive, not {step}", "gather with `n - 1 - tc.arange(n)`")
    return step


def _elements(cx: Context, item: Any, size: Any) -> Any:
    """The indices that a loop tile or a slice stands for, as a vector. Any other index is returned as it is."""
    if isinstance(item, LoopTile):
        return tiling.index(cx, item)
    if not isinstance(item, (slice, SizedSlice)):
        _index(cx, item, size)  # which refuses what is no index
        return item
    (start, axis), step = _window(cx, item, size), _step(cx, item)
    axis = axis if step == 1 else anonymous_axis(-(-axis.capacity // step))
    return apply(cx, "add", apply(cx, "mul", positions(cx, (axis,), 0), step), start)


def _index(cx: Context, item: Any, size: Any) -> tuple[Index, Axes]:
    if _step(cx, item) > 1:
        item = _elements(cx, item, size)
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


def _items(cx: Context, memory: TensorRef, key: Any) -> list[Any]:
    rank = len(memory.sizes)
    items = _spelled_out(cx, key, rank)
    if _count(items) != rank:
        raise cx.error(
            f"{describe(memory)} has {rank} {'axis' if rank == 1 else 'axes'}, but is indexed along {_count(items)}",
            "give one index for each axis; `:` takes an axis whole",
        )
    return items


def _address(
    cx: Context, memory: TensorRef, items: list[Any], apart: Collection[int] = ()
) -> tuple[tuple[Index, ...], Axes, list[int | None]]:
    """The IR's indices, the tile's axes, and which of those each item runs along.

    Vectors along one axis pair up. Strided slices and the items that are `apart` become vectors too, but must not.
    """
    indices: list[Index] = []
    axes: list[Axis | None] = []
    dims: list[int | None] = []
    vectors: dict[int, bool] = {}  # by the tile's axis: whether more vectors may run along it
    for number, item in enumerate(items):
        index, added = (None, (None,)) if item is None else _index(cx, item, memory.sizes[len(indices)])
        dim = len(axes) if added else None
        if isinstance(index, Value) and index.shape:
            pairs = isinstance(item, Tile) and number not in apart
            earlier = [
                at for at in vectors if axes[at] == added[0] or (pairs and vectors[at] and matches(axes[at], added[0]))
            ]
            if earlier and not (pairs and vectors[earlier[0]]):
                message = f"a strided slice or a packed axis cannot be taken beside another index along `{added[0]}`"
                raise cx.error(message, "take it whole or with a loop tile of its own, and slice the tile")
            if earlier:
                dim, added = earlier[0], ()
                index = stretch(cx, Tile.of(index), (axes[dim],)).value
            vectors[len(axes) if dim is None else dim] = pairs
        indices += [index] if index else []
        axes += added
        dims.append(dim)
    return tuple(indices), tuple(axes), dims


def load(cx: Context, memory: TensorRef, key: Any) -> Tile:
    cx.need_grid("a load")
    items = _items(cx, memory, key)
    if isinstance(memory, PackedRef):
        return _load_packed(cx, memory, items)
    # Every other element costs the memory as much as all of them, and consecutive ones come in vectors.
    strided: dict[int, range] = {}
    for number, item in enumerate(items):
        if (step := _step(cx, item)) in _SHORT_STEPS:
            start, axis = _window(cx, item, memory.sizes[_count(items[:number])])
            chosen = strided[number] = range(start % step, start % step + axis.capacity, step)
            items[number] = SizedSlice(start - chosen.start, len(chosen) * step)
    indices, axes, dims = _address(cx, memory, items)
    tile = cx.make(Load, memory.tensor.dtype, axes, memory.tensor, indices)
    for number, chosen in strided.items():
        tile = sliced(cx, tile, dims[number] or 0, chosen)
    return tile


def _load_packed(cx: Context, memory: PackedRef, items: list[Any]) -> Tile:
    """Gathers the word of each value. The `repeat` pass then loads each word only once."""
    last = max(number for number, item in enumerate(items) if item is not None)
    wanted, count = _elements(cx, items[last], memory.sizes[-1]), values_in(memory.tensor.dtype)
    apart = () if isinstance(items[last], Tile) else (last,)
    items = [*items[:last], apply(cx, "floordiv", wanted, count), *items[last + 1 :]]
    indices, axes, dims = _address(cx, memory, items, apart)
    places, dim = apply(cx, "mod", wanted, count), dims[last]
    if dim is not None:
        places = Tile(places.value, replaced((None,) * len(axes), dim, *places.axes))
    return unpacked(cx, cx.make(Load, memory.tensor.dtype, axes, memory.tensor, indices), places, memory.packed)  # type: ignore[no-any-return]


def store(cx: Context, memory: TensorRef, key: Any, item: Any, atomic: Atomic | None = None) -> None:
    cx.need_grid("a store")
    if isinstance(memory, PackedRef):
        hint = f"pack the tile and store its words: `{memory.tensor.name}[...] = x[:, 0::2] & 15 | x[:, 1::2] << 4`"
        raise cx.error(f"{describe(memory)} can only be loaded", hint)
    items = _items(cx, memory, key)
    indices, axes, dims = _address(cx, memory, items)
    joined = joined_axes(axes, axes_of(item))
    if joined and len(joined) == len(axes) and any(isinstance(axis, Part) for axis in joined):
        items, apart = _without_missing(cx, memory, items, dims, joined)
        indices, axes, _ = _address(cx, memory, items, apart)
    value = fit(cx, item, memory.tensor.dtype, axes, "the indexed axes" if atomic else "the stored axes").value
    cx.emit(Store, memory.tensor, indices, value, atomic)


def _without_missing(
    cx: Context, memory: TensorRef, items: list[Any], dims: list[int | None], axes: Axes
) -> tuple[list[Any], list[int]]:
    """Sends the elements that a slice of a short tile lacks out of range, where they are dropped."""
    items, apart = list(items), []
    for dim in (dim for dim, axis in enumerate(axes) if isinstance(axis, Part) and items[dims.index(dim)] is not None):
        if len(siblings(axes, dim)) > 1:
            message = f"a tile {show_axes(axes)} cannot be stored, as it may lack part of a row"
            raise cx.error(message, "reshape it back to its loop's axis first")
        number = dims.index(dim)
        apart += [] if isinstance(items[number], Tile) else [number]
        wanted = _elements(cx, items[number], memory.sizes[_count(items[:number])])
        items[number] = where(cx, is_real(cx, (axes[dim],), 0), wanted, -1)
    return items, apart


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
    store(cx, place.ref, place.key, item, kind)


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
            tile, dim = pick(cx, tile, dim, item), dim - 1
        dim += 1
    return tile


def _slice(cx: Context, tile: Tile, dim: int, item: slice | SizedSlice) -> Tile:
    axis = tile.axes[dim]
    if item == _ALL:
        return tile
    length = axis and length_of(axis)
    if not length:
        message = f"axis {dim} of {show_axes(tile.axes)} cannot be sliced, as it is not taken whole and has no `size=`"
        raise cx.error(message, "load the tensor again with an offset, as in `x[t + 1]`, or select with tc.where")
    if isinstance(item, SizedSlice):
        item = slice(item.start, apply(cx, "add", item.start, item.length))
    start, window = _window(cx, item, length)
    return sliced(cx, tile, dim, range(start, start + window.capacity, _step(cx, item)))
