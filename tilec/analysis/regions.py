"""Solves a condition for a loop's index: in which iterations does it hold?

In a loop over tiles `n` of 64, `m.index[:, None] >= n.index` holds for every element while `n.start < m.start - 62`,
and for some element while `n.start < m.stop`. A comparison is solved if one side is the same in every iteration and
the other is monotone in the index, with no arithmetic that could wrap around.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tilec.analysis.bounds import Bounds, Interval, interval_of, range_of
from tilec.ir import I64, Arrange, For, Iota, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import results, uses, walk

_MODERATE = Interval(-(2**60), 2**60)  # a few of these can be added without wrapping around
_MOST_STEPS = 200  # for one condition, as its expression may share its parts many times over
_ORDERS = {"lt": (True, 0), "le": (True, 1), "ge": (False, 0), "gt": (False, 1)}  # whether `<` or `>=`, and an offset
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_MONOTONE = ("add", "minimum", "maximum")  # rising in both operands


class Region(NamedTuple):
    """The iterations with `low <= index < high`. A missing end is that of the loop."""

    low: Value | None = None
    high: Value | None = None


EVERYWHERE = Region()


class _Unsolved(Exception):
    pass


class Regions:
    """The ends of the regions are scalars, which `builder` computes before the loop from none of the `unusable`."""

    def __init__(
        self, loop: For, definitions: Mapping[Value, Op], bounds: Bounds, unusable: Collection[Value] = ()
    ) -> None:
        self.range, self.definitions, self.bounds, self.unusable = loop.range, definitions, bounds, unusable
        self.builder = Builder(loop.location)
        self.own = {*loop.carried, *(value for op in walk(loop.body) for value in results(op))}
        self.varying = {loop.range.index}
        for op in walk(loop.body):
            if not self.varying.isdisjoint(uses(op)):
                self.varying.update(results(op))
        self._made: dict[object, Value] = {}  # so that equal regions have the same ends
        self._intervals: dict[Value, Interval] = {}
        self._every, self._steps = True, 0

    def surely(self, condition: Value, truth: bool) -> Region | None:
        """Iterations in which every element of `condition` is `truth`. None if none is known."""
        self._every, self._steps = True, 0
        return self._where(condition, truth)

    def possibly(self, condition: Value, truth: bool) -> Region | None:
        """Outside this region, no element of `condition` is `truth`."""
        self._every, self._steps = False, 0
        return self._where(condition, truth)

    def intersection(self, first: Region | None, second: Region | None) -> Region | None:
        if first is None or second is None:
            return None
        return Region(self._either("maximum", first.low, second.low), self._either("minimum", first.high, second.high))

    def _union(self, first: Region | None, second: Region | None) -> Region | None:
        if first is None or second is None:
            return first or second
        if EVERYWHERE in (first, second):
            return EVERYWHERE
        share_an_end = not (first.low or second.low) or not (first.high or second.high)
        if self._every and not share_an_end:  # there may be a gap between them
            return first if first.low else second
        low = first.low and second.low and self._apply("minimum", first.low, second.low)
        return Region(low, first.high and second.high and self._apply("maximum", first.high, second.high))

    def _combined(self, both: bool, first: Region | None, second: Region | None) -> Region | None:
        return self.intersection(first, second) if both else self._union(first, second)

    def _either(self, function: str, first: Value | None, second: Value | None) -> Value | None:
        return self._apply(function, first, second) if first and second else first or second

    def _where(self, condition: Value, truth: bool) -> Region | None:
        try:
            return self._solved(condition, truth)
        except _Unsolved:
            return None if self._every else EVERYWHERE

    def _solved(self, condition: Value, truth: bool) -> Region | None:
        if self.is_at_hand(condition):
            return self._gate(condition, truth)
        match self._definition(condition):
            case Arrange(operand=operand):
                return self._where(operand, truth)
            case Map(function="not", operands=(operand,)):
                return self._where(operand, not truth)
            case Map(function="and" | "or" as function, operands=(left, right)):
                return self._combined((function == "and") == truth, self._where(left, truth), self._where(right, truth))
            case Map(function="eq" | "ne" as function, operands=(left, right)):
                equal = (function == "eq") == truth
                return self._combined(equal, *(self._compared(order, left, right, equal) for order in ("le", "ge")))
            case Map(function=function, operands=(left, right)) if function in _ORDERS:
                return self._compared(function, left, right, truth)
        raise _Unsolved

    def _compared(self, function: str, left: Value, right: Value, truth: bool) -> Region | None:
        if right in self.varying:
            function, left, right = _MIRRORED[function], right, left
        less, offset = _ORDERS[function]
        less = less == truth
        limit = self._extreme(right, largest=less != self._every)
        if not self._interval(limit).within(_MODERATE):
            limit = self._clamped(limit, left)
        return self._below(left, self._apply("add", limit, offset), less)

    def _below(self, value: Value, limit: Value, less: bool) -> Region | None:
        """Where `value < limit` is `less`."""
        apply, worst = self._apply, less == self._every  # whether the largest element decides
        if value not in self.varying:
            return self._gate(apply("lt", self._extreme(value, worst), limit), less)
        if value is self.range.index:
            return Region(high=limit) if less else Region(low=limit)
        match self._exact_definition(value):
            case Arrange(operand=operand):
                return self._below(operand, limit, less)
            case Map(function="add", operands=(left, right)):
                left, right = (right, left) if right in self.varying else (left, right)
                return self._below(left, apply("sub", limit, self._extreme(right, worst)), less)
            case Map(function="sub", operands=(left, right)) if right not in self.varying:
                return self._below(left, apply("add", limit, self._extreme(right, not worst)), less)
            case Map(function="sub", operands=(left, right)):
                return self._below(right, apply("add", apply("sub", self._extreme(left, worst), limit), 1), not less)
            case Map(function="neg", operands=(operand,)):
                return self._below(operand, apply("sub", 1, limit), not less)
            case Map(function="abs", operands=(operand,)):
                mirrored = self._below(operand, apply("sub", 1, limit), not less)
                return self._combined(less, self._below(operand, limit, less), mirrored)
            case Map(function="minimum" | "maximum" as function, operands=operands):
                sides = (self._below(operand, limit, less) for operand in operands)
                return self._combined((function == "maximum") == less, *sides)
            case Map(function="mul", operands=(left, right)):
                left, right = (right, left) if right in self.varying else (left, right)
                return self._below(left, self.ceiling(limit, self._positive(right)), less)
            case Map(function="floordiv", operands=(left, right)):
                return self._below(left, apply("mul", self._clamped(limit, value), self._positive(right)), less)
        raise _Unsolved

    def _extreme(self, value: Value, largest: bool) -> Value:
        """A scalar that no element of `value` passes, in any iteration."""
        if value.dtype != I64 or value in self.varying:
            raise _Unsolved
        if self.is_at_hand(value):
            return value
        match self._exact_definition(value):
            case Iota():
                return self._value(value.shape[0].capacity - 1 if largest else 0)
            case Arrange(operand=operand):
                return self._extreme(operand, largest)
            case Map(function="neg", operands=(operand,)):
                return self._apply("neg", self._extreme(operand, not largest))
            case Map(function="sub", operands=(left, right)):
                return self._apply("sub", self._extreme(left, largest), self._extreme(right, not largest))
            case Map(function="mul" | "floordiv" as function, operands=(left, right)):
                left, right = (right, left) if function == "mul" and right.shape else (left, right)
                return self._apply(function, self._extreme(left, largest), self._positive(right))
            case Map(function=function, operands=operands) if function in _MONOTONE:
                return self._apply(function, *(self._extreme(operand, largest) for operand in operands))
        raise _Unsolved

    def _gate(self, condition: Value, truth: bool) -> Region | None:
        """All of the loop or none of it, as a scalar says."""
        if (decided := self._intervals.get(condition)) and decided.low == decided.high:
            return EVERYWHERE if decided.low == truth else None
        ends = (self.range.stop, self.range.start)
        return Region(high=self._apply("where", condition, *(ends if truth else ends[::-1])))

    def is_at_hand(self, value: Value) -> bool:
        """Whether `value` is a scalar that may be used before the loop."""
        return not (value.shape or value in self.own or value in self.varying or value in self.unusable)

    def _definition(self, value: Value) -> Op | None:
        self._steps += 1
        return self.definitions.get(value) if self._steps < _MOST_STEPS else None

    def _exact_definition(self, value: Value) -> Op | None:
        return self._definition(value) if value.dtype == I64 and self._interval(value).within(_MODERATE) else None

    def _positive(self, value: Value) -> Value:
        if not self.is_at_hand(value) or self._interval(value).low < 1:
            raise _Unsolved
        return value

    def _clamped(self, limit: Value, compared: Value) -> Value:
        """A limit that compares with `compared` as `limit` does, and leaves room for arithmetic."""
        low, high = reach = self._interval(compared)
        if compared.dtype != I64 or not reach.within(_MODERATE):
            raise _Unsolved
        return self._apply("maximum", self._apply("minimum", limit, high + 1), low - 1)

    # Scalars before the loop

    def is_solvable(self) -> bool:
        """Whether the loop's own bounds leave room for the arithmetic of `position`."""
        return all(self._interval(end).within(_MODERATE) for end in (self.range.start, self.range.stop))

    def position(self, end: Value) -> Value:
        """How many of the loop's iterations have an index below `end`."""
        distance = self._apply("sub", self._apply("minimum", end, self.range.stop), self.range.start)
        return self.ceiling(self._apply("maximum", distance, 0), self._value(self.range.step))

    def ceiling(self, dividend: Value, divisor: Value) -> Value:
        return self._apply("floordiv", self._apply("add", dividend, self._apply("sub", divisor, 1)), divisor)

    def _interval(self, value: Value) -> Interval:
        return self._intervals.get(value) or self.bounds.interval(value)

    def _value(self, item: Value | int) -> Value:
        if isinstance(item, Value):
            return item
        if item not in self._made:
            self._made[item] = self.builder.const(item, I64)
            self._intervals[self._made[item]] = Interval(item, item)
        return self._made[item]

    def _apply(self, function: str, *items: Value | int) -> Value:
        operands = tuple(map(self._value, items))
        if (function, operands) not in self._made:
            intervals = list(map(self._interval, operands))
            if function == "lt":
                left, right = intervals
                found: Interval | None = Interval(left.high < right.low, left.low < right.high)
            else:
                found = interval_of(function, *intervals)
            if found is None or not found.within(range_of(I64)):
                raise _Unsolved
            self._made[function, operands] = result = self.builder.map(function, *operands)
            self._intervals[result] = found
        return self._made[function, operands]
