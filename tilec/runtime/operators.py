"""A checked program as a `torch.library` operator, which is how torch's tracers see a kernel.

Its schema and its fake implementation come from the IR. When it runs, it calls the kernel as anyone would,
so the backend and the schedule are chosen then, from the real tensors.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilec.cache import digest
from tilec.errors import CompileError
from tilec.ir import Const, Map, Program, Tensor, TileSize, Value
from tilec.ir.evaluate import read_arguments
from tilec.ir.functions import FUNCTIONS
from tilec.ir.printer import print_program
from tilec.ir.walk import definitions
from tilec.runtime.arguments import TORCH_DTYPES, Call
from tilec.runtime.gradients import Backward, Rule, is_functional, tracked
from tilec.runtime.guards import Run, as_tuple

# These spellings keep a size symbolic, where Python's would compare it and so fix which side wins.
_SYMBOLIC: dict[str, Callable[..., Any]] = {"maximum": torch.sym_max, "minimum": torch.sym_min}
_names: set[str] = set()


class Operator:
    """It takes the program's run-time arguments, and returns the results that are not among them."""

    def __init__(self, call: Call, eager: Run, backward: Backward | None) -> None:
        self._program, self._eager, self._backward = call.program, eager, backward
        self._parameters = [parameter.name for parameter in call.program.parameters]
        self._fixed = {name: value for name, value in call.named.items() if name not in self._parameters}
        self._results = _new_results(call.program)
        self._differentiable = backward is not None and is_functional(call)
        written = [f"a{self._parameters.index(name)}" for name in call.written]
        name = _fresh_name(call.program)
        self._definition = torch.library.custom_op(
            f"tilec::{name}", self._run, mutates_args=written, schema=self._schema(written)
        )
        self._definition.register_fake(lambda *arguments: self._new(allocate_results(self._program, arguments)))
        if backward and self._differentiable:
            rule = Rule(call, backward)
            self._definition.register_autograd(rule.gradients, setup_context=rule.save)
        self.overload = getattr(torch.ops.tilec, name).default

    def apply(self, call: Call) -> Any:
        """What the kernel returns for this call."""
        run = self._call if self._differentiable else tracked(call, self._call, self._backward)
        return run(*call.arguments)

    def _call(self, *arguments: Any) -> Any:
        return _assembled(self._program, arguments, as_tuple(self.overload(*arguments)))

    def _schema(self, written: Sequence[str]) -> str:
        def declared(name: str, parameter: Tensor | Value) -> str:
            if isinstance(parameter, Tensor):
                return f"Tensor({name}!) {name}" if name in written else f"Tensor {name}"
            return f"{'float' if parameter.dtype.kind == 'float' else 'SymInt'} {name}"

        parameters = ", ".join(declared(f"a{at}", each) for at, each in enumerate(self._program.parameters))
        results = ", ".join("Tensor" for _ in self._results)
        return f"({parameters}) -> {results if len(self._results) == 1 else f'({results})'}"

    def _run(self, *arguments: Any) -> Any:
        return self._new(self._eager(**self._fixed, **dict(zip(self._parameters, arguments))))

    def _new(self, output: Any) -> Any:
        """The operator's share of what the kernel returned."""
        known = dict(zip(self._program.returned, as_tuple(output)))
        return _packed(tuple(known[each] for each in self._results))


def allocate_results(program: Program, arguments: Sequence[Any]) -> Any:
    """What the program would return, uninitialised. The arguments' sizes may be symbolic."""
    device = next((each.device for each in arguments if isinstance(each, torch.Tensor)), None)
    values, made = read_arguments(program, arguments), definitions(program.body)

    def size(value: Value) -> Any:
        if value in values:
            return values[value]
        op = made[value]
        if isinstance(op, Const):
            return op.value
        if isinstance(op, TileSize) and op.tiling.fixed:
            return op.tiling.fixed
        if not isinstance(op, Map):
            message = f"the shape of a result of {program.name} depends on a tile size, so it cannot be traced"
            raise CompileError(message, op.location, "fix that size with tc.tiles(..., size=)")
        result = _SYMBOLIC.get(op.function, FUNCTIONS[op.function].scalar)(*map(size, op.operands))
        values[value] = torch.sym_int(result) if op.function == "cast" and value.dtype.kind == "int" else result
        return values[value]

    new = [
        torch.empty([size(each) for each in tensor.sizes], dtype=TORCH_DTYPES[tensor.dtype], device=device)
        for tensor in _new_results(program)
    ]
    return _assembled(program, arguments, tuple(new))


def _new_results(program: Program) -> list[Tensor]:
    return [each for each in dict.fromkeys(program.returned) if each not in program.parameters]


def _assembled(program: Program, arguments: Sequence[Any], new: tuple[torch.Tensor, ...]) -> Any:
    known = dict(zip((*program.parameters, *_new_results(program)), (*arguments, *new)))
    results = tuple(known[each] for each in program.returned)
    return results if isinstance(program.returns, tuple) else _packed(results)


def _packed(results: tuple[torch.Tensor, ...]) -> Any:
    return results if len(results) > 1 else results[0] if results else None


def _fresh_name(program: Program) -> str:
    """torch's caches know an operator by its name alone, so the name changes with the program."""
    words = re.findall("[A-Za-z][A-Za-z0-9]*", program.name) or ["kernel"]
    stem = "_".join([*words, digest([print_program(program)])[:12]])
    name = next(name for n in itertools.count() if (name := f"{stem}_{n}" if n else stem) not in _names)
    _names.add(name)
    return name
