"""The Triton backend's decisions, for a person to read. Triton itself chooses layouts and instructions."""

from __future__ import annotations

from collections.abc import Iterator

from tilec.analysis.grid import Step
from tilec.backends.triton.barriers import Barrier
from tilec.backends.triton.operands import Await, Copy
from tilec.backends.triton.plan import Plan, plan_launches
from tilec.backends.triton.sparse import SparseFor
from tilec.backends.triton.targets import tf32_precision
from tilec.ir import F32, Dot, Load, Span, Store, Value
from tilec.schedule import Schedule
from tilec.variant import Variant


def explain(variant: Variant, schedule: Schedule) -> str:
    program, plans = plan_launches(variant, schedule)
    lines = [f"{program.name} through Triton, for {variant.target.arch}"]
    for number, plan in enumerate(plans):
        is_added = plan.grid.position is None
        role = "merges the parts of the launch before" if is_added else f"line {plan.grid.location.line}"
        lines += ["", f"launch {number} ({role})", *(f"  {line}" for line in _describe(plan))]
    return "\n".join(lines) + "\n"


def _describe(plan: Plan) -> Iterator[str]:
    order = f"bands of {plan.group} rows" if plan.group > 1 else "row by row"
    blocks = f"{plan.resident} persistent blocks" if plan.resident else "a block for each iteration"
    yield f"{plan.warps} warps, {plan.stages} stages; {blocks}, {order}"
    shared = plan.survey.shared_bytes(plan.size, plan.stages, plan.resident is not None)
    yield f"shared memory: an estimated {shared.likely} of {plan.variant.target.shared_bytes} bytes"
    for axis in dict.fromkeys(axis for value in plan.survey.tiles for axis in value.shape):
        padding = f", padded to {plan.size(axis)}" if plan.size(axis) != axis.capacity else ""
        yield f"axis {axis.name}: {axis.capacity}{padding}, {'never masked' if plan.is_full(axis) else 'masked'}"
    for each in plan.survey.steps:
        if words := _decision(plan, each):
            yield f"line {each.op.location.line}: {words}"


def _shape(plan: Plan, value: Value) -> str:
    return f"{value.dtype}[{', '.join(str(plan.size(axis)) for axis in value.shape)}]"


def _decision(plan: Plan, each: Step) -> str | None:
    match op := each.op:
        case Dot():
            return f"dot {_shape(plan, op.a)} @ {_shape(plan, op.b)} on {_unit(plan, op)}"
        case Load() if op.result.shape:
            timing = ", prefetched" if plan.stages > 1 and plan.survey.is_pipelined(each) else ""
            return f"load {_shape(plan, op.result)} from {op.tensor.name} {_method(plan, op)}{timing}"
        case Store() if op.value.shape:
            return f"store {_shape(plan, op.value)} to {op.tensor.name} {_method(plan, op)}"
        case Await(for_registers=True):
            condition = " (not with Triton 3.9 and ptxas 13.3 or later)" if op.for_old_ptxas else ""
            return f"wait for the dot at once{condition}, as the next iteration would overwrite its registers"
        case Await():
            return "wait for the dot at once, as an operand has other readers and Triton would refill it too early"
        case Copy():
            return f"copy {_shape(plan, op.result)}, as Triton may refill its memory before the dot has read it"
        case SparseFor():
            return "visit only the iterations that enter the `if`, so that their loads can be prefetched"
        case Barrier():
            return "barrier, to keep accesses to one tensor in order"
    return None


def _unit(plan: Plan, op: Dot) -> str:
    if op.a.dtype != F32:
        return "tensor cores"
    if not op.tf32:
        return "f32 multiply-adds, without tensor cores"
    has_tf32 = tf32_precision(plan.variant.target) == "tf32"
    return "tensor cores" if has_tf32 else "tensor cores, as three bf16 products, since this GPU has no tf32"


def _method(plan: Plan, op: Load | Store) -> str:
    storage = plan.variant.storage_of(op.tensor)
    if op in plan.descriptors:
        return "by TMA"
    if op in plan.withheld_from_tma:
        return "in vectors, as Triton 3.6 lacks the workaround for a driver fault in Blackwell's TMA"
    if storage.unit_dim is None or not isinstance(op.indices[storage.unit_dim], Span):
        return "element by element, as the tile has no contiguous axis"
    if plan.is_in_words(op):
        return "in vectors of 4 or 8 bytes, as the tensor is not aligned to 16"
    return "in vectors" if storage.aligned else "element by element, as the tensor is not aligned to 16 bytes"
