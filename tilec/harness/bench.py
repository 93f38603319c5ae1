"""Times tilec beside its peers. It knows no workload: those are in `tilec.kernels.benchmarks`.

First every contender is compiled, in parallel child processes. Then one child, alone on the GPU,
checks and times each case.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from tilec.errors import BackendError
from tilec.harness import timing
from tilec.harness.workers import Failure, Workers, computing_reference
from tilec.runtime import use_backend, use_schedule
from tilec.runtime.devices import automatic_backend, default_device
from tilec.runtime.guards import as_tuple
from tilec.runtime.kernel import forget_choices
from tilec.runtime.launchers import log
from tilec.schedule import Schedule, format_schedule

Inputs = dict[str, Any]
# A setup does the work that is not timed, and returns the call that is timed. That call returns the tensors to check.
Setup = Callable[[Inputs], Callable[[], Any]]

TOLERANCE = 0.02  # of a relative error by norm. It catches a wrong call; `verify` is the strict check.
WORST_TOLERANCE = 0.1  # of the largest error, over the largest element
ROUNDING_MARGIN = 1.25  # Two calls that round as often, but in other places, differ this much in their errors.
SHORT = 50  # microseconds. A call that is quicker gains much from overlapping the next, so it is also timed apart.
_SPACERS = 200  # in the graph that times the spacer alone


@dataclass(frozen=True)
class Peer:
    name: str
    setup: Setup
    # How many children share the compiling of its Triton autotuning candidates.
    # It is 0 for a peer with no disk cache, which gains nothing from being compiled ahead.
    compile_parts: int = 0


@dataclass(frozen=True)
class Case:
    """One shape of one workload. Its functions go to child processes, so they must be picklable."""

    name: str
    make: Callable[[torch.device], Inputs]  # random inputs, from torch's global generator
    ours: Setup
    peers: tuple[Peer, ...]
    expected: Callable[[Inputs], Any]
    workload: str = ""
    moved: int = 0  # the bytes that must be read or written
    operations: int = 0
    host: bool = False  # time the host's share of an eager call, and not the GPU's
    eager: bool = False  # time whole eager calls, host and GPU together, and not replays of a graph
    schedules: Mapping[str, Schedule | str | None] = field(default_factory=lambda: {"": None})  # by label
    # What `expected` gives at the contenders' dtypes, for a case so deep that rounding alone may pass the tolerance.
    rounded: Callable[[Inputs], Any] | None = None

    def with_schedules(self, schedules: Sequence[Schedule | str | None]) -> Case:
        """The same case with a contender for each schedule. None stands for tilec's own choice."""
        labels = [format_schedule(each) if isinstance(each, Schedule) else each or "" for each in schedules]
        return replace(self, schedules=dict(zip(labels, schedules)))


@dataclass(frozen=True)
class Expected:
    outputs: tuple[torch.Tensor, ...]
    tolerance: float = TOLERANCE
    worst_tolerance: float = WORST_TOLERANCE


@dataclass(frozen=True)
class Contender:
    name: str
    setup: Setup
    compile_parts: int = 1
    backend: str | None = None  # None for a peer
    schedule: Schedule | str | None = None

    @contextmanager
    def selected(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.backend:
                stack.enter_context(use_backend(self.backend))
                stack.enter_context(use_schedule(self.schedule))
            yield


@dataclass(frozen=True)
class Entry:
    """One contender's time in one case, or why it has none."""

    name: str
    ours: bool
    microseconds: float | None = None
    error: float | None = None
    schedule: str = ""
    problem: str = ""
    apart: float | None = None  # the microseconds with a torch kernel between calls, less that kernel's own


@dataclass(frozen=True)
class Result:
    workload: str
    case: str
    floor: float | None  # in microseconds, at the measured roofline
    entries: tuple[Entry, ...]

    @property
    def fastest_peer(self) -> Entry | None:
        timed = [entry for entry in self.entries if entry.microseconds and not entry.ours]
        return min(timed, key=lambda entry: entry.microseconds or 0, default=None)

    def speedup(self, entry: Entry) -> float | None:
        peer = self.fastest_peer
        return peer.microseconds / entry.microseconds if peer and peer.microseconds and entry.microseconds else None

    def speedup_apart(self, entry: Entry) -> float | None:
        """The same with a torch kernel between calls, where another peer may be the fastest."""
        peers = [each.apart for each in self.entries if each.apart and not each.ours]
        return min(peers) / entry.apart if peers and entry.apart else None


@dataclass(frozen=True)
class Startup:
    """The seconds that a kernel's first call takes, and how many variants a changing batch compiles."""

    name: str
    backend: str
    cold: float
    passes: float  # tilec's own share of that
    warm: float
    variants: int


@dataclass(frozen=True)
class Report:
    roofline: timing.Roofline
    results: tuple[Result, ...]
    versions: Mapping[str, str] = field(default_factory=lambda: _versions())
    startups: tuple[Startup, ...] = ()


def bench(
    cases: Sequence[Case],
    backends: Sequence[str] = (),
    *,
    peers: Sequence[str] | None = None,
    seconds: float = 0.3,
    jobs: int | None = None,
    limit: float = 180,
    on_progress: Callable[[Report], None] = lambda _: None,
) -> Report:
    """Times each case for about `seconds`. `peers` keeps only the peers whose names contain one of these words."""
    if not torch.cuda.is_available():
        raise BackendError("benchmarks need a GPU, and there is none here", hint="`tilec verify` runs without one")
    lineups = [contenders(case, backends or [automatic_backend(default_device())], peers) for case in cases]
    results = []
    with Workers(jobs, limit, {"TRITON_CACHE_AUTOTUNING": "1"}) as workers:
        refused = _compile_all(workers, cases, lineups)
        roofline = workers.run(timing.measure_roofline)
        if isinstance(roofline, Failure):
            raise BackendError(f"cannot measure this GPU: {roofline.reason}")
        for case, lineup, problems in zip(cases, lineups, refused):
            entries = _time_contained(workers, case, [each for each in lineup if each.name not in problems], seconds)
            entries += [Entry(c.name, bool(c.backend), problem=problems[c.name]) for c in lineup if c.name in problems]
            floor = roofline.floor(case.moved, case.operations) or None
            results.append(Result(case.workload, case.name, floor, tuple(entries)))
            on_progress(Report(roofline, tuple(results)))
    return Report(roofline, tuple(results))


def contenders(case: Case, backends: Sequence[str], peers: Sequence[str] | None = None) -> list[Contender]:
    ours = [
        Contender(f"{backend} {label}".strip(), case.ours, 1, backend, schedule)
        for backend in backends
        for label, schedule in case.schedules.items()
    ]
    wanted = list(case.peers)
    if peers is not None:
        wanted = [peer for peer in wanted if any(word.lower() in peer.name.lower() for word in peers)]
    return ours + [Contender(peer.name, peer.setup, peer.compile_parts) for peer in wanted]


def expected_outputs(case: Case, device: torch.device) -> Expected:
    with computing_reference():
        exact = as_tuple(case.expected(seeded_inputs(case, device)))
        if case.rounded is None:
            return Expected(exact)
        error, worst = _errors(case.rounded(seeded_inputs(case, device)), exact)
    return Expected(exact, max(TOLERANCE, ROUNDING_MARGIN * error), max(WORST_TOLERANCE, ROUNDING_MARGIN * worst))


def check(case: Case, contender: Contender, expected: Expected, device: torch.device) -> Entry:
    """Runs a contender once on the inputs that gave `expected`."""
    with contender.selected(), _choices() as chosen:
        error, problem = accuracy(contender.setup(seeded_inputs(case, device))(), expected)
    return Entry(contender.name, bool(contender.backend), None, error, "; ".join(chosen), problem)


def accuracy(outputs: Any, expected: Expected) -> tuple[float, str]:
    """The greatest relative error by norm, and what is wrong with the outputs, if anything."""
    error, worst = _errors(outputs, expected.outputs)
    right = error <= expected.tolerance and worst <= expected.worst_tolerance
    return error, "" if right else f"wrong: its relative error is {error:.2g} by norm and {worst:.2g} at worst"


def _errors(outputs: Any, expected: Sequence[torch.Tensor]) -> tuple[float, float]:
    errors = []
    for output, want in zip(as_tuple(outputs), expected, strict=True):
        want = want.detach().float()
        difference = output.detach().reshape(want.shape).float() - want
        errors.append(torch.stack([difference.norm(p) / want.norm(p).clamp_min(1e-30) for p in (2, torch.inf)]))
    error, worst = torch.stack(errors).amax(0).tolist()
    return error, worst


def seeded_inputs(case: Case, device: torch.device) -> Inputs:
    torch.manual_seed(0)
    return case.make(device)


def _compile_all(workers: Workers, cases: Sequence[Case], lineups: Sequence[list[Contender]]) -> list[dict[str, str]]:
    """For each case, the contenders that failed, and why."""
    work = [
        (position, contender, part)
        for position, lineup in enumerate(lineups)
        for contender in lineup
        for part in range(contender.compile_parts)
    ]
    refused: list[dict[str, str]] = [{} for _ in cases]
    for index, outcome in workers.each(partial(_compile, cases[at], each, part) for at, each, part in work):
        if isinstance(outcome, Failure):
            position, contender, _ = work[index]
            refused[position][contender.name] = _problem(outcome)
    return refused


def _compile(case: Case, contender: Contender, part: int) -> None:
    with contender.selected(), _only_compiling(part, contender.compile_parts):
        contender.setup(case.make(default_device()))()
    torch.cuda.synchronize()


def _time_contained(workers: Workers, case: Case, lineup: list[Contender], seconds: float) -> list[Entry]:
    """If a contender takes the process down, the others are timed without it, one at a time."""
    outcome = workers.run(partial(_time, case, lineup, seconds))
    if not isinstance(outcome, Failure):
        return outcome
    if len(lineup) == 1:
        return [Entry(lineup[0].name, bool(lineup[0].backend), problem=_problem(outcome))]
    return [entry for each in lineup for entry in _time_contained(workers, case, [each], seconds / len(lineup))]


def _time(case: Case, lineup: list[Contender], seconds: float) -> list[Entry]:
    device = default_device()
    expected = expected_outputs(case, device)
    sets, replayed = [case.make(device)], not (case.host or case.eager)
    if replayed:
        sets += [case.make(device) for _ in range(timing.sets_past_cache(sets[0].values()) - 1)]
    entries: dict[str, Entry] = {}
    ready: dict[str, Any] = {}
    calls: dict[str, list[timing.Thunk]] = {}
    for each in lineup:
        try:
            entries[each.name] = check(case, each, expected, device)
            if not entries[each.name].problem:
                with each.selected():
                    thunks = calls[each.name] = [each.setup(inputs) for inputs in sets]
                    ready[each.name] = timing.Replay(thunks) if replayed else timing.Burst(thunks[0], waits=case.eager)
        except Exception as error:
            torch.cuda.synchronize()  # raises if the context is spoilt, and then nothing more can run here
            entries[each.name] = Entry(each.name, bool(each.backend), problem=_problem(Failure.of(error)))
    measure: Any = timing.device_microseconds if replayed else timing.host_microseconds
    seconds *= max(1, len(ready) / 4)
    times = dict(zip(ready, measure(list(ready.values()), seconds)))
    apart = {}
    if replayed and min(times.values(), default=SHORT) < SHORT:
        apart = _time_apart([each for each in lineup if each.name in ready], calls, seconds / 2)
    return [replace(entry, microseconds=times.get(name), apart=apart.get(name)) for name, entry in entries.items()]


def _time_apart(lineup: list[Contender], calls: Mapping[str, list[timing.Thunk]], seconds: float) -> dict[str, float]:
    spacer, replays = timing.spacer(default_device()), []
    for each in lineup:
        with each.selected():
            replays.append(timing.Replay([timing.followed_by(spacer, thunk) for thunk in calls[each.name]]))
    *times, alone = timing.device_microseconds([*replays, timing.Replay([spacer] * _SPACERS)], seconds)
    return {each.name: time - alone for each, time in zip(lineup, times) if time > alone}


def _versions() -> dict[str, str]:
    modules = {name: import_module(name) for name in ("torch", "triton", "cutlass") if find_spec(name)}
    return {name: str(module.__version__) for name, module in modules.items()}


def _problem(failure: Failure) -> str:
    missing = failure.reason.startswith("ModuleNotFoundError")
    return f"not installed ({failure.reason.partition(': ')[2]})" if missing else failure.trace or failure.reason


@contextmanager
def _choices() -> Iterator[list[str]]:
    """Collects the schedules that the runtime settles on."""
    chosen: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        chosen.append(record.getMessage().partition(": ")[2])
        return False

    forget_choices()
    level = log.level
    log.setLevel(logging.DEBUG)
    log.addFilter(collect)
    try:
        yield chosen
    finally:
        log.removeFilter(collect)
        log.setLevel(level)


@contextmanager
def _only_compiling(part: int, parts: int) -> Iterator[None]:
    """Makes Triton's autotuner run its share of the candidates and time none, since the GPU is crowded now."""
    if parts == 1:
        yield
        return
    from triton.errors import TritonError
    from triton.runtime.autotuner import Autotuner

    original = Autotuner.run

    def run(self: Any, *arguments: Any, **keywords: Any) -> None:
        every = self.configs
        try:
            for config in every[part::parts] or every[-1:]:  # its caller may need its result, or `best_config`
                self.configs = [config]
                with suppress(TritonError):  # as the autotuner passes over a candidate that cannot be built
                    original(self, *arguments, **keywords)
        finally:
            self.configs = every

    Autotuner.run = run
    try:
        yield
    finally:
        Autotuner.run = original
