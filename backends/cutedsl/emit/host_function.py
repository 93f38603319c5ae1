"""Prints one launch's `@cute.jit` function, which computes its scalars and tensor maps and launches its kernel."""

from __future__ import annotations

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.emit.printer import Printer
from tilec.backends.cutedsl.emit.signature import Signature, name_of
from tilec.backends.cutedsl.emit.syntax import TYPES, call, scaled
from tilec.ir import F32, I32, Tensor, Value


def write_host_function(printer: Printer, name: str, kernel: str, signature: Signature) -> None:
    plan, out = printer.plan, printer.out
    parameters = [f"{name_of(item, printer)}: {_annotation(item)}" for item in signature.parameters]
    out.line("@cute.jit")
    with out.block(f"def {call(name, *parameters, 'stream')}:"):
        printer.write(plan.host, used_later=[*signature.scalars, *filter(None, [plan.blocks])])
        for each in signature.maps:
            made = call(
                "tensor_map",
                printer.names.of(each.tensor),
                dims=each.dims,
                panel=each.panel,
                rows=each.rows,
                kind=repr(each.kind),
                cta_group=each.paired and "tcgen05.CtaGroup.TWO",
            )
            out.line(f"{printer.names.of(each)} = {made}")
        # Without this, a profiler shows a name that spells out the type of every argument. The word "cutlass"
        # stays in it, because ptxas makes other machine code for a kernel whose name lacks that.
        out.line(f"{kernel}.set_name_prefix({kernel!r}, keep_mangled_name=False)")
        out.line(f"kernel = {call(kernel, *signature.kernel_arguments(printer))}")
        out.line(_launch(printer))


def launch_object(host_function: str, plan: p.Plan, signature: Signature) -> str:
    """The expression for what compiles and runs the host function."""
    kinds = [
        f"({TYPES[item.dtype.name]}, {len(item.sizes)})" if isinstance(item, Tensor) else _annotation(item)
        for item in signature.parameters
    ]
    return call("Launch", host_function, repr(plan.variant.target.arch), *kinds)


def _annotation(item: Tensor | Value) -> str:
    if isinstance(item, Tensor):
        return "cute.Tensor"
    return TYPES[(F32 if item.dtype.kind == "float" else I32 if item.dtype.is_short else item.dtype).name]


def _launch(printer: Printer) -> str:
    plan, packing = printer.plan, printer.plan.packing
    # Cluster launch control signals its cluster's first block even if that is the only one.
    clustered = plan.options.cluster_size > 1 or any(isinstance(op, p.TryCancel) for op in plan.ops)
    return call(
        "kernel.launch",
        grid=f"({scaled(printer.text(plan.blocks), plan.spread)}, 1, 1)",
        block=(plan.warps * 32, packing.count, 1),
        cluster=clustered and (plan.options.cluster_size, 1, 1),
        smem=plan.memory.bytes + packing.shared_bytes * (packing.count - 1),
        min_blocks_per_mp=plan.options.blocks and plan.resident // packing.count,
        preferred_smem_carveout=_carveout(plan),
        use_pdl=plan.options.overlap_launch,
        stream="stream",
    )


def _carveout(plan: p.Plan) -> int | None:
    """The percentage of the L1 that resident blocks need as shared memory. CuTe DSL would ask a GPU for it."""
    if plan.resident <= plan.packing.count:
        return None
    reserved = plan.architecture.reserved_shared_bytes
    needed = plan.resident * (plan.memory.bytes + reserved)
    whole = plan.variant.target.shared_bytes + reserved
    return min(100, -(-100 * needed // whole))
