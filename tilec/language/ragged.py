"""`tc.ragged`: spreads the tiles of all segments over a grid, though the host does not know where they lie.

Segment `e` has the slots from `(offsets[e] - offsets[0]) // size + e` on. That is at least one for each of its tiles
and at most one more, so no launch need count the tiles first. With tiles of 4:

    offsets   0        9 9     14
    slots     0 1 2    3 4 5            0:4, 4:8 and 8:9;  none;  9:13 and 13:14

An iteration finds its slot's segment by a binary search. The grid has as many iterations as there could be slots,
judging by the tensors that the tile indexes. Each also takes any slots beyond that, so a wrong guess costs only time.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilec.ir import I64, Block, For, Map, Range, Value
from tilec.ir.walk import sizes_along
from tilec.language import indexing, tiling
from tilec.language.arithmetic import apply, where
from tilec.language.coercion import cast
from tilec.language.context import Context
from tilec.language.values import IntRange, LoopTile, Ragged, Tile, Tiles

_GUESSED_TILES = 1024  # if the tile indexes no tensor


class RaggedAxis:
    """Make it before the grid's region, `enter` it there, and `close` it once that has ended."""

    def __init__(self, cx: Context, ragged: Ragged, name: str) -> None:
        self.cx, self.ragged, self.name = cx, ragged, name
        tiling.tiling_of(cx, ragged, name)
        self.size = tiling.size_of(cx, ragged)
        self.segments = cast(cx, apply(cx, "maximum", apply(cx, "sub", ragged.offsets.sizes[0], 1), 0), I64)
        self.halvings = cast(cx, apply(cx, "log2", apply(cx, "add", apply(cx, "mul", self.segments, 2), 1)), I64)
        self.workers = Tile.of(Value(I64, (), f"{name}_slots"))
        self.range = tiling.open_range(cx, IntRange(0, self.workers, 1), f"{name}_slot")
        self.loops: list[tuple[int, Range]] = []  # each with the number of the grid's operations before it

    def enter(self) -> tuple[Tile, LoopTile]:
        """The segment's number, and the tile."""
        cx, own = self.cx, Tile.of(self.range.index)
        origin = self._offset(0)
        left = apply(cx, "sub", self._first_slot(self.segments, origin), own)
        rounded_up = apply(cx, "maximum", apply(cx, "add", left, apply(cx, "sub", self.workers, 1)), 0)
        rounds = self._open(IntRange(0, apply(cx, "floordiv", rounded_up, self.workers), 1), "round")
        slot = apply(cx, "add", own, apply(cx, "mul", Tile.of(rounds.index), self.workers))
        segment = self._search(slot, origin)
        tiles = Tiles(self._offset(segment), self._offset(apply(cx, "add", segment, 1)), self.ragged.shared)
        number = apply(cx, "sub", slot, self._first_slot(segment, origin))
        start = apply(cx, "add", tiles.start, apply(cx, "mul", number, self.size))
        stop = apply(cx, "minimum", apply(cx, "add", start, self.size), tiles.stop)
        return segment, tiling.loop_variable(cx, tiles, self._open(Tiles(start, stop, tiles.shared), self.name))

    def close(self, body: Block) -> Block:
        """Puts the grid's operations into the loops that `enter` opened, and says how many iterations it has."""
        cx, lengths = self.cx, sizes_along(body, self.loops[-1][1].axis)
        tiles: Any = 0 if lengths else _GUESSED_TILES
        for length in lengths:
            tiles = apply(cx, "maximum", tiles, apply(cx, "floordiv", Tile.of(length), self.size))
        cx.emit(Map, self.workers.value, "add", (cast(cx, tiles, I64).value, self.segments.value))
        for first, each in reversed(self.loops):
            body = (*body[:first], For((), each, (), (), body[first:], (), location=cx.location))
        return body

    def _open(self, over: Tiles | IntRange, name: str) -> Range:
        each = replace(tiling.open_range(self.cx, over, name), independent=True)
        self.loops.append((len(self.cx.regions[-1].ops), each))
        return each

    def _offset(self, segment: Any) -> Tile:
        return cast(self.cx, indexing.load(self.cx, self.ragged.offsets, segment), I64)

    def _first_slot(self, segment: Any, origin: Tile) -> Any:
        rows = apply(self.cx, "maximum", apply(self.cx, "sub", self._offset(segment), origin), 0)
        return apply(self.cx, "add", apply(self.cx, "floordiv", rows, self.size), segment)

    def _search(self, slot: Tile, origin: Tile) -> Tile:
        """The last segment that starts at or before `slot`, found a bit at a time from the highest."""
        cx, zero = self.cx, cast(self.cx, 0, I64)
        bits = tiling.open_range(cx, IntRange(0, self.halvings, 1, reverse=True), "bit")
        known, found = (Tile.of(Value(I64, (), "segment")) for _ in range(2))
        with cx.region() as region:
            trial = apply(cx, "add", known, apply(cx, "shl", 1, apply(cx, "and", Tile.of(bits.index), 63)))
            exists, started = (
                apply(cx, "lt", trial, self.segments),
                apply(cx, "le", self._first_slot(trial, origin), slot),
            )
            better = where(cx, apply(cx, "and", exists, started), trial, known)
        cx.emit(For, (found.value,), bits, (zero.value,), (known.value,), tuple(region.ops), (better.value,))
        # This changes nothing, but tells the analysis of bounds that the number is small.
        return cast(cx, apply(cx, "minimum", apply(cx, "maximum", found, 0), self.segments), I64)
