"""Compiles an emitted module's launches, through the disk cache."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from tilec.cache import cached_file, module_from_source
from tilec.variant import Binary

SYMBOL = "launch"

_compiler = threading.Lock()  # CuTe DSL keeps global state, so threads take turns


@cache
def _versions() -> tuple[str, ...]:
    return tuple(str(import_module(name).__version__) for name in ("cutlass", "tvm_ffi"))


def artefact(source: str, position: int, suffix: str) -> Path:
    """A launch as an object file (".o"), a cubin or PTX. One compilation stores all three."""

    def key(kind: str) -> tuple[object, ...]:
        return ("cutedsl", source, position, kind, _versions())

    def build(path: Path) -> None:
        launch = module_from_source(source).LAUNCHES[position]
        # Apart from the cache, so that a full one is an OSError in the copy and not a short file from the compiler.
        with tempfile.TemporaryDirectory(prefix="tilec-") as folder:
            with _compiler:
                compiled = launch.compile(f"--keep-cubin --keep-ptx --dump-dir '{folder}'")
                compiled.export_to_c(f"{folder}/launch.o", function_name=SYMBOL)
            made = {each.suffix: each for each in Path(folder).iterdir()}
            shutil.copyfile(made[suffix], path)
            if suffix == ".o":  # its lock is always taken first, so two processes cannot wait for each other
                for other in (".cubin", ".ptx"):
                    cached_file(key(other), other, partial(shutil.copyfile, made[other]))

    if suffix != ".o":
        artefact(source, position, ".o")
    return cached_file(key(suffix), suffix, build)


def compile_launches(source: str) -> list[Binary]:
    launches = module_from_source(source).LAUNCHES
    return [
        Binary(
            launch.function.__name__.rpartition("_host")[0],
            artefact(source, position, ".ptx").read_text().rstrip("\0"),
            artefact(source, position, ".cubin").read_bytes(),
        )
        for position, launch in enumerate(launches)
    ]


def load_module(source: str) -> Callable[..., Any]:
    """The module's `launch`. A grid is compiled or loaded when it first runs, as many never do."""
    module = module_from_source(source)
    for position, launch in enumerate(module.LAUNCHES):
        if "run" not in vars(launch):
            launch.run = _on_first_call(launch, source, position)
    return module.launch  # type: ignore[no-any-return]


def _on_first_call(launch: Any, source: str, position: int) -> Callable[..., None]:
    def run(*arguments: Any) -> None:
        path = artefact(source, position, ".o")
        launch.library = import_module("cutlass.runtime").load_module(str(path), enable_tvm_ffi=True)
        launch.run = getattr(launch.library, SYMBOL)
        launch.run(*arguments)

    return run
