"""Gives an MMA warp the dots that one thread issues and whose operands both come from the loader.

    acc = zeros                 mma:      acquire acc;  for k: wait for a, b;  acc += a @ b;  release a, b
    for k: acc += a @ b                   commit acc
    out = f(acc)                compute:  acc = load_tmem;  out = f(acc)

An accumulator stays in TMEM for a whole loop that only adds to it, and has two stages where the columns allow.
A starting value that the compute role gave is added afterwards. `schedule` places that role's waits and releases.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilec.analysis.dataflow import Dataflow, read_after_write
from tilec.backends.cutedsl.plan import (
    Advance,
    Buffer,
    ClearShared,
    ConsumerWait,
    LoadShared,
    LoadTmem,
    Mma,
    Pipeline,
    Plan,
    ProducerAcquire,
    Role,
    StoreTmem,
    TmaLoad,
    TmemFence,
    Umma,
    UmmaCommit,
    View,
    advance,
    buffers_of,
)
from tilec.backends.cutedsl.plan.dots import (
    accumulation_chains,
    instruction_operands,
    tmem_accumulator,
    tmem_operand,
    use_counts,
)
from tilec.backends.cutedsl.plan.rewriting import shared_pipelines_in, with_properties, without_carried
from tilec.ir import F32, Arrange, Block, For, If, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, map_blocks, walk

CONCURRENT_DOTS = 3  # of those that stay with the compute role, how many are assumed to need columns at once


@dataclass(frozen=True, eq=False)
class _Job:
    """One dot, or the `chains` of dots that add to a loop's carried values. Its accumulators share a pipeline."""

    op: Mma | For
    chains: dict[int, list[Mma]]

    @property
    def dots(self) -> list[Mma]:
        return [mma for chain in self.chains.values() for mma in chain]

    @property
    def columns(self) -> int:
        return sum(tmem_accumulator(chain[0]).columns for chain in self.chains.values())


def mma_warp(plan: Plan) -> Plan:
    body = plan.compute.body
    jobs = _affordable(_jobs(plan), body, plan.tmem_budget) if plan.uses_tmem else []
    if not jobs:
        return plan
    splitter = _Splitter(plan, jobs)
    issuing, reading = splitter.issuing(body), splitter.reading(body)
    operands = shared_pipelines_in(mma for job in jobs for mma in job.dots)
    also_read = shared_pipelines_in(reading)

    def is_issuers(op: Op) -> bool:
        return op in splitter.issued or (isinstance(op, Advance) and op.pipeline in operands)

    def is_readers(op: Op) -> bool:
        return op.pipeline not in operands - also_read if isinstance(op, Advance) else op.has_effect

    role = Role("mma", 1, _with_waits_and_releases(Dataflow(issuing).slice(is_issuers), operands))
    plan = replace(plan, roles=(*plan.roles, role)).with_compute(Dataflow(reading).slice(is_readers))
    released_by_umma = {
        each: replace(each, umma_consumer=True, consumer_warps=each.consumer_warps if each in also_read else 0)
        for each in operands
    }
    return with_properties(plan.with_pipelines(*splitter.pipelines), released_by_umma)


def _jobs(plan: Plan) -> list[_Job]:
    body = plan.compute.body
    dataflow, counts = Dataflow(body), use_counts(body)
    loaded = {op.buffer for op in plan.ops if isinstance(op, TmaLoad)}
    tiles = [value for value in dataflow.inputs if value.shape]
    handed_over = [op.result for op in walk(body) if isinstance(op, LoadShared)]
    tied_to_compute = dataflow.dependents([*tiles, *handed_over, *read_after_write(body)])

    def can_move(mma: Mma) -> bool:
        from_loader = all(isinstance(each, View) and each.buffer in loaded for each in (mma.a, mma.b))
        independent = not tied_to_compute.intersection(dataflow.control[mma])
        return mma.tiled.atom.issuer == "one thread" and from_loader and independent

    movable = [op for op in walk(body) if isinstance(op, Mma) and can_move(op)]
    jobs = []
    for loop in (op for op in walk(body) if isinstance(op, For)):
        chains = {n: chain for n, chain in accumulation_chains(loop, counts).items() if set(chain) <= set(movable)}
        if chains:
            jobs.append(_Job(loop, chains))
    chained = {mma for job in jobs for mma in job.dots}
    return jobs + [_Job(mma, {0: [mma]}) for mma in movable if mma not in chained]


def _columns_left_behind(body: Block, jobs: list[_Job]) -> list[int]:
    """The columns that each of the compute role's remaining dots needs, the most first."""
    moved = {mma for job in jobs for mma in job.dots}
    staying = [op for op in walk(body) if isinstance(op, Mma) and op not in moved]
    needs = [sum(each.columns for each in (tmem_accumulator(mma), tmem_operand(mma)) if each) for mma in staying]
    return sorted(needs, reverse=True)


def _affordable(jobs: list[_Job], body: Block, budget: int) -> list[_Job]:
    """Drops jobs until TMEM suffices, and those with an operand that may need clearing and that both roles read."""
    cleared = {op.view.buffer for op in walk(body) if isinstance(op, ClearShared)}
    while jobs:
        moved = {mma for job in jobs for mma in job.dots}
        readers = [op for op in walk(body) if op not in moved]
        contested = cleared.intersection(buffer for op in readers for buffer in op.reads)
        kept = [job for job in jobs if not any(contested.intersection(mma.reads) for mma in job.dots)]
        needed = sum(job.columns for job in jobs) + sum(_columns_left_behind(body, jobs)[:CONCURRENT_DOTS])
        if kept == jobs and needed <= budget:
            break
        jobs = kept if kept != jobs else jobs[:-1]
    return jobs


class _Splitter:
    """Makes two versions of the body: `issuing` for the MMA warp, and `reading` for the compute role."""

    def __init__(self, plan: Plan, jobs: list[_Job]) -> None:
        compute = plan.compute
        self.bounds, self.defined = plan.bounds, definitions(compute.body)
        self.jobs: dict[Op, _Job] = {job.op: job for job in jobs}
        self.moved: set[Op] = {mma for job in jobs for mma in job.dots}
        self.operands: set[Buffer] = {buffer for mma in self.moved for buffer in buffers_of(mma)}
        self.issued: set[Op] = set()
        self.pipelines: list[Pipeline] = []
        self.steps: dict[_Job, Advance] = {}
        self.accumulators: dict[Op, View] = {}
        self.accumulates: dict[Op, Value | bool] = {}

        spare = plan.tmem_budget - sum(job.columns for job in jobs) - sum(_columns_left_behind(compute.body, jobs))
        offset = 0
        for job in jobs:
            repeats = job.op not in compute.body
            stages = 2 if repeats and job.columns <= spare else 1
            spare -= job.columns * (stages - 1)
            pipeline = Pipeline(
                job.dots[-1].result.name or "accumulator",
                producer="umma",
                consumer_warps=compute.warps,
                cluster=plan.cluster,
                least_stages=stages,
                most_stages=stages,
            )
            self.pipelines.append(pipeline)
            self.steps[job] = advance(pipeline)
            for chain in job.chains.values():
                buffer = replace(tmem_accumulator(chain[0]), pipeline=pipeline, offset=offset)
                self.accumulators |= dict.fromkeys(chain, View(buffer, stage=self.steps[job].stage))
                offset += buffer.columns * stages

    def clears_operand(self, op: Op) -> bool:
        """`specialise_warps` gives each clearing a branch of its own."""
        first = op.then[0] if isinstance(op, If) and op.then else None
        return isinstance(first, ClearShared) and first.view.buffer in self.operands

    def issuing(self, block: Block) -> Block:
        ops: list[Op] = []
        for op in block:
            job = self.jobs.get(op)
            if job:
                step = self.steps[job]
                ops += self.issue(step, ProducerAcquire(step.pipeline, *step.results, location=op.location))
            if self.clears_operand(op):
                self.issued.update(walk([op]))
                ops.append(op)
            elif job and isinstance(op, For):
                ops.append(self.issuing_loop(op, job))
            elif isinstance(op, Mma) and op in self.moved:
                ops += self.issue(TmemFence("after"), self.umma(op))
            else:
                ops.append(map_blocks(op, self.issuing))
            if job:
                ops += self.issue(UmmaCommit(step.pipeline, step.stage, location=op.location))
        return tuple(ops)

    def issuing_loop(self, loop: For, job: _Job) -> For:
        """The first dot of the first iteration overwrites what the columns held."""
        builder = Builder(loop.location)
        later = builder.map("gt", loop.range.index, loop.range.start, name="accumulates")
        for first, *others in job.chains.values():
            self.accumulates |= {first: later, **dict.fromkeys(others, True)}
        return without_carried(replace(loop, body=builder.finish() + self.issuing(loop.body)), job.chains)

    def issue(self, *ops: Op) -> list[Op]:
        self.issued.update(ops)
        return list(ops)

    def umma(self, mma: Mma) -> Umma:
        a, b = instruction_operands(mma)
        assert isinstance(a, View)
        return Umma(self.accumulators[mma], a, b, self.accumulates.get(mma, False), mma.tiled, location=mma.location)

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

    def as_written(self, mma: Mma) -> View:
        return replace(self.accumulators[mma], dims=mma.tiled.dims)

    def fetch(self, result: Value, start: Value | None, mma: Mma) -> list[Op]:
        filled = self.defined.get(start) if start else None
        if not start or (isinstance(filled, Arrange) and self.bounds.is_zero(filled.operand)):
            return [LoadTmem(result, self.as_written(mma), location=mma.location)]
        load = LoadTmem(replace(result), self.as_written(mma), location=mma.location)
        return [load, Map(result, "add", (start, load.result), location=mma.location)]

    def zeros_if_empty(self, loop: For, like: Value, mma: Mma) -> Block:
        """A loop with no iterations leaves its columns as it found them."""
        each = loop.range
        if self.bounds.interval(each.start).high < self.bounds.interval(each.stop).low:
            return ()
        builder, inner = Builder(loop.location), Builder(loop.location)
        zeros = inner.define(Arrange(replace(like, name="zeros"), inner.const(0, F32), ()))
        inner.emit(StoreTmem(self.as_written(mma), zeros, location=loop.location))
        builder.emit(If((), builder.map("ge", each.start, each.stop, name="no_iterations"), inner.finish()))
        return builder.finish()


def _with_waits_and_releases(block: Block, pipelines: set[Pipeline]) -> Block:
    """Waits for each stage of operands, and releases it after its last dot."""
    ops = [map_blocks(op, lambda inner: _with_waits_and_releases(inner, pipelines)) for op in block]
    for step in [op for op in ops if isinstance(op, Advance) and op.pipeline in pipelines]:
        first = ops.index(step) + 1
        readers = [n for n in range(first, len(ops)) if step.pipeline in shared_pipelines_in([ops[n]])]
        ops.insert(readers[-1] + 1 if readers else first, UmmaCommit(step.pipeline, step.stage))
        ops.insert(first, ConsumerWait(step.pipeline, *step.results))
    return tuple(ops)
