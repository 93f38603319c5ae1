"""In a grid with no dots, sums a matrix's rows after their loop, as the warps must exchange them.

    for %m:                                         for %m:
      %total = %total + sum(%x, dim=0)      ->        %parts = %parts + %x
                                                    %total = %total + sum(%parts, dim=0)

A total that the loop also scales stays as it is.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.reductions import RunningSum, running_sum
from tilec.ir import F32, Axis, Block, For, Map, Op, Value, Window
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, with_carried


def sum_rows_late(body: Block) -> Block:
    def rewritten(op: Op) -> Block:
        if not isinstance(op, For):
            return (op,)
        before, after = Builder(op.location), Builder(op.location)
        for position in range(len(op.carried)):
            update = running_sum(op, position)
            if update and not update.scaling and _sums_rows(op, update):
                op = _carrying_parts(op, position, update, before, after)
        return (*before.finish(), op, *after.finish())

    return expand(body, rewritten)


def _sums_rows(loop: For, update: RunningSum) -> bool:
    shape = update.reduction.operand.shape
    return len(shape) == 2 and update.reduction.dim == 0 and shape[0] == loop.range.axis != shape[1]


def _carrying_parts(loop: For, position: int, update: RunningSum, before: Builder, after: Builder) -> For:
    reduction, total = update.reduction, loop.results[position]
    rows, columns = reduction.operand.shape
    shape = (Axis(f"{rows.name}_rows", rows.capacity), columns)  # The loop's own axis ends with it.
    carried, term, yielded, final = (Value(F32, shape, f"{total.name or 'sum'}_parts") for _ in range(4))
    changed: dict[Op, Op] = {
        reduction: Window(term, reduction.operand, 0, 0, location=reduction.location),
        update.addition: Map(yielded, "add", (carried, term), location=update.addition.location),
    }
    summed = after.define(replace(reduction, result=replace(total), operand=final))
    after.emit(Map(total, "add", (loop.initial[position], summed), location=loop.location))

    zeros, body = before.arrange(before.const(0, F32), shape), tuple(changed.get(op, op) for op in loop.body)
    return with_carried(replace(loop, body=body), position, zeros, carried, yielded, final)
