"""Makes a loop that sums products into one that only accumulates dots, however the sum is written.

    %s = for %k with %acc = %first:            %sum = for %k with %acc = 0:
      %p = dot %a, %b                            %0 = dot %a, %b, accumulator=%acc
      %q = mul %p, %c                   ->       yield %0
      %0 = sub %acc, %q                        %q = mul %sum, %c
      yield %0                                 %s = sub %first, %q

What is linear in a product and the same in every iteration is applied once, after the loop: a sign, a factor, a
divisor, a mask of zeros or a transposition. Nothing is divided by a factor, so it may be zero. A factor comes off an
operand only if no conversion rounds the scaled operand.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilec.analysis.dataflow import Dataflow, untransposed
from tilec.ir import BF16, BOOL, E5M2, F32, Arrange, Block, Const, Dot, For, Grid, If, Load, Map, Op, Program, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import blocks, definitions, expand, results, substitute, uses, walk, written
from tilec.passes.dead_code import remove_dead_code
from tilec.passes.simplify import simplify

_MOST_ACCUMULATORS = 2  # as written, the loop holds two tiles as well: its sum and one product
_TRANSPOSED = (1, 0)


class _Step(NamedTuple):
    """A linear function of a tile. The axes of `other` are the tile's `dims`."""

    function: str  # "mul", "div", "transpose", or "keep" and "drop" for the elements where `other` holds
    other: Value | None = None
    dims: tuple[int, ...] = ()


class _Coefficient(NamedTuple):
    """What is done to a term on its way into the sum, the last step first."""

    negative: bool = False
    steps: tuple[_Step, ...] = ()

    def negated(self) -> _Coefficient:
        return _Coefficient(not self.negative, self.steps)

    def after(self, step: _Step) -> _Coefficient:
        return _Coefficient(self.negative, (*self.steps, step))


class _Total(NamedTuple):
    """An accumulator, and whether any product has been added to it."""

    tile: Value
    has_terms: Value


_Term = tuple[Value, _Coefficient]
_Totals = dict[_Coefficient, _Total]


@dataclass
class _Sum:
    """What an iteration adds to a carried tile. `products` has each dot without its accumulator or its factors."""

    products: dict[Value, tuple[Dot, _Coefficient]] = field(default_factory=dict)
    parts: set[Value] = field(default_factory=set)  # every value on the way from the terms to the yield
    is_plain: bool = True
    has_branches: bool = False


def algebra(program: Program) -> Program:
    body = tuple(_Algebra(program, op).rewritten() if _has_looped_dot(op) else op for op in program.body)
    if definitions(body).keys() == definitions(program.body).keys():
        return program
    # Otherwise what is computed again after a loop would be shared with its dead original.
    return simplify(remove_dead_code(replace(program, body=body)))


def _has_looped_dot(op: Op) -> bool:
    loops = (each for each in walk([op]) if isinstance(each, For) and each.carried)
    return any(isinstance(each, Dot) for loop in loops for each in walk(loop.body))


class _Algebra:
    def __init__(self, program: Program, grid: Op) -> None:
        assert isinstance(grid, Grid)
        self.grid, self.written = grid, set(written(grid.body))
        self.definitions = definitions(program.body)
        self.use_counts = Counter(value for op in walk(grid.body) for value in uses(op))
        self.varying: set[Value] = set()  # in the loop at hand

    def rewritten(self) -> Grid:
        return replace(self.grid, body=expand(self.grid.body, self.loop))

    def loop(self, op: Op) -> Block:
        if not isinstance(op, For):
            return (op,)
        before, after = Builder(op.location), Builder(op.location)
        for position in range(len(op.carried)):
            if found := self.sum_of(op, position):
                op = self.regrouped(op, position, found, before, after)
        return (*before.finish(), op, *after.finish())

    # Reading a sum

    def sum_of(self, loop: For, position: int) -> _Sum | None:
        """None unless the loop only adds products to this carried value, and could do so more plainly."""
        carried, found = loop.carried[position], _Sum()
        if carried.dtype != F32 or len(carried.shape) != 2:
            return None
        self.varying = self.varying_in(loop)
        rest = self.terms([(loop.yields[position], _Coefficient())], loop.body, found)
        coefficients = {coefficient for _, coefficient in found.products.values()}
        if rest != [(carried, _Coefficient())] or found.is_plain or not 0 < len(coefficients) <= _MOST_ACCUMULATORS:
            return None
        partial = Dataflow(loop.body).dependents([carried])
        readers = [value for op in walk(loop.body) if op.has_effect for value in uses(op)]
        readers += [op.condition for op in walk(loop.body) if isinstance(op, If)]
        readers += [value for dot, _ in found.products.values() for value in (dot.a, dot.b)]
        readers += [value for other, value in enumerate(loop.yields) if other != position]
        return found if partial <= {carried, *found.parts} and partial.isdisjoint(readers) else None

    def varying_in(self, loop: For) -> set[Value]:
        """What may differ between iterations, or cannot simply be computed again after them."""
        varying = {loop.range.index, *loop.carried}
        for op in walk(loop.body):
            if blocks(op):
                varying.update(definitions((op,)) if isinstance(op, For) else results(op))
            is_stale = bool(self.written.intersection(op.reads))
            is_tiled = any(loop.range.axis in value.shape for value in results(op))
            if is_stale or is_tiled or op.has_effect or not varying.isdisjoint(uses(op)):
                varying.update(results(op))
        return varying

    def terms(self, pending: list[_Term], block: Block, found: _Sum) -> list[_Term]:
        """Notes the products that `block` adds into the pending terms, and gives the terms that are left."""
        own, rest = {value: op for op in block for value in results(op)}, []
        while pending:
            value, coefficient = term = pending.pop()
            if self.number(value) == 0 and not coefficient.steps:
                continue
            op = own.get(value)
            parts = self.parts_of(op, term, found) if op and value not in found.parts else None
            if parts is None:
                rest.append(term)
                continue
            found.parts.add(value)
            found.is_plain &= isinstance(op, (Dot, If)) and coefficient == _Coefficient()
            pending += parts
        return rest

    def parts_of(self, op: Op, term: _Term, found: _Sum) -> list[_Term] | None:
        value, coefficient = term
        match op:
            case Dot() if self.use_counts[value] == 1 or op.accumulator:
                found.products[value] = _, whole = self.without_factors(op, coefficient)
                found.is_plain &= whole == _Coefficient()
                return [(op.accumulator, coefficient)] if op.accumulator else []
            case If():
                position, found.has_branches = op.results.index(value), True
                first = self.terms([(op.then_yields[position], coefficient)], op.then, found)
                second = self.terms([(op.otherwise_yields[position], coefficient)], op.otherwise, found)
                return first if first == second else None
            case Map(function="add", operands=(left, right)):
                return [(left, coefficient), (right, coefficient)]
            case Map(function="sub", operands=(left, right)):
                return [(left, coefficient), (right, coefficient.negated())]
            case Map(function="neg", operands=(operand,)):
                return [(operand, coefficient.negated())]
            case Arrange() if op.dims == _TRANSPOSED:
                return [(op.operand, coefficient.after(_Step("transpose")))]
            case Map() if self.use_counts[value] == 1 and (scaled := self.scaled(op)):
                return [(scaled[0], coefficient.after(scaled[1]))]
        return None

    def scaled(self, op: Map) -> tuple[Value, _Step] | None:
        """The tile that `op` is a linear function of, and that function, if it is the same in every iteration."""
        choices: list[tuple[str, Value, Value]] = []
        match op.function, op.operands:
            case "mul", (left, right):
                choices = [("mul", left, right), ("mul", right, left)]
            case "div", (left, right):
                choices = [("div", left, right)]
            case "where", (condition, left, right) if self.number(right) == 0:
                choices = [("keep", left, condition)]
            case "where", (condition, left, right) if self.number(left) == 0:
                choices = [("drop", right, condition)]
        for function, tile, other in choices:
            dims, stretch = tuple(range(len(other.shape))), self.definitions.get(other)
            if isinstance(stretch, Arrange):
                other, dims = stretch.operand, stretch.dims
            if tile in self.varying and tile.shape and other not in self.varying:
                return tile, _Step(function, other, dims)
        return None

    def without_factors(self, dot: Dot, coefficient: _Coefficient) -> tuple[Dot, _Coefficient]:
        a, coefficient = self.bare_operand(dot.a, 0, coefficient)
        b, coefficient = self.bare_operand(dot.b, 1, coefficient)
        return replace(dot, a=a, b=b, accumulator=None), coefficient

    def bare_operand(self, operand: Value, kept: int, coefficient: _Coefficient) -> _Term:
        """The operand before a sign or a factor, perhaps transposed. Its axis `kept` is also the product's."""
        unchanged, source = (operand, coefficient), untransposed(operand, self.definitions)
        rounds = operand.dtype != F32
        op = self.definitions.get(self.uncast(source) if rounds else source)
        if not isinstance(op, Map) or operand.dtype == E5M2 or len(set(operand.shape)) < 2:  # e5m2 loses infinities
            return unchanged
        if op.function == "neg":
            tile, coefficient = op.operands[0], coefficient.negated()
        elif op.function in ("mul", "div") and (scaled := self.scaled(op)):
            tile, step = scaled
            assert step.other
            is_exact = operand.dtype == BF16 and abs(math.frexp(self.number(step.other))[0]) == 0.5
            if step.other.shape not in ((), (operand.shape[kept],)) or (rounds and not is_exact):
                return unchanged
            coefficient = coefficient.after(step._replace(dims=(kept,) * len(step.dims)))
        else:
            return unchanged
        tile = self.uncast(tile) if rounds else tile
        return (tile, coefficient) if (tile.dtype, tile.shape) == (source.dtype, source.shape) else unchanged

    def uncast(self, value: Value) -> Value:
        op = self.definitions.get(value)
        return op.operands[0] if isinstance(op, Map) and op.function == "cast" else value

    def number(self, value: Value) -> float:
        """NaN unless every element of `value` is one constant."""
        op = self.definitions.get(value)
        if isinstance(op, Arrange):
            return self.number(op.operand)
        return op.value if isinstance(op, Const) else math.nan

    def is_finite(self, step: _Step) -> bool:
        if step.other is None or step.function in ("keep", "drop"):
            return True
        return 1e-30 < abs(self.number(step.other)) < 1e30

    # Writing it again

    def regrouped(self, loop: For, position: int, found: _Sum, before: Builder, after: Builder) -> For:
        """Gives the loop an accumulator for each coefficient. Its old carried value is left without a reader."""
        first, result = loop.initial[position], loop.results[position]
        shapes = {coefficient: dot.result.shape for dot, coefficient in found.products.values()}
        # The starting value needs no registers of its own if an accumulator can begin with it.
        host = min((each for each in shapes if not each.steps), default=None)
        starts = {each: before.arrange(before.const(0, F32), shape) for each, shape in shapes.items()}
        if host:
            starts[host] = before.map("neg", first) if host.negative and self.number(first) != 0 else first
        initial = {each: _Total(tile, before.const(False, BOOL)) for each, tile in starts.items()}
        carried, totals = _fresh(initial, result.name), _fresh(initial, result.name)
        body, yields = _accumulated(loop.body, found, carried)

        has_run = after.map("lt", loop.range.start, loop.range.stop)
        total = after.const(0, F32) if host else self.again(first, loop, after)
        for coefficient, (tile, has_terms) in totals.items():
            for step in reversed(coefficient.steps):
                tile = self.applied(step, tile, has_terms if found.has_branches else has_run, loop, after)
            total = after.map("sub" if coefficient.negative else "add", total, tile)
        after.emit(Map(result, "cast", (total,), location=loop.location))
        return replace(
            loop,
            results=(*(replace(each) if each is result else each for each in loop.results), *_values(totals)),
            initial=(*loop.initial, *_values(initial)),
            carried=(*loop.carried, *_values(carried)),
            body=body,
            yields=(*loop.yields, *_values(yields)),
        )

    def applied(self, step: _Step, tile: Value, has_terms: Value, loop: For, build: Builder) -> Value:
        if step.other is None:
            return build.arrange(tile, tile.shape[::-1], _TRANSPOSED)
        other = self.again(step.other, loop, build)
        if not self.is_finite(step):  # a sum with no terms is zero, whatever the factor is
            other = build.map("where", has_terms, other, 1.0)
        other = build.arrange(other, tile.shape, step.dims)
        if step.function in ("mul", "div"):
            return build.map(step.function, tile, other)
        return build.map("where", other, *((tile, 0.0) if step.function == "keep" else (0.0, tile)))

    def again(self, value: Value, loop: For, build: Builder) -> Value:
        """`value` after the loop. A matrix from before it is made again if it can be, to save its registers."""
        own = definitions(loop.body)
        needed, pending = set(), [value]
        while pending:
            each = pending.pop()
            op = self.definitions.get(each)
            is_cheap = isinstance(op, (Map, Arrange, Load)) and not self.written.intersection(op.reads)
            if op and op not in needed and (each in own or (is_cheap and len(each.shape) == 2)):
                needed.add(op)
                pending += uses(op)
        copies: dict[Value, Value] = {}
        for op in filter(needed.__contains__, walk(self.grid.body)):
            fresh = {each: replace(each) for each in results(op)}
            build.emit(_with_results(substitute(op, copies), fresh.values()))
            copies |= fresh
        return copies.get(value, value)


def _with_results(op: Op, values: Iterable[Value]) -> Op:
    changes = {"result": next(iter(values))} if hasattr(op, "result") else {"results": tuple(values)}
    return replace(op, **changes)  # type: ignore[arg-type]


def _fresh(totals: _Totals, name: str) -> _Totals:
    return {key: _Total(replace(tile, name=name), Value(BOOL, name="has_terms")) for key, (tile, _) in totals.items()}


def _values(totals: _Totals) -> list[Value]:
    return [value for total in totals.values() for value in total]


def _accumulated(block: Block, found: _Sum, before: _Totals) -> tuple[Block, _Totals]:
    """`block` with each product also added to its coefficient's accumulator, and the accumulators at its end."""
    build, totals = Builder(), dict(before)
    for op in block:
        build.location = op.location
        if isinstance(op, Dot) and op.result in found.products:
            dot, coefficient = found.products[op.result]
            a, b, tile = _facing(build, dot.a, op.a), _facing(build, dot.b, op.b), totals[coefficient].tile
            tile = build.define(replace(dot, result=replace(tile), a=a, b=b, accumulator=tile))
            totals[coefficient] = _Total(tile, build.const(True, BOOL))
        elif isinstance(op, If) and found.parts.intersection(op.results):
            then, first = _accumulated(op.then, found, totals)
            otherwise, second = _accumulated(op.otherwise, found, totals)
            totals = _fresh(totals, op.results[0].name)
            op = replace(op, results=(*op.results, *_values(totals)), then=then, otherwise=otherwise)
            op = replace(op, then_yields=(*op.then_yields, *_values(first)))
            op = replace(op, otherwise_yields=(*op.otherwise_yields, *_values(second)))
        build.emit(op)
    return build.finish(), totals


def _facing(build: Builder, tile: Value, operand: Value) -> Value:
    return tile if tile.shape == operand.shape else build.arrange(tile, operand.shape, _TRANSPOSED)
