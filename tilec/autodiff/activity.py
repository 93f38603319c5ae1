"""Which values and tensors lie on a path from an argument that wants a gradient to a result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilec.analysis.dataflow import closure
from tilec.autodiff.draft import Draft
from tilec.ir import Axis, Custom, Detach, Dot, For, If, Load, Map, Op, Pick, Store, Tensor, Value, Window
from tilec.ir.walk import results, uses, walk

Node = Value | Tensor

STEP_FUNCTIONS = ("floor", "ceil", "round")


class Activity:
    """`varied` depends on a wanted argument, and `active` also reaches a result.

    `selected` reaches a result only by way of something that may drop it, such as `where`. Its gradient can be a zero
    that must stay zero, whatever it is multiplied by.
    """

    def __init__(self, draft: Draft, wanted: Iterable[Tensor]) -> None:
        ops = list(walk(draft.grids))
        edges = [(op, *edge) for op in ops for edge in _edges(op) if all(n.dtype.kind == "float" for n in edge)]
        self.varied = closure(wanted, _grouped((source, target) for _, source, target in edges))
        useful = closure(draft.returns, _grouped((target, source) for _, source, target in edges))
        self.active = self.varied & useful
        dropped = [source for op, source, _ in edges if _may_drop(op)]
        plain = (
            (target, source) for op, source, target in edges if not isinstance(op, Dot) or source is op.accumulator
        )
        self.selected = closure(dropped, _grouped(plain))


def room_of(axis: Axis) -> int:
    """The size of an axis that the source fixes."""
    return axis.tiling.fixed if axis.tiling and axis.tiling.fixed else axis.capacity


def _edges(op: Op) -> Iterator[tuple[Node, Node]]:
    match op:
        case Load():
            yield op.tensor, op.result
        case Store():
            yield op.value, op.tensor
        case For():
            for result, initial, carried, last in zip(op.results, op.initial, op.carried, op.yields, strict=True):
                yield from ((initial, carried), (last, carried), (carried, result))
        case If():
            for result, first, second in zip(op.results, op.then_yields, op.otherwise_yields, strict=True):
                yield from ((first, result), (second, result))
        case Detach():
            return
        case Map() if op.function in STEP_FUNCTIONS:
            return
        case Custom():
            given = [value for value, gradient in zip(op.inputs, op.rule.gradients) if gradient]
            yield from ((source, op.result) for source in (op.operand, *given))
        case _:
            yield from ((source, result) for source in uses(op) for result in results(op))


def _may_drop(op: Op) -> bool:
    if isinstance(op, Window):
        return op.offset != 0 or op.result.shape[op.dim].size != op.operand.shape[op.dim].size
    return isinstance(op, (Pick, If)) or (isinstance(op, Map) and op.function == "where")


def _grouped(edges: Iterable[tuple[Node, Node]]) -> dict[Node, list[Node]]:
    found: dict[Node, list[Node]] = {}
    for source, target in edges:
        found.setdefault(source, []).append(target)
    return found
