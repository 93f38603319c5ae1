"""Checks a call's arguments against a kernel's signature, and finds the program that serves them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tilec.errors import ArgumentError
from tilec.ir import DTYPES, DType, Program
from tilec.ir.walk import written
from tilec.language import Definition, Parameter, bind_sizes, check

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.torch_name) for dtype in DTYPES}
_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
# Converting a traced number makes the tracer compile again when it changes.
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}

_programs: WeakKeyDictionary[Definition, dict[object, list[Program]]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel and arguments that fit it."""

    definition: Definition
    program: Program
    named: Mapping[str, Any]  # every parameter
    sizes: Mapping[str, int]  # the dimensions and the integer arguments
    device: torch.device

    @property
    def arguments(self) -> list[Any]:
        """Those that the program takes at run time."""
        return [self.named[parameter.name] for parameter in self.program.parameters]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return _tensors(self.definition, self.named)

    @property
    def written(self) -> list[str]:
        """The arguments that the kernel stores to."""
        return [tensor.name for tensor in written(self.program.body) if tensor in self.program.parameters]


def bind(definition: Definition, named: Mapping[str, Any]) -> Call:
    """`named` has a value for every parameter. Nothing here depends on an address, and sizes may be symbolic."""
    named = {each.name: _checked(definition, each, named[each.name]) for each in definition.parameters}
    tensors = _tensors(definition, named)
    device = _one_device(definition, tensors)
    sizes = bind_sizes(definition, {name: tuple(tensor.shape) for name, tensor in tensors.items()})
    dtypes = {name: _DTYPES[tensor.dtype] for name, tensor in tensors.items()}
    constants = {
        each.name: named[each.name]
        for each in definition.parameters
        if each.kind == "const" or (each.kind != "tensor" and named[each.name] is None)
    }
    integers = {each.name: named[each.name] for each in definition.parameters if each.kind == "int"}
    program = _program(definition, dtypes, constants, sizes)
    return Call(definition, program, named, sizes | {k: v for k, v in integers.items() if v is not None}, device)


def refusal(definition: Definition, name: str, message: str, hint: str | None = None) -> ArgumentError:
    location = next(each.location for each in definition.parameters if each.name == name)
    return ArgumentError(f"{definition.name}: `{name}` {message}", location, hint)


def _tensors(definition: Definition, named: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {p.name: named[p.name] for p in definition.parameters if p.kind == "tensor" and named[p.name] is not None}


def _checked(definition: Definition, parameter: Parameter, value: Any) -> Any:
    def refuse(message: str, hint: str | None = None) -> ArgumentError:
        return refusal(definition, parameter.name, message, hint)

    if value is None and parameter.optional:
        return None
    found = "None" if value is None else type(value).__name__
    if parameter.kind == "tensor":
        if not isinstance(value, torch.Tensor):
            raise refuse(f"must be a torch.Tensor, not {found}")
        if value.layout != torch.strided or value.is_nested or value.is_neg():
            raise refuse("must be an ordinary dense tensor")
        if value.dtype not in _DTYPES:
            raise refuse(f"has dtype {value.dtype}", f"the dtypes are {', '.join(map(str, _DTYPES))}")
        return value
    if isinstance(value, torch.SymInt) and parameter.kind == "int":
        return value
    if type(value) in _SYMBOLIC:
        value = _SYMBOLIC[type(value)](value)
    if parameter.kind == "int":
        if not isinstance(value, numbers.Integral):
            raise refuse(f"must be an integer, not {found}")
        if not -(2**63) <= int(value) < 2**63:
            raise refuse(f"is {value}, which does not fit in 64 bits")
        return int(value)
    if parameter.kind == "float":
        if not isinstance(value, numbers.Real):
            raise refuse(f"must be a number, not {found}")
        return float(value)
    try:
        hash(value)
    except TypeError:
        raise refuse(f"is a tc.Const, so it must be a number, a bool or a function, not {found}") from None
    if isinstance(value, torch.Tensor):
        raise refuse("is a tc.Const, so it cannot be a tensor")
    return value


def _one_device(definition: Definition, tensors: Mapping[str, torch.Tensor]) -> torch.device:
    if not tensors:
        return torch.empty(0).device
    (first, leader), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != leader.device:
            message = f"is on {tensor.device}, but `{first}` is on {leader.device}"
            raise refusal(definition, name, message, hint="move every tensor to one device")
    return leader.device


def _program(
    definition: Definition, dtypes: Mapping[str, DType], constants: Mapping[str, object], sizes: Mapping[str, int]
) -> Program:
    # By repr as well as by value, because 1, 1.0 and True are equal and make different programs.
    key = (tuple(dtypes.items()), tuple(constants.items()), repr(constants))
    programs = _programs.setdefault(definition, {}).setdefault(key, [])
    for program in programs:
        if all(sizes[name] == size for name, size in program.whole):
            return program
    program = check(definition, dtypes, constants, _FixedWhenRead(sizes))
    programs.append(program)
    return program


class _FixedWhenRead(dict[str, int]):
    """The checker reads only the sizes that it takes whole, so a tracer's other sizes stay symbolic."""

    def __getitem__(self, name: str) -> int:
        return int(super().__getitem__(name))
