"""The operations of the tile IR: typed, structured SSA.

The checker leaves nothing implicit. Axes of length one (`x[:, None]`) do not exist here, operands
of a `Map` are scalars or have exactly its shape, and every promotion is a `cast`: float arithmetic
is on f32 and integer arithmetic on i64, until `narrow` proves that i32 is enough.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from tilec.errors import NOWHERE, Location
from tilec.ir.types import Axis, DType, Tensor, Tiling, Value


@dataclass(frozen=True, eq=False)
class Op:
    """Fields named `result`, `results` and `carried` define values; all others use them.

    An operation declares its effects: the memory that it `reads` and `writes`, and whether it is `ordered`, which
    means that it matters for another reason, as a barrier or a check does. Those of its blocks are not included.
    """

    location: Location = field(default=NOWHERE, kw_only=True)
    ordered: ClassVar[bool] = False

    @property
    def reads(self) -> tuple[Hashable, ...]:
        """Tensors, and in a backend's plan also on-chip buffers."""
        return ()

    @property
    def writes(self) -> tuple[Hashable, ...]:
        return ()

    @property
    def has_effect(self) -> bool:
        """Whether it must run even if nothing uses its results."""
        return self.ordered or bool(self.writes)


Block = tuple[Op, ...]


@dataclass(frozen=True, eq=False)
class Const(Op):
    """A scalar constant."""

    result: Value
    value: bool | int | float


@dataclass(frozen=True, eq=False)
class TileSize(Op):
    """The size of a tiling's tiles, as an i64 scalar. `specialise` makes it a `Const`."""

    result: Value
    tiling: Tiling


@dataclass(frozen=True, eq=False)
class Map(Op):
    """An elementwise function from `functions.FUNCTIONS`. A `cast` or a `bitcast` goes to the result's dtype."""

    result: Value
    function: str
    operands: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Iota(Op):
    """0, 1, 2, ... along the result's one axis."""

    result: Value


@dataclass(frozen=True, eq=False)
class Arrange(Op):
    """Transposes and broadcasts: the operand's axis `i` becomes the result's axis `dims[i]`."""

    result: Value
    operand: Value
    dims: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Window(Op):
    """`result[i] = operand[i + offset]` along `dim`, from one axis of fixed size to another.

    Elements that fall outside the operand are unspecified, but those that a short tile lacks are zeros.
    A constant slice is a window, and `tc.cat` is a `where` over windows.
    """

    result: Value
    operand: Value
    dim: int
    offset: int


@dataclass(frozen=True, eq=False)
class Reshape(Op):
    """Splits axis `dim` into an outer and an inner one, or merges it with the next.

    The checker gives it whole axes whose lengths fit. After a pass they may differ by padding.
    """

    result: Value
    operand: Value
    dim: int

    @property
    def splits(self) -> bool:
        return len(self.result.shape) > len(self.operand.shape)

    @property
    def inner(self) -> Axis:
        return (self.result if self.splits else self.operand).shape[self.dim + 1]


@dataclass(frozen=True, eq=False)
class Pick(Op):
    """The slice at scalar `index` along `dim`, or zeros if there is no such real element."""

    result: Value
    operand: Value
    dim: int
    index: Value


@dataclass(frozen=True, eq=False)
class Dot(Op):
    """`a @ b + accumulator` on matrices of one float dtype, which gives f32, or of i8, which gives i32."""

    result: Value
    a: Value
    b: Value
    accumulator: Value | None = None
    tf32: bool = False


@dataclass(frozen=True, eq=False)
class Reduce(Op):
    """Removes `dim`. The operand is f32 or an integer, like the result. `max` and `min` keep NaN."""

    result: Value
    kind: Literal["sum", "max", "min"]
    operand: Value
    dim: int


def neutral(kind: str, dtype: DType) -> int | float:
    """What leaves a reduction of this kind as it is."""
    if kind == "sum":
        return 0.0 if dtype.kind == "float" else 0
    if dtype.kind == "float":
        return -math.inf if kind == "max" else math.inf
    return dtype.least if kind == "max" else dtype.greatest


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """The inclusive running sum along `dim`."""

    result: Value
    operand: Value
    dim: int
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Combiner:
    """An associative function on scalars, which need not commute. It names no value of the program around it.

    Its `parameters` are the parts of an earlier element, and then those of a later one.
    """

    parameters: tuple[Value, ...]
    steps: tuple[Const | Map, ...]
    yields: tuple[Value, ...]
    identity: tuple[bool | int | float, ...]


@dataclass(frozen=True, eq=False)
class Fold(Op):
    """Combines tiles of one shape along `dim`, in order: into their totals, or if `running` into an inclusive scan.

    With `reverse`, the last element is the earliest. `Reduce` and `Scan` are the folds whose algebra passes know.
    """

    results: tuple[Value, ...]
    operands: tuple[Value, ...]
    combiner: Combiner
    dim: int
    running: bool = False
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Mask(Op):
    """The operand with `fill` in the padding of `dim`. Only the `mask` pass makes these."""

    result: Value
    operand: Value
    dim: int
    fill: int | float


@dataclass(frozen=True, eq=False)
class Detach(Op):
    """The operand, through which no gradient flows. `specialise` drops it."""

    result: Value
    operand: Value


@dataclass(frozen=True, eq=False)
class GradientRule:
    """What `tc.gradient` gave one call of a helper. It is a closed function, which passes leave alone."""

    parameters: tuple[Value, ...]  # stand for the `outputs` and then the `inputs` of a `Custom`
    axes: tuple[Axis, ...]  # stand for its `axes`
    incoming: tuple[Value, ...]  # the gradient of each output
    body: Block
    gradients: tuple[Value | None, ...]  # of each input


@dataclass(frozen=True, eq=False)
class Custom(Op):
    """`outputs[position]`, whose gradient reaches `inputs` only by `rule`. `specialise` drops it."""

    result: Value
    position: int
    outputs: tuple[Value, ...]
    inputs: tuple[Value, ...]
    axes: tuple[Axis, ...]  # of the loops around it, as far as the rule uses them
    rule: GradientRule

    @property
    def operand(self) -> Value:
        return self.outputs[self.position]


@dataclass(frozen=True)
class Span:
    """The consecutive indices `offset, offset + 1, ...`, as many as `axis` holds."""

    offset: Value
    axis: Axis


# One for each axis of a tensor: a span, an integer scalar, or a vector of integers (a gather).
# Vectors along one axis pair up, and give that axis once, at the place of the first.
Index = Span | Value
Atomic = Literal["add", "max", "min"]


@dataclass(frozen=True, eq=False)
class Load(Op):
    """Has the axes of its spans and gather, in order. Zero out of range, and in any padding."""

    result: Value
    tensor: Tensor
    indices: tuple[Index, ...]

    @property
    def reads(self) -> tuple[Tensor]:
        return (self.tensor,)


@dataclass(frozen=True, eq=False)
class Store(Op):
    """`value` has the tensor's dtype and the shape of the same `Load`. Dropped out of range.

    An `atomic` store combines `value` with what is there, and any number of them may meet at an element.
    A grid that has one does nothing else to that tensor. Its "max" and "min" keep NaN.
    """

    tensor: Tensor
    indices: tuple[Index, ...]
    value: Value
    atomic: Atomic | None = None

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (self.tensor,) if self.atomic else ()

    @property
    def writes(self) -> tuple[Tensor]:
        return (self.tensor,)


@dataclass(frozen=True, eq=False)
class Print(Op):
    """Shows text and values, separated by spaces. A backend gets it only in a program for debugging."""

    parts: tuple[str | Value, ...]

    ordered = True


@dataclass(frozen=True, eq=False)
class Assert(Op):
    """Ends the launch with `text` unless a bool scalar holds. A backend gets it only in a program for debugging."""

    condition: Value
    text: str
    ordered = True


@dataclass(frozen=True)
class Range:
    """What one loop variable runs over: `start <= index < stop`, which may be empty.

    With no axis, `index` takes every integer. With one, it is the first index of each tile, so it
    steps by the axis's size, and the axis holds `min(size, stop - index)` real elements.
    `reverse` visits the same values from the last to the first. A pass sets `full` if it has chosen the bounds so
    that no tile is short, and `single` if so that there is at most one. The iterations of an `independent` loop are
    like a grid's: none writes an element that another reads or writes.
    """

    index: Value
    start: Value
    stop: Value
    axis: Axis | None = None
    reverse: bool = False
    full: bool = False
    independent: bool = False
    single: bool = False

    @property
    def step(self) -> int:
        return self.axis.capacity if self.axis else 1


@dataclass(frozen=True, eq=False)
class For(Op):
    """A sequential loop. `carried` start as `initial`, become `yields` after each iteration and end as `results`."""

    results: tuple[Value, ...]
    range: Range
    initial: tuple[Value, ...]
    carried: tuple[Value, ...]
    body: Block
    yields: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class If(Op):
    """A branch on a bool scalar."""

    results: tuple[Value, ...]
    condition: Value
    then: Block
    then_yields: tuple[Value, ...] = ()
    otherwise: Block = ()
    otherwise_yields: tuple[Value, ...] = ()


@dataclass(frozen=True, eq=False)
class Empty(Op):
    """Allocates a contiguous tensor. Host only. `fill` is an f32, i64 or bool scalar for every element.

    It may be given the memory of the workspace that `reuses` names, which has its dtype and sizes. The program has read
    each element of that for the last time before it writes the same element of this.
    """

    tensor: Tensor
    fill: Value | None = None
    reuses: str = ""
    ordered = True


@dataclass(frozen=True, eq=False)
class Require(Op):
    """Refuses the call unless a bool scalar holds. Host only. `text` says what was required."""

    condition: Value
    text: str
    ordered = True


@dataclass(frozen=True, eq=False)
class LoopIndex(Op):
    """The variable of a loop on the host, from `start` to `stop`. Its body is the grids that name it in their `loops`.

    They are consecutive. The host's scalars that depend on it are computed anew in each iteration.
    """

    result: Value
    start: Value
    stop: Value
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Grid(Op):
    """One launch: independent iterations over the product of `ranges`, the last one fastest.

    Host only. The body may use any scalar of the host program. In a lowered program, `position` says
    which of the schedule's grids gives the options; a launch that a pass added has none.
    """

    ranges: tuple[Range, ...]
    body: Block
    position: int | None = None
    loops: tuple[Value, ...] = ()  # the results of the `LoopIndex`es around it, outermost first
    ordered = True  # even an empty grid stays, because a schedule knows grids by their position


@dataclass(frozen=True)
class Dimension:
    """A named size, read at the call as `(tensor.shape[dim] - offset) // scale`."""

    value: Value
    tensor: Tensor
    dim: int
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Program:
    """A kernel, checked for one choice of dtypes, constants, absent arguments and whole dimensions.

    `body` is the host program: scalar `Const`, `TileSize`, `Map` and `LoopIndex`, `Empty`, `Require` and `Grid`.
    Every tensor's `sizes` are dimensions or are computed there, and a caller must compare the two.
    """

    name: str
    parameters: tuple[Tensor | Value, ...]  # the run-time arguments that are present, in order
    dimensions: tuple[Dimension, ...]
    whole: tuple[tuple[str, int], ...]  # the dimensions that this program is specialised on
    body: Block
    returns: Tensor | tuple[Tensor, ...] | None
    location: Location = NOWHERE
    debug: bool = False  # whether `Print` and `Assert` are to run on every backend

    @property
    def returned(self) -> tuple[Tensor, ...]:
        return (self.returns,) if isinstance(self.returns, Tensor) else self.returns or ()

    @property
    def new_results(self) -> list[Tensor]:
        """The results that are not among the arguments, each once."""
        return [each for each in dict.fromkeys(self.returned) if each not in self.parameters]
