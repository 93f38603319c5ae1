"""A program while it is being derived: its host scalars, its tensors and its grids, each open to additions.

A draft may define a value or a loop's axis any number of times, and a use means the nearest definition. So a step of
the derivation reuses operations as they are, and `tidy` makes them SSA again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import fields, replace
from typing import Any

from tilec.analysis.dataflow import Dataflow, closure
from tilec.errors import CompileError, Location
from tilec.ir import (
    F32,
    I64,
    Assert,
    Axis,
    Block,
    Const,
    DType,
    Empty,
    Grid,
    If,
    Load,
    Map,
    Op,
    Print,
    Program,
    Range,
    Require,
    Span,
    Store,
    Tensor,
    TileSize,
    Tiling,
    Value,
)
from tilec.ir.builder import Builder
from tilec.ir.verify import Checks, program_problems, refuse
from tilec.ir.walk import Operand, accessed, blocks, expand, ranges, results, walk
from tilec.passes.dead_code import remove_dead_code
from tilec.passes.simplify import simplify
from tilec.passes.specialise import tilings


class NotDifferentiable(CompileError):
    """No gradient can be derived, because of the operation at this place."""


def fresh_name(stem: str, taken: set[str]) -> str:
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    taken.add(name)
    return name


def ceil_div(build: Builder, value: Value, divisor: Value | int) -> Value:
    return build.map("floordiv", build.map("add", value, build.map("sub", divisor, 1)), divisor)


def only_sums(grid: Grid) -> bool:
    """Whether all its stores are atomic sums. It then loads nothing that it writes, and they may run in any order."""
    return all(op.atomic == "add" and op.value.dtype == F32 for op in walk(grid.body) if isinstance(op, Store))


class Draft:
    """Tensors are made anew by `tidy`, so what is remembered of one is kept under its name."""

    grids: list[Grid]

    def __init__(self, program: Program) -> None:
        self.names = {each.name for each in program.parameters}
        self.names |= {each.value.name for each in program.dimensions} | dict(program.whole).keys()
        self.tiling_names = {tiling.name for tiling in tilings(program)}
        self.mirrors: set[str] = set()  # gradients whose loads are transposed stores, and so free of races
        self.states: set[str] = set()  # the tapes of carried values
        self.pools: dict[str, Location] = {}  # see `tapes.Pool`; with the loop that each serves
        self._open(program)
        self.grids = [replace(grid, body=expand(grid.body, self._on_host)) for grid in self.grids]

    def _open(self, program: Program) -> None:
        self.program, self.parameters, self.returns = program, list(program.parameters), list(program.returned)
        self.host = Builder(program.location)
        self.requirements: list[Require] = []
        self.allocations: dict[Tensor, Empty] = {}
        self.grids = []
        self._tile_sizes: dict[Tiling, Value] = {}
        for op in program.body:
            if isinstance(op, (Const, TileSize, Map)):
                self.host.ops += self._on_host(op)
            elif isinstance(op, Require):
                self.requirements.append(op)
            elif isinstance(op, Empty):
                self.allocations[op.tensor] = op
                self.names.add(op.tensor.name)
            elif isinstance(op, Grid):
                self.grids.append(op)
            else:
                hint = "make the loop part of a grid, or attach a backward with `with_backward`"
                raise NotDifferentiable("no gradient is derived through a loop of launches", op.location, hint)

    def _on_host(self, op: Op) -> list[Op]:
        if isinstance(op, TileSize):
            self.host.emit(Const(op.result, op.tiling.fixed, location=op.location) if op.tiling.fixed else op)
            self._tile_sizes.setdefault(op.tiling, op.result)
        return [] if isinstance(op, (TileSize, Print, Assert)) else [op]

    def fork(self) -> Draft:
        """A copy that can change by itself."""
        other = copy(self)
        for name, value in vars(self).items():
            if isinstance(value, (list, dict, set)):
                setattr(other, name, value.copy())
        other.host = Builder(self.host.location)
        other.host.ops = list(self.host.ops)
        return other

    def step(self, each: Range | Axis) -> Value:
        """The host's value for the distance between a range's indices, or for the most elements of an axis."""
        axis = each.axis if isinstance(each, Range) else each
        tiling = axis and axis.tiling
        if not tiling or tiling.fixed:
            return self.host.const(tiling.fixed if tiling else axis.capacity if axis else 1, I64)  # type: ignore[arg-type]
        if tiling not in self._tile_sizes:
            self._tile_sizes[tiling] = self.host.define(TileSize(Value(I64), tiling, location=self.host.location))
        return self._tile_sizes[tiling]

    def count(self, build: Builder, each: Range) -> Value:
        length = build.map("maximum", build.map("sub", each.stop, each.start), 0)
        return ceil_div(build, length, self.step(each))

    def new_range(self, name: str, stop: Value | int, tiled: bool = False) -> Range:
        """A range from 0, which the host bounds."""
        axis = Axis(name, None, Tiling(fresh_name(name, self.tiling_names))) if tiled else None
        last = stop if isinstance(stop, Value) else self.host.const(stop, I64)
        return Range(Value(I64, name=name), self.host.const(0, I64), last, axis)

    def allocate(
        self, name: str, dtype: DType, sizes: Iterable[Value], location: Location, fill: Value | None = None
    ) -> Tensor:
        tensor = Tensor(fresh_name(name, self.names), dtype, tuple(sizes))
        self.allocations[tensor] = Empty(tensor, fill, location=location)
        return tensor

    def copying(self, source: Tensor, target: Tensor, location: Location) -> Grid:
        rank, build = len(source.sizes), Builder(location)
        over = [self.new_range("i", size, tiled=dim >= rank - 3) for dim, size in enumerate(source.sizes)]
        indices = tuple(Span(each.index, each.axis) if each.axis else each.index for each in over)
        shape = tuple(each.axis for each in over if each.axis)
        tile = build.define(Load(Value(source.dtype, shape), source, indices, location=location))
        build.emit(Store(target, indices, build.cast(tile, target.dtype), location=location))
        return Grid(tuple(over) or (self.new_range("i", 1),), build.finish(), location=location)

    def finish(self) -> Program:
        """The program as it stands. Each tensor is allocated just before the first grid that needs it."""
        body: list[Op] = [*self.host.ops, *self.requirements]
        waiting, axis_names = dict(self.allocations), set(self.names)
        for grid in self.grids:
            body += [waiting.pop(tensor) for tensor in accessed(grid.body) if tensor in waiting]
            body += renamed((grid,), {}, axis_names)
        body += [waiting.pop(tensor) for tensor in self.returns if tensor in waiting]
        return replace(self.program, parameters=tuple(self.parameters), body=tuple(body), returns=tuple(self.returns))

    def tidy(self, keep_grids: bool = False) -> None:
        """Simplifies, and drops the stores that nothing reads. Unless it is to `keep_grids`, idle ones go too."""
        program = _without_dead_stores(self.finish())
        program = _without_dead_stores(simplify(program))  # simplifying can leave a tape with no reader
        program = remove_dead_code(program)
        if Checks.after_every_pass:
            refuse(program_problems(program), after="a step of the derivation")
        self._open(program)
        self.grids = [grid for grid in self.grids if grid.body or keep_grids]


def _without_dead_stores(program: Program) -> Program:
    flow = Dataflow(program.body)
    needs: dict[Value | Tensor, tuple[Value | Tensor, ...]] = dict(flow.inputs.items())
    for op in walk(program.body):
        if isinstance(op, Load):
            needs[op.result] += (op.tensor,)
        elif isinstance(op, Store):
            needs[op.tensor] = (*needs.get(op.tensor, ()), *flow.needs(op))
    live = closure(program.returned, needs)
    body = expand(program.body, lambda op: [] if isinstance(op, (Store, Empty)) and op.tensor not in live else [op])
    return replace(program, body=body)


def renamed(block: Block, mapping: Mapping[Any, Any], axis_names: set[str] | None = None) -> Block:
    """`block` with values of its own, and with `mapping` applied to the values and axes from outside it."""
    return renamed_with_yields(block, (), mapping, axis_names)[0]


def renamed_with_yields(
    block: Block, yields: tuple[Any, ...], mapping: Mapping[Any, Any], axis_names: set[str] | None = None
) -> tuple[Block, tuple[Any, ...]]:
    """With `axis_names`, each loop also gets an axis of its own, under a name that is not among them."""
    scope = dict(mapping)
    ops = tuple(_renamed_op(op, scope, axis_names) for op in block)
    return ops, _used(yields, scope)


def _used(item: Any, scope: Mapping[Any, Any]) -> Any:
    if isinstance(item, (Value, Axis)):
        return scope.get(item, item)
    if isinstance(item, tuple):
        return tuple(_used(part, scope) for part in item)
    if isinstance(item, (Span, Operand)):
        return replace(item, **{each.name: _used(getattr(item, each.name), scope) for each in fields(item)})  # type: ignore[type-var, arg-type]
    return item


def _defined(value: Value, scope: dict[Any, Any]) -> Value:
    scope[value] = Value(value.dtype, _used(value.shape, scope), value.name)
    return scope[value]  # type: ignore[no-any-return]


def _renamed_op(op: Op, scope: dict[Any, Any], axis_names: set[str] | None) -> Op:
    changes: dict[str, Any] = {}
    if blocks(op):
        inner = dict(scope)
        if hasattr(op, "carried"):
            changes["carried"] = tuple(_defined(value, inner) for value in op.carried)
        opened = tuple(_opened(each, scope, inner, axis_names) for each in ranges(op))
        changes |= {"ranges": opened} if isinstance(op, Grid) else {"range": opened[0]} if opened else {}
        arms = (("then", "then_yields"), ("otherwise", "otherwise_yields"))
        for body, yields in arms if isinstance(op, If) else (("body", "yields"),):
            changes[body], last = renamed_with_yields(getattr(op, body), getattr(op, yields, ()), inner, axis_names)
            changes |= {yields: last} if hasattr(op, yields) else {}
    for each in fields(op):
        if each.name not in changes and each.name not in ("result", "results", "location"):
            changes[each.name] = _used(getattr(op, each.name), scope)
    made = tuple(_defined(value, scope) for value in results(op))
    changes |= {"result": made[0]} if hasattr(op, "result") else {"results": made} if made else {}
    return replace(op, **changes)


def _opened(each: Range, outer: Mapping[Any, Any], inner: dict[Any, Any], axis_names: set[str] | None) -> Range:
    axis = each.axis
    if axis:
        stem = axis.tiling.name if axis.tiling else axis.name
        inner[each.axis] = axis = axis if axis_names is None else replace(axis, name=fresh_name(stem, axis_names))
    start, stop = _used((each.start, each.stop), outer)
    return replace(each, index=_defined(each.index, inner), start=start, stop=stop, axis=axis)
