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
from tilec.runtime.gradients import Backward, Rule, is_functional, returned, tracked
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
        self._results = [each for each in dict.fromkeys(returned(call.program)) if each not in call.program.parameters]
        self._differentiable = backward is not None and is_functional(call)
        written = [f"a{self._parameters.index(name)}" for name in call.written]
        name = _fresh_name(call.program)
        self._definition = torch.library.custom_op(
            f"tilec::{name}", self._run, mutates_args=written, schema=self._schema(written)
        )
        self._definition.register_fake(self._allocate)
        if backward and self._differentiable:
            rule = Rule(call, backward)
            self._definition.register_autograd(rule.gradients, setup_context=rule.save)
        self.overload = getattr(torch.ops.tilec, name).default

    def apply(self, call: Call) -> Any:
        """What the kernel returns for this call."""
        run = self._call if self._differentiable else tracked(call, self._call, self._backward)
        return run(*call.arguments)

    def _call(self, *arguments: Any) -> Any:
        program = self._program
        known = dict(zip((*program.parameters, *self._results), (*arguments, *as_tuple(self.overload(*arguments)))))
        results = tuple(known[each] for each in returned(program))
        return results if isinstance(program.returns, tuple) else _packed(results)

    def _schema(self, written: Sequence[str]) -> str:
        def declared(name: str, parameter: Tensor | Value) -> str:
            if isinstance(parameter, Tensor):
                return f"Tensor({name}!) {name}" if name in written else f"Tensor {name}"
            return f"{'float' if parameter.dtype.kind == 'float' else 'SymInt'} {name}"

        parameters = ", ".join(declared(f"a{at}", each) for at, each in enumerate(self._program.parameters))
        results = ", ".join("Tensor" for _ in self._results)
        return f"({parameters}) -> {results if len(self._results) == 1 else f'({results})'}"

    def _run(self, *arguments: Any) -> Any:
        output = self._eager(**self._fixed, **dict(zip(self._parameters, arguments)))
        known = dict(zip(returned(self._program), as_tuple(output)))
        return _packed(tuple(known[each] for each in self._results))

    def _allocate(self, *arguments: Any) -> Any:
        program = self._program
        device = next((each.device for each in arguments if isinstance(each, torch.Tensor)), None)
        values, made = read_arguments(program, arguments), definitions(program.body)

        def size(value: Value) -> Any:
            if value not in values:
                op = made[value]
                if isinstance(op, Map):
                    function = _SYMBOLIC.get(op.function, FUNCTIONS[op.function].scalar)
                    result = function(*map(size, op.operands))
                    values[value] = (
                        torch.sym_int(result) if op.function == "cast" and value.dtype.kind == "int" else result
                    )
                elif isinstance(op, TileSize) and op.tiling.fixed:
                    values[value] = op.tiling.fixed
                elif isinstance(op, Const):
                    values[value] = op.value
                else:
                    message = f"the shape of a result of {program.name} depends on a tile size, so it cannot be traced"
                    raise CompileError(message, op.location, "fix that size with tc.tiles(..., size=)")
            return values[value]

        shapes = [[size(each) for each in tensor.sizes] for tensor in self._results]
        dtypes = [TORCH_DTYPES[tensor.dtype] for tensor in self._results]
        return _packed(tuple(torch.empty(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes)))


def _packed(results: tuple[torch.Tensor, ...]) -> Any:
    return results if len(results) > 1 else results[0] if results else None


def _fresh_name(program: Program) -> str:
    """torch's caches know an operator by its name alone, so the name changes with the program."""
    words = re.findall("[A-Za-z][A-Za-z0-9]*", program.name) or ["kernel"]
    stem = "_".join([*words, digest([print_program(program)])[:12]])
    name = next(name for n in itertools.count() if (name := f"{stem}_{n}" if n else stem) not in _names)
    _names.add(name)
    return name
