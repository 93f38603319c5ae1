"""Checks a kernel for one choice of dtypes, constants and absent arguments, and gives its tile IR."""

from __future__ import annotations

import ast
import os
from collections.abc import Mapping
from typing import Any

from tilec.errors import ArgumentError, CompileError
from tilec.ir import F32, I64, Assert, Block, Const, Dimension, DType, Empty, Op, Print, Program, Tensor, Value
from tilec.ir.walk import expand, walk
from tilec.language.batches import unroll_batches
from tilec.language.binding import readings
from tilec.language.calls import give_name
from tilec.language.coercion import cast
from tilec.language.context import Context, Frame, Names
from tilec.language.definition import Definition, Parameter
from tilec.language.integer_sums import sum_products_in_i32
from tilec.language.outer import OuterReads
from tilec.language.python import convert
from tilec.language.races import check_races
from tilec.language.sizes import evaluate, names_in
from tilec.language.source import Scope, parameters_of
from tilec.language.statements import Exit, run_body, run_statements
from tilec.language.values import PackedRef, TensorRef, Tile, describe


def check(
    definition: Definition,
    dtypes: Mapping[str, DType],
    constants: Mapping[str, object],
    sizes: Mapping[str, int],
    outer: OuterReads | None = None,
) -> Program:
    """`dtypes` has the tensors that are present; an optional scalar is absent if `constants` has None for it.

    The program holds for any sizes that agree with `sizes` on `Program.whole`. What it reads from the Python
    around the kernel is recorded in `outer`.
    """
    function = definition.function
    node = function.node
    assert isinstance(node, ast.FunctionDef)
    cx = Context(Frame(function.source, Scope({}, function.scope, born=0), None, (node,)), node, run_body)
    cx.outer = outer or OuterReads(definition.dimension_variables)
    present = [each for each in definition.parameters if each.kind == "tensor" and each.name in dtypes]
    read = readings(present)
    cx.sizes, cx.dimensions = sizes, {name: Value(I64, (), name) for name in read}
    cx.axis_names, cx.tensor_names = Names(read), Names(each.name for each in definition.parameters)

    variables = cx.frame.scope.variables
    for parameter, place in zip(definition.parameters, parameters_of(node), strict=True):
        with cx.at(place):
            variables[parameter.name] = _argument(cx, parameter, dtypes, constants)
    arguments = {each.name: variables[each.name] for each in definition.parameters if each.kind != "const"}
    try:
        returns = _returned(cx, run_statements(cx, node.body))
    except RecursionError:
        message = "the kernel's helpers and expressions are nested too deeply"
        raise CompileError(message, definition.location, "break them up with variables") from None

    body = _with_whole_dimensions(cx, tuple(cx.regions[0].ops))
    for op in body:
        if isinstance(op, Empty):
            give_name(cx, TensorRef(op.tensor, ()), "out")
    check_races(body)
    body = sum_products_in_i32(unroll_batches(body))
    parameters = tuple(
        each.tensor if isinstance(each, TensorRef) else each.value for each in arguments.values() if each
    )
    dimensions = tuple(
        Dimension(cx.dimensions[name], arguments[at.parameter.name].tensor, at.dim, at.scale, at.offset)
        for name, at in read.items()
        if name not in cx.whole
    )
    whole = tuple((name, sizes[name]) for name in read if name in cx.whole)
    debug = os.environ.get("TILEC_DEBUG") == "1" and any(isinstance(op, (Print, Assert)) for op in walk(body))
    return Program(definition.name, parameters, dimensions, whole, body, returns, definition.location, debug)


def _argument(cx: Context, parameter: Parameter, dtypes: Mapping[str, DType], constants: Mapping[str, object]) -> Any:
    name = parameter.name
    if parameter.kind == "tensor" and name in dtypes:
        extents = tuple(cast(cx, size, I64).value for size in parameter.sizes)
        return TensorRef(Tensor(name, dtypes[name], extents), parameter.sizes)
    if parameter.kind == "const" and (name in constants or parameter.has_default):
        return convert(constants.get(name, parameter.default))
    if parameter.kind in ("int", "float"):
        absent = parameter.optional and name in constants and constants[name] is None
        return None if absent else Tile.of(Value(I64 if parameter.kind == "int" else F32, (), name))
    if parameter.kind == "tensor" and parameter.optional:
        return None
    raise ArgumentError(f"the argument `{name}` is missing", parameter.location, "pass it")


def _returned(cx: Context, ending: Exit | None) -> Tensor | tuple[Tensor, ...] | None:
    if ending is None or ending.item is None:
        return None
    several = isinstance(ending.item, (tuple, list))
    for item in ending.item if several else [ending.item]:
        if not isinstance(item, TensorRef) or isinstance(item, PackedRef):
            hint = "allocate the result with tc.empty, and store into it inside a grid"
            if item is None:
                hint = "return a shorter tuple under a compile-time `if`"
            with cx.at(ending.node):
                raise cx.error(f"a kernel returns tensors, not {describe(item)}", hint)
    return tuple(item.tensor for item in ending.item) if several else ending.item.tensor


def _with_whole_dimensions(cx: Context, body: Block) -> Block:
    """Makes constants of the dimensions that were taken whole, and of the sizes that mention only those."""

    def fold(op: Op) -> list[Op]:
        size = cx.formulas.get(getattr(op, "result", None))  # type: ignore[arg-type]
        if size is None or not cx.whole.issuperset(names_in(size)):
            return [op]
        try:
            number = evaluate(size, cx.sizes)
        except ZeroDivisionError:
            return [op]
        return [Const(op.result, number, location=op.location) if abs(number) < 2**63 else op]  # type: ignore[attr-defined]

    whole = [(name, value) for name, value in cx.dimensions.items() if name in cx.whole]
    return (*(Const(value, cx.sizes[name], location=cx.location) for name, value in whole), *expand(body, fold))
