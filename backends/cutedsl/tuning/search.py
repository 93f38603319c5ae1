"""Chooses schedules: lists the sensible ones for each grid, ranks them, and takes the first that can be planned."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import lru_cache

from tilec.analysis.bounds import Bounds
from tilec.analysis.grid import free_tiling, size_of
from tilec.backends.cutedsl.plan.pipelines import MOST_STAGES
from tilec.backends.cutedsl.plan.registers import register_pressure, registers_for
from tilec.backends.cutedsl.planner import plan_grid
from tilec.backends.cutedsl.targets import architecture_of
from tilec.backends.cutedsl.tuning.model import cycles, footprint
from tilec.backends.cutedsl.tuning.model_sm100 import timed_options
from tilec.backends.cutedsl.tuning.workload import DotWorkload
from tilec.backends.plain import VARIATIONS, plain_schedule
from tilec.errors import ScheduleError
from tilec.ir import Grid, Program
from tilec.ir.evaluate import evaluate_host, read_sizes
from tilec.passes import canonical, lower, options_of, tilings
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import Storage, Target, Variant

GRID_TILES = (8, 16, 32, 64, 128, 192, 256)
LONG_AXIS = 1024  # tiles are at least a thirty-second of an axis, or of this
LOOP_TILES = (32, 64, 128)
WARP_LAYOUTS = (  # warps, resident blocks, ping-pong
    (4, 1, False), (4, 2, False), (4, 3, False), (4, 1, True), (8, 1, False), (8, 2, False), (12, 1, False),
)  # fmt: skip
SPLITS = (1, 2, 3, 4, 6, 8, 16)
RAGGED_WAVES, MOST_RAGGED_PARTS = 18, 8
PROBE_TILE = 64
SMALL_SIZE = 512  # sizes below this are rounded up, so that a changing batch has few schedules:
SMALL_STEP = 64  # to a power of two as far as this, and then to its multiples
BAND_ELEMENTS = 2048  # the height of a band of tiles that share their other operand in the L2
TRIES = 6
REFINED = 6
REPEAT_PENALTY = 12  # places in the ranking
MOST_REGISTERS = 512
SPARE_REGISTERS = 16


@dataclass(frozen=True)
class _Choice:
    tiles: Mapping[str, int]
    options: GridSchedule


def choose_schedule(variant: Variant, sizes: Mapping[str, int], pinned: Schedule) -> Schedule:
    architecture_of(variant.target)
    classes = frozenset((name, _size_class(size)) for name, size in sizes.items())
    return _choose(variant.program, frozenset(variant.storage.items()), variant.target, variant.wide, classes, pinned)


def candidates(variant: Variant, sizes: Mapping[str, int]) -> list[Schedule]:
    """The default schedule, then those that differ from it in one grid, the most promising first."""
    best = choose_schedule(variant, sizes, Schedule())
    ranked = []
    for position, work in enumerate(_workloads(variant, sizes)):
        choices = _varied(_ranked(work, {}, GridSchedule(), max(GRID_TILES))) if work.dots else _plain_variations(work)
        ranked.append([_with(best, position, choice) for choice in choices])
    mixed = (schedule for some in itertools.zip_longest(*ranked) for schedule in some if schedule)
    return list(dict.fromkeys([best, *mixed]))


def _size_class(size: int) -> int:
    if SMALL_STEP < size < SMALL_SIZE:
        return -(-size // SMALL_STEP) * SMALL_STEP
    return 1 << (size - 1).bit_length() if 0 < size < SMALL_SIZE else size


@lru_cache(maxsize=1024)
def _choose(
    program: Program,
    storage: frozenset[tuple[str, Storage]],
    target: Target,
    wide: bool,
    sizes: frozenset[tuple[str, int]],
    pinned: Schedule,
) -> Schedule:
    variant = Variant(program, dict(storage), target, wide)
    works = _workloads(variant, dict(sizes))
    # Grids may share a tiling, and what suits the first may be too large for a later one.
    for largest in (max(GRID_TILES), 64):
        try:
            return _complete(variant, works, pinned, largest)
        except ScheduleError:
            continue
    return _complete(variant, works, pinned, 16)


def _workloads(variant: Variant, sizes: Mapping[str, int]) -> list[DotWorkload]:
    probe = canonical(variant, _filled(variant.program, {}, PROBE_TILE))
    host = evaluate_host(probe, read_sizes(probe, sizes), lambda _: PROBE_TILE)
    return [DotWorkload(op, host, variant) for op in probe.body if isinstance(op, Grid)]


def _filled(program: Program, tiles: Mapping[str, int], size: int) -> dict[str, int]:
    return {**{tiling.name: tiling.fixed or size for tiling in tilings(program)}, **tiles}


def _with(schedule: Schedule, position: int, choice: _Choice) -> Schedule:
    grids = [schedule.grid(each) for each in range(max(len(schedule.grids), position + 1))]
    grids[position] = choice.options
    return Schedule({**schedule.tiles, **choice.tiles}, tuple(grids))


def _complete(variant: Variant, works: list[DotWorkload], pinned: Schedule, largest: int) -> Schedule:
    schedule = pinned
    for position, work in sorted(enumerate(works), key=lambda pair: not pair[1].dots):
        fixed = (schedule.tiles, pinned.grid(position))
        ranked = _varied(_ranked(work, *fixed, largest)) if work.dots else _lighter(work, *fixed, largest)
        simple = [each for each in ranked[TRIES:] if each.options.cluster == 1 and not each.options.pingpong]
        choices = [*ranked[:TRIES], *simple[:TRIES], *_last_resorts(work, *fixed)]
        schedule = _first_that_fits(variant, position, (_with(schedule, position, choice) for choice in choices))
    return replace(schedule, tiles=_filled(variant.program, schedule.tiles, PROBE_TILE))


def _first_that_fits(variant: Variant, position: int, schedules: Iterable[Schedule]) -> Schedule:
    """Or, if all that can be planned would spill registers, the one that would spill least."""
    errors, spilling = [], []
    for schedule in dict.fromkeys(schedules):
        try:
            excess = _excess_registers(variant, position, schedule)
        except ScheduleError as error:
            errors.append(error)
            continue
        if excess <= 0:
            return schedule
        spilling.append((excess, schedule))
    if not spilling:
        raise errors[-1]
    return min(spilling, key=lambda pair: pair[0])[1]


def _excess_registers(variant: Variant, position: int, schedule: Schedule) -> int:
    program = lower(variant, replace(schedule, tiles=_filled(variant.program, schedule.tiles, PROBE_TILE)))
    grid = next((op for op in program.body if isinstance(op, Grid) and op.position == position), None)
    if grid is None:
        return 0
    plan = plan_grid(grid, options_of(grid, schedule), variant, Bounds(program, variant.wide))
    return register_pressure(plan.compute.body) + SPARE_REGISTERS - registers_for(plan, plan.compute)


def _pin(options: GridSchedule, pinned: GridSchedule) -> GridSchedule:
    return replace(options, **{name: value for name, value in asdict(pinned).items() if value is not None})


def _last_resorts(work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule) -> Iterator[_Choice]:
    small = dict.fromkeys(work.open_tilings(tiles), 16 if work.dots else 1)
    for warps, stages in ((4, None), (8, None), (8, 1), (8, 0)) if work.dots else ((16, None),):
        yield _Choice(small, _pin(GridSchedule(warps=warps, stages=stages), pinned))


def _ranked(work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int) -> list[_Choice]:
    """The schedules of a grid with dots, the fastest by the estimate first."""
    if work.uses_tmem:
        return _ranked_for_tmem(work, tiles, pinned, largest)
    shapes = [GridSchedule(warps=warps, blocks=blocks, pingpong=pingpong) for warps, blocks, pingpong in WARP_LAYOUTS]
    shapes = list(dict.fromkeys(_pin(shape, pinned) for shape in shapes if work.accumulates_only or not shape.pingpong))
    timed = [each for free in _dot_tiles(work, tiles, largest) for each in _timed(work, tiles, free, shapes)]
    timed.sort(key=lambda pair: pair[0])
    if work.accumulates_only:  # what decides between the best is how evenly they fill the GPU
        seeds = _varied([choice for _, choice in timed])[:REFINED]
        for seed, name in itertools.product(seeds, _own_tilings(work, tiles)):
            shape = _pin(replace(seed.options, persistent=None, group=None), pinned)
            for size in _nearby(work, name, seed.tiles[name], largest):
                timed += _timed(work, tiles, {**seed.tiles, name: size}, [shape])
        timed.sort(key=lambda pair: pair[0])
    return list({(tuple(choice.tiles.values()), choice.options): choice for _, choice in timed}.values())


def _timed(
    work: DotWorkload, tiles: Mapping[str, int], free: Mapping[str, int], shapes: list[GridSchedule]
) -> Iterator[tuple[float, _Choice]]:
    """The estimated cycles of these tiles, under each of the `shapes` of block and the options that go with it."""
    sizes, multiprocessors = {**tiles, **free}, work.variant.target.multiprocessors
    group, items = _group(work, sizes), work.items(sizes)
    fewest_blocks = min(shape.blocks or 1 for shape in shapes)
    # Where threads do the multiplying, they are the limit, and no copy should wait for the other.
    by_threads = any(work.architecture.atom_for(dot).issuer == "every thread" for dot in work.dots)
    for warps, some in itertools.groupby(shapes, key=lambda shape: shape.warps or 4):
        if warps % 4:
            continue
        one = footprint(work, sizes, warps)
        is_long = work.accumulates_only and one.stage and one.iterations > MOST_STAGES
        for shape in some if one.registers < MOST_REGISTERS else ():
            # Two shallow pipelines lose to ping-pong's one deep one, by more than the estimate sees.
            if is_long and (shape.blocks or 1) > fewest_blocks:
                continue
            clusters, splits = _open(shape.cluster, [1, 2]), _open(shape.split, _splits(work, items, one.iterations))
            for cluster, split in itertools.product(clusters, splits):
                several_waves = items * split > multiprocessors * (shape.blocks or 1)
                persistent = shape.persistent
                if persistent is None:
                    persistent = bool(shape.pingpong or (several_waves and work.is_even and not work.has_ragged_loop))
                options = replace(
                    shape, persistent=persistent, cluster=cluster, split=split, group=shape.group or group
                )
                idles = items * split <= multiprocessors or by_threads or work.has_ragged_loop
                if not (idles and shape.pingpong and len(shapes) > 1) and (time := cycles(work, one, options)):
                    yield time, _Choice(free, options)


def _splits(work: DotWorkload, items: int, iterations: int) -> list[int]:
    multiprocessors = work.variant.target.multiprocessors
    if work.has_ragged_loop:  # many small blocks, which the hardware deals out as others finish
        return [max(1, min(MOST_RAGGED_PARTS, RAGGED_WAVES * multiprocessors // items))]
    return [n for n in SPLITS if n == 1 or (work.can_split and items * n <= 2 * multiprocessors and n < iterations)]


def _open(pinned: int | None, choices: list[int]) -> list[int]:
    return [pinned] if pinned else choices


def _nearby(work: DotWorkload, name: str, size: int, largest: int) -> set[int]:
    """The multiples of 8 around `size` that are the smallest to cut an axis into their number of tiles."""
    length = max(work.longest(name), 1)
    if length <= 2 * SMALL_STEP:
        return set()
    least = size * 5 // 8 // 8 * 8 + 8
    most = min(size * 3 // 2, largest)
    counts = {-(-length // each) for each in range(least, most + 1, 8)}
    return {-(-length // count // 8) * 8 for count in counts} - {size}


def _varied(choices: list[_Choice]) -> list[_Choice]:
    """The best of each kind first, so that a short list is not one schedule many times over."""
    seen: Counter[object] = Counter()

    def repeats(choice: _Choice) -> int:
        options = choice.options
        kind = (*list(choice.tiles.values())[:2], options.pingpong, options.blocks, options.split)
        seen[kind] += 1
        return seen[kind] - 1

    ranks = [position + REPEAT_PENALTY * repeats(choice) for position, choice in enumerate(choices)]
    return [choice for _, choice in sorted(zip(ranks, choices, strict=True), key=lambda pair: pair[0])]


def _ranked_for_tmem(work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int) -> list[_Choice]:
    timed = [
        (time, _Choice(free, _pin(replace(options, group=_group(work, {**tiles, **free})), pinned)))
        for free in _dot_tiles(work, tiles, largest)
        for time, options in timed_options(work, {**tiles, **free}, pinned)
    ]
    return [choice for _, choice in sorted(timed, key=lambda pair: pair[0])]


def _group(work: DotWorkload, tiles: Mapping[str, int]) -> int:
    last = [each.axis for each in work.grid.ranges[-2:]]
    if len(last) == 2 and last[0] and last[1]:
        return max(1, BAND_ELEMENTS // size_of(last[0], tiles))
    return 1


def _own_tilings(work: DotWorkload, tiles: Mapping[str, int]) -> list[str]:
    """The first two tilings of a dot that give it independent results: the grid's, or a ragged loop's."""
    in_dots = {free_tiling(axis) for dot in work.dots for axis in (*dot.a.shape, *dot.b.shape)}
    ragged = [work.loops[0].range] if work.has_ragged_loop else []
    names = (free_tiling(each.axis) for each in (*ragged, *work.grid.ranges))
    return list(dict.fromkeys(name for name in names if name and name in in_dots and name not in tiles))[:2]


def _dot_tiles(work: DotWorkload, tiles: Mapping[str, int], largest: int) -> Iterator[dict[str, int]]:
    """The grid's own tilings vary freely, and its other tilings together."""
    own = _own_tilings(work, tiles)
    others = [name for name in work.open_tilings(tiles) if name not in own]

    def sizes(names: list[str], options: tuple[int, ...]) -> list[int]:
        longest = max(map(work.longest, names), default=0)
        enough = next((size for size in options if size >= longest), options[-1])
        return [size for size in options if min(longest, LONG_AXIS) // 32 <= size <= min(enough, largest)] or [largest]

    for *firsts, rest in itertools.product(*(sizes([name], GRID_TILES) for name in own), sizes(others, LOOP_TILES)):
        yield dict(zip(own, firsts, strict=True)) | dict.fromkeys(others, rest)  # type: ignore[arg-type]


def _plain(
    work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int, scale: float = 1
) -> _Choice:
    sizes, options = plain_schedule(work, tiles, largest if largest < max(GRID_TILES) else None, scale)
    return _Choice(sizes, _pin(options, pinned))


def _lighter(work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int) -> list[_Choice]:
    """The usual tiles of a grid with no dots, then smaller ones for as many threads."""
    first = _plain(work, tiles, pinned, largest)
    same = replace(pinned, warps=first.options.warps)
    return [first, *(_plain(work, tiles, same, largest, scale) for scale in (0.5, 0.25))]


def _plain_variations(work: DotWorkload) -> list[_Choice]:
    return [_plain(work, {}, GridSchedule(warps=warps), max(GRID_TILES), scale) for warps, scale in VARIATIONS]
