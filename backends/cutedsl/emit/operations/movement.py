"""Data movement between global memory, shared memory and registers, by threads and by TMA."""

from __future__ import annotations

from functools import partial

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.emit.printer import Printer, spell
from tilec.backends.cutedsl.emit.syntax import call, unless_one
from tilec.backends.naming import tuple_of
from tilec.ir import Value

# Global memory


@spell.register
def load_global(op: p.LoadGlobal, printer: Printer) -> str:
    return call(
        "load_global",
        *_access(op.access, printer),
        printer.layout(op.result),
        "warp_group",
        valid=printer.optional(op.access.valid),
        vector=unless_one(op.vector),
        aligned=printer.optional(op.aligned),
        overlap=op.overlap and f"({printer.text(op.overlap.tile)}, {op.overlap.dim}, {op.overlap.shift})",
        once=op.once,
    )


@spell.register
def prefetch_global(op: p.PrefetchGlobal, printer: Printer) -> str:
    layout, valid = printer.named_layout(op.layout, op.access.shape), printer.optional(op.access.valid)
    return call("prefetch_global", *_access(op.access, printer), layout, "warp_group", valid=valid, vector=op.vector)


@spell.register
def store_global(op: p.StoreGlobal, printer: Printer) -> str:
    return call(
        "reduce_global" if op.atomic else "store_global",
        *([repr(op.atomic)] if op.atomic else []),
        *_access(op.access, printer),
        printer.text(op.value),
        printer.layout(op.value),
        "warp_group",
        valid=printer.optional(op.access.valid),
        vector=unless_one(op.vector),
        streaming=op.streaming,
    )


@spell.register
def copy_to_global(op: p.CopyToGlobal, printer: Printer) -> str:
    access, valid = _access(op.access, printer), printer.optional(op.access.valid)
    return call("copy_to_global", *access, printer.text(op.view), op.shift, "warp_group", valid=valid)


@spell.register
def copy_async(op: p.CopyAsync, printer: Printer) -> str:
    return call(
        "copy_async",
        printer.text(op.view),
        *_access(op.access, printer),
        printer.named_layout(op.layout, op.access.shape),
        "warp_group",
        valid=printer.optional(op.access.valid),
        aligned=not op.aligned and "False",
    )


def _access(access: p.Access, printer: Printer) -> tuple[str, str]:
    """The tensor and its indices."""
    pairs = [None if position in access.tiled else dim for position, dim in enumerate(access.dims)]
    indices = list(map(partial(_index, printer), access.indices, pairs))
    if access.stepping is not None:
        indices[access.stepping] = call("Stepping", indices[access.stepping])
    return printer.names.of(access.tensor), tuple_of(indices)


def _index(printer: Printer, index: p.Slice | p.Gather | Value, paired: int | None) -> str:
    if isinstance(index, Value):
        return printer.text(index)
    high = printer.optional(index.high)
    if isinstance(index, p.Slice):
        return call("Slice", printer.text(index.offset), low=printer.optional(index.low), high=high)
    if paired is not None:
        return call("Paired", printer.text(index.indices), printer.text(index.size), paired)
    return call("Gather", printer.text(index.indices), printer.text(index.size), high=high)


# Shared memory


@spell.register
def load_shared(op: p.LoadShared, printer: Printer) -> str:
    return call(
        "load_shared",
        printer.text(op.view),
        printer.layout(op.result),
        "warp_group",
        shift=any(op.shift) and op.shift,
        vector=unless_one(op.transfer.vector),
        ldmatrix=op.transfer.matrices,
    )


@spell.register
def store_shared(op: p.StoreShared, printer: Printer) -> str:
    return call(
        "store_shared",
        printer.text(op.view),
        printer.text(op.value),
        printer.layout(op.value),
        "warp_group",
        shift=any(op.shift) and op.shift,
        vector=unless_one(op.transfer.vector),
        stmatrix=op.transfer.matrices,
    )


@spell.register
def clear_shared(op: p.ClearShared, printer: Printer) -> str:
    return call("clear_shared", printer.text(op.view), op.dim, printer.text(op.count), "warp_group")


# TMA


@spell.register
def tma_load(op: p.TmaLoad, printer: Printer) -> str:
    partial = None
    if boxes := op.partial:
        partial = call(
            "PartialBoxes", printer.text(boxes.real), boxes.most, printer.names.of(boxes.map), boxes.map.rows
        )
    return call(
        "tma_load",
        _stage(op, printer),
        *_boxes(op, printer),
        printer.full_barrier(op.buffer, op.stage),
        multicast=_multicast(op, printer),
        skipped=op.skipped,
        partial=partial,
    )


@spell.register
def pair_tma_load(op: p.PairTmaLoad, printer: Printer) -> str:
    pairs = printer.plan.cluster // 2 if op.map.kind == "multicast" else None
    barrier = printer.full_barrier(op.buffer, op.stage)
    return call("pair_tma_load", _stage(op, printer), *_boxes(op, printer), barrier, pairs=pairs, skipped=op.skipped)


@spell.register
def tma_prefetch(op: p.TmaPrefetch, printer: Printer) -> str:
    buffer = printer.buffer(op.buffer)
    return call("tma_prefetch", buffer, *_boxes(op, printer), multicast=_multicast(op, printer), skipped=op.skipped)


@spell.register
def tma_store(op: p.TmaStore, printer: Printer) -> str:
    return call("tma_store", _stage(op, printer), *_boxes(op, printer), "warp_group")


def _stage(op: p.TmaLoad | p.TmaStore, printer: Printer) -> str:
    return call("view", printer.buffer(op.buffer), stage=printer.optional(op.stage))


def _boxes(op: p.TmaLoad | p.TmaStore | p.TmaPrefetch, printer: Printer) -> tuple[str, int, str]:
    """The tensor map, the rows of one of its boxes, and the first box's coordinates."""
    return printer.names.of(op.map), op.map.rows, tuple_of(map(printer.text, op.origin))


def _multicast(op: p.TmaLoad | p.TmaPrefetch, printer: Printer) -> str | None:
    if not (shared := op.multicast):
        return None
    first, stride = printer.optional(shared.first), unless_one(shared.stride)
    return call("Multicast", printer.text(shared.rank), shared.blocks, first=first, stride=stride)
