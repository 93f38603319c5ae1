"""Searches a backend's candidate schedules on this GPU, and stores the fastest for the call's shape class."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tilec.errors import BackendError, ScheduleError
from tilec.harness import timing
from tilec.harness.judge import judge
from tilec.harness.memory import Arena, saved
from tilec.harness.problems import Problem
from tilec.harness.workers import Failure, Workers
from tilec.runtime import stored
from tilec.runtime.arguments import Call
from tilec.runtime.devices import automatic_backend, backend_module, target_of, why_unavailable
from tilec.runtime.kernel import Kernel, bound, forget_choices
from tilec.runtime.launchers import on_device, plan
from tilec.runtime.selection import named_backend
from tilec.schedule import Schedule, format_schedule
from tilec.variant import Variant

CANDIDATES = 48
_NOISE = 1.01  # a rival must beat the present schedule by this much
_FINALISTS = 4


@dataclass(frozen=True)
class Tuning:
    schedule: Schedule
    microseconds: float
    times: dict[str, float]  # of each candidate that was right, by its text; the untuned choice is first
    rejected: dict[str, str]  # why each of the others was not timed
    path: Path


@dataclass(frozen=True)
class _Search:
    """What every child needs."""

    problem: Problem
    backend: str
    variant: Variant
    device: torch.device


def tune(kernel: Kernel, /, *arguments: Any, **keywords: Any) -> Tuning:
    """Tunes `kernel` for calls like this one, on the backend that would run it. It works on copies of the tensors."""
    call = bound(kernel, arguments, keywords)
    backend = named_backend() or automatic_backend(call.device)
    require_gpu(backend, call.device)
    with tempfile.TemporaryDirectory(prefix="tilec-") as folder, Workers(None, 120) as workers:
        tensors = {name: saved(name, tensor, Path(folder)) for name, tensor in call.tensors.items()}
        return search(call, Problem.of("", call, tensors), backend, call.device, workers)


def require_gpu(backend: str, device: torch.device) -> None:
    if device.type != "cuda" or backend in ("interpreter", "simulator"):
        raise BackendError("tuning times kernels on a GPU, through the cutedsl or triton backend")
    if reason := why_unavailable(backend, device):
        raise BackendError(f"the {backend} backend cannot run here: {reason}")


def search(
    call: Call,
    problem: Problem,
    backend: str,
    device: torch.device,
    workers: Workers,
    most: int = CANDIDATES,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Tuning:
    """Compiles and verifies the candidates in parallel, then times those that are right in one process."""
    variant, present = plan(call, backend, target_of(device))
    offer = getattr(backend_module(backend), "candidates", lambda variant, sizes: [])
    candidates = list(dict.fromkeys([present, *offer(variant, call.sizes)]))[: max(most, 1)]
    context = _Search(problem, backend, variant, device)
    faults = {}
    for position, fault in workers.each(partial(_fault_of, context, each) for each in candidates):
        faults[candidates[position]] = fault.reason if isinstance(fault, Failure) else fault
        on_progress(len(faults), len(candidates))
    times = _times(workers, context, [each for each in candidates if not faults[each]], faults)
    if not times:
        raise ScheduleError(f"no schedule of {call.definition.name} runs correctly on {backend}: {faults[present]}")
    finalists = sorted(times, key=times.__getitem__)[:_FINALISTS]
    final = _times(workers, context, list(dict.fromkeys(finalists + [present] * (present in times))), faults) or times
    best = min(final, key=lambda each: final[each] * (1 if each == present else _NOISE))
    path = stored.store(call, backend, variant, best)
    forget_choices()
    return Tuning(
        best,
        final[best],
        {format_schedule(each): microseconds for each, microseconds in (times | final).items()},
        {format_schedule(each): fault for each, fault in faults.items() if fault},
        path,
    )


def _fault_of(context: _Search, schedule: Schedule) -> str:
    with on_device(context.device):
        run = backend_module(context.backend).load(context.variant, schedule)
        return judge(context.problem, run, schedule.tiles, context.device).fault


def _times(
    workers: Workers, context: _Search, schedules: list[Schedule], faults: dict[Schedule, str]
) -> dict[Schedule, float]:
    """If timing them together fails, each half is tried, until the culprit is alone and goes into `faults`."""
    outcome = workers.run(partial(_measure, context, schedules)) if schedules else []
    if not isinstance(outcome, Failure):
        return dict(zip(schedules, outcome))
    if len(schedules) == 1:
        faults[schedules[0]] = outcome.reason
        return {}
    half = len(schedules) // 2
    return _times(workers, context, schedules[:half], faults) | _times(workers, context, schedules[half:], faults)


def _measure(context: _Search, schedules: Sequence[Schedule]) -> list[float]:
    with on_device(context.device):
        sets = [context.problem.arguments(Arena(context.device))]
        sets += [context.problem.arguments(Arena(context.device)) for _ in range(timing.sets_past_cache(sets[0]) - 1)]
        runs = [backend_module(context.backend).load(context.variant, schedule) for schedule in schedules]
        replays = [timing.Replay([partial(run, *arguments) for arguments in sets]) for run in runs]
        return timing.device_microseconds(replays, 0.2 + 0.03 * len(replays))
