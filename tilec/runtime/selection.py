"""What the caller has asked for in place of the automatic choices. Each thread and task has its own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tilec.errors import BackendError, ScheduleError
from tilec.schedule import Schedule

BACKENDS = ("cutedsl", "triton", "interpreter", "simulator")
VARIABLE = "TILEC_BACKEND"

chosen_backend: ContextVar[str | None] = ContextVar("tilec_backend", default=None)
chosen_schedule: ContextVar[Schedule | str | None] = ContextVar("tilec_schedule", default=None)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the kernels called inside on this backend, which raises if it cannot."""
    import torch  # here, so that `tilec --help` does not wait for it

    token = chosen_backend.set(known_backend(name))
    try:
        with torch.autograd.set_multithreading_enabled(False):  # autograd's own threads would not see the choice
            yield
    finally:
        chosen_backend.reset(token)


@contextmanager
def use_schedule(schedule: Schedule | str | None) -> Iterator[None]:
    """Pins a schedule, such as `"m=128 stages=4"`, for the kernels called inside. What it leaves out is chosen."""
    token = chosen_schedule.set(known_schedule(schedule))
    try:
        yield
    finally:
        chosen_schedule.reset(token)


def named_backend() -> str | None:
    name = chosen_backend.get() or os.environ.get(VARIABLE)
    return known_backend(name) if name else None


def known_backend(name: str) -> str:
    if name not in BACKENDS:
        raise BackendError(f"there is no backend {name!r}", hint=f"the backends are {', '.join(BACKENDS)}")
    return name


def known_schedule(schedule: Schedule | str | None) -> Schedule | str | None:
    if not isinstance(schedule, Schedule | str | None):
        raise ScheduleError(f"a schedule is a tilec.Schedule or text such as 'm=128 stages=4', not {schedule!r}")
    return schedule
