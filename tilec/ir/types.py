"""What a value of the tile IR can be: element types, axes, values and tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DType:
    name: str
    kind: Literal["float", "int", "bool"]
    itemsize: int
    torch_name: str
    saturation: float | None = None  # a conversion gives this for anything larger, infinity included
    signed: bool = True

    @property
    def is_short_float(self) -> bool:
        """Such values are stored, selected and multiplied as matrices. All other arithmetic is on f32."""
        return self.kind == "float" and self.itemsize < 4

    @property
    def is_short(self) -> bool:
        """Whether it is a short float, or an 8-bit integer, on which likewise no arithmetic is done."""
        return self.kind != "bool" and self.itemsize < 4

    @property
    def least(self) -> int:
        """Of an integer dtype."""
        return -(1 << 8 * self.itemsize - 1) if self.signed else 0

    @property
    def greatest(self) -> int:
        return self.least + (1 << 8 * self.itemsize) - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """Dtypes are compared with `is`, so a copy or a pickle must give the constant below."""
        return self.name.upper()


F32 = DType("f32", "float", 4, "float32")
F16 = DType("f16", "float", 2, "float16")
BF16 = DType("bf16", "float", 2, "bfloat16")
E4M3 = DType("e4m3", "float", 1, "float8_e4m3fn", saturation=448.0)
E5M2 = DType("e5m2", "float", 1, "float8_e5m2", saturation=57344.0)
E8M0 = DType("e8m0", "float", 1, "float8_e8m0fnu", saturation=2.0**127, signed=False)
I8 = DType("i8", "int", 1, "int8")
U8 = DType("u8", "int", 1, "uint8", signed=False)
I32 = DType("i32", "int", 4, "int32")
I64 = DType("i64", "int", 8, "int64")
BOOL = DType("bool", "bool", 1, "bool")
DTYPES = (F32, F16, BF16, E4M3, E5M2, E8M0, I8, U8, I32, I64, BOOL)

PRODUCTS = {**dict.fromkeys((F32, F16, BF16, E4M3, E5M2), F32), I8: I32}  # the dtype of a dot, by its operands'
# No value or tensor has these. The checker unpacks the integers that hold them.
U4 = DType("u4", "int", 1, "uint4", signed=False)
I4 = DType("i4", "int", 1, "int4")
E2M1 = DType("e2m1", "float", 1, "float4_e2m1fn_x2")
PACKED = (U4, I4, E2M1)


@dataclass(frozen=True)
class Tiling:
    """One `tc.tiles(...)`. Its name, unique in the program, is its key in a schedule."""

    name: str
    fixed: int | None = None  # the author's `size=`


@dataclass(frozen=True)
class Axis:
    """An axis of a tile: a dimension taken whole, or the tiles of one loop.

    `size` is the most elements it holds. A whole axis always holds that many. A tiled axis has no
    size until `specialise` gives it the schedule's, and holds fewer at the edge of its `Range`.
    Each loop over tiles has an axis of its own, with a name that is unique in the program.
    """

    name: str
    size: int | None = None
    tiling: Tiling | None = None
    groups: tuple[Axis, int] | None = None  # if it has an element for every so many of another axis

    @property
    def capacity(self) -> int:
        assert self.size is not None, f"axis {self.name} is not specialised"
        return self.size

    def __repr__(self) -> str:
        return self.name


Shape = tuple[Axis, ...]


@dataclass(frozen=True, eq=False)
class Value:
    """An SSA value: a tile, or a scalar if its shape is empty. `name` is a hint for printing."""

    dtype: DType
    shape: Shape = ()
    name: str = ""


@dataclass(frozen=True, eq=False)
class Tensor:
    """Global memory: an argument or a `tc.empty`. Its sizes are scalars of the host program."""

    name: str
    dtype: DType
    sizes: tuple[Value, ...]
