"""The compile cache: chosen schedules and emitted modules are kept on disk, so a new process runs no compiler pass.

Both are keyed by the whole checked program, in which helpers and constants are already inlined, and by the
text of tilec itself.
"""

from __future__ import annotations

import hashlib
import json
import pickle
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from tilec.cache import cached_file, compiler_digest, digest, find_file, once
from tilec.ir import Grid, Program
from tilec.runtime.devices import backend_module
from tilec.runtime.stored import loop_sizes, rounded_up
from tilec.schedule import Schedule, format_schedule, parse_schedule
from tilec.variant import Variant

_WORTH_KEEPING = 0.02  # seconds. A quicker choice is made again, so that every new size does not leave a file.
# Small sizes and multiples of a usual tile get a schedule of their own. Other sizes share that of a rounded size.
_EXACT_BELOW = 512
_EXACT_STEP = 128

_chosen: dict[object, str] = {}


def choose_schedule(
    backend: str, variant: Variant, sizes: Mapping[str, int], pinned: Schedule, *, assembles: bool = False
) -> Schedule:
    """The cost model's choice. Similar sizes share one, so that varying sequence lengths seldom cause a search.

    If it `assembles`, the choice is compiled, and gives way to another if it spills registers.
    """
    module = backend_module(backend)
    bounding = _bounding(variant, sizes)
    # A backend may compile a candidate to see whether it fits, so its choice depends on that compiler's version.
    tool = _tool_version(backend)
    key = ("schedule", backend, tool, fingerprint(variant), tuple(bounding.items()), format_schedule(pinned), assembles)

    def choose() -> str:
        schedule = module.choose_schedule(variant, {**sizes, **bounding}, pinned)
        if assembles and schedule != pinned:
            schedule = module.avoid_spills(variant, {**sizes, **bounding}, pinned, schedule)
        return format_schedule(schedule)

    grids = sum(isinstance(op, Grid) for op in variant.program.body)
    return parse_schedule(_remembered(key, ".schedule", choose), grids)


def serving_sizes(
    backend: str, variant: Variant, sizes: Mapping[str, int], stored: Mapping[str, Mapping[int, str]]
) -> Mapping[str, int]:
    """The sizes whose schedule a call is to use, if the backend lets many share one. `stored` has its neighbours'."""
    module = backend_module(backend)
    if not hasattr(module, "serving_sizes"):
        return sizes
    bounding, code = _bounding(variant, sizes), (backend, fingerprint(variant))
    key = ("sizes", *code, tuple(bounding.items()), json.dumps(stored, sort_keys=True))

    def remembered(band: tuple[object, ...], choose: Callable[[], str]) -> str:
        return _remembered(("band", *code, band), ".band", choose)

    def choose() -> str:
        serving = module.serving_sizes(variant, {**sizes, **bounding}, stored, remembered)
        return json.dumps({name: serving[name] for name in bounding})

    return {**sizes, **json.loads(_remembered(key, ".sizes", choose))}


def _bounding(variant: Variant, sizes: Mapping[str, int]) -> dict[str, int]:
    return {name: _representative(sizes[name]) for name in sorted(loop_sizes(variant.program))}


def _remembered(key: tuple[object, ...], suffix: str, choose: Callable[[], str]) -> str:
    """A choice's text, from memory or the disk if it was made before."""

    def read_or_choose() -> str:
        if path := find_file(key, suffix):
            return path.read_text(encoding="utf-8")
        start = time.process_time()
        text = choose()
        if time.process_time() - start > _WORTH_KEEPING:
            cached_file(key, suffix, lambda draft: draft.write_bytes(text.encode()))
        return text

    return once(_chosen, key, read_or_choose)


def source(backend: str, variant: Variant, schedule: Schedule) -> str:
    """The module that the backend emits for this variant and schedule."""

    def write(draft: Path) -> None:
        draft.write_bytes(backend_module(backend).emit(variant, schedule).encode())

    key = ("source", backend, _tool_version(backend), fingerprint(variant), format_schedule(schedule))
    return cached_file(key, ".source", write).read_bytes().decode()


def load(backend: str, variant: Variant, schedule: Schedule) -> Callable[..., Any]:
    """The function that launches the variant. A backend with `load_module` loads it from the cached source."""
    module = backend_module(backend)
    if hasattr(module, "load_module"):
        return module.load_module(source(backend, variant, schedule))  # type: ignore[no-any-return]
    return module.load(variant, schedule)


def fingerprint(variant: Variant) -> str:
    """Names a variant and the compiler, in the same way in every process."""
    parts = (_program_digest(variant.program), sorted(variant.storage.items()), variant.target, variant.wide)
    return digest((*parts, compiler_digest()))


def _tool_version(backend: str) -> str | None:
    module = backend_module(backend)
    return module.tool_version() if hasattr(module, "tool_version") else None


def _representative(size: int) -> int:
    return size if size < _EXACT_BELOW or size % _EXACT_STEP == 0 else rounded_up(size)


@lru_cache(maxsize=256)
def _program_digest(program: Program) -> str:
    return hashlib.sha256(pickle.dumps(program)).hexdigest()
