"""Keeps padding out of contractions, reductions and scans.

A backend runs a short tile as a full one with padding, which holds anything: `exp` of a padded load is 1.

    %x: f32[n] = load x[%n:+n]              %x: f32[n] = load x[%n:+n]
    %e: f32[n] = exp %x               ->    %e: f32[n] = exp %x
    %s: f32 = reduce sum %e                 %0: f32[n] = mask %e, dim=0, fill=0.0
                                            %s: f32 = reduce sum %0

Every axis is masked, whole ones too; a backend drops the masks of the axes that it knows to be full.
Both sides of a contraction are masked, because zero times a NaN is NaN. A computed matrix that one dot sums along a
loop's axis and another along a whole one is masked along both, so that they share one copy of it.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilec.analysis.dataflow import summed_dims, summed_operands
from tilec.ir import (
    Arrange,
    Block,
    Const,
    Dot,
    Fold,
    For,
    Load,
    Map,
    Mask,
    Op,
    Program,
    Reduce,
    Scan,
    Value,
    Window,
)
from tilec.ir.functions import FUNCTIONS
from tilec.ir.ops import neutral
from tilec.ir.walk import definitions, expand, map_blocks, results, uses, walk

_SINK_DEPTH = 8  # how many definitions a mask may move up through


def mask(program: Program) -> Program:
    masker = _Masker(program.body)
    return replace(program, body=tuple(masker.place(masker.rewrite(program.body))))


class _Masker:
    def __init__(self, block: Block) -> None:
        self.definitions = definitions(block)
        self.use_counts = Counter(value for op in walk(block) for value in uses(op))
        self.zero_dims: dict[Value, set[int]] = defaultdict(set)  # those whose padding is known to hold zeros
        for op in walk(block):
            for result in results(op):
                self.zero_dims[result] = {dim for dim in range(len(result.shape)) if self.gives_zero(op, dim)}
        self.masked_values: dict[tuple[Value, int, int | float], Value] = {}
        self.after: dict[Value, list[Op]] = defaultdict(list)
        self.summed = summed_dims((op for op in walk(block) if isinstance(op, Dot)), self.definitions)

    def constant(self, value: Value) -> float:
        """NaN unless `value` is a constant."""
        op = self.definitions.get(value)
        return op.value if isinstance(op, Const) else math.nan

    def is_zero(self, value: Value, dim: int) -> bool:
        return dim in self.zero_dims[value] or self.constant(value) == 0

    def gives_zero(self, op: Op, dim: int) -> bool:
        match op:
            case Load():
                return True
            case Arrange():
                return self.is_zero(op.operand, op.dims.index(dim) if dim in op.dims else -1)
            case Reduce(kind="sum"):
                return self.is_zero(op.operand, dim + (dim >= op.dim))
            case Map(function="where"):
                return all(self.is_zero(operand, dim) for operand in op.operands[1:])
            case Map(function="mul") if any(abs(self.constant(operand)) < 1e38 for operand in op.operands):
                return any(self.is_zero(operand, dim) for operand in op.operands)
            case Map():
                return FUNCTIONS[op.function].keeps_zero and all(self.is_zero(operand, dim) for operand in op.operands)
        return False

    def rewrite(self, block: Block) -> Block:
        return expand(block, lambda op: [self.consume(op)])

    def consume(self, op: Op) -> Op:
        match op:
            case Dot():
                first, second = summed_operands(op, self.definitions)
                return replace(op, a=self.operand(op.a, 1, *first, op), b=self.operand(op.b, 0, *second, op))
            case Reduce():
                return replace(op, operand=self.masked(op.operand, op.dim, neutral(op.kind, op.operand.dtype), op))
            case Fold() if op.reverse or not op.running:
                pairs = zip(op.operands, op.combiner.identity, strict=True)
                return replace(op, operands=tuple(self.masked(tile, op.dim, fill, op) for tile, fill in pairs))
            case Window() if op.operand.shape[op.dim].tiling:
                return replace(op, operand=self.masked(op.operand, op.dim, 0, op))
            case Scan(reverse=True):  # padding comes last, so a forward scan never carries it into a real element
                return replace(op, operand=self.masked(op.operand, op.dim, neutral("sum", op.operand.dtype), op))
        return op

    def operand(self, value: Value, dim: int, source: Value, source_dim: int, dot: Dot) -> Value:
        tiled = [each for each in (0, 1) if source.shape[each].tiling]
        if len(self.summed[source]) < 2 or len(tiled) != 1 or self.is_zero(source, *tiled):
            return self.masked(value, dim, 0.0, dot)
        both = self.masked(self.masked(source, tiled[0], 0.0, dot), 1 - tiled[0], 0.0, dot)  # only the first can sink
        if dim == source_dim:
            return both
        self.after[both].append(Arrange(transposed := replace(value), both, (1, 0), location=dot.location))
        return transposed

    def masked(self, value: Value, dim: int, fill: int | float, user: Op, depth: int = 0) -> Value:
        if not value.shape or (fill == 0 and self.is_zero(value, dim)):
            return value
        if (value, dim, fill) not in self.masked_values:
            result = replace(value)
            sunk = self.sink(value, dim, fill, depth + 1) if depth < _SINK_DEPTH else None
            op = replace(sunk, result=result) if sunk else Mask(result, value, dim, fill, location=user.location)
            # Next to the definition, so that a tile made outside a loop is masked once.
            self.after[value].append(op)
            self.masked_values[value, dim, fill] = result
        return self.masked_values[value, dim, fill]

    def sink(self, value: Value, dim: int, fill: int | float, depth: int) -> Arrange | Map | None:
        """The definition of `value` on masked operands, where that is cheaper than masking its result."""
        op = self.definitions.get(value)
        if isinstance(op, Arrange) and dim in op.dims:
            return replace(op, operand=self.masked(op.operand, op.dims.index(dim), fill, op, depth))
        if not isinstance(op, Map) or fill != 0:
            return None
        # A select on packed 16-bit pairs has to take them apart again.
        rounds = op.function == "cast" and value.dtype.is_short_float and op.operands[0].dtype.kind == "float"
        scales = (
            op.function == "mul" and self.use_counts[value] == 1 and all(self.is_cheap(x, dim) for x in op.operands)
        )
        if rounds or scales:
            return replace(op, operands=tuple(self.masked(operand, dim, fill, op, depth) for operand in op.operands))
        return None

    def is_cheap(self, value: Value, dim: int) -> bool:
        """Whether zeros in the padding of `dim` are there already, or need only a mask on a smaller tile."""
        op = self.definitions.get(value)
        stretched = isinstance(op, Arrange) and dim in op.dims and len(op.dims) < len(value.shape)
        return stretched or self.is_zero(value, dim)

    def place(self, block: Block) -> Iterator[Op]:
        for op in block:
            op = map_blocks(op, lambda inner: tuple(self.place(inner)))
            if isinstance(op, For):
                op = replace(op, body=(*self.following(op.carried), *op.body))
            yield op
            yield from self.following(results(op))

    def following(self, values: Iterable[Value]) -> Iterator[Op]:
        for op in (new for value in values for new in self.after[value]):
            yield op
            yield from self.following(results(op))
