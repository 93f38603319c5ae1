"""Blackwell's operations: TMEM, the tensor cores that accumulate there, and cluster launch control."""

from __future__ import annotations

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.emit.printer import Printer, spell
from tilec.backends.cutedsl.emit.syntax import call
from tilec.ir import Value


@spell.register
def allocate_tmem(op: p.AllocateTmem, printer: Printer) -> str:
    return call("allocate_tmem", op.columns, printer.text(op.view), "warp_group", paired=op.paired)


@spell.register
def retrieve_tmem(op: p.RetrieveTmem, printer: Printer) -> str:
    return f"tmem = {call('retrieve_tmem', printer.text(op.view), 'warp_group')}"


@spell.register
def free_tmem(op: p.FreeTmem, printer: Printer) -> str:
    return call("free_tmem", op.columns, "tmem", "warp_group", paired=op.paired)


@spell.register
def load_tmem(op: p.LoadTmem, printer: Printer) -> str:
    shift = any(op.shift) and op.shift
    return call("load_tmem", printer.text(op.view), printer.layout(op.result), "warp_group", shift=shift)


@spell.register
def store_tmem(op: p.StoreTmem, printer: Printer) -> str:
    operands = (printer.text(op.view), printer.text(op.value), printer.layout(op.value))
    return call("store_tmem", *operands, "warp_group", shift=any(op.shift) and op.shift)


@spell.register
def tmem_fence(op: p.TmemFence, printer: Printer) -> str:
    return call("tmem_fence", repr(op.side))


@spell.register
def umma(op: p.Umma, printer: Printer) -> str:
    accumulates = printer.text(op.accumulates) if isinstance(op.accumulates, Value) else op.accumulates
    operands = map(printer.text, (op.accumulator, op.a, op.b))
    return call("umma", *operands, "warp_group", width=op.tiled.width, accumulates=accumulates, paired=op.paired)


@spell.register
def try_cancel(op: p.TryCancel, printer: Printer) -> str:
    barrier = printer.full_barrier(op.view.buffer, op.view.stage)
    return call("try_cancel", printer.text(op.view), barrier, printer.plan.cluster)


@spell.register
def query_cancel(op: p.QueryCancel, printer: Printer) -> str:
    return call("query_cancel", printer.text(op.view), printer.text(op.default), printer.plan.cluster)
