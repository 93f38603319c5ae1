"""A plan as a report for people."""

from __future__ import annotations

from collections.abc import Iterator

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.emit.operations.pipelines import cute_class
from tilec.backends.cutedsl.plan.registers import register_pressure, registers_for
from tilec.ir import Fold, Op, Reduce, Scan, Value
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
            f"shared memory, {plan.memory.bytes} of {plan.shared_budget} bytes": _shared_memory(plan),
            f"TMEM, {sum(op.columns for op in plan.ops if isinstance(op, p.AllocateTmem))} columns": _tmem(plan),
            "pipelines": _pipelines(plan),
            "notes": iter(plan.notes),
        }
        for title, entries in sections.items():
            if found := list(dict.fromkeys(entries)):
                lines += [f"  {title}:", *(f"    {entry}" for entry in found)]
    return "\n".join(lines) + "\n"


def _roles(plan: p.Plan) -> Iterator[str]:
    for role in plan.roles:
        warps = f"{role.copies} x {role.warps}" if role.copies > 1 else role.warps
        budget = f"tiles take about {register_pressure(role.body)} of {registers_for(plan, role)} registers"
        yield f"{role.name}: {warps} {'warp' if role.warps == 1 else 'warps'}; {budget}"


def _operations(plan: p.Plan) -> Iterator[str]:
    for role in plan.roles:
        for op in walk(role.body):
            if op.location.line and (text := _describe(op)):
                yield f"line {op.location.line}, {role.name}: {text}"


def _tile(value: Value) -> str:
    return f"{value.name or 'a tile'}[{', '.join(axis.name for axis in value.shape)}]"


def _describe(op: Op) -> str | None:
    match op:
        case p.Mma() | p.WarpMma():
            a = op.b if op.tiled.swapped else op.a
            place = "shared memory" if isinstance(a, p.View) else "registers"
            return f"dot {_tile(op.result)} by {op.tiled}, A in {place}"
        case p.Umma():
            tiled, blocks = op.tiled, 2 if op.paired else 1
            instruction = (
                f"{tiled.atom.name} {tiled.height * blocks}x{tiled.width} on {'two SMs' if op.paired else 'one SM'}"
            )
            place = "TMEM" if op.a.in_tmem else "shared memory"
            return f"dot {op.accumulator.buffer.name or 'a tile'} by {instruction}, A in {place}"
        case p.LoadTmem():
            return f"load {op.result.name or 'a tile'} from TMEM"
        case p.StoreTmem():
            return f"store {op.value.name or 'a tile'} to TMEM"
        case p.QueryCancel():
            return "take the next work item by cluster launch control"
        case p.FmaDot():
            return f"dot {_tile(op.result)} by f32 multiply-adds, which is far slower than 16-bit operands"
        case p.TmaLoad() | p.TmaStore():
            return f"{op.map.kind} {op.map.tensor.name} by TMA, in boxes of {op.map.rows}x{op.map.panel}"
        case p.LoadGlobal() | p.StoreGlobal() if op.access.tiled:
            size = op.vector * op.access.tensor.dtype.itemsize
            verb = "load" if isinstance(op, p.LoadGlobal) else f"atomic_{op.atomic}" if op.atomic else "store"
            return f"{verb} {op.access.tensor.name} directly, {size} bytes at a time"
        case p.StoreShared():
            how = "stmatrix" if op.transfer.matrices else f"vectors of {op.transfer.vector}"
            return f"{_tile(op.value)} goes to shared memory by {how}"
        case p.LoadShared() if op.result.shape:
            how = "ldmatrix" if op.transfer.matrices else f"vectors of {op.transfer.vector}"
            return f"{'convert' if op.view.buffer.private else 'load'} {_tile(op.result)} from shared memory by {how}"
        case Reduce() | Scan():
            where = "across warps, through shared memory" if p.buffers_of(op) else "inside each warp"
            return f"{op.kind if isinstance(op, Reduce) else 'scan'} over {op.operand.shape[op.dim]} {where}"
        case Fold():
            where = "across warps, through shared memory" if p.buffers_of(op) else "inside each warp"
            return f"{'scan' if op.running else 'reduce'} over {op.operands[0].shape[op.dim]} by a combiner {where}"
        case p.MaskTail():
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


def _shared_memory(plan: p.Plan) -> Iterator[str]:
    for buffer, offset in sorted(plan.memory.offsets.items(), key=lambda item: item[1]):
        stages = f"{plan.memory.stages[buffer.pipeline]} stages of " if buffer.pipeline else ""
        swizzle = f", {buffer.panel * buffer.dtype.itemsize}-byte swizzle" if buffer.panel else ""
        extents = ", ".join(map(str, buffer.extents))
        yield f"at {offset}: {buffer.name or 'a tile'}, {stages}{buffer.dtype}[{extents}]{swizzle}"


def _tmem(plan: p.Plan) -> Iterator[str]:
    buffers = dict.fromkeys(
        buffer for op in plan.ops for buffer in p.buffers_of(op) if isinstance(buffer, p.TmemBuffer)
    )
    for buffer in sorted(buffers, key=lambda buffer: buffer.offset):
        stages = f"{plan.memory.stages[buffer.pipeline]} stages of " if buffer.pipeline else ""
        yield f"at {buffer.offset}: {buffer.name or 'a tile'}, {stages}{buffer.dtype}{list(buffer.extents)}"


def _pipelines(plan: p.Plan) -> Iterator[str]:
    for pipeline in plan.memory.barriers:
        stages = plan.memory.stages[pipeline]
        yield f"{pipeline.name}: {cute_class(pipeline, plan) or 'mbarriers'}, {stages} stage{'s' * (stages > 1)}"
