"""What Triton will make of a grid: which loads it pipelines, and how much shared memory it takes."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from tilec.analysis.grid import GridAnalysis, Step
from tilec.backends.triton.barriers import Barrier
from tilec.backends.triton.targets import WARP_GROUP_ROWS
from tilec.ir import (
    F32,
    Arrange,
    Axis,
    Const,
    Dot,
    For,
    Grid,
    Iota,
    Load,
    Map,
    Mask,
    Op,
    Program,
    Range,
    Reshape,
    Span,
    Store,
    Value,
    Window,
)
from tilec.ir.walk import blocks, results, uses, walk, written
from tilec.variant import Variant

SMALLEST_DOT_AXIS = 16  # Triton's limit on a contraction, and what the other axes cost anyway
_MOST_SCRATCH = 128 * 1024  # Triton changes the layout of a larger tile in parts
_BARRIER_BYTES = 1024
_PERIODS = (2, 4, 8, 16)

Sizes = Callable[[Axis], int]


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def elements(value: Value, size: Sizes) -> int:
    return math.prod(map(size, value.shape))


def byte_size(value: Value, size: Sizes) -> int:
    return elements(value, size) * value.dtype.itemsize


def uses_tensor_cores(dot: Dot) -> bool:
    return dot.a.dtype != F32 or dot.tf32


class Shared(NamedTuple):
    """Estimates of a block's shared memory, in bytes."""

    likely: int  # if no two temporary tiles are there at once
    most: int


class Survey(GridAnalysis):
    def __init__(self, grid: Grid, program: Program, variant: Variant) -> None:
        super().__init__(grid)
        self.variant = variant
        self.literals = {op.result: op.value for op in (*program.body, *walk(grid.body)) if isinstance(op, Const)}
        self.depths = {value: len(each.loops) for each in self.steps for value in results(each.op)}  # in loops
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
        # Triton loads these in the layout of a dot's first operand, so that they need not pass through shared memory.
        self.in_operand_layout = {value for dot in self.dots for value in self._elementwise_from_loads(dot.a)}

    def _elementwise_from_loads(self, operand: Value) -> set[Value]:
        """The tiles that an operand is computed from, if it takes only loads and literals and moves no element."""
        found, pending = set(), [operand]
        while pending:
            op = self.definitions.get(value := pending.pop())
            if value in found or value in self.literals or self.is_repeating(op):
                continue
            if not value.shape or not isinstance(op, (Load, Map, Arrange, Reshape)):
                return set()
            found.add(value)
            pending += () if isinstance(op, Load) else uses(op)
        return set() if self.is_loaded(operand) else found

    def is_repeating(self, op: Op | None) -> bool:
        """Whether it is `iota % period`, as for the fields of a packed word. That can be written with literals."""
        if not isinstance(op, Map) or op.function not in ("mod", "umod") or op.result not in self._feeding:
            return False
        return isinstance(self.definitions.get(op.operands[0]), Iota) and self.literals.get(op.operands[1]) in _PERIODS

    def feeds_dot(self, dot: Dot) -> bool:
        return dot.result in self._feeding

    def is_loaded(self, value: Value) -> bool:
        return self._load_of(value) is not None

    def _load_of(self, value: Value) -> Load | None:
        """The load that a tile comes from through nothing but selects and changes of shape, which Triton may fold."""
        op = self.definitions.get(value)
        while isinstance(op, (Mask, Window, Arrange)) or (isinstance(op, Map) and op.function == "where"):
            op = self.definitions.get(op.operands[1] if isinstance(op, Map) else op.operand)
        return op if isinstance(op, Load) else None

    def lies_across(self, operand: Value, contracted: int) -> bool:
        """Whether an operand is loaded with its other axis contiguous. A wgmma transposes only 16-bit elements."""
        load = self._load_of(operand)
        unit_dim = self.variant.storage_of(load.tensor).unit_dim if load else None
        if load is None or unit_dim is None or operand.dtype.itemsize == 2:
            return False
        index = load.indices[unit_dim]
        return isinstance(index, Span) and index.axis != operand.shape[contracted]

    def prefers_registers(self, operand: Value, contracted: int) -> bool:
        """Whether a wgmma could read an operand from registers, but from shared memory only after a store."""
        if self.is_loaded(operand):
            return self.lies_across(operand, contracted)
        return operand in self._products or self.source(operand) not in self._products

    def is_pipelined(self, each: Step) -> bool:
        """Triton prefetches the loads that a dot of the same loop depends on, and all those of a streaming loop."""
        op = each.op
        return isinstance(op, Load) and op in self._in_pipelines and (op.result in self._feeding or not self.dots)

    def padded(self, axis: Axis, size: int) -> int:
        least = SMALLEST_DOT_AXIS * (2 if axis in self._byte_depths else 1) if axis in self.dot_axes else 1
        return max(next_power_of_two(size), least)

    def size(self, axis: Axis) -> int:
        """In a lowered grid. Triton's axes are powers of two."""
        return self.padded(axis, axis.capacity)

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
        if any(value is self.source(dot.a) and self.lies_across(dot.a, 1) for dot in dots):
            return False
        return any(size(dot.result.shape[0]) >= WARP_GROUP_ROWS for dot in dots)

    def stays_in_registers(self, value: Value) -> bool:
        """A rounded product, or what is computed from loads in place, that is only ever a dot's first operand."""
        op, readers = self.definitions.get(value), self.users.get(value, ())
        first_only = all(isinstance(each, Dot) and each.a is value and each.b is not value for each in readers)
        is_rounded = isinstance(op, Map) and value.dtype.itemsize == 2 and value in self._products
        return first_only and (is_rounded or value in self.in_operand_layout)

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
    is_plain = not any(isinstance(op, (For, Barrier)) for op in walk(loop.body))
    return is_plain and not loop.range.single and not reads_its_stores(loop)
