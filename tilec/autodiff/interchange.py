"""Builds the grid of a sum: the ranges that name its elements go outside, and those that it sums over go inside.

Three kinds of range need more than a new place.

- A quotient, as in `dk[h // group]`. The grid runs over the quotients, and a loop over the `h` that share one.
- A loop whose bounds depend on ranges that stay outside. It stays a loop, cut into parts that run side by side.
- A loop whose bounds depend on a range that goes inside, as in a causal product. It is widened to the whole axis and
  masked, and the inner range is narrowed to the iterations that reach its tile.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from tilec.analysis.dataflow import closure
from tilec.autodiff.draft import ceil_div, renamed
from tilec.autodiff.invariance import is_free
from tilec.autodiff.overlap import follows_its_tile, is_partition, offset_of
from tilec.autodiff.symbolic import ONE, ZERO, Facts, Path, Poly
from tilec.autodiff.tapes import Tapes
from tilec.ir import I64, Arrange, Axis, Block, Dot, For, Grid, If, Iota, Map, Op, Range, Span, Store, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import defines, definitions, expand, free_values, results, walk


@dataclass(frozen=True)
class Roles:
    """What becomes of the ranges around a store. Those that are not `kept` are summed over."""

    path: Path
    nest: tuple[Range, ...]
    kept: frozenset[Value]
    quotient: tuple[Map, Value] | None = None  # the division, and the size of the axis that it indexes
    widened: tuple[Range, Value] | None = None  # with the size of its axis
    order: tuple[Value, ...] = field(default=(), compare=False)  # of the ranges, as the tensor's axes have them

    @property
    def summed(self) -> list[Range]:
        return [each for each in self.nest if each.index not in self.kept]

    @property
    def shares(self) -> bool:
        """Whether a range that is summed over lies outside one that is kept, or is the grid's."""
        loops = {outer.range.index for outer, _ in self.path if isinstance(outer, For)}
        last_kept = max((at for at, each in enumerate(self.nest) if each.index in self.kept), default=-1)
        return any(each.index not in loops or self.nest.index(each) < last_kept for each in self.summed)

    @property
    def is_parallel(self) -> bool:
        """Whether the kept ranges are likely to fill a GPU, as one is over tiles."""
        return any(each.axis for each in self.nest if each.index in self.kept)

    @property
    def covers_all(self) -> bool:
        """Whether the new nest has exactly the iterations of the old, so that any other store can run in it."""
        return not self.quotient and not self.widened


@dataclass(frozen=True)
class Piece:
    """Stores of one block that go into one nest."""

    roles: Roles
    stores: list[Store]


def roles_of(facts: Facts, store: Store, operations: Block | None) -> Roles | None:
    """None if the ranges cannot be interchanged. Without the `operations` that lead to it, all ranges are kept."""
    nest, path = facts.nest(store), facts.paths[store]
    if operations is None:
        return Roles(path, nest, frozenset(each.index for each in nest))
    by_axis = [
        facts.sources(offset_of(index))
        | {each.index for each in nest if isinstance(index, Span) and each.axis == index.axis}
        for index in store.indices
    ]
    order = tuple(each.index for sources in by_axis for each in nest if each.index in sources)
    kept, quotient, widened = set(order), None, None
    for index, size in zip(store.indices, store.tensor.sizes, strict=True):
        tile, op = follows_its_tile(facts, index), facts.defined.get(offset_of(index))
        if not quotient and isinstance(index, Value) and isinstance(op, Map) and _groups(facts, op, nest, order):
            quotient = op, size
            kept.remove(op.operands[0])
        elif tile and not facts.parents(tile) <= set(order):
            aligned = offset_of(index) is tile.index and order.count(tile.index) == 1
            if aligned and not widened and _can_widen(facts, tile, kept) and is_free(facts.draft, operations, tile):
                widened = tile, size
            elif not is_partition(facts, tile):
                return None
    parents = {each.index: facts.parents(each) for each in nest if not widened or each != widened[0]}
    closed = closure(kept, parents)
    if (quotient and quotient[0].operands[0] in closed) or (
        widened and any(widened[0].index in p for p in parents.values())
    ):
        return None
    return Roles(path, nest, frozenset(closed), quotient, widened, order)


def _groups(facts: Facts, op: Map, nest: tuple[Range, ...], order: tuple[Value, ...]) -> bool:
    """Whether `op` divides a range of integers from 0, which indexes nothing else, by a number of the host."""
    each = facts.ranges.get(op.operands[0])
    if op.function != "floordiv" or not each or each.axis or order.count(each.index) > 1:
        return False
    is_plain = facts.poly(each.start) == ZERO and facts.on_host(each.stop, op.operands[1])
    return is_plain and each in nest and facts.at_least_zero(facts.poly(op.operands[1]))


def _can_widen(facts: Facts, tile: Range, kept: set[Value]) -> bool:
    """Only if the range that goes inside can be narrowed. Otherwise most of the work might be masked away."""
    inside = [facts.ranges[index] for index in facts.parents(tile) - kept]
    if len(inside) != 1 or not facts.on_host(inside[0].start, inside[0].stop):
        return False
    return any(_distances(facts, tile.stop, inside[0], "minimum")) or any(
        _distances(facts, tile.start, inside[0], "maximum")
    )


def _distances(facts: Facts, bound: Value, parent: Range, function: str) -> Iterator[Poly]:
    """Each `c` of the host for which `parent.index + c` is the bound, or what it is the minimum or maximum of."""
    op = facts.definition(bound)
    if isinstance(op, Map) and op.function == function:
        for operand in op.operands:
            yield from _distances(facts, operand, parent, function)
    elif (parts := facts.poly(bound).linear_in(parent.index)) and parts[0] == ONE and facts.on_host(*parts[1].atoms):
        yield parts[1]


Level = Range | tuple[If, int]


def interchanged(facts: Facts, tapes: Tapes, pieces: list[tuple[Piece, Block]]) -> list[Grid]:
    """Each piece comes with its operations. Those that add to one tensor over the same ranges share a grid."""
    found: dict[Hashable, Grid] = {}
    for piece, operations in pieces:
        nest = _Nest(facts, tapes, piece, operations)
        key = piece.stores[0].tensor, nest.signature()
        grid = found.get(key) or Grid(tuple(nest.outside), (), location=facts.grid.location)
        found[key] = replace(grid, body=(*grid.body, *nest.body(grid.ranges)))
    once = (facts.draft.new_range("once", 1),)
    return [replace(grid, ranges=grid.ranges or once) for grid in found.values()]


class _Nest:
    """One piece. `outside` becomes the grid's ranges, and `levels` the loops and branches within it."""

    def __init__(self, facts: Facts, tapes: Tapes, piece: Piece, operations: Block) -> None:
        self.facts, self.draft, self.tapes, self.roles = facts, facts.draft, tapes, piece.roles
        self.stores, self.operations = list(piece.stores), operations
        self.build = Builder(self.stores[0].location)
        self.outside: list[Range] = []
        self.keys: list[Hashable] = []
        self.loops: list[Range] = []
        self.summed = {each.index: each for each in self.roles.summed}
        places: list[float] = []
        for each in self.roles.nest:
            before = len(self.outside)
            self._place(each)
            later = [index for index in self.roles.order if index is each.index or each.index in self._parents(index)]
            places += [self.roles.order.index(later[0]) if later else 0] * (len(self.outside) - before)
        ranking = sorted(range(len(places)), key=places.__getitem__)
        self.outside, self.keys = [self.outside[at] for at in ranking], [self.keys[at] for at in ranking]

    def _parents(self, index: Value) -> frozenset[Value]:
        return self.facts.parents(self.facts.ranges[index])

    def _place(self, each: Range) -> None:
        facts, roles, draft = self.facts, self.roles, self.draft
        if roles.quotient and roles.quotient[0].operands[0] is each.index:
            self._group(each, *roles.quotient)
        elif roles.widened and roles.widened[0] == each:
            self.outside.append(draft.new_range(each.index.name, roles.widened[1], tiled=True))
            self.keys.append(roles.widened[1])
            self.widened = self.outside[-1]
        elif each.index not in roles.kept:
            return
        elif facts.on_host(each.start, each.stop):
            free = each.axis and is_free(draft, (*self.operations, *self.stores), each)
            self.outside.append(replace(each, reverse=False))
            self.keys.append((each.start, each.stop, bool(each.axis), None if free else each.axis and each.axis.tiling))
        else:
            self._in_parts(each)

    def _group(self, each: Range, division: Map, size: Value) -> None:
        host, build = self.draft.host, self.build
        group = self.draft.new_range(division.result.name or "group", size)
        self.outside.append(group)
        self.keys.append((division.result, size))
        members = host.map(
            "where", host.map("gt", division.operands[1], 0), division.operands[1], each.stop
        )  # x // 0 is 0
        start = build.map("mul", group.index, members)
        stop = build.map("minimum", build.map("add", start, members), each.stop)
        self.summed[each.index] = replace(each, start=start, stop=stop)
        named = Map(division.result, "cast", (group.index,), location=division.location)
        self.operations = tuple(named if op is division else op for op in self.operations)

    def _in_parts(self, each: Range) -> None:
        draft, build = self.draft, self.build
        parts, share = self.tapes.most_iterations(each), draft.step(each)
        if parts is None and (pool := self.tapes.pool(each)):
            segments = draft.host.map("maximum", draft.count(draft.host, pool.parent), 1)
            parts = ceil_div(draft.host, pool.slots, segments)
            parts = draft.host.map("maximum", parts, 1)
            share = build.map("mul", ceil_div(build, draft.count(build, each), parts), share)
        if parts is not None:
            part = draft.new_range("part", parts)
            self.outside.append(part)
            start = build.map("add", each.start, build.map("mul", part.index, share))
            each = replace(each, start=start, stop=build.map("minimum", build.map("add", start, share), each.stop))
            self.keys.append(part.index)
        self.loops.append(each)

    def signature(self) -> Hashable:
        return tuple(self.keys), tuple(each.index for each in self.loops)

    def body(self, ranges: tuple[Range, ...]) -> Block:
        """For a grid with these ranges, which are as good as its own."""
        mapping: dict[Value | Axis | None, Value | Axis | None] = {}
        for own, given in zip(self.outside, ranges, strict=True):
            if self.roles.widened and own is self.widened:
                own = self.roles.widened[0]
                self._mask(own)
                self._narrow(own, given)
            mapping |= {own.index: given.index, own.axis: given.axis}
        operations = _in_order((*self.operations, *self.build.finish()))
        levels: list[Level] = [replace(each, reverse=False) for each in (*self.loops, *self.summed.values())]
        return renamed(self._nested(operations, levels), mapping)

    def _narrow(self, tile: Range, wide: Range) -> None:
        facts, draft, build = self.facts, self.draft, self.build
        (parent,) = (facts.ranges[index] for index in facts.parents(tile) - self.roles.kept)

        def first_from(position: Value) -> Value:
            distance = build.map("maximum", build.map("sub", position, parent.start), 0)
            return build.map(
                "add", parent.start, build.map("mul", ceil_div(build, distance, draft.step(parent)), draft.step(parent))
            )

        start, stop = parent.start, parent.stop
        for distance in _distances(facts, tile.stop, parent, "minimum"):
            start = build.map("maximum", start, first_from(build.map("sub", tile.index, facts.emit(distance - 1))))
        for distance in _distances(facts, tile.start, parent, "maximum"):
            end = build.map("add", tile.index, draft.step(wide))
            stop = build.map("minimum", stop, first_from(build.map("sub", end, facts.emit(distance))))
        self.summed[parent.index] = replace(parent, start=start, stop=stop)

    def _mask(self, tile: Range) -> None:
        """Zeros what lies outside the loop's own range. A dot takes the mask on an operand, so it can accumulate."""
        assert tile.axis
        build, defined = self.build, definitions(self.operations)
        position = build.map("add", build.define(Iota(Value(I64, (tile.axis,)), location=build.location)), tile.index)
        inside = build.map("lt", position, tile.stop)
        if self.facts.poly(tile.start) != ZERO:
            inside = build.map("and", inside, build.map("ge", position, tile.start))

        def masked(value: Value) -> Value:
            op, result = defined.get(value), replace(value)
            if isinstance(op, Dot):
                a, b = (masked(op.a), op.b) if tile.axis == op.a.shape[0] else (op.a, masked(op.b))
                accumulator = op.accumulator and masked(op.accumulator)
                return build.define(replace(op, result=result, a=a, b=b, accumulator=accumulator))
            if isinstance(op, Arrange) and len(op.dims) == len(value.shape):
                return build.define(replace(op, result=result, operand=masked(op.operand)))
            if isinstance(op, Map) and op.function == "cast" and op.operands[0].dtype.kind == "float":
                return build.define(replace(op, result=result, operands=(masked(op.operands[0]),)))
            stretched = build.arrange(inside, value.shape, (value.shape.index(tile.axis),))
            return build.map("where", stretched, value, 0.0)

        self.stores = [replace(store, value=masked(store.value)) for store in self.stores]

    def _nested(self, operations: Block, levels: list[Level]) -> Block:
        """Puts each operation as far out as it can go, but a branch's own operations stay within it."""
        branches = [(outer, arm) for outer, arm in self.roles.path if isinstance(outer, If)]
        steering = [value for each in levels if isinstance(each, Range) for value in (each.start, each.stop)]
        inputs: dict[object, list[Value | Axis]] = {result: _inputs(op) for op in operations for result in results(op)}
        for branch in branches:
            needs = closure([branch[0].condition], inputs)
            after = [
                at for at, each in enumerate(levels) if not isinstance(each, Range) or needs & {each.index, each.axis}
            ]
            levels.insert(max(after, default=-1) + 1, branch)
        free = closure([*steering, *(outer.condition for outer, _ in branches)], inputs)

        depths: dict[object, int] = {}
        for depth, each in enumerate(levels, start=1):
            depths |= dict.fromkeys((each.index, each.axis) if isinstance(each, Range) else (each,), depth)
        depths.pop(None, None)
        blocks: list[list[Op]] = [[] for _ in range(len(levels) + 1)]
        for op in operations:
            around = () if free.intersection(results(op)) else self.facts.paths.get(op, ())
            depth = max((depths.get(item, 0) for item in (*_inputs(op), *around)), default=0)
            # A loop or a branch that gives a value may have stores of its own, which are not this piece's.
            blocks[depth] += expand((op,), lambda inner: [] if isinstance(inner, Store) else [inner])
            depths |= dict.fromkeys(results(op), depth)
        blocks[-1] += self.stores
        for each in reversed(levels):
            body = tuple(blocks.pop())
            if isinstance(each, Range):
                blocks[-1].append(For((), each, (), (), body, (), location=self.build.location))
            else:
                guard = If((), each[0].condition, (), location=each[0].location)
                blocks[-1].append(replace(guard, otherwise=body) if each[1] else replace(guard, then=body))
        return tuple(blocks[0])


def _inputs(op: Op) -> list[Value | Axis]:
    """The values that it uses, and the axes of those that it defines."""
    return [*free_values((op,)), *(axis for each in walk((op,)) for value in defines(each) for axis in value.shape)]


def _in_order(operations: Block) -> Block:
    """Each after those that define what it uses, and otherwise as early as it was."""
    defined = {result: op for op in operations for result in results(op)}
    waiting = {op: {defined[value] for value in free_values((op,)) if value in defined} for op in operations}
    done: dict[Op, None] = {}
    while waiting:
        for op in list(waiting):
            if waiting[op] <= done.keys():
                done[op] = None
                del waiting[op]
    return tuple(done)
