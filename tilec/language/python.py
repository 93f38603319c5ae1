"""Reads Python's functions and objects as the checker's. A kernel's Python code is never run."""

from __future__ import annotations

import ast
import builtins
import contextlib
import inspect
import linecache
import math
import numbers
import warnings
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

from tilec.errors import CompileError
from tilec.ir import DTYPES, DType
from tilec.language.sizes import Size
from tilec.language.source import Function, Scope, Source, parameters_of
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


class _Closure(dict[str, Any]):
    """A function's free variables, read late, as a helper may be defined after the kernel that uses it."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name).cell_contents

    def __contains__(self, name: object) -> bool:
        with contextlib.suppress(KeyError, ValueError):
            self[str(name)]
            return True
        return False


def read_function(function: Any) -> Function:
    source, node = _find(function.__code__)
    cells = _Closure(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    scope = Scope(cells, Scope(function.__globals__, foreign=True), foreign=True)
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return Function(node, source, scope, defaults, foreign=True)


@lru_cache(maxsize=16)
def _functions_in(file: str, text: str) -> tuple[Source, dict[tuple[int, str], list[Any]]]:
    """By first line and name, as code objects know them."""
    found: dict[tuple[int, str], list[Any]] = {}
    with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, (ast.FunctionDef, ast.Lambda)):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                found.setdefault((first, getattr(node, "name", "<lambda>")), []).append(node)
    return Source(file, text.split("\n")), found


def _find(code: CodeType) -> tuple[Source, ast.FunctionDef | ast.Lambda]:
    linecache.checkcache(code.co_filename)
    source, functions = _functions_in(code.co_filename, "".join(linecache.getlines(code.co_filename)))
    candidates = [node for node in functions.get((code.co_firstlineno, code.co_name), ()) if _is_body(node, code)]
    if not candidates:
        raise CompileError(
            f"the source of `{code.co_name}` cannot be read from {code.co_filename}",
            hint="define it with a plain `def`, in a file or a notebook cell that has not changed since it was run",
        )
    node = candidates[0]
    if node.args.vararg or node.args.kwarg:
        message = "`*args` or `**kwargs` is not part of the kernel language"
        raise source.error(node, message, "name each parameter, or take a list")
    vet(source, node.body if isinstance(node, ast.FunctionDef) else [node.body])
    return source, node


def _is_body(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    """Several lambdas may start on one line; the positions of the instructions tell them apart."""
    if isinstance(node, ast.FunctionDef):
        return True
    names = tuple(each.arg for each in parameters_of(node))
    start, stop = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans = [((line, column), (last, end)) for line, last, column, end in code.co_positions() if end]
    return code.co_varnames[: len(names)] == names and any(start <= a and b <= stop for a, b in spans)  # type: ignore[operator]
