"""Leaves TMA to the first warp of a loader that has several, as it has for `cp.async`.

acquire b;  tma_load b;  copy_async a      ->      if it is the first warp: acquire b;  tma_load b
                                                   copy_async a
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilec.backends.cutedsl.plan import Identity, Plan, ProducerAcquire, ProducerTail, Role, TmaLoad
from tilec.ir import I32, Block, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import map_blocks, walk


def elect_warp(plan: Plan) -> Plan:
    def with_election(role: Role) -> Block:
        if role.warps == 1 or not any(map(_concerns_tma, walk(role.body))):
            return role.body
        builder = Builder(plan.grid.location)
        warp = builder.define(Identity(Value(I32, name="warp"), "warp"))
        is_first = builder.map("eq", warp, plan.first_warp(role.name), name="is_first_warp")
        return (*builder.finish(), *_guarded(role.body, is_first))

    return replace(plan, roles=tuple(replace(role, body=with_election(role)) for role in plan.roles))


def _concerns_tma(op: Op) -> bool:
    return isinstance(op, TmaLoad) or (
        isinstance(op, (ProducerAcquire, ProducerTail)) and op.pipeline.producer == "tma"
    )


def _guarded(block: Block, condition: Value) -> Block:
    ops: list[Op] = []
    for is_elected, run in itertools.groupby(block, _concerns_tma):
        if is_elected:
            ops.append(If((), condition, tuple(run)))
        else:
            ops += [map_blocks(op, lambda inner: _guarded(inner, condition)) for op in run]
    return tuple(ops)
