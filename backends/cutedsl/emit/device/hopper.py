"""Hopper's asynchronous units: barriers in shared memory, TMA and the tensor cores."""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
import numpy as np
from cutlass import Float32, Int16, Int32, Int64
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup

from tilec.backends.cutedsl.emit.device.collectives import WarpGroup
from tilec.backends.cutedsl.emit.device.scalars import Scalar, choose, extreme, itemsize, pack, ptx, typed
from tilec.backends.cutedsl.emit.device.shared import Shared, swizzle_bits
from tilec.backends.cutedsl.emit.device.tiles import Tile, Variable, assign, from_array, loop, value, when


def shared_pointer(dtype: Any, address: Scalar, alignment: int) -> Any:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=alignment)


@dataclass(frozen=True)
class Pipeline:
    """Stages in rotation. At `address` is a "full" barrier for each, and then an "empty" one."""

    stages: int
    address: Scalar = None


def barrier_of(pipeline: Pipeline, side: str, stage: Scalar) -> Any:
    return shared_pointer(Int64, pipeline.address + (0 if side == "full" else 8 * pipeline.stages) + stage * 8, 8)


def initialise(pipeline: Pipeline, full_arrivals: int, empty_arrivals: int) -> None:
    for stage in range(pipeline.stages):
        cute.arch.mbarrier_init(barrier_of(pipeline, "full", stage), full_arrivals)
        cute.arch.mbarrier_init(barrier_of(pipeline, "empty", stage), empty_arrivals)


class PipelineState:
    """One role's place in a pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.stages, self.stage, self.phase = pipeline.stages, Variable(Int32, (), 0), Variable(Int32, (), 0)


def advance(state: PipelineState) -> tuple[Scalar, Scalar]:
    stage, phase = value(state.stage), value(state.phase)
    wraps = stage == state.stages - 1
    assign(state.stage, choose(wraps, 0, stage + 1))
    assign(state.phase, choose(wraps, phase ^ 1, phase))
    return stage, phase


def wait(pipeline: Pipeline, side: str, stage: Scalar, phase: Scalar) -> None:
    cute.arch.mbarrier_wait(barrier_of(pipeline, side, stage), phase if side == "full" else phase ^ 1)


def acquire(pipeline: Pipeline, stage: Scalar, phase: Scalar, expect: int = 0) -> None:
    wait(pipeline, "empty", stage, phase)
    if expect:
        barrier = barrier_of(pipeline, "full", stage)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, expect)


def acquire_all(pipeline: Pipeline, state: PipelineState) -> None:
    with loop(0, pipeline.stages):
        wait(pipeline, "empty", *advance(state))


def arrive(pipeline: Pipeline, side: str, stage: Scalar, warp_group: WarpGroup, cluster: int = 1) -> None:
    """One arrival for this warp, in each of the `cluster` blocks."""
    barrier, lane = barrier_of(pipeline, side, stage), warp_group.thread & 31
    cute.arch.sync_warp()
    with when(lane < cluster):
        cute.arch.mbarrier_arrive(barrier, lane if cluster > 1 else None)


def fence() -> None:
    cute.arch.fence_proxy("async.shared", space="cta")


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


def boxes(buffer: Shared, copier: Any, rows: int, origin: tuple[Scalar, ...], first_row: Scalar, count: int) -> Any:
    """The shared and the global side of each box in `count` rows of a buffer."""
    (atom, coordinates), panel = copier, buffer.panel or 0
    for column in range(0, buffer.extents[1], panel):
        for row in (first_row + i for i in range(0, count, rows)):
            corner = (Int32(origin[0]) + column, Int32(origin[1]) + row, *map(Int32, origin[2:]))
            moved = cute.domain_offset(corner, coordinates)[(None, None, *[0] * len(origin[2:]))]
            box = cute.group_modes(cute.local_tile(moved, (panel, rows), (0, 0)), 0, 2)
            offset = (column * buffer.extents[0] + row * panel) * itemsize(buffer.dtype)
            place = cute.group_modes(swizzled(buffer, offset, cute.make_layout((panel, rows))), 0, 2)
            yield cpasync.tma_partition(atom, 0, cute.make_layout(1), place, box)


def tma_load(
    buffer: Shared,
    copier: Any,
    rows: int,
    origin: tuple[Scalar, ...],
    barrier: Any,
    rank: Scalar = 0,
    cluster: int = 1,
    skipped: int = 0,
    strips: tuple[Scalar, int, Any, int] | None = None,
) -> None:
    """`strips` has the rows that matter, the most that go in smaller boxes, and those boxes' copier and height."""
    height = buffer.extents[0] - skipped
    multicast = {"mcast_mask": Int16((1 << cluster) - 1)} if cluster > 1 else {}

    def copy(copier: Any, rows: int, first: Scalar, count: int) -> None:
        for place, box in boxes(buffer, copier, rows, origin, first, count):
            cute.copy(copier[0], box, place, tma_bar_ptr=barrier, **multicast)

    if strips is None:
        copy(copier, rows, rank * (height // cluster), height // cluster)
        return
    real, most, narrow, step = strips
    moved = (real + (step - 1)) & -step
    with when(real > most):
        copy(copier, rows, rank * (height // cluster), height // cluster)
    with when(real <= most):
        with loop(rank * step, moved, cluster * step) as row:
            copy(narrow, step, row, step)
        with cute.arch.elect_one():
            spared = (height - moved) * (buffer.extents[1] * itemsize(buffer.dtype))
            ptx("mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [$0], $1;", [], Int32(barrier.toint()), spared)


def tma_prefetch(
    buffer: Shared,
    copier: Any,
    rows: int,
    origin: tuple[Scalar, ...],
    rank: Scalar = 0,
    cluster: int = 1,
    skipped: int = 0,
) -> None:
    share = (buffer.extents[0] - skipped) // cluster
    for _, box in boxes(buffer, copier, rows, origin, rank * share, share):
        cute.prefetch(copier[0], box)


def tma_store(buffer: Shared, copier: Any, rows: int, origin: tuple[Scalar, ...], warp_group: WarpGroup) -> None:
    with when(cute.arch.make_warp_uniform(warp_group.thread >> 5) == 0):
        for place, box in boxes(buffer, copier, rows, origin, 0, buffer.extents[0]):
            cute.copy(copier[0], place, box)
        cute.arch.cp_async_bulk_commit_group()


def tma_store_wait() -> None:
    cute.arch.cp_async_bulk_wait_group(0, read=True)


def mma_operand(buffer: Shared, outer: int, start: Scalar, extent: int) -> Any:
    """`extent` indices of the tile's axis `outer`, by the whole contracted axis."""
    (rows, columns), panel, size = buffer.extents, buffer.panel or 0, itemsize(buffer.dtype)
    if buffer.dims[outer] == 0:
        layout = cute.make_layout((extent, (panel, columns // panel)), stride=(panel, (1, rows * panel)))
        return swizzled(buffer, start * (panel * size), layout)
    layout = cute.make_layout(((panel, extent // panel), rows), stride=((1, rows * panel), panel))
    return swizzled(buffer, start * (rows * size), layout)


def mma(
    a: Tile | Shared,
    b: Shared,
    accumulator: Tile | None,
    warp_group: WarpGroup,
    *,
    rows: int,
    groups: tuple[int, int],
    width: int,
    copied: bool = False,
) -> Tile:
    """Starts `a @ b + accumulator`. The warpgroups form a grid of `groups`; an instruction is 64 x `width`."""
    depth, share = b.extents[b.dims[0]], b.extents[b.dims[1]] // groups[1]
    in_registers = isinstance(a, Tile)
    a_major = OperandMajorMode.K if isinstance(a, Tile) or a.dims[1] == 1 else OperandMajorMode.MN
    b_major = OperandMajorMode.K if b.dims[0] == 1 else OperandMajorMode.MN
    source = warpgroup.OperandSource.RMEM if in_registers else warpgroup.OperandSource.SMEM
    step = 32 // itemsize(b.dtype)
    form = (Float32, (64, width, step), source, a_major, b_major)
    atom = warpgroup.MmaF16BF16Op(b.dtype, *form) if step == 16 else warpgroup.MmaF8Op(b.dtype, b.dtype, *form)
    tiled = cute.make_tiled_mma(atom)
    partition = tiled.get_slice(0)
    group = warp_group.warp >> 2 if warp_group.threads > 128 else 0

    def left(m: int) -> Any:
        if isinstance(a, Shared):
            start = (m * groups[0] + group % groups[0]) * 64
            return tiled.make_fragment_A(partition.partition_A(mma_operand(a, 0, start, 64)))
        fragment = cute.make_rmem_tensor(tiled.partition_shape_A((64, depth)), b.dtype)
        words = cute.recast_tensor(fragment, Int32)
        for i, (k, row) in enumerate(np.ndindex(depth // 8, 2)):
            word = pack(*a.registers[2 * m + row, 2 * k : 2 * k + 2])
            # If a vector store had the same words and two are equal, ptxas 13.4 fills in the second only after that
            # store. A launch has one axis, so this changes no bit, but it cannot be folded away.
            words[i] = word ^ (cute.arch.grid_dim()[2] - 1) if copied else word
        return fragment

    def right(n: int) -> Any:
        start = group // groups[0] % groups[1] * share + n * width
        return tiled.make_fragment_B(partition.partition_B(mma_operand(b, 1, start, width)))

    def positions(m: int, n: int) -> list[tuple[int, int]]:
        return [(2 * m + row, n * width // 4 + 2 * j + i) for j, row, i in np.ndindex(width // 8, 2, 2)]

    lefts, rights = [left(m) for m in range(rows // 64 // groups[0])], [right(n) for n in range(share // width)]
    sums = {
        corner: cute.make_rmem_tensor(tiled.partition_shape_C((64, width)), Float32)
        for corner in np.ndindex(len(lefts), len(rights))
    }
    for corner, total in sums.items():
        # Registers that nothing defines would be carried round a loop, and copied in the middle of the product.
        starts = [accumulator.registers[at] for at in positions(*corner)] if accumulator else []
        for i, start in enumerate(starts or ptx("", [Float32] * (width // 2))):
            total[i] = typed(start)
    warpgroup.fence()
    for k in range(depth // step):
        tiled.set(warpgroup.Field.ACCUMULATE, k > 0 or accumulator is not None)
        for (m, n), total in sums.items():
            cute.gemm(tiled, total, lefts[m][None, None, k], rights[n][None, None, k], total)
    warpgroup.commit_group()
    result = np.empty((2 * len(lefts), share // 4), object)
    for corner, total in sums.items():
        for i, position in enumerate(positions(*corner)):
            result[position] = total[i]
    return from_array(result)  # type: ignore[no-any-return]


def transpose(x: Any) -> Any:
    if isinstance(x, Shared):
        return replace(x, dims=x.dims[::-1])
    return x and from_array(x.registers.T)


def mma_transposed(a: Shared, b: Tile | Shared, accumulator: Tile | None, warp_group: WarpGroup, **shape: Any) -> Tile:
    return transpose(mma(transpose(b), transpose(a), transpose(accumulator), warp_group, **shape))  # type: ignore[no-any-return]


def mma_wait(pending: int, *ready: Tile) -> None:
    """Also passes `ready` through an empty statement, so that no use of it is moved above the wait."""
    warpgroup.wait_group(pending)
    for tile in ready:
        count = tile.registers.size
        tile.registers = Tile(
            ptx("", [Float32] * count, *tile.registers.flat, tied=count), tile.registers.shape
        ).registers
