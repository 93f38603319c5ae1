"""Prints Blackwell's operations, one call of a device function each."""

from __future__ import annotations

from tilec.backends.cutedsl.blackwell import plan as b
from tilec.backends.cutedsl.plan import View, layout_of
from tilec.backends.cutedsl.statements import TYPES, Statements, call
from tilec.backends.naming import tuple_of
from tilec.ir import For, Op, Value


class BlackwellStatements(Statements):
    """The local `tensor_memory` is the address of the block's columns."""

    def operand(self, view: View | b.TensorView) -> str:
        if isinstance(view, View):
            return self.text(view)
        buffer, slot = view.buffer, f" + {self.text(view.slot)} * {view.buffer.columns}" if view.slot else ""
        address = f"tensor_memory{f' + {buffer.offset}' * bool(buffer.offset)}{slot}"
        how = {"transposed": view.dims != (0, 1)}
        return call("TensorTile", TYPES[buffer.dtype.name], address, buffer.extents, buffer.height, **how)

    def loop(self, op: For) -> None:
        if not isinstance(op, b.WorkLoop):
            super().loop(op)
            return
        index = (op.range.index,)
        variables = self.declare(index, (op.range.start,))
        with self.out.block(f"while value({variables[0]}) < {self.text(op.range.stop)}:"):
            self.fetch(index, variables)
            self.body(op.body, (op.following,), variables)

    def expression(self, op: Op) -> str:
        return self.tensor_memory(op) or self.between_blocks(op) or super().expression(op)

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

    def between_blocks(self, op: Op) -> str | None:
        text, name = self.text, self.names.of
        match op:
            case b.Commit():
                barrier = call("barrier_of", name(op.ring), repr(op.side), text(op.slot))
                group = {"block": 0, "pair": 2, "cluster": self.cluster}[op.reach]
                return call("commit_dots", barrier, "team", group=group, paired=op.paired)
            case b.ArriveAtLeader():
                return call("arrive_at_leader", name(op.ring), text(op.slot), "team", op.group)
            case b.PairRead():
                slot, pairs = call("view", name(op.buffer), slot=text(op.slot)), self.cluster // 2
                barrier = call("barrier_of", name(op.buffer.ring), "'full'", text(op.slot))
                tile = (slot, name(op.map), op.map.rows, tuple_of(map(text, op.origin)), barrier)
                return call("pair_read", *tile, pairs=op.map.kind == "multicast" and pairs, skipped=op.skipped)
            case b.StealWork():
                barrier = call("barrier_of", name(op.view.buffer.ring), "'full'", text(op.view.slot))
                return call("steal_work", text(op.view), barrier, "team", self.cluster)
            case b.ReadWork():
                return call("read_work", text(op.view), text(op.otherwise), self.cluster)
        return None
