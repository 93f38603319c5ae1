"""Sizes the tiles of a grid with no dots. Memory is its limit, so the aim is long runs and many bytes in flight."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

from tilec.analysis.grid import Workload, free_tiling, size_of
from tilec.backends.traffic import BYTES_PER_CYCLE, contentions, memory_bytes
from tilec.ir import Load, Reduce, Shape, Store
from tilec.passes.split import MOST_PARTS
from tilec.schedule import GridSchedule
from tilec.variant import WORD

BLOCKS_EACH = 16  # that keep a multiprocessor busy
WARP_BYTES = 4096  # of a tile that one warp loads and sums
LINE_BYTES = 128
BYTES_IN_FLIGHT = 48 * 1024  # for each multiprocessor, that cover memory's latency
WARP_ELEMENTS, USUAL_ELEMENTS, MOST_ELEMENTS = 1024, 4096, 16384  # in a tile
LEAST_ITERATIONS = 4  # of a loop's part, or the launch that sums the parts costs more than they gain
WARP, MOST_WARPS = 32, 32
LONG_LOOP = 64  # iterations over integers, from which a block's time is that of its loop
SERIAL_BLOCKS_EACH = 2  # that such a grid keeps for each multiprocessor
GROWN_TILINGS = 8  # any more take a middling size
CONTENDED_WARPS = 8  # at most, so that more of a tile is summed within each thread
CONTENDED_SHARE = 0.5  # of the time that its bytes take, for which a grid's atomics may take turns
LIVE_TILES = 4  # that a thread is taken to hold at once
VARIATIONS = [(warps, scale) for warps in (None, 2, 4, 8, 1, 16) for scale in (1, 0.5, 2, 0.25, 4)]  # for tuning


def lighter(warps: int, most_warps: int = MOST_WARPS) -> list[tuple[int, float]]:
    """Warps and scales that may need fewer registers than the usual. With fewer warps, each thread may have more."""
    shares = ((1, 0.5), (1, 0.25), (2, 0.5), (0.5, 1), (4, 0.25), (1, 1 / 16), (4, 1 / 16))
    return [(min(max(int(warps * times), 1), most_warps), scale) for times, scale in shares]


def plain_schedule(
    work: Workload, tiles: Mapping[str, int], largest: int | None = None, scale: float = 1
) -> tuple[dict[str, int], GridSchedule]:
    """Sizes for the tilings that `tiles` leaves open, of at most `largest`. Tiles hold `scale` times the usual."""
    sizer = _Sizer(work, tiles, largest, scale)
    options = sizer.streaming() if sizer.streamed else sizer.at_once()
    if sizer.has_spared_atomics:
        options = replace(options, warps=min(options.warps or 4, CONTENDED_WARPS))
    return {name: sizer.sizes[name] for name in sizer.free}, options


class _Sizer:
    """Sizes start at 1 and double."""

    def __init__(self, work: Workload, tiles: Mapping[str, int], largest: int | None, scale: float) -> None:
        self.work, self.largest, self.scale, self.free = work, largest, scale, work.open_tilings(tiles)
        self.plenty = BLOCKS_EACH * work.variant.target.multiprocessors
        accesses = [(step.op, len(step.shape)) for step in work.tile_steps if isinstance(step.op, (Load, Store))]
        rank = max((rank for _, rank in accesses), default=0)
        widest = [op for op, each in accesses if each == rank]  # the vectors beside a matrix hardly count
        self.contiguous = {free_tiling(work.contiguous_axis(op)) for op in widest}
        self.matrices = [op for op, each in accesses if each > 1 and isinstance(op, Load)]
        self.itemsize = max((op.tensor.dtype.itemsize for op in self.matrices or widest), default=4)
        self.grown = self.free[:GROWN_TILINGS]
        loops = {free_tiling(each.axis) for step in work.tile_steps for each in step.loops}
        self.streamed = [name for name in self.grown if name in loops]
        rest = {name: min(32, largest or 32) if name in self.contiguous else 1 for name in self.free[GROWN_TILINGS:]}
        self.sizes = {**tiles, **dict.fromkeys(self.free, 1), **rest}
        self.has_spared_atomics = False

    def elements(self, sizes: Mapping[str, int]) -> int:
        return max((prod(size_of(axis, sizes) for axis in step.shape) for step in self.work.tile_steps), default=1)

    def doubled(self, name: str) -> dict[str, int]:
        return self.sizes | {name: 2 * self.sizes[name]}

    def has_room(self, name: str) -> bool:
        return self.sizes[name] < min(self.work.longest(name), self.largest or MOST_ELEMENTS)

    def double_while(self, names: list[str], grows: Callable[[str], bool]) -> None:
        """The smallest first, where contiguous axes get 32 times the others' size."""
        while growing := [name for name in names if self.has_room(name) and grows(name)]:
            self.sizes = self.doubled(min(growing, key=self.precedence))

    def grow(self, names: list[str], elements: float, items: int = 0) -> None:
        """Up to tiles of `elements`, while the grid has `items`."""

        def grows(name: str) -> bool:
            doubled, shape = self.doubled(name), self.widest_with(name)
            fits = bool(shape) and prod(size_of(axis, doubled) for axis in shape) <= elements
            return fits and self.work.items(doubled) >= items

        self.double_while(names, grows)

    def widest_with(self, name: str) -> Shape:
        shapes = (step.shape for step in self.work.tile_steps if name in map(free_tiling, step.shape))
        return max(shapes, key=lambda shape: prod(size_of(axis, self.sizes) for axis in shape), default=())

    def precedence(self, name: str) -> float:
        return self.sizes[name] / (32 if name in self.contiguous else 1)

    def spare_atomics(self) -> None:
        """Larger tiles make fewer iterations meet at the same elements."""
        work, contended, before = self.work, list(contentions(self.work)), self.sizes

        def grows(name: str) -> bool:
            waits = [each.cycles(work, self.sizes) for each in contended if name in each.tilings]
            if not waits or max(waits) <= CONTENDED_SHARE * memory_bytes(work, self.sizes) / BYTES_PER_CYCLE:
                return False
            doubled = self.doubled(name)
            fits = self.elements(doubled) <= MOST_ELEMENTS * min(self.scale, 1)
            return fits and work.items(doubled) >= work.variant.target.multiprocessors

        self.double_while(self.grown, grows)
        self.has_spared_atomics = self.sizes != before

    def streaming(self) -> GridSchedule:
        """A block waits for its loads in each iteration of a loop, so the loop's tiles grow before the grid's."""
        work, usual = self.work, USUAL_ELEMENTS * self.scale
        own = [name for name in self.grown if name not in self.streamed]
        along_memory = [name for name in own if name in self.contiguous]
        self.double_while(along_memory, lambda name: self.sizes[name] * self.itemsize < LINE_BYTES)
        self.grow(along_memory, usual / 16, self.plenty // 2)
        self.grow(self.streamed, usual)
        self.grow(own, usual, self.plenty)
        self.spare_atomics()

        def shortfall() -> float:
            wanted = BYTES_IN_FLIGHT * work.variant.target.multiprocessors * self.scale
            return wanted / (work.items(self.sizes) * self.elements(self.sizes) * self.itemsize)

        parts = self.parts(round(shortfall()), LEAST_ITERATIONS)
        most = MOST_ELEMENTS * min(self.scale, 1)
        self.grow(self.streamed, min(self.elements(self.sizes) * shortfall() / parts * 1.5, most))
        return GridSchedule(warps=_warps(self.elements(self.sizes)), split=parts if parts > 1 else None)

    def parts(self, wanted: int, least_iterations: int) -> int:
        """Into how many parts to split the grid's loop. Fewer than three are not worth a launch to merge them."""
        parts = min(wanted, self.work.split_iterations(self.sizes) // least_iterations, MOST_PARTS)
        return 1 << parts.bit_length() - 1 if parts > 2 else 1

    def at_once(self) -> GridSchedule:
        """Tiles double while threads have room and the grid has many blocks for each multiprocessor."""
        work, plenty = self.work, self.plenty
        # Where rows are summed, a block of one warp needs no barrier, and its place is free as soon as it ends.
        sums = any(isinstance(step.op, Reduce) and len(step.shape) > 1 for step in work.tile_steps)
        along_rows = {free_tiling(work.contiguous_axis(op)) for op in self.matrices}
        one_warp = WARP_BYTES // max((op.tensor.dtype.itemsize for op in self.matrices), default=4)

        serial = not sums and any(work.lengths[loop.range] >= LONG_LOOP for loop in work.loops if not loop.range.axis)
        multiprocessors = work.variant.target.multiprocessors
        # To transpose 16-bit vectors, a thread needs 8 x 8 elements, which is twice its usual share.
        share = 2 if len(self.contiguous - {None}) > 1 and self.itemsize < WORD else 1

        def grows(name: str) -> bool:
            doubled = self.doubled(name)
            elements, items = self.elements(doubled) / self.scale, work.items(doubled)
            if self.elements(doubled) == self.elements(self.sizes):
                return self.sizes[name] < WARP_ELEMENTS and bool(self.widest_with(name))
            if serial:  # only more blocks, and not larger ones, shorten such a grid
                return elements <= WARP or (elements <= WARP_ELEMENTS and items >= SERIAL_BLOCKS_EACH * multiprocessors)
            if sums:  # rows shorter than a line waste memory's time, unless the GPU is mostly idle
                short_rows = name in along_rows and self.sizes[name] < 32 and items >= plenty // BLOCKS_EACH
                return elements <= (USUAL_ELEMENTS if short_rows else one_warp)
            many = items >= min(plenty, work.items(self.sizes))
            return elements <= (USUAL_ELEMENTS * share if many else WARP_ELEMENTS)

        self.double_while(self.grown, grows)
        self.spare_atomics()
        elements = self.elements(self.sizes)
        parts = self.parts(plenty // work.items(self.sizes), LONG_LOOP // 2)
        split = parts if parts > 1 else None
        if elements > (min(one_warp, 2048) if sums else 128):
            return GridSchedule(warps=max(4, _warps(elements // share)), split=split)
        small = work.items(self.sizes) < 2 * plenty  # so that its time is one block's
        return GridSchedule(warps=2 if elements > 512 and small else 1, split=split)


def _warps(elements: int) -> int:
    return min(MOST_WARPS, 1 << (max(elements // WARP_ELEMENTS, 1) - 1).bit_length())
