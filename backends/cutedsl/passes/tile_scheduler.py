"""Maps blocks to the grid's iterations, or work items: the persistent loop, the order of tiles, and clusters.

    grid m, n:                  for item in range(block, items, blocks):      (or just item = block)
        body                        m, n = tile_order(item), in bands of `group` rows
                                    body

The blocks of a cluster take neighbouring iterations along the axis that lets them share most by multicast. If that
axis does not divide, a spare block repeats the last iteration with its stores switched off.

If a loop gets longer or shorter along the grid's last axis, as under a causal mask, a persistent block takes that
axis's tiles in pairs, one from each end. All pairs are then about as much work.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from tilec.analysis.dataflow import Dataflow, untransposed
from tilec.backends.cutedsl.passes.predicate import count_of, real_count
from tilec.backends.cutedsl.plan import (
    AsyncLoad,
    Bands,
    Divisor,
    Identity,
    Plan,
    Slice,
    StoreGlobal,
    TileOrder,
    WorkLoop,
)
from tilec.backends.cutedsl.plan.rewriting import only_if
from tilec.errors import ScheduleError
from tilec.ir import I32, Axis, Block, For, Map, Op, Range, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, walk


def tile_scheduler(plan: Plan) -> Plan:
    return _Scheduler(plan).finish()


class _Scheduler:
    """`host` is for the launch, `head` for each block, and `each_item` for the start of each work item."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.ranges, self.cluster = plan, plan.grid.ranges, plan.cluster
        self.host, self.head, self.each_item = (Builder(plan.grid.location) for _ in range(3))
        self.along, self.multicast = _cluster_axis(plan) if self.cluster > 1 else (-1, frozenset())
        self.counts = [self.count(each) for each in self.ranges]
        self.radices = list(self.counts)
        if self.cluster > 1:
            rounded_up = self.host.map("add", self.counts[self.along], self.cluster - 1)
            self.radices[self.along] = self.host.map("udiv", rounded_up, self.cluster, name="clusters")
        is_plain_order = self.cluster == 1 and (plan.options.group or 1) == 1
        is_strided = plan.options.persistent and not (plan.architecture.cluster_launch_control and plan.uses_tmem)
        self.in_pairs = bool(is_strided and is_plain_order and _is_triangular(plan))
        self.items = self.host.const(1, I32)
        for radix in self.radices:
            self.items = self.host.map("mul", self.items, radix, name="items")

        self.worker = self.head.define(Identity(Value(I32, name="block"), "block"))
        self.rank = None
        if self.cluster > 1:
            self.rank = self.head.map("umod", self.worker, self.cluster, name="rank")
            self.worker = self.head.map("udiv", self.worker, self.cluster, name="worker")

    def finish(self) -> Plan:
        plan, workers = self.plan, self.items
        if not plan.options.persistent:
            body = self.work_on(self.worker)
        elif plan.architecture.cluster_launch_control and plan.uses_tmem:
            # A cluster is launched for every item, and `launch_control` says which the loop takes next.
            items = Range(Value(I32, name="item"), self.worker, self.items)
            body = (WorkLoop((), items, (), (), self.work_on(items.index), (), location=plan.grid.location),)
        else:
            resident = plan.variant.target.multiprocessors * plan.resident // self.cluster
            shares = self.host.map("udiv", self.host.map("add", self.items, 1), 2) if self.in_pairs else self.items
            workers = self.host.map("minimum", shares, resident, name="workers")
            body = (self.paired_loop(workers) if self.in_pairs else self.strided_loop(workers),)
        blocks = self.host.map("mul", workers, self.cluster, name="blocks")
        plan = replace(plan.with_compute(self.head.finish() + body), host=self.host.finish(), blocks=blocks)
        if self.cluster > 1:
            return plan.with_notes(f"clusters of {self.cluster} lie along {self.ranges[self.along].index.name}")
        return plan

    def count(self, each: Range) -> Value:
        start, stop = self.plan.bounds.interval(each.start), self.plan.bounds.interval(each.stop)
        if start.low == start.high and stop.low == stop.high:  # a constant makes the kernel's divisions cheap
            step = each.axis.capacity if each.axis else 1
            return self.host.const(max(1, -((start.low - stop.low) // step)), I32)
        count = self.host.cast(count_of(self.host, each), I32)
        return self.host.map("maximum", count, 1, name=f"{each.index.name}_count")

    def strided_loop(self, workers: Value) -> For:
        head, wave = self.head, Value(I32, name="wave")
        item = self.each_item.map("add", self.worker, self.each_item.map("mul", wave, workers), name="item")
        waves = Range(wave, head.const(0, I32), self.share_of(self.items, workers))
        return For((), waves, (), (), self.work_on(item), (), location=self.plan.grid.location)

    def paired_loop(self, workers: Value) -> For:
        """The block takes items `2 * pair` and `2 * pair + 1` of every `workers`th pair."""
        head, build, wave = self.head, self.each_item, Value(I32, name="wave")
        pair = build.map("add", self.worker, build.map("mul", build.map("udiv", wave, 2), workers), name="pair")
        item = build.map("add", build.map("mul", pair, 2), build.map("and", wave, 1), name="item")
        odd = self.host.map("udiv", self.items, 2)
        even = self.host.map("sub", self.items, odd)
        count = head.map("add", self.share_of(even, workers), self.share_of(odd, workers), name="waves")
        waves = Range(wave, head.const(0, I32), count)
        return For((), waves, (), (), self.work_on(item), (), location=self.plan.grid.location)

    def share_of(self, count: Value, workers: Value) -> Value:
        """How many of `count` things this block gets, if they are dealt out in order."""
        head = self.head
        rounded_up = head.map("add", head.map("sub", count, self.worker), head.map("sub", workers, 1))
        rounded_up = head.map("maximum", rounded_up, 0)  # a spare packed CTA has no item
        return head.map("udiv", rounded_up, workers, name="waves")

    def work_on(self, item: Value) -> Block:
        builder, body, along = self.each_item, self.plan.compute.body, self.along
        positions = self.positions(item)
        if self.in_pairs:
            positions[-1] = self.from_both_ends(item, positions[-1])
        if self.rank:
            first = builder.map("mul", positions[along], self.cluster)
            wanted = builder.map("add", first, self.rank, name=f"{self.ranges[along].index.name}_wanted")
            positions[along] = builder.map("minimum", wanted, builder.map("sub", self.counts[along], 1))
            body = _stores_only_if(builder.map("lt", wanted, self.counts[along], name="active"), body)
        for each, position, count in zip(self.ranges, positions, self.counts, strict=True):
            if each.reverse:
                position = builder.map("sub", builder.map("sub", count, 1), position)
            distance = builder.cast(position, each.index.dtype)
            if each.axis:
                distance = builder.map("mul", distance, each.axis.capacity)
            builder.emit(Map(each.index, "add", (each.start, distance), location=builder.location))
        real = self.real_counts()
        return builder.finish() + expand(body, lambda op: (self.annotated(op, real),))

    def from_both_ends(self, item: Value, position: Value) -> Value:
        """Five tiles go as 0 4 1 3 2, and the next five as 2 3 1 4 0, so that the middle ones make a pair too."""
        build = self.each_item
        last = build.map("sub", self.counts[-1], 1)

        def mirrored_if_odd(number: Value, tile: Value) -> Value:
            is_odd = build.map("eq", build.map("and", number, 1), 1)
            return build.map("where", is_odd, build.map("sub", last, tile), tile)

        rank = mirrored_if_odd(build.map("sub", item, position), position)
        return mirrored_if_odd(rank, build.map("udiv", rank, 2))

    def positions(self, item: Value) -> list[Value]:
        """Along each axis of the grid, in tiles; along the clusters' axis, in clusters."""
        radices, bands = list(self.radices), None
        if len(radices) < 2:
            return [item] * len(radices)
        # A cluster that lies along the rows already covers several of a band's.
        height = (self.plan.options.group or 1) // (self.cluster if self.along == len(radices) - 2 else 1)
        if height > 1:
            *outer, rows, columns = radices
            bands = Bands(rows, height, Divisor(self.host.map("mul", columns, height, name="band_tiles")))
            radices = [*outer, self.host.map("mul", rows, columns, name="matrix_tiles")]
        positions = tuple(Value(I32, name=f"{each.index.name}_tile") for each in self.ranges)
        counts = tuple(map(Divisor, radices[1:]))
        self.each_item.emit(TileOrder(positions, item, counts, bands, location=self.each_item.location))
        return list(positions)

    def real_counts(self) -> dict[Axis, Value]:
        """For the grid's axes whose tiles may be short. Blocks that share a load must agree on its rows."""
        shared_axes = {axis for value in self.multicast for axis in value.shape}
        counts = {}
        for position, each in enumerate(self.ranges):
            disputed = position == self.along and each.axis in shared_axes
            if each.axis and not disputed and not self.plan.bounds.is_full(each):
                counts[each.axis] = real_count(self.each_item, each)
        return counts

    def annotated(self, op: Op, real: Mapping[Axis, Value]) -> Op:
        if not isinstance(op, AsyncLoad):
            return op
        rank = self.rank if op.result in self.multicast else None
        return replace(op, rank=rank, real=tuple(map(real.get, op.result.shape)))


def _is_triangular(plan: Plan) -> bool:
    """Whether one end of a loop moves with the tiles of the grid's last axis, and the other does not."""
    last, body = plan.grid.ranges[-1:], plan.compute.body
    moving = Dataflow(body).dependents(each.index for each in last if each.axis)
    loops = [op.range for op in body if isinstance(op, For)]
    return any((each.start in moving) != (each.stop in moving) for each in loops)


def _stores_only_if(active: Value, body: Block) -> Block:
    def guard(op: Op) -> Block:
        if not isinstance(op, StoreGlobal):
            return (op,)
        builder = Builder(op.location)
        guarded = replace(op, access=only_if(op.access, active, builder))
        return (*builder.finish(), guarded)

    return expand(body, guard)


def _cluster_axis(plan: Plan) -> tuple[int, frozenset[Value]]:
    """The position of the grid's axis along which multicast saves most bytes, and the loads that it shares."""
    body, geometry = plan.compute.body, plan.geometry
    dataflow, defined = Dataflow(body), definitions(body)
    loads = [op for op in walk(body) if isinstance(op, AsyncLoad) and op.method == "tma"]
    # Two blocks that run an instruction together hold a shared B operand only once, which saves as much again.
    halved = {untransposed(geometry.operands(dot)[1], defined) for dot in plan.dots if plan.atoms[dot.result].pairs}
    choices = []
    for position, each in enumerate(plan.grid.ranges):
        differs = dataflow.dependents([each.index])
        if any(differs.intersection(dataflow.control[load]) for load in loads):
            continue  # the blocks of a cluster must make their loads in step
        saved = {}
        for load in loads:
            origin = [index.offset if isinstance(index, Slice) else index for index in load.access.indices]
            extents = geometry.extents(load.result.shape)
            rows = extents[1 if plan.contiguous(load.access) == 0 else 0]
            if not differs.intersection(origin) and rows % (8 * plan.cluster) == 0:
                saved[load.result] = prod(extents) * load.result.dtype.itemsize * (2 if load.result in halved else 1)
        choices.append((sum(saved.values()), position, frozenset(saved)))
    total, position, shared = max(choices, default=(0, 0, frozenset()))
    if not total:
        message = f"a cluster of {plan.cluster} needs a TMA load that neighbouring iterations share, and there is none"
        raise ScheduleError(message, plan.grid.location, "use cluster=1")
    return position, shared
