"""Moves the scale of a product out of its maximum and into its exponential, as a hand-written softmax has it.

    %s = mul %product, %c                   %0 = reduce max %product
    %0 = reduce max %s                      %1 = mul %0, %c
    %p = exp(%s - %peak)            ->      %p = exp2(%product * (%c * log2 e) - %peak * log2 e)

Each element then costs one multiply-add, where it cost that and two multiplications. The maximum is exactly the same,
but only for a scale that is surely positive and finite. The exponent is rounded about as finely as `%s` was.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from tilec.ir import Arrange, Block, Const, Dot, Map, Op, Program, Reduce, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, walk
from tilec.passes.simplify import simplify

_LEAST_SCALE, _MOST_SCALE = 2.0**-100, 2.0**100


def fold_scales(program: Program) -> Program:
    defined = definitions(program.body)
    maxima = {op.operand for op in walk(program.body) if isinstance(op, Reduce) and op.kind == "max"}
    scaled = {value: op for value in maxima if (op := scaled_product(value, defined))}

    def folded(op: Op) -> Block:
        build = Builder(op.location)
        match op:
            case Reduce(kind="max") if op.operand in scaled:
                product, scale = _parts(scaled[op.operand])
                if _is_positive(scale, defined):
                    largest = build.define(replace(op, result=replace(op.result), operand=product))
                    build.emit(Map(op.result, scaled[op.operand].function, (largest, scale), location=op.location))
            case Map(function="exp", operands=(exponent,)):
                match defined.get(exponent):
                    case Map(function="sub", operands=(scores, peak)) if scores in scaled:
                        if isinstance(stretch := defined.get(peak), Arrange) and len(stretch.dims) < len(peak.shape):
                            _exponential(build, op, scaled[scores], stretch)
        return build.finish() or (op,)

    return simplify(replace(program, body=expand(program.body, folded))) if scaled else program


def scaled_product(value: Value, defined: Mapping[Value, Op]) -> Map | None:
    """The definition of `value`, if it is a dot's result times or over a scalar."""
    op = defined.get(value)
    if not isinstance(op, Map) or op.function not in ("mul", "div") or (op.function == "div" and op.operands[1].shape):
        return None
    product, scale = _parts(op)
    return op if isinstance(defined.get(product), Dot) and not scale.shape else None


def scale_of(op: Map) -> Value:
    return _parts(op)[1]


def made_positive(build: Builder, scale: Value) -> tuple[Value, Value]:
    """A scale that `fold_scales` can see is positive and finite, and whether it equals `scale`."""
    clamped = build.map("minimum", build.map("maximum", scale, _LEAST_SCALE), _MOST_SCALE, name=scale.name)
    return clamped, build.map("eq", clamped, scale, name="is_positive")


def _parts(op: Map) -> tuple[Value, Value]:
    left, right = op.operands
    return (left, right) if left.shape else (right, left)


def _is_positive(scale: Value, defined: Mapping[Value, Op]) -> bool:
    def is_moderate(value: Value) -> bool:
        op = defined.get(value)
        return isinstance(op, Const) and _LEAST_SCALE <= op.value <= _MOST_SCALE

    match defined.get(scale):
        case Map(function="minimum", operands=(inner, most)) if is_moderate(most):
            floor = defined.get(inner)
            return isinstance(floor, Map) and floor.function == "maximum" and is_moderate(floor.operands[1])
    return is_moderate(scale)


def _exponential(build: Builder, op: Map, scores: Map, peak: Arrange) -> None:
    product, scale = _parts(scores)
    factor = build.map(scores.function, math.log2(math.e), scale, name="scale_log2")
    offset = build.arrange(build.map("mul", peak.operand, math.log2(math.e)), product.shape, peak.dims)
    exponent = build.map("sub", build.map("mul", product, factor), offset)
    build.emit(Map(op.result, "exp2", (exponent,), location=op.location))
