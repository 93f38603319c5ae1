"""Chooses schedules: lists the sensible ones for each grid, ranks them, and takes the first that can be planned."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from math import inf, prod

from tilec.analysis.bounds import Bounds
from tilec.analysis.grid import UNEVEN_BAND, free_tiling, size_of
from tilec.backends.cutedsl.plan.pipelines import MOST_STAGES
from tilec.backends.cutedsl.plan.registers import launch_registers, register_pressure, registers_for
from tilec.backends.cutedsl.plan.structure import shared_budget
from tilec.backends.cutedsl.planner import plan_grid
from tilec.backends.cutedsl.targets import architecture_of
from tilec.backends.cutedsl.tuning.model import Footprint, cycles, footprint, spare_registers
from tilec.backends.cutedsl.tuning.model_sm100 import timed_options
from tilec.backends.cutedsl.tuning.spread import over_a_cluster
from tilec.backends.cutedsl.tuning.workload import DotWorkload, filled, workloads
from tilec.backends.plain import LIVE_TILES, VARIATIONS, lighter, plain_schedule
from tilec.backends.spills import Alternative, shared_tilings, spill_slowdown, with_lean
from tilec.errors import ScheduleError
from tilec.ir import Grid, Program
from tilec.passes import lower, options_of, tilings
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import Storage, Target, Variant

GRID_TILES = (8, 16, 32, 64, 128, 192, 256)
LONG_AXIS = 1024  # tiles are at least a thirty-second of an axis, or of this
SHARED_TILES = (16, 32, 64, 128, 256)
LOOP_TILES = (32, 64, 128)
PACKED_DEPTH = 256  # at which a row of 4-bit weights fills a line
SMALLEST_TILE = 16  # that is offered where the usual ones do not fit
WARP_LAYOUTS = (  # warps, resident blocks, ping-pong
    (4, 1, False), (4, 2, False), (4, 3, False), (4, 1, True), (8, 1, False), (8, 2, False), (12, 1, False),
)  # fmt: skip
SHORT_LAYOUTS = ((4, 4, False), (4, 6, False))  # for `mma.sync`, whose small tiles leave room for more blocks
LARGE_CLUSTERS = ((2, 2), (1, 4), (4, 1))  # for `tilec tune` alone: they gain a few percent, or lose many
SPLITS = (1, 2, 3, 4, 6, 8, 16)
RAGGED_WAVES, FEWEST_RAGGED_PARTS, MOST_RAGGED_PARTS = 18, 3, 8
SMALL_SIZE = 512  # sizes below this are rounded up, so that a changing batch has few schedules:
SMALL_STEP = 64  # to a power of two as far as this, and then to its multiples
BAND_ELEMENTS = 2048  # the height of a band of tiles that share their other operand in the L2
PAIRED_WAVES, PAIRED_ITERATIONS = 6, 24
ONE_STAGE_SLOWDOWN = 1.5  # a guess, as the model prices only pipelines of two or more
TRIES = 6
WARPGROUP_ROWS = 64
LOADS = (0.8, 0.65, 0.5, 0.35, 0.2, 0.1)  # shares of a block's room to fall back on, if the model expects too little
REFINED = 6
REPEAT_PENALTY = 12  # places in the ranking
MOST_REGISTERS = 512
SPARE_REGISTERS = 16


@dataclass(frozen=True)
class _Choice:
    tiles: Mapping[str, int]
    options: GridSchedule
    cycles: float = 1  # for a grid with no dots, relative to its usual tiles


def choose_schedule(variant: Variant, sizes: Mapping[str, int], pinned: Schedule) -> Schedule:
    architecture_of(variant.target)
    classes = frozenset((name, _size_class(size)) for name, size in sizes.items())
    return _choose(variant.program, frozenset(variant.storage.items()), variant.target, variant.wide, classes, pinned)


def candidates(variant: Variant, sizes: Mapping[str, int]) -> list[Schedule]:
    """The default schedule, then those that differ from it in one grid, the most promising first."""
    best = choose_schedule(variant, sizes, Schedule())
    ranked = []
    for position, work in enumerate(workloads(variant, sizes)):
        choices = _dot_variations(work) if work.dots else _plain_variations(work)
        ranked.append([_with(best, position, choice) for choice in choices])
    mixed = (schedule for some in itertools.zip_longest(*ranked) for schedule in some if schedule)
    return list(dict.fromkeys([best, *mixed]))


def alternatives(
    variant: Variant, sizes: Mapping[str, int], pinned: Schedule, schedule: Schedule, position: int
) -> list[Alternative]:
    """Other choices for one grid of a complete schedule, fastest first. Tiles that other dots use stay as they are."""
    works = workloads(variant, sizes)
    work, options = works[position], pinned.grid(position)
    kept = shared_tilings(works)[position] | pinned.tiles.keys()
    tiles = {name: size for name, size in schedule.tiles.items() if name in kept}
    present = _Choice({name: schedule.tiles[name] for name in work.open_tilings(tiles)}, schedule.grid(position))
    if work.dots:
        choices = _ranked(work, tiles, options, max(GRID_TILES), small=True)
        time = grid_cycles(work, schedule.tiles, present.options)
        present = replace(present, cycles=choices[0].cycles if time == inf and choices else time)
        choices = [each for each in choices if present.options.lookahead or not each.options.lookahead]
        if present.options.stages == 1:  # as two did not fit
            choices = sorted([*choices, *map(_with_one_stage, choices)], key=_by_cycles)
    else:
        choices = list(_lighter(work, tiles, options, max(GRID_TILES)))
    spare = _spare_registers(work, schedule.tiles, present)
    found = [Alternative(schedule, 1, 0)]
    for choice in choices:
        freed = _spare_registers(work, tiles, choice) - spare
        found.append(Alternative(_with(schedule, position, choice), choice.cycles / present.cycles, freed))
    return with_lean(found, position) if work.dots and options.lean is None else found


def least_cycles(work: DotWorkload, pinned: GridSchedule) -> float:
    """What the model expects of the best schedule with these options. It is infinite if none fits the registers."""
    fitting = (each for each in _ranked(work, {}, pinned, max(GRID_TILES)) if _spare_registers(work, {}, each) >= 0)
    return next((choice.cycles for choice in fitting), inf)


def predicted_cycles(works: Sequence[DotWorkload], schedule: Schedule) -> float:
    """Of the grids with dots, under a complete schedule. It is infinite if the model does not expect that to fit."""
    return sum(grid_cycles(work, schedule.tiles, schedule.grid(at)) for at, work in enumerate(works) if work.dots)


def grid_cycles(work: DotWorkload, tiles: Mapping[str, int], options: GridSchedule) -> float:
    if work.uses_tmem:
        return min((time for time, _ in timed_options(work, tiles, options)), default=inf)
    return cycles(work, footprint(work, tiles, options), options) or inf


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
    works = workloads(variant, dict(sizes))
    if shared := _shared_tiles(works, pinned):
        with suppress(ScheduleError):
            return _complete(variant, works, replace(pinned, tiles={**pinned.tiles, **shared}), max(GRID_TILES))
    # Grids may share a tiling, and what suits the first may be too large for a later one.
    *larger, smallest = (max(GRID_TILES), 64, 32, SMALLEST_TILE) if len(works) > 1 else (max(GRID_TILES),)
    for largest in larger:
        with suppress(ScheduleError):
            return _complete(variant, works, pinned, largest)
    return _complete(variant, works, pinned, smallest)


def _shared_tiles(works: list[DotWorkload], pinned: Schedule) -> dict[str, int]:
    """For each tiling that several grids with dots have, the size at which they take the least time together."""
    tiles = dict(pinned.tiles)
    users = Counter(name for work in works if work.dots for name in work.open_tilings(tiles))

    def time(name: str, size: int) -> float:
        sharing = [(at, work) for at, work in enumerate(works) if work.dots and name in work.open_tilings(tiles)]
        rankings = (_ranked(work, {**tiles, name: size}, pinned.grid(at), max(GRID_TILES)) for at, work in sharing)
        return sum(ranked[0].cycles if ranked else inf for ranked in rankings)

    for name in (name for name, count in users.items() if count > 1):
        least, size = min((time(name, size), size) for size in SHARED_TILES)
        if least < inf:
            tiles[name] = size
    return {name: size for name, size in tiles.items() if name not in pinned.tiles}


def _with(schedule: Schedule, position: int, choice: _Choice) -> Schedule:
    grids = [schedule.grid(each) for each in range(max(len(schedule.grids), position + 1))]
    grids[position] = choice.options
    return Schedule({**schedule.tiles, **choice.tiles}, tuple(grids))


def _complete(variant: Variant, works: list[DotWorkload], pinned: Schedule, largest: int) -> Schedule:
    schedule = pinned
    for position, work in sorted(enumerate(works), key=lambda pair: not pair[1].dots):
        offers = _offers(work, schedule.tiles, pinned.grid(position), largest)
        schedule = _best_planned(variant, schedule, position, offers)
    return replace(schedule, tiles=filled(variant.program, schedule.tiles))


def _offers(
    work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int
) -> Iterator[Iterable[_Choice]]:
    """Lists of choices. Each is needed only if nothing in those before it can be planned."""
    if not work.dots:
        yield _lighter(work, tiles, pinned, largest)
        return
    yield _shortlist(work, tiles, pinned, largest)
    # The model does not price an option that it sees no use for, nor tiles too large for two stages.
    # So it ranks tiles for the plainest options, and the planner says whether they work with the pinned ones.
    plainest = replace(pinned, stages=1, cluster=1, pingpong=False)
    ranked = _ranked(work, tiles, plainest, largest, small=True)
    smallest = dict.fromkeys(work.open_tilings(tiles), SMALLEST_TILE)
    choices = [*ranked[:1], *_ever_lighter(work, tiles, ranked)]
    choices = choices or [_Choice(smallest, GridSchedule(warps=warps)) for warps in (4, 8)]
    if pinned.pingpong:
        pinned = _pin(GridSchedule(persistent=True), pinned)
    for stages in (None, 1, 0) if pinned.stages is None else (pinned.stages,):
        yield [replace(each, options=_pin(replace(each.options, stages=stages), pinned)) for each in choices]


def _shortlist(work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int) -> Iterator[_Choice]:
    """The model's best, its best with no cluster or ping-pong, and then its best that need ever less room."""
    ranked = _varied(_ranked(work, tiles, pinned, largest))
    if ranked and not pinned.warps:
        yield from _spread(work, tiles, ranked[0])
    yield from ranked[:TRIES]
    yield from [each for each in ranked[TRIES:] if each.options.cluster == 1 and not each.options.pingpong][:TRIES]
    yield from _ever_lighter(work, tiles, _ranked(work, tiles, pinned, largest, small=True))


def _spread(work: DotWorkload, tiles: Mapping[str, int], best: _Choice) -> Iterator[_Choice]:
    """If most of the GPU would idle, each warpgroup becomes a block, with the same rows and a multiprocessor to itself.

    Where the dots only accumulate, the model already weighs that against the loads that a block's warpgroups share.
    """
    sizes, groups = {**tiles, **best.tiles}, (best.options.warps or 4) // 4
    blocks = work.items(sizes) * (best.options.split or 1)
    if work.accumulates_only or groups == 1 or 2 * blocks > work.variant.target.multiprocessors:
        return
    rows = free_tiling(work.dots[0].result.shape[0])
    if rows in _own_tilings(work, tiles) and sizes[rows] % (groups * WARPGROUP_ROWS) == 0:
        spread = {**best.tiles, rows: sizes[rows] // groups}
        if work.items({**tiles, **spread}) > work.items(sizes):
            yield _Choice(spread, replace(best.options, warps=4), best.cycles)


def _ever_lighter(work: DotWorkload, tiles: Mapping[str, int], ranked: list[_Choice]) -> Iterator[_Choice]:
    """The fastest choice within each of the `LOADS`, and at last the lightest of all."""
    loads = [_load(work, tiles, choice) for choice in ranked]
    for most in (*LOADS, min(loads, default=0)):
        yield from itertools.islice((choice for choice, load in zip(ranked, loads, strict=True) if load <= most), 1)


def _load(work: DotWorkload, tiles: Mapping[str, int], choice: _Choice) -> float:
    """The greater of its shares of a block's registers and shared memory, by the model."""
    options, one = choice.options, _footprint(work, tiles, choice)
    needed = one.fixed * (2 if options.pingpong else 1) + one.stage * (options.stages or 2)
    available = max(one.registers + spare_registers(work, one, options), 1)
    return max(needed / shared_budget(work.architecture, work.variant, options.blocks or 1), one.registers / available)


def _footprint(work: DotWorkload, tiles: Mapping[str, int], choice: _Choice) -> Footprint:
    return footprint(work, {**tiles, **choice.tiles}, choice.options)


def _spare_registers(work: DotWorkload, tiles: Mapping[str, int], choice: _Choice) -> float:
    if work.dots:
        return spare_registers(work, _footprint(work, tiles, choice), choice.options)
    sizes, warps = {**tiles, **choice.tiles}, choice.options.warps or 4
    threads = 32 * warps * choice.options.cluster_size
    elements = max((prod(size_of(axis, sizes) for axis in step.shape) for step in work.tile_steps), default=0)
    return launch_registers(work.architecture, warps, choice.options.blocks or 1) - LIVE_TILES * elements / threads


def _best_planned(variant: Variant, base: Schedule, position: int, offers: Iterable[Iterable[_Choice]]) -> Schedule:
    """The first choice whose plan fits its registers, unless one before it overflows them by too little to matter.

    If all that can be planned overflow them, the best of those that cannot are tried with one stage.
    """
    tried: set[Schedule] = set()
    errors = []
    planned: list[tuple[float, Schedule]] = []
    refused: list[_Choice] = []

    def fits(choice: _Choice) -> bool:
        if (schedule := _with(base, position, choice)) in tried:
            return False
        tried.add(schedule)
        try:
            excess = _excess_registers(variant, position, schedule)
        except ScheduleError as error:
            errors.append(error)
            refused.append(choice)
            return False
        planned.append((choice.cycles * spill_slowdown(4 * excess), schedule))
        return excess <= 0

    for choices in offers:
        if not any(map(fits, choices)) and planned:
            for choice in refused[:TRIES]:
                if choice.options.stages is None and fits(_with_one_stage(choice)):
                    break
        if planned:
            return min(planned, key=lambda pair: pair[0])[1]
    raise errors[-1]


def _with_one_stage(choice: _Choice) -> _Choice:
    return _Choice(choice.tiles, replace(choice.options, stages=1), choice.cycles * ONE_STAGE_SLOWDOWN)


def _with_one_grid(program: Program, position: int) -> Program:
    """The other grids are emptied, so that a search does not lower them all again for each candidate."""
    kept = [op for op in program.body if isinstance(op, Grid)][position]
    body = (replace(op, body=()) if isinstance(op, Grid) and op is not kept else op for op in program.body)
    return replace(program, body=tuple(body))


def _excess_registers(variant: Variant, position: int, schedule: Schedule) -> int:
    variant = replace(variant, program=_with_one_grid(variant.program, position))
    tiles = {each.name: schedule.tiles[each.name] for each in tilings(variant.program) if each.name in schedule.tiles}
    options = tuple(each if at == position else GridSchedule() for at, each in enumerate(schedule.grids))
    program = lower(variant, Schedule(filled(variant.program, tiles), options))
    grid = next((op for op in program.body if isinstance(op, Grid) and op.position == position), None)
    if grid is None:
        return 0
    plan = plan_grid(grid, options_of(grid, schedule), variant, Bounds(program, variant.wide))
    return max(register_pressure(role.body) + SPARE_REGISTERS - registers_for(plan, role) for role in plan.computing)


def _pin(options: GridSchedule, pinned: GridSchedule) -> GridSchedule:
    return replace(options, **{name: value for name, value in asdict(pinned).items() if value is not None})


def _ranked(
    work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int, small: bool = False
) -> list[_Choice]:
    """The schedules of a grid with dots, the fastest by the estimate first. `small` adds tiles that are seldom best."""
    menu = _dot_tiles(work, tiles, largest, small)
    if work.uses_tmem:
        return _ranked_for_tmem(work, tiles, pinned, menu)
    is_short = any(work.architecture.atom_for(dot).issuer == "warp" for dot in work.dots)
    layouts = WARP_LAYOUTS + SHORT_LAYOUTS * is_short
    shapes = [GridSchedule(warps=warps, blocks=blocks, pingpong=pingpong) for warps, blocks, pingpong in layouts]
    if work.can_look_ahead:
        ahead = [replace(shape, lookahead=True) for shape in shapes if shape.blocks == 1 and not shape.pingpong]
        shapes = [*(replace(shape, lookahead=False) for shape in shapes), *ahead]
    shapes = list(dict.fromkeys(_pin(shape, pinned) for shape in shapes if work.accumulates_only or not shape.pingpong))
    timed = sorted((each for free in menu for each in _timed(work, tiles, free, shapes)), key=_by_cycles)
    # What decides between the best products is how evenly they fill the GPU. Threads copy odd sizes unevenly, and
    # compute an operand that they store unevenly too. They also unpack a tile's padding.
    stores = any(work.is_computed(dot.a) and work.is_computed(dot.b) for dot in work.dots)
    is_plain = work.sums_products and not work.ragged_range and not work.unpacks and not stores
    if timed and is_plain and not _footprint(work, tiles, timed[0]).copies:
        for seed, name in itertools.product(_varied(timed)[:REFINED], _own_tilings(work, tiles)):
            shape = _pin(replace(seed.options, persistent=None, group=None), pinned)
            for size in _nearby(work, name, seed.tiles[name], largest):
                timed += _timed(work, tiles, {**seed.tiles, name: size}, [shape])
        timed.sort(key=_by_cycles)
    return list({(tuple(choice.tiles.values()), choice.options): choice for choice in timed}.values())


def _by_cycles(choice: _Choice) -> float:
    return choice.cycles


def _timed(
    work: DotWorkload, tiles: Mapping[str, int], free: Mapping[str, int], shapes: list[GridSchedule]
) -> Iterator[_Choice]:
    """These tiles and their estimated cycles, under each of the `shapes` of block and the options that go with it."""
    sizes, multiprocessors = {**tiles, **free}, work.variant.target.multiprocessors
    group, items = _group(work, sizes), work.items(sizes)
    fewest_blocks = min(shape.blocks or 1 for shape in shapes)
    # Where threads do the multiplying, they are the limit, and no copy should wait for the other.
    by_threads = any(work.architecture.atom_for(dot).issuer == "every thread" for dot in work.dots)
    for roles, some in itertools.groupby(
        shapes, key=lambda shape: GridSchedule(shape.warps, lookahead=shape.lookahead)
    ):
        if (roles.warps or 4) % 4:
            continue
        one = footprint(work, sizes, roles)
        is_long = work.accumulates_only and one.stage and one.iterations > MOST_STAGES
        for shape in some if one.registers < MOST_REGISTERS else ():
            # Two shallow pipelines lose to ping-pong's one deep one, by more than the estimate sees.
            if is_long and (shape.blocks or 1) > fewest_blocks:
                continue
            clusters = [shape.cluster] if shape.cluster else [1, 2]
            splits = [shape.split] if shape.split else _splits(work, sizes)
            for cluster, split in itertools.product(clusters, splits):
                several_waves = items * split > multiprocessors * (shape.blocks or 1)
                persistent = shape.persistent
                if persistent is None:
                    is_balanced = work.is_even or (cluster == 1 and _pairs_up(work, sizes, one))
                    is_ragged = work.is_ragged or work.ragged_range
                    persistent = bool(shape.pingpong or (several_waves and is_balanced and not is_ragged))
                banded = shape.group or (group if persistent or work.is_even else max(group, UNEVEN_BAND))
                options = replace(shape, persistent=persistent, cluster=cluster, split=split, group=banded)
                gathers = work.is_ragged and one.copies
                idles = items * split <= multiprocessors or by_threads or work.ragged_range or gathers
                if not (idles and shape.pingpong and len(shapes) > 1) and (time := cycles(work, one, options)):
                    yield _Choice(free, options, time)


def _pairs_up(work: DotWorkload, tiles: Mapping[str, int], one: Footprint) -> bool:
    """Whether persistent blocks can pair each long tile with a short one, and the tiles are short enough to gain."""
    count, waves = work.count(work.grid.ranges[-1], tiles), one.items / work.variant.target.multiprocessors
    return count % 2 == 0 and _group(work, tiles) == 1 and waves >= PAIRED_WAVES and one.iterations <= PAIRED_ITERATIONS


def _splits(work: DotWorkload, tiles: Mapping[str, int]) -> list[int]:
    multiprocessors, items = work.variant.target.multiprocessors, work.items(tiles)
    if work.ragged_range:  # many small blocks, which the hardware deals out as others finish
        return [min(max(RAGGED_WAVES * multiprocessors // items, FEWEST_RAGGED_PARTS), MOST_RAGGED_PARTS)]
    return work.useful_splits(tiles, SPLITS)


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
        kind = (*list(choice.tiles.values())[:2], options.pingpong, options.blocks, options.split, options.lookahead)
        seen[kind] += 1
        return seen[kind] - 1

    ranks = [position + REPEAT_PENALTY * repeats(choice) for position, choice in enumerate(choices)]
    return [choice for _, choice in sorted(zip(ranks, choices, strict=True), key=lambda pair: pair[0])]


def _ranked_for_tmem(
    work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule, menu: Iterable[dict[str, int]]
) -> list[_Choice]:
    timed = [
        _Choice(free, _pin(replace(options, group=_group(work, {**tiles, **free})), pinned), time)
        for free in menu
        for time, options in timed_options(work, {**tiles, **free}, pinned)
    ]
    return sorted(timed, key=_by_cycles)


def _group(work: DotWorkload, tiles: Mapping[str, int]) -> int:
    last = [each.axis for each in work.grid.ranges[-2:]]
    if len(last) == 2 and last[0] and last[1]:
        return max(1, BAND_ELEMENTS // size_of(last[0], tiles))
    return 1


def _own_tilings(work: DotWorkload, tiles: Mapping[str, int]) -> list[str]:
    """The first two tilings of a dot that give it independent results: the grid's, or a ragged loop's."""
    in_dots = {free_tiling(axis) for dot in work.dots for axis in (*dot.a.shape, *dot.b.shape)}
    ragged = [work.ragged_range] if work.ragged_range else []
    names = (free_tiling(each.axis) for each in (*ragged, *work.grid.ranges))
    return list(dict.fromkeys(name for name in names if name and name in in_dots and name not in tiles))[:2]


def _dot_tiles(work: DotWorkload, tiles: Mapping[str, int], largest: int, small: bool) -> Iterator[dict[str, int]]:
    """The grid's own tilings vary freely, and its other tilings together."""
    own = _own_tilings(work, tiles)
    others = [name for name in work.open_tilings(tiles) if name not in own]

    def sizes(names: list[str], options: tuple[int, ...]) -> list[int]:
        longest = max(map(work.longest, names), default=0)
        enough = next((size for size in options if size >= longest), options[-1])
        usual = [size for size in options if min(longest, LONG_AXIS) // 32 <= size <= min(enough, largest)] or [largest]
        return [SMALLEST_TILE, *usual] if small and names and usual[0] > SMALLEST_TILE else usual

    depths = (*LOOP_TILES, PACKED_DEPTH) if work.unpacks else LOOP_TILES
    for *firsts, rest in itertools.product(*(sizes([name], GRID_TILES) for name in own), sizes(others, depths)):
        yield dict(zip(own, firsts, strict=True)) | dict.fromkeys(others, rest)  # type: ignore[arg-type]


def _plain(
    work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int, scale: float = 1
) -> _Choice:
    sizes, options = plain_schedule(work, tiles, largest if largest < max(GRID_TILES) else None, scale)
    if not (pinned.warps or pinned.cluster):
        options = over_a_cluster(work, {**tiles, **sizes}, options)
    return _Choice(sizes, _pin(options, pinned))


def _lighter(work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule, largest: int) -> Iterator[_Choice]:
    """The usual tiles of a grid with no dots, then smaller ones and other numbers of warps."""
    first = last = _plain(work, tiles, pinned, largest)
    yield first
    for warps, scale in lighter(first.options.warps or 4):
        options = _pin(replace(first.options, warps=warps, split=None), pinned)
        last = _plain(work, tiles, options, largest, scale)
        yield last
    ones, shrinking = dict.fromkeys(work.open_tilings(tiles), 1), max(last.tiles.values(), default=1)
    yield _Choice(ones, _pin(GridSchedule(warps=16), pinned), cycles=shrinking)  # it has that many more iterations


def _dot_variations(work: DotWorkload) -> list[_Choice]:
    usual = _varied(_ranked(work, {}, GridSchedule(), max(GRID_TILES)))
    shapes = LARGE_CLUSTERS if work.accumulates_only and not work.uses_tmem else ()
    large = (_ranked(work, {}, GridSchedule(cluster=shape), max(GRID_TILES)) for shape in shapes)
    return [*usual[:TRIES], *(choice for ranked in large for choice in ranked[:2]), *usual[TRIES:]]


def _plain_variations(work: DotWorkload) -> list[_Choice]:
    return [_plain(work, {}, GridSchedule(warps=warps), max(GRID_TILES), scale) for warps, scale in VARIATIONS]
