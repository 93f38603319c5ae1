"""Blackwell's operations, for `tilec explain`."""

from __future__ import annotations

from tilec.backends.cutedsl.blackwell import plan as b
from tilec.backends.cutedsl.blackwell.protocols import protocols_of
from tilec.backends.cutedsl.plan import Plan
from tilec.ir import Op


def describe_blackwell(op: Op) -> str | None:
    match op:
        case b.TensorMma():
            instruction = (
                f"{op.shape.height * (1 + op.paired)}x{op.shape.width} on {'two SMs' if op.paired else 'one SM'}"
            )
            place = "tensor" if isinstance(op.a, b.TensorView) else "shared"
            return f"dot {op.sums.buffer.name or 'a tile'} by tcgen05 {instruction}, first operand in {place} memory"
        case b.LoadTensor():
            return f"take {op.result.name or 'a tile'} from tensor memory"
        case b.StoreTensor():
            return f"{op.value.name or 'a tile'} goes to tensor memory"
        case b.ReadWork():
            return "take the next item by cluster launch control"
    return None


def pipelines_section(plan: Plan) -> dict[str, list[str]]:
    protocols = protocols_of(plan).items()
    return {"pipelines": [f"{ring.name}: Pipeline{each.kind} of {plan.memory.slots[ring]}" for ring, each in protocols]}


def tensor_memory_section(plan: Plan) -> dict[str, list[str]]:
    ops = plan.ops
    views = [view for op in ops if isinstance(op, b.TensorMma) for view in (op.sums, op.a)]
    entries = []
    for buffer in sorted((view.buffer for view in views if isinstance(view, b.TensorView)), key=lambda b: b.offset):
        slots = f"{plan.memory.slots[buffer.ring]} slots of " if buffer.ring else ""
        entries.append(f"at {buffer.offset}: {buffer.name or 'a tile'}, {slots}{buffer.dtype}{list(buffer.extents)}")
    return {f"tensor memory, {op.columns} columns": entries for op in ops if isinstance(op, b.AllocateColumns)}
