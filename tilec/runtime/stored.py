"""Tuned schedules on disk: one readable file for each kernel and architecture, one line for each shape class."""

from __future__ import annotations

import json
import math
import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from filelock import FileLock

from tilec.cache import cache_root, digest, replacing
from tilec.ir import Load, Map, Program, Range, Value
from tilec.ir.walk import definitions, ranges, walk
from tilec.runtime.arguments import Call, constant_name
from tilec.schedule import Schedule, format_schedule
from tilec.variant import Variant

FORMAT = 1

Schedules = dict[str, dict[str, str]]  # by backend, then by shape class

_LARGEST_WORK_RATIO = (
    1.1  # a schedule also serves smaller sizes, if it was tuned for at most this many times their work
)
_SIZE_OFFSET = 16  # added to sizes before they are compared, because all sizes below a tile's cost about the same
_BOUND = re.compile(r"<=(\d+)")
_SEPARATOR = " | "  # between a class's sizes, its tensors and its constants


@dataclass(frozen=True)
class Place:
    """Where the schedule of a call is kept."""

    source: Path
    kernel: str
    arch: str
    backend: str
    shape_class: str

    @staticmethod
    def of(call: Call, backend: str, variant: Variant) -> Place:
        source = Path(call.definition.location.file).absolute()
        return Place(source, call.definition.name, variant.target.arch, backend, _shape_class(call, variant))

    @property
    def files(self) -> tuple[Path, Path]:
        """The one in the user's cache folder, and the one beside the kernel's source."""
        name = f"{self.source.stem}.{self.kernel}.{self.arch}.json"
        folder = self.source.parent
        return cache_root() / "schedules" / digest([str(folder)]) / name, folder / "schedules" / name


def lookup(call: Call, backend: str, variant: Variant) -> str | None:
    """The schedule of the call's shape class, or else of the nearest that is a little larger.

    An entry that names no constants serves any, unless one that names the call's does.
    """
    place = Place.of(call, backend, variant)
    table = _table(place)
    ratios = {name: _work_ratio(place.shape_class, name) for name in table}
    serving = [name for name in table if ratios[name] <= _LARGEST_WORK_RATIO]
    return table[min(serving, key=lambda name: (not _parts(name)[1], ratios[name]))] if serving else None


def neighbours(call: Call, backend: str, variant: Variant) -> dict[str, dict[int, str]]:
    """By dimension and its value, the stored schedules of the calls that differ from this one in that alone."""
    found: dict[str, dict[int, str]] = {}
    for shape_class in _table(Place.of(call, backend, variant)):
        for name, bound in re.findall(r"(\S+)<=(\d+)", _parts(shape_class)[0]):
            other = replace(call, sizes={**call.sizes, name: int(bound)})
            if _work_ratio(_shape_class(other, variant), shape_class) <= _LARGEST_WORK_RATIO:
                found.setdefault(name, {})[int(bound)] = lookup(other, backend, variant) or ""
    return found


def _table(place: Place) -> dict[str, str]:
    private, beside = (_read(path).get(place.backend, {}) for path in place.files)
    return beside | private


def store(place: Place, schedule: Schedule, folder: Path | None = None) -> Path:
    """Writes beside the kernel's source, or to the user's cache folder if that is read-only.

    A file in another `folder` starts as a copy of the one beside the source, so that it can replace it.
    """
    private, beside = place.files
    home = beside.parent if beside.parent.exists() else beside.parent.parent
    writable = place.source.is_file() and os.access(home, os.W_OK)
    if folder:
        path = folder / beside.name
    elif writable and not private.exists():  # the private file takes precedence, so it would hide this entry
        path = beside
    else:
        path = private
    private.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(private.with_suffix(".lock")):
        _read.cache_clear()
        schedules = _read(beside if folder and not path.exists() else path)
        schedules.setdefault(place.backend, {})[place.shape_class] = format_schedule(schedule)
        content = {"format": FORMAT, "kernel": place.kernel, "arch": place.arch, "schedules": schedules}
        with replacing(path) as draft:
            draft.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        _read.cache_clear()
    return path


@lru_cache(maxsize=256)
def loop_sizes(program: Program) -> frozenset[str]:
    """The dimensions and integer parameters that bound any of the program's loops, and are not taken whole."""
    every = (each for op in walk(program.body) for each in ranges(op))
    return frozenset(bounding_sizes(program, every) - dict(program.whole).keys())


def bounding_sizes(program: Program, loops: Iterable[Range]) -> set[str]:
    """The dimensions and integer parameters from which the bounds of these loops are computed."""
    seen = _bound_inputs(program, loops)
    inputs = (*program.parameters, *(each.value for each in program.dimensions))
    return {value.name for value in inputs if isinstance(value, Value) and value in seen and value.dtype.kind == "int"}


def bounding_tensors(program: Program, loops: Iterable[Range]) -> set[str]:
    """The tensors from which the bounds of these loops are loaded."""
    seen = _bound_inputs(program, loops)
    return {op.tensor.name for op in walk(program.body) if isinstance(op, Load) and op.result in seen}


def _bound_inputs(program: Program, loops: Iterable[Range]) -> set[Value]:
    """The bounds of these loops, and every scalar from which they are computed."""
    made = definitions(program.body)
    pending = [bound for each in loops for bound in (each.start, each.stop)]
    seen: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            op = made.get(value)
            pending += op.operands if isinstance(op, Map) else ()
    return seen


def rounded_up(size: int) -> int:
    """To a power of two up to 64, then in eight steps to each doubling, since waves of tiles are sensitive to size."""
    power_of_two = 1 << (size - 1).bit_length()
    step = power_of_two if size <= 64 else power_of_two // 16
    return -(-size // step) * step


def _shape_class(call: Call, variant: Variant) -> str:
    """The calls that share a schedule, such as `K<=4096 M<=16 N<=5632 | a:16@1 b:16@0`.

    First come the sizes that bound loops. Then each tensor has the bits of an element and its unit-stride axis,
    followed by `u` if it is unaligned and `b` if it is broadcast. Last come the `tc.Const` arguments, if there are any.
    """
    sizes = [f"{name}<={rounded_up(max(call.sizes[name], 0))}" for name in sorted(loop_sizes(call.program))]
    sizes += [f"{name}={size}" for name, size in sorted(call.program.whole)]
    tensors = []
    for name, tensor in call.tensors.items():
        storage = variant.storage[name]
        unaligned = "" if storage.aligned else "u"
        broadcast = "b" if storage.broadcast else ""
        tensors.append(f"{name}:{8 * tensor.element_size()}@{storage.unit_dim}{unaligned}{broadcast}")
    names = (each.name for each in call.definition.parameters if each.kind == "const")
    constants = [f"{name}={constant_name(call.named[name])}" for name in names]
    return _SEPARATOR.join(map(" ".join, (sizes, tensors, constants) if constants else (sizes, tensors)))


def _parts(shape_class: str) -> tuple[str, str]:
    """Its sizes and tensors, and its constants, which may hold any text."""
    parts = shape_class.split(_SEPARATOR, 2)
    return _SEPARATOR.join(parts[:2]), "".join(parts[2:])


def _work_ratio(wanted: str, stored: str) -> float:
    """How many times more work the stored class has: 1 for the same class, and infinite for one that cannot serve."""
    (our_shape, our_constants), (their_shape, their_constants) = _parts(wanted), _parts(stored)
    ours, theirs = _BOUND.split(our_shape), _BOUND.split(their_shape)
    # The bounds are at the odd positions, and all else must match.
    if ours[::2] != theirs[::2] or their_constants not in ("", our_constants):
        return math.inf
    ratios = [(int(their) + _SIZE_OFFSET) / (int(our) + _SIZE_OFFSET) for our, their in zip(ours[1::2], theirs[1::2])]
    return math.prod(ratios) if min(ratios, default=1) >= 1 else math.inf


@cache
def _read(path: Path) -> Schedules:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["format"] != FORMAT:
            raise ValueError(f"it has format {content['format']}, and this tilec reads format {FORMAT}")
        return {name: {key: str(text) for key, text in table.items()} for name, table in content["schedules"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        warnings.warn(f"ignoring the stored schedules in {path}: {error!r}", stacklevel=1)
        return {}
