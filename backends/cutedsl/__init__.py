"""The CuTe DSL backend: `tuning` picks a schedule, `planner` makes plans, `emit` prints them, `build` compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilec.backends.cutedsl.build import compile_launches, load_module
from tilec.backends.cutedsl.emit.module import emit_module
from tilec.backends.cutedsl.planner import plan_program
from tilec.backends.cutedsl.report import explain_plans
from tilec.backends.cutedsl.tuning.search import candidates, choose_schedule
from tilec.schedule import Schedule
from tilec.variant import Binary, Variant

__all__ = ["binaries", "candidates", "choose_schedule", "emit", "explain", "load", "plan_program"]


def emit(variant: Variant, schedule: Schedule) -> str:
    return emit_module(variant, schedule, *plan_program(variant, schedule))


def explain(variant: Variant, schedule: Schedule) -> str:
    return explain_plans(variant.program.name, schedule, plan_program(variant, schedule)[1], variant.target)


def binaries(variant: Variant, schedule: Schedule) -> list[Binary]:
    return compile_launches(emit(variant, schedule))


def load(variant: Variant, schedule: Schedule) -> Callable[..., Any]:
    return load_module(emit(variant, schedule))
