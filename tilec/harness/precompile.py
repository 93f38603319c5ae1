"""Compiles ahead, in child processes, all that a function will need over ranges of sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tilec.errors import ArgumentError, BackendError
from tilec.harness.terminal import progress
from tilec.harness.workers import Failure, Workers
from tilec.runtime import compile_cache, launchers, precompiled
from tilec.runtime.arguments import Call
from tilec.runtime.devices import backend_module, target_of
from tilec.runtime.kernel import substituting
from tilec.runtime.operators import allocate_results
from tilec.schedule import Schedule
from tilec.variant import Variant, describe


@dataclass(frozen=True)
class _Task:
    backend: str
    variant: Variant
    sizes: Mapping[str, int]
    given: Schedule  # pinned or stored
    for_gpu: bool


def precompile(function: Callable[..., Any], /, *, jobs: int | None = None, **sizes: Iterable[int]) -> int:
    """Compiles the kernels that `function(**sizes)` calls, for every combination. Returns how many modules that is.

    A `range` is sampled, and a call between two samples then runs the nearest one's code. Any other iterable is taken
    as it is. `function` runs, but its kernels do not: they return zeros and write nothing. `jobs` child processes
    compile, by default one for each core.
    """
    tasks = _collect(function, {name: _samples(name, values) for name, values in sizes.items()})
    keys, modules = list(tasks), set()
    with progress("compiling") as show, Workers(jobs, math.inf) as workers:
        for done, (index, schedule) in enumerate(workers.each(partial(_compile, tasks[key]) for key in keys), 1):
            family, own_sizes = keys[index]
            if isinstance(schedule, Failure):
                name = tasks[keys[index]].variant.program.name
                raise BackendError(f"cannot compile {name} ahead: {schedule.reason}")
            precompiled.record(family, own_sizes, schedule)
            modules.add((family, schedule))
            show(done, len(keys))
    return len(modules)


def _samples(name: str, values: Iterable[int]) -> dict[int, bool]:
    """The values to call with, each with whether it gets a schedule of its own.

    A range gives its ends and two values to each doubling. The two values after each of those only show whether
    another alignment needs another variant.
    """
    if not isinstance(values, Iterable) or not (listed := values if isinstance(values, range) else list(values)):
        raise ArgumentError(f"{name} must be a range or a list with at least one value, not {values!r}")
    if not isinstance(listed, range):
        return dict.fromkeys(listed, True)
    ascending = listed if listed.step > 0 else listed[::-1]
    marks = (factor << shift for shift in range(ascending[-1].bit_length()) for factor in (1, 3))
    places = {0, len(ascending) - 1} | {len(range(ascending[0], mark, ascending.step)) for mark in marks}
    main = {ascending[place]: True for place in sorted(places) if place < len(ascending)}
    beside = [value for place in sorted(places) for value in ascending[place + 1 : place + 3] if value not in main]
    return main | dict.fromkeys(beside, False)


def _collect(
    function: Callable[..., Any], samples: Mapping[str, Mapping[int, bool]]
) -> dict[tuple[Hashable, precompiled.Sizes], _Task]:
    tasks: dict[tuple[Hashable, precompiled.Sizes], _Task] = {}
    main_families: set[Hashable] = set()
    is_main = True

    def note(call: Call, backend: str, pinned: Schedule | str | None) -> Callable[..., Any]:
        if backend != "interpreter":
            variant = describe(call.program, call.arguments, target_of(call.device))
            family = precompiled.family(backend, variant, pinned)
            key = (family, precompiled.bounding(variant, call.sizes))
            if key not in tasks and (is_main or family not in main_families):
                sizes, given, _ = launchers.starting_point(call, backend, variant, pinned)
                tasks[key] = _Task(backend, variant, dict(sizes), given, call.device.type == "cuda")
            if is_main:
                main_families.add(family)
        return lambda *arguments: tree_map_only(
            torch.Tensor, torch.Tensor.zero_, allocate_results(call.program, arguments)
        )

    points = itertools.product(*(values.items() for values in samples.values()))
    points_by_rank = sorted(points, key=lambda point: not all(own for _, own in point))
    with progress("tracing") as show, substituting(lambda _: None), launchers.intercepting(note):
        for done, point in enumerate(points_by_rank, 1):
            is_main = all(own for _, own in point)
            for answer in (False, True):
                with precompiled.choosing(answer) as asked:
                    function(**{name: value for name, (value, _) in zip(samples, point)})
                if not asked:
                    break
            show(done, len(points_by_rank))
    return tasks


def _compile(task: _Task) -> Schedule:
    """Leaves the module and its machine code in the disk cache."""
    schedule = compile_cache.choose_schedule(task.backend, task.variant, task.sizes, task.given, assembles=task.for_gpu)
    if task.for_gpu:
        compile_cache.source(task.backend, task.variant, schedule)
        backend_module(task.backend).binaries(task.variant, schedule)
    return schedule
