"""What a backend is given to compile, and what it must offer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tilec.ir import Empty, Map, Program, Tensor, TileSize, Value
from tilec.ir.evaluate import evaluate_host, read_arguments
from tilec.ir.functions import Number
from tilec.schedule import LARGEST_TILE, Schedule

# Unless a variant is `wide`, every size and integer argument is smaller than this in magnitude.
NARROW_LIMIT = 2**30
ALIGNMENT = 16  # bytes, that TMA and the widest vectors need
WORD = 4  # bytes, that the narrowest asynchronous copy needs


@dataclass(frozen=True)
class Storage:
    """What a variant fixes about one tensor's memory.

    It says nothing of strides that are never used: those of an axis of size 1, or of an empty tensor.
    """

    unit_dim: int | None  # the axis whose stride is 1
    alignment: int  # ALIGNMENT, WORD or 1: the address and every other stride are multiples of so many bytes
    broadcast: bool = False  # another axis, longer than 1, has stride 0

    @property
    def aligned(self) -> bool:
        return self.alignment == ALIGNMENT


@dataclass(frozen=True)
class Target:
    """A GPU: its architecture ("sm_90a", "sm_80", "gfx942", ...) and the limits that planning needs."""

    arch: str = "sm_90a"
    multiprocessors: int = 132
    shared_bytes: int = 227 * 1024  # the most that one block may have


@dataclass(frozen=True, eq=False)
class Variant:
    """A checked program with all else that its code depends on, but for the schedule."""

    program: Program
    storage: Mapping[str, Storage]  # by name: of each tensor argument, and of any `tc.empty`
    target: Target
    wide: bool = False

    def storage_of(self, tensor: Tensor) -> Storage:
        """The storage that is recorded, or what can be proved of a `tc.empty` whatever the arguments."""
        if tensor.name in self.storage:
            return self.storage[tensor.name]
        for allocated in _allocations(self.program):
            if allocated.name == tensor.name:
                return _allocated_storage(allocated, _factors(self.program, {}))
        # A workspace. The passes that add one pad its rows.
        return Storage(len(tensor.sizes) - 1, ALIGNMENT)


def describe(program: Program, arguments: Sequence[Any], target: Target) -> Variant:
    """The variant that serves a call. The arguments are already checked, and may be meta or fake tensors."""
    tensors = {p.name: a for p, a in zip(program.parameters, arguments, strict=True) if isinstance(p, Tensor)}
    storage = {name: storage_of_argument(argument) for name, argument in tensors.items()}
    inputs = read_arguments(program, arguments)
    factors = _factors(program, inputs)
    storage |= {tensor.name: _allocated_storage(tensor, factors) for tensor in _allocations(program)}

    sizes = [size for argument in tensors.values() for size in argument.shape]
    sizes += [abs(number) for value, number in inputs.items() if value.dtype.kind == "int"]
    # A count of tiles is greatest at the smallest tile, and a length padded to whole tiles at the largest.
    for values in (evaluate_host(program, inputs, lambda _: 1), evaluate_host(program, inputs, lambda _: LARGEST_TILE)):
        sizes += [values[size] for tensor in _allocations(program) for size in tensor.sizes]
    return Variant(program, storage, target, wide=max(sizes, default=0) >= NARROW_LIMIT)


def storage_of_argument(tensor: Any) -> Storage:
    shape, strides, itemsize = tuple(tensor.shape), tensor.stride(), tensor.element_size()
    used = [] if 0 in shape else [dim for dim, size in enumerate(shape) if size > 1]
    unused = [dim for dim in range(len(shape)) if dim not in used]
    # An unused stride may be taken for 1. Preferring one that is keeps a batch of 1 on the usual variant.
    units = [dim for dim in used if strides[dim] == 1] or [dim for dim in unused if strides[dim] == 1] or unused
    unit_dim = units[-1] if units else None
    others = [strides[dim] for dim in used if dim != unit_dim]
    common = 0 if 0 in shape else math.gcd(_address(tensor), *(stride * itemsize for stride in others))
    return Storage(unit_dim, _alignment_of(common), broadcast=0 in others)


def _alignment_of(size: int) -> int:
    return next(alignment for alignment in (ALIGNMENT, WORD, 1) if size % alignment == 0)


def _address(tensor: Any) -> int:
    """A tensor with no memory stands for a view of a fresh allocation."""
    if tensor.untyped_storage().device.type == "meta":
        return int(tensor.storage_offset() * tensor.element_size())
    return int(tensor.data_ptr())


def _allocations(program: Program) -> list[Tensor]:
    return [op.tensor for op in program.body if isinstance(op, Empty)]


def _allocated_storage(tensor: Tensor, factors: Mapping[Value, int]) -> Storage:
    rank = len(tensor.sizes)
    row_bytes = 0 if rank < 2 else factors.get(tensor.sizes[-1], 1) * tensor.dtype.itemsize
    return Storage(rank - 1 if rank else None, _alignment_of(row_bytes))


def _factors(program: Program, inputs: Mapping[Value, Number]) -> dict[Value, int]:
    """For host integers, a number that divides each whatever the schedule: the integer itself, if it is known."""
    values = evaluate_host(program, inputs, lambda _: 1)
    factors = {value: int(number) for value, number in values.items() if value.dtype.kind == "int"}
    scheduled: set[Value] = set()
    for op in program.body:
        if isinstance(op, TileSize) and op.tiling.fixed is None:
            scheduled.add(op.result)
        elif isinstance(op, Map) and (op.result not in values or scheduled.intersection(op.operands)):
            scheduled.add(op.result)
            parts = [factors.get(operand, 1) for operand in op.operands]
            sums = op.function in ("add", "sub", "minimum", "maximum")
            factors[op.result] = math.prod(parts) if op.function == "mul" else math.gcd(*parts) if sums else 1
    return factors


@dataclass(frozen=True)
class Binary:
    """One launch, compiled."""

    name: str
    assembly: str  # PTX, or AMDGCN
    code: bytes  # a cubin, or an hsaco


class Backend(Protocol):
    """A module that turns variants into code. Only `load`'s result needs a device."""

    def choose_schedule(self, variant: Variant, sizes: Mapping[str, int], pinned: Schedule) -> Schedule:
        """`pinned`, completed by the cost model for these dimensions and integer arguments."""

    def avoid_spills(
        self, variant: Variant, sizes: Mapping[str, int], pinned: Schedule, schedule: Schedule
    ) -> Schedule:
        """`schedule`, which completes `pinned`, or another in its place if its compiled code spills registers."""

    def emit(self, variant: Variant, schedule: Schedule) -> str:
        """A Python module that runs without tilec, or a `ScheduleError`."""

    def summarise(self, variant: Variant, schedule: Schedule, sizes: Mapping[str, int]) -> Sequence[Any]:
        """A `tilec.backends.summary.Summary` of each launch."""

    def explain(self, variant: Variant, schedule: Schedule) -> str:
        """The main decisions, and why a fast path was lost, for a person to read."""

    def binaries(self, variant: Variant, schedule: Schedule) -> list[Binary]:
        """Compiles for the variant's target, with no GPU."""

    def load(self, variant: Variant, schedule: Schedule) -> Callable[..., Any]:
        """`run(*arguments, empty=torch.empty)`, for the program's parameters, already checked."""
