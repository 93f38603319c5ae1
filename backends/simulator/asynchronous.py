"""Rings and their barriers, the copy engine, and Hopper's tensor cores."""

from __future__ import annotations

from dataclasses import replace

import torch

from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator.arithmetic import product
from tilec.backends.simulator.faults import BARRIER, EARLY_READ, ILLEGAL, UNFINISHED, describe, fault, require
from tilec.backends.simulator.onchip import POISON, Touch
from tilec.backends.simulator.ordering import Barrier, Clock, Phase, Slot
from tilec.backends.simulator.team import Pause, Running, Steps, Team, ThreadBlock, executes
from tilec.ir import Op, Value


@executes(p.Advance)
def _advance(team: Team, op: p.Advance) -> None:
    lap, number = divmod(team.advances[op.ring], team.cluster.plan.memory.slots[op.ring])
    team.advances[op.ring] += 1
    for value, result in zip(op.results, (Slot(number), Phase(lap & 1)), strict=True):
        result.lap, team.values[value] = lap, result


def barrier_of(team: Team, ring: p.Ring | None, side: str, slot: Value, block: ThreadBlock | None = None) -> Barrier:
    barrier = (block or team.block).barriers.get((ring, side, team.get(slot)))  # type: ignore[arg-type]
    if barrier is None:
        raise fault(BARRIER, f"{ring.name if ring else 'the buffer'} has no barrier for slot {team.get(slot)}")
    return barrier


@executes(p.Wait)
def _wait(team: Team, op: p.Wait) -> Steps:
    barrier, phase = barrier_of(team, op.ring, op.side, op.slot), team.get(op.phase)
    wanted = getattr(phase, "lap", phase) + (op.side == "full")
    early = f"{barrier.name} may be two phases short, which its one bit cannot tell from none"
    yield Pause(lambda: barrier.passes(~wanted & 1), lambda: f"waits on {barrier.name} ({barrier.state()})")
    require(barrier.known_to_reach(wanted - 1, team.clock), BARRIER, early)
    require(barrier.phases == wanted, BARRIER, f"{barrier.name} has run on past the phase that is waited for")
    team.clock.learn(barrier.published.items())


def arrive_in(team: Team, op: Op, block: ThreadBlock, ring: p.Ring, side: str, slot: Value, expect: int = 0) -> None:
    barrier, warps = barrier_of(team, ring, side, slot, block), team.role.warps
    if block is not team.block:
        block.incoming[barrier] = barrier.ending, op
    barrier.arrive(warps, team.clock, team.now, warps * expect)


@executes(p.Arrive)
def _arrive(team: Team, op: p.Arrive) -> Steps:
    for block in team.cluster.blocks if op.everywhere else [team.block]:
        yield Pause()
        arrive_in(team, op, block, op.ring, op.side, op.slot, op.bytes)


@executes(p.Sync)
def _sync(team: Team, op: p.Sync) -> None:
    team.clock.learn([team.now])


@executes(p.Pin)
def _pin(team: Team, op: p.Pin) -> None:
    """It matters only to ptxas."""


@executes(p.Fence)
def _fence(team: Team, op: p.Fence) -> None:
    for touch in team.unfenced:
        touch.fenced = team.now
    team.unfenced.clear()


def _in_tensor_order(tile: torch.Tensor, copier: p.TensorMap) -> torch.Tensor:
    return tile.T if copier.dims[0] < copier.dims[1] else tile


def start_read(
    team: Team, op: p.BulkRead, rows: range, targets: list[tuple[ThreadBlock, Barrier]], moves: bool = True
) -> None:
    """Fills `rows` of the slot in each target's block, or only poisons them, and counts the bytes on its barrier."""
    require(team.role.warps == 1, ILLEGAL, "every warp of the role would start this copy")
    memory, clock, (column, row, *others) = team.cluster.memory, Clock(team.clock), map(team.get, op.origin)
    region = None
    if moves:
        region = memory.box(op.map, (column, row + rows.start, *others), (len(rows), op.buffer.extents[1]))
    if region:
        memory.record(region, team.block, team.touch(op, writes=False, asynchronous=True), clock, None)

    def land(touch: Touch, part: torch.Tensor, barrier: Barrier) -> Steps:
        yield Pause()
        if moves:
            memory.read(region, _in_tensor_order(part, op.map))
        touch.done.append(barrier.ending)
        barrier.land(part.numel() * part.itemsize, clock)

    # Whoever moves the last rows also poisons the skipped ones.
    height = op.buffer.extents[0]
    spoiled = range(rows.start, height if rows.stop + op.skipped == height else rows.stop)
    for block, barrier in targets:
        touch = team.touch(op, writes=True, asynchronous=True)
        tile = team.shared(touch, op.buffer, op.slot, block, spoiled)
        tile[spoiled.start : spoiled.stop].view(torch.uint8).fill_(POISON)
        team.start(op, land(touch, tile[rows.start : rows.stop], barrier))


@executes(p.BulkRead)
def _bulk_read(team: Team, op: p.BulkRead) -> None:
    blocks = team.cluster.blocks if op.rank else [team.block]
    height, rank = op.buffer.extents[0] - op.skipped, team.get(op.rank) if op.rank else 0
    targets = [(block, barrier_of(team, op.buffer.ring, "full", op.slot, block)) for block in blocks]
    step, moved = height // len(blocks), height
    if (strips := op.strips) and team.get(strips.real) <= strips.most:
        op, step = replace(op, map=strips.map), strips.map.rows
        moved = -(-team.get(strips.real) // step) * step
        start_read(team, op, range(moved, height), [targets[rank]], moves=False)
    for first in range(rank * step, moved, len(blocks) * step):
        start_read(team, op, range(first, first + step), targets)


@executes(p.BulkWrite)
def _bulk_write(team: Team, op: p.BulkWrite) -> None:
    memory, touch = team.cluster.memory, team.touch(op, writes=False, asynchronous=True)
    tile = team.shared(touch, op.buffer, op.slot)
    region = memory.box(op.map, [team.get(each) for each in op.origin], op.buffer.extents)
    if region:  # no wait covers its end, so nothing may ever follow it
        memory.record(region, team.block, team.touch(op, writes=True, asynchronous=True), team.clock, None)

    def drain() -> Steps:
        yield Pause()
        if region:
            memory.write(region, _in_tensor_order(tile, op.map))
        team.stores[touch] = True

    team.stores[touch] = False
    team.start(op, drain())


@executes(p.BulkWait)
def _bulk_wait(team: Team, op: p.BulkWait) -> Steps:
    yield Pause(lambda: all(team.stores.values()))
    for touch in team.stores:
        touch.done.append(team.now)
    team.stores.clear()


@executes(p.Mma)
def _mma(team: Team, op: p.Mma) -> None:
    touches: list[Touch] = []

    def operand(each: Value | p.View) -> torch.Tensor:
        if isinstance(each, Value):
            return team.tensor(each)
        touches.append(team.touch(op, writes=False, asynchronous=True))
        return team.view(touches[-1], each)

    a, b, start = operand(op.a), operand(op.b), team.values[op.accumulator] if op.accumulator else None
    if isinstance(start, Running) and (start.op.shape, start.op.transposed) != (op.shape, op.transposed):
        raise fault(EARLY_READ, f"a dot adds to the unfinished result of {describe(start.op)}, of another shape")
    running = Running(op, lambda: product(a, b, getattr(start, "finished", start)), touches)
    team.values[op.result] = running
    team.dots.append(running)


@executes(p.MmaWait)
def _mma_wait(team: Team, op: p.MmaWait) -> None:
    while len(team.dots) > op.pending:
        running = team.dots.pop(0)
        running.finished = running.compute()
        del running.compute  # or each would keep all those before it alive
        for touch in running.touches:
            touch.done.append(team.now)
    for value in op.ready:
        if isinstance(held := team.values[value], Running) and held.finished is not None:
            team.values[value] = held.finished


def check_finished(team: Team) -> None:
    """Shared memory goes to another block when this one exits."""
    if ops := [*(dot.op for dot in team.dots), *(store.op for store in team.stores)]:
        raise fault(UNFINISHED, f"nothing waits for {describe(ops[0])}")
