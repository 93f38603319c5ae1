"""The values of a host program's scalars, without allocating or launching anything."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from tilec.ir.functions import FUNCTIONS, Number, fit
from tilec.ir.ops import Const, Grid, LoopIndex, Map, Program, TileSize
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
    """Every host scalar that follows from `inputs`. An f32 is kept as a Python float, unrounded.

    A loop on the host is at its start, unless `inputs` has its index.
    """
    values = dict(inputs)
    for op in program.body:
        if isinstance(op, Const):
            values[op.result] = op.value
        elif isinstance(op, TileSize):
            values[op.result] = op.tiling.fixed or tile_size(op.tiling)
        elif isinstance(op, LoopIndex) and op.start in values:
            values.setdefault(op.result, values[op.start])
        elif isinstance(op, Map) and all(operand in values for operand in op.operands):
            result = FUNCTIONS[op.function].scalar(*(values[operand] for operand in op.operands))
            values[op.result] = float(result) if op.result.dtype == F32 else fit(result, op.result.dtype)
    return values


def launches(
    program: Program, inputs: Mapping[Value, Number], tile_size: Callable[[Tiling], int]
) -> Iterator[tuple[Grid, dict[Value, Number]]]:
    """Each launch in order, with the host's scalars at that time."""

    def run(grids: list[Grid], depth: int, given: Mapping[Value, Number]) -> Iterator[tuple[Grid, dict[Value, Number]]]:
        values = evaluate_host(program, given, tile_size)
        for loop, body in host_loops(program, grids, depth):
            if loop is None:
                yield from ((grid, values) for grid in body)
                continue
            for index in range(int(values[loop.start]), int(values[loop.stop]))[:: -1 if loop.reverse else 1]:
                yield from run(body, depth + 1, {**given, loop.result: index})

    return run([op for op in program.body if isinstance(op, Grid)], 0, inputs)


def host_loops(program: Program, grids: list[Grid], depth: int) -> Iterator[tuple[LoopIndex | None, list[Grid]]]:
    """Runs of consecutive grids, each with the loop that is around it at this depth, if there is one."""
    loops = {(op.result,): op for op in program.body if isinstance(op, LoopIndex)}
    for index, body in groupby(grids, key=lambda grid: grid.loops[depth : depth + 1]):
        yield loops.get(index), list(body)  # type: ignore[arg-type]
