"""Finds the dimensions of a call from its tensors' shapes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tilec.errors import ArgumentError, CompileError
from tilec.language.definition import Definition, Parameter
from tilec.language.sizes import evaluate, linear, names_in


@dataclass(frozen=True)
class Reading:
    """A dimension is `(shape[dim] - offset) // scale` of this argument."""

    parameter: Parameter
    dim: int
    scale: int
    offset: int


def readings(parameters: Collection[Parameter]) -> dict[str, Reading]:
    """Where each dimension of these tensors is read: from the first axis that has it bare, if one does."""
    found: dict[str, Reading] = {}
    for bare in (True, False):
        for parameter in parameters:
            for dim, size in enumerate(parameter.sizes):
                name, scale, offset = linear(size) or (None, 0, 0)
                if name and scale > 0 and ((scale, offset) == (1, 0) or not bare):
                    found.setdefault(name, Reading(parameter, dim, scale, offset))
    for parameter in parameters:
        for name in names_in(parameter.sizes):
            if name not in found:
                raise CompileError(
                    f"the dimension `{name}` cannot be worked out from the arguments' shapes",
                    parameter.location,
                    f"give some tensor that is present an axis of size `{name}`, or such as `2 * {name} + 1`",
                )
    return found


def _spelled(parameter: Parameter) -> str:
    return f"[{', '.join(map(str, parameter.sizes))}]"


def _present(definition: Definition, shapes: Mapping[str, tuple[int, ...]]) -> list[Parameter]:
    tensors = [parameter for parameter in definition.parameters if parameter.kind == "tensor"]
    for parameter in tensors:
        name, shape = parameter.name, shapes.get(parameter.name)
        if shape is None and not parameter.optional:
            raise ArgumentError(f"`{definition.name}` needs a tensor for `{name}`", parameter.location, "pass one")
        if shape is not None and len(shape) != len(parameter.sizes):
            raise ArgumentError(
                f"`{name}` must have rank {len(parameter.sizes)}, {_spelled(parameter)}, but has shape {list(shape)}",
                parameter.location,
                "reshape it, or add and remove axes with unsqueeze and squeeze",
            )
    return [parameter for parameter in tensors if parameter.name in shapes]


def bind_sizes(definition: Definition, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The size of each dimension, given the shapes of the tensors that are present."""
    present = _present(definition, shapes)
    read = readings(present)
    sizes = {}
    for name, reading in read.items():
        parameter, length = reading.parameter, shapes[reading.parameter.name][reading.dim]
        sizes[name] = (length - reading.offset) // reading.scale  # a tracer's symbolic sizes have no divmod
        if (length - reading.offset) % reading.scale != 0 or sizes[name] < 0:
            raise ArgumentError(
                f"axis {reading.dim} of `{parameter.name}` has size {length}, "
                f"which is not `{parameter.sizes[reading.dim]}` for any size `{name}`",
                parameter.location,
                f"pass a tensor of shape {_spelled(parameter)}",
            )
    for parameter in present:
        for dim, (size, length) in enumerate(zip(parameter.sizes, shapes[parameter.name], strict=True)):
            try:
                expected = evaluate(size, sizes)
            except ZeroDivisionError:
                expected = "a division by zero"
            if expected != length:
                origins = [f"{name} = {sizes[name]} from `{read[name].parameter.name}`" for name in names_in(size)]
                reason = f"`{size}` is {expected} ({', '.join(origins)})" if origins else f"must have size {size}"
                raise ArgumentError(
                    f"axis {dim} of `{parameter.name}` has size {length}, but {reason}",
                    parameter.location,
                    f"pass a tensor of shape {_spelled(parameter)}; this one has {list(shapes[parameter.name])}",
                )
    return sizes
