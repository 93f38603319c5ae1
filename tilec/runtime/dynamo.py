"""Makes a kernel's call one node of Dynamo's graph. The tracers that run after Dynamo then see the operator.

A node holds only tensors and plain values, so the kernel and any function among its constants go as tokens.
Importing this module imports Dynamo, so it is imported only while Dynamo traces.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, TracingContext

from tilec.ir import DTYPES, DType
from tilec.ir.types import PACKED
from tilec.language.surface import Builtin
from tilec.runtime.arguments import Call
from tilec.runtime.registry import KERNELS

_PLAIN = (torch.Tensor, bool, int, float, str, torch.dtype)
_BUILTIN, _DTYPE, _OBJECT = "\0builtin ", "\0dtype ", "\0object "

_objects: dict[str, object] = {_DTYPE + dtype.name: dtype for dtype in (*DTYPES, *PACKED)}


def call_in_graph(token: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return _call(token, list(keywords), *[_encoded(each) for each in (*arguments, *keywords.values())])


def _encoded(value: Any) -> Any:
    if value is None or isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple):
        return tuple(_encoded(each) for each in value)
    if isinstance(value, (Builtin, DType)):
        return (_BUILTIN if isinstance(value, Builtin) else _DTYPE) + value.name
    return _remembered(value, id(value))  # `id` makes Dynamo guard on which object it is


@torch.compiler.assume_constant_result
def _remembered(value: object, identity: int) -> str:
    _objects[token := f"{_OBJECT}{identity}"] = value
    return token


@torch.compiler.assume_constant_result
def asked_once(question: Callable[[torch.device], bool], device: torch.device) -> bool:
    """For a question that Dynamo cannot trace, and whose answer changes only the speed."""
    return question(device)


def _decoded(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_decoded, value))
    if not isinstance(value, str):
        return value
    if value.startswith(_BUILTIN):
        return Builtin(value.removeprefix(_BUILTIN))
    return _objects.get(value, value)


@torch.compiler.allow_in_graph
def _call(token: str, keywords: list[str], *values: Any) -> Any:
    given = [_decoded(each) for each in values]
    positional = len(given) - len(keywords)
    arguments, named = given[:positional], dict(zip(keywords, given[positional:]))
    kernel = KERNELS[token]
    if TracingContext.try_get():
        _guard_outer_values(kernel._bind(arguments, named))
    return kernel(*arguments, **named)


def _guard_outer_values(call: Call) -> None:
    """Makes Dynamo trace again once a helper or a global of the kernel changes. It cannot see the checker read them."""
    unchanged, reason = call.unchanged, f"the helpers and globals of {call.definition.name} are unchanged"

    def add_guard(builder: Any, guard: Guard) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["unchanged()"], [reason], {"unchanged": unchanged})

    if unchanged:
        install_guard(Guard(GlobalStateSource(), add_guard))
