"""Maps blocks to the grid's iterations, or work items: the persistent loop, the order of tiles, and clusters.

    grid m, n:                  for item in range(block, items, blocks):      (or just item = block)
        body                        m, n = tile_order(item), in bands of `group` rows
                                    body

The blocks of a cluster take neighbouring iterations along one or two axes, as `plan/clusters.py` lays them out. If
such an axis does not divide, a spare block repeats the last iteration with its stores switched off.

If a loop gets longer or shorter along the grid's last axis, as under a causal mask, a persistent block takes that
axis's tiles in pairs, one from each end. All pairs are then about as much work.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.passes.predicate import count_of, real_count
from tilec.backends.cutedsl.plan import (
    AsyncLoad,
    Bands,
    Divisor,
    Identity,
    Multicast,
    Plan,
    StoreGlobal,
    TileOrder,
    WorkLoop,
)
from tilec.backends.cutedsl.plan.clusters import ClusterAxis, cluster_axes, usable_multiprocessors
from tilec.backends.cutedsl.plan.rewriting import only_if
from tilec.ir import I32, Axis, Block, For, Map, Op, Range, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand


def tile_scheduler(plan: Plan) -> Plan:
    return _Scheduler(plan).finish()


class _Scheduler:
    """`host` is for the launch, `head` for each block, and `each_item` for the start of each work item."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.ranges, self.cluster = plan, plan.grid.ranges, plan.cluster
        self.host, self.head, self.each_item = (Builder(plan.grid.location) for _ in range(3))
        self.cluster_axes = cluster_axes(plan)
        self.counts = [self.count(each) for each in self.ranges]
        self.radices = list(self.counts)
        for axis in self.cluster_axes:
            rounded_up = self.host.map("add", self.counts[axis.position], axis.blocks - 1)
            self.radices[axis.position] = self.host.map("udiv", rounded_up, axis.blocks, name="clusters")
        is_plain_order = self.cluster == 1 and (plan.options.group or 1) == 1
        is_strided = plan.options.persistent and not (plan.architecture.cluster_launch_control and plan.uses_tmem)
        self.in_pairs = bool(is_strided and is_plain_order and _is_triangular(plan))
        self.items = self.host.const(1, I32)
        for radix in self.radices:
            self.items = self.host.map("mul", self.items, radix, name="items")

        self.worker = self.head.define(Identity(Value(I32, name="block"), "block"))
        self.places: dict[ClusterAxis, Multicast] = {}
        if self.cluster > 1:
            rank = self.head.map("umod", self.worker, self.cluster, name="rank")
            self.worker = self.head.map("udiv", self.worker, self.cluster, name="worker")
            self.places = {axis: self.place_along(axis, rank) for axis in self.cluster_axes}

    def place_along(self, axis: ClusterAxis, rank: Value) -> Multicast:
        if axis.blocks == self.cluster:
            return Multicast(rank, axis.blocks)
        head, name = self.head, self.ranges[axis.position].index.name
        own = head.map("umod", head.map("udiv", rank, axis.stride), axis.blocks, name=f"{name}_rank")
        first = head.map("sub", rank, head.map("mul", own, axis.stride), name=f"{name}_first")
        return Multicast(own, axis.blocks, first, axis.stride)

    def finish(self) -> Plan:
        plan, workers = self.plan, self.items
        if not plan.options.persistent:
            body = self.work_on(self.worker)
        elif plan.architecture.cluster_launch_control and plan.uses_tmem:
            # A cluster is launched for every item, and `launch_control` says which the loop takes next.
            items = Range(Value(I32, name="item"), self.worker, self.items)
            body = (WorkLoop((), items, (), (), self.work_on(items.index), (), location=plan.grid.location),)
        else:
            usable = usable_multiprocessors(plan.variant.target, plan.options.cluster_size)
            resident = usable * plan.resident // plan.options.cluster_size
            shares = self.host.map("udiv", self.host.map("add", self.items, 1), 2) if self.in_pairs else self.items
            workers = self.host.map("minimum", shares, resident, name="workers")
            body = (self.paired_loop(workers) if self.in_pairs else self.strided_loop(workers),)
        blocks = self.host.map("mul", workers, self.cluster, name="blocks")
        plan = replace(plan.with_compute(self.head.finish() + body), host=self.host.finish(), blocks=blocks)
        along = (f"{axis.blocks} along {self.ranges[axis.position].index.name}" for axis in self.cluster_axes)
        return plan.with_notes(f"a cluster has {' by '.join(along)}") if self.cluster > 1 else plan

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
        builder, body = self.each_item, self.plan.compute.body
        positions = self.positions(item)
        if self.in_pairs:
            positions[-1] = self.from_both_ends(item, positions[-1])
        for axis, place in self.places.items():
            along, first = axis.position, builder.map("mul", positions[axis.position], axis.blocks)
            wanted = builder.map("add", first, place.rank, name=f"{self.ranges[along].index.name}_wanted")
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
        """Along each axis of the grid, in tiles; along the clusters' axes, in clusters."""
        radices, bands = list(self.radices), None
        if len(radices) < 2:
            return [item] * len(radices)
        # A cluster that lies along the rows already covers several of a band's.
        covered = prod(axis.blocks for axis in self.cluster_axes if axis.position == len(radices) - 2)
        height = (self.plan.options.group or 1) // covered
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
        shared = {(axis.position, each) for axis in self.cluster_axes for load in axis.loads for each in load.shape}
        return {
            each.axis: real_count(self.each_item, each)
            for position, each in enumerate(self.ranges)
            if each.axis and (position, each.axis) not in shared and not self.plan.bounds.is_full(each)
        }

    def annotated(self, op: Op, real: Mapping[Axis, Value]) -> Op:
        if not isinstance(op, AsyncLoad):
            return op
        multicast = next((place for axis, place in self.places.items() if op.result in axis.loads), None)
        return replace(op, multicast=multicast, real=tuple(map(real.get, op.result.shape)))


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
