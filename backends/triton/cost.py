"""Estimates how long a grid with dots takes, in cycles.

The rates are round figures for a Hopper multiprocessor, from NVIDIA's peaks and timed products. They only have
to rank schedules: large tiles reuse more of what they load, but fewer of them fill the GPU less evenly.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilec.backends.triton.survey import Survey, byte_size, elements
from tilec.backends.triton.targets import REGISTERS, THREAD_REGISTERS, lanes_of
from tilec.ir import F32, Axis, Dot, For, Load, Map, Pick, Range, Reduce, Scan, Span, Store, Tensor, Value
from tilec.variant import Variant

_MULTIPLY_ADDS = {"8-bit": 3400, "16-bit": 1860, "tf32": 700, "f32": 80}  # a cycle
_SMALL_DOT_RATE = 0.55  # of that, below the 64 rows that a warpgroup's instruction takes
_L2_BYTES, _MEMORY_BYTES = 50, 18  # a cycle, for one multiprocessor
_WIDTH_RATES = {16: 0.1, 32: 0.3, 64: 0.88, 256: 0.98}  # of the rate at 128 columns
_CROWDED = 1.15  # an overlapped launch fills whatever room it finds, so with room to spare it lands unevenly
_LINE_BYTES = 128
_SHALLOW = {1: 1.4, 2: 1.15}  # with so few stages, resident blocks seldom keep memory busy between them
_LANES = 96  # elementwise results a cycle
_MEMORY_LATENCY, _STEP_LATENCY, _START_LATENCY, _LAUNCH_LATENCY = 1400, 100, 2500, 6000
_WAIT_LATENCY = 500  # of a product that is read at once, or of an exchange between four warps
_ADDRESS_REGISTERS = 56


class Tiled:
    """A grid with sizes for its tiles. `extents` holds the usual length of each range."""

    def __init__(
        self, survey: Survey, extents: Mapping[Range, int], tiles: Mapping[str, int], variant: Variant
    ) -> None:
        self.survey, self.extents, self.tiles, self.variant = survey, extents, tiles, variant
        self.target = target = variant.target
        self._sizes: dict[Axis, int] = {}
        self.blocks = math.prod(map(self.count, survey.grid.ranges))
        self.dots: list[tuple[Dot, int]] = []  # with the number of times that a block runs each
        self.loaded = self.stored = self.elementwise = self.waits = 0
        steps: dict[tuple[Range, ...], int] = {}
        traffic: dict[Tensor, int] = {}
        for each in survey.steps:
            op, turns = each.op, math.prod(map(self.count, each.loops))
            if isinstance(op, Dot):
                self.dots.append((op, turns))
                steps[each.loops] = turns
            elif isinstance(op, Load):
                self.loaded += turns * int(byte_size(op.result, self.size) * self.waste(op))
                traffic[op.tensor] = traffic.get(op.tensor, 0) + int(
                    self.distinct_bytes(op, each.loops) * self.waste(op)
                )
            elif isinstance(op, Store):
                self.stored += turns * byte_size(op.value, self.size)
                traffic[op.tensor] = traffic.get(op.tensor, 0) + self.distinct_bytes(op, each.loops)
            elif isinstance(op, Map):
                self.elementwise += turns * elements(op.result, self.size)
            if isinstance(op, (Reduce, Scan, Pick)) or (isinstance(op, Dot) and not survey.only_accumulates(op)):
                self.waits += turns
        self.awaits = any(not survey.only_accumulates(dot) for dot, turns in self.dots if turns > 1) or survey.chained
        self.steps = sum(steps.values())
        self.memory_cycles = sum(traffic.values()) / (_MEMORY_BYTES * target.multiprocessors)
        self.held = self._held_elements() if self.dots else 0

    def step(self, axis: Axis) -> int:
        return (axis.tiling.fixed or self.tiles[axis.tiling.name]) if axis.tiling else axis.capacity

    def size(self, axis: Axis) -> int:
        if axis not in self._sizes:
            self._sizes[axis] = self.survey.padded(axis, self.step(axis))
        return self._sizes[axis]

    def count(self, each: Range) -> int:
        return -(-self.extents[each] // (self.step(each.axis) if each.axis else 1))

    def waste(self, op: Load) -> float:
        """Memory is read in lines of 128 bytes, and a little faster still in longer runs."""
        unit = self.variant.storage_of(op.tensor).unit_dim
        index = None if unit is None else op.indices[unit]
        run = self.size(index.axis) * op.result.dtype.itemsize if isinstance(index, Span) else _LINE_BYTES
        return (1 + 4 / run) * max(_LINE_BYTES / run, 1) ** 0.4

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
        return (
            carried + sum(fresh[-2:]) if fresh or carried else max(elements(d.result, self.size) for d, _ in self.dots)
        )

    def registers(self, warps: int) -> int:
        threads = warps * lanes_of(self.target)
        # Without tensor cores, a thread also holds its rows and columns of both operands.
        operands = [
            self.size(dot.a.shape[1]) * math.sqrt(elements(dot.result, self.size) / threads)
            for dot, _ in self.dots
            if _kind(dot) == "f32"
        ]
        return _ADDRESS_REGISTERS + self.held // threads + int(max(operands, default=0))

    def dot_cycles(self, warps: int) -> float:
        cycles = 0.0
        for dot, turns in self.dots:
            rows, inner, columns = map(self.size, (*dot.a.shape, dot.b.shape[1]))
            rate = _MULTIPLY_ADDS[_kind(dot)] * (_SMALL_DOT_RATE if rows < 64 and _kind(dot) != "f32" else 1)
            # Without tensor cores, reading the operands is the limit until a thread has 8 x 8 of the result.
            side = 2 * rows * columns / (rows + columns) / math.sqrt(warps * lanes_of(self.target))
            reuse = min(side / 8, 1)
            rate *= reuse if _kind(dot) == "f32" else _WIDTH_RATES.get(columns, 1)
            cycles += turns * max(rows, 16 * warps if self.survey.chained else 0) * inner * columns / rate
        return cycles

    def cycles(self, warps: int, stages: int, shared: int, parts: int, sums: tuple[Value, ...]) -> float:
        """`sums` are the values that each of the `parts` of a split loop stores."""
        registers, threads = self.registers(warps), warps * lanes_of(self.target)
        # Between dots that it waits for, ptxas finds a use for every register that it may have.
        taken = THREAD_REGISTERS if self.awaits else min(registers, THREAD_REGISTERS)
        resident = min(REGISTERS // (taken * threads), self.target.shared_bytes // shared)
        each_gets = -(-self.blocks * parts // self.target.multiprocessors)
        crowded = resident > each_gets
        resident = max(min(resident, each_gets, 2048 // threads), 1)

        tensor, vector, loading = self.dot_cycles(warps), self.elementwise / _LANES, self.loaded / _L2_BYTES
        unhidden = self.steps * _MEMORY_LATENCY
        shares = warps > 4 and all(self.size(dot.a.shape[0]) >= 16 * warps for dot, _ in self.dots)
        # One warpgroup cannot keep the tensor cores busy while it issues loads and waits.
        alone = (
            tensor
            + vector
            + self.waits * _WAIT_LATENCY * warps / 4
            + self.steps * _STEP_LATENCY * (0.3 if shares else 1)
        )
        # Triton refills a stage at the end of a turn, so with two the next turn starts by waiting for it.
        exposed = unhidden / max(stages - 1.5, 0.5)
        alone = max(alone, loading, exposed) + 0.05 * exposed if stages > 2 else alone + max(loading, unhidden)
        ends = _START_LATENCY + self.stored / _L2_BYTES
        one, together = alone / parts + ends, max(tensor, vector, loading) / parts + self.stored / _L2_BYTES
        waves, rest = divmod(each_gets, resident)
        compute = waves * max(one, resident * together) + (max(one, rest * together) if rest else 0)
        compute *= max(registers / THREAD_REGISTERS, 1) ** 4  # spills

        total = max(compute, self.memory_cycles) + 0.15 * min(compute, self.memory_cycles)
        total *= _SHALLOW.get(stages, 1) if self.steps > 1 and (stages == 1 or not self.waits) else 1
        total *= _CROWDED if crowded else 1
        if parts > 1:
            partials = 2 * parts * self.blocks * sum(byte_size(value, self.size) for value in sums)
            total += _LAUNCH_LATENCY + partials / (_MEMORY_BYTES * self.target.multiprocessors)
        return total


def _is_fresh(dot: Dot) -> bool:
    """Whether the product needs registers of its own. An 8-bit one is summed apart, and then added in f32."""
    return dot.accumulator is None or dot.a.dtype.itemsize == 1


def _kind(dot: Dot) -> str:
    return f"{8 * dot.a.dtype.itemsize}-bit" if dot.a.dtype != F32 else "tf32" if dot.tf32 else "f32"
