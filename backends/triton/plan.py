"""Every decision about one launch that the schedule does not make."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from tilec.analysis.bounds import Bounds
from tilec.backends.host import scalar_inputs
from tilec.backends.triton.barriers import insert_barriers
from tilec.backends.triton.late_sums import sum_rows_late
from tilec.backends.triton.operands import Copy, Pipeliner, leading_to_dots, protect_operands
from tilec.backends.triton.pins import pin_vectors
from tilec.backends.triton.prefetch import prefetch_vectors
from tilec.backends.triton.reorder import reorder
from tilec.backends.triton.sparse import skip_idle_iterations
from tilec.backends.triton.streaming import hoist_small_loads, join_early, keep_reductions_in_place
from tilec.backends.triton.survey import Survey, byte_size, elements, reads_its_stores, uses_tensor_cores
from tilec.backends.triton.swap import feed_from_registers, is_better_swapped, swap_operands
from tilec.backends.triton.targets import (
    ADA,
    BLACKWELL,
    HOPPER,
    REGISTERS,
    THREAD_REGISTERS,
    WARP_GROUP_ROWS,
    WARP_GROUP_WARPS,
    capability_of,
    has_asynchronous_dots,
    lacks_tma_workaround,
    lanes_of,
)
from tilec.errors import BackendError, ScheduleError
from tilec.ir import (
    E4M3,
    E5M2,
    E8M0,
    Arrange,
    Assert,
    Axis,
    Block,
    Dot,
    For,
    Grid,
    Load,
    Map,
    Op,
    Program,
    Range,
    Span,
    Store,
    Tensor,
    Value,
)
from tilec.ir.verify import Checks, program_problems, refuse
from tilec.ir.walk import results, written
from tilec.passes import lower, options_of
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import ALIGNMENT, WORD, Variant

_MOST_ELEMENTS = 2**20  # Triton's limit on a tile
_MOST_THREADS = 1024  # in a block
_FEWEST_REGISTERS, _REGISTER_UNIT = 24, 8  # that ptxas gives a thread
_TMA_RANK, _TMA_BOX = 5, 256
_SMALLEST_TMA_BYTES = 8192  # below this, a descriptor costs the host more than it saves the device
_SMALLEST_HELD_TMA_BYTES = 32768  # of a tile that is loaded once, and so has no pipeline to gain
_UNSUPPORTED = {"cluster": "clusters", "pingpong": "ping-pong", "lookahead": "lookahead"}
_DEEP_PIPELINE = 16  # stages


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor: the tensor's axes in the order that it lists them, and the box that one load copies."""

    tensor: Tensor
    order: tuple[int, ...]
    box: tuple[int, ...]


def plan_launches(variant: Variant, schedule: Schedule) -> tuple[Program, list[Plan]]:
    program = lower(variant, schedule, peels=True)
    surveys = [Survey(op, program, variant) for op in program.body if isinstance(op, Grid)]
    program = swap_operands(program, [each.grid for each in surveys if is_better_swapped(each, each.size)])
    bounds = Bounds(program, variant.wide)
    grids = [op for op in program.body if isinstance(op, Grid)]
    return program, [Plan(variant, program, bounds, grid, options_of(grid, schedule)) for grid in grids]


class Plan:
    def __init__(self, variant: Variant, program: Program, bounds: Bounds, grid: Grid, options: GridSchedule) -> None:
        self.variant, self.bounds = variant, bounds
        self.capability = capability_of(variant.target)
        self.warps, self.stages = options.warps or 4, max(options.stages or 1, 1)
        self.group = (options.group or 1) if len(grid.ranges) > 1 else 1
        self.resident = variant.target.multiprocessors * (options.blocks or 1) if options.persistent else None
        self.overlaps = self.capability >= HOPPER if options.overlap_launch is None else options.overlap_launch
        self.registers, self.lean = self._register_limit(options.blocks), bool(options.lean)

        self.grid = self._rewritten(program, grid)
        self.survey = Survey(self.grid, program, variant)
        self.constants = self.survey.literals
        self._check(options)
        self._check_stages()
        self.uses_wgmma = self.capability == HOPPER and bool(self.survey.dots)
        # If a loop that keeps wgmmas in flight can be skipped, ptxas may wait for each instruction separately.
        self.guarded = set(filter(self._keeps_wgmmas_in_flight, self.survey.loops))

        self.ranges = {each.axis: each for each in self.survey.ranges if each.axis}
        self.written = set(written(grid.body))
        loads = (*self._held_operands(), *self._pipelined_loads())
        candidates = {op: found for op in loads if (found := self._descriptor(op))}
        self.withheld_from_tma = set(candidates) if candidates and lacks_tma_workaround(variant.target) else set()
        self.descriptors = {op: found for op, found in candidates.items() if op not in self.withheld_from_tma}

        accesses = [each.op for each in self.survey.steps if isinstance(each.op, (Load, Store))]
        by_pointer = [op for op in accesses if op not in self.descriptors]
        self.pointers = list(dict.fromkeys(op.tensor for op in by_pointer))
        needed = dict.fromkeys([*scalar_inputs(program, grid), *self._sizes_in_masks(by_pointer)])
        self.scalars = [value for value in needed if value not in self.constants]
        self.in_words = list(dict.fromkeys(op.tensor for op in by_pointer if self.is_in_words(op)))
        self.vectors = self._vector_scalars(by_pointer)

    def _check_stages(self) -> None:
        """Triton takes minutes to compile a very deep pipeline, so one that is not expected to fit is refused first."""
        if self.stages <= _DEEP_PIPELINE:
            return
        needed, limit = self.survey.shared_bytes(self.size, self.stages).likely, self.variant.target.shared_bytes
        if needed > limit:
            message = f"stages={self.stages} needs about {needed} bytes of shared memory, and a block has {limit}"
            raise ScheduleError(message, self.grid.location, "use fewer stages")

    def launch_options(self) -> dict[str, int]:
        """In Triton's words."""
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        optional = {"maxnreg": self.registers, "launch_pdl": self.overlaps}
        if any(isinstance(each.op, Assert) for each in self.survey.steps):
            options |= {"debug": True, "sanitize_overflow": False}
        return options | {name: value for name, value in optional.items() if value}

    def stages_of(self, loop: For) -> int | None:
        """What a loop must say for itself. By default Triton gives the launch's stages to the loops that have dots."""
        if self.stages > 1 and reads_its_stores(loop):
            return 1
        return self.stages if self.stages > 1 and loop in self.survey.streaming_loops else None

    def size(self, axis: Axis) -> int:
        return self.survey.size(axis)

    def is_full(self, axis: Axis) -> bool:
        """Whether an axis never has padding."""
        return self.size(axis) == axis.capacity and (axis not in self.ranges or self.bounds.is_full(self.ranges[axis]))

    def _register_limit(self, blocks: int | None) -> int | None:
        """The registers that a thread may have if `blocks` blocks are to share an NVIDIA multiprocessor."""
        if not self.capability or not blocks:
            return None
        threads = blocks * self.warps * lanes_of(self.variant.target)
        share = REGISTERS // threads // _REGISTER_UNIT * _REGISTER_UNIT
        return max(share, _FEWEST_REGISTERS) if share < THREAD_REGISTERS else None

    def _rewritten(self, program: Program, grid: Grid) -> Grid:
        """The grid after this backend's own passes."""
        survey, is_hopper = Survey(grid, program, self.variant), self.capability == HOPPER
        passes: dict[str, Callable[[Block], Block]] = {"pin_vectors": partial(pin_vectors, loaded=self.lean)}
        if not survey.dots:
            passes["sum_rows_late"] = sum_rows_late
        if self.lean:
            passes["reorder"] = partial(reorder, size=survey.size)
        if is_hopper:
            passes["feed_from_registers"] = partial(feed_from_registers, survey=survey)
        if self.stages > 1:
            passes["skip_idle_iterations"] = partial(skip_idle_iterations, host=program.body)
            passes["prefetch_vectors"] = partial(prefetch_vectors, left=survey.in_operand_layout if is_hopper else ())
        if self.stages > 1 and has_asynchronous_dots(self.variant.target):
            pipeliner = Pipeliner(
                constants=survey.literals,
                is_asynchronous=partial(self._is_asynchronous, survey),
                is_in_vectors=self._is_in_vectors,
                is_hopper=is_hopper,
                persistent=self.resident is not None,
            )
            passes["protect_operands"] = partial(protect_operands, pipeliner=pipeliner)
        if not survey.dots and self.capability:
            threads = self.warps * lanes_of(self.variant.target)
            passes["hoist_small_loads"] = partial(hoist_small_loads, size=survey.size, threads=threads)
            passes["join_early"] = join_early
            passes["keep_reductions_in_place"] = keep_reductions_in_place
        passes["insert_barriers"] = partial(insert_barriers, bounds=self.bounds)
        rewritten = grid
        for name, run in passes.items():
            rewritten = replace(grid, body=run(rewritten.body))
            if Checks.after_every_pass:
                body = tuple(rewritten if op is grid else op for op in program.body)
                refuse(program_problems(replace(program, body=body)), after=name)
        return rewritten

    def _is_asynchronous(self, survey: Survey, dot: Dot) -> bool:
        """Whether Triton gives a dot to a whole warp group, whose instructions read from shared memory."""
        is_large = survey.size(dot.a.shape[0]) >= WARP_GROUP_ROWS and self.warps >= WARP_GROUP_WARPS
        return is_large and uses_tensor_cores(dot)

    def _is_in_vectors(self, op: Load) -> bool:
        """Whether the rows of a tile are contiguous, and start at multiples of 16 bytes."""
        storage = self.variant.storage_of(op.tensor)
        index = None if storage.unit_dim is None else op.indices[storage.unit_dim]
        if not storage.aligned or not isinstance(index, Span):
            return False
        return self.bounds.multiple(index.offset) * op.result.dtype.itemsize >= ALIGNMENT

    def is_in_words(self, op: Load | Store) -> bool:
        """Whether the rows of a tile are contiguous, and their tensor is aligned to 4 or 8 bytes but not to 16."""
        storage = self.variant.storage_of(op.tensor)
        index = None if storage.unit_dim is None else op.indices[storage.unit_dim]
        return storage.alignment == WORD and isinstance(index, Span) and op.tensor.dtype.itemsize <= WORD

    def _keeps_wgmmas_in_flight(self, loop: For) -> bool:
        accumulating = any(isinstance(op, Dot) and self.survey.only_accumulates(op) for op in loop.body)
        return self.uses_wgmma and self.stages > 1 and accumulating

    def _pipelined_loads(self) -> list[Load]:
        steps = filter(self.survey.is_pipelined, self.survey.steps if self.survey.dots else ())
        loads = [each.op for each in steps if isinstance(each.op, Load)]
        if self.capability < BLACKWELL:
            return loads
        # There, Triton 3.7 and 3.8 abort on a TMA load in a pipelined loop if it feeds only a dot in an `if`.
        prefetched = {value for loop in self.survey.loops for value in leading_to_dots(loop.body)}
        return [op for op in loads if op.result in prefetched]

    def _held_operands(self) -> list[Load]:
        """The large tiles that only a later loop's wgmmas read. TMA spares them the way through the registers."""

        def is_held(value: Value) -> bool:
            return all(map(is_read_in_place, self.survey.users.get(value, ())))

        def is_read_in_place(by: Op) -> bool:
            if isinstance(by, Arrange):
                return len(by.dims) == len(by.result.shape) and is_held(by.result)
            return isinstance(by, Dot) and self.survey.depths[by.result] > 0 and self._is_asynchronous(self.survey, by)

        loads = (op for op in self.grid.body if isinstance(op, Load) and self.uses_wgmma and not self.resident)
        return [
            op for op in loads if byte_size(op.result, self.size) >= _SMALLEST_HELD_TMA_BYTES and is_held(op.result)
        ]

    def _sizes_in_masks(self, accesses: list[Load | Store]) -> Iterator[Value]:
        """The sizes of tensors with which an index must be compared, as it is not provably below them."""
        for op in accesses:
            for index, size in zip(op.indices, op.tensor.sizes, strict=True):
                _, is_below = self.bounds.inside(index, size)
                if not is_below:
                    yield size

    def _check(self, options: GridSchedule) -> None:
        location, arch = self.grid.location, self.variant.target.arch
        if self.overlaps and self.capability < HOPPER:
            raise ScheduleError(f"{arch} has no overlapped launches", location)
        for field, words in _UNSUPPORTED.items():
            if getattr(options, field) not in (None, 1 if field == "cluster" else False):
                raise ScheduleError(f"the Triton backend has no {words}", location, f"leave out `{field}`")
        most = _MOST_THREADS // lanes_of(self.variant.target)
        if self.warps & (self.warps - 1) or not 1 <= self.warps <= most:
            raise ScheduleError(f"Triton needs a power of two up to {most} for `warps`, not {self.warps}", location)
        for each in self.survey.steps:
            for value in results(each.op):
                if value.dtype in (E4M3, E5M2) and 0 < self.capability < ADA:
                    message = f"{value.dtype} needs sm_{ADA} or later, and this is {arch}"
                    raise BackendError(message, each.op.location, "use tc.bf16 or tc.f16")
                if elements(value, self.size) > _MOST_ELEMENTS:
                    shape = " x ".join(str(self.size(axis)) for axis in value.shape)
                    message = f"a tile of {shape} is more than Triton's {_MOST_ELEMENTS} elements"
                    raise ScheduleError(message, each.op.location, "use smaller tiles")

    def _descriptor(self, op: Load) -> Descriptor | None:
        """TMA can load an aligned matrix, if the tile needs zeros only where it lies outside the tensor."""
        storage = self.variant.storage_of(op.tensor)
        spans = {dim: index for dim, index in enumerate(op.indices) if isinstance(index, Span)}
        padded = set(self._dims_needing_zeros(op.result)) if len(op.result.shape) == 2 else set()
        suits = (
            self.capability >= HOPPER
            and self.stages > 1
            and not self.variant.wide
            and self._is_in_vectors(op)
            and not storage.broadcast
            and op.tensor not in self.written
            and (op.result.dtype.is_short or self._is_tf32_operand(op.result))
            and op.result.dtype != E8M0
            and len(op.indices) <= _TMA_RANK
            and len(spans) == len(op.result.shape) == 2
            # Triton itself cuts the contiguous axis into boxes of one swizzle's width.
            and all(self.size(span.axis) <= _TMA_BOX for dim, span in spans.items() if dim != storage.unit_dim)
            and byte_size(op.result, self.size) >= _SMALLEST_TMA_BYTES
        )
        if not suits:
            return None
        for tile_dim, (dim, span) in enumerate(spans.items()):
            if tile_dim in padded and not self._pads_outside(span, op.tensor.sizes[dim]):
                return None
        # The descriptor lists the indexed axes first, and the contiguous one last.
        order = tuple(sorted(range(len(op.indices)), key=lambda dim: (dim in spans, dim == storage.unit_dim)))
        return Descriptor(op.tensor, order, tuple(self.size(spans[dim].axis) if dim in spans else 1 for dim in order))

    def _is_tf32_operand(self, value: Value) -> bool:
        sources = (self.survey.source(operand) for dot in self.survey.dots if dot.tf32 for operand in (dot.a, dot.b))
        copied = (op.operand if isinstance(op := self.survey.definitions.get(each), Copy) else each for each in sources)
        return self.capability == HOPPER and value in map(self.survey.source, copied)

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
        """Whether all of a span's padding lies beyond the end of the tensor, where TMA gives zeros."""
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
            if storage.unit_dim is None or not isinstance(span, Span) or not (storage.aligned or self.is_in_words(op)):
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
