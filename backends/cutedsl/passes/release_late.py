"""Keeps the stages from which a dot's operand is unpacked until that dot has finished.

    w = load_shared;  release w;  mma unpack(w);  wait      ->      w = load_shared;  mma unpack(w);  wait;  release w

A release waits for all of the loads before it. Without it, the first words are unpacked and multiplied while the
others are still on their way.
"""

from __future__ import annotations

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import ConsumerRelease, LoadShared, Mma, MmaWait, Plan
from tilec.ir import Block, Op
from tilec.ir.walk import blocks, map_blocks


def release_late(plan: Plan) -> Plan:
    return plan if plan.uses_tmem else plan.with_compute(_reordered(plan.compute.body))


def _reordered(block: Block) -> Block:
    block = tuple(map_blocks(op, _reordered) for op in block)
    dots = [op for op in block if isinstance(op, Mma)]
    if len(dots) != 1 or any(map(blocks, block)):
        return block
    issue, dataflow = block.index(dots[0]), Dataflow(block)
    finish = next((n + 1 for n in range(issue, len(block)) if isinstance(block[n], MmaWait)), None)
    loads = [op for op in block[:issue] if isinstance(op, LoadShared) and op.result.dtype.kind == "int"]
    packed = {op.view.buffer.pipeline for op in loads if dots[0].result in dataflow.dependents([op.result])}
    early: list[Op] = [op for op in block[:issue] if isinstance(op, ConsumerRelease) and op.pipeline in packed]
    if not finish or not early:
        return block
    return (*(op for op in block[:finish] if op not in early), *early, *block[finish:])
