"""What depends on what: slicing a block backwards, and following a dependence forwards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from tilec.ir import Arrange, Block, Dot, For, If, Op, Value
from tilec.ir.walk import blocks, definitions, results, uses, walk, written

Node = TypeVar("Node")


class Dataflow:
    """`control[op]` decides whether and how often `op` runs; `inputs[value]` is all that the value depends on."""

    def __init__(self, body: Block) -> None:
        self.body = body
        self.control: dict[Op, tuple[Value, ...]] = {}
        self.inputs: dict[Value, tuple[Value, ...]] = {}
        self._record(body, ())

    def _record(self, block: Block, control: tuple[Value, ...]) -> None:
        for op in block:
            self.control[op], inner = control, control
            if isinstance(op, For):
                inner = self.inputs[op.range.index] = (*control, op.range.start, op.range.stop)
                for result, carried, first, then in zip(op.results, op.carried, op.initial, op.yields, strict=True):
                    self.inputs[result], self.inputs[carried] = (carried,), (*inner, first, then)
            elif isinstance(op, If):
                inner = (*control, op.condition)
                for result, *either in zip(op.results, op.then_yields, op.otherwise_yields, strict=True):
                    self.inputs[result] = (*inner, *either)
            else:
                self.inputs.update(dict.fromkeys(results(op), (*control, *uses(op))))
            for body in blocks(op):
                self._record(body, inner)

    def needs(self, op: Op) -> tuple[Value, ...]:
        """The values that `op` uses, and those that decide whether it runs."""
        return (*self.control[op], *uses(op))

    def dependents(self, seeds: Iterable[Value]) -> set[Value]:
        """The seeds, and every value that depends on one."""
        readers: dict[Value, list[Value]] = {}
        for value, inputs in self.inputs.items():
            for each in inputs:
                readers.setdefault(each, []).append(value)
        return closure(seeds, readers)

    def slice(self, is_root: Callable[[Op], bool]) -> Block:
        """The backward slice: the roots, and what they need."""
        roots = {op for op in walk(self.body) if not blocks(op) and is_root(op)}
        live = closure((value for op in roots for value in self.needs(op)), self.inputs)
        return _kept(self.body, roots, live)


def read_after_write(body: Block) -> set[Value]:
    """What is loaded from tensors that `body` also writes."""
    changed = set(written(body))
    return {value for op in walk(body) if changed.intersection(op.reads) for value in results(op)}


def untransposed(value: Value, defined: Mapping[Value, Op]) -> Value:
    """The tile that `value` is a transpose of, or `value` itself."""
    while isinstance(op := defined.get(value), Arrange) and len(op.dims) == len(value.shape):
        value = op.operand
    return value


def summed_operands(dot: Dot, defined: Mapping[Value, Op]) -> Iterator[tuple[Value, int]]:
    """Each operand before any transposition, and its axis that the dot sums over."""
    for value, dim in ((dot.a, 1), (dot.b, 0)):
        while isinstance(transpose := defined.get(value), Arrange) and len(transpose.dims) == 2:
            value, dim = transpose.operand, transpose.dims.index(dim)
        yield value, dim


def summed_dims(dots: Iterable[Dot], defined: Mapping[Value, Op]) -> dict[Value, set[int]]:
    """For each of those operands, all its axes that these dots sum over."""
    found: dict[Value, set[int]] = {}
    for dot in dots:
        for source, dim in summed_operands(dot, defined):
            found.setdefault(source, set()).add(dim)
    return found


def closure(seeds: Iterable[Node], edges: Mapping[Node, Iterable[Node]]) -> set[Node]:
    """The seeds, and all that the edges lead to from them."""
    found = set(seeds)
    frontier = list(found)
    while frontier:
        fresh = set(edges.get(frontier.pop(), ())) - found
        found |= fresh
        frontier += fresh
    return found


def _kept(block: Block, roots: set[Op], live: set[Value]) -> Block:
    kept: list[Op] = []
    for op in block:
        if isinstance(op, For):
            wanted = [value in live for value in op.carried]
            lists = {name: _chosen(getattr(op, name), wanted) for name in ("results", "initial", "carried", "yields")}
            op = replace(op, body=_kept(op.body, roots, live), **lists)  # type: ignore[arg-type]
        elif isinstance(op, If):
            wanted = [value in live for value in op.results]
            lists = {
                name: _chosen(getattr(op, name), wanted) for name in ("results", "then_yields", "otherwise_yields")
            }
            op = replace(op, then=_kept(op.then, roots, live), otherwise=_kept(op.otherwise, roots, live), **lists)  # type: ignore[arg-type]
        if op in roots or any(blocks(op)) or live.intersection(results(op)):
            kept.append(op)
    return tuple(kept)


def _chosen(values: tuple[Value, ...], wanted: list[bool]) -> tuple[Value, ...]:
    return tuple(value for value, keep in zip(values, wanted, strict=True) if keep)


def invariant_operands(body: Block) -> set[tuple[Value, Value]]:
    """The pairs of the result of a dot in a loop over tiles, and an operand that is made before every such loop."""
    defined = definitions(body)
    loops = [op for op in walk(body) if isinstance(op, For) and op.range.axis and not op.range.independent]
    varying = {value for loop in loops for value in (*loop.carried, *definitions(loop.body))}
    dots = (op for loop in loops for op in loop.body if isinstance(op, Dot))
    return {(dot.result, each) for dot in dots for each in (dot.a, dot.b) if untransposed(each, defined) not in varying}
