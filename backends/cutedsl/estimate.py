"""Predicts the cycles that a grid with dots takes under a schedule.

Work is counted for one iteration of the grid. A multiprocessor runs its iterations in rounds of the
resident ones, and a round lasts as long as its slowest resource: the tensor cores, the other arithmetic,
the path from the L2, memory, or one block's own chain of waits. The rates are an H100's.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd, prod

from tilec.backends.cutedsl.passes.allocate import ADDRESS_REGISTERS, register_limit, shared_budget, traded_registers
from tilec.backends.cutedsl.passes.orient import MACS_PER_CYCLE
from tilec.backends.cutedsl.passes.pad import pad
from tilec.backends.cutedsl.workload import Step, Workload, size_of
from tilec.ir import F32, Dot, Load, Map, Store, Value
from tilec.schedule import GridSchedule

F32_MACS_PER_CYCLE = 48
LANES = 128
MEMORY_BYTES_PER_CYCLE = 1750  # for the whole GPU
L2_BYTES_PER_CYCLE = 3200
SM_BYTES_PER_CYCLE = 44  # into one multiprocessor
LOAD_LATENCY = 1300
WAIT_CYCLES = 150  # from a dot's last instruction to the first use of its result
TURN_CYCLES = 20
LAUNCH_CYCLES = 3000
SPILL_FACTOR = 3


@dataclass(frozen=True)
class Footprint:
    """One iteration of the grid at given tile sizes and warps. The `loop_` figures are a part of the others."""

    tensor: float
    arithmetic: float
    loop_arithmetic: float
    turns: int  # of loops with dots
    waits: int
    loaded: float  # bytes
    shareable: float  # of them, the same for neighbours along the best axis
    neighbours: int  # along that axis
    unique: float  # bytes that the whole grid moves to or from memory
    sums: int  # bytes of the carried values
    stage: int  # bytes of shared memory for one slot
    fixed: int  # and for all else
    registers: int
    items: int


def footprint(work: Workload, tiles: Mapping[str, int], warps: int) -> Footprint:
    transposed = work.orientation.choose(lambda axis: size_of(axis, tiles), warps // 4)
    geometry = pad(work.axes, work.dots, transposed, warps, lambda axis: size_of(axis, tiles))
    counts = [work.count(each, tiles) for each in work.grid.ranges]
    dot_loops = {step.loops for step in work.steps if isinstance(step.op, Dot)}
    tensor = arithmetic = loop_arithmetic = loaded = unique = 0.0
    stage = fixed = waits = 0
    shareable = [0.0] * len(counts)

    def trips(step: Step) -> int:
        return prod(work.count(each, tiles) for each in step.loops)

    for step in work.steps:
        op, elements, times = step.op, prod(geometry.extents(step.shape)), trips(step)
        if isinstance(op, Dot):
            shape, depth = geometry.shapes[op.result], geometry.padded[op.a.shape[1]]
            repeats = warps // 4 / (shape.row_groups * shape.column_groups)
            # Narrow instructions wait for their operands, and re-reading operands costs power and so clock.
            slowdown = max(1 + 16 / shape.width, 0.5 + 32 / shape.width)
            rate = F32_MACS_PER_CYCLE if op.a.dtype == F32 else MACS_PER_CYCLE / slowdown
            tensor += times * elements * depth * repeats / rate
            waits += 0 if work.accumulates_only else times
            continue
        cycles = times * elements / LANES * (1 if isinstance(op, Map) else 3)
        if isinstance(op, (Load, Store)):
            moved = times * prod(size_of(axis, tiles) for axis in step.shape) * op.tensor.dtype.itemsize
            varies = [isinstance(op, Store) or op.result in values for values in work.varies_with]
            unique += moved * prod(count for count, own in zip(counts, varies, strict=True) if own)
            loaded += moved
            shareable = [total + moved * (not own) for total, own in zip(shareable, varies, strict=True)]
        if (
            isinstance(op, Load)
            and len(step.shape) == 2
            and (op.result in work.loaded_operands or step.loops in dot_loops)
        ):
            size, cycles = elements * op.tensor.dtype.itemsize, 0
            stage, fixed = (
                (stage + size, fixed) if step.loops and op.result in work.loaded_operands else (stage, fixed + size)
            )
        arithmetic += cycles
        loop_arithmetic += cycles if step.loops else 0

    def held(values: list[Value]) -> int:
        return sum(prod(geometry.extents(value.shape)) * value.dtype.itemsize for value in values)

    stores = [step for step in work.steps if isinstance(step.op, Store) and step.op.tensor.dtype.itemsize == 2]
    pieces = [(geometry.padded[step.shape[0]], geometry.padded[step.shape[-1]]) for step in stores]
    staging = max((2 * 2 * rows * gcd(columns, 64) for rows, columns in pieces), default=0)
    fresh = sorted(held([dot.result]) for dot in work.dots if not dot.accumulator)
    computed = sorted(held([value]) for value in work.computed_operands)
    sums = max(map(held, work.carried), default=0)
    largest = max(held([dot.result]) for dot in work.dots)
    live = sums + sum(fresh[-2:]) + sum(computed[-1:])
    turns = sum(prod(work.count(each, tiles) for each in loops) for loops in dot_loops)
    best = max(range(len(counts)), key=lambda axis: (shareable[axis], axis), default=None)
    return Footprint(
        tensor, arithmetic, loop_arithmetic, turns, waits, loaded,
        0 if best is None else shareable[best], 1 if best is None else counts[best], unique, sums, stage,
        fixed + staging, max(live, largest) // (warps * 32 * 4), prod(counts),
    )  # fmt: skip


def cycles(work: Workload, one: Footprint, options: GridSchedule) -> float | None:
    """None if the schedule plainly does not fit."""
    target = work.variant.target
    blocks, cluster, split = options.blocks or 1, options.cluster or 1, options.split or 1
    copies = 2 if options.pingpong else 1
    warps = (options.warps or 4) * copies
    room = shared_budget(target, blocks) - one.fixed * copies
    stages = min(room // max(one.stage, 1), options.stages or 8)
    registers = max(register_limit(warps + 1, blocks), traded_registers(warps, blocks, 32 if warps > 8 else 40))
    if stages < 2 or (cluster > 1 and not (one.shareable and one.neighbours > 1)):
        return None

    spare = -one.neighbours % cluster / one.neighbours
    items = round(one.items * split * (1 + spare))
    partial = one.sums * (split > 1)
    tensor, turns = one.tensor / split, one.turns / split
    arithmetic = one.arithmetic - one.loop_arithmetic * (1 - 1 / split)
    loaded, unique = one.loaded / split + partial, one.unique / items
    from_l2 = loaded - one.shareable / split * (1 - 1 / cluster)
    in_flight = (stages - work.accumulates_only * 0.5) * max(one.stage, 1)
    fill = 0 if options.persistent else LOAD_LATENCY
    alone = max(tensor + TURN_CYCLES * turns, loaded * LOAD_LATENCY / in_flight) + one.waits / split * WAIT_CYCLES
    alone += arithmetic * (2 if options.warps == 4 else 1.5) + fill + WAIT_CYCLES

    def round_of(active: int) -> float:
        each = -(-active // target.multiprocessors)
        limits = (alone, each * tensor, each * arithmetic, each * loaded / SM_BYTES_PER_CYCLE)
        shared = (active * from_l2 / L2_BYTES_PER_CYCLE, active * unique / MEMORY_BYTES_PER_CYCLE)
        return float(sum(limit**8 for limit in (max(limits), *shared)) ** (1 / 8))

    resident = target.multiprocessors * blocks * copies
    total = items // resident * round_of(resident) + (round_of(items % resident) if items % resident else 0)
    total += LOAD_LATENCY + (one.arithmetic - one.loop_arithmetic) * (blocks * copies > 1)
    if split > 1:
        total += LAUNCH_CYCLES + items * partial / L2_BYTES_PER_CYCLE
    return total * (SPILL_FACTOR if one.registers + ADDRESS_REGISTERS * 0.6 > registers else 1)
