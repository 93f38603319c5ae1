"""Ranks the schedules of a grid with dots on Blackwell.

Nothing here was measured. The tensor cores' rate and the memory's are NVIDIA's figures for a B200 at about
1.9 GHz, and the latencies are Hopper's. The paths from the L2 are taken to be wide enough for the tile that
CUTLASS's examples use, 256 x 256 on a pair.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from math import prod

from tilec.backends.cutedsl.plan.layout import WARP
from tilec.backends.cutedsl.plan.memory import TMEM_LANES
from tilec.backends.cutedsl.plan.registers import ADDRESS_REGISTERS, reallocated_registers
from tilec.backends.cutedsl.plan.structure import shared_budget, tmem_budget
from tilec.backends.cutedsl.tuning.model import (
    SPILL_FACTOR,
    Footprint,
    footprint,
    sharing,
)
from tilec.backends.cutedsl.tuning.rates import RATES
from tilec.backends.cutedsl.tuning.workload import DotWorkload
from tilec.ir import Dot
from tilec.schedule import GridSchedule

MEMORY_BYTES_PER_CYCLE = 4200  # 8 TB/s
SM_BYTES_PER_CYCLE = 80
L2_BYTES_PER_CYCLE = 12000
SPLITS = (1, 2, 4, 8)
ACCUMULATOR_COPIES = 1.25  # a dot's result is loaded while what it started from may still be in registers


def timed_options(
    work: DotWorkload, tiles: Mapping[str, int], pinned: GridSchedule
) -> Iterator[tuple[float, GridSchedule]]:
    """The options that may fit these tiles, each with its cycles."""
    multiprocessors, blocks = work.variant.target.multiprocessors, pinned.blocks or 1
    for warps in [pinned.warps] if pinned.warps else (4, 8):
        if warps % 4:
            continue
        one, dots = footprint(work, tiles, GridSchedule(warps)), _Dots(work, tiles, warps)
        if dots.columns > tmem_budget(work.architecture, blocks):
            continue
        few = work.useful_splits(tiles, SPLITS)
        for cluster, split in itertools.product(
            [pinned.cluster] if pinned.cluster else (1, 2), [pinned.split] if pinned.split else few
        ):
            loops = work.accumulates_only and one.items * split > multiprocessors * blocks
            persistent = loops if pinned.persistent is None else pinned.persistent
            options = GridSchedule(warps, pinned.stages, blocks, persistent, cluster=cluster, split=split)
            if (time := _cycles(work, one, dots, options)) is not None:
                yield time, options


class _Dots:
    """One iteration's dots: their cycles on one multiprocessor and on a pair, and what they hold."""

    def __init__(self, work: DotWorkload, tiles: Mapping[str, int], warps: int) -> None:
        geometry, bandwidth = work.geometry(tiles, warps, work.architecture), work.architecture.shared_bytes_per_cycle
        self.alone = self.paired = 0.0
        self.pairs = self.in_subtiles = work.accumulates_only
        columns, seconds = [], {}
        for step in work.tile_steps:
            if isinstance(dot := step.op, Dot):
                shape, depth = geometry.mmas[dot.result], geometry.padded[dot.a.shape[1]] * dot.a.dtype.itemsize
                iterations = prod(work.count(each, tiles) for each in step.loops)
                count = iterations * shape.rows // shape.height * shape.columns // shape.width * depth
                least = (
                    TMEM_LANES * shape.width / dot.a.dtype.itemsize / shape.atom.macs_per_cycle
                )  # half the height takes as long
                self.alone += count * max(least, (shape.height + shape.width) / bandwidth)
                self.paired += count * max(least, (shape.height + shape.width / 2) / bandwidth)
                self.pairs &= shape.height == TMEM_LANES and shape.width == shape.columns
                self.in_subtiles &= shape.column_groups == 1 and not shape.swapped
                columns.append(shape.rows // shape.height * shape.columns)
                seconds[geometry.operands(dot)[1]] = depth * shape.columns, iterations
        self.columns = sum(columns) if work.accumulates_only else max(columns)
        self.second_stage = sum(size for size, _ in seconds.values())
        self.second_loaded = sum(size * iterations for size, iterations in seconds.values())


def _cycles(work: DotWorkload, one: Footprint, dots: _Dots, options: GridSchedule) -> float | None:
    target, warps = work.variant.target, options.warps or 4
    blocks, cluster, split = options.blocks or 1, options.cluster_size, options.split or 1
    if not (shares := sharing(one, options.cluster)):
        return None
    paired = dots.pairs and cluster > 1 and split == 1 and shares.shared == dots.second_loaded
    stage = max(one.stage - paired * dots.second_stage // 2, 1)
    budget = shared_budget(work.architecture, work.variant, blocks)
    # Computed operands mostly lie in TMEM or share their bytes, so `fixed` may be far too much.
    stages = min(max(budget - one.fixed, budget // 2) // stage, options.stages or 8)
    if stages < 2:
        return None

    items = round(one.items * split * shares.blocks)
    partial = one.accumulators * (split > 1)
    loaded = (one.loaded - paired * shares.shared / 2) / split + partial
    from_l2 = (one.loaded - shares.saved) / split + partial
    streaming = loaded * max(1 / SM_BYTES_PER_CYCLE, RATES.load_latency / ((stages - 1) * stage) if one.stage else 0)
    tensor = (dots.paired if paired else dots.alone) / split
    arithmetic = one.arithmetic * (2 if warps == 4 or work.accumulates_only else 1.5)
    # `feed_mma` keeps the sums of these loops in TMEM, and their dots run under the arithmetic.
    is_fed = not work.accumulates_only and (work.sums_products or work.delays_a_dot)
    if is_fed:
        alone = max(tensor, arithmetic + RATES.wait_cycles * one.waits, streaming)
    elif not work.accumulates_only:
        alone = max(tensor + arithmetic + 2 * RATES.wait_cycles * one.waits, streaming)
    elif options.persistent and 2 * dots.columns <= tmem_budget(work.architecture, blocks):
        alone = max(tensor, streaming, arithmetic)
    else:
        alone = max(tensor, streaming) + arithmetic
    alone += (RATES.iteration_cycles * one.iterations + RATES.load_latency * one.stalls) / split + (
        0 if options.persistent else RATES.load_latency
    )

    def round_of(active: int) -> float:
        shared = (active * from_l2 / L2_BYTES_PER_CYCLE, active * one.unique / items / MEMORY_BYTES_PER_CYCLE)
        return float(sum(limit**8 for limit in (alone, *shared)) ** (1 / 8)) if active else 0

    whole, rest = divmod(items, target.multiprocessors)
    total = whole * round_of(target.multiprocessors) + round_of(rest) + RATES.load_latency + arithmetic
    total += (RATES.launch_cycles + items * partial / L2_BYTES_PER_CYCLE) * (split > 1)
    registers = one.registers * (1 if work.accumulates_only else ACCUMULATOR_COPIES)
    if is_fed:
        registers = one.registers - one.accumulators / (warps * WARP * 4)
    elif dots.in_subtiles:
        registers = 0
    return total * (
        SPILL_FACTOR if registers + ADDRESS_REGISTERS > reallocated_registers(work.architecture, options, 40) else 1
    )
