"""Replaces a default schedule whose compiled code spills registers. Only the assembler knows whether it does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from tilec.errors import ScheduleError
from tilec.schedule import Schedule

_MOST_COMPILED, _MOST_REFUSED = 3, 8  # alternatives for one grid, which bound the time of a first call
_LEAST_FREED, _MOST_FREED = 8, 48  # registers that the next alternative is to free, by how much was spilled
_LEAST_SLOWDOWN, _DOUBLING_BYTES = 1.15, 256
_CHANCE_BYTES = 128  # So small a spill may be gone in another shape, even if that frees no registers.
_MOST_RESHAPED = 2
SERIALISED_BYTES = 16  # a spill that costs as much as waiting for each instruction of every dot


@dataclass(frozen=True)
class Alternative:
    """A schedule that differs from the present one in one grid. The figures are the cost model's."""

    schedule: Schedule
    slowdown: float  # its time over the present one's
    freed: float  # how many more registers a thread has to spare


def spill_slowdown(spilled: int) -> float:
    """What spilling so many bytes is taken to cost. A few, which may lie outside every loop, justify no tiny tile."""
    return _LEAST_SLOWDOWN + spilled / _DOUBLING_BYTES if spilled > 0 else 1


def least_spilling(
    schedule: Schedule, spilled_by: Callable[[Schedule], int], alternatives: Callable[[], Iterable[Alternative]]
) -> Schedule:
    """For one grid. `spilled_by` compiles it, and the `alternatives` come fastest first."""
    spilled = spilled_by(schedule)
    if not spilled:
        return schedule
    left = others = list(alternatives())
    least, freed = spill_slowdown(spilled), 0.0
    compiled = refused = 0
    while spilled and compiled < _MOST_COMPILED and refused < _MOST_REFUSED:
        left = [each for each in left if each.slowdown < least and each.freed >= freed + _LEAST_FREED]
        if not left:
            break
        wanted = min(freed + min(spilled / 4, _MOST_FREED), max(each.freed for each in left))
        trial = next(each for each in left if each.freed >= wanted)
        left.remove(trial)
        try:
            spilled = spilled_by(trial.schedule)
        except ScheduleError:
            refused += 1
            continue
        compiled, freed = compiled + 1, trial.freed
        if (cost := trial.slowdown * spill_slowdown(spilled)) < least:
            least, schedule = cost, trial.schedule
    if compiled or spilled > _CHANCE_BYTES:
        return schedule
    near = [each for each in others if -_MOST_FREED < each.freed or each.schedule.tiles == schedule.tiles]
    return _reshaped(schedule, least, [each for each in near if each.slowdown < least and each.freed <= 0], spilled_by)


def _reshaped(
    schedule: Schedule, cost: float, alternatives: list[Alternative], spilled_by: Callable[[Schedule], int]
) -> Schedule:
    """The first with other tiles or warps that costs less, if it is found soon."""

    def shape(each: Schedule) -> object:
        return each.tiles, [options.warps for options in each.grids]

    shapes = [shape(schedule)]
    for trial in alternatives:
        if shape(trial.schedule) not in shapes and len(shapes) <= _MOST_RESHAPED:
            shapes.append(shape(trial.schedule))
            with suppress(ScheduleError):
                if trial.slowdown * spill_slowdown(spilled_by(trial.schedule)) < cost:
                    return trial.schedule
    return schedule
