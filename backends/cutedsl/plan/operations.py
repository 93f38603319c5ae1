"""What a role's threads do themselves: loads, stores, arithmetic, and the barriers and fences among them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilec.backends.cutedsl.plan.layout import Layout
from tilec.backends.cutedsl.plan.memory import Access, Buffer, Transfer, View
from tilec.backends.cutedsl.plan.mma import TiledMma
from tilec.backends.cutedsl.plan.tma import Multicast
from tilec.ir import Atomic, Const, Fold, Map, Op, Reduce, Scan, Tensor, Value
from tilec.ir.walk import Operand

# Global memory


@dataclass(frozen=True)
class Overlap(Operand):
    """Element `i` of a load, along the axis `dim`, is element `i + shift` of `tile`, which has the same layout."""

    tile: Value
    dim: int
    shift: int


@dataclass(frozen=True, eq=False)
class LoadGlobal(Op):
    """Global memory to registers, `vector` elements at a time, with zeros outside the access."""

    result: Value
    access: Access
    vector: int = 1
    aligned: Value | None = None  # unless it holds, the elements come one at a time
    overlap: Overlap | None = None  # what a thread holds of that is not loaded again
    once: bool = False  # of the threads that hold copies, all but the first get zeros

    @property
    def reads(self) -> tuple[Tensor]:
        return (self.access.tensor,)


@dataclass(frozen=True, eq=False)
class AsyncLoad(LoadGlobal):
    """A load that a producer will bring into shared memory ahead of its use. `specialise_warps` expands it."""

    method: Literal["tma", "cp.async"] = "tma"
    operand: bool = False  # the tensor cores read it where it lands
    summed: tuple[int, ...] = ()  # the axes whose padding must really be zero
    multicast: Multicast | None = None
    real: tuple[Value | None, ...] = (None, None)  # for each axis of the grid that may be short, its real elements


@dataclass(frozen=True, eq=False)
class PrefetchGlobal(Op):
    """Asks the L2 for a tile, by one address for each `vector` elements of `layout`. It reads nothing."""

    access: Access
    layout: Layout
    vector: int
    ordered = True


@dataclass(frozen=True, eq=False)
class StoreGlobal(Op):
    """Registers to global memory. Of the threads that hold copies of an element, one stores it."""

    access: Access
    value: Value
    vector: int = 1
    streaming: bool = False  # the L2 evicts its lines first
    unordered: bool = False  # it is atomic, or the grid never reads the tensor and an iteration writes no element twice
    atomic: Atomic | None = None  # `red`: the L2 combines the value with what is there

    @property
    def writes(self) -> tuple[Tensor]:
        return (self.access.tensor,)


# Shared memory


@dataclass(frozen=True, eq=False)
class LoadShared(Op):
    """`result[i] = view[i + shift]`, unspecified where that is outside the buffer."""

    result: Value
    view: View
    shift: tuple[int, ...] = ()
    transfer: Transfer = Transfer()

    @property
    def reads(self) -> tuple[Buffer]:
        return (self.view.buffer,)


@dataclass(frozen=True, eq=False)
class StoreShared(Op):
    """`view[i] = value[i + shift]`, for all of the buffer."""

    view: View
    value: Value
    shift: tuple[int, ...] = ()
    transfer: Transfer = Transfer()

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.view.buffer,)


@dataclass(frozen=True, eq=False)
class ClearShared(Op):
    """Zeroes a matrix from element `count` of the view's axis `dim` onwards."""

    view: View
    dim: int
    count: Value

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.view.buffer,)


@dataclass(frozen=True, eq=False)
class CopyToGlobal(Op):
    """`access[i + shift] = view[i]`, by the role's threads. It is the slow way for what a `TmaStore` cannot clip."""

    access: Access
    view: View
    shift: tuple[int, ...]

    @property
    def reads(self) -> tuple[Buffer]:
        return (self.view.buffer,)

    @property
    def writes(self) -> tuple[Tensor]:
        return (self.access.tensor,)


# Order among a role's threads


@dataclass(frozen=True, eq=False)
class Sync(Op):
    """A barrier among the threads of one copy of the role: its named barrier, or `__syncwarp` for a single warp."""

    ordered = True


@dataclass(frozen=True, eq=False)
class Receive(Op):
    """Waits at the buffer's mailbox until the cluster's blocks have stored all of it in this one."""

    buffer: Buffer
    ordered = True


@dataclass(frozen=True, eq=False)
class Turn(Op):
    """A step of the order barrier by which a role's warpgroups take the tensor cores one after another.

    Warpgroup `g` may "take" its turn at named barrier `barrier + g` once the one before it has come there to "pass"
    its own. To "open" gives the first warpgroup a turn, and to "close" uses up the one that is left at the end.
    A warpgroup that has its turn must wait for no other, as those may be held up behind it.
    """

    step: Literal["open", "take", "pass", "close"]
    barrier: int
    ordered = True


@dataclass(frozen=True, eq=False)
class ProxyFence(Op):
    """`fence.proxy.async`: orders this thread's accesses to shared memory before those of TMA and the tensor cores."""

    ordered = True


@dataclass(frozen=True, eq=False)
class SchedulingBarrier(Op):
    """Does nothing, but ptxas moves no load below it and no arithmetic above it.

    Of several that follow each other in one basic block, ptxas keeps only the first, unless they are `strict`.
    """

    strict: bool = False
    ordered = True


@dataclass(frozen=True, eq=False)
class Materialise(Op):
    """Does nothing, but ptxas must have computed and packed this 16-bit tile before the next dot starts."""

    operand: Value
    ordered = True


# Scalars


@dataclass(frozen=True, eq=False)
class Identity(Op):
    """Where the thread is.

    "block" is the block's number among the launch's "blocks", and a cluster is consecutive blocks. "packed" is the
    number of a packed CTA within its block, "warp" that of the warp within its CTA, and "copy" that of the role's copy.
    """

    result: Value
    of: Literal["block", "blocks", "packed", "warp", "copy"]


@dataclass(frozen=True)
class Divisor(Operand):
    """An i32 of at least 0, where 0 acts as 1. The host may have computed its `reciprocal`, `2**62 // value + 1`."""

    value: Value
    reciprocal: Value | None = None


@dataclass(frozen=True, eq=False)
class Reciprocal(Op):
    """On the host: the i64 `reciprocal` of a `Divisor` with this value."""

    result: Value
    value: Value


@dataclass(frozen=True, eq=False)
class FastDivide(Op):
    """The quotient or the `remainder` of an i32 of at least 0, by multiplying with the divisor's reciprocal."""

    result: Value
    dividend: Value
    divisor: Divisor
    remainder: bool = False


@dataclass(frozen=True)
class Bands(Operand):
    """An order of `rows` rows of tiles that goes down `height` rows before it goes across. A band has `size` tiles."""

    rows: Value
    height: int
    size: Divisor


@dataclass(frozen=True, eq=False)
class TileOrder(Op):
    """A work item's position along each of the grid's axes.

    They are its digits, the last one fastest, where `counts` has the radices of all but the first. With `bands`,
    the last digit numbers the tiles of the last two axes together, and gives two results.
    """

    results: tuple[Value, ...]
    item: Value
    counts: tuple[Divisor, ...]
    bands: Bands | None = None


def is_scalar_arithmetic(op: Op) -> bool:
    """Whether an operation only computes scalars from scalars, and so may go anywhere after its operands."""
    return isinstance(op, (Const, Identity, FastDivide, TileOrder)) or (isinstance(op, Map) and not op.result.shape)


# Arithmetic on tiles


@dataclass(frozen=True, eq=False)
class MaskTail(Op):
    """The operand, with `fill` from element `count` of `dim` onwards."""

    result: Value
    operand: Value
    dim: int
    count: Value
    fill: int | float
    branches: bool = True  # round the mask, if the tile is full


@dataclass(frozen=True, eq=False)
class Rescale(Op):
    """`operand * factor`, in f32. A warp whose factors are all exactly 1 branches round the multiplications."""

    result: Value
    operand: Value
    factor: Value


@dataclass(frozen=True, eq=False)
class Subtile(Op):
    """`result[i] = operand[i + first]` along `dim`, where each thread already holds those elements.

    The two layouts differ only in that axis's last digit of registers. Elements outside the operand are unspecified.
    """

    result: Value
    operand: Value
    dim: int
    first: int


@dataclass(frozen=True, eq=False)
class ThreadSum(Op):
    """Each thread's sum of its own elements along `dim`. The result has one element there for each such thread."""

    result: Value
    operand: Value
    dim: int


@dataclass(frozen=True, eq=False)
class Mma(Op):
    """Starts `a @ b + accumulator` on the tensor cores. Its operands are in use until an `MmaWait`.

    Only the instruction's A operand may be in registers. An unfinished result may be the next one's accumulator.
    """

    result: Value
    a: Value | View
    b: Value | View
    accumulator: Value | None
    tiled: TiledMma
    zeros: int = 0  # how many different opaque zeros make its copy of a register operand; see `copy_operands`
    overwrites: Value | None = None  # a result that nothing needs any more, whose registers this one takes

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(operand.buffer for operand in (self.a, self.b) if isinstance(operand, View))


@dataclass(frozen=True, eq=False)
class MmaWait(Op):
    """Waits until at most the `pending` latest `Mma`s are unfinished.

    It lists the results that are `ready` after it, and the buffers that were read until then, which it `frees`.
    """

    pending: int
    ready: tuple[Value, ...] = ()
    frees: tuple[Buffer, ...] = ()
    ordered = True

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.frees


@dataclass(frozen=True, eq=False)
class FmaDot(Op):
    """`a @ b + accumulator` in true f32, by each thread for its own elements."""

    result: Value
    a: View
    b: View
    accumulator: Value | None

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.a.buffer, self.b.buffer


@dataclass(frozen=True, eq=False)
class WarpMma(Op):
    """`a @ b + accumulator` by `mma.sync`. The threads load the operands that are views, a step at a time."""

    result: Value
    a: Value | View
    b: Value | View
    accumulator: Value | None
    tiled: TiledMma

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(operand.buffer for operand in (self.a, self.b) if isinstance(operand, View))


@dataclass(frozen=True, eq=False, kw_only=True)
class AcrossWarps(Op):
    """The warps write their totals to `scratch`, meet at a barrier or its mailbox, and read each other's."""

    scratch: Buffer

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.scratch,)


@dataclass(frozen=True, eq=False, kw_only=True)
class ReduceAcrossWarps(AcrossWarps, Reduce):
    """A `Reduce` along an axis that is spread over several warps."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ScanAcrossWarps(AcrossWarps, Scan):
    """A `Scan` along an axis that is spread over several warps."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldAcrossWarps(AcrossWarps, Fold):
    """A `Fold` along an axis that is spread over several warps."""
