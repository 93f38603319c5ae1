"""The transpose of a scan or a reduction by a combiner, whatever that computes.

A scan is the recurrence `y[i] = combine(y[i - 1], x[i])`. With `J[i]` for the Jacobian of that by `y[i - 1]`, the
gradient of `y[i]` is `total[i] = grad[i] + J[i + 1].T @ total[i + 1]`. That is a scan of affine maps, the other way.
"""

from __future__ import annotations

import itertools
from copy import copy
from dataclasses import replace

from tilec.autodiff.activity import STEP_FUNCTIONS
from tilec.autodiff.rules import Transposer
from tilec.ir import F32, I64, Combiner, Const, Fold, Map, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, results, uses

Matrix = dict[tuple[int, int], Value]  # without the entries that are always zero


def transpose_fold(op: Fold, scope: Transposer) -> None:
    if not any(result in scope.pending for result in op.results):
        return
    build, shape = scope.build, op.operands[0].shape
    floats = [at for at, operand in enumerate(op.operands) if operand.dtype.kind == "float"]
    incoming = {at: scope.take(op.results[at]) for at in floats}
    scanned = op.results
    if not op.running:
        scanned = tuple(map(replace, op.operands))
        build.emit(replace(op, results=scanned, running=True))
        _, is_last = _previous(build, op, [], reverse=not op.reverse)
        kept = tuple(dim for dim in range(len(shape)) if dim != op.dim)
        incoming = {at: build.map("where", is_last, build.arrange(g, shape, kept), 0.0) for at, g in incoming.items()}
    earlier, is_first = _previous(build, op, list(scanned), op.reverse)
    step = _Step(scope, op.combiner, [*earlier, *map(replace, op.operands)], op.operands)

    ones = build.arrange(build.const(1.0, F32), shape)
    transposed = {(row, column): entry for column in floats for row, entry in step.pull({column: ones}, 0).items()}
    following, _ = _previous(build, op, list(transposed.values()), not op.reverse)
    totals = _affine_scan(build, op, dict(zip(transposed, following)), incoming)
    pulled = step.pull(totals, len(op.operands))
    for at in floats:  # the first element is combined with nothing
        scope.give(op.operands[at], build.map("where", is_first, totals[at], pulled.get(at) or 0.0))


class _Step:
    """The combiner on whole tiles."""

    def __init__(self, scope: Transposer, combiner: Combiner, arguments: list[Value], later: tuple[Value, ...]) -> None:
        self.scope, self.arguments, build = scope, arguments, scope.build
        for own, operand in zip(arguments[len(later) :], later):
            build.emit(Map(own, "cast", (operand,), location=build.location))
        values, first = dict(zip(combiner.parameters, arguments, strict=True)), len(build.ops)
        for op in combiner.steps:
            if isinstance(op, Const):
                values[op.result] = build.const(op.value, op.result.dtype)
                continue
            operands = tuple(values[operand] for operand in op.operands)
            result = replace(op.result, shape=max((operand.shape for operand in operands), key=len))
            values[op.result] = build.define(replace(op, result=result, operands=operands))
        self.steps, self.yields = tuple(build.ops[first:]), [values[value] for value in combiner.yields]

    def pull(self, gradients: dict[int, Value], first: int) -> dict[int, Value]:
        """From those of the results, the gradients of one side's parts. Its first is argument number `first`."""
        side, activity = self.arguments[first : first + len(self.yields)], copy(self.scope.activity)
        activity.active = {value for value in side if value.dtype.kind == "float"}
        for op in self.steps:
            is_smooth = isinstance(op, Map) and op.function not in STEP_FUNCTIONS and op.result.dtype.kind == "float"
            if is_smooth and activity.active.intersection(uses(op)):
                activity.active.update(results(op))
        activity.selected = activity.active
        inner = Transposer(activity, definitions(self.steps), self.scope.scaled)
        inner.build = self.scope.build
        for at, gradient in gradients.items():
            inner.give(self.yields[at], gradient)
        for op in reversed(self.steps):
            inner.transpose(op)
        return {at: inner.take(value) for at, value in enumerate(side) if value in inner.pending}


def _scan(build: Builder, like: Fold, tiles: list[Value], combiner: Combiner, reverse: bool) -> list[Value]:
    scanned = tuple(Value(tile.dtype, tile.shape) for tile in tiles)
    build.emit(Fold(scanned, tuple(tiles), combiner, like.dim, True, reverse, location=build.location))
    return list(scanned)


def _previous(build: Builder, like: Fold, tiles: list[Value], reverse: bool) -> tuple[list[Value], Value]:
    """The tiles moved one place along the axis, with zeros coming in, and whether an element is the first.

    A tile whose size the schedule chooses cannot be sliced, so this too is a scan. A run of elements is its length, its
    last element and the one before that.
    """
    shape, inner, count = like.operands[0].shape, Builder(build.location), len(tiles)
    dtypes = [I64, *(tile.dtype for tile in tiles * 2)]
    first, second = ([Value(dtype) for dtype in dtypes] for _ in range(2))
    has_one, has_two = (inner.map("ge", second[0], least) for least in (1, 2))
    lasts = [inner.map("where", has_one, second[at], first[at]) for at in range(1, count + 1)]
    befores = [
        inner.map("where", has_two, second[at + count], inner.map("where", has_one, first[at], first[at + count]))
        for at in range(1, count + 1)
    ]
    yields = (inner.map("add", first[0], second[0]), *lasts, *befores)
    zeros = tuple({"float": 0.0, "int": 0, "bool": False}[dtype.kind] for dtype in dtypes)
    combiner = Combiner((*first, *second), tuple(inner.ops), yields, zeros)  # type: ignore[arg-type]
    length, *nothing = (
        build.arrange(build.const(n, dtype), shape) for n, dtype in zip((1, *zeros[1 + count :]), dtypes)
    )
    scanned = _scan(build, like, [length, *tiles, *nothing], combiner, reverse)
    return scanned[1 + count :], build.map("eq", scanned[0], 1)


def _affine_scan(build: Builder, like: Fold, matrix: Matrix, vector: dict[int, Value]) -> dict[int, Value]:
    """`total[i] = vector[i] + matrix[i] @ total[the one before]`, in the direction opposite to the fold's."""
    entries = {*matrix, *((at, at) for at in vector)}
    for middle, row, column in itertools.product(vector, repeat=3):  # what products of the matrices can fill in
        if {(row, middle), (middle, column)} <= entries:
            entries.add((row, column))
    places, inner = sorted(entries), Builder(build.location)
    (first, first_sum), (second, second_sum) = (
        ({place: Value(F32) for place in places}, {at: Value(F32) for at in vector}) for _ in range(2)
    )

    def product(row: int, column: dict[int, Value], total: Value | float) -> Value:
        for middle, value in column.items():
            if (row, middle) in second:
                total = inner.map("add", inner.map("mul", second[row, middle], value), total)
        assert isinstance(total, Value)
        return total

    yields = [
        product(row, {at: first[at, column] for at in vector if (at, column) in first}, 0.0) for row, column in places
    ]
    yields += [product(row, first_sum, second_sum[row]) for row in vector]
    parameters = (*first.values(), *first_sum.values(), *second.values(), *second_sum.values())
    identity = (*(float(row == column) for row, column in places), *(0.0 for _ in vector))
    combiner = Combiner(parameters, tuple(inner.ops), tuple(yields), identity)  # type: ignore[arg-type]
    zero = build.arrange(build.const(0.0, F32), like.operands[0].shape)
    tiles = [*(matrix.get(place, zero) for place in places), *vector.values()]
    return dict(zip(vector, _scan(build, like, tiles, combiner, not like.reverse)[len(places) :]))
