"""Has the producers hand registers to the compute role by `setmaxnreg`, if it needs more than an equal share.

    8 compute warps and a loader start with 168 each      ->      compute: 232, loader and 3 idle warps: 40

The pool is what the block's warps start with. `setmaxnreg` waits until the pool has what it asks for, so asking for
more would hang. The role `lookahead` keeps what it starts with.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import CopyAsync, LoadGlobal, MaskTail, Plan, StoreTmem, Umma
from tilec.backends.cutedsl.plan.registers import (
    ADDRESS_REGISTERS,
    LEAST_REALLOCATED,
    launch_registers,
    reallocated_registers,
    register_pressure,
    registers_of,
)
from tilec.errors import ScheduleError
from tilec.ir.walk import walk

LEAST_AT_LAUNCH = 32
FOR_CORRECTION = 96  # ptxas overlaps the subtiles that it rescales, and with fewer registers spills


def allocate_registers(plan: Plan) -> Plan:
    architecture, (compute, *ahead), producers = plan.architecture, plan.computing, plan.producers
    equal_share = launch_registers(architecture, plan.warps, plan.resident)
    if plan.warps > architecture.most_warps or equal_share < LEAST_AT_LAUNCH:
        message = f"{plan.resident} resident blocks of {plan.warps} warps do not fit"
        raise ScheduleError(message, plan.grid.location, "use fewer of either")

    pressure = register_pressure(compute.body)
    # A store to TMEM takes its tile in consecutive registers, which often means a copy.
    stores_operands = any(isinstance(op, Umma) for op in walk(compute.body))
    needed = max(pressure + ADDRESS_REGISTERS * stores_operands, register_pressure(compute.body, (LoadGlobal,)))
    # A 16-bit operand is masked as f32.
    masked = (op.result for op in walk(compute.body) if isinstance(op, MaskTail) and op.result.dtype.itemsize == 2)
    needed = max(needed, 2 * max(map(registers_of, masked), default=0))
    if not producers or needed + ADDRESS_REGISTERS <= equal_share:
        return plan

    takers, givers = compute.all_warps // 4, -(-sum(role.all_warps for role in producers) // 4)  # warpgroups
    kept = 40 if len(producers) > 1 or takers < 3 else 32
    gained = reallocated_registers(architecture, plan.options, kept, givers)
    if plan.options.lean:
        kept = LEAST_REALLOCATED
    elif pressure + len(producers) * ADDRESS_REGISTERS > gained:
        kept = LEAST_REALLOCATED if len(producers) == 1 else 32  # a loader works mostly in uniform registers
    for role in producers:
        if any(isinstance(op, CopyAsync) for op in walk(role.body)):
            kept = max(kept, -(-(register_pressure(role.body) + ADDRESS_REGISTERS) // 8) * 8)
        if any(isinstance(op, StoreTmem) for op in walk(role.body)):
            kept = max(kept, FOR_CORRECTION)
    gained = reallocated_registers(architecture, plan.options, kept, givers)
    if gained <= equal_share:
        return plan
    at_launch = launch_registers(architecture, 4 * (takers + len(ahead) + givers), plan.resident)
    if givers > 1:  # the compute role may be unable to use all that two warpgroups could give
        kept = (at_launch * (takers + givers) - gained * takers) // givers // 8 * 8
    counts = [gained] + [at_launch] * len(ahead) + [kept] * len(producers)
    return replace(plan, roles=tuple(replace(role, registers=n) for role, n in zip(plan.roles, counts, strict=True)))
