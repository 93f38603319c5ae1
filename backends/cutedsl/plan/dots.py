"""Questions about a role's dots that several passes ask."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilec.backends.cutedsl.plan.memory import TmemBuffer, View, layout_of
from tilec.backends.cutedsl.plan.operations import Mma, MmaWait
from tilec.ir import F32, Block, For, Value
from tilec.ir.walk import uses, walk


def use_counts(body: Block) -> Counter[Value]:
    return Counter(value for op in walk(body) if not isinstance(op, MmaWait) for value in uses(op))


def accumulation_chains(loop: For, counts: Counter[Value]) -> dict[int, list[Mma]]:
    """For each carried value that nothing but dots reads or changes, by its position: the dots that add to it."""
    adders = {op.accumulator: op for op in loop.body if isinstance(op, Mma)}
    found = {}
    for position, value in enumerate(loop.carried):
        chain: list[Mma] = []
        while counts[value] == 1 and value in adders and all(adders[value].tiled == mma.tiled for mma in chain):
            chain.append(adders[value])
            value = chain[-1].result
        if chain and counts[value] == 1 and value is loop.yields[position]:
            found[position] = chain
    return found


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
