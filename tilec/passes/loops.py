"""Cuts a loop's range where a condition changes, so that the condition is a constant in the parts.

`unswitch` turns a branch into bounds, if its condition is the same in every iteration or is monotone in the index:

    for %k in tiles(0, %K):
      if %k < %live:               ->     for %k in tiles(0, the end of the last tile that starts below %live):
        %acc = dot ...                      %acc = dot ...

`split_masked_loops` gives the iterations in which a mask hides nothing a loop of their own:

    for %n in tiles(0, %stop):            for %n in tiles(0, %diagonal):      %p = exp %s
      %p = exp where(causal, %s)   ->     for %n in tiles(%diagonal, %stop):  %p = exp where(causal, %s)

Every tile keeps its place and its order. Iterations are dropped only if they fold away to nothing. That is not so of
attention's masked ones, as their weights of zero would still pass on a NaN among the values.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import Dataflow, read_after_write
from tilec.analysis.grid import axes_of
from tilec.analysis.regions import EVERYWHERE, Region, Regions
from tilec.ir import (
    BOOL,
    Arrange,
    Axis,
    Block,
    Const,
    Dot,
    For,
    Grid,
    If,
    Load,
    Map,
    Mask,
    Op,
    Program,
    Range,
    Reduce,
    Span,
    Value,
)
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, map_blocks, substitute, users, walk
from tilec.passes.rebuild import copied
from tilec.passes.simplify import Simplifier, simplify
from tilec.passes.softmax import made_positive, scale_of, scaled_product

_MOST_CONDITIONS = 3  # of one loop, each of which may double it
_MOST_TRIED = 16  # conditions of one loop, as each try folds its whole body
_FEWEST_ITERATIONS = 4  # a loop that is no longer than this is not worth a second copy

_Facts = Mapping[Value, bool | Value]  # the truth of every element of a condition, or a value that is equal


def unswitch(program: Program, wide: bool) -> Program:
    program = _with_branches(program)
    tried: set[tuple[Value, Value]] = set()  # a loop's index and a condition that has given it bounds
    for _ in range(_MOST_CONDITIONS):
        before, program = program, _rewritten(program, wide, lambda cutter, loop: cutter.unswitched(loop, tried))
        if program is before:
            break
    return program


def split_masked_loops(program: Program, wide: bool) -> Program:
    return _rewritten(program, wide, _Cutter.unmasked)


def peel_short_tiles(program: Program, wide: bool, lean: Collection[Grid]) -> Program:
    """After `mask`, gives a short last tile a loop of its own, if its padding would need a mask on a matrix.

    That loop takes registers. So in the `lean` grids it is made only for a load's sake, and marked as `single`.
    """
    sparing = {loop.range.index for grid in lean for loop in _loops(grid.body)}

    def peeled(cutter: _Cutter, loop: For) -> Block | None:
        if loop.range.index not in sparing:
            return cutter.peeled(loop)
        parts = None if cutter.pads_outside(loop) else cutter.peeled(loop)
        return parts and tuple(map(_marked_single, parts))

    return _rewritten(program, wide, peeled)


def _marked_single(op: Op) -> Op:
    return replace(op, range=replace(op.range, single=True)) if isinstance(op, For) and not op.range.full else op


def _with_branches(program: Program) -> Program:
    """`acc + a @ b if live else acc` is a select, which computes both of its arms. This makes it skip the dot."""
    defined, readers = definitions(program.body), users(program.body)
    zeros = {op.result for op in program.body if isinstance(op, Const) and op.value == 0}
    branches: dict[Op, Block] = {}
    for loop in _loops(program.body):
        for op in loop.body:
            if not isinstance(op, Map) or op.function != "where" or op.operands[0].shape:
                continue
            condition, *arms = op.operands
            for position, (product, other) in enumerate((arms, arms[::-1])):
                dot = defined.get(product)
                if not isinstance(dot, Dot) or dot not in loop.body or len(readers[product]) > 1:
                    continue
                if other is dot.accumulator or other in zeros:
                    build = Builder(op.location)
                    skipped = other if other.shape else build.arrange(other, product.shape)
                    live = build.map("not", condition) if position else condition
                    build.emit(If((op.result,), live, (dot,), (product,), (), (skipped,), location=op.location))
                    branches |= {dot: (), op: build.finish()}
    if not branches:
        return program
    return simplify(replace(program, body=expand(program.body, lambda op: branches.get(op, (op,)))))


def _rewritten(program: Program, wide: bool, rule: Callable[[_Cutter, For], Block | None]) -> Program:
    cutter, changed = _Cutter(program, wide), set[Value]()

    def visit(op: Op) -> Block:
        # A loop round one that has changed waits for the next round, when the analyses know the new values.
        if not isinstance(op, For) or (changed and any(each.range.index in changed for each in _loops(op.body))):
            return (op,)
        new = rule(cutter, op)
        changed.update([op.range.index] if new else ())
        return (op,) if new is None else new

    body = expand(program.body, visit)
    return simplify(replace(program, body=body)) if changed else program


def _loops(block: Block) -> Iterator[For]:
    return (op for op in walk(block) if isinstance(op, For))


def _has(block: Block, kind: type[Op]) -> bool:
    return any(isinstance(op, kind) for op in walk(block))


def _can_be_copied(loop: For) -> bool:
    """A second store to a tensor would have to be ordered with the first."""
    return _has(loop.body, Dot) and not _has(loop.body, For) and not any(op.has_effect for op in walk(loop.body))


class _Cutter:
    def __init__(self, program: Program, wide: bool) -> None:
        self.program, self.wide = program, wide

    @cached_property
    def definitions(self) -> dict[Value, Op]:
        return definitions(self.program.body)

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.program, self.wide)

    @cached_property
    def grids(self) -> list[Grid]:
        return [op for op in self.program.body if isinstance(op, Grid)]

    @cached_property
    def axis_names(self) -> set[str]:
        return {axis.name for grid in self.grids for axis in axes_of(grid)}

    @cached_property
    def computed(self) -> set[Value]:
        """What comes from a tile or from a store. A producer warp could not follow bounds that depend on it."""
        found: set[Value] = set()
        for grid in self.grids:
            dataflow = Dataflow(grid.body)
            tiles = [value for value in dataflow.inputs if value.shape]
            found |= dataflow.dependents([*tiles, *read_after_write(grid.body)])
        return found

    def regions(self, loop: For) -> Regions | None:
        regions = Regions(loop, self.definitions, self.bounds, self.computed)
        return regions if regions.is_solvable() else None

    def unswitched(self, loop: For, tried: set[tuple[Value, Value]]) -> Block | None:
        branches = {op.condition: op for op in walk(loop.body) if isinstance(op, If)}
        conditions = [each for each in {**branches, **self.masks(loop)} if (loop.range.index, each) not in tried]
        regions = self.regions(loop) if conditions else None
        if regions is None:
            return None
        for condition in conditions[:_MOST_TRIED]:
            for truth in (True, False):
                outer = regions.possibly(condition, truth)
                if outer is None or outer == EVERYWHERE:
                    continue
                is_exact = regions.surely(condition, truth) == outer
                facts = {condition: truth} if is_exact else {}
                if is_idle(loop, {condition: not truth}, self.program.body):
                    tried.add((loop.range.index, condition))
                    return self.trimmed(loop, regions, outer, facts)
                holds_dot = condition in branches and _has((branches[condition],), Dot)
                if is_exact and holds_dot and _can_be_copied(loop) and not is_idle(loop, facts, self.program.body):
                    return self.cut(loop, regions, outer, facts, {condition: not truth})
        return None

    def unmasked(self, loop: For) -> Block | None:
        masks = {mask: truth for mask, truth in self.masks(loop).items() if len(mask.shape) > 1}
        regions = self.regions(loop) if masks and _can_be_copied(loop) and not self.is_short(loop.range) else None
        if regions is None:
            return None
        common: Region | None = EVERYWHERE
        facts: dict[Value, bool | Value] = {}
        for mask, truth in masks.items():
            for part in self.conjuncts(mask, truth):
                if (region := regions.surely(part, truth)) is not None:
                    common, facts[part] = regions.intersection(common, region), truth
        if common is None or regions.varying.isdisjoint(facts):
            return None
        # The masked loop can take any iteration, so the other may also count on its scales being positive.
        for scale in filter(regions.is_at_hand, self.scales(loop)):
            facts[scale], is_equal = made_positive(regions.builder, scale)
            common = regions.intersection(common, regions.surely(is_equal, True))
        assert common is not None
        return self.cut(loop, regions, common, facts, {})

    def scales(self, loop: For) -> list[Value]:
        """The run-time factors of the products in a loop that takes a maximum."""
        if not any(isinstance(op, Reduce) and op.kind == "max" for op in loop.body):
            return []
        scaled = (scaled_product(op.result, self.definitions) for op in loop.body if isinstance(op, Map))
        scales = dict.fromkeys(scale_of(op) for op in scaled if op)
        return [scale for scale in scales if not isinstance(self.definitions.get(scale), Const)]

    def peeled(self, loop: For) -> Block | None:
        each = loop.range
        masks = (op for op in walk(loop.body) if isinstance(op, Mask) and len(op.result.shape) > 1)
        if not any(op.result.shape[op.dim] == each.axis for op in masks):
            return None
        if not _has(loop.body, Dot) or _has(loop.body, For):
            return None
        follows_cut = any(other.range.full and loop.initial == other.results for other in _loops(self.program.body))
        if follows_cut or self.bounds.is_full(each) or self.is_short(each) or not (regions := self.regions(loop)):
            return None
        return self.cut(loop, regions, Region(high=each.stop), {}, {})

    def pads_outside(self, loop: For) -> bool:
        """Whether a short tile's padding lies beyond every tensor that the loop loads a matrix of along its axis."""
        loads = (op for op in walk(loop.body) if isinstance(op, Load) and len(op.result.shape) > 1)
        return all(
            index.offset is loop.range.index and self.bounds.short_only_at(loop.range, size)
            for op in loads
            for index, size in zip(op.indices, op.tensor.sizes, strict=True)
            if isinstance(index, Span) and index.axis == loop.range.axis
        )

    def masks(self, loop: For) -> dict[Value, bool]:
        """The conditions that put a constant in place of some elements, with the truth at which they do not."""
        found = {}
        for op in walk(loop.body):
            match op:
                case Map(function="where", operands=(condition, first, second)) if op.result.shape:
                    if bool(first.shape) != bool(second.shape):
                        found[condition] = bool(first.shape)
                    elif not first.shape and self.bounds.is_zero(first) != self.bounds.is_zero(second):
                        found[condition] = self.bounds.is_zero(first)  # a bias that is added
                case Map(function="cast", operands=(condition,)) if condition.dtype == BOOL and op.result.shape:
                    found[condition] = True
        return found

    def conjuncts(self, condition: Value, truth: bool) -> Iterator[Value]:
        """Conditions that must all be `truth` for this one to be."""
        pending, seen = [condition], {condition}
        while pending:
            op = self.definitions.get(value := pending.pop())
            if isinstance(op, Map) and op.function == ("and" if truth else "or"):
                pending += [operand for operand in op.operands if operand not in seen]
                seen.update(op.operands)
            else:
                yield value

    def is_short(self, each: Range) -> bool:
        """Whether a range surely has few iterations, as one over the elements of another loop's tile has."""
        lengths = [self.bounds.interval(each.stop).high - self.bounds.interval(each.start).low]
        for stop, above in self.offsets(each.stop, "minimum"):
            lengths += [above - below for start, below in self.offsets(each.start, "maximum") if start is stop]
        return min(lengths) <= _FEWEST_ITERATIONS * each.step

    def offsets(self, value: Value, through: str, depth: int = 4) -> Iterator[tuple[Value, int]]:
        """Scalars with a constant to add, of which `value` is the minimum or the maximum."""
        yield value, 0
        op = self.definitions.get(value)
        if not depth or not isinstance(op, Map):
            return
        if op.function == through:
            yield from (found for operand in op.operands for found in self.offsets(operand, through, depth - 1))
        elif op.function in ("add", "sub") and (number := self.bounds.constant(op.operands[1])) is not None:
            shift = number if op.function == "add" else -number
            yield from ((base, offset + shift) for base, offset in self.offsets(op.operands[0], through, depth - 1))

    def trimmed(self, loop: For, regions: Regions, region: Region, facts: _Facts) -> Block:
        build, each = regions.builder, loop.range
        first, last = (end and _index_at(build, each, regions.position(end)) for end in region)
        stop = build.map("minimum", last, each.stop, name="stop") if last else each.stop
        narrowed = replace(loop, range=replace(each, start=first or each.start, stop=stop))
        return (*build.finish(), _assuming(narrowed, facts))

    def cut(self, loop: For, regions: Regions, region: Region, inside: _Facts, outside: _Facts) -> Block:
        """Up to three loops: over the iterations before the region, in it and after it."""
        build, each = regions.builder, loop.range
        first, last = (end and regions.position(end) for end in region)
        if first and last:
            last = build.map("maximum", first, last)
        # A short last tile needs a mask, so it is left to the last loop if that one may take any iteration.
        keeps_tail = last is not None and not outside
        if keeps_tail:
            length = build.map("maximum", build.map("sub", each.stop, each.start), 0)
            full_tiles = build.map("floordiv", length, each.step)
            first, last = (end and build.map("minimum", end, full_tiles) for end in (first, last))
        parts, start = [], each.start
        for end, facts in ((first, outside), (last, inside)):
            if end:
                following = _index_at(build, each, end)
                stop = build.map("minimum", following, each.stop, name="stop")
                parts.append((replace(each, start=start, stop=stop, full=each.full or keeps_tail), facts))
                start = following
        parts.append((replace(each, start=start), outside if last else inside))

        *earlier, (final, final_facts) = parts[::-1] if each.reverse else parts
        state = loop.initial
        for part, facts in earlier:
            axes = {each.axis: self.renamed(each.axis)} if each.axis else {}
            copy = copied(_assuming(replace(loop, range=part, initial=state), facts), axes)
            build.emit(copy)
            state = copy.results
        return (*build.finish(), _assuming(replace(loop, range=final, initial=state), final_facts))

    def renamed(self, axis: Axis) -> Axis:
        names = (f"{axis.name}_{number}" for number in itertools.count(2))
        name = next(name for name in names if name not in self.axis_names)
        self.axis_names.add(name)
        return replace(axis, name=name)


def _index_at(build: Builder, each: Range, position: Value) -> Value:
    return build.map("add", each.start, build.map("mul", position, each.step), name="cut")


def _assuming(loop: For, facts: _Facts) -> For:
    """The loop with constants in place of these conditions."""
    build = Builder(loop.location)
    constants = {value: fact if isinstance(fact, Value) else build.const(fact, BOOL) for value, fact in facts.items()}
    for condition, constant in constants.items():
        if condition.shape != constant.shape:
            constants[condition] = build.define(Arrange(replace(condition), constant, (), location=loop.location))

    def replaced(block: Block) -> Block:
        return tuple(map_blocks(substitute(op, constants), replaced) for op in block)

    return replace(loop, body=(*build.finish(), *replaced(loop.body)))


def is_idle(loop: For, facts: _Facts, host: Block) -> bool:
    """Whether an iteration changes nothing if the facts hold. `host` is the program's body."""
    assumed, simplifier = _assuming(loop, facts), Simplifier()
    simplifier.visit((*(op for op in host if isinstance(op, Const)), *assumed.body))
    has_effect = any(op.has_effect for op in walk(simplifier.scopes[0].ops))
    return not has_effect and simplifier.resolve(assumed.yields) == loop.carried
