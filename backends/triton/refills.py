"""Keeps Triton's pipeliner from refilling a stage of shared memory that a dot has yet to read.

Hopper's and Blackwell's dots read a loaded tile in place, from its stage. Triton 3.6 to 3.9 can refill it too early:

1. A wgmma that continues an accumulator stays in flight into the next iteration. Triton adds a stage for that only if
   the tile has no other kind of reader. If it has, we read the product at once, so that Triton waits for the wgmma.

       %x = load x[%m:+m, %k:+k]                    %x = load x[%m:+m, %k:+k]
       %s = sum %x, dim=1                    ->     %s = sum %x, dim=1
       %acc = dot %x, %w, accumulator=%c            %product = dot %x, %w, accumulator=%c
                                                    %acc = opaque %product

2. An `if` moves to the end of the iteration, after the refill. Unless the tile has that added stage, a dot in the
   `if` gets a copy of it, which passes through registers.

       if %live:                                    if %live:
         %acc = dot %x, %v                   ->       %copy = opaque %x
                                                      %acc = dot %copy, %v

`hazards.py` checks the compiled code for any case that this misses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from tilec.ir import F32, Arrange, Block, Dot, For, If, Load, Map, Mask, Op, Span, Value, Window
from tilec.ir.functions import Number
from tilec.ir.walk import expand, map_blocks, results, substitute, uses, walk

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}  # the second operands that Triton folds away


@dataclass(frozen=True, eq=False)
class Opaque(Op):
    """The operand, through an instruction that Triton cannot see through and that ptxas removes."""

    result: Value
    operand: Value


@dataclass(frozen=True)
class Pipeliner:
    """What Triton's pipeliner does with a loop depends on these facts about the launch."""

    constants: Mapping[Value, Number]
    reads_in_place: Callable[[Dot], bool]  # whether a dot becomes a wgmma, or Blackwell's MMA
    is_hopper: bool
    persistent: bool  # the body of the grid is then a loop too


def protect_stages(body: Block, pipeliner: Pipeliner) -> Block:
    def protected(loop_body: Block, yields: tuple[Value, ...]) -> Block:
        if any(isinstance(op, For) for op in walk(loop_body)):  # Triton pipelines only the innermost loops
            return loop_body
        loop_body = _Iteration(loop_body, yields, pipeliner).with_copies_in_branches()
        return _Iteration(loop_body, yields, pipeliner).with_wait() if pipeliner.is_hopper else loop_body

    body = expand(body, lambda op: [replace(op, body=protected(op.body, op.yields)) if isinstance(op, For) else op])
    return protected(body, ()) if pipeliner.persistent else body


def leading_to_dots(loop_body: Block) -> set[Value]:
    """The values that a dot outside any `if` depends on. Triton prefetches only the loads among these."""
    needed: set[Value] = set()
    for op in reversed(loop_body):
        if isinstance(op, Dot) or needed.intersection(results(op)):
            needed.update(value for inner in walk([op]) for value in uses(inner))
    return needed


class _Iteration:
    """The body of a loop, as Triton sees it once it has merged equal loads and folded what changes no value."""

    def __init__(self, body: Block, yields: tuple[Value, ...], pipeliner: Pipeliner) -> None:
        self.body, self.pipeliner = body, pipeliner
        self.origins: dict[Value, Value] = {}
        self.readers: dict[Value, list[tuple[Op, Value]]] = defaultdict(list)  # by origin, with the value as it is read
        loads: dict[object, Value] = {}
        for op in walk(body):
            if (source := self.passed_through(op)) is not None:
                self.origins[op.result] = self.origin(source)  # type: ignore[attr-defined]
                continue
            if isinstance(op, Load) and op in body:
                place = tuple(index.offset if isinstance(index, Span) else index for index in op.indices)
                shape = tuple(axis.capacity for axis in op.result.shape)
                self.origins[op.result] = loads.setdefault((op.tensor, place, shape), op.result)
            for value in uses(op):
                self.readers[self.origin(value)].append((op, value))
        self.loaded = set(loads.values())
        self.yielded = set(map(self.origin, yields))

    def passed_through(self, op: Op) -> Value | None:
        """The tile whose elements `op` may leave as they are. A cast may be undone by another."""
        if isinstance(op, (Mask, Window)) or (isinstance(op, Arrange) and len(op.dims) == len(op.result.shape)):
            return op.operand
        if isinstance(op, Map) and op.function == "cast":
            return op.operands[0]
        if isinstance(op, Map) and op.function in _NEUTRAL:
            varying = [each for each in op.operands if self.pipeliner.constants.get(each) != _NEUTRAL[op.function]]
            return varying[0] if len(varying) == 1 and varying[0].shape else None
        return None

    def origin(self, value: Value) -> Value:
        return self.origins.get(value, value)

    def is_read_in_place(self, op: Op, value: Value) -> bool:
        """Whether `op` takes `value` straight from the stage into which it was loaded."""
        tile = self.origin(value)
        is_operand = isinstance(op, Dot) and value in (op.a, op.b) and self.pipeliner.reads_in_place(op)
        return is_operand and tile in self.loaded and tile.dtype == value.dtype

    def has_added_stage(self, tile: Value) -> bool:
        """Triton adds one on Hopper if the tile goes only to wgmmas, which can all share one layout of it."""
        readers = self.readers[tile]
        if not self.pipeliner.is_hopper or tile in self.yielded or readers[0][0] not in self.body:
            return False
        if not all(self.is_read_in_place(op, value) for op, value in readers):
            return False
        # Only 16-bit operands can be read along either axis.
        contracted = {op.a.shape[1] for op, _ in readers if isinstance(op, Dot)}
        return tile.dtype.itemsize == 2 or len(contracted) == 1

    def exposed_operands(self, dot: Dot) -> list[Value]:
        """Those whose stage is refilled within the iteration that reads it."""
        in_place = [value for value in (dot.a, dot.b) if self.is_read_in_place(dot, value)]
        return [value for value in in_place if not self.has_added_stage(self.origin(value))]

    def with_copies_in_branches(self) -> Block:
        prefetched = set(map(self.origin, leading_to_dots(self.body)))

        def with_copies(op: Op) -> Iterator[Op]:
            exposed = self.exposed_operands(op) if isinstance(op, Dot) else []
            copies = {value: replace(value, name="copy") for value in exposed if self.origin(value) in prefetched}
            yield from (Opaque(copy, value, location=op.location) for value, copy in copies.items())
            yield substitute(op, copies) if copies else op

        return tuple(map_blocks(op, lambda arm: expand(arm, with_copies)) for op in self.body)

    def with_wait(self) -> Block:
        """The wgmmas finish in order, so one wait serves all that come before it."""
        wgmmas = [op for op in self.body if isinstance(op, Dot) and self.pipeliner.reads_in_place(op)]
        for dot in reversed(wgmmas):
            if self.is_awaited(dot):
                break
            if self.exposed_operands(dot) and not self.is_awaited_by_next(dot, wgmmas):
                product = replace(dot.result, name="product")
                waiting = replace(dot, result=product), Opaque(dot.result, product, location=dot.location)
                return tuple(new for op in self.body for new in (waiting if op is dot else (op,)))
        return self.body

    def is_awaited(self, dot: Dot) -> bool:
        """Whether Triton is sure to wait for a wgmma at once, because the iteration goes on to read its product."""
        if dot.accumulator and dot.a.dtype.itemsize == 1:  # it is printed as a product and then a sum
            return True
        readers = [op for op, _ in self.readers[dot.result]]
        is_sum = [isinstance(op, Map) and op.function == "add" and op.result.dtype == F32 for op in readers]
        if dot.accumulator is None and is_sum == [True]:  # Triton may make the other term its accumulator
            return False
        return any(op in self.body and not isinstance(op, If) for op in readers)

    def is_awaited_by_next(self, dot: Dot, wgmmas: list[Dot]) -> bool:
        """After a wgmma with a computed operand, Triton waits at least for the first wgmma of the iteration."""
        first, last = wgmmas[0], wgmmas[-1]
        computed = [value for value in (last.a, last.b) if self.is_computed(value)]
        return dot is first and dot is not last and bool(computed)

    def is_computed(self, value: Value) -> bool:
        """Whether a tile is worked out in this iteration from another that is loaded in it."""
        origin = self.origin(value)
        sources = {origin}
        for op in reversed(self.body):
            if isinstance(op, (Map, Arrange, Mask)) and op.result in sources:
                sources.update(uses(op))
        return origin not in self.loaded and bool(sources & self.loaded)
