"""Recognises sums that a loop keeps relative to a running maximum, as an online softmax does.

    for n with top, total:
      new = maximum(top, max(x))
      total = total * exp(top - new) + sum(exp(x - new))

The factors telescope, so the total is that of `exp(x - TOP)` for the final maximum, in whatever order it is taken.
That holds for any term that a shift of the maximum would scale as it does the old total, which `Shift` proves.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilec.analysis.dataflow import Dataflow
from tilec.ir import F32, Arrange, Block, Detach, Dot, For, If, Map, Op, Reduce, Store, Value
from tilec.ir.walk import blocks, definitions, results, uses, written

_LOG_BASES = {"exp": 1.0, "exp2": math.log(2)}


@dataclass(frozen=True)
class Rescaling:
    """`product = carried * function(top - new top)`, where `dims` places the maximum's axes among the sum's."""

    product: Value
    function: str
    dims: tuple[int, ...]


@dataclass(frozen=True)
class RescaledLoop:
    """A loop that carries one running maximum, at position `top`, and otherwise only sums relative to it."""

    loop: For
    top: int
    offer: Value  # what an iteration compares with the maximum
    sums: Mapping[int, Rescaling]


def as_rescaled(loop: For) -> RescaledLoop | None:
    defined, flow = definitions(loop.body), Dataflow(loop.body)
    maxima = [at for at, value in enumerate(loop.yields) if _offer(defined, value, loop.carried[at])]
    if len(maxima) != 1 or len(loop.carried) < 2 or written(loop.body):
        return None
    top = maxima[0]
    old, new = loop.carried[top], loop.yields[top]
    offer = _offer(defined, new, old)
    if not offer or offer in flow.dependents(loop.carried):
        return None
    flow.inputs[new] = ()
    recurrent, sums = flow.dependents(loop.carried), {}
    for at, carried in enumerate(loop.carried):
        if at != top:
            product = _first_term(defined, loop.yields[at], recurrent)
            if not (found := product and _rescaling(defined, product, carried, old, new)):
                return None
            sums[at] = found
    shift = Shift({new: Effect(False, 1.0, tuple(range(len(new.shape))))})
    shift.follow(tuple(op for op in loop.body if new not in results(op)))
    scaled = all(shift.effects.get(loop.yields[at]) == effect_on(found) for at, found in sums.items())
    return RescaledLoop(loop, top, offer, sums) if scaled else None


def effect_on(found: Rescaling) -> Effect:
    return Effect(True, -_LOG_BASES[found.function], found.dims)


def _undetached(defined: Mapping[Value, Op], value: Value) -> Op | None:
    op = defined.get(value)
    return _undetached(defined, op.operand) if isinstance(op, Detach) else op


def _offer(defined: Mapping[Value, Op], new: Value, old: Value) -> Value | None:
    """The `x` of `new = maximum(old, x)`."""
    op = _undetached(defined, new)
    if isinstance(op, Map) and op.function == "maximum" and old in op.operands and new.dtype == F32:
        return op.operands[op.operands[0] is old]
    return None


def _first_term(defined: Mapping[Value, Op], total: Value, recurrent: set[Value]) -> Value | None:
    """The one term of a sum that depends on carried values."""
    op = defined.get(total)
    if isinstance(op, Dot):
        is_alone = op.accumulator in recurrent and recurrent.isdisjoint((op.a, op.b))
        return _first_term(defined, op.accumulator, recurrent) if op.accumulator and is_alone else None
    if isinstance(op, Map) and op.function == "add":
        terms = [operand for operand in op.operands if operand in recurrent]
        return _first_term(defined, terms[0], recurrent) if len(terms) == 1 else None
    return total


def _rescaling(defined: Mapping[Value, Op], product: Value, carried: Value, old: Value, new: Value) -> Rescaling | None:
    op = defined.get(product)
    if not isinstance(op, Map) or op.function != "mul" or carried not in op.operands:
        return None
    factor, dims = defined.get(op.operands[op.operands[0] is carried]), tuple(range(len(new.shape)))
    if isinstance(factor, Arrange):
        dims, factor = factor.dims, defined.get(factor.operand)
    if not isinstance(factor, Map) or factor.function not in _LOG_BASES:
        return None
    exponent = defined.get(factor.operands[0])
    is_difference = isinstance(exponent, Map) and (exponent.function, exponent.operands) == ("sub", (old, new))
    return Rescaling(product, factor.function, dims) if is_difference else None


@dataclass(frozen=True)
class Effect:
    """What adding `d` to the maximum does to a value: it adds `rate * d`, or multiplies by `exp(rate * d)`."""

    multiplies: bool
    rate: float
    dims: tuple[int, ...]  # the value's axes along which `d` varies


_UNKNOWN = Effect(False, math.nan, ())


class Shift:
    """Follows a shift of the maximum through operations. A value with no entry in `effects` does not change."""

    def __init__(self, effects: dict[Value, Effect], constants: Mapping[Value, float] | None = None) -> None:
        self.effects, self.constants, self.escapes = effects, constants or {}, False

    def follow(self, block: Block) -> None:
        for op in block:
            if blocks(op) or isinstance(op, Store):
                for inner in blocks(op):
                    self.follow(inner)
                self.escapes |= any(value in self.effects for value in uses(op))
                if self.escapes and isinstance(op, (For, If)):
                    self.effects |= dict.fromkeys(op.results, _UNKNOWN)
            elif any(value in self.effects for value in uses(op)) and not isinstance(op, Detach):
                effect = self._effect(op) or _UNKNOWN
                if not abs(effect.rate) < 1e-6:
                    self.effects |= dict.fromkeys(results(op), effect)

    def _effect(self, op: Op) -> Effect | None:
        found = [self.effects.get(value) for value in uses(op)]
        effect = next(each for each in found if each)
        match op:
            case Arrange():
                return replace(effect, dims=tuple(op.dims[dim] for dim in effect.dims))
            case Reduce(kind="sum") if effect.multiplies and op.dim not in effect.dims:
                return replace(effect, dims=tuple(dim - (dim > op.dim) for dim in effect.dims))
            case Dot() if effect.multiplies and found[2:] in ([], [effect]):
                sides = [(effect, None)] * (1 not in effect.dims) + [(None, effect)] * (0 not in effect.dims)
                return effect if tuple(found[:2]) in sides else None
            case Map() if all(each is None or each.dims == effect.dims for each in found):
                return self._mapped(op, effect, found)
        return None

    def _mapped(self, op: Map, effect: Effect, found: list[Effect | None]) -> Effect | None:
        rates, function = [each.rate if each else 0.0 for each in found], op.function
        if any(each and each.multiplies != effect.multiplies for each in found):
            return None
        if function == "cast":
            return effect if op.result.dtype.kind == "float" and not op.result.dtype.saturation else None
        if function in (("mul", "div") if effect.multiplies else ("add", "sub")):
            return replace(effect, rate=rates[0] + rates[1] * (1 if function in ("mul", "add") else -1))
        if effect.multiplies:
            if function in ("log", "log2"):
                return Effect(False, effect.rate / _LOG_BASES[function.replace("log", "exp")], effect.dims)
            return effect if function in ("add", "sub", "neg") and len(set(found)) == 1 else None
        if function in _LOG_BASES:
            return Effect(True, effect.rate * _LOG_BASES[function], effect.dims)
        factors = [self.constants[operand] for operand in op.operands if operand in self.constants]
        if function == "mul" and factors:
            return replace(effect, rate=effect.rate * factors[0])
        return replace(effect, rate=-effect.rate) if function == "neg" else None
