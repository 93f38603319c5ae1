"""Kernels under the transforms of `torch.func`.

The transforms see a kernel as a pure function: it writes to copies of its arguments and returns them after its
results, and they are then copied back. Each transform is removed in turn, until plain tensors reach the operator.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch._C._functorch import TransformType
from torch._functorch.pyfunctorch import retrieve_all_functorch_interpreters
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

from tilec.errors import TilecError
from tilec.runtime.arguments import Call, refusal
from tilec.runtime.derived import Derived, DerivedRule
from tilec.runtime.gradients import Backward, Gradient, Rule, no_forward_mode, refused_gradients, why_not_differentiable
from tilec.runtime.guards import Run, as_tuple

Tensors = tuple[torch.Tensor, ...]


class Transformable:
    """An operator, with a rule for each transform."""

    def __init__(self, call: Call, operator: Run, backward: Gradient) -> None:
        self.definition = call.definition
        self.obstacle = why_not_differentiable(call, backward)
        self.rule: Rule | DerivedRule | None = None
        if isinstance(backward, Backward) and not self.obstacle:
            self.rule = Rule(call, backward)
        elif isinstance(backward, Derived) and not self.obstacle:
            self.rule = DerivedRule(call, backward)
        self._operator = operator
        self._names = call.names
        self._written = [call.names.index(name) for name in call.written]

    def __call__(self, *arguments: Any) -> Tensors:
        """The operator's results."""
        outputs = self._pure(arguments)
        count = len(outputs) - len(self._written)
        for position, copy in zip(self._written, outputs[count:]):
            try:
                _write_back(arguments[position], copy)
            except RuntimeError as error:
                message = f"is written, which this transform does not allow: {error}"
                raise refusal(self.definition, self._names[position], message) from error
        return outputs[:count]

    def untransformed(self, *arguments: Any) -> Tensors:
        copies = {position: arguments[position].clone() for position in self._written}
        results = self._operator(*(copies.get(position, each) for position, each in enumerate(arguments)))
        return *as_tuple(results), *copies.values()

    def batched(self, arguments: tuple[Any, ...], dims: tuple[int | None, ...], size: int) -> Tensors:
        """The pure function of each item of a batch, stacked. `dims` has each argument's batch axis."""
        name = self.definition.name
        for position in self._written:
            if dims[position] is None:
                message = "is written, so vmap must map over it too"
                raise refusal(self.definition, self._names[position], message)
        if size == 0:
            raise TilecError(f"vmap cannot map {name} over an empty batch")
        warnings.warn(f"vmap launches {name} once for each item; a batch axis in the kernel is faster", stacklevel=1)
        items = []
        for index in range(size):
            item = tuple(each if dim is None else each.select(dim, index) for each, dim in zip(arguments, dims))
            items.append(self._pure(item))
        return tuple(torch.stack(outputs) for outputs in zip(*items))

    def _pure(self, arguments: tuple[Any, ...]) -> Tensors:
        stack: list[Any] = retrieve_all_functorch_interpreters()  # the innermost transform is last
        kinds = [each.key() for each in stack]
        # torch cannot functionalize an autograd.Function, so that transform is removed here.
        if TransformType.Functionalize in kinds and kinds[-1] != TransformType.Vmap:
            if kinds[-1] != TransformType.Functionalize:
                message = f"{self.definition.name} cannot be differentiated inside torch.func.functionalize"
                raise TilecError(message, hint="apply functionalize first, as in grad(functionalize(f))")
            functionalize = FunctorchFunctionalizeAPI(stack[-1])
            unwrapped: Any = functionalize.unwrap_tensors(arguments)
            with functionalize.redispatch_to_next():
                outputs: Any = self._pure(unwrapped)
            return functionalize.wrap_tensors(outputs)
        return _Pure.apply(*arguments, self)  # type: ignore[no-any-return]


def _write_back(target: torch.Tensor, value: torch.Tensor) -> None:
    if not (torch._is_functional_tensor(target) and torch._is_functional_tensor(value)):
        target.copy_(value)
        return
    # functionalize would turn `copy_` into `aten::copy`, which neither vmap nor grad supports.
    torch._functionalize_replace(target, torch._from_functional_tensor(value))
    torch._functionalize_commit_update(target)
    torch._functionalize_sync(target)


class _Pure(torch.autograd.Function):
    """Its inputs are the operator's arguments and then the `Transformable`."""

    @staticmethod
    def forward(*inputs: Any) -> Any:
        *arguments, kernel = inputs
        return kernel.untransformed(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *arguments, ctx.kernel = inputs
        if ctx.kernel.rule:
            ctx.kernel.rule.save(ctx, arguments, output)
        else:
            ctx.inputs = [(each.shape, each.dtype) if torch.is_tensor(each) else None for each in arguments]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        if ctx.kernel.rule:
            return *ctx.kernel.rule.gradients(ctx, *incoming), None
        needed = [each if wanted else None for each, wanted in zip(ctx.inputs, ctx.needs_input_grad)]
        return *refused_gradients(incoming[0], needed, ctx.kernel.obstacle), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise no_forward_mode(ctx.kernel.definition)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], *inputs: Any) -> Any:
        outputs = inputs[-1].batched(inputs[:-1], dims[:-1], info.batch_size)
        return outputs, (0,) * len(outputs)
