"""The state of one check: where it is in the source, its variables, and the operations made so far."""

from __future__ import annotations

import ast
import difflib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tilec.errors import CompileError, Location
from tilec.ir import Axis, DType, Op, Range, Value
from tilec.language import limits
from tilec.language.outer import OuterReads
from tilec.language.sizes import Size
from tilec.language.source import Function, Scope, Source
from tilec.language.values import Axes, Items, LoopTile, Tile, Unavailable, Watched, show_axes

MISSING: Any = object()


@dataclass(frozen=True)
class Place:
    """A variable, or one item of a list."""

    owner: Scope | Items = field(compare=False)
    key: Any
    identity: int

    @staticmethod
    def of(owner: Scope | Items, key: str | int) -> Place:
        return Place(owner, key, id(owner))

    def get(self) -> Any:
        return self.owner[self.key] if isinstance(self.owner, Items) else self._variable(self.owner)

    def _variable(self, scope: Scope) -> Any:
        return scope.variables[self.key] if self.key in scope.variables else MISSING

    def set(self, item: Any) -> None:
        if not isinstance(self.owner, Scope):
            self.owner[self.key] = item
        elif item is MISSING:
            del self.owner.variables[self.key]
        else:
            self.owner.variables[self.key] = item


@dataclass(eq=False)
class Region:
    """A block that runs at run time: the host program, a grid's body, a loop's or a branch."""

    number: int
    inlined: bool = False  # an arm of a conditional expression, whose operations join the block around it
    ops: list[Op] = field(default_factory=list)
    sizes: dict[Size, Value] = field(default_factory=dict)  # the expressions that were computed here
    before: dict[Place, Any] = field(default_factory=dict)  # what outer places held before it changed them
    changes: dict[Place, Any] = field(default_factory=dict)  # and what it left in them, once it is closed
    stale: list[tuple[Items, CompileError]] = field(default_factory=list)  # the outer lists that it made stale


@dataclass(frozen=True)
class Frame:
    source: Source
    scope: Scope
    caller: Location | None = None
    calls: tuple[ast.AST, ...] = ()  # the functions being inlined, outermost first
    loops: int = 0  # of this function, around the current statement

    def in_loop(self) -> Frame:
        return replace(self, loops=self.loops + 1)


class Names:
    """Hands out names that differ: `t`, `t_2`, `t_3`."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 1)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name] = 1
        return name


class Context:
    """With no `run_body` it only works out constants, as at the top level of a file."""

    def __init__(self, frame: Frame, node: ast.AST, run_body: Callable[[Context, Function], Any] | None = None) -> None:
        self.frame, self.node, self.run_body = frame, node, run_body
        self.outer = OuterReads()
        self.regions = [Region(0 if run_body else -1)]
        self.opened = self.regions[0].number
        self.in_grid = False
        self.operations = self.expansions = self.visits = 0
        self.writes = 0  # to variables and lists
        self.warned: set[ast.AST] = set()
        self.ruled: set[ast.AST] = set()  # the helpers whose gradient rules are being checked

        self.sizes: Mapping[str, int] = {}
        self.dimensions: dict[str, Value] = {}
        self.whole: set[str] = set()
        self.formulas: dict[Value, Size] = {}
        self.definitions: dict[Value, Op | Range] = {}  # but for the results of loops and branches
        self.loop_tiles: dict[Axis, LoopTile] = {}
        self.axis_names, self.tiling_names, self.tensor_names = Names(), Names(), Names()

    @property
    def location(self) -> Location:
        return self.frame.source.locate(self.node, self.frame.caller)

    def error(self, message: str, hint: str | None = None) -> CompileError:
        return CompileError(message, self.location, hint)

    def warn(self, message: str, hint: str) -> None:
        """Once for each place in the source, however often it is unrolled."""
        if self.node not in self.warned:
            self.warned.add(self.node)
            place = self.location
            text = f"`{ast.unparse(self.node).splitlines()[0]}` on line {place.line}: {message}; {hint}"
            warnings.warn_explicit(text, UserWarning, place.file, place.line, module="tilec")

    @contextmanager
    def at(self, node: ast.AST, frame: Frame | None = None) -> Iterator[None]:
        saved = self.node, self.frame
        self.node, self.frame = node, frame or self.frame
        try:
            yield
        finally:
            self.node, self.frame = saved

    def need_grid(self, what: str) -> None:
        if not self.in_grid:
            raise self.error(f"{what} must be inside a grid", "move it into `for ... in tc.grid(...):`")

    def need_host(self, what: str) -> None:
        if self.in_grid:
            raise self.error(f"{what} cannot be inside a grid", "move it out, to the top level of the kernel")

    def emit(self, kind: Callable[..., Op], *fields: Any) -> None:
        if self.run_body is None:
            raise self.error("only constants can be computed outside a kernel", "move this into the kernel")
        self.operations += 1
        self.afford(0)
        self.regions[-1].ops.append(kind(*fields, location=self.location))

    def make(self, kind: Callable[..., Op], dtype: DType, axes: Axes, *fields: Any) -> Tile:
        """Emits an operation with one result."""
        value = Value(dtype, tuple(axis for axis in axes if axis))
        elements = 1
        for axis in value.shape:
            elements *= axis.size or (axis.tiling and axis.tiling.fixed) or 1
        if elements > limits.TILE_ELEMENTS:
            raise self.error(
                f"a tile {show_axes(axes)} of {elements} elements is too large to hold "
                f"(the limit is {limits.TILE_ELEMENTS})",
                "tile its longest axis: loop with `for k in tc.tiles(...)` and index with `k` in place of `:`",
            )
        self.emit(kind, value, *fields)
        self.definitions[value] = self.regions[-1].ops[-1]
        return Tile(value, axes)

    def afford(self, operations: int) -> None:
        if self.operations + operations > limits.OPERATIONS:
            raise self.error(
                f"the kernel has more than {limits.OPERATIONS} operations once it is unrolled and inlined",
                "loop up to a dimension or an `int` parameter, which does not unroll",
            )

    def expand(self, count: int) -> None:
        """Accounts for unrolled iterations or inlined calls."""
        self.expansions += count
        if self.expansions > limits.EXPANSIONS:
            raise self.error(
                f"the kernel unrolls and inlines more than {limits.EXPANSIONS} times",
                "loop up to a dimension or an `int` parameter, which does not unroll",
            )

    def visit(self, count: int) -> None:
        """Accounts for items of lists and tuples that are about to be gone through."""
        self.visits += count
        if self.visits > limits.LIST_ITEMS:
            raise self.error(
                f"the kernel goes through more than {limits.LIST_ITEMS} items of lists and tuples",
                "keep large tables in tensors",
            )

    @contextmanager
    def region(self, inlined: bool = False) -> Iterator[Region]:
        """Collects a block. Its assignments to outer places are then undone, and left in `changes`."""
        if not inlined and sum(not each.inlined for each in self.regions) > limits.NESTED_BLOCKS:
            message = f"run-time loops and branches are nested more than {limits.NESTED_BLOCKS} deep"
            raise self.error(message, "join conditions with `and`, or choose with tc.where")
        self.opened += 1
        region = Region(self.opened, inlined)
        with self.inside(region):
            yield region
        for place, item in region.before.items():
            region.changes[place] = place.get()
            place.set(item)
        for items, _ in region.stale:
            items.stale = None

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        self.regions.append(region)
        try:
            yield
        finally:
            self.regions.pop()

    def predates_region(self, owner: Scope | Items) -> bool:
        return owner.born < self.regions[-1].number

    def write(self, place: Place, item: Any) -> None:
        self.writes += 1
        if self.predates_region(place.owner):
            self.regions[-1].before.setdefault(place, place.get())
        place.set(item)

    def make_stale(self, items: Items, error: CompileError) -> None:
        if items.born >= 0 and not items.stale:
            items.stale = error
            if self.predates_region(items):
                self.regions[-1].stale.append((items, error))

    def keep_stale(self, region: Region) -> None:
        """After a region that may have run, the lists that it made stale stay so."""
        for items, error in region.stale:
            self.make_stale(items, error)

    def read(self, item: Any) -> Any:
        """What a variable holds, for a use of it."""
        if isinstance(item, Unavailable):
            if item.error.location:
                raise item.error
            raise self.error(item.error.message, item.error.hint)
        if isinstance(item, Watched):
            item.read = True
            return item.item
        return item

    def new_list(self, items: Iterable[Any]) -> Items:
        made = Items(items)
        made.born = self.opened
        return made

    def new_scope(self, parent: Scope) -> Scope:
        return Scope({}, parent, born=self.opened)


def suggestion(name: str, known: Iterable[str], otherwise: str, prefix: str = "") -> str:
    candidates = [each for each in known if not each.startswith("__")]
    close = [each for each in candidates if each.lower() == name.lower()]
    close += difflib.get_close_matches(name, candidates, n=1)
    return f"did you mean `{prefix}{close[0]}`?" if close else otherwise
