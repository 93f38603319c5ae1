"""Derived gradients in autograd. The forward pass that saves, and the backward, are kernels like any other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from tilec.autodiff import Derivation, NotDifferentiable, derive
from tilec.errors import TilecError
from tilec.ir import Program, Tensor
from tilec.ir.evaluate import read_arguments
from tilec.language import Definition, Parameter
from tilec.runtime.arguments import TORCH_DTYPES, Call
from tilec.runtime.guards import Run, as_tuple
from tilec.runtime.selection import chosen_backend, use_backend, use_schedule

# Makes a kernel of a program. It is told whether that is the forward pass, which keeps a pinned schedule.
KernelMaker = Callable[[Definition, Program, bool], Run]

derivation_of = lru_cache(maxsize=256)(derive)


def definition_of(kernel: Definition, program: Program) -> Definition:
    """The signature of a program that was derived from the kernel."""
    parameters = tuple(
        Parameter(each.name, "tensor" if isinstance(each, Tensor) else each.dtype.kind, kernel.location)  # type: ignore[arg-type]
        for each in program.parameters
    )
    return replace(kernel, name=program.name, parameters=parameters, examples=(), python_function=None)


def bind_program(definition: Definition, program: Program, named: Mapping[str, Any]) -> Call:
    """The arguments come from a call that was checked."""
    arguments = [named[each.name] for each in program.parameters]
    sizes: dict[str, Any] = {
        value.name: n for value, n in read_arguments(program, arguments).items() if value.dtype.kind == "int"
    }
    device = next(each.device for each in arguments if isinstance(each, torch.Tensor))
    return Call(definition, program, dict(named), sizes | dict(program.whole), device)


def backward_arguments(derivation: Derivation, known: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not gradients, out of the arguments and the results of the forward pass."""
    found = {
        each.value.name: (known[each.tensor.name].shape[each.dim] - each.offset) // each.scale
        for each in derivation.dimensions
    }
    names = (each.name for each in derivation.backward.parameters)
    return found | {name: known[name] for name in names if name not in found and name not in derivation.incoming}


@dataclass(frozen=True)
class Passes:
    """What gives the gradients of one program's call, for one set of arguments that want them."""

    derivation: Derivation
    names: list[str]  # of the arguments
    results: list[Tensor]  # the new ones
    forward: Run | None
    backward: Run

    def known(self, arguments: Sequence[Any], outputs: Sequence[torch.Tensor]) -> dict[str, Any]:
        made = self.derivation.forward.returned if self.derivation.forward else self.results
        return dict(zip(self.names, arguments)) | {tensor.name: value for tensor, value in zip(made, outputs)}

    def gradients(self, given: Mapping[str, Any], incoming: Sequence[Any], shapes: Sequence[Any]) -> list[Any]:
        """For each argument, or None. `incoming` and `shapes` are those of the results."""
        derivation, named = self.derivation, dict(given)
        some = next(each for each in incoming if each is not None)
        positions = {result.name: position for position, result in enumerate(self.results)}
        for name, result in derivation.incoming.items():
            at = positions[result]
            gradient = incoming[at]
            if gradient is None:
                gradient = torch.zeros(shapes[at], dtype=TORCH_DTYPES[self.results[at].dtype], device=some.device)
            # The gradient of a sum has strides of 0, which TMA cannot follow.
            named[name] = gradient.contiguous() if any(stride == 0 for stride in gradient.stride()) else gradient
        with use_schedule(None):  # a schedule that is pinned around `backward()` names the loops of the forward pass
            outputs = as_tuple(self.backward(**named))
        for location, flags in zip(derivation.checks, outputs[len(derivation.wanted) :], strict=True):
            message = f"{location}: no gradient is derived where this loop's ranges overlap or leave their tensor"
            torch._assert_async(flags[-1], message)
        found = dict(zip(derivation.wanted, outputs))
        return [found.get(name) for name in self.names]


class Derived:
    """The derived gradients of one kernel."""

    def __init__(self, definition: Definition, make_kernel: KernelMaker) -> None:
        self._definition, self._make_kernel = definition, make_kernel
        self._passes: dict[tuple[Program, tuple[str, ...]], Passes | str] = {}

    def passes(self, program: Program, wanted: tuple[str, ...]) -> Passes | str:
        """Or why there are none."""
        if (program, wanted) not in self._passes:
            self._passes[program, wanted] = self._derive(program, wanted)
        return self._passes[program, wanted]

    def _derive(self, program: Program, wanted: tuple[str, ...]) -> Passes | str:
        try:
            derivation = derivation_of(program, wanted)
        except NotDifferentiable as error:
            return str(error)
        saving, forward = derivation.forward, None
        if saving:
            forward = self._make_kernel(definition_of(self._definition, saving), saving, True)
        backward = self._make_kernel(definition_of(self._definition, derivation.backward), derivation.backward, False)
        return Passes(derivation, [each.name for each in program.parameters], program.new_results, forward, backward)


class DerivedFunction(torch.autograd.Function):
    """Its inputs are the arguments, a function that gives the kernel's new results, and the `Passes`.

    Its outputs are those results and then the tensors that the forward pass saved, which puts all that the backward
    reads in autograd's graph. The backward is a kernel with no gradient. So under `create_graph=True` its results
    refuse a derivative by anything that they depend on, and only if one is asked for.
    """

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        *arguments, run, passes = given
        outputs = as_tuple((passes.forward or run)(*arguments))
        kept = backward_arguments(passes.derivation, passes.known(arguments, outputs))
        tensors = {name: value for name, value in kept.items() if isinstance(value, torch.Tensor)}
        ctx.passes, ctx.backend, ctx.shapes = passes, chosen_backend.get(), [each.shape for each in outputs]
        ctx.scalars, ctx.tensor_names = {name: kept[name] for name in kept if name not in tensors}, list(tensors)
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        if all(each is None for each in incoming):
            return (None,) * (len(ctx.passes.names) + 2)
        # Only a second derivative reaches a saved tensor, and only under a tracer, which puts off the refusal.
        if any(each is not None for each in incoming[len(ctx.passes.results) :]):
            raise TilecError(no_second_derivative(ctx.passes.derivation.backward.name))
        given = ctx.scalars | dict(zip(ctx.tensor_names, ctx.saved_tensors))
        with use_backend(ctx.backend) if ctx.backend else nullcontext():
            return *ctx.passes.gradients(given, incoming, ctx.shapes), None, None


def no_second_derivative(name: str) -> str:
    return (
        f"{name} is derived, and cannot be differentiated again, as a second derivative asks\n"
        "hint: attach a backward that calls kernels, with `with_backward`"
    )


class DerivedRule:
    """The two steps of an autograd.Function for torch.func. It keeps the arguments, and runs the forward pass again."""

    def __init__(self, call: Call, derived: Derived) -> None:
        self._program, self._names, self._derived = call.program, call.names, derived

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.scalars = [None if isinstance(each, torch.Tensor) else each for each in inputs]
        ctx.save_for_backward(*(each for each in inputs if isinstance(each, torch.Tensor)), *output)
        ctx.backend = chosen_backend.get()

    def gradients(self, ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        wanted = tuple(name for name, needed in zip(self._names, ctx.needs_input_grad) if needed)
        passes = self._derived.passes(self._program, wanted)
        if isinstance(passes, str):
            raise TilecError(passes)
        saved = iter(ctx.saved_tensors)
        arguments = [next(saved) if each is None else each for each in ctx.scalars]
        results = tuple(saved)
        with use_backend(ctx.backend) if ctx.backend else nullcontext():
            outputs = as_tuple(passes.forward(*arguments)) if passes.forward else results
            given = backward_arguments(passes.derivation, passes.known(arguments, outputs))
            return tuple(passes.gradients(given, incoming, [each.shape for each in results]))
