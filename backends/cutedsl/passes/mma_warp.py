"""Gives an MMA warp the dots that one thread issues and whose operands both come from the loader.

    acc = zeros                 mma:      acquire acc;  for k: wait for a, b;  acc += a @ b;  release a, b
    for k: acc += a @ b                   commit acc
    out = f(acc)                compute:  acc = load_tmem;  out = f(acc)

An accumulator stays in TMEM for a whole loop that only adds to it, and has two stages where the columns allow.
A starting value that the compute role gave is added afterwards. `schedule` places that role's waits and releases.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from tilec.backends.cutedsl.plan import (
    Advance,
    Buffer,
    LoadTmem,
    Mma,
    Pipeline,
    Plan,
    ProducerAcquire,
    StoreTmem,
    TmemBuffer,
    TmemFence,
    Umma,
    UmmaCommit,
    View,
    advance,
    buffers_of,
)
from tilec.backends.cutedsl.plan.dots import (
    CONCURRENT_DOTS,
    accumulation_chains,
    columns_of_own_dots,
    instruction_operands,
    tmem_accumulator,
    tmem_operand,
    use_counts,
)
from tilec.backends.cutedsl.plan.issuer import clears, contested_buffers, issuable_dots, with_issuer
from tilec.backends.cutedsl.plan.rewriting import without_carried
from tilec.ir import F32, Arrange, Block, For, If, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, map_blocks, walk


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
    issuing = splitter.issuing(body)
    return with_issuer(plan.with_pipelines(*splitter.pipelines), issuing, splitter.issued, splitter.reading(body))


def _jobs(plan: Plan) -> list[_Job]:
    body = plan.compute.body
    counts, movable = use_counts(body), [dot for dot in issuable_dots(plan) if not tmem_operand(dot)]
    jobs = []
    for loop in (op for op in walk(body) if isinstance(op, For)):
        chains = {n: chain for n, chain in accumulation_chains(loop, counts).items() if set(chain) <= set(movable)}
        if chains:
            jobs.append(_Job(loop, chains))
    chained = {mma for job in jobs for mma in job.dots}
    return jobs + [_Job(mma, {0: [mma]}) for mma in movable if mma not in chained]


def _leaders(jobs: list[_Job], body: Block) -> dict[_Job, _Job]:
    """For each job, the one whose accumulator it uses. Innermost loops never overlap, so their like dots share one."""
    places: dict[Op, Hashable] = {}
    for loop in walk(body):
        if isinstance(loop, For) and not any(isinstance(op, For) for op in walk(loop.body)):
            dots = (op for op in loop.body if isinstance(op, Mma))
            places |= {dot: (number, dot.tiled) for number, dot in enumerate(dots)}
    firsts: dict[Hashable, _Job] = {}
    return {job: firsts.setdefault(places.get(job.op, job), job) for job in jobs}


def _spare_columns(jobs: list[_Job], body: Block, budget: int, concurrent: int = CONCURRENT_DOTS) -> int:
    left_behind = columns_of_own_dots(body, {mma for job in jobs for mma in job.dots}, concurrent)
    return budget - sum(job.columns for job in {*_leaders(jobs, body).values()}) - left_behind


def _affordable(jobs: list[_Job], body: Block, budget: int) -> list[_Job]:
    """Drops jobs until TMEM suffices, and those with an operand that may need clearing and that both roles read."""
    while jobs:
        contested = contested_buffers(body, {mma for job in jobs for mma in job.dots})
        kept = [job for job in jobs if not any(contested.intersection(mma.reads) for mma in job.dots)]
        if kept == jobs and _spare_columns(jobs, body, budget) >= 0:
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

        every_dot = sum(isinstance(op, Mma) for op in walk(compute.body))
        spare, offset = _spare_columns(jobs, compute.body, plan.tmem_budget, every_dot), 0
        leaders, buffers = _leaders(jobs, compute.body), dict[_Job, list[TmemBuffer]]()
        for job in dict.fromkeys(leaders.values()):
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
            buffers[job] = []
            for chain in job.chains.values():
                buffers[job].append(replace(tmem_accumulator(chain[0]), pipeline=pipeline, offset=offset))
                offset += buffers[job][-1].columns * stages
        pipelines = dict(zip(buffers, self.pipelines, strict=True))
        for job, leader in leaders.items():
            self.steps[job] = advance(pipelines[leader])
            for chain, buffer in zip(job.chains.values(), buffers[leader], strict=True):
                self.accumulators |= dict.fromkeys(chain, View(buffer, stage=self.steps[job].stage))

    def issuing(self, block: Block) -> Block:
        ops: list[Op] = []
        for op in block:
            job = self.jobs.get(op)
            if job:
                step = self.steps[job]
                ops += self.issue(step, ProducerAcquire(step.pipeline, *step.results, location=op.location))
            if clears(op, self.operands):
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
            elif op not in self.moved and not clears(op, self.operands):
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
