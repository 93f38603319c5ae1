"""Unrolls a loop whose iterations each load very little, so that `hoist_loads` can start many of their loads at once.

    for t in range(T):                      for t in range(0, whole, 16):
        h = load a[t] * h + load x[t]   ->      h = load a[t] * h + load x[t];  ...;  h = load a[t + 15] * h + ...
                                            for t in range(whole, T):  h = load a[t] * h + load x[t]

Otherwise every iteration waits for memory. A loop over tiles needs none of this, as its tiles can be made larger.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow, read_after_write
from tilec.backends.cutedsl.passes.hoist_loads import MOST_REGISTERS
from tilec.backends.cutedsl.plan import LoadGlobal, Plan, StoreGlobal, Sync, buffers_of
from tilec.backends.cutedsl.plan.registers import registers_of
from tilec.backends.cutedsl.plan.rewriting import unrolled
from tilec.ir import I32, Block, Fold, For, Op, Reduce, Scan, Value
from tilec.ir.walk import expand, results, walk

LEAST_FACTOR, MOST_FACTOR = 4, 32
MOST_INSTRUCTIONS = 1024  # in the unrolled body, at one for each register of each result


def unroll(plan: Plan) -> Plan:
    if plan.atoms:
        return plan
    stale = read_after_write(plan.compute.body)

    def rewrite(op: Op) -> Block:
        if not isinstance(op, For) or (factor := _factor(op, stale, plan)) < LEAST_FACTOR:
            return (op,)
        bounds, batched, rest = unrolled(op, _with_stepping_indices(op), factor)
        return (*bounds, batched, rest)

    return plan.with_compute(expand(plan.compute.body, rewrite))


def _factor(loop: For, stale: set[Value], plan: Plan) -> int:
    """A power of two. Loops in which threads wait for each other gain little, and are left alone."""
    ops = list(walk(loop.body))
    if loop.range.axis or any(isinstance(op, (For, Reduce, Scan, Fold, Sync)) or buffers_of(op) for op in ops):
        return 1
    late = Dataflow(loop.body).dependents([*loop.carried, *stale])
    registers = sum(registers_of(op.result) for op in loop.body if isinstance(op, LoadGlobal) and op.result not in late)
    if not registers:
        return 1
    longest = plan.bounds.interval(loop.range.stop).high - plan.bounds.interval(loop.range.start).low
    instructions = sum(registers_of(value) for op in ops for value in results(op))
    most = max(1, min(MOST_FACTOR, MOST_REGISTERS // registers, MOST_INSTRUCTIONS // instructions, longest))
    return 1 << most.bit_length() - 1


def _with_stepping_indices(loop: For) -> Block:
    """The loop's body, in which the accesses that move along one scalar index say so."""
    moving = Dataflow(loop.body).dependents([loop.range.index, *loop.carried])

    def marked(op: Op) -> Block:
        if not isinstance(op, (LoadGlobal, StoreGlobal)):
            return (op,)
        scalars = {n: each for n, each in enumerate(op.access.indices) if isinstance(each, Value)}
        steps = [n for n, each in scalars.items() if each in moving and each.dtype == I32]
        return (replace(op, access=replace(op.access, stepping=steps[0])) if len(steps) == 1 else op,)

    return expand(loop.body, marked)
