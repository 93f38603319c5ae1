"""Widens global loads and stores to as many as 16 bytes a thread.

A vector must be aligned, and wholly inside or wholly outside the access. Where only the running kernel
can know that, it chooses:

    v = read x[cut(n, high)]        v = read x[...] by 8 if high % 8 == 0 else read x[...] by 1
"""

from __future__ import annotations

from dataclasses import replace
from math import gcd

from tilec.backends.cutedsl.context import Context
from tilec.backends.cutedsl.plan import Cut, Read, Write, layout_of
from tilec.ir import I32, Block, Const, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, walk
from tilec.variant import ALIGNMENT


def vectorise(body: Block, context: Context) -> Block:
    constants = {op.result: op.value for op in walk(body) if isinstance(op, Const)}
    # A tile that is updated in place at the grid's end is state, which nothing will read again soon.
    read = {op.access.tensor for op in walk(body) if isinstance(op, Read)}
    updates = {op for op in body if isinstance(op, Write) and op.access.tensor in read and len(op.value.shape) > 1}
    body = tuple(replace(op, streaming=True) if isinstance(op, Write) and op in updates else op for op in body)

    def widen(op: Op) -> Block:
        if not isinstance(op, (Read, Write)):
            return (op,)
        tensor, dim = op.access.tensor, context.contiguous(op.access)
        if dim is None or not context.variant.storage_of(tensor).aligned or tensor.dtype.kind == "bool":
            return (op,)
        cut = op.access.indices[op.access.tiled[dim]]
        assert isinstance(cut, Cut)
        run = layout_of(op.result if isinstance(op, Read) else op.value).run(dim)
        edges = [edge for edge in (cut.offset, cut.low, cut.high) if edge]
        known = {edge: int(constants[edge]) if edge in constants else context.bounds.constant(edge) for edge in edges}
        vector = gcd(run, ALIGNMENT // tensor.dtype.itemsize, *(number or 0 for number in known.values()))
        unknown = [edge for edge in edges if known[edge] is None]
        if cut.offset in unknown and context.bounds.multiple(cut.offset) % vector == 0:
            unknown.remove(cut.offset)
        if vector == 1 or not unknown:
            return (replace(op, vector=vector),)
        return _either(op, vector, unknown)

    return expand(body, widen)


def _either(op: Read | Write, vector: int, edges: list[Value]) -> Block:
    builder = Builder(op.location)
    bits = builder.cast(edges[0], I32)
    for edge in edges[1:]:
        bits = builder.map("or", bits, builder.cast(edge, I32))
    aligned = builder.map("eq", builder.map("and", bits, vector - 1), 0, name="aligned")
    if isinstance(op, Read):
        return (*builder.finish(), replace(op, vector=vector, aligned=aligned))
    return (*builder.finish(), If((), aligned, (replace(op, vector=vector),), (), (op,), location=op.location))
