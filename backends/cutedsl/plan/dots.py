"""Questions about a role's dots that several passes ask."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from tilec.backends.cutedsl.plan.memory import TmemBuffer, View, buffers_of, layout_of
from tilec.backends.cutedsl.plan.operations import Mma, MmaWait
from tilec.ir import F32, Block, For, Op, Value
from tilec.ir.walk import blocks, uses, walk

CONCURRENT_DOTS = 3  # of those that stay with the compute role, how many are assumed to need columns at once


def use_counts(body: Block) -> Counter[Value]:
    return Counter(value for op in walk(body) if not isinstance(op, MmaWait) for value in uses(op))


def accumulation_chains(loop: For, counts: Counter[Value]) -> dict[int, list[Mma]]:
    """For each carried value that nothing but dots reads or changes, by its position: the dots that add to it."""
    chains = {n: accumulation_chain(loop, n, carried, counts) for n, carried in enumerate(loop.carried)}
    return {position: chain for position, chain in chains.items() if chain}


def accumulation_chain(loop: For, position: int, value: Value, counts: Counter[Value]) -> list[Mma]:
    """The dots that lead from `value` to what the loop yields at `position`, if nothing else reads those sums."""
    adders = {op.accumulator: op for op in loop.body if isinstance(op, Mma)}
    chain: list[Mma] = []
    while counts[value] == 1 and value in adders and all(adders[value].tiled == mma.tiled for mma in chain):
        chain.append(adders[value])
        value = chain[-1].result
    return chain if counts[value] == 1 and value is loop.yields[position] else []


def instruction_operands(mma: Mma) -> tuple[Value | View, View]:
    """A and B. Views have the instruction's axes."""
    a, b = (mma.b, mma.a) if mma.tiled.swapped else (mma.a, mma.b)
    assert isinstance(b, View)
    if mma.tiled.swapped:
        return _transposed(a) if isinstance(a, View) else a, _transposed(b)
    return a, b


def _transposed(view: View) -> View:
    return replace(view, dims=view.dims[::-1])


def tmem_accumulator(mma: Mma) -> TmemBuffer:
    return TmemBuffer(mma.result.name, F32, (mma.tiled.rows, mma.tiled.columns), height=mma.tiled.height)


def tmem_operand(mma: Mma) -> TmemBuffer | None:
    """The buffer for an A operand that is computed in registers."""
    a, _ = instruction_operands(mma)
    if isinstance(a, View):
        return None
    return TmemBuffer(a.name, a.dtype, layout_of(a).select(mma.tiled.dims).extents, height=mma.tiled.height)


def columns_taken(ops: Iterable[Op]) -> int:
    """The columns of TMEM that pipelines have so far."""
    buffers = (buffer for op in ops for buffer in buffers_of(op) if isinstance(buffer, TmemBuffer))
    return max(
        (each.offset + each.columns * each.pipeline.least_stages for each in buffers if each.pipeline), default=0
    )


def columns_of_own_dots(block: Block, moved: Collection[Mma], concurrent: int = CONCURRENT_DOTS) -> int:
    """The columns to leave for the dots that the compute role issues itself, if so many of a block's run at once."""
    staying = (op for op in block if isinstance(op, Mma) and op not in moved)
    needs = [sum(each.columns for each in (tmem_accumulator(dot), tmem_operand(dot)) if each) for dot in staying]
    nested = (columns_of_own_dots(inner, moved, concurrent) for op in block for inner in blocks(op))
    return sum(sorted(needs, reverse=True)[:concurrent]) + max(nested, default=0)
