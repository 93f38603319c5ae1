"""Chooses the loads that TMA brings into shared memory ahead of their use.

    for k:  acc += load a[m, k] @ load b[k, n]      ->      for k:  acc += async_load a[m, k] @ async_load b[k, n]

They are the operands of dots, and the other matrices that a loop with a dot loads. A producer must be able to work
out their addresses alone: from scalars, and from no tensor that this grid writes.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilec.analysis.dataflow import Dataflow, read_after_write, untransposed
from tilec.backends.cutedsl.plan import AsyncLoad, LoadGlobal, MaskTail, Plan
from tilec.errors import ScheduleError
from tilec.ir import Arrange, Block, Dot, For, Map, Op, Reduce, Scan, Value
from tilec.ir.walk import blocks, definitions, expand, walk


def async_copies(plan: Plan) -> Plan:
    chosen, notes = _choose(plan) if plan.options.stages != 0 else ({}, [])
    if plan.options.pingpong and not chosen:
        raise ScheduleError("ping-pong needs a pipeline of loads, and there is none", plan.grid.location)
    body = expand(plan.compute.body, lambda op: (chosen.get(op, op),))
    return plan.with_compute(body).with_notes(*notes)


def _choose(plan: Plan) -> tuple[dict[Op, AsyncLoad], list[str]]:
    body = plan.compute.body
    dataflow, defined, summed = Dataflow(body), definitions(body), _summed_dims(body)
    operands = {untransposed(operand, defined) for dot in plan.dots for operand in (dot.a, dot.b)}
    tiles = [value for value in dataflow.inputs if value.shape]
    stale = read_after_write(body)
    beyond_producer = dataflow.dependents([*tiles, *stale])

    chosen: dict[Op, AsyncLoad] = {}
    notes = []
    for load, beside_dot in _loads(body, beside_dot=False):
        is_operand = load.result in operands
        if not (is_operand or (beside_dot and len(load.result.shape) == 2)):
            continue
        obstacle = plan.tma_obstacle(load.access)
        if load.result in stale or beyond_producer.intersection(dataflow.needs(load)):
            obstacle = "it depends on what the grid computes or writes"
        if obstacle:
            name = load.access.tensor.name
            notes.append(f"line {load.location.line}: {name} is loaded without a pipeline: {obstacle}")
        else:
            dims = tuple(sorted(summed.get(load.result, ())))
            chosen[load] = AsyncLoad(**vars(load), operand=is_operand, summed=dims)
    return chosen, notes


def _loads(block: Block, beside_dot: bool) -> Iterator[tuple[LoadGlobal, bool]]:
    """Each load, and whether the innermost loop around it has a dot."""
    for op in block:
        if isinstance(op, LoadGlobal):
            yield op, beside_dot
        for inner in blocks(op):
            has_dot = any(isinstance(each, Dot) for each in inner)
            yield from _loads(inner, has_dot if isinstance(op, For) else beside_dot)


def _summed_dims(body: Block) -> dict[Value, set[int]]:
    """Follows each axis that is summed back to the loads, as the `mask` pass trusts their padding to be zero."""
    found: dict[Value, set[int]] = {}
    for op in reversed(list(walk(body))):
        sources: list[tuple[Value, set[int]]] = []
        match op:
            case Dot():
                sources = [(op.a, {1}), (op.b, {0})]
            case Reduce():
                later = {dim + (dim >= op.dim) for dim in found.get(op.result, ())}
                sources = [(op.operand, {op.dim, *later})]
            case Scan():
                sources = [(op.operand, {op.dim})]
            case Map() if op.result in found:
                sources = [(operand, found[op.result]) for operand in op.operands if operand.shape]
            case MaskTail() if op.result in found:
                sources = [(op.operand, found[op.result] - {op.dim})]
            case Arrange() if op.result in found:
                sources = [(op.operand, {i for i, dim in enumerate(op.dims) if dim in found[op.result]})]
        for value, dims in sources:
            found.setdefault(value, set()).update(dims)
    return found
