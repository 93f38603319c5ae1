"""Spreads each iteration of a grid with no dots over a cluster, if they are few and large."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from tilec.analysis.grid import Workload, size_of
from tilec.ir import Load, Store
from tilec.schedule import GridSchedule

CLUSTERS = (8, 4)  # A pair gains no more than its barriers cost.
LEAST_BYTES = 128 * 1024  # that an iteration moves


def over_a_cluster(work: Workload, tiles: Mapping[str, int], options: GridSchedule) -> GridSchedule:
    """A cluster's barrier takes about half a microsecond, which is too long for a loop, or for few bytes."""
    moved = sum(
        prod(size_of(axis, tiles) for axis in step.shape) * step.op.tensor.dtype.itemsize
        for step in work.tile_steps
        if isinstance(step.op, (Load, Store))
    )
    room, warps = work.variant.target.multiprocessors // work.items(tiles), options.warps or 4
    blocks = next((size for size in CLUSTERS if size <= room and warps % size == 0), None)
    if work.loops or moved < LEAST_BYTES or not blocks:
        return options
    return replace(options, warps=warps // blocks, cluster=blocks)
