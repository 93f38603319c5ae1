"""Loads once what an index such as `k.index // 2` repeats, as packed weights and their group scales do.

    %i: i64[k] = floordiv (add iota, %k), 2            %half: u8[n, k/2] = load w[%n:+n, %k // 2:+k/2]
    %w: u8[n, k] = load w[%n:+n, %i]            ->     %both: u8[n, k/2, 2'] = arrange %half
                                                       %w: u8[n, k] = reshape %both

The smaller load is of consecutive elements, so it can be vectorised or left to TMA. A tile that lies within one
group loads a single index. Both need tiles that start where a group does, or that divide it; any other stays a gather.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tilec.analysis.bounds import Bounds
from tilec.ir import Arrange, Axis, Index, Iota, Load, Map, Op, Program, Reshape, Span, Tensor, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, indexed_shape, tile_dims, walk, written
from tilec.passes.reshape import is_power_of_two, private_axis


@dataclass(frozen=True)
class _Groups:
    """The vector `iota + offset`, divided by `size`."""

    iota: Value
    offset: Value | None
    size: int


def load_repeats(program: Program, wide: bool) -> Program:
    divides = any(isinstance(op, Map) and op.function == "floordiv" and op.result.shape for op in walk(program.body))
    if not divides:
        return program
    repeats = _Repeats(program, wide)
    return replace(program, body=tuple(map(repeats.rewritten, program.body)))


class _Repeats:
    def __init__(self, program: Program, wide: bool) -> None:
        self.bounds, self.defined = Bounds(program, wide), definitions(program.body)
        self.written: list[Tensor] = []

    def rewritten(self, op: Op) -> Op:
        self.written = written((op,))  # the smaller load may reach past a short tile, into another iteration's stores
        return expand((op,), self.rewrite)[0]

    def rewrite(self, op: Op) -> Iterable[Op]:
        builder = Builder(op.location)
        if isinstance(op, Load) and op.tensor not in self.written:
            self.load(op, builder)
            return builder.finish()
        groups = self.groups(op, "mod")
        if groups and groups.offset and self.bounds.multiple(groups.offset) % groups.size == 0:
            assert isinstance(op, Map)
            return [replace(op, operands=(groups.iota, op.operands[1]))]  # which is a constant in each register
        return [op]

    def groups(self, op: Op | None, function: str) -> _Groups | None:
        if not isinstance(op, Map) or op.function != function or (self.bounds.constant(op.operands[1]) or 0) < 2:
            return None
        size, dividend = self.bounds.constant(op.operands[1]) or 0, self.defined.get(op.operands[0])
        if isinstance(dividend, Iota):
            return _Groups(dividend.result, None, size)
        if isinstance(dividend, Map) and dividend.function == "add":
            for iota, offset in (dividend.operands, dividend.operands[::-1]):
                if isinstance(self.defined.get(iota), Iota) and not offset.shape:
                    return _Groups(iota, offset, size)
        return None

    def times(self, groups: _Groups) -> int:
        """How many consecutive elements of a tile are known to have one index, if that is a power of two."""
        length = groups.iota.shape[0].capacity
        times = min(length, groups.size)
        aligned = not groups.offset or self.bounds.multiple(groups.offset) % times == 0
        return times if aligned and is_power_of_two(times) and max(length, groups.size) % times == 0 else 0

    def load(self, op: Load, builder: Builder) -> None:
        dims, shape = tile_dims(op.indices), op.result.shape
        for position, (index, dim) in enumerate(zip(op.indices, dims, strict=True)):
            if dim is None or isinstance(index, Span) or dims.count(dim) > 1:
                continue
            groups = self.groups(self.defined.get(index), "floordiv")
            times = self.times(groups) if groups else 0
            # A gathered vector is as cheap as its repeat, and a producer warp can compute it.
            if not groups or not times or (len(shape) == 1 and times < shape[dim].capacity):
                continue
            count = shape[dim].capacity // times
            first = builder.map("floordiv", groups.offset or 0, groups.size)
            axis = Axis(f"{shape[dim]}/{times}", count, groups=(shape[dim], times))
            smaller: Index = Span(first, axis) if count > 1 else first
            indices = (*op.indices[:position], smaller, *op.indices[position + 1 :])
            once = replace(op.result, shape=indexed_shape(indices))
            self.load(replace(op, result=once, indices=indices), builder)
            if count == 1:
                kept = tuple(each for each in range(len(shape)) if each != dim)
                builder.emit(Arrange(op.result, once, kept, location=op.location))
            else:
                spread = (*once.shape[: dim + 1], private_axis(times), *once.shape[dim + 1 :])
                kept = tuple(each for each in range(len(spread)) if each != dim + 1)
                builder.emit(Reshape(op.result, builder.arrange(once, spread, kept), dim, location=op.location))
            return
        builder.emit(op)
