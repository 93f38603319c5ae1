"""Chooses, for each dot, between `a @ b` and `(b.T @ a.T).T`.

The tensor cores take 64 rows of their A operand, which may be in registers, and any multiple of 8 columns of B,
which must be in shared memory. So a product with few rows is swapped, and so is one whose second operand is an
earlier result:

    y = c @ state;  state += b.T @ x              state would pass through shared memory in every iteration
    y.T = state.T @ c.T;  state.T += x.T @ b      state stays in registers

Dots whose results meet in elementwise arithmetic form a group, and are swapped together. The cost counts padding,
trips through shared memory and reductions across warps. It does not see register pressure.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from tilec.backends.cutedsl.plan import Plan
from tilec.backends.cutedsl.targets import Architecture
from tilec.backends.cutedsl.targets.sm90 import MMA_SYNC, SM90, WGMMA
from tilec.ir import Arrange, Axis, Block, Dot, For, If, Load, Map, Mask, Op, Reduce, Value
from tilec.ir.walk import blocks

LOOP_WEIGHT = 16  # how many iterations a loop is assumed to have
BARRIER_CYCLES = 40
EXCHANGE_CYCLES = 4  # for each total of a reduction along the rows, which lie across lanes and warps
SEARCHED_TOGETHER = 6  # groups, whose every combination is tried
OVERLAP = 3  # of those, how many are tried again with the next, since a few in a row may gain only if all are swapped

Sizes = Callable[[Axis], int]


def swap_operands(plan: Plan) -> Plan:
    warpgroups = max(1, plan.compute.warps // 4)
    groups = DotGroups(plan.compute.body, plan.architecture, plan.ahead)
    return replace(plan, swapped=groups.choose(lambda axis: axis.capacity, warpgroups))


@dataclass(frozen=True)
class Like:
    """A matrix is laid out like the result of `dot`, or like its transpose."""

    dot: Value
    transposed: bool = False


class DotGroups:
    """The groups of a grid's dots, as a union-find over their results. It needs no tile sizes until `choose`."""

    def __init__(self, body: Block, architecture: Architecture, ahead: frozenset[Value] = frozenset()) -> None:
        self._architecture, self._ahead, weighted = architecture, ahead, list(_weighted(body, 1))
        self.dots = [(op, weight) for op, weight in weighted if isinstance(op, Dot)]
        # A sum's threads can put off their exchange until its loop ends, and a whole tile's extreme needs one anyway.
        extremes = [(op, weight) for op, weight in weighted if isinstance(op, Reduce) and op.kind != "sum"]
        reduced = {op.operand.shape[op.dim] for op, _ in extremes}
        self._extremes = [(op, weight) for op, weight in extremes if not reduced.issuperset(op.result.shape)]
        self._parents: dict[Value, Like] = {}
        self._likes: dict[Value, Like] = {}
        self._loaded: set[Value] = set()
        for _ in range(2):  # the second time, a carried value is like what is yielded for it
            self._follow(body)

    def choose(self, size: Sizes, warpgroups: int) -> frozenset[Value]:
        """The results of the dots to swap."""
        groups = list(dict.fromkeys(self._root(Like(dot.result)).dot for dot, _ in self.dots))
        affected: dict[Value, dict[Dot, int]] = {group: {} for group in groups}  # the dots whose cost a group decides
        for dot, weight in self.dots:
            for like in filter(None, (Like(dot.result), self._likes.get(dot.a), self._likes.get(dot.b))):
                affected[self._root(like).dot][dot] = weight

        best = dict.fromkeys(groups, False)
        for start in range(0, max(len(groups) - OVERLAP, 1), SEARCHED_TOGETHER - OVERLAP):
            some = groups[start : start + SEARCHED_TOGETHER]
            weights = {dot: weight for group in some for dot, weight in affected[group].items()}
            trials = [best | dict(zip(some, bits)) for bits in itertools.product((False, True), repeat=len(some))]
            costs = [
                sum(n * self._cycles(dot, each, size, warpgroups) for dot, n in weights.items())
                + sum(n * self._exchange_cycles(op, each, size) for op, n in self._extremes)
                for each in trials
            ]
            best = trials[costs.index(min(costs))]
        return frozenset(dot.result for dot, _ in self.dots if self._is_swapped(Like(dot.result), best))

    def _is_swapped(self, like: Like, choice: Mapping[Value, bool]) -> bool:
        root = self._root(like)
        return choice[root.dot] != root.transposed

    def _cycles(self, dot: Dot, choice: Mapping[Value, bool], size: Sizes, warpgroups: int) -> float:
        """At a 16-bit wgmma's rates, whose proportions decide alike for the other atoms."""
        height, bandwidth = WGMMA.least_rows, SM90.shared_bytes_per_cycle
        if self._architecture.atom_for(dot).issuer == "warp":
            height, warpgroups = MMA_SYNC.least_rows, 1
        swapped = self._is_swapped(Like(dot.result), choice)
        a, b = (dot.b, dot.a) if swapped else (dot.a, dot.b)
        rows, columns = (size(axis) for axis in dot.result.shape[:: -1 if swapped else 1])
        rows, depth = -(-rows // height) * height, size(dot.a.shape[1])

        warpgroups = 1 if dot.result in self._ahead else warpgroups
        rows_divide = rows // height % warpgroups == 0  # otherwise every warpgroup reads all of A
        operand_bytes = (rows // height * columns + rows * (1 if rows_divide else warpgroups)) * depth * 2
        multiplying = max(rows * columns * depth / WGMMA.macs_per_cycle, operand_bytes / bandwidth)

        stored = [] if b in self._loaded or self._is_handed(b, dot) else [columns]
        earlier = None if self._is_handed(a, dot) else self._likes.get(a)
        if earlier and (self._is_swapped(earlier, choice) != swapped or not rows_divide):
            stored.append(rows)
        storing = sum(BARRIER_CYCLES + 4 * extent * depth / bandwidth for extent in stored)

        tie_break = operand_bytes / bandwidth / 16 if swapped and (rows == columns or rows_divide) else 0
        return multiplying + storing + tie_break

    def _exchange_cycles(self, op: Reduce, choice: Mapping[Value, bool], size: Sizes) -> int:
        """With too few totals to fill an instruction's rows, the other way round was timed to be no faster."""
        like, totals = self._likes.get(op.operand), size(op.result.shape[0])
        is_along_rows = like is not None and op.dim == self._is_swapped(like, choice)
        return EXCHANGE_CYCLES * totals if is_along_rows and totals >= WGMMA.least_rows else 0

    def _is_handed(self, operand: Value, dot: Dot) -> bool:
        """Whether it comes from the role `lookahead`, and so through shared memory either way."""
        return operand in self._likes and self._likes[operand].dot in self._ahead and dot.result not in self._ahead

    def _root(self, like: Like) -> Like:
        while parent := self._parents.get(like.dot):
            like = Like(parent.dot, parent.transposed != like.transposed)
        return like

    def _join(self, result: Value, *sources: Value | None) -> None:
        likes = [self._likes[value] for value in (result, *sources) if value in self._likes]
        for like in likes[1:]:
            first, other = self._root(likes[0]), self._root(like)
            if first.dot is not other.dot:
                self._parents[other.dot] = Like(first.dot, first.transposed != other.transposed)
        if likes:
            self._likes.setdefault(result, likes[0])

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
                self._likes[op.result] = Like(op.result)
                self._join(op.result, op.accumulator)
            case Map():
                self._join(op.result, *op.operands)
            case Mask():
                self._join(op.result, op.operand)
            case Arrange() if len(op.dims) == len(op.result.shape) == 2:
                if op.operand in self._loaded:
                    self._loaded.add(op.result)
                if like := self._likes.get(op.operand):
                    self._likes[op.result] = Like(like.dot, like.transposed != (op.dims == (1, 0)))
            case For():
                for result, carried, yielded in zip(op.results, op.carried, op.yields, strict=True):
                    self._join(carried, yielded)
                    self._join(result, carried)
            case If():
                for values in zip(op.results, op.then_yields, op.otherwise_yields, strict=True):
                    self._join(*values)


def _weighted(block: Block, weight: int) -> Iterator[tuple[Op, int]]:
    for op in block:
        yield op, weight
        for inner in blocks(op):
            yield from _weighted(inner, weight * (LOOP_WEIGHT if isinstance(op, For) else 1))
