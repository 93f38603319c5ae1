"""Where registers are short, a branch or an inner loop loads a tile from its stage again, so that it need not be kept.

    x = load stage;  y = f(x);  if c: z = g(x)       ->       x = load stage;  y = f(x);  if c: z = g(load stage)

The stage is then released only after the branch.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import Advance, LoadShared, MaskTail, Mma
from tilec.backends.cutedsl.plan.registers import register_pressure
from tilec.backends.cutedsl.plan.rewriting import renamed
from tilec.ir import Arrange, Block, For, Map, Op, Value
from tilec.ir.walk import blocks, definitions, expand, free_values, map_blocks, uses, walk


def reload_in_branches(body: Block, registers: int) -> Block:
    def rewrite(op: Op) -> Block:
        if not isinstance(op, For) or register_pressure((op,)) <= registers or advances_twice(op):
            return (op,)
        earlier = reloadable(op.body)
        has_dots = {each for each in op.body if any(isinstance(inner, Mma) for inner in walk([each]))}
        return (replace(op, body=tuple(_inside(each, earlier) if each in has_dots else each for each in op.body)),)

    return expand(body, rewrite)


def _inside(op: Op, earlier: dict[Value, Block]) -> Op:
    def rewritten(block: Block) -> Block:
        block = tuple(_inside(each, earlier) for each in block)
        used = {value for each in block if not blocks(each) for value in uses(each)}
        return reloading(block, {value: making for value, making in earlier.items() if value in used})

    return map_blocks(op, rewritten)


def advances_twice(loop: For) -> bool:
    """A pipeline's second stage in an iteration may be waiting for the release of its first, so no load may move."""
    pipelines = [op.pipeline for op in walk(loop.body) if isinstance(op, Advance) and op.pipeline.has_barriers]
    return len(pipelines) > len(set(pipelines))


def reloadable(block: Block) -> dict[Value, Block]:
    """The tiles that are only read from a pipeline's stage and converted, each with the operations that do so."""
    found: dict[Value, Block] = {}
    for op in block:
        match op:
            case LoadShared(view=view) if not view.buffer.private:
                found[op.result] = (op,)
            case Arrange(operand=tile) | MaskTail(operand=tile) | Map(function="cast", operands=(tile,)):
                found |= {op.result: (*found[tile], op)} if tile in found else {}
    return found


def reloading(block: Block, earlier: dict[Value, Block]) -> Block:
    """The block with its own loads of those tiles."""
    for value in free_values(block):
        if making := earlier.get(value):
            again, copy = renamed((making, value), definitions(making), {})
            use = next(n for n, op in enumerate(block) if value in free_values((op,)))
            block = (*block[:use], *again, *renamed(block[use:], {}, {value: copy}))
    return block
