"""Applies an epilogue's masks without a branch, where the branch would overflow the registers.

    p = mask_tail(exp(acc)), if the tile is short    ->    p = mask_tail(exp(acc)), always
    total = sum(p);  best = max(acc)                       total = sum(p);  best = max(acc)

A branch needs its whole tile in registers, beside the accumulator that is still to be read. Without one, ptxas masks
and sums element by element, for one select each. A loop's masks are left to `peel`.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import MaskTail, Plan
from tilec.backends.cutedsl.plan.registers import ADDRESS_REGISTERS, register_pressure, registers_for
from tilec.ir import Block, For, Op
from tilec.ir.walk import map_blocks


def flatten_masks(plan: Plan) -> Plan:
    if not plan.atoms:
        return plan
    room = registers_for(plan, plan.compute) - ADDRESS_REGISTERS

    def rewritten(block: Block) -> Block:
        block = tuple(map_blocks(op, rewritten) for op in block)
        start = max((n + 1 for n, op in enumerate(block) if isinstance(op, For)), default=len(block))
        epilogue = block[start:]
        if register_pressure(epilogue, also_at=(MaskTail,)) <= max(room, register_pressure(epilogue)):
            return block
        return (*block[:start], *map(_flat, epilogue))

    return plan.with_compute(rewritten(plan.compute.body))


def _flat(op: Op) -> Op:
    return replace(op, branches=False) if isinstance(op, MaskTail) and len(op.result.shape) > 1 else op
