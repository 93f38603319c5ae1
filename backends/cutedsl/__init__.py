"""The CuTe DSL backend: `tuning` picks a schedule, `planner` makes plans, `emit` prints them, `build` compiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from tilec.backends.cutedsl.build import compile_launches, launch_binary, load_module
from tilec.backends.cutedsl.emit.module import emit_module
from tilec.backends.cutedsl.planner import plan_program
from tilec.backends.cutedsl.report import explain_plans
from tilec.backends.cutedsl.summary import summarise
from tilec.backends.cutedsl.tuning.lengths import serving_sizes
from tilec.backends.cutedsl.tuning.search import alternatives, candidates, choose_schedule
from tilec.backends.cutedsl.tuning.workload import workloads
from tilec.backends.resources import Resources, resources_together
from tilec.backends.spills import launches_of, shared_tilings, without_spills
from tilec.schedule import Schedule
from tilec.variant import Binary, Variant

__all__ = [
    "avoid_spills",
    "binaries",
    "candidates",
    "choose_schedule",
    "emit",
    "explain",
    "load",
    "plan_program",
    "serving_sizes",
    "summarise",
]


def avoid_spills(variant: Variant, sizes: Mapping[str, int], pinned: Schedule, schedule: Schedule) -> Schedule:
    def assembled(position: int, schedule: Schedule) -> Resources:
        program, plans = plan_program(variant, schedule)
        source = emit_module(variant, schedule, program, plans)
        numbers = launches_of(position, [plan.grid for plan in plans])
        return resources_together(launch_binary(source, number) for number in numbers)

    if not find_spec("cutlass"):
        return schedule
    choose, others = partial(choose_schedule, variant, sizes), partial(alternatives, variant, sizes)
    return without_spills(pinned, schedule, shared_tilings(workloads(variant, sizes)), choose, assembled, others)


def emit(variant: Variant, schedule: Schedule) -> str:
    return emit_module(variant, schedule, *plan_program(variant, schedule))


def explain(variant: Variant, schedule: Schedule) -> str:
    return explain_plans(variant.program.name, schedule, plan_program(variant, schedule)[1], variant.target)


def binaries(variant: Variant, schedule: Schedule) -> list[Binary]:
    return compile_launches(emit(variant, schedule))


def load(variant: Variant, schedule: Schedule) -> Callable[..., Any]:
    return load_module(emit(variant, schedule))
