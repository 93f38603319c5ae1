"""Says what each value that a loop carries is a reduction of, if its iterations can be taken in parts and merged."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import NamedTuple

from tilec.analysis.dataflow import Dataflow
from tilec.analysis.rescaling import RescaledLoop, Rescaling, as_rescaled
from tilec.ir import F32, Arrange, Dot, For, If, Map, Op, Reduce, Value
from tilec.ir.walk import definitions, free_values, results, users, uses, walk


@dataclass(frozen=True)
class Sum:
    """`total + term`."""


@dataclass(frozen=True)
class Extreme:
    """`function(best, offer)`, which is "maximum" or "minimum"."""

    function: str


@dataclass(frozen=True)
class Selection:
    """`where(comparison(offer, best), x, carried)`: what came with the first best offer, as an argmax keeps.

    `best` is the position of a carried extreme, or this value's own if it is the offer that it selects.
    """

    comparison: str
    best: int


@dataclass(frozen=True)
class RescaledSum:
    """A sum that is relative to the maximum at the position `top`."""

    top: int
    rescaling: Rescaling


Reduction = Sum | Extreme | Selection | RescaledSum

_BETTER = {"maximum": "gt", "minimum": "lt"}
_MIRRORED = {"gt": "lt", "lt": "gt"}


def reductions(loop: For) -> list[Reduction]:
    """One for each carried value, or none at all if any of them is something else."""
    readers = users(loop.body)
    sums = {at for at in range(len(loop.carried)) if _is_sum(loop, at, readers)}
    others = [at for at in range(len(loop.carried)) if at not in sums]
    dataflow = Dataflow(loop.body)
    recurrent = dataflow.dependents(loop.carried[at] for at in others)
    stored = [value for op in walk(loop.body) if op.has_effect for value in dataflow.needs(op)]
    if recurrent.intersection((*stored, *(loop.yields[at] for at in sums))):
        return []
    found = _rescaled(loop, others) or _Extremes(loop, recurrent).of(others)
    found |= dict.fromkeys(sums, Sum())
    return [found[at] for at in sorted(found)] if len(found) == len(loop.carried) else []


def _is_sum(loop: For, position: int, readers: Mapping[Value, list[Op]]) -> bool:
    """Whether the loop only adds to a value, and reads it for nothing else."""
    value, last = loop.carried[position], loop.yields[position]
    while value is not last:
        match readers.get(value, []):
            case [Map(function="add") as op] if op in loop.body and op.result.shape == value.shape:
                following = op.result
            case [Dot() as op] if op in loop.body and op.accumulator is value:
                following = op.result
            case [For() as op] if op in loop.body and value in op.initial:
                if not _is_sum(op, op.initial.index(value), users(op.body)):
                    return False
                following = op.results[op.initial.index(value)]
            case _:
                return False
        if value in loop.yields:
            return False
        value = following
    return last not in readers and loop.yields.count(last) == 1 and last.dtype.itemsize >= 4


def _rescaled(loop: For, positions: list[int]) -> dict[int, Reduction]:
    carried, yields = (tuple(values[at] for at in positions) for values in (loop.carried, loop.yields))
    found = as_rescaled(replace(loop, carried=carried, yields=yields))
    if not found or not _subtracts_from_less(found):
        return {}
    top = positions[found.top]
    return {top: Extreme("maximum"), **{positions[at]: RescaledSum(top, each) for at, each in found.sums.items()}}


def _subtracts_from_less(found: RescaledLoop) -> bool:
    """Whether the maximum is subtracted only from what it was taken over. A part's own then prevents overflow too."""
    loop = found.loop
    defined, readers, old = definitions(loop.body), users(loop.body), loop.carried[found.top]

    def covers(bound: Value, value: Value) -> bool:
        match defined.get(bound), defined.get(value):
            case _ if bound is value:
                return True
            case Reduce(kind="max", operand=operand), _:
                return covers(operand, value)
            case Map(function="maximum", operands=operands), _:
                return any(covers(operand, value) for operand in operands)
            case Map(function="mul", operands=first), Map(function="mul", operands=second):
                pairs = product(permutations(first), permutations(second))
                return any(c is d and not c.shape and covers(a, b) for (a, c), (b, d) in pairs)
        return False

    def is_harmless(top: Value, op: Op) -> bool:
        match op:
            case Arrange():
                return all(is_harmless(op.result, reader) for reader in readers.get(op.result, ()))
            case Map(function="sub", operands=(value, subtracted)) if subtracted is top:
                return value is old or covers(found.offer, value)
        return False

    new = loop.yields[found.top]
    return all(is_harmless(new, op) for op in readers[new])


class _Extremes:
    """Running maxima and minima of offers that depend on nothing carried, and what is selected along with them."""

    def __init__(self, loop: For, recurrent: set[Value]) -> None:
        self.loop, self.recurrent, self.defined = loop, recurrent, definitions(loop.body)

    def of(self, positions: list[int]) -> dict[int, Reduction]:
        found = {at: self.extreme(at) or self.selection(at) for at in positions}
        return {at: kind for at, kind in found.items() if kind}

    def extreme(self, position: int) -> Extreme | None:
        op, best = self.defined.get(self.loop.yields[position]), self.loop.carried[position]
        if not isinstance(op, Map) or op.function not in _BETTER:
            return None
        return Extreme(op.function) if [each for each in op.operands if each in self.recurrent] == [best] else None

    def selection(self, position: int) -> Selection | None:
        found = self.selected(position)
        test = self.defined.get(found[0]) if found else None
        if not isinstance(test, Map) or test.function not in _MIRRORED:
            return None
        (offer, best), comparison = test.operands, test.function
        if offer in self.recurrent:
            offer, best, comparison = best, offer, _MIRRORED[comparison]
        if offer in self.recurrent or best not in self.loop.carried:
            return None
        at = self.loop.carried.index(best)
        match self.defined.get(self.loop.yields[at]):
            case Map(function="maximum" | "minimum" as function, operands=operands):
                keeps_best = _BETTER[function] == comparison and set(operands) == {offer, best}
            case _:
                keeps_best = self.selected(at) == (test.result, offer)
        return Selection(comparison, at) if keeps_best else None

    def selected(self, position: int) -> tuple[Value, Value] | None:
        """The condition under which a `where` or a branch replaces a carried value, and what with."""
        carried, last = self.loop.carried[position], self.loop.yields[position]
        match self.defined.get(last):
            case Map(function="where", operands=(condition, taken, kept)):
                inputs = [taken]
            case If() as op:
                at, condition = op.results.index(last), op.condition
                taken, kept = op.then_yields[at], op.otherwise_yields[at]
                inputs = free_values(op.then) + ([] if taken in definitions(op.then) else [taken])
            case _:
                return None
        return (condition, taken) if kept is carried and self.recurrent.isdisjoint(inputs) else None


class RunningSum(NamedTuple):
    """`total * factor + sum(x)` in a loop, where the factor may be absent."""

    reduction: Reduce
    scaling: Map | None
    addition: Map


def running_sum(loop: For, position: int) -> RunningSum | None:
    """The update of a carried f32 total, if nothing else in the loop reads it or the sum that is added to it."""
    total = loop.carried[position]
    use_counts = Counter(value for op in walk((loop,)) for value in uses(op))
    private = {value: op for op in loop.body for value in results(op) if use_counts[value] == 1}
    addition = private.get(loop.yields[position])
    if total.dtype != F32 or use_counts[total] != 1 or not isinstance(addition, Map) or addition.function != "add":
        return None
    for kept, added in (addition.operands, addition.operands[::-1]):
        reduction, scaling = private.get(added), private.get(kept)
        if not isinstance(reduction, Reduce) or reduction.kind != "sum" or added.shape != total.shape:
            continue
        if kept is total:
            return RunningSum(reduction, None, addition)
        if isinstance(scaling, Map) and scaling.function == "mul" and total in scaling.operands:
            return RunningSum(reduction, scaling, addition)
    return None
