"""In a grid with no dots, gives the tiles that touch no edge a copy of the code that checks nothing.

    v = load_global x[slice(t, low, high)]          if low == 0 and high == 64:  v = load_global x[slice(t)];  ...
    ...                                       ->    else:  v = load_global x[slice(t, low, high)];  ...

A guarded access takes comparisons, zeros for its registers and often a branch on its alignment, which together can be
most of a kernel's instructions. Only code with no loop inside is copied, and only if it has many such accesses.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import Gather, LoadGlobal, MaskTail, Plan, Slice, StoreGlobal, layout_of
from tilec.backends.cutedsl.plan.rewriting import early_scalars, renamed
from tilec.ir import BOOL, Block, Const, For, If, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.functions import Number
from tilec.ir.walk import axis_ranges, definitions, expand, walk

LEAST_GUARDED = 16  # instructions of a thread that access memory under a guard

Fact = tuple[Value, Number]  # that a scalar has this value


def interior(plan: Plan) -> Plan:
    if plan.atoms or not (any(each.axis for each in plan.grid.ranges) or axis_ranges(plan.compute.body)):
        return plan
    constants = {op.result for op in walk(plan.compute.body) if isinstance(op, Const)}
    return plan.with_compute(_versioned(plan.compute.body, (), constants)[0])


def _versioned(block: Block, yields: tuple[Value, ...], constants: set[Value]) -> tuple[Block, tuple[Value, ...]]:
    def inside(op: Op) -> Op:
        if not isinstance(op, For):
            return op
        body, ends = _versioned(op.body, op.yields, constants)
        return replace(op, body=body, yields=ends)

    if any(isinstance(op, For) for op in walk(block)):
        return expand(block, lambda op: (inside(op),) if _is_innermost(op) else (op,)), yields
    scalars, late = early_scalars(block)
    hopes = {op: [fact for fact in _hopes(op) if fact[0] not in late and fact[0] not in constants] for op in block}
    if sum(_instructions(op) for op in block if hopes[op]) < LEAST_GUARDED:
        return block, yields
    facts = dict.fromkeys(fact for op in block for fact in hopes[op])

    builder = Builder(block[0].location)
    holds = builder.const(True, BOOL)
    for value, number in facts:
        holds = builder.map("and", holds, value if number is True else builder.map("eq", value, number))
    is_interior = Value(BOOL, name="interior")
    check = (*builder.finish(), Map(is_interior, "cast", (holds,), location=builder.location))
    head = Dataflow((*scalars, *check)).slice(lambda op: op in check)
    edge = tuple(op for op in block if op not in head)
    known = {value: builder.const(number, value.dtype) for value, number in facts}
    own = definitions(edge)
    unchecked = tuple(new for op in edge for new in _unchecked(op, set(facts)))
    fast, ends = renamed((unchecked, yields), own, known)
    merged = tuple(replace(value) for value in yields)
    branch = If(merged, is_interior, (*builder.finish(), *fast), ends, edge, yields, location=builder.location)
    return (*head, branch), merged


def _is_innermost(op: Op) -> bool:
    return isinstance(op, For) and not any(isinstance(each, For) for each in walk(op.body))


def _tile(op: LoadGlobal | StoreGlobal) -> Value:
    return op.result if isinstance(op, LoadGlobal) else op.value


def _instructions(op: Op) -> int:
    if isinstance(op, If):
        return _instructions(op.then[0])
    return prod(layout_of(_tile(op)).fragment) // op.vector if isinstance(op, (LoadGlobal, StoreGlobal)) else 0


def _hopes(op: Op) -> Iterator[Fact]:
    """What holds if an operation's tile is whole and its vectors are aligned."""
    match op:
        case If(then=(StoreGlobal() as wide,), otherwise=(StoreGlobal() as narrow,)) if wide.access == narrow.access:
            yield op.condition, True
            yield from _hopes(wide)
        case MaskTail() if op.result.shape[op.dim].capacity == layout_of(op.result).extents[op.dim]:
            yield op.count, op.result.shape[op.dim].capacity
        case LoadGlobal() | StoreGlobal():
            access = op.access
            yield from ((each, True) for each in (access.valid, getattr(op, "aligned", None)) if each)
            for index, dim in zip(access.indices, access.dims, strict=True):
                if isinstance(index, Slice) and index.low:
                    yield index.low, 0
                if isinstance(index, (Slice, Gather)) and index.high and dim is not None:
                    yield index.high, access.shape[dim].capacity


def _unchecked(op: Op, facts: set[Fact]) -> Block:
    def unless(value: Value | None, number: Number) -> Value | None:
        return None if (value, number) in facts else value

    match op:
        case If(results=()) if (op.condition, True) in facts:
            return tuple(new for each in op.then for new in _unchecked(each, facts))
        case MaskTail() if not unless(op.count, layout_of(op.result).extents[op.dim]):
            return (Map(op.result, "cast", (op.operand,), location=op.location),)
        case LoadGlobal() | StoreGlobal():
            extents, indices = layout_of(_tile(op)).extents, []
            for index, dim in zip(op.access.indices, op.access.dims, strict=True):
                if isinstance(index, Slice):
                    index = replace(index, low=unless(index.low, 0), count=None)
                if isinstance(index, (Slice, Gather)) and dim is not None:
                    index = replace(index, high=unless(index.high, extents[dim]))
                indices.append(index)
            op = replace(op, access=replace(op.access, indices=tuple(indices), valid=unless(op.access.valid, True)))
            return (replace(op, aligned=unless(op.aligned, True)) if isinstance(op, LoadGlobal) else op,)
    return (op,)
