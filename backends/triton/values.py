"""How values are written in a Triton kernel: names, literals, and expressions that are used once."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable

from tilec.backends.naming import Names, Writer, literal, tuple_of
from tilec.backends.triton.plan import Plan
from tilec.ir import BF16, BOOL, E4M3, E5M2, E8M0, F16, F32, I8, I32, I64, U8, Axis, Combiner, DType, Shape, Value
from tilec.ir.functions import Number, fit

TYPES = {
    F32: "tl.float32",
    F16: "tl.float16",
    BF16: "tl.bfloat16",
    E4M3: "tl.float8e4nv",
    E5M2: "tl.float8e5",
    E8M0: "tl.uint8",  # Triton has no such type, so its bits are held
    I8: "tl.int8",
    U8: "tl.uint8",
    I32: "tl.int32",
    I64: "tl.int64",
    BOOL: "tl.int1",
}

_SMALLEST_NORMAL = 2.0**-126


def bracketed(text: str) -> str:
    """`text`, fit to be an operand."""
    node = ast.parse(text, mode="eval").body
    closed = isinstance(node, (ast.Name, ast.Call, ast.Subscript, ast.Constant)) or node.col_offset > 0
    return text if closed else f"({text})"


def stretched(text: str, dims: Iterable[int], rank: int) -> str:
    """A tile whose axes become `dims`, which are in order, among `rank` axes."""
    kept = list(dims)
    if len(kept) in (0, rank):
        return text
    return f"{bracketed(text)}[{', '.join(':' if dim in kept else 'None' for dim in range(rank))}]"


def converted(text: str, source: DType, dtype: DType) -> str:
    if source == dtype:
        return text
    if F32 not in (source, dtype) and (source.is_short_float or dtype.is_short_float):
        return converted(converted(text, source, F32), F32, dtype)
    if E8M0 in (source, dtype):
        return f"{'from' if source == E8M0 else 'to'}_e8m0({text})"
    return f"{bracketed(text)} != 0" if dtype == BOOL else f"{bracketed(text)}.to({TYPES[dtype]})"


def reinterpreted(text: str, dtype: DType) -> str:
    return f"{bracketed(text)}.to({TYPES[dtype]}, bitcast=True)"


def widened(dtype: DType) -> DType:
    """The dtype in which Triton sums such values, or takes one as an argument."""
    if dtype.kind == "float":
        return F32
    return I32 if dtype.itemsize == 1 else dtype


class Values:
    """Triton broadcasts by itself, so a stretched tile keeps its axes of length 1 until something needs it whole."""

    def __init__(self, plan: Plan, names: Names, writer: Writer) -> None:
        self.plan, self.names, self.writer = plan, names, writer
        self.texts: dict[Value, str] = {}
        self.present: dict[Value, frozenset[int]] = {}  # for a stretched tile, the dims that it really has
        self.combiners: dict[Combiner, str] = {}  # the names of their functions
        self.reals: dict[Axis, str] = {}  # the number of real elements of each axis that may have padding

    def shape(self, shape: Shape) -> str:
        return tuple_of(str(self.plan.size(axis)) for axis in shape)

    def full(self, shape: Shape, number: Number, dtype: DType) -> str:
        made = F32 if dtype.saturation else dtype  # Triton has no 8-bit constants
        return converted(f"tl.full({self.shape(shape)}, {literal(fit(number, dtype))}, {TYPES[made]})", made, dtype)

    def number(self, number: Number, dtype: DType) -> str:
        """A literal if Triton will give it the type of the value that it meets, else a typed scalar."""
        number = fit(number, dtype) if dtype != F32 or not _SMALLEST_NORMAL <= abs(number) < 3e38 else number
        ordinary = abs(number) < 2**31 if dtype.kind == "int" else number == 0 or abs(number) >= _SMALLEST_NORMAL
        return (
            literal(number)
            if dtype in (F32, I32, I64) and (ordinary or math.isnan(number))
            else self.full((), number, dtype)
        )

    def loose(self, value: Value) -> str:
        """An expression that broadcasts to `value`, and may be a literal."""
        if value in self.plan.constants:
            return self.number(self.plan.constants[value], value.dtype)
        return self.texts.get(value) or self.names.of(value)

    def typed(self, value: Value) -> str:
        """An expression that broadcasts to `value`, and has its dtype."""
        return (
            self.full((), self.plan.constants[value], value.dtype)
            if value in self.plan.constants
            else self.loose(value)
        )

    def whole(self, value: Value) -> str:
        """An expression with the dtype and the shape of `value`."""
        if len(self.dims(value)) < len(value.shape):
            return f"tl.broadcast_to({self.typed(value)}, {self.shape(value.shape)})"
        return self.typed(value)

    def dims(self, value: Value) -> frozenset[int]:
        return self.present.get(value, frozenset(range(len(value.shape))))

    def define(self, value: Value, text: str, hint: str) -> None:
        self.writer.line(f"{self.names.of(value, value.name or hint)} = {text}")

    def positions(self, axis: Axis) -> str:
        return f"tl.arange(0, {self.plan.size(axis)})"

    def real(self, axis: Axis) -> str | None:
        """A vector that is true for the real elements of an axis, or None if all are."""
        return None if self.plan.is_full(axis) else f"{self.positions(axis)} < {self.reals.get(axis, axis.capacity)}"
