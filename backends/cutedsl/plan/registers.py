"""Counts registers: those that a role's tiles need, and those that a launch can give it."""

from __future__ import annotations

from math import prod

from tilec.backends.cutedsl.plan.lookahead import LOOKAHEAD_WARPS
from tilec.backends.cutedsl.plan.memory import layout_of
from tilec.backends.cutedsl.plan.operations import MaskTail, Mma, WarpMma
from tilec.backends.cutedsl.plan.structure import Plan, Role
from tilec.backends.cutedsl.targets import Architecture, MmaAtom
from tilec.ir import Arrange, Block, For, If, Op, Reshape, Value
from tilec.ir.walk import blocks, definitions, free_values, results, walk
from tilec.schedule import GridSchedule

MOST_REGISTERS = 255  # that an instruction can name
LEAST_REALLOCATED, MOST_REALLOCATED = 24, 240  # that `setmaxnreg` leaves a thread, and that it is asked for
ADDRESS_REGISTERS = 40  # an allowance for what is not a tile


def registers_of(value: Value) -> int:
    return -(-prod(layout_of(value).fragment) * max(value.dtype.itemsize, 2) // 4)


def tile_registers(body: Block) -> dict[Value, int]:
    """The registers of each tile. A broadcast only names its operand's again."""
    broadcasts = {op.result for op in walk(body) if isinstance(op, Arrange) and len(op.dims) < len(op.result.shape)}
    broadcasts |= {op.result for op in walk(body) if isinstance(op, Reshape) and op.operand in broadcasts}
    tiles = (value for value in (*definitions(body), *free_values(body)) if value.shape)
    return {value: registers_of(value) for value in tiles if value not in broadcasts}


def register_pressure(body: Block, also_at: tuple[type[Op], ...] = ()) -> int:
    """An estimate of the most registers that a thread's tiles hold from one dot, loop or store to the next.

    Between those, ptxas interleaves the arithmetic element by element, so intermediate tiles never exist whole.
    `also_at` names other kinds of operation whose results do.
    """
    sizes = tile_registers(body)

    def size(values: tuple[Value, ...]) -> int:
        return sum(sizes.get(value, 0) for value in values)

    def peak(block: Block, live: set[Value]) -> int:
        most = size(tuple(live))
        for op in reversed(block):
            inputs = set(free_values((op,)))
            live = live - set(results(op))
            if isinstance(op, If):  # only one side runs, so neither keeps the other's inputs
                sides = ((op.then, op.then_yields), (op.otherwise, op.otherwise_yields))
                most = max(most, size((*live, *inputs)), *(peak(side, live | set(ends)) for side, ends in sides))
            elif blocks(op) or isinstance(op, (Mma, WarpMma, *also_at)) or not results(op):
                across = live | (inputs - _overwritten(op))
                yields = {*getattr(op, "yields", ()), *_carried_operands(op)}
                most = max(most, size((*across, *results(op))), *(peak(inner, across | yields) for inner in blocks(op)))
            live |= inputs
        return most

    return peak(body, set())


def _carried_operands(op: Op) -> set[Value]:
    """The tiles that a loop carries for a dot, which is still reading them while their successors are computed."""
    if not isinstance(op, For):
        return set()
    operands = {operand for each in op.body if isinstance(each, Mma) for operand in (each.a, each.b)}
    return {value for value in op.carried if value in operands}


def _overwritten(op: Op) -> set[Value | None]:
    """The inputs whose registers the results take over."""
    if isinstance(op, MaskTail):
        return {op.operand}
    return {*getattr(op, "initial", ()), getattr(op, "accumulator", None), getattr(op, "overwrites", None)}


def launch_registers(architecture: Architecture, warps: int, resident: int) -> int:
    """What each thread starts with, if `resident` blocks of `warps` warps are to fit a multiprocessor."""
    warps_per_scheduler = -(-warps * resident // 4)
    return min(MOST_REGISTERS, architecture.lane_registers // warps_per_scheduler // 8 * 8)


def registers_for(plan: Plan, role: Role) -> int:
    return role.registers or launch_registers(plan.architecture, plan.warps, plan.resident)


def reallocated_registers(architecture: Architecture, options: GridSchedule, kept: int, givers: int = 1) -> int:
    """What each thread of the compute role can have, once `givers` warpgroups have given up all but `kept`.

    The role `lookahead` keeps what it starts with.
    """
    takers = (options.warps or 4) * (2 if options.pingpong else 1) // 4
    at_launch = launch_registers(architecture, computing_warps(options) + 4 * givers, options.blocks or 1)
    pool = at_launch * (takers + givers)
    return min(MOST_REALLOCATED, (pool - kept * givers) // takers // 8 * 8)


def computing_warps(options: GridSchedule) -> int:
    return (options.warps or 4) * (2 if options.pingpong else 1) + LOOKAHEAD_WARPS * bool(options.lookahead)


def compute_registers(plan: Plan, role: Role | None = None) -> int:
    """The most that `allocate_registers` could give a computing thread, for the passes that come before it."""
    if role and role is not plan.compute:
        return launch_registers(plan.architecture, computing_warps(plan.options) + 4, plan.resident)
    return reallocated_registers(plan.architecture, plan.options, LEAST_REALLOCATED)


def most_registers(architecture: Architecture, options: GridSchedule, threads_copy: bool = False) -> int:
    """What a computing thread can have under these options, if a loader hands over those that it does not need."""
    warps, blocks = computing_warps(options), options.blocks or 1
    reallocated = reallocated_registers(architecture, options, 56 if threads_copy else 32 if warps > 8 else 40)
    return min(max(launch_registers(architecture, warps + 1, blocks), reallocated), MOST_REALLOCATED)


def widest_instruction(architecture: Architecture, options: GridSchedule) -> int:
    """ptxas fits each wgmma into the registers that a block starts with, whatever the roles reallocate later."""
    warps = computing_warps(options) + 4
    for_accumulator = launch_registers(architecture, warps, options.blocks or 1) - 32
    return max(8, min(max(atom.most_columns for atom in architecture.atoms), 2 * for_accumulator))


def parks_operands(atom: MmaAtom, warps: int) -> bool:
    """Whether a computed A operand that its loop does not change waits in shared memory, as a loaded one does.

    Several warpgroups are shorter of registers than of shared memory. A single one shares that with other blocks.
    """
    return atom.asynchronous and atom.accumulator != "tmem" and warps > atom.group_warps
