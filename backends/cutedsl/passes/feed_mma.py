"""Gives an MMA warp the sums of dots whose A operands are computed, and a correction warpgroup their rescaling.

    for n:                            compute:     for n: c -> a stage of scales;  p -> a stage of TMEM
        c, p = softmax(s)       ->    correction:  for n: acc *= c, in TMEM, once the last dot has finished
        acc = acc * c + p @ v[n]      mma:         for n: wait for p, v and the correction;  acc += p @ v

The compute role stores the sum's starting value and loads its result. Between those it neither holds the sum nor waits
for a dot, so the next operand is computed while the tensor cores take the last. A loop that goes on with the same sum,
as the masked part of a split loop does, finds it in TMEM.

If `mma_warp` has made an MMA warp, these dots get a second, so that neither holds up the other's.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import (
    Advance,
    Buffer,
    ConsumerRelease,
    ConsumerWait,
    Fragment,
    LoadShared,
    LoadTmem,
    Mma,
    Pipeline,
    Plan,
    ProducerAcquire,
    ProducerCommit,
    Role,
    StoreShared,
    StoreTmem,
    TmemBuffer,
    TmemFence,
    Umma,
    UmmaCommit,
    View,
    advance,
    layout_of,
)
from tilec.backends.cutedsl.plan.dots import (
    accumulation_chain,
    columns_of_own_dots,
    columns_taken,
    instruction_operands,
    tmem_accumulator,
    tmem_operand,
    use_counts,
)
from tilec.backends.cutedsl.plan.issuer import clears, contested_buffers, issuable_dots, with_issuer
from tilec.backends.cutedsl.plan.layout import WARPGROUP
from tilec.backends.cutedsl.plan.memory import narrowed, transfer
from tilec.backends.cutedsl.plan.rewriting import shared_pipelines_in, without_carried
from tilec.backends.summary import Loss
from tilec.ir import F32, Arrange, Block, For, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, map_blocks, walk

CORRECTION_WARPS = 4  # one for each quarter of TMEM's lanes
CORRECTION_REGISTERS = 16  # of the sum at a time, which leaves most of the block's registers to the compute role
SCALE_STAGES = 2


@dataclass(frozen=True)
class _Rescale:
    op: Map
    scale: Value  # a scalar or a vector
    dims: tuple[int, ...]  # the sum's axes that it has


@dataclass(frozen=True, eq=False)
class _Chain:
    """What one loop does to a carried sum."""

    loop: For
    position: int
    rescale: _Rescale | None
    dots: list[Mma]


_Sum = list[_Chain]  # consecutive loops, each of which goes on from the one before


def feed_mma(plan: Plan) -> Plan:
    sums = _sums(plan) if plan.uses_tmem else []
    while sums and _spare_columns(plan, sums) < 0:
        text = "the compute role issues this dot and waits for it: TMEM has no room to keep its sum and its operand"
        plan = plan.with_losses(Loss(sums.pop()[0].dots[0].location.line, text))
    if not sums:
        return plan
    split = _Split(plan, sums)
    body = plan.compute.body
    if correction := Dataflow(split.body(body, "correction")).slice(split.stand_ins["correction"].__contains__):
        # It follows the compute role, as a warp reaches the lanes that its number within a warpgroup gives it.
        plan = replace(plan, roles=(plan.compute, Role("correction", CORRECTION_WARPS, correction), *plan.roles[1:]))
    plan = plan.with_pipelines(*split.pipelines)
    return with_issuer(plan, split.body(body, "mma"), split.stand_ins["mma"], split.body(body, "compute"))


def _sums(plan: Plan) -> list[_Sum]:
    body = plan.compute.body
    counts, defined = use_counts(body), definitions(body)
    # A stage is released by one warp's commits, so the first MMA warp's operands are not to be had.
    free = (dot for dot in issuable_dots(plan) if not any(each.umma_consumer for each in shared_pipelines_in([dot])))
    movable = {dot for dot in free if tmem_operand(dot)}
    chains = [
        chain
        for loop in walk(body)
        if isinstance(loop, For)
        for chain in _chains(loop, counts, defined)
        if movable.issuperset(chain.dots)
    ]
    contested = contested_buffers(body, {dot for chain in chains for dot in chain.dots})
    control, sums = Dataflow(body).control, dict[Value, _Sum]()  # by their results
    for chain in chains:
        if any(contested.intersection(dot.reads) for dot in chain.dots):
            continue
        start = chain.loop.initial[chain.position]
        last = sums[start][-1] if start in sums and counts[start] == 1 else None
        is_alike = last and (last.dots[0].tiled, bool(last.rescale)) == (chain.dots[0].tiled, bool(chain.rescale))
        goes_on = last and is_alike and control[last.loop] == control[chain.loop]
        sums[chain.loop.results[chain.position]] = [*(sums.pop(start) if goes_on else ()), chain]
    return list(sums.values())


def _chains(loop: For, counts: Counter[Value], defined: dict[Value, Op]) -> Iterator[_Chain]:
    products = [op for op in loop.body if isinstance(op, Map) and op.function == "mul"]
    for position, carried in enumerate(loop.carried):
        rescale = None
        for op in (op for op in products if carried in op.operands and counts[carried] == 1):
            factor = next(each for each in op.operands if each is not carried)
            if not factor.shape:
                rescale = _Rescale(op, factor, ())
            elif isinstance(source := defined.get(factor), Arrange) and len(source.dims) < len(factor.shape):
                rescale = _Rescale(op, source.operand, source.dims)
        if dots := accumulation_chain(loop, position, rescale.op.result if rescale else carried, counts):
            yield _Chain(loop, position, rescale, dots)


def _operands(chains: _Sum) -> dict[Mma, TmemBuffer]:
    """The dots of a sum whose operands are alike share a buffer."""
    buffers: dict[Hashable, TmemBuffer] = {}
    found = {dot: buffer for chain in chains for dot in chain.dots if (buffer := tmem_operand(dot))}
    return {dot: buffers.setdefault((buffer.dtype, buffer.extents), buffer) for dot, buffer in found.items()}


def _spare_columns(plan: Plan, sums: list[_Sum]) -> int:
    """With one stage for each operand."""
    buffers = [
        each for chains in sums for each in (tmem_accumulator(chains[0].dots[0]), *{*_operands(chains).values()})
    ]
    moved = {dot for chains in sums for chain in chains for dot in chain.dots}
    needed = sum(buffer.columns for buffer in buffers) + columns_of_own_dots(plan.compute.body, moved)
    return plan.tmem_budget - columns_taken(plan.ops) - needed


class _Split:
    """Says what each role does in place of a dot or a rescaling, and before and after a loop."""

    def __init__(self, plan: Plan, sums: list[_Sum]) -> None:
        self.warps = plan.compute.warps
        self.column, self.spare = columns_taken(plan.ops), _spare_columns(plan, sums)
        self.pipelines: list[Pipeline] = []
        self.stand_ins: dict[str, set[Op]] = defaultdict(set)  # by role
        self.placed: dict[tuple[str, str, Op], list[Op]] = defaultdict(list)  # by role, side and operation
        chains = [chain for each in sums for chain in each]
        dots = [dot for chain in chains for dot in chain.dots]
        self.operands = {buffer for dot in dots for buffer in dot.reads}
        self.moved = {*dots, *(chain.rescale.op for chain in chains if chain.rescale)}
        self.chains = chains
        for each in sums:
            self.split_sum(each)

    def body(self, block: Block, role: str) -> Block:
        ops: list[Op] = []
        for op in block:
            ops += self.placed[role, "before", op]
            if clears(op, self.operands):
                ops += [op] if role == "mma" else []
                self.stand_ins["mma"].update(walk([op]))
            elif op not in self.moved:
                inner = map_blocks(op, lambda each: self.body(each, role))
                in_tmem = [chain.position for chain in self.chains if chain.loop is op]
                ops.append(without_carried(inner, in_tmem) if isinstance(inner, For) else inner)
            ops += self.placed[role, "after", op]
        return tuple(ops)

    def place(self, role: str, side: str, op: Op, *new: Op) -> None:
        self.placed[role, side, op] += new
        self.stand_ins[role].update(new)

    def pipeline(self, pipeline: Pipeline, stages: int = 1) -> Pipeline:
        self.pipelines.append(replace(pipeline, least_stages=stages, most_stages=stages))
        return self.pipelines[-1]

    def allocate(self, buffer: TmemBuffer, pipeline: Pipeline) -> TmemBuffer:
        offset, self.column = self.column, self.column + buffer.columns * pipeline.least_stages
        return replace(buffer, pipeline=pipeline, offset=offset)

    def split_sum(self, chains: _Sum) -> None:
        """`schedule` places the compute role's waits and arrivals."""
        first, last = chains[0], chains[-1]
        result, location = last.loop.results[last.position], first.dots[0].location
        name = result.name or "sum"
        finished = advance(self.pipeline(Pipeline(name, "umma", consumer_warps=self.warps)))
        total = View(self.allocate(replace(tmem_accumulator(first.dots[0]), name=name), finished.pipeline))
        as_written = replace(total, dims=first.dots[0].tiled.dims)
        start = StoreTmem(as_written, first.loop.initial[first.position], location=location)
        self.place("compute", "before", first.loop, start)
        self.place("compute", "after", last.loop, finished, LoadTmem(result, as_written, location=location))
        self.place(
            "mma", "after", last.loop, finished, _acquire(finished), UmmaCommit(finished.pipeline, finished.stage)
        )

        if first.rescale:
            corrected = self.pipeline(Pipeline(f"{name}_corrected", "warps", CORRECTION_WARPS, umma_consumer=True))
            scales: dict[tuple[int, ...], Buffer] = {}
            for chain in chains:
                self.split_rescale(chain, as_written, corrected, scales)
        operands = _operands(chains)
        staged = {buffer: self.staged(buffer, f"{name}_operand") for buffer in dict.fromkeys(operands.values())}
        for dot, buffer in operands.items():
            self.split_dot(dot, total, staged[buffer])

    def staged(self, operand: TmemBuffer, name: str) -> TmemBuffer:
        stages = 2 if operand.columns <= self.spare else 1
        self.spare -= operand.columns * (stages - 1)
        pipeline = self.pipeline(Pipeline(name, "warps", self.warps, umma_consumer=True), stages)
        return self.allocate(replace(operand, name=operand.name or name), pipeline)

    def split_dot(self, dot: Mma, total: View, operand: TmemBuffer) -> None:
        a, b = instruction_operands(dot)
        assert isinstance(a, Value) and operand.pipeline
        step = advance(operand.pipeline)
        store = StoreTmem(View(operand, dot.tiled.dims, step.stage), a, location=dot.location)
        self.place("compute", "before", dot, step, store)
        umma = Umma(total, View(operand, stage=step.stage), b, True, dot.tiled, location=dot.location)
        release = UmmaCommit(step.pipeline, step.stage)
        self.place("mma", "before", dot, step, _wait(step), TmemFence("after"), umma, release)

    def split_rescale(
        self, chain: _Chain, total: View, corrected: Pipeline, buffers: dict[tuple[int, ...], Buffer]
    ) -> None:
        """The sum is the one stage of `corrected`, which the tensor cores release when they have added to it."""
        assert chain.rescale
        op, scale, dims = chain.rescale.op, chain.rescale.scale, chain.rescale.dims
        if dims not in buffers:
            name = f"{total.buffer.name}_scale"
            pipeline = self.pipeline(Pipeline(name, "warps", self.warps, CORRECTION_WARPS), SCALE_STAGES)
            buffers[dims] = Buffer(scale.name or name, F32, layout_of(scale).extents, pipeline=pipeline)
        buffer = buffers[dims]
        assert buffer.pipeline
        scaled, turn = advance(buffer.pipeline), advance(corrected)
        view = View(buffer, tuple(range(len(dims))), scaled.stage)
        store = StoreShared(view, scale, transfer=transfer(view, layout_of(scale)), location=op.location)
        self.place("compute", "before", op, scaled, store)
        self.place(
            "correction", "before", op,
            scaled, _wait(scaled), turn, _acquire(turn), TmemFence("after"),
            *_rescaled(total, view, chain),
            TmemFence("before"), ProducerCommit(corrected, turn.stage), ConsumerRelease(scaled.pipeline, scaled.stage),
        )  # fmt: skip
        self.place("mma", "before", chain.dots[0], turn, _wait(turn))
        self.place("mma", "after", chain.dots[-1], UmmaCommit(corrected, turn.stage))


def _wait(step: Advance) -> ConsumerWait:
    return ConsumerWait(step.pipeline, *step.results)


def _acquire(step: Advance) -> ProducerAcquire:
    return ProducerAcquire(step.pipeline, *step.results)


def _rescaled(total: View, scales: View, chain: _Chain) -> Block:
    """One warpgroup multiplies the sum in TMEM, a few of the instruction's columns at a time."""
    assert chain.rescale
    tiled, op, dims = replace(chain.dots[0].tiled, row_groups=1, column_groups=1), chain.rescale.op, chain.rescale.dims
    widest = max(8, CORRECTION_REGISTERS * WARPGROUP // tiled.rows)
    width = max(each for each in range(8, widest + 1, 8) if tiled.columns % each == 0)
    along, builder = tiled.dims.index(1), Builder(op.location)
    part = narrowed(Fragment(F32, op.result.shape, total.buffer.name, tiled.accumulator()), along, width)
    vector = Fragment(F32, tuple(part.shape[dim] for dim in dims), scales.buffer.name, part.layout.select(dims))
    for first in range(0, tiled.columns, width):
        shift = (0, first) if along else (first, 0)
        if not first or along in dims:
            moved = tuple(shift[dim] for dim in dims)
            scale = builder.define(LoadShared(replace(vector), scales, moved, transfer(scales, vector.layout)))
            factor = builder.define(Arrange(replace(part, name=""), scale, dims))
        old = builder.define(LoadTmem(replace(part), total, shift))
        builder.emit(StoreTmem(total, builder.define(Map(replace(part), "mul", (old, factor))), shift))
    return tuple(replace(each, location=op.location) for each in builder.finish())
