"""In a grid with no dots, each iteration of a loop asks the L2 for the tiles that the next one will load.

    for t in tiles(T):                  for t in tiles(T):
        s = f(s, load x[t])       ->        prefetch_global x[t + 64] if t + 64 < T
                                            s = f(s, load x[t])

Otherwise a block has nothing in flight while it computes. Unlike an early load, a prefetch takes no registers, and
cannot see a stale value.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import LoadGlobal, Plan, PrefetchGlobal, layout_of
from tilec.backends.cutedsl.plan.layout import spread
from tilec.backends.cutedsl.plan.operations import is_scalar_arithmetic
from tilec.backends.cutedsl.plan.rewriting import only_if
from tilec.ir import Block, For, Op
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, results, uses
from tilec.passes.rebuild import rebuild

FETCHED_BYTES = 64  # by one thread's prefetch
LEAST_BYTES = 2048  # of a tile


def prefetch(plan: Plan) -> Plan:
    if plan.atoms:
        return plan

    def rewrite(op: Op) -> Block:
        return (replace(op, body=(*_prefetches(op, plan), *op.body)) if isinstance(op, For) else op,)

    return plan.with_compute(expand(plan.compute.body, rewrite))


def _prefetches(loop: For, plan: Plan) -> Block:
    each, own = loop.range, definitions(loop.body)
    unknown, moving = {*own, *loop.carried}, Dataflow(loop.body).dependents([each.index])
    builder, ahead = Builder(loop.location), Builder(loop.location)
    step = each.axis.capacity if each.axis else 1
    later = builder.map("add", each.index, step, name=f"next_{each.index.name}")
    exists = builder.map("gt", builder.map("sub", each.stop, each.index), step, name="has_next")
    for op in loop.body:
        if not unknown.isdisjoint(uses(op)):
            continue
        if is_scalar_arithmetic(op):
            ahead.emit(op)
            unknown -= set(results(op))
        elif isinstance(op, LoadGlobal) and op.result in moving and (dim := plan.contiguous(op.access)) is not None:
            extents, itemsize = layout_of(op.result).extents, op.access.tensor.dtype.itemsize
            if prod(extents) * itemsize >= LEAST_BYTES and not op.access.gathers:
                layout = spread(extents, dim, FETCHED_BYTES // itemsize, plan.compute.warps, [False] * len(extents))
                access = only_if(op.access, exists, ahead)
                ahead.emit(PrefetchGlobal(access, layout, layout.run(dim), location=op.location))
    needed = Dataflow(ahead.finish()).slice(lambda op: isinstance(op, PrefetchGlobal))
    copied = rebuild(needed, lambda item: later if item is each.index else replace(item) if item in own else item)
    return (*builder.finish(), *copied) if needed else ()
