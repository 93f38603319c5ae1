"""Benchmark cases made from the examples in a file of kernels. They have no peers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from tilec.harness.bench import Case, Inputs, Setup
from tilec.harness.gradients import backward_call
from tilec.harness.memory import Arena
from tilec.harness.problems import Problem, example_call, examples_of
from tilec.runtime import use_backend
from tilec.runtime.guards import as_tuple
from tilec.runtime.kernel import DerivedKernel, Kernel, load

_load = cache(load)


def example_cases(path: Path, backward: bool = False) -> list[Case]:
    cases = []
    for kernel in _load(path):
        name = kernel.definition.name
        for position, example in enumerate(examples_of(kernel.definition)):
            call, problem = example_call(kernel.definition, example, {})
            ours = partial(example_setup, path.absolute(), name, call.written)
            make = partial(example_inputs, path.absolute(), name, position, {})
            if backward:
                call, _ = backward_call(call, problem)
                ours = partial(_backward_setup, path.absolute(), name, position)
                make = partial(_backward_inputs, path.absolute(), name, position)
            cases.append(
                Case(
                    f"{call.definition.name} {problem.label}",
                    make,
                    ours,
                    (),
                    partial(_expected, ours),
                    workload=path.name,
                )
            )
    return cases


def example_inputs(path: Path, name: str, position: int, sizes: Mapping[str, int], device: torch.device) -> Inputs:
    """The arguments of one of a kernel's examples, by name, with some of its sizes changed."""
    definition = _load(path)[name].definition
    call, problem = example_call(definition, definition.examples[position], sizes)
    names = [parameter.name for parameter in call.program.parameters]
    return {**call.named, **dict(zip(names, problem.arguments(Arena(device))))}


def example_setup(path: Path, name: str, written: list[str], inputs: Inputs) -> Callable[[], Any]:
    """A call that gives the kernel's results, and then the arguments that it has written."""
    kernel = _load(path)[name]
    return lambda: (*as_tuple(kernel(**inputs)), *(inputs[each] for each in written))


@cache
def _backward(path: Path, name: str, position: int) -> tuple[Kernel, Problem]:
    definition = _load(path)[name].definition
    call, problem = backward_call(*example_call(definition, definition.examples[position], {}))
    return DerivedKernel(call.definition, call.program), problem


def _backward_inputs(path: Path, name: str, position: int, device: torch.device) -> Inputs:
    _, problem = _backward(path, name, position)
    return dict(zip((parameter.name for parameter in problem.program.parameters), problem.arguments(Arena(device))))


def _backward_setup(path: Path, name: str, position: int, inputs: Inputs) -> Callable[[], Any]:
    kernel, _ = _backward(path, name, position)
    return lambda: kernel(**inputs)


def _expected(ours: Setup, inputs: Inputs) -> Any:
    with use_backend("interpreter"):
        return ours(inputs)()
