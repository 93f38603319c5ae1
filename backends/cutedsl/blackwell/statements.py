"""Prints Blackwell's operations, one call of a device function each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tilec.backends.cutedsl.blackwell import plan as b
from tilec.backends.cutedsl.blackwell.protocols import bytes_read, protocols_of
from tilec.backends.cutedsl.plan import Advance, Arrive, Plan, Ring, View, Wait, layout_of
from tilec.backends.cutedsl.statements import TYPES, Statements, call
from tilec.backends.naming import Names, Writer, tuple_of
from tilec.ir import Block, For, If, Op, Value


@dataclass(frozen=True, eq=False)
class _Acquire(Op):
    """A wait for an empty slot and the arrival that expects its bytes, which a pipeline makes in one call."""

    wait: Wait
    bytes: int


class BlackwellStatements(Statements):
    """The local `tensor_memory` is the address of the block's columns."""

    def __init__(self, out: Writer, names: Names, known: Mapping[Value, str], plan: Plan) -> None:
        super().__init__(out, names, known, plan)
        self.protocols, self.ops = protocols_of(plan), plan.ops

    def pipeline(self, ring: Ring | None) -> str:
        assert ring in self.protocols
        return self.names.of((ring, "pipeline"), f"{ring.name}_pipeline")

    def set_up(self, rings: Iterable[Ring]) -> None:
        for ring, each in self.protocols.items():
            how = {"warps": each.warps, "cluster": each.cluster > 1 and each.cluster, "paired": each.paired}
            how |= {"multicast": each.multicast, "tx_count": each.bytes}
            made = call("make_pipeline", f"pipelines.Pipeline{each.kind}", self.names.of(ring), **how)
            self.out.line(f"{self.pipeline(ring)} = {made}")
            self.out.line(call("check_arrivals", self.pipeline(ring), ring.fillers, ring.drainers))
        if others := [ring for ring in rings if ring not in self.protocols]:
            super().set_up(others)

    def full_barrier(self, ring: Ring | None, slot: Value | None) -> str:
        if ring not in self.protocols:
            return super().full_barrier(ring, slot)
        return call("producer_barrier", self.pipeline(ring), self.text(slot))

    def block(self, block: Block) -> None:
        ops: list[Op] = []
        for op in block:
            match ops[-1:], op:
                case [Wait(side="empty") as wait], (Arrive() as arrive) | If(then=(Arrive() as arrive,)) if (
                    arrive.bytes and arrive.slot is wait.slot and wait.ring in self.protocols
                ):
                    ops[-1] = _Acquire(wait, arrive.bytes, location=wait.location)
                case [Wait(side="empty") as wait], b.StealWork():
                    ops[-1:] = _Acquire(wait, b.ANSWER_BYTES, location=wait.location), op
                case _:
                    ops.append(op)
        super().block(tuple(ops))

    def operand(self, view: View | b.TensorView) -> str:
        if isinstance(view, View):
            return self.text(view)
        buffer, slot = view.buffer, f" + {self.text(view.slot)} * {view.buffer.columns}" if view.slot else ""
        address = f"tensor_memory{f' + {buffer.offset}' * bool(buffer.offset)}{slot}"
        how = {"transposed": view.dims != (0, 1)}
        return call("TensorTile", TYPES[buffer.dtype.name], address, buffer.extents, buffer.height, **how)

    def loop(self, op: For) -> None:
        match op:
            case b.WorkLoop():
                self.work_loop(op)
            case For(body=(Advance(ring=ring), Wait(side="empty"))) if ring in self.protocols:
                self.out.line(call("producer_tail", self.pipeline(ring), self.names.of((ring, "cursor"))))
            case _:
                super().loop(op)

    def work_loop(self, op: b.WorkLoop) -> None:
        index = (op.range.index,)
        variables = self.declare(index, (op.range.start,))
        with self.out.block(f"while value({variables[0]}) < {self.text(op.range.stop)}:"):
            self.fetch(index, variables)
            self.body(op.body, (op.following,), variables)

    def expression(self, op: Op) -> str:
        return self.tensor_memory(op) or self.handshake(op) or self.between_blocks(op) or super().expression(op)

    def tensor_memory(self, op: Op) -> str | None:
        text = self.text
        match op:
            case b.AllocateColumns():
                return call("allocate_columns", op.columns, text(op.view), "team", paired=op.paired)
            case b.FindColumns():
                return f"tensor_memory = {call('read_shared', text(op.view), (), 'team')}"
            case b.FreeColumns():
                return call("free_columns", op.columns, "tensor_memory", "team", paired=op.paired)
            case b.LoadTensor():
                shift = any(op.shift) and op.shift
                return call("load_tensor", self.operand(op.source), self.layout(op.result), "team", shift=shift)
            case b.StoreTensor():
                return call("store_tensor", self.operand(op.target), text(op.value), self.layout(op.value), "team")
            case b.Part():
                whole, part = layout_of(op.operand), layout_of(op.result)
                first = op.first * whole.fragment[op.dim] // whole.extents[op.dim]
                return call("some_registers", text(op.operand), op.dim, first, part.fragment[op.dim])
            case b.TensorFence():
                return call("tensor_fence", repr(op.side))
            case b.TensorMma():
                adds = text(op.adds) if isinstance(op.adds, Value) else op.adds
                operands = map(self.operand, (op.sums, op.a, op.b))
                return call("tensor_mma", *operands, "team", adds=adds, width=op.shape.width, paired=op.paired)
        return None

    def handshake(self, op: Op) -> str | None:
        text = self.text
        match op:
            case _Acquire(wait=wait):
                pipeline, moved = self.pipeline(wait.ring), bytes_read(self.ops, wait.slot)
                if moved != self.protocols[wait.ring].bytes:
                    pipeline = call("with_tx_count", pipeline, moved)
                return call("producer_acquire", pipeline, text(wait.slot), text(wait.phase), expect=op.bytes)
            case Wait() if op.ring in self.protocols:
                function = "consumer_wait" if op.side == "full" else "producer_acquire"
                return call(function, self.pipeline(op.ring), text(op.slot), text(op.phase))
            case Arrive(side="full") if op.ring in self.protocols:
                assert not op.bytes, "bytes are expected straight after the wait for their slot"
                return call("producer_commit", self.pipeline(op.ring), text(op.slot))
            case Arrive() | b.ArriveAtLeader() if op.ring in self.protocols:
                return call("consumer_release", self.pipeline(op.ring), text(op.slot))
            case b.Commit():
                return call("commit_dots", self.pipeline(op.ring), text(op.slot), "team")
        return None

    def between_blocks(self, op: Op) -> str | None:
        text, name = self.text, self.names.of
        match op:
            case b.PairRead():
                slot, pairs = call("view", name(op.buffer), slot=text(op.slot)), self.cluster // 2
                barrier = self.full_barrier(op.buffer.ring, op.slot)
                tile = (slot, name(op.map), op.map.rows, tuple_of(map(text, op.origin)), barrier)
                return call("pair_read", *tile, pairs=op.map.kind == "multicast" and pairs, skipped=op.skipped)
            case b.StealWork():
                barrier = self.full_barrier(op.view.buffer.ring, op.view.slot)
                return call("steal_work", text(op.view), barrier, self.cluster)
            case b.ReadWork():
                return call("read_work", text(op.view), text(op.otherwise), self.cluster)
        return None
