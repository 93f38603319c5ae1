"""Copies by `cp.async` from global memory into swizzled buffers in shared memory."""

from typing import Any

from cutlass import Boolean

from tilec.backends.cutedsl.emit.device.memory import Global, Slice, addresses, byte_offset
from tilec.backends.cutedsl.emit.device.roles import WarpGroup
from tilec.backends.cutedsl.emit.device.scalars import Scalar, all_of, choose, extreme, itemsize, ptx, typed
from tilec.backends.cutedsl.emit.device.shared import Shared, vectors
from tilec.backends.cutedsl.emit.device.tiles import Layout, arrange, invert, iota, when


def copy_async(
    buffer: Shared,
    tensor: Global,
    indices: tuple[Any, ...],
    layout: Layout,
    warp_group: WarpGroup,
    valid: Scalar = None,
    aligned: bool = True,
) -> None:
    """Starts to copy this thread's 16-byte chunks. The instruction writes zeros for the bytes that it does not read."""
    unit_dim, size, dim = tensor.unit_dim or 0, itemsize(tensor.dtype), buffer.dims.index(1)
    columns, narrowest = indices[unit_dim], 16 if aligned else max(4, size)
    column = arrange(iota((layout[dim],), warp_group.thread), (dim,), layout).registers

    def copy(width: int, indices: tuple[Any, ...], is_cut: bool) -> None:
        sources = addresses(tensor, indices, layout, warp_group.thread, width // size)
        targets = vectors(buffer, layout, warp_group, (0, 0), width // size, clip=False)
        # Only whole chunks may go past the L1. A narrower copy finds the rest of its sector there.
        text = f"cp.async.{'cg' if width == 16 else 'ca'}.shared.global.L2::128B [$0], [$1], {width}, $2;"
        for (registers, source, inside), (_, target) in zip(sources, targets, strict=True):
            guard = all_of(inside, valid)
            guard = Boolean(True) if guard is None else guard
            if is_cut:  # the last operand is the number of bytes to read, which takes eight more instructions
                left = (columns.high - column[registers].flat[0]) * size
                ptx(text, [], target, source, choose(guard, extreme("min", left, width), 0))
            else:  # it says to read nothing
                ptx(text, [], target, source, invert(guard))

    def copy_whole_rows() -> None:
        whole = tuple(Slice(columns.offset) if index is columns else index for index in indices)
        if aligned:
            copy(16, whole, is_cut=False)
            return
        bits = tensor.address | byte_offset(tensor, unit_dim, columns.offset)
        for other in range(len(indices)):
            bits = bits if other == unit_dim else bits | byte_offset(tensor, other, 1)
        with when(bits & 7 == 0):
            copy(8, whole, is_cut=False)
        with when(bits & 7 != 0):
            copy(narrowest, whole, is_cut=False)

    if columns.high is None:
        copy_whole_rows()
        return
    with when(typed(columns.high) >= buffer.extents[1]):
        copy_whole_rows()
    with when(typed(columns.high) < buffer.extents[1]):
        copy(narrowest, indices, is_cut=True)
