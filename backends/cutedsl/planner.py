"""Plans a launch: the passes, in order."""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.aliasing import written_once
from tilec.analysis.bounds import Bounds
from tilec.analysis.grid import axes_of
from tilec.backends.cutedsl.blackwell.ahead import issue_ahead
from tilec.backends.cutedsl.blackwell.columns import use_tensor_memory
from tilec.backends.cutedsl.blackwell.pair import pair_blocks
from tilec.backends.cutedsl.blackwell.pieces import read_in_pieces
from tilec.backends.cutedsl.blackwell.rewriting import Draft
from tilec.backends.cutedsl.blackwell.steal import steal_work
from tilec.backends.cutedsl.blackwell.target import BLACKWELL, TensorShape, column_budget, uses_tensor_memory
from tilec.backends.cutedsl.context import Context
from tilec.backends.cutedsl.layout import MmaShape
from tilec.backends.cutedsl.passes.allocate import allocate_memory, allocate_registers, registers_of, widest_instruction
from tilec.backends.cutedsl.passes.drain import await_releases
from tilec.backends.cutedsl.passes.edges import make_edges_explicit
from tilec.backends.cutedsl.passes.eight_bits import promote_sums, widen_unfit_dots
from tilec.backends.cutedsl.passes.epilogue import stage_stores
from tilec.backends.cutedsl.passes.layouts import assign_layouts
from tilec.backends.cutedsl.passes.loads_first import loads_first
from tilec.backends.cutedsl.passes.orient import Orientation
from tilec.backends.cutedsl.passes.overlap import overlap
from tilec.backends.cutedsl.passes.pad import pad
from tilec.backends.cutedsl.passes.peel import peel_short_tiles
from tilec.backends.cutedsl.passes.persist import distribute, tenants_of
from tilec.backends.cutedsl.passes.pingpong import take_turns
from tilec.backends.cutedsl.passes.place import Placement, place_loads
from tilec.backends.cutedsl.passes.prefetch import first_tiles
from tilec.backends.cutedsl.passes.reciprocals import use_reciprocals
from tilec.backends.cutedsl.passes.roles import Pipeline, split_roles
from tilec.backends.cutedsl.passes.strips import spare_full_tiles
from tilec.backends.cutedsl.passes.synchronise import synchronise
from tilec.backends.cutedsl.passes.vectorise import vectorise
from tilec.backends.cutedsl.plan import Plan, Role
from tilec.errors import NOWHERE, BackendError, ScheduleError
from tilec.ir import Axis, Block, Dot, Grid, Program, Tensor
from tilec.ir.walk import results, walk
from tilec.passes import lower, options_of
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import Target, Variant

ARCHITECTURES = ("sm_90a", *BLACKWELL)
MOST_REGISTERS = 1024  # in one thread's part of a tile; beyond 255 they spill, and compile ever more slowly
PIECE_BYTES = (16384, 8192, 4096)
DEEP_ENOUGH = 5  # stages


def require_supported(target: Target) -> None:
    if target.arch not in ARCHITECTURES:
        message = f"the CuTe DSL backend compiles for {', '.join(ARCHITECTURES)} only, not for {target.arch}"
        raise BackendError(message, hint="use the triton backend")


def plan_program(variant: Variant, schedule: Schedule) -> tuple[Program, list[Plan]]:
    """The lowered program, and a plan for each of its grids."""
    require_supported(variant.target)
    program = lower(variant, schedule)
    bounds = Bounds(program, variant.wide)
    grids = [op for op in program.body if isinstance(op, Grid)]
    return program, [plan_grid(grid, options_of(grid, schedule), variant, bounds) for grid in grids]


def plan_grid(grid: Grid, options: GridSchedule, variant: Variant, bounds: Bounds) -> Plan:
    """`grid` is from a lowered program, which `bounds` describes."""
    grid = widen_unfit_dots(grid, variant)
    grid = grid if variant.target.arch in BLACKWELL else promote_sums(grid)
    dots = [op for op in walk(grid.body) if isinstance(op, Dot)]
    options = _completed(options, grid, bool(dots))
    assert options.warps and options.cluster
    blocks, tensor_memory = options.blocks or 1, uses_tensor_memory(variant.target, dots)
    if tensor_memory and options.pingpong:
        hint = "leave it out: a persistent grid already runs one tile's epilogue under the next one's dots"
        raise ScheduleError(f"there is no ping-pong on {variant.target.arch}", grid.location, hint)

    transposed = Orientation(grid.body).choose(_capacity, max(1, options.warps // 4))
    kind = TensorShape if tensor_memory else MmaShape
    geometry = pad(axes_of(grid), dots, transposed, options.warps, _capacity, widest_instruction(options), kind)
    context = Context(variant, bounds, geometry)
    once = written_once(grid.body, bounds)
    body = make_edges_explicit(grid, context)
    placement = place_loads(body, context) if options.stages != 0 else Placement()
    if options.pingpong and not placement.bulk:
        raise ScheduleError("ping-pong needs a pipeline of loads, and there is none", grid.location)
    launch = distribute(grid, body, placement, options, context, steals=tensor_memory)

    roles, pipelines = split_roles(launch, placement, options.cluster, context)
    roles = [replace(role, body=assign_layouts(role.body, role.warps, context)) for role in roles]
    _check_size(roles[0].body)
    if tensor_memory:
        roles, pipelines = issue_ahead(Draft(roles, pipelines), column_budget(blocks), options.cluster, context)
    body, staging = _staged_stores(roles, pipelines, once, options, context)
    body = read_in_pieces(body) if tensor_memory else body
    body = overlap(body, pipelines, may_lag=options.stages != 1 and not tensor_memory)
    roles[0], turns = (
        take_turns(replace(roles[0], body=body)) if options.pingpong else (replace(roles[0], body=body), [])
    )
    if tensor_memory:
        draft = use_tensor_memory(Draft(roles, pipelines), column_budget(blocks), grid.location)
        draft = pair_blocks(draft, options.cluster, launch.item, context)
        roles, pipelines = steal_work(draft, launch, options.cluster)

    memory = allocate_memory(roles, pipelines + staging + turns, options, variant.target, grid.location)
    roles[0] = replace(roles[0], body=synchronise(roles[0].body, options.warps, memory, once))
    roles = await_releases(roles, memory)
    roles = allocate_registers(roles, blocks, grid.location)
    roles = [replace(role, body=vectorise(role.body, context)) for role in roles]
    roles[0] = replace(roles[0], body=peel_short_tiles(roles[0].body))
    setup, roles = use_reciprocals(launch.setup, roles, bounds)
    roles = roles if dots else [replace(role, body=loads_first(role.body)) for role in roles]

    options = replace(options, stages=max((memory.slots[each.ring] for each in pipelines if each.deepens), default=0))
    notes = tuple(dict.fromkeys(context.notes))
    early = (
        first_tiles(roles[1].body, blocks) if placement.bulk and options.overlap_launch and not tensor_memory else ()
    )
    roles[1:2] = [replace(loader, body=spare_full_tiles(loader.body)) for loader in roles[1:2]]
    plan = Plan(grid, options, setup, launch.blocks, options.cluster or 1, tuple(roles), memory, notes, early)
    return plan if tensor_memory else replace(plan, tenants=tenants_of(plan))


def _staged_stores(
    roles: list[Role], pipelines: list[Pipeline], once: set[Tensor], options: GridSchedule, context: Context
) -> tuple[Block, list[Pipeline]]:
    """Larger pieces take fewer barriers, but are not worth a stage of a shallow pipeline."""

    def depth(staged: tuple[Block, list[Pipeline]]) -> int:
        trial = [replace(roles[0], body=staged[0], copies=2 if options.pingpong else 1), *roles[1:]]
        try:
            memory = allocate_memory(trial, pipelines + staged[1], options, context.variant.target, NOWHERE)
        except ScheduleError:
            return -1
        return min(max((memory.slots[each.ring] for each in pipelines if each.deepens), default=0), DEEP_ENOUGH)

    return max((stage_stores(roles[0].body, once, size, context) for size in PIECE_BYTES), key=depth)


def _capacity(axis: Axis) -> int:
    return axis.capacity


def _completed(options: GridSchedule, grid: Grid, has_dots: bool) -> GridSchedule:
    """The plainest choice for what is still open, which is nothing if the cost model has been asked."""
    warps, cluster = options.warps or 4, options.cluster or 1
    if has_dots and warps % 4:
        raise ScheduleError(f"dots need whole warpgroups, and warps={warps} is no multiple of 4", grid.location)
    if cluster not in (1, 2, 4):
        raise ScheduleError(f"cluster={cluster}, but a cluster has 1, 2 or 4 blocks", grid.location)
    if options.pingpong and options.persistent is False:
        raise ScheduleError("ping-pong needs a persistent grid", grid.location)
    persistent = bool(options.persistent or options.pingpong)
    early = options.overlap_launch is not False
    blocks = options.blocks or (1 if has_dots or persistent else None)  # None leaves the registers to ptxas
    return replace(options, warps=warps, cluster=cluster, blocks=blocks, persistent=persistent, overlap_launch=early)


def _check_size(body: Block) -> None:
    for op in walk(body):
        for value in results(op):
            if registers_of(value) > MOST_REGISTERS:
                shape = " x ".join(f"{axis.name} ({axis.capacity})" for axis in value.shape)
                hint = "loop over a large dimension with tc.tiles, or use smaller tiles or more warps"
                raise ScheduleError(f"a tile of {shape} is too large for a block to hold", op.location, hint)
