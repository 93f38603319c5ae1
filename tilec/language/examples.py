"""Checks the settings of one `@tc.example` against a signature, and completes them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from tilec.errors import CompileError, Location
from tilec.ir import DTYPES, F32, I32, DType
from tilec.language.context import suggestion
from tilec.language.definition import Example, Parameter
from tilec.language.draw import Draw
from tilec.language.python import convert
from tilec.language.sizes import Size, evaluate, names_in
from tilec.language.values import DTYPE_NAMES


def _is_size(item: Any) -> bool:
    return isinstance(item, Size) or type(item) is int


def make_example(parameters: Sequence[Parameter], settings: Mapping[str, Any], location: Location) -> Example:
    by_name = {parameter.name: parameter for parameter in parameters}
    dimensions = names_in(tuple(parameter.sizes for parameter in parameters))
    for name in settings:
        if name not in (*by_name, *dimensions, "dtype"):
            hint = suggestion(
                name, [*by_name, *dimensions, "dtype"], "an example names dimensions, parameters and dtype"
            )
            raise CompileError(f"the kernel has no dimension or parameter `{name}`", location, hint)
    # A tensor may share its name with a dimension: a number then sets the dimension.
    sizes = {
        name: item for name, item in settings.items() if name in dimensions and (_is_size(item) or name not in by_name)
    }
    given = {
        name: item
        for name, item in settings.items()
        if name not in sizes or name in by_name and by_name[name].kind != "tensor"
    }
    dtype = convert(settings.get("dtype", F32))
    if dtype not in DTYPES:
        raise CompileError(
            "`dtype` must be one of the language's",
            location,
            f"use {DTYPE_NAMES}",
        )
    tensors, scalars, constants = {}, {}, {}
    for parameter in parameters:
        if parameter.kind == "const":
            constants[parameter.name] = _setting(parameter, given, location)
        elif parameter.kind != "tensor":
            scalars[parameter.name] = _scalar(parameter, _setting(parameter, given, location), location)
        elif draw := _draw(parameter, given.get(parameter.name, Draw()), dtype, location):
            tensors[parameter.name] = draw
    used = [by_name[name].sizes for name in tensors] + list(scalars.values())
    used += [getattr(draw, each.name) for draw in tensors.values() for each in fields(draw)]
    return Example(_ordered(sizes, names_in(tuple(used)), location), tensors, scalars, constants, location)


def _setting(parameter: Parameter, given: Mapping[str, Any], location: Location) -> Any:
    if parameter.name not in given and not parameter.has_default:
        message = f"the example gives no value for `{parameter.name}`"
        raise CompileError(message, location, f"add `{parameter.name}=...`, or give the parameter a default")
    return given.get(parameter.name, parameter.default)


def _scalar(parameter: Parameter, item: Any, location: Location) -> Any:
    if (
        _is_size(item)
        or (parameter.kind == "float" and isinstance(item, float))
        or (item is None and parameter.optional)
    ):
        return item
    raise CompileError(
        f"`{parameter.name}` is {parameter.kind}, but the example gives {item!r}", location, "give a number"
    )


def _draw(parameter: Parameter, item: Any, dtype: DType, location: Location) -> Draw | None:
    name = parameter.name
    if item is None and parameter.optional:
        return None
    if item is None:
        raise CompileError(f"`{name}` cannot be absent", location, "make it optional: `tc.Tensor[...] | None = None`")
    draw = item if isinstance(item, Draw) else Draw(dtype=item)
    if draw.dtype is None and (draw.distinct or draw.offsets is not None) and dtype.kind != "int":
        dtype = I32
    draw = replace(
        draw,
        dtype=convert(draw.dtype or dtype),
        order=tuple(draw.order) if isinstance(draw.order, list) else draw.order,
        strides=tuple(draw.strides) if isinstance(draw.strides, list) else draw.strides,
    )
    if fault := _fault(draw, len(parameter.sizes)):
        raise CompileError(
            f"in the example for `{name}`, {fault}", location, "give a dtype, None or tc.draw(dtype, ...)"
        )
    return draw


def _fault(draw: Draw, rank: int) -> str | None:
    def is_count(item: Any) -> bool:
        return isinstance(item, Size) or (type(item) is int and item >= 0)

    bounds = [bound for bound in (draw.low, draw.high) if bound is not None]
    order = draw.order if isinstance(draw.order, tuple) and all(type(each) is int for each in draw.order) else (-1,)
    strides = draw.strides if isinstance(draw.strides, tuple) else (None,)
    faults = {
        "the dtype is not one of the language's": not isinstance(draw.dtype, DType),
        "`low` and `high` must be numbers": not all(isinstance(bound, (int, float, Size)) for bound in bounds),
        "an integer must fit in 64 bits": any(
            isinstance(each, int) and not -(2**63) <= each < 2**63 for each in (*bounds, draw.scale, draw.offsets)
        ),
        "`low` and `high` must be finite": any(type(each) is float and not math.isfinite(each) for each in bounds),
        "`low` and `high` go together": len(bounds) == 1,
        "`low` must be below `high`": [type(b) in (int, float) for b in bounds] == [True, True]
        and bounds[0] >= bounds[1],  # type: ignore[operator]
        "`scale` must be a number": not isinstance(draw.scale, (int, float)),
        "`offsets`, `pad` and `shift` must be sizes": not all(map(is_count, (draw.offsets or 0, draw.pad, draw.shift))),
        f"`order` must list each of its {rank} axes once": draw.order is not None and sorted(order) != [*range(rank)],
        f"`strides` must hold {rank} sizes": draw.strides is not None
        and (len(strides) != rank or not all(map(is_count, strides))),
        "`strides` leaves no room for `order` or `pad`": draw.strides is not None and bool(draw.order or draw.pad),
    }
    return next((text for text, found in faults.items() if found), None)


def _ordered(sizes: Mapping[str, Any], needed: Sequence[str], location: Location) -> dict[str, Size | int]:
    """The sizes, each after those that it mentions."""
    for name in (*needed, *names_in(tuple(sizes.values()))):
        if name not in sizes:
            raise CompileError(f"the example gives no size for the dimension `{name}`", location, f"add `{name}=...`")
    ordered: dict[str, Size | int] = {}
    values: dict[str, int] = {}
    while len(ordered) < len(sizes):
        ready = [name for name in sizes if name not in ordered and set(names_in(sizes[name])) <= set(ordered)]
        if not ready:
            raise CompileError("the example's sizes are defined by one another", location, "give one as a number")
        for name in ready:
            try:
                values[name] = evaluate(sizes[name], values) if _is_size(sizes[name]) else -1
            except ZeroDivisionError:
                values[name] = -1
            if values[name] < 0:
                message = f"the size `{name}` cannot be {sizes[name]!r}"
                raise CompileError(message, location, "give an integer that is not negative")
            ordered[name] = sizes[name]
    return ordered
