"""Sends large 16-bit results out through shared memory and TMA, a subtile at a time.

    store_global out[m, n], acc     ->     for each subtile:
                                               store_shared staging[stage], acc;  proxy_fence;  tma_store_wait;  sync
                                               tma_store out, staging[stage]

With two stages, one barrier for each subtile is enough: it says both that this stage is full and that the other has
been read. TMA clips only at the end of the tensor, so the threads copy a tile that ends before that. An accumulator
of 32-bit elements already fills whole sectors, and is stored directly. In a loop, small stores that follow each other
share a stage and its barrier.

If shared memory is full, a block with no further tile stages its results where its operands were.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from math import gcd, lcm, prod

from tilec.backends.cutedsl.passes.allocate_shared import LARGEST_ALIGNMENT, mainloop_depth, round_up
from tilec.backends.cutedsl.plan import (
    Access,
    Buffer,
    CopyToGlobal,
    Mma,
    Pipeline,
    Plan,
    ProxyFence,
    Slice,
    StoreGlobal,
    StoreShared,
    Sync,
    TmaStore,
    TmaStoreWait,
    View,
    advance,
    layout_of,
)
from tilec.backends.cutedsl.plan.crowding import CROWDED_ELEMENTS, crowded_values
from tilec.backends.cutedsl.plan.geometry import SWIZZLE_BYTES
from tilec.backends.cutedsl.plan.layout import WARP, Layout
from tilec.backends.cutedsl.plan.memory import transfer
from tilec.backends.cutedsl.plan.pipelines import counter
from tilec.backends.cutedsl.plan.rewriting import shared_pipelines_in
from tilec.backends.cutedsl.plan.tma import origin_of, tensor_map
from tilec.backends.summary import Loss
from tilec.ir import BOOL, I32, Block, For, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import blocks, expand, walk
from tilec.variant import ALIGNMENT

ELEMENT_BYTES = 2
SMALLEST_STAGED = 4 * 1024  # bytes
SUBTILE_BYTES = (16384, 8192, 4096)
DEEP_ENOUGH = 5  # stages of the main loop
PANEL = SWIZZLE_BYTES // ELEMENT_BYTES


def epilogue(plan: Plan) -> Plan:
    staged = set()
    for op in walk(plan.compute.body):
        if isinstance(op, StoreGlobal) and _is_worth_staging(op):
            if obstacle := _obstacle(op, plan):
                plan = plan.with_losses(_direct(op, obstacle))
            else:
                staged.add(op)
    if not staged:
        return plan
    # Larger subtiles take fewer barriers, but are not worth a stage of a shallow main loop.
    most = CROWDED_ELEMENTS * ELEMENT_BYTES * WARP * plan.compute.warps if crowded_values(plan) else SUBTILE_BYTES[0]
    sizes = [size for size in SUBTILE_BYTES if size <= most]
    best = max((_staged(plan, staged, size) for size in sizes), key=_mainloop_depth)
    if _mainloop_depth(best) < 0 and _come_last(staged, plan):
        best = _staged(plan, staged, sizes[0], overlays=True)
    if _mainloop_depth(best) < 0 <= _mainloop_depth(plan):
        return plan.with_losses(*(_direct(op, "shared memory has no room for its staging") for op in staged))
    return best


def _direct(op: StoreGlobal, reason: str) -> Loss:
    return Loss(op.location.line, f"`{op.access.tensor.name}` is stored by the threads, and not by TMA: {reason}")


def _is_worth_staging(op: StoreGlobal) -> bool:
    if op.atomic or op.value.dtype.itemsize != ELEMENT_BYTES or len(op.value.shape) != 2:
        return False
    layout = layout_of(op.value)
    whole = Buffer("", op.value.dtype, layout.extents, panel=8)
    return whole.bytes >= SMALLEST_STAGED and bool(transfer(View(whole), layout).matrices)


def _obstacle(op: StoreGlobal, plan: Plan) -> str | None:
    if not op.unordered:
        return "the grid also reads it, or may write an element twice"
    slices = [index for index in op.access.indices if isinstance(index, Slice)]
    if any(each.count and each.axis.capacity < plan.geometry.padded[each.axis] for each in slices):
        return "its tile is padded, and TMA would write the padding too"
    return plan.tma_obstacle(op.access)


def _mainloop_depth(plan: Plan) -> int:
    return min(mainloop_depth(plan), DEEP_ENOUGH)


def _come_last(stores: set[StoreGlobal], plan: Plan) -> bool:
    """Whether the stores follow every use of a pipeline. Only a loop is sure to keep its reads and waits to itself."""
    body = plan.compute.body
    readers = [n for n, op in enumerate(body) if shared_pipelines_in([op])]
    if plan.options.persistent or plan.uses_tmem or not readers:
        return False
    return all(isinstance(body[n], For) for n in readers) and stores <= set(body[readers[-1] :])


def _staged(plan: Plan, stores: set[StoreGlobal], subtile_bytes: int, overlays: bool = False) -> Plan:
    staging = replace(counter("staging", 2), overlays=overlays)

    runs = [run for op in plan.ops if isinstance(op, For) for run in _runs(op.body, stores, subtile_bytes)]
    together = {store: run for run in runs if len(run) > 1 for store in run}

    def stage(op: Op) -> Block:
        if not (isinstance(op, StoreGlobal) and op in stores):
            return (op,)
        if run := together.get(op):
            subtiles = _in_one_stage(run, staging, subtile_bytes, plan) if op is run[-1] else ()
        else:
            subtiles = _in_subtiles(op, staging, subtile_bytes, plan)
        return (Sync(), *subtiles) if overlays else subtiles  # another warp may still be reading its operands

    return plan.with_compute((*expand(plan.compute.body, stage), TmaStoreWait())).with_pipelines(staging)


def _runs(block: Block, stores: set[StoreGlobal], subtile_bytes: int) -> Iterator[list[StoreGlobal]]:
    """The stores that follow each other with only arithmetic between them, as many as fit one stage."""
    run: list[StoreGlobal] = []
    for op in block:
        if isinstance(op, StoreGlobal) and op in stores:
            if sum(_bytes(each) for each in (*run, op)) > subtile_bytes:
                yield run
                run = []
            run.append(op)
        elif blocks(op) or op.has_effect or isinstance(op, Mma):
            yield run
            run = []
        yield from (each for inner in blocks(op) if isinstance(op, If) for each in _runs(inner, stores, subtile_bytes))
    yield run


def _bytes(store: StoreGlobal) -> int:
    return prod(layout_of(store.value).extents) * ELEMENT_BYTES


def _grain(layout: Layout, dim: int) -> int:
    """Every thread must hold the same registers of each subtile, so only a top digit of registers can be cut."""
    extent, top = layout.extents[dim], layout.axes[dim][-1]
    return extent if top.stride else lcm(extent // top.size, 16)


def _subtile_shape(layout: Layout, contiguous: int, subtile_bytes: int) -> list[int]:
    """Rows stay 128 bytes long while the other axis can be cut, and at least 64."""
    shape = list(layout.extents)
    for dim, least in ((contiguous, PANEL), (1 - contiguous, 16), (contiguous, PANEL // 2)):
        grain = _grain(layout, dim)
        while shape[dim] > max(grain, least):
            too_large = ELEMENT_BYTES * prod(shape) > subtile_bytes
            if not too_large and not (dim == contiguous and shape[dim] % least):
                break
            grains = (shape[dim] - 1) // grain
            shape[dim] = grain << (grains.bit_length() - 1)  # the next smaller power of two of grains
    return shape


def _cuts(extent: int, size: int) -> Iterator[tuple[int, int]]:
    """The start and size of each subtile along an axis. What is left at the end goes in halves."""
    start = 0
    while start < extent:
        while size > extent - start:
            size //= 2
        yield start, size
        start += size


def _in_subtiles(op: StoreGlobal, staging: Pipeline, subtile_bytes: int, plan: Plan) -> Block:
    """Each subtile takes a stage."""
    builder, buffers = Builder(op.location), dict[tuple[int, ...], Buffer]()
    store = _StagedStore(op, builder, plan)
    for corner, extents in store.subtiles(subtile_bytes):
        buffer, step = buffers.setdefault(extents, store.buffer(extents, staging)), advance(staging)
        fill, send = store.through(buffer, step.stage, corner)
        builder.ops += [step, fill, ProxyFence(), TmaStoreWait(), Sync(), send]
    return builder.finish()


def _in_one_stage(stores: list[StoreGlobal], staging: Pipeline, subtile_bytes: int, plan: Plan) -> Block:
    builder, step, sends, filled = Builder(), advance(staging), list[Op](), 0
    for op in stores:
        builder.location = op.location
        store = _StagedStore(op, builder, plan)
        for corner, extents in store.subtiles(subtile_bytes):
            buffer = store.buffer(extents, staging, filled)
            fill, send = store.through(buffer, step.stage, corner)
            builder.ops += [fill] if sends else [step, fill]
            sends.append(send)
            filled += round_up(buffer.bytes, LARGEST_ALIGNMENT)
    return (*builder.finish(), ProxyFence(), TmaStoreWait(), Sync(), *sends)


class _StagedStore:
    """Corners and extents give the rows first, and then the contiguous axis. The scalars go to `builder`."""

    def __init__(self, op: StoreGlobal, builder: Builder, plan: Plan) -> None:
        contiguous = plan.contiguous(op.access)
        assert contiguous is not None
        self.op, self.builder, self.bounds, self.contiguous = op, builder, plan.bounds, contiguous
        self.tma_clips = _tma_clips_rightly(op.access, contiguous, builder, plan)

    def subtiles(self, subtile_bytes: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        """The corner and the extents of each."""
        layout, contiguous = layout_of(self.op.value), self.contiguous
        shape = _subtile_shape(layout, contiguous, subtile_bytes)
        down, across = (_cuts(layout.extents[dim], shape[dim]) for dim in (1 - contiguous, contiguous))
        return (((top, left), (rows, width)) for (top, rows), (left, width) in itertools.product(down, across))

    def buffer(self, extents: tuple[int, int], staging: Pipeline, start: int = 0) -> Buffer:
        return Buffer(self.op.access.tensor.name, self.op.value.dtype, extents, gcd(extents[1], PANEL), staging, start)

    def through(self, buffer: Buffer, stage: Value, corner: tuple[int, int]) -> tuple[Op, Op]:
        """What fills the buffer with one subtile, and what sends it on."""
        op, builder, (top, left) = self.op, self.builder, corner
        dims, shift = ((0, 1), (top, left)) if self.contiguous else ((1, 0), (left, top))
        view = View(buffer, dims, stage)
        described = tensor_map(op.access, view, "store", buffer.extents[0])
        column, row, *others = origin_of(op.access, described, builder, self.bounds)
        origin = (builder.map("add", column, left, name="column"), builder.map("add", row, top, name="row"), *others)
        by_tma = TmaStore(buffer, stage, described, origin, location=op.location)
        by_threads = CopyToGlobal(op.access, view, shift, location=op.location)
        fill = StoreShared(view, op.value, shift, transfer(view, layout_of(op.value)), location=op.location)
        return fill, If((), self.tma_clips, (by_tma,), (), (by_threads,))


def _tma_clips_rightly(access: Access, contiguous: int, builder: Builder, plan: Plan) -> Value:
    """Whether the access is just the part of the tile that is inside the tensor, in whole 16-byte units."""
    holds = access.valid or builder.const(True, BOOL)
    for dim, tensor_dim in enumerate(access.tiled):
        index, size = access.indices[tensor_dim], access.tensor.sizes[tensor_dim]
        assert isinstance(index, Slice)
        checks = [builder.map("eq", index.low, 0)] if index.low else []
        if index.high:
            checks.append(builder.map("gt", index.high, 0))
        if index.high and dim == contiguous:
            spare = builder.map("and", index.high, ALIGNMENT // ELEMENT_BYTES - 1)
            checks.append(builder.map("eq", spare, 0))
        if index.count:
            full = builder.map("eq", index.count, plan.geometry.padded[index.axis])
            end = builder.map("add", builder.cast(index.offset, I32), index.count)
            checks.append(builder.map("or", full, builder.map("ge", end, builder.cast(size, I32))))
        for check in checks:
            holds = builder.map("and", holds, check, name="tma_clips")
    return holds
