"""`tc.tiles` and `range`: their attributes, and the IR ranges that loops over them have."""

from __future__ import annotations

from typing import Any

from tilec.ir import I64, Axis, Iota, Range, TileSize, Tiling, Value
from tilec.language.arithmetic import apply
from tilec.language.coercion import cast
from tilec.language.context import Context
from tilec.language.values import IntRange, LoopTile, Ragged, Tile, Tiles


def tiling_of(cx: Context, tiles: Tiles | Ragged, name: str = "tiles") -> Tiling:
    """The first variable that a `tc.tiles` meets names it in schedules."""
    if tiles.shared.tiling is None:
        tiles.shared.tiling = Tiling(cx.tiling_names.fresh(name), tiles.shared.fixed)
    return tiles.shared.tiling


def size_of(cx: Context, tiles: Tiles | Ragged) -> Any:
    return tiles.shared.fixed or cx.make(TileSize, I64, (), tiling_of(cx, tiles))


def count(cx: Context, tiles: Tiles) -> Any:
    length, size = apply(cx, "sub", tiles.stop, tiles.start), size_of(cx, tiles)
    rounded = apply(cx, "floordiv", apply(cx, "add", length, apply(cx, "sub", size, 1)), size)
    return apply(cx, "maximum", rounded, 0)


def start(cx: Context, tile: LoopTile) -> Any:
    return apply(cx, "add", tile.first, tile.offset)


def stop(cx: Context, tile: LoopTile) -> Any:
    unclipped = apply(cx, "add", tile.first, size_of(cx, tile.tiles))
    return apply(cx, "add", apply(cx, "minimum", unclipped, tile.tiles.stop), tile.offset)


def length(cx: Context, tile: LoopTile) -> Any:
    """How many real elements the tile holds."""
    return apply(cx, "minimum", apply(cx, "sub", tile.tiles.stop, tile.first), size_of(cx, tile.tiles))


def index(cx: Context, tile: LoopTile) -> Any:
    return apply(cx, "add", cx.make(Iota, I64, (tile.axis,)), start(cx, tile))


def number(cx: Context, tile: LoopTile) -> Any:
    return apply(cx, "floordiv", apply(cx, "sub", tile.first, tile.tiles.start), size_of(cx, tile.tiles))


ATTRIBUTES = {"index": index, "id": number, "start": start, "stop": stop}


def iterations(cx: Context, steps: IntRange) -> Any:
    """How many values a range takes; negative if it is empty."""
    return apply(cx, "neg", apply(cx, "floordiv", apply(cx, "sub", steps.start, steps.stop), steps.step))


def open_range(cx: Context, over: Tiles | IntRange, name: str) -> Range:
    """The range of a loop whose variable is called `name`. It always counts in ones, or in tiles."""
    axis, reverse = None, over.reverse
    bounds = over.start, over.stop
    if isinstance(over, Tiles):
        axis = Axis(cx.axis_names.fresh(name), None, tiling_of(cx, over, name))
    elif over.step == -1:
        bounds, reverse = (apply(cx, "add", over.stop, 1), apply(cx, "add", over.start, 1)), not reverse
    elif over.step != 1:
        bounds, name = (0, iterations(cx, over)), f"{name}_iteration"
    first, last = (cast(cx, bound, I64).value for bound in bounds)
    opened = Range(Value(I64, (), name), first, last, axis, reverse)
    cx.definitions[opened.index] = opened
    return opened


def loop_variable(cx: Context, over: Tiles | IntRange, opened: Range) -> Any:
    """What the loop's variable holds, computed inside its body."""
    current = Tile.of(opened.index)
    if isinstance(over, Tiles):
        assert opened.axis
        tile = cx.loop_tiles[opened.axis] = LoopTile(opened.axis, current, over)
        return tile
    return current if over.step in (1, -1) else apply(cx, "add", over.start, apply(cx, "mul", current, over.step))
