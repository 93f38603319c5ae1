"""Runs a loop's short last tile in a copy of the loop, so that the full tiles need no mask on a matrix.

    for t in tiles(lo, hi):                 for t in tiles(lo, whole):  s = mma q, k;  o = mma exp(s), v
        s = mma q, k                  ->    for t in tiles(whole, hi):  s = mma q, k;  o = mma mask_tail(exp(s)), v
        o = mma mask_tail(exp(s)), v

Even a mask that is branched round has a cost, as ptxas schedules no arithmetic across the branch. A loop is peeled
if it goes forwards, and is innermost or has dots of its own. Beside a lookahead role the last tile's masks
keep their branches, as ptxas would otherwise hold their predicates in registers that the dots need.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import ClearShared, MaskTail, Mma, Plan, ProxyFence, Sync, WarpMma, layout_of
from tilec.backends.cutedsl.plan.rewriting import copy_of
from tilec.ir import Block, Const, For, If, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, walk

LEAN_MASKS = 5  # that a copy must save in a `lean` grid, as what it needs takes registers during the first loop


def peel(plan: Plan) -> Plan:
    least_masks = LEAN_MASKS if plan.options.lean else 1

    def rewrite(op: Op) -> Block:
        return (peeled(op, bool(plan.ahead), least_masks) if isinstance(op, For) else ()) or (op,)

    return plan.map_computing(lambda role: expand(role.body, rewrite))


def _counts(loop: For) -> set[Value]:
    """The values that say how many elements this iteration's tile holds."""
    each, defined, found = loop.range, definitions(loop.body), set()
    for op in loop.body:
        match op:
            case Map(function="minimum", operands=(left, limit)):
                rest, size = defined.get(left), defined.get(limit)
                reaches_stop = (
                    isinstance(rest, Map) and rest.function == "sub" and rest.operands == (each.stop, each.index)
                )
                if reaches_stop and isinstance(size, Const) and each.axis and size.value == each.axis.capacity:
                    found.add(op.result)
            case Map(function="cast", operands=(operand,)) if operand in found:
                found.add(op.result)
    return found


def peeled(loop: For, branches: bool = False, least_masks: int = 1) -> Block:
    """Some scalars, the loop over the full tiles and the one over the last. Nothing, if that saves too few masks."""
    each, inner, counts = loop.range, list(walk(loop.body)), _counts(loop)
    has_dots = any(isinstance(op, (Mma, WarpMma)) for op in loop.body)
    if not each.axis or (any(isinstance(op, For) for op in inner) and not has_dots):
        return ()
    size = each.axis.capacity
    masks = [op for op in inner if isinstance(op, MaskTail) and op.count in counts]
    needless = {op for op in masks if layout_of(op.result).extents[op.dim] == size}
    if sum(len(op.result.shape) > 1 for op in needless) < least_masks:
        return ()

    def unmasked(op: Op) -> Block:
        if isinstance(op, MaskTail) and op in needless:
            return (Map(op.result, "cast", (op.operand,), location=op.location),)
        if isinstance(op, Map) and op.result in counts:  # so that the guards of its accesses fold away too
            return (Const(op.result, size, location=op.location),)
        match op:
            case If(then=(ClearShared(view=view, dim=dim, count=count), ProxyFence(), Sync())) if count in counts:
                return () if view.buffer.extents[view.dims[dim]] == size else (op,)
        return (op,)

    builder = Builder(loop.location)
    length = builder.map("sub", builder.map("maximum", each.stop, each.start), each.start)
    rounded_down = builder.map("mul", builder.map("udiv", length, size), size)
    whole = builder.map("add", each.start, rounded_down, name="full_tiles_stop")
    full = copy_of(replace(loop, range=replace(each, stop=whole), body=expand(loop.body, unmasked)))
    masked = expand(loop.body, lambda op: (replace(op, branches=branches) if op in needless else op,))  # type: ignore[call-arg]
    last = replace(loop, range=replace(each, start=whole), initial=full.results, body=masked)
    return (*builder.finish(), full, last)
