"""What a plan's operations act on: fragments in registers, tiles of tensors, and on-chip buffers with their stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import gcd, prod

from tilec.backends.cutedsl.plan.layout import Digit, Layout
from tilec.backends.cutedsl.plan.pipelines import Pipeline
from tilec.ir import Axis, DType, Index, Op, Shape, Span, Tensor, Value
from tilec.ir.walk import Operand, indexed_shape, tile_dims
from tilec.variant import ALIGNMENT, WORD

TMEM_LANES = 128  # the rows of a multiprocessor's TMEM; a warp reaches only its own quarter of them
LEAST_TMEM_COLUMNS = 32  # an allocation is a power of two, and at least this


@dataclass(frozen=True, eq=False)
class Fragment(Value):
    """A tile in the registers of a role's threads."""

    layout: Layout = field(default_factory=Layout)


def layout_of(value: Value) -> Layout:
    return value.layout if isinstance(value, Fragment) else Layout()


def narrowed(value: Value, dim: int, width: int) -> Fragment:
    """A subtile that the same threads hold."""
    shape = (*value.shape[:dim], Axis(value.shape[dim].name, width), *value.shape[dim + 1 :])
    return Fragment(value.dtype, shape, value.name, layout_of(value).resized(dim, width))


# Global memory


@dataclass(frozen=True)
class Slice(Operand):
    """The indices `offset + i` for `low <= i < high`. A limit that is absent excludes nothing.

    `count` is how many real elements the axis holds. It is given only if the tensor may go on beyond them.
    """

    offset: Value
    axis: Axis
    low: Value | None = None
    high: Value | None = None
    count: Value | None = None


@dataclass(frozen=True)
class Gather(Operand):
    """The indices in a vector. Only its first `high` count, and of those only the ones in `[0, size)`."""

    indices: Value
    size: Value
    high: Value | None = None


@dataclass(frozen=True)
class Access(Operand):
    """A tile of a tensor. It is empty unless `valid` holds, which covers the scalar indices."""

    tensor: Tensor
    indices: tuple[Slice | Gather | Value, ...]
    valid: Value | None = None
    stepping: int | None = None  # the position of the only index in which neighbouring accesses differ, a scalar

    @property
    def tiled(self) -> list[int]:
        """The tensor's axis for each axis of the tile; of paired gathers, the first one's."""
        dims = self.dims
        return [position for position, dim in enumerate(dims) if dim is not None and dim not in dims[:position]]

    @property
    def dims(self) -> list[int | None]:
        """The tile's axis for each axis of the tensor."""
        return tile_dims(self._plain_indices)

    @property
    def gathers(self) -> list[tuple[Gather, int]]:
        """Each with the axis of the tile that it runs along."""
        return [
            (each, dim) for each, dim in zip(self.indices, self.dims) if isinstance(each, Gather) and dim is not None
        ]

    @property
    def shape(self) -> Shape:
        return indexed_shape(self._plain_indices)

    @property
    def _plain_indices(self) -> tuple[Index, ...]:
        return tuple(
            Span(each.offset, each.axis)
            if isinstance(each, Slice)
            else each.indices
            if isinstance(each, Gather)
            else each
            for each in self.indices
        )


# Shared memory and TMEM


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tile in shared memory, or one for each stage of a pipeline. The last axis is contiguous.

    With a `panel`, a matrix is cut into panels of that many columns. Each is a column of swizzle atoms, as TMA
    and the tensor cores expect: 64 columns of bf16 give the 128-byte swizzle.
    """

    name: str
    dtype: DType
    extents: tuple[int, ...]
    panel: int | None = None
    pipeline: Pipeline | None = None
    start: int = 0  # in bytes, within a stage that several staged stores share
    widened: bool = False  # each narrow element has a word to itself

    @property
    def element_bytes(self) -> int:
        return WORD if self.widened else self.dtype.itemsize

    @property
    def bytes(self) -> int:
        return prod(self.extents) * self.element_bytes

    @property
    def alignment(self) -> int:
        """A swizzle repeats every eight rows, and TMA needs 128 bytes."""
        return max(128, 8 * self.panel * self.dtype.itemsize) if self.panel else ALIGNMENT

    def bytes_moved(self, skipped: int) -> int:
        """By a TMA copy that leaves out the last `skipped` rows."""
        return self.bytes // self.extents[0] * (self.extents[0] - skipped)

    @property
    def private(self) -> bool:
        """Whether it stays inside one role."""
        return not (self.pipeline and self.pipeline.has_barriers)


@dataclass(frozen=True, eq=False, kw_only=True)
class TmemBuffer(Buffer):
    """A matrix in TMEM, from column `offset` of the allocation. Each `height` rows lie beside the next."""

    height: int
    offset: int = 0

    @property
    def columns(self) -> int:
        """From one stage to the next."""
        used = self.bytes // self.height // 4
        return -(-used // LEAST_TMEM_COLUMNS) * LEAST_TMEM_COLUMNS


@dataclass(frozen=True)
class View(Operand):
    """One stage of a buffer, seen as a tile whose axis `i` is the buffer's axis `dims[i]`."""

    buffer: Buffer
    dims: tuple[int, ...] = (0, 1)
    stage: Value | None = None

    @property
    def in_tmem(self) -> bool:
        return isinstance(self.buffer, TmemBuffer)

    @property
    def tmem(self) -> TmemBuffer:
        assert isinstance(self.buffer, TmemBuffer)
        return self.buffer


def buffers_of(op: Op) -> list[Buffer]:
    """The buffers in shared memory or TMEM that `op` itself reads or writes."""
    return [place for place in (*op.reads, *op.writes) if isinstance(place, Buffer)]


def shared_buffers_of(op: Op) -> list[Buffer]:
    return [buffer for buffer in buffers_of(op) if not isinstance(buffer, TmemBuffer)]


@dataclass(frozen=True)
class Transfer:
    """How a fragment moves to or from shared memory: by `ldmatrix` or `stmatrix` of 8 x 8 `matrices`, or by vectors."""

    vector: int = 1
    matrices: int = 0


def transfer(view: View, layout: Layout) -> Transfer:
    """The widest instructions that move a fragment to or from a buffer."""
    buffer = view.buffer
    if buffer.panel and buffer.dtype.itemsize == 2:
        for rows, columns in (layout.axes, layout.axes[::-1]):
            has_mma_rows = rows[:1] == (Digit(8, 4),) and _starts_with_pairs(rows[1:])
            if has_mma_rows and columns[:2] == (Digit(2), Digit(4, 1)):
                return Transfer(matrices=4 if _starts_with_pairs(columns[2:]) else 2)
    if not view.dims or buffer.dtype.kind == "bool" or buffer.widened:
        return Transfer()
    contiguous = view.dims.index(len(view.dims) - 1)
    return Transfer(gcd(layout.run(contiguous), ALIGNMENT // buffer.dtype.itemsize))


def _starts_with_pairs(digits: tuple[Digit, ...]) -> bool:
    """Whether the least digit counts an even number of registers."""
    return bool(digits) and not digits[0].stride and digits[0].size % 2 == 0


@dataclass(frozen=True)
class SharedLayout:
    """Where everything lies in shared memory, in bytes. Buffers that are never live together may overlap."""

    stages: Mapping[Pipeline, int]
    offsets: Mapping[Buffer, int]
    strides: Mapping[Buffer, int]  # from one stage to the next
    barriers: Mapping[Pipeline, int]  # the full barriers, then the empty ones, 8 bytes each
    bytes: int
    private_bytes: int = 0  # each further copy of the compute role has its `private` buffers this much further on
    mailboxes: Mapping[Buffer, int] = field(default_factory=dict)  # the mbarrier that counts a buffer's bytes

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        return self.offsets[a] < self.offsets[b] + b.bytes and self.offsets[b] < self.offsets[a] + a.bytes

    @property
    def mainloop_stages(self) -> int:
        return max((count for pipeline, count in self.stages.items() if pipeline.mainloop), default=0)
