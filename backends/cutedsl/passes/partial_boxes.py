"""Loads a grid's short last tile in small TMA boxes, as a row beyond the tensor costs TMA as much as three real ones.

    for k: tma_load a[m, k]     ->     if m's tile is short:  for k: tma_load a[m, k], its real rows in small boxes
                                       else:                  for k: tma_load a[m, k]

`specialise_warps` marks the loads. This pass writes their loop twice, because a loader with branches in its loop
holds up small tiles.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from tilec.backends.cutedsl.plan import PartialBoxes, Plan, TensorMap, TmaLoad
from tilec.backends.cutedsl.plan.rewriting import copy_of
from tilec.ir import Block, For, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, walk

LEAST_SPARED = 16  # rows, which pay for the further instructions


def partial_boxes_for(real: Value, whole: TensorMap, height: int, blocks: int) -> PartialBoxes | None:
    """For a load that moves `height` rows. Each box takes the loader as long as two dozen rows.

    Each of the `blocks` that share it moves a box at least. Otherwise one could get a whole lap ahead of another.
    """
    rows = 32 if height > 64 else 16
    most = (height - LEAST_SPARED) // rows * rows
    return PartialBoxes(real, most, replace(whole, rows=rows)) if most >= blocks * rows else None


def partial_boxes(plan: Plan) -> Plan:
    if not any(isinstance(op, TmaLoad) and op.partial for op in plan.ops):
        return plan
    return plan.map_roles(lambda role: expand(role.body, lambda op: _twice(op) if isinstance(op, For) else (op,)))


def _twice(loop: For) -> Block:
    inner, own = list(walk(loop.body)), definitions((loop,))
    limits = dict.fromkeys((op.partial.real, op.partial.most) for op in inner if isinstance(op, TmaLoad) and op.partial)
    is_innermost = not any(isinstance(op, For) for op in inner)
    limits_vary = any(real in own for real, _ in limits)
    if not limits or limits_vary or not is_innermost:
        return (loop,)

    def plain(op: Op) -> Block:
        return (replace(op, partial=None) if isinstance(op, TmaLoad) else op,)

    builder = Builder(loop.location)
    tests = [builder.map("le", real, most, name="short") for real, most in limits]
    short = reduce(lambda a, b: builder.map("or", a, b, name="short"), tests)
    first, second = copy_of(loop), copy_of(replace(loop, body=expand(loop.body, plain)))
    branch = If(loop.results, short, (first,), first.results, (second,), second.results, location=loop.location)
    return (*builder.finish(), branch)
