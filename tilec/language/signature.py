"""Makes a `Definition` of a function, from its annotations and examples."""

from __future__ import annotations

import ast
import inspect
import typing
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilec.errors import CompileError, Location
from tilec.language.binding import readings
from tilec.language.context import Context, Frame
from tilec.language.definition import Definition, Kind, Parameter
from tilec.language.examples import make_example
from tilec.language.expressions import as_annotation, evaluate
from tilec.language.outer import dimension_variables
from tilec.language.python import convert, read_function
from tilec.language.python_source import remember_helpers
from tilec.language.sizes import Size
from tilec.language.source import Function, Scope, parameters_of
from tilec.language.surface import EXAMPLES_ATTRIBUTE
from tilec.language.values import describe

_ANNOTATE = "annotate it as tc.Tensor[...], int, float or tc.Const"


def _parameter(function: Function, node: ast.arg, annotated: Any) -> Parameter:
    name, location = node.arg, function.source.locate(node)
    annotation = as_annotation(annotated)
    if annotation is None:
        fault = "has no annotation" if node.annotation is None else "has an annotation that a kernel cannot take"
        raise CompileError(f"the parameter `{name}` {fault}", location, _ANNOTATE)
    if (annotation.kind == "tensor") != (annotation.sizes is not None):
        raise CompileError(
            f"`{name}` needs sizes if it is a tensor, and none if not", location, "write tc.Tensor[M, N]"
        )
    for size in annotation.sizes or ():
        if not isinstance(size, Size) and (type(size) is not int or size < 0):
            hint = 'declare dimensions with `M, N = tc.dims("M N")`; dtypes come from the call'
            raise CompileError(f"{describe(size)} cannot be a size of `{name}`", location, hint)
    has_default, default = name in function.defaults, function.defaults.get(name)
    allowed = {"tensor": (), "int": (int,), "float": (int, float), "const": (object,)}[annotation.kind]
    if default is not None and not isinstance(default, allowed):
        raise CompileError(
            f"`{name}` cannot default to {describe(default)}",
            location,
            "a tensor may default to None, and a scalar to a number",
        )
    optional = annotation.optional or (has_default and default is None)
    kind, keyword_only = typing.cast(Kind, annotation.kind), node in function.node.args.kwonlyargs
    return Parameter(name, kind, location, annotation.sizes or (), optional, has_default, default, keyword_only)


def define_kernel(
    function: Function, annotations: Mapping[str, Any], examples: Sequence[tuple[Mapping[str, Any], Location]]
) -> Definition:
    node = function.node
    if not isinstance(node, ast.FunctionDef):
        raise function.source.error(node, "a lambda cannot be a kernel", "write it with `def`")
    parameters = tuple(_parameter(function, each, annotations.get(each.arg)) for each in parameters_of(node))
    for number, parameter in enumerate(parameters):
        if any(earlier.name == parameter.name for earlier in parameters[:number]):
            raise CompileError(f"two parameters are called `{parameter.name}`", parameter.location, "rename one")
    readings(parameters)
    made = tuple(make_example(parameters, settings, location) for settings, location in examples)
    return Definition(node.name, function.source.locate(node), parameters, made, ast.get_docstring(node), function)


def evaluate_annotations(cx: Context, node: ast.FunctionDef | ast.Lambda) -> dict[str, Any]:
    return {each.arg: evaluate(cx, each.annotation) for each in parameters_of(node) if each.annotation}


def _python_annotation(annotation: Any) -> Any:
    """Python makes its own unions of `int | None` and `Optional[...]`."""
    members = [member for member in typing.get_args(annotation) if member is not type(None)]
    inner = as_annotation(convert(members[0])) if len(members) == 1 < len(typing.get_args(annotation)) else None
    return inner | None if inner else convert(annotation)


def _defining_scope(function: Any, scope: Scope) -> Scope:
    """Postponed annotations may name variables of the enclosing function that the body does not capture."""
    frame = inspect.currentframe()
    while frame and not any(constant is function.__code__ for constant in frame.f_code.co_consts):
        frame = frame.f_back
    return Scope(dict(frame.f_locals), scope, foreign=True) if frame else scope


def from_function(python_function: Any) -> Definition:
    """Reads a decorated function. The names in its body are looked up later, when it is checked."""
    if not inspect.isfunction(python_function):
        raise CompileError(f"@tc.kernel applies to a function, not {python_function!r}", hint="put it above a `def`")
    function = read_function(python_function)
    node, written = function.node, python_function.__annotations__
    if any(isinstance(annotation, str) for annotation in written.values()):
        frame = Frame(function.source, _defining_scope(python_function, function.scope))
        annotations = evaluate_annotations(Context(frame, node), node)
    else:
        annotations = {name: _python_annotation(annotation) for name, annotation in written.items()}
    settings = getattr(python_function, EXAMPLES_ATTRIBUTE, ())
    calls = [each for each in getattr(node, "decorator_list", ()) if isinstance(each, ast.Call)]
    places = calls[len(calls) - len(settings) :] if len(calls) >= len(settings) else [node] * len(settings)
    examples = list(zip(settings, map(function.source.locate, places), strict=True))
    definition = define_kernel(function, annotations, examples)
    remember_helpers(python_function)
    variables = dimension_variables(function.scope, definition.dimensions)
    return replace(definition, python_function=python_function, dimension_variables=variables)
