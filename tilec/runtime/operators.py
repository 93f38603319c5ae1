"""A checked program as a `torch.library` operator, which is how torch's tracers see a kernel.

Its schema and its fake implementation come from the IR. When it runs, it makes an ordinary eager call,
so the backend and the schedule are chosen then, from the real tensors.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilec.cache import digest
from tilec.errors import CompileError, TilecError
from tilec.ir import Const, Map, Program, Tensor, TileSize, Value
from tilec.ir.evaluate import read_arguments
from tilec.ir.functions import FUNCTIONS
from tilec.ir.printer import print_program
from tilec.ir.walk import definitions
from tilec.runtime.arguments import TORCH_DTYPES, Call, bind, refusal
from tilec.runtime.gradients import Gradient, refuse_tangents, tracked
from tilec.runtime.guards import Run, as_tuple, assembled, packed
from tilec.runtime.tensors import belongs_to_tracer, is_wrapper
from tilec.runtime.transforms import Transformable

# Python's `max` and `min` would compare a symbolic size, and so make the graph depend on which side is larger.
_SYMBOLIC: dict[str, Callable[..., Any]] = {"maximum": torch.sym_max, "minimum": torch.sym_min}
# These take the place of custom_op's own rule, which drops tangents, and gradients that flow into a written argument.
_AUTOGRAD_KEYS = [f"Autograd{device}" for device in ("CPU", "CUDA", "Meta", "MPS", "XPU", "XLA", "HPU", "PrivateUse1")]
_names: set[str] = set()
_library = torch.library.Library("tilec", "FRAGMENT")


class Operator:
    """It takes the program's run-time arguments, and returns the results that are not among them."""

    def __init__(self, call: Call, eager: Run, backward: Gradient) -> None:
        self._definition, self._program, self._unchanged = call.definition, call.program, call.unchanged
        self._eager = eager
        self._parameters, self._written = call.names, call.written
        self._fixed = {name: value for name, value in call.named.items() if name not in self._parameters}
        self._results = call.program.new_results
        written = [f"a{self._parameters.index(name)}" for name in call.written]
        name = _fresh_name(call.program)
        self._registered = torch.library.custom_op(
            f"tilec::{name}", self._launch, mutates_args=written, schema=self._schema(written)
        )
        self._registered.register_fake(lambda *arguments: self._new(allocate_results(self._program, arguments)))
        self.overload = getattr(torch.ops.tilec, name).default
        self._tracked = tracked(call, self._whole_below_autograd, backward)
        for key in _AUTOGRAD_KEYS:
            _library.impl(name, self._autograd, key)
        # This dispatch key comes before every transform of torch.func, also where a traced graph calls the operator.
        transformable = Transformable(call, self.overload, backward)
        _library.impl(name, lambda *arguments: packed(transformable(*arguments)), "FuncTorchDynamicLayerFrontMode")

    def run(self, *arguments: Any) -> Any:
        """What the kernel returns for these run-time arguments, by way of torch's dispatcher."""
        try:
            output = self.overload(*arguments)
        except (TilecError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, TypeError, AssertionError) as error:
            for name, value in zip(self._parameters, arguments):
                if isinstance(value, torch.Tensor) and is_wrapper(value) and not belongs_to_tracer(value):
                    message = f"is a {type(value).__name__} that wraps other values and cannot run a kernel: {error}"
                    hint = "pass a plain tensor, such as a DTensor's .to_local()"
                    raise refusal(self._definition, name, message, hint) from error
            raise
        return assembled(self._program, arguments, as_tuple(output))

    def _schema(self, written: Sequence[str]) -> str:
        def declared(name: str, parameter: Tensor | Value) -> str:
            if isinstance(parameter, Tensor):
                return f"Tensor({name}!) {name}" if name in written else f"Tensor {name}"
            return f"{'float' if parameter.dtype.kind == 'float' else 'SymInt'} {name}"

        parameters = ", ".join(declared(f"a{at}", each) for at, each in enumerate(self._program.parameters))
        results = ", ".join("Tensor" for _ in self._results)
        if len(self._results) != 1:
            results = f"({results})"
        return f"({parameters}) -> {results}"

    def _autograd(self, *arguments: Any) -> Any:
        refuse_tangents(self._definition, dict(zip(self._parameters, arguments)))
        if any(isinstance(each, torch.Tensor) and each.requires_grad for each in arguments):
            return self._new(self._tracked(*arguments))
        return self._below_autograd(*arguments)

    def _below_autograd(self, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*arguments)

    def _whole_below_autograd(self, *arguments: Any) -> Any:
        return assembled(self._program, arguments, as_tuple(self._below_autograd(*arguments)))

    def _launch(self, *arguments: Any) -> Any:
        named = self._fixed | dict(zip(self._parameters, arguments))
        if self._unchanged and not self._unchanged():
            self._require_same_interface(bind(self._definition, named))
        return self._new(self._eager(**named))

    def _require_same_interface(self, call: Call) -> None:
        """A graph that was traced before a helper or a global changed runs the new program, if that fits in it."""
        same_results = _interface(call.program, call.arguments) == _interface(self._program, call.arguments)
        if not same_results or set(call.written) != set(self._written):
            raise TilecError(
                f"since this graph was traced, a helper or a global has changed what {call.definition.name} "
                "returns or writes",
                hint="trace or export it again",
            )

    def _new(self, output: Any) -> Any:
        """The kernel's results that are not among its arguments, each once."""
        known = dict(zip(self._program.returned, as_tuple(output)))
        return packed(tuple(known[each] for each in self._results))


def allocate_results(program: Program, arguments: Sequence[Any]) -> Any:
    """What the program would return, uninitialised. The arguments' sizes may be symbolic."""
    device = next((each.device for each in arguments if isinstance(each, torch.Tensor)), None)
    new = [
        torch.empty(shape, dtype=TORCH_DTYPES[tensor.dtype], device=device)
        for tensor, shape in _result_shapes(program, arguments).items()
    ]
    return assembled(program, arguments, tuple(new))


def _interface(program: Program, arguments: Sequence[Any]) -> object:
    """What a traced graph assumes about the results: which are arguments or repeats, and the others' types."""
    shapes = _result_shapes(program, arguments)
    tensors = [*program.parameters, *shapes]
    sources = [tensors.index(each) for each in program.returned]
    return sources, [(tensor.dtype, shape) for tensor, shape in shapes.items()]


def _result_shapes(program: Program, arguments: Sequence[Any]) -> dict[Tensor, list[Any]]:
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
            message = f"the shape of a result of {program.name} depends on a tile size, so it is unknown until it runs"
            raise CompileError(
                message, op.location, "to trace it or use meta tensors, fix that size with tc.tiles(..., size=)"
            )
        result = _SYMBOLIC.get(op.function, FUNCTIONS[op.function].scalar)(*map(size, op.operands))
        values[value] = torch.sym_int(result) if op.function == "cast" and value.dtype.kind == "int" else result
        return values[value]

    return {tensor: [size(each) for each in tensor.sizes] for tensor in program.new_results}


def _fresh_name(program: Program) -> str:
    """torch's caches know an operator by its name alone, so the name changes with the program."""
    words = re.findall("[A-Za-z][A-Za-z0-9]*", program.name) or ["kernel"]
    stem = "_".join([*words, digest([print_program(program)])[:12]])
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
    name = next(each for each in candidates if each not in _names)
    _names.add(name)
    return name
