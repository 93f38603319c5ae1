"""Lets the lengths of a product share a few schedules, since each new one takes a second or two to compile.

The best tiles of a product change with almost every row count, as they must fill whole waves. So the lengths are cut
into bands. A band keeps the schedules of the few lengths that between them serve it best by the cost model, and a call
takes the fastest of those. The choice depends on the call alone, and not on those before it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import NamedTuple

from tilec.analysis.grid import free_tiling
from tilec.backends.cutedsl.tuning.search import choose_schedule, predicted_cycles
from tilec.backends.cutedsl.tuning.workload import DotWorkload, workloads
from tilec.errors import ScheduleError
from tilec.ir import Grid
from tilec.schedule import Schedule, format_schedule, parse_schedule
from tilec.variant import Variant


class Band(NamedTuple):
    shortest: int
    lengths: tuple[int, ...]  # that stand for all of it
    kept: int  # schedules


BANDS = (  # which keep 16 schedules in all
    Band(1, (8, 16, 32, 64), 4),
    Band(65, tuple(range(128, 1025, 64)), 8),
    Band(1025, (*range(1152, 2049, 128), *range(2560, 4097, 512), 5120, 6144, 8192), 4),
)
SLOWDOWN_POWER = 8  # so that one length that loses much counts for more than many that lose little
POWER_OF_TWO_WEIGHT = 4  # such lengths are the commonest


def serving_sizes(
    variant: Variant,
    sizes: Mapping[str, int],
    stored: Mapping[str, Mapping[int, str]],
    remembered: Callable[[tuple[object, ...], Callable[[], str]], str],
) -> Mapping[str, int]:
    """The sizes whose schedule this call is to use. `stored` has, by dimension, the schedules of its other values.

    `remembered(key, choose)` keeps a band's schedules for later calls and processes.
    """
    works = workloads(variant, sizes)
    name = _rows(works, sizes)
    band = next((band for band in BANDS if name and band.shortest <= sizes[name] <= band.lengths[-1]), None)
    if not name or not band:
        return sizes
    tuned = sorted(each for each in stored.get(name, {}).items() if band.shortest <= each[0] <= band.lengths[-1])
    others = {other: size for other, size in sorted(sizes.items()) if other != name}

    def choose() -> str:
        kept = _kept(variant, others, name, band, tuned)
        return json.dumps([(length, format_schedule(schedule)) for length, schedule in kept.items()])

    kept = dict(json.loads(remembered((*others.items(), band.shortest, *tuned), choose)))
    best = min(kept, key=lambda length: predicted_cycles(works, parse_schedule(kept[length], len(works))))
    return {**sizes, name: best}


def _kept(
    variant: Variant, others: Mapping[str, int], name: str, band: Band, tuned: Sequence[tuple[int, str]]
) -> dict[int, Schedule]:
    """A band's schedules, by the length that each was made for. The stored ones are always among them."""
    grids = sum(isinstance(op, Grid) for op in variant.program.body)

    def at(length: int) -> dict[str, int]:
        return {**others, name: length}

    stored = {}
    for length, text in tuned:
        with suppress(ScheduleError):  # the call that it was stored for gives the warning
            stored[length] = choose_schedule(variant, at(length), parse_schedule(text, grids))
    offered = {
        length: stored.get(length) or choose_schedule(variant, at(length), Schedule()) for length in band.lengths
    }
    offered |= stored
    table = {}
    for length in band.lengths:
        works = workloads(variant, at(length))
        table[length] = {made_for: predicted_cycles(works, schedule) for made_for, schedule in offered.items()}
    distinct = list({schedule: length for length, schedule in stored.items()}.values())
    return {
        length: offered[length] for length in _best_few(list(offered), distinct, band.kept, partial(_regret, table))
    }


def _rows(works: Sequence[DotWorkload], sizes: Mapping[str, int]) -> str | None:
    """The dimension that counts a plain product's rows. Other kernels have few schedules as it is."""
    with_dots = [work for work in works if work.dots]
    if len(with_dots) != 1 or not with_dots[0].accumulates_only:
        return None
    (work,) = with_dots
    rows = work.dots[0].result.shape[0]
    stops = (each.stop.name for each in work.grid.ranges if each.axis == rows and free_tiling(rows))
    return next((name for name in stops if name in sizes), None)


def _regret(table: Mapping[int, Mapping[int, float]], chosen: Sequence[int]) -> float:
    total = 0.0
    for length, cycles in table.items():
        if (best := min(cycles.values())) < inf:
            weight = POWER_OF_TWO_WEIGHT if length.bit_count() == 1 else 1
            total += weight * (min(cycles[each] for each in chosen) / best) ** SLOWDOWN_POWER
    return total


def _best_few(offered: list[int], fixed: list[int], count: int, regret: Callable[[list[int]], float]) -> list[int]:
    """Adds to `fixed` greedily, and then gives each addition one chance to be exchanged."""

    def best_beside(others: list[int]) -> int:
        return min(offered, key=lambda each: regret([*fixed, *others, each]))

    added: list[int] = []
    for _ in range(count - len(fixed)):
        added.append(best_beside(added))
    for _ in range(len(added)):
        added = [*added[1:], best_beside(added[1:])]
    return fixed + added
