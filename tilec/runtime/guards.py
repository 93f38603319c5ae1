"""What must be done at every call, because it depends on addresses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilec.runtime.arguments import Call, refusal
from tilec.runtime.overlap import Footprint, overlaps, overlaps_itself

Run = Callable[..., Any]


def guarded(call: Call, run: Run) -> Run:
    """`run`, for any arguments with the shapes and strides of these. It keeps none of them alive."""
    names = [parameter.name for parameter in call.program.parameters]
    written = [names.index(name) for name in call.written]
    if not written:
        return run
    definition = call.definition
    prints = {names.index(name): Footprint.of(tensor) for name, tensor in call.tensors.items() if tensor.numel()}
    for target in written:
        if target in prints and overlaps_itself(prints[target]):
            tensor = call.tensors[names[target]]
            layout = f"shape {list(tensor.shape)}, strides {list(tensor.stride())}"
            message = f"is written, but some of its elements share memory ({layout})"
            raise refusal(definition, names[target], message, hint="pass a tensor that is not expanded")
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


def as_tuple(result: torch.Tensor | tuple[torch.Tensor, ...] | None) -> tuple[torch.Tensor, ...]:
    return () if result is None else result if isinstance(result, tuple) else (result,)
