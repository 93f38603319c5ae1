"""What Triton will make of a grid: which loads it pipelines, and how much shared memory it takes."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from tilec.analysis.grid import GridAnalysis, Step
from tilec.backends.triton.barriers import Barrier
from tilec.backends.triton.targets import WARP_GROUP_ROWS
from tilec.ir import Arrange, Axis, Dot, For, Grid, Load, Map, Mask, Range, Store, Value, Window
from tilec.ir.walk import blocks, results, uses, walk, written

SMALLEST_DOT_AXIS = 16  # Triton's limit on a contraction, and what the other axes cost anyway
_MOST_SCRATCH = 128 * 1024  # Triton changes the layout of a larger tile in parts
_BARRIER_BYTES = 1024

Sizes = Callable[[Axis], int]


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def elements(value: Value, size: Sizes) -> int:
    return math.prod(map(size, value.shape))


def byte_size(value: Value, size: Sizes) -> int:
    return elements(value, size) * value.dtype.itemsize


class Shared(NamedTuple):
    """Estimates of a block's shared memory, in bytes."""

    likely: int  # if no two temporary tiles are there at once
    most: int


class Survey(GridAnalysis):
    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self.dot_axes = {axis for dot in self.dots for axis in (*dot.a.shape, *dot.b.shape)}
        self._byte_depths = {dot.a.shape[1] for dot in self.dots if dot.a.dtype.itemsize == 1}
        self.tiles = [value for each in self.steps for value in results(each.op) if value.shape]
        self._feeding = self._ancestors([value for dot in self.dots for value in (dot.a, dot.b)])
        plain = list(filter(_can_pipeline, self.loops))
        self.streaming_loops = [] if self.dots else plain
        loops = [loop for loop in plain if not self.dots or any(isinstance(op, Dot) for op in loop.body)]
        self._in_pipelines = {op for loop in loops for op in loop.body}
        self._products: set[Value] = set()  # and what is computed from them elementwise
        for each in self.steps:
            if isinstance(each.op, Dot) or (isinstance(each.op, (Map, Mask)) and self._products & set(uses(each.op))):
                self._products.add(each.op.result)
        # Whether one product is an operand of another, for which Triton divides only the rows among its warps.
        self.chained = any(map(self.feeds_dot, self.dots))

    def feeds_dot(self, dot: Dot) -> bool:
        return dot.result in self._feeding

    def is_loaded(self, value: Value) -> bool:
        """Whether a tile comes from a load through nothing but selects and changes of shape, which Triton may fold."""
        op = self.definitions.get(value)
        while isinstance(op, (Mask, Window, Arrange)) or (isinstance(op, Map) and op.function == "where"):
            op = self.definitions.get(op.operands[1] if isinstance(op, Map) else op.operand)
        return isinstance(op, Load)

    def is_pipelined(self, each: Step) -> bool:
        """Triton prefetches the loads that a dot of the same loop depends on, and all those of a streaming loop."""
        op = each.op
        return isinstance(op, Load) and op in self._in_pipelines and (op.result in self._feeding or not self.dots)

    def padded(self, axis: Axis, size: int) -> int:
        least = SMALLEST_DOT_AXIS * (2 if axis in self._byte_depths else 1) if axis in self.dot_axes else 1
        return max(next_power_of_two(size), least)

    def shared_bytes(self, size: Sizes, stages: int, persistent: bool = False) -> Shared:
        """Triton reuses the memory of one loop for the next, and for what follows them."""
        pipelines: Counter[tuple[Range, ...]] = Counter()  # by outermost loop
        operands: dict[tuple[Range, ...], list[int]] = defaultdict(list)
        scratch: Counter[tuple[Range, ...]] = Counter()  # for changes of layout, one at a time
        for each in self.steps:
            op, region = each.op, each.loops[:1]
            if isinstance(op, Load) and self.is_pipelined(each):
                buffers = stages if self._is_read_in_place(op.result, size) else max(stages - 1, 1)
                pipelines[region] += buffers * byte_size(op.result, size)
                continue
            if isinstance(op, (Load, Store)) and (value := op.value if isinstance(op, Store) else op.result):
                scratch[region] = max(scratch[region], min(byte_size(value, size), _MOST_SCRATCH))
            for value in (*results(op), *(op.carried if isinstance(op, For) else ())):
                if value in self.operands and not self.stays_in_registers(value):
                    operands[region].append(byte_size(value, size))
        outside = sum(operands.pop((), ()))  # may live through the loops
        after = scratch.pop((), 0) if persistent else 0  # the next iteration's loads are already in flight
        regions = {(), *pipelines, *operands, *scratch}
        most = max(pipelines[each] + sum(operands[each]) + scratch[each] for each in regions)
        likely = max(pipelines[each] + max([scratch[each], *operands[each]]) for each in regions)
        return Shared(outside + after + likely + _BARRIER_BYTES, outside + after + most + _BARRIER_BYTES)

    def _is_read_in_place(self, value: Value, size: Sizes) -> bool:
        """Only a dot of 64 rows can read a stage itself. Any other reader copies it out, which frees it early."""
        dots = [dot for dot in self.dots if value in (self.source(dot.a), self.source(dot.b))]
        return any(size(dot.result.shape[0]) >= WARP_GROUP_ROWS for dot in dots)

    def stays_in_registers(self, value: Value) -> bool:
        """A rounded product that is only ever a dot's first operand."""
        op, readers = self.definitions.get(value), self.users.get(value, ())
        first_only = all(isinstance(each, Dot) and each.a is value and each.b is not value for each in readers)
        return first_only and isinstance(op, Map) and value.dtype.itemsize == 2 and value in self._products

    def _ancestors(self, values: list[Value]) -> set[Value]:
        found: set[Value] = set()
        while values:
            value = values.pop()
            op = self.definitions.get(value)
            if value not in found and op and not blocks(op):
                values += uses(op)
            found.add(value)
        return found


def reads_its_stores(loop: For) -> bool:
    """Then prefetching would move a load above the stores of earlier iterations."""
    return bool({op.tensor for op in loop.body if isinstance(op, Load)} & set(written(loop.body)))


def _can_pipeline(loop: For) -> bool:
    return not any(isinstance(op, (For, Barrier)) for op in walk(loop.body)) and not reads_its_stores(loop)
