"""What it costs to start using a kernel: with an empty cache, with a full one, and as the batch changes."""

from __future__ import annotations

import importlib
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tilec.errors import TilecError
from tilec.harness.bench import Case, Startup
from tilec.harness.workers import Failure, Workers
from tilec.runtime import compile_cache, use_backend
from tilec.runtime.arguments import Call
from tilec.runtime.devices import backend_module, default_device, target_of
from tilec.runtime.guards import Run
from tilec.runtime.kernel import substituting
from tilec.runtime.launchers import plan
from tilec.runtime.operators import allocate_results

BATCHES = range(1, 513)
_TOOLS = {"cutedsl": ("cutlass.cute", "cutlass.runtime", "tvm_ffi"), "triton": ("triton",)}


@dataclass(frozen=True)
class Sweep:
    name: str
    case: Callable[[int], Case]  # at a batch size
    batch: int  # of the first call


def measure(sweeps: Sequence[Sweep], backend: str, processes: int | None, limit: float) -> tuple[Startup, ...]:
    """Cold calls are made side by side in new processes. One more process then makes each call again."""
    with tempfile.TemporaryDirectory(prefix="tilec-") as folder:
        calls = [partial(_first_call, each, backend, folder) for each in sweeps]
        with Workers(processes, limit) as workers:
            cold = _in_order(workers, calls)
            variants = _in_order(workers, [partial(_variants, each, backend) for each in sweeps])
        with Workers(min(workers.jobs, 1), limit) as workers:
            warm = _in_order(workers, calls)
    return tuple(
        Startup(sweep.name, backend, first, passes, again, count)
        for sweep, (first, passes), (again, _), count in zip(sweeps, cold, warm, variants)
    )


def _in_order(workers: Workers, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    outcomes = dict(workers.each(tasks))
    for outcome in outcomes.values():
        if isinstance(outcome, Failure):
            raise TilecError(f"cannot measure a start: {outcome.trace or outcome.reason}")
    return [outcomes[position] for position in range(len(tasks))]


def _first_call(sweep: Sweep, backend: str, folder: str) -> tuple[float, float]:
    """The seconds of the whole call, and of tilec's own passes within it. Imports are not counted."""
    os.environ.update(TILEC_CACHE_DIR=folder, TRITON_CACHE_DIR=folder)
    backend_module(backend)
    for name in _TOOLS[backend]:
        importlib.import_module(name)
    case, device, passes = sweep.case(sweep.batch), default_device(), []
    thunk = case.ours(case.make(device))

    def time_passes(call: Call) -> None:
        start = time.perf_counter()
        compile_cache.source(backend, *plan(call, backend, target_of(device)))
        passes.append(time.perf_counter() - start)

    with use_backend(backend), substituting(time_passes):
        start = time.perf_counter()
        thunk()
        return time.perf_counter() - start, sum(passes)


def _variants(sweep: Sweep, backend: str) -> int:
    compiled = set()

    def record(call: Call) -> Run:
        variant, schedule = plan(call, backend, target_of(default_device()))
        compiled.add((compile_cache.fingerprint(variant), schedule))
        return lambda *arguments: allocate_results(call.program, arguments)

    with substituting(record):
        for case in map(sweep.case, BATCHES):
            case.ours(case.make(torch.device("meta")))()
    return len(compiled)
