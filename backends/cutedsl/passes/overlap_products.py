"""Starts a loop's next product before threads add the last one to its sum, as they must for FP8 or to scale it.

    for k:                          for eight k at a time:  p0 = a @ b;  p1 = a @ b;  acc += p0 * s;  p2 = a @ b;
        p = a[k] @ b[k]     ->                              acc += p1 * s;  p3 = a @ b;  …  acc += p7 * s
        acc += p * s[k]             for the k that are left:  p = a @ b;  acc += p * s

The loop is unrolled because ptxas waits for every dot if one's result is read while another runs round a loop. It
takes the registers of a second product.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import Advance, LoadGlobal, LoadShared, Mma, SchedulingBarrier, View
from tilec.backends.cutedsl.plan.registers import ADDRESS_REGISTERS, register_pressure, registers_of
from tilec.backends.cutedsl.plan.rewriting import unrolled
from tilec.ir import Block, For, Op, Value
from tilec.ir.walk import blocks, expand, results, uses

UNROLLED = 8  # iterations
IN_FLIGHT = 2  # products


def overlap_products(body: Block, registers: int) -> Block:
    def rewrite(op: Op) -> Block:
        if not isinstance(op, For) or not _has_room(op, registers):
            return (op,)
        bounds, batched, rest = unrolled(op, op.body, UNROLLED)
        return (*bounds, replace(batched, body=_staggered(batched.body)), rest)

    return expand(body, rewrite)


def _has_room(loop: For, registers: int) -> bool:
    dots = [op for op in loop.body if isinstance(op, Mma)]
    if len(dots) != 1 or any(op.has_effect or blocks(op) for op in loop.body):
        return False
    # With one stage, the loader could wait for its release before it loads what the next product needs.
    if any(isinstance(op, Advance) and not op.pipeline.mainloop and op.pipeline.least_stages == 1 for op in loop.body):
        return False
    (dot,) = dots
    if dot.accumulator or not all(isinstance(each, View) for each in (dot.a, dot.b)):
        return False
    needed = register_pressure((loop,), also_at=(LoadShared, LoadGlobal)) + registers_of(dot.result)
    return needed + ADDRESS_REGISTERS <= registers


def _staggered(block: Block) -> Block:
    """What follows from a product comes after the next one has started, and all else just before it is needed."""
    places: dict[Op, float] = {}
    made: dict[Value, float] = {}
    dots = 0
    for op in block:
        if isinstance(op, Mma):
            places[op], made[op.result], dots = dots, dots + IN_FLIGHT - 0.5, dots + 1
        elif earlier := [made[value] for value in uses(op) if value in made]:
            places[op] = max(earlier)
            made |= dict.fromkeys(results(op), places[op])
    needed: dict[Value, float] = {}
    for op in reversed(block):
        place = places.setdefault(op, min((needed[each] for each in results(op) if each in needed), default=dots + 1))
        needed |= {value: min(place, needed.get(value, place)) for value in uses(op)}
    # Otherwise ptxas starts a product amid the additions, in registers of its own, and spills.
    places |= {SchedulingBarrier(strict=True): dot - 0.25 for dot in range(IN_FLIGHT, dots)}
    return tuple(sorted(dict.fromkeys((*block, *places)), key=places.__getitem__))
