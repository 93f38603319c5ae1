"""From a checked call to the function that runs it: the variant, the schedule and the loaded code."""

from __future__ import annotations

import difflib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tilec.cache import once
from tilec.errors import BackendError, ScheduleError
from tilec.interpreter import check_host, interpret
from tilec.ir import Grid, Program
from tilec.passes import tilings
from tilec.runtime import compile_cache, precompiled, stored
from tilec.runtime.arguments import Call
from tilec.runtime.devices import target_of, why_unavailable
from tilec.runtime.tensors import empty_on_gpu
from tilec.schedule import Schedule, format_schedule, parse_schedule
from tilec.variant import Target, Variant, describe

INTERPRETER_TILE = 128

log = logging.getLogger("tilec")

Interceptor = Callable[[Call, str, Schedule | str | None], Callable[..., Any]]

_interceptors: list[Interceptor] = []
_loaded: dict[object, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Launcher:
    run: Callable[..., Any]  # `run(*call.arguments, empty=torch.empty)`
    schedule: Schedule


def launcher(call: Call, backend: str, pinned: Schedule | str | None = None) -> Launcher:
    """Compiles if need be. A pinned schedule comes first, then a stored one, then the cost model's."""
    if reason := why_unavailable(backend, call.device):
        raise BackendError(f"the {backend} backend cannot run {call.definition.name}: {reason}")
    if _interceptors:
        return Launcher(_interceptors[-1](call, backend, pinned), Schedule())
    if backend == "interpreter":
        return _interpreted(call, read_schedule(call.program, pinned))
    with on_device(call.device):
        variant, schedule = plan(call, backend, target_of(call.device), pinned, assembles=call.device.type == "cuda")
        log.debug("%s on %s: %s", call.definition.name, backend, format_schedule(schedule))
        key = (backend, call.device, call.program, frozenset(variant.storage.items()), variant.wide, schedule)
        run = once(_loaded, key, lambda: compile_cache.load(backend, variant, schedule))
    if call.device.type == "cuda":
        run = partial(run, empty=empty_on_gpu)
        run = _switching_to(call.device, run) if torch.cuda.device_count() > 1 else run
    return Launcher(run, schedule)


def plan(
    call: Call, backend: str, target: Target, pinned: Schedule | str | None = None, *, assembles: bool = False
) -> tuple[Variant, Schedule]:
    """What a backend is to compile for this call. It needs no device. Code for a GPU `assembles`, to avoid spills."""
    variant = describe(call.program, call.arguments, target)
    schedule = precompiled.nearest(backend, variant, pinned, call.sizes)
    if schedule is None:
        sizes, schedule, is_complete = starting_point(call, backend, variant, pinned)
        if not is_complete:
            schedule = compile_cache.choose_schedule(backend, variant, sizes, schedule, assembles=assembles)
    check_host(call.program, call.arguments, schedule.tiles)
    return variant, schedule


def starting_point(
    call: Call, backend: str, variant: Variant, pinned: Schedule | str | None
) -> tuple[Mapping[str, int], Schedule, bool]:
    """The sizes to choose a schedule for, what is given of it, and whether that is a whole stored schedule."""
    schedule = None if pinned else _stored_schedule(call, backend, variant)
    sizes = call.sizes
    if schedule is None and not pinned:
        sizes = compile_cache.serving_sizes(backend, variant, sizes, stored.neighbours(call, backend, variant))
        if stored.lookup(call, backend, variant) is None:
            schedule = _stored_schedule(replace(call, sizes=sizes), backend, variant)
    return (sizes, read_schedule(call.program, pinned), False) if schedule is None else (sizes, schedule, True)


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Inside, a call that would be compiled runs what `interceptor(call, backend, pinned)` gives."""
    _interceptors.append(interceptor)
    try:
        yield
    finally:
        _interceptors.pop()


def read_schedule(program: Program, pinned: Schedule | str | None) -> Schedule:
    """A pinned schedule, parsed if it is text, and checked against the program's loops."""
    grids = sum(isinstance(op, Grid) for op in program.body)
    schedule = parse_schedule(pinned, grids) if isinstance(pinned, str) else pinned or Schedule()
    loops = [tiling.name for tiling in tilings(program)]
    for name, size in schedule.tiles.items():
        if name not in loops:
            close = difflib.get_close_matches(name, [*loops, *vars(schedule.grid(0))], n=1)
            hint = f"did you mean `{close[0]}`?" if close else f"its loops are {', '.join(loops) or 'none'}"
            raise ScheduleError(f"the schedule names `{name}`, but {program.name} has no such loop", hint=hint)
        if not isinstance(size, int) or size < 1:
            raise ScheduleError(f"the tile size of `{name}` must be a positive integer, not {size!r}")
    return schedule


def interpreter_tiles(program: Program, pinned: Mapping[str, int]) -> dict[str, int]:
    return {each.name: each.fixed or pinned.get(each.name, INTERPRETER_TILE) for each in tilings(program)}


def on_device(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _interpreted(call: Call, pinned: Schedule) -> Launcher:
    program, tiles = call.program, interpreter_tiles(call.program, pinned.tiles)
    check_host(program, call.arguments, tiles)

    def run(*arguments: Any, empty: Callable[..., torch.Tensor] = torch.empty) -> Any:
        return interpret(program, arguments, tiles, empty=empty)

    return Launcher(run, Schedule(tiles))


def _stored_schedule(call: Call, backend: str, variant: Variant) -> Schedule | None:
    text = stored.lookup(call, backend, variant)
    if text is None:
        return None
    try:
        schedule = compile_cache.choose_schedule(backend, variant, call.sizes, read_schedule(call.program, text))
    except ScheduleError as error:
        warnings.warn(f"ignoring a stored schedule of {call.definition.name}: {error.message}", stacklevel=1)
        return None
    return schedule


def _switching_to(device: torch.device, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, with `device` made the current one while it launches."""
    index = device.index

    def switched(*arguments: Any, **keywords: Any) -> Any:
        if torch.cuda.current_device() == index:
            return run(*arguments, **keywords)
        with torch.cuda.device(index):
            return run(*arguments, **keywords)

    return switched
