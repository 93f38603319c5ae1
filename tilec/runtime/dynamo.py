"""Carries a kernel's call past Dynamo as one node of its graph. The tracers behind it then meet the operator.

A node holds only tensors and plain values, so the kernel and any function among its constants go as tokens.
Importing this module imports Dynamo, so it is imported only while Dynamo traces.
"""

from __future__ import annotations

from typing import Any

import torch

from tilec.ir import DTYPES, DType
from tilec.language.surface import Builtin
from tilec.runtime.kernel import KERNELS

_PLAIN = (torch.Tensor, bool, int, float, str, torch.dtype)
_BUILTIN, _DTYPE, _OBJECT = "\0builtin ", "\0dtype ", "\0object "

_objects: dict[str, object] = {_DTYPE + dtype.name: dtype for dtype in DTYPES}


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


def _decoded(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_decoded, value))
    if not isinstance(value, str):
        return value
    return Builtin(value.removeprefix(_BUILTIN)) if value.startswith(_BUILTIN) else _objects.get(value, value)


@torch.compiler.allow_in_graph
def _call(token: str, keywords: list[str], *values: Any) -> Any:
    given = [_decoded(each) for each in values]
    positional = len(given) - len(keywords)
    return KERNELS[token](*given[:positional], **dict(zip(keywords, given[positional:])))
