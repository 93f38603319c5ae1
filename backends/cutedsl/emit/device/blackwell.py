"""Blackwell's tensor memory and tensor cores, pairs of blocks, and cluster launch control."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
import numpy as np
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, cpasync

from tilec.backends.cutedsl.emit.device.hopper import mma_operand, operand_type
from tilec.backends.cutedsl.emit.device.roles import WarpGroup
from tilec.backends.cutedsl.emit.device.scalars import (
    Scalar,
    choose,
    itemsize,
    ptx,
    reinterpret,
    shared_pointer,
    to_words,
)
from tilec.backends.cutedsl.emit.device.shared import Shared, load_shared
from tilec.backends.cutedsl.emit.device.tiles import (
    Layout,
    Tile,
    fragment_shape,
    from_array,
    register_indices,
    thread_index,
    when,
)
from tilec.backends.cutedsl.emit.device.tma import boxes

tcgen05 = cute.nvgpu.tcgen05
LANE_STEP = 1 << 16  # an address in tensor memory is a lane and a column, 16 bits each


@dataclass(frozen=True)
class TmemTile:
    """A matrix in tensor memory. Each `height` rows take all the lanes, and lie beside the next."""

    dtype: Any
    address: Scalar
    extents: tuple[int, int]
    height: int
    transposed: bool = False  # the tile's axes are the other way round


def tmem_pointer(dtype: Any, address: Scalar) -> Any:
    return cute.make_ptr(dtype, Int32(address), cutlass.AddressSpace.tmem, assumed_align=16)


def cta_group_of(paired: bool) -> Any:
    return tcgen05.CtaGroup.TWO if paired else tcgen05.CtaGroup.ONE


@contextmanager
def in_first_warp(warp_group: WarpGroup) -> Iterator[None]:
    with when(cute.arch.make_warp_uniform(warp_group.thread >> 5) == 0 if warp_group.threads > 32 else True):
        yield


def allocate_tmem(columns: int, holder: Shared, warp_group: WarpGroup, paired: bool = False) -> None:
    with in_first_warp(warp_group):
        cute.arch.alloc_tmem(columns, shared_pointer(Int32, holder.address, 4), is_two_cta=paired)
        cute.arch.relinquish_tmem_alloc_permit(is_two_cta=paired)


def retrieve_tmem(holder: Shared, warp_group: WarpGroup) -> Scalar:
    return load_shared(holder, (), warp_group)


def free_tmem(columns: int, address: Scalar, warp_group: WarpGroup, paired: bool = False) -> None:
    with in_first_warp(warp_group):
        cute.arch.dealloc_tmem(tmem_pointer(Float32, address), columns, is_two_cta=paired)


def tmem_fence(side: str) -> None:
    """`cute.arch` has no call for this fence."""
    ptx(f"tcgen05.fence::{side}_thread_sync;", [])


def tmem_accesses(tile: TmemTile, layout: Layout, thread: Any, shift: Sequence[int]) -> Iterator[tuple[Any, Any]]:
    """The address and each word's registers for each `tcgen05.ld` or `st` of a fragment. One takes 16 lanes a warp."""
    order = -1 if tile.transposed else 1
    (rows, columns), (down, across) = layout[::order], (shift or (0, 0))[::order]
    size, group = itemsize(tile.dtype), thread & -128
    lesser, count = register_indices(rows), len(register_indices(columns))
    for i in range(0, len(lesser), 2):
        row = lesser[i] + down
        block = (thread_index(rows, group) + row) // tile.height
        lane, j = row & 16 if tile.height == 128 else 0, 0
        while j < count:
            repeats = min(8, 1 << ((count - j) // 2).bit_length() - 1)
            column = block * tile.extents[1] + thread_index(columns, group) + across + 4 * j
            pairs = [[(i + r, j + 2 * n + c) for c in (0, 1)] for n, r in np.ndindex(repeats, 2)]
            pairs = [[each[::order] for each in pair] for pair in pairs]
            words = pairs if size == 2 else [[each] for pair in pairs for each in pair]
            yield tile.address + lane * LANE_STEP + column * size // 4, words
            j += 2 * repeats


def tmem_copy(operation: Any, address: Scalar, words: int) -> tuple[Any, Any]:
    """A warpgroup's tiled copy of `words` words for each thread, and the region of TMEM that it covers."""
    layout = cute.make_layout(((16, 4), 2 * words), stride=((LANE_STEP, 32 * LANE_STEP), 1))
    region = cute.make_tensor(tmem_pointer(Int32, address), layout)
    return tcgen05.make_tmem_copy(cute.make_copy_atom(operation, Int32), region), region


def tmem_operation(loads: bool, size: int, words: int) -> Any:
    """Eight columns of 32-bit elements are 256 bits wide, and of 16-bit ones 128."""
    if size == 2:
        return tcgen05.St16x128bOp(tcgen05.Repetition(words // 2))
    return (tcgen05.Ld16x256bOp if loads else tcgen05.St16x256bOp)(tcgen05.Repetition(words // 4))


def load_tmem(tile: TmemTile, layout: Layout, warp_group: WarpGroup, shift: Sequence[int] = ()) -> Any:
    loaded, result = [], np.empty(fragment_shape(layout), object)
    for address, words in tmem_accesses(tile, layout, warp_group.thread, shift):
        tiled_copy, region = tmem_copy(tmem_operation(True, 4, len(words)), address, len(words))
        mine = tiled_copy.get_slice(warp_group.thread & 127)
        registers = cute.make_rmem_tensor(mine.partition_D(cute.make_identity_tensor(region.shape)).shape, Int32)
        cute.copy(tiled_copy, mine.partition_S(region), registers)
        loaded.append((words, registers))
    cute.arch.fence_view_async_tmem_load()
    for words, registers in loaded:
        for i, (position,) in enumerate(words):
            result[position] = reinterpret(registers[i], Float32)
    return from_array(result)


def store_tmem(tile: TmemTile, x: Tile, layout: Layout, warp_group: WarpGroup, shift: Sequence[int] = ()) -> None:
    for address, words in tmem_accesses(tile, layout, warp_group.thread, shift):
        tiled_copy, region = tmem_copy(tmem_operation(False, itemsize(tile.dtype), len(words)), address, len(words))
        mine = tiled_copy.get_slice(warp_group.thread & 127)
        registers = cute.make_rmem_tensor(mine.partition_S(cute.make_identity_tensor(region.shape)).shape, Int32)
        for i, positions in enumerate(words):
            registers[i] = to_words([x.registers[position] for position in positions])[0]
        cute.copy(tiled_copy, registers, mine.partition_D(region))
    cute.arch.fence_view_async_tmem_store()


def tiled_umma(a: Shared | TmemTile, b: Shared, height: int, width: int, paired: bool) -> Any:
    from cutlass.utils.blackwell_helpers import make_trivial_tiled_mma

    held = isinstance(a, TmemTile)
    a_major = OperandMajorMode.K if isinstance(a, TmemTile) or a.dims[1] == 1 else OperandMajorMode.MN
    b_major = OperandMajorMode.K if b.dims[0] == 1 else OperandMajorMode.MN
    source, shape = tcgen05.OperandSource.TMEM if held else tcgen05.OperandSource.SMEM, (height * (1 + paired), width)
    dtypes = operand_type(a.dtype), operand_type(b.dtype)
    return make_trivial_tiled_mma(*dtypes, a_major, b_major, Float32, cta_group_of(paired), shape, source)


def by_instruction(operand: Any, depth: int) -> Any:
    """One block's rows of an operand, as ((rows, the depth of an instruction), 1, instructions)."""
    return cute.tiled_divide(operand, (cute.size(operand, mode=[0]), depth))


def umma(
    accumulator: TmemTile,
    a: Shared | TmemTile,
    b: Shared,
    warp_group: WarpGroup,
    width: int,
    accumulates: Scalar = False,
    paired: bool = False,
) -> None:
    """Starts `accumulator = a @ b`, or `+=` if it `accumulates`. In a pair, `b` is this block's half of the columns."""
    rows, columns = accumulator.extents
    height, depth = accumulator.height, b.extents[b.dims[0]]
    step = 32 // itemsize(b.dtype)
    with in_first_warp(warp_group):
        tiled = tiled_umma(a, b, height, width, paired)
        c_layout = tiled.make_fragment_C(tiled.partition_shape_C((height * (1 + paired), width))).layout
        for m, n in np.ndindex(rows // height, columns // width):
            if isinstance(a, Shared):
                a_fragment = tiled.make_fragment_A(by_instruction(mma_operand(a, 0, m * height, height), step))
            else:
                fragment = tiled.make_fragment_A(tiled.partition_shape_A((height, depth))).layout
                a_fragment = cute.make_tensor(tmem_pointer(a.dtype, a.address + m * depth * 8 // step), fragment)
            b_fragment = tiled.make_fragment_B(
                by_instruction(mma_operand(b, 1, n * width, width // (1 + paired)), step)
            )
            c_fragment = cute.make_tensor(
                tmem_pointer(Float32, accumulator.address + m * columns + n * width), c_layout
            )
            for k in range(depth // step):
                tiled.set(tcgen05.Field.ACCUMULATE, Boolean(k > 0 or accumulates))
                cute.gemm(tiled, c_fragment, a_fragment[None, None, k], b_fragment[None, None, k], c_fragment)


def cluster_layout(cluster: int, paired: bool) -> Any:
    """A cluster's blocks by (half of a pair, rows, columns, depth). They differ in rows, and share second operands."""
    return cute.tiled_divide(cute.make_layout((cluster, 1, 1)), (1 + paired,))


def pair_tma_load(
    buffer: Shared, tma: Any, rows: int, origin: tuple[Scalar, ...], barrier: Any, pairs: int = 1, skipped: int = 0
) -> None:
    """The copy atom itself sends the bytes to the barrier of the pair's even block."""
    share, first, multicast = (buffer.extents[0] - skipped) // pairs, 0, {}
    if pairs > 1:
        blocks = cluster_layout(2 * pairs, True)
        mine = blocks.get_flat_coord(cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster()))
        first, multicast = mine[1] * share, {"mcast_mask": cpasync.create_tma_multicast_mask(blocks, mine, 1)}
    for place, box in boxes(buffer, tma, rows, origin, first, share):
        cute.copy(tma[0], box, place, tma_bar_ptr=barrier, **multicast)


def try_cancel(response: Shared, barrier: Any, cluster: int) -> None:
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        cute.arch.issue_clc_query(barrier, shared_pointer(Int32, response.address, 16), multicast=cluster > 1)


def query_cancel(response: Shared, otherwise: Scalar, cluster: int) -> Scalar:
    block, _, _, cancelled = cute.arch.clc_response(shared_pointer(Int32, response.address, 16))
    return cute.arch.make_warp_uniform(choose(cancelled != 0, block >> cluster.bit_length() - 1, otherwise))
