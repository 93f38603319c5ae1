"""Chooses, for each dot, between `a @ b` and `(b.T @ a.T).T`.

The tensor cores take 64 rows of their first operand, which may be in registers, and any multiple of 8
columns of their second, which must be in shared memory. So a product with few rows is transposed, and
so is one whose second operand is an earlier result:

    y = c @ state;  state += b.T @ x      state would pass through shared memory in every turn
    y.T = state.T @ c.T;  state.T += x.T @ b      state stays in registers

Dots whose results meet in elementwise arithmetic form a group and turn together. The cost counts
padding and trips through shared memory; it does not see register pressure.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilec.backends.cutedsl.layout import MMA_ROWS
from tilec.ir import Arrange, Axis, Block, Dot, For, If, Load, Map, Mask, Op, Value
from tilec.ir.walk import blocks

LOOP_WEIGHT = 16
MACS_PER_CYCLE = 2048
SHARED_BYTES_PER_CYCLE = 128
BARRIER_CYCLES = 40
SEARCHED_TOGETHER = 6


@dataclass(frozen=True)
class Side:
    """A matrix is laid out like the result of `dot`, or like its transpose if `turned`."""

    dot: Value
    turned: bool = False


class Orientation:
    """The groups of a grid's dots. It needs no tile sizes until `choose`."""

    def __init__(self, body: Block) -> None:
        self.dots = list(_weighted_dots(body, 1))
        self._parents: dict[Value, Side] = {}
        self._sides: dict[Value, Side] = {}
        self._loaded: set[Value] = set()
        for _ in range(2):  # the second time, carried values have the side of what is yielded
            self._follow(body)

    def choose(self, size: Callable[[Axis], int], warpgroups: int) -> frozenset[Value]:
        """The results of the dots to transpose."""
        groups = list(dict.fromkeys(self._root(Side(dot.result)).dot for dot, _ in self.dots))
        turned = dict.fromkeys(groups, False)
        affected: dict[Value, dict[Dot, int]] = {group: {} for group in groups}  # whose cost it decides
        for dot, weight in self.dots:
            for side in filter(None, (Side(dot.result), self._sides.get(dot.a), self._sides.get(dot.b))):
                affected[self._root(side).dot][dot] = weight
        for start in range(0, len(groups), SEARCHED_TOGETHER):
            some = groups[start : start + SEARCHED_TOGETHER]
            dots = {dot: weight for group in some for dot, weight in affected[group].items()}.items()
            trials = [turned | dict(zip(some, bits)) for bits in itertools.product((False, True), repeat=len(some))]
            turned = min(trials, key=lambda t: sum(n * self._cost(dot, t, size, warpgroups) for dot, n in dots))
        return frozenset(dot.result for dot, _ in self.dots if self._is_turned(Side(dot.result), turned))

    def _is_turned(self, side: Side, turned: dict[Value, bool]) -> bool:
        root = self._root(side)
        return turned[root.dot] != root.turned

    def _cost(self, dot: Dot, turned: dict[Value, bool], size: Callable[[Axis], int], warpgroups: int) -> float:
        flip = self._is_turned(Side(dot.result), turned)
        first, second = (dot.b, dot.a) if flip else (dot.a, dot.b)
        rows, columns = (size(axis) for axis in dot.result.shape[:: -1 if flip else 1])
        rows, depth = -(-rows // MMA_ROWS) * MMA_ROWS, size(dot.a.shape[1])
        rows_suffice = rows // MMA_ROWS % warpgroups == 0
        read = (rows // MMA_ROWS * columns + rows * (1 if rows_suffice else warpgroups)) * depth * 2
        cycles = max(rows * columns * depth / MACS_PER_CYCLE, read / SHARED_BYTES_PER_CYCLE)
        side = self._sides.get(first)
        stored = [] if second in self._loaded else [columns]
        if side and (self._is_turned(side, turned) != flip or not rows_suffice):
            stored.append(rows)
        trips = sum(BARRIER_CYCLES + 4 * extent * depth / SHARED_BYTES_PER_CYCLE for extent in stored)
        return cycles + trips + read / SHARED_BYTES_PER_CYCLE / 16 * flip * (rows == columns or rows_suffice)

    def _root(self, side: Side) -> Side:
        while parent := self._parents.get(side.dot):
            side = Side(parent.dot, parent.turned != side.turned)
        return side

    def _join(self, *values: Value | None) -> None:
        sides = [self._sides[value] for value in values if value in self._sides]
        for side in sides[1:]:
            first, other = self._root(sides[0]), self._root(side)
            if first.dot is not other.dot:
                self._parents[other.dot] = Side(first.dot, first.turned != other.turned)
        if sides and values[0]:
            self._sides.setdefault(values[0], sides[0])

    def _follow(self, block: Block) -> None:
        for op in block:
            for inner in blocks(op):
                self._follow(inner)
            self._step(op)

    def _step(self, op: Op) -> None:
        match op:
            case Load():
                self._loaded.add(op.result)
            case Dot():
                self._sides[op.result] = Side(op.result)
                self._join(op.result, op.accumulator)
            case Map():
                self._join(op.result, *op.operands)
            case Mask():
                self._join(op.result, op.operand)
            case Arrange() if len(op.dims) == len(op.result.shape) == 2:
                if op.operand in self._loaded:
                    self._loaded.add(op.result)
                if side := self._sides.get(op.operand):
                    self._sides[op.result] = Side(side.dot, side.turned != (op.dims == (1, 0)))
            case For():
                for result, carried, yielded in zip(op.results, op.carried, op.yields, strict=True):
                    self._join(carried, yielded)
                    self._join(result, carried)
            case If():
                for values in zip(op.results, op.then_yields, op.otherwise_yields, strict=True):
                    self._join(*values)


def _weighted_dots(block: Block, weight: int) -> Iterator[tuple[Dot, int]]:
    for op in block:
        if isinstance(op, Dot):
            yield op, weight
        for inner in blocks(op):
            yield from _weighted_dots(inner, weight * (LOOP_WEIGHT if isinstance(op, For) else 1))
