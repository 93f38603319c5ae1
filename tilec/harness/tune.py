"""Searches a backend's candidate schedules on this GPU, and stores the fastest for each shape class.

Jobs run concurrently. One pool of child processes compiles each distinct piece of code once. A few other children
check and time what has been compiled, and a lock lets only one of them use the GPU at a time.
"""

from __future__ import annotations

import queue
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tilec.errors import BackendError, ScheduleError
from tilec.harness import trials
from tilec.harness.jobs import Job, problem_job
from tilec.harness.memory import saved
from tilec.harness.problems import Problem
from tilec.harness.workers import Failure, Workers
from tilec.runtime import stored
from tilec.runtime.devices import automatic_backend, why_unavailable
from tilec.runtime.kernel import Kernel, bound, forget_choices
from tilec.runtime.selection import named_backend
from tilec.schedule import Schedule, format_schedule

_NOISE = 1.01  # a candidate must beat the present schedule by this factor to replace it
_FINALISTS = 4  # the fastest candidates, which are timed again for longer
_TIMERS = 3  # children that time, so that one can load code while another has the GPU
_OPEN_JOBS = 24  # in progress at once


@dataclass(frozen=True)
class Settings:
    candidates: int = 48
    suggested: tuple[str, ...] = ()  # further candidates
    seconds: float = 0.2  # of timing for the finalists
    folder: Path | None = None  # for the stored schedules, in place of the usual one
    processes: int | None = None
    limit: float = 120  # seconds, for one step in a child


@dataclass(frozen=True)
class Tuning:
    schedule: Schedule
    microseconds: float
    times: dict[str, float]  # of each candidate that was right, by its text; the untuned choice is first
    finalists: tuple[str, ...]  # timed for longer, and so on a hotter GPU, than the rest; the fastest first
    rejected: dict[str, str]  # why each of the others was not timed
    path: Path


def tune(kernel: Kernel, /, *arguments: Any, **keywords: Any) -> Tuning:
    """Tunes `kernel` for calls like this one, on the backend that would run it. It works on copies of the tensors."""
    call = bound(kernel, arguments, keywords)
    backend = named_backend() or automatic_backend(call.device)
    require_gpu(backend, call.device)
    with tempfile.TemporaryDirectory(prefix="tilec-") as folder:
        tensors = {name: saved(name, tensor, Path(folder)) for name, tensor in call.tensors.items()}
        ((_, outcome),) = search([problem_job(call, Problem.of("", call, tensors), backend, call.device)], Settings())
    if isinstance(outcome, Failure):
        raise ScheduleError(outcome.reason)
    return outcome


def require_gpu(backend: str, device: torch.device) -> None:
    if device.type != "cuda" or backend in ("interpreter", "simulator"):
        raise BackendError("tuning times kernels on a GPU, through the cutedsl or triton backend")
    if reason := why_unavailable(backend, device):
        raise BackendError(f"the {backend} backend cannot run here: {reason}")


def search(
    jobs: Sequence[Job], settings: Settings, on_progress: Callable[[int, int], None] = lambda done, total: None
) -> Iterator[tuple[Job, Tuning | Failure]]:
    """Each job's outcome as it finishes, already stored. Of the jobs of one shape class, only the first is done."""
    distinct = {job.place: job for job in reversed(jobs)}
    jobs = [job for job in jobs if distinct[job.place] is job]
    with ExitStack() as stack:
        tuner = _Tuner(stack, settings, min(len(jobs), _TIMERS), on_progress)
        threads = _threads(stack, _OPEN_JOBS if tuner.compilers.jobs else 1)
        futures = {threads.submit(tuner.tune, job): job for job in jobs}
        for future in as_completed(futures):
            forget_choices()
            yield futures[future], future.result()


def _threads(stack: ExitStack, count: int) -> ThreadPoolExecutor:
    threads = ThreadPoolExecutor(count)
    stack.callback(threads.shutdown, wait=False, cancel_futures=True)
    return threads


class _Tuner:
    def __init__(self, stack: ExitStack, settings: Settings, timers: int, show: Callable[[int, int], None]) -> None:
        self.settings, self.show = settings, show
        self.compilers = stack.enter_context(Workers(settings.processes, settings.limit))
        self.compiling = _threads(stack, max(self.compilers.jobs, 1))
        self.builds: dict[object, Future[Failure | None]] = {}
        self.timers: queue.SimpleQueue[Workers] = queue.SimpleQueue()
        self.gpu_lock = threading.Lock()
        self.state_lock = threading.Lock()  # for the builds, the progress and the files of stored schedules
        self.done = self.total = 0
        for _ in range(timers):
            timer = stack.enter_context(Workers(min(self.compilers.jobs, 1), settings.limit))
            threading.Thread(target=self._start, args=[timer], daemon=True).start()

    def tune(self, job: Job) -> Tuning | Failure:
        offer = partial(trials.candidates, job, self.settings.suggested, self.settings.candidates)
        candidates = self.compiling.submit(self.compilers.run, offer).result()
        if isinstance(candidates, Failure):
            return candidates
        self._count(total=2 * len(candidates))
        faults = {}
        for schedule, build in [(each, self._build(job, each)) for each in candidates]:
            if failure := build.result():
                faults[schedule] = failure.reason
            self._count(done=2 if failure else 1)  # a candidate has two steps, and one that fails here is not timed
        timer = self.timers.get()
        try:
            timer.run(partial(trials.prepare, job, [each for each in candidates if each not in faults]))
            with self.gpu_lock:
                best, finalists, times = self._time_candidates(timer, job, candidates, faults)
                timer.run(trials.release)
        finally:
            self.timers.put(timer)
        if best is None:
            reason = next(iter(faults.values()), "the backend offers none")
            return Failure(f"no schedule of {job.place.kernel} runs correctly on {job.place.backend}: {reason}")
        with self.state_lock:
            path = stored.store(job.place, best, self.settings.folder)
        ranked = tuple(map(format_schedule, sorted(finalists, key=times.__getitem__)))
        return Tuning(best, times[best], _by_text(times), ranked, _by_text(faults), path)

    def _time_candidates(
        self, timer: Workers, job: Job, candidates: list[Schedule], faults: dict[Schedule, str]
    ) -> tuple[Schedule | None, list[Schedule], dict[Schedule, float]]:
        """Each candidate is a task of its own, so that a crash or a hang is blamed on the right one."""
        times, present = {}, candidates[:1]
        for schedule in [each for each in candidates if each not in faults]:
            outcome = timer.run(partial(trials.attempt, job, schedule))
            if isinstance(outcome, Failure):
                faults[schedule] = outcome.reason
            else:
                times[schedule] = outcome
            self._count(done=1)
        while times:
            fastest = sorted(times, key=times.__getitem__)[:_FINALISTS]
            finalists = [each for each in dict.fromkeys(fastest + present) if each in times]
            careful = timer.run(partial(trials.final, job, finalists, self.settings.seconds))
            if not isinstance(careful, Failure):
                times |= dict(zip(finalists, careful))
            best = min(finalists, key=lambda each: times[each] * (1 if each in present else _NOISE))
            if not (failure := timer.run(partial(trials.confirm, job, best))):
                return best, finalists, times
            faults[best] = failure.reason
            del times[best]
        return None, [], times

    def _build(self, job: Job, schedule: Schedule) -> Future[Failure | None]:
        with self.state_lock:
            if (key := (job.code, schedule)) not in self.builds:
                self.builds[key] = self.compiling.submit(self.compilers.run, partial(trials.build, job, schedule))
            return self.builds[key]

    def _start(self, timer: Workers) -> None:
        timer.run(trials.release)  # imports take seconds, which can pass while the others compile
        self.timers.put(timer)

    def _count(self, done: int = 0, total: int = 0) -> None:
        with self.state_lock:
            self.done, self.total = self.done + done, self.total + total
            self.show(self.done, self.total)


def _by_text(found: dict[Schedule, Any]) -> dict[str, Any]:
    return {format_schedule(schedule): value for schedule, value in found.items()}
