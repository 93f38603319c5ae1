"""Puts barriers between accesses by different threads of a computing role, and fences where proxies meet.

    store_shared p;  mma p, v           ->      store_shared p;  proxy_fence;  sync;  mma p, v
    store x[i];  load x[j]              ->      store x[i];  sync;  load x[j]

It tracks what has been read and written since the last barrier, round loops until nothing changes. Accesses
that lie a known distance apart along some axis of their tensor need none. A pipeline's stages are ordered by its own
mbarriers. They need only a fence, before TMA may overwrite what threads have read, and before the tensor cores read
what `cp.async` has written. A fence sinks below the arithmetic after it.

It also gives each copy of a role of several warps a named barrier. A role that is spread over a cluster uses the
cluster's, but not for a buffer that has a mailbox.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from tilec.analysis.aliasing import Run, lie_apart
from tilec.analysis.sums import as_sum
from tilec.backends.cutedsl.passes.mailboxes import CLUSTER_BARRIER
from tilec.backends.cutedsl.passes.schedule import SINKING
from tilec.backends.cutedsl.plan import (
    AcrossWarps,
    Advance,
    Buffer,
    ConsumerRelease,
    ConsumerWait,
    FmaDot,
    Gather,
    LoadGlobal,
    LoadShared,
    Mma,
    MmaWait,
    Pipeline,
    Plan,
    ProxyFence,
    Role,
    Slice,
    StoreGlobal,
    StoreShared,
    Sync,
    Umma,
    WarpMma,
    layout_of,
    shared_buffers_of,
)
from tilec.backends.cutedsl.plan.layout import WARP
from tilec.backends.summary import Loss
from tilec.ir import Block, For, If, Op, Tensor, Value
from tilec.ir.walk import definitions, walk


@dataclass(frozen=True)
class _Touch:
    """Touches of a tensor with equal `owners` give each element to the same single thread."""

    place: Buffer | Tensor
    writes: bool
    owners: Hashable = None
    runs: tuple[Run | None, ...] = ()  # along each axis of a tensor, where that is known


@dataclass(frozen=True)
class _Since:
    touches: frozenset[_Touch] = frozenset()  # since the last barrier
    unfenced: frozenset[Pipeline] = frozenset()  # read by threads since the last fence

    def __or__(self, other: _Since) -> _Since:
        return _Since(self.touches | other.touches, self.unfenced | other.unfenced)


def barriers(plan: Plan) -> Plan:
    plan = plan.map_computing(lambda role: _Synchroniser(plan, role).block(role.body, _Since())[0])
    if plan.spread > 1:
        plan = plan.with_losses(*_tensor_waits(plan))
        plan = plan.with_compute((*plan.compute.body, Sync())) if _ends_unordered(plan) else plan
    roles, unused = [], 1  # barrier 0 is the whole block's
    for role in plan.roles:
        roles.append(replace(role, barrier=unused) if role.warps > 1 else role)
        unused += role.copies if role.warps > 1 else 0
    return replace(plan, roles=tuple(roles))


def _tensor_waits(plan: Plan) -> Iterator[Loss]:
    for before, op in pairwise(walk(plan.compute.body)):
        if isinstance(before, Sync) and isinstance(op, (LoadGlobal, StoreGlobal)):
            verb, name = "used" if op.writes else "stored", op.access.tensor.name
            yield Loss(op.location.line, f"{CLUSTER_BARRIER}: other threads may have {verb} these elements of `{name}`")


def _ends_unordered(plan: Plan) -> bool:
    """Whether a store to the shared memory of a cluster's other blocks may still be on its way when those exit."""
    for op in reversed(plan.compute.body):
        if any(place in plan.memory.mailboxes for place in op.writes):
            continue
        if isinstance(op, (Sync, AcrossWarps)):
            return False
        if any(isinstance(each, StoreShared) for each in walk([op])):
            return True
    return False


class _Synchroniser:
    def __init__(self, plan: Plan, role: Role) -> None:
        ops = [op for each in plan.computing for op in walk(each.body)]
        self.threads, self.memory = role.warps * WARP, plan.memory
        self.defined, self.bounds = definitions(role.body), plan.bounds
        self.ordered = {op.access.tensor for op in ops if isinstance(op, StoreGlobal) and not op.unordered}
        self.operands = {buffer for op in ops if isinstance(op, (Mma, Umma)) for buffer in op.reads}
        pipelines = {buffer.pipeline for buffer in self.operands}
        self.copied_operands = {each for each in pipelines if each and each.producer == "cp.async"}

    def touches(self, op: Op) -> set[_Touch]:
        if isinstance(op, (LoadGlobal, StoreGlobal)) and op.access.tensor in self.ordered:
            layout = layout_of(op.result if isinstance(op, LoadGlobal) else op.value)
            one_thread_each = isinstance(op, StoreGlobal) or op.once or layout.holders == self.threads
            owners = (tuple(map(_placing, op.access.indices)), layout) if one_thread_each else None
            runs = tuple(map(self.run, op.access.indices))
            return {_Touch(op.access.tensor, bool(op.writes), owners, runs)}
        buffers = (each for each in shared_buffers_of(op) if not each.pipeline and each not in self.memory.mailboxes)
        return {_Touch(buffer, buffer in op.writes) for buffer in buffers}

    def run(self, index: Value | Slice | Gather) -> Run | None:
        if isinstance(index, Gather):
            return None
        first, length = (index.offset, index.axis.capacity) if isinstance(index, Slice) else (index, 1)
        terms, start = as_sum(first, self.defined, self.bounds)
        return Run(terms, start, start + length)

    def conflict(self, a: _Touch, b: _Touch) -> bool:
        if not (a.writes or b.writes):
            return False
        if isinstance(a.place, Buffer) and isinstance(b.place, Buffer):
            return self.memory.overlap(a.place, b.place)
        return a.place is b.place and (a.owners is None or a.owners != b.owners) and not lie_apart(a.runs, b.runs)

    def block(self, block: Block, since: _Since) -> tuple[Block, _Since]:
        ops: list[Op] = []
        for op in block:
            if isinstance(op, For):
                op, since = self.loop(op, since)
            elif isinstance(op, If):
                (then, first), (otherwise, second) = self.block(op.then, since), self.block(op.otherwise, since)
                op, since = replace(op, then=then, otherwise=otherwise), first | second
            else:
                for each in self.guarded(op, since):
                    ops.append(each)
                    since = self.after(each, since)
                continue
            ops.append(op)
        return _with_late_fences(ops), since

    def loop(self, loop: For, since: _Since) -> tuple[Op, _Since]:
        while True:
            body, end = self.block(loop.body, since)
            # In the next iteration the same indices name other elements.
            end = replace(
                end, touches=frozenset(_Touch(touch.place, touch.writes) for touch in end.touches - since.touches)
            )
            if since | end == since:
                return replace(loop, body=body), since
            since |= end

    def guarded(self, op: Op, since: _Since) -> list[Op]:
        if isinstance(op, ConsumerRelease) and op.pipeline in since.unfenced:
            return [ProxyFence(), op]
        if isinstance(op, ConsumerWait) and op.pipeline in self.copied_operands:
            return [op, ProxyFence()]
        clash = any(self.conflict(new, old) for new in self.touches(op) for old in since.touches)
        feeds_mma = isinstance(op, StoreShared) and op.view.buffer in self.operands
        before, after = [Sync()] if clash else [], [ProxyFence()] if feeds_mma else []
        return [*before, op, *after]

    def after(self, op: Op, since: _Since) -> _Since:
        match op:
            case Sync():
                return replace(since, touches=frozenset())
            case ProxyFence():
                return replace(since, unfenced=frozenset())
            case AcrossWarps() if op.scratch not in self.memory.mailboxes:  # a barrier parts its writes from its reads
                return replace(since, touches=frozenset({_Touch(op.scratch, writes=False)}))
        read = op.reads if isinstance(op, (LoadShared, FmaDot, WarpMma)) else []
        pipelines = frozenset(
            buffer.pipeline for buffer in read if buffer.pipeline and buffer.pipeline.producer == "tma"
        )
        return since | _Since(frozenset(self.touches(op)), pipelines)


def _placing(index: Value | Slice | Gather) -> Hashable:
    """What decides an element's place in the tile. A scalar does not, and a scatter has no two equal indices."""
    return index.offset if isinstance(index, Slice) else index.indices if isinstance(index, Gather) else None


def _with_late_fences(ops: list[Op]) -> Block:
    """A fence waits for the stores before it, so it goes as near as it can to the barrier that it is for."""
    ordered: list[Op] = []
    fence: Op | None = None
    for op in ops:
        if isinstance(op, ProxyFence):
            fence = op
            continue
        may_cross = isinstance(op, (*SINKING, MmaWait, StoreShared, Advance))
        is_unrelated = isinstance(op, ConsumerRelease) and op.pipeline.producer == "warps"
        if fence and not (may_cross or is_unrelated):
            ordered, fence = [*ordered, fence], None
        ordered.append(op)
    return (*ordered, fence) if fence else tuple(ordered)
