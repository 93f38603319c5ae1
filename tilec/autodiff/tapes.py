"""Workspaces that hold a value from every iteration of the loops around it.

A tape has an axis for each of those loops, and then the value's own. Where the value has a loop's tile as an axis and
the host bounds that loop, the two are one axis of positions, so `acc[m, n]` of a matmul is kept as an M x N matrix.
If a recurrence's states would have too many axes for TMA, the outermost are merged.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilec.analysis.dataflow import Dataflow, untransposed
from tilec.autodiff.draft import ceil_div
from tilec.autodiff.overlap import offset_of, stored_extents
from tilec.autodiff.symbolic import ONE, Facts
from tilec.errors import Location
from tilec.ir import BF16, F16, I64, Block, DType, For, Grid, Index, Load, Map, Range, Span, Store, Tensor, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import walk
from tilec.variant import ALIGNMENT

Indexer = Callable[[Builder], Index]

_MOST_AXES = 5  # of a tensor that TMA can copy


@dataclass(frozen=True)
class Tape:
    tensor: Tensor
    indexers: tuple[Indexer, ...]

    def store(self, build: Builder, value: Value) -> None:
        indices = tuple(indexer(build) for indexer in self.indexers)
        build.emit(Store(self.tensor, indices, build.cast(value, self.tensor.dtype), location=build.location))

    def load(self, build: Builder, result: Value) -> Value:
        indices = tuple(indexer(build) for indexer in self.indexers)
        stored = build.define(
            Load(replace(result, dtype=self.tensor.dtype), self.tensor, indices, location=build.location)
        )
        return build.define(Map(result, "cast", (stored,), location=build.location))


@dataclass(frozen=True)
class Pool:
    """Slots for a loop over loaded segments, such as packed sequences. All segments share them.

    `firsts` has each segment's first slot. Its last element says whether the slots were enough, which they are unless
    a segment reaches outside the tensor. The runtime checks that.
    """

    parent: Range
    firsts: Tensor
    slots: Value


class Tapes:
    """Makes the tapes of one grid. The grids in `preparation` must run before any that uses them."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.draft = facts, facts.draft
        self.preparation: list[Grid] = []
        self._pools: dict[Value, Pool | None] = {}

    def can_hold(self, nest: tuple[Range, ...]) -> bool:
        pools = [self.pool(each) for each in nest if self.most_iterations(each) is None]
        return all(pools) and len(pools) <= 1

    def make(
        self,
        value: Value,
        nest: tuple[Range, ...],
        location: Location,
        is_state: bool = False,
        innermost: tuple[Value, Indexer] | None = None,
    ) -> Tape:
        """The nest is one that it `can_hold`. `innermost` is one more axis after the nest's, with its size.

        A state is a value that the nest's last loop carries.
        """
        host, shape = self.draft.host, list(value.shape)
        pools = {each.index: self.pool(each) for each in nest if self.most_iterations(each) is None}
        shared = {pool.parent.index for pool in pools.values() if pool}
        by_axis = {each.axis: each for each in nest if each.axis in shape and self.facts.on_host(each.start, each.stop)}
        axes: list[tuple[Value, Indexer]] = []
        for each in nest:
            if each.axis not in by_axis and each.index not in shared:
                axes.append(self._iterations(each, pools.get(each.index)))
        axes += [innermost] if innermost else []
        # The last of these axes is never merged, as its index may be out of range.
        while is_state and len(axes) + len(shape) > _MOST_AXES and len(axes) > 2:
            axes[:2] = [self._merged(*axes[:2])]
        for axis in shape:
            over = by_axis.pop(axis, None)
            size = host.map("maximum", host.map("sub", over.stop, over.start), 0) if over else self.draft.step(axis)
            axes.append((size, lambda build, axis=axis, over=over: Span(_distance(build, over), axis)))  # type: ignore[misc]
        sizes, dtype = [size for size, _ in axes], _operand_dtype(self.facts, value) if is_state else value.dtype
        if shape:
            row = ALIGNMENT // dtype.itemsize
            sizes[-1] = host.map("mul", ceil_div(host, sizes[-1], row), row)
        tensor = self.draft.allocate(f"{value.name or 'value'}_tape", dtype, sizes, location)
        if is_state:
            self.draft.states.add(tensor.name)
        return Tape(tensor, tuple(indexer for _, indexer in axes))

    def _merged(self, outer: tuple[Value, Indexer], inner: tuple[Value, Indexer]) -> tuple[Value, Indexer]:
        def index(build: Builder) -> Value:
            first, second = outer[1](build), inner[1](build)
            assert isinstance(first, Value) and isinstance(second, Value)
            return build.map("add", build.map("mul", first, inner[0]), second)

        return self.draft.host.map("mul", outer[0], inner[0]), index

    def _iterations(self, each: Range, pool: Pool | None) -> tuple[Value, Indexer]:
        def index(build: Builder) -> Value:
            number = self.number(build, each)
            if pool is None:
                return number
            first = Load(Value(I64, name="first_slot"), pool.firsts, (_distance(build, pool.parent),))
            return build.map("add", build.define(replace(first, location=build.location)), number)

        slots = pool.slots if pool else self.most_iterations(each)
        assert slots
        return slots, index

    def number(self, build: Builder, each: Range) -> Value:
        """Of the iteration, from 0 at the range's start."""
        return build.map("floordiv", _distance(build, each), self.draft.step(each))

    def most_iterations(self, each: Range) -> Value | None:
        """None for loaded segments too, which would each get room for the longest that there could be."""
        facts, host = self.facts, self.draft.host
        if facts.is_loaded(each.start) and self.pool(each):
            return None
        length = facts.host_bound(facts.poly(each.stop) - facts.poly(each.start))
        return length and ceil_div(host, host.map("maximum", length, 0), self.draft.step(each))

    def likely_iterations(self, loop: For) -> Value | None:
        """Enough for a loop that stays within a tensor that it walks along."""
        for op in walk(loop.body):
            for index, size in zip(op.indices, op.tensor.sizes) if isinstance(op, (Load, Store)) else ():
                parts = self.facts.poly(offset_of(index)).linear_in(loop.range.index)
                if parts and parts[0] == ONE:
                    return self.draft.host.map("add", ceil_div(self.draft.host, size, self.draft.step(loop.range)), 1)
        return None

    def pool(self, each: Range) -> Pool | None:
        if each.index not in self._pools:
            self._pools[each.index] = self._new_pool(each)
        return self._pools[each.index]

    def _new_pool(self, each: Range) -> Pool | None:
        facts, draft, loop = self.facts, self.draft, self.facts.defined[each.index]
        parents = [facts.ranges[index] for index in facts.parents(each)]
        extent = next(stored_extents(facts, each), None)
        if extent is None or len(parents) != 1 or parents[0].axis or facts.paths[loop]:
            return None
        parent, location = parents[0], loop.location
        segments = draft.count(draft.host, parent)
        slots = draft.host.map("add", draft.host.map("floordiv", extent, draft.step(each)), segments)
        firsts = draft.allocate("first_slots", I64, [draft.host.map("add", segments, 1)], location)
        draft.pools[firsts.name] = location

        build, (total, last) = Builder(location), (Value(I64, name="slots") for _ in range(2))
        build.ops += _needed_for(facts.grid.body, (each.start, each.stop))
        build.emit(Store(firsts, (_distance(build, parent),), total, location=location))
        following = build.map("add", total, draft.count(build, each))
        body = build.finish()
        build.emit(For((last,), parent, (build.const(0, I64),), (total,), body, (following,), location=location))
        build.emit(Store(firsts, (segments,), build.cast(build.map("le", last, slots), I64), location=location))
        self.preparation.append(Grid((draft.new_range("once", 1),), build.finish(), location=location))
        return Pool(parent, firsts, slots)


def _operand_dtype(facts: Facts, value: Value) -> DType:
    """The dtype in which to keep a recurrence's state: 16 bits, if the loop itself rounds it to them for its dots."""
    for op in walk(facts.grid.body) if len(value.shape) > 1 else ():
        if isinstance(op, Map) and op.function == "cast" and op.result.dtype in (F16, BF16):
            if untransposed(op.operands[0], facts.defined) is value:
                return op.result.dtype
    return value.dtype


def _distance(build: Builder, each: Range | None) -> Value:
    return build.map("sub", each.index, each.start) if each else build.const(0, I64)


def _needed_for(body: Block, values: tuple[Value, ...]) -> Block:
    root = Map(Value(I64), "add", values)
    return Dataflow((*body, root)).slice(lambda op: op is root)[:-1]
