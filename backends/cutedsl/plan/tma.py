"""Copies by TMA, and the tensor maps that describe them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilec.analysis.bounds import Bounds
from tilec.backends.cutedsl.plan.memory import Access, Buffer, Slice, View
from tilec.ir import I32, Op, Tensor, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import Operand
from tilec.variant import NARROW_LIMIT

LONGEST_BOX = 256
FAR = NARROW_LIMIT + 2**20  # a coordinate outside every tensor, with room for a tile on either side

Direction = Literal["load", "multicast", "store"]


@dataclass(frozen=True)
class TensorMap:
    """Describes a tensor to TMA, which moves boxes of `rows` x `panel` elements.

    `dims` orders the tensor's axes: the buffer's columns, its rows, then the others.
    """

    tensor: Tensor
    dims: tuple[int, ...]
    panel: int
    rows: int
    kind: Direction
    paired: bool = False  # for `PairTmaLoad`


@dataclass(frozen=True)
class Multicast(Operand):
    """So many `blocks` of a cluster share a load, and this one is number `rank` of them.

    Their ranks in the cluster are `stride` apart, and start at `first`, or at 0 if they are the whole cluster.
    """

    rank: Value
    blocks: int
    first: Value | None = None
    stride: int = 1


@dataclass(frozen=True)
class PartialBoxes(Operand):
    """Only the first `real` rows of a tile matter. If they are `most` or fewer, they go in the small boxes of `map`.

    Under multicast, the blocks take those boxes in rotation, and each counts the bytes of the other rows as landed.
    """

    real: Value
    most: int
    map: TensorMap


@dataclass(frozen=True, eq=False)
class TmaLoad(Op):
    """Starts to fill a stage from `origin` (in the map's order), with zeros outside the tensor.

    The bytes count towards the stage's full barrier as they land. Under multicast, each block loads only its share of
    the rows, and they land in all that share the load. The last `skipped` rows are padding, and keep what they held.
    """

    buffer: Buffer
    stage: Value
    map: TensorMap
    origin: tuple[Value, ...]
    multicast: Multicast | None = None
    skipped: int = 0
    partial: PartialBoxes | None = None

    @property
    def reads(self) -> tuple[Tensor]:
        return (self.map.tensor,)

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.buffer,)


@dataclass(frozen=True, eq=False)
class PairTmaLoad(TmaLoad):
    """A `TmaLoad` whose bytes count towards the barrier of the pair's even block.

    Under multicast, each pair loads a share of the rows, and they land in the block of the same parity in every pair.
    """


@dataclass(frozen=True, eq=False)
class TmaPrefetch(Op):
    """Asks the L2 for what the same `TmaLoad` would move. It reads nothing, and the buffer gives only the shape."""

    buffer: Buffer
    map: TensorMap
    origin: tuple[Value, ...]
    multicast: Multicast | None = None
    skipped: int = 0
    ordered = True

    @property
    def bytes(self) -> int:
        return self.buffer.bytes_moved(self.skipped)


@dataclass(frozen=True, eq=False)
class TmaStore(Op):
    """Starts to copy a stage out, dropping what is beyond the tensor. No coordinate may be negative."""

    buffer: Buffer
    stage: Value
    map: TensorMap
    origin: tuple[Value, ...]

    @property
    def reads(self) -> tuple[Buffer]:
        return (self.buffer,)

    @property
    def writes(self) -> tuple[Tensor]:
        return (self.map.tensor,)


@dataclass(frozen=True, eq=False)
class TmaStoreWait(Op):
    """The role's first warp waits until its `TmaStore`s have read their stages. A `Sync` tells the other warps."""

    ordered = True


def box_rows(share: int) -> int:
    """The highest box that divides the `share` of rows that one block moves."""
    return next(rows for rows in range(min(share, LONGEST_BOX), 0, -8) if share % rows == 0)


def tensor_map(access: Access, view: View, kind: Direction, share: int) -> TensorMap:
    rows, columns = (access.tiled[view.dims.index(stored)] for stored in (0, 1))
    others = [dim for dim in range(len(access.indices)) if dim not in (rows, columns)]
    assert view.buffer.panel
    return TensorMap(access.tensor, (columns, rows, *others), view.buffer.panel, box_rows(share), kind)


def origin_of(access: Access, described: TensorMap, builder: Builder, bounds: Bounds) -> tuple[Value, ...]:
    """The 32-bit coordinates of the tile's first element."""
    origin = []
    for dim in described.dims:
        index = access.indices[dim]
        start = index.offset if isinstance(index, Slice) else index
        assert isinstance(start, Value)
        low, high = bounds.interval(start)
        if low < -FAR or high > FAR:
            above = builder.map("maximum", start, -FAR)
            start = builder.map("minimum", above, FAR, name=f"{start.name or 'coordinate'}_clamped")
        origin.append(builder.cast(start, I32))
    return tuple(origin)
