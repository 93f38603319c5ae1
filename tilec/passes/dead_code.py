"""Removes what no operation with an effect depends on, carried values included.

%a, %b = for %i in range(0, %N) with %x = 0, %y = 0:       %a = for %i in range(0, %N) with %x = 0:
  %0 = add %x, %i                                            %0 = add %x, %i
  %1 = add %y, %x                                     ->     yield %0
  yield %0, %1                                             store out[0], %a
store out[0], %a
"""

from __future__ import annotations

from dataclasses import replace

from tilec.ir import Block, Empty, For, If, Op, Program, Tensor, Value
from tilec.ir.walk import blocks, map_blocks, results, uses


def remove_dead_code(program: Program) -> Program:
    needs: dict[Op | Value, list[Op | Value]] = {}
    pending: list[Op | Value] = [size for p in program.parameters if isinstance(p, Tensor) for size in p.sizes]
    _connect(program.body, None, needs, pending)
    live: set[Op | Value] = set()
    while pending:
        item = pending.pop()
        if item not in live:
            live.add(item)
            pending += needs.get(item, ())
    return replace(program, body=_prune(program.body, live))


def _connect(
    block: Block, parent: Op | None, needs: dict[Op | Value, list[Op | Value]], roots: list[Op | Value]
) -> None:
    for op in block:
        needs.update({result: [op] for result in results(op)})
        if isinstance(op, For):
            needs[op] = [op.range.start, op.range.stop]
            for result, initial, carried, last in zip(op.results, op.initial, op.carried, op.yields, strict=True):
                needs[result], needs[carried] = [op, carried], [initial, last]
        elif isinstance(op, If):
            needs[op] = [op.condition]
            for result, first, second in zip(op.results, op.then_yields, op.otherwise_yields, strict=True):
                needs[result] += [first, second]
        else:
            needs[op] = [*uses(op), *(op.tensor.sizes if isinstance(op, Empty) else ())]
        if parent:
            needs[op].append(parent)
        if op.has_effect:
            roots.append(op)
        for inner in blocks(op):
            _connect(inner, op, needs, roots)


def _prune(block: Block, live: set[Op | Value]) -> Block:
    return tuple(_prune_results(map_blocks(op, lambda inner: _prune(inner, live)), live) for op in block if op in live)


def _prune_results(op: Op, live: set[Op | Value]) -> Op:
    if isinstance(op, For):
        deciding, names = op.carried, ("results", "initial", "carried", "yields")
    elif isinstance(op, If):
        deciding, names = op.results, ("results", "then_yields", "otherwise_yields")  # type: ignore[assignment]
    else:
        return op
    kept = [position for position, value in enumerate(deciding) if value in live]
    return replace(op, **{name: tuple(getattr(op, name)[position] for position in kept) for name in names})  # type: ignore[arg-type]
