"""Software pipelining: runs a loop's last dot one iteration late, so that it overlaps the arithmetic that feeds it.

    for n:                              s = q @ k[0];  p = softmax(s)
        s = q @ k[n]                    for n from 1:
        p = softmax(s)          ->          s = q @ k[n];  acc += p @ v[n - 1]
        acc += p @ v[n]                     p = softmax(s), while the second dot runs
                                        acc += p @ v[last]

The dot's A operand must be computed in registers, from an earlier dot if the loop has one, and nothing but its own
accumulation may need its result. No dot is left running from one iteration to the next, because ptxas does not keep a
register operand safe round a loop.

A loop that goes on with the same sum, as the masked part of a split loop does, takes over the dot that is still owed.
A short last tile is peeled first, and runs as it is written.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.passes.peel import peeled
from tilec.backends.cutedsl.passes.schedule import SINKING, sink
from tilec.backends.cutedsl.plan import Advance, Mma, Plan, View, layout_of
from tilec.backends.cutedsl.plan.dots import instruction_operands
from tilec.backends.cutedsl.plan.operations import is_scalar_arithmetic
from tilec.backends.cutedsl.plan.registers import compute_registers, register_pressure
from tilec.backends.cutedsl.plan.rewriting import renamed, shared_pipelines_in
from tilec.backends.summary import Loss
from tilec.ir import F16, Block, Dot, For, If, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, free_values, map_blocks, results, users, uses, walk
from tilec.passes.rebuild import rebuild

SHORT_LOOP = 2  # iterations, in which nothing is gained
BRIEF_DOT = 16  # columns. Such a dot is over long before its next operand is computed.
LOOP_REGISTERS = 24  # for what is not a tile. With fewer, ptxas spills and waits for each instruction of every dot.

Values = tuple[Value, ...]


def delay_dots(plan: Plan) -> Plan:
    if not plan.atoms or plan.uses_tmem or plan.ahead or plan.options.stages == 1:
        return plan
    delayer = _Delayer(plan)
    body = delayer.block(plan.compute.body)
    return plan.with_compute(body).with_losses(*delayer.losses)


class _Delayer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.defined = plan, definitions(plan.compute.body)
        self.use_counts = Counter(value for op in walk(plan.compute.body) for value in uses(op))
        self.registers = compute_registers(plan)
        self.losses: list[Loss] = []

    def block(self, block: Block) -> Block:
        ops: list[Op] = []
        chain: list[For] = []  # consecutive loops, each of which goes on from the one before
        for op in block:
            if chain and is_scalar_arithmetic(op) and all(set(loop.results).isdisjoint(uses(op)) for loop in chain):
                ops.append(op)
                continue
            parts: Block = (map_blocks(op, self.block),)
            if isinstance(op, For) and _rotation(op) and (chain or not _is_short(op, self.defined, self.plan)):
                *scalars, loop, rest = peeled(op) or (op, None)
                assert isinstance(loop, For)
                if self.fits(loop):
                    if chain and not self.continues(loop, chain[-1]):
                        ops, chain = [*ops, *_rotated(chain)], []
                    ops, chain = [*ops, *scalars], [*chain, loop]
                    parts = _at_most_once(rest) if isinstance(rest, For) else ()
            if parts:
                ops, chain = [*ops, *_rotated(chain), *parts], []
        return (*ops, *_rotated(chain))

    def fits(self, loop: For) -> bool:
        rotation = _rotation(loop)
        assert rotation
        steady = rotation.steady(loop.range.start, rotation.first()[1])
        if register_pressure(sink((steady,), SINKING)) + LOOP_REGISTERS <= self.registers:
            return True
        text = "this dot does not overlap the next iteration's arithmetic: its operand would take too many registers"
        self.losses.append(Loss(rotation.dot.location.line, text))
        return False

    def continues(self, loop: For, earlier: For) -> bool:
        """Whether the loop takes over all that the earlier one carries, and ends with the same dot."""
        if set(loop.initial) != set(earlier.results) or len(loop.initial) != len(earlier.results):
            return False
        first, second = _rotation(earlier), _rotation(loop)
        assert first and second
        same_sum = loop.initial[second.position] is earlier.results[first.position]
        is_private = all(self.use_counts[value] == 1 for value in earlier.results)
        return same_sum and is_private and first.form is not None and first.form == second.form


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


def _entering(loop: For) -> dict[Value, Value]:
    return {loop.range.index: loop.range.start, **dict(zip(loop.carried, loop.initial, strict=True))}


def _at_most_once(loop: For) -> Block:
    """A loop that has one iteration or none, as a branch."""
    then, yields = renamed((loop.body, loop.yields), definitions((loop,)), _entering(loop))
    builder = Builder(loop.location)
    runs = builder.map("lt", loop.range.start, loop.range.stop, name="runs")
    return (*builder.finish(), If(loop.results, runs, then, yields, (), loop.initial, location=loop.location))


def _rotation(loop: For) -> _Rotation | None:
    dot = final_accumulation(loop)
    if isinstance(dot, Mma) and dot.tiled.columns <= BRIEF_DOT and sum(isinstance(op, Mma) for op in loop.body) == 1:
        return None
    late = _with_its_stage(loop, dot) if isinstance(dot, Mma) else []
    return _Rotation(loop, dot, tuple(late)) if isinstance(dot, Mma) and late else None


@dataclass(frozen=True)
class _Rotation:
    """A loop whose `late` operations are put off. Its state is what it carried but the sum, and then what they need."""

    loop: For
    dot: Mma
    late: Block

    @cached_property
    def own(self) -> Mapping[Value, Op]:
        return definitions((self.loop,))

    @cached_property
    def early(self) -> Block:
        return tuple(op for op in self.loop.body if op not in self.late)

    @cached_property
    def crossing(self) -> Values:
        return tuple(value for value in free_values(self.late) if value in self.own)

    @property
    def position(self) -> int:
        return self.loop.yields.index(self.dot.result)

    @property
    def form(self) -> object:
        """It is equal for loops that can run each other's late dot, and None if more than the dot is late."""
        a, b = instruction_operands(self.dot)
        if len(self.late) > 2 or set(self.crossing) != {a, self.dot.accumulator}:
            return None
        assert isinstance(a, Value)
        axes = [self.loop.range.step if axis == self.loop.range.axis else axis for axis in a.shape]
        return b.buffer, b.dims, self.dot.tiled, a.dtype, axes, self.loop.range.step, layout_of(a)

    def others(self, values: Values) -> Values:
        return values[: self.position] + values[self.position + 1 :]

    def first(self) -> tuple[Block, Values]:
        """The early part of the first iteration, and the state after it."""
        state = (*self.others(self.loop.yields), *self.crossing)
        return renamed((self.early, state), self.own, _entering(self.loop))

    def steady(self, start: Value, state: Values) -> For:
        """The iterations from `start` on. In them, the late dot gives what the early part used to find carried."""
        loop, accumulator = self.loop, self.loop.carried[self.position]
        before = tuple(replace(value) for value in self.crossing)
        previous, product = self.owed(before)
        needs_product = Dataflow(self.early).dependents([accumulator])
        last = [op for op in self.early if needs_product.intersection(results(op))]
        first = [op for op in self.early if op not in last]
        after_dots = max((n + 1 for n, op in enumerate(first) if isinstance(op, Mma)), default=0)
        # A branch between two running dots would make ptxas wait for the first, so the stage is made ready before both.
        issue = self.late.index(self.dot)
        body = (*previous[:issue], *first[:after_dots], *previous[issue:], *first[after_dots:], *last)
        body, yields = renamed((body, (*self.others(loop.yields), *self.crossing)), {}, {accumulator: product})
        finals, carried = tuple(replace(value) for value in yields), (*self.others(loop.carried), *before)
        return For(finals, replace(loop.range, start=start), state, carried, body, yields, location=loop.location)

    def owed(self, operands: Values) -> tuple[Block, Value]:
        """The late part of an iteration, and the sum after it."""
        entering = dict(zip(self.crossing, operands, strict=True))
        return renamed((self.late, self.dot.result), self.own, entering)


def _rotated(chain: list[For]) -> Block:
    """If the first loop has no iteration, the others run without it."""
    if not chain:
        return ()
    leader, *followers = chain
    head, outer = _rotation(leader), Builder(leader.location)
    assert head
    opening, state = head.first()
    then, each = Builder(leader.location), leader.range
    then.ops += opening
    second = then.map("add", each.start, each.axis.capacity if each.axis else 1, name="second")
    then.emit(steady := head.steady(second, state))
    order = leader.results  # the last loop's results, as the first loop orders them
    for loop in followers:
        rotation = _rotation(loop := _aligned(loop, order, head))
        assert rotation
        then.emit(steady := rotation.steady(loop.range.start, steady.results))
        order = loop.results
    kept = len(order) - 1
    closing, total = head.owed(steady.results[kept:])
    ends = (*steady.results[: head.position], total, *steady.results[head.position : kept])

    skipping = dict(zip(leader.results, leader.initial, strict=True))
    rest, unchanged = renamed((tuple(followers), order), definitions(tuple(followers)), skipping)
    otherwise = _rotated(list(rest)) if len(rest) > 1 else rest
    runs = outer.map("lt", each.start, each.stop, name="runs")
    branch = If(order, runs, (*then.finish(), *closing), ends, otherwise, unchanged, location=leader.location)
    return (*outer.finish(), branch)


def _aligned(loop: For, initial: Values, leader: _Rotation) -> For:
    """The loop with its carried values in the order of `initial`, and with the leader's axis for its own."""
    positions = [loop.initial.index(value) for value in initial]
    lists = {name: getattr(loop, name) for name in ("results", "initial", "carried", "yields")}
    loop = replace(loop, **{name: tuple(values[n] for n in positions) for name, values in lists.items()})  # type: ignore[arg-type]
    old, new = loop.range.axis, leader.loop.range.axis
    if not (old and new):
        return loop

    def rule(item: Any) -> Any:
        if isinstance(item, Value) and old in item.shape:
            return replace(item, shape=tuple(new if axis == old else axis for axis in item.shape))
        return new if item == old else item

    return rebuild(loop, rule)
