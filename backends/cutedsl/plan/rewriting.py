"""Rewrites that several passes make."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from tilec.backends.cutedsl.plan.memory import Access, Buffer, SharedLayout, View, shared_buffers_of
from tilec.backends.cutedsl.plan.operations import is_scalar_arithmetic
from tilec.backends.cutedsl.plan.pipelines import Pipeline
from tilec.backends.cutedsl.plan.structure import Plan, Role
from tilec.ir import Block, For, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, results, uses, walk
from tilec.passes.rebuild import rebuild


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


def renamed(parts: Any, own: Mapping[Value, Op], entering: Mapping[Value, Value]) -> Any:
    """A copy of some operations and values, with new values for their `own` and others for those that enter."""
    return rebuild(parts, lambda item: entering[item] if item in entering else replace(item) if item in own else item)


def copy_of(loop: For) -> For:
    """The same loop, with new values for all that it defines."""
    own = definitions((loop,))
    return rebuild(loop, lambda item: replace(item) if item in own else item)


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
