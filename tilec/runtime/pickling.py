"""How a kernel is pickled: by its name if Python can import it, as a function is, and otherwise by what made it.

Pickles name the `_restore` functions, so those keep their names and parameters in later releases.
"""

from __future__ import annotations

import importlib
import sys
from functools import lru_cache
from typing import Any

from tilec.errors import TilecError
from tilec.language import Definition, load_text
from tilec.runtime.kernel import SCRIPT_KERNELS, Kernel, kernel, load

Recipe = tuple[Any, tuple[Any, ...]]  # a function, and the arguments with which it makes a kernel


def reduce(pickled: Kernel) -> Recipe:
    definition = pickled.definition
    original, recipe = _origin(definition)
    if original is pickled:
        return recipe
    if original and original._backward is pickled._backward:  # which may then be a function that pickle cannot name
        return _restore_schedule, (recipe, pickled._schedule)
    backward = pickled._backward.function if pickled._backward else None
    return _restore_options, (recipe, pickled._schedule, backward)


def _origin(definition: Definition) -> tuple[Kernel | None, Recipe]:
    """A recipe for a kernel with this definition, and the kernel that it stands for in this process, if any."""
    function = definition.python_function
    if function is None:
        source = definition.function.source
        return None, (_restore_from_text, ("\n".join(source.lines), source.file, definition.name))
    found = _member(sys.modules.get(function.__module__), function.__qualname__)
    if isinstance(found, Kernel) and found.definition is definition:
        return found, (_restore_from_module, (function.__module__, function.__qualname__))
    script = function.__globals__.get(SCRIPT_KERNELS)
    if script and (found := script.kernels.get(definition.name)) and found.definition is definition:
        return found, (_restore_from_script, (str(script.path), definition.name))
    return None, (kernel, (function,))  # pickle finds the function by its name, or says why it cannot


def _member(owner: Any, qualified_name: str) -> Any:
    for name in qualified_name.split("."):
        owner = getattr(owner, name, None)
    return owner


def _restore_schedule(recipe: Recipe, schedule: Any) -> Kernel:
    make, arguments = recipe
    original: Kernel = make(*arguments)
    return original.with_schedule(schedule)


def _restore_options(recipe: Recipe, schedule: Any, backward: Any) -> Kernel:
    make, arguments = recipe
    restored = Kernel(make(*arguments).definition, schedule)
    return restored.with_backward(backward) if backward else restored


@lru_cache(maxsize=64)  # so that the layers of a model, loaded one by one, share their compiled programs
def _restore_from_text(text: str, file: str, name: str) -> Kernel:
    return Kernel(load_text(text, file)[name])


def _restore_from_script(path: str, name: str) -> Kernel:
    return load(path)[name]


def _restore_from_module(module: str, qualified_name: str) -> Kernel:
    found = _member(importlib.import_module(module), qualified_name)
    if not isinstance(found, Kernel):
        raise TilecError(f"cannot unpickle the kernel {qualified_name}, because {module} no longer defines it")
    return found
