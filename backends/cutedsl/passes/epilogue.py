"""Sends large 16-bit results out through shared memory and the copy engine, a piece at a time.

    write out[m, n], acc        for each piece:
                                    write_shared staging[slot], acc;  fence;  bulk_wait;  sync
                                    bulk_write out, staging[slot]

With two slots one barrier a piece is enough: it says both that this slot is full and that the other has
been read. The copy engine clips only at the end of the tensor, so a tile that ends before is copied by
the threads. An accumulator of 32-bit elements already fills whole sectors, and is stored directly.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from math import gcd, lcm, prod

from tilec.backends.cutedsl.context import SWIZZLE_BYTES, Context
from tilec.backends.cutedsl.layout import Layout
from tilec.backends.cutedsl.passes.layouts import transfer
from tilec.backends.cutedsl.passes.roles import Pipeline, advance
from tilec.backends.cutedsl.passes.tensor_maps import origin_of, tensor_map
from tilec.backends.cutedsl.plan import (
    Access,
    Buffer,
    BulkWait,
    BulkWrite,
    CopyOut,
    Cut,
    Fence,
    Ring,
    Sync,
    View,
    Write,
    WriteShared,
    layout_of,
)
from tilec.ir import BOOL, I32, Block, If, Op, Tensor, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, walk
from tilec.variant import ALIGNMENT

SMALLEST_STAGED = 4 * 1024
PANEL = SWIZZLE_BYTES // 2


def stage_stores(body: Block, once: set[Tensor], piece_bytes: int, context: Context) -> tuple[Block, list[Pipeline]]:
    ring = Ring("staging")

    def stage(op: Op) -> Block:
        if not isinstance(op, Write) or op.value.dtype.itemsize != 2 or len(op.value.shape) != 2:
            return (op,)
        layout = layout_of(op.value)
        whole = Buffer("", op.value.dtype, layout.extents, 8)
        if whole.bytes < SMALLEST_STAGED or not transfer(View(whole, (0, 1)), layout).matrices:
            return (op,)
        obstacle = context.bulk_obstacle(op.access)
        if any(_always_short(index, context) for index in op.access.indices):
            obstacle = "its tile is padded, and the copy engine would write the padding too"
        if op.access.tensor not in once:
            obstacle = "the grid also reads it, or may write an element twice"
        if obstacle:
            context.notes.append(f"line {op.location.line}: {op.access.tensor.name} is stored directly: {obstacle}")
            return (op,)
        return _staged(op, ring, piece_bytes, context)

    body = expand(body, stage)
    if not any(isinstance(op, BulkWrite) for op in walk(body)):
        return body, []
    return (*body, BulkWait()), [Pipeline(ring, 2, 2)]


def _always_short(index: object, context: Context) -> bool:
    return isinstance(index, Cut) and bool(index.count) and index.axis.capacity < context.geometry.padded[index.axis]


def _grain(layout: Layout, dim: int) -> int:
    """Every thread must hold the same registers of each piece, so only a top digit of registers can be cut."""
    extent, top = layout.extents[dim], layout.axes[dim][-1]
    return extent if top.stride else lcm(extent // top.size, 16)


def _piece_shape(layout: Layout, contiguous: int, piece_bytes: int) -> list[int]:
    """Rows stay 128 bytes long while the other axis can be cut, and at least 64."""
    shape = list(layout.extents)
    for dim, least in ((contiguous, PANEL), (1 - contiguous, 16), (contiguous, PANEL // 2)):
        grain = _grain(layout, dim)
        while shape[dim] > max(grain, least) and (
            2 * prod(shape) > piece_bytes or (dim == contiguous and shape[dim] % least)
        ):
            shape[dim] = grain << ((shape[dim] - 1) // grain).bit_length() - 1
    return shape


def _cuts(layout: Layout, dim: int, size: int) -> Iterator[tuple[int, int]]:
    """The start and size of each piece along an axis. What is left at the end goes in halves."""
    start, extent = 0, layout.extents[dim]
    while start < extent:
        while size > extent - start:
            size //= 2
        yield start, size
        start += size


def _staged(op: Write, ring: Ring, piece_bytes: int, context: Context) -> Block:
    builder, layout, access = Builder(op.location), layout_of(op.value), op.access
    dim = context.contiguous(access)
    assert dim is not None
    shape, dims = _piece_shape(layout, dim, piece_bytes), (0, 1) if dim else (1, 0)
    clips = _clips_rightly(access, dim, builder, context)
    buffers: dict[tuple[int, int], Buffer] = {}
    for (top, rows), (left, width) in itertools.product(*(list(_cuts(layout, d, shape[d])) for d in (1 - dim, dim))):
        buffer = Buffer(access.tensor.name, op.value.dtype, (rows, width), gcd(width, PANEL), ring)
        buffer, step = buffers.setdefault((rows, width), buffer), advance(ring)
        view, shift = View(buffer, dims, step.results[0]), (top, left) if dim else (left, top)
        copier = tensor_map(access, view, "write", rows)
        column, row, *others = origin_of(access, copier, builder, context)
        origin = (builder.map("add", column, left), builder.map("add", row, top), *others)
        bulk = BulkWrite(buffer, step.results[0], copier, origin, location=op.location)
        builder.ops += [step, WriteShared(view, op.value, shift, transfer(view, layout), location=op.location)]
        builder.ops += [Fence(), BulkWait(), Sync(), If((), clips, (bulk,), (), (CopyOut(access, view, shift),))]
    return builder.finish()


def _clips_rightly(access: Access, contiguous: int, builder: Builder, context: Context) -> Value:
    """Whether the access is just the part of the tile that is inside the tensor, in whole 16-byte units."""
    holds = access.valid or builder.const(True, BOOL)
    for dim, tensor_dim in enumerate(access.tiled):
        cut, size = access.indices[tensor_dim], access.tensor.sizes[tensor_dim]
        assert isinstance(cut, Cut)
        checks = [builder.map("eq", cut.low, 0)] if cut.low else []
        if cut.high:
            checks.append(builder.map("gt", cut.high, 0))
        if cut.high and dim == contiguous:
            checks.append(builder.map("eq", builder.map("and", cut.high, ALIGNMENT // 2 - 1), 0))
        if cut.count:
            full = builder.map("eq", cut.count, context.geometry.padded[cut.axis])
            end = builder.map("add", builder.cast(cut.offset, I32), cut.count)
            checks.append(builder.map("or", full, builder.map("ge", end, builder.cast(size, I32))))
        for check in checks:
            holds = builder.map("and", holds, check, name="clips")
    return holds
