"""Proves that what a grid stores does not depend on the size of a loop's tiles, but for rounding.

The language promises that only of a kernel's results. Its intermediate values may depend on the tiles, and so may their
gradients. So the grids that come from one loop share its tile size, unless this proof frees them. The forward pass has
a schedule of its own, so it can hand the backward only what is free of every tile size.

A range is free if its tile is only used to name elements, or is summed over.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, TypeGuard

from tilec.analysis.rescaling import as_rescaled
from tilec.autodiff.draft import Draft, fresh_name
from tilec.ir import (
    Arrange,
    Block,
    Const,
    Dot,
    Fold,
    For,
    Grid,
    If,
    Iota,
    Load,
    Map,
    Op,
    Pick,
    Range,
    Reduce,
    Reshape,
    Scan,
    Span,
    Store,
    Tensor,
    TileSize,
    Tiling,
    Value,
    Window,
)
from tilec.ir.walk import accessed, defines, free_values, ranges, results, uses, walk, written
from tilec.passes.rebuild import rebuild

# How a value depends on the tile. Besides these, "sum", "max" and "min" are the tile's part of such a reduction over
# the range, and a value that the loop itself carries is its position, with the reduction that it gathers.
UNIFORM = "not at all"
START = "the tile's first index, plus something uniform"
LOCAL = "positions within the tile"
ELEMENT = "each element follows from its position in the whole range"
ZERO = "zeros, which count as uniform or as a part"

Kind = Hashable
_FOLDS = {"add": "sum", "sub": "sum", "maximum": "max", "minimum": "min"}


class _Dependent(Exception):
    """The proof failed."""


def is_free(draft: Draft, body: Block, each: Range) -> bool:
    """`each` is the range of the grid whose body this is, or of a loop in it."""
    if set(written(body)) & {op.tensor for op in walk(body) if isinstance(op, Load)}:
        return False
    try:
        _Proof(draft, each).follow(body, inside=each.index not in {v for op in walk(body) for v in defines(op)})
    except _Dependent:
        return False
    return True


def free_tensors(draft: Draft, tensors: list[Tensor]) -> list[Tensor]:
    """Those of a tidy draft's tensors whose sizes and contents are the same under every schedule."""
    found = []
    for tensor in tensors:
        part = draft.fork()
        part.returns = [tensor]
        part.tidy()
        scheduled: set[Value] = set()
        for op in part.host.ops:
            if isinstance(op, TileSize) or scheduled.intersection(uses(op)):
                scheduled.update(results(op))
        sizes = [size for each in (*part.returns, *accessed(tuple(part.grids))) for size in each.sizes]
        fills = [op.fill for op in part.allocations.values()]
        if scheduled.isdisjoint((*sizes, *fills, *free_values(tuple(part.grids)))):
            if all(is_free(part, grid.body, each) for grid in part.grids for each in _scheduled_ranges(grid)):
                found.append(tensor)
    return found


def separate_tilings(draft: Draft) -> None:
    """Gives each free range a tile size of its own, if it shares one with another grid."""
    users = Counter(tiling for grid in draft.grids for tiling in {_tiling(each) for each in _scheduled_ranges(grid)})
    for position, grid in enumerate(draft.grids):
        axes = {}
        for each in _scheduled_ranges(grid):
            if each.axis and users[_tiling(each)] > 1 and is_free(draft, grid.body, each):
                name = fresh_name(_tiling(each).name, draft.tiling_names)
                axes[each.axis] = replace(each.axis, tiling=Tiling(name))
        draft.grids[position] = _with_axes(grid, axes)


def _with_axes(grid: Grid, axes: dict[Any, Any]) -> Grid:
    def rule(item: Any) -> Any:
        if isinstance(item, Value) and item.shape:
            return replace(item, shape=tuple(axes.get(axis, axis) for axis in item.shape))
        return axes.get(item, item)

    return rebuild(grid, rule)


def _tiling(each: Range) -> Tiling:
    assert each.axis and each.axis.tiling
    return each.axis.tiling


def _scheduled_ranges(grid: Grid) -> list[Range]:
    return [each for op in walk((grid,)) for each in ranges(op) if each.axis and not _tiling(each).fixed]


def _require(holds: bool) -> None:
    if not holds:
        raise _Dependent


class _Proof:
    def __init__(self, draft: Draft, each: Range) -> None:
        self.range, self.axis = each, each.axis
        self.kinds: dict[Value, Kind] = {op.result: ZERO for op in draft.host.ops if _is_zero(op)}
        self.kinds[each.index] = START
        self.given: dict[Value, Kind] = {}

    def kind(self, value: Value) -> Kind:
        return self.kinds.get(value, UNIFORM)

    def is_plain(self, *values: Value) -> bool:
        return all(self.kind(value) in (UNIFORM, ZERO, ELEMENT) for value in values)

    def follow(self, block: Block, inside: bool) -> None:
        for op in block:
            _require(all(value.shape.count(self.axis) < 2 for value in results(op)))
            if isinstance(op, For):
                self._loop(op, inside)
            elif isinstance(op, If):
                _require(self.is_plain(op.condition))
                self.follow((*op.then, *op.otherwise), inside)
                for result, *either in zip(op.results, op.then_yields, op.otherwise_yields):
                    self.kinds[result] = self._joined(*map(self.kind, either))
            elif isinstance(op, Store):
                self._store(op, inside)
            else:
                for result in results(op):
                    self.kinds[result] = self.given.get(result) or self._result(op, result)

    def _joined(self, first: Kind, second: Kind) -> Kind:
        _require(first == second or (ZERO in (first, second) and {first, second} <= {ZERO, UNIFORM, ELEMENT, "sum"}))
        return second if first == ZERO else first

    def _loop(self, op: For, inside: bool) -> None:
        _require(self.is_plain(op.range.start, op.range.stop))
        if op.range.index is self.range.index:
            self._own_loop(op)
            return
        kinds = [self.kind(value) for value in op.initial]
        for attempt in range(2):  # what starts as zeros gets its kind from the first iteration
            self.kinds |= zip(op.carried, kinds)
            self.follow(op.body, inside)
            joined = [self._joined(kind, self.kind(value)) for kind, value in zip(kinds, op.yields)]
            if joined == kinds:
                break
            _require(not attempt)
            kinds = joined
        self.kinds |= zip(op.results, kinds)

    def _own_loop(self, op: For) -> None:
        _require(self.is_plain(*op.initial))
        folds: list[Kind] = [(at, None) for at in range(len(op.carried))]
        self.kinds |= zip(op.carried, folds)
        if rescaled := as_rescaled(op):  # it is a maximum, and then sums relative to that
            self.kinds[op.carried[rescaled.top]] = UNIFORM
            self.given = {found.product: folds[at] for at, found in rescaled.sums.items()}
            self.given |= {each.result: UNIFORM for each in op.body if _takes(each, op.carried[rescaled.top])}
        self.follow(op.body, inside=True)
        _require(not rescaled or self.kind(rescaled.offer) == "max")
        for at, value in enumerate(op.yields):
            kind = self.kind(value)
            _require((isinstance(kind, tuple) and kind[0] == at) or bool(rescaled and at == rescaled.top))

    def _indexed(self, op: Load | Store) -> None:
        for index in op.indices:
            if isinstance(index, Span) and index.axis == self.axis:
                _require(self.kind(index.offset) == START)
            else:
                _require(self.is_plain(index.offset if isinstance(index, Span) else index))

    def _store(self, op: Store, inside: bool) -> None:
        self._indexed(op)
        if self.axis in op.value.shape or not inside:
            _require(self.is_plain(op.value))
        else:
            _require(self.kind(op.value) == (op.atomic or "").replace("add", "sum"))

    def _result(self, op: Op, result: Value) -> Kind:
        kinds = [self.kind(value) for value in uses(op)]
        plain = ELEMENT if self.axis in result.shape else UNIFORM
        match op:
            case Load():
                self._indexed(op)
                return plain
            case Iota():
                return LOCAL if plain == ELEMENT else UNIFORM
            case Map():
                return self._mapped(op, kinds, plain)
            case Arrange() if kinds[0] in (ZERO, "sum"):
                _require(kinds[0] == ZERO or plain == UNIFORM)
                return kinds[0]
            case Reduce() if op.operand.shape[op.dim] == self.axis:
                _require(self.is_plain(op.operand))
                return op.kind
            case Reduce() if kinds[0] == op.kind:
                return op.kind
            case Dot():
                return self._product(op, kinds, plain)
            case Scan() | Pick() | Window() | Fold():
                _require(uses(op)[0].shape[op.dim] != self.axis)
            case Arrange() | Reduce() | Reshape() | Const():
                pass
            case _:
                _require(all(self.axis not in value.shape for value in uses(op)) and not isinstance(op, TileSize))
        _require(self.is_plain(*uses(op)))
        return plain

    def _product(self, op: Dot, kinds: list[Kind], plain: Kind) -> Kind:
        factors = self.is_plain(op.a) + self.is_plain(op.b)
        _require(factors == 2 or (factors == 1 and "sum" in kinds[:2] and plain == UNIFORM))
        product = "sum" if factors == 1 or op.a.shape[1] == self.axis else plain
        return self._folded("add", kinds[2], product) if op.accumulator else product

    def _folded(self, function: str, first: Kind, second: Kind) -> Kind:
        fold = _FOLDS[function]
        if isinstance(second, tuple) and function != "sub":
            first, second = second, first
        if isinstance(first, tuple):
            _require(second == fold and first[1] in (None, fold))
            return first[0], fold
        if {first, second} <= {UNIFORM, ELEMENT, ZERO}:
            return ELEMENT if ELEMENT in (first, second) else UNIFORM
        _require({first, second} <= ({fold, ZERO} if fold == "sum" else {fold}))
        return fold

    def _mapped(self, op: Map, kinds: list[Kind], plain: Kind) -> Kind:
        function, varying = op.function, [kind for kind in kinds if kind not in (UNIFORM, ZERO)]
        if self.is_plain(*op.operands):
            return plain
        if function in ("add", "sub") and varying == [START] and (function == "add" or kinds[0] == START):
            _require(not op.result.shape)
            return START
        if function == "add" and set(kinds) == {START, LOCAL}:
            return ELEMENT
        if function in _FOLDS:
            return self._folded(function, *kinds)
        if function == "cast":
            _require(op.result.dtype.kind == op.operands[0].dtype.kind and not op.result.dtype.saturation)
            return kinds[0]
        if function == "where":
            _require(kinds[0] == UNIFORM and set(kinds[1:]) <= {"sum", ZERO} and plain == UNIFORM)
            return "sum"
        is_linear = function in ("neg", "mul") or (function == "div" and kinds[0] == "sum")
        is_linear = is_linear and op.result.dtype.kind == "float"
        _require(is_linear and varying == ["sum"] and plain == UNIFORM)
        return "sum"


def _is_zero(op: Op) -> TypeGuard[Const]:
    return isinstance(op, Const) and op.value == 0


def _takes(op: Op, running: Value) -> TypeGuard[Map]:
    """Whether it is the maximum of `running` and something else."""
    return isinstance(op, Map) and op.function == "maximum" and running in op.operands
