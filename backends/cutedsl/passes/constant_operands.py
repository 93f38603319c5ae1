"""Makes a dot's operand once for the whole block if it is a constant matrix, such as a triangle of ones.

    for k:                                          store_shared ones, where(iota >= iota, 1.0, 0.0)
        ones = where(iota >= iota, 1.0, 0.0)   ->   for k:
        sums = mma ones, x                              sums = mma ones, x

Such a matrix takes two or three instructions an element to compute. It then takes shared memory instead, so this is
done only where the main loop keeps enough stages.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.passes.allocate_shared import mainloop_depth
from tilec.backends.cutedsl.plan import Buffer, Mma, Plan, StoreShared, View, layout_of
from tilec.backends.cutedsl.plan.memory import transfer
from tilec.backends.cutedsl.plan.rewriting import renamed
from tilec.ir import Arrange, Block, Const, For, Iota, Map, Op, Value
from tilec.ir.walk import definitions, expand, results, uses, walk

DEEP_ENOUGH = 3  # stages of the main loop
PURE = (Const, Iota, Arrange, Map)


def constant_operands(plan: Plan) -> Plan:
    if plan.uses_tmem or plan.options.pingpong:
        return plan
    constants = _constants(plan)
    repeated = (op for loop in walk(plan.compute.body) if isinstance(loop, For) for op in walk(loop.body))
    dots = (op for op in repeated if isinstance(op, Mma) and not op.tiled.atom.k_major_only)
    for operand in dict.fromkeys(each for dot in dots for each in (dot.a, dot.b) if each in constants):
        assert isinstance(operand, Value)
        hoisted = _hoisted(plan, operand)
        if mainloop_depth(hoisted) >= max(min(mainloop_depth(plan), DEEP_ENOUGH), 0):
            plan = hoisted
    return plan


def _constants(plan: Plan) -> set[Value]:
    """The values that are the same in every iteration of every loop, and in every block."""
    found = set(plan.bounds.host_values)
    for op in walk(plan.compute.body):
        if isinstance(op, PURE) and found.issuperset(uses(op)):
            found.update(results(op))
    return found


def _hoisted(plan: Plan, operand: Value) -> Plan:
    body, layout = plan.compute.body, layout_of(operand)
    flat = tuple(op for op in walk(body) if isinstance(op, PURE))
    making = Dataflow(flat).slice(lambda op: operand in results(op))
    order = sorted((0, 1), key=lambda dim: any(digit.stride == 1 for digit in layout.axes[dim]))
    stored = tuple(operand.shape[dim] for dim in order)
    panel = plan.geometry.panel(operand.dtype, stored)
    view = View(Buffer(operand.name, operand.dtype, plan.geometry.extents(stored), panel), (order[0], order[1]))
    store = StoreShared(view, operand, (), transfer(view, layout), location=making[-1].location)
    once = renamed((*making, store), definitions(making), {})

    def from_shared(op: Op) -> Block:
        if not isinstance(op, Mma):
            return (op,)
        return (replace(op, a=view if op.a is operand else op.a, b=view if op.b is operand else op.b),)

    return plan.with_compute((*once, *expand(body, from_shared))) if panel else plan
