"""The Triton backend: NVIDIA and AMD GPUs, and Triton's interpreter for CPU tensors.

`schedule` chooses tiles, `plan` decides all else, and `kernel` and `module` print. `hazards` checks what Triton
makes of that. Only `compiler` and `cpu` need Triton, so source can be emitted where it is not installed.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tilec.backends.resources import Resources, resources_together
from tilec.backends.spills import launches_of, shared_tilings, without_spills
from tilec.backends.triton.explain import explain
from tilec.backends.triton.module import write_module
from tilec.backends.triton.schedule import alternatives, candidates, choose_fitting, workloads
from tilec.backends.triton.summary import summarise
from tilec.backends.triton.targets import can_compile, triton_version
from tilec.errors import BackendError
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
    "summarise",
    "tool_version",
    "unavailable",
]


def unavailable(device: torch.device) -> str | None:
    """Why this backend cannot run on `device`, if it cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    return None if device.type in ("cuda", "cpu") else f"Triton does not run on {device.type} tensors"


def tool_version() -> str | None:
    return triton_version()


def choose_schedule(variant: Variant, sizes: Mapping[str, int], pinned: Schedule) -> Schedule:
    """Where Triton is installed, it compiles the grids that may not fit. Their launches then find them in its cache."""

    def fits(schedule: Schedule, positions: list[int]) -> bool:
        from tilec.backends.triton.compiler import compile_launch

        module, target = write_module(variant, schedule), variant.target
        compiled = (compile_launch(module, module.launches[at], target) for at in positions)
        return all(kernel.metadata.shared <= target.shared_bytes for kernel in compiled)

    return choose_fitting(variant, sizes, pinned, fits if can_compile() else lambda *_: True)


def avoid_spills(variant: Variant, sizes: Mapping[str, int], pinned: Schedule, schedule: Schedule) -> Schedule:
    def assembled(position: int, schedule: Schedule) -> Resources:
        from tilec.backends.triton.compiler import checked_binary

        module = write_module(variant, schedule)
        numbers = launches_of(position, [launch.plan.grid for launch in module.launches])
        return resources_together(checked_binary(module, module.launches[at], variant.target) for at in numbers)

    if not can_compile():
        return schedule
    choose, others = partial(choose_schedule, variant, sizes), partial(alternatives, variant, sizes)
    return without_spills(pinned, schedule, shared_tilings(workloads(variant, sizes)), choose, assembled, others)


def emit(variant: Variant, schedule: Schedule) -> str:
    return write_module(variant, schedule).source


def binaries(variant: Variant, schedule: Schedule) -> list[Binary]:
    _require_triton()
    from tilec.backends.triton.compiler import compile_module

    return compile_module(write_module(variant, schedule), variant.target)


def load(variant: Variant, schedule: Schedule) -> Callable[..., Any]:
    _require_triton()
    from tilec.backends.triton.compiler import load_module

    return load_module(write_module(variant, schedule))


def _require_triton() -> None:
    if reason := unavailable(torch.device("cpu")):
        raise BackendError(reason)
