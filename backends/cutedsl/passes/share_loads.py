"""In a grid with no dots, a load takes from an overlapping one the elements that the thread already has.

    a = load_global x[t - 1 : +16]                b = load_global x[t : +16]
    b = load_global x[t : +16]              ->    a = load_global x[t - 1 : +16], overlap=(b, shift -1)

A thread that holds eight consecutive rows then loads nine, and not sixteen. Along the contiguous axis it also saves
most of the misaligned load's single elements. A short tile lacks the end of any that lies beyond it, so that one can
take from it only where `interior` has removed the edges.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import LoadGlobal, MaskTail, Overlap, Plan, Slice, layout_of
from tilec.backends.cutedsl.plan.rewriting import early_scalars
from tilec.backends.cutedsl.plan.shifts import Stencil, stencils
from tilec.ir import Block, Op, Value
from tilec.ir.walk import definitions, map_blocks, uses, written


def share_loads(plan: Plan) -> Plan:
    if plan.atoms:
        return plan
    defined, changed = definitions(plan.compute.body), set(written(plan.compute.body))

    def shared(block: Block) -> Block:
        scalars, late = early_scalars(block)
        loads = [op for op in block if isinstance(op, LoadGlobal) and op.access.tensor not in changed]
        new: dict[Op, Block] = {}
        for stencil in stencils((op for op in loads if late.isdisjoint(uses(op))), defined, plan.bounds):
            members = [op for op in stencil.shifts if op not in new]
            members = [op for op in members if layout_of(op.result) == layout_of(members[0].result)]
            if members and (chained := _chained(members, stencil)):
                new |= dict.fromkeys(members, ()) | {members[0]: chained}
        ordered = dict.fromkeys((*scalars, *block)) if new else block
        return tuple(each for op in ordered for each in new.get(op, (map_blocks(op, shared),)))

    return plan.with_compute(shared(plan.compute.body))


def _high(op: LoadGlobal, dim: int) -> Value | None:
    index = op.access.indices[op.access.tiled[dim]]
    assert isinstance(index, Slice)
    return index.high


def _chained(loads: list[LoadGlobal], stencil: Stencil) -> Block:
    """The widest load first, and each other one after its nearest neighbour. Nothing, if no thread would gain."""
    shifts, dim = stencil.shifts, stencil.dim
    first = max(loads, key=lambda op: (op.vector, shifts[op]))
    placed: dict[LoadGlobal, Value] = {}
    ops: list[Op] = []
    for op in sorted(loads, key=lambda op: abs(shifts[op] - shifts[first])):
        sources = [each for each in placed if shifts[each] >= shifts[op] or not _high(each, dim)]
        source = min(sources, key=lambda each: abs(shifts[op] - shifts[each]), default=None)
        if source is None or abs(shift := shifts[op] - shifts[source]) >= layout_of(op.result).run(dim):
            placed[op] = op.result
            ops.append(op)
            continue
        high = _high(op, dim)
        placed[op] = replace(op.result) if high else op.result
        ops.append(replace(op, result=placed[op], overlap=Overlap(placed[source], dim, shift)))
        if high:  # its padding has got the source's last elements
            ops.append(MaskTail(op.result, placed[op], dim, high, 0, branches=False, location=op.location))
    return tuple(ops) if any(op not in loads for op in ops) else ()
