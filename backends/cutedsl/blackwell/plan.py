"""The operations that a plan for Blackwell has besides Hopper's. It has no `Mma` and no `MmaWait`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilec.backends.cutedsl.blackwell.target import LEAST_COLUMNS, TensorShape
from tilec.backends.cutedsl.plan import Buffer, BulkRead, Ring, View
from tilec.ir import For, Op, Value
from tilec.ir.walk import Operand

# Tensor memory


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorBuffer(Buffer):
    """A matrix in tensor memory, from column `offset` of the allocation. Each `height` rows lie side by side."""

    height: int
    offset: int = 0

    @property
    def columns(self) -> int:
        """From one slot to the next."""
        return -(-self.bytes // self.height // 4 // LEAST_COLUMNS) * LEAST_COLUMNS


@dataclass(frozen=True)
class TensorView(Operand):
    """A `View` of tensor memory, which the passes that look after shared memory do not see."""

    buffer: TensorBuffer
    dims: tuple[int, ...] = (0, 1)
    slot: Value | None = None


@dataclass(frozen=True, eq=False)
class AllocateColumns(Op):
    """The role's first warp takes tensor memory, writes its address to `view`, and gives up the right to more.

    If `paired`, both blocks of a pair do so together, and every other such operation must be `paired` too.
    """

    view: View
    columns: int
    paired: bool = False


@dataclass(frozen=True, eq=False)
class FindColumns(Op):
    """Reads the allocation's address, which the role's later operations use."""

    view: View


@dataclass(frozen=True, eq=False)
class FreeColumns(Op):
    """The role's first warp returns the allocation, as it must before the block exits."""

    columns: int
    paired: bool = False


@dataclass(frozen=True, eq=False)
class LoadTensor(Op):
    """`result[i] = source[i + shift]`, and waits for it."""

    result: Value
    source: TensorView
    shift: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class StoreTensor(Op):
    """`target[i] = value[i]`, and waits for it."""

    target: TensorView
    value: Value


@dataclass(frozen=True, eq=False)
class Part(Op):
    """The elements from `first` along `dim`, which each thread already holds."""

    result: Value
    operand: Value
    dim: int
    first: int


# The tensor cores


@dataclass(frozen=True, eq=False)
class TensorMma(Op):
    """One thread starts `sums = a @ b`, or `sums += a @ b` if it `adds`. Only a `Commit` tells of its end.

    If `paired`, the even block of a pair starts it for both. Each has its own `a` and `sums`, and half of
    the columns of `b`.
    """

    sums: TensorView
    a: View | TensorView
    b: View
    adds: Value | bool
    shape: TensorShape
    paired: bool = False


@dataclass(frozen=True, eq=False)
class Commit(Op):
    """Arrives once in each block that it reaches, when all of the role's `TensorMma`s so far have finished."""

    ring: Ring
    side: Literal["full", "empty"]
    slot: Value
    reach: Literal["block", "pair", "cluster"] = "block"
    paired: bool = False


@dataclass(frozen=True, eq=False)
class TensorFence(Op):
    """Keeps a thread's work on tensor memory "before" its next barrier, or "after" its last.

    For later passes, it lists the buffers that the dots which have just been waited for no longer need.
    """

    side: Literal["before", "after"]
    frees: tuple[Buffer, ...] = ()


# Pairs of blocks


@dataclass(frozen=True, eq=False)
class PairRead(BulkRead):
    """A `BulkRead` whose bytes count towards the barrier of the pair's even block.

    Under multicast, each pair reads a share of the rows, and they land in the like block of every pair.
    """


@dataclass(frozen=True, eq=False)
class ArriveAtLeader(Op):
    """Each warp arrives on a slot's empty barrier in the first block of its `group`: a pair, or the cluster."""

    ring: Ring
    slot: Value
    group: int


# Cluster launch control

ANSWER_BYTES = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class WorkLoop(For):
    """A loop whose next index is `following`, which its body defines. It ends at `range.stop`."""

    following: Value


@dataclass(frozen=True, eq=False)
class StealWork(Op):
    """Tries to cancel a cluster that has not started. The answer fills the slot in every block of this one."""

    view: View


@dataclass(frozen=True, eq=False)
class ReadWork(Op):
    """The number of the cluster that was cancelled, or `otherwise` if none was left."""

    result: Value
    view: View
    otherwise: Value
