"""Estimates how long a grid with dots takes, in cycles.

The rates are round figures for a Hopper multiprocessor, from NVIDIA's peaks and timed kernels. They only have
to rank schedules: large tiles reuse more of what they load, but fewer of them fill the GPU less evenly.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilec.analysis.grid import Step, size_of
from tilec.backends.summary import ARITHMETIC, MEMORY, TENSOR_CORES
from tilec.backends.triton.survey import Survey, byte_size, elements
from tilec.backends.triton.targets import REGISTERS, THREAD_REGISTERS, WARP_GROUP_ROWS, WARP_GROUP_WARPS, lanes_of
from tilec.ir import F32, Axis, Dot, Fold, For, Load, Map, Pick, Range, Reduce, Scan, Span, Store, Value
from tilec.variant import ALIGNMENT, WORD, Variant

# What one multiprocessor does in a cycle.
_MULTIPLY_ADDS = {"8-bit": 3400, "16-bit": 1860, "tf32": 700, "f32": 80}
_ELEMENTWISE_RESULTS = 110
_STORED_OPERAND = 4  # such results, for an element of an operand that is computed into shared memory
_NARROW_LOADS = 7  # each with its store to shared memory
_L2_BYTES = 50
_MEMORY_BYTES = 18

# Shares of the rate of multiply-adds.
_SMALL_DOT_RATE = 0.55  # for fewer rows than a wgmma takes
_WIDTH_RATES = {16: 0.1, 32: 0.3, 64: 0.88, 256: 0.98}  # by columns; 128 have the full rate

# Latencies in cycles.
_MEMORY_LATENCY = 1400
_ITERATION_LATENCY = 100  # to issue an iteration's loads and to wait for its stage
_DOT_LATENCY = 200  # of a product that is read at once
_EXCHANGE_LATENCY = 500  # of a reduction or a scan between four warps
_START_LATENCY = 2500  # of a block
_LAUNCH_LATENCY = 6000

# Factors on the whole time.
_CROWDED = 1.15  # an overlapped launch fills whatever room it finds, so with room to spare it lands unevenly
_IDLE_HANDICAP = 1.1  # for a chain of dots on half the GPU, as the model overrates what narrower tiles cost it
_UNHIDDEN = 0.8  # the share of a block's waits that other resident blocks do not fill
_CHAIN_EXPOSED = 0.55  # the share of memory's latency that a chain of dots waits for, with two stages
_SHALLOW = {1: 1.4, 2: 1.15}  # by stages; with so few, resident blocks seldom keep memory busy between them

_LINE_BYTES = 128
_ADDRESS_REGISTERS = 56  # that a thread needs beside its tiles
_ROUNDED_REGISTERS = 0.2  # and for each element of a product that it rounds for the next dot
_SPARE_REGISTERS = 1.2  # between dots that it waits for, ptxas finds a use for more than are needed
_NARROW_REGISTERS = 1.25  # and for each of its narrow loads in a loop
_RESIDENT_THREADS = 2048  # on a multiprocessor
_WARP_ROWS = WARP_GROUP_ROWS // WARP_GROUP_WARPS


class Tiled:
    """A grid with sizes for its tiles. `extents` holds the usual length of each range."""

    def __init__(
        self, survey: Survey, extents: Mapping[Range, int], tiles: Mapping[str, int], variant: Variant
    ) -> None:
        self.survey, self.extents, self.tiles, self.variant = survey, extents, tiles, variant
        self.target = variant.target
        self._sizes: dict[Axis, int] = {}
        self.blocks = math.prod(map(self.count, survey.grid.ranges))
        # What one block does in all.
        self.dots: list[tuple[Dot, int]] = []  # with the number of times that it runs each
        self.loaded_bytes = self.stored_bytes = self.elementwise = 0
        self.dot_waits = self.exchanges = 0
        self.narrow_loads = 0  # of less than 16 bytes, counting each thread's
        self.narrow_addresses = 0  # that the block's loops keep for those
        self.is_staged = True  # whether Triton can copy every operand of a loop asynchronously
        self.memory_bytes = 0  # that the whole grid moves to and from memory
        iterations: dict[tuple[Range, ...], int] = {}  # of each nest of loops that holds a dot
        for each in survey.steps:
            runs = math.prod(map(self.count, each.loops))
            self._add_work(each, runs)
            if isinstance(each.op, Dot):
                iterations[each.loops] = runs
        self.iterations = sum(iterations.values())
        self.waits = self.dot_waits + self.exchanges
        looped_dots = [dot for dot, runs in self.dots if runs > 1]
        self.waits_between_dots = survey.chained or not all(map(survey.only_accumulates, looped_dots))
        self.held = self._held_elements() if self.dots else 0

    def _add_work(self, step: Step, runs: int) -> None:
        match op := step.op:
            case Dot():
                self.dots.append((op, runs))
                self.dot_waits += 0 if self.survey.only_accumulates(op) else runs
            case Load():
                waste = self.waste(op)
                self.loaded_bytes += runs * int(byte_size(op.result, self.size) * waste * self.straddling(op))
                self.memory_bytes += int(self.distinct_bytes(op, step.loops) * waste)
                if step.loops and len(op.result.shape) > 1 and (vector := self.vector_bytes(op)) < ALIGNMENT:
                    count = byte_size(op.result, self.size) // vector
                    self.narrow_loads += runs * count
                    self.narrow_addresses += count
                    self.is_staged &= vector >= WORD or not self.survey.is_pipelined(step)
            case Store():
                self.stored_bytes += runs * byte_size(op.value, self.size)
                self.memory_bytes += self.distinct_bytes(op, step.loops)
            case Map():
                is_stored = op.result in self.survey.operands and not self.survey.stays_in_registers(op.result)
                each = max(step.instructions, _STORED_OPERAND * is_stored)
                self.elementwise += runs * elements(op.result, self.size) * each
            case Reduce(dim=1) if len(op.operand.shape) == 2 and self.size(op.operand.shape[0]) >= WARP_GROUP_ROWS:
                self.elementwise += runs * elements(op.operand, self.size)  # each row lies within one warp
            case Reduce() | Scan() | Fold() | Pick():
                self.exchanges += runs

    def step(self, axis: Axis) -> int:
        return size_of(axis, self.tiles)

    def size(self, axis: Axis) -> int:
        if axis not in self._sizes:
            self._sizes[axis] = self.survey.padded(axis, self.step(axis))
        return self._sizes[axis]

    def count(self, each: Range) -> int:
        return -(-self.extents[each] // (self.step(each.axis) if each.axis else 1))

    def vector_bytes(self, op: Load) -> int:
        """How many a thread loads at once. A tensor that is aligned to words is taken to be aligned to two."""
        storage, itemsize = self.variant.storage_of(op.tensor), op.tensor.dtype.itemsize
        if storage.unit_dim is None or not isinstance(op.indices[storage.unit_dim], Span):
            return itemsize
        return max(2 * WORD if storage.alignment == WORD else storage.alignment, itemsize)

    def waste(self, op: Load) -> float:
        """Memory is read in lines of 128 bytes, and a little faster still in longer runs."""
        run = self.run_bytes(op)
        return (1 + 4 / run) * max(_LINE_BYTES / run, 1) ** 0.4

    def straddling(self, op: Load) -> float:
        """An unaligned run asks the L2 for one line more."""
        return (
            1 if self.variant.storage_of(op.tensor).aligned else 1 + _LINE_BYTES / max(self.run_bytes(op), _LINE_BYTES)
        )

    def run_bytes(self, op: Load) -> int:
        unit = self.variant.storage_of(op.tensor).unit_dim
        index = None if unit is None else op.indices[unit]
        return self.size(index.axis) * op.result.dtype.itemsize if isinstance(index, Span) else _LINE_BYTES

    def distinct_bytes(self, op: Load | Store, loops: tuple[Range, ...]) -> int:
        """Roughly what the whole grid moves through an access, if the L2 serves every repeat."""
        value = op.result if isinstance(op, Load) else op.value
        around = (*self.survey.grid.ranges, *loops)
        lengths = [self.extents[each] for each in around if each.axis is None or each.axis in value.shape]
        return math.prod([*lengths, *(axis.capacity for axis in value.shape if not axis.tiling), value.dtype.itemsize])

    def _held_elements(self) -> int:
        """The f32 elements that are in registers at once: a loop's carried tiles, and its two largest products."""
        loops = [each.op for each in self.survey.steps if isinstance(each.op, For)]
        carried = max((sum(elements(value, self.size) for value in loop.carried) for loop in loops), default=0)
        fresh = sorted(elements(dot.result, self.size) for dot, _ in self.dots if _is_fresh(dot))
        if fresh or carried:
            rounded = _ROUNDED_REGISTERS * max(fresh, default=0) if self.survey.chained else 0
            return carried + sum(fresh[-2:]) + int(rounded)
        return max(elements(dot.result, self.size) for dot, _ in self.dots)

    def registers(self, warps: int) -> int:
        threads = warps * lanes_of(self.target)
        # Without tensor cores, a thread also holds its rows and columns of both operands.
        operands = [
            self.size(dot.a.shape[1]) * math.sqrt(elements(dot.result, self.size) / threads)
            for dot, _ in self.dots
            if _kind(dot) == "f32"
        ]
        addresses = _ADDRESS_REGISTERS + _NARROW_REGISTERS * self.narrow_addresses / threads
        return int(addresses + max(operands, default=0)) + self.held // threads

    def dot_cycles(self, warps: int) -> float:
        cycles = 0.0
        for dot, runs in self.dots:
            rows, inner, columns = map(self.size, (*dot.a.shape, dot.b.shape[1]))
            # Of a product that feeds another, Triton divides only the rows among its warps. Surplus warps repeat it.
            computed_rows = max(rows, _WARP_ROWS * warps) if self.survey.feeds_dot(dot) else rows
            cycles += runs * computed_rows * inner * columns / self._multiply_adds(dot, warps)
        return cycles

    def _multiply_adds(self, dot: Dot, warps: int) -> float:
        """In a cycle."""
        rows, columns = map(self.size, dot.result.shape)
        peak = _MULTIPLY_ADDS[_kind(dot)]
        if _kind(dot) != "f32":
            return peak * (_SMALL_DOT_RATE if rows < WARP_GROUP_ROWS else 1) * _WIDTH_RATES.get(columns, 1)
        # Without tensor cores, reading the operands is the limit until a thread has 8 x 8 of the result.
        side = 2 * rows * columns / (rows + columns) / math.sqrt(warps * lanes_of(self.target))
        return peak * min(side / 8, 1)

    def cycles(self, warps: int, stages: int, shared: int, parts: int, accumulators: tuple[Value, ...]) -> float:
        """Each of the `parts` of a split loop stores its `accumulators`, and a second launch sums them."""
        registers = self.registers(warps)
        blocks = -(-self.blocks * parts // self.target.multiprocessors)  # for one multiprocessor
        threads = warps * lanes_of(self.target)
        taken = min(int(registers * _SPARE_REGISTERS) if self.waits_between_dots else registers, THREAD_REGISTERS)
        room = min(REGISTERS // (taken * threads), self.target.shared_bytes // shared)
        resident = max(min(room, blocks, _RESIDENT_THREADS // threads), 1)

        latency, occupied = self._block_cycles(warps, stages, parts)
        waves, rest = divmod(blocks, resident)
        unhidden = _UNHIDDEN * max(latency - occupied, 0) if self.waits_between_dots else 0
        compute = waves * max(latency, resident * occupied + unhidden)
        if rest:
            compute += max(latency, rest * occupied + unhidden)
        compute *= max(registers / THREAD_REGISTERS, 1) ** 4  # for spills

        memory_rate = _MEMORY_BYTES * self.target.multiprocessors
        memory = self.memory_bytes / memory_rate
        total = _overlapped(compute, memory)
        if self.iterations > 1 and (stages == 1 or not self.waits):
            total *= _SHALLOW.get(stages, 1)
        if room > blocks:
            total *= _CROWDED
        if parts > 1:
            partial_bytes = parts * self.blocks * sum(byte_size(value, self.size) for value in accumulators)
            total += _LAUNCH_LATENCY + 2 * partial_bytes / memory_rate  # they are written and then read
        if self.survey.chained and 2 * self.blocks * parts <= self.target.multiprocessors:
            total *= _IDLE_HANDICAP
        return total

    def busy(self, warps: int) -> dict[str, float]:
        """For how many cycles each unit works, if the blocks are spread evenly."""
        share = self.blocks / self.target.multiprocessors
        busy = {
            TENSOR_CORES: 0.0,
            ARITHMETIC: share * self.elementwise / _ELEMENTWISE_RESULTS,
            MEMORY: self.memory_bytes / (_MEMORY_BYTES * self.target.multiprocessors),
        }
        by_threads = any(_kind(dot) == "f32" for dot, _ in self.dots)
        busy[ARITHMETIC if by_threads else TENSOR_CORES] += share * self.dot_cycles(warps)
        return busy

    def _block_cycles(self, warps: int, stages: int, parts: int) -> tuple[float, float]:
        """How long a block takes by itself, and for how long it occupies its multiprocessor's busiest unit."""
        tensor = self.dot_cycles(warps)
        vector = self.elementwise / _ELEMENTWISE_RESULTS
        loading = _overlapped(self.loaded_bytes / _L2_BYTES, self.narrow_loads / _NARROW_LOADS)
        storing = self.stored_bytes / _L2_BYTES
        # One warp group cannot keep the tensor cores busy while it issues loads and waits. Several nearly can.
        has_rows_for_all = all(self.size(dot.a.shape[0]) >= _WARP_ROWS * warps for dot, _ in self.dots)
        exposed_share = 0.3 if warps > WARP_GROUP_WARPS and has_rows_for_all else 1
        waiting = self.dot_waits * _DOT_LATENCY + self.exchanges * _EXCHANGE_LATENCY * warps / WARP_GROUP_WARPS
        working = tensor + vector + waiting + self.iterations * _ITERATION_LATENCY * exposed_share

        load_latency = self.iterations * _MEMORY_LATENCY
        if stages > 2:
            exposed = load_latency / (stages - 1.5)
            loop = max(working, loading, exposed) + 0.05 * exposed
        elif stages == 2 and self.survey.chained:  # the later dot's operand has until then to arrive
            loop = working + max(loading, load_latency) * _CHAIN_EXPOSED
        else:  # Triton refills a stage at the end of an iteration, so with two the next one starts by waiting for it
            loop = working + max(loading, load_latency)
        return loop / parts + (_START_LATENCY + storing), max(tensor, vector, loading) / parts + storing


def _overlapped(first: float, second: float) -> float:
    """Two units never overlap fully."""
    return max(first, second) + 0.15 * min(first, second)


def _is_fresh(dot: Dot) -> bool:
    """Whether the product needs registers of its own. An 8-bit one is summed apart, and then added in f32."""
    return dot.accumulator is None or dot.a.dtype.itemsize == 1


def _kind(dot: Dot) -> str:
    if dot.a.dtype == F32:
        return "tf32" if dot.tf32 else "f32"
    return f"{8 * dot.a.dtype.itemsize}-bit"
