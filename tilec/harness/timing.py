"""Timing on a GPU: CUDA-graph replays, interleaved so that clock and power drift fall on all contenders alike."""

from __future__ import annotations

import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache, partial

import torch

Thunk = Callable[[], object]

_MOST_SETS = 256
_REPLAY_MICROSECONDS = 400  # long enough to hide the launch of the graph itself
_LEAST_ROUNDS = 5
_MOST_ROUNDS = 1000
_SPACER_ELEMENTS = 1024
_BURST = 100  # eager calls in one timing of the host
_WAITED_BURST = 4  # the same, where the timing waits for the GPU


@dataclass(frozen=True)
class Roofline:
    """The best rates that were measured on this card."""

    device: str
    bytes_per_second: float
    flops: float

    def floor(self, moved: int, operations: int) -> float:
        """The least time, in microseconds, that so many bytes and operations can take."""
        return 1e6 * max(moved / self.bytes_per_second, operations / self.flops)


class Replay:
    """A graph that calls the thunks in order. Each has buffers of its own, so none finds its data in the L2."""

    def __init__(self, thunks: Sequence[Thunk]) -> None:
        self._thunks = thunks  # the graph reads their tensors
        for thunk in thunks:  # a first call may set things up, which it cannot do in a capture
            thunk()
        self._capture(1)
        once = min(_elapsed([self.run(), self.run()]))
        repeats = math.ceil(_REPLAY_MICROSECONDS / max(once, 1.0))
        if repeats > 1:
            self._capture(repeats)

    def run(self) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self._graph.replay()
        stop.record()
        return start, stop

    def _capture(self, repeats: int) -> None:
        self._graph, self.calls = torch.cuda.CUDAGraph(), repeats * len(self._thunks)
        # `torch.cuda.graph` would collect garbage and empty the allocator's cache, which takes far longer.
        torch.cuda.synchronize()
        with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
            self._thunks[0]()  # libraries set up a workspace for each stream, which they cannot do in a capture
            torch.cuda.synchronize()
            self._graph.capture_begin(capture_error_mode="relaxed")
            try:
                for _ in range(repeats):
                    outputs = [thunk() for thunk in self._thunks]  # held, so each thunk gets its own outputs
                    del outputs
            finally:
                self._graph.capture_end()


class Burst:
    """Eager calls, too few to fill the launch queue, with the backend and schedule that are selected now."""

    def __init__(self, thunk: Thunk, waits: bool) -> None:
        self._thunk, self._waits, self._context = thunk, waits, copy_context()

    def run(self) -> float:
        """The microseconds of one call: until it returns, or if it `waits`, until the GPU has finished."""
        calls = _WAITED_BURST if self._waits else _BURST
        torch.cuda.synchronize()
        seconds, returned = self._context.run(timeit.timeit, self._thunk, number=calls), time.perf_counter()
        if self._waits:
            torch.cuda.synchronize()
            seconds += time.perf_counter() - returned
        return seconds * 1e6 / calls


def sets_past_cache(tensors: Iterable[object]) -> int:
    """How many copies of these inputs it takes to fill the L2 three times."""
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors if torch.is_tensor(each)}
    size = max(sum(storage.nbytes() for storage in storages.values()), 1)
    return min(math.ceil(3 * torch.cuda.get_device_properties().L2_cache_size / size), _MOST_SETS)


def device_microseconds(replays: Sequence[Replay], seconds: float, least_rounds: int = _LEAST_ROUNDS) -> list[float]:
    """The median time of one call in each replay, after about `seconds` in all."""
    one_round = sum(_elapsed([replay.run() for replay in replays]))
    affordable = int(seconds * 1e6 / max(one_round, 1.0))
    rounds = max(least_rounds, min(affordable, _MOST_ROUNDS))
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in replays]
    for round_number in range(rounds):
        for position in _order(len(replays), round_number):
            events[position].append(replays[position].run())
    return [statistics.median(_elapsed(pairs)) / replay.calls for replay, pairs in zip(replays, events)]


def followed_by(spacer: Thunk, thunk: Thunk) -> Thunk:
    def both() -> object:
        outputs = thunk()
        spacer()
        return outputs

    return both


def spacer(device: torch.device) -> Thunk:
    """A small torch kernel. Like most of a model's kernels, it starts only when the one before it has ended."""
    return partial(torch.zeros(_SPACER_ELEMENTS, device=device).add_, 1)


def host_microseconds(bursts: Sequence[Burst], seconds: float) -> list[float]:
    """The median time of one eager call in each burst."""
    samples: list[list[float]] = [[] for _ in bursts]
    deadline, round_number = time.perf_counter() + seconds, 0
    while round_number < _LEAST_ROUNDS or time.perf_counter() < deadline:
        for position in _order(len(bursts), round_number):
            samples[position].append(bursts[position].run())
        round_number += 1
    return [statistics.median(each) for each in samples]


def measure_roofline() -> Roofline:
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    thunks: list[Thunk] = [source.sum, lambda: torch.neg(source, out=target), lambda: a @ b.T]
    read, copy, product = device_microseconds([Replay([thunk]) for thunk in thunks], 0.1)
    bandwidth = 1e6 * max(source.nbytes / read, 2 * source.nbytes / copy)
    return Roofline(torch.cuda.get_device_name(), bandwidth, 1e6 * 2 * len(a) ** 3 / product)


def _order(count: int, round_number: int) -> list[int]:
    """Every other round runs backwards, so that no contender always follows the same one."""
    order = [(position + round_number // 2) % count for position in range(count)]
    return order[::-1] if round_number % 2 else order


def _elapsed(pairs: Sequence[tuple[torch.cuda.Event, torch.cuda.Event]]) -> list[float]:
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(stop) for start, stop in pairs]


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
