"""Folds constants, applies identities, shares equal operations and computes each scalar as far out as it can.

    grid %h in range(0, %H):                     %0 = floordiv %H, %G
      for %t in tiles(0, %L) as t:               grid %h in range(0, %H):
        %0 = floordiv %H, %G              ->       %g = floordiv %h, %0
        %1 = mul %h, 1                             for %t in tiles(0, %L) as t:
        %g = floordiv %1, %0

Scalar functions are total, and so are loads, so moving one out of a loop or a branch is always safe.
Tiles stay in their loop: keeping one alive across a loop costs registers, which only a backend can weigh.
Floats are not reassociated, and the sign of a zero is not kept.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, fields, replace

from tilec.ir import (
    DTYPES,
    F32,
    I32,
    I64,
    Arrange,
    Block,
    Const,
    Dot,
    DType,
    Fold,
    For,
    Grid,
    If,
    Load,
    LoopIndex,
    Map,
    Op,
    Program,
    Reduce,
    Tensor,
    Value,
)
from tilec.ir.functions import FUNCTIONS, Number, fit
from tilec.ir.walk import defines, results, substitute, uses, written
from tilec.passes.accumulate import accumulate_dots
from tilec.passes.dead_code import remove_dead_code
from tilec.passes.rebuild import resize_tensors

_HOST, _GRID = 0, 1  # depths
_EXACT_CASTS = {(I32, I64), *((dtype, F32) for dtype in DTYPES if dtype.is_short_float)}
_COMPARISONS = {name for name, function in FUNCTIONS.items() if function.compares}
# With this as its last operand, a function gives its first.
_NEUTRAL = {
    "add": 0,
    "sub": 0,
    "or": 0,
    "xor": 0,
    "shl": 0,
    "shr": 0,
    "mul": 1,
    "div": 1,
    "floordiv": 1,
    "udiv": 1,
    "pow": 1,
}


def simplify(program: Program) -> Program:
    simplifier = Simplifier()
    simplifier.visit(program.body)
    body = (*simplifier.constants.values(), *simplifier.scopes[_HOST].ops)
    program = remove_dead_code(resize_tensors(replace(program, body=body), simplifier.replaced))
    return replace(program, body=accumulate_dots(program.body))


@dataclass
class _Scope:
    ops: list[Op] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)


class Simplifier:
    def __init__(self) -> None:
        self.scopes = [_Scope()]
        self.constants: dict[tuple[DType, str], Const] = {}
        self.available: dict[Hashable, Value] = {}
        self.replaced: dict[Value, Value] = {}
        self.definitions: dict[Value, Op] = {}
        self.depths: dict[Value, int] = {}
        self.written: set[Tensor] = set()

    def visit(self, block: Block) -> None:
        for original in block:
            op = substitute(original, self.replaced)
            match op:
                case Grid():
                    self.written = set(written(op.body))
                    self.append(replace(op, body=self.nested(op.body, defines(op), ())[0]))
                case For():
                    self.loop(op)
                case If():
                    self.branch(op)
                case Fold() | LoopIndex():
                    self.append(op)
                case _ if results(op):
                    self.alias(results(op), (self.value_of(op),))
                case _:
                    self.append(op)

    def alias(self, old: tuple[Value, ...], new: tuple[Value, ...]) -> None:
        self.replaced.update((a, b) for a, b in zip(old, self.resolve(new), strict=True) if a is not b)

    def resolve(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(self.replaced.get(value, value) for value in values)

    def append(self, op: Op, depth: int | None = None) -> None:
        depth = len(self.scopes) - 1 if depth is None else depth
        self.scopes[depth].ops.append(op)
        for value in results(op):
            self.definitions[value], self.depths[value] = op, depth

    def nested(
        self, block: Block, bound: tuple[Value, ...], yields: tuple[Value, ...]
    ) -> tuple[Block, tuple[Value, ...]]:
        self.depths.update(dict.fromkeys(bound, len(self.scopes)))
        self.scopes.append(_Scope())
        self.visit(block)
        scope = self.scopes.pop()
        for key in scope.keys:
            del self.available[key]
        return tuple(scope.ops), self.resolve(yields)

    def loop(self, op: For) -> None:
        start, stop = self.number(op.range.start), self.number(op.range.stop)
        if start is not None and stop is not None and start >= stop:
            self.alias(op.results, op.initial)
            return
        for result, initial, carried, last in zip(op.results, op.initial, op.carried, op.yields, strict=True):
            if last is carried:
                self.alias((result, carried), (initial, initial))
        body, yields = self.nested(op.body, (op.range.index, *op.carried), op.yields)
        self.append(replace(op, body=body, yields=yields))

    def branch(self, op: If) -> None:
        taken = self.number(op.condition)
        if taken is not None:
            self.visit(op.then if taken else op.otherwise)
            self.alias(op.results, op.then_yields if taken else op.otherwise_yields)
            return
        then, then_yields = self.nested(op.then, (), op.then_yields)
        otherwise, otherwise_yields = self.nested(op.otherwise, (), op.otherwise_yields)
        for result, first, second in zip(op.results, then_yields, otherwise_yields, strict=True):
            if first is second:
                self.alias((result,), (first,))
        self.append(
            replace(op, then=then, then_yields=then_yields, otherwise=otherwise, otherwise_yields=otherwise_yields)
        )

    def value_of(self, op: Op) -> Value:
        """A value equal to the result of `op`, whose operands are already simple."""
        match op:
            case Const():
                return self.constant(op.value, op.result.dtype)
            case Map():
                return self.map(op)
            case Arrange():
                return self.arrange(op)
            case Dot() if op.accumulator and self.number(op.accumulator) == 0:
                return self.share(replace(op, accumulator=None))
            case Reduce() if (number := self.number(op.operand)) is not None and (number == 0 or op.kind != "sum"):
                constant = self.constant(number, op.result.dtype)
                return self.arrange(Arrange(op.result, constant, (), location=op.location))
            case Load() if op.tensor in self.written:
                self.append(op)
                return op.result
        return self.share(op)

    def constant(self, number: Number, dtype: DType) -> Value:
        number = float(number) if dtype == F32 else fit(number, dtype)
        key = (dtype, repr(number))
        if key not in self.constants:
            self.constants[key] = op = Const(Value(dtype), number)
            self.definitions[op.result] = op
        return self.constants[key].result

    def number(self, value: Value) -> Number | None:
        """The constant that every element of `value` is, if there is one."""
        op = self.definitions.get(value)
        if isinstance(op, Arrange):
            return self.number(op.operand)
        return op.value if isinstance(op, Const) else None

    def share(self, op: Op) -> Value:
        result = results(op)[0]
        parts = [getattr(op, each.name) for each in fields(op) if each.name not in ("result", "location")]
        if isinstance(op, Map) and FUNCTIONS[op.function].commutes:
            parts = [op.function, frozenset(op.operands)]
        key = (type(op), result.dtype, result.shape, *parts)
        if key not in self.available:
            depth = self.depth_for(op, result)
            self.available[key] = result
            self.scopes[depth].keys.append(key)
            self.append(op, depth)
        return self.available[key]

    def depth_for(self, op: Op, result: Value) -> int:
        here = len(self.scopes) - 1
        if result.shape or not isinstance(op, (Map, Load)):
            return here
        depth = max((self.depths.get(value, _HOST) for value in uses(op)), default=_HOST)
        # A conversion costs the device less than another argument costs the launch.
        for_host = isinstance(op, Map) and op.function not in ("cast", "bitcast") and not result.dtype.is_short
        return depth if for_host else max(depth, min(here, _GRID))

    def arrange(self, op: Arrange) -> Value:
        inner = self.definitions.get(op.operand)
        if isinstance(inner, Arrange):
            op = replace(op, operand=inner.operand, dims=tuple(op.dims[dim] for dim in inner.dims))
        if op.dims == tuple(range(len(op.result.shape))):
            return op.operand
        return self.share(op)

    def apply(self, like: Map, function: str, *operands: Value) -> Value:
        """Another way to compute `like`. The result may have fewer axes."""
        shape = max((operand.shape for operand in operands), key=len)
        result = replace(like.result, shape=shape)
        return self.map(Map(result, function, operands, location=like.location))

    def map(self, op: Map) -> Value:
        op = replace(op, operands=tuple(map(self.unstretched, op.operands)))
        tiles = [self.definitions.get(operand) for operand in op.operands if operand.shape]
        arranged = [tile for tile in tiles if isinstance(tile, Arrange)]
        dims = {tile.dims for tile in arranged}
        if op.result.shape and len(arranged) == len(tiles) and len(dims) <= 1:
            # Every operand is stretched alike, so compute first and stretch afterwards.
            sources = {tile.result: tile.operand for tile in arranged}
            small = self.apply(op, op.function, *(sources.get(operand, operand) for operand in op.operands))
            return self.arrange(Arrange(op.result, small, dims.pop() if dims else (), location=op.location))
        equal = self.folded(op) or self.identity(op)
        if equal is None:
            return self.share(op)
        return (
            equal
            if equal.shape == op.result.shape
            else self.arrange(Arrange(op.result, equal, (), location=op.location))
        )

    def unstretched(self, value: Value) -> Value:
        op = self.definitions.get(value)
        return op.operand if isinstance(op, Arrange) and not op.dims else value

    def folded(self, op: Map) -> Value | None:
        numbers = [self.number(operand) for operand in op.operands]
        if None in numbers or op.function == "bitcast":
            return None
        if op.function in _COMPARISONS or op.function == "cast":  # these can tell a double from an f32
            numbers = [fit(number or 0, operand.dtype) for number, operand in zip(numbers, op.operands, strict=True)]
        return self.constant(FUNCTIONS[op.function].scalar(*numbers), op.result.dtype)

    def identity(self, op: Map) -> Value | None:
        if op.function == "cast":
            return self.cast_identity(op)
        if op.function == "where":
            condition, first, second = op.operands
            taken = True if first is second else self.number(condition)
            return None if taken is None else first if taken else second
        if len(op.operands) != 2:
            return None
        left, right = op.operands
        if FUNCTIONS[op.function].commutes and self.number(left) is not None:
            left, right = right, left
        number = self.number(right)
        if number is not None:
            return self.constant_identity(op, left, number)
        return self.offset_identity(op) if left.dtype.kind == "int" else None

    def cast_identity(self, op: Map) -> Value | None:
        operand = op.operands[0]
        inner = self.definitions.get(operand)
        if operand.dtype == op.result.dtype:
            return operand
        if (
            isinstance(inner, Map)
            and inner.function == "cast"
            and (inner.operands[0].dtype, operand.dtype) in _EXACT_CASTS
        ):
            return self.apply(op, "cast", inner.operands[0])
        return None

    def constant_identity(self, op: Map, left: Value, right: Number) -> Value | None:
        function, dtype = op.function, left.dtype
        if _NEUTRAL.get(function) == right or (function, right) in (("minimum", math.inf), ("maximum", -math.inf)):
            return left
        if dtype.kind == "bool" and function in ("and", "or"):
            return left if function == "and" and right else self.constant(right, dtype)
        if dtype.kind == "int" and (function, right) in (("mul", 0), ("mod", 1), ("umod", 1)):
            return self.constant(0, dtype)
        if function == "div" and abs(math.frexp(right)[0]) == 0.5 and 1e-30 < abs(right) < 1e30:
            return self.apply(op, "mul", left, self.constant(1 / right, dtype))
        return self.power(op, left, right) if function == "pow" else None

    def power(self, op: Map, base: Value, exponent: Number) -> Value | None:
        if exponent in (0.5, -0.5):
            return self.apply(op, "sqrt" if exponent > 0 else "rsqrt", base)
        if exponent in (2, 3, 4):
            return self.apply(op, "mul", self.power(op, base, exponent - 1) or base, base)
        return self.apply(op, "div", self.constant(1, base.dtype), base) if exponent == -1 else None

    def offset_identity(self, op: Map) -> Value | None:
        """`(a + b) - a` and `a + (b - a)` are `b`, and a tile's indices compare as their positions in it do."""
        left, right = op.operands
        if op.function == "sub":
            return self.constant(0, left.dtype) if left is right else self.terms(left).get(right)
        first, second = self.definitions.get(left), self.definitions.get(right)
        if op.function == "add" and isinstance(second, Map) and second.function == "sub" and second.operands[1] is left:
            return second.operands[0]
        if op.function not in _COMPARISONS or not isinstance(first, Arrange) or not isinstance(second, Arrange):
            return None
        first_terms, second_terms = self.terms(first.operand), self.terms(second.operand)
        for offset in first_terms:
            if not offset.shape and offset in second_terms:
                parts = ((first, first_terms[offset]), (second, second_terms[offset]))
                stretched = [self.arrange(replace(a, result=replace(a.result), operand=rest)) for a, rest in parts]
                return self.apply(op, op.function, *stretched)
        return None

    def terms(self, value: Value) -> dict[Value, Value]:
        """For each term of a sum, the other one."""
        op = self.definitions.get(value)
        if isinstance(op, Map) and op.function == "add":
            return {op.operands[0]: op.operands[1], op.operands[1]: op.operands[0]}
        return {}
