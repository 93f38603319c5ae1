"""What must be done at every call, because it depends on addresses or on autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilec.errors import TilecError
from tilec.runtime.arguments import Call, refusal
from tilec.runtime.overlap import Footprint, overlaps

Run = Callable[..., Any]


def guarded(call: Call, run: Run) -> Run:
    """`run`, for any arguments with the shapes, strides and `requires_grad` of these. It keeps none of them alive."""
    names = [parameter.name for parameter in call.program.parameters]
    written = [names.index(name) for name in call.written]
    if written:
        run = _refusing_overlap(call, run, names, written)
    tracked = [names.index(name) for name, tensor in call.tensors.items() if tensor.requires_grad]
    return _refusing_backward(call, run, names, written, tracked) if tracked else run


def _refusing_overlap(call: Call, run: Run, names: list[str], written: list[int]) -> Run:
    definition = call.definition
    prints = {names.index(name): Footprint.of(tensor) for name, tensor in call.tensors.items() if tensor.numel()}
    neighbours = [
        (target, prints[target].extent, [(other, -each.extent) for other, each in prints.items() if other != target])
        for target in written
        if target in prints and call.device.type != "meta"
    ]
    increment_version = torch.autograd.graph.increment_version

    def checked(*arguments: Any) -> Any:
        for target, after, others in neighbours:
            address = arguments[target].data_ptr()
            for other, before in others:
                distance = arguments[other].data_ptr() - address
                if before < distance < after and overlaps(prints[target], prints[other], distance):
                    message = f"is written, but it shares memory with `{names[other]}`"
                    raise refusal(definition, names[target], message, hint="pass a clone of one of them")
            increment_version(arguments[target])  # so that autograd notices if it had saved the old values
        return run(*arguments)

    return checked


class _NoBackward(torch.autograd.Function):
    """Ties a result to the inputs that need gradients, so that asking for them is an error and not a zero."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, name: str, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.kernel_name = name
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        message = f"{ctx.kernel_name} has no backward pass, so no gradient can flow through it"
        raise TilecError(message, hint="detach its inputs, or call it under torch.no_grad()")


def _refusing_backward(call: Call, run: Run, names: list[str], written: list[int], tracked: list[int]) -> Run:
    definition = call.definition

    def checked(*arguments: Any) -> Any:
        if not torch.is_grad_enabled():
            return run(*arguments)
        for position in set(written) & set(tracked):
            message = "is written in place, but it requires a gradient"
            raise refusal(definition, names[position], message, hint="call the kernel under torch.no_grad()")
        with torch.no_grad():
            result = run(*(each.detach() if position in tracked else each for position, each in enumerate(arguments)))
        inputs = [arguments[position] for position in tracked]
        for tensor in (*as_tuple(result), *(arguments[position] for position in written)):
            if tensor.is_floating_point() and not tensor.requires_grad:
                _NoBackward.apply(tensor, definition.name, *inputs)
        return result

    return checked


def as_tuple(result: torch.Tensor | tuple[torch.Tensor, ...] | None) -> tuple[torch.Tensor, ...]:
    return () if result is None else result if isinstance(result, tuple) else (result,)
