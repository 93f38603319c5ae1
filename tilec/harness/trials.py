"""The steps of tuning that run in child processes. A child keeps the tensors of the job that it is timing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from tilec.errors import ScheduleError, TilecError
from tilec.harness import timing
from tilec.harness.compare import LEAST_ERROR, NORM_MULTIPLE, WORST_MULTIPLE, least_error
from tilec.harness.jobs import Job
from tilec.harness.memory import Arena, TensorSpec
from tilec.ir import Dot
from tilec.ir.walk import walk, written
from tilec.runtime import compile_cache
from tilec.runtime.arguments import TORCH_DTYPES
from tilec.runtime.devices import backend_module
from tilec.runtime.guards import Run, as_tuple
from tilec.runtime.launchers import on_device, read_schedule
from tilec.schedule import Schedule

_runs: dict[object, Run] = {}
_benches: dict[object, _Bench] = {}


def candidates(job: Job, suggested: Sequence[str], most: int) -> list[Schedule]:
    """What a call gets now, the suggestions that suit this kernel, and then the backend's own, best first."""
    backend, found = backend_module(job.place.backend), []
    present = [job.stored] if job.stored else []
    for text in (*present, None, *suggested):  # None asks for the cost model's choice
        with suppress(ScheduleError):
            found.append(backend.choose_schedule(job.variant, job.sizes, read_schedule(job.variant.program, text)))
    offered = backend.candidates(job.variant, job.sizes) if hasattr(backend, "candidates") else []
    count = max(most, len(set(found)))  # `most` limits only the backend's own
    return list(dict.fromkeys([*found, *offered]))[:count]


def build(job: Job, schedule: Schedule) -> None:
    """Fills the disk caches. It launches nothing, since another child may be timing."""
    backend = backend_module(job.place.backend)
    if hasattr(backend, "compile_launches"):
        backend.compile_launches(compile_cache.source(job.place.backend, job.variant, schedule))
    elif job.device.type == "cuda":
        with on_device(job.device), _launching_nothing():
            backend.load(job.variant, schedule)(*(_uninitialised(each, job.device) for each in job.layouts))


def prepare(job: Job, schedules: Sequence[Schedule]) -> None:
    """Loads the compiled code while another child has the GPU."""
    for schedule in schedules:
        _run(job, schedule)


def attempt(job: Job, schedule: Schedule) -> float:
    """A rough time in microseconds, if the schedule gives the right answer."""
    with on_device(job.device):
        bench, run = _bench(job), _run(job, schedule)
        bench.check(run, schedule)
        return timing.device_microseconds([bench.replay(run)], 0, least_rounds=2)[0]


def final(job: Job, schedules: Sequence[Schedule], seconds: float) -> list[float]:
    with on_device(job.device):
        return timing.device_microseconds([_bench(job).replay(_run(job, each)) for each in schedules], seconds)


def confirm(job: Job, schedule: Schedule) -> None:
    with on_device(job.device):
        _bench(job).check_strictly(_run(job, schedule), schedule)


def release() -> None:
    _benches.clear()


class _Bench:
    """The strict check is slow, so once a schedule has passed it, those that agree with its results pass too."""

    def __init__(self, job: Job) -> None:
        self._job, self._arguments = job, job.subject.arguments(job.device)
        self._sets = [_copies(self._arguments) for _ in range(timing.sets_past_cache(self._arguments))]
        self._trusted: list[torch.Tensor] | None = None
        self._passed: set[Schedule] = set()
        # Schedules round different partial results to the dots' dtype, so their results can differ by that much.
        dtypes = {TORCH_DTYPES[op.a.dtype] for op in walk(job.variant.program.body) if isinstance(op, Dot)}
        roundings = [LEAST_ERROR[dtype] for dtype in dtypes if dtype.itemsize > 1]
        self._least = max([least_error(job.variant.program), *roundings])

    def replay(self, run: Run) -> timing.Replay:
        return timing.Replay([partial(run, *arguments) for arguments in self._sets])

    def check(self, run: Run, schedule: Schedule) -> None:
        results = self._results(run)
        if self._trusted is not None:
            if all(_agree(ours, trusted, self._least) for ours, trusted in zip(results, self._trusted)):
                return
        self.check_strictly(run, schedule)
        self._trusted = self._trusted or results

    def check_strictly(self, run: Run, schedule: Schedule) -> None:
        if schedule not in self._passed and (fault := self._job.subject.fault(run, schedule, self._job.device)):
            raise TilecError(fault)
        self._passed.add(schedule)

    def _results(self, run: Run) -> list[torch.Tensor]:
        program, arena = self._job.variant.program, Arena(self._job.device)
        changed = [at for at, parameter in enumerate(program.parameters) if parameter in written(program.body)]
        fresh = dict(zip(changed, _copies([self._arguments[at] for at in changed])))
        returned = run(*(fresh.get(at, each) for at, each in enumerate(self._arguments)), empty=arena.empty)
        if fault := arena.trespass():
            raise TilecError(fault)
        return [*as_tuple(returned), *fresh.values()]


def _agree(result: torch.Tensor, trusted: torch.Tensor, least: float) -> bool:
    """Whether they differ by no more than `verify` allows one result. A value that is not finite never agrees."""
    if not result.is_floating_point() or not result.numel():
        return torch.equal(result, trusted)
    least = max(least, LEAST_ERROR[result.dtype])
    if result.itemsize == 1:
        result, trusted = result.float(), trusted.float()
    difference = result - trusted
    for order, multiple in ((2, NORM_MULTIPLE), (torch.inf, WORST_MULTIPLE)):
        error, size = (float(torch.linalg.vector_norm(x, order, dtype=torch.float32)) for x in (difference, trusted))
        if not error <= multiple * least * size < torch.inf:
            return False
    return True


def _bench(job: Job) -> _Bench:
    if job.identity not in _benches:
        release()
        _benches[job.identity] = _Bench(job)
    return _benches[job.identity]


def _run(job: Job, schedule: Schedule) -> Run:
    key = (job.code, schedule)
    if key not in _runs:
        _runs[key] = compile_cache.load(job.place.backend, job.variant, schedule)
    return _runs[key]


def _copies(arguments: Sequence[Any]) -> list[Any]:
    """With the same strides and alignment, and sharing memory as the originals do."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor.new_empty(0).set_(storages[storage.data_ptr()], *layout)

    return [copied(each) if isinstance(each, torch.Tensor) else each for each in arguments]


def _uninitialised(spec: TensorSpec | float, device: torch.device) -> Any:
    if not isinstance(spec, TensorSpec):
        return spec
    buffer = torch.empty(spec.shift + spec.extent, dtype=spec.dtype, device=device)
    return buffer.as_strided(spec.shape, spec.strides, spec.shift)


@contextmanager
def _launching_nothing() -> Iterator[None]:
    """Triton compiles at a launch, for what it finds in the arguments. A "warmup" launch stops there."""
    from triton.runtime.jit import JITFunction

    original = JITFunction.run
    JITFunction.run = lambda *arguments, warmup, **keywords: original(*arguments, warmup=True, **keywords)
    try:
        yield
    finally:
        JITFunction.run = original
