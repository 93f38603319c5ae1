"""Checks what every pass may assume of the tile IR: values are defined before use, and operations are well typed.

A failure is a fault of the compiler, never of the kernel. The tests set `Checks.after_every_pass`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from tilec.errors import BackendError, Location
from tilec.ir.functions import FUNCTIONS
from tilec.ir.ops import (
    Arrange,
    Block,
    Const,
    Dot,
    Empty,
    Fold,
    For,
    Grid,
    If,
    Iota,
    Load,
    LoopIndex,
    Map,
    Mask,
    Op,
    Pick,
    Program,
    Reduce,
    Require,
    Reshape,
    Scan,
    Span,
    Store,
    TileSize,
    Window,
)
from tilec.ir.types import BOOL, PRODUCTS, Shape, Value
from tilec.ir.walk import blocks, defines, indexed_shape, mixed_atomics, ranges, results, uses, walk

Problem = tuple[str, Location]


class Checks:
    after_every_pass = False


class InvalidIR(BackendError):
    """A pass made a program or a plan that breaks a rule."""


def refuse(problems: Iterable[Problem], after: str) -> None:
    """Raises for the first of the problems, which the pass `after` left."""
    for text, location in problems:
        raise InvalidIR(f"after `{after}`: {text}", location, "this is a fault of tilec; please report it")


def program_problems(program: Program) -> Iterator[Problem]:
    inputs = {each for each in program.parameters if isinstance(each, Value)}
    inputs |= {dimension.value for dimension in program.dimensions}
    yield from scope_problems(program.body, inputs)
    for op in program.body:
        if not isinstance(op, (Const, TileSize, Map, LoopIndex, Empty, Require, Grid)) or any(
            v.shape for v in results(op)
        ):
            yield f"the host cannot run {name_of(op)}", op.location
        for inner in walk(op.body) if isinstance(op, Grid) else ():
            if isinstance(inner, (LoopIndex, Empty, Require, Grid)):
                yield f"{name_of(inner)} is inside a grid", inner.location
        for store, other in mixed_atomics(op.body) if isinstance(op, Grid) else ():
            yield f"{store.tensor.name} has an atomic and another kind of access in one grid", other.location
    for op in walk(program.body):
        yield from ((text, op.location) for text in type_problems(op))


def name_of(item: Op | Value) -> str:
    return (f"%{item.name}" if item.name else "a value") if isinstance(item, Value) else type(item).__name__


def scope_problems(
    block: Block, visible: set[Value], after_body: Callable[[Op], tuple[Value, ...]] = lambda _: ()
) -> Iterator[Problem]:
    """Each use follows its definition in the same block or one around it, and nothing in scope is defined again.

    `after_body` gives what else a loop uses once its body has run, besides its yields. `visible` gains the results.
    """
    for op in block:
        yields = (op.then_yields, op.otherwise_yields) if isinstance(op, If) else (getattr(op, "yields", ()),)
        at_end = [(*values, *after_body(op)) for values in yields]
        early = uses(op)
        for value in (value for values in at_end for value in values):
            early.remove(value)
        yield from _undefined(op, early, visible)
        bound = set(defines(op)) - set(results(op))
        for inner, values in zip(blocks(op), at_end):
            scope = visible | bound
            yield from scope_problems(inner, scope, after_body)
            yield from _undefined(op, values, scope)
        for value in visible.intersection(defines(op)):
            yield f"{name_of(op)} defines {name_of(value)} again", op.location
        visible.update(results(op))


def _undefined(op: Op, values: Iterable[Value], visible: set[Value]) -> Iterator[Problem]:
    for value in values:
        if value not in visible:
            yield f"{name_of(op)} uses {name_of(value)}, which is not defined there", op.location


def type_problems(op: Op) -> Iterator[str]:
    for holds, rule in _type_rules(op):
        if not holds:
            yield f"{name_of(op)} breaks the rule that {rule}"


def _alike(*values: Value) -> bool:
    return len({(value.dtype, value.shape) for value in values}) == 1


def _is_integer_scalar(value: Value) -> bool:
    return value.dtype.kind == "int" and not value.shape


def _without(shape: Shape, dim: int) -> Shape:
    return shape[:dim] + shape[dim + 1 :]


def _gives_its_dtype(op: Map) -> bool:
    if op.function == "cast":
        return len(op.operands) == 1
    if op.function == "bitcast":
        return [operand.dtype.itemsize for operand in op.operands] == [op.result.dtype.itemsize]
    try:
        return FUNCTIONS[op.function].result_dtype([operand.dtype for operand in op.operands]) == op.result.dtype
    except TypeError:
        return False


def _type_rules(op: Op) -> Iterator[tuple[bool, str]]:
    for each in ranges(op):
        yield all(map(_is_integer_scalar, (each.index, each.start, each.stop))), "a range is of integer scalars"
    match op:
        case Const():
            yield not op.result.shape, "a constant is a scalar"
        case Map():
            yield _gives_its_dtype(op), f"`{op.function}` has the dtypes of its type rule"
            yield {each.shape for each in op.operands} - {()} <= {op.result.shape}, "tiles have the result's axes"
        case Iota():
            yield len(op.result.shape) == 1 and op.result.dtype.kind == "int", "it gives a vector of integers"
        case Arrange():
            moved = tuple(op.result.shape[dim] for dim in op.dims)
            yield len(set(op.dims)) == len(op.operand.shape) and moved == op.operand.shape, "each axis has one place"
            yield op.operand.dtype == op.result.dtype, "it keeps the dtype"
        case Window():
            yield _without(op.operand.shape, op.dim) == _without(op.result.shape, op.dim), "it changes one axis"
        case Reshape():
            fewer, more = sorted((op.operand.shape, op.result.shape), key=len)
            yield _without(fewer, op.dim) == more[: op.dim] + more[op.dim + 2 :], "it changes one axis into two"
            yield op.operand.dtype == op.result.dtype, "it keeps the dtype"
        case Fold():
            combiner, shape = op.combiner, op.operands[0].shape
            dtypes = [value.dtype for value in op.operands]
            yield all(value.shape == shape for value in op.operands), "its operands have one shape"
            shape = shape if op.running else _without(shape, op.dim)
            yield [(value.dtype, value.shape) for value in op.results] == [(d, shape) for d in dtypes], "results fit"
            combined = [value.dtype for value in (*combiner.parameters, *combiner.yields)]
            yield combined == 3 * dtypes and len(combiner.identity) == len(dtypes), "the combiner fits the operands"
            yield not any(scope_problems(combiner.steps, set(combiner.parameters))), "the combiner is closed"
        case Pick() | Reduce():
            yield _without(op.operand.shape, op.dim) == op.result.shape, "it removes one axis"
            yield op.operand.dtype == op.result.dtype, "it keeps the dtype"
        case Scan() | Mask():
            yield _alike(op.operand, op.result), "the result is like the operand"
        case Dot():
            yield len(op.a.shape) == len(op.b.shape) == 2, "its operands are matrices"
            yield op.a.shape[1:] == op.b.shape[:1], "the summed axes match"
            yield op.a.dtype == op.b.dtype, "its operands have one dtype"
            yield op.result.dtype == PRODUCTS.get(op.a.dtype), "floats give f32, and i8 gives i32"
            yield op.result.shape == op.a.shape[:1] + op.b.shape[1:], "it gives [m, n]"
            yield _alike(op.accumulator or op.result, op.result), "the accumulator is like the result"
        case Load() | Store():
            tile = op.result if isinstance(op, Load) else op.value
            starts = [index.offset if isinstance(index, Span) else index for index in op.indices]
            yield len(op.indices) == len(op.tensor.sizes), "each axis of the tensor has one index"
            yield all(start.dtype.kind == "int" for start in starts), "indices are integers"
            yield (tile.dtype, tile.shape) == (op.tensor.dtype, indexed_shape(op.indices)), "the tile fits the access"
        case For():
            groups = (op.results, op.initial, op.carried, op.yields)
            yield len(set(map(len, groups))) == 1, "each carried value has a start, a yield and a result"
            yield all(_alike(*values) for values in zip(*groups)), "a carried value keeps its type"
        case If():
            arms = (op.results, op.then_yields, op.otherwise_yields)
            yield op.condition.dtype == BOOL and not op.condition.shape, "the condition is a bool scalar"
            yield len(set(map(len, arms))) == 1, "both arms yield every result"
            yield all(_alike(*values) for values in zip(*arms)), "both arms yield the results' types"
