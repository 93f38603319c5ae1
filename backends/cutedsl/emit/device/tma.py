"""Copies by TMA between global memory and swizzled buffers in shared memory."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int16, Int32, Int64
from cutlass.cute.nvgpu import cpasync

from tilec.backends.cutedsl.emit.device.roles import WarpGroup
from tilec.backends.cutedsl.emit.device.scalars import Scalar, choose, extreme, itemsize, ptx, shared_pointer
from tilec.backends.cutedsl.emit.device.shared import Shared, swizzle_bits
from tilec.backends.cutedsl.emit.device.tiles import loop, when


def proxy_fence() -> None:
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()  # ptxas 12.9 can crash if a wait for wgmmas comes straight after the fence


def swizzle_of(panel_bytes: int) -> Any:
    return cute.make_swizzle((panel_bytes // 16).bit_length() - 1, 4, 3)


def swizzled(buffer: Shared, offset: Scalar, layout: Any) -> Any:
    """A CuTe tensor that starts `offset` bytes into a buffer."""
    pointer = shared_pointer(buffer.dtype, buffer.address + offset, 128)
    return cute.make_tensor(cute.recast_ptr(pointer, swizzle_of(swizzle_bits(buffer) + 16), buffer.dtype), layout)


def tensor_map(tensor: Any, dims: tuple[int, ...], panel: int, rows: int, kind: str, **how: Any) -> tuple[Any, Any]:
    """On the host: a copy atom for boxes of `rows` x `panel` elements, and the coordinates that it takes."""
    dtype, align = tensor.element_type, 16 // itemsize(tensor.element_type)
    sizes = [Int32(extreme("max", Int64(tensor.shape[dim]), Int64(1))) for dim in dims]
    # An axis of one element may have any stride, but the descriptor takes only multiples of 16 bytes.
    strides = [choose(size > 1, Int64(tensor.stride[dim]), Int64(align)) for size, dim in zip(sizes, dims)]
    layout = cute.make_layout(tuple(sizes), stride=(1, *(cute.assume(stride, divby=align) for stride in strides[1:])))
    pointer = cute.make_ptr(dtype, tensor.iterator.toint(), cutlass.AddressSpace.gmem, assumed_align=16)
    box = cute.make_composed_layout(swizzle_of(panel * itemsize(dtype)), 0, cute.make_layout((panel, rows)))
    operation = {
        "load": cpasync.CopyBulkTensorTileG2SOp,
        "multicast": cpasync.CopyBulkTensorTileG2SMulticastOp,
        "store": cpasync.CopyBulkTensorTileS2GOp,
    }[kind](**how)
    atom, coordinates = cpasync.make_tiled_tma_atom(operation, cute.make_tensor(pointer, layout), box, (panel, rows))
    return atom, coordinates


def boxes(buffer: Shared, tma: Any, rows: int, origin: tuple[Scalar, ...], first_row: Scalar, count: int) -> Any:
    """The shared and the global side of each box in `count` rows of a buffer."""
    atom, coordinates = tma
    panel = buffer.panel or 0
    for column in range(0, buffer.extents[1], panel):
        for row in (first_row + i for i in range(0, count, rows)):
            corner = (Int32(origin[0]) + column, Int32(origin[1]) + row, *map(Int32, origin[2:]))
            moved = cute.domain_offset(corner, coordinates)[(None, None, *[0] * len(origin[2:]))]
            box = cute.group_modes(cute.local_tile(moved, (panel, rows), (0, 0)), 0, 2)
            offset = (column * buffer.extents[0] + row * panel) * itemsize(buffer.dtype)
            place = cute.group_modes(swizzled(buffer, offset, cute.make_layout((panel, rows))), 0, 2)
            yield cpasync.tma_partition(atom, 0, cute.make_layout(1), place, box)


@dataclass(frozen=True)
class PartialBoxes:
    """Only the first `real` rows of a tile matter. If they are `most` or fewer, they go in small boxes of `rows`."""

    real: Scalar
    most: int
    tma: Any
    rows: int


@dataclass(frozen=True)
class Multicast:
    """This block is number `rank` of the `blocks` that share a load. In the cluster they are `first + stride * i`."""

    rank: Scalar = 0
    blocks: int = 1
    first: Scalar = 0
    stride: int = 1

    def mask(self) -> Any:
        return Int16(Int32(sum(1 << self.stride * i for i in range(self.blocks))) << self.first)


ALONE = Multicast()


def tma_load(
    buffer: Shared,
    tma: Any,
    rows: int,
    origin: tuple[Scalar, ...],
    barrier: Any,
    multicast: Multicast = ALONE,
    skipped: int = 0,
    partial: PartialBoxes | None = None,
) -> None:
    """Starts to fill a buffer but for its last `skipped` rows. Under multicast, each block moves its share."""
    height, rank, blocks = buffer.extents[0] - skipped, multicast.rank, multicast.blocks
    share = height // blocks
    options = {"mcast_mask": multicast.mask()} if blocks > 1 else {}

    def copy(tma: Any, rows: int, first_row: Scalar, count: int) -> None:
        for place, box in boxes(buffer, tma, rows, origin, first_row, count):
            cute.copy(tma[0], box, place, tma_bar_ptr=barrier, **options)

    if partial is None:
        copy(tma, rows, rank * share, share)
        return
    moved = (partial.real + (partial.rows - 1)) & -partial.rows
    if blocks > 1:
        moved = extreme("max", moved, blocks * partial.rows)
    with when(partial.real > partial.most):
        copy(tma, rows, rank * share, share)
    with when(partial.real <= partial.most):
        with loop(rank * partial.rows, moved, blocks * partial.rows) as row:
            copy(partial.tma, partial.rows, row, partial.rows)
        with cute.arch.elect_one():
            # The barrier expects the whole tile, so the other rows count as landed. CuTe has no call for that.
            spared = (height - moved) * (buffer.extents[1] * itemsize(buffer.dtype))
            ptx("mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [$0], $1;", [], Int32(barrier.toint()), spared)


def tma_prefetch(
    buffer: Shared,
    tma: Any,
    rows: int,
    origin: tuple[Scalar, ...],
    multicast: Multicast = ALONE,
    skipped: int = 0,
) -> None:
    share = (buffer.extents[0] - skipped) // multicast.blocks
    for _, box in boxes(buffer, tma, rows, origin, multicast.rank * share, share):
        cute.prefetch(tma[0], box)


def tma_store(buffer: Shared, tma: Any, rows: int, origin: tuple[Scalar, ...], warp_group: WarpGroup) -> None:
    with when(cute.arch.make_warp_uniform(warp_group.thread >> 5) == 0):
        for place, box in boxes(buffer, tma, rows, origin, 0, buffer.extents[0]):
            cute.copy(tma[0], place, box)
        cute.arch.cp_async_bulk_commit_group()


def tma_store_wait() -> None:
    cute.arch.cp_async_bulk_wait_group(0, read=True)
