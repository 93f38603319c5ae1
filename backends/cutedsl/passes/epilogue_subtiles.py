"""Computes a result a subtile at a time, so that a thread never holds the whole of what it is made from.

    r = load_global x;  y = acc + r             r0 = load_global x[:, :64];  r1 = load_global x[:, 64:128]
    store y[:, :64];  store y[:, 64:128] ->     store acc[:, :64] + r0;  r2 = load_global x[:, 128:]
    store y[:, 128:]                            store acc[:, 64:128] + r1;  store acc[:, 128:] + r2

An accumulator in TMEM is always loaded in this way. So is an epilogue that would not fit beside the accumulator, and
its loads run one subtile ahead. Only elementwise arithmetic is cut: a reduction needs its tile whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import lcm, prod

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import (
    Access,
    Advance,
    Gather,
    LoadGlobal,
    LoadTmem,
    Plan,
    Slice,
    StoreGlobal,
    StoreShared,
    Subtile,
    layout_of,
)
from tilec.backends.cutedsl.plan.crowding import CROWDED_ELEMENTS, crowded_values
from tilec.backends.cutedsl.plan.memory import narrowed, transfer
from tilec.ir import Arrange, Block, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, map_blocks, walk

SUBTILE_ELEMENTS = 64  # that a thread holds of a result that is stored directly

Box = tuple[range, ...]  # the indices of a subtile along each axis


def epilogue_subtiles(plan: Plan) -> Plan:
    body = plan.compute.body
    in_tmem: set[Value] = set()  # the accumulators there, and what is made of them element by element
    for op in walk(body):
        if isinstance(op, LoadTmem) or (isinstance(op, Map) and in_tmem.intersection(op.operands)):
            in_tmem.add(op.result)
    crowded = crowded_values(plan)
    if not (in_tmem or crowded):
        return plan
    divided = _Cutter(definitions(body), in_tmem | crowded, crowded).block(body)
    return plan.with_compute(Dataflow(divided).slice(lambda op: op.has_effect or isinstance(op, Advance)))


class _Cutter:
    def __init__(self, defined: dict[Value, Op], divisible: set[Value], crowded: set[Value]) -> None:
        self.defined, self.divisible, self.crowded = defined, divisible, crowded
        self.builder = Builder()
        self.made: dict[tuple[Value, Box], Value] = {}

    def block(self, block: Block) -> Block:
        staged: dict[Value, list[StoreShared]] = {}
        for op in block:
            if isinstance(op, StoreShared):
                staged.setdefault(op.value, []).append(op)
        ops: list[Op] = []
        for op in block:
            if isinstance(op, (StoreGlobal, StoreShared)) and op.value in self.divisible:
                self.builder = Builder(op.location)
                if isinstance(op, StoreGlobal):
                    self.direct(op)
                else:
                    self.staged(op, staged[op.value])
                ops += self.builder.finish() or (op,)
            else:
                ops.append(map_blocks(op, self.block))
        return tuple(ops)

    def staged(self, op: StoreShared, series: list[StoreShared]) -> None:
        """`epilogue` has already made a store for each subtile."""
        position = series.index(op)
        box, *following = map(_box_of, series[position : position + 2])
        if box != _whole(op.value):
            subtile = self.next_subtile(op.value, box, following, is_first=position == 0)
            self.builder.emit(replace(op, value=subtile, shift=(), transfer=transfer(op.view, layout_of(subtile))))

    def direct(self, op: StoreGlobal) -> None:
        layout, access = layout_of(op.value), op.access
        sliced = [dim for dim, at in enumerate(access.tiled) if isinstance(access.indices[at], Slice)]
        dims = [dim for dim in sliced if not layout.axes[dim][-1].stride]
        most = CROWDED_ELEMENTS if op.value in self.crowded else SUBTILE_ELEMENTS
        if not dims or prod(layout.fragment) <= most:
            return
        dim = max(dims, key=lambda dim: layout.axes[dim][-1].size)
        extent, whole, step = layout.extents[dim], _whole(op.value), lcm(layout.period(dim), 8)
        widths = [width for width in range(step, extent + 1, step) if extent % width == 0] or [extent]
        width = max((n for n in widths if prod(layout.fragment) * n <= most * extent), default=widths[0])
        boxes = [(*whole[:dim], range(first, first + width), *whole[dim + 1 :]) for first in range(0, extent, width)]
        for position, box in enumerate(boxes):
            subtile = self.next_subtile(op.value, box, boxes[position + 1 : position + 2], is_first=position == 0)
            self.builder.emit(replace(op, access=self.part_of(access, box, op.value), value=subtile))

    def next_subtile(self, value: Value, box: Box, following: Sequence[Box], is_first: bool) -> Value:
        """Starts the loads for the `following` subtile before the arithmetic of this one."""
        if is_first:
            self.made = {}
        for each in (box, *following):
            self.start_loads(value, each)
        return self.subtile(value, box)

    def start_loads(self, value: Value, box: Box) -> None:
        match self.defined.get(value) if value in self.divisible else None:
            case LoadGlobal():
                self.subtile(value, box)
            case Map(operands=operands):
                for operand in dict.fromkeys(operands):
                    self.start_loads(operand, box)
            case Arrange(operand=operand, dims=dims):
                self.start_loads(operand, tuple(box[dim] for dim in dims))

    def subtile(self, value: Value, box: Box) -> Value:
        if not value.shape or box == _whole(value):
            return value
        if (value, box) not in self.made:
            self.made[value, box] = self.cut(value, box)
        return self.made[value, box]

    def cut(self, value: Value, box: Box) -> Value:
        builder, result = self.builder, _narrowed(value, box)
        match self.defined.get(value) if value in self.divisible else None:
            case Map() as op:
                operands = tuple(self.subtile(operand, box) for operand in op.operands)
                return builder.define(replace(op, result=result, operands=operands))
            case Arrange() as op:
                operand = self.subtile(op.operand, tuple(box[dim] for dim in op.dims))
                return builder.define(replace(op, result=result, operand=operand))
            case LoadTmem() as op:
                return builder.define(replace(op, result=result, shift=tuple(each.start for each in box)))
            case LoadGlobal() as op:
                return builder.define(replace(op, result=result, access=self.part_of(op.access, box, value)))
        for dim in _cut_dims(value, box):
            narrower = narrowed(value, dim, len(box[dim]))
            value = builder.define(Subtile(narrower, value, dim, box[dim].start, location=builder.location))
        return value

    def part_of(self, access: Access, box: Box, tile: Value) -> Access:
        builder, cut = self.builder, _cut_dims(tile, box)

        def part(index: Slice | Gather | Value, dim: int | None) -> Slice | Gather | Value:
            if isinstance(index, Value) or dim is None or dim not in cut:
                return index
            first = box[dim].start
            high = index.high and builder.map("sub", index.high, first)
            if isinstance(index, Gather):
                return replace(index, indices=self.subtile(index.indices, (box[dim],)), high=high)
            low = index.low and builder.map("sub", index.low, first)
            return Slice(builder.map("add", index.offset, first), _narrowed(tile, box).shape[dim], low, high)

        return replace(access, indices=tuple(map(part, access.indices, access.dims)))


def _whole(value: Value) -> Box:
    return tuple(map(range, layout_of(value).extents))


def _box_of(op: StoreShared) -> Box:
    """The part of its value that a store takes. It is all of it if the buffer is no smaller."""
    extents, shift = op.view.buffer.extents, op.shift or (0,) * len(op.view.dims)
    return tuple(
        range(first, first + extents[stored]) if extents[stored] < len(whole) else whole
        for whole, first, stored in zip(_whole(op.value), shift, op.view.dims, strict=True)
    )


def _cut_dims(value: Value, box: Box) -> list[int]:
    return [dim for dim, whole in enumerate(_whole(value)) if box[dim] != whole]


def _narrowed(value: Value, box: Box) -> Value:
    for dim in _cut_dims(value, box):
        value = narrowed(value, dim, len(box[dim]))
    return value
