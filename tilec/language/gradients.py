"""What steers derived gradients: `tc.detach`, and the rules that `tc.gradient` gives to helpers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tilec.ir import F32, Block, Custom, Detach, GradientRule, Value
from tilec.ir.walk import accessed, axis_ranges, defines, definitions, free_values, walk
from tilec.language.coercion import fit, need_numeric
from tilec.language.context import Context
from tilec.language.values import IntOrFloat, Tile, describe


def _is_float(item: Any) -> bool:
    return isinstance(item, Tile) and not isinstance(item, IntOrFloat) and item.dtype.kind == "float"


def _floats(item: Any) -> Iterator[Tile]:
    if isinstance(item, (tuple, list)):
        for part in item:
            yield from _floats(part)
    elif _is_float(item):
        yield item


def _mapped(cx: Context, function: Callable[[Tile], Tile], item: Any) -> Any:
    """`item` with each float tile replaced, at any depth of its tuples and lists."""
    if isinstance(item, (tuple, list)) and any(_floats(item)):
        parts = [_mapped(cx, function, part) for part in item]
        return tuple(parts) if isinstance(item, tuple) else cx.new_list(parts)
    return function(item) if _is_float(item) else item


def detach(cx: Context, item: Any, /, *, strict: bool = True) -> Any:
    if strict and not isinstance(item, (tuple, list)):
        need_numeric(cx, item)
    if not cx.in_grid:  # the host's floats have no gradient anyway
        return item
    return _mapped(cx, lambda tile: cx.make(Detach, tile.dtype, tile.axes, tile.value), item)


def with_rule(cx: Context, name: str, arguments: list[Any], result: Any, run_rule: Callable[[Any], Any]) -> Any:
    """A helper's `result`, tied to its `arguments` by the rule, which is checked here on a gradient like the result."""
    outputs = tuple(tile.value for tile in _floats(result))
    incoming = _mapped(cx, lambda tile: Tile(Value(F32, tile.value.shape, "grad"), tile.axes), result)
    with cx.region() as region:
        returned = run_rule(incoming)
        pairs = list(_paired(cx, name, arguments, [returned] if len(arguments) == 1 else returned))
    body, seeds = tuple(region.ops), tuple(tile.value for tile in _floats(incoming))
    if tensors := accessed(body):
        message = f"the gradient of `{name}` accesses the tensor `{tensors[0].name}`"
        raise cx.error(message, "load the tile before the call, and pass it to the helper")
    own = {*definitions(body), *seeds, *outputs, *(value for value, _ in pairs)}
    used = [*free_values(body), *(gradient for _, gradient in pairs if gradient)]
    pairs += [(value, None) for value in dict.fromkeys(used) if value not in own]
    inputs = tuple(value for value, _ in pairs)
    axes = _outer_axes(body, (*outputs, *inputs))
    rule = GradientRule((*outputs, *inputs), axes, seeds, body, tuple(gradient for _, gradient in pairs))
    positions = iter(range(len(outputs)))
    return _mapped(
        cx, lambda tile: cx.make(Custom, tile.dtype, tile.axes, next(positions), outputs, inputs, axes, rule), result
    )


def _paired(cx: Context, name: str, argument: Any, gradient: Any) -> Iterator[tuple[Value, Value | None]]:
    """Each float tile of an argument, with the gradient that the rule gave it."""
    if gradient is None:
        yield from ((tile.value, None) for tile in _floats(argument))
    elif isinstance(argument, (tuple, list)):
        if not isinstance(gradient, (tuple, list)) or len(gradient) != len(argument):
            message = f"the gradient of `{name}` gives {describe(gradient)} for {len(argument)} values"
            raise cx.error(message, "return a gradient, or None, for each of the helper's parameters")
        for pair in zip(argument, gradient):
            yield from _paired(cx, name, *pair)
    elif _is_float(argument):
        yield argument.value, fit(cx, gradient, F32, argument.axes, f"the axes of `{name}`'s argument").value


def _outer_axes(body: Block, parameters: tuple[Value, ...]) -> tuple[Any, ...]:
    values = (*parameters, *(value for op in walk(body) for value in defines(op)))
    inner = axis_ranges(body)
    return tuple(dict.fromkeys(axis for value in values for axis in value.shape if axis.tiling and axis not in inner))
