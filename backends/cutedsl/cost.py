"""Chooses schedules: lists the sensible ones for each grid, ranks them, and takes the first that can be planned."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from math import prod

from tilec.backends.cutedsl.blackwell.estimate import timed_options
from tilec.backends.cutedsl.blackwell.target import uses_tensor_memory
from tilec.backends.cutedsl.estimate import cycles, footprint
from tilec.backends.cutedsl.passes.allocate import register_limit, register_pressure
from tilec.backends.cutedsl.planner import plan_grid, require_supported
from tilec.backends.cutedsl.workload import Workload, free_tiling, size_of
from tilec.errors import ScheduleError
from tilec.ir import Grid, Program
from tilec.ir.evaluate import evaluate_host, read_sizes
from tilec.passes import lower, options_of, tilings
from tilec.passes.bounds import Bounds
from tilec.passes.simplify import simplify
from tilec.passes.specialise import specialise
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import Storage, Target, Variant

GRID_TILES = (8, 16, 32, 64, 96, 128, 160, 192, 224, 256)
LOOP_TILES = (32, 64, 128)
TEAMS = (  # warps, resident blocks, ping-pong
    (4, 1, False), (4, 2, False), (4, 3, False), (4, 1, True), (8, 1, False), (8, 2, False), (12, 1, False),
)  # fmt: skip
SPLITS = (1, 2, 3, 4, 6, 8, 16)
PROBE_TILE = 64
SMALL_SIZE = 512  # sizes below this are rounded up to a power of two, so that a changing batch has few schedules
BAND_ELEMENTS = 2048  # the height of a band of tiles that share their other operand in the L2
TRIES = 6
GROWN_TILINGS = 8  # in a grid with no dots; any more take a middling size
SPARE_REGISTERS = 16


@dataclass(frozen=True)
class _Choice:
    tiles: Mapping[str, int]
    options: GridSchedule


def choose_schedule(variant: Variant, sizes: Mapping[str, int], pinned: Schedule) -> Schedule:
    require_supported(variant.target)
    classes = frozenset((name, _size_class(size)) for name, size in sizes.items())
    return _choose(variant.program, frozenset(variant.storage.items()), variant.target, variant.wide, classes, pinned)


def candidates(variant: Variant, sizes: Mapping[str, int]) -> list[Schedule]:
    """The default schedule, then those that differ from it in one grid, the most promising first."""
    best = choose_schedule(variant, sizes, Schedule())
    ranked = []
    for position, work in enumerate(_workloads(variant, sizes)):
        choices = _ranked(work, {}, GridSchedule(), max(GRID_TILES)) if work.dots else _plain_variations(work)
        ranked.append([_with(best, position, choice) for choice in choices])
    mixed = (schedule for some in itertools.zip_longest(*ranked) for schedule in some if schedule)
    return list(dict.fromkeys([best, *mixed]))


def _size_class(size: int) -> int:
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


def _workloads(variant: Variant, sizes: Mapping[str, int]) -> list[Workload]:
    probe = simplify(specialise(variant.program, _filled(variant.program, {}, PROBE_TILE)))
    host = evaluate_host(probe, read_sizes(probe, sizes), lambda _: PROBE_TILE)
    return [Workload(op, host, variant) for op in probe.body if isinstance(op, Grid)]


def _filled(program: Program, tiles: Mapping[str, int], size: int) -> dict[str, int]:
    return {**{tiling.name: tiling.fixed or size for tiling in tilings(program)}, **tiles}


def _with(schedule: Schedule, position: int, choice: _Choice) -> Schedule:
    grids = [schedule.grid(each) for each in range(max(len(schedule.grids), position + 1))]
    grids[position] = choice.options
    return Schedule({**schedule.tiles, **choice.tiles}, tuple(grids))


def _complete(variant: Variant, works: list[Workload], pinned: Schedule, largest: int) -> Schedule:
    schedule = pinned
    for position, work in sorted(enumerate(works), key=lambda pair: not pair[1].dots):
        fixed = (schedule.tiles, pinned.grid(position))
        likely = _ranked(work, *fixed, largest)[:TRIES] if work.dots else [_plain(work, *fixed, largest)]
        choices = [*likely, *_last_resorts(work, *fixed)]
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
    available = plan.roles[0].registers or register_limit(plan.warps, plan.options.blocks or 1)
    return register_pressure(plan.roles[0].body) + SPARE_REGISTERS - available


def _pin(options: GridSchedule, pinned: GridSchedule) -> GridSchedule:
    return replace(options, **{name: value for name, value in asdict(pinned).items() if value is not None})


def _free(work: Workload, tiles: Mapping[str, int]) -> list[str]:
    return list(dict.fromkeys(name for name in map(free_tiling, work.axes) if name and name not in tiles))


def _last_resorts(work: Workload, tiles: Mapping[str, int], pinned: GridSchedule) -> Iterator[_Choice]:
    small = dict.fromkeys(_free(work, tiles), 16 if work.dots else 1)
    for warps, stages in ((4, None), (8, None), (8, 1), (8, 0)) if work.dots else ((16, None),):
        yield _Choice(small, _pin(GridSchedule(warps=warps, stages=stages), pinned))


def _ranked(work: Workload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int) -> list[_Choice]:
    """The schedules of a grid with dots, the fastest by the estimate first."""
    if uses_tensor_memory(work.variant.target, work.dots):
        return _ranked_for_blackwell(work, tiles, pinned, largest)
    teams = [GridSchedule(warps=warps, blocks=blocks, pingpong=pingpong) for warps, blocks, pingpong in TEAMS]
    teams = list(dict.fromkeys(_pin(team, pinned) for team in teams if work.accumulates_only or not team.pingpong))
    multiprocessors = work.variant.target.multiprocessors
    timed: dict[tuple[tuple[int, ...], GridSchedule], tuple[float, _Choice]] = {}
    for free in _dot_tiles(work, tiles, largest):
        sizes = {**tiles, **free}
        for warps, some in itertools.groupby(teams, key=lambda team: team.warps or 4):
            if warps % 4:
                continue
            one = footprint(work, sizes, warps)
            if one.registers > 256 and len(timed) > TRIES:
                continue
            splits = [
                n for n in SPLITS if n == 1 or (work.splits and one.items * n <= 4 * multiprocessors and n < one.turns)
            ]
            for team, cluster, split in itertools.product(some, (1, 2), splits):
                loops = work.accumulates_only and one.items * split > multiprocessors * (team.blocks or 1)
                mine = GridSchedule(persistent=bool(loops or team.pingpong), cluster=cluster, split=split)
                options = _pin(replace(mine, group=_group(work, sizes)), team)
                if (time := cycles(work, one, options)) is not None:
                    timed[tuple(free.values()), options] = time, _Choice(free, options)
    return [choice for _, choice in sorted(timed.values(), key=lambda pair: pair[0])]


def _ranked_for_blackwell(work: Workload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int) -> list[_Choice]:
    timed = [
        (time, _Choice(free, _pin(replace(options, group=_group(work, {**tiles, **free})), pinned)))
        for free in _dot_tiles(work, tiles, largest)
        for time, options in timed_options(work, {**tiles, **free}, pinned)
    ]
    return [choice for _, choice in sorted(timed, key=lambda pair: pair[0])]


def _group(work: Workload, tiles: Mapping[str, int]) -> int:
    last = [each.axis for each in work.grid.ranges[-2:]]
    return max(1, BAND_ELEMENTS // size_of(last[0], tiles)) if len(last) == 2 and last[0] and last[1] else 1


def _dot_tiles(work: Workload, tiles: Mapping[str, int], largest: int) -> Iterator[dict[str, int]]:
    """The grid's first two tilings of a dot vary freely, and its other tilings together."""
    free = _free(work, tiles)
    in_dots = {free_tiling(axis) for dot in work.dots for axis in (*dot.a.shape, *dot.b.shape)}
    own = list(dict.fromkeys(n for each in work.grid.ranges if (n := free_tiling(each.axis)) in free and n in in_dots))[
        :2
    ]
    others = [name for name in free if name not in own]

    def sizes(names: list[str], options: tuple[int, ...]) -> list[int]:
        longest = max(map(work.longest, names), default=0)
        enough = next((size for size in options if size >= longest), options[-1])
        return [size for size in options if size <= min(enough, largest)] or [largest]

    for *firsts, rest in itertools.product(*(sizes([name], GRID_TILES) for name in own), sizes(others, LOOP_TILES)):
        yield dict(zip(own, firsts, strict=True)) | dict.fromkeys(others, rest)  # type: ignore[arg-type]


def _largest_tile(work: Workload, tiles: Mapping[str, int]) -> int:
    return max((prod(size_of(axis, tiles) for axis in step.shape) for step in work.steps), default=1)


def _plain(work: Workload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int, scale: float = 1) -> _Choice:
    """With no dots, tiles double while threads have room and the grid has many blocks for each multiprocessor."""
    free = _free(work, tiles)
    contiguous = [name for name in map(free_tiling, work.contiguous_axes()) if name in free]
    rest = {name: min(32, largest) if name in contiguous else 1 for name in free[GROWN_TILINGS:]}
    sizes = {**tiles, **dict.fromkeys(free, 1), **rest}
    plenty = 16 * work.variant.target.multiprocessors

    def grows(name: str) -> bool:
        doubled = sizes | {name: 2 * sizes[name]}
        elements = _largest_tile(work, doubled) / scale
        if sizes[name] >= work.longest(name) or (largest < max(GRID_TILES) and sizes[name] >= largest):
            return False
        if elements == _largest_tile(work, sizes) / scale:
            return sizes[name] < 1024 and any(free_tiling(axis) == name for step in work.steps for axis in step.shape)
        return elements <= 1024 or (elements <= 4096 and work.items(doubled) >= min(plenty, work.items(sizes)))

    while growing := list(filter(grows, free[:GROWN_TILINGS])):
        sizes[min(growing, key=lambda name: sizes[name] / (32 if name in contiguous else 1))] *= 2
    elements = _largest_tile(work, sizes)
    warps = 1 if elements <= 128 else 4 if elements <= 4096 else min(32, 1 << (elements // 1024 - 1).bit_length())
    return _Choice({name: sizes[name] for name in free}, _pin(GridSchedule(warps=warps), pinned))


def _plain_variations(work: Workload) -> list[_Choice]:
    scales, warps = (1, 0.5, 2, 0.25, 4), (None, 2, 4, 8, 1, 16)
    return [_plain(work, {}, GridSchedule(warps=n), max(GRID_TILES), scale) for n in warps for scale in scales]
