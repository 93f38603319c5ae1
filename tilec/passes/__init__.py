"""The passes that every backend shares, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tilec.ir import Grid, Program
from tilec.ir.verify import Checks, program_problems, refuse
from tilec.passes.algebra import algebra
from tilec.passes.debugging import lower_debugging
from tilec.passes.loops import peel_short_tiles, split_masked_loops, unswitch
from tilec.passes.mask import mask
from tilec.passes.narrow import narrow
from tilec.passes.repeat import load_repeats
from tilec.passes.reshape import align_reshapes
from tilec.passes.simplify import simplify
from tilec.passes.softmax import fold_scales
from tilec.passes.specialise import specialise, tilings
from tilec.passes.split import split
from tilec.passes.unpack import convert_fields
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import Variant

__all__ = ["canonical", "lower", "options_of", "tilings"]

_Pass = tuple[str, Callable[[Program], Program]]


def canonical(variant: Variant, tiles: Mapping[str, int]) -> Program:
    """The variant's program with sized tiles and its loops in their plainest form. The cost models read this."""
    return _run(
        variant.program,
        ("check", lambda program: program),
        ("specialise", lambda program: specialise(program, tiles)),
        ("debugging", lower_debugging),
        ("simplify", simplify),
        ("repeat", lambda program: load_repeats(program, variant.wide)),
        ("unswitch", lambda program: unswitch(program, variant.wide)),
        ("algebra", algebra),
    )


def lower(variant: Variant, schedule: Schedule, peels: bool = False) -> Program:
    """The variant's program with sized tiles, masked padding and narrow integers.

    Every `Const` of the result is in the host program, and is meant to be printed where it is used.
    A backend that cannot peel a loop's short last tile by itself asks for that with `peels`.
    """

    def peeled(program: Program) -> Program:
        lean = [op for op in program.body if isinstance(op, Grid) and options_of(op, schedule).lean]
        return peel_short_tiles(program, variant.wide, lean) if peels else program

    return _run(
        canonical(variant, schedule.tiles),
        ("reshape", align_reshapes),
        ("split", lambda program: split(program, schedule)),
        ("split_masked_loops", lambda program: split_masked_loops(program, variant.wide)),
        ("fold_scales", fold_scales),
        ("mask", mask),
        ("peel_short_tiles", peeled),
        ("unpack", convert_fields),
        ("narrow", lambda program: narrow(program, variant.wide)),
        ("simplify", simplify),  # `mask` and `narrow` leave behind what they replaced, and a cast at each use
    )


def _run(program: Program, *passes: _Pass) -> Program:
    for name, run in passes:
        program = run(program)
        if Checks.after_every_pass:
            refuse(program_problems(program), after=name)
    return program


def options_of(grid: Grid, schedule: Schedule) -> GridSchedule:
    """The options of one launch of a lowered program."""
    return GridSchedule() if grid.position is None else schedule.grid(grid.position)
