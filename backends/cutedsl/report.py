"""A plan as a report for people."""

from __future__ import annotations

from collections.abc import Iterator

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.blackwell.report import describe_blackwell, pipelines_section, tensor_memory_section
from tilec.backends.cutedsl.passes.allocate import register_limit, register_pressure, shared_budget
from tilec.ir import Op, Reduce, Scan, Value
from tilec.ir.walk import defines, walk
from tilec.schedule import Schedule, format_schedule
from tilec.variant import Target

LEGEND = "A layout lists each axis's digits from the least significant: r in registers, l in lanes, w in warps."


def explain_plans(name: str, schedule: Schedule, plans: list[p.Plan], target: Target) -> str:
    lines = [f"{name} for {target.arch} through CuTe DSL", f"schedule: {format_schedule(schedule)}", LEGEND]
    for position, plan in enumerate(plans):
        options = format_schedule(Schedule(grids=(plan.options,)))
        lines += ["", f"launch {position} (line {plan.grid.location.line}): {options}"]
        sections = {
            "roles": _roles(plan),
            "operations": _operations(plan),
            "layouts": _layouts(plan),
            f"shared memory, {plan.memory.bytes} of {shared_budget(target, plan.options.blocks or 1)} bytes": _memory(
                plan
            ),
            **tensor_memory_section(plan),
            **pipelines_section(plan),
            "notes": iter(plan.notes),
        }
        for title, entries in sections.items():
            if found := list(dict.fromkeys(entries)):
                lines += [f"  {title}:", *(f"    {entry}" for entry in found)]
    return "\n".join(lines) + "\n"


def _roles(plan: p.Plan) -> Iterator[str]:
    share = register_limit(plan.warps, plan.options.blocks or 1)
    for role in plan.roles:
        warps = f"{role.copies} x {role.warps}" if role.copies > 1 else role.warps
        budget = f"tiles take about {register_pressure(role.body)} of {role.registers or share} registers"
        yield f"{role.name}: {warps} {'warp' if role.warps == 1 else 'warps'}; {budget}"


def _operations(plan: p.Plan) -> Iterator[str]:
    for role in plan.roles:
        for op in walk(role.body):
            if op.location.line and (text := _describe(op) or describe_blackwell(op)):
                yield f"line {op.location.line}, {role.name}: {text}"


def _tile(value: Value) -> str:
    return f"{value.name or 'a tile'}[{', '.join(axis.name for axis in value.shape)}]"


def _describe(op: Op) -> str | None:
    match op:
        case p.Mma():
            shape, first = op.shape, op.b if op.transposed else op.a
            return (
                f"{'transposed ' * op.transposed}dot {_tile(op.result)} by wgmma 64x{shape.width}x16 on "
                f"{shape.row_groups}x{shape.column_groups} warpgroups, "
                f"first operand in {'shared memory' if isinstance(first, p.View) else 'registers'}"
            )
        case p.FmaDot():
            return f"dot {_tile(op.result)} by f32 multiply-adds, which is far slower than 16-bit operands"
        case p.BulkRead() | p.BulkWrite():
            return f"{op.map.kind} {op.map.tensor.name} by TMA, in boxes of {op.map.rows}x{op.map.panel}"
        case p.Read() | p.Write() if op.access.tiled:
            size = op.vector * op.access.tensor.dtype.itemsize
            return f"{type(op).__name__.lower()} {op.access.tensor.name} directly, {size} bytes at a time"
        case p.WriteShared():
            how = "stmatrix" if op.transfer.matrices else f"vectors of {op.transfer.vector}"
            return f"{_tile(op.value)} goes to shared memory by {how}"
        case p.ReadShared() if op.result.shape:
            how = "ldmatrix" if op.transfer.matrices else f"vectors of {op.transfer.vector}"
            return f"{'convert' if op.view.buffer.private else 'take'} {_tile(op.result)} from shared memory by {how}"
        case Reduce() | Scan():
            where = "across warps, through shared memory" if p.buffers_of(op) else "inside each warp"
            return f"{op.kind if isinstance(op, Reduce) else 'scan'} over {op.operand.shape[op.dim]} {where}"
        case p.Fill():
            return f"mask {_tile(op.result)} along {op.result.shape[op.dim]} when the tile is short"
    return None


def _layouts(plan: p.Plan) -> Iterator[str]:
    for role in plan.roles:
        holders: dict[str, dict[str, None]] = {}
        for value in (value for op in walk(role.body) for value in defines(op) if value.shape):
            axes = ", ".join(f"{axis} {n}" for axis, n in zip(value.shape, p.layout_of(value).extents, strict=True))
            holders.setdefault(f"{role.name}: [{axes}] as {p.layout_of(value)}", {})[value.name] = None
        for layout, names in holders.items():
            yield f"{layout}: {', '.join(filter(None, names))}".rstrip(": ")


def _memory(plan: p.Plan) -> Iterator[str]:
    for buffer, offset in sorted(plan.memory.offsets.items(), key=lambda item: item[1]):
        slots = f"{plan.memory.slots[buffer.ring]} slots of " if buffer.ring else ""
        swizzle = f", {buffer.panel * buffer.dtype.itemsize}-byte swizzle" if buffer.panel else ""
        extents = ", ".join(map(str, buffer.extents))
        yield f"at {offset}: {buffer.name or 'a tile'}, {slots}{buffer.dtype}[{extents}]{swizzle}"
