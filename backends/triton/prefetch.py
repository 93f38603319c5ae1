"""Loads a loop's vectors an iteration early. Triton prefetches only what it can copy in runs of four bytes or more.

    for %t in tiles(0, %L, 64):             %first = load g[0:+64]
      %g = load g[%t:+t]            ->      for %t in tiles(0, %L, 64) with %next = %first:
      ...                                     %next = load g[%t + 64:+64]
                                              %g = mask (window %next)
                                              ...
                                              yield %next

Only loops with a dot are changed: elsewhere many resident blocks hide the latency.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from tilec.ir import Axis, Block, Dot, For, Load, Map, Mask, Op, Span, Tensor, Value, Window
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, substitute, uses, written


def prefetch_vectors(body: Block, left: Collection[Value]) -> Block:
    """Triton itself prefetches those that are `left` to it."""
    stored = written(body)
    return expand(body, lambda op: _prefetched(op, stored, left) if type(op) is For else [op])


def _prefetched(loop: For, stored: Collection[Tensor], left: Collection[Value]) -> Iterator[Op]:
    each, axis = loop.range, loop.range.axis
    addresses = _addresses(loop)
    vectors = [op for op in loop.body if isinstance(op, Load) and op.result.shape == (axis,)]
    loads = [op for op in vectors if op in addresses and op.tensor not in stored and op.result not in left]
    if axis is None or each.single or not loads or not any(isinstance(op, Dot) for op in loop.body):
        yield loop
        return
    whole, step = Axis(f"{axis.name}_next", axis.capacity), axis.capacity

    def load_at(build: Builder, index: Value, op: Load) -> Value:
        moved = {each.index: index}
        for arithmetic in addresses[op]:
            result = replace(arithmetic.result)
            moved[arithmetic.result] = build.define(replace(substitute(arithmetic, moved), result=result))
        indices = tuple(Span(i.offset, whole) if isinstance(i, Span) else i for i in substitute(op, moved).indices)
        following = Value(op.result.dtype, (whole,), f"{op.tensor.name}_next")
        return build.define(replace(op, result=following, indices=indices))

    before, inside = Builder(loop.location), Builder(loop.location)
    first = each.start
    if each.reverse:
        last_element = before.map("sub", before.map("sub", each.stop, first), 1)
        last_tile = before.map("floordiv", last_element, step)
        first = before.map("add", first, before.map("mul", last_tile, step))
    initial = [load_at(before, first, op) for op in loads]
    following = inside.map("add", each.index, -step if each.reverse else step)
    yields = [load_at(inside, following, op) for op in loads]
    carried = [replace(value) for value in initial]
    for op, value in zip(loads, carried, strict=True):
        tile = inside.define(Window(replace(op.result), value, 0, 0, location=op.location))
        inside.emit(Mask(op.result, tile, 0, 0, location=op.location))
    yield from before.finish()
    yield replace(
        loop,
        results=(*loop.results, *(replace(value) for value in initial)),
        initial=(*loop.initial, *initial),
        carried=(*loop.carried, *carried),
        body=(*inside.finish(), *(op for op in loop.body if op not in loads)),
        yields=(*loop.yields, *yields),
    )


def _addresses(loop: For) -> dict[Op, tuple[Map, ...]]:
    """For each load whose place follows from the loop's index by scalar arithmetic alone, that arithmetic."""
    own = definitions((loop,))
    steps: dict[Value, tuple[Map, ...]] = {loop.range.index: ()}
    found = {}
    for op in loop.body:
        takes_scalars = not any(value.shape for value in uses(op))
        is_known = all(value in steps or value not in own for value in uses(op))
        if isinstance(op, (Map, Load)) and takes_scalars and is_known:
            needed = tuple(dict.fromkeys(step for value in uses(op) for step in steps.get(value, ())))
            if isinstance(op, Map):
                steps[op.result] = (*needed, op)
            else:
                found[op] = needed
    return found  # type: ignore[return-value]
