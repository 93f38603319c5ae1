"""For a `lean` grid, computes each value just before its first use.

    %p = dot %q, %k                    %o = dot %q, %state
    %o = dot %q, %state                %p = dot %q, %k
    %state = dot %k, %v       ->       store y[%t:+t], (dot %p, %v, accumulator=%o)
    store y[%t:+t], ...                %state = dot %k, %v

In a loop only the matrices move, and only if fewer are then live across a dot.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.triton.survey import Sizes, byte_size
from tilec.ir import Arrange, Block, Dot, For, Load, Op, Value
from tilec.ir.walk import blocks, expand, free_values, results, written


def reorder(body: Block, size: Sizes) -> Block:
    def reordered(op: Op) -> list[Op]:
        if not isinstance(op, For):
            return [op]
        orders = (op.body, _just_in_time(op.body, least_rank=2))
        return [replace(op, body=min(orders, key=lambda order: _most_live(order, op.yields, size)))]

    return _just_in_time(expand(body, reordered), least_rank=0)


def _just_in_time(block: Block, least_rank: int) -> Block:
    ordered: list[Op] = []
    waiting: dict[Value, Op] = {}
    stored = set(written(block))

    def place(op: Op) -> None:
        path = [op]
        while path:
            if needed := next((value for value in free_values((path[-1],)) if value in waiting), None):
                path.append(waiting.pop(needed))
            else:
                ordered.append(path.pop())

    for op in block:
        made = results(op)
        is_fixed = op.has_effect or blocks(op) or stored.intersection(op.reads)
        if len(made) == 1 and len(made[0].shape) >= least_rank and not is_fixed:
            waiting[made[0]] = op
        else:
            place(op)
    while waiting:
        place(waiting.pop(next(iter(waiting))))
    return tuple(ordered)


def _most_live(block: Block, yields: tuple[Value, ...], size: Sizes) -> int:
    """The bytes of computed tiles while a dot runs. A transposed or stretched tile is its operand."""
    loaded = {op.result for op in block if isinstance(op, Load)}
    origins: dict[Value, Value] = {}
    for op in block:
        if isinstance(op, Arrange):
            origins[op.result] = origins.get(op.operand, op.operand)
    live, most = set(yields), 0
    for op in reversed(block):
        live.update(origins.get(value, value) for value in free_values((op,)))
        if isinstance(op, Dot):
            most = max(most, sum(byte_size(value, size) for value in live - loaded - {op.accumulator}))
        live -= set(results(op))
    return most
