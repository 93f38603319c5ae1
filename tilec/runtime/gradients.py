"""Kernels in autograd: through the backward function that was attached, or to an error if there is none."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from tilec.errors import TilecError
from tilec.language import Definition
from tilec.runtime.arguments import Call, refusal
from tilec.runtime.guards import Run, as_tuple
from tilec.runtime.selection import chosen_backend, use_backend

Gradients = Mapping[str, torch.Tensor | None]

_EXTRAS = ("needs", "result")


@dataclass(frozen=True)
class Backward:
    """A user's function, and what its signature asks for."""

    function: Callable[..., Gradients]
    arguments: tuple[str, ...]  # of the kernel
    extras: tuple[str, ...]

    @staticmethod
    def of(definition: Definition, function: Callable[..., Gradients]) -> Backward:
        parameters = list(inspect.signature(function).parameters.values()) if callable(function) else []
        if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
            hint = "write it like `def backward(grad, x): return {'x': ...}`"
            raise TilecError(
                f"the backward of {definition.name} must be a function of the result's gradient", hint=hint
            )
        extras = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY and p.name in _EXTRAS]
        names = [parameter.name for parameter in definition.parameters]
        others = [p for p in parameters[1:] if p.name not in extras]
        for each in others:
            if each.name not in names and each.default is each.empty:
                hint = f"it may take {', '.join(names)}, and after `*`, `needs` and `result`"
                raise TilecError(f"the backward of {definition.name} takes an unknown `{each.name}`", hint=hint)
        return Backward(function, tuple(each.name for each in others if each.name in names), tuple(extras))


class Rule:
    """A backward function fitted to one program, as the two hooks that autograd asks for."""

    def __init__(self, call: Call, backward: Backward) -> None:
        self._backward, self._name = backward, call.definition.name
        self._names = [parameter.name for parameter in call.program.parameters]
        self._fixed = {name: call.named[name] for name in backward.arguments if name not in self._names}
        self._several = isinstance(call.program.returns, tuple)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        wanted = {name: value for name, value in zip(self._names, inputs) if name in self._backward.arguments}
        tensors = {name: value for name, value in wanted.items() if isinstance(value, torch.Tensor)}
        ctx.scalars = {name: value for name, value in wanted.items() if name not in tensors}
        ctx.tensor_names, ctx.backend = list(tensors), chosen_backend.get()
        ctx.save_for_backward(*tensors.values(), *(as_tuple(output) if "result" in self._backward.extras else ()))
        ctx.set_materialize_grads(False)

    def gradients(self, ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """One for each of the program's parameters."""
        if all(each is None for each in incoming):
            return (None,) * len(self._names)
        needs = frozenset(name for name, needed in zip(self._names, ctx.needs_input_grad) if needed)
        saved = ctx.saved_tensors
        given = {**self._fixed, **ctx.scalars, **dict(zip(ctx.tensor_names, saved))}
        if "needs" in self._backward.extras:
            given["needs"] = needs
        if "result" in self._backward.extras:
            given["result"] = saved[len(ctx.tensor_names) :] if self._several else saved[-1]
        with use_backend(ctx.backend) if ctx.backend else nullcontext():
            found = self._backward.function(incoming if self._several else incoming[0], **given)
        if not isinstance(found, Mapping):
            raise TilecError(f"the backward of {self._name} must return a dict of gradients by argument name")
        for name in sorted(needs):
            if found.get(name) is None:
                message = f"the backward of {self._name} gave no gradient for `{name}`, which requires one"
                raise TilecError(message, hint=f"return one, or pass `{name}` detached")
        return tuple(found[name] if name in needs else None for name in self._names)


def is_functional(call: Call) -> bool:
    """Whether it only makes new tensors, and returns each once."""
    results = call.program.returned
    return not call.written and len(set(results) - set(call.program.parameters)) == len(results) > 0


def tracked(call: Call, run: Run, backward: Backward | None) -> Run:
    """`run`, for any arguments with the `requires_grad` of these. It keeps none of them alive."""
    if not any(tensor.requires_grad for tensor in call.tensors.values()):
        return run
    if backward is None or not is_functional(call):
        reason = "has no backward pass" if backward is None else "writes or returns an argument, or a result twice"
        return _refusing(call, run, f"{call.definition.name} {reason}, so no gradient can flow through it")
    rule = Rule(call, backward)

    def differentiable(*arguments: Any) -> Any:
        return _Differentiable.apply(*arguments, run, rule) if torch.is_grad_enabled() else run(*arguments)

    return differentiable


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        *arguments, run, ctx.rule = given
        output = run(*arguments)
        ctx.rule.save(ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        return *ctx.rule.gradients(ctx, *incoming), None, None


class _Refused(torch.autograd.Function):
    """Ties a result to the inputs that need gradients, so that asking for them is an error and not a zero."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, message: str, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.message, ctx.inputs = message, [(each.shape, each.dtype) for each in inputs]
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, None, *(_refuse(gradient, shape, dtype, ctx.message) for shape, dtype in ctx.inputs)


@torch.library.custom_op("tilec::refuse_gradient", mutates_args=())
def _refuse(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype, message: str) -> torch.Tensor:
    """An operator, because torch.compile traces a backward pass whether or not anybody will run it."""
    raise TilecError(message, hint="attach one with `with_backward`, detach the inputs, or use torch.no_grad()")


@_refuse.register_fake
def _(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype, message: str) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _refusing(call: Call, run: Run, message: str) -> Run:
    definition, names = call.definition, [parameter.name for parameter in call.program.parameters]
    written = [names.index(name) for name in call.written]
    needing = [names.index(name) for name, tensor in call.tensors.items() if tensor.requires_grad]

    def checked(*arguments: Any) -> Any:
        if not torch.is_grad_enabled():
            return run(*arguments)
        for position in set(written) & set(needing):
            fault = "is written in place, but it requires a gradient"
            raise refusal(definition, names[position], fault, hint="call the kernel under torch.no_grad()")
        with torch.no_grad():
            result = run(*arguments)
        inputs = [arguments[position] for position in needing]
        for tensor in (*as_tuple(result), *(arguments[position] for position in written)):
            if tensor.is_floating_point() and not tensor.requires_grad:
                _Refused.apply(tensor, message, *inputs)
        return result

    return checked
