"""Replaces a default schedule whose compiled code spills registers. Only the assembler knows whether it does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

from tilec.analysis.grid import Workload
from tilec.backends.resources import Resources
from tilec.errors import ScheduleError
from tilec.ir import Grid
from tilec.schedule import Schedule

_MOST_COMPILED, _MOST_REFUSED = 12, 24  # alternatives for one grid, which bound the time of a first call
_CHANCE_BYTES = 256  # So small a spill may be gone in another shape, even if the model frees no registers there.
_CHANCES = 4  # such shapes that are tried at most
_LEAST_FREED, _MOST_FREED = 8, 48  # registers that an alternative must free beyond those, by how much was spilled
_LEAST_SLOWDOWN, _DOUBLING_BYTES = 1.15, 256
_SERIALISED_SLOWDOWN = 1.2
_LEAN_SLOWDOWN, _LEAN_FREED = 1.1, 32  # what the option `lean` is taken to cost, and the registers that it frees
_SMALLEST_SHARED_TILE = 16
_BESIDE_REGISTERS = dict.fromkeys(("persistent", "group", "cluster", "split"))  # options that hardly change them


@dataclass(frozen=True)
class Alternative:
    """A schedule that differs from the present one in one grid. The figures are the cost model's."""

    schedule: Schedule
    slowdown: float  # its time over the present one's
    freed: float  # how many more registers a thread has to spare
    is_lean: bool = False

    @cached_property
    def shape(self) -> Schedule:
        """What decides a thread's registers."""
        grids = tuple(replace(each, **_BESIDE_REGISTERS) for each in self.schedule.grids)
        return replace(self.schedule, grids=grids)


class _Trial(NamedTuple):
    alternative: Alternative
    found: Resources

    @property
    def rank(self) -> tuple[bool, float]:
        """Whether it spills, and then its cost."""
        slowdown = max(spill_slowdown(self.found.spilled), _SERIALISED_SLOWDOWN if self.found.serialised else 1)
        return self.found.spilled > 0, self.alternative.slowdown * slowdown


def with_lean(alternatives: list[Alternative], position: int) -> list[Alternative]:
    """Each also with the option `lean` for the grid at `position`, fastest first."""

    def lean(each: Alternative) -> Alternative:
        grids = list(each.schedule.grids)
        grids[position] = replace(grids[position], lean=True)
        schedule = replace(each.schedule, grids=tuple(grids))
        return Alternative(schedule, each.slowdown * _LEAN_SLOWDOWN, each.freed + _LEAN_FREED, is_lean=True)

    return sorted([*alternatives, *map(lean, alternatives)], key=lambda each: each.slowdown)


def shared_tilings(works: Sequence[Workload]) -> dict[int, set[str]]:
    """For each grid that runs, by its position, its open tilings that other grids' dots have too."""

    def shared(work: Workload) -> set[str]:
        others = (name for other in works if other is not work and other.dots for name in other.open_tilings({}))
        return set(work.open_tilings({})).intersection(others)

    return {position: shared(work) for position, work in enumerate(works) if work.runs}


def launches_of(position: int, launched: Sequence[Grid]) -> list[int]:
    """The numbers of a grid's own launch, and of the one that merges its parts."""
    number = [grid.position for grid in launched].index(position)
    is_merged = number + 1 < len(launched) and launched[number + 1].position is None
    return [number, number + 1] if is_merged else [number]


def spill_slowdown(spilled: int) -> float:
    """What spilling so many bytes is taken to cost."""
    return _LEAST_SLOWDOWN + spilled / _DOUBLING_BYTES if spilled > 0 else 1


def without_spills(
    pinned: Schedule,
    schedule: Schedule,
    shared: Mapping[int, Set[str]],
    choose: Callable[[Schedule], Schedule],
    assembled: Callable[[int, Schedule], Resources],
    alternatives: Callable[[Schedule, Schedule, int], Iterable[Alternative]],
) -> Schedule:
    """Mends each grid alone. If some still spill, it chooses again with a smaller size for a tiling that they share.

    `shared` has the positions of the grids that run, each with the tilings that other grids' dots have too.
    The sizes shrink until no grid spills. If none can end that, they stay as they were.
    """
    assembled = cache(assembled)

    def mended(pinned: Schedule, schedule: Schedule, position: int) -> tuple[Schedule, bool]:
        others = partial(alternatives, pinned, schedule, position)
        schedule = least_spilling(schedule, partial(assembled, position), others)
        return schedule, assembled(position, schedule).spilled > 0

    spilling = []
    for position in shared:
        schedule, spills = mended(pinned, schedule, position)
        if spills:
            spilling.append(position)

    smaller, given = schedule, pinned
    with suppress(ScheduleError):
        while halved := _halved([shared[position] - pinned.tiles.keys() for position in spilling], smaller.tiles):
            given = replace(given, tiles={**given.tiles, **halved})
            smaller = choose(given)
            for position in dict.fromkeys([*spilling, *shared]):  # the likeliest to fail first
                smaller, spills = mended(given, smaller, position)
                if spills:
                    spilling = [position]
                    break
            else:
                return smaller
    return schedule


def _halved(tilings: list[Set[str]], sizes: Mapping[str, int]) -> dict[str, int]:
    """A smaller size for the largest of the first grid's `tilings`. Nothing, unless each grid has one to shrink."""
    shrinkable = [sorted(name for name in names if sizes[name] > _SMALLEST_SHARED_TILE) for names in tilings]
    if not shrinkable or not all(shrinkable):
        return {}
    name = max(shrinkable[0], key=sizes.__getitem__)
    return {name: 1 << (sizes[name] - 1).bit_length() - 1}


def least_spilling(
    schedule: Schedule, assembled: Callable[[Schedule], Resources], alternatives: Callable[[], Iterable[Alternative]]
) -> Schedule:
    """For one grid, the fastest schedule that is found not to spill. If all do, the one that costs least.

    The `alternatives` come fastest first, and are compiled in that order unless they are hopeless.
    The last try goes to the one that frees most.
    """
    first = _Trial(Alternative(schedule, 1, 0), assembled(schedule))
    left = list(alternatives()) if first.rank > (False, 1) else []
    tried, refused = [first], 0
    while True:
        best = min(tried, key=lambda trial: trial.rank)
        spills, cost = best.rank
        most = max((each.freed for each in left), default=0)
        left = [each for each in left if (spills or each.slowdown < cost) and not _is_hopeless(each, tried, most)]
        if not left or len(tried) > _MOST_COMPILED or refused == _MOST_REFUSED:
            return best.alternative.schedule
        chosen = max(left, key=lambda each: each.freed) if len(tried) == _MOST_COMPILED else left[0]
        left.remove(chosen)
        try:
            tried.append(_Trial(chosen, assembled(chosen.schedule)))
        except ScheduleError:
            refused += 1


def _is_hopeless(each: Alternative, tried: list[_Trial], most: float) -> bool:
    """Whether those that were tried with about as many registers to spare have spilled too much, or too often.

    No more is asked of it than the `most` that any alternative frees.
    The option `lean` may do harm, so a trial with it says nothing of one without.
    """
    against = 0.0
    for trial, found in tried:
        needed = max(min((found.spilled - _CHANCE_BYTES) / 4, _MOST_FREED, most - trial.freed), _LEAST_FREED)
        if each.freed < trial.freed + needed and (each.is_lean or not trial.is_lean):
            against += max(found.spilled / _CHANCE_BYTES, 1 / _CHANCES)
    return against >= 1 or any(each.shape == trial.shape for trial, _ in tried)
