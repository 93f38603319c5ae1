"""Each launch's summary for `tilec explain`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tilec.analysis.grid import Step, Workload
from tilec.backends.resources import resources_of
from tilec.backends.summary import SLOW_DOT, Loss, Summary, launch_workloads, scattered_accesses
from tilec.backends.triton.barriers import Barrier
from tilec.backends.triton.module import write_module
from tilec.backends.triton.operands import Await
from tilec.backends.triton.plan import Plan
from tilec.backends.triton.schedule import predictions
from tilec.backends.triton.targets import can_compile, lanes_of
from tilec.ir import F32, Dot, For, Load
from tilec.ir.walk import walk
from tilec.passes import lower
from tilec.schedule import Schedule
from tilec.variant import WORD, Variant


def summarise(variant: Variant, schedule: Schedule, sizes: Mapping[str, int]) -> list[Summary]:
    """Compiles the launches that run at these sizes, to read their registers and shared memory."""
    module, predicted = write_module(variant, schedule), predictions(variant, sizes, schedule)
    summaries = []
    for launch, work in zip(module.launches, launch_workloads(variant, lower(variant, schedule), sizes), strict=True):
        plan, resources = launch.plan, None
        shared_bytes = plan.survey.shared_bytes(plan.size, plan.stages, plan.resident is not None).likely
        if work.runs and can_compile():
            from tilec.backends.triton.compiler import binary_of, compile_launch

            kernel = compile_launch(module, launch, variant.target)
            resources, shared_bytes = resources_of(binary_of(kernel, launch)), kernel.metadata.shared
        summary = Summary(
            work,
            schedule.tiles,
            threads=plan.warps * lanes_of(variant.target),
            shared_bytes=shared_bytes,
            persistent_blocks=plan.resident,
            resources=resources,
            prediction=None if plan.grid.position is None else predicted[plan.grid.position],
            losses=list(_losses(plan, work, schedule.tiles)),
            loads_ahead=plan.stages > 1,
        )
        summaries.append(summary)
    return summaries


def _losses(plan: Plan, work: Workload, tiles: Mapping[str, int]) -> Iterator[Loss]:
    yield from scattered_accesses(work, tiles, lambda _: True)
    for step in plan.survey.steps:
        op, line = step.op, step.op.location.line
        if isinstance(op, Dot) and op.a.dtype == F32 and not op.tf32:
            yield Loss(line, SLOW_DOT)
        elif isinstance(op, Await):
            yield Loss(line, "the dot is waited for at once, or Triton could overwrite an operand that it still reads")
        elif isinstance(op, Load) and op.result in plan.survey.loaded_operands and step.loops:
            if not step.loops[-1].single and (reason := _why_not_pipelined(plan, step, work.variant)):
                yield Loss(line, f"`{op.tensor.name}` is loaded without a pipeline: {reason}")


def _why_not_pipelined(plan: Plan, step: Step, variant: Variant) -> str | None:
    assert isinstance(step.op, Load)
    if plan.survey.is_pipelined(step):
        if max(variant.storage_of(step.op.tensor).alignment, step.op.tensor.dtype.itemsize) < WORD:
            return f"its rows are not known to start at multiples of {WORD} bytes"
        return None if plan.stages > 1 else "the schedule has one stage"
    loop = next(each for each in plan.survey.loops if each.range is step.loops[-1])
    if step.op not in loop.body:
        return "Triton does not prefetch a load that is inside an `if`"
    if any(isinstance(op, For) for op in walk(loop.body)):
        return None  # it is loaded once for all the iterations of the inner loop
    if not any(isinstance(op, Dot) for op in loop.body):
        return "Triton does not pipeline a loop whose dots are all inside an `if`"
    if any(isinstance(op, Barrier) for op in walk(loop.body)):
        return "its loop has a barrier, to keep the accesses to a tensor that it writes in order"
    return "its loop reads a tensor that it also writes"
