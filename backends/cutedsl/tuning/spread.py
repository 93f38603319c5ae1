"""Spreads each iteration of a grid with no dots over a cluster, if they are few and large."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilec.analysis.grid import Workload
from tilec.backends.traffic import handled
from tilec.ir import Load, Store
from tilec.schedule import GridSchedule

LEAST_BYTES, MANY_BYTES = 128 * 1024, 512 * 1024  # that an iteration moves
WARPS = 8  # of each block


def over_a_cluster(work: Workload, tiles: Mapping[str, int], options: GridSchedule) -> GridSchedule:
    """A loop would need the cluster's barrier, which takes about half a microsecond.

    It is best to fill half of the GPU, with a multiprocessor for each block. The next launch then starts on the rest.
    """
    moved = sum(
        handled(step, work, tiles) * step.op.tensor.dtype.itemsize
        for step in work.tile_steps
        if isinstance(step.op, (Load, Store))
    )
    room = work.variant.target.multiprocessors // work.items(tiles)
    if work.loops or moved < LEAST_BYTES or room < 4:
        return options
    cluster = 8 if room >= (8 if moved >= MANY_BYTES else 16) else 4
    return replace(options, warps=WARPS, cluster=cluster, blocks=1 if room >= 2 * cluster else None)
