"""Puts barriers between accesses by different threads of the compute role, and fences where proxies meet.

    write_shared p;  mma p, v           write_shared p;  fence;  sync;  mma p, v
    write x[i];  read x[j]              write x[i];  sync;  read x[j]

It tracks what has been read and written since the last barrier, round loops until nothing changes.
Rings are ordered by their own barriers and need only a fence, before the copy engine may overwrite
what threads have read.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from tilec.backends.cutedsl.blackwell.plan import TensorMma
from tilec.backends.cutedsl.layout import WARP
from tilec.backends.cutedsl.plan import (
    Arrive,
    Buffer,
    Fence,
    FmaDot,
    Memory,
    Mma,
    Read,
    ReadShared,
    Ring,
    Sync,
    WarpsReduce,
    WarpsScan,
    Write,
    WriteShared,
    buffers_of,
    layout_of,
)
from tilec.ir import Block, For, If, Op, Tensor
from tilec.ir.walk import walk


@dataclass(frozen=True)
class _Touch:
    """Touches of a tensor with equal `owners` give each element to the same single thread."""

    place: Buffer | Tensor
    writes: bool
    owners: Hashable = None


@dataclass(frozen=True)
class _Since:
    touches: frozenset[_Touch] = frozenset()  # since the last barrier
    unfenced: frozenset[Ring] = frozenset()  # read by threads since the last fence

    def __or__(self, other: _Since) -> _Since:
        return _Since(self.touches | other.touches, self.unfenced | other.unfenced)


def synchronise(body: Block, warps: int, memory: Memory, once: set[Tensor]) -> Block:
    return _Synchroniser(body, warps, memory, once).block(body, _Since())[0]


class _Synchroniser:
    def __init__(self, body: Block, warps: int, memory: Memory, once: set[Tensor]) -> None:
        self.threads, self.memory = warps * WARP, memory
        self.ordered = {op.access.tensor for op in walk(body) if isinstance(op, Write)} - once
        self.operands = {buffer for op in walk(body) if isinstance(op, (Mma, TensorMma)) for buffer in buffers_of(op)}

    def touches(self, op: Op) -> set[_Touch]:
        if isinstance(op, (Read, Write)) and op.access.tensor in self.ordered:
            layout = layout_of(op.result if isinstance(op, Read) else op.value)
            places = tuple(getattr(index, "offset", index) for index in op.access.indices)
            gathers = any(hasattr(index, "indices") for index in op.access.indices)
            alone = (layout.holders == self.threads or isinstance(op, Write)) and not gathers
            return {_Touch(op.access.tensor, isinstance(op, Write), (places, layout) if alone else None)}
        writes = isinstance(op, (WriteShared, WarpsReduce, WarpsScan))
        return {_Touch(buffer, writes) for buffer in buffers_of(op) if not buffer.ring}

    def conflict(self, a: _Touch, b: _Touch) -> bool:
        if not (a.writes or b.writes):
            return False
        if isinstance(a.place, Buffer) and isinstance(b.place, Buffer):
            first, second = self.memory.offsets[a.place], self.memory.offsets[b.place]
            return first < second + b.place.bytes and second < first + a.place.bytes
        return a.place is b.place and (a.owners is None or a.owners != b.owners)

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
        return tuple(ops), since

    def loop(self, loop: For, since: _Since) -> tuple[Op, _Since]:
        while True:
            body, end = self.block(loop.body, since)
            # In the next turn the same indices name other elements.
            end = replace(end, touches=frozenset(replace(touch, owners=None) for touch in end.touches - since.touches))
            if since | end == since:
                return replace(loop, body=body), since
            since |= end

    def guarded(self, op: Op, since: _Since) -> list[Op]:
        if isinstance(op, Arrive) and op.ring in since.unfenced:
            return [Fence(), op]
        clash = any(self.conflict(new, old) for new in self.touches(op) for old in since.touches)
        feeds_mma = isinstance(op, WriteShared) and op.view.buffer in self.operands
        return [*[Sync()] * clash, op, *[Fence()] * feeds_mma]

    def after(self, op: Op, since: _Since) -> _Since:
        match op:
            case Sync():
                return replace(since, touches=frozenset())
            case Fence():
                return replace(since, unfenced=frozenset())
            case WarpsReduce() | WarpsScan():
                return replace(since, touches=frozenset({_Touch(op.scratch, writes=False)}))
        read = buffers_of(op) if isinstance(op, (ReadShared, FmaDot)) else []
        rings = frozenset(buffer.ring for buffer in read if buffer.ring and buffer.panel)
        return since | _Since(frozenset(self.touches(op)), rings)
