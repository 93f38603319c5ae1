"""Lets each thread keep its own part of a loop's running sum, so that the threads exchange their parts only once.

    for k:                                      for k:
        total = total * c + sum(x)      ->          parts = parts * c + the sum of this thread's elements of x
                                                total = sum(parts)

The factor may be absent. Nothing else in the loop may read the total, or the sum that is added to it.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from tilec.backends.cutedsl.plan import Fragment, Plan, ThreadSum, layout_of
from tilec.backends.cutedsl.plan.layout import Layout
from tilec.ir import BOOL, F32, I32, Arrange, Axis, Block, DType, For, Iota, Map, Reduce, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, results, uses, walk


class _Update(NamedTuple):
    reduction: Reduce
    scaling: Map | None
    addition: Map


def thread_sums(plan: Plan) -> Plan:
    return plan.with_compute(expand(plan.compute.body, lambda op: _in_parts(op) if isinstance(op, For) else (op,)))


def _in_parts(loop: For) -> Block:
    before, after = Builder(loop.location), Builder(loop.location)
    for position in range(len(loop.carried)):
        if update := _update_of(loop, position):
            loop = _Parts(update).carried_by(loop, position, before, after)
    return (*before.finish(), loop, *after.finish())


def _update_of(loop: For, position: int) -> _Update | None:
    total = loop.carried[position]
    use_counts = Counter(value for op in walk((loop,)) for value in uses(op))
    private = {value: op for op in loop.body for value in results(op) if use_counts[value] == 1}
    addition = private.get(loop.yields[position])
    if total.dtype != F32 or use_counts[total] != 1 or not isinstance(addition, Map) or addition.function != "add":
        return None
    for kept, added in (addition.operands, addition.operands[::-1]):
        reduction, scaling = private.get(added), private.get(kept)
        if not isinstance(reduction, Reduce) or reduction.kind != "sum" or added.shape != total.shape:
            continue
        if not any(digit.stride for digit in layout_of(reduction.operand).axes[reduction.dim]):
            continue
        if kept is total:
            return _Update(reduction, None, addition)
        if isinstance(scaling, Map) and scaling.function == "mul" and total in scaling.operands:
            return _Update(reduction, scaling, addition)
    return None


class _Parts:
    """Makes tiles that have the total's axes, and in the place of the summed one an axis of threads."""

    def __init__(self, update: _Update) -> None:
        self.update, self.dim = update, update.reduction.dim
        summed = update.reduction.operand
        self.layout = layout_of(summed).by_thread(self.dim)
        self.axis = Axis("thread", self.layout.extents[self.dim])
        self.shape = (*summed.shape[: self.dim], self.axis, *summed.shape[self.dim + 1 :])

    def new(self, name: str = "", dtype: DType = F32) -> Value:
        return Fragment(dtype, self.shape, name, self.layout)

    def map(self, build: Builder, function: str, *operands: Value, name: str = "") -> Value:
        return build.define(Map(self.new(name), function, operands, location=build.location))

    def stretched(self, build: Builder, value: Value) -> Value:
        dims = tuple(dim + (dim >= self.dim) for dim in range(len(value.shape)))
        return build.define(Arrange(self.new(value.name), value, dims, location=build.location))

    def in_first_thread(self, build: Builder, total: Value) -> Value:
        threads, where = Layout((self.layout.axes[self.dim],)), build.location
        index = build.define(Iota(Fragment(I32, (self.axis,), "part", threads), location=where))
        is_first = Fragment(BOOL, (self.axis,), "is_first", threads)
        build.emit(Map(is_first, "eq", (index, build.const(0, I32)), location=where))
        mask = build.define(Arrange(self.new("is_first", BOOL), is_first, (self.dim,), location=where))
        return self.map(build, "where", mask, self.stretched(build, total), build.const(0, F32), name=total.name)

    def carried_by(self, loop: For, position: int, before: Builder, after: Builder) -> For:
        reduction, scaling, addition = self.update
        total, body = loop.carried[position], Builder()
        name = f"{total.name or 'sum'}_parts"
        carried, own, final = self.new(name), self.new(), self.new(name)
        yielded = carried

        def with_item(values: tuple[Value, ...], item: Value) -> tuple[Value, ...]:
            return (*values[:position], item, *values[position + 1 :])

        for op in loop.body:
            body.location = op.location
            if op is reduction:
                body.emit(ThreadSum(own, reduction.operand, self.dim, location=op.location))
            elif scaling and op is scaling:
                [factor] = (operand for operand in scaling.operands if operand is not total)
                yielded = self.map(body, "mul", carried, self.stretched(body, factor))
            elif op is addition:
                yielded = self.map(body, "add", yielded, own, name=name)
            else:
                body.emit(op)
        after.emit(replace(reduction, result=loop.results[position], operand=final))
        return replace(
            loop,
            results=with_item(loop.results, final),
            initial=with_item(loop.initial, self.in_first_thread(before, loop.initial[position])),
            carried=with_item(loop.carried, carried),
            body=body.finish(),
            yields=with_item(loop.yields, yielded),
        )
