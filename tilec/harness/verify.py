"""Runs every backend that can run here on a kernel's examples, against the float64 interpreter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tilec.errors import ScheduleError
from tilec.harness.judge import Verdict, judge
from tilec.harness.problems import Problem, example_call, examples_of, small_problems
from tilec.harness.workers import Failure, Workers
from tilec.interpreter import interpret
from tilec.language import Definition
from tilec.passes import tilings
from tilec.runtime import stored
from tilec.runtime.devices import backend_module, default_device, target_named, target_of, why_unavailable
from tilec.runtime.launchers import interpreter_tiles, read_schedule
from tilec.schedule import Schedule, format_schedule
from tilec.variant import Backend, Variant, describe

ORDER = ("interpreter", "triton", "cutedsl", "simulator")
_OTHER_TILE = 48  # the interpreter's second tile size, which does not divide its first


@dataclass(frozen=True)
class Trial:
    """One backend on one problem, under one schedule."""

    kernel: str
    case: str
    backend: str
    device: torch.device
    problem: Problem
    pinned: str | None = None
    like: Mapping[str, int] | None = None  # take the schedule that these sizes would get
    unlike: Mapping[str, int] | None = None  # take other tile sizes than these sizes would get
    arch: str | None = None  # that the simulator imitates, if not Hopper


@dataclass(frozen=True)
class Outcome:
    kernel: str
    case: str
    backend: str
    verdict: Verdict
    schedule: str = ""


@dataclass(frozen=True)
class Verification:
    outcomes: tuple[Outcome, ...]
    not_run: Mapping[str, str]  # why, by backend

    @property
    def vacuous(self) -> list[str]:
        """The kernels of which no run gave a number to compare."""
        telling = {each.kernel for each in self.outcomes if each.verdict.compared or each.verdict.fault}
        return sorted({each.kernel for each in self.outcomes} - telling)

    @property
    def passed(self) -> bool:
        return bool(self.outcomes) and not self.vacuous and not any(each.verdict.fault for each in self.outcomes)


def verify(
    definitions: Sequence[Definition],
    backends: Sequence[str] = ORDER,
    *,
    schedule: str | None = None,
    changes: Mapping[str, Any] | None = None,
    small: bool = False,
    arch: str | None = None,
    jobs: int | None = None,
    limit: float = 300,
    on_outcome: Callable[[Outcome, int], None] = lambda outcome, total: None,
) -> Verification:
    """The examples' own sizes run on a GPU unless `small` is set. With `changes`, only the changed examples run."""
    devices = {name: torch.device("cpu") if name == "simulator" else default_device() for name in backends}
    not_run = {name: reason for name, device in devices.items() if (reason := why_unavailable(name, device))}
    devices = {name: device for name, device in devices.items() if name not in not_run}
    trials = [trial for each in definitions for trial in _trials(each, devices, schedule, changes, small)]
    if arch:
        trials = [replace(trial, arch=arch) if trial.backend == "simulator" else trial for trial in trials]
    queue = sorted(range(len(trials)), key=lambda position: -trials[position].problem.elements)  # the slowest first
    outcomes: dict[int, Outcome] = {}
    with Workers(jobs, limit) as workers:
        for turn, result in workers.each(partial(run_trial, trials[position]) for position in queue):
            trial = trials[queue[turn]]
            if isinstance(result, Failure):
                result = Outcome(trial.kernel, trial.case, trial.backend, Verdict(fault=result.trace or result.reason))
            outcomes[queue[turn]] = result
            on_outcome(result, len(trials))
    return Verification(tuple(outcomes[position] for position in sorted(outcomes)), not_run)


def run_trial(trial: Trial) -> Outcome:
    program = trial.problem.program
    if trial.backend == "interpreter":
        schedule = Schedule(interpreter_tiles(program, {tiling.name: _OTHER_TILE for tiling in tilings(program)}))

        def run(*arguments: Any, empty: Any) -> Any:
            return interpret(program, arguments, schedule.tiles, empty=empty)

    else:
        backend = backend_module(trial.backend)
        target = target_named(trial.arch) if trial.arch else target_of(trial.device)
        variant = describe(program, trial.problem.meta_arguments(), target)
        schedule = _schedule(trial, backend, variant)
        run = backend.load(variant, schedule)
    verdict = judge(trial.problem, run, schedule.tiles, trial.device)
    return Outcome(trial.kernel, trial.case, trial.backend, verdict, format_schedule(schedule))


def _trials(
    definition: Definition,
    devices: Mapping[str, torch.device],
    pinned: str | None,
    changes: Mapping[str, Any] | None,
    small: bool,
) -> Iterator[Trial]:
    for number, example in enumerate(examples_of(definition), start=1):
        call, own = example_call(definition, example, changes or {})
        read_schedule(call.program, pinned)
        problems = {} if changes else small_problems(definition, example)
        for backend, device in devices.items():

            def trial(problem: Problem, remark: str = "", **options: Any) -> Trial:
                case = f"example {number}: {problem.label}{remark}"  # noqa: B023
                return Trial(definition.name, case, backend, device, problem, **{"pinned": pinned, **options})  # noqa: B023

            for kind, problem in problems.items():
                # Edges are tested under the schedule that real sizes get, and not only under a small one.
                yield trial(problem, like=own.sizes if kind == "aligned" else None)
                if kind == "aligned" and backend != "interpreter" and not pinned and _has_free_tiles(problem):
                    yield trial(problem, ", other tiles", unlike=own.sizes)
            if not problems or (device.type == "cuda" and backend != "interpreter" and not small):
                tuned = stored.lookup(call, backend, describe(call.program, call.arguments, target_of(device)))
                yield trial(own, pinned=pinned or tuned)


def _has_free_tiles(problem: Problem) -> bool:
    return any(tiling.fixed is None for tiling in tilings(problem.program))


def _schedule(trial: Trial, backend: Backend, variant: Variant) -> Schedule:
    sizes = trial.problem.sizes
    schedule = backend.choose_schedule(variant, trial.like or sizes, read_schedule(variant.program, trial.pinned))
    if trial.unlike is None:
        return schedule
    usual = backend.choose_schedule(variant, trial.unlike, Schedule()).tiles
    if schedule.tiles != usual:
        return schedule
    free = [tiling.name for tiling in tilings(variant.program) if tiling.fixed is None]
    halved = {name: max(usual[name] // 2, 1) for name in free}
    doubled = {name: usual[name] * 2 for name in free}
    for changed in (halved, *({name: resized[name]} for resized in (halved, doubled) for name in free)):
        with suppress(ScheduleError):
            other = backend.choose_schedule(variant, sizes, Schedule({**usual, **changed}))
            backend.emit(variant, other)
            if other.tiles != usual:
                return other
    return schedule
