"""Checks a call's arguments against a kernel's signature, and finds the program that serves them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tilec.errors import ArgumentError
from tilec.ir import DTYPES, DType, Program
from tilec.ir.walk import written
from tilec.language import Definition, Parameter, bind_sizes, check
from tilec.language.outer import Guard, OuterReads
from tilec.language.surface import Builtin

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.torch_name) for dtype in DTYPES}
_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
# Converting a traced number makes the tracer compile again when it changes.
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_EXACT_TYPES = frozenset({bool, int, str, type(None), FunctionType, torch.dtype})  # whose `==` tells all apart

_programs: WeakKeyDictionary[Definition, dict[object, list[tuple[Program, Guard | None]]]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel and arguments that fit it."""

    definition: Definition
    program: Program
    named: Mapping[str, Any]  # every parameter
    sizes: Mapping[str, int]  # the dimensions and the integer arguments
    device: torch.device
    unchanged: Guard | None = None  # whether the helpers and globals that the program read are still the same

    @property
    def names(self) -> list[str]:
        """Of the arguments that the program takes at run time."""
        return [parameter.name for parameter in self.program.parameters]

    @property
    def arguments(self) -> list[Any]:
        """Those that the program takes at run time."""
        return [self.named[name] for name in self.names]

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
    program, unchanged = _program(definition, dtypes, constants, sizes)
    integers = {p.name: named[p.name] for p in definition.parameters if p.kind == "int" and named[p.name] is not None}
    return Call(definition, program, named, sizes | integers, device, unchanged)


def constant_key(value: Any) -> object:
    """Equal only for constants that make the same program, which 1, 1.0 and True, or 0.0 and -0.0, do not."""
    kind = type(value)
    if kind in _EXACT_TYPES or kind.__eq__ is object.__eq__:
        return kind, value
    if kind is Builtin or kind is DType:
        return kind, value.name
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, tuple):
        return kind, *map(constant_key, value)
    return kind, value, repr(value)  # the `==` of a dataclass, say, takes 1 for 1.0 in a field


def constant_name(value: Any) -> str:
    """The same in every process, and for a constant of an example as for that of a call."""
    if isinstance(value, tuple):
        return f"({','.join(map(constant_name, value))})"
    if type(value).__repr__ is object.__repr__:  # which has an address
        return type(value).__name__
    return getattr(value, "__name__", None) or repr(_DTYPES.get(value, value))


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
        if torch.nn.parameter.is_lazy(value):
            raise refuse("is not initialised", "run its lazy module once first")
        if value.is_nested:
            raise refuse("must be an ordinary dense tensor, not a nested one", "pass its values and offsets")
        if value.layout != torch.strided:
            raise refuse(f"must be an ordinary dense tensor, not {value.layout}", "convert it with .to_dense()")
        if value.is_neg():
            raise refuse("must be an ordinary dense tensor, not a lazily negated view", "call .resolve_neg() on it")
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
            raise refuse("does not fit in 64 bits")
        return int(value)
    if parameter.kind == "float":
        if not isinstance(value, numbers.Real):
            raise refuse(f"must be a number, not {found}")
        try:
            return float(value)
        except OverflowError:
            raise refuse("is too large for a float") from None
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
) -> tuple[Program, Guard | None]:
    """The checked program and its guard. An outdated one is kept, since a global may get its old value back."""
    key = (tuple(dtypes.items()), tuple((name, constant_key(value)) for name, value in constants.items()))
    programs = _programs.setdefault(definition, {}).setdefault(key, [])
    for program, unchanged in reversed(programs):
        if (not unchanged or unchanged()) and all(sizes[name] == size for name, size in program.whole):
            return program, unchanged
    outer = OuterReads(definition.dimension_variables)
    checked = check(definition, dtypes, constants, _FixedWhenRead(sizes), outer), outer.guard()
    programs.append(checked)
    return checked


class _FixedWhenRead(dict[str, int]):
    """The checker reads only the sizes that it takes whole, so a tracer's other sizes stay symbolic."""

    def __getitem__(self, name: str) -> int:
        return int(super().__getitem__(name))
