"""How a kernel is pickled: by its name if Python can import it, as a function is, and otherwise by what made it.

Pickles name the `_restore` functions, so those keep their names and parameters in later releases. The class `Kernel`
and the function `load` depend on this module, so they come to it as arguments.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from tilec.errors import TilecError
from tilec.language import from_function, load_text

SCRIPT_KERNELS = "__tilec_script__"  # the global that holds a `Script`, in a file that `load` ran

Recipe = tuple[Any, tuple[Any, ...]]  # a function, and the arguments with which it makes a kernel
Loader = Callable[[str], Any]


@dataclass(frozen=True)
class Script:
    """A Python file that `load` ran. It is no module, so pickle needs this to find its kernels again."""

    path: Path
    kernels: dict[str, Any] = field(default_factory=dict)


def reduce(pickled: Any, load: Loader) -> Recipe:
    original, recipe = _origin(pickled, load)
    if original is pickled:
        return recipe
    if original and original._backward is pickled._backward:  # which may then be a function that pickle cannot name
        return _restore_schedule, (recipe, pickled._schedule)
    backward = pickled._backward.function if pickled._backward else None
    return _restore_options, (recipe, pickled._schedule, backward)


def _origin(pickled: Any, load: Loader) -> tuple[Any, Recipe]:
    """The kernel in this process that has the same definition and a name, if there is one, and a recipe for it."""
    kind, definition = type(pickled), pickled.definition
    function = definition.python_function
    if function is None:
        source = definition.function.source
        text, imported = "\n".join(source.lines), tuple(source.imported.items())
        return None, (_restore_from_text, (kind, text, source.file, definition.name, imported))
    found = _member(sys.modules.get(function.__module__), function.__qualname__)
    if isinstance(found, kind) and found.definition is definition:
        return found, (_restore_from_module, (kind, function.__module__, function.__qualname__))
    script = function.__globals__.get(SCRIPT_KERNELS)
    if script and (found := script.kernels.get(definition.name)) and found.definition is definition:
        return found, (_restore_from_script, (load, str(script.path), definition.name))
    return None, (_restore_from_function, (kind, function))  # pickle finds the function by name, or says why it cannot


def _member(owner: Any, qualified_name: str) -> Any:
    for name in qualified_name.split("."):
        owner = getattr(owner, name, None)
    return owner


def _restore_schedule(recipe: Recipe, schedule: Any) -> Any:
    make, arguments = recipe
    return make(*arguments).with_schedule(schedule)


def _restore_options(recipe: Recipe, schedule: Any, backward: Any) -> Any:
    make, arguments = recipe
    original = make(*arguments)
    restored = type(original)(original.definition, schedule)
    return restored.with_backward(backward) if backward else restored


@lru_cache(maxsize=64)  # so that the layers of a model, loaded one by one, share their compiled programs
def _restore_from_text(kind: type, text: str, file: str, name: str, imported: tuple[tuple[str, str], ...]) -> Any:
    return kind(load_text(text, file, dict(imported))[name])


def _restore_from_function(kind: type, function: Callable[..., Any]) -> Any:
    return kind(from_function(function))


def _restore_from_script(load: Loader, path: str, name: str) -> Any:
    return load(path)[name]


def _restore_from_module(kind: type, module: str, qualified_name: str) -> Any:
    found = _member(importlib.import_module(module), qualified_name)
    if not isinstance(found, kind):
        raise TilecError(f"cannot unpickle the kernel {qualified_name}, because {module} no longer defines it")
    return found
