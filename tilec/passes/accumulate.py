"""Makes a tile that is added to a product into the product's accumulator.

    %0 = dot %a, %b
    %1 = exp %x              ->     %1 = exp %x
    %2 = add %1, %0                 %2 = dot %a, %b, accumulator=%1

The dot moves down to the sum. It is left alone if anything else reads it, or if the sum is in another block.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilec.ir import Block, Dot, Map, Op, Value
from tilec.ir.walk import map_blocks, uses, walk


def accumulate_dots(block: Block) -> Block:
    return _accumulate(block, Counter(value for op in walk(block) for value in uses(op)))


def _accumulate(block: Block, use_counts: Counter[Value]) -> Block:
    ops: dict[int, Op] = {}
    dots: dict[Value, tuple[int, Dot]] = {}
    for position, op in enumerate(block):
        ops[position] = map_blocks(op, lambda inner: _accumulate(inner, use_counts))
        if isinstance(op, Dot) and op.accumulator is None and use_counts[op.result] == 1:
            dots[op.result] = position, op
        elif isinstance(op, Map) and op.function == "add" and all(operand.shape for operand in op.operands):
            if found := [dots[operand] for operand in op.operands if operand in dots]:
                earlier, dot = max(found, key=lambda pair: pair[0])
                other = op.operands[1 if op.operands[0] is dot.result else 0]
                del ops[earlier]
                ops[position] = replace(dot, result=op.result, accumulator=other)
    return tuple(ops.values())
