"""Prints one launch's `@cute.kernel`: its arguments, its shared memory, and each role under its branch."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.emit.printer import Printer
from tilec.backends.cutedsl.emit.signature import Signature
from tilec.backends.cutedsl.emit.syntax import TYPES, call, scaled
from tilec.ir.walk import free_values, walk

LOCALS = ("warp_group", "copy", "packed", "warp", "shared", "private", "tmem")


def write_kernel(printer: Printer, name: str, signature: Signature) -> None:
    plan, out = printer.plan, printer.out
    out.line("@cute.kernel")
    with out.block(f"def {call(name, *signature.kernel_arguments(printer))}:"):
        out.source(plan.grid.location)
        _write_arguments(printer, signature)
        out.line("warp = warp_index()")
        _write_shared_memory(printer)
        out.line()
        printer.write(plan.prologue, used_later=[value for role in plan.roles for value in free_values(role.body)])
        out.line()
        _write_roles(printer)
        printer.write(plan.epilogue)


def _write_arguments(printer: Printer, signature: Signature) -> None:
    """Gives the arguments the forms that device functions take."""
    plan, out = printer.plan, printer.out
    for tensor in signature.tensors:
        name, unit_dim = printer.names.of(tensor), plan.variant.storage_of(tensor).unit_dim
        out.line(f"{name} = global_tensor({name}, {TYPES[tensor.dtype.name]}, unit_dim={unit_dim})")
    for scalar in signature.scalars:
        if scalar.dtype.is_short:
            name = printer.text(scalar)
            out.line(f"{name} = cast({name}, {TYPES[scalar.dtype.name]})")
    for divisor in _divisors(plan):
        if divisor.reciprocal:
            made = call("Divisor", printer.text(divisor.value), printer.text(divisor.reciprocal))
            out.line(f"{printer.divisor(divisor)} = {made}")


def _divisors(plan: p.Plan) -> list[p.Divisor]:
    found = []
    for op in (*walk(plan.prologue), *plan.ops):
        if isinstance(op, p.FastDivide):
            found.append(op.divisor)
        elif isinstance(op, p.TileOrder):
            found += op.counts
            found += [op.bands.size] if op.bands else []
    return list(dict.fromkeys(found))


def _write_shared_memory(printer: Printer) -> None:
    memory, packing, out = printer.plan.memory, printer.plan.packing, printer.out
    if packing.count > 1:
        out.line(f"packed = packed_index()  # {packing.count} CTAs are launched as one block")
        out.line(f"shared = shared_memory() + packed * {packing.shared_bytes}")
    elif memory.bytes:
        out.line(f"shared = {call('shared_memory', clustered=printer.plan.options.cluster_size > 1)}")
    _write_buffers(printer, "shared", (buffer for buffer in memory.offsets if not buffer.private))


def _write_buffers(printer: Printer, base: str, buffers: Iterable[p.Buffer]) -> None:
    memory = printer.plan.memory
    for buffer in buffers:
        address = f"{base} + {memory.offsets[buffer]}" if memory.offsets[buffer] else base
        stage_bytes = memory.strides[buffer] if buffer.pipeline else None
        dtype = TYPES[buffer.dtype.name]
        mailbox = f"{base} + {memory.mailboxes[buffer]}" if buffer in memory.mailboxes else None
        storage = {"panel": buffer.panel, "stage_bytes": stage_bytes, "widened": buffer.widened or None}
        made = call("Shared", dtype, address, buffer.extents, **storage, mailbox=mailbox)
        printer.out.line(f"{printer.buffer(buffer)} = {made}")


def _write_roles(printer: Printer) -> None:
    out = printer.out
    compute, producers = printer.plan.compute, printer.plan.producers
    if len(printer.plan.roles) == 1:
        _write_role(printer, compute)
        return
    for role in printer.plan.computing:
        with _branch_for(printer, role, "if" if role is compute else "elif"):
            if role is compute and role.registers:
                out.line(f"cute.arch.setmaxregister_increase({role.registers})")
            _write_role(printer, role)
    if not producers:
        return
    with out.block("else:"):
        if compute.registers:
            out.line(f"cute.arch.setmaxregister_decrease({producers[0].registers})")
        for role in producers:
            with _branch_for(printer, role, "if" if role is producers[0] else "elif"):
                _write_role(printer, role)


def _branch_for(printer: Printer, role: p.Role, keyword: str) -> AbstractContextManager[None]:
    return printer.out.block(f"{keyword} warp < {printer.plan.first_warp(role.name) + role.all_warps}:  # {role.name}")


def _joining(plan: p.Plan, role: p.Role) -> str:
    if plan.spread > 1:
        mailboxes = (f"shared + {offset}" for offset in plan.memory.mailboxes.values())
        return call("join_cluster", "warp", *mailboxes, warps=plan.warps, blocks=plan.spread)
    barrier: int | str | None = role.barrier
    if role.barrier and plan.packing.count > 1:
        barrier = f"{role.barrier} + {scaled('packed', plan.packing.barriers)}"
    first, copies = plan.first_warp(role.name), role.copies > 1 and role.copies
    return call("join_role", "warp", f"first={first}", warps=role.warps, copies=copies, barrier=barrier)


def _write_role(printer: Printer, role: p.Role) -> None:
    plan, out = printer.plan, printer.out
    out.source(plan.grid.location)
    out.line(f"warp_group, copy = {_joining(plan, role)}")
    used = {buffer for op in walk(role.body) for buffer in p.buffers_of(op)}
    if private := [buffer for buffer in plan.memory.offsets if buffer.private and buffer in used]:
        if step := plan.memory.private_bytes:
            out.line(f"private = shared + copy * {step}")
        _write_buffers(printer, "private" if step else "shared", private)
    for pipeline in dict.fromkeys(op.pipeline for op in walk(role.body) if isinstance(op, p.Advance)):
        out.line(f"{printer.state(pipeline)} = PipelineState(stages={plan.memory.stages[pipeline]})")
    printer.write(role.body)
