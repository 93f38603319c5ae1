"""Lets a pair of neighbouring blocks run each dot together, with half of the B operand in each.

    each block:  a[m, k], all of b[k, n] by multicast      each block:  a[m, k], half of b[k, n]
                 128 x n instructions                      even block:  256 x n instructions

That halves the shared memory that B takes, and the reads of it. In a cluster of four, the two pairs share each half
by multicast. One launch cannot mix paired and single instructions, so either all of its dots are paired or none.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import gcd

from tilec.backends.cutedsl.plan import (
    AllocateTmem,
    Buffer,
    ClearShared,
    FreeTmem,
    Identity,
    PairTmaLoad,
    Pipeline,
    Plan,
    ProducerAcquire,
    Role,
    TmaLoad,
    Umma,
    WorkLoop,
)
from tilec.backends.cutedsl.plan.memory import TMEM_LANES
from tilec.backends.cutedsl.plan.rewriting import shared_pipelines_in, with_properties
from tilec.backends.cutedsl.plan.tma import box_rows
from tilec.backends.summary import Loss
from tilec.ir import I32, Block, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, walk


def two_cta(plan: Plan) -> Plan:
    dots = [op for op in plan.ops if isinstance(op, Umma)]
    if plan.cluster == 1 or not dots or not all(dot.tiled.atom.pairs for dot in dots):
        return plan
    if obstacle := next(_obstacles(plan, dots), None):
        return plan.with_losses(Loss(dots[0].location.line, f"each block runs its dots alone: {obstacle}"))
    pairing = _Pairing(plan, dots)
    return with_properties(plan.map_roles(pairing.body), pairing.pipelines(), pairing.halves)


def _obstacles(plan: Plan, dots: list[Umma]) -> Iterator[str]:
    compute, operands = plan.compute.body, shared_pipelines_in(dots)
    if any(isinstance(op, Umma) for op in walk(compute)):
        yield "the compute role has dots of its own"
    if any(dot.a.in_tmem for dot in dots):
        yield "an operand is computed"
    if operands & shared_pipelines_in(compute):
        yield "the compute role reads their operands too"
    if any(dot.tiled.height != TMEM_LANES or dot.tiled.width != dot.tiled.columns for dot in dots):
        yield f"a pair needs multiples of {TMEM_LANES} rows, and of 16 columns up to 256"
    b_dims = {dot.b.buffer: dot.b.dims for dot in dots}
    if any(dot.a.buffer in b_dims or b_dims[dot.b.buffer] != dot.b.dims for dot in dots):
        yield "an operand is used in two ways"
    for op in plan.ops:
        if isinstance(op, ClearShared) and op.view.buffer.pipeline in operands:
            yield "the end of an operand may need clearing"
        if isinstance(op, TmaLoad) and op.buffer.pipeline in operands:
            sharers = op.multicast.blocks if op.multicast else 1
            if sharers != (plan.cluster if op.buffer in b_dims else 1):
                yield "the blocks of a cluster do not share just the B operands"
            elif sharers > 1 and (op.skipped or _halved(op.buffer, b_dims[op.buffer][1]).extents[0] % (4 * sharers)):
                yield "a B operand cannot be halved"


def _halved(buffer: Buffer, dim: int) -> Buffer:
    extents = tuple(extent // 2 if each == dim else extent for each, extent in enumerate(buffer.extents))
    return replace(buffer, extents=extents, panel=gcd(buffer.panel or 0, extents[1]))


class _Pairing:
    def __init__(self, plan: Plan, dots: list[Umma]) -> None:
        self.pairs = plan.cluster // 2
        self.halved_dims = {dot.b.buffer: dot.b.dims[1] for dot in dots}
        self.halves = {buffer: _halved(buffer, dim) for buffer, dim in self.halved_dims.items()}
        self.operands = shared_pipelines_in(dots)
        self.accumulators = {pipeline for dot in dots if (pipeline := dot.accumulator.buffer.pipeline)}
        (self.address,) = shared_pipelines_in(op for op in plan.ops if isinstance(op, AllocateTmem))
        builder = Builder()
        block = builder.define(Identity(Value(I32, name="block"), "block"))
        self.half = builder.map("and", block, 1, name="half")
        self.is_leader = builder.map("eq", self.half, 0, name="is_leader")
        self.head = builder.finish()

    def pipelines(self) -> dict[Pipeline, Pipeline]:
        multicast = {buffer.pipeline for buffer in self.halves if self.pairs > 1}
        changed = {self.address: replace(self.address, commit_reach="cluster", release_reach="cluster")}
        for each in self.operands:
            changed[each] = replace(each, paired=True, release_reach="cluster" if each in multicast else "pair")
        for each in self.accumulators:
            changed[each] = replace(each, paired=True, commit_reach="pair", release_reach="pair leader")
        return changed

    def body(self, role: Role) -> Block:
        body = expand(role.body, self.rewrite)
        if any(isinstance(op, Umma) for op in walk(body)):
            body = self.only_in_leader(body)
        return self.head + body

    def rewrite(self, op: Op) -> Block:
        match op:
            case Umma() | AllocateTmem() | FreeTmem():
                return (replace(op, paired=True),)
            case ProducerAcquire() if op.pipeline in self.operands:
                saved = sum(half.bytes for half in self.halves.values() if half.pipeline is op.pipeline)
                return (replace(op, bytes=2 * (op.bytes - saved)),)
            case TmaLoad() if op.buffer.pipeline in self.operands:
                return self.load(op)
        return (op,)

    def load(self, op: TmaLoad) -> Block:
        builder, origin, described = Builder(op.location), list(op.origin), replace(op.map, paired=True)
        if half := self.halves.get(op.buffer):
            dim = self.halved_dims[op.buffer]
            moved = builder.map("mul", self.half, half.extents[dim])
            origin[1 - dim] = builder.map("add", origin[1 - dim], moved, name="half_start")  # columns come first
            rows = box_rows(half.extents[0] // self.pairs)
            described = replace(
                described, panel=half.panel or 0, rows=rows, kind="multicast" if self.pairs > 1 else "load"
            )
        load = PairTmaLoad(op.buffer, op.stage, described, tuple(origin), skipped=op.skipped, location=op.location)
        return (*builder.finish(), load)

    def only_in_leader(self, body: Block) -> Block:
        """The odd block's MMA warp still follows the work loop, as all roles do."""
        if not any(isinstance(op, WorkLoop) for op in body):
            return (If((), self.is_leader, body),)
        return tuple(
            replace(op, body=(If((), self.is_leader, op.body),)) if isinstance(op, WorkLoop) else op for op in body
        )
