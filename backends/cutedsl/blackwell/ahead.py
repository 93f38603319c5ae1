"""Gives a role of their own the dots whose operands both come from the loader, so that they run ahead.

    acc = zeros                 mma:      wait empty sums;  for k: wait full slot; sums += a @ b; commit slot
    for k: acc += a @ b                   commit sums
    out = f(acc)                compute:  acc = sums;  out = f(acc)

Sums stay in tensor memory for a whole loop that only adds to them, and have two slots where the columns
allow it. An accumulator that the compute role gave is added afterwards. That role's reads are left as
`ReadShared`, so `overlap` places their waits and releases as for any ring.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.blackwell.plan import Commit, TensorBuffer, TensorFence, TensorMma, TensorView
from tilec.backends.cutedsl.blackwell.rewriting import (
    Draft,
    chains_of,
    dims_of,
    held_by,
    operands_of,
    revised,
    rings_in,
    shape_of,
    sums_of,
    use_counts,
    without_carried,
)
from tilec.backends.cutedsl.context import Context
from tilec.backends.cutedsl.passes.place import read_after_write
from tilec.backends.cutedsl.passes.roles import Pipeline, advance
from tilec.backends.cutedsl.plan import (
    Advance,
    Buffer,
    BulkRead,
    ClearShared,
    Mma,
    ReadShared,
    Ring,
    Role,
    View,
    Wait,
    WriteShared,
    buffers_of,
)
from tilec.ir import F32, Arrange, Block, For, If, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, map_blocks, results, walk

RESERVED_DOTS = 3  # of those that stay with the compute role, how many are taken to need columns at once


@dataclass(frozen=True, eq=False)
class _Job:
    """One dot, or the `chains` of dots that add to a loop's carried values. It has one ring of sums."""

    op: Mma | For
    chains: dict[int, list[Mma]]

    @property
    def dots(self) -> list[Mma]:
        return [mma for chain in self.chains.values() for mma in chain]

    @property
    def columns(self) -> int:
        return sum(sums_of(chain[0]).columns for chain in self.chains.values())


def issue_ahead(draft: Draft, budget: int, cluster: int, context: Context) -> Draft:
    compute = draft.roles[0]
    jobs = _affordable(_jobs(draft), compute.body, budget)
    if not jobs:
        return draft
    splitter = _Splitter(compute, jobs, budget, context)
    everywhere = {each.ring for each in draft.pipelines if each.everywhere}
    issuing, reading = splitter.issuing(compute.body), splitter.reading(compute.body)
    own = rings_in(mma for job in jobs for mma in job.dots)
    dropped = own - rings_in(reading)

    issuing = Dataflow(issuing).slice(lambda op: op in splitter.issued or (isinstance(op, Advance) and op.ring in own))
    reading = Dataflow(reading).slice(
        lambda op: op.ring not in dropped if isinstance(op, Advance) else (not results(op))
    )
    role = Role("mma", 1, _with_handshakes(issuing, own, everywhere))
    split = Draft([*draft.roles, role], draft.pipelines).with_compute(reading, *splitter.pipelines)
    counts = {ring: (cluster if ring in everywhere else 1) + ring.drainers * (ring not in dropped) for ring in own}
    return revised(split, {ring: replace(ring, drainers=count) for ring, count in counts.items()})


def _jobs(draft: Draft) -> list[_Job]:
    body = draft.roles[0].body
    flow, counts = Dataflow(body), use_counts(body)
    loaded = {op.buffer for op in draft.ops if isinstance(op, BulkRead)}
    seeds = [value for value in flow.inputs if value.shape]
    seeds += [op.result for op in walk(body) if isinstance(op, ReadShared)]
    late = flow.dependents([*seeds, *read_after_write(body)])
    free = [
        op
        for op in walk(body)
        if isinstance(op, Mma)
        and all(isinstance(each, View) and each.buffer in loaded for each in (op.a, op.b))
        and not late.intersection(flow.control[op])
    ]
    jobs = []
    for loop in (op for op in walk(body) if isinstance(op, For)):
        if chains := {n: chain for n, chain in chains_of(loop, counts).items() if set(chain) <= set(free)}:
            jobs.append(_Job(loop, chains))
    chained = {mma for job in jobs for mma in job.dots}
    return jobs + [_Job(mma, {0: [mma]}) for mma in free if mma not in chained]


def _staying(body: Block, jobs: list[_Job]) -> list[int]:
    """The columns that each of the other dots needs, the most first."""
    moved = {mma for job in jobs for mma in job.dots}
    others = [op for op in walk(body) if isinstance(op, Mma) and op not in moved]
    return sorted((sum(each.columns for each in (sums_of(mma), held_by(mma)) if each) for mma in others), reverse=True)


def _affordable(jobs: list[_Job], body: Block, budget: int) -> list[_Job]:
    """A slot's tail is cleared by the role that reads it, so both roles cannot read such a one."""
    cleared = {op.view.buffer for op in walk(body) if isinstance(op, ClearShared)}
    while jobs:
        moved = {mma for job in jobs for mma in job.dots}
        readers = [op for op in walk(body) if op not in moved and not isinstance(op, ClearShared)]
        contested = cleared.intersection(buffer for op in readers for buffer in buffers_of(op))
        kept = [job for job in jobs if not any(contested.intersection(buffers_of(mma)) for mma in job.dots)]
        if kept == jobs and sum(job.columns for job in jobs) + sum(_staying(body, jobs)[:RESERVED_DOTS]) <= budget:
            break
        jobs = kept if kept != jobs else jobs[:-1]
    return jobs


class _Splitter:
    def __init__(self, compute: Role, jobs: list[_Job], budget: int, context: Context) -> None:
        self.context, self.defined = context, definitions(compute.body)
        self.jobs: dict[Op, _Job] = {job.op: job for job in jobs}
        self.moved: set[Op] = {mma for job in jobs for mma in job.dots}
        self.operands: set[Buffer] = {buffer for mma in self.moved for buffer in buffers_of(mma)}
        self.issued: set[Op] = set()
        self.pipelines: list[Pipeline] = []
        self.steps: dict[_Job, Advance] = {}
        self.sums: dict[Op, TensorView] = {}
        self.adds: dict[Op, Value | bool] = {}

        spare = budget - sum(job.columns for job in jobs) - sum(_staying(compute.body, jobs))
        offset = 0
        for job in jobs:
            slots = 2 if job.op not in compute.body and job.columns <= spare else 1
            spare -= job.columns * (slots - 1)
            ring = Ring(job.dots[-1].result.name or "sums", 1, compute.warps)
            self.pipelines.append(Pipeline(ring, slots, slots))
            self.steps[job] = advance(ring)
            for chain in job.chains.values():
                buffer: TensorBuffer = replace(sums_of(chain[0]), ring=ring, offset=offset)
                self.sums |= dict.fromkeys(chain, TensorView(buffer, slot=self.steps[job].results[0]))
                offset += buffer.columns * slots

    def clears_operand(self, op: Op) -> bool:
        """`roles` gives each clearing a branch of its own."""
        first = op.then[0] if isinstance(op, If) and op.then else None
        return isinstance(first, ClearShared) and first.view.buffer in self.operands

    def issuing(self, block: Block, head: Block = ()) -> Block:
        ops = list(head)
        for op in block:
            if self.clears_operand(op):
                self.issued.update(walk([op]))
                ops.append(op)
                continue
            job, builder = self.jobs.get(op), Builder(op.location)
            if job and isinstance(op, For):
                later = builder.map("gt", op.range.index, op.range.start, name="adds")
                self.adds |= {mma: later if n == 0 else True for c in job.chains.values() for n, mma in enumerate(c)}
                new: list[Op] = [without_carried(replace(op, body=self.issuing(op.body, builder.finish())), job.chains)]
            elif op in self.moved:
                new = self.own(TensorFence("after"), self.dot(op))
            else:
                new = [map_blocks(op, self.issuing)]
            if job:
                step = self.steps[job]
                acquire = self.own(step, Wait(step.ring, "empty", *step.results, location=op.location))
                new = [*acquire, *new, *self.own(Commit(step.ring, "full", step.results[0], location=op.location))]
            ops += new
        return tuple(ops)

    def own(self, *ops: Op) -> list[Op]:
        self.issued.update(ops)
        return list(ops)

    def dot(self, mma: Op) -> TensorMma:
        assert isinstance(mma, Mma)
        a, b = operands_of(mma)
        assert isinstance(a, View)
        return TensorMma(self.sums[mma], a, b, self.adds.get(mma, False), shape_of(mma), location=mma.location)

    def reading(self, block: Block) -> Block:
        ops: list[Op] = []
        for op in block:
            job = self.jobs.get(op)
            if job and isinstance(op, For):
                ops += [without_carried(map_blocks(op, self.reading), job.chains), self.steps[job]]
                for position, chain in job.chains.items():
                    ops += self.zeros_if_empty(op, op.results[position], chain[0])
                    ops += self.fetch(op.results[position], op.initial[position], chain[0])
            elif job and isinstance(op, Mma):
                ops += [self.steps[job], *self.fetch(op.result, op.accumulator, op)]
            elif op not in self.moved and not self.clears_operand(op):
                ops.append(map_blocks(op, self.reading))
        return tuple(ops)

    def view(self, mma: Mma) -> View:
        return View(self.sums[mma].buffer, dims_of(mma), self.sums[mma].slot)

    def fetch(self, result: Value, start: Value | None, mma: Mma) -> list[Op]:
        filled = self.defined.get(start) if start else None
        if not start or (isinstance(filled, Arrange) and self.context.bounds.is_zero(filled.operand)):
            return [ReadShared(result, self.view(mma), location=mma.location)]
        read = ReadShared(replace(result), self.view(mma), location=mma.location)
        return [read, Map(result, "add", (start, read.result), location=mma.location)]

    def zeros_if_empty(self, loop: For, like: Value, mma: Mma) -> Block:
        """A loop that takes no turn leaves its columns as it found them."""
        bounds, builder, inner = self.context.bounds, Builder(loop.location), Builder(loop.location)
        if bounds.interval(loop.range.start).high < bounds.interval(loop.range.stop).low:
            return ()
        zeros = inner.define(Arrange(replace(like, name="zeros"), inner.const(0, F32), ()))
        inner.emit(WriteShared(self.view(mma), zeros, location=loop.location))
        builder.emit(If((), builder.map("ge", loop.range.start, loop.range.stop, name="no_turns"), inner.finish()))
        return builder.finish()


def _with_handshakes(block: Block, rings: set[Ring], everywhere: set[Ring]) -> Block:
    """Waits for each slot of operands, and commits it back to the loader after its last dot."""
    ops = [map_blocks(op, lambda inner: _with_handshakes(inner, rings, everywhere)) for op in block]
    for step in [op for op in ops if isinstance(op, Advance) and op.ring in rings]:
        first = ops.index(step) + 1
        last = max((n + 1 for n in range(first, len(ops)) if step.ring in rings_in([ops[n]])), default=first)
        ops.insert(last, Commit(step.ring, "empty", step.results[0], "cluster" if step.ring in everywhere else "block"))
        ops.insert(first, Wait(step.ring, "full", *step.results))
    return tuple(ops)
