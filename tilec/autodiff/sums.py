"""Turns atomics into accumulators and plain stores.

empty dx: f32 filled with 0                 empty dx: bf16
grid %m:                                    grid %m:
  for %k:                           ->        %s = for %k with %t = 0:
    atomic_add dx[%m], %v                       yield %t + %v
                                              store dx[%m], cast %s
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import replace

from tilec.autodiff.coverage import covers
from tilec.autodiff.draft import Draft, ceil_div
from tilec.autodiff.invariance import is_free
from tilec.autodiff.overlap import gathers, may_meet, offset_of
from tilec.autodiff.symbolic import Facts
from tilec.ir import F32, I64, Block, Const, Dot, DType, For, Grid, If, Load, Map, Op, Store, Tensor, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, map_blocks, walk

_ENOUGH_BLOCKS = 512  # a few for each multiprocessor of a large GPU
_USUAL_TILE = 256  # for counting the blocks of a grid whose tiles have no size yet


def _is_sum(op: Op) -> bool:
    return isinstance(op, Store) and op.atomic == "add" and op.value.dtype == F32


def _sums_in(block: Block) -> list[Store]:
    return [op for op in walk(block) if isinstance(op, Store) and _is_sum(op)]


def _place(store: Store) -> Hashable:
    return store.tensor, store.indices


def accumulate(draft: Draft) -> None:
    """Gathers the atomics to one place into one, as far out as that place is known."""
    draft.grids = [replace(grid, body=_accumulated(grid.body)) for grid in draft.grids]


def _accumulated(block: Block) -> Block:
    chosen: dict[Hashable, Store] = {}
    for op in block:
        inner = definitions((op,))
        own_axes = {each.range.axis for each in walk((op,)) if isinstance(each, For)}
        for store in _sums_in((op,)):
            is_known = inner.keys().isdisjoint(map(offset_of, store.indices)) and own_axes.isdisjoint(store.value.shape)
            if is_known and not isinstance(op, If):  # a branch may be there to spare the traffic
                chosen.setdefault(_place(store), store)
    build = Builder()
    totals: dict[Hashable, Value] = {}
    last = {_place(store): op for op in block for store in _sums_in((op,))}
    for op in block:
        build.location = op.location
        if threaded := _thread(build, op, chosen, totals):
            build.emit(map_blocks(threaded, _accumulated))
        for place in [place for place in totals if last[place] is op]:
            build.emit(replace(chosen[place], value=totals.pop(place)))
    return build.finish()


def _thread(build: Builder, op: Op, chosen: Mapping[Hashable, Store], totals: dict[Hashable, Value]) -> Op | None:
    """`op`, adding to `totals` in place of the chosen atomics. It is None if it was one of them."""
    places = list(dict.fromkeys(_place(store) for store in _sums_in((op,)) if _place(store) in chosen))
    if not places:
        return op
    if isinstance(op, Store):
        totals[places[0]] = build.map("add", totals[places[0]], op.value) if places[0] in totals else op.value
        return None
    shapes = [chosen[place].value.shape for place in places]
    initial = tuple(
        totals.get(place) or build.arrange(build.const(0.0, F32), shape) for place, shape in zip(places, shapes)
    )

    def through(block: Block, first: tuple[Value, ...]) -> tuple[Block, tuple[Value, ...]]:
        inner, running = Builder(op.location), dict(zip(places, first))
        for each in block:
            if threaded := _thread(inner, each, chosen, running):
                inner.emit(threaded)
        return inner.finish(), tuple(running[place] for place in places)

    made = tuple(Value(F32, shape, chosen[place].tensor.name) for place, shape in zip(places, shapes))
    totals.update(zip(places, made))
    if isinstance(op, For):
        carried = tuple(map(replace, made))
        body, yields = through(op.body, carried)
        lists = op.results + made, op.range, op.initial + initial, op.carried + carried, body, op.yields + yields
        return For(*lists, location=op.location)
    assert isinstance(op, If)
    (then, first), (otherwise, second) = through(op.then, initial), through(op.otherwise, initial)
    arms = then, op.then_yields + first, otherwise, op.otherwise_yields + second
    return If(op.results + made, op.condition, *arms, location=op.location)


def store_plainly(draft: Draft, narrow: Mapping[str, DType]) -> None:
    """Where no two of a grid's atomics meet, they become stores. If all do, the tensor takes its `narrow` dtype."""
    facts = [Facts(draft, grid) for grid in draft.grids]
    zeros = {op.result for op in draft.host.ops if isinstance(op, Const) and op.value == 0}
    new: dict[Tensor, Tensor] = {}
    adding: dict[Store, bool] = {}  # each store that becomes plain, and whether it must add to what is there
    for tensor, allocation in list(draft.allocations.items()):
        writers = [(each, _stores_to(each.grid, tensor)) for each in facts if tensor in each.written]
        if allocation.fill not in zeros or not writers or not all(_is_sum(op) for _, ops in writers for op in ops):
            continue
        exclusive = [_are_exclusive(each, stores) for each, stores in writers]
        if not exclusive[0] or _is_read_before(facts, writers[0][0], tensor):
            continue
        for position, (_, stores) in enumerate(writers if all(exclusive) else writers[:1]):
            adding |= dict.fromkeys(stores, position > 0)
        new[tensor] = replace(tensor, dtype=narrow.get(tensor.name, F32) if all(exclusive) else F32)
        del draft.allocations[tensor]
        fill = None if covers(*writers[0]) else allocation.fill
        draft.allocations[new[tensor]] = replace(allocation, tensor=new[tensor], fill=fill)

    def rewritten(op: Op) -> Block:
        if not isinstance(op, (Load, Store)) or op.tensor not in new:
            return (op,)
        build, tensor = Builder(op.location), new[op.tensor]
        like = op.result if isinstance(op, Load) else op.value
        if isinstance(op, Load) or adding.get(op):
            stored = build.define(Load(replace(like, dtype=tensor.dtype), tensor, op.indices, location=op.location))
        if isinstance(op, Load):
            build.emit(Map(op.result, "cast", (stored,), location=op.location))
        elif op in adding:
            total = build.map("add", build.cast(stored, F32), op.value) if adding[op] else op.value
            build.emit(Store(tensor, op.indices, build.cast(total, tensor.dtype), location=op.location))
        else:
            build.emit(replace(op, tensor=tensor))
        return build.finish()

    draft.grids = [replace(grid, body=expand(grid.body, rewritten)) for grid in draft.grids]
    draft.returns = [new.get(tensor, tensor) for tensor in draft.returns]


def _stores_to(grid: Grid, tensor: Tensor) -> list[Store]:
    return [op for op in walk(grid.body) if isinstance(op, Store) and op.tensor is tensor]


def _is_read_before(grids: list[Facts], writer: Facts, tensor: Tensor) -> bool:
    earlier = (each.grid for each in grids[: grids.index(writer)])
    return any(tensor in op.reads for op in walk(earlier))


def _are_exclusive(facts: Facts, stores: list[Store]) -> bool:
    pairs = itertools.combinations_with_replacement(stores, 2)
    return not any(map(gathers, stores)) and not any(may_meet(facts, *pair) for pair in pairs)


def sum_in_blocks(draft: Draft) -> None:
    """Where all iterations of a grid's range add a tile to one place, as to a norm's weight, a block takes many."""
    draft.grids = [_with_longer_blocks(draft, grid) for grid in draft.grids]


def _with_longer_blocks(draft: Draft, grid: Grid) -> Grid:
    has_dots = any(isinstance(op, Dot) for op in walk(grid.body))
    large = [op for op in grid.body if isinstance(op, Store) and _is_sum(op) and len(op.value.shape) > has_dots]
    if not large:
        return grid
    facts, host = Facts(draft, grid), draft.host
    named = {source for store in large for index in store.indices for source in facts.sources(offset_of(index))}
    named |= {each.index for each in grid.ranges for store in large if each.axis in store.value.shape}
    shared = [each for each in grid.ranges if each.index not in named]
    if not shared:
        return grid
    over, blocks = max(reversed(shared), key=lambda each: bool(each.axis)), host.const(1, I64)
    for each in grid.ranges:
        if each != over:
            length = host.map("maximum", host.map("sub", each.stop, each.start), 1)
            blocks = host.map("mul", blocks, ceil_div(host, length, _USUAL_TILE if each.axis else 1))
    length = host.map("maximum", host.map("sub", over.stop, over.start), 0)
    share = host.map("maximum", ceil_div(host, length, ceil_div(host, host.const(_ENOUGH_BLOCKS, I64), blocks)), 1)
    if over.axis and (has_dots or not is_free(draft, grid.body, over)):
        share = host.map("mul", ceil_div(host, share, draft.step(over)), draft.step(over))
    part, build = draft.new_range("part", ceil_div(host, length, share)), Builder(grid.location)
    start = build.map("add", over.start, build.map("mul", part.index, share))
    inner = replace(over, start=start, stop=build.map("minimum", build.map("add", start, share), over.stop))
    build.emit(For((), inner, (), (), grid.body, (), location=grid.location))
    return replace(grid, ranges=tuple(part if each == over else each for each in grid.ranges), body=build.finish())
