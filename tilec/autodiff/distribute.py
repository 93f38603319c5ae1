"""Decides which of a transposed grid's sums get a grid of their own.

    grid %m, %n:                                    grid %m, %k:                 grid %k, %n:
      for %k:                                         for %n:                      for %m:
        atomic_add da[%m, %k], g @ b.T       ->         atomic_add da[%m, %k]        atomic_add db[%k, %n]
        atomic_add db[%k, %n], a.T @ g

A sum leaves if it is a product that iterations share: the ranges that name its elements become the grid, and the others
become loops, over which `sums` then keeps it in an accumulator. A recurrence's products leave too. What remains of the
recurrence only stores each iteration's carried values, and after that its iterations are independent.

What stays is the first grid, unless `stagger` has some sums run before it. It also puts on tapes what the later ones
would otherwise compute many times.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cache

from tilec.analysis.dataflow import Dataflow, closure
from tilec.autodiff.draft import Draft, only_sums
from tilec.autodiff.interchange import Piece, Roles, interchanged, roles_of
from tilec.autodiff.stagger import Staggered, staggered
from tilec.autodiff.symbolic import Facts
from tilec.autodiff.tapes import Tape, Tapes
from tilec.ir import Arrange, Block, Dot, Fold, For, Grid, If, Load, Map, Op, Range, Reduce, Scan, Store, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import blocks, defines, expand, free_values, map_blocks, results, uses, walk, written


def distribute(draft: Draft) -> None:
    parts = [_distributed(draft, grid) if only_sums(grid) else [grid] for grid in draft.grids]
    draft.grids = [grid for part in parts for grid in part]


def _distributed(draft: Draft, grid: Grid) -> list[Grid]:
    hoisted = replace(grid, body=expand(grid.body, _hoisted))
    for order in (*staggered(Facts(draft, hoisted)), Staggered(hoisted)):
        if grids := _Distributor(draft, order).grids():
            return grids
    return [grid]


def _hoisted(op: Op) -> Iterable[Op]:
    """Moves what is the same in every iteration out of a loop. Its grid loads nothing that it writes."""
    if not isinstance(op, For):
        return [op]
    varying, before, body = set(defines(op)), [], []
    for inner in op.body:
        on_tile = any(op.range.axis in value.shape for each in walk((inner,)) for value in defines(each))
        if on_tile or written((inner,)) or varying.intersection(free_values((inner,))):
            varying.update(results(inner))
            body.append(inner)
        else:
            before.append(inner)
    return [*before, replace(op, body=tuple(body))]


@dataclass(frozen=True)
class _Slice:
    """What a store needs: operations to run again, and values to read from tapes."""

    ops: frozenset[Op]
    cuts: frozenset[Value]

    @property
    def has_dot(self) -> bool:
        return any(isinstance(op, Dot) for op in walk(self.ops))


class _Distributor:
    def __init__(self, draft: Draft, order: Staggered) -> None:
        self.draft, self.order, self.grid = draft, order, order.grid
        self.facts = Facts(draft, self.grid)
        self.tapes = Tapes(self.facts)
        self.taped: dict[Value, Tape] = {}
        self.is_costly = cache(self._is_costly)
        self.slices = {op: self._slice(op) for op in walk(self.grid.body) if isinstance(op, Store)}

    def grids(self) -> list[Grid]:
        """There are none if no store leaves, or if they cannot be staggered as asked."""
        by_block: dict[Hashable, list[Store]] = {}
        for store, needed in self.slices.items():
            if all(self.tapes.can_hold(self._nest_of(value)) for value in needed.cuts):
                by_block.setdefault((self.facts.paths[store], store in self.order.early), []).append(store)
        pieces = [piece for stores in by_block.values() for piece in self._pieces(stores)]
        gone = {store for piece in pieces for store in piece.stores}
        if not pieces or not self._can_stagger(gone):
            return []
        early = [piece for piece in pieces if piece.stores[0] in self.order.early]
        before, after = (
            interchanged(self.facts, self.tapes, [(piece, self._operations(piece)) for piece in group])
            for group in (early, [piece for piece in pieces if piece not in early])
        )
        remainder = replace(self.grid, body=self._remainder(self.grid.body, gone))
        return [*self.tapes.preparation, *before, remainder, *after]

    def _can_stagger(self, gone: set[Store]) -> bool:
        """The early stores must need nothing from the recurrence and the others no state, and no dot may run twice."""
        early = [self.slices[store] for store in self.order.early]
        late = [self.slices[store] for store in gone - self.order.early]
        if not self.order.early <= gone or any(each.cuts for each in early):
            return False
        dots = {op for each in early for op in walk(each.ops) if isinstance(op, Dot)}
        flow = Dataflow(self.grid.body)
        kept = {self.facts.defined.get(value) for value in closure(self.order.kept, flow.inputs)}
        return dots.isdisjoint(kept) and all((dots | self.order.states).isdisjoint(walk(each.ops)) for each in late)

    def _loops(self, op: Op) -> list[For]:
        return [outer for outer, _ in self.facts.paths[op] if isinstance(outer, For)]

    def _nest_of(self, value: Value) -> tuple[Range, ...]:
        op = self.facts.defined[value]
        return (*self.facts.nest(op), op.range) if isinstance(op, For) and value in op.carried else self.facts.nest(op)

    def _slice(self, store: Store) -> _Slice:
        facts, loops = self.facts, self._loops(store)
        pending = uses(store)
        for outer, _ in facts.paths[store]:
            pending += [outer.condition] if isinstance(outer, If) else [outer.range.start, outer.range.stop]
        ops: set[Op] = set()
        cuts: set[Value] = set()
        while pending:
            value = pending.pop()
            op = facts.defined.get(value)
            if op is None or op in ops or value in facts.ranges:
                continue
            is_outer = len(self._loops(op)) < len(loops) or (not loops and isinstance(op, For))
            if op in loops or value in self.order.kept or (is_outer and not _only_moves(op) and self.is_costly(value)):
                cuts.add(value)
            else:
                ops.add(op)
                pending += free_values((op,))
        return _Slice(frozenset(ops), frozenset(cuts))

    def _is_costly(self, value: Value) -> bool:
        op = self.facts.defined.get(value)
        if op is None or value in self.facts.ranges:
            return False
        if isinstance(op, For) and value in op.carried:
            return True
        computes_matrix = isinstance(op, Map) and len(value.shape) > 1 and value.dtype.kind == "float"
        # A loop on integers alone, such as a search among offsets, is quicker than a tape.
        inner = (each for step in walk((op,)) for each in defines(step)) if blocks(op) else ()
        loops_on_data = any(each.shape or each.dtype.kind == "float" for each in inner)
        if loops_on_data or isinstance(op, (Dot, Reduce, Scan, Fold)) or (computes_matrix and not _only_moves(op)):
            return True
        return any(map(self.is_costly, free_values((op,))))

    def _pieces(self, stores: list[Store]) -> list[Piece]:
        """The groups of one block's stores that leave, each to be a nest of its own."""
        facts, loops = self.facts, self._loops(stores[0])
        carried = {value for loop in loops for value in loop.carried}
        multiplying = [store for store in stores if self.slices[store].has_dot]
        recurrent = bool(multiplying) and any(carried & self.slices[store].cuts for store in stores)
        recurrent |= stores[0] in self.order.early
        pieces: dict[Hashable, Piece] = {}
        for store in stores:
            roles = roles_of(facts, store, self._without_cuts(store))
            if roles and self._leads(store, roles, recurrent):
                pieces.setdefault(roles, Piece(roles, [])).stores.append(store)
        led = {store for piece in pieces.values() for store in piece.stores}
        for store in stores if recurrent else multiplying if pieces else ():
            if store not in led:
                whole = [piece for piece in pieces.values() if piece.roles.covers_all]
                if recurrent and not whole:
                    roles = roles_of(facts, store, None)
                    assert roles
                    whole = [pieces.setdefault(roles, Piece(roles, []))]
                if whole:
                    min(whole, key=lambda piece: self._added_work(store, piece)).stores.append(store)
        return list(pieces.values())

    def _without_cuts(self, store: Store) -> Block:
        """The store's operations. Values from tapes are left out, as they come from further out than its loop."""
        return (*(op for op in self.facts.paths if op in self.slices[store].ops), store)

    def _leads(self, store: Store, roles: Roles, recurrent: bool) -> bool:
        """Whether the store's own elements should shape a grid."""
        needed, loops = self.slices[store], self._loops(store)
        if roles.widened:  # a tape that has an axis for that loop's iterations could not be read
            has_tapes = any(roles.widened[0] in self._nest_of(value) for value in needed.cuts)
            if has_tapes or roles.widened[0] != loops[-1].range:
                return False
        return needed.has_dot and len(store.value.shape) > 1 and roles.is_parallel and (roles.shares or recurrent)

    def _added_work(self, store: Store, piece: Piece) -> tuple[int, int]:
        added = self.slices[store].ops.difference(*(self.slices[other].ops for other in piece.stores))
        return sum(isinstance(op, Dot) for op in added), len(added)

    def _operations(self, piece: Piece) -> Block:
        """All that the piece computes, in order, without the loops and branches around it."""
        needed = [self.slices[store] for store in piece.stores]
        build = Builder()
        for op in self.facts.paths:
            build.location = op.location
            if any(op in each.ops for each in needed):
                build.emit(op)
            for value in defines(op):
                if any(value in each.cuts for each in needed):
                    self._tape(value).load(build, value)
        return build.finish()

    def _tape(self, value: Value) -> Tape:
        op = self.facts.defined[value]
        for other, tape in self.taped.items():  # each of several loops may have had its own rounding of one tile
            twin = self.facts.defined[other]
            if isinstance(op, Map) and isinstance(twin, Map) and self.facts.paths[op] == self.facts.paths[twin]:
                if (op.function, op.operands, value.dtype) == (twin.function, twin.operands, other.dtype):
                    return tape
        if value not in self.taped:
            is_state = isinstance(op, For) and value in op.carried
            self.taped[value] = self.tapes.make(value, self._nest_of(value), op.location, is_state)
        return self.taped[value]

    def _remainder(self, block: Block, gone: set[Store], carried: tuple[Value, ...] = ()) -> Block:
        build = Builder(block[0].location) if block else Builder()
        self._store_taped(build, carried)
        for op in block:
            build.location = op.location
            if op not in gone:
                own = op.carried if isinstance(op, For) else ()
                build.emit(map_blocks(op, lambda inner, own=own: self._remainder(inner, gone, own)))  # type: ignore[misc]
                self._store_taped(build, results(op))
        return build.finish()

    def _store_taped(self, build: Builder, values: tuple[Value, ...]) -> None:
        for value in values:
            if value in self.taped:
                self.taped[value].store(build, value)


def _only_moves(op: Op) -> bool:
    """Whether its operand would be as good on a tape as its result, and no larger."""
    widens = isinstance(op, Map) and op.function == "cast" and op.result.dtype.itemsize >= op.operands[0].dtype.itemsize
    return widens or isinstance(op, (Arrange, Load))
