"""Chooses the loads that the copy engine brings into shared memory ahead of their use.

They are the operands of dots, and the other matrices that a loop with a dot reads. A producer must be
able to work out their places alone: from scalars, and from no tensor that this grid writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.context import Context
from tilec.backends.cutedsl.plan import Fill, Read, Write
from tilec.ir import Arrange, Block, Dot, For, Map, Op, Reduce, Scan, Value
from tilec.ir.walk import blocks, definitions, walk


@dataclass(frozen=True)
class Placement:
    """Loads are known by their results."""

    bulk: frozenset[Value] = frozenset()
    operands: frozenset[Value] = frozenset()  # those of them that tensor cores read where they land
    summed: frozenset[tuple[Value, int]] = frozenset()  # the axes whose padding must really be zero


def place_loads(body: Block, context: Context) -> Placement:
    flow, defined = Dataflow(body), definitions(body)
    dots = [op for op in walk(body) if isinstance(op, Dot)]
    operands = {untransposed(operand, defined) for dot in dots for operand in (dot.a, dot.b)}
    late = flow.dependents([*(value for value in flow.inputs if value.shape), *read_after_write(body)])
    bulk = set()
    for read, beside_dot in _reads(body, False):
        if read.result in operands or (beside_dot and len(read.result.shape) == 2):
            obstacle = context.bulk_obstacle(read.access)
            if read.result in read_after_write(body) or late.intersection(flow.needs(read)):
                obstacle = "it depends on what the grid computes or writes"
            if obstacle:
                name = read.access.tensor.name
                context.notes.append(f"line {read.location.line}: {name} is loaded without a pipeline: {obstacle}")
            else:
                bulk.add(read.result)
    return Placement(frozenset(bulk), frozenset(bulk & operands), _summed(body))


def read_after_write(body: Block) -> set[Value]:
    """What is loaded from tensors that the grid also writes."""
    written = {op.access.tensor for op in walk(body) if isinstance(op, Write)}
    return {op.result for op in walk(body) if isinstance(op, Read) and op.access.tensor in written}


def untransposed(value: Value, defined: dict[Value, Op]) -> Value:
    while isinstance(op := defined.get(value), Arrange) and len(op.dims) == len(value.shape):
        value = op.operand
    return value


def _reads(block: Block, beside_dot: bool) -> Iterator[tuple[Read, bool]]:
    for op in block:
        if isinstance(op, Read):
            yield op, beside_dot
        for inner in blocks(op):
            has_dot = any(isinstance(each, Dot) for each in inner)
            yield from _reads(inner, has_dot if isinstance(op, For) else beside_dot)


def _summed(body: Block) -> frozenset[tuple[Value, int]]:
    """Follows what is summed back to loads, as the `mask` pass trusts their padding to be zero."""
    found: dict[Value, set[int]] = {}
    for op in reversed(list(walk(body))):
        sources: list[tuple[Value, set[int]]] = []
        match op:
            case Dot():
                sources = [(op.a, {1}), (op.b, {0})]
            case Reduce():
                sources = [(op.operand, {op.dim, *(dim + (dim >= op.dim) for dim in found.get(op.result, ()))})]
            case Scan():
                sources = [(op.operand, {op.dim})]
            case Map() if op.result in found:
                sources = [(operand, found[op.result]) for operand in op.operands if operand.shape]
            case Fill() if op.result in found:
                sources = [(op.operand, found[op.result] - {op.dim})]
            case Arrange() if op.result in found:
                sources = [(op.operand, {i for i, dim in enumerate(op.dims) if dim in found[op.result]})]
        for value, dims in sources:
            found.setdefault(value, set()).update(dims)
    return frozenset((value, dim) for value, dims in found.items() for dim in dims)
