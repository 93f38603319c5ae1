"""Finds the accesses that cannot meet, and so need no order among themselves.

If a grid never reads a tensor, and an iteration writes no element of it twice, its stores may be left to TMA.
The proofs are simple and miss cases; those are only slower.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import Dataflow
from tilec.analysis.sums import as_sum
from tilec.ir import Block, For, If, Index, Map, Range, Span, Store, Tensor, Value
from tilec.ir.walk import blocks, defines, definitions, read, walk


class Run(NamedTuple):
    """The indices from `term + start` up to `term + stop`."""

    term: Hashable
    start: int
    stop: int


def lie_apart(first: Iterable[Run | None], second: Iterable[Run | None]) -> bool:
    """For two accesses to a tensor, each with its run along every axis where that is known."""
    return any(a and b and a.term == b.term and (a.stop <= b.start or b.stop <= a.start) for a, b in zip(first, second))


def written_once(body: Block, bounds: Bounds) -> set[Tensor]:
    defined = definitions(body)
    varying = Dataflow(body).dependents(value for op in walk(body) if isinstance(op, For) for value in defines(op))
    stores = list(_stores(body, ()))
    once = {store.tensor for store, _ in stores} - set(read(body))

    def moves_with(store: Store, loop: Range) -> bool:
        spans = [index.offset for index in store.indices if isinstance(index, Span) and index.axis == loop.axis]
        starts = spans + [index for index in store.indices if isinstance(index, Value) and not index.shape]
        starts += [position for term in map(changing, starts) if term and (position := numbered(term, loop))]
        return loop.index in map(changing, starts)

    def changing(index: Value) -> Value | None:
        """The one term of `index` that changes in a loop, if it is added once."""
        terms = [(term, factor) for term, factor in as_sum(index, defined, bounds).terms if term in varying]
        return terms[0][0] if len(terms) == 1 and terms[0][1] == 1 else None

    def numbered(index: Value, loop: Range) -> Value | None:
        """What `index` is the quotient of, if it counts in whole tiles of `loop`, as `t.id` does."""
        op = defined.get(index)
        if loop.axis and isinstance(op, Map) and op.function in ("udiv", "floordiv"):
            if bounds.constant(op.operands[1]) == loop.axis.capacity:
                distance = defined.get(op.operands[0])
                moved = isinstance(distance, Map) and distance.function == "sub" and distance.operands[1] not in varying
                return distance.operands[0] if isinstance(distance, Map) and moved else op.operands[0]
        return None

    def apart(first: Store, second: Store) -> bool:
        for pair in zip(first.indices, second.indices, strict=True):
            scalars = [index for index in pair if isinstance(index, Value) and not index.shape and index not in varying]
            if len(scalars) == 2:
                (a, i), (b, j) = (as_sum(index, defined, bounds) for index in scalars)
                if a == b and i != j:
                    return True
        return False

    def position(index: Index) -> object:
        offset = index.offset if isinstance(index, Span) else index
        return getattr(index, "axis", None), as_sum(offset, defined, bounds)

    def alternate(first: Store, second: Store) -> bool:
        """Whether a branch chooses between the two, so that they count as one store."""
        branches = (op for op in walk(body) if isinstance(op, If))
        is_chosen = any(first in walk(op.then) and second in walk(op.otherwise) for op in branches)
        return is_chosen and list(map(position, first.indices)) == list(map(position, second.indices))

    for store, loops in stores:
        if not all(loop.independent or moves_with(store, loop) for loop in loops):
            once.discard(store.tensor)
    for (first, _), (second, _) in itertools.combinations(stores, 2):
        if (
            first.tensor is second.tensor
            and first.tensor in once
            and not (apart(first, second) or alternate(first, second))
        ):
            once.discard(first.tensor)
    return once


def _stores(block: Block, loops: tuple[Range, ...]) -> Iterator[tuple[Store, tuple[Range, ...]]]:
    for op in block:
        if isinstance(op, Store):
            yield op, loops
        for inner in blocks(op):
            yield from _stores(inner, (*loops, op.range) if isinstance(op, For) else loops)
