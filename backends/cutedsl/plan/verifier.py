"""Checks what must hold of a plan whatever its input. The tests run it after every pass.

The simulator keeps a fragment as one tensor, so a wrong layout would not show in its numbers. It therefore starts
with `hardware_problems`, and finds the rest by running the plan.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.layout import WARP, Layout
from tilec.backends.cutedsl.plan.registers import LEAST_REALLOCATED, launch_registers
from tilec.ir import Arrange, Dot, Fold, For, If, Load, Map, Mask, Op, Pick, Reduce, Reshape, Scan, Store, Value, Window
from tilec.ir.verify import Problem, name_of, scope_problems, type_problems
from tilec.ir.walk import defines, walk

UNFINISHED = (Dot, Load, Mask, Pick, Store, Window, p.AsyncLoad)  # no emitter or simulator knows these


def plan_problems(plan: p.Plan, finished: bool) -> Iterator[Problem]:
    yield from _structure_problems(plan)
    yield from hardware_problems(plan)
    if finished:
        yield from ((f"{name_of(op)} is left", op.location) for op in plan.ops if isinstance(op, UNFINISHED))
        yield from ((text, plan.grid.location) for text in _finished_problems(plan))


def hardware_problems(plan: p.Plan) -> Iterator[Problem]:
    """Layouts that disagree, and instructions that do not exist."""
    has_layouts = any(isinstance(value, p.Fragment) for op in plan.ops for value in defines(op))
    for role in plan.roles if has_layouts else ():
        for op in walk(role.body):
            for text in (*_layout_problems(op, role), *_instruction_problems(op, role), *_vector_problems(op)):
                yield text, op.location
    for text in (*_alignment_problems(plan), *_lane_problems(plan), *_register_problems(plan), *_pair_problems(plan)):
        yield text, plan.grid.location


# Values and pipelines


def _structure_problems(plan: p.Plan) -> Iterator[Problem]:
    visible = set(plan.bounds.host_values)
    if not plan.blocks:  # no pass has given the grid's indices a definition yet
        visible |= {each.index for each in plan.grid.ranges}
    for block in (plan.host, plan.prologue):
        yield from scope_problems(block, visible)
    for block in (*(role.body for role in plan.roles), plan.epilogue):
        yield from scope_problems(block, set(visible), _used_after_body)
    for op in (*plan.host, *walk(plan.prologue), *plan.ops):
        yield from ((text, op.location) for text in type_problems(op))
        named = [buffer.pipeline for buffer in p.buffers_of(op)]
        named += [op.pipeline] if isinstance(op, (p.Advance, p.PipelineOp)) else []
        for pipeline in named:
            if pipeline and pipeline not in plan.pipelines:
                yield f"{name_of(op)} uses the pipeline {pipeline.name}, which the plan does not list", op.location
        if isinstance(op, p.PipelineOp) and not op.pipeline.has_barriers:
            yield f"{name_of(op)} needs barriers, and {op.pipeline.name} has none", op.location


def _used_after_body(op: Op) -> tuple[Value, ...]:
    return (op.following,) if isinstance(op, p.WorkLoop) and op.following else ()


# The block


def _alignment_problems(plan: p.Plan) -> Iterator[str]:
    for buffer, offset in plan.shared.offsets.items() if plan.shared else ():
        period = buffer.alignment if buffer.panel else buffer.dtype.itemsize
        starts = [offset, plan.packing.shared_bytes, *([plan.memory.strides[buffer]] if buffer.pipeline else [])]
        if any(start % period for start in starts):
            yield f"{buffer.name} does not start at a multiple of {period} bytes"


def _lane_problems(plan: p.Plan) -> Iterator[str]:
    for role in plan.roles:
        if plan.first_warp(role.name) % 4 and any(isinstance(op, (p.LoadTmem, p.StoreTmem)) for op in walk(role.body)):
            yield f"{role.name} does not start a warpgroup, so its warps reach other lanes of TMEM than it is given"


def _register_problems(plan: p.Plan) -> Iterator[str]:
    by_warp = [role.registers for role in plan.roles for _ in range(role.all_warps)]
    if any(by_warp) and not all(by_warp):
        yield "only some roles reallocate their registers"
    if any(len(set(by_warp[first : first + 4])) > 1 for first in range(0, len(by_warp), 4)):
        yield "the warps of one warpgroup ask for different numbers of registers"
    for count in filter(None, set(by_warp)):
        if count % 8 or not LEAST_REALLOCATED <= count <= 256:
            yield f"setmaxnreg cannot ask for {count} registers"


def _pair_problems(plan: p.Plan) -> Iterator[str]:
    paired = {op.paired for op in plan.ops if isinstance(op, (p.AllocateTmem, p.FreeTmem, p.Umma))}
    paired |= {op.pipeline.paired for op in plan.ops if isinstance(op, p.UmmaCommit)}
    if len(paired) > 1:
        yield "a launch mixes the instructions of pairs with those of single blocks"


def _finished_problems(plan: p.Plan) -> Iterator[str]:
    architecture, packing = plan.architecture, plan.packing
    if plan.warps * packing.count > architecture.most_warps:
        yield f"a block has {plan.warps * packing.count} warps"
    if plan.memory.bytes > plan.shared_budget:
        yield f"a CTA has {plan.memory.bytes} bytes of shared memory"
    for role in plan.roles:
        last = (role.barrier or 0) + role.copies - 1 + packing.barriers * (packing.count - 1)
        if role.warps > 1 and not (role.barrier and last < architecture.named_barriers):
            yield f"{role.name} has no named barrier"
    asked = [role.registers or 0 for role in plan.roles for _ in range(role.all_warps)][::4]
    if sum(asked) > len(asked) * launch_registers(architecture, plan.warps, plan.resident):
        yield f"warpgroups ask for {asked} registers, which is more than they start with together"
    signals = sum(isinstance(op, p.LaunchDependents) for op in (*plan.prologue, *plan.ops))
    if signals != bool(plan.options.overlap_launch):
        yield f"the launch lets its dependents start {signals} times"


# Layouts


def _layout_problems(op: Op, role: p.Role) -> Iterator[str]:
    for value in defines(op):
        layout = p.layout_of(value)
        if len(layout.axes) != len(value.shape) or not _fits_threads(layout, role.warps * WARP):
            yield f"{layout} is no layout of {name_of(value)} over {role.warps} warps"
        elif any(extent < axis.capacity for extent, axis in zip(layout.extents, value.shape, strict=True)):
            yield f"{layout} is too small for {name_of(value)}"
    for tile, layout in _expected_layouts(op):
        if tile and tile.shape and p.layout_of(tile) != layout:
            yield f"{name_of(op)} needs {name_of(tile)} as {layout}, not {p.layout_of(tile)}"
    if isinstance(op, (Reduce, Scan)) and (layout := p.layout_of(op.operand)).crosses_warps(op.dim):
        warps = max(digit.size for digit in layout.axes[op.dim] if digit.across_warps)
        if sum(prod(each.extents) for each in p.buffers_of(op)) < warps * prod(layout.without(op.dim).extents):
            yield "a reduction or scan across warps has too little scratch memory"
    if isinstance(op, (p.LoadTmem, p.StoreTmem)):
        layout = p.layout_of(op.result if isinstance(op, p.LoadTmem) else op.value)
        if role.warps % 4 or not _stays_in_its_lanes(op.view, layout):
            yield f"as {layout}, warps of {role.name} hold rows that lie in other warps' lanes of TMEM"


def _fits_threads(layout: Layout, threads: int) -> bool:
    """Whether the digits count different bits of a thread's number, and no thread that does not exist."""
    spans = sorted((digit.stride, digit.stride * digit.size) for axis in layout.axes for digit in axis)
    limits = [*(start for start, _ in spans[1:]), threads]
    return all(stop <= limit for (_, stop), limit in zip(spans, limits))


def _stays_in_its_lanes(view: p.View, layout: Layout) -> bool:
    """Whether each warp holds only rows of its own quarter of the lanes, as 16 x 256-bit accesses arrange them."""
    rows, columns = layout.select(view.dims).axes
    as_mma = rows[:2] == ((8, 4), (view.tmem.height // 32, 0)) and columns[:2] == ((2, 0), (4, 1))
    return as_mma and len(rows) > 2 and rows[2].stride == WARP and rows[2].size % 4 == 0


def _expected_layouts(op: Op) -> Iterator[tuple[Value | None, Layout]]:
    of = p.layout_of
    match op:
        case Map():
            yield from ((operand, of(op.result)) for operand in op.operands)
        case p.MaskTail() | Scan():
            yield op.operand, of(op.result)
        case p.Rescale():
            yield from ((operand, of(op.result)) for operand in (op.operand, op.factor))
        case p.Subtile():
            yield op.operand, of(op.result).resized(op.dim, of(op.operand).extents[op.dim])
        case p.ThreadSum():
            yield op.result, of(op.operand).by_thread(op.dim)
        case Reduce():
            yield op.result, of(op.operand).without(op.dim)
        case Fold():
            layout = of(op.operands[0])
            yield from ((operand, layout) for operand in op.operands)
            yield from ((result, layout if op.running else layout.without(op.dim)) for result in op.results)
        case Reshape():
            merged, parts = (op.operand, op.result) if op.splits else (op.result, op.operand)
            yield parts, of(merged).split(op.dim, op.inner.capacity)
        case Arrange():
            yield op.operand, of(op.result).select(op.dims)
        case For():
            for values in (op.initial, op.carried, op.yields):
                yield from zip(values, map(of, op.results), strict=True)
        case If():
            for values in (op.then_yields, op.otherwise_yields):
                yield from zip(values, map(of, op.results), strict=True)
        case p.LoadGlobal() | p.StoreGlobal() | p.CopyAsync():
            layout = (
                op.layout
                if isinstance(op, p.CopyAsync)
                else of(op.result if isinstance(op, p.LoadGlobal) else op.value)
            )
            yield from ((index.indices, layout.select([dim])) for index, dim in op.access.gathers)
        case p.FmaDot():
            yield op.accumulator, of(op.result)
        case p.Mma() | p.WarpMma():
            yield from ((each, op.tiled.accumulator()) for each in (op.result, op.accumulator))
            if isinstance(a := op.b if op.tiled.swapped else op.a, Value):
                yield a, op.tiled.register_operand(of(a).extents[op.tiled.dims[1]])


# Matrix instructions


def _vector_problems(op: Op) -> Iterator[str]:
    """An address beyond a buffer is clamped to its last element, where no vector is aligned."""
    if isinstance(op, p.LoadShared) and op.transfer.vector > 1:
        dim = op.view.dims.index(len(op.view.dims) - 1)
        if (op.shift[dim] if op.shift else 0) + p.layout_of(op.result).extents[dim] > op.view.buffer.extents[-1]:
            yield "a load by vectors reaches beyond its buffer"


def _instruction_problems(op: Op, role: p.Role) -> Iterator[str]:
    if not isinstance(op, (p.Mma, p.WarpMma, p.Umma)):
        return
    tiled, atom = op.tiled, op.tiled.atom
    exists = any(tiled.height == rows and tiled.width % step == 0 for rows, step in atom.shapes)
    if not exists or tiled.width > atom.most_columns:
        yield f"there is no {atom.name} of {tiled.height} x {tiled.width}"
    if not all(buffer.panel for buffer in p.shared_buffers_of(op)):
        yield "an operand of the tensor cores is not in swizzled panels"
    for operand, depth_dim in ((op.a, 1), (op.b, 0)):
        if (operand if isinstance(operand, Value) else operand.buffer).dtype not in atom.dtypes:
            yield f"{atom.name} does not take this operand's dtype"
        in_registers = isinstance(operand, Value) and "registers" in atom.a_spaces
        if atom.k_major_only and not in_registers and not _is_k_major(operand, depth_dim, atom.depth):
            yield f"an operand is not in shared memory, contiguous along a depth that is a multiple of {atom.depth}"
    if isinstance(op, p.Umma):
        yield from _umma_problems(op)
        return
    if role.warps % atom.group_warps or tiled.row_groups * tiled.column_groups * atom.group_warps > role.warps:
        yield "a dot needs more warps than its role has"
    if isinstance(op.a if tiled.swapped else op.b, Value):
        yield "the B operand of the tensor cores is in registers"


def _is_k_major(operand: Value | p.View, depth_dim: int, multiple: int) -> bool:
    in_shared = isinstance(operand, p.View) and not operand.in_tmem
    return in_shared and operand.dims[depth_dim] == 1 and operand.buffer.extents[1] % multiple == 0  # type: ignore[union-attr]


def _umma_problems(op: p.Umma) -> Iterator[str]:
    (rows, depth), (b_depth, columns) = ([view.buffer.extents[dim] for dim in view.dims] for view in (op.a, op.b))
    product = (rows, columns * (2 if op.paired else 1))
    if depth != b_depth or depth % op.tiled.atom.depth or op.accumulator.buffer.extents != product:
        yield f"a dot of {[rows, depth]} and {[b_depth, columns]} does not give {list(op.accumulator.buffer.extents)}"
    if op.paired and op.tiled.height != max(rows for rows, _ in op.tiled.atom.shapes):
        yield f"a pair has no instruction of {op.tiled.height} rows in each block"
    if any(view.in_tmem and view.tmem.height != op.tiled.height for view in (op.a, op.accumulator)):
        yield "a tile in TMEM has another height than its dot"
