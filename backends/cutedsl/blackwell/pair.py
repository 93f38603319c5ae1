"""Lets two neighbouring blocks make each dot together, with half of the second operand in each.

    each block:  a[m, k], all of b[k, n] by multicast      each block:  a[m, k], half of b[k, n]
                 128 x n instructions                      even block:  256 x n instructions

That halves the shared memory that the operand takes and the reads of it. In a cluster of four, the two pairs
share each half by multicast. One launch cannot mix paired and single dots, so either all are paired or none.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import gcd

from tilec.backends.cutedsl.blackwell.plan import (
    AllocateColumns,
    ArriveAtLeader,
    Commit,
    FindColumns,
    FreeColumns,
    PairRead,
    TensorMma,
)
from tilec.backends.cutedsl.blackwell.rewriting import Draft, revised, rings_in
from tilec.backends.cutedsl.blackwell.target import LANES
from tilec.backends.cutedsl.context import Context
from tilec.backends.cutedsl.passes.tensor_maps import LONGEST_BOX
from tilec.backends.cutedsl.plan import Arrive, Buffer, BulkRead, ClearShared, Identity
from tilec.ir import I32, Block, For, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, walk


def pair_blocks(draft: Draft, cluster: int, item: Value | None, context: Context) -> Draft:
    """`item` is the index of the work loop, if there is one."""
    dots = [op for op in draft.ops if isinstance(op, TensorMma)]
    if cluster == 1 or not dots:
        return draft
    if obstacle := next(_obstacles(draft, dots, cluster), None):
        context.notes.append(f"each block makes its dots alone: {obstacle}")
        return draft
    pairing = _Pairing(draft, dots, cluster)
    roles = []
    for role in draft.roles:
        body = expand(role.body, pairing.rewrite)
        if any(isinstance(op, TensorMma) for op in walk(body)):
            body = pairing.only_in_leader(body, item)
        roles.append(replace(role, body=(*pairing.head, *body) if role is not draft.roles[0] else body))
    operands, sums, columns = list(pairing.operands), list(pairing.sums), pairing.columns
    rings = [replace(ring, drainers=cluster // 2 if ring in pairing.multicast else 1) for ring in operands]
    rings += [replace(ring, drainers=2 * ring.drainers) for ring in sums]
    rings.append(replace(columns, fillers=cluster * columns.fillers, drainers=cluster * columns.drainers))
    return revised(Draft(roles, draft.pipelines), dict(zip((*operands, *sums, columns), rings)), pairing.halves)


def _obstacles(draft: Draft, dots: list[TensorMma], cluster: int) -> Iterator[str]:
    compute = draft.roles[0].body
    if any(isinstance(op, TensorMma) for op in walk(compute)):
        yield "the compute role has dots of its own"
    if rings_in(dots) & rings_in(compute):
        yield "the compute role reads their operands too"
    if any(dot.shape.height != LANES or dot.shape.width != dot.shape.columns for dot in dots):
        yield f"a pair needs multiples of {LANES} rows, and of 16 columns up to 256"
    seconds = {dot.b.buffer: dot.b.dims for dot in dots}
    firsts = {dot.a.buffer for dot in dots}
    if firsts & seconds.keys() or any(seconds[dot.b.buffer] != dot.b.dims for dot in dots):
        yield "an operand is used in two ways"
    for op in draft.ops:
        if isinstance(op, ClearShared) and op.view.buffer.ring in rings_in(dots):
            yield "the end of an operand may need clearing"
        if isinstance(op, BulkRead) and op.buffer.ring in rings_in(dots):
            if bool(op.rank) != (op.buffer in seconds):
                yield "the blocks of a cluster do not share just the second operands"
            elif op.rank and (op.skipped or _halved(op.buffer, seconds[op.buffer][1]).extents[0] % (4 * cluster)):
                yield "a second operand cannot be halved"


def _halved(buffer: Buffer, dim: int) -> Buffer:
    extents = tuple(extent // 2 if each == dim else extent for each, extent in enumerate(buffer.extents))
    return replace(buffer, extents=extents, panel=gcd(buffer.panel or 0, extents[1]))


class _Pairing:
    def __init__(self, draft: Draft, dots: list[TensorMma], cluster: int) -> None:
        self.pairs = cluster // 2
        self.dims = {dot.b.buffer: dot.b.dims[1] for dot in dots}
        self.halves = {buffer: _halved(buffer, dim) for buffer, dim in self.dims.items()}
        self.operands, self.sums = rings_in(dots), {ring for dot in dots if (ring := dot.sums.buffer.ring)}
        self.multicast = {buffer.ring for buffer in self.halves if self.pairs > 1}
        (self.columns,) = rings_in(op for op in draft.ops if isinstance(op, FindColumns))
        builder = Builder()
        self.half = builder.map("and", builder.define(Identity(Value(I32, name="block"), "block")), 1, name="half")
        self.leads = builder.map("eq", self.half, 0, name="leads")
        self.head = builder.finish()

    def rewrite(self, op: Op) -> Block:
        match op:
            case TensorMma() | AllocateColumns() | FreeColumns():
                return (replace(op, paired=True),)
            case Commit():
                return (replace(op, reach="cluster" if op.ring in self.multicast else "pair", paired=True),)
            case Arrive() if op.ring is self.columns:
                return (replace(op, everywhere=True),)
            case Arrive() if op.ring in self.sums:
                return (ArriveAtLeader(op.ring, op.slot, 2),)
            case Arrive() if op.ring in self.operands:
                saved = sum(half.bytes for half in self.halves.values() if half.ring is op.ring)
                return (If((), self.leads, (replace(op, bytes=2 * (op.bytes - saved)),)),)
            case BulkRead() if op.buffer.ring in self.operands:
                return self.read(op)
        return (op,)

    def read(self, op: BulkRead) -> Block:
        builder, origin, copier = Builder(op.location), list(op.origin), replace(op.map, paired=True)
        if half := self.halves.get(op.buffer):
            dim, share = self.dims[op.buffer], half.extents[0] // self.pairs
            origin[1 - dim] = builder.map("add", origin[1 - dim], builder.map("mul", self.half, half.extents[dim]))
            rows = next(n for n in range(min(share, LONGEST_BOX), 0, -8) if share % n == 0)
            copier = replace(copier, panel=half.panel or 0, rows=rows, kind="multicast" if self.pairs > 1 else "read")
        builder.emit(PairRead(op.buffer, op.slot, copier, tuple(origin), skipped=op.skipped, location=op.location))
        return builder.finish()

    def only_in_leader(self, body: Block, item: Value | None) -> Block:
        """The odd block's role still follows the work loop, as all of them do."""
        if item is None:
            return (If((), self.leads, body),)
        return tuple(
            replace(op, body=(If((), self.leads, op.body),)) if isinstance(op, For) and op.range.index is item else op
            for op in body
        )
