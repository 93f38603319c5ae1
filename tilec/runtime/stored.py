"""Tuned schedules on disk: one readable file for each kernel and architecture, one line for each shape class."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from filelock import FileLock

from tilec.cache import cache_root, digest, replacing
from tilec.ir import Map, Program, Range, Value
from tilec.ir.walk import definitions, ranges, walk
from tilec.language import Definition
from tilec.runtime.arguments import Call
from tilec.schedule import Schedule, format_schedule
from tilec.variant import Variant

FORMAT = 1

Schedules = dict[str, dict[str, str]]  # by backend, then by shape class


def lookup(call: Call, backend: str, variant: Variant) -> str | None:
    tables = [table for path in _paths(call.definition, variant.target.arch) if (table := _read(path).get(backend))]
    name = shape_class(call, variant) if tables else ""
    return next((table[name] for table in tables if name in table), None)


def store(call: Call, backend: str, variant: Variant, schedule: Schedule) -> Path:
    """Writes beside the kernel's source, or to the user's cache folder if that is read-only."""
    private, beside = _paths(call.definition, variant.target.arch)
    folder = beside.parent if beside.parent.exists() else beside.parent.parent
    writable = Path(call.definition.location.file).is_file() and os.access(folder, os.W_OK)
    path = beside if writable and not private.exists() else private
    private.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(private.with_suffix(".lock")):
        _read.cache_clear()
        schedules = _read(path)
        schedules.setdefault(backend, {})[shape_class(call, variant)] = format_schedule(schedule)
        content = {
            "format": FORMAT,
            "kernel": call.definition.name,
            "arch": variant.target.arch,
            "schedules": schedules,
        }
        with replacing(path) as draft:
            draft.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    return path


def shape_class(call: Call, variant: Variant) -> str:
    """Such as `K<=4096 M<=16 N<=5632 | a:16@1 b:16@0`: the sizes that bound loops, then bits and unit axes."""
    whole = dict(call.program.whole)
    bounding = bounding_sizes(call.program, (each for op in walk(call.program.body) for each in ranges(op)))
    sizes = [f"{name}<={_rounded_up(call.sizes[name])}" for name in sorted(bounding - whole.keys())]
    sizes += [f"{name}={size}" for name, size in sorted(whole.items())]
    tensors = []
    for name, tensor in call.tensors.items():
        storage = variant.storage[name]
        marks = "" if storage.aligned else "u", "b" if storage.broadcast else ""
        tensors.append(f"{name}:{8 * tensor.element_size()}@{storage.unit_dim}{''.join(marks)}")
    return f"{' '.join(sizes)} | {' '.join(tensors)}"


def bounding_sizes(program: Program, loops: Iterable[Range]) -> set[str]:
    """The dimensions and integer parameters from which the bounds of these loops are computed."""
    made = definitions(program.body)
    pending, seen = [bound for each in loops for bound in (each.start, each.stop)], set()
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            op = made.get(value)
            pending += op.operands if isinstance(op, Map) else ()
    inputs = (*program.parameters, *(each.value for each in program.dimensions))
    return {value.name for value in inputs if isinstance(value, Value) and value in seen and value.dtype.kind == "int"}


def _rounded_up(size: int) -> int:
    """To a power of two up to 64, then in eight steps to each doubling, since waves of tiles are sensitive to size."""
    step = 1 << max((size - 1).bit_length() - (0 if size <= 64 else 4), 0)
    return -(-size // step) * step


def _paths(definition: Definition, arch: str) -> tuple[Path, Path]:
    source = Path(definition.location.file).absolute()
    name = f"{source.stem}.{definition.name}.{arch}.json"
    return cache_root() / "schedules" / digest([str(source.parent)]) / name, source.parent / "schedules" / name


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
