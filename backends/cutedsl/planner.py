"""Plans a launch: a flat list of passes, each from a plan to a plan.

A pass that finds nothing to do, as `two_cta` does on Hopper, gives the plan back unchanged.
"""

from __future__ import annotations

from collections.abc import Callable

from tilec.analysis.bounds import Bounds
from tilec.backends.cutedsl.passes.allocate_registers import allocate_registers
from tilec.backends.cutedsl.passes.allocate_shared import allocate_shared
from tilec.backends.cutedsl.passes.allocate_tmem import allocate_tmem
from tilec.backends.cutedsl.passes.assign_layouts import assign_layouts
from tilec.backends.cutedsl.passes.async_copies import async_copies
from tilec.backends.cutedsl.passes.barriers import barriers
from tilec.backends.cutedsl.passes.complete_options import complete_options
from tilec.backends.cutedsl.passes.constant_operands import constant_operands
from tilec.backends.cutedsl.passes.copy_operands import copy_operands
from tilec.backends.cutedsl.passes.delay_dots import delay_dots
from tilec.backends.cutedsl.passes.dependent_launch import dependent_launch
from tilec.backends.cutedsl.passes.dequantise import dequantise
from tilec.backends.cutedsl.passes.elect_warp import elect_warp
from tilec.backends.cutedsl.passes.epilogue import epilogue
from tilec.backends.cutedsl.passes.epilogue_subtiles import epilogue_subtiles
from tilec.backends.cutedsl.passes.fast_divide import fast_divide
from tilec.backends.cutedsl.passes.feed_mma import feed_mma
from tilec.backends.cutedsl.passes.flatten_masks import flatten_masks
from tilec.backends.cutedsl.passes.hoist_loads import hoist_loads
from tilec.backends.cutedsl.passes.interior import interior
from tilec.backends.cutedsl.passes.launch_control import launch_control
from tilec.backends.cutedsl.passes.load_once import load_once
from tilec.backends.cutedsl.passes.lookahead import lookahead
from tilec.backends.cutedsl.passes.mailboxes import mailboxes
from tilec.backends.cutedsl.passes.mma_warp import mma_warp
from tilec.backends.cutedsl.passes.order_dots import order_dots
from tilec.backends.cutedsl.passes.pack_ctas import pack_ctas
from tilec.backends.cutedsl.passes.pad import pad
from tilec.backends.cutedsl.passes.partial_boxes import partial_boxes
from tilec.backends.cutedsl.passes.peel import peel
from tilec.backends.cutedsl.passes.pingpong import pingpong
from tilec.backends.cutedsl.passes.predicate import predicate
from tilec.backends.cutedsl.passes.prefetch import prefetch
from tilec.backends.cutedsl.passes.release_late import release_late
from tilec.backends.cutedsl.passes.schedule import schedule
from tilec.backends.cutedsl.passes.select_atoms import select_atoms
from tilec.backends.cutedsl.passes.share_loads import share_loads
from tilec.backends.cutedsl.passes.simplify import simplify
from tilec.backends.cutedsl.passes.skip_rescales import skip_rescales
from tilec.backends.cutedsl.passes.specialise_warps import specialise_warps
from tilec.backends.cutedsl.passes.start_and_exit import start_and_exit
from tilec.backends.cutedsl.passes.swap_operands import swap_operands
from tilec.backends.cutedsl.passes.take_turns import take_turns
from tilec.backends.cutedsl.passes.thread_sums import thread_sums
from tilec.backends.cutedsl.passes.tile_scheduler import tile_scheduler
from tilec.backends.cutedsl.passes.two_cta import two_cta
from tilec.backends.cutedsl.passes.unroll import unroll
from tilec.backends.cutedsl.passes.vector_warps import vector_warps
from tilec.backends.cutedsl.passes.vectorise import vectorise
from tilec.backends.cutedsl.plan import Plan, Role
from tilec.backends.cutedsl.plan.verifier import plan_problems
from tilec.backends.cutedsl.targets import architecture_of
from tilec.errors import TilecError
from tilec.ir import Grid, Program
from tilec.ir.verify import Checks, refuse
from tilec.passes import lower, options_of
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import Variant

PASSES: tuple[Callable[[Plan], Plan], ...] = (
    # The dots and the sizes of tiles
    complete_options,
    dequantise,
    select_atoms,
    swap_operands,
    pad,
    # Memory accesses, work items and roles
    predicate,
    async_copies,
    tile_scheduler,
    specialise_warps,
    vector_warps,
    lookahead,
    assign_layouts,
    mma_warp,
    feed_mma,
    epilogue,
    epilogue_subtiles,
    constant_operands,
    # The order of work, and the waits
    order_dots,
    delay_dots,
    thread_sums,
    schedule,
    release_late,
    pingpong,
    allocate_tmem,
    two_cta,
    launch_control,
    # Resources and synchronisation
    allocate_shared,
    mailboxes,
    load_once,
    barriers,
    take_turns,
    start_and_exit,
    allocate_registers,
    # Local improvements
    vectorise,
    peel,
    flatten_masks,
    skip_rescales,
    fast_divide,
    unroll,
    prefetch,
    interior,
    share_loads,
    hoist_loads,
    dependent_launch,
    partial_boxes,
    elect_warp,
    pack_ctas,
    copy_operands,
    simplify,
)
PASS_NAMES = tuple(each.__name__ for each in PASSES)


def plan_program(variant: Variant, chosen: Schedule, after: str | None = None) -> tuple[Program, list[Plan]]:
    """The lowered program, and a plan for each of its grids, finished or as it is `after` the pass of that name."""
    architecture_of(variant.target)
    program = lower(variant, chosen)
    bounds = Bounds(program, variant.wide)
    grids = [op for op in program.body if isinstance(op, Grid)]
    return program, [plan_grid(grid, options_of(grid, chosen), variant, bounds, after) for grid in grids]


def plan_grid(grid: Grid, options: GridSchedule, variant: Variant, bounds: Bounds, after: str | None = None) -> Plan:
    """`grid` is from a lowered program, which `bounds` describes."""
    if after not in (None, *PASS_NAMES):
        raise TilecError(f"the planner has no pass called {after!r}", hint=f"its passes are {', '.join(PASS_NAMES)}")
    compute = Role("compute", options.warps or 4, grid.body, computes=True)
    plan = Plan(grid, options, variant, bounds, architecture_of(variant.target).for_grid(grid), roles=(compute,))
    for run in PASSES:
        before, plan = plan, run(plan)
        if Checks.after_every_pass and (plan is not before or run is PASSES[-1]):
            refuse(plan_problems(plan, finished=run is PASSES[-1]), after=run.__name__)
        if run.__name__ == after:
            break
    return plan
