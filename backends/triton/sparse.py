"""Takes a branch out of a loop by visiting only the iterations that enter it. Triton prefetches nothing in an `if`.

    for %k in tiles(0, %K):               for %batch in range(the iterations / 64):
      %live = load live[%k // 128]          %bits = a bit for each of the batch's iterations that is live
      if %live:                   ->        sparse for %k in the iterations of %bits:
        %acc = dot ...                        %acc = dot ...

The condition must follow from the index through scalar arithmetic and loads, and the other iterations must do nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from tilec.ir import I32, I64, Axis, Block, Dot, For, If, Iota, Load, Map, Op, Range, Reduce, Tensor, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, map_blocks, substitute, uses, walk, written
from tilec.passes.loops import is_idle

_BATCH = Axis("batch", 64)  # iterations, one for each bit of an i64


@dataclass(frozen=True, eq=False)
class SparseFor(For):
    """Runs the `count` iterations of its range that lie as many steps from `first` as a bit of `bits` says."""

    first: Value
    bits: Value
    count: Value


def skip_idle_iterations(body: Block, host: Block) -> Block:
    stored = written(body)
    return expand(body, lambda op: _sparse(op, host, stored) if isinstance(op, For) else [op])


def without_skipped_branches(body: Block, host: Block) -> Block:
    """The same loops with every iteration live, which is how the cost model takes them."""
    stored = written(body)

    def dense(op: Op) -> list[Op]:
        found = isinstance(op, For) and _skippable(op, host, stored)
        return [found.dense if found else op]

    return expand(body, dense)


@dataclass(frozen=True)
class _Skippable:
    condition: Value
    truth: bool  # in the iterations that do something
    steps: tuple[Map | Load, ...]  # that give the condition from the index
    dense: For


def _skippable(loop: For, host: Block, stored: Collection[Tensor]) -> _Skippable | None:
    if any(isinstance(op, For) for op in walk(loop.body)):
        return None
    for branch in loop.body:
        if not isinstance(branch, If) or not any(isinstance(op, Dot) for op in walk([branch])):
            continue
        steps = _steps_to(branch.condition, loop, stored)
        for truth in (True, False) if steps else ():
            if is_idle(loop, {branch.condition: not truth}, host):
                return _Skippable(branch.condition, truth, steps, _with_arm(loop, branch, truth))
    return None


def _steps_to(condition: Value, loop: For, stored: Collection[Tensor]) -> tuple[Map | Load, ...]:
    """Empty unless each step can be taken for a vector of indices."""
    own, needed = definitions((loop,)), {condition}
    steps: list[Map | Load] = []
    for op in reversed(loop.body):
        if isinstance(op, (Map, Load)) and op.result in needed:
            varying = [value for value in uses(op) if value in own]
            if op.result.shape or not varying or (isinstance(op, Load) and (op.tensor in stored or len(varying) > 1)):
                return ()
            steps.insert(0, op)
            needed = needed - {op.result} | set(varying)
    return tuple(steps) if needed == {loop.range.index} else ()


def _with_arm(loop: For, branch: If, truth: bool) -> For:
    """The loop with one arm in place of the branch."""
    arm, yields = (branch.then, branch.then_yields) if truth else (branch.otherwise, branch.otherwise_yields)
    chosen = dict(zip(branch.results, yields, strict=True))

    def replaced(block: Block) -> Block:
        return tuple(map_blocks(substitute(op, chosen), replaced) for op in block)

    position = loop.body.index(branch)
    body = (*loop.body[:position], *arm, *replaced(loop.body[position + 1 :]))
    return replace(substitute(loop, chosen), body=body)


def _sparse(loop: For, host: Block, stored: Collection[Tensor]) -> Iterator[Op]:
    found = _skippable(loop, host, stored)
    if found is None:
        yield loop
        return
    each, dtype = loop.range, loop.range.index.dtype
    before, build = Builder(loop.location), Builder(loop.location)
    length = before.map("maximum", before.map("sub", each.stop, each.start), 0)
    iterations = _ceiling(before, length, each.step)
    batches = Range(Value(dtype, name="batch"), before.const(0, dtype), _ceiling(before, iterations, _BATCH.capacity))

    done = build.map("mul", batches.index, _BATCH.capacity)
    left = build.map("sub", iterations, done)
    position = build.map("sub", left, 1) if each.reverse else done
    first = build.map("add", each.start, build.map("mul", position, each.step), name="first")
    places = build.define(Iota(Value(dtype, (_BATCH,)), location=loop.location))
    # Places past the loop's end repeat its last index, as the accesses were proved to be in range only within it.
    last_place = build.map("sub", left, 1)
    distances = build.map("mul", build.map("minimum", places, last_place), each.step)
    vectors = {each.index: build.map("sub" if each.reverse else "add", first, distances)}
    for op in found.steps:
        vector = replace(op.result, shape=(_BATCH,))
        vectors[op.result] = build.define(replace(substitute(op, vectors), result=vector))
    entered = vectors[found.condition] if found.truth else build.map("not", vectors[found.condition])
    live = build.map("and", entered, build.map("le", places, last_place), name="live")
    weights = build.map("shl", build.cast(live, I64), build.cast(places, I64))
    bits = build.define(Reduce(Value(I64, name="bits"), "sum", weights, 0, location=loop.location))
    count = build.define(Reduce(Value(I32, name="count"), "sum", build.cast(live, I32), 0, location=loop.location))

    carried, inner_results = (tuple(map(replace, values)) for values in (loop.carried, loop.results))
    dense = replace(found.dense, initial=carried, results=inner_results)
    build.emit(SparseFor(**vars(dense), first=first, bits=bits, count=count))
    yield from before.finish()
    yield replace(loop, range=batches, carried=carried, body=build.finish(), yields=inner_results)


def _ceiling(build: Builder, dividend: Value, divisor: int) -> Value:
    return build.map("udiv", build.map("add", dividend, divisor - 1), divisor)
