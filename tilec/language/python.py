"""Reads Python's functions and objects as the checker's. A kernel's Python code is never run."""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import numbers
from types import ModuleType
from typing import Any

from tilec.ir import DTYPES, DType
from tilec.language.python_source import closure_of, find_source
from tilec.language.sizes import Size
from tilec.language.source import Function, Scope
from tilec.language.subset import vet
from tilec.language.surface import Annotation, Builtin
from tilec.language.values import Foreign, Items, Package

PYTHON_BUILTINS = "abs bool enumerate float int len list max min print range reversed sum tuple zip".split()
_FUNCTIONS = {
    **{id(getattr(builtins, name)): Builtin(f"python.{name}") for name in PYTHON_BUILTINS},
    **{id(getattr(math, name)): Builtin(name) for name in ("exp", "exp2", "log", "sqrt", "tanh")},
}
_TORCH_DTYPES = {f"torch.{dtype.torch_name}": dtype for dtype in DTYPES}


def convert(item: Any) -> Any:
    """The checker's value for a global, a closure's variable, a default or a `tc.Const` argument."""
    if item is None or isinstance(item, (bool, str, Size, DType, Builtin, Annotation, Function)):
        return item
    if isinstance(item, numbers.Real):
        return int(item) if isinstance(item, numbers.Integral) else float(item)
    if isinstance(item, (tuple, list)) and not hasattr(item, "_fields"):
        return (tuple if isinstance(item, tuple) else Items)(map(convert, item))
    if isinstance(item, ModuleType) and item.__name__ == "tilec":
        return Package()
    if type(item).__name__ == "dtype" and str(item) in _TORCH_DTYPES:
        return _TORCH_DTYPES[str(item)]
    return _FUNCTIONS.get(id(item)) or Foreign(item)


def read_function(function: Any) -> Function:
    """The names in its body are looked up when it is checked, so a helper may be defined after a kernel."""
    source, node = find_source(function)
    if node.args.vararg or node.args.kwarg:
        message = "`*args` or `**kwargs` is not part of the kernel language"
        raise source.error(node, message, "name each parameter, or take a list")
    vet(source, node.body if isinstance(node, ast.FunctionDef) else [node.body])
    scope = Scope(closure_of(function), Scope(function.__globals__, foreign=True), foreign=True)
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return Function(node, source, scope, defaults, foreign=True)
