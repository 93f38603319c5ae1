"""The passes that every backend shares, in order."""

from __future__ import annotations

from tilec.ir import Grid, Program
from tilec.passes.mask import mask
from tilec.passes.narrow import narrow
from tilec.passes.simplify import simplify
from tilec.passes.specialise import specialise, tilings
from tilec.passes.split import can_split, split
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import Variant

__all__ = ["can_split", "lower", "options_of", "tilings"]


def lower(variant: Variant, schedule: Schedule) -> Program:
    """The variant's program with sized tiles, masked padding and narrow integers.

    Every `Const` of the result is in the host program, and is meant to be printed where it is used.
    """
    program = simplify(specialise(variant.program, schedule.tiles))
    program = narrow(mask(split(program, schedule)), variant.wide)
    # `mask` and `narrow` leave behind what they replaced, and a cast at each use.
    return simplify(program)


def options_of(grid: Grid, schedule: Schedule) -> GridSchedule:
    """The options of one launch of a lowered program."""
    return GridSchedule() if grid.position is None else schedule.grid(grid.position)
