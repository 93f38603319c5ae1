"""Every decision about one launch that the schedule does not make."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilec.analysis.bounds import Bounds
from tilec.backends.host import constants, scalar_inputs
from tilec.backends.triton.barriers import insert_barriers
from tilec.backends.triton.cost import lanes_of
from tilec.backends.triton.pins import pin_vectors
from tilec.backends.triton.prefetch import prefetch_vectors
from tilec.backends.triton.survey import Survey, byte_size, elements
from tilec.errors import BackendError, ScheduleError
from tilec.ir import (
    Arrange,
    Axis,
    Const,
    Dot,
    For,
    Grid,
    Index,
    Load,
    Map,
    Program,
    Range,
    Span,
    Store,
    Tensor,
    Value,
)
from tilec.ir.walk import results, walk, written
from tilec.passes import lower, options_of
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import ALIGNMENT, Target, Variant

_MOST_ELEMENTS = 2**20  # Triton's limit on a tile
_REGISTERS, _FEWEST_REGISTERS = 65536, 24
_HOPPER = 90
_FP8 = 89  # the first NVIDIA architecture that converts 8-bit floats
_TMA_RANK, _TMA_BOX = 5, 256
_SMALLEST_TMA_BYTES = 8192  # below this, a descriptor costs the host more than it saves the device
_UNSUPPORTED = {"cluster": "clusters", "pingpong": "ping-pong"}


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor: the tensor's axes in the order that it lists them, and the box that one load copies."""

    tensor: Tensor
    order: tuple[int, ...]
    box: tuple[int, ...]


def plan_launches(variant: Variant, schedule: Schedule) -> tuple[Program, list[Plan]]:
    program = lower(variant, schedule)
    bounds = Bounds(program, variant.wide)
    grids = [op for op in program.body if isinstance(op, Grid)]
    return program, [Plan(variant, program, bounds, grid, options_of(grid, schedule)) for grid in grids]


class Plan:
    def __init__(self, variant: Variant, program: Program, bounds: Bounds, grid: Grid, options: GridSchedule) -> None:
        self.variant, self.bounds = variant, bounds
        self.warps, self.stages = options.warps or 4, max(options.stages or 1, 1)
        body = pin_vectors(grid.body)
        self.grid = replace(grid, body=insert_barriers(prefetch_vectors(body) if self.stages > 1 else body))
        self.constants = constants(program) | {op.result: op.value for op in walk([self.grid]) if isinstance(op, Const)}
        self.survey = Survey(self.grid)
        capability = _capability(variant.target)
        self.uses_wgmma = capability == _HOPPER and bool(self.survey.dots)
        can_overlap = (capability or 0) >= _HOPPER
        self.overlaps = can_overlap if options.overlap_launch is None else options.overlap_launch
        if self.overlaps and not can_overlap:
            raise ScheduleError(f"{variant.target.arch} has no overlapped launches", grid.location)
        share = _REGISTERS // (self.warps * 32 * (options.blocks or 1)) // 8 * 8
        self.registers = max(share, _FEWEST_REGISTERS) if capability and options.blocks and share < 255 else None
        self.group = (options.group or 1) if len(grid.ranges) > 1 else 1
        self.resident = variant.target.multiprocessors * (options.blocks or 1) if options.persistent else None
        self._check(options)
        # If a loop whose products run on can be skipped, ptxas may wait for each of its instructions in turn.
        self.guarded = {
            op for op in walk(self.grid.body) if self.uses_wgmma and isinstance(op, For) and self._runs_on(op)
        }
        self.ranges = {each.axis: each for each in self.survey.ranges if each.axis}
        self.written = set(written(grid.body))
        self.accesses = [each.op for each in self.survey.steps if isinstance(each.op, (Load, Store))]
        pipelined = [each.op for each in self.survey.steps if self.survey.is_pipelined(each)]
        self.descriptors = {op: found for op in pipelined if isinstance(op, Load) and (found := self._descriptor(op))}
        by_pointer = [op for op in self.accesses if op not in self.descriptors]
        self.pointers = list(dict.fromkeys(op.tensor for op in by_pointer))
        checked = [size for op in by_pointer for index, size in _indexed(op) if not bounds.inside(index, size)[1]]
        self.scalars = [v for v in dict.fromkeys([*scalar_inputs(program, grid), *checked]) if v not in self.constants]
        self.vectors = self._vector_scalars(by_pointer)

    def launch_options(self) -> dict[str, int]:
        """In Triton's words."""
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        optional = {"maxnreg": self.registers, "launch_pdl": self.overlaps}
        return options | {name: value for name, value in optional.items() if value}

    def size(self, axis: Axis) -> int:
        """Triton's axes are powers of two."""
        return self.survey.padded(axis, axis.capacity)

    def is_full(self, axis: Axis) -> bool:
        """Whether an axis never has padding."""
        return self.size(axis) == axis.capacity and (axis not in self.ranges or self.bounds.is_full(self.ranges[axis]))

    def _runs_on(self, loop: For) -> bool:
        return self.stages > 1 and any(isinstance(op, Dot) and self.survey.only_accumulates(op) for op in loop.body)

    def _check(self, options: GridSchedule) -> None:
        location = self.grid.location
        for field, words in _UNSUPPORTED.items():
            if getattr(options, field) not in (None, 1 if field == "cluster" else False):
                raise ScheduleError(f"the Triton backend has no {words}", location, f"leave out `{field}`")
        most = 1024 // lanes_of(self.variant.target)
        if self.warps & (self.warps - 1) or not 1 <= self.warps <= most:
            raise ScheduleError(f"Triton needs a power of two up to {most} for `warps`, not {self.warps}", location)
        for each in self.survey.steps:
            for value in results(each.op):
                if value.dtype.saturation and (_capability(self.variant.target) or _FP8) < _FP8:
                    message = f"{value.dtype} needs sm_{_FP8} or later, and this is {self.variant.target.arch}"
                    raise BackendError(message, each.op.location, "use tc.bf16 or tc.f16")
                if elements(value, self.size) > _MOST_ELEMENTS:
                    shape = " x ".join(str(self.size(axis)) for axis in value.shape)
                    message = f"a tile of {shape} is more than Triton's {_MOST_ELEMENTS} elements"
                    raise ScheduleError(message, each.op.location, "use smaller tiles")

    def _descriptor(self, op: Load) -> Descriptor | None:
        """TMA serves an aligned matrix, if its zeros outside the tensor are mask enough."""
        storage = self.variant.storage_of(op.tensor)
        spans = {dim: index for dim, index in enumerate(op.indices) if isinstance(index, Span)}
        padded = set(self._dims_needing_zeros(op.result)) if len(op.result.shape) == 2 else set()
        suits = (
            (_capability(self.variant.target) or 0) >= _HOPPER
            and self.stages > 1
            and not self.variant.wide
            and storage.aligned
            and not storage.broadcast
            and op.tensor not in self.written
            and op.result.dtype.is_short_float
            and len(op.indices) <= _TMA_RANK
            and len(spans) == len(op.result.shape) == 2
            and all(self.size(axis) <= _TMA_BOX for axis in op.result.shape)
            and byte_size(op.result, self.size) >= _SMALLEST_TMA_BYTES
        )
        unit = storage.unit_dim
        if not suits or unit is None or unit not in spans:
            return None
        if self.bounds.multiple(spans[unit].offset) * op.result.dtype.itemsize < ALIGNMENT:
            return None
        if not all(
            self._pads_outside(span, op.tensor.sizes[dim])
            for at, (dim, span) in enumerate(spans.items())
            if at in padded
        ):
            return None
        order = tuple(sorted(range(len(op.indices)), key=lambda dim: (dim in spans, dim == unit)))
        return Descriptor(op.tensor, order, tuple(self.size(spans[dim].axis) if dim in spans else 1 for dim in order))

    def _dims_needing_zeros(self, value: Value) -> Iterator[int]:
        """A dot needs zeros in the padding of the dim that it contracts, and any other reader may in both."""
        for user in self.survey.users.get(value, ()):
            if isinstance(user, Dot) and user.accumulator is not value:
                yield from (dim for dim, operand in ((1, user.a), (0, user.b)) if operand is value)
            elif isinstance(user, Arrange) and len(user.dims) == len(user.result.shape):
                yield from map(user.dims.index, self._dims_needing_zeros(user.result))
            else:
                yield from (0, 1)

    def _pads_outside(self, span: Span, size: Value) -> bool:
        each = self.ranges.get(span.axis)
        if self.is_full(span.axis):
            return True
        if each is None:
            return self.bounds.interval(span.offset).low + span.axis.capacity >= self.bounds.interval(size).high
        return (
            self.size(span.axis) == span.axis.capacity
            and span.offset is each.index
            and self.bounds.short_only_at(each, size)
        )

    def _vector_scalars(self, accesses: list[Load | Store]) -> dict[Value, int]:
        """The host scalars that say where a contiguous run starts or ends, with the elements in 16 bytes of it.

        Triton moves 16 bytes at a time only if it knows them to be multiples of that, so the launch tells it.
        """
        found: dict[Value, int] = {}
        for op in accesses:
            storage = self.variant.storage_of(op.tensor)
            span = None if storage.unit_dim is None else op.indices[storage.unit_dim]
            if storage.unit_dim is None or not storage.aligned or not isinstance(span, Span):
                continue
            pending, seen = [span.offset, op.tensor.sizes[storage.unit_dim]], set()
            each: Range | None = self.ranges.get(span.axis)
            pending += [each.start, each.stop] if each else []
            while pending:
                value = pending.pop()
                definition = self.survey.definitions.get(value)
                if value in self.scalars and value.dtype.kind == "int":
                    found[value] = max(found.get(value, 1), ALIGNMENT // op.tensor.dtype.itemsize)
                elif value not in seen and isinstance(definition, Map):
                    pending += definition.operands
                seen.add(value)
        return found


def _capability(target: Target) -> int | None:
    """Of an NVIDIA GPU: 90 for sm_90a."""
    return int(target.arch[3:].rstrip("af")) if target.arch.startswith("sm_") else None


def _indexed(op: Load | Store) -> Iterator[tuple[Index, Value]]:
    return zip(op.indices, op.tensor.sizes, strict=True)
