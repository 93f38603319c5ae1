"""List scheduling: orders a block's dots, loads and stores by their dependences, whatever order the source had.

    y = p @ x;  store y;  s = s * d + b @ x       ->      s = s * d + b @ x;  y = p @ x;  store y

Here the threads compute `p` while the first dot runs, where before they waited for each dot in turn. A beam search
tries orders on a timeline of one warp and the tensor cores. Arithmetic goes just before its first use, as it will in
`schedule`. An order pays for the registers that it would spill, and the source's stays unless another is faster.
Beside a lookahead role it must fit them at each dot, with the waits that `make_room` will add.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.passes.delay_dots import final_accumulation
from tilec.backends.cutedsl.passes.make_room import narrowing, room_at_dots
from tilec.backends.cutedsl.passes.reload import reloadable
from tilec.backends.cutedsl.passes.schedule import SINKING
from tilec.backends.cutedsl.plan import (
    AcrossWarps,
    Advance,
    Buffer,
    ClearShared,
    LoadGlobal,
    LoadShared,
    Mma,
    Plan,
    View,
    buffers_of,
    layout_of,
)
from tilec.backends.cutedsl.plan.registers import (
    ADDRESS_REGISTERS,
    compute_registers,
    registers_of,
    tile_registers,
)
from tilec.ir import Arrange, Block, For, If, Map, Op, Value
from tilec.ir.walk import blocks, free_values, results, uses, walk, written

BEAM = 24
LEAST_GAIN, LEAST_CROWDED_GAIN = 0.02, 0.05
WAIT_CYCLES, BARRIER_CYCLES, LOAD_CYCLES = 60, 160, 400
SPILL_CYCLES = 16  # for each register too many
SERIALISED_CYCLES = 1000  # the same, if ptxas then waits for every instruction of every dot
MARGIN = 32  # registers. Within so many of the limit, an order may not need more than the source's does.
EXPOSED = 0.5  # the share of the dots to come that an unfinished order is expected to wait for
SLOW_FUNCTIONS = {"exp": 4, "exp2": 4, "log": 4, "log2": 4, "tanh": 4, "rsqrt": 4, "div": 4, "sigmoid": 8, "silu": 8}
_IN_ORDER = "in order"  # stands for what barriers, fences and staged stores all write


def order_dots(plan: Plan) -> Plan:
    # Beside a lookahead role the order is already chosen for its registers.
    is_kept = plan.options.lean and not plan.ahead
    if is_kept or plan.uses_tmem or sum(isinstance(op, Mma) for op in plan.ops) < 2:
        return plan
    return plan.map_computing(lambda role: _in_best_order(role.body, compute_registers(plan, role), bool(plan.ahead)))


def _in_best_order(body: Block, registers: int, is_crowded: bool) -> Block:
    room, sizes = registers - ADDRESS_REGISTERS, tile_registers(body)
    graph = _Graph
    if is_crowded:
        graph, room = _CrowdedGraph, room_at_dots(registers)

    def inside(op: Op, kept: set[Value]) -> Op:
        if isinstance(op, For) and not final_accumulation(op):  # which `delay_dots` orders
            outer = set(free_values((op,))) - set(op.initial)
            return replace(op, body=ordered(op.body, {*kept, *outer, *op.yields}))
        if isinstance(op, If):
            then, otherwise = {*kept, *op.then_yields}, {*kept, *op.otherwise_yields}
            return replace(op, then=ordered(op.then, then), otherwise=ordered(op.otherwise, otherwise))
        return op

    def ordered(block: Block, kept: set[Value]) -> Block:
        ops: Block = ()
        for run in reversed(list(_runs(block))):
            kept = kept - {value for op in run if blocks(op) for value in results(op) if len(run) == 1}
            new = graph(run, kept, sizes, room).best() if _has_choice(run) else run
            ops = (*(inside(op, kept) for op in new), *ops)
            kept = kept - {value for op in run for value in results(op)} | set(free_values(run))
        return ops

    return ordered(body, set())


def _runs(block: Block) -> Iterator[Block]:
    """Cuts a block at its loops, and where a pipeline goes on to a second stage, which may be waiting for the first."""
    run: list[Op] = []
    for op in block:
        is_nested = bool(blocks(op)) and any(isinstance(each, (For, Mma, Advance)) for each in walk([op]))
        advanced = (each.pipeline for each in run if isinstance(each, Advance))
        if is_nested or (isinstance(op, Advance) and op.pipeline.has_barriers and op.pipeline in advanced):
            yield tuple(run)
            run = []
        if is_nested:
            yield (op,)
        else:
            run.append(op)
    yield tuple(run)


def _has_choice(run: Block) -> bool:
    """Whether it has a dot that need not wait for the one before it."""
    dots, dataflow = [op for op in run if isinstance(op, Mma)], Dataflow(run)
    return any(later.result not in dataflow.dependents([dot.result]) for dot, later in zip(dots, dots[1:]))


def _is_chained(op: Op) -> bool:
    if isinstance(op, Advance):
        return not op.pipeline.has_barriers
    stages = any(buffer.private and buffer.pipeline for buffer in buffers_of(op))
    return op.ordered or stages or isinstance(op, ClearShared)


def _effects(op: Op) -> tuple[set[Hashable], set[Hashable]]:
    inner = list(walk([op]))
    reads: set[Hashable] = {place for each in inner for place in each.reads}
    writes: set[Hashable] = {place for each in inner for place in each.writes}
    reads |= {place.pipeline for place in reads | writes if isinstance(place, Buffer) and place.pipeline}
    writes |= {each.pipeline for each in inner if isinstance(each, Advance)}
    return reads, writes | ({_IN_ORDER} if any(map(_is_chained, inner)) else set())


def _thread_cycles(op: Op) -> float:
    tiles = [value for value in (*results(op), *uses(op)) if value.shape]
    if not tiles or isinstance(op, (Arrange, Mma, If)):
        return 0
    if op.reads or (op.writes and not isinstance(op, AcrossWarps)):
        return registers_of(tiles[0]) * (0.5 if isinstance(op, LoadShared) else 1)
    elements = max(prod(layout_of(value).fragment) for value in tiles)
    if isinstance(op, Map):
        return elements * SLOW_FUNCTIONS.get(op.function, 0.5 if op.function == "cast" else 1)
    return elements + BARRIER_CYCLES * isinstance(op, AcrossWarps)


def _tensor_cycles(dot: Mma) -> float:
    depth = dot.a.buffer.extents[dot.a.dims[1]] if isinstance(dot.a, View) else layout_of(dot.a).extents[1]
    return dot.tiled.rows * dot.tiled.columns * depth / dot.tiled.atom.macs_per_cycle


def _members(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


class _Pending(NamedTuple):
    position: int
    finish: float
    held: int  # the registers of its operands


class _Timeline(NamedTuple):
    """Some of a run's operations. `done` has a bit for each, by its position."""

    order: tuple[int, ...]
    done: int
    now: float
    running: tuple[_Pending, ...]
    arrivals: dict[int, float]  # of loads
    left: float  # the cycles that the rest is expected to take
    live: int
    peak: int


@dataclass
class _Graph:
    run: Block
    kept: set[Value]  # are needed afterwards
    sizes: dict[Value, int]
    room: int
    margin, spill_cycles = MARGIN, SPILL_CYCLES

    def __post_init__(self) -> None:
        makers = {value: n for n, op in enumerate(self.run) for value in results(op)}
        self.inputs = [free_values((op,)) for op in self.run]
        self.sources = [sum({1 << makers[value] for value in each if value in makers}) for each in self.inputs]
        self.readers = dict.fromkeys(self.kept, 1 << len(self.run))
        self.ancestors: list[int] = []
        effects = self.effects = list(map(_effects, self.run))
        for n, (reads, writes) in enumerate(effects):
            clashing = (m for m, (read, wrote) in enumerate(effects[:n]) if wrote & (reads | writes) or read & writes)
            self.ancestors.append(self.closure((*_members(self.sources[n]), *clashing)))
            for value in self.inputs[n]:
                self.readers[value] = self.readers.get(value, 0) | 1 << n
        self.cycles = list(map(_thread_cycles, self.run))
        self.tensor = [_tensor_cycles(op) if isinstance(op, Mma) else 0 for op in self.run]
        entering = sum(self.sizes.get(value, 0) for value in self.readers if value not in makers)
        self.start = _Timeline((), 0, 0, (), {}, sum(self.cycles) + EXPOSED * sum(self.tensor), entering, entering)

    def closure(self, positions: Iterable[int]) -> int:
        mask = 0
        for position in positions:
            mask |= self.ancestors[position] | 1 << position
        return mask

    def steps(self) -> list[int]:
        """What the search places as one: a dot, a reduction, a tile's load, or a store with its fences."""
        steps: list[int] = []
        is_open = False
        for n, op in enumerate(self.run):
            if type(op) in SINKING:
                continue
            is_chained = _IN_ORDER in self.effects[n][1]
            if is_open and is_chained:
                steps[-1] |= 1 << n
            else:
                steps.append(1 << n)
            is_open = is_chained and not written((op,))
        return steps

    def best(self) -> Block:
        steps, everything = self.steps(), (1 << len(self.run)) - 1
        as_written = self.start
        for step in (*steps, everything):
            as_written = self.placing(as_written, self.closure(_members(step)))
        ceiling = max(as_written.peak, self.room - self.margin)
        # What takes no tile and no time, such as a scalar's load, goes as early as it can.
        free = [step for step in steps if not any(self.cycles[n] or self.tensor[n] for n in _members(step))]
        anchors = sum(steps) - sum(free)
        early = self.closure(n for step in free for n in _members(step) if not self.ancestors[n] & anchors)
        needs = {step: self.closure(_members(step)) for step in steps if step & anchors}
        beam = [self.after(self.start, early)]
        for _ in needs:
            longer = (
                self.placing(timeline, needed)
                for timeline in beam
                for step, needed in needs.items()
                if needed & anchors & ~timeline.done == step
            )
            fitting = sorted((each for each in longer if each.peak <= ceiling), key=self.cost, reverse=True)
            distinct = {self.state(each): each for each in fitting}
            beam = sorted(distinct.values(), key=self.cost)[:BEAM]
        best = min((self.after(timeline, everything) for timeline in beam), key=self.total, default=as_written)
        is_better = self.total(best) < (1 - self.least_gain(best, as_written)) * self.total(as_written)
        return tuple(self.run[n] for n in best.order) if is_better else self.run

    def state(self, timeline: _Timeline) -> Hashable:
        """The beam keeps one order for each. A finer one finds orders that are better only by the model."""
        return timeline.done, len(timeline.running)

    def least_gain(self, best: _Timeline, as_written: _Timeline) -> float:
        return LEAST_GAIN

    def cost(self, timeline: _Timeline, exposed: float = EXPOSED) -> float:
        busy = max(timeline.running[-1].finish - timeline.now, 0) if timeline.running else 0
        return timeline.now + timeline.left + exposed * busy + self.spill_cycles * max(timeline.peak - self.room, 0)

    def total(self, timeline: _Timeline) -> float:
        return self.cost(timeline, exposed=1)

    def placing(self, timeline: _Timeline, wanted: int) -> _Timeline:
        return self.after(timeline, wanted)

    def after(self, timeline: _Timeline, wanted: int) -> _Timeline:
        order, done, now, running, arrivals, left, live, peak = timeline
        added = tuple(_members(wanted & ~done))
        for n in added:
            op, sources = self.run[n], self.sources[n]
            continued = getattr(op, "accumulator", None)
            awaited = [
                at
                for at, dot in enumerate(running)
                if sources >> dot.position & 1 and continued not in results(self.run[dot.position])
            ]
            if awaited:
                peak = max(peak, live)
                finished, running = running[: awaited[-1] + 1], running[awaited[-1] + 1 :]
                now, live = max(now, finished[-1].finish + WAIT_CYCLES), live - sum(d.held for d in finished)
            now = max([now, *(time for load, time in arrivals.items() if sources >> load & 1)]) + self.cycles[n]
            done, left = done | 1 << n, left - self.cycles[n] - EXPOSED * self.tensor[n]
            dead = [value for value in self.inputs[n] if not self.readers[value] & ~done]
            live += sum(self.sizes.get(value, 0) for value in results(op))
            live -= sum(self.sizes.get(value, 0) for value in dead)
            if isinstance(op, Mma):
                held = sum(self.sizes.get(value, 0) for value in dead if value is not continued)
                begins = max(now, running[-1].finish) if running else now
                running, live = (*running, _Pending(n, begins + self.tensor[n], held)), live + held
            elif isinstance(op, LoadGlobal):
                arrivals = {**arrivals, n: now + LOAD_CYCLES}
            if type(op) not in SINKING:
                peak = max(peak, live)
        return _Timeline(order + added, done, now, running, arrivals, left, live, peak)


class _CrowdedGraph(_Graph):
    """For a run that `make_room` will see."""

    margin, spill_cycles = 0, SERIALISED_CYCLES

    def __post_init__(self) -> None:
        operands = {operand for op in self.run if isinstance(op, Mma) for operand in (op.a, op.b)}
        self.sizes = self.sizes | dict.fromkeys(reloadable(self.run).keys() - operands, 0)
        super().__post_init__()

    def state(self, timeline: _Timeline) -> Hashable:
        """Here the order of the running dots decides which tiles are live together."""
        return timeline.done, *(dot.position for dot in timeline.running)

    def least_gain(self, best: _Timeline, as_written: _Timeline) -> float:
        """The dots take the best order whatever the source's. Moving only other work gains less than it seems to."""
        first, second = ([n for n in each.order if self.tensor[n]] for each in (best, as_written))
        return LEAST_CROWDED_GAIN if first == second else 0

    def placing(self, timeline: _Timeline, wanted: int) -> _Timeline:
        last, placed = wanted.bit_length() - 1, self.after(timeline, wanted)
        if placed.live <= self.room or not isinstance(self.run[last], Mma):
            return placed
        ready = self.after(timeline, wanted ^ 1 << last)
        now = max([ready.now, *(dot.finish + WAIT_CYCLES for dot in ready.running)])
        waited = ready._replace(now=now, running=(), live=ready.live - sum(dot.held for dot in ready.running))
        if (placed := self.after(waited, wanted)).live <= self.room:
            return placed
        before = tuple(self.run[n] for n in _members(ready.done))
        rest = tuple(op for op in self.run if op not in before)
        early = sum(1 << self.run.index(op) for op in narrowing(before, rest))
        return self.after(self.after(waited, early), wanted)
