"""Loads and stores between registers and global memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
import numpy as np
from cutlass import BFloat16, Float32, Int32, Int64

from tilec.backends.cutedsl.emit.device.roles import WarpGroup, first_holder
from tilec.backends.cutedsl.emit.device.scalars import (
    Scalar,
    all_of,
    anchored,
    choose,
    differs,
    from_words,
    itemsize,
    load_vector,
    places,
    ptx,
    reinterpret,
    store_vector,
    to_words,
    typed,
)
from tilec.backends.cutedsl.emit.device.tiles import (
    Layout,
    Tile,
    as_array,
    fragment_shape,
    from_array,
    invert,
    register_indices,
    runs,
    thread_index,
    when,
)


@dataclass(frozen=True)
class Global:
    """A tensor. The stride of `unit_dim` is 1, whatever `strides` says."""

    dtype: Any
    address: Scalar
    strides: tuple[Scalar, ...]
    unit_dim: int | None


@dataclass(frozen=True)
class Slice:
    """The indices `offset + i` for `low <= i < high`."""

    offset: Scalar
    low: Scalar = None
    high: Scalar = None


@dataclass(frozen=True)
class Gather:
    """The first `high` of `indices`, where they are in `[0, size)`."""

    indices: Tile
    size: Scalar
    high: Scalar = None


@dataclass(frozen=True)
class Paired:
    """More indices along the tile's axis `dim`, which an earlier `Gather` gave. They too must be in `[0, size)`."""

    indices: Tile
    size: Scalar
    dim: int


@dataclass(frozen=True)
class Stepping:
    """An i32 index in which alone neighbouring accesses differ. It is added last, so that they share all the rest."""

    index: Scalar


def stepped(address: Scalar, index: Scalar, stride: Scalar) -> Scalar:
    """`address + index * stride` in two instructions, where the compilers take ten. The index is not negative."""
    text = (
        "{.reg .b32 s0, s1, a0, a1; mov.b64 {s0, s1}, $3; mov.b64 {a0, a1}, $1; mad.lo.cc.u32 a0, $2, s0, a0;"
        " madc.hi.u32 a1, $2, s0, a1; mad.lo.u32 a1, $2, s1, a1; mov.b64 $0, {a0, a1};}"
    )
    return ptx(text, [Int64], address, index, stride, pure=True)[0]


def byte_offset(tensor: Global, dim: int, index: Scalar) -> Scalar:
    return Int64(index) * ((1 if dim == tensor.unit_dim else tensor.strides[dim]) * itemsize(tensor.dtype))


def inside(index: Slice | Gather, first: Scalar, beyond: int) -> Scalar:
    """Whether element `first + beyond` is within the limits. Each comparison is with a constant."""
    low = getattr(index, "low", None)
    return all_of(
        None if low is None else low - first <= beyond, None if index.high is None else index.high - first > beyond
    )


def addresses(
    tensor: Global, indices: tuple[Any, ...], layout: Layout, thread: Scalar, vector: int
) -> Iterator[tuple[Any, Scalar, Scalar]]:
    """For each vector of a fragment: its registers, its address and whether it is inside the access."""
    if not any(isinstance(index, Stepping) for index in indices):
        tensor = replace(tensor, strides=tuple(map(anchored, tensor.strides)))
    base, vector_dim = tensor.address, None
    steps: list[dict[int, tuple[Scalar, Scalar]]] = []
    for dim, index in enumerate(indices):
        if isinstance(index, Paired):
            for n, row in enumerate(map(typed, index.indices.registers)):
                offset, guard = steps[index.dim][n]
                steps[index.dim][n] = offset + byte_offset(tensor, dim, row), all_of(guard, row >= 0, row < index.size)
            continue
        if not isinstance(index, (Slice, Gather)):
            base = base if isinstance(index, Stepping) else base + byte_offset(tensor, dim, index)
            continue
        axis = layout[len(steps)]
        first, beyond = thread_index(axis, thread), register_indices(axis)
        if isinstance(index, Gather):
            rows = [typed(row) for row in index.indices.registers]
            guards = [all_of(inside(index, first, i), row >= 0, row < index.size) for i, row in zip(beyond, rows)]
            # A negative index is guarded, so its sign need not be extended, which would take a register and a product.
            rows = [Int64(row) & 0xFFFFFFFF if type(row) is Int32 else row for row in rows]
            steps.append({n: (byte_offset(tensor, dim, row), guards[n]) for n, row in enumerate(rows)})
            continue
        vector_dim, width = (len(steps), vector) if dim == tensor.unit_dim else (vector_dim, 1)
        base = base + byte_offset(tensor, dim, Int64(index.offset) + Int64(first))
        starts = list(enumerate(beyond))[::width]
        steps.append({n: (byte_offset(tensor, dim, i), inside(index, first, i)) for n, i in starts})
    for dim, index in enumerate(indices):
        if isinstance(index, Stepping):
            base = stepped(base, index.index, byte_offset(tensor, dim, 1))
    for position, registers in runs(fragment_shape(layout), vector_dim, vector):
        parts = [step[i] for step, i in zip(steps, position, strict=True)]
        yield registers, sum((offset for offset, _ in parts), base), all_of(*(guard for _, guard in parts))


def overlapping(x: Tile, dim: int, shift: int, layout: Layout) -> Any:
    """The registers of the tile `x[i + shift]`, with None for the elements that another thread holds, or none."""
    result, held = np.empty(fragment_shape(layout), object), register_indices(layout[dim])
    for position, index in enumerate(held):
        if index + shift in held:
            np.moveaxis(result, dim, 0)[position] = np.moveaxis(x.registers, dim, 0)[held.index(index + shift)]
    return result


def load_global(
    tensor: Global,
    indices: tuple[Any, ...],
    layout: Layout,
    warp_group: WarpGroup,
    valid: Scalar = None,
    vector: int = 1,
    aligned: Scalar = None,
    overlap: tuple[Tile, int, int] | None = None,
    once: bool = False,
) -> Any:
    valid = all_of(valid, first_holder(layout, warp_group)) if once else valid
    known = overlapping(*overlap, layout) if overlap else np.empty(fragment_shape(layout), object)
    result = known.copy()

    def is_missing(registers: Any) -> bool:
        return any(element is None for element in known[registers].flat)

    def load(width: int) -> None:
        for registers, address, guard in addresses(tensor, indices, layout, warp_group.thread, width):
            if is_missing(registers):
                elements = load_vector("global", address, tensor.dtype, width, all_of(guard, valid))
                result[registers] = Tile(elements, result[registers].shape).registers

    if aligned is None:
        load(vector)
        return from_array(result)
    # The branches meet in whole words. To unpack them there, the wide one would have to wait for its loads.
    dim = sum(isinstance(index, (Slice, Gather)) for index in indices[: tensor.unit_dim])
    vectors = [each for _, each in runs(result.shape, dim, vector) if is_missing(each)]
    count = -(-vector * itemsize(tensor.dtype) // 4)
    words = cute.make_rmem_tensor((len(vectors), count), Int32)
    for condition, width in ((aligned, vector), (invert(aligned), 1)):
        with when(condition):
            result[...] = known
            load(width)
            for i, registers in enumerate(vectors):
                for j, word in enumerate(to_words(list(result[registers].flat))):
                    words[i, j] = word
    for i, registers in enumerate(vectors):
        elements = from_words([words[i, j] for j in range(count)], tensor.dtype, vector)
        result[registers] = Tile(elements, result[registers].shape).registers
    return from_array(result)


def scheduling_barrier() -> None:
    """Ends a basic block with an exit that is never taken, as a launch has one axis. The barrier holds the loads."""
    cute.arch.sync_warp()
    ptx("@$0 exit;", [], cute.arch.grid_dim()[2] > 1)


def strict_scheduling_barrier() -> None:
    """Signals none of the profiler's events. Between the loads of a decode step, it loses as often as it gains."""
    ptx("pmevent.mask 0;", [])


def prefetch_global(
    tensor: Global, indices: tuple[Any, ...], layout: Layout, warp_group: WarpGroup, valid: Scalar, vector: int
) -> None:
    valid = all_of(valid, first_holder(layout, warp_group))
    for _, address, guard in addresses(tensor, indices, layout, warp_group.thread, vector):
        ptx("@$1 prefetch.global.L2 [$0];", [], address, all_of(guard, valid))


def store_global(
    tensor: Global,
    indices: tuple[Any, ...],
    x: Any,
    layout: Layout,
    warp_group: WarpGroup,
    valid: Scalar = None,
    vector: int = 1,
    streaming: bool = False,
) -> None:
    valid, space = all_of(valid, first_holder(layout, warp_group)), "global.cs" if streaming else "global"
    for registers, address, guard in addresses(tensor, indices, layout, warp_group.thread, vector):
        store_vector(space, address, tensor.dtype, list(as_array(x)[registers].flat), all_of(guard, valid))


def atomic(kind: str, address: Scalar, dtype: Any, elements: list[Scalar], guard: Scalar) -> None:
    """`red` on consecutive elements. Only sums of floats may have more than one."""
    guard = True if guard is None else guard
    if dtype is Float32 and kind != "add":
        # Floats that are not negative order as signed integers do, and the others as unsigned ones do in reverse.
        # A NaN gets the sign with which it beats every number.
        (x,), opposite = elements, "min" if kind == "max" else "max"
        bits = choose(differs(x, x), 2**31 - 1 if kind == "max" else -1, reinterpret(x, Int32))
        ptx(f"@$2 red.global.{kind}.s32 [$0], $1;", [], address, bits, (bits >= 0) & guard)
        ptx(f"@$2 red.global.{opposite}.u32 [$0], $1;", [], address, bits, (bits < 0) & guard)
        return
    half = "bf16" if dtype is BFloat16 else "f16"
    if dtype.width == 16 and len(elements) == 1:
        text = f"{{.reg .b16 h; cvt.u16.u32 h, $1; @$2 red.global.add.noftz.{half} [$0], h;}}"
        ptx(text, [], address, *to_words(elements), guard)
        return
    if dtype.width == 16:
        operands, kind, name = to_words(elements), "add.noftz", f"{half}x2"
    else:
        operands, name = elements, "f32" if dtype is Float32 else f"{'u' if kind == 'add' else 's'}{dtype.width}"
    count = len(operands)
    form, values = (f"v{count}.{name}", places(1, count)) if count > 1 else (name, "$1")
    ptx(f"@${count + 1} red.global.{kind}.{form} [$0], {values};", [], address, *operands, guard)


def reduce_global(
    kind: str,
    tensor: Global,
    indices: tuple[Any, ...],
    x: Any,
    layout: Layout,
    warp_group: WarpGroup,
    valid: Scalar = None,
    vector: int = 1,
) -> None:
    """An atomic "add", "max" or "min" of a tile, by one of the threads that hold each element."""
    valid = all_of(valid, first_holder(layout, warp_group))
    for registers, address, guard in addresses(tensor, indices, layout, warp_group.thread, vector):
        atomic(kind, address, tensor.dtype, list(as_array(x)[registers].flat), all_of(guard, valid))
