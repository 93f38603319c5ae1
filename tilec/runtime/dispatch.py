"""The fast path of a call: one generated function that builds a key, looks it up and launches.

For `def scale(x: tc.Tensor[N], by: float = 2.0)` it is, in short:

    def scale(x, by=2.0):
        key = (backend(), schedule(), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, type(by))
        return known[key](x, float(by))

Anything that it has not seen before, bad arguments included, goes to the slow path, which checks. So two calls may
share a key only if the slow path would treat them alike. Building the key raises for most tensors that are not
dense, since they have no strides or no address, and such a call takes the slow path every time.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tilec.language import Definition, Parameter
from tilec.language.outer import Guard
from tilec.runtime import selection
from tilec.runtime.arguments import Call, constant_key
from tilec.runtime.guards import Run, floats_size_a_tensor
from tilec.runtime.tensors import has_null_storage, is_plain_type, is_wrapper
from tilec.variant import ALIGNMENT

Prepare = Callable[[Mapping[str, Any]], tuple[Call, Run]]
Known = dict[object, tuple[Run, Guard | None]]

_MOST_KEYS = 8192
_TEMPLATE = """\
def call({signature}):
    try:
        {_}key = ({_}backend() or {_}environment(), {_}schedule(), {key})
        {_}run, {_}unchanged = {_}known.get({_}key, (None, None))
    except {_}Exception:
        {_}key = {_}run = None
    if {_}run is None or ({_}unchanged and not {_}unchanged()):
        {_}run = {_}learn({_}key, {{{named}}})
    return {_}run({passed})
"""
# A view of a storage with no memory has its offset for an address, so only a low address needs a closer look.
_TENSOR_KEY = (
    "({_}plain[{_}type({x})], {x}.shape, {x}.stride(), {x}.dtype, {x}.device, {x}.requires_grad, {x}.is_neg(), "
    "{_}address & {mask} if ({_}address := {x}.data_ptr()) >> 40 else ({_}address & {mask}, {_}has_null_storage({x})))"
)
_KEYS = {
    "tensor": _TENSOR_KEY,
    "int": "({_}type({x}), {x})",
    "float": "({_}type({x}), {_}floats_matter and {_}float({x}).hex())",
    "const": "{_}constant_key({x})",
}


class _PlainTypes(dict[type, None]):
    """Looking up any other type raises, before the key asks a wrapper for an address that it does not have."""

    def __missing__(self, kind: type) -> None:
        if not is_plain_type(kind):
            raise KeyError(kind)
        self[kind] = None


def dispatcher(definition: Definition, prepare: Prepare, known: Known) -> Run:
    """A function with the kernel's signature. `prepare` checks new arguments and says what runs them."""
    parameters = definition.parameters
    dynamic = [each for each in parameters if each.kind != "const"]
    # Longer than any parameter's name, so that no parameter can hide one of the function's own variables.
    prefix = "_" * (1 + max((len(each.name) for each in parameters), default=0))

    def learn(key: object, named: Mapping[str, Any]) -> Run:
        call, run = prepare(named)
        run = _without_absent(run, [named[each.name] is not None for each in dynamic])
        if not scope[prefix + "floats_matter"] and floats_size_a_tensor(call.program):
            scope[prefix + "floats_matter"] = True  # later keys hold their values, which this one lacks
        elif key is not None and not any(map(is_wrapper, call.tensors.values())):
            if len(known) >= _MOST_KEYS:
                known.clear()
            known[key] = (run, call.unchanged)
        return run

    source = _TEMPLATE.format(
        _=prefix,
        signature=_signature(parameters, prefix),
        key=_key(parameters, prefix),
        named=", ".join(f"{each.name!r}: {each.name}" for each in parameters),
        passed=", ".join(_passed(each, prefix) for each in dynamic),
    )
    given = {
        "backend": selection.chosen_backend.get,
        "schedule": selection.chosen_schedule.get,
        "environment": _environment_reader(),
        "default_device": torch.get_default_device,
        "defaults": [each.default for each in parameters],
        "plain": _PlainTypes(),
        "has_null_storage": has_null_storage,
        "constant_key": constant_key,
        "floats_matter": False,
        "known": known,
        "learn": learn,
        **{builtin.__name__: builtin for builtin in (Exception, type, int, float)},
    }
    scope: dict[str, Any] = {prefix + name: value for name, value in given.items()}
    exec(compile(source, f"<call of {definition.name}>", "exec"), scope)
    function: Run = scope["call"]
    function.__name__ = function.__qualname__ = definition.name
    return function


def _signature(parameters: tuple[Parameter, ...], prefix: str) -> str:
    parts = [f"{p.name}={prefix}defaults[{i}]" if p.has_default else p.name for i, p in enumerate(parameters)]
    positional = sum(not each.keyword_only for each in parameters)
    if positional < len(parts):
        parts.insert(positional, "*")
    return ", ".join(parts)


def _key(parameters: tuple[Parameter, ...], prefix: str) -> str:
    parts = [
        _unless_absent(each, _KEYS[each.kind].format(_=prefix, x=each.name, mask=ALIGNMENT - 1)) for each in parameters
    ]
    if all(each.optional for each in parameters if each.kind == "tensor"):
        parts.append(f"{prefix}default_device()")  # where a call with no tensors runs
    return ", ".join(parts)


def _passed(parameter: Parameter, prefix: str) -> str:
    if parameter.kind == "tensor":
        return parameter.name
    return _unless_absent(parameter, f"{prefix}{parameter.kind}({parameter.name})")


def _unless_absent(parameter: Parameter, expression: str) -> str:
    return f"None if {parameter.name} is None else {expression}" if parameter.optional else expression


def _without_absent(run: Run, present: list[bool]) -> Run:
    """`run` as a function of every run-time parameter, which drops those that are absent."""
    if all(present):
        return run
    names = [f"a{position}" for position in range(len(present))]
    kept = [name for name, is_present in zip(names, present) if is_present]
    return eval(f"lambda {', '.join(names)}: run({', '.join(kept)})", {"run": run})


def _environment_reader() -> Callable[[], object]:
    """Reads `TILEC_BACKEND`. `os.environ.get` takes a microsecond to miss, twenty times as long as its dictionary."""
    data = getattr(os.environ, "_data", None)
    if data is None:
        return partial(os.environ.get, selection.VARIABLE)
    return partial(data.get, os.environ.encodekey(selection.VARIABLE))
