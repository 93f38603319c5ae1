"""Kernels in autograd: through the backward that was attached or derived, or to an error if there can be none."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from tilec.errors import TilecError
from tilec.ir import Store
from tilec.ir.walk import walk
from tilec.language import Definition
from tilec.runtime.arguments import Call, refusal
from tilec.runtime.derived import Derived, DerivedFunction, no_second_derivative
from tilec.runtime.guards import Run, as_tuple, assembled
from tilec.runtime.selection import chosen_backend, use_backend

Gradients = Mapping[str, torch.Tensor | None]

_EXTRAS = ("needs", "result")


@dataclass(frozen=True)
class Backward:
    """A user's function, and what its signature asks for."""

    function: Callable[..., Gradients]
    arguments: tuple[str, ...]  # the kernel's arguments that it takes
    extras: tuple[str, ...]  # which of `needs` and `result` it takes

    @staticmethod
    def of(definition: Definition, function: Callable[..., Gradients]) -> Backward:
        parameters = list(inspect.signature(function).parameters.values()) if callable(function) else []
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        if not parameters or parameters[0].kind not in positional:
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
    """A backward function fitted to one program, as the two steps of an autograd.Function."""

    def __init__(self, call: Call, backward: Backward) -> None:
        self._backward, self._name = backward, call.definition.name
        self._names = call.names
        self._fixed = {name: call.named[name] for name in backward.arguments if name not in self._names}
        self._several = isinstance(call.program.returns, tuple)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        wanted = {name: value for name, value in zip(self._names, inputs) if name in self._backward.arguments}
        tensors = {name: value for name, value in wanted.items() if isinstance(value, torch.Tensor)}
        ctx.scalars = {name: value for name, value in wanted.items() if name not in tensors}
        ctx.tensor_names, ctx.backend = list(tensors), chosen_backend.get()
        results = as_tuple(output) if "result" in self._backward.extras else ()
        ctx.save_for_backward(*tensors.values(), *results)
        ctx.set_materialize_grads(False)

    def gradients(self, ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """A gradient, or None, for each of the program's parameters."""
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


Gradient = Backward | Derived | None  # where a kernel's gradients come from; one that was itself derived has none


def why_not_differentiable(call: Call, backward: Gradient) -> str | None:
    """What is known without deriving anything. A backward function needs new results, each returned once."""
    results, name = call.program.returned, call.definition.name
    if backward is None:
        return no_second_derivative(name)
    if call.written:
        store = next(op for op in walk(call.program.body) if isinstance(op, Store) and op.tensor.name in call.written)
        message = f"{name} writes its argument `{store.tensor.name}`, so no gradient can flow through it"
        return str(TilecError(message, store.location, "return a new tensor, or call it under torch.no_grad()"))
    if isinstance(backward, Backward) and (not results or len(call.program.new_results) != len(results)):
        return f"{name} returns an argument, a result twice or nothing, so its backward function cannot be used"
    return None


def no_forward_mode(definition: Definition, name: str | None = None) -> TilecError:
    argument = f"`{name}`" if name else "an argument"
    return TilecError(
        f"{definition.name} has no forward-mode derivative, but {argument} has a tangent",
        hint="detach it, or call the kernel inside a torch.autograd.Function that defines `jvp`",
    )


def refuse_tangents(definition: Definition, named: Mapping[str, Any]) -> None:
    """Raises if an argument is a dual tensor of forward-mode autograd, whose tangent the kernel would drop."""
    if forward_ad._current_level < 0:
        return
    for name, value in named.items():
        if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise no_forward_mode(definition, name)


def tracked(call: Call, run: Run, backward: Gradient) -> Run:
    """`run`, recorded by autograd. It is for arguments of which some require a gradient, and keeps none alive."""
    if obstacle := why_not_differentiable(call, backward):
        return _refusing(call, run, obstacle)
    if isinstance(backward, Derived):
        return _deriving(call, run, backward)
    assert backward
    rule = Rule(call, backward)

    def differentiable(*arguments: Any) -> Any:
        return _Differentiable.apply(*arguments, run, rule) if torch.is_grad_enabled() else run(*arguments)

    return differentiable


def _deriving(call: Call, run: Run, derived: Derived) -> Run:
    program, names, results = call.program, call.names, call.program.new_results
    tensors = [names.index(name) for name in call.tensors]
    refusing = _refusing(call, run, "")
    if not any(result.dtype.kind == "float" for result in results):
        return run

    def only_new(*arguments: Any) -> tuple[torch.Tensor, ...]:
        known = dict(zip(program.returned, as_tuple(run(*arguments))))
        return tuple(known[result] for result in results)

    def differentiable(*arguments: Any) -> Any:
        if not torch.is_grad_enabled():
            return run(*arguments)
        passes = derived.passes(program, tuple(names[at] for at in tensors if arguments[at].requires_grad))
        if isinstance(passes, str):
            return refusing(*arguments, message=passes)
        outputs = DerivedFunction.apply(*arguments, only_new, passes)
        return assembled(program, arguments, outputs[: len(results)])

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
        return None, None, *refused_gradients(gradient, ctx.inputs, ctx.message)


def refused_gradients(
    gradient: torch.Tensor, inputs: Sequence[tuple[torch.Size, torch.dtype] | None], message: str
) -> list[torch.Tensor | None]:
    """Raises, or under a tracer gives gradients of these shapes and dtypes that raise when they are computed."""
    if torch._C._are_functorch_transforms_active() or torch._C._functorch.is_functorch_wrapped_tensor(gradient):
        raise TilecError(message)
    return [each and _refuse(gradient, *each, message) for each in inputs]


@torch.library.custom_op("tilec::refuse_gradient", mutates_args=())
def _refuse(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype, message: str) -> torch.Tensor:
    """An operator, because torch.compile traces a backward pass whether or not anybody will run it."""
    raise TilecError(message)


@_refuse.register_fake
def _(gradient: torch.Tensor, shape: list[int], dtype: torch.dtype, message: str) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _refusing(call: Call, run: Run, message: str) -> Run:
    """`run`, whose results raise `message` when autograd reaches them."""
    definition, names = call.definition, call.names
    written = [names.index(name) for name in call.written]
    tensors = [names.index(name) for name in call.tensors]

    def checked(*arguments: Any, message: str = message) -> Any:
        if not torch.is_grad_enabled():
            return run(*arguments)
        needing = [position for position in tensors if arguments[position].requires_grad]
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
