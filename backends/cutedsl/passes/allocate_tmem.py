"""Gives the compute role's own dots their columns of TMEM, and allocates and frees the block's columns.

    o = mma p, v, acc       store_tmem p, acc;  fence;  sync;  fence;  umma acc += p @ v;  commit
    wait for o              wait;  fence;  o = load_tmem acc;  fence

An accumulator that only further dots add to stays where it is, round a loop too. Columns are reused once their dot
has been waited for. Two warpgroups reach the same lanes, so with more than one, a barrier precedes the stores.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilec.backends.cutedsl.plan import (
    Advance,
    AllocateTmem,
    Buffer,
    ConsumerRelease,
    ConsumerWait,
    FreeTmem,
    LoadTmem,
    Mma,
    MmaWait,
    Pipeline,
    Plan,
    ProducerAcquire,
    ProducerCommit,
    RetrieveTmem,
    Role,
    StoreTmem,
    Sync,
    TmemBuffer,
    TmemFence,
    Umma,
    UmmaCommit,
    View,
    advance,
)
from tilec.backends.cutedsl.plan.dots import (
    accumulation_chains,
    columns_taken,
    instruction_operands,
    tmem_accumulator,
    tmem_operand,
    use_counts,
)
from tilec.backends.cutedsl.plan.memory import LEAST_TMEM_COLUMNS
from tilec.backends.cutedsl.plan.rewriting import with_properties, without_carried
from tilec.errors import Location, ScheduleError
from tilec.ir import I32, Block, For, Op, Value
from tilec.ir.walk import map_blocks, walk


def allocate_tmem(plan: Plan) -> Plan:
    if not plan.uses_tmem:
        return plan
    lowering = _Lowering(plan.compute, first_column=columns_taken(plan.ops))
    plan = plan.with_compute(lowering.block(plan.compute.body))
    if lowering.end > plan.tmem_budget:
        message = f"the schedule needs {lowering.end} columns of TMEM and a block has {plan.tmem_budget}"
        raise ScheduleError(message, plan.grid.location, "use smaller tiles or fewer resident blocks")
    if depth := lowering.most_running:
        deep_enough = replace(lowering.pipeline, least_stages=depth, most_stages=depth)
        plan = with_properties(plan.with_pipelines(lowering.pipeline), {lowering.pipeline: deep_enough})
    columns = max(LEAST_TMEM_COLUMNS, 1 << (lowering.end - 1).bit_length())
    return _with_allocation(plan, columns) if lowering.end else plan


def _with_allocation(plan: Plan, columns: int) -> Plan:
    """A pipeline of one stage hands the address to whoever needs it, and is released when all have finished."""
    warps = plan.compute.warps
    pipeline = Pipeline("tmem_address", "warps", warps, warps, cluster=plan.cluster, plain=True)
    first, second = advance(pipeline), advance(pipeline)
    view = View(Buffer("tmem_address", I32, (), pipeline=pipeline), (), first.stage)

    def retrieve() -> Block:
        return ConsumerWait(pipeline, *first.results), TmemFence("after"), RetrieveTmem(view)

    def body_of(role: Role) -> Block:
        if role is plan.compute:
            allocate = (AllocateTmem(view, columns), TmemFence("before"), ProducerCommit(pipeline, first.stage))
            all_finished = (ConsumerRelease(pipeline, first.stage), second, ProducerAcquire(pipeline, *second.results))
            return (first, *allocate, *retrieve(), *role.body, *all_finished, TmemFence("after"), FreeTmem(columns))
        uses_tmem = any(isinstance(op, (Umma, LoadTmem)) for op in walk(role.body))
        return (first, *retrieve(), *role.body) if uses_tmem else role.body

    return plan.map_roles(body_of).with_pipelines(pipeline)


@dataclass(frozen=True)
class _Running:
    mma: Mma
    step: Advance
    operand: TmemBuffer | None


class _Lowering:
    def __init__(self, compute: Role, first_column: int) -> None:
        self.warps, self.first_column, self.end = compute.warps, first_column, first_column
        self.counts = use_counts(compute.body)
        self.pipeline = Pipeline("dots", producer="umma")  # a stage for each running dot; none is ever released
        self.most_running = 0
        self.taken: list[TmemBuffer] = []
        self.views: dict[Value, View] = {}  # of the values that are in TMEM
        self.resident: set[Value] = set()  # those of them that are never loaded

    def take(self, buffer: TmemBuffer) -> TmemBuffer:
        """The buffer, at the first free columns that are enough."""
        offset = self.first_column
        for other in sorted(self.taken, key=lambda each: each.offset):
            if other.offset < offset + buffer.columns:
                offset = other.offset + other.columns
        self.taken.append(replace(buffer, offset=offset))
        self.end = max(self.end, offset + buffer.columns)
        return self.taken[-1]

    def block(self, block: Block) -> Block:
        dots = {op.result: op for op in block if isinstance(op, Mma)}
        for mma in dots.values():
            if (start := mma.accumulator) in dots and self.counts[start] == 1 and mma.tiled == dots[start].tiled:
                self.resident.add(start)
        ops: list[Op] = []
        running: list[_Running] = []
        for op in block:
            match op:
                case Mma():
                    ops += self.issue(op, running)
                case MmaWait():
                    ops += self.finish(op, running)
                case For():
                    ops += self.loop(op)
                case LoadTmem() | StoreTmem():
                    ops += [TmemFence("after"), op, TmemFence("before")]
                case _:
                    ops.append(map_blocks(op, self.block))
        return tuple(ops)

    def stores(self, stores: list[tuple[View, Value]], location: Location) -> list[Op]:
        if not stores:
            return []
        meet = [Sync(), TmemFence("after")] if self.warps > 4 else []
        return [*meet, *(StoreTmem(view, value, location=location) for view, value in stores), TmemFence("before")]

    def loads(self, values: list[tuple[Value, Location]]) -> list[Op]:
        """Each frees its columns."""
        for value, _ in values:
            self.taken.remove(self.views[value].tmem)
        loads = [LoadTmem(value, self.views[value], location=location) for value, location in values]
        return [*loads, TmemFence("before")] if loads else []

    def issue(self, mma: Mma, running: list[_Running]) -> list[Op]:
        (a, b), start, stores = instruction_operands(mma), mma.accumulator, []
        if start in self.resident:
            accumulator = self.views[start]
        else:
            accumulator = View(self.take(tmem_accumulator(mma)), mma.tiled.dims)
            stores += [(accumulator, start)] if start else []
        self.views[mma.result] = accumulator
        operand = tmem_operand(mma)
        if isinstance(a, Value):
            assert operand
            operand = self.take(operand)
            stores.append((View(operand, mma.tiled.dims), a))
            a = View(operand)
        step = advance(self.pipeline)
        running.append(_Running(mma, step, operand))
        self.most_running = max(self.most_running, len(running))
        umma = Umma(View(accumulator.buffer), a, b, bool(start), mma.tiled, location=mma.location)
        commit = UmmaCommit(self.pipeline, step.stage, location=mma.location)
        return [*self.stores(stores, mma.location), step, Sync(), TmemFence("after"), umma, commit]

    def finish(self, wait: MmaWait, running: list[_Running]) -> list[Op]:
        count = len(running) - wait.pending
        done, running[:] = running[:count], running[count:]
        if not done:
            return []
        waits = [ConsumerWait(self.pipeline, *each.step.results, location=each.mma.location) for each in done]
        self.taken = [buffer for buffer in self.taken if all(buffer is not each.operand for each in done)]
        wanted = [(each.mma.result, each.mma.location) for each in done if each.mma.result not in self.resident]
        return [*waits, TmemFence("after", wait.frees), *self.loads(wanted)]

    def loop(self, loop: For) -> list[Op]:
        chains, stores = accumulation_chains(loop, self.counts), []
        for position, chain in chains.items():
            view = View(self.take(tmem_accumulator(chain[0])), chain[0].tiled.dims)
            self.views[loop.carried[position]] = self.views[loop.results[position]] = view
            self.resident |= {loop.carried[position], chain[-1].result}
            stores.append((view, loop.initial[position]))
        inner = without_carried(map_blocks(loop, self.block), chains)
        loads = self.loads([(loop.results[position], loop.location) for position in chains])
        return [*self.stores(stores, loop.location), inner, *loads]
