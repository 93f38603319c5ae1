"""What must hold of a plan whatever its input: layouts that agree, and buffers that the hardware can take.

The simulator keeps a fragment as one tensor, so a wrong layout would not show in its numbers.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.blackwell import plan as b
from tilec.backends.cutedsl.blackwell.target import LANES
from tilec.backends.cutedsl.layout import MMA_COLUMNS, MMA_ROWS, WARP, WARPGROUP, Layout
from tilec.backends.simulator.faults import ILLEGAL, Fault
from tilec.ir import Arrange, For, If, Map, Op, Reduce, Scan, Value
from tilec.ir.walk import defines, walk

MOST_WARPS = 32


def check_plan(plan: p.Plan) -> None:
    problems = [(text, plan.grid) for text in _of_launch(plan)]
    problems += [(text, op) for role in plan.roles for op in walk(role.body) for text in _of_op(op, role)]  # type: ignore[misc]
    problems += [(text, plan.grid) for text in _of_pairs(plan)]
    if problems:
        raise Fault(f"{ILLEGAL}: {problems[0][0]}", problems[0][1].location)


def _of_launch(plan: p.Plan) -> Iterator[str]:
    memory = plan.memory
    if plan.warps > MOST_WARPS:
        yield f"a block has {plan.warps} warps"
    for buffer, offset in memory.offsets.items():
        period = max(128, 8 * buffer.panel * buffer.dtype.itemsize) if buffer.panel else buffer.dtype.itemsize
        if offset % period or (buffer.ring and memory.strides[buffer] % period):
            yield f"{buffer.name} does not start at a multiple of {period} bytes"


def _of_op(op: Op, role: p.Role) -> Iterator[str]:
    for value in defines(op):
        layout = p.layout_of(value)
        spans = sorted((digit.stride, digit.stride * digit.size) for axis in layout.axes for digit in axis)
        ends = [*(start for start, _ in spans[1:]), role.warps * WARP]
        if len(layout.axes) != len(value.shape) or any(stop > end for (_, stop), end in zip(spans, ends)):
            yield f"{layout} is no layout of {value.name or 'a tile'} over {role.warps} warps"
        elif any(extent < axis.capacity for extent, axis in zip(layout.extents, value.shape, strict=True)):
            yield f"{layout} is too small for {value.name or 'a tile'}"
    for tile, layout in _expected_layouts(op):
        if tile and tile.shape and p.layout_of(tile) != layout:
            yield f"{type(op).__name__} needs {tile.name or 'a tile'} as {layout}, not {p.layout_of(tile)}"
    if isinstance(op, (Reduce, Scan)) and p.layout_of(op.operand).crosses_warps(op.dim):
        layout = p.layout_of(op.operand)
        totals = max(digit.size for digit in layout.axes[op.dim] if digit.across_warps)
        if sum(prod(each.extents) for each in p.buffers_of(op)) < totals * prod(layout.without(op.dim).extents):
            yield "a reduction or scan across warps has too little scratch memory"
    if isinstance(op, b.TensorMma):
        yield from _of_tensor_dot(op)
    if isinstance(op, (b.LoadTensor, b.StoreTensor)):
        view, value = (op.source, op.result) if isinstance(op, b.LoadTensor) else (op.target, op.value)
        if not _reaches_lanes(view, p.layout_of(value)):
            yield f"as {p.layout_of(value)}, warps hold rows that lie in other warps' lanes of tensor memory"
    if isinstance(op, (p.Mma, b.TensorMma)) and not all(map(_takes_bytes, (op.a, op.b), (1, 0))):
        yield "an 8-bit operand is not in shared memory, contiguous along a depth that is a multiple of 32"
    if isinstance(op, p.Mma):
        if op.shape.row_groups * op.shape.column_groups * WARPGROUP > role.warps * WARP or role.warps % 4:
            yield "a dot needs more warpgroups than its role has"
        if isinstance(op.a if op.transposed else op.b, Value):
            yield "the second operand of the tensor cores is in registers"
        if not all(buffer.panel for buffer in p.buffers_of(op)):
            yield "an operand of the tensor cores is not in swizzled panels"


def _takes_bytes(operand: Value | p.View | b.TensorView, depth: int) -> bool:
    if not isinstance(operand, p.View):
        return (operand if isinstance(operand, Value) else operand.buffer).dtype.itemsize > 1
    return operand.buffer.dtype.itemsize > 1 or (operand.dims[depth] == 1 and operand.buffer.extents[1] % 32 == 0)


def _of_pairs(plan: p.Plan) -> Iterator[str]:
    kinds = (b.AllocateColumns, b.FreeColumns, b.TensorMma, b.Commit)
    if len({op.paired for op in plan.ops if isinstance(op, kinds)}) > 1:
        yield "a launch mixes the instructions of pairs with those of single blocks"
    for role in plan.roles[1:]:
        if any(isinstance(op, (b.LoadTensor, b.StoreTensor)) for op in walk(role.body)):
            yield f"the warps of {role.name} do not reach all lanes of tensor memory"


def _of_tensor_dot(op: b.TensorMma) -> Iterator[str]:
    shape, first = op.shape, op.a.buffer
    a, second = ([view.buffer.extents[dim] for dim in view.dims] for view in (op.a, op.b))
    step = 16 if shape.height == LANES else 8
    if shape.height not in (LANES, *[MMA_ROWS] * (not op.paired)) or shape.width % step or shape.width > MMA_COLUMNS:
        yield f"the tensor cores have no instruction of {shape.height} x {shape.width}"
    if (
        a[1] != second[0]
        or a[1] * first.dtype.itemsize % 32
        or op.sums.buffer.extents != (a[0], second[1] << op.paired)
    ):
        yield f"a dot of {a} and {second} does not give {list(op.sums.buffer.extents)}"
    if any(isinstance(each, b.TensorBuffer) and each.height != shape.height for each in (first, op.sums.buffer)):
        yield "a tile in tensor memory has another height than its dot"
    if not all(buffer.panel for buffer in p.buffers_of(op)):
        yield "an operand of the tensor cores is not in swizzled panels"


def _reaches_lanes(view: b.TensorView, layout: Layout) -> bool:
    """Whether each warp holds just rows of its own quarter of the lanes, as 16 x 256-bit accesses arrange them."""
    rows, columns = layout.select(view.dims).axes
    starts = rows[:2] == ((8, 4), (view.buffer.height // 32, 0)) and columns[:2] == ((2, 0), (4, 1))
    return starts and len(rows) > 2 and rows[2].stride == WARP and rows[2].size % 4 == 0


def _expected_layouts(op: Op) -> Iterator[tuple[Value | None, Layout]]:
    of = p.layout_of
    match op:
        case Map():
            yield from ((operand, of(op.result)) for operand in op.operands)
        case p.Fill() | Scan():
            yield op.operand, of(op.result)
        case Reduce():
            yield op.result, of(op.operand).without(op.dim)
        case Arrange():
            yield op.operand, of(op.result).select(op.dims)
        case For():
            for group in (op.initial, op.carried, op.yields):
                yield from zip(group, map(of, op.results), strict=True)
        case If():
            for group in (op.then_yields, op.otherwise_yields):
                yield from zip(group, map(of, op.results), strict=True)
        case p.Read() | p.Write():
            layout = of(op.result if isinstance(op, p.Read) else op.value)
            for dim, index in enumerate(op.access.indices[each] for each in op.access.tiled):
                if isinstance(index, p.Gather):
                    yield index.indices, layout.select([dim])
        case p.FmaDot():
            yield op.accumulator, of(op.result)
        case p.Mma():
            order, first = ((1, 0), op.b) if op.transposed else ((0, 1), op.a)
            yield from ((each, op.shape.accumulator().select(order)) for each in (op.result, op.accumulator))
            if isinstance(first, Value):
                yield first, op.shape.left_operand(of(first).extents[order[1]]).select(order)
