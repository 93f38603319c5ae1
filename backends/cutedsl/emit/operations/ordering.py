"""Barriers, fences and waits that belong to no pipeline."""

from __future__ import annotations

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.emit.printer import Printer, spell
from tilec.ir import Op

_WITHOUT_OPERANDS: dict[type[Op], str] = {
    p.Sync: "sync(warp_group)",
    p.ProxyFence: "proxy_fence()",
    p.TmaStoreWait: "tma_store_wait()",
    p.GridDependencyWait: "cute.arch.griddepcontrol_wait()",
    p.LaunchDependents: "cute.arch.griddepcontrol_launch_dependents()",
}


def without_operands(op: Op, printer: Printer) -> str:
    return _WITHOUT_OPERANDS[type(op)]


for _kind in _WITHOUT_OPERANDS:
    spell.register(_kind, without_operands)


@spell.register
def scheduling_barrier(op: p.SchedulingBarrier, printer: Printer) -> str:
    return "strict_scheduling_barrier()" if op.strict else "scheduling_barrier()"


@spell.register
def materialise(op: p.Materialise, printer: Printer) -> str:
    return f"materialise({printer.text(op.operand)}, {printer.layout(op.operand)})"


@spell.register
def receive(op: p.Receive, printer: Printer) -> str:
    return f"receive({printer.buffer(op.buffer)}.mailbox)"


@spell.register
def turn(op: p.Turn, printer: Printer) -> str:
    return f"order_barrier({op.step!r}, {op.barrier}, warp_group)"


@spell.register
def block_sync(op: p.BlockSync, printer: Printer) -> str:
    return "sync_cluster()" if op.cluster else "cute.arch.sync_threads()"
