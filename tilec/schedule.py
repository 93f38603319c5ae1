"""How a kernel is to be run, as plain data apart from the kernel."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from math import prod
from numbers import Integral
from typing import Any

from tilec.errors import ScheduleError

LARGEST_TILE = 2**20

# The least and the most of each option. No GPU can use more, and each backend checks its own limits after these.
_LIMITS = {
    "warps": (1, 64),
    "stages": (0, 256),
    "blocks": (1, 64),
    "group": (1, 2**30),
    "cluster": (1, 64),
    "split": (1, 2**16),
}


@dataclass(frozen=True)
class GridSchedule:
    """The options of one launch. `None` leaves the choice to the backend."""

    warps: int | None = None  # that compute; four make a warp group
    stages: int | None = None  # in each pipeline of loads; 0 loads without one
    blocks: int | None = None  # resident on one multiprocessor, which divides its registers and memory
    persistent: bool | None = None  # launch only the resident blocks, and loop over the iterations
    group: int | None = None  # visit the last two grid axes in bands of this many rows, for the L2
    # Neighbouring iterations that share their common loads: how many, or how many along each of the last two axes.
    cluster: int | tuple[int, int] | None = None
    pingpong: bool | None = None  # two consumers take alternate iterations
    split: int | None = None  # parts of the reduction loop, summed in a fixed order
    overlap_launch: bool | None = None  # programmatic dependent launch
    lookahead: bool | None = None  # a further warpgroup runs a recurrence's dots that do not need its state
    lean: bool | None = None  # spend instructions to keep fewer values in registers

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            value = getattr(self, name)
            is_shape = name == "cluster" and isinstance(value, tuple) and len(value) == 2
            for each in value if is_shape else (value,):
                if value is not None and not (isinstance(each, Integral) and least <= int(each) <= most):
                    raise _not_in_range(name, each, least, most)

    @property
    def cluster_size(self) -> int:
        return prod(self.cluster) if isinstance(self.cluster, tuple) else self.cluster or 1


@dataclass(frozen=True)
class Schedule:
    """Tile sizes by loop name, and the options of each grid in order. What is left out is chosen."""

    tiles: Mapping[str, int] = field(default_factory=dict)
    grids: tuple[GridSchedule, ...] = ()

    def grid(self, position: int) -> GridSchedule:
        return self.grids[position] if position < len(self.grids) else GridSchedule()

    def __hash__(self) -> int:
        return hash((frozenset(self.tiles.items()), self.grids))


_SWITCHES = tuple(option.name for option in fields(GridSchedule) if str(option.type).startswith("bool"))
_OPTIONS = tuple(option.name for option in fields(GridSchedule))
_LATER = ("lookahead", "lean")  # Schedules that were stored before these were options may size loops of their names.
_ENTRY = re.compile(r"(?:(?P<scope>tile|\d{1,9})\.)?(?P<name>[^=]+)=(?P<value>\w+)")


def parse_schedule(text: str, grids: int) -> Schedule:
    """Reads `m=128 k=64 stages=4 1.warps=8` for a kernel of `grids` grids.

    A name is an option or else a loop. An option applies to every grid unless a grid's number, from 0,
    precedes it. `tile.group=8` sizes a loop that has an option's name.
    """
    tiles: dict[str, int] = {}
    options: list[dict[str, Any]] = [{} for _ in range(grids)]
    for entry in text.replace(",", " ").split():
        match = _ENTRY.fullmatch(entry)
        if not match:
            raise ScheduleError(f"cannot read {entry!r} in the schedule", hint="write it like 'm=128 stages=4'")
        scope, name, value = match.group("scope", "name", "value")
        if scope == "tile" or (scope is None and (name not in _OPTIONS or (name in _LATER and value.isdigit()))):
            tiles[name] = _integer(name, value, 1, LARGEST_TILE)
            continue
        if name not in _OPTIONS:
            raise ScheduleError(f"{name!r} is not a schedule option", hint=f"the options are {', '.join(_OPTIONS)}")
        if scope and int(scope) >= grids:
            raise ScheduleError(f"the schedule names grid {scope}, but the kernel has {grids}, numbered from 0")
        setting = _setting(name, value)
        for grid in [options[int(scope)]] if scope else options:
            grid[name] = setting
    return Schedule(tiles, tuple(GridSchedule(**grid) for grid in options))


def format_schedule(schedule: Schedule) -> str:
    """The text that `parse_schedule` reads back."""
    entries = [f"{'tile.' * (name in _OPTIONS)}{name}={size}" for name, size in schedule.tiles.items()]
    for position, grid in enumerate(schedule.grids):
        scope = f"{position}." if len(schedule.grids) > 1 else ""
        entries += [f"{scope}{name}={_text(value)}" for name, value in asdict(grid).items() if value is not None]
    return " ".join(entries)


def _setting(name: str, value: str) -> int | tuple[int, ...]:
    if name in _SWITCHES:
        return _switch(name, value)
    if name == "cluster" and re.fullmatch(r"\d+x\d+", value):
        return tuple(_integer(name, each, *_LIMITS[name]) for each in value.split("x"))
    return _integer(name, value, *_LIMITS[name])


def _text(setting: int | tuple[int, ...]) -> str:
    return "x".join(map(str, setting)) if isinstance(setting, tuple) else str(setting).lower()


def _integer(name: str, value: str, least: int, most: int) -> int:
    if not re.fullmatch(r"\d{1,20}", value) or not least <= int(value) <= most:
        raise _not_in_range(name, value, least, most)
    return int(value)


def _not_in_range(name: str, value: object, least: int, most: int) -> ScheduleError:
    return ScheduleError(f"the schedule gives {name}={value}, but it must be an integer from {least} to {most}")


def _switch(name: str, value: str) -> bool:
    if value.lower() not in ("true", "false", "1", "0"):
        raise ScheduleError(f"the schedule gives {name}={value}, but it must be true or false")
    return value.lower() in ("true", "1")
