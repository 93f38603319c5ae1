"""Executes the CuTe DSL backend's plans on the CPU, and raises a `Fault` where a GPU could hang or race."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tilec.backends.cutedsl import (
    avoid_spills,
    binaries,
    candidates,
    choose_schedule,
    emit,
    explain,
    plan_program,
    summarise,
)
from tilec.backends.simulator.faults import Fault
from tilec.backends.simulator.launch import simulate
from tilec.schedule import Schedule
from tilec.variant import Variant

__all__ = [
    "Fault",
    "avoid_spills",
    "binaries",
    "candidates",
    "choose_schedule",
    "emit",
    "explain",
    "load",
    "plan_program",
    "simulate",
    "summarise",
]

MULTIPROCESSORS = 4  # so few that a persistent block takes several tiles of a small problem


def load(variant: Variant, schedule: Schedule) -> Callable[..., Any]:
    """Each call takes the next seed, so repeating one tries other interleavings."""
    small = replace(variant, target=replace(variant.target, multiprocessors=MULTIPROCESSORS))
    (program, plans), seeds = plan_program(small, schedule), itertools.count()

    def run(*arguments: Any, empty: Callable[..., torch.Tensor] = torch.empty) -> Any:
        return simulate(program, plans, arguments, empty=empty, seed=next(seeds))

    return run
