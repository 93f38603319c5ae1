"""Reading and rebuilding operations of any kind, through their dataclass fields."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from tilec.ir.ops import Block, For, Grid, If, Index, Load, Op, Range, Span, Store
from tilec.ir.types import Axis, Shape, Tensor, Value

AnyOp = TypeVar("AnyOp", bound=Op)

_DEFINING = ("result", "results", "carried")
_BLOCKS = ("body", "then", "otherwise")


class Operand:
    """Base of a dataclass that is part of an operation and whose fields use values."""


_USING: dict[type, tuple[str, ...]] = {}


def _using_fields(kind: type) -> tuple[str, ...]:
    if kind not in _USING:
        _USING[kind] = tuple(f.name for f in fields(kind) if f.name not in (*_DEFINING, *_BLOCKS, "location"))
    return _USING[kind]


def _values_in(item: object) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from _values_in(part)
    elif isinstance(item, Range):
        yield from (item.start, item.stop)
    elif isinstance(item, (Span, Operand)):
        for name in _using_fields(type(item)):
            yield from _values_in(getattr(item, name))


def _substituted(item: Any, mapping: Mapping[Value, Value]) -> Any:
    if isinstance(item, Value):
        return mapping.get(item, item)
    if isinstance(item, tuple):
        return tuple(_substituted(part, mapping) for part in item)
    if isinstance(item, (Range, Span, Operand, Op)):
        changes = {name: _substituted(getattr(item, name), mapping) for name in _using_fields(type(item))}
        return replace(item, **changes)  # type: ignore[type-var]
    return item


def uses(op: Op) -> list[Value]:
    """The values that `op` itself names, yields included, without those used inside its blocks."""
    return [value for name in _using_fields(type(op)) for value in _values_in(getattr(op, name))]


def results(op: Op) -> tuple[Value, ...]:
    single = getattr(op, "result", None)
    return (single,) if single is not None else getattr(op, "results", ())


def ranges(op: Op) -> tuple[Range, ...]:
    return (op.range,) if isinstance(op, For) else op.ranges if isinstance(op, Grid) else ()


def defines(op: Op) -> tuple[Value, ...]:
    """The results of `op`, and the values that it binds for its blocks."""
    return (*results(op), *getattr(op, "carried", ()), *(each.index for each in ranges(op)))


def blocks(op: Op) -> tuple[Block, ...]:
    if isinstance(op, If):
        return op.then, op.otherwise
    return (op.body,) if isinstance(op, (For, Grid)) else ()


def walk(block: Iterable[Op]) -> Iterator[Op]:
    """Every operation in program order, a parent before its blocks."""
    for op in block:
        yield op
        for inner in blocks(op):
            yield from walk(inner)


def with_carried(loop: For, position: int, initial: Value, carried: Value, yielded: Value, result: Value) -> For:
    """The loop with another value carried in place of the one at `position`."""
    fields = {"initial": initial, "carried": carried, "yields": yielded, "results": result}
    old = {name: getattr(loop, name) for name in fields}
    new: dict[str, Any] = {name: (*old[name][:position], fields[name], *old[name][position + 1 :]) for name in fields}
    return replace(loop, **new)


def substitute(op: AnyOp, mapping: Mapping[Value, Value]) -> AnyOp:
    """`op` with its own uses replaced. Its blocks are left alone."""
    return _substituted(op, mapping)  # type: ignore[no-any-return]


def map_blocks(op: AnyOp, rewrite: Callable[[Block], Block]) -> AnyOp:
    if isinstance(op, If):
        return replace(op, then=rewrite(op.then), otherwise=rewrite(op.otherwise))  # type: ignore[return-value]
    if isinstance(op, (For, Grid)):
        return replace(op, body=rewrite(op.body))  # type: ignore[return-value]
    return op


def expand(block: Block, rule: Callable[[Op], Iterable[Op]]) -> Block:
    """Replaces each operation, innermost first, by the operations that `rule` gives for it."""
    return tuple(new for op in block for new in rule(map_blocks(op, lambda inner: expand(inner, rule))))


def definitions(block: Block) -> dict[Value, Op]:
    return {value: op for op in walk(block) for value in defines(op)}


def users(block: Block) -> dict[Value, list[Op]]:
    found: dict[Value, list[Op]] = {}
    for op in walk(block):
        for value in uses(op):
            found.setdefault(value, []).append(op)
    return found


def free_values(block: Block) -> list[Value]:
    """What `block` uses and does not define, in order of first use. Tensor sizes are not counted."""
    defined = definitions(block)
    return list(dict.fromkeys(value for op in walk(block) for value in uses(op) if value not in defined))


def axis_ranges(block: Block) -> dict[Axis, Range]:
    """The range that says how many real elements each tiled axis holds."""
    return {each.axis: each for op in walk(block) for each in ranges(op) if each.axis}


def accessed(block: Block) -> list[Tensor]:
    return _tensors(place for op in walk(block) for place in (*op.reads, *op.writes))


def read(block: Block) -> list[Tensor]:
    return _tensors(place for op in walk(block) for place in op.reads)


def written(block: Block) -> list[Tensor]:
    return _tensors(place for op in walk(block) for place in op.writes)


def sizes_along(block: Block, axis: Axis | None) -> list[Value]:
    """The sizes of the tensors' axes that a tile's axis indexes."""
    accesses = (op for op in walk(block) if isinstance(op, (Load, Store)))
    pairs = (pair for op in accesses for pair in zip(op.indices, op.tensor.sizes, strict=True))
    return list(dict.fromkeys(size for index, size in pairs if isinstance(index, Span) and index.axis == axis))


def mixed_atomics(body: Block) -> Iterator[tuple[Store, Load | Store]]:
    """Each access of a grid to a tensor that it also gives a different atomic, after that atomic."""
    accesses = [op for op in walk(body) if isinstance(op, (Load, Store))]
    atomics = {op.tensor: op for op in reversed(accesses) if isinstance(op, Store) and op.atomic}
    for op in accesses:
        store = atomics.get(op.tensor)
        if store and (isinstance(op, Load) or op.atomic != store.atomic):
            yield store, op


def _tensors(places: Iterable[Hashable]) -> list[Tensor]:
    return list(dict.fromkeys(place for place in places if isinstance(place, Tensor)))


def indexed_shape(indices: tuple[Index, ...]) -> Shape:
    axes = {
        dim: index.axis if isinstance(index, Span) else index.shape[0]
        for index, dim in zip(indices, tile_dims(indices), strict=True)
        if dim is not None
    }
    return tuple(axes.values())


def tile_dims(indices: tuple[Index, ...]) -> list[int | None]:
    """For each index of an access, the axis of the tile that it runs along. A scalar has none."""
    dims: dict[int | Shape, int] = {}
    keys = [position if isinstance(index, Span) else index.shape for position, index in enumerate(indices)]
    return [None if key == () else dims.setdefault(key, len(dims)) for key in keys]
