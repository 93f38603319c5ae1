"""Starts a loop's next product before threads add the last one to its sum, as they must for FP8 or to scale it.

    for k:                          for eight k at a time:  p0 = a @ b;  p1 = a @ b;  acc += p0 * s;  p2 = a @ b;
        p = a[k] @ b[k]     ->                              acc += p1 * s;  p3 = a @ b;  …  acc += p7 * s
        acc += p * s[k]             for the k that are left:  p = a @ b;  acc += p * s

The loop is unrolled because ptxas waits for every dot if one's result is read while another runs round a loop. It
takes the registers of a second product. A loop with several such dots is unrolled as far as eight of them.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import Advance, LoadGlobal, LoadShared, Mma, SchedulingBarrier, StoreShared, View
from tilec.backends.cutedsl.plan.registers import ADDRESS_REGISTERS, register_pressure, registers_of
from tilec.backends.cutedsl.plan.rewriting import unrolled
from tilec.backends.summary import Loss
from tilec.ir import Block, For, Op, Value
from tilec.ir.walk import blocks, expand, results, uses, walk, written

UNROLLED = 8  # products
IN_FLIGHT = 2  # products


def overlap_products(body: Block, registers: int, may_run_on: bool) -> tuple[Block, list[Loss]]:
    losses = []

    def rewrite(op: Op) -> Block:
        if not isinstance(op, For) or not (dots := _added_by_threads(op)):
            return (op,)
        if obstacle := _obstacle(op, dots, registers) if may_run_on else "the schedule has one stage":
            text = f"the tensor cores wait while this product is added to its sum: {obstacle}"
            losses.append(Loss(dots[-1].location.line, text))
            return (op,)
        bounds, batched, rest = unrolled(op, op.body, max(UNROLLED // len(dots), 1))
        return (*bounds, replace(batched, body=_staggered(batched.body)), rest)

    return expand(body, rewrite), losses


def _added_by_threads(loop: For) -> list[Mma]:
    """An innermost loop's dots, if each makes a product of its own that goes into what is carried and into no dot."""
    dots, dataflow = [op for op in walk(loop.body) if isinstance(op, Mma)], Dataflow(loop.body)
    if any(dot.accumulator for dot in dots) or any(isinstance(op, For) for op in walk(loop.body)):
        return []
    later = dataflow.dependents([*loop.carried, *(dot.result for dot in dots)])
    is_chained = any(later.intersection(uses(dot)) for dot in dots)
    is_summed = all(dataflow.dependents([dot.result]).intersection(loop.yields) for dot in dots)
    return dots if is_summed and not is_chained else []


def _obstacle(loop: For, dots: list[Mma], registers: int) -> str | None:
    stored = {buffer for op in walk(loop.body) if isinstance(op, StoreShared) for buffer in op.writes}
    if not all(isinstance(each, View) and each.buffer not in stored for dot in dots for each in (dot.a, dot.b)):
        return "an operand is computed in the loop"
    if store := next((op for op in walk(loop.body) if not blocks(op) and written((op,))), None):
        return f"line {store.location.line} stores in the loop"
    for op in loop.body:
        if blocks(op) or op.has_effect:
            return f"line {op.location.line} {'branches' if blocks(op) else 'passes through shared memory'} in the loop"
        # With one stage, the loader could wait for its release before it loads what the next product needs.
        if isinstance(op, Advance) and not op.pipeline.mainloop and op.pipeline.least_stages == 1:
            return f"the loop also loads a matrix of `{op.pipeline.name}`, which is no operand"
    second = registers_of(dots[0].result) if len(dots) == 1 else 0
    if register_pressure((loop,), also_at=(LoadShared, LoadGlobal)) + second + ADDRESS_REGISTERS > registers:
        return "a second product would not fit the registers at these tile sizes"
    return None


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
