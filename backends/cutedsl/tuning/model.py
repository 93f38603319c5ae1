"""Predicts the cycles that a grid with dots takes under a schedule.

Work is counted for one iteration of the grid. A multiprocessor runs its iterations in rounds of the
resident ones, and a round lasts about as long as its slowest resource: the tensor cores, shared memory,
the other arithmetic, the path from the L2, memory, or one block's own chain of waits.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import prod

from tilec.analysis.grid import Step, free_tiling, size_of
from tilec.backends.cutedsl.plan import TiledMma
from tilec.backends.cutedsl.plan.clusters import SWIZZLE_ROWS, usable_multiprocessors
from tilec.backends.cutedsl.plan.crowding import CROWDED_ELEMENTS
from tilec.backends.cutedsl.plan.geometry import SWIZZLE_BYTES, Geometry
from tilec.backends.cutedsl.plan.lookahead import LOOKAHEAD_WARPS
from tilec.backends.cutedsl.plan.registers import ADDRESS_REGISTERS, most_registers, parks_operands, widest_instruction
from tilec.backends.cutedsl.plan.structure import shared_budget
from tilec.backends.cutedsl.tuning.rates import RATES, Rates
from tilec.backends.cutedsl.tuning.workload import DotWorkload
from tilec.ir import Dot, Load, Map, Reduce, Store, Value
from tilec.ir.walk import results
from tilec.schedule import GridSchedule
from tilec.variant import ALIGNMENT, WORD

LANES = 128
LONG_STREAM = 12 * 2**20  # bytes, over which neighbouring blocks drift so far apart that they miss the L2
REDUCTION, REDUCTION_ACROSS_WARPS = 3, 12  # instructions for an element
SPILL_FACTOR = 3
LIVE_OPERANDS = 4  # a longer chain of computed operands reuses their memory
STAGING_BYTES = 8192
SPARE_REGISTERS = 24
SEARCH_REGISTERS = 16  # for the two loops by which a ragged grid finds its tiles


@dataclass
class Footprint:
    """One iteration of the grid at given tile sizes and warps. The `loop_` figures are a part of the others."""

    items: int
    runs_on: bool  # no iteration of a loop waits for its own dots
    tensor: float = 0  # cycles
    arithmetic: float = 0
    loop_arithmetic: float = 0
    iterations: float = 0  # of loops with dots
    waits: float = 0
    promotions: float = 0
    barriers: float = 0  # in loops
    stalls: float = 0  # on loads that no pipeline brings ahead
    copies: float = 0  # `cp.async` instructions of each of the loader's warps
    shared: float = 0  # bytes that the tensor cores and threads move in shared memory
    # Each instruction of a dot reads its first operand again: the dot, and the bytes if each were one column wide.
    reread: list[tuple[TiledMma, float]] = field(default_factory=list)
    loaded: float = 0  # bytes, with stores
    requested: float = 0  # the same, if each row that TMA moves filled a line
    # For each axis of the grid: its tiles, and the rows and bytes of each TMA load that is the same for all of them.
    axes: list[tuple[int, list[tuple[int, float]]]] = field(default_factory=list)
    unique: float = 0  # bytes that the whole grid moves to or from memory
    runs: float = 0  # of consecutive bytes, in them
    accumulators: int = 0  # bytes of the carried values
    stage: int = 0  # bytes of shared memory for one stage
    fixed: int = 0  # bytes for all else
    registers: int = 0
    product_registers: int = 0  # more of them, with which a loop could start each product before it adds the last
    ahead: Footprint | None = None  # the lookahead role's share, which the other figures leave out


@dataclass(frozen=True)
class Sharing:
    """What a cluster does to one iteration of the grid."""

    blocks: float = 1  # that run for it, with the spare ones
    shared: float = 0  # bytes of its loads that are multicast
    saved: float = 0  # of those, what other blocks bring


def sharing(one: Footprint, cluster: int | tuple[int, int] | None) -> Sharing | None:
    """As `plan/clusters.py` lays the cluster out. None if there is nothing to share along one of its axes."""

    def along(axis: tuple[int, list[tuple[int, float]]], blocks: int) -> Sharing:
        count, loads = axis
        shared = sum(size for rows, size in loads if rows % (SWIZZLE_ROWS * blocks) == 0)
        return Sharing(1 + -count % blocks / count, shared, shared * (1 - 1 / blocks))

    if not cluster or cluster == 1:
        return Sharing()
    if isinstance(cluster, tuple):
        parts = [along(axis, blocks) for axis, blocks in zip(one.axes[-2:], cluster, strict=False) if blocks > 1]
    else:
        parts = sorted((along(axis, cluster) for axis in one.axes), key=lambda each: each.shared)[-1:]
    if not all(each.shared for each in parts):
        return None
    return Sharing(prod(each.blocks for each in parts), sum(e.shared for e in parts), sum(e.saved for e in parts))


def footprint(work: DotWorkload, tiles: Mapping[str, int], options: GridSchedule) -> Footprint:
    """It depends only on the options `warps` and `lookahead`."""
    warps = options.warps or 4
    geometry = work.geometry(tiles, warps, work.hopper, bool(options.lookahead))
    if not (options.lookahead and work.stateless):
        return _Counter(work, tiles, geometry, warps, work.tile_steps).one
    made = (step for step in work.tile_steps if not isinstance(step.op, Load))
    ahead = [step for step in made if work.lookahead_values.intersection(results(step.op))]
    one = _Counter(work, tiles, geometry, warps, [step for step in work.tile_steps if step not in ahead]).one
    one.ahead = _Counter(work, tiles, geometry, LOOKAHEAD_WARPS, ahead).one
    one.fixed += one.ahead.fixed
    return one


class _Counter:
    def __init__(
        self, work: DotWorkload, tiles: Mapping[str, int], geometry: Geometry, warps: int, steps: list[Step]
    ) -> None:
        self.work, self.tiles, self.geometry, self.warps = work, tiles, geometry, warps
        dots = [step.op for step in steps if isinstance(step.op, Dot)]
        is_crowded = len(dots) < len(work.dots)
        self.counts = [work.count(each, tiles) for each in work.grid.ranges]
        self.stages: dict[object, int] = {}  # of each loop: consecutive ones share their stages
        self.fresh: dict[object, list[int]] = {}  # of each loop: the bytes of products that continue no sum
        self.scratch: list[int] = []  # bytes of each computed operand in shared memory
        self.passing = 0  # bytes of registers that loads go through
        self.dot_loops = {step.loops for step in work.tile_steps if isinstance(step.op, Dot)}
        # Warpgroups that get no share of any dot hold the same tiles as the others, and repeat their arithmetic.
        self.copies = min(map(self.repeats, dots))
        promotes = any(work.hopper.atom_for(dot).promotes for dot in work.dots)
        one = self.one = Footprint(prod(self.counts), work.accumulates_only and not promotes)
        one.axes = [(max(count, 1), []) for count in self.counts]
        for step in steps:
            self.count(step, work.repeats(step.loops, tiles))

        one.fixed += sum(sorted(self.scratch)[-LIVE_OPERANDS:])
        one.stage = max(self.stages.values(), default=0)
        one.iterations = sum(work.repeats(loops, tiles) for loops in self.dot_loops)
        one.accumulators = max((sum(map(self.size, values)) for values in work.carried_tiles), default=0)
        fresh = max((sum(sorted(sizes)[-2:]) for sizes in self.fresh.values()), default=0)
        # In a loop of products, the next operand is computed while a dot reads the last.
        operands = max(map(self.size, work.computed_operands), default=0) * (2 if work.sums_products else 1)
        # Beside a lookahead role registers are few, and `make_room` frees an operand before a second product starts.
        live = one.accumulators + (max(fresh, operands) if is_crowded else fresh + operands) + self.passing
        one.registers = max(live, *(self.size(dot.result) for dot in dots)) * self.copies // (warps * 32 * 4)
        if promotes and len(dots) == 1 and not work.computed_operands:
            one.product_registers = fresh * self.copies // (warps * 32 * 4)

    def repeats(self, dot: Dot) -> int:
        shape = self.geometry.mmas[dot.result]
        return self.warps // shape.atom.group_warps // (shape.row_groups * shape.column_groups)

    def size(self, value: Value) -> int:
        return prod(self.geometry.extents(value.shape)) * value.dtype.itemsize

    def count(self, step: Step, times: float) -> None:
        op, one = step.op, self.one
        if isinstance(op, Dot):
            continues = op.accumulator and not self.work.hopper.atom_for(op).promotes
            self.fresh.setdefault(step.loops, []).append(0 if continues else self.size(op.result))
            self.dot(op, times, bool(step.loops))
            if continues or not op.accumulator:
                return None
        if isinstance(op, (Load, Store)) and self.access(op, step, times):
            return None
        if isinstance(op, Reduce) and not step.loops and self.work.sums_products:
            # An epilogue that reduces its accumulator keeps it for several passes, and needs room for what it derives.
            self.passing = max(self.passing, self.size(op.operand) // 2)
        elements = times * self.copies * prod(self.geometry.extents(step.shape))
        cycles = elements / LANES * self.instructions(step)
        one.arithmetic += cycles
        one.loop_arithmetic += cycles if step.loops else 0
        return None

    def instructions(self, step: Step) -> int:
        """For each element. A dot's rows lie across the warps, and an epilogue has nothing to hide their exchange."""
        if isinstance(op := step.op, (Map, Dot)):
            return step.instructions if step.loops else 1  # the rate of epilogues allows for an activation
        if isinstance(op, Reduce) and not step.loops and self.work.sums_products:
            dots = (dot for dot in self.work.dots if dot.result.shape == op.operand.shape)
            if any(self.geometry.mmas[dot.result].dims[0] == op.dim for dot in dots):
                return REDUCTION_ACROSS_WARPS
        return REDUCTION

    def dot(self, dot: Dot, times: float, in_loop: bool) -> None:
        one, shape, depth = self.one, self.geometry.mmas[dot.result], self.geometry.padded[dot.a.shape[1]]
        macs, itemsize = times * shape.rows * shape.columns * depth * self.repeats(dot), dot.a.dtype.itemsize
        if shape.atom.issuer == "every thread":  # each thread reads its own rows and columns
            rows, columns = shape.accumulator().select(shape.dims).fragment
            one.tensor += (
                macs / shape.atom.macs_per_cycle * (1 + 2 * (rows + columns) / (rows * columns) + 1 / self.warps)
            )
            self.passing = max(self.passing, (4 * rows + 40) * self.warps * 32 * 4)
        else:
            one.tensor += macs / shape.atom.macs_per_cycle
        one.promotions += times * shape.atom.promotes
        one.waits += 0 if self.one.runs_on else times
        first, second = self.geometry.operands(dot)
        in_registers = self.work.is_computed(first) and "registers" in shape.atom.a_spaces and shape.column_groups == 1
        if (dot.result, first) in self.work.invariant_operands and parks_operands(shape.atom, self.warps):
            in_registers = False
        one.shared += macs * itemsize / shape.height
        if not in_registers:
            one.reread.append((shape, macs * itemsize))
        for operand in (second,) if in_registers else (first, second):
            if self.work.is_computed(operand):
                self.scratch.append(self.size(operand))
                if (dot.result, operand) not in self.work.invariant_operands:
                    one.shared += times * self.size(operand)
                    one.barriers += times * in_loop

    def is_cut_short(self, step: Step) -> bool:
        """Whether a tile is padded along an axis that has several, so that only threads can store it."""
        sizes = {axis: size_of(axis, self.tiles) for axis in step.shape}
        cut = [axis for axis, size in sizes.items() if (name := free_tiling(axis)) and size < self.work.longest(name)]
        return any(sizes[axis] < self.geometry.padded[axis] for axis in cut)

    def access(self, op: Load | Store, step: Step, times: float) -> bool:
        """Whether a producer does all of it."""
        one, itemsize = self.one, op.tensor.dtype.itemsize
        moved = prod(size_of(axis, self.tiles) for axis in step.shape) * itemsize
        along = self.work.contiguous_axis(op) or step.shape[-1]
        varies = [isinstance(op, Store) or op.result in values for values in self.work.varies_with]
        loops = [each for each in step.loops if isinstance(op, Store) or op.result in self.work.varies_in[each]]
        owners = prod(count for count, own in zip(self.counts, varies, strict=True) if own)
        distinct = moved * owners * self.work.repeats(loops, self.tiles)
        real = distinct * self.work.real_share(step.shape, self.tiles)
        read_once = min(1, self.work.bytes_of(op.tensor) / real) if real else 0  # the L2 serves the rest
        one.unique += real * read_once
        one.runs += distinct * read_once / (size_of(along, self.tiles) * itemsize)
        one.loaded += times * moved
        columns = {dot.result.shape[self.geometry.mmas[dot.result].dims[1]] for dot in self.work.dots}
        if isinstance(op, Load) and not step.loops and self.work.accumulates_only:
            # An epilogue holds a vector beside the accumulators, and each thread a quarter of one along the columns.
            if len(step.shape) == 1 and along in columns:
                self.passing += self.size(op.result) // 4 * self.warps * 32
        if len(step.shape) != 2:
            return False
        size = prod(self.geometry.extents(step.shape)) * itemsize
        if isinstance(op, Store):
            one.fixed += STAGING_BYTES * (itemsize == 2)
            one.shared += 2 * times * size
            one.barriers += times * bool(step.loops)
            one.stalls += times * (bool(step.loops) and self.is_cut_short(step))
            return False
        if op.result not in self.work.loaded_operands and step.loops not in self.dot_loops:
            if self.work.accumulates_only:  # an epilogue holds two subtiles of it beside the accumulators
                elements = min(size // itemsize, 2 * CROWDED_ELEMENTS * self.warps * 32)
                # Along an accumulator's rows, each element takes a load of its own, with a register and an address.
                self.passing = max(self.passing, elements * (itemsize if along in columns else 2 * WORD))
            return False
        storage = self.work.variant.storage_of(op.tensor)
        gathers = any(isinstance(index, Value) and index.shape for index in op.indices)
        by_tma = storage.aligned and not storage.broadcast and not gathers
        by_cp_async = storage.alignment >= WORD and bool(step.loops)
        if not self.work.contiguous_axis(op) or not (by_tma or by_cp_async):
            one.fixed, one.stalls, one.barriers = one.fixed + size, one.stalls + times, one.barriers + times
            self.passing = max(self.passing, 2 * 4 * size // itemsize)
            return False
        if not by_tma:
            one.copies += times * size / (ALIGNMENT if storage.aligned else 2 * WORD) / LANES
        rows = size // itemsize // self.geometry.padded[along]
        for (_, loads), own in zip(one.axes, varies, strict=True):
            loads += [(rows, times * moved)] * (by_tma and not own)
        panel = self.geometry.panel(op.tensor.dtype, (along, along)) or 1
        one.requested += times * moved * SWIZZLE_BYTES / (panel * itemsize)
        one.shared += times * size * (op.result not in self.work.loaded_operands)
        if step.loops and (op.result in self.work.loaded_operands or self.work.sums_products):
            self.stages[step.loops] = self.stages.get(step.loops, 0) + size
        else:
            one.fixed += size
        return True


def cycles(work: DotWorkload, one: Footprint, options: GridSchedule, rates: Rates = RATES) -> float | None:
    """None if the schedule plainly does not fit."""
    blocks, cluster, split = options.blocks or 1, options.cluster_size, options.split or 1
    multiprocessors = usable_multiprocessors(work.variant.target, cluster)
    copies, groups = 2 if options.pingpong else 1, (options.warps or 4) // 4
    room = shared_budget(work.architecture, work.variant, blocks) - one.fixed * copies
    stages = min(room // max(one.stage, 1), options.stages or 8)
    if stages < (options.stages or 2 + bool(one.ahead)):
        return None
    if not (shares := sharing(one, options.cluster)):
        return None
    if options.pingpong and not (one.stage and one.runs_on):
        return None

    items = round(one.items * split * shares.blocks)
    partial = one.accumulators * (split > 1)
    tensor = one.tensor / split
    reread = sum(
        size / replace(shape, widest=widest_instruction(work.architecture, options)).width for shape, size in one.reread
    )
    shared = (one.shared + reread + one.loaded * rates.fill_share) / split / rates.shared_bytes_per_cycle
    inner = one.loop_arithmetic / split * rates.arithmetic_cycles
    if work.delays_a_dot and not work.sums_products:
        inner = _overlapped_arithmetic(one, groups, groups * blocks, rates) / split
    outer = (one.arithmetic - one.loop_arithmetic) * rates.epilogue_cycles
    from_l2 = (one.loaded - shares.saved) / split
    unique = (one.unique + one.runs * rates.row_bytes) / items
    ingest = max(one.loaded / rates.sm_bytes_per_cycle, one.requested / rates.requested_bytes_per_cycle) / split
    fed = _soft_maximum((tensor, shared), rates.feeding_norm) if work.sums_products else max(tensor, shared)
    overlaps = 0 < one.product_registers <= spare_registers(work, one, options) - ADDRESS_REGISTERS
    promoting = one.promotions * rates.promotion_cycles * (rates.overlapped_share if overlaps else 1)
    dots = fed + (one.iterations * rates.iteration_cycles + promoting) / split
    dots *= 1 + rates.narrow_panels * (one.requested > one.loaded)
    latency = rates.load_latency + rates.lockstep_cycles * (cluster > 1)
    streaming = (one.iterations / split * latency + ingest + dots * rates.held_stages) / stages  # a stage's round trip
    # Warpgroups that never meet at a barrier drift apart, and fill each other's gaps.
    in_step = 1 / groups + (1 - 1 / groups) * rates.further_arithmetic if one.barriers else 1
    chain = (dots + inner * in_step) / (1 if one.runs_on or one.barriers else groups)
    barrier = rates.barrier_cycles + rates.further_barrier_cycles * (groups - 1)
    chain += (one.waits * rates.wait_cycles + one.barriers * barrier + one.stalls * rates.load_latency) / split
    chain += one.iterations / split * rates.release_cycles * (cluster > 1) / groups
    if ahead := one.ahead:  # a lone warpgroup, which waits for each of its dots and barriers
        own = ahead.tensor + ahead.loop_arithmetic * rates.arithmetic_cycles
        own += ahead.waits * rates.wait_cycles + ahead.barriers * rates.barrier_cycles
        chain = max(chain, own) + min(chain, own) * rates.unhidden_ahead
        dots += ahead.tensor
    norm = rates.streaming_norm if work.sums_products else rates.chained_norm
    per_item = outer + (0 if options.persistent else rates.block_cycles)

    copying = one.copies / split * rates.copy_cycles
    issuing = dots + inner * _unhidden_share(work, one, options, rates)

    def round_of(active: int) -> float:
        each = -(-active // multiprocessors)
        sharers = min(each, copies)  # of one loader
        loading = (streaming * sharers, copying * sharers, each * ingest, active * from_l2 / rates.l2_bytes_per_cycle)
        alone = chain + per_item * (each > 1) + (each - 1) * (dots + inner) * rates.contention * bool(one.barriers)
        computing = (max(each * issuing, alone),) if work.sums_products else (alone, each * issuing, each * inner)
        limits = (*computing, *loading, active * unique / rates.memory_bytes_per_cycle)
        soft = _soft_maximum(limits, norm)
        return max(soft, each * one.loaded / split / rates.peak_bytes_per_cycle) + per_item * (each == 1)

    resident = multiprocessors * blocks * copies
    total = items // resident * round_of(resident) + (round_of(items % resident) if items % resident else 0)
    total += rates.start_cycles + rates.cluster_cycles * (cluster > 1) + rates.block_cycles * bool(options.persistent)
    total += per_item * (blocks * copies > 1 and not 0 < items % resident <= multiprocessors)
    if items > 2 * multiprocessors and one.loaded / split > LONG_STREAM:
        total *= 1 + rates.drift * from_l2 / tensor
    if stages * blocks == 2 and work.sums_products and one.iterations > 2 * split:
        total *= 1 + rates.two_stages
    if groups > 1 and work.sums_products and inner > dots:
        total *= 1 + rates.in_step
    if split > 1 and work.split_loop and work.split_loop.carried:
        total += total * rates.split_cost + rates.launch_cycles + items * partial / rates.partial_bytes_per_cycle
    return total * (SPILL_FACTOR if spare_registers(work, one, options) < SPARE_REGISTERS else 1)


def _overlapped_arithmetic(one: Footprint, groups: int, resident: int, rates: Rates) -> float:
    """Where it runs under a delayed dot. The fewer warps a scheduler has, the more often all of them are stalled."""
    instructions = one.loop_arithmetic * rates.overlapped_cycles + one.iterations * groups * rates.loop_cycles
    return instructions * (1 + rates.stall_share / resident)


def _unhidden_share(work: DotWorkload, one: Footprint, options: GridSchedule, rates: Rates) -> float:
    """How much of a loop's arithmetic adds to the time of its dots."""
    if work.sums_products:
        return 1 if options.pingpong else rates.unhidden_share  # only one of two copies is in the loop
    if not work.delays_a_dot:  # then the block's own chain of waits decides
        return 0
    takes_turns = (options.warps or 4) > 4 and (options.blocks or 1) == 1 and not one.barriers
    return rates.unhidden_in_turns if takes_turns else rates.unhidden_in_chains


def spare_registers(work: DotWorkload, one: Footprint, options: GridSchedule) -> int:
    """How many of a computing thread's registers its tiles leave free."""
    return (
        most_registers(work.architecture, options, one.copies > 0) - one.registers - SEARCH_REGISTERS * work.is_ragged
    )


def _soft_maximum(limits: Iterable[float], norm: float) -> float:
    return float(sum(limit**norm for limit in limits) ** (1 / norm))
