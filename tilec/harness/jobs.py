"""What there is to tune: a call from an example or from a user's tensors, or the calls that a benchmark makes."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from tilec.harness import bench
from tilec.harness.judge import judge
from tilec.harness.memory import Arena, TensorSpec
from tilec.harness.problems import Problem
from tilec.language import Draw
from tilec.runtime import compile_cache, stored, use_backend
from tilec.runtime.arguments import Call
from tilec.runtime.devices import target_of
from tilec.runtime.guards import Run
from tilec.runtime.kernel import substituting
from tilec.runtime.operators import allocate_results
from tilec.schedule import Schedule
from tilec.variant import ALIGNMENT, Variant, describe


class Subject(Protocol):
    """Where a job's arguments come from, and what knows the right answer. It goes to child processes."""

    def arguments(self, device: torch.device) -> list[Any]: ...

    def fault(self, run: Run, schedule: Schedule, device: torch.device) -> str: ...


@dataclass(frozen=True)
class Job:
    """One shape class of one kernel."""

    label: str
    place: stored.Place
    code: str  # equal for jobs that compile to the same under one schedule
    variant: Variant
    sizes: Mapping[str, int]
    layouts: tuple[TensorSpec | int | float, ...]  # of the arguments, without their values
    stored: str | None  # the schedule that a call would find now
    subject: Subject
    device: torch.device
    identity: uuid.UUID = field(default_factory=uuid.uuid4)  # by which a child knows that it has seen it


def problem_job(call: Call, problem: Problem, backend: str, device: torch.device) -> Job:
    return _job(problem.label, call, backend, device, lambda _: _Judged(problem))


def case_jobs(case: bench.Case, backend: str, device: torch.device) -> list[Job]:
    """A job for each kernel call that the case makes. Finding them compiles and launches none."""
    jobs = []

    def record(call: Call) -> Run:
        jobs.append(_job(case.name, call, backend, device, lambda place: _Benchmarked(case, place)))
        return lambda *arguments: allocate_results(call.program, arguments)

    with substituting(record):
        case.ours(case.make(device))()
    return jobs


def _job(label: str, call: Call, backend: str, device: torch.device, subject: Callable[[stored.Place], Subject]) -> Job:
    variant = describe(call.program, call.arguments, target_of(device))
    place, layouts = stored.Place.of(call, backend, variant), tuple(map(_layout, call.arguments))
    label, code = f"{place.kernel} {label}".strip(), f"{backend} {compile_cache.fingerprint(variant)}"
    present = stored.lookup(call, backend, variant)
    return Job(label, place, code, variant, call.sizes, layouts, present, subject(place), device)


def _layout(argument: Any) -> TensorSpec | int | float:
    if not isinstance(argument, torch.Tensor):
        return argument  # type: ignore[no-any-return]
    shift = int(argument.storage_offset()) % ALIGNMENT
    return TensorSpec("", argument.dtype, tuple(argument.shape), argument.stride(), shift, Draw())


@dataclass(frozen=True)
class _Judged:
    """Checked as `verify` would, against the float64 interpreter."""

    problem: Problem

    def arguments(self, device: torch.device) -> list[Any]:
        return self.problem.arguments(Arena(device))

    def fault(self, run: Run, schedule: Schedule, device: torch.device) -> str:
        return judge(self.problem, run, schedule.tiles, device).fault


class _Reached(Exception):
    """Ends a case at the call whose arguments are wanted."""


@dataclass(frozen=True)
class _Benchmarked:
    """Checked through the whole case, against the reference that the benchmark has for it."""

    case: bench.Case
    place: stored.Place

    def arguments(self, device: torch.device) -> list[Any]:
        found: list[Any] = []

        def capture(*arguments: Any) -> None:
            found.extend(each.detach() if isinstance(each, torch.Tensor) else each for each in arguments)
            raise _Reached

        with suppress(_Reached):
            self._run_with(capture, device)
        return found

    def fault(self, run: Run, schedule: Schedule, device: torch.device) -> str:
        expected = bench.expected_outputs(self.case, device)
        return bench.accuracy(self._run_with(run, device), expected)[1]

    def _run_with(self, run: Run, device: torch.device) -> Any:
        def substitute(call: Call) -> Run | None:
            variant = describe(call.program, call.arguments, target_of(device))
            return run if stored.Place.of(call, self.place.backend, variant) == self.place else None

        with use_backend(self.place.backend), substituting(substitute):
            return self.case.ours(bench.seeded_inputs(self.case, device))()
