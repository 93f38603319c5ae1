"""Chooses the loads that a producer brings into shared memory ahead of their use, and how each is copied.

    for k:  acc += load a[rows, k] @ load b[k, n]    ->    for k:  acc += (a by cp.async) @ (b by TMA)

They are the operands of dots, and the other matrices that a loop with a dot loads. TMA takes a load if it can. In a
loop, `cp.async` takes the others: gathered rows, and rows that are aligned only to 4 bytes. A producer must be able to
work out the addresses alone, from scalars and vectors of indices, and from no tensor that this grid writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from tilec.analysis.dataflow import Dataflow, closure, read_after_write, untransposed
from tilec.backends.cutedsl.plan import AsyncLoad, LoadGlobal, MaskTail, Plan, Slice
from tilec.backends.cutedsl.plan.lookahead import work_ahead
from tilec.backends.summary import Loss
from tilec.errors import ScheduleError
from tilec.ir import Arrange, Block, Dot, Fold, For, If, Map, Op, Reduce, Scan, Value, Window
from tilec.ir.walk import blocks, defines, definitions, expand, free_values, walk

LONGEST_INDEX_VECTOR = 256


def async_copies(plan: Plan) -> Plan:
    chosen, losses = _choose(plan)
    if chosen and plan.options.stages == 0:
        chosen, losses = {}, [Loss(plan.grid.location.line, "no load is pipelined, as the schedule has stages=0")]
    if plan.options.pingpong and not chosen:
        raise ScheduleError("ping-pong needs a pipeline of loads, and there is none", plan.grid.location)
    body = expand(plan.compute.body, lambda op: (chosen.get(op, op),))
    return plan.with_compute(body).with_losses(*losses)


def _choose(plan: Plan) -> tuple[dict[Op, AsyncLoad], list[Loss]]:
    body = plan.compute.body
    dataflow, defined, summed = Dataflow(body), definitions(body), _summed_dims(body)
    operands = {untransposed(operand, defined) for dot in plan.dots for operand in (dot.a, dot.b)}
    stale = read_after_write(body)
    from_tiles = dataflow.dependents(value for value in dataflow.inputs if value.shape)
    beyond_producers = dataflow.dependents([*stale, *_computed_together(body, plan)])
    taken_ahead = _taken_ahead(plan, dataflow)

    def method_for(load: LoadGlobal, in_loop: bool) -> tuple[Literal["tma", "cp.async"] | None, str]:
        """Or why there is none."""
        needs = dataflow.needs(load)
        if load.result in stale:
            return None, "the grid also writes it"
        ends_early = any(isinstance(index, Slice) and index.count for index in load.access.indices)
        if ends_early and load.result in taken_ahead:
            return None, "it may end inside its tensor, and the work ahead could not zero that end in time for the rest"
        if beyond_producers.intersection(needs):
            return None, "its address depends on a matrix, a reduction or a tensor that the grid writes"
        obstacle = plan.tma_obstacle(load.access)
        if not obstacle and not from_tiles.intersection(needs):
            return "tma", ""
        if not in_loop:
            return None, obstacle or "its address depends on a vector"
        obstacle = plan.cp_async_obstacle(load.access)
        return (None, obstacle) if obstacle else ("cp.async", "")

    chosen: dict[Op, AsyncLoad] = {}
    losses = []
    for load, loop in _loads(body, None):
        is_operand = load.result in operands
        beside_dot = loop and any(isinstance(op, Dot) for op in loop.body)
        if not (is_operand or (beside_dot and len(load.result.shape) == 2)):
            continue
        method, obstacle = method_for(load, in_loop=bool(loop))
        if method:
            # `cp.async` fills all padding with zeros, whether it is summed or not.
            dims = tuple(sorted(summed.get(load.result, ()))) if method == "tma" else ()
            chosen[load] = AsyncLoad(**vars(load), method=method, operand=is_operand, summed=dims)
        else:
            name = load.access.tensor.name
            losses.append(Loss(load.location.line, f"`{name}` is loaded without a pipeline: {obstacle}"))
    return chosen, losses


def _taken_ahead(plan: Plan, dataflow: Dataflow) -> set[Value]:
    """What the lookahead role takes from before its loops. Only inside them does the compute role wait for it."""
    taken = set[Value]()
    for loop, ops in work_ahead(plan.compute.body, plan.ahead):
        taken |= closure(free_values(tuple(ops)), dataflow.inputs) - definitions((loop,)).keys()
    return taken


def _computed_together(body: Block, plan: Plan) -> Iterator[Value]:
    """The tiles that a producer's few threads cannot compute each for itself."""
    for op in walk(body):
        for value in defines(op):
            extents = plan.geometry.extents(value.shape)
            crosses_threads = isinstance(op, (Reduce, Scan, Fold, Window)) or (isinstance(op, (For, If)) and extents)
            if crosses_threads or len(extents) > 1 or any(extent > LONGEST_INDEX_VECTOR for extent in extents):
                yield value


def _loads(block: Block, loop: For | None) -> Iterator[tuple[LoadGlobal, For | None]]:
    """Each load, and the innermost loop around it."""
    for op in block:
        if isinstance(op, LoadGlobal):
            yield op, loop
        for inner in blocks(op):
            yield from _loads(inner, op if isinstance(op, For) else loop)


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
            case Fold():
                sources = [(operand, {op.dim}) for operand in op.operands]
            case Window() if op.operand.shape[op.dim].tiling:
                sources = [(op.operand, {op.dim})]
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
