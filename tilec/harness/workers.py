"""Runs tasks in child processes, so that a hang or a CUDA fault costs one task and not the whole run.

The children start from this module and not from the caller's script, which therefore needs no
`__main__` guard. A task is anything that can be pickled and called, such as a `functools.partial`.
The part of a task that computes a reference is timed apart, so that a slow one is not taken for a hang.
"""

from __future__ import annotations

import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from threading import Lock, Thread
from typing import Any, Self, TypeVar

import torch

from tilec.errors import TilecError

Result = TypeVar("Result")

_START_SECONDS = 300
_MOST_JOBS = 16  # each holds a CUDA context of its own
_SPARE_BYTES = 2**30  # of GPU memory that a child may keep between tasks


@dataclass(frozen=True)
class Failure:
    """A task that raised, crashed or ran out of time."""

    reason: str
    trace: str = ""
    timed_out: bool = field(default=False, compare=False)
    slow_reference: bool = False  # time ran out in the reference, which says nothing about the code under test

    @staticmethod
    def of(error: Exception) -> Failure:
        if isinstance(error, TilecError):
            return Failure(str(error))
        return Failure(f"{type(error).__name__}: {error}".strip(), "".join(traceback.format_exception(error)))


@dataclass(frozen=True)
class _Phase:
    """A child's message that its task enters or leaves the reference. Either restarts the clock."""

    reference: bool


_parent: Connection | None = None  # set in a child


@contextmanager
def computing_reference() -> Iterator[None]:
    """In a child, the block has a time limit of its own, and passing that is blamed on the reference."""
    if _parent:
        _parent.send(_Phase(reference=True))
    try:
        yield
    finally:
        if _parent:
            _parent.send(_Phase(reference=False))


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_JOBS)


class Workers:
    """Up to `jobs` children, started when they are needed. With `jobs=0`, tasks run in this process, with no limit."""

    def __init__(self, jobs: int | None, seconds: float, environment: Mapping[str, str] | None = None) -> None:
        self.jobs, self.seconds = default_jobs() if jobs is None else jobs, seconds
        self._children = [_Child({"OMP_NUM_THREADS": "1", **(environment or {})}) for _ in range(self.jobs)]
        self._idle: queue.LifoQueue[_Child] = queue.LifoQueue()  # last in, so that `run` keeps to one warm child
        for child in self._children:
            self._idle.put(child)

    def run(self, task: Callable[[], Result]) -> Result | Failure:
        if not self.jobs:
            return _attempt(task)
        child = self._idle.get()
        try:
            return child.run(task, self.seconds)  # type: ignore[no-any-return]
        finally:
            self._idle.put(child)

    def each(
        self, tasks: Iterable[Callable[[], Result]], groups: Sequence[Hashable] | None = None
    ) -> Iterator[tuple[int, Result | Failure]]:
        """Each task's position and result, as they finish.

        Tasks of one group share work that a child keeps, so they go to one child unless another would be idle.
        """
        listed = list(tasks)
        backlog = _Backlog(range(len(listed)) if groups is None else groups)
        if not self.jobs:
            yield from ((position, _attempt(listed[position])) for position in backlog.take())
            return
        finished: queue.SimpleQueue[tuple[int, Result | Failure] | BaseException] = queue.SimpleQueue()

        def work() -> None:
            child = self._idle.get()
            try:
                for position in backlog.take():
                    finished.put((position, child.run(listed[position], self.seconds)))
            except BaseException as error:
                finished.put(error)
            finally:
                self._idle.put(child)

        threads = [Thread(target=work) for _ in range(min(self.jobs, len(listed)))]
        for thread in threads:
            thread.start()
        try:
            for _ in listed:
                if isinstance(item := finished.get(), BaseException):
                    raise item
                yield item
        finally:
            backlog.clear()
        for thread in threads:
            thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.closed = True
            child.kill()
        for child in self._children:
            child.stop()


class _Backlog:
    """The positions of the tasks that have not begun, by group."""

    def __init__(self, groups: Sequence[Hashable]) -> None:
        by_group: dict[Hashable, deque[int]] = {}
        for position, group in enumerate(groups):
            by_group.setdefault(group, deque()).append(position)
        self._groups, self._lock = list(by_group.values()), Lock()
        self._untouched = iter(self._groups)

    def take(self) -> Iterator[int]:
        """One child's tasks: the rest of its group, then a group that none has begun, and last the longest rest."""
        group: deque[int] = deque()
        while True:
            with self._lock:
                group = group or next(self._untouched, group) or max(self._groups, key=len, default=group)
                if not group:
                    return
                position = group.popleft()
            yield position

    def clear(self) -> None:
        with self._lock:
            for group in self._groups:
                group.clear()


class _Child:
    def __init__(self, defaults: Mapping[str, str]) -> None:
        self._defaults = defaults  # of environment variables
        self._process: subprocess.Popen[bytes] | None = None
        self.closed = False

    def run(self, task: Callable[[], Any], seconds: float) -> Any:
        if self.closed:
            return Failure("the run was ended")
        message, in_reference = pickle.dumps(task), False
        try:
            if self._process is None:
                self._start()
            self._pipe.send_bytes(message)
            while isinstance(reply := self._receive(seconds), _Phase):
                in_reference = reply.reference
            result, healthy = reply
        except TimeoutError:
            self.stop()
            if in_reference:
                reason = f"the reference, not the backend, took more than {seconds:g} s"
                return Failure(f"{reason}; raise --timeout, or use smaller sizes", timed_out=True, slow_reference=True)
            return Failure(f"it did not finish in {seconds:g} s", timed_out=True)
        except (EOFError, OSError):
            status = self.stop()
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            return Failure(f"its process died ({cause})" + (" while computing the reference" if in_reference else ""))
        if not healthy:
            self.stop()
        return result

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def stop(self) -> int:
        self.kill()
        process, self._process = self._process, None
        return process.wait() if process else 0

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        paths = [str(Path(__file__).parents[2]), *map(os.path.abspath, sys.path)]
        environment = {**self._defaults, **os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
        with theirs:  # what a task prints goes to standard error, and leaves the report alone
            self._process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=2
            )
        self._receive(_START_SECONDS)

    def _receive(self, seconds: float) -> Any:
        if not self._pipe.poll(None if seconds == math.inf else seconds):
            raise TimeoutError
        return self._pipe.recv()


def serve(descriptor: int) -> None:
    """A child's main loop: it runs each task that it is sent, until the parent closes the pipe."""
    global _parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    pipe = _parent = Connection(descriptor)
    pipe.send("ready")
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        result = _attempt(lambda: pickle.loads(message)())  # noqa: B023
        healthy = not isinstance(_attempt(_release_gpu), Failure)
        pipe.send((result, healthy))


def _attempt(task: Callable[[], Result]) -> Result | Failure:
    try:
        return task()
    except Exception as error:
        return Failure.of(error)


def _release_gpu() -> None:
    """Gives memory back to the other children. It raises if a fault has spoilt the CUDA context."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _SPARE_BYTES:
            torch.cuda.empty_cache()
