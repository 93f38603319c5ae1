"""The plan: a launch as roles of warps, with every buffer, barrier and wait written out.

The emitter prints a plan and the simulator executes it; neither decides anything. A role's body holds
the operations below, and of the tile IR `Const`, `Map`, `Iota`, `Arrange`, `For` (never reversed) and
`If`, and those `Reduce`s and `Scan`s that stay inside a warp.

Every tile is a `Fragment` of fixed, padded extents. What an operation leaves in the padding is
unspecified unless it says otherwise.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Literal

from tilec.backends.cutedsl.layout import Layout, MmaShape
from tilec.ir import Axis, Block, DType, Grid, Op, Reduce, Scan, Tensor, Value
from tilec.ir.walk import Operand, walk
from tilec.schedule import GridSchedule


@dataclass(frozen=True, eq=False)
class Fragment(Value):
    """A tile in the registers of a role's threads."""

    layout: Layout = field(default_factory=Layout)


def layout_of(value: Value) -> Layout:
    return value.layout if isinstance(value, Fragment) else Layout()


# Global memory


@dataclass(frozen=True)
class Cut(Operand):
    """The indices `offset + i` for `low <= i < high`; an absent limit excludes none of the extent.

    `count` is how many real elements the axis holds, given only if the tensor may go on beyond them.
    """

    offset: Value
    axis: Axis
    low: Value | None = None
    high: Value | None = None
    count: Value | None = None


@dataclass(frozen=True)
class Gather(Operand):
    """The indices in a vector, of which those count that are among its first `high` and in `[0, size)`."""

    indices: Value
    size: Value
    high: Value | None = None


@dataclass(frozen=True)
class Access(Operand):
    """A tile of a tensor. It is empty unless `valid` holds, which covers the scalar indices."""

    tensor: Tensor
    indices: tuple[Cut | Gather | Value, ...]
    valid: Value | None = None

    @property
    def tiled(self) -> list[int]:
        """The tensor's axis for each axis of the tile."""
        return [dim for dim, index in enumerate(self.indices) if not isinstance(index, Value)]


@dataclass(frozen=True, eq=False)
class Read(Op):
    """Global memory to registers, `vector` elements at a time, and zeros outside the access."""

    result: Value
    access: Access
    vector: int = 1
    aligned: Value | None = None  # unless it holds, one at a time


@dataclass(frozen=True, eq=False)
class Write(Op):
    """Registers to global memory. Of threads that hold copies, one writes. The L2 evicts `streaming` lines first."""

    access: Access
    value: Value
    vector: int = 1
    streaming: bool = False


@dataclass(frozen=True, eq=False)
class Fill(Op):
    """The operand, with `fill` from element `count` of `dim` onwards."""

    result: Value
    operand: Value
    dim: int
    count: Value
    fill: int | float


# Shared memory


@dataclass(frozen=True, eq=False)
class Ring:
    """Slots that are used in rotation. Each role counts its own way round.

    A slot has a "full" barrier that expects `fillers` arrivals and an "empty" one that expects
    `drainers`. A ring that stays inside one role has no barriers, and zero for both.
    """

    name: str
    fillers: int = 0
    drainers: int = 0


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tile in shared memory, or one for each slot of a ring. The last axis is contiguous.

    With a `panel`, a matrix is cut into column panels of that many elements, each swizzled as the
    copy engine and the tensor cores expect.
    """

    name: str
    dtype: DType
    extents: tuple[int, ...]
    panel: int | None = None
    ring: Ring | None = None

    @property
    def bytes(self) -> int:
        return prod(self.extents) * self.dtype.itemsize

    def bytes_moved(self, skipped: int) -> int:
        """By a bulk copy that leaves out the last `skipped` rows."""
        return self.bytes // self.extents[0] * (self.extents[0] - skipped)

    @property
    def private(self) -> bool:
        """Whether it stays inside one role."""
        return not (self.ring and self.ring.fillers)


@dataclass(frozen=True)
class View(Operand):
    """A buffer seen as a tile, whose axis `i` is the buffer's axis `dims[i]`."""

    buffer: Buffer
    dims: tuple[int, ...]
    slot: Value | None = None


@dataclass(frozen=True)
class Transfer:
    """How a fragment moves to or from a buffer: 8 x 8 `matrices` an instruction, or else vectors."""

    vector: int = 1
    matrices: int = 0


@dataclass(frozen=True, eq=False)
class ReadShared(Op):
    """`result[i] = view[i + shift]`, unspecified where that is outside the buffer."""

    result: Value
    view: View
    shift: tuple[int, ...] = ()
    transfer: Transfer = Transfer()


@dataclass(frozen=True, eq=False)
class WriteShared(Op):
    """`view[i] = value[i + shift]`, for all of the buffer."""

    view: View
    value: Value
    shift: tuple[int, ...] = ()
    transfer: Transfer = Transfer()


@dataclass(frozen=True, eq=False)
class ClearShared(Op):
    """Zeroes a matrix from element `count` of the view's axis `dim` onwards."""

    view: View
    dim: int
    count: Value


@dataclass(frozen=True, eq=False)
class CopyOut(Op):
    """`access[i + shift] = view[i]`, by the role's threads: the slow way for what `BulkWrite` cannot clip."""

    access: Access
    view: View
    shift: tuple[int, ...]


# The copy engine (TMA)


@dataclass(frozen=True)
class TensorMap:
    """Describes a tensor to the copy engine, which moves boxes of `rows` x `panel` elements.

    `dims` orders the tensor's axes: the buffer's columns, its rows, then the others.
    """

    tensor: Tensor
    dims: tuple[int, ...]
    panel: int
    rows: int
    kind: Literal["read", "multicast", "write"]
    paired: bool = False  # for Blackwell's `PairRead`


@dataclass(frozen=True)
class Strips(Operand):
    """Only the first `real` rows of a tile matter. If they are `most` or fewer, they go in the boxes of `map`.

    The blocks of a cluster take those in turn, and each counts the bytes of the other rows as landed.
    """

    real: Value
    most: int
    map: TensorMap


@dataclass(frozen=True, eq=False)
class BulkRead(Op):
    """Starts to fill a ring's slot from `origin` (in the map's order), with zeros outside the tensor.

    The bytes count towards the slot's full barrier as they land. Under multicast, block `rank` of a
    cluster reads only its share of the rows, and they land in every block of the cluster.
    The last `skipped` rows are padding, and keep what they held.
    """

    buffer: Buffer
    slot: Value
    map: TensorMap
    origin: tuple[Value, ...]
    rank: Value | None = None
    skipped: int = 0
    strips: Strips | None = None


@dataclass(frozen=True, eq=False)
class BulkPrefetch(Op):
    """Asks the L2 for what the same `BulkRead` would move. The buffer gives only the tile's shape."""

    buffer: Buffer
    map: TensorMap
    origin: tuple[Value, ...]
    rank: Value | None = None
    skipped: int = 0

    @property
    def bytes(self) -> int:
        return self.buffer.bytes_moved(self.skipped)


@dataclass(frozen=True, eq=False)
class BulkWrite(Op):
    """Starts to copy a slot out, dropping what is beyond the tensor. No coordinate may be negative."""

    buffer: Buffer
    slot: Value
    map: TensorMap
    origin: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class BulkWait(Op):
    """The role's first warp waits until its `BulkWrite`s have read their slots. A `Sync` tells the rest."""


# Ordering


@dataclass(frozen=True, eq=False)
class Advance(Op):
    """Gives this role's next (slot, phase) of a ring. The phase starts at 0 and flips each time round."""

    results: tuple[Value, Value]
    ring: Ring


@dataclass(frozen=True, eq=False)
class Wait(Op):
    """Waits until a slot is full in this phase, or was emptied in the one before (at once, the first time)."""

    ring: Ring
    side: Literal["full", "empty"]
    slot: Value
    phase: Value


@dataclass(frozen=True, eq=False)
class Arrive(Op):
    """Each warp of the role arrives once, in every block of the cluster if `everywhere`.

    The barrier then also waits for `bytes` from the copy engine.
    """

    ring: Ring
    side: Literal["full", "empty"]
    slot: Value
    bytes: int = 0
    everywhere: bool = False


@dataclass(frozen=True, eq=False)
class Sync(Op):
    """A barrier among the role's threads."""


@dataclass(frozen=True, eq=False)
class Fence(Op):
    """Orders this thread's accesses to shared memory before those of the copy engine and tensor cores."""


@dataclass(frozen=True, eq=False)
class Pin(Op):
    """Does nothing, but ptxas moves no load below it and no arithmetic above it."""


@dataclass(frozen=True, eq=False)
class Identity(Op):
    """The block's number in the launch, or which copy of its role this is. Clusters are consecutive blocks."""

    result: Value
    of: Literal["block", "copy"]


# Arithmetic that involves shared memory


@dataclass(frozen=True, eq=False)
class Mma(Op):
    """Starts `a @ b + accumulator` on the tensor cores. Its operands are in use until an `MmaWait`.

    If `transposed` they compute `(b.T @ a.T).T`, which `shape` then describes. Only the operand that
    they take first may be in registers. An unfinished result may be the next one's accumulator.
    """

    result: Value
    a: Value | View
    b: Value | View
    accumulator: Value | None
    shape: MmaShape
    transposed: bool = False
    copied: bool = False  # the operand in registers was also stored, so the instruction takes a copy


@dataclass(frozen=True, eq=False)
class MmaWait(Op):
    """Waits until at most the `pending` latest `Mma`s are unfinished.

    For later passes, it lists the results that may be read after it and the buffers that it `frees`.
    """

    pending: int
    ready: tuple[Value, ...] = ()
    frees: tuple[Buffer, ...] = ()


@dataclass(frozen=True, eq=False)
class FmaDot(Op):
    """`a @ b + accumulator` in true f32, by each thread for its own elements."""

    result: Value
    a: View
    b: View
    accumulator: Value | None


@dataclass(frozen=True, eq=False, kw_only=True)
class WarpsReduce(Reduce):
    """A reduction across warps: they write `scratch`, `Sync`, and read it."""

    scratch: Buffer


@dataclass(frozen=True, eq=False, kw_only=True)
class WarpsScan(Scan):
    """A scan across warps: they write `scratch`, `Sync`, and read it."""

    scratch: Buffer


def buffers_of(op: Op) -> list[Buffer]:
    """The buffers that `op` itself names."""
    named = [getattr(op, name, None) for name in ("view", "a", "b", "buffer", "scratch")]
    direct = [item.buffer if isinstance(item, View) else item for item in named if isinstance(item, (View, Buffer))]
    return [*direct, *getattr(op, "frees", ())]


@dataclass(frozen=True)
class Role:
    """`copies` teams of `warps` warps, each of which runs `body`. Roles take a block's warps in order."""

    name: str
    warps: int
    body: Block
    copies: int = 1
    registers: int | None = None  # for each thread, if the roles trade registers


@dataclass(frozen=True)
class Memory:
    """Where everything lies in shared memory, in bytes. Buffers that are never live together may overlap."""

    slots: Mapping[Ring, int]
    offsets: Mapping[Buffer, int]
    strides: Mapping[Buffer, int]  # from one slot to the next
    barriers: Mapping[Ring, int]  # the full barriers, then the empty ones, 8 bytes each
    bytes: int
    private_bytes: int = 0  # each further copy of the first role has its `private` buffers this much further on


@dataclass(frozen=True)
class Plan:
    """One launch. Barriers are set up before the roles start, and a block exits when its own roles have ended."""

    grid: Grid
    options: GridSchedule  # with every choice made
    setup: Block  # scalars that the host computes for the launch, `blocks` among them
    blocks: Value
    cluster: int
    roles: tuple[Role, ...]
    memory: Memory
    notes: tuple[str, ...] = ()  # the reasons, for `tilec explain`
    prefetch: Block = ()  # what the loader does while the previous kernel finishes
    tenants: int = 1  # blocks of the plan that are launched as one, each with its own warps and shared memory

    @property
    def ops(self) -> list[Op]:
        """Of every role, at any depth."""
        return [op for role in self.roles for op in walk(role.body)]

    @property
    def warps(self) -> int:
        """All of the block's warps: whole warpgroups, if registers are traded."""
        used = sum(role.warps * role.copies for role in self.roles)
        return -(-used // 4) * 4 if self.roles[0].registers else used
