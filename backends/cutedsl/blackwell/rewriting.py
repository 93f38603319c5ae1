"""What several of the passes need: chains of dots, and giving rings and buffers other properties."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from tilec.backends.cutedsl.blackwell.plan import TensorBuffer, TensorView
from tilec.backends.cutedsl.blackwell.target import TensorShape
from tilec.backends.cutedsl.passes.roles import Pipeline
from tilec.backends.cutedsl.plan import Buffer, Mma, MmaWait, Ring, Role, View, buffers_of, layout_of
from tilec.ir import F32, Block, For, Op, Value
from tilec.ir.walk import uses, walk


class Draft(NamedTuple):
    """A plan's roles, the compute role first, before their memory is laid out."""

    roles: list[Role]
    pipelines: list[Pipeline]

    @property
    def ops(self) -> list[Op]:
        return [op for role in self.roles for op in walk(role.body)]

    def with_compute(self, body: Block, *pipelines: Pipeline) -> Draft:
        return Draft([replace(self.roles[0], body=body), *self.roles[1:]], [*self.pipelines, *pipelines])


def use_counts(body: Block) -> Counter[Value]:
    return Counter(value for op in walk(body) if not isinstance(op, MmaWait) for value in uses(op))


def alike(first: Mma, second: Mma) -> bool:
    return (first.shape, first.transposed) == (second.shape, second.transposed)


def chains_of(loop: For, counts: Counter[Value]) -> dict[int, list[Mma]]:
    """The carried values, by position, that nothing but these dots reads or changes."""
    adders = {op.accumulator: op for op in loop.body if isinstance(op, Mma)}
    found = {}
    for position, value in enumerate(loop.carried):
        chain: list[Mma] = []
        while counts[value] == 1 and value in adders and all(alike(adders[value], mma) for mma in chain):
            chain.append(adders[value])
            value = chain[-1].result
        if chain and counts[value] == 1 and value is loop.yields[position]:
            found[position] = chain
    return found


def without_carried(loop: For, positions: Iterable[int]) -> For:
    kept = sorted(set(range(len(loop.carried))).difference(positions))
    names = ("results", "initial", "carried", "yields")
    return replace(loop, **{name: tuple(getattr(loop, name)[n] for n in kept) for name in names})  # type: ignore[arg-type]


def shape_of(mma: Mma) -> TensorShape:
    assert isinstance(mma.shape, TensorShape)
    return mma.shape


def dims_of(mma: Mma) -> tuple[int, int]:
    """For each axis of the dot's tiles as they were written, the tensor cores' axis."""
    return (1, 0) if mma.transposed else (0, 1)


def operands_of(mma: Mma) -> tuple[Value | View, View]:
    """In the tensor cores' order. Views are turned their way too."""
    first, second = (mma.b, mma.a) if mma.transposed else (mma.a, mma.b)
    assert isinstance(second, View)
    if not mma.transposed:
        return first, second
    turned = replace(second, dims=second.dims[::-1])
    return replace(first, dims=first.dims[::-1]) if isinstance(first, View) else first, turned


def sums_of(mma: Mma) -> TensorBuffer:
    return TensorBuffer(mma.result.name, F32, (mma.shape.rows, mma.shape.columns), height=shape_of(mma).height)


def held_by(mma: Mma) -> TensorBuffer | None:
    """The tensor memory for a first operand that is in registers."""
    first = operands_of(mma)[0]
    if isinstance(first, View):
        return None
    extents = layout_of(first).select(dims_of(mma)).extents
    return TensorBuffer(first.name, first.dtype, extents, height=shape_of(mma).height)


def revised(draft: Draft, rings: Mapping[Ring, Ring], changed: Mapping[Buffer, Buffer] | None = None) -> Draft:
    """With these rings and buffers in place of others."""
    new: dict[Any, Any] = dict(rings)

    def rewritten(item: Any) -> Any:
        if isinstance(item, Buffer) and item not in new:
            new[item] = replace((changed or {}).get(item, item), ring=new.get(item.ring, item.ring))
        if isinstance(item, (Ring, Buffer)):
            return new.get(item, item)
        if isinstance(item, (Role, Pipeline, Op, View, TensorView)):
            return replace(item, **{each.name: rewritten(getattr(item, each.name)) for each in fields(item)})
        return tuple(map(rewritten, item)) if isinstance(item, tuple) else item

    return Draft(list(map(rewritten, draft.roles)), list(map(rewritten, draft.pipelines)))


def rings_in(block: Iterable[Op]) -> set[Ring]:
    """The rings whose buffers in shared memory are used."""
    return {buffer.ring for op in walk(block) for buffer in buffers_of(op) if buffer.ring}
