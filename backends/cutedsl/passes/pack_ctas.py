"""Launches the resident CTAs of a persistent grid as one block, if whole warpgroups of them fit.

    264 blocks of 8 warps      ->      132 blocks of 2 x 8 warps;  CTA = block + packed * 132

The hardware gives neighbouring blocks to one multiprocessor, so without this some would get two of the longer shares
of the work. Each packed CTA has its own part of shared memory, and its own named barriers.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import Identity, Packing, Plan
from tilec.ir import I32, Block, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand

CTA_ALIGNMENT = 1024  # of shared memory: the longest period of a swizzle


def pack_ctas(plan: Plan) -> Plan:
    count = plan.resident
    specialised = len(plan.roles) > 1 and not plan.uses_tmem
    fits = plan.cluster == 1 and plan.warps % 4 == 0 and plan.warps * count <= plan.architecture.most_warps
    if not (count > 1 and plan.options.persistent and specialised and fits):
        return plan

    block, blocks, packed = (Identity(Value(I32, name=of), of) for of in ("block", "blocks", "packed"))

    def renumber(op: Op) -> Block:
        if not (isinstance(op, Identity) and op.of == "block"):
            return (op,)
        return block, blocks, packed, earlier, Map(op.result, "add", (block.result, earlier.result))

    earlier = Map(Value(I32), "mul", (packed.result, blocks.result))
    host = Builder(plan.grid.location)
    assert plan.blocks
    launched = host.map("udiv", host.map("add", plan.blocks, count - 1), count, name="packed_blocks")
    shared_bytes = -(-plan.memory.bytes // CTA_ALIGNMENT) * CTA_ALIGNMENT
    barriers = sum(role.copies for role in plan.roles if role.barrier)
    return replace(
        plan.map_roles(lambda role: expand(role.body, renumber)),
        prologue=expand(plan.prologue, renumber),
        host=plan.host + host.finish(),
        blocks=launched,
        packing=Packing(count, shared_bytes, barriers),
    )
