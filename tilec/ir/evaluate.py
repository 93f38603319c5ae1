"""The values of a host program's scalars, without allocating or launching anything."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilec.ir.functions import FUNCTIONS, Number, fit
from tilec.ir.ops import Const, Map, Program, TileSize
from tilec.ir.types import F32, Tensor, Tiling, Value


def read_arguments(program: Program, arguments: Sequence[Any]) -> dict[Value, Number]:
    """The scalar parameters and the dimensions of one call. Only the shapes of tensors are read."""
    given: dict[Tensor | Value, Any] = dict(zip(program.parameters, arguments, strict=True))
    values: dict[Value, Number] = {
        parameter: float(argument) if parameter.dtype.kind == "float" else argument
        for parameter, argument in given.items()
        if isinstance(parameter, Value)
    }
    for each in program.dimensions:
        values[each.value] = (given[each.tensor].shape[each.dim] - each.offset) // each.scale
    return values


def read_sizes(program: Program, sizes: Mapping[str, int]) -> dict[Value, Number]:
    """Those of the dimensions and scalar parameters that `sizes` names."""
    inputs = (*program.parameters, *(each.value for each in program.dimensions))
    known = {**sizes, **dict(program.whole)}
    return {value: known[value.name] for value in inputs if isinstance(value, Value) and value.name in known}


def evaluate_host(
    program: Program, inputs: Mapping[Value, Number], tile_size: Callable[[Tiling], int]
) -> dict[Value, Number]:
    """Every host scalar that follows from `inputs`. An f32 is kept as a Python float, unrounded."""
    values = dict(inputs)
    for op in program.body:
        if isinstance(op, Const):
            values[op.result] = op.value
        elif isinstance(op, TileSize):
            values[op.result] = op.tiling.fixed or tile_size(op.tiling)
        elif isinstance(op, Map) and all(operand in values for operand in op.operands):
            result = FUNCTIONS[op.function].scalar(*(values[operand] for operand in op.operands))
            values[op.result] = float(result) if op.result.dtype == F32 else fit(result, op.result.dtype)
    return values
