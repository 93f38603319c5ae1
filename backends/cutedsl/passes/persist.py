"""Maps blocks to the grid's iterations: the work loop, the order of tiles, and clusters.

    grid m, n:                  for item in range(block, items, blocks):      (or just item = block)
        body                        m, n = the item's place, in bands of `group` rows
                                    body

The blocks of a cluster take neighbouring iterations along the axis that lets them share most bulk loads.
If that axis does not divide, a spare block repeats the last iteration with its stores switched off.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.blackwell.target import uses_tensor_memory
from tilec.backends.cutedsl.context import Context
from tilec.backends.cutedsl.passes.edges import count_of, real_count
from tilec.backends.cutedsl.passes.place import Placement, untransposed
from tilec.backends.cutedsl.plan import Cut, Identity, Plan, Read, Write
from tilec.errors import ScheduleError
from tilec.ir import I32, Axis, Block, Dot, For, Grid, Map, Op, Range, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, walk
from tilec.schedule import GridSchedule


@dataclass(frozen=True)
class Launch:
    setup: Block  # for the host
    blocks: Value
    body: Block
    rank: Value | None  # of the block in its cluster
    multicast: frozenset[Value]  # the loads that a cluster shares
    real: Mapping[Axis, Value]  # how many elements an iteration's tiles hold, where they may be short
    item: Value | None = None  # the index of the work loop, if blocks steal their items


def distribute(
    grid: Grid, body: Block, placement: Placement, options: GridSchedule, context: Context, steals: bool = False
) -> Launch:
    """If a persistent grid `steals`, every item is launched, and a later pass says which the loop takes next."""
    cluster = options.cluster or 1
    along, multicast = _shared_axis(grid, body, placement, cluster, context) if cluster > 1 else (-1, frozenset())
    host, head, inner = (Builder(grid.location) for _ in range(3))

    counts = [_count(host, each, context) for each in grid.ranges]
    radices = list(counts)
    if cluster > 1:
        radices[along] = host.map("udiv", host.map("add", counts[along], cluster - 1), cluster, name="clusters")
    items = host.const(1, I32)
    for radix in radices:
        items = host.map("mul", items, radix, name="items")
    workers = items
    if options.persistent and not steals:
        resident = context.variant.target.multiprocessors * (options.blocks or 1) // cluster
        workers = host.map("minimum", items, resident, name="workers")
    blocks = host.map("mul", workers, cluster, name="blocks")

    worker = item = head.define(Identity(Value(I32, name="block"), "block"))
    rank = None
    if cluster > 1:
        rank = head.map("umod", worker, cluster, name="rank")
        worker = item = head.map("udiv", worker, cluster, name="worker")
    turn = Value(I32, name="turn")
    if options.persistent:
        item = (
            Value(I32, name="item")
            if steals
            else inner.map("add", worker, inner.map("mul", turn, workers), name="item")
        )
    places = _places(inner, item, radices, max(1, (options.group or 1) // (cluster if along == len(counts) - 2 else 1)))
    if rank:
        wanted = inner.map("add", inner.map("mul", places[along], cluster), rank)
        places[along] = inner.map("minimum", wanted, inner.map("sub", counts[along], 1))
        body = _stores_only_if(inner.map("lt", wanted, counts[along], name="active"), body)
    for each, place, count in zip(grid.ranges, places, counts, strict=True):
        place = inner.map("sub", inner.map("sub", count, 1), place) if each.reverse else place
        distance = inner.cast(place, each.index.dtype)
        distance = inner.map("mul", distance, each.axis.capacity) if each.axis else distance
        inner.emit(Map(each.index, "add", (each.start, distance), location=grid.location))
    short = [(each, each.axis) for each in grid.ranges if each.axis and not context.bounds.is_full(each)]
    # Blocks that share a load must agree on its rows.
    disputed = {axis for value in multicast for axis in value.shape if axis == grid.ranges[along].axis}
    real = {axis: real_count(inner, each) for each, axis in short if axis not in disputed}
    body = inner.finish() + body
    if options.persistent and steals:
        work = For((), Range(item, worker, items), (), (), body, (), location=grid.location)
        return Launch(host.finish(), blocks, (*head.finish(), work), rank, multicast, real, item)
    if options.persistent:
        left = head.map("add", head.map("sub", items, worker), head.map("sub", workers, 1))
        left = head.map("maximum", left, 0)  # a spare tenant has no item
        turns = Range(turn, head.const(0, I32), head.map("udiv", left, workers, name="turns"))
        body = (For((), turns, (), (), body, (), location=grid.location),)
    return Launch(host.finish(), blocks, head.finish() + body, rank, multicast, real)


def tenants_of(plan: Plan) -> int:
    """The resident blocks of a persistent grid are launched as one, if whole warpgroups of them fit.

    The hardware gives neighbouring blocks to one multiprocessor, so some would get two of the longer shares of work.
    """
    resident = plan.options.blocks or 1
    fits = plan.cluster == 1 and plan.warps % 4 == 0 and plan.warps * resident <= 32 and len(plan.roles) > 1
    return resident if plan.options.persistent and fits else 1


def _count(host: Builder, each: Range, context: Context) -> Value:
    (start, latest), (earliest, stop) = context.bounds.interval(each.start), context.bounds.interval(each.stop)
    if (start, earliest) == (latest, stop):  # a constant makes the kernel's divisions cheap
        return host.const(max(1, -((start - stop) // (each.axis.capacity if each.axis else 1))), I32)
    return host.map("maximum", host.cast(count_of(host, each), I32), 1, name=f"{each.index.name}_count")


def _places(builder: Builder, item: Value, radices: list[Value], group: int) -> list[Value]:
    """The digits of `item`. With a `group`, the last two go down that many rows before they go across."""
    places: list[Value] = []
    if group > 1 and len(radices) > 1:
        *radices, rows, columns = radices
        area, band = builder.map("mul", rows, columns), builder.map("mul", columns, group)
        within = builder.map("umod", item, area) if radices else item
        top, inside = builder.map("mul", builder.map("udiv", within, band), group), builder.map("umod", within, band)
        height = builder.map("minimum", builder.map("sub", rows, top), group)
        places = [builder.map("add", top, builder.map("umod", inside, height)), builder.map("udiv", inside, height)]
        item = builder.map("udiv", item, area)
    for radix in reversed(radices[1:]):
        places.insert(0, builder.map("umod", item, radix))
        item = builder.map("udiv", item, radix)
    return [item, *places] if radices else places


def _stores_only_if(active: Value, body: Block) -> Block:
    def guard(op: Op) -> Block:
        if not isinstance(op, Write):
            return (op,)
        builder = Builder(op.location)
        valid = builder.map("and", op.access.valid, active) if op.access.valid else active
        return (*builder.finish(), replace(op, access=replace(op.access, valid=valid)))

    return expand(body, guard)


def _shared_axis(
    grid: Grid, body: Block, placement: Placement, cluster: int, context: Context
) -> tuple[int, frozenset[Value]]:
    flow = Dataflow(body)
    reads = [op for op in walk(body) if isinstance(op, Read) and op.result in placement.bulk]
    choices = []
    # On Blackwell a pair of blocks holds a shared second operand only once, which saves as much again.
    dots, defined = [op for op in walk(body) if isinstance(op, Dot)], definitions(body)
    seconds = {untransposed(dot.a if dot.result in context.geometry.transposed else dot.b, defined) for dot in dots}
    halved = seconds if uses_tensor_memory(context.variant.target, dots) else set()
    for position, each in enumerate(grid.ranges):
        differs = flow.dependents([each.index])
        if any(differs.intersection(flow.control[read]) for read in reads):
            continue
        sizes = {}
        for read in reads:
            origin = [index.offset if isinstance(index, Cut) else index for index in read.access.indices]
            extents = context.geometry.extents(read.result.shape)
            if not differs.intersection(origin) and extents[context.contiguous(read.access) == 0] % (8 * cluster) == 0:
                sizes[read.result] = prod(extents) * read.result.dtype.itemsize * (1 + (read.result in halved))
        choices.append((sum(sizes.values()), position, frozenset(sizes)))
    saved, position, shared = max(choices, default=(0, 0, frozenset()))
    if not saved:
        message = f"a cluster of {cluster} needs a bulk load that neighbouring iterations share, and there is none"
        raise ScheduleError(message, grid.location, "use cluster=1")
    context.notes.append(f"clusters of {cluster} lie along {grid.ranges[position].index.name}")
    return position, shared
