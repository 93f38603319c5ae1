"""The signature and the documentation of each function that a kernel calls. `builtins.py` says what they do."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, cast

from tilec.ir import F32, DType
from tilec.language.surface import AnyFunction, Builtin

# Axes and dtypes are checked when a kernel is compiled, so a type checker is not asked to follow them.
Tile: TypeAlias = Any  # a tile, a scalar or a number
Tensor: TypeAlias = Any
Integer: TypeAlias = Any  # a number, a dimension or an integer scalar
Shape: TypeAlias = Sequence[Any]  # of loop tiles, dimensions and numbers
Axes: TypeAlias = int | Sequence[int] | None


def _builtin(function: AnyFunction) -> AnyFunction:
    builtin = Builtin(function.__name__)
    # An export's loader knows a function by its `__name__`, and its manifest says "tc.silu".
    vars(builtin).update(__name__=repr(builtin), __doc__=function.__doc__, __signature__=inspect.signature(function))
    return cast(AnyFunction, builtin)


# Outside the grids


@_builtin
def empty(shape: Shape, dtype: DType = F32) -> Tensor:
    """A new contiguous tensor, as a result or a workspace."""


@_builtin
def require(condition: Tile, message: str | None = None) -> None:
    """Refuses the call unless `condition` holds, before anything is written. The compiler may then assume it."""


@_builtin
def grid(*axes: Any) -> Iterable[Any]:
    """One launch of independent iterations. An axis is an integer, a `range`, a `tc.tiles` or a `tc.ragged`."""


@_builtin
def tiles(start: Integer, stop: Integer = None, /, *, size: Integer = None) -> Any:
    """Consecutive tiles from 0 to `start`, or from `start` to `stop`. Without `size`, the schedule sizes them."""


@_builtin
def ragged(offsets: Tensor, *, size: Integer = None) -> Any:
    """An axis of a grid that gives `(e, m)` for each tile `m` of each segment `offsets[e] : offsets[e + 1]`."""


# Making tiles


@_builtin
def zeros(shape: Shape, dtype: DType = F32) -> Tile:
    """A tile of zeros; outside the grids, a new tensor of them."""


@_builtin
def full(shape: Shape, value: Tile, dtype: DType = F32) -> Tile:
    """A tile filled with `value`; outside the grids, a new tensor filled with it."""


@_builtin
def arange(size: Integer) -> Tile:
    """The integers from 0 to `size - 1`, along a whole axis."""


@_builtin
def rand(seed: Tile, index: Tile) -> Tile:
    """A uniform f32 in [0, 1) for each integer `index`. It depends on nothing but that and `seed`."""


@_builtin
def cat(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Joins tiles along a whole axis."""


@_builtin
def stack(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Joins tiles along a new axis."""


# Across the elements of a tile


@_builtin
def dot(a: Tile, b: Tile, precision: Literal["f32", "tf32"] = "f32") -> Tile:
    """`a @ b`. With "tf32", operands of f32 may be rounded for the tensor cores."""


@_builtin
def sum(tile: Tile, axis: Axes = None, keepdim: bool = False) -> Tile:
    """The sum over one axis, several or all."""


@_builtin
def max(tile: Tile, axis: Axes = None, keepdim: bool = False) -> Tile:
    """The greatest element over one axis, several or all. It keeps NaN."""


@_builtin
def min(tile: Tile, axis: Axes = None, keepdim: bool = False) -> Tile:
    """The least element over one axis, several or all. It keeps NaN."""


@_builtin
def argmax(x: Tile, axis: int | None = None, keepdim: bool = False) -> Tile:
    """The position within the tile of the first greatest element, or of the first NaN."""


@_builtin
def argmin(x: Tile, axis: int | None = None, keepdim: bool = False) -> Tile:
    """The position within the tile of the first least element, or of the first NaN."""


@_builtin
def topk(x: Tile, k: Integer, axis: int = -1) -> tuple[Tile, Tile]:
    """The `k` greatest elements, largest first, and their positions within the tile."""


@_builtin
def cumsum(tile: Tile, axis: int | None = None, reverse: bool = False) -> Tile:
    """The inclusive running sum within the tile."""


@_builtin
def scan(combine: Callable[[Any, Any], Any], x: Tile, axis: int, identity: Any, reverse: bool = False) -> Tile:
    """The inclusive scan by an associative `combine(earlier, later)`. `x` and `identity` may be tuples."""


@_builtin
def reduce(combine: Callable[[Any, Any], Any], x: Tile, axis: int, identity: Any, keepdim: bool = False) -> Tile:
    """Combines the elements in order by an associative `combine(earlier, later)`. `x` and `identity` may be tuples."""


# Atomics


@_builtin
def atomic_add(elements: Tile, /, value: Tile) -> None:
    """Adds to elements of a tensor, as in `tc.atomic_add(out[ids[m], n], x)`. Any iterations may meet at one."""


@_builtin
def atomic_max(elements: Tile, /, value: Tile) -> None:
    """Raises elements of a tensor to at least `value`. Any iterations may meet at one."""


@_builtin
def atomic_min(elements: Tile, /, value: Tile) -> None:
    """Lowers elements of a tensor to at most `value`. Any iterations may meet at one."""


# Element by element


@_builtin
def detach(x: Tile) -> Tile:
    """`x`, through which no gradient flows."""


@_builtin
def where(condition: Tile, chosen: Tile, otherwise: Tile) -> Tile:
    """`chosen` where `condition` holds, and `otherwise` elsewhere."""


@_builtin
def maximum(a: Tile, b: Tile) -> Tile:
    """The greater of two values. It keeps NaN."""


@_builtin
def minimum(a: Tile, b: Tile) -> Tile:
    """The lesser of two values. It keeps NaN."""


@_builtin
def bitcast(x: Tile, dtype: DType) -> Tile:
    """The same bits as another dtype of the same size."""


@_builtin
def abs(x: Tile) -> Tile:
    """The absolute value."""


@_builtin
def exp(x: Tile) -> Tile:
    """e to the power `x`."""


@_builtin
def exp2(x: Tile) -> Tile:
    """2 to the power `x`."""


@_builtin
def expm1(x: Tile) -> Tile:
    """`exp(x) - 1`, accurate near zero."""


@_builtin
def log(x: Tile) -> Tile:
    """The natural logarithm."""


@_builtin
def log2(x: Tile) -> Tile:
    """The logarithm to base 2."""


@_builtin
def log1p(x: Tile) -> Tile:
    """`log(1 + x)`, accurate near zero."""


@_builtin
def sqrt(x: Tile) -> Tile:
    """The square root."""


@_builtin
def rsqrt(x: Tile) -> Tile:
    """`1 / sqrt(x)`."""


@_builtin
def sin(x: Tile) -> Tile:
    """The sine of an angle in radians."""


@_builtin
def cos(x: Tile) -> Tile:
    """The cosine of an angle in radians."""


@_builtin
def erf(x: Tile) -> Tile:
    """The error function."""


@_builtin
def tanh(x: Tile) -> Tile:
    """The hyperbolic tangent."""


@_builtin
def sigmoid(x: Tile) -> Tile:
    """`1 / (1 + exp(-x))`."""


@_builtin
def silu(x: Tile) -> Tile:
    """`x * sigmoid(x)`."""


@_builtin
def gelu(x: Tile) -> Tile:
    """The exact GELU, by `erf`."""


@_builtin
def gelu_tanh(x: Tile) -> Tile:
    """GELU's approximation by `tanh`."""


@_builtin
def softplus(x: Tile) -> Tile:
    """`log(1 + exp(x))`, and `x` itself above 20."""


@_builtin
def floor(x: Tile) -> Tile:
    """Rounds down."""


@_builtin
def ceil(x: Tile) -> Tile:
    """Rounds up."""


@_builtin
def round(x: Tile) -> Tile:
    """Rounds to the nearest integer, and ties to the even one."""
