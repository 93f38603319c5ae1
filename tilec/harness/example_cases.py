"""Benchmark cases made from the examples in a file of kernels. They have no peers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from tilec.harness.bench import Case, Inputs, Setup
from tilec.harness.memory import Arena
from tilec.harness.problems import example_call, examples_of
from tilec.runtime import use_backend
from tilec.runtime.guards import as_tuple
from tilec.runtime.kernel import load

_load = cache(load)


def example_cases(path: Path) -> list[Case]:
    cases = []
    for kernel in _load(path):
        name = kernel.definition.name
        for position, example in enumerate(examples_of(kernel.definition)):
            call, problem = example_call(kernel.definition, example, {})
            ours = partial(_ours, path.absolute(), name, call.written)
            make = partial(_inputs, path.absolute(), name, position)
            cases.append(Case(f"{name} {problem.label}", make, ours, (), partial(_expected, ours), workload=path.name))
    return cases


def _inputs(path: Path, name: str, position: int, device: torch.device) -> Inputs:
    definition = _load(path)[name].definition
    call, problem = example_call(definition, definition.examples[position], {})
    names = [parameter.name for parameter in call.program.parameters]
    return {**call.named, **dict(zip(names, problem.arguments(Arena(device))))}


def _ours(path: Path, name: str, written: list[str], inputs: Inputs) -> Callable[[], Any]:
    kernel = _load(path)[name]
    return lambda: (*as_tuple(kernel(**inputs)), *(inputs[each] for each in written))


def _expected(ours: Setup, inputs: Inputs) -> Any:
    with use_backend("interpreter"):
        return ours(inputs)()
