"""The fast path of a call: one generated function that builds a key, looks it up and launches.

For `def scale(x: tc.Tensor[N], by: float = 2.0)` it is, in short:

    def scale(x, by=2.0):
        key = (backend(), schedule(), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, type(by))
        return known[key](x, float(by))

Anything that it has not seen before, bad arguments included, goes to the slow path, which checks.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tilec.language import Definition, Parameter
from tilec.runtime import selection
from tilec.variant import ALIGNMENT

Run = Callable[..., Any]

_MOST_KEYS = 8192
_TEMPLATE = """\
def call({signature}):
    try:
        {_}key = ({_}backend() or {_}environment(), {_}schedule(), {key})
        {_}run = {_}known.get({_}key)
    except {_}Exception:
        {_}key = {_}run = None
    if {_}run is None:
        {_}run = {_}learn({_}key, {{{named}}})
    return {_}run({passed})
"""


def dispatcher(definition: Definition, prepare: Callable[[Mapping[str, Any]], Run], known: dict[object, Run]) -> Run:
    """A function with the kernel's signature. `prepare` checks new arguments and says what runs them."""
    parameters = definition.parameters
    dynamic = [each for each in parameters if each.kind != "const"]

    def learn(key: object, named: Mapping[str, Any]) -> Run:
        run = _without_absent(prepare(named), [named[each.name] is not None for each in dynamic])
        if len(known) >= _MOST_KEYS:
            known.clear()
        if key is not None:
            known[key] = run
        return run

    # Longer than any parameter's name, so that none can hide one of ours.
    prefix = "_" * (1 + max((len(each.name) for each in parameters), default=0))
    source = _TEMPLATE.format(
        _=prefix,
        signature=_signature(parameters, prefix),
        key=", ".join(_unless_absent(each, _key(each, prefix)) for each in parameters),
        named=", ".join(f"{each.name!r}: {each.name}" for each in parameters),
        passed=", ".join(_passed(each, prefix) for each in dynamic),
    )
    given = {
        "backend": selection.chosen_backend.get,
        "schedule": selection.chosen_schedule.get,
        "environment": _environment_reader(),
        "defaults": [each.default for each in parameters],
        "known": known,
        "learn": learn,
        **{builtin.__name__: builtin for builtin in (Exception, type, int, float)},
    }
    scope: dict[str, Any] = {prefix + name: value for name, value in given.items()}
    exec(compile(source, f"<call of {definition.name}>", "exec"), scope)
    call: Run = scope["call"]
    call.__name__ = call.__qualname__ = definition.name
    return call


def _signature(parameters: tuple[Parameter, ...], prefix: str) -> str:
    parts = [f"{p.name}={prefix}defaults[{i}]" if p.has_default else p.name for i, p in enumerate(parameters)]
    positional = sum(not each.keyword_only for each in parameters)
    return ", ".join(parts[:positional] + ["*"] * (positional < len(parts)) + parts[positional:])


def _key(parameter: Parameter, prefix: str) -> str:
    x = parameter.name
    if parameter.kind == "tensor":
        return f"({x}.shape, {x}.stride(), {x}.dtype, {x}.device, {x}.data_ptr() & {ALIGNMENT - 1}, {x}.requires_grad)"
    return f"{prefix}type({x})" if parameter.kind == "float" else f"({prefix}type({x}), {x})"


def _passed(parameter: Parameter, prefix: str) -> str:
    if parameter.kind == "tensor":
        return parameter.name
    return _unless_absent(parameter, f"{prefix}{parameter.kind}({parameter.name})")


def _unless_absent(parameter: Parameter, expression: str) -> str:
    return f"None if {parameter.name} is None else {expression}" if parameter.optional else expression


def _without_absent(run: Run, present: list[bool]) -> Run:
    if all(present):
        return run
    names = [f"a{position}" for position in range(len(present))]
    kept = [name for name, is_present in zip(names, present) if is_present]
    return eval(f"lambda {', '.join(names)}: run({', '.join(kept)})", {"run": run})


def _environment_reader() -> Callable[[], object]:
    """`os.environ.get` takes a microsecond to find nothing; the dictionary behind it takes a twentieth."""
    data = getattr(os.environ, "_data", None)
    if data is None:
        return partial(os.environ.get, selection.VARIABLE)
    return partial(data.get, os.environ.encodekey(selection.VARIABLE))
