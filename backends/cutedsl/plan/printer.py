"""A plan as text, at any point of the planner.

    launch (line 10): warps=8 stages=4 ...
      pipeline a_b: 4 stages, from tma to 8 warps
      buffer a: bf16[128, 64], panels of 64, pipeline a_b, at 32768
      role loader: 1 warp, 40 registers
        for %k: i32 in tiles(0, %K, 64) as k:
          %a_b_stage: i32, %a_b_phase: i32 = advance a_b
          producer_acquire a_b, %a_b_stage, %a_b_phase, bytes=49152

A fragment's type ends with its layout, as in `f32[m, n] as [8l 2r 8w, 2r 4l 32r]`: for each axis the digits of its
index from the least significant, in registers (r), lanes (l) or warps (w).
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tilec.backends.cutedsl import plan as p
from tilec.ir import Block, Const, Op, Program, Tensor, Value
from tilec.ir.printer import Printer, indented
from tilec.ir.walk import walk
from tilec.schedule import Schedule, format_schedule


def print_plans(program: Program, plans: list[p.Plan]) -> str:
    """The host program's scalars, and then each launch."""
    printer = _PlanPrinter((*program.body, *(op for plan in plans for op in plan.host)))
    scalars = tuple(op for op in program.body if not op.has_effect)
    lines = [*map(printer.dimension, program.dimensions), *printer.block(scalars)]
    for plan in plans:
        lines += printer.launch(plan)
    parameters = ", ".join(map(printer.declare, program.parameters))
    return "\n".join([f"kernel {program.name}({parameters}):", *indented(lines)]) + "\n"


class _PlanPrinter(Printer):
    positional = (Value, p.Access, p.View, p.Buffer, p.Pipeline, p.TensorMap, p.TiledMma, p.Divisor)

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.labels: dict[p.Buffer | p.Pipeline, str] = {}

    def label(self, item: p.Buffer | p.Pipeline) -> str:
        """Its name, made unique among those of its kind."""
        if item not in self.labels:
            name, kind = item.name or "tile", p.Buffer if isinstance(item, p.Buffer) else p.Pipeline
            namesakes = sum(isinstance(other, kind) and (other.name or "tile") == name for other in self.labels)
            self.labels[item] = f"{name}.{namesakes}" if namesakes else name
        return self.labels[item]

    def declare(self, item: Value | Tensor) -> str:
        layout = f" as {item.layout}" if isinstance(item, p.Fragment) else ""
        return super().declare(item) + layout

    def show(self, item: Any) -> str:
        match item:
            case p.Buffer():
                return f"@{self.label(item)}"
            case p.Pipeline():
                return self.label(item)
            case p.View():
                stage = f"[{self.name(item.stage)}]" if item.stage else ""
                in_order = item.dims == tuple(range(len(item.dims)))
                axes = "" if in_order else ".T" if len(item.dims) == 2 else f".permute{item.dims}"
                return f"{self.show(item.buffer)}{stage}{axes}"
            case p.Access():
                return f"{item.tensor.name}[{self.list(item.indices)}]" + (
                    f" if {self.name(item.valid)}" if item.valid else ""
                )
            case p.Slice():
                limits = [f" {name}={self.name(limit)}" for name in ("low", "high") if (limit := getattr(item, name))]
                return f"{self.name(item.offset)}:+{item.axis.name}{''.join(limits)}"
            case p.TensorMap():
                return f"{item.kind} {item.tensor.name}{list(item.dims)} in {item.rows}x{item.panel} boxes"
            case p.Divisor():
                return self.name(item.value) + (f" by {self.name(item.reciprocal)}" if item.reciprocal else "")
            case p.TiledMma():
                return f"<{item}>"
        return super().show(item)

    def operation(self, op: Op) -> Iterator[str]:
        yield from super().operation(op)
        if isinstance(op, p.WorkLoop):
            yield f"  next {self.name(op.following) if op.following else 'by cluster launch control'}"

    def launch(self, plan: p.Plan) -> Iterator[str]:
        self.labels = {}
        self.names |= {op.result: repr(op.value) for op in walk(plan.prologue) if isinstance(op, Const)}
        yield f"launch (line {plan.grid.location.line}): {format_schedule(Schedule(grids=(plan.options,)))}"
        yield from indented(self.sections(plan))

    def sections(self, plan: p.Plan) -> Iterator[str]:
        if plan.blocks:
            yield from self.section("host", plan.host)
            yield f"blocks: {self.name(plan.blocks)}"
        else:
            yield f"grid: {self.list(plan.grid.ranges)}"
        if plan.packing.count > 1:
            yield f"packing: {self.fields(plan.packing)}"
        if plan.geometry.padded:
            yield "padded: " + ", ".join(f"{axis.name}={size}" for axis, size in plan.geometry.padded.items())
        for dot in plan.dots if plan.atoms else ():
            atom = plan.atoms[dot.result].name + ", swapped" * (dot.result in plan.swapped)
            yield f"atom for {self.name(dot.result)}: {plan.geometry.mmas.get(dot.result, atom)}"
        yield from (self.pipeline(each, plan) for each in plan.pipelines)
        buffers = dict.fromkeys(buffer for op in plan.ops for buffer in p.buffers_of(op))
        yield from (self.buffer(each, plan) for each in buffers)
        yield from self.section("prologue", plan.prologue)
        for role in plan.roles:
            yield from self.section(f"role {role.name}, {_describe(role)}", role.body)
        yield from self.section("epilogue", plan.epilogue)

    def section(self, title: str, block: Block) -> Iterator[str]:
        if lines := indented(self.block(block)):
            yield from (f"{title}:", *lines)

    def pipeline(self, pipeline: p.Pipeline, plan: p.Plan) -> str:
        stages = plan.shared.stages[pipeline] if plan.shared else f"{pipeline.least_stages} to {pipeline.most_stages}"
        parts = [f"stages: {stages}"]
        if pipeline.producer:
            consumers = [f"{pipeline.consumer_warps} warps"] * bool(pipeline.consumer_warps) + [
                "umma"
            ] * pipeline.umma_consumer
            parts.append(f"from {pipeline.producer} to {' and '.join(consumers) or 'its own role'}")
            parts.append(f"arrivals: {pipeline.full_arrivals} full, {pipeline.empty_arrivals} empty")
        reaches = {"commits": pipeline.commit_reach, "releases": pipeline.release_reach}
        parts += [f"{signals} reach the {reach}" for signals, reach in reaches.items() if reach != "block"]
        return f"pipeline {self.label(pipeline)}: {'; '.join(parts)}"

    def buffer(self, buffer: p.Buffer, plan: p.Plan) -> str:
        parts = [f"{buffer.dtype}{list(buffer.extents)}"]
        if buffer.panel:
            parts.append(f"panels of {buffer.panel}")
        if buffer.widened:
            parts.append("a word for each element")
        if buffer.pipeline:
            parts.append(f"pipeline {self.label(buffer.pipeline)}")
        if isinstance(buffer, p.TmemBuffer):
            parts.append(f"in TMEM at column {buffer.offset}")
        elif plan.shared:
            parts.append(f"at {plan.shared.offsets[buffer]}")
            parts += ["with a mailbox"] * (buffer in plan.shared.mailboxes)
        return f"buffer {self.show(buffer)}: {', '.join(parts)}"


def _describe(role: p.Role) -> str:
    parts = [f"{role.copies} x " * (role.copies > 1) + f"{role.warps} warp" + "s" * (role.warps > 1)]
    if role.registers:
        parts.append(f"{role.registers} registers")
    if role.barrier:
        parts.append(f"barrier {role.barrier}")
    return ", ".join(parts)
