"""What can be proved of a program's integers: the interval of each, and a power of two that divides it.

The facts hold inside the grids, for the real elements of a tile. Nothing is inferred of a carried value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tilec.ir import (
    Arrange,
    Const,
    DType,
    Empty,
    If,
    Index,
    Iota,
    LoopIndex,
    Map,
    Mask,
    Op,
    Pick,
    Program,
    Range,
    Reduce,
    Require,
    Reshape,
    Scan,
    Span,
    Tensor,
    Value,
    Window,
)
from tilec.ir.walk import definitions, ranges, results, walk
from tilec.variant import NARROW_LIMIT

_WIDE_LIMIT = 2**62
_LARGEST_MULTIPLE = 2**30  # stands for the multiple of zero, which every power of two divides


class Interval(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    def within(self, other: Interval) -> bool:
        return other.low <= self.low and self.high <= other.high


def range_of(dtype: DType) -> Interval:
    return Interval(0, 1) if dtype.kind == "bool" else Interval(dtype.least, dtype.greatest)


def _hull(*numbers: int) -> Interval:
    return Interval(min(numbers), max(numbers))


def _quotient(a: Interval, b: Interval) -> Interval:
    if b.low < 0:
        return _hull(*a, -a.low, -a.high, 0)
    divisors = [max(end, 1) for end in b]
    quotients = [x // y for x in a for y in divisors]
    return _hull(*quotients, 0) if b.low == 0 else _hull(*quotients)


def _remainder(a: Interval, b: Interval) -> Interval:
    high = max(b.high - 1, 0)
    if a.low >= 0 and b.low >= 0:
        high = min(high, a.high)
    return Interval(min(b.low + 1, 0), high)


def _bitwise(a: Interval, b: Interval) -> Interval:
    limit = 1 << max(end.bit_length() for end in (*a, *b))
    return Interval(0 if a.low >= 0 and b.low >= 0 else -limit, limit - 1)


def _conjunction(a: Interval, b: Interval) -> Interval:
    highs = [each.high for each in (a, b) if each.low >= 0]
    return Interval(0, min(highs)) if highs else _bitwise(a, b)


def _shift(shift: Callable[[int, int], int]) -> Callable[[Interval, Interval], Interval | None]:
    def rule(a: Interval, b: Interval) -> Interval | None:
        if not b.within(Interval(0, 63)):
            return None
        return _hull(*(shift(x, y) for x in a for y in b))

    return rule


_INTERVALS: dict[str, Callable[..., Interval | None]] = {
    "cast": lambda a: a,
    "add": lambda a, b: Interval(a.low + b.low, a.high + b.high),
    "sub": lambda a, b: Interval(a.low - b.high, a.high - b.low),
    "mul": lambda a, b: _hull(*(x * y for x in a for y in b)),
    "floordiv": _quotient,
    "udiv": _quotient,
    "mod": _remainder,
    "umod": _remainder,
    "neg": lambda a: Interval(-a.high, -a.low),
    "not": lambda a: Interval(~a.high, ~a.low),
    "abs": lambda a: Interval(max(a.low, -a.high, 0), max(-a.low, a.high)),
    "maximum": lambda a, b: Interval(max(a.low, b.low), max(a.high, b.high)),
    "minimum": lambda a, b: Interval(min(a.low, b.low), min(a.high, b.high)),
    "where": lambda _, a, b: _hull(*a, *b),
    "and": _conjunction,
    "or": _bitwise,
    "xor": _bitwise,
    "shl": _shift(lambda x, y: x << y),
    "shr": _shift(lambda x, y: x >> y),
}


def interval_of(function: str, *operands: Interval) -> Interval | None:
    """Of an elementwise function's result, before it wraps around."""
    return _INTERVALS[function](*operands) if function in _INTERVALS else None


def _power_of_two_in(number: int) -> int:
    return min(number & -number, _LARGEST_MULTIPLE) or _LARGEST_MULTIPLE


class Bounds:
    """The analysis of one specialised or lowered program."""

    def __init__(self, program: Program, wide: bool) -> None:
        self._definitions = definitions(program.body)
        self.host_values = {each for each in program.parameters if isinstance(each, Value)}
        self.host_values |= {each.value for each in program.dimensions}
        self.host_values |= {value for op in program.body for value in results(op)}
        self._intervals: dict[Value, Interval] = {}
        self._multiples: dict[Value, int] = {}
        self._ranges: dict[Value, Range] = {}
        limit = (_WIDE_LIMIT if wide else NARROW_LIMIT) - 1
        self._size = Interval(0, limit)
        self._sizes = self._read_inputs(program, wide)
        for condition in self._required(program):
            self._assume(condition)
        for op in walk(program.body):
            self._visit(op)

    def interval(self, value: Value) -> Interval:
        return self._intervals.get(value) or range_of(value.dtype)

    def multiple(self, value: Value) -> int:
        """The largest power of two that is known to divide `value`."""
        return self._multiples.get(value, 1)

    def constant(self, value: Value) -> int | None:
        op = self._definitions.get(value)
        return int(op.value) if isinstance(op, Const) and value.dtype.kind == "int" else None

    def number(self, value: Value) -> float:
        """Of a value that is known to be a constant."""
        op = self._definitions[value]
        assert isinstance(op, Const)
        return op.value

    def is_zero(self, value: Value) -> bool:
        return self.equals(value, 0)

    def equals(self, value: Value, number: float) -> bool:
        op = self._definitions.get(value)
        return isinstance(op, Const) and op.value == number

    def is_full(self, each: Range) -> bool:
        """Whether every tile of the range holds as many elements as it can."""
        if each.full:
            return True
        size = each.axis.capacity if each.axis else 1
        start, stop = self.constant(each.start), self.constant(each.stop)
        if start is not None and stop is not None:
            return (stop - start) % size == 0
        return self.multiple(each.start) % size == 0 and self.multiple(each.stop) % size == 0

    def inside(self, index: Index, size: Value) -> tuple[bool, bool]:
        """Whether the real elements of an index are known to be at least 0, and to be less than `size`."""
        first = index.offset if isinstance(index, Span) else index
        count = index.axis.capacity if isinstance(index, Span) else 1
        each = self._ranges.get(first)
        if each and (not isinstance(index, Span) or index.axis == each.axis):
            below = self.at_most(each.stop, size)
        else:
            below = self.interval(first).high + count <= self.interval(size).low
        return self.interval(first).low >= 0, below

    def at_most(self, value: Value, limit: Value) -> bool:
        return any(
            part is limit or self.interval(part).high <= self.interval(limit).low for part in self._least_of(value)
        )

    def short_only_at(self, each: Range, limit: Value) -> bool:
        """Whether a tile of the range can only be short by reaching `limit`, so that its padding lies beyond that."""
        pending, seen = [each.stop], {each.stop}
        while pending:
            stop = pending.pop()
            if stop is limit or self.is_full(replace(each, stop=stop)):
                continue
            if not (parts := self._choices(stop)):
                return False
            pending += set(parts) - seen
            seen.update(parts)
        return True

    def _least_of(self, value: Value, depth: int = 4) -> Iterator[Value]:
        """`value`, and what it is the minimum of."""
        yield value
        for part in self._choices(value) if depth else ():
            yield from self._least_of(part, depth - 1)

    def _choices(self, value: Value) -> tuple[Value, ...]:
        """The operands of a minimum, or of a cast that changes nothing."""
        op = self._definitions.get(value)
        if not isinstance(op, Map) or op.operands[0].dtype.kind != "int":
            return ()
        return op.operands if self.is_exact_cast(op) or op.function == "minimum" else ()

    def is_exact_cast(self, op: Map) -> bool:
        between_integers = op.function == "cast" and op.operands[0].dtype.kind == op.result.dtype.kind == "int"
        return between_integers and self.interval(op.operands[0]).within(range_of(op.result.dtype))

    def _read_inputs(self, program: Program, wide: bool) -> set[Value]:
        """Gives the inputs their intervals, and returns the sizes of the tensors."""
        for each in program.dimensions:
            low, high = ((size - each.offset) // each.scale for size in self._size)
            self._intervals[each.value] = _hull(low, high) if each.scale < 0 else Interval(min(max(low, 0), high), high)
        tensors = [op.tensor for op in program.body if isinstance(op, Empty)]
        for parameter in program.parameters:
            if isinstance(parameter, Tensor):
                tensors.append(parameter)
            elif parameter.dtype.kind == "int" and not wide:
                self._intervals[parameter] = Interval(-self._size.high, self._size.high)
        return {size for tensor in tensors for size in tensor.sizes}

    def _required(self, program: Program) -> Iterator[Value]:
        """The conditions of every `tc.require`, and the operands of those that are an `and`, each once."""
        pending = [op.condition for op in reversed(program.body) if isinstance(op, Require)]
        seen = set()
        while pending:
            condition = pending.pop()
            if condition not in seen:
                seen.add(condition)
                yield condition
                op = self._definitions.get(condition)
                if isinstance(op, Map) and op.function == "and":
                    pending += reversed(op.operands)

    def _assume(self, condition: Value) -> None:
        """Learns from `tc.require(K % 64 == 0)` and `tc.require(n > 0)`."""
        match self._definitions.get(condition):
            case Map(function="eq", operands=(left, right)) if self.constant(right) == 0:
                op = self._definitions.get(left)
                if isinstance(op, Map) and op.function == "mod" and (divisor := self.constant(op.operands[1])):
                    self._multiples[op.operands[0]] = max(self.multiple(op.operands[0]), _power_of_two_in(divisor))
            case Map(function="lt" | "le" | "gt" | "ge" as function, operands=(left, right)):
                small, large = (left, right) if function in ("lt", "le") else (right, left)
                gap = function in ("lt", "gt")
                if (limit := self.constant(small)) is not None:
                    self._restrict(large, Interval(limit + gap, range_of(large.dtype).high))
                elif (limit := self.constant(large)) is not None:
                    self._restrict(small, Interval(range_of(small.dtype).low, limit - gap))

    def _restrict(self, value: Value, allowed: Interval) -> None:
        """If nothing is left, no grid will run, and the interval may as well stay."""
        low, high = self.interval(value)
        if max(low, allowed.low) <= min(high, allowed.high):
            self._intervals[value] = Interval(max(low, allowed.low), min(high, allowed.high))

    def _visit(self, op: Op) -> None:
        for each in ranges(op):
            low, high = self.interval(each.start).low, self.interval(each.stop).high - 1
            step = each.axis.capacity if each.axis else 1
            self._ranges[each.index] = each
            self._intervals[each.index] = Interval(low, max(low, high))
            self._multiples[each.index] = min(self.multiple(each.start), _power_of_two_in(step))
        for result in results(op):
            if result.dtype.kind != "int" or isinstance(op, If):  # a branch's blocks have not been seen yet
                continue
            required, found = self.interval(result), self._interval_of(op)
            self._intervals[result] = found if found and found.within(range_of(result.dtype)) else required
            self._restrict(result, required)
            if result in self._sizes:
                self._restrict(result, self._size)
            self._multiples[result] = max(self.multiple(result), min(self._multiple_of(op), _LARGEST_MULTIPLE))

    def _interval_of(self, op: Op) -> Interval | None:
        match op:
            case Const():
                return Interval(int(op.value), int(op.value))
            case LoopIndex():
                low = self.interval(op.start).low
                return Interval(low, max(low, self.interval(op.stop).high - 1))
            case Iota():
                return Interval(0, op.result.shape[0].capacity - 1)
            case Map() if op.operands[-1].dtype.kind != "float":
                return interval_of(op.function, *map(self.interval, op.operands))
            case Window() if op.operand.shape[op.dim].tiling:
                return _hull(*self.interval(op.operand), 0)
            case Arrange() | Reshape() | Window() | Mask() | Reduce(kind="max" | "min"):
                return self.interval(op.operand)
            case Pick():
                return _hull(*self.interval(op.operand), 0)
            case Reduce() | Scan():
                count = op.operand.shape[op.dim].capacity
                return _hull(*(end * times for end in self.interval(op.operand) for times in (1, count)))
        return None

    def _multiple_of(self, op: Op) -> int:
        match op:
            case Const():
                return _power_of_two_in(int(op.value))
            case Arrange():
                return self.multiple(op.operand)
            case Map(function="mul", operands=(left, right)):
                return self.multiple(left) * self.multiple(right)
            case Map(function="shl", operands=(left, right)):
                return self.multiple(left) << min(max(self.interval(right).low, 0), 63)
            case Map(function="floordiv" | "udiv", operands=(left, right)) if divisor := self.constant(right):
                return self.multiple(left) // abs(divisor) if self.multiple(left) % divisor == 0 else 1
            case Map(function="where"):
                return min(map(self.multiple, op.operands[1:]))
            case Map(function="add" | "sub" | "neg" | "abs" | "minimum" | "maximum" | "mod" | "umod" | "cast"):
                return min(map(self.multiple, op.operands))
        return 1
