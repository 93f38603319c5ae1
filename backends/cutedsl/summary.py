"""Each plan's summary for `tilec explain`."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf

from tilec.analysis.grid import Workload
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.build import launch_binary
from tilec.backends.cutedsl.emit.module import emit_module
from tilec.backends.cutedsl.plan.lookahead import held_back, lookahead_obstacle
from tilec.backends.cutedsl.planner import plan_program
from tilec.backends.cutedsl.tuning import model, model_sm100
from tilec.backends.cutedsl.tuning.rates import RATES
from tilec.backends.cutedsl.tuning.search import grid_cycles, least_cycles
from tilec.backends.cutedsl.tuning.workload import DotWorkload, workloads
from tilec.backends.resources import resources_of
from tilec.backends.summary import (
    ARITHMETIC,
    MEMORY,
    SLOW_DOT,
    TENSOR_CORES,
    Loss,
    Prediction,
    Summary,
    launch_workloads,
    scattered_accesses,
)
from tilec.backends.traffic import memory_bytes
from tilec.errors import ScheduleError
from tilec.ir import For
from tilec.ir.walk import walk
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import Variant

NO_LOOKAHEAD = "dots that need no state wait for those that do, and could run beside them"


def summarise(variant: Variant, schedule: Schedule, sizes: Mapping[str, int]) -> list[Summary]:
    """Compiles the launches that run at these sizes, to read their registers."""
    program, plans = plan_program(variant, schedule)
    source, grids = emit_module(variant, schedule, program, plans), workloads(variant, sizes)
    summaries = []
    for number, (plan, work) in enumerate(zip(plans, launch_workloads(variant, program, sizes), strict=True)):
        compiles = work.runs and importlib.util.find_spec("cutlass")
        position, persistent_blocks = plan.grid.position, variant.target.multiprocessors * plan.resident
        losses = [*plan.losses, *_losses(plan, work, schedule.tiles)]
        if position is not None and not plan.uses_tmem:
            losses += _lost_lookahead(grids[position], schedule, position)
        summary = Summary(
            work,
            schedule.tiles,
            threads=32 * plan.warps,
            shared_bytes=plan.memory.bytes,
            persistent_blocks=persistent_blocks if plan.options.persistent else None,
            resources=resources_of(launch_binary(source, number)) if compiles else None,
            prediction=None
            if position is None
            else _prediction(grids[position], schedule.tiles, schedule.grid(position)),
            losses=losses,
            loads_ahead=len(plan.roles) > 1,
            role_registers=[role.registers for role in plan.roles if role.registers],
            spread=plan.spread,
        )
        summaries.append(summary)
    return summaries


def _prediction(work: DotWorkload, tiles: Mapping[str, int], options: GridSchedule) -> Prediction | None:
    if not work.dots:
        return None
    one, multiprocessors = model.footprint(work, tiles, options), work.variant.target.multiprocessors
    memory_rate = model_sm100.MEMORY_BYTES_PER_CYCLE if work.uses_tmem else RATES.memory_bytes_per_cycle
    share = one.items / multiprocessors
    busy = {
        TENSOR_CORES: share * (one.tensor + (one.ahead.tensor if one.ahead else 0)),
        ARITHMETIC: share * one.arithmetic,
        MEMORY: memory_bytes(work, tiles) / memory_rate,
    }
    if any(work.architecture.atom_for(dot).issuer == "every thread" for dot in work.dots):
        busy[ARITHMETIC] += busy.pop(TENSOR_CORES)
    return Prediction(grid_cycles(work, tiles, options), busy)


def _lost_lookahead(work: DotWorkload, schedule: Schedule, position: int) -> Iterator[Loss]:
    """It is no loss where the model finds the schedule faster without."""
    tiles, options = schedule.tiles, schedule.grid(position)
    for dot, why in held_back(work.grid.body):
        yield Loss(dot.location.line, f"{NO_LOOKAHEAD}: {why}")
    if options.lookahead or not work.has_stateless_chain:
        return
    reason = lookahead_obstacle(work.dots, work.architecture)
    if not reason and (time := least_cycles(work, GridSchedule(blocks=1, lookahead=True))) == inf:
        reason = "the tiles of both would not fit the registers and shared memory"
    elif not reason and time < grid_cycles(work, tiles, options):
        reason = _why_left_out(work.variant, schedule, position)
    if reason:
        first = min(dot.location.line for dot in work.dots if dot.result in work.stateless)
        yield Loss(first, f"{NO_LOOKAHEAD}: {reason}")


def _why_left_out(variant: Variant, schedule: Schedule, position: int) -> str:
    grids = list(schedule.grids)
    grids[position] = replace(grids[position], lookahead=True, blocks=1, pingpong=False)
    try:
        plan_program(variant, replace(schedule, grids=tuple(grids)))
    except ScheduleError as refusal:
        return f"with `lookahead=true`, {refusal.message}"
    return "the schedule leaves out `lookahead=true`, as it is pinned or stored, or spilled with it"


def _losses(plan: p.Plan, work: Workload, tiles: Mapping[str, int]) -> Iterator[Loss]:
    """Those that the finished plan shows. A pass that knows a reason has recorded its own."""
    pipelined = {op.map.tensor for op in plan.ops if isinstance(op, (p.TmaLoad, p.TmaStore))}
    yield from scattered_accesses(work, tiles, lambda op: op.tensor not in pipelined)
    for op in plan.ops:
        if isinstance(op, p.FmaDot):
            yield Loss(op.location.line, SLOW_DOT)
    loops = [op for op in plan.ops if isinstance(op, For) and op.range.axis] if work.dots else [plan.compute]
    for op in (op for loop in loops for op in walk(loop.body)):
        if isinstance(op, p.LoadShared) and op.view.buffer.private and len(op.result.shape) > 1:
            tile = f"`{op.result.name}`" if op.result.name else "a tile"
            yield Loss(op.location.line, f"{tile} goes through shared memory, as this line needs it in other threads")
