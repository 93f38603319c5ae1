"""Tiles that a team's own threads move, between registers, shared memory and global memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator.arithmetic import poisoned
from tilec.backends.simulator.faults import OUT_OF_BOUNDS, require
from tilec.backends.simulator.team import Team, executes
from tilec.backends.simulator.tensors import Region
from tilec.ir import Value


def _reach(team: Team, op: p.Read | p.Write, value: Value) -> Region | None:
    memory, layout, writes = team.cluster.memory, p.layout_of(value), isinstance(op, p.Write)
    region = memory.region(op.access, team.values, layout.extents)
    if region:
        aligned = op.aligned if isinstance(op, p.Read) else None
        if op.vector > 1 and (aligned is None or team.get(aligned)):
            memory.check_vectors(region, op.access, layout, op.vector)
        alone = writes or layout.holders == team.threads
        memory.record(region, team.block, team.touch(op, writes=writes), team.clock, layout if alone else None)
    return region


@executes(p.Read)
def _read(team: Team, op: p.Read) -> None:
    team.set(op.result, team.cluster.memory.read(_reach(team, op, op.result), poisoned(op.result)))


@executes(p.Write)
def _write(team: Team, op: p.Write) -> None:
    tile = team.tensor(op.value)
    if region := _reach(team, op, op.value):
        team.cluster.memory.write(region, tile)


def shifted(target: Sequence[int], source: Sequence[int], shift: Sequence[int]) -> tuple[Any, Any]:
    """Keys into both, for `target[i] = source[i + shift]` wherever both exist."""
    moves = shift or [0] * len(target)
    limits = [(max(0, -s), max(0, -s, min(n, m - s)), s) for n, m, s in zip(target, source, moves, strict=True)]
    return tuple(slice(low, high) for low, high, _ in limits), tuple(
        slice(low + s, high + s) for low, high, s in limits
    )


@executes(p.ReadShared)
def _read_shared(team: Team, op: p.ReadShared) -> None:
    source, tile = team.view(team.touch(op, writes=False), op.view), poisoned(op.result)
    into, out_of = shifted(tile.shape, source.shape, op.shift)
    tile[into] = source[out_of]
    team.set(op.result, tile)


@executes(p.WriteShared)
def _write_shared(team: Team, op: p.WriteShared) -> None:
    tile, target = team.tensor(op.value), team.view(team.touch(op, writes=True), op.view)
    part = tile[shifted(target.shape, tile.shape, op.shift)[1]]
    require(part.shape == target.shape, OUT_OF_BOUNDS, f"the tile does not cover {op.view.buffer.name}")
    target.copy_(part)


@executes(p.ClearShared)
def _clear_shared(team: Team, op: p.ClearShared) -> None:
    touch = team.touch(op, writes=False)  # what it keeps must have arrived
    team.view(touch, op.view)
    team.block.shared.log.touches.remove(touch)
    team.view(team.touch(op, writes=True), op.view).transpose(0, op.dim)[max(team.get(op.count), 0) :] = 0


@executes(p.CopyOut)
def _copy_out(team: Team, op: p.CopyOut) -> None:
    memory, tile = team.cluster.memory, team.view(team.touch(op, writes=False), op.view)
    if region := memory.region(op.access, team.values, tile.shape, op.shift):
        memory.record(region, team.block, team.touch(op, writes=True), team.clock, None)
        memory.write(region, tile)
