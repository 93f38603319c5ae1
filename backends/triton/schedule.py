"""Default schedules. A grid with dots is searched with the cost model; any other is sized to stream memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tilec.analysis.grid import UNEVEN_BAND, GridAnalysis, Workload, free_tiling, lengths_at, size_of
from tilec.backends.plain import (
    BLOCKS_EACH,
    BYTES_IN_FLIGHT,
    LIVE_TILES,
    LONG_LOOP,
    VARIATIONS,
    lighter,
    plain_schedule,
)
from tilec.backends.spills import Alternative, shared_tilings, with_lean
from tilec.backends.summary import Prediction
from tilec.backends.triton.cost_model import Tiled
from tilec.backends.triton.sparse import without_skipped_branches
from tilec.backends.triton.survey import SMALLEST_DOT_AXIS, Survey, byte_size, elements, next_power_of_two
from tilec.backends.triton.swap import is_better_swapped, swap_operands
from tilec.backends.triton.targets import capability_of, lanes_of
from tilec.ir import Grid, If, Load, Program, Range, Value
from tilec.ir.evaluate import evaluate_host, read_sizes
from tilec.ir.functions import Number
from tilec.passes import canonical
from tilec.passes.specialise import tile_sizes, tilings
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import WORD, Variant

_USUAL_TILE = 64
_UNKNOWN_TILED_LENGTH, _UNKNOWN_LENGTH = 1024, 4  # of a range whose bounds are loaded
_DOT_TILES, _OTHER_TILES = (16, 32, 64, 128, 256), (1, 8, 64)
_SEARCHED_TILINGS = 4  # in one grid; any more take a middling size
_PARTS = (1, 2, 3, 4, 6, 8, 16, 32)
_MOST_WARPS = 16
_FOUR_WARPS_HOLD = 8192  # elements of loaded matrices, with no spills
_MOST_STREAMING_STAGES = 32
_GROUP = 8
_CANDIDATES = 24
_ROOMS = (1, 0.75, 0.5, 0.25, 0.1)  # the shares of shared memory that a choice is given, until one fits
_SURE_SHARE = 0.5  # Triton has been seen to take 1.6 times the estimate


@dataclass(frozen=True)
class _Choice:
    tiles: Mapping[str, int]
    options: GridSchedule
    cost: tuple[int, float] = (0, 0.0)  # the bytes by which it overruns shared memory, then its cycles


def choose_fitting(
    variant: Variant, sizes: Mapping[str, int], pinned: Schedule, fits: Callable[[Schedule, list[int]], bool]
) -> Schedule:
    """`fits` is asked about the grids whose shared memory is in doubt, by their positions."""
    chooser = _Chooser(variant, sizes, pinned)
    for room in _ROOMS:
        schedule = chooser.complete(pinned, room)
        doubted = [at for at, grid in enumerate(chooser.grids) if grid.may_overflow(schedule.tiles, schedule.grid(at))]
        if schedule == pinned or not doubted or fits(schedule, doubted):
            break
    return schedule


def candidates(variant: Variant, sizes: Mapping[str, int]) -> list[Schedule]:
    """The cost model's first choice, which may not fit, then the next best choices for one grid after another."""
    chooser = _Chooser(variant, sizes, Schedule())
    best = chooser.complete(Schedule())
    found = [best]
    rankings = [grid.alternatives() if grid.runs else [] for grid in chooser.grids]
    for choices in itertools.islice(itertools.zip_longest(*rankings), _CANDIDATES):
        for position, choice in enumerate(choices):
            if choice:
                grids = tuple(choice.options if other == position else GridSchedule() for other in range(len(choices)))
                found.append(chooser.complete(Schedule({**best.tiles, **choice.tiles}, grids)))
    return list(dict.fromkeys(found))[:_CANDIDATES]


def workloads(variant: Variant, sizes: Mapping[str, int]) -> list[Workload]:
    return [grid.workload for grid in _Chooser(variant, sizes, Schedule()).grids]


def alternatives(
    variant: Variant, sizes: Mapping[str, int], pinned: Schedule, schedule: Schedule, position: int
) -> list[Alternative]:
    """Other choices for one grid of a complete schedule, fastest first. Tiles that other dots use stay as they are."""
    grids = _Chooser(variant, sizes, pinned).grids
    grid, options = grids[position], pinned.grid(position)
    shared = shared_tilings([each.workload for each in grids])[position]
    free = grid.longest.keys() - shared - pinned.tiles.keys()
    kept = {name: size for name, size in schedule.tiles.items() if name not in free}
    present = grid.choices(schedule.tiles, schedule.grid(position))[0]
    found = [Alternative(schedule, 1, 0)]
    for choice in grid.lighter(kept, options, present):
        slowdown = choice.cost[1] / present.cost[1] if grid.survey.dots else 1
        changed = (*schedule.grids[:position], choice.options, *schedule.grids[position + 1 :])
        freed = grid.registers(present) - grid.registers(choice)
        found.append(Alternative(Schedule({**schedule.tiles, **choice.tiles}, changed), slowdown, freed))
    return with_lean(found, position) if grid.survey.dots and options.lean is None else found


def predictions(variant: Variant, sizes: Mapping[str, int], schedule: Schedule) -> list[Prediction | None]:
    """For each grid that has dots."""
    found: list[Prediction | None] = []
    for position, grid in enumerate(_Chooser(variant, sizes, schedule).grids):
        choice = grid.choices(schedule.tiles, schedule.grid(position))[0]
        busy = grid.tiled(schedule.tiles).busy(choice.options.warps or 4) if grid.survey.dots else None
        found.append(Prediction(choice.cost[1], busy) if busy else None)
    return found


class _Chooser:
    def __init__(self, variant: Variant, sizes: Mapping[str, int], pinned: Schedule) -> None:
        self.usual = {tiling.name: _USUAL_TILE for tiling in tilings(variant.program) if tiling.fixed is None}
        tile_sizes(variant.program, {**self.usual, **pinned.tiles})
        program = canonical(variant, self.usual)
        count = sum(isinstance(op, Grid) for op in program.body)
        self.grids = [_GridChooser(variant, program, position, sizes) for position in range(count)]

    def complete(self, pinned: Schedule, room: float = 1) -> Schedule:
        tiles, options = dict(pinned.tiles), dict(enumerate(pinned.grids))
        # Grids may share a tiling, and then the one with the most work sizes it.
        for position, grid in sorted(enumerate(self.grids), key=lambda pair: -pair[1].weight(self.usual)):
            choice = grid.choices(tiles, pinned.grid(position), room)[0]
            tiles, options[position] = dict(choice.tiles), choice.options
        return Schedule({**self.usual, **tiles}, tuple(options[position] for position in sorted(options)))


def _extents(grid: Grid, host: Mapping[Value, Number]) -> dict[Range, int]:
    """The length of each range in the middle iteration of those around it."""
    return lengths_at(grid, host, 0.5, unknown=(_UNKNOWN_TILED_LENGTH, _UNKNOWN_LENGTH))


class _GridChooser:
    def __init__(self, variant: Variant, program: Program, position: int, sizes: Mapping[str, int]) -> None:
        self.program, self.position, self.sizes = program, position, sizes
        self.grid = grid = [op for op in program.body if isinstance(op, Grid)][position]
        host = evaluate_host(program, read_sizes(program, sizes), lambda _: _USUAL_TILE)
        can_split = GridAnalysis(grid).split_loop is not None
        grid = replace(grid, body=without_skipped_branches(grid.body, program.body))
        self.workload = Workload(grid, host, variant)
        grid = self.workload.grid  # in which a ragged axis is one of plain tiles
        extents = _extents(grid, self.workload.host)
        self.variant, self.target, self.survey = variant, variant.target, Survey(grid, program, variant)
        self.runs = all(extents[each] for each in grid.ranges)
        self.extents = {each: max(extent, 1) for each, extent in extents.items()}
        self.loop = self.workload.split_loop if can_split else None
        self.longest: dict[str, int] = {}  # for each tiling that a schedule sizes, the largest size that is of use
        for each in self.survey.ranges:
            if name := free_tiling(each.axis):
                self.longest[name] = max(self.longest.get(name, 1), next_power_of_two(extents[each]))

    @cached_property
    def swapped(self) -> _GridChooser:
        return _GridChooser(self.variant, swap_operands(self.program, [self.grid]), self.position, self.sizes)

    def oriented(self, tiles: Mapping[str, int]) -> _GridChooser:
        """The grid as it will be planned with these tiles."""
        is_swapped = is_better_swapped(self.survey, lambda axis: self.survey.padded(axis, size_of(axis, tiles)))
        return self.swapped if is_swapped else self

    def tiled(self, tiles: Mapping[str, int]) -> Tiled:
        grid = self.oriented(tiles)
        return Tiled(grid.survey, grid.extents, tiles, self.variant)

    def weight(self, tiles: Mapping[str, int]) -> float:
        tiled = self.tiled(tiles)
        return tiled.blocks * tiled.dot_cycles(warps=4)

    def may_overflow(self, tiles: Mapping[str, int], options: GridSchedule) -> bool:
        """Triton keeps what a computed operand is made from in shared memory too, by rules that change."""
        tiled = self.tiled(tiles)
        survey = tiled.survey
        shared = survey.shared_bytes(tiled.size, max(options.stages or 1, 1), bool(options.persistent))
        branches = any(isinstance(each.op, If) for each in survey.steps)  # a dot in one may copy its operands
        sure = 1 if all(map(survey.is_loaded, survey.operands)) and not branches else _SURE_SHARE
        return self.runs and bool(survey.dots) and shared.most > sure * self.target.shared_bytes

    def choices(self, tiles: Mapping[str, int], pinned: GridSchedule, room: float = 1) -> list[_Choice]:
        """Best first. Each has all of `tiles`, and the options that are pinned."""
        if not self.survey.dots:
            return [self.streaming(tiles, pinned)]
        return sorted(self.search(tiles, pinned, room), key=lambda choice: choice.cost)

    def lighter(self, tiles: Mapping[str, int], pinned: GridSchedule, present: _Choice) -> list[_Choice]:
        """Where to look for a choice that takes fewer registers than the present one."""
        if self.survey.dots:
            return [choice for choice in self.choices(tiles, pinned) if choice.cost[0] == 0]
        shares = lighter(present.options.warps or 4, _MOST_WARPS)
        return [self.streaming(tiles, replace(pinned, warps=pinned.warps or warps), scale) for warps, scale in shares]

    def registers(self, choice: _Choice) -> float:
        tiled, warps = self.tiled(choice.tiles), choice.options.warps or 4
        if self.survey.dots:
            return tiled.registers(warps)
        largest = max((elements(tile, tiled.size) for tile in self.survey.tiles), default=0)
        return LIVE_TILES * largest / (warps * lanes_of(self.target))

    def alternatives(self) -> list[_Choice]:
        if not self.survey.dots:
            return [self.streaming({}, GridSchedule(warps=warps), scale) for warps, scale in VARIATIONS]
        # For variety, only the best few options of each choice of tiles, and the later ones with a handicap.
        by_tiles: dict[frozenset[tuple[str, int]], list[_Choice]] = {}
        for choice in self.choices({}, GridSchedule()):
            if choice.cost[0] == 0:
                by_tiles.setdefault(frozenset(choice.tiles.items()), []).append(choice)
        ranked = [(choice.cost[1] * 1.2**n, choice) for some in by_tiles.values() for n, choice in enumerate(some[:3])]
        return [choice for _, choice in sorted(ranked, key=lambda pair: pair[0])]

    def search(self, given: Mapping[str, int], pinned: GridSchedule, room: float) -> Iterator[_Choice]:
        in_dots = {axis.tiling.name for axis in self.survey.dot_axes if axis.tiling}
        free = sorted((name for name in self.longest if name not in given), key=lambda name: name not in in_dots)
        # The copies of a loop that was unrolled many times all take the first one's size.
        places = {free_tiling(loop.range.axis): loop.location for loop in self.workload.loops}
        firsts = {places[name]: name for name in reversed(free[:_SEARCHED_TILINGS]) if name in places}
        copies = {name: firsts[places[name]] for name in free[_SEARCHED_TILINGS:] if places.get(name) in firsts}
        menus = []
        for position, name in enumerate(free):
            menu: tuple[int, ...] = _DOT_TILES if name in in_dots else _OTHER_TILES
            menu = menu if position < _SEARCHED_TILINGS else menu[1:2]
            menus.append([size for size in menu if size <= max(self.longest[name], SMALLEST_DOT_AXIS, menu[0])])
        for sizes in itertools.product(*menus):
            tiles = {**given, **dict(zip(free, sizes, strict=True))}
            tiles |= {name: tiles[first] for name, first in copies.items()}
            yield from self.oriented(tiles).options(self.tiled(tiles), pinned, room)

    def options(self, tiled: Tiled, pinned: GridSchedule, room: float) -> Iterator[_Choice]:
        depths = self.depths(tiled) if pinned.stages is None else [pinned.stages]
        warp_counts = [pinned.warps] if pinned.warps else [4, 8]
        splits = [pinned.split] if pinned.split else self.splits(tiled)
        accumulators = self.loop.results if self.loop else ()
        pinned = replace(pinned, group=pinned.group or self.group())
        for stages in depths:
            shared = self.survey.shared_bytes(tiled.size, max(stages, 1), bool(pinned.persistent))
            overrun = max(shared.most * (pinned.blocks or 1) - int(room * self.target.shared_bytes), 0)
            for warps, parts in itertools.product(warp_counts, splits):
                cycles = tiled.cycles(warps, max(stages, 1), shared.likely, parts, accumulators)
                yield _Choice(tiled.tiles, replace(pinned, warps=warps, stages=stages, split=parts), (overrun, cycles))

    def depths(self, tiled: Tiled) -> list[int]:
        """The numbers of stages to try. Of two that cost the same, the earlier is chosen."""
        if not tiled.is_staged or not any(map(self.survey.is_pipelined, self.survey.steps)):
            return [1]
        if lanes_of(self.target) == 64:  # AMD's pipeline is made for two stages
            return [2, 1]
        if self.survey.chained:  # more stages would cost registers
            return [3, 2, 1]
        return [3, 4, 5, 2, 1]

    def splits(self, tiled: Tiled) -> list[int]:
        """A loop is split only if the grid is too small to fill the GPU, and into parts of four iterations or more."""
        iterations = tiled.count(self.loop.range) if self.loop else 1
        has_few_blocks = tiled.blocks < 2 * self.target.multiprocessors
        return [parts for parts in _PARTS if parts == 1 or (has_few_blocks and 4 * parts <= iterations)]

    def group(self) -> int:
        """Bands help where the last two axes are both tiled, so that neighbours along each share their loads.

        If the tiles take unequal times, as under a causal mask, they also let the longest of several rows start first.
        """
        last = self.survey.grid.ranges[-2:]
        if len(last) < 2:
            return 1
        if all(each.axis in self.survey.dot_axes for each in last):
            return _GROUP
        return 1 if self.workload.is_even else UNEVEN_BAND

    def streaming(self, given: Mapping[str, int], pinned: GridSchedule, scale: float = 1) -> _Choice:
        sizes, options = plain_schedule(self.workload, given, scale=scale)
        wanted = options.warps or 4
        if wanted > 4 and self.has_many_short_blocks({**given, **sizes}):
            wanted = 4
        warps = min(max(wanted * 32 // lanes_of(self.target), 1), _MOST_WARPS)
        stages = 1
        if loads := self.serial_loads():
            sizes = self.in_words(loads, given, sizes, pinned.warps or warps)
            stages = self.serial_stages(loads, {**given, **sizes})
        chosen = {"warps": warps, "stages": stages, "group": 1, "split": options.split or 1}
        unpinned: dict[str, Any] = {key: n for key, n in chosen.items() if getattr(pinned, key) is None}
        return _Choice({**given, **sizes}, replace(pinned, **unpinned))

    def has_many_short_blocks(self, tiles: Mapping[str, int]) -> bool:
        """Such blocks gain from fewer threads. Each thread has its own scalars, so more blocks then fit at once."""
        work, size = self.workload, self.tiled(tiles).size
        loads = [step.op for step in work.tile_steps if isinstance(step.op, Load) and len(step.shape) > 1]
        fits = 0 < sum(elements(op.result, size) for op in loads) <= _FOUR_WARPS_HOLD
        return fits and not work.loops and work.items(tiles) >= BLOCKS_EACH * self.target.multiprocessors

    def serial_loads(self) -> list[Load]:
        """The tiles that a long loop over integers loads. Its tiles cannot grow to put more bytes in flight."""
        loops = [each for each in self.survey.streaming_loops if not each.range.axis]
        long = [loop for loop in loops if self.extents[loop.range] >= LONG_LOOP]
        return [op for loop in long for op in loop.body if isinstance(op, Load) and op.result.shape]

    def in_words(
        self, loads: list[Load], given: Mapping[str, int], sizes: dict[str, int], warps: int
    ) -> dict[str, int]:
        """Triton prefetches a tile only if each thread has four consecutive bytes of it."""
        wanted = WORD * warps * lanes_of(self.target)
        for op in loads:
            name = free_tiling(self.workload.contiguous_axis(op))
            if name in sizes:
                shortfall = wanted // byte_size(op.result, self.tiled({**given, **sizes}).size)
                sizes = sizes | {name: min(sizes[name] * max(shortfall, 1), self.longest[name])}
        return sizes

    def serial_stages(self, loads: list[Load], tiles: Mapping[str, int]) -> int:
        tiled = self.tiled(tiles)
        stage = sum(byte_size(op.result, tiled.size) for op in loads)
        blocks_each = -(-tiled.blocks // self.target.multiprocessors)
        stages = min(BYTES_IN_FLIGHT // (stage * blocks_each), _MOST_STREAMING_STAGES)
        return stages if stages > 2 and capability_of(self.target) else 1
