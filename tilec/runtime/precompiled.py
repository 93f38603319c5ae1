"""The schedules that `tilec.precompile` has compiled. A call between their sizes takes the nearest at once."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

from tilec.runtime.stored import loop_sizes
from tilec.schedule import Schedule
from tilec.variant import Variant

Sizes = tuple[int, ...]

_tables: dict[Hashable, dict[Sizes, Schedule]] = {}
_forced: list[tuple[bool, list[bool]]] = []  # what `either` is to answer, and what it has been asked


def either(choice: bool) -> bool:
    """Marks a choice between two kernels that a sample's neighbours may make otherwise, so that both are compiled."""
    if not _forced:
        return choice
    answer, asked = _forced[-1]
    asked.append(choice)
    return answer


@contextmanager
def choosing(answer: bool) -> Iterator[list[bool]]:
    """Gives what `either` was asked inside."""
    _forced.append((answer, []))
    try:
        yield _forced[-1][1]
    finally:
        _forced.pop()


def family(backend: str, variant: Variant, pinned: Schedule | str | None) -> Hashable:
    """Equal for calls that can run each other's code."""
    return (backend, variant.program, frozenset(variant.storage.items()), variant.target, variant.wide, pinned)


def bounding(variant: Variant, sizes: Mapping[str, int]) -> Sizes:
    return tuple(sizes[name] for name in sorted(loop_sizes(variant.program)))


def record(key: Hashable, sizes: Sizes, schedule: Schedule) -> None:
    _tables[key] = _tables.get(key, {}) | {sizes: schedule}  # a new table, since another thread may be reading


def nearest(backend: str, variant: Variant, pinned: Schedule | str | None, sizes: Mapping[str, int]) -> Schedule | None:
    """None for a call that is well outside the sizes that were compiled, which deserves a schedule of its own."""
    table = _tables.get(family(backend, variant, pinned)) if _tables else None
    if not table:
        return None
    own = bounding(variant, sizes)
    if not all(min(known) <= 2 * size and size <= 2 * max(known) for size, known in zip(own, zip(*table))):
        return None
    return table[min(table, key=lambda known: _distance(own, known))]


def _distance(own: Sizes, known: Sizes) -> tuple[int, float]:
    """A schedule for a larger size comes first, since one for a smaller size may need another wave."""
    ratios = [math.log((1 + abs(other)) / (1 + abs(size))) for size, other in zip(own, known)]
    return sum(ratio < 0 for ratio in ratios), sum(map(abs, ratios))
