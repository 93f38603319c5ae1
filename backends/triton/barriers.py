"""Keeps the program order of memory within one iteration of a grid.

Triton gives the elements of two accesses to whichever threads it likes, so a thread may overtake another's
access to the same element. A barrier goes between two accesses to one tensor if either is a store.

    store x[%i:+n], %a              store x[%i:+n], %a
    %b = load x[%j:+n]       ->     barrier
                                    %b = load x[%j:+n]

Triton does not pipeline a loop with a barrier, so iterations that plainly touch different elements get none.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilec.ir import Block, For, Index, Load, Map, Op, Span, Store, Tensor, Value
from tilec.ir.walk import definitions, map_blocks, walk


@dataclass(frozen=True, eq=False)
class Barrier(Op):
    """Waits for every thread of the block."""

    ordered = True


def insert_barriers(block: Block) -> Block:
    ordered: list[Op] = []
    loaded: set[Tensor] = set()  # since the last barrier
    stored: set[Tensor] = set()
    for op in block:
        loads = {inner.tensor for inner in walk([op]) if isinstance(inner, Load)}
        stores = {inner.tensor for inner in walk([op]) if isinstance(inner, Store) and not inner.atomic}
        if stored & (loads | stores) or loaded & stores:
            ordered.append(Barrier(location=op.location))
            loaded, stored = set(), set()
        op = map_blocks(op, insert_barriers)
        if isinstance(op, For) and not all(_iterations_are_disjoint(op, tensor) for tensor in stores):
            op = replace(op, body=(*op.body, Barrier(location=op.location)))
        ordered.append(op)
        loaded |= loads
        stored |= stores
    return tuple(ordered)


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
