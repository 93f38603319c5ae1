"""Rewrites that several passes make."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from tilec.backends.cutedsl.plan.memory import Access, Buffer, SharedLayout, View, shared_buffers_of
from tilec.backends.cutedsl.plan.operations import is_scalar_arithmetic
from tilec.backends.cutedsl.plan.pipelines import Pipeline
from tilec.backends.cutedsl.plan.structure import Plan, Role
from tilec.ir import Block, For, Op, Range, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, results, uses, walk
from tilec.passes.rebuild import rebuild

Parts = TypeVar("Parts")


def with_properties(
    plan: Plan, pipelines: Mapping[Pipeline, Pipeline], buffers: Mapping[Buffer, Buffer] | None = None
) -> Plan:
    """The plan with other pipelines and buffers in place of these, wherever they are named."""
    new: dict[Any, Any] = dict(pipelines)

    def rewritten(item: Any) -> Any:
        if isinstance(item, Buffer) and item not in new:
            new[item] = replace((buffers or {}).get(item, item), pipeline=new.get(item.pipeline, item.pipeline))
        if isinstance(item, (Pipeline, Buffer)):
            return new.get(item, item)
        if isinstance(item, (Role, Op, View, SharedLayout)):
            return replace(item, **{each.name: rewritten(getattr(item, each.name)) for each in fields(item)})
        if isinstance(item, dict):
            return {rewritten(key): value for key, value in item.items()}
        return tuple(map(rewritten, item)) if isinstance(item, tuple) else item

    return replace(
        plan, **{name: rewritten(getattr(plan, name)) for name in ("roles", "pipelines", "shared", "prologue")}
    )


def shared_pipelines_in(block: Iterable[Op]) -> set[Pipeline]:
    """The pipelines whose buffers in shared memory are used."""
    return {buffer.pipeline for op in walk(block) for buffer in shared_buffers_of(op) if buffer.pipeline}


def without_carried(loop: For, positions: Iterable[int]) -> For:
    kept = sorted(set(range(len(loop.carried))).difference(positions))
    lists = {name: getattr(loop, name) for name in ("results", "initial", "carried", "yields")}
    return replace(loop, **{name: tuple(values[n] for n in kept) for name, values in lists.items()})  # type: ignore[arg-type]


def renamed(parts: Parts, own: Mapping[Value, Op], entering: Mapping[Value, Value]) -> Parts:
    """A copy of some operations and values, with new values for their `own` and others for those that enter."""
    return rebuild(parts, lambda item: entering[item] if item in entering else replace(item) if item in own else item)


def copy_of(loop: For) -> For:
    """The same loop, with new values for all that it defines."""
    return renamed(loop, definitions((loop,)), {})


def unrolled(loop: For, body: Block, factor: int) -> tuple[Block, For, For]:
    """Scalar arithmetic, a loop that runs `body` for `factor` iterations at a time, and `loop` for those left."""
    each, outer, inner = loop.range, Builder(loop.location), Builder(loop.location)
    length = outer.map("sub", outer.map("maximum", each.stop, each.start), each.start)
    batches = outer.map("udiv", length, factor * each.step, name="batches")
    whole = outer.map("add", each.start, outer.map("mul", batches, factor * each.step), name="batches_stop")
    batch = Range(Value(each.index.dtype, name="batch"), outer.const(0, each.index.dtype), batches)

    first = inner.map("add", each.start, inner.map("mul", batch.index, factor * each.step))
    carried = yields = tuple(replace(value) for value in loop.carried)
    own = definitions(body)
    for step in range(factor):
        index = inner.map("add", first, step * each.step, name=each.index.name)
        entering = {each.index: index, **dict(zip(loop.carried, yields, strict=True))}
        ops, yields = renamed((body, loop.yields), own, entering)
        inner.ops += ops
    reached = tuple(replace(value) for value in loop.results)
    batched = For(reached, batch, loop.initial, carried, inner.finish(), yields, location=loop.location)
    return outer.finish(), batched, replace(loop, range=replace(each, start=whole), initial=reached)


def early_scalars(block: Block) -> tuple[Block, set[Value]]:
    """The scalar arithmetic that could open a block, and the other values that the block defines."""
    late, scalars = set(definitions(block)), []
    for op in block:
        if is_scalar_arithmetic(op) and late.isdisjoint(uses(op)):
            scalars.append(op)
            late -= set(results(op))
    return tuple(scalars), late


def only_if(access: Access, condition: Value, builder: Builder) -> Access:
    valid = builder.map("and", access.valid, condition, name="valid") if access.valid else condition
    return replace(access, valid=valid)
