"""Software pipelining: runs a loop's last dot one iteration late, so that it overlaps the arithmetic that feeds it.

    for n:                              s = q @ k[0];  p = softmax(s)
        s = q @ k[n]                    for n from 1:
        p = softmax(s)          ->          s = q @ k[n];  acc += p @ v[n - 1]
        acc += p @ v[n]                     p = softmax(s), while the second dot runs
                                        acc += p @ v[last]

The dot's A operand must be computed in registers, from an earlier dot if the loop has one, and nothing but its own
accumulation may need its result. No dot is left running from one iteration to the next, because ptxas does not keep a
register operand safe round a loop.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import Advance, Mma, Plan, View
from tilec.backends.cutedsl.plan.dots import instruction_operands
from tilec.backends.cutedsl.plan.registers import ADDRESS_REGISTERS, reallocated_registers, register_pressure
from tilec.backends.cutedsl.plan.rewriting import shared_pipelines_in
from tilec.backends.summary import Loss
from tilec.ir import F16, Block, Dot, For, If, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, free_values, results, users, walk
from tilec.passes.rebuild import rebuild

SHORT_LOOP = 2  # iterations, in which nothing is gained
SPARE_REGISTERS = 24


def delay_dots(plan: Plan) -> Plan:
    if not plan.atoms or plan.uses_tmem or plan.options.stages == 1:
        return plan
    defined = definitions(plan.compute.body)
    lines: list[int] = []  # of the dots that are delayed

    def rewrite(op: Op) -> Block:
        dot = final_accumulation(op) if isinstance(op, For) else None
        if isinstance(op, For) and isinstance(dot, Mma) and not _is_short(op, defined, plan):
            if delayed := _with_its_stage(op, dot):
                lines.append(dot.location.line)
                return _rotated(op, dot, delayed)
        return (op,)

    body = expand(plan.compute.body, rewrite)
    warps = plan.compute.warps * (2 if plan.options.pingpong else 1)
    available = reallocated_registers(plan.architecture, warps, plan.resident, SPARE_REGISTERS)
    if register_pressure(body) + ADDRESS_REGISTERS > available > register_pressure(plan.compute.body):
        text = "this dot does not overlap the next iteration's arithmetic: its operand would take too many registers"
        return plan.with_losses(*(Loss(line, text) for line in lines))
    return plan.with_compute(body)


def final_accumulation(loop: For) -> Dot | Mma | None:
    """An innermost loop's last dot, if arithmetic feeds it and only elementwise arithmetic leads back to it."""
    dots = [op for op in walk(loop.body) if isinstance(op, (Dot, Mma))]
    if not dots or not set(dots) <= set(loop.body) or any(isinstance(op, For) for op in walk(loop.body)):
        return None
    *earlier, last = dots
    readers, dataflow = users(loop.body), Dataflow(loop.body)
    if last.result in readers or loop.yields.count(last.result) != 1:
        return None
    chain = dataflow.dependents([loop.carried[loop.yields.index(last.result)]]) - {last.result}
    operands = {operand for operand in (last.a, last.b) if isinstance(operand, Value)}
    computed = [op.result for op in loop.body if isinstance(op, Map) and op.result.shape and not _only_moves(op)]
    is_fed = operands & dataflow.dependents([dot.result for dot in earlier] or computed)
    stays_its_own = all(isinstance(op, Map) or op is last for value in chain for op in readers.get(value, ()))
    # An operand that an earlier dot also takes would be replaced before the late dot had read it.
    is_shared = any(operands & {dot.a, dot.b} & set(computed) for dot in earlier)
    may_wait = stays_its_own and not is_shared and chain.isdisjoint({*operands, *loop.yields})
    return last if is_fed and may_wait else None


def _only_moves(op: Map) -> bool:
    """Such a result would be loaded straight into a running dot's registers, and ptxas would serialise the dots."""
    source, target = op.operands[0].dtype, op.result.dtype
    return op.function == "cast" and (source == target or (source.itemsize, target) == (1, F16))


def _is_short(loop: For, defined: Mapping[Value, Op], plan: Plan) -> bool:
    """Whether the loop ends a few tiles after it starts, as one over `tiles(m.start, m.stop)` does."""
    each, bounds = loop.range, plan.bounds
    most = SHORT_LOOP * (each.axis.capacity if each.axis else 1)

    def is_near(stop: Value) -> bool:
        match defined.get(stop):
            case Map(function="minimum" | "cast", operands=operands):
                return any(map(is_near, operands))
            case Map(function="add", operands=(first, second)) if each.start in (first, second):
                return bounds.interval(second if first is each.start else first).high <= most
        return bounds.interval(stop).high - bounds.interval(each.start).low <= most

    return is_near(each.stop)


def _with_its_stage(loop: For, dot: Mma) -> list[Op]:
    """The dot, and all that concerns the stage of its B operand. Nothing, if another dot needs that stage too."""
    a, b = instruction_operands(dot)
    pipeline = b.buffer.pipeline
    if isinstance(a, View) or not pipeline:
        return []
    steps = [op for op in loop.body if isinstance(op, Advance) and op.pipeline is pipeline]
    touching = [op for op in loop.body if pipeline in shared_pipelines_in([op])]
    return [*steps, *touching] if steps and not any(results(op) for op in touching if op is not dot) else []


def _renamed(parts: Any, own: Mapping[Value, Op], entering: Mapping[Value, Value]) -> Any:
    return rebuild(parts, lambda item: entering[item] if item in entering else replace(item) if item in own else item)


def _rotated(loop: For, dot: Mma, delayed: list[Op]) -> Block:
    each, position = loop.range, loop.yields.index(dot.result)
    accumulator, own = loop.carried[position], definitions((loop,))
    early = tuple(op for op in loop.body if op not in delayed)
    late = tuple(delayed)
    crossing = tuple(value for value in free_values(late) if value in own)

    def others(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return values[:position] + values[position + 1 :]

    yields = (*others(loop.yields), *crossing)
    entering = {each.index: each.start, **dict(zip(loop.carried, loop.initial, strict=True))}
    head, initial = _renamed((early, yields), own, entering)

    # In the loop, the late dot gives the value that the early part used to find carried.
    before = tuple(replace(value) for value in crossing)
    previous, product = _renamed((late, dot.result), own, dict(zip(crossing, before, strict=True)))
    needs_product = Dataflow(early).dependents([accumulator])
    last = [op for op in early if needs_product.intersection(results(op))]
    first = [op for op in early if op not in last]
    after_dots = max((n + 1 for n, op in enumerate(first) if isinstance(op, Mma)), default=0)
    # A branch between two running dots would make ptxas wait for the first, so the stage is made ready before both.
    issue = late.index(dot)
    body = (*previous[:issue], *first[:after_dots], *previous[issue:], *first[after_dots:], *last)
    body, yields = _renamed((body, yields), {}, {accumulator: product})

    builder = Builder(loop.location)
    second = builder.map("add", each.start, each.axis.capacity if each.axis else 1, name="second")
    finals = tuple(replace(value) for value in yields)
    carried = (*others(loop.carried), *before)
    builder.emit(For(finals, replace(each, start=second), initial, carried, body, yields, location=loop.location))
    kept, pending = finals[: len(loop.carried) - 1], finals[len(loop.carried) - 1 :]
    tail, total = _renamed((late, dot.result), own, dict(zip(crossing, pending, strict=True)))
    then, outer = (*head, *builder.finish(), *tail), Builder(loop.location)
    runs = outer.map("lt", each.start, each.stop, name="runs")
    ends = (*kept[:position], total, *kept[position:])
    return (*outer.finish(), If(loop.results, runs, then, ends, (), loop.initial, location=loop.location))
