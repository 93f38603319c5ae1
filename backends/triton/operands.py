"""Keeps Triton's pipeliner from overwriting the operands of a dot that has yet to read them.

The dots of Hopper and Blackwell run asynchronously, and read a loaded tile in place, from its stage of shared memory.
A wgmma that continues an accumulator even stays in flight into the next iteration. In Triton 3.6 to 3.9 that is
wrong in five cases.

1. Triton adds a stage for a wgmma in flight only if the tile has no other kind of reader. If it has, we read the
   product at once, so that Triton waits for the wgmma before it refills the stage.

       %x = load x[%m:+m, %k:+k]                    %x = load x[%m:+m, %k:+k]
       %s = sum %x, dim=1                    ->     %s = sum %x, dim=1
       %acc = dot %x, %w, accumulator=%c            %product = dot %x, %w, accumulator=%c
                                                    %acc = await %product

2. A computed first operand is read from registers, which the next iteration overwrites. Triton guards them with waits
   that leave other wgmmas in flight. Those are enough only if every wgmma of the loop reads registers, and only from
   ptxas 13.3 on. So a loop that has no full wait gets one in the same way.

3. An `if` moves to the end of the iteration, after the refill. Unless the tile has the added stage, a dot in the
   `if` gets a copy of it, which passes through registers.

       if %live:                                    if %live:
         %acc = dot %x, %v                   ->       %copy = copy %x
                                                      %acc = dot %copy, %v

4. On Blackwell, whatever leads to a dot may run an iteration ahead of the rest. Triton then refills a stage after
   its first reader, though a dot reads it an iteration later. The dots of such a tile get copies too.

5. On Blackwell, a computed operand has one buffer, which Triton overwrites once the first of its dots has finished.
   Each later dot that stays in flight gets a copy of its own.

`hazards.py` checks the compiled code for any early refill that this misses.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from tilec.ir import Arrange, Block, Dot, For, If, Load, Map, Mask, Op, Span, Value, Window
from tilec.ir.functions import Number
from tilec.ir.walk import definitions, expand, map_blocks, results, substitute, uses, walk

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}  # the operands with which Triton folds these away


@dataclass(frozen=True, eq=False)
class Await(Op):
    """A dot's product, read by an instruction that does nothing, so that Triton waits for it here."""

    result: Value
    operand: Value
    for_registers: bool  # it protects an operand in registers, and not one in a stage
    for_old_ptxas: bool  # ptxas 13.3 does not need it


@dataclass(frozen=True, eq=False)
class Copy(Op):
    """A tile, through an instruction that does nothing, so that Triton gives it memory of its own."""

    result: Value
    operand: Value


@dataclass(frozen=True)
class Pipeliner:
    """What Triton's pipeliner does with a loop depends on these facts about the launch."""

    constants: Mapping[Value, Number]
    is_asynchronous: Callable[[Dot], bool]  # whether a dot becomes a wgmma, or Blackwell's MMA
    is_in_vectors: Callable[[Load], bool]  # if not, a load passes through registers and has no stages
    is_hopper: bool
    persistent: bool  # the body of the grid is then a loop too


def protect_operands(body: Block, pipeliner: Pipeliner) -> Block:
    def protected(loop_body: Block, carried: tuple[Value, ...], yields: tuple[Value, ...]) -> Block:
        if any(isinstance(op, For) for op in walk(loop_body)):  # Triton pipelines only the innermost loops
            return loop_body
        for rewrite in _HOPPER_REWRITES if pipeliner.is_hopper else _BLACKWELL_REWRITES:
            loop_body = rewrite(_Iteration(loop_body, carried, yields, pipeliner))
        return loop_body

    def protected_loop(op: Op) -> list[Op]:
        return [replace(op, body=protected(op.body, op.carried, op.yields)) if isinstance(op, For) else op]

    body = expand(body, protected_loop)
    return protected(body, (), ()) if pipeliner.persistent else body


def leading_to_dots(loop_body: Block) -> set[Value]:
    """The values that a dot outside any `if` depends on. Triton prefetches only the loads among these."""
    needed: set[Value] = set()
    for op in reversed(loop_body):
        if isinstance(op, Dot) or needed.intersection(results(op)):
            needed.update(_uses_within(op))
    return needed


def _uses_within(op: Op) -> list[Value]:
    return [value for inner in walk([op]) for value in uses(inner)]


class _Iteration:
    """The body of a loop, as Triton sees it once it has merged equal loads and folded what changes no value."""

    def __init__(
        self, body: Block, carried: tuple[Value, ...], yields: tuple[Value, ...], pipeliner: Pipeliner
    ) -> None:
        self.body, self.carried, self.yields, self.pipeliner = body, carried, yields, pipeliner
        self.definitions = definitions(body)
        self.origins: dict[Value, Value] = {}
        self.readers: dict[Value, list[tuple[Op, Value]]] = defaultdict(list)  # by origin, with the value as it is read
        loads: dict[object, Value] = {}
        for op in walk(body):
            if (source := self.passed_through(op)) is not None:
                self.origins[results(op)[0]] = self.origin(source)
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

    def may_be_a_stage(self, value: Value) -> bool:
        return self.origin(value) in self.loaded and self.origin(value).dtype == value.dtype

    def is_surely_loaded(self, value: Value) -> bool:
        """On Blackwell, Triton treats a tile that it cannot copy asynchronously as one that is computed."""
        op = self.definitions.get(value)
        if isinstance(op, Arrange) and len(op.dims) == len(value.shape):
            return self.is_surely_loaded(op.operand)
        return isinstance(op, Load) and (self.pipeliner.is_hopper or self.pipeliner.is_in_vectors(op))

    def is_read_in_place(self, op: Op, value: Value) -> bool:
        """Whether `op` may take `value` straight from the stage into which it was loaded."""
        is_operand = isinstance(op, Dot) and value in (op.a, op.b) and self.pipeliner.is_asynchronous(op)
        return is_operand and self.may_be_a_stage(value)

    def has_added_stage(self, tile: Value) -> bool:
        """Triton adds one on Hopper if the tile goes only to wgmmas, which can all share one layout of it."""
        readers = self.readers[tile]
        if not self.pipeliner.is_hopper or tile in self.yielded:
            return False
        if not all(self.is_read_in_place(op, value) and self.is_surely_loaded(value) for op, value in readers):
            return False
        _, first_read = readers[0]
        if self.definitions[first_read] not in self.body:  # later readers cannot share what is transposed in an `if`
            return False
        # Only 16-bit operands can be read along either axis.
        contracted = {op.a.shape[1] for op, _ in readers if isinstance(op, Dot)}
        return tile.dtype.itemsize == 2 or len(contracted) == 1

    def exposed_operands(self, dot: Dot) -> list[Value]:
        """Those whose stage is refilled within the iteration that reads it."""
        in_place = [value for value in (dot.a, dot.b) if self.is_read_in_place(dot, value)]
        return [value for value in in_place if not self.has_added_stage(self.origin(value))]

    def may_be_computed(self, value: Value) -> bool:
        """Whether a tile may be worked out anew in each iteration."""
        origin = self.origin(value)
        return (origin in self.definitions or origin in self.carried) and not self.is_surely_loaded(value)

    def is_awaited(self, dot: Dot) -> bool:
        """Whether Triton is sure to wait for a dot at once, because the iteration goes on to read its product."""
        if self.pipeliner.is_hopper and dot.accumulator and dot.a.dtype.saturation:  # printed as product and sum
            return True
        readers = [op for op, _ in self.readers[dot.result]]
        match readers:
            case [Map(function="add")] if dot.accumulator is None:  # Triton may make the other term its accumulator
                return False
        return any(op in self.body and not isinstance(op, If) for op in readers)

    def with_copies_in_branches(self) -> Block:
        prefetched = set(map(self.origin, leading_to_dots(self.body)))

        def with_copies(arm: Block) -> Block:
            return expand(arm, lambda op: self.copying(op, prefetched))

        return tuple(map_blocks(op, with_copies) for op in self.body)

    def with_copies_for_late_dots(self) -> Block:
        dots = [op for op in self.body if isinstance(op, Dot)]
        tiles = {self.origin(value) for dot in dots for value in self.exposed_operands(dot) if self.is_late(dot, value)}
        return tuple(new for op in self.body for new in self.copying(op, tiles))

    def with_a_buffer_for_each_dot(self) -> Block:
        """Triton would merge two copies of one tile, so each dot's passes through one more instruction."""
        body: list[Op] = []
        earlier_dots: Counter[Value] = Counter()  # by computed tile
        for op in self.body:
            if isinstance(op, Dot) and self.pipeliner.is_asynchronous(op):
                tiles = {value: self.computed_tile(value) for value in (op.a, op.b) if self.may_be_computed(value)}
                copies = {value: value for value in tiles}
                for value, tile in tiles.items():
                    for _ in range(0 if self.is_awaited(op) else earlier_dots[tile]):
                        body.append(copy := Copy(replace(value, name="copy"), copies[value], location=op.location))
                        copies[value] = copy.result
                earlier_dots.update(set(tiles.values()))
                op = substitute(op, copies)
            body.append(op)
        return tuple(body)

    def computed_tile(self, value: Value) -> Value:
        op = self.definitions.get(self.origin(value))
        return self.origin(op.operand if isinstance(op, Copy) else value)

    def copying(self, op: Op, tiles: set[Value]) -> Iterator[Op]:
        """`op`, and before it a copy of each of `tiles` that it would read from a stage that is refilled too early."""
        exposed = self.exposed_operands(op) if isinstance(op, Dot) else []
        copies = {value: replace(value, name="copy") for value in exposed if self.origin(value) in tiles}
        yield from (Copy(copy, value, location=op.location) for value, copy in copies.items())
        yield substitute(op, copies) if copies else op

    def is_late(self, dot: Dot, operand: Value) -> bool:
        """Whether another reader of the operand may run an iteration earlier, because it leads to another dot."""
        others = [op for op, _ in self.readers[self.origin(operand)] if op is not dot]
        led_to = {each for op in others for each in self.next_dots(op)} - {dot}
        recurrent = self.recurrent_values()
        return any(recurrent.isdisjoint((each.a, each.b)) for each in led_to) and not self.only_accumulates(dot)

    def recurrent_values(self) -> set[Value]:
        """Those that depend on a product of an earlier iteration. A dot of one cannot run ahead."""
        from_products = self.dependents({op.result for op in walk(self.body) if isinstance(op, Dot)})
        pairs = zip(self.carried, self.yields, strict=True)
        return self.dependents({carried for carried, yielded in pairs if yielded in from_products})

    def dependents(self, values: set[Value]) -> set[Value]:
        """`values`, and all that the iteration computes from them."""
        found = set(values)
        for op in self.body:
            if found.intersection(_uses_within(op)):
                found.update(results(op))
        return found

    def only_accumulates(self, dot: Dot) -> bool:
        """Triton keeps such a dot in flight, and counts its stages as in use until it has waited for it."""
        from_stages = all(self.is_surely_loaded(value) for value in (dot.a, dot.b))
        return from_stages and dot.accumulator in self.carried and not self.readers[dot.result]

    def next_dots(self, source: Op) -> set[Dot]:
        """The first dot on each path from an operation's results. An `if` counts as one operation."""
        start = next(at for at, op in enumerate(self.body) if source in walk([op]))
        reached, found = set(results(self.body[start])), set()
        for op in self.body[start + 1 :]:
            if reached.isdisjoint(_uses_within(op)):
                continue
            if isinstance(op, Dot):
                found.add(op)
            else:
                reached.update(results(op))
        return found

    def with_wait(self) -> Block:
        """The wgmmas finish in order, so one wait serves all that come before it."""
        wgmmas = [op for op in self.body if isinstance(op, Dot) and self.pipeliner.is_asynchronous(op)]
        awaited = [position for position, dot in enumerate(wgmmas) if self.is_awaited(dot)]
        in_flight = wgmmas[awaited[-1] + 1 :] if awaited else wgmmas
        from_stages = [dot for dot in in_flight if self.exposed_operands(dot)]
        from_registers = [] if awaited else [dot for dot in wgmmas if self.may_be_computed(dot.a)]
        if not from_stages and not from_registers:
            return self.body
        last = max([*from_stages, *from_registers], key=wgmmas.index)
        only_registers = from_registers == wgmmas and not any(self.may_be_a_stage(dot.a) for dot in wgmmas)
        product = replace(last.result, name="product")
        wait = Await(
            last.result,
            product,
            for_registers=not from_stages,
            for_old_ptxas=only_registers and not from_stages,
            location=last.location,
        )
        position = self.body.index(last)
        return (*self.body[:position], replace(last, result=product), wait, *self.body[position + 1 :])


_HOPPER_REWRITES = (_Iteration.with_copies_in_branches, _Iteration.with_wait)
_BLACKWELL_REWRITES = (
    _Iteration.with_copies_in_branches,
    _Iteration.with_copies_for_late_dots,
    _Iteration.with_a_buffer_for_each_dot,
)
