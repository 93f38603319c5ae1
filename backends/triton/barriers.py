"""Keeps the program order of memory within one iteration of a grid.

Triton gives the elements of two accesses to whichever threads it likes, so a thread may overtake another's
access to the same element. A barrier goes between two accesses to one tensor if either is a store, unless along
some axis they lie a known distance apart.

    store x[%i:+n], %a              store x[%i:+n], %a
    %b = load x[%j:+n]       ->     barrier
                                    %b = load x[%j:+n]

Triton does not pipeline a loop with a barrier, so iterations that plainly touch different elements get none.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilec.analysis.aliasing import Run, lie_apart
from tilec.analysis.bounds import Bounds
from tilec.analysis.sums import as_sum
from tilec.ir import Block, For, Index, Load, Map, Op, Span, Store, Tensor, Value
from tilec.ir.walk import definitions, map_blocks, walk


@dataclass(frozen=True, eq=False)
class Barrier(Op):
    """Waits for every thread of the block."""

    ordered = True


class _Access(NamedTuple):
    tensor: Tensor
    writes: bool
    runs: list[Run | None]  # along each axis, where that is known

    def conflicts(self, other: _Access) -> bool:
        if self.tensor is not other.tensor or not (self.writes or other.writes):
            return False
        return not lie_apart(self.runs, other.runs)


def insert_barriers(body: Block, bounds: Bounds) -> Block:
    defined = definitions(body)

    def run(index: Index, inner: Collection[Value]) -> Run | None:
        """Unless the index is a vector, or changes within the operation that defines `inner`."""
        first, length = (index.offset, index.axis.capacity) if isinstance(index, Span) else (index, 1)
        terms, start = as_sum(first, defined, bounds)
        return None if first.shape or any(term in inner for term, _ in terms) else Run(terms, start, start + length)

    def accesses(op: Op) -> Iterator[_Access]:
        inner = definitions((op,))
        for each in walk([op]):
            if isinstance(each, Load) or (isinstance(each, Store) and not each.atomic):
                yield _Access(each.tensor, isinstance(each, Store), [run(index, inner) for index in each.indices])

    def with_barriers(block: Block) -> Block:
        ordered: list[Op] = []
        earlier: list[_Access] = []  # since the last barrier
        for op in block:
            own = list(accesses(op))
            if any(access.conflicts(other) for access in own for other in earlier):
                ordered.append(Barrier(location=op.location))
                earlier = []
            op = map_blocks(op, with_barriers)
            if isinstance(op, For) and not all(
                _iterations_are_disjoint(op, each.tensor) for each in own if each.writes
            ):
                op = replace(op, body=(*op.body, Barrier(location=op.location)))
            ordered.append(op)
            earlier += own
        return tuple(ordered)

    return with_barriers(body)


def _iterations_are_disjoint(loop: For, tensor: Tensor) -> bool:
    """Whether, along some axis, every access to `tensor` has one index that differs between iterations."""
    inside = definitions((loop,))
    accesses = [op.indices for op in walk(loop.body) if isinstance(op, (Load, Store)) and op.tensor is tensor]

    def moves(value: Value) -> bool:
        op = inside.get(value)
        if isinstance(op, Map) and op.function in ("add", "sub", "cast") and op.result.dtype.kind == "int":
            varying = [operand for operand in op.operands if operand in inside]
            return len(varying) == 1 and moves(varying[0])
        return value is loop.range.index

    def differs(index: Index) -> bool:
        if isinstance(index, Span):
            return index.axis == loop.range.axis and moves(index.offset)
        return not index.shape and moves(index)

    return any(len(set(along)) == 1 and differs(along[0]) for along in zip(*accesses, strict=True))
