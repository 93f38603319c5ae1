"""Calls: the language's own functions, and helpers, which are inlined."""

from __future__ import annotations

import inspect
import math
from functools import cache, partial
from typing import Any

from tilec.errors import CompileError
from tilec.ir import Tensor, Value
from tilec.language import bits, gradients, limits, lists, reshaping, tiling
from tilec.language.builtins import IMPLEMENTATIONS, convert_to
from tilec.language.coercion import rearranged
from tilec.language.context import Context, Frame, suggestion
from tilec.language.definition import Definition
from tilec.language.habits import instead_of
from tilec.language.python import convert, read_function
from tilec.language.python_source import LIBRARIES
from tilec.language.source import Function, parameters_of
from tilec.language.surface import Builtin
from tilec.language.values import Foreign, Method, Ragged, TensorRef, Tile, Tiles, describe, is_number

_USE_TC = "a kernel can call tc's functions, and plain `def`s that are written in the kernel language"


def give_name(cx: Context, item: Any, name: str) -> None:
    """Lends a variable's name to what it holds, unless an earlier variable has."""
    if isinstance(item, Tile) and not item.value.name:
        _rename(item.value, name)
    elif isinstance(item, TensorRef) and not item.tensor.name:
        _rename(item.tensor, cx.tensor_names.fresh(name))
    elif isinstance(item, (Tiles, Ragged)):
        tiling.tiling_of(cx, item, name)
    elif isinstance(item, (tuple, list)):
        for number, part in enumerate(item):
            if not isinstance(part, (tuple, list)):
                give_name(cx, part, f"{name}_{number}")


def _rename(item: Value | Tensor, name: str) -> None:
    # They are compared by identity and nothing has read the name yet, so this is still construction.
    object.__setattr__(item, "name", name)


def call(cx: Context, callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    if isinstance(callee, Builtin) and callee.name in IMPLEMENTATIONS:
        return _call_builtin(cx, callee, arguments, keywords)
    if isinstance(callee, Method):
        return _call_method(cx, callee, arguments, keywords)
    if isinstance(callee, Function):
        return _call_helper(cx, callee, arguments, keywords)
    target = callee.item if isinstance(callee, Foreign) else callee
    if isinstance(target, Definition) or hasattr(target, "definition"):
        raise cx.error("a kernel cannot call a kernel", "move the shared part into a plain `def`, and call that")
    if isinstance(callee, Foreign):
        return _call_foreign(cx, callee.item, arguments, keywords)
    raise cx.error(f"{describe(callee)} cannot be called here", "index with square brackets; " + _USE_TC)


@cache
def _signature(name: str) -> inspect.Signature:
    parameters = list(inspect.signature(IMPLEMENTATIONS[name]).parameters.values())[1:]
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def _call_builtin(cx: Context, callee: Builtin, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    signature = _signature(callee.name)
    try:
        bound = signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise cx.error(f"{callee}: {error}", f"it is called as {callee}{signature}") from None
    if callee.name != "python.len":
        lists.afford_walk(cx, (*arguments, *keywords.values()))
    if "combine" in bound.arguments:
        bound.arguments["combine"] = partial(call, cx, bound.arguments["combine"], keywords={})
    return IMPLEMENTATIONS[callee.name](cx, *bound.args, **bound.kwargs)


def _call_method(cx: Context, method: Method, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    given = [*arguments, *keywords.values()]
    if method.name in ("reshape", "permute"):
        listed = list(given[0]) if len(given) == 1 and isinstance(given[0], (tuple, list)) else given
        return rearranged(lambda tile: getattr(reshaping, method.name)(cx, tile, listed), method.owner)
    if len(given) != 1 or set(keywords) - {"dtype"}:
        raise cx.error(f"`.{method.name}` takes one argument", "write `x.to(tc.bf16)` or `items.append(x)`")
    if method.name == "to":
        return convert_to(cx, method.owner, given[0])
    if method.name == "view":
        return bits.view(cx, method.owner, given[0])
    return lists.append(cx, method.owner, given[0])


def _call_foreign(cx: Context, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    name, module = getattr(function, "__name__", type(function).__name__), getattr(function, "__module__", None) or ""
    if hasattr(math, name) and function is getattr(math, name) and not keywords and all(map(is_number, arguments)):
        try:
            return convert(function(*arguments))
        except (ArithmeticError, ValueError, TypeError) as error:
            raise cx.error(f"math.{name}: {error}", "check its arguments") from None
    if not inspect.isfunction(function) or module.partition(".")[0] in LIBRARIES:
        hint = instead_of(name, _USE_TC)
        raise cx.error(f"`{module}{'.' * bool(module)}{name}` cannot be called inside a kernel", hint)
    try:
        helper = read_function(function)
    except CompileError as error:
        raise (error if error.location else cx.error(error.message, error.hint)) from None
    cx.outer.helper(function)
    if rule := cx.outer.gradient(function):
        helper.gradient.append(Foreign(rule))
    return _call_helper(cx, helper, arguments, keywords)


def _call_helper(cx: Context, function: Function, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    if not function.gradient or not cx.in_grid or function.node in cx.ruled:
        return _inline(cx, function, arguments, keywords)
    bound = _bind(cx, function, arguments, keywords)
    ordered = [bound[parameter.arg] for parameter in parameters_of(function.node)]
    result = _inline(cx, function, [], {name: gradients.detach(cx, item, strict=False) for name, item in bound.items()})

    def rule(incoming: Any) -> Any:
        cx.ruled.add(function.node)  # a rule may call its own helper, which would never end if that brought the rule
        try:
            return call(cx, function.gradient[-1], [incoming, result, *ordered], {})
        finally:
            cx.ruled.remove(function.node)

    return gradients.with_rule(cx, function.name, ordered, result, rule)


def _bind(cx: Context, function: Function, arguments: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    names = [parameter.arg for parameter in parameters_of(function.node)]
    usage = f"it is called as {function.name}({', '.join(names)})"
    positional = len(names) - len(function.node.args.kwonlyargs)
    if len(arguments) > positional:
        raise cx.error(f"`{function}` takes {positional} positional arguments, but is given {len(arguments)}", usage)
    bound = dict(zip(names, arguments, strict=False))
    for name, item in keywords.items():
        if name not in names:
            raise cx.error(f"`{function}` has no parameter `{name}`", suggestion(name, names, usage))
        if name in bound:
            raise cx.error(f"`{function}` is given `{name}` twice", usage)
        bound[name] = item
    for name in names:
        if name not in bound:
            if name not in function.defaults:
                raise cx.error(f"`{function}` needs a value for `{name}`", usage)
            bound[name] = convert(function.defaults[name]) if function.foreign else function.defaults[name]
    return bound


def _inline(cx: Context, function: Function, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    if cx.run_body is None:
        raise cx.error("a helper can be called only inside a kernel", "write the constant out, or move the call")
    if function.node in cx.frame.calls:
        raise cx.error(f"`{function}` calls itself, and recursion cannot be inlined", "write it as a loop")
    if len(cx.frame.calls) > limits.NESTED_CALLS:
        raise cx.error(f"helpers call one another more than {limits.NESTED_CALLS} deep", "merge some of them")
    cx.expand(1)
    scope = cx.new_scope(function.scope)
    scope.variables.update(_bind(cx, function, arguments, keywords))
    with cx.at(function.node, Frame(function.source, scope, cx.location, (*cx.frame.calls, function.node))):
        return cx.run_body(cx, function)
