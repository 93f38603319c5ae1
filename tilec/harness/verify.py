"""Runs every backend that can run here on a kernel's examples against the float64 interpreter, and looks for races."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from tilec.autodiff import NotDifferentiable
from tilec.errors import ScheduleError
from tilec.harness.gradients import backward_problem, check_derivation, derive_all
from tilec.harness.judge import Verdict, judge
from tilec.harness.problems import LARGE, OTHER_TILE, Problem, example_call, examples_of, long_problem, small_problems
from tilec.harness.races import find_race, traceable
from tilec.harness.workers import Failure, Workers, computing_reference
from tilec.interpreter import interpret
from tilec.ir import Tensor
from tilec.ir.walk import written
from tilec.language import Definition
from tilec.passes import tilings
from tilec.runtime import stored
from tilec.runtime.devices import backend_module, default_device, target_named, target_of, why_unavailable
from tilec.runtime.launchers import interpreter_tiles, read_schedule
from tilec.schedule import Schedule, format_schedule
from tilec.variant import Backend, Variant, describe

ORDER = ("interpreter", "triton", "cutedsl", "simulator")
RACE_CHECK = "the race check"  # stands where an outcome names its backend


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
    part: Literal["kernel", "derivation", "saving", "backward"] = "kernel"  # of what `problem` leads to


@dataclass(frozen=True)
class RaceCheck:
    """The problems of one example, smallest first. A race belongs to the kernel, so no backend runs."""

    kernel: str
    case: str
    problems: tuple[Problem, ...]
    pinned: Mapping[str, int]  # tile sizes
    backend: str = RACE_CHECK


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
    race_checks: tuple[Outcome, ...] = ()  # one for each example

    @property
    def failures(self) -> list[Outcome]:
        return [each for each in (*self.race_checks, *self.outcomes) if each.verdict.fault]

    @property
    def vacuous(self) -> list[str]:
        """The kernels of which no run gave a number to compare."""
        telling = {each.kernel for each in self.outcomes if each.verdict.compared or each.verdict.fault}
        return sorted({each.kernel for each in self.outcomes} - telling)

    @property
    def passed(self) -> bool:
        return bool(self.outcomes) and not self.vacuous and not self.failures


def verify(
    definitions: Sequence[Definition],
    backends: Sequence[str] = ORDER,
    *,
    schedule: str | None = None,
    changes: Mapping[str, Any] | None = None,
    small: bool = False,
    kinds: Collection[str] | None = None,
    gradients: Literal["none", "derivation", "backends"] = "none",
    arch: str | None = None,
    jobs: int | None = None,
    limit: float = 300,
    on_outcome: Callable[[Outcome, int], None] = lambda outcome, total: None,
) -> Verification:
    """The examples' own sizes run on a GPU unless `small` is set. With `changes`, only the changed examples run.

    `kinds` keeps only some of `small_problems` for the backends. `gradients` says how much of the derived
    backward is checked: the derivation alone, on the interpreter, or also each backend's code for it.
    """
    devices = {name: torch.device("cpu") if name == "simulator" else default_device() for name in backends}
    not_run = {name: reason for name, device in devices.items() if (reason := why_unavailable(name, device))}
    devices = {name: device for name, device in devices.items() if name not in not_run}
    trials = [trial for each in definitions for trial in _trials(each, devices, schedule, changes, small, kinds)]
    if gradients != "none":
        trials += [each for trial in trials for each in _gradient_trials(trial, gradients == "backends")]
    if arch:
        trials = [replace(trial, arch=arch) if trial.backend == "simulator" else trial for trial in trials]
    race_checks = [check for each in definitions for check in _race_checks(each, schedule, changes)] if trials else []
    # Race checks are quick and explain other failures, so they go first. Then come the slowest trials.
    by_size = sorted(trials, key=lambda trial: -trial.problem.elements)
    queue: list[RaceCheck | Trial] = [*race_checks, *by_size]
    tasks = [*(partial(run_race_check, each) for each in race_checks), *(partial(run_trial, each) for each in by_size)]
    groups = [
        *map(id, race_checks),
        *((each.problem.identity, each.part) for each in by_size),
    ]  # that share a reference
    outcomes: dict[int, Outcome] = {}  # by the `id` of what was queued
    with Workers(jobs, limit) as workers:
        for position, result in workers.each(tasks, groups):
            queued = queue[position]
            if isinstance(result, Failure):
                result = _outcome_of(queued, result)
            outcomes[id(queued)] = result
            on_outcome(result, len(queue))
    return Verification(
        tuple(outcomes[id(each)] for each in trials), not_run, tuple(outcomes[id(each)] for each in race_checks)
    )


def _outcome_of(task: RaceCheck | Trial, failure: Failure) -> Outcome:
    interpreted = isinstance(task, RaceCheck) or task.backend == "interpreter" or task.device.type == "cpu"
    if failure.slow_reference:
        verdict = Verdict(skipped=failure.reason)
    elif failure.timed_out and interpreted:
        hint = "this case is interpreted, so it may only be slow: raise --timeout, or use smaller sizes"
        verdict = Verdict(f"{failure.reason}\nhint: {hint}")
    else:
        verdict = Verdict(failure.trace or failure.reason)
    return Outcome(task.kernel, task.case, task.backend, verdict)


def run_race_check(check: RaceCheck) -> Outcome:
    too_large = [problem for problem in check.problems if not traceable(problem)]
    race = find_race([problem for problem in check.problems if problem not in too_large], check.pinned)
    if race is None:
        labels = ", ".join(problem.label for problem in too_large)
        note = f"no race check at {labels}, where addresses depend on too much data" if too_large else ""
        return Outcome(check.kernel, check.case, check.backend, Verdict(note=note))
    case, schedule = f"{check.case}: {race.problem.label}", format_schedule(Schedule(race.tiles))
    return Outcome(check.kernel, case, check.backend, Verdict(race.message), schedule)


def _gradient_trials(trial: Trial, on_backends: bool) -> Iterator[Trial]:
    """Autograd through the interpreter is slow, so the derivation is checked at small sizes."""
    problem, program = trial.problem, trial.problem.program
    sides = program.parameters, program.new_results
    has_floats = all(any(isinstance(each, Tensor) and each.dtype.kind == "float" for each in side) for side in sides)
    if not has_floats or not set(written(program.body)).isdisjoint(program.parameters) or trial.unlike:
        return
    if trial.backend == "interpreter":
        if problem.elements <= LARGE and (on_backends or trial.like):
            yield replace(trial, case=f"{trial.case}, gradients", part="derivation")
    elif on_backends:
        yield replace(trial, case=f"{trial.case}, gradients", part="backward", pinned=None)
        yield replace(trial, case=f"{trial.case}, saving for gradients", part="saving")


def _run_gradient_trial(trial: Trial) -> Outcome:
    problem = trial.problem
    try:
        derivation = derive_all(problem.program)
    except NotDifferentiable as error:
        verdict = Verdict(skipped="no gradient", note=f"{error.location}: {error.message}")
        return Outcome(trial.kernel, trial.case, trial.backend, verdict)
    if trial.part == "derivation":
        other = {tiling.name: OTHER_TILE for tiling in tilings(derivation.backward)}
        with computing_reference():
            verdict = check_derivation(problem, interpreter_tiles(problem.program, {}), other)
        return Outcome(trial.kernel, trial.case, trial.backend, verdict)
    if trial.part == "backward":
        return run_trial(replace(trial, problem=backward_problem(problem), part="kernel"))
    saving = replace(problem, program=derivation.forward or problem.program, identity=uuid.uuid4())
    return run_trial(replace(trial, problem=saving, part="kernel"))


def run_trial(trial: Trial) -> Outcome:
    if trial.part != "kernel":
        return _run_gradient_trial(trial)
    program = trial.problem.program
    if trial.backend == "interpreter":
        schedule = Schedule(interpreter_tiles(program, {tiling.name: OTHER_TILE for tiling in tilings(program)}))

        def run(*arguments: Any, empty: Any) -> Any:
            return interpret(program, arguments, schedule.tiles, empty=empty)

    else:
        backend = backend_module(trial.backend)
        target = target_named(trial.arch) if trial.arch else target_of(trial.device)
        variant = describe(program, trial.problem.meta_arguments(), target)
        schedule = _schedule(trial, backend, variant)
        if trial.device.type == "cuda" and trial.unlike is None:  # as a call would
            pinned = read_schedule(program, trial.pinned)
            schedule = backend.avoid_spills(variant, trial.like or trial.problem.sizes, pinned, schedule)
        run = backend.load(variant, schedule)
    verdict = judge(trial.problem, run, schedule.tiles, trial.device)
    return Outcome(trial.kernel, trial.case, trial.backend, verdict, format_schedule(schedule))


def _trials(
    definition: Definition,
    devices: Mapping[str, torch.device],
    pinned: str | None,
    changes: Mapping[str, Any] | None,
    small: bool,
    kinds: Collection[str] | None,
) -> Iterator[Trial]:
    for number, example in enumerate(examples_of(definition), start=1):
        call, own = example_call(definition, example, changes or {})
        read_schedule(call.program, pinned)  # a mistake in it is raised once here, and not by every trial
        problems = {} if changes else small_problems(definition, example)
        for backend, device in devices.items():
            trial = partial(Trial, definition.name, backend=backend, device=device, pinned=pinned)
            for kind, problem in problems.items():
                if kinds is not None and kind not in kinds:
                    continue
                case = f"example {number}: {problem.label}"
                # Partial tiles are tested under the schedule that real sizes get, and not only under a small one.
                yield trial(case, problem=problem, like=own.sizes if kind == "aligned" else None)
                if kind == "aligned" and backend != "interpreter" and not pinned and _has_free_tiles(problem):
                    yield trial(f"{case}, other tiles", problem=problem, unlike=own.sizes)
            if not problems or (device.type == "cuda" and backend != "interpreter" and not small):
                tuned = stored.lookup(call, backend, describe(call.program, call.arguments, target_of(device)))
                yield trial(f"example {number}: {own.label}", problem=own, pinned=pinned or tuned)


def _race_checks(definition: Definition, pinned: str | None, changes: Mapping[str, Any] | None) -> Iterator[RaceCheck]:
    """The example's own sizes are always traced, since a few random indices may happen to be distinct."""
    for number, example in enumerate(examples_of(definition), start=1):
        call, own = example_call(definition, example, changes or {})
        smaller = [] if changes else [*small_problems(definition, example).values(), long_problem(definition, example)]
        problems = (*filter(None, smaller), own)
        yield RaceCheck(definition.name, f"example {number}", problems, read_schedule(call.program, pinned).tiles)


def _has_free_tiles(problem: Problem) -> bool:
    return any(tiling.fixed is None for tiling in tilings(problem.program))


def _schedule(trial: Trial, backend: Backend, variant: Variant) -> Schedule:
    """For `unlike`, tile sizes are halved or doubled until the backend accepts some that differ from the usual."""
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
    one_changed = [{name: resized[name]} for resized in (halved, doubled) for name in free]
    for changed in (halved, *one_changed):
        with suppress(ScheduleError):
            other = backend.choose_schedule(variant, sizes, Schedule({**usual, **changed}))
            backend.emit(variant, other)  # raises if the backend cannot meet it
            if other.tiles != usual:
                return other
    return schedule
