"""Compiles an emitted module's launches, through the disk cache."""

from __future__ import annotations

import platform
import shutil
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from tilec.cache import cached_file, module_from_source
from tilec.errors import ScheduleError
from tilec.export.loader import cpu_features
from tilec.variant import Binary

SYMBOL = "launch"

_compiler = threading.Lock()  # CuTe DSL keeps global state, so only one thread may compile at a time


def _baseline_cpu() -> str | None:
    """LLVM's name for the oldest CPU of this architecture, or None if CuTe DSL can only build for the local one."""
    if import_module("cutlass").__version__.startswith("4.8."):
        return None
    return "x86-64" if platform.machine() == "x86_64" else "generic"


def required_cpu_features() -> list[str]:
    """The instruction set extensions that a launch's host code may use, if it is compiled on this machine."""
    return [] if _baseline_cpu() else sorted(cpu_features())


def _toolchain() -> tuple[object, ...]:
    """All that a compiled launch depends on besides its source."""
    cutlass = import_module("cutlass")
    cuda = (cutlass.CUDA_VERSION.major, cutlass.CUDA_VERSION.minor)  # a release comes with CUDA 12 or 13 libraries
    host = (platform.machine(), required_cpu_features())
    return (cutlass.__version__, cuda, import_module("tvm_ffi").__version__, host)


def _compiled(launch: Any, options: str) -> Any:
    try:
        return launch.compile(options)
    except Exception as error:
        if "Register allocation failed" not in str(error):
            raise
        message = "ptxas cannot fit a dot's tiles into the registers that this schedule leaves a thread"
        raise ScheduleError(message, hint="use smaller tiles, or fewer warps or resident blocks") from error


def artefact(source: str, position: int, suffix: str) -> Path:
    """A launch as an object file (".o"), a cubin or PTX. One compilation stores all three."""

    def key(kind: str) -> tuple[object, ...]:
        return ("cutedsl", source, position, kind, _toolchain())

    def build(path: Path) -> None:
        launch = module_from_source(source).LAUNCHES[position]
        cpu = _baseline_cpu()
        host_options = {"host_cpu": cpu} if cpu else {}
        # The compiler writes outside the cache. If the cache is full, the copy raises where it would truncate a file.
        with tempfile.TemporaryDirectory(prefix="tilec-") as folder:
            with _compiler:
                compiled = _compiled(launch, f"--keep-cubin --keep-ptx --dump-dir '{folder}'")
                compiled.export_to_c(f"{folder}/launch.o", function_name=SYMBOL, **host_options)
            made = {each.suffix: each for each in Path(folder).iterdir()}
            shutil.copyfile(made[suffix], path)
            if suffix == ".o":  # its lock is always taken first, so two processes cannot wait for each other
                for other in (".cubin", ".ptx"):
                    cached_file(key(other), other, partial(shutil.copyfile, made[other]))

    if suffix != ".o":
        artefact(source, position, ".o")
    return cached_file(key(suffix), suffix, build)


def launch_binary(source: str, position: int) -> Binary:
    name = module_from_source(source).LAUNCHES[position].function.__name__.rpartition("_host")[0]
    assembly = artefact(source, position, ".ptx").read_text().rstrip("\0")
    return Binary(name, assembly, artefact(source, position, ".cubin").read_bytes())


def compile_launches(source: str) -> list[Binary]:
    return [launch_binary(source, position) for position in range(len(module_from_source(source).LAUNCHES))]


def load_module(source: str) -> Callable[..., Any]:
    """The module's `launch`. A grid is compiled or loaded when it first runs, since many grids never do."""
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
