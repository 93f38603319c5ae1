"""Sets up a block's mbarriers before any role uses them, and keeps the block alive until nothing more can reach it.

    prologue:  init_barriers;  block_sync
    loader:    for k: acquire;  tma_load
               producer_tail

A producer goes once more round each pipeline that other blocks or the tensor cores release. That is over before the
last epilogue ends, whereas an ordered cluster barrier after it costs half a microsecond. A role that has taken no
stage, as in a pair's odd block, passes at once.

A pair frees its TMEM together, which needs both blocks to be running, so they meet at a relaxed barrier to exit.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import BlockSync, InitBarriers, Pipeline, Plan, ProducerAcquire, ProducerTail, Role
from tilec.ir import Block
from tilec.ir.walk import walk


def start_and_exit(plan: Plan) -> Plan:
    def with_tails(role: Role) -> Block:
        acquired = dict.fromkeys(op.pipeline for op in walk(role.body) if isinstance(op, ProducerAcquire))
        # The compute role has already waited for the release of TMEM's address.
        late = [each for each in acquired if (each.umma_consumer if role is plan.compute else _needs_tail(each))]
        return (*role.body, *map(ProducerTail, late))

    if not plan.memory.barriers:
        return plan
    clustered = plan.cluster > 1
    epilogue = (BlockSync(cluster=True),) if clustered and plan.uses_tmem else ()
    return replace(plan.map_roles(with_tails), prologue=(InitBarriers(), BlockSync(clustered)), epilogue=epilogue)


def _needs_tail(pipeline: Pipeline) -> bool:
    """Whether an arrival may still be on its way when the warps that wait for it or that make it have finished."""
    from_afar = pipeline.umma_consumer or pipeline.blocks_in(pipeline.release_reach) > 1
    return from_afar or pipeline.producer == "cp.async"
