"""Puts the compute role's own dots in tensor memory, and allocates and frees the block's columns.

    o = mma p, v, acc       store p;  store acc;  fence;  sync;  fence;  sums += p @ v;  commit
    wait for o              wait;  fence;  o = load sums;  fence

Sums that only further dots add to stay where they are, round a loop too. Columns are reused once their
dot has been waited for. Two warpgroups reach the same lanes, so with more than one a barrier precedes stores.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilec.backends.cutedsl.blackwell.plan import (
    AllocateColumns,
    Commit,
    FindColumns,
    FreeColumns,
    LoadTensor,
    StoreTensor,
    TensorBuffer,
    TensorFence,
    TensorMma,
    TensorView,
)
from tilec.backends.cutedsl.blackwell.rewriting import (
    Draft,
    alike,
    chains_of,
    dims_of,
    held_by,
    operands_of,
    shape_of,
    sums_of,
    use_counts,
    without_carried,
)
from tilec.backends.cutedsl.blackwell.target import LEAST_COLUMNS
from tilec.backends.cutedsl.passes.roles import Pipeline, advance
from tilec.backends.cutedsl.plan import (
    Advance,
    Arrive,
    Buffer,
    Mma,
    MmaWait,
    ReadShared,
    Ring,
    Sync,
    View,
    Wait,
    WriteShared,
)
from tilec.errors import Location, ScheduleError
from tilec.ir import I32, Block, For, Op, Value
from tilec.ir.walk import map_blocks, walk

BEFORE, AFTER = TensorFence("before"), TensorFence("after")


def use_tensor_memory(draft: Draft, budget: int, location: Location) -> Draft:
    """Follows `overlap`, which must not have left dots running from one turn of a loop to the next."""
    slots = {each.ring: each.least for each in draft.pipelines}
    ahead = [op.sums.buffer for op in draft.ops if isinstance(op, TensorMma)]
    first = max((each.offset + each.columns * slots[each.ring] for each in ahead if each.ring), default=0)
    lowering = _Lowering(draft.roles[0].body, draft.roles[0].warps, first)
    body = lowering.block(draft.roles[0].body)
    if lowering.end > budget:
        message = f"the schedule needs {lowering.end} columns of tensor memory and a block has {budget}"
        raise ScheduleError(message, location, "use smaller tiles or fewer resident blocks")
    rings = [Pipeline(lowering.ring, lowering.depth, lowering.depth)] if lowering.depth else []
    draft = draft.with_compute(body, *rings)
    return _with_allocation(draft, max(LEAST_COLUMNS, 1 << (lowering.end - 1).bit_length())) if lowering.end else draft


def _with_allocation(draft: Draft, columns: int) -> Draft:
    """A ring of one slot hands the address to whoever needs it, and is emptied when all have finished."""
    compute, *others = draft.roles
    ring = Ring("columns", compute.warps, compute.warps)
    first, second = advance(ring), advance(ring)
    slot = first.results[0]
    view = View(Buffer("columns", I32, (), ring=ring), (), slot)
    find = (Wait(ring, "full", *first.results), AFTER, FindColumns(view))
    head = (first, AllocateColumns(view, columns), BEFORE, Arrive(ring, "full", slot), *find)
    tail = (Arrive(ring, "empty", slot), second, Wait(ring, "empty", *second.results), AFTER, FreeColumns(columns))
    for number, role in enumerate(others):
        if any(isinstance(op, TensorMma) for op in walk(role.body)):
            others[number] = replace(role, body=(first, *find, *role.body))
    return Draft([compute, *others], draft.pipelines).with_compute((*head, *compute.body, *tail), Pipeline(ring, 1, 1))


@dataclass(frozen=True)
class _Running:
    mma: Mma
    step: Advance
    held: TensorBuffer | None


class _Lowering:
    def __init__(self, body: Block, warps: int, first: int) -> None:
        self.warps, self.first, self.end = warps, first, first
        self.counts = use_counts(body)
        self.ring, self.depth = Ring("dots", 1, 1), 0  # its empty barriers are never used
        self.taken: list[TensorBuffer] = []
        self.sums: dict[Value, TensorView] = {}  # of the values that are in tensor memory
        self.resident: set[Value] = set()  # those of them that are never loaded

    def take(self, buffer: TensorBuffer) -> TensorBuffer:
        offset = self.first
        for other in sorted(self.taken, key=lambda each: each.offset):
            if other.offset < offset + buffer.columns:
                offset = other.offset + other.columns
        self.taken.append(replace(buffer, offset=offset))
        self.end = max(self.end, offset + buffer.columns)
        return self.taken[-1]

    def block(self, block: Block) -> Block:
        dots = {op.result: op for op in block if isinstance(op, Mma)}
        for mma in dots.values():
            if (start := mma.accumulator) in dots and self.counts[start] == 1 and alike(mma, dots[start]):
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
                case ReadShared(view=View(buffer=TensorBuffer() as buffer)):
                    source = TensorView(buffer, op.view.dims, op.view.slot)
                    ops += [AFTER, LoadTensor(op.result, source, op.shift, location=op.location), BEFORE]
                case WriteShared(view=View(buffer=TensorBuffer() as buffer)):
                    target = TensorView(buffer, op.view.dims, op.view.slot)
                    ops += [AFTER, StoreTensor(target, op.value, location=op.location), BEFORE]
                case _:
                    ops.append(map_blocks(op, self.block))
        return tuple(replace(op) if isinstance(op, TensorFence) else op for op in ops)

    def stores(self, stores: list[tuple[TensorView, Value]], location: Location) -> list[Op]:
        ops: list[Op] = [StoreTensor(view, value, location=location) for view, value in stores]
        return [*[Sync(), AFTER] * (self.warps > 4), *ops, BEFORE] if ops else []

    def issue(self, mma: Mma, running: list[_Running]) -> list[Op]:
        (first, second), start, stores = operands_of(mma), mma.accumulator, []
        if start in self.resident:
            sums = self.sums[start]
        else:
            sums = TensorView(self.take(sums_of(mma)), dims_of(mma))
            stores += [(sums, start)] if start else []
        self.sums[mma.result] = sums
        held = (wanted := held_by(mma)) and self.take(wanted)
        if held and isinstance(first, Value):
            stores.append((TensorView(held, dims_of(mma)), first))
        a = TensorView(held) if held else first
        assert not isinstance(a, Value)
        step = advance(self.ring)
        running.append(_Running(mma, step, held))
        self.depth = max(self.depth, len(running))
        dot = TensorMma(TensorView(sums.buffer), a, second, bool(start), shape_of(mma), location=mma.location)
        commit = Commit(self.ring, "full", step.results[0], location=mma.location)
        return [*self.stores(stores, mma.location), step, Sync(), AFTER, dot, commit]

    def finish(self, wait: MmaWait, running: list[_Running]) -> list[Op]:
        count = len(running) - wait.pending
        done, running[:] = running[:count], running[count:]
        waits = [Wait(self.ring, "full", *each.step.results, location=each.mma.location) for each in done]
        self.taken = [buffer for buffer in self.taken if all(buffer is not each.held for each in done)]
        loads = [self.load(each.mma.result, each.mma.location) for each in done if each.mma.result not in self.resident]
        return [*waits, TensorFence("after", wait.frees), *loads, *[BEFORE] * bool(loads)] if done else []

    def load(self, value: Value, location: Location) -> Op:
        self.taken.remove(self.sums[value].buffer)
        return LoadTensor(value, self.sums[value], location=location)

    def loop(self, loop: For) -> list[Op]:
        chains, stores = chains_of(loop, self.counts), []
        for position, chain in chains.items():
            view = TensorView(self.take(sums_of(chain[0])), dims_of(chain[0]))
            self.sums[loop.carried[position]] = self.sums[loop.results[position]] = view
            self.resident |= {loop.carried[position], chain[-1].result}
            stores.append((view, loop.initial[position]))
        inner = without_carried(map_blocks(loop, self.block), chains)
        loads = [self.load(loop.results[position], loop.location) for position in chains]
        return [*self.stores(stores, loop.location), inner, *loads, *[BEFORE] * bool(loads)]
