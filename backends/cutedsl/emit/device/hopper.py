"""Hopper's tensor cores: `wgmma`, with its accumulator in registers."""

from dataclasses import replace
from typing import Any

import cutlass
import cutlass.cute as cute
import numpy as np
from cutlass import Float32, Int8, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from tilec.backends.cutedsl.emit.device.roles import WarpGroup
from tilec.backends.cutedsl.emit.device.scalars import Scalar, itemsize, ptx, to_words, typed
from tilec.backends.cutedsl.emit.device.shared import Shared
from tilec.backends.cutedsl.emit.device.source_lines import ptx_block, source_location
from tilec.backends.cutedsl.emit.device.tiles import Layout, Tile, Variable, from_array, value
from tilec.backends.cutedsl.emit.device.tma import swizzled

UNPACKED_STEPS = 2  # instructions along the depth


def operand_type(dtype: Any) -> Any:
    """The tensor cores read an f32 as a tf32."""
    return cutlass.TFloat32 if dtype is Float32 else dtype


def mma_operand(buffer: Shared, outer: int, start: Scalar, extent: int) -> Any:
    """`extent` indices of the tile's axis `outer`, by the whole contracted axis."""
    (rows, columns), panel, size = buffer.extents, buffer.panel or 0, itemsize(buffer.dtype)
    buffer = replace(buffer, dtype=operand_type(buffer.dtype))
    if buffer.dims[outer] == 0:
        layout = cute.make_layout((extent, (panel, columns // panel)), stride=(panel, (1, rows * panel)))
        return swizzled(buffer, start * (panel * size), layout)
    layout = cute.make_layout(((panel, extent // panel), rows), stride=((1, rows * panel), panel))
    return swizzled(buffer, start * (rows * size), layout)


class MmaTF32Op(warpgroup.MmaF16BF16Op):  # type: ignore[misc]
    """CuTe DSL has no class for Hopper's tf32 atom, but its compiler has the atom. This skips the check of dtypes."""

    def __post_init__(self) -> None:
        pass

    def _verify(self) -> None:
        pass


def wgmma_atom(dtype: Any, *form: Any) -> Any:
    if dtype.width == 8:
        return (warpgroup.MmaI8Op if dtype is Int8 else warpgroup.MmaF8Op)(dtype, dtype, *form)
    return (MmaTF32Op if dtype is Float32 else warpgroup.MmaF16BF16Op)(operand_type(dtype), *form)


def mma(
    a: Tile | Shared,
    b: Shared,
    accumulator: Tile | None,
    warp_group: WarpGroup,
    *,
    rows: int,
    groups: tuple[int, int],
    width: int,
    zeros: int = 0,
    overwrites: bool = False,
) -> Tile:
    """Starts `a @ b + accumulator`. The warpgroups form a grid of `groups`; an instruction is 64 x `width`.

    With `overwrites`, the accumulator only gives its registers. ptxas must not know that it is left out of the sum.
    """
    depth, share = b.extents[b.dims[0]], b.extents[b.dims[1]] // groups[1]
    in_registers = isinstance(a, Tile)
    a_major = OperandMajorMode.K if isinstance(a, Tile) or a.dims[1] == 1 else OperandMajorMode.MN
    b_major = OperandMajorMode.K if b.dims[0] == 1 else OperandMajorMode.MN
    source = warpgroup.OperandSource.RMEM if in_registers else warpgroup.OperandSource.SMEM
    step, summed = 32 // itemsize(b.dtype), Int32 if b.dtype is Int8 else Float32
    tiled = cute.make_tiled_mma(wgmma_atom(b.dtype, summed, (64, width, step), source, a_major, b_major))
    partition = tiled.get_slice(0)
    group = warp_group.warp >> 2 if warp_group.threads > 128 else 0

    def a_fragment(m: int, steps: range) -> Any:
        if isinstance(a, Shared):
            start = (m * groups[0] + group % groups[0]) * 64
            return tiled.make_fragment_A(partition.partition_A(mma_operand(a, 0, start, 64)))
        fragment = cute.make_rmem_tensor(tiled.partition_shape_A((64, depth)), operand_type(b.dtype))
        words = cute.recast_tensor(fragment, Int32)
        packed = step // 8  # elements in a word
        for i in range(4 * steps.start, 4 * steps.stop):
            k, row = divmod(i, 2)
            [word] = to_words(list(a.registers[2 * m + row, packed * k : packed * (k + 1)]))
            # ptxas 13.4 mishandles words that it knows to be equal. A launch has one axis, so this changes no bit.
            words[i] = word ^ ((cute.arch.grid_dim()[2] - 1) << i % zeros) if zeros else word
        return fragment

    def b_fragment(n: int) -> Any:
        start = group // groups[0] % groups[1] * share + n * width
        return tiled.make_fragment_B(partition.partition_B(mma_operand(b, 1, start, width)))

    def positions(m: int, n: int) -> list[tuple[int, int]]:
        return [(2 * m + row, n * width // 4 + 2 * j + i) for j, row, i in np.ndindex(width // 8, 2, 2)]

    steps, heights = range(depth // step), range(rows // 64 // groups[0])
    # An operand that is still to be unpacked is made a part at a time, each while the one before it is multiplied.
    is_packed = isinstance(a, Tile) and bool(getattr(a.registers.flat[0], "pending", None))
    part = UNPACKED_STEPS if is_packed else len(steps)
    a_fragments = [a_fragment(m, steps[:part]) for m in heights]
    b_fragments = [b_fragment(n) for n in range(share // width)]
    accumulators = {
        corner: cute.make_rmem_tensor(tiled.partition_shape_C((64, width)), summed)
        for corner in np.ndindex(len(a_fragments), len(b_fragments))
    }
    for corner, fragment in accumulators.items():
        # Registers that nothing defines would be carried round a loop, and copied in the middle of the product.
        starts = [accumulator.registers[at] for at in positions(*corner)] if accumulator else []
        for i, start in enumerate(starts or ptx("", [summed] * (width // 2))):
            fragment[i] = typed(start)
    adds = cute.arch.grid_dim()[2] > 1 if overwrites else accumulator is not None
    for k in steps:
        if k % part == 0:
            a_fragments = [a_fragment(m, steps[k : k + part]) for m in heights] if k else a_fragments
            with source_location():  # CuTe's fence takes no location of its own
                warpgroup.fence()
        tiled.set(warpgroup.Field.ACCUMULATE, k > 0 or adds)
        for (m, n), fragment in accumulators.items():
            operands = a_fragments[m][None, None, k], b_fragments[n][None, None, k]
            ptx_block(cute.gemm, tiled, fragment, *operands, fragment)
    warpgroup.commit_group()
    result = np.empty((2 * len(a_fragments), share // 4), object)
    for corner, fragment in accumulators.items():
        for i, position in enumerate(positions(*corner)):
            result[position] = fragment[i]
    return from_array(result)  # type: ignore[no-any-return]


def transpose(x: Any) -> Any:
    if isinstance(x, Shared):
        return replace(x, dims=x.dims[::-1])
    return x and from_array(x.registers.T)


def mma_transposed(a: Shared, b: Tile | Shared, accumulator: Tile | None, warp_group: WarpGroup, **shape: Any) -> Tile:
    return transpose(mma(transpose(b), transpose(a), transpose(accumulator), warp_group, **shape))  # type: ignore[no-any-return]


def materialise(x: Tile, layout: Layout) -> None:
    """Stores the packed words if the launch has a third axis, which none has. No store moves past a dot's fence."""
    packed = Variable(x.registers.flat[0].dtype, layout, x)
    x.registers = value(packed).registers
    for first in range(0, len(packed.pairs), 4):
        words = (packed.storage[min(first + i, len(packed.pairs) - 1)] for i in range(4))
        ptx("@$0 st.shared.v4.b32 [$1], {$2, $3, $4, $5};", [], cute.arch.grid_dim()[2] > 1, 0, *words)


def mma_wait(pending: int, *ready: Tile) -> None:
    """Also passes `ready` through an empty statement, so that no use of it is moved above the wait."""
    warpgroup.wait_group(pending)
    for tile in ready:
        count = tile.registers.size
        tile.registers = Tile(
            ptx("", [type(tile.registers.flat[0])] * count, *tile.registers.flat, tied=count), tile.registers.shape
        ).registers
