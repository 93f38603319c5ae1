"""Writes an export: each variant's host code, a shared library for each of its launches, and a manifest."""

from __future__ import annotations

import json
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilec.cache import digest
from tilec.errors import TilecError
from tilec.export import loader
from tilec.language import Parameter
from tilec.runtime import compile_cache
from tilec.runtime.arguments import Call
from tilec.runtime.devices import backend_module
from tilec.runtime.launchers import plan, read_schedule
from tilec.schedule import Schedule, format_schedule
from tilec.variant import WORD, Target, Variant

BACKEND = "cutedsl"
_PACKAGE = """\
from pathlib import Path as _Path

from ._loader import load_kernels as _load_kernels

globals().update(_load_kernels(_Path(__file__).parent))
"""


def export(calls: Sequence[Call], target: Target, folder: Path, pinned: str | None = None) -> None:
    """Writes a variant for each call. `folder` changes only if all compile, and may hold only an earlier export."""
    backend_module(BACKEND)  # raises if it is not installed
    from tilec.backends.cutedsl.build import required_cpu_features

    earlier = _earlier_files(folder)
    parent = folder.absolute().parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as name:
        draft = Path(name)
        kernels: dict[str, Any] = {}
        for call in calls:
            parameters = [_described(each) for each in call.definition.parameters]
            kernel = kernels.setdefault(call.definition.name, {"parameters": parameters, "variants": []})
            for variant, schedule in _variants(call, target, pinned):
                kernel["variants"].append(_write_variant(call, variant, schedule, draft))
        shutil.copyfile(loader.__file__, draft / "_loader.py")
        (draft / "__init__.py").write_text(_PACKAGE, encoding="utf-8")
        files = sorted(path.name for path in draft.iterdir())
        manifest = {
            "format": loader.FORMAT,
            "arch": target.arch,
            "host": platform.machine(),
            "cpu_features": required_cpu_features(),
            "files": files,
            "kernels": kernels,
        }
        (draft / loader.MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", "utf-8")
        folder.mkdir(exist_ok=True)
        for file in (*files, loader.MANIFEST):
            os.replace(draft / file, folder / file)
    for file in earlier - {*files, loader.MANIFEST}:
        (folder / file).unlink()


def _variants(call: Call, target: Target, pinned: str | None) -> Iterator[tuple[Variant, Schedule]]:
    """An unaligned call stands for every alignment. If it gains from whole words, a general variant follows its own."""
    variant, schedule = plan(call, BACKEND, target, pinned, assembles=True)
    yield variant, schedule
    in_words = {name: replace(each, alignment=1) for name, each in variant.storage.items() if each.alignment == WORD}
    if in_words:
        general = replace(variant, storage={**variant.storage, **in_words})
        given = read_schedule(call.program, pinned)
        yield general, compile_cache.choose_schedule(BACKEND, general, call.sizes, given, assembles=True)


def _write_variant(call: Call, variant: Variant, schedule: Schedule, folder: Path) -> dict[str, object]:
    """Writes the host code and the libraries that serve this call, and returns their entry in the manifest."""
    from tilec.backends.cutedsl.linking import link_module

    source = compile_cache.source(BACKEND, variant, schedule)
    stem = f"variant_{digest([source])[:12]}"
    host, entry, launches = link_module(source, folder, stem)
    (folder / f"{stem}.py").write_text(host, encoding="utf-8")
    arguments = [parameter.name for parameter in call.program.parameters]
    return {
        "arguments": arguments,
        "constants": {name: loader.spelled(value) for name, value in call.named.items() if name not in arguments},
        "shapes": {name: list(tensor.shape) for name, tensor in call.tensors.items()},
        "schedule": format_schedule(schedule),
        "host": f"{stem}.py",
        "entry": entry,
        "launches": launches,
    }


def _earlier_files(folder: Path) -> set[str]:
    """The files of the export that `folder` holds, if any. Raises if it holds anything else."""
    present = {path.name for path in folder.iterdir()} - {"__pycache__"} if folder.exists() else set()
    try:
        ours = {loader.MANIFEST, *json.loads((folder / loader.MANIFEST).read_text(encoding="utf-8"))["files"]}
    except (OSError, ValueError, LookupError, TypeError):
        ours = set()
    if present - ours:
        raise TilecError(
            f"{folder} holds {min(present - ours)}, which is no part of an export", hint="name a new folder"
        )
    return present


def _described(parameter: Parameter) -> dict[str, object]:
    default = {"default": loader.spelled(parameter.default)} if parameter.has_default else {}
    return {"name": parameter.name, "keyword_only": parameter.keyword_only, **default}
