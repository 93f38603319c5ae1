"""In a grid with no dots, asks the L2 for what a loop's next iteration will load, or a block that starts later.

    for t in tiles(T):                  for t in tiles(T):
        s = f(s, load x[t])       ->        prefetch_global x[t + 64] if t + 64 < T
                                            s = f(s, load x[t])

Otherwise a block has nothing in flight while it computes. Unlike an early load, a prefetch takes no registers, and
cannot see a stale value. Rows that are loaded one by one, as in an unrolled loop, are asked for as one tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.passes.order_dots import SLOW_FUNCTIONS
from tilec.backends.cutedsl.plan import Access, Identity, LoadGlobal, Plan, PrefetchGlobal, Slice, layout_of
from tilec.backends.cutedsl.plan.layout import spread
from tilec.backends.cutedsl.plan.operations import is_scalar_arithmetic
from tilec.backends.cutedsl.plan.rewriting import only_if, renamed
from tilec.backends.cutedsl.plan.shifts import Stencil, stencils
from tilec.ir import I32, I64, Axis, Block, For, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, results, uses, walk

FETCHED_BYTES = 64  # by one thread's prefetch
LEAST_BYTES = 2048  # of a tile
LEAST_ROWS = 8  # of a smaller tile whose rows are loaded one by one
LEAST_ARITHMETIC = 5  # operations on floats for each byte that a block loads
AHEAD_BYTES = 4 * 2**20  # between a block and the one that it asks for. The L2 would drop three times as many.

Values = tuple[Value, ...]


def prefetch(plan: Plan) -> Plan:
    if plan.atoms:
        return plan

    def rewrite(op: Op) -> Block:
        return (replace(op, body=(*_next_iteration(op, plan), *op.body)) if isinstance(op, For) else op,)

    body = plan.compute.body
    if any(isinstance(op, For) for op in walk(body)):
        return plan.with_compute(expand(body, rewrite))
    return plan.with_compute(_with_later_block(body, plan))


def _next_iteration(loop: For, plan: Plan) -> Block:
    each, builder = loop.range, Builder(loop.location)
    step = each.axis.capacity if each.axis else 1
    later = builder.map("add", each.index, step, name=f"next_{each.index.name}")
    exists = builder.map("gt", builder.map("sub", each.stop, each.index), step, name="has_next")
    ahead = _prefetches(loop.body, each.index, later, exists, loop.carried, plan)
    return (*builder.finish(), *ahead) if ahead else ()


def _with_later_block(body: Block, plan: Plan) -> Block:
    """Only a block that computes much leaves the memory idle. For the others a prefetch is more work for the L2."""
    block, *rest = body
    if not isinstance(block, Identity):
        return body
    loads = _predictable_loads(tuple(rest), block.result, ())[1]
    size = sum(_bytes(op.access, plan) for op in _large_and_distinct(loads, plan))
    maps = (op for op in rest if isinstance(op, Map) and op.result.dtype.kind == "float" and op.function != "cast")
    arithmetic = sum(prod(layout_of(op.result).extents) * SLOW_FUNCTIONS.get(op.function, 1) for op in maps)
    if not size or arithmetic < LEAST_ARITHMETIC * size or _rows(loads, plan):
        return body
    builder = Builder(plan.grid.location)
    later = builder.map("add", block.result, max(AHEAD_BYTES // size, 1), name="later_block")
    exists = builder.map("lt", later, builder.define(Identity(Value(I32, name="blocks"), "blocks")), name="has_later")
    return (block, *builder.finish(), *_prefetches(tuple(rest), block.result, later, exists, (), plan), *rest)


def _prefetches(body: Block, index: Value, later: Value, exists: Value, carried: Values, plan: Plan) -> Block:
    """For the loads that `body` would make if `index` were `later`."""
    scalars, loads = _predictable_loads(body, index, carried)
    ahead, own = Builder(), definitions(body)
    ahead.ops += scalars
    for access in _footprints(loads, ahead, plan):
        if (dim := plan.contiguous(access)) is not None:
            extents, vector = _extents(access, plan), FETCHED_BYTES // access.tensor.dtype.itemsize
            layout = spread(extents, dim, vector, plan.compute.warps, [False] * len(extents))
            ahead.emit(PrefetchGlobal(only_if(access, exists, ahead), layout, layout.run(dim), location=ahead.location))
    needed = Dataflow(ahead.finish()).slice(lambda op: isinstance(op, PrefetchGlobal))
    return renamed(needed, own, {index: later})


def _predictable_loads(body: Block, index: Value, carried: Values) -> tuple[list[Op], list[LoadGlobal]]:
    """The scalar arithmetic that needs no load, and the tiles' loads that it moves with `index`."""
    unknown, moving = {*definitions(body), *carried}, Dataflow(body).dependents([index])
    scalars, loads = [], []
    for op in body:
        if not unknown.isdisjoint(uses(op)):
            continue
        if is_scalar_arithmetic(op):
            scalars.append(op)
            unknown -= set(results(op))
        elif isinstance(op, LoadGlobal) and op.result in moving and op.result.shape and not op.access.gathers:
            loads.append(op)
    return scalars, loads


def _footprints(loads: list[LoadGlobal], builder: Builder, plan: Plan) -> Iterator[Access]:
    """What the loads read that is worth asking for. The builder is left at the line of each."""
    for rows in _rows(loads, plan):
        first = min(rows.shifts, key=rows.shifts.__getitem__)
        builder.location = first.location
        yield _rows_from(first.access, rows.position, len(set(rows.shifts.values())), builder, plan)
        loads = [op for op in loads if op not in rows.shifts]
    for op in _large_and_distinct(loads, plan):
        builder.location = op.location
        yield op.access


def _rows(loads: list[LoadGlobal], plan: Plan) -> list[Stencil]:
    """The runs of many loads that each take the next row."""
    found = stencils(loads, definitions(plan.compute.body), plan.bounds, scalars=True)
    spans = ((each, set(each.shifts.values())) for each in found)
    return [each for each, shifts in spans if max(shifts) - min(shifts) + 1 == len(shifts) >= LEAST_ROWS]


def _large_and_distinct(loads: list[LoadGlobal], plan: Plan) -> list[LoadGlobal]:
    """Without the small ones, and those that mostly overlap one further on."""
    for stencil in stencils(loads, definitions(plan.compute.body), plan.bounds):
        last = max(stencil.shifts, key=stencil.shifts.__getitem__)
        near = stencil.shifts[last] - last.access.shape[stencil.dim].capacity // 2
        loads = [op for op in loads if op is last or stencil.shifts.get(op, near) <= near]
    return [op for op in loads if _bytes(op.access, plan) >= LEAST_BYTES]


def _extents(access: Access, plan: Plan) -> tuple[int, ...]:
    return tuple(plan.geometry.padded.get(axis, axis.capacity) for axis in access.shape)


def _bytes(access: Access, plan: Plan) -> int:
    return prod(_extents(access, plan)) * access.tensor.dtype.itemsize


def _rows_from(first: Access, position: int, count: int, builder: Builder, plan: Plan) -> Access:
    """`first`, with `count` indices from its own at `position`."""
    indices, valid = list(first.indices), None
    for at, (index, size) in enumerate(zip(first.indices, first.tensor.sizes, strict=True)):
        if not isinstance(index, Value):
            continue
        start, stop = builder.cast(index, I64), builder.cast(size, I64)
        if at == position:
            limits = (builder.map("neg", start), builder.map("sub", stop, start))
            low, high = (builder.map("minimum", builder.map("maximum", each, 0), count) for each in limits)
            rows = Axis("rows", 1 << (count - 1).bit_length())
            indices[at] = Slice(index, rows, builder.cast(low, I32), builder.cast(high, I32))
        elif not all(plan.bounds.inside(index, size)):
            inside = builder.map("and", builder.map("ge", start, 0), builder.map("lt", start, stop))
            valid = builder.map("and", valid, inside) if valid else inside
    return Access(first.tensor, tuple(indices), valid)
