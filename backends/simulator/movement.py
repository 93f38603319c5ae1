"""Tiles that a warp group's own threads move, between registers, shared memory and global memory."""

from __future__ import annotations

from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator.arithmetic import poisoned, shifted
from tilec.backends.simulator.faults import OUT_OF_BOUNDS, require
from tilec.backends.simulator.tensors import Region
from tilec.backends.simulator.warp_group import WarpGroup, executes
from tilec.ir import Value


def _reach(group: WarpGroup, op: p.LoadGlobal | p.StoreGlobal, value: Value) -> Region | None:
    memory, layout = group.cluster.memory, p.layout_of(value)
    region = memory.region(op.access, group.values, layout.extents)
    if region:
        aligned = op.aligned if isinstance(op, p.LoadGlobal) else None
        if op.vector > 1 and (aligned is None or group.get(aligned)):
            memory.check_vectors(region, op.access, layout, op.vector)
        alone = isinstance(op, p.StoreGlobal) or op.once or layout.holders == group.threads
        group.touch_tensor(op, region, group.clock, layout if alone else None)
    return region


@executes(p.LoadGlobal)
def _load_global(group: WarpGroup, op: p.LoadGlobal) -> None:
    tile = group.cluster.memory.read(_reach(group, op, op.result), poisoned(op.result))
    if overlap := op.overlap:
        shift = tuple(overlap.shift if dim == overlap.dim else 0 for dim in range(tile.dim()))
        into, out_of = shifted(tile.shape, tile.shape, shift)
        tile[into] = group.tensor(overlap.tile)[out_of]
    group.set(op.result, tile)


@executes(p.PrefetchGlobal)
def _prefetch_global(group: WarpGroup, op: p.PrefetchGlobal) -> None:
    """Only its addresses are checked."""
    group.cluster.memory.region(op.access, group.values, op.layout.extents)


@executes(p.StoreGlobal)
def _store_global(group: WarpGroup, op: p.StoreGlobal) -> None:
    tile = group.tensor(op.value)
    if region := _reach(group, op, op.value):
        group.cluster.memory.write(region, tile, op.atomic)


@executes(p.LoadShared)
def _load_shared(group: WarpGroup, op: p.LoadShared) -> None:
    source, tile = group.view(group.touch(op, writes=False), op.view), poisoned(op.result)
    into, out_of = shifted(tile.shape, source.shape, op.shift)
    tile[into] = source[out_of]
    group.set(op.result, tile)


@executes(p.StoreShared)
def _store_shared(group: WarpGroup, op: p.StoreShared) -> None:
    tile, target = group.tensor(op.value), group.view(group.touch(op, writes=True), op.view)
    part = tile[shifted(target.shape, tile.shape, op.shift)[1]]
    require(part.shape == target.shape, OUT_OF_BOUNDS, f"the tile does not cover {op.view.buffer.name}")
    target.copy_(part)


@executes(p.ClearShared)
def _clear_shared(group: WarpGroup, op: p.ClearShared) -> None:
    touch = group.touch(op, writes=False)  # what it keeps must have arrived
    group.view(touch, op.view)
    group.block.shared.log.touches.remove(touch)
    group.view(group.touch(op, writes=True), op.view).transpose(0, op.dim)[max(group.get(op.count), 0) :] = 0


@executes(p.CopyToGlobal)
def _copy_to_global(group: WarpGroup, op: p.CopyToGlobal) -> None:
    memory, tile = group.cluster.memory, group.view(group.touch(op, writes=False), op.view)
    if region := memory.region(op.access, group.values, tile.shape, op.shift):
        group.touch_tensor(op, region, group.clock, None)
        memory.write(region, tile)
