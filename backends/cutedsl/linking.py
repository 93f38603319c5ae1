"""Turns an emitted module into what runs without CuTe DSL: its host code, and a shared library for each launch."""

from __future__ import annotations

import ast
import os
import shlex
import shutil
import subprocess
from importlib import import_module
from pathlib import Path

from tilec.backends.cutedsl.build import artefact
from tilec.errors import BackendError

RUNTIME = "libcute_dsl_runtime.so"  # NVIDIA's; it loads cubins and launches them


def link_module(source: str, folder: Path, stem: str) -> tuple[str, str, dict[str, str]]:
    """The host code, the name of its entry point, and the file in `folder` for each launch that it names."""
    body = ast.parse(source).body
    listing = next(node for node in body if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "LAUNCHES")
    assert isinstance(listing.value, ast.Tuple) and isinstance(body[-1], ast.FunctionDef)
    launches = {ast.unparse(name): f"{stem}_{position}.so" for position, name in enumerate(listing.value.elts)}
    if not (folder / RUNTIME).exists():
        found = import_module("cutlass.runtime").find_runtime_libraries(enable_tvm_ffi=False)
        shutil.copyfile(next(path for path in found if Path(path).name == RUNTIME), folder / RUNTIME)
    for position, file in enumerate(launches.values()):
        _link(artefact(source, position, ".o"), folder / file)
    host_lines = source.split("\n")[listing.end_lineno :]  # all device code comes before the list of launches
    host = "\n".join(["import math", "", "import torch", *host_lines])
    return host, body[-1].name, launches


def _link(code: Path, library: Path) -> None:
    """Links one launch. TVM-FFI's symbols stay undefined, for the process that loads the library to supply.

    Every launch defines the same symbols, so -Bsymbolic binds each library to its own.
    """
    driver = shlex.split(os.environ.get("CC") or "cc")
    options = ["-shared", "-Wl,-Bsymbolic,-rpath,$ORIGIN,-z,noexecstack", "-o", str(library)]
    try:
        done = subprocess.run([*driver, *options, code, library.with_name(RUNTIME)], capture_output=True, text=True)
    except FileNotFoundError:
        raise BackendError(f"exporting needs a C compiler to link with, and there is no `{driver[0]}`") from None
    if done.returncode:
        raise BackendError(f"`{driver[0]}` could not link {library.name}:\n{done.stderr.strip()}")
