"""Widens global loads and stores to as many as 16 bytes a thread.

A vector must be aligned, and wholly inside or wholly outside the access. Where only the running kernel can know
that, it chooses:

    v = load_global x[slice(n, high)]      ->      v = load_global x[...] by 8 if high % 8 == 0, else by 1
"""

from __future__ import annotations

from dataclasses import replace
from math import gcd

from tilec.analysis.sums import as_sum
from tilec.backends.cutedsl.plan import LoadGlobal, Plan, Slice, StoreGlobal, layout_of
from tilec.ir import I32, Block, Const, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, walk
from tilec.variant import ALIGNMENT


def vectorise(plan: Plan) -> Plan:
    return plan.map_roles(lambda role: _vectorised(role.body, plan))


def _vectorised(body: Block, plan: Plan) -> Block:
    constants = {op.result: op.value for op in walk(body) if isinstance(op, Const)}
    defined = definitions(body)
    # A tile that is updated in place at the grid's end is state, which nothing will read again soon.
    read = {op.access.tensor for op in walk(body) if isinstance(op, LoadGlobal)}
    updates = {
        op for op in body if isinstance(op, StoreGlobal) and op.access.tensor in read and len(op.value.shape) > 1
    }
    body = tuple(replace(op, streaming=True) if isinstance(op, StoreGlobal) and op in updates else op for op in body)

    def widen(op: Op) -> Block:
        if not isinstance(op, (LoadGlobal, StoreGlobal)):
            return (op,)
        tensor, dim = op.access.tensor, plan.contiguous(op.access)
        if dim is None or not plan.variant.storage_of(tensor).aligned or tensor.dtype.kind == "bool":
            return (op,)
        if isinstance(op, StoreGlobal) and op.atomic and (op.atomic != "add" or tensor.dtype.kind != "float"):
            return (op,)  # `red` takes vectors only of floats, and its extremes of those drop NaN
        index = op.access.indices[op.access.tiled[dim]]
        assert isinstance(index, Slice)
        run = layout_of(op.result if isinstance(op, LoadGlobal) else op.value).run(dim)
        terms, shift = as_sum(index.offset, defined, plan.bounds, run)
        is_known = all(plan.bounds.multiple(term) % run == 0 for term, _ in terms)
        offset, shift = (None, shift) if is_known else (index.offset, 0)
        limits = [limit for limit in (offset, index.low, index.high) if limit]
        known = {each: int(constants[each]) if each in constants else plan.bounds.constant(each) for each in limits}
        vector = gcd(run, ALIGNMENT // tensor.dtype.itemsize, shift, *(number or 0 for number in known.values()))
        unknown = [limit for limit in limits if known[limit] is None and plan.bounds.multiple(limit) % vector]
        if vector == 1 or not unknown:
            return (replace(op, vector=vector),)
        return _either(op, vector, unknown)

    return expand(body, widen)


def _either(op: LoadGlobal | StoreGlobal, vector: int, limits: list[Value]) -> Block:
    builder = Builder(op.location)
    bits = builder.cast(limits[0], I32)
    for limit in limits[1:]:
        bits = builder.map("or", bits, builder.cast(limit, I32))
    aligned = builder.map("eq", builder.map("and", bits, vector - 1), 0, name="aligned")
    if isinstance(op, LoadGlobal):
        return (*builder.finish(), replace(op, vector=vector, aligned=aligned))
    return (*builder.finish(), If((), aligned, (replace(op, vector=vector),), (), (op,), location=op.location))
