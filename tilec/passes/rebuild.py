"""Replacing values, axes and tensors throughout a program, where they are defined and where they are used."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from tilec.ir import Axis, Dimension, Op, Program, Range, Span, Tensor, Value
from tilec.ir.walk import AnyOp, Operand, definitions

Item = TypeVar("Item")


def rebuild(item: Item, rule: Callable[[Any], Any]) -> Item:
    """`item` with each value, axis and tensor replaced by what `rule`, asked once for each, gives for it."""
    known: dict[Value | Axis | Tensor, Any] = {}

    def visit(part: Any) -> Any:
        if isinstance(part, (Value, Axis, Tensor)):
            if part not in known:
                known[part] = rule(part)
            return known[part]
        if isinstance(part, tuple):
            return tuple(map(visit, part))
        if isinstance(part, (Op, Operand, Range, Span, Dimension, Program)):
            return replace(part, **{field.name: visit(getattr(part, field.name)) for field in fields(part)})  # type: ignore[type-var, arg-type]
        return part

    return visit(item)  # type: ignore[no-any-return]


def copied(op: AnyOp, axes: Mapping[Axis, Axis]) -> AnyOp:
    """`op` with new values for all that it defines, and with these axes in place of its own."""
    own = definitions((op,))

    def rule(item: Any) -> Any:
        if isinstance(item, Value) and item in own:
            return replace(item, shape=tuple(axes.get(axis, axis) for axis in item.shape))
        return axes.get(item, item)

    return rebuild(op, rule)


def resize_tensors(program: Program, mapping: Mapping[Value, Value]) -> Program:
    """Brings the sizes of tensors up to date, after a pass has replaced host scalars."""

    def rule(item: Any) -> Any:
        if isinstance(item, Tensor) and any(size in mapping for size in item.sizes):
            return replace(item, sizes=tuple(mapping.get(size, size) for size in item.sizes))
        return item

    return rebuild(program, rule)
