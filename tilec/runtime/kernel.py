"""Kernels as things to call, from Python functions and from files."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from tilec.errors import CompileError, Location
from tilec.language import Definition, from_function, load_file
from tilec.runtime.arguments import bind
from tilec.runtime.devices import automatic_backend
from tilec.runtime.dispatch import Run, dispatcher
from tilec.runtime.guards import guarded
from tilec.runtime.launchers import launcher
from tilec.runtime.selection import chosen_schedule, known_schedule, named_backend
from tilec.schedule import Schedule

_kernels: WeakSet[Kernel] = WeakSet()


class Kernel:
    """A kernel. Calling it on torch tensors compiles it if need be, and runs it on their device."""

    def __init__(self, definition: Definition, schedule: Schedule | str | None = None) -> None:
        self.definition = definition
        self.__name__, self.__doc__ = definition.name, definition.doc
        self._schedule = known_schedule(schedule)
        self._known: dict[object, Run] = {}
        self._call = dispatcher(definition, self._prepare, self._known)
        _kernels.add(self)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call)(*arguments, **keywords)
        return self._call(*arguments, **keywords)

    def with_schedule(self, schedule: Schedule | str | None) -> Kernel:
        """The same kernel, with this schedule pinned."""
        return Kernel(self.definition, schedule)

    def __repr__(self) -> str:
        return f"<kernel {self.definition.name} at {self.definition.location}>"

    def _prepare(self, named: Mapping[str, Any]) -> Run:
        call = bind(self.definition, named)
        backend = named_backend() or automatic_backend(call.device)
        return guarded(call, launcher(call, backend, self._schedule or chosen_schedule.get()).run)


class KernelFile:
    """The kernels of one file, as attributes, by name, or in order."""

    def __init__(self, path: Path, kernels: Mapping[str, Kernel]) -> None:
        vars(self).update(kernels)
        self.__path, self.__kernels = path, kernels

    def __getitem__(self, name: str) -> Kernel:
        if name not in self.__kernels:
            raise KeyError(self.__missing(name))
        return self.__kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(name if name.startswith("_") else self.__missing(name))

    def __iter__(self) -> Iterator[Kernel]:
        return iter(self.__kernels.values())

    def __len__(self) -> int:
        return len(self.__kernels)

    def __repr__(self) -> str:
        return f"<kernels of {self.__path}: {', '.join(self.__kernels)}>"

    def __missing(self, name: str) -> str:
        return f"{self.__path} has no kernel {name!r}; it has {', '.join(self.__kernels) or 'none'}"


def kernel(function: Callable[..., Any]) -> Kernel:
    """Makes a function a kernel. Its body is compiled, never run as Python."""
    return Kernel(from_function(function))


def load(path: str | os.PathLike[str]) -> KernelFile:
    """The kernels of a `.tile` file, which is parsed and never executed, or of a `.py` file, which is run."""
    path = Path(path)
    if not path.is_file():
        raise CompileError(f"there is no file {path}")
    if path.suffix != ".py":
        return KernelFile(path, {name: Kernel(definition) for name, definition in load_file(path).items()})
    folder = str(path.absolute().parent)
    sys.path.insert(0, folder)  # as `python FILE` does, for the helpers that it imports
    try:
        scope = runpy.run_path(str(path), run_name=f"tilec_loaded_{path.stem}")
    except SyntaxError as error:
        column = max((error.offset or 1) - 1, 0)
        location = Location(error.filename or str(path), error.lineno or 0, column, 1, error.text or "")
        raise CompileError(error.msg, location) from None
    finally:
        sys.path.remove(folder)
    found = [each for each in scope.values() if isinstance(each, Kernel)]
    return KernelFile(path, {each.definition.name: each for each in found})


def forget_choices() -> None:
    """Makes every kernel choose its schedules again, after the stored ones have changed."""
    for each in list(_kernels):
        each._known.clear()
