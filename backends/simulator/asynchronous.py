"""TMA and wgmma, which work on after the instruction that starts them, and the fences and barriers around them."""

from __future__ import annotations

from dataclasses import replace

import torch

from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator.arithmetic import product
from tilec.backends.simulator.block import use_named_barrier
from tilec.backends.simulator.faults import EARLY_READ, ILLEGAL, UNFINISHED, describe, fault, require
from tilec.backends.simulator.onchip import POISON, Touch
from tilec.backends.simulator.ordering import Barrier, Clock
from tilec.backends.simulator.pipelines import barrier_of, neighbours
from tilec.backends.simulator.warp_group import Pause, Running, Steps, ThreadBlock, WarpGroup, executes
from tilec.ir import Value


@executes(p.Sync)
def _sync(group: WarpGroup, op: p.Sync) -> None:
    use_named_barrier(group)
    group.clock.learn([group.now])


@executes(p.Receive)
def _receive(group: WarpGroup, op: p.Receive) -> None:
    group.receive(op.buffer)


@executes(p.SchedulingBarrier, p.Materialise)
def _scheduling_hint(group: WarpGroup, op: p.SchedulingBarrier | p.Materialise) -> None:
    """It matters only to ptxas."""


@executes(p.ProxyFence)
def _fence(group: WarpGroup, op: p.ProxyFence) -> None:
    for touch in group.unfenced:
        touch.fenced = group.now
    group.unfenced.clear()
    for touch in group.block.shared.log.touches:
        if touch.copied and touch.precedes(group.clock):
            touch.fenced_for.add(group)


def _in_tensor_order(tile: torch.Tensor, described: p.TensorMap) -> torch.Tensor:
    return tile.T if described.dims[0] < described.dims[1] else tile


def start_load(
    group: WarpGroup, op: p.TmaLoad, rows: range, targets: list[tuple[ThreadBlock, Barrier]], moves: bool = True
) -> None:
    """Fills `rows` of the stage in each target's block, or only poisons them, and counts the bytes on its barrier."""
    memory, clock, (column, row, *others) = group.cluster.memory, Clock(group.clock), map(group.get, op.origin)
    region = None
    if moves:
        region = memory.box(op.map, (column, row + rows.start, *others), (len(rows), op.buffer.extents[1]))
    reading = group.touch_tensor(op, region, clock, None, asynchronous=True) if region else None

    def land(touch: Touch, part: torch.Tensor, barrier: Barrier) -> Steps:
        yield Pause()
        if moves:
            memory.read(region, _in_tensor_order(part, op.map))
        touch.done.append(barrier.ending)
        if reading:
            reading.done.append(barrier.ending)
        barrier.land(part.numel() * part.itemsize, clock)

    # Whoever moves the last rows also poisons the skipped ones.
    height = op.buffer.extents[0]
    spoiled = range(rows.start, height if rows.stop + op.skipped == height else rows.stop)
    for block, barrier in targets:
        touch = group.touch(op, writes=True, asynchronous=True)
        tile = group.shared(touch, op.buffer, op.stage, block, spoiled)
        tile[spoiled.start : spoiled.stop].view(torch.uint8).fill_(POISON)
        group.start(op, land(touch, tile[rows.start : rows.stop], barrier))


def require_one_warp(group: WarpGroup, op: p.TmaLoad) -> None:
    require(group.warps_at(op) == 1, ILLEGAL, "every warp of the role would start this copy")


def _sharers(group: WarpGroup, shared: p.Multicast) -> tuple[list[ThreadBlock], int]:
    """The blocks in a multicast's mask, and this one's place among them."""
    first, rank = group.get(shared.first) if shared.first else 0, group.get(shared.rank)
    blocks = neighbours(group, group.cluster.plan.cluster)[first :: shared.stride][: shared.blocks]
    is_whole = len(blocks) == shared.blocks and blocks[rank] is group.block
    require(is_whole, ILLEGAL, "a multicast's mask leaves the cluster, or has another block in this one's place")
    return blocks, rank


@executes(p.TmaLoad)
def _tma_load(group: WarpGroup, op: p.TmaLoad) -> None:
    require_one_warp(group, op)
    blocks, rank = _sharers(group, op.multicast) if op.multicast else ([group.block], 0)
    height = op.buffer.extents[0] - op.skipped
    targets = [(block, barrier_of(group, op.buffer.pipeline, "full", group.get(op.stage), block)) for block in blocks]
    step, moved = height // len(blocks), height
    if (partial := op.partial) and group.get(partial.real) <= partial.most:
        op, step = replace(op, map=partial.map), partial.map.rows
        moved = max(-(-group.get(partial.real) // step), len(blocks) if len(blocks) > 1 else 0) * step
        start_load(group, op, range(moved, height), [targets[rank]], moves=False)
    for first in range(rank * step, moved, len(blocks) * step):
        start_load(group, op, range(first, first + step), targets)


@executes(p.TmaPrefetch)
def _tma_prefetch(group: WarpGroup, op: p.TmaPrefetch) -> None:
    """A hint to the L2, which no result can show."""


@executes(p.TmaStore)
def _tma_store(group: WarpGroup, op: p.TmaStore) -> None:
    memory, touch = group.cluster.memory, group.touch(op, writes=False, asynchronous=True)
    tile = group.shared(touch, op.buffer, op.stage)
    region = memory.box(op.map, [group.get(each) for each in op.origin], op.buffer.extents)
    if region:  # no wait covers its end, so nothing may ever follow it
        group.touch_tensor(op, region, group.clock, None, asynchronous=True)

    def finish() -> Steps:
        yield Pause()
        if region:
            memory.write(region, _in_tensor_order(tile, op.map))
        group.stores[touch] = True

    group.stores[touch] = False
    group.start(op, finish())


@executes(p.TmaStoreWait)
def _tma_store_wait(group: WarpGroup, op: p.TmaStoreWait) -> Steps:
    yield Pause(lambda: all(group.stores.values()))
    for touch in group.stores:
        touch.done.append(group.now)
    group.stores.clear()


@executes(p.Mma)
def _mma(group: WarpGroup, op: p.Mma) -> None:
    touches: list[Touch] = []

    def operand(each: Value | p.View) -> torch.Tensor:
        if isinstance(each, Value):
            return group.tensor(each)
        touches.append(group.touch(op, writes=False, asynchronous=True))
        return group.view(touches[-1], each)

    a, b, start = operand(op.a), operand(op.b), group.values[op.accumulator] if op.accumulator else None
    if isinstance(start, Running) and start.op.tiled != op.tiled:
        raise fault(EARLY_READ, f"a dot adds to the unfinished result of {describe(start.op)}, of another shape")
    running = Running(op, lambda: product(a, b, getattr(start, "finished", start), op.tiled.atom.tf32), touches)
    group.values[op.result] = running
    group.dots.append(running)


@executes(p.MmaWait)
def _mma_wait(group: WarpGroup, op: p.MmaWait) -> None:
    while len(group.dots) > op.pending:
        running = group.dots.pop(0)
        running.finished = running.compute()
        del running.compute  # or each would keep all those before it alive
        for touch in running.touches:
            touch.done.append(group.now)
    for value in op.ready:
        if isinstance(held := group.values[value], Running) and held.finished is not None:
            group.values[value] = held.finished


def check_finished(group: WarpGroup) -> None:
    """Shared memory goes to another block when this one exits."""
    if ops := [
        *(dot.op for dot in group.dots),
        *(store.op for store in group.stores),
        *(touch.op for touch, _ in group.copies),
    ]:
        raise fault(UNFINISHED, f"nothing waits for {describe(ops[0])}")
