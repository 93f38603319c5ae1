"""What an expression can be to the checker.

Besides these classes: Python's numbers, strings, None and tuples, which are known at compile time,
and `Size` expressions, which stay symbolic so that a dimension can still be taken whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tilec.errors import CompileError
from tilec.ir import DTYPES, Axis, DType, Tensor, Tiling, Value
from tilec.language.definition import Definition
from tilec.language.sizes import Size
from tilec.language.source import Function
from tilec.language.surface import Builtin

Axes = tuple[Axis | None, ...]

DTYPE_NAMES = ", ".join(f"tc.{dtype}" for dtype in DTYPES if dtype.kind != "bool")


@dataclass(frozen=True, repr=False, kw_only=True)
class Part(Axis):
    """Every `step`th element of a loop's tile from `first` on. If it was `split` off, other axes add to that place."""

    loop: Axis
    first: int
    step: int
    split: bool

    @staticmethod
    def of(loop: Axis, size: int, first: int, step: int, split: bool) -> Part:
        name = f"{loop}[{first}:{first + size * step}{f':{step}' * (step > 1)}]"
        return Part(name, size, loop=loop, first=first, step=step, split=split)


@dataclass(frozen=True, eq=False)
class Tile:
    """A run-time tile or scalar. `axes` are its value's, with None for each axis of length one."""

    value: Value
    axes: Axes

    @staticmethod
    def of(value: Value) -> Tile:
        return Tile(value, value.shape)

    @property
    def dtype(self) -> DType:
        return self.value.dtype


@dataclass(frozen=True, eq=False)
class IntOrFloat(Tile):
    """`2 ** n` or a result of it, which in Python is an integer or a float by the sign of `n`.

    Both are computed, and each use takes the one that it needs. `value` is the integer, with any fraction dropped.
    """

    real: Tile
    is_float: Tile | None  # None if `n` cannot be negative

    @property
    def integer(self) -> Tile:
        return Tile(self.value, self.axes)


@dataclass(frozen=True, eq=False)
class TensorRef:
    """A tensor, with its sizes as the source gave them."""

    tensor: Tensor
    sizes: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class PackedRef(TensorRef):
    """A tensor of integers, seen as the `packed` values that they hold. Its last size counts those."""

    packed: DType


@dataclass(frozen=True, eq=False)
class Elements:
    """`tensor[key]` as the first argument of an atomic, where it names a place and loads nothing."""

    ref: TensorRef
    key: Any


@dataclass(eq=False)
class SharedTiling:
    """What all uses of one `tc.tiles(...)` share. The tiling is made once a variable has named it."""

    fixed: int | None
    tiling: Tiling | None = None


@dataclass(frozen=True, eq=False)
class Tiles:
    start: Any
    stop: Any
    shared: SharedTiling
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Ragged:
    offsets: TensorRef
    shared: SharedTiling


@dataclass(frozen=True, eq=False)
class LoopTile:
    """The variable of a loop over tiles, moved by `offset`."""

    axis: Axis
    first: Tile
    tiles: Tiles
    offset: Any = 0


@dataclass(frozen=True, eq=False)
class IntRange:
    """A `range`."""

    start: Any
    stop: Any
    step: Any
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Launch:
    """A `tc.grid`."""

    parts: tuple[Tiles | IntRange | Ragged, ...]


class Items(list[Any]):
    """A list. `lists.py` says what partners and stale lists are."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self.born = self.last_used = -1  # how many regions had been opened by then; -1 outside any kernel
        self.changed = False
        self.partners: dict[int, Items] = {}  # by `id`
        self.stale: CompileError | None = None


class OneShot(tuple[Any, ...]):
    """What `zip`, `enumerate`, `reversed` or a generator expression gives: its items as they were when it was made."""

    start: Callable[[], Iterator[Any]]  # goes through them as they are now
    token: Items  # stale once the iterator has been used


@dataclass(frozen=True, eq=False)
class Method:
    owner: Any
    name: str


@dataclass(frozen=True, eq=False)
class Foreign:
    """A Python module or object that a decorated function mentions. Only its attributes can be read."""

    item: Any


class Package:
    """`tilec` itself, under whatever name it was imported."""


@dataclass(frozen=True, eq=False)
class Unavailable:
    """A variable that has no single value here. Reading it is the error."""

    error: CompileError


@dataclass(eq=False)
class Watched:
    """A variable as one iteration of a loop finds it. If it is never read, it need not be carried."""

    item: Any
    read: bool = False


def unwatched(item: Any) -> Any:
    return item.item if isinstance(item, Watched) else item


def is_number(item: object) -> bool:
    return isinstance(item, (int, float))


def is_numeric(item: object) -> bool:
    return isinstance(item, (int, float, Size, Tile))


def kind_of(item: Any) -> str:
    """Whether a numeric value is a "bool", an "int" or a "float"."""
    if isinstance(item, Tile):
        return item.dtype.kind
    return "bool" if isinstance(item, bool) else "float" if isinstance(item, float) else "int"


def axes_of(item: object) -> Axes:
    return item.axes if isinstance(item, Tile) else ()


def is_integer_scalar(item: object) -> bool:
    return is_numeric(item) and kind_of(item) == "int" and not axes_of(item)


def show_axes(axes: Axes) -> str:
    return f"[{', '.join(map(str, axes))}]"


_NOUNS: dict[type, str] = {
    Tiles: "a tc.tiles(...)",
    Ragged: "a tc.ragged(...)",
    IntRange: "a range",
    Launch: "a tc.grid(...)",
    Package: "the tilec module",
    Method: "a method that was not called",
    slice: "a slice",
    str: "a string",
}


def describe(item: Any) -> str:
    """A noun phrase for an error message."""
    if isinstance(item, Tile):
        return f"a tile {item.dtype}{show_axes(item.axes)}" if item.axes else f"a run-time {item.dtype} scalar"
    if isinstance(item, PackedRef):
        return f"the {item.packed} view of `{item.tensor.name}`"
    if isinstance(item, TensorRef):
        return f"the tensor `{item.tensor.name}`" if item.tensor.name else "a tensor"
    if isinstance(item, LoopTile):
        return f"the loop tile `{item.axis}`"
    if isinstance(item, Size):
        return f"the size `{item}`"
    if isinstance(item, (tuple, list)):
        return f"a {'tuple' if isinstance(item, tuple) else 'list'} of {len(item)}"
    if isinstance(item, (Function, Builtin)):
        return f"the function `{item}`"
    if isinstance(item, Definition):
        return f"the kernel `{item.name}`"
    if isinstance(item, int) and item.bit_length() > 128:
        return f"an integer of {item.bit_length()} bits"
    if isinstance(item, Foreign):
        return f"a Python {type(item.item).__name__}"
    return _NOUNS.get(type(item)) or f"`{item!r}`"
