"""Tiles in shared memory, and moving them to and from registers."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
import numpy as np
from cutlass import Float16, Float32, Int32, Int64

from tilec.backends.cutedsl.emit.device.memory import Global, Slice, byte_offset, inside
from tilec.backends.cutedsl.emit.device.roles import WarpGroup, first_holder, store_in_each_block
from tilec.backends.cutedsl.emit.device.scalars import (
    BYTES,
    Scalar,
    all_of,
    anchored,
    convert,
    extreme,
    from_words,
    instruction,
    itemsize,
    load_vector,
    shared_pointer,
    store_vector,
    to_words,
)
from tilec.backends.cutedsl.emit.device.tiles import (
    Digits,
    Layout,
    Tile,
    Variable,
    arrange,
    as_array,
    assign,
    fragment_shape,
    from_array,
    loop,
    register_indices,
    runs,
    thread_index,
    value,
    when,
)


@dataclass(frozen=True)
class Shared:
    """A tile in shared memory, whose last axis is contiguous.

    With a `panel`, a matrix is cut into panels of that many columns, and the 16-byte chunks of each
    row are permuted so that eight rows never share a bank. The tile's axis `i` is stored as `dims[i]`.
    """

    dtype: Any
    address: Scalar
    extents: tuple[int, ...]
    panel: int | None = None
    stage_bytes: int = 0
    dims: tuple[int, ...] = ()
    mailbox: Scalar = None  # the address of an mbarrier that counts the bytes which a cluster's blocks store
    widened: bool = False  # each narrow element is in the low bits of a word of its own


def view(buffer: Shared, dims: tuple[int, ...] = (), stage: Scalar = 0) -> Shared:
    """One stage of a buffer, by default with its axes as they are stored."""
    address = anchored(buffer.address) + stage * buffer.stage_bytes
    return replace(buffer, address=address, dims=dims or tuple(range(len(buffer.extents))))


def swizzle_bits(buffer: Shared) -> int:
    return (buffer.panel * itemsize(buffer.dtype) - 1) & 0x70 if buffer.panel else 0


def offset_in(buffer: Shared, index: Sequence[Any]) -> Any:
    """The byte offset of the tile's element at `index`."""
    stored = [index[buffer.dims.index(dim)] for dim in range(len(index))]
    if not buffer.panel:
        number = sum(i * math.prod(buffer.extents[d + 1 :]) for d, i in enumerate(stored))
        return number * (4 if buffer.widened else itemsize(buffer.dtype))
    row, column = stored
    panel = column >> buffer.panel.bit_length() - 1
    offset = ((panel * buffer.extents[0] + row) * buffer.panel + (column & buffer.panel - 1)) * itemsize(buffer.dtype)
    return offset ^ (offset >> 3) & swizzle_bits(buffer)


def locate(
    buffer: Shared, first: Callable[[Any], list[Any]], steps: list[list[int]], warp_group: WarpGroup
) -> list[Scalar]:
    """The address of element `first(thread) + step` for each step, clamped to the buffer.

    Usually a step only flips swizzle bits of the first address and adds a constant, which costs next
    to nothing. Whether that holds is found by trying every thread.
    """
    limits = [buffer.extents[dim] - 1 for dim in buffer.dims]
    everyone, mine, bits = first(np.arange(warp_group.threads)), first(warp_group.thread), swizzle_bits(buffer)
    theirs, base, found = offset_in(buffer, everyone), offset_in(buffer, mine), []
    flipped: dict[int, Scalar] = {}
    for step in steps:
        moved, constant = [i + s for i, s in zip(everyone, step, strict=True)], offset_in(buffer, step)
        flip, rest = constant & bits, constant & ~bits
        within = all(0 <= i.min() and i.max() <= limit for i, limit in zip(moved, limits, strict=True))
        if within and np.all(offset_in(buffer, moved) == (theirs ^ flip) + rest):
            if flip not in flipped:
                flipped[flip] = buffer.address + (base ^ flip)
            found.append(flipped[flip] + rest)
        else:
            index = [i + s for i, s in zip(mine, step, strict=True)]
            clamped = [extreme("max", extreme("min", i, n), 0) for i, n in zip(index, limits, strict=True)]
            found.append(buffer.address + offset_in(buffer, index if within else clamped))
    return found


def vectors(
    buffer: Shared,
    layout: Layout,
    warp_group: WarpGroup,
    shift: Sequence[int],
    vector: int,
    clip: bool,
    origin: Sequence[Scalar] = (),
) -> Iterator[tuple[Any, Scalar]]:
    """The registers and the address of each vector. `clip` leaves out those beyond the buffer.

    An `origin` moves the fragment at run time, by a multiple of its extents, which must be powers of two.
    """

    def first(thread: Any) -> list[Any]:
        moved = origin if origin and not isinstance(thread, np.ndarray) else [0] * len(layout)
        return [thread_index(axis, thread) + distance for axis, distance in zip(layout, moved, strict=True)]

    dim = buffer.dims.index(len(layout) - 1) if layout else None
    beyond = [register_indices(axis) for axis in layout]
    accesses = [
        (registers, [indices[i] + s for indices, i, s in zip(beyond, position, shift, strict=True)])
        for position, registers in runs(fragment_shape(layout), dim, vector)
    ]
    accesses = [(registers, step) for registers, step in accesses if not clip or holds(buffer, step)]
    found = locate(buffer, first, [step for _, step in accesses], warp_group)
    return zip((registers for registers, _ in accesses), found, strict=True)


def holds(buffer: Shared, index: Sequence[int]) -> bool:
    return all(0 <= i < buffer.extents[dim] for i, dim in zip(index, buffer.dims, strict=True))


def matrices(
    buffer: Shared, layout: Layout, warp_group: WarpGroup, shift: Sequence[int], count: int
) -> Iterator[tuple[list[tuple[int, ...]], Scalar, bool]]:
    """For each `ldmatrix` or `stmatrix` of an MMA fragment: its registers, its address and whether it transposes.

    An instruction covers 16 rows and 8 or 16 columns. Lane `l` names line `l % 8` of matrix `l // 8`.
    """
    rows = 0 if layout[0][0] == (8, 4) else 1
    transposed = buffer.dims[rows] == 1

    def ordered(row: Any, column: Any) -> list[Any]:
        return [column, row] if rows else [row, column]

    def first(thread: Any) -> list[Any]:
        line, warp = thread & 7, thread & -32
        row = thread_index(layout[rows], warp) + (thread & 8)
        column = thread_index(layout[1 - rows], warp) + ((thread & 16) >> 1 if count == 4 else 0)
        return ordered(row, column + line) if transposed else ordered(row + line, column)

    down, across = register_indices(layout[rows]), register_indices(layout[1 - rows])
    corners = itertools.product(range(0, len(down), 2), range(0, len(across), count))
    steps = {(i, j): [n + s for n, s in zip(ordered(down[i], across[j]), shift, strict=True)] for i, j in corners}
    steps = {corner: step for corner, step in steps.items() if holds(buffer, step)}
    for (i, j), address in zip(steps, locate(buffer, first, list(steps.values()), warp_group), strict=True):
        starts = [(i + matrix % 2, j + matrix // 2 * 2) for matrix in range(count)]  # down first, then across
        registers = [tuple(ordered(row, column + half)) for row, column in starts for half in (0, 1)]
        yield registers, address, transposed


def matrix_copy(operation: Any, address: Scalar, transposed: bool, count: int) -> tuple[Any, Any, Any]:
    """CuTe's atom for `count` 8 x 8 matrices of any 16-bit type, this lane's address and its registers."""
    atom = cute.make_copy_atom(operation(transpose=transposed, num_matrices=count), Float16)
    row = cute.make_tensor(shared_pointer(Float16, address, 16), cute.make_layout((2 * count, 1)))
    return atom, row, cute.make_rmem_tensor((2 * count, 1), Float16)


def load_matrices(address: Scalar, transposed: bool, count: int) -> list[Scalar]:
    atom, row, registers = matrix_copy(cute.nvgpu.warp.LdMatrix8x8x16bOp, address, transposed, count)
    cute.copy(atom, row, registers)
    words = cute.recast_tensor(registers, Int32)
    return [words[i] for i in range(count)]


def store_matrices(address: Scalar, transposed: bool, words: list[Scalar]) -> None:
    atom, row, registers = matrix_copy(cute.nvgpu.warp.StMatrix8x8x16bOp, address, transposed, len(words))
    as_words = cute.recast_tensor(registers, Int32)
    for i, word in enumerate(words):
        as_words[i] = word
    cute.copy(atom, registers, row)


def load_shared(
    buffer: Shared, layout: Layout, warp_group: WarpGroup, shift: Sequence[int] = (), vector: int = 1, ldmatrix: int = 0
) -> Any:
    result, shift = np.empty(fragment_shape(layout), object), shift or [0] * len(layout)
    if ldmatrix:
        for positions, address, transposed in matrices(buffer, layout, warp_group, shift, ldmatrix):
            words = load_matrices(address, transposed, ldmatrix)
            for position, element in zip(positions, from_words(words, buffer.dtype, 2 * ldmatrix), strict=True):
                result[position] = element
        return from_array(result)
    if buffer.dtype in BYTES and buffer.panel and not any(shift) and lanes_share_words(layout[buffer.dims.index(1)]):
        return load_lane_bytes(buffer, layout, warp_group)
    for registers, address in vectors(buffer, layout, warp_group, shift, vector, clip=False):
        elements = load_vector("shared", address, buffer.dtype, vector)
        result[registers] = Tile(elements, result[registers].shape).registers
    return from_array(result)


def lanes_share_words(axis: Digits) -> bool:
    """Whether four neighbouring lanes have a byte each of four consecutive words, as with a dot's 4-bit operand."""
    return len(axis) > 1 and axis[0] == (4, 1) and axis[1][0] % 4 == axis[1][1] == 0


def load_lane_bytes(buffer: Shared, layout: Layout, warp_group: WarpGroup) -> Any:
    """The four lanes all load the whole words, in a quarter of the instructions. Each remembers its place in them."""
    dim = buffer.dims.index(1)
    whole = (*layout[:dim], ((4, 0), *layout[dim][1:]), *layout[dim + 1 :])
    words = load_shared(buffer, whole, warp_group, vector=16).registers
    firsts, place = words.take(range(0, words.shape[dim], 4), dim), warp_group.thread & 3
    return Tile((replace(byte, place=place) for byte in firsts.flat), firsts.shape)


def store_shared(
    buffer: Shared,
    x: Any,
    layout: Layout,
    warp_group: WarpGroup,
    shift: Sequence[int] = (),
    vector: int = 1,
    stmatrix: int = 0,
) -> None:
    source, shift = as_array(x), [-s for s in shift or [0] * len(layout)]
    if warp_group.blocks > 1:
        found = vectors(buffer, layout, warp_group, shift, vector, clip=True)
        stores = [(address, list(source[registers].flat)) for registers, address in found]
        store_in_each_block(stores, buffer.dtype, layout, warp_group, buffer.mailbox)
        return
    guard = first_holder(layout, warp_group)
    if stmatrix:
        with when(True if guard is None else guard):  # whole warpgroups hold the copies
            for positions, address, transposed in matrices(buffer, layout, warp_group, shift, stmatrix):
                store_matrices(address, transposed, to_words([source[position] for position in positions]))
        return
    for registers, address in vectors(buffer, layout, warp_group, shift, vector, clip=True):
        store_vector("shared", address, buffer.dtype, list(source[registers].flat), guard)


def element_of(buffer: Shared, number: Scalar) -> list[Scalar]:
    """The tile's index of a matrix's element `number`, counted along the stored rows."""
    stored = (number // buffer.extents[1], number % buffer.extents[1])
    return [stored[dim] for dim in buffer.dims]


def clear_shared(buffer: Shared, dim: int, count: Scalar, warp_group: WarpGroup) -> None:
    """Whole rows go 16 bytes at a time, and the ends of rows element by element."""
    rows, columns = buffer.extents
    vector = 1 if buffer.dims[dim] else math.gcd(columns, 16 // itemsize(buffer.dtype))
    first = 0 if buffer.dims[dim] else extreme("max", count, 0) * columns
    with loop(first + warp_group.thread * vector, rows * columns, warp_group.threads * vector) as number:
        index = element_of(buffer, number)
        address = buffer.address + offset_in(buffer, index)
        store_vector("shared", address, buffer.dtype, [convert(0, buffer.dtype)] * vector, index[dim] >= count)


def copy_to_global(
    tensor: Global,
    indices: tuple[Any, ...],
    buffer: Shared,
    shift: Sequence[int],
    warp_group: WarpGroup,
    valid: Scalar = None,
) -> None:
    with loop(warp_group.thread, math.prod(buffer.extents), warp_group.threads) as number:
        index = element_of(buffer, number)
        element = load_vector("shared", buffer.address + offset_in(buffer, index), buffer.dtype, 1)
        address, positions = tensor.address, iter(zip(index, shift, strict=True))
        for dim, where in enumerate(indices):
            if isinstance(where, Slice):
                i, moved = next(positions)
                valid, where = all_of(valid, inside(where, i, moved)), Int64(where.offset) + Int64(i + moved)
            address = address + byte_offset(tensor, dim, where)
        store_vector("global", address, tensor.dtype, element, valid)


def fma_dot(a: Shared, b: Shared, accumulator: Tile | None, layout: Layout, warp_group: WarpGroup) -> Any:
    """A true f32 product, as a loop of four outer products at a time."""

    def lines(buffer: Shared, dim: int, k: Scalar) -> Any:
        """This thread's rows of `a` or columns of `b`, each with four elements from `k` on."""
        buffer, part = replace(buffer, dims=buffer.dims[:: -1 if dim else 1]), (layout[dim], ((4, 0),))
        size, stride = (*layout[dim], (1, 0))[0]
        vector = 4 if buffer.dims[1] == 1 else 1 if stride else math.gcd(size, 4)
        result = np.empty(fragment_shape(part), object)
        for registers, address in vectors(buffer, part, warp_group, (0, 0), vector, clip=False, origin=(0, k)):
            result[registers] = Tile(load_vector("shared", address, Float32, vector), result[registers].shape).registers
        return result

    variable = Variable(Float32, layout, accumulator or arrange(0.0, (), layout))
    with loop(0, a.extents[a.dims[1]], 4) as k:
        rows, columns = lines(a, 0, k), lines(b, 1, k)
        updated = value(variable).registers
        for j, step, i in np.ndindex(len(columns), 4, len(rows)):
            updated[i, j] = instruction("fma.rn.f32", rows[i, step], columns[j, step], updated[i, j])
        assign(variable, from_array(updated))
    return value(variable)
