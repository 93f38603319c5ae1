"""Sends large 16-bit results out through shared memory and the copy engine, a piece at a time.

    write out[m, n], acc        for each piece of the columns:
                                    write_shared staging[slot], acc;  fence;  bulk_wait;  sync
                                    bulk_write out, staging[slot]

With two slots one barrier a piece is enough: it says both that this slot is full and that the other has
been read. The copy engine clips only at the end of the tensor, so a tile that ends before is copied by
the threads. An accumulator of 32-bit elements already fills whole sectors, and is stored directly.
"""

from __future__ import annotations

from math import lcm

from tilec.backends.cutedsl.context import Context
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


def _piece_width(layout: Layout, dim: int, panel: int, piece_bytes: int) -> int:
    """Every thread must hold the same registers of each piece."""
    extent, top = layout.extents[dim], layout.axes[dim][-1]
    step = extent if top.stride else lcm(extent // top.size, panel, 16)
    widths = [width for width in range(step, extent, step) if extent % width == 0] + [extent]
    return max((width for width in widths if 2 * width * layout.extents[1 - dim] <= piece_bytes), default=widths[0])


def _staged(op: Write, ring: Ring, piece_bytes: int, context: Context) -> Block:
    builder, layout, access = Builder(op.location), layout_of(op.value), op.access
    dim = context.contiguous(access)
    assert dim is not None
    panel = context.geometry.panel(op.value.dtype, (op.value.shape[1 - dim], op.value.shape[dim]))
    assert panel
    width = _piece_width(layout, dim, panel, piece_bytes)
    buffer = Buffer(access.tensor.name, op.value.dtype, (layout.extents[1 - dim], width), panel, ring)
    dims = (0, 1) if dim else (1, 0)
    copier = tensor_map(access, View(buffer, dims), "write", buffer.extents[0])
    column, *others = origin_of(access, copier, builder, context)
    clips = _clips_rightly(access, dim, builder, context)
    for first in range(0, layout.extents[dim], width):
        step = advance(ring)
        view, shift = View(buffer, dims, step.results[0]), (0, first) if dim else (first, 0)
        origin = (builder.map("add", column, first), *others)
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
