"""Lets each thread keep its own part of a loop's running sum, so that the threads exchange their parts only once.

    for k:                                      for k:
        total = total * c + sum(x)      ->          parts = parts * c + the sum of this thread's elements of x
                                                total = sum(parts)

The factor may be absent. Nothing else in the loop may read the total, or the sum that is added to it.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.reductions import RunningSum, running_sum
from tilec.backends.cutedsl.plan import Fragment, Plan, ThreadSum, layout_of
from tilec.backends.cutedsl.plan.layout import Layout
from tilec.ir import BOOL, F32, I32, Arrange, Axis, Block, DType, For, Iota, Map, Reduce, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, with_carried


def thread_sums(plan: Plan) -> Plan:
    return plan.with_compute(expand(plan.compute.body, lambda op: _in_parts(op) if isinstance(op, For) else (op,)))


def _in_parts(loop: For) -> Block:
    before, after = Builder(loop.location), Builder(loop.location)
    for position in range(len(loop.carried)):
        if (update := running_sum(loop, position)) and _spans_threads(update.reduction):
            loop = _Parts(update).carried_by(loop, position, before, after)
    return (*before.finish(), loop, *after.finish())


def _spans_threads(reduction: Reduce) -> bool:
    return any(digit.stride for digit in layout_of(reduction.operand).axes[reduction.dim])


class _Parts:
    """Makes tiles that have the total's axes, and in the place of the summed one an axis of threads."""

    def __init__(self, update: RunningSum) -> None:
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
        initial = self.in_first_thread(before, loop.initial[position])
        return with_carried(replace(loop, body=body.finish()), position, initial, carried, yielded, final)
