"""The elementwise functions of `Map`, each defined once: type rule, meaning and spellings.

A spelling is a format string over operands that are plain names or literals. The `python` one is
also the meaning on scalars, so folding, the interpreter and emitted host code cannot disagree.
Every function is total: integer division by zero gives 0, and floats follow IEEE 754. A shift by
less than 0 or more than 63 shifts every bit out; the GPU spellings do not, so `narrow` guards them.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional

from tilec.ir.types import BF16, BOOL, F16, F32, DType

Number = bool | int | float

FLOAT, INT, NUMBER = ("float",), ("int",), ("float", "int")
BITS, ANY = ("int", "bool"), ("float", "int", "bool")


@dataclass(frozen=True)
class Function:
    name: str
    arity: int
    kinds: tuple[str, ...]  # of the operands, which have one dtype (but for the condition of `where`)
    tensor: Callable[..., torch.Tensor]  # the meaning, on torch tensors
    python: str  # may use `math` and `torch`
    triton: str  # may use `tl` and the functions of the Triton backend's prelude
    cutedsl: str  # may use the device functions of the CuTe DSL backend
    compares: bool = False  # the result is a bool
    commutes: bool = False
    keeps_zero: bool = False  # zeros in, zero out
    gives: DType | None = None  # if that is neither a bool nor the operands' dtype
    instructions: int = 1  # for an element, roughly. The cost models' rates cover those that take a few.

    @cached_property
    def scalar(self) -> Callable[..., Number]:
        """The meaning on Python numbers, before the result is fitted to its dtype."""
        names = "abc"[: self.arity]
        return eval(f"lambda {', '.join(names)}: {self.python.format(*names)}", {"math": math, "torch": torch})  # type: ignore[no-any-return]

    def result_dtype(self, dtypes: Sequence[DType]) -> DType:
        """The type rule of every function but the casts. A TypeError here is the compiler's own fault."""
        conditions, values = (dtypes[:1], dtypes[1:]) if self.name == "where" else ((), dtypes)
        well_typed = len(dtypes) == self.arity and len(set(values)) == 1 and values[0].kind in self.kinds
        if not well_typed or any(dtype != BOOL for dtype in conditions):
            raise TypeError(f"{self.name} does not take {tuple(dtypes)}")
        return BOOL if self.compares else self.gives or values[0]


def fit(value: Number, dtype: DType) -> Number:
    """`value` cast to `dtype`: floats round to nearest, integers wrap, and a float truncates to an integer."""
    if dtype.kind == "bool":
        return bool(value)
    if dtype.kind == "int":
        return (int(value) - dtype.least) % (1 << 8 * dtype.itemsize) + dtype.least if value - value == 0 else 0
    if dtype == F32 and abs(value) < 3e38:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    return convert(torch.tensor(float(value), dtype=torch.float64), dtype).item()


def convert(tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    """The meaning of `cast` on torch tensors."""
    if dtype.saturation:
        tensor = tensor.float().clamp(-dtype.saturation, dtype.saturation)
    return tensor.to(torch_dtype(dtype))


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.torch_name)  # type: ignore[no-any-return]


def _dividing(divide: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda a, b: divide(a, torch.where(b == 0, 1, b)) * (b != 0)


def _operator(
    name: str, symbol: str, kinds: tuple[str, ...], tensor: Callable[..., torch.Tensor], **traits: Any
) -> Function:
    spelling = f"{{0}} {symbol} {{1}}"
    return Function(name, 2, kinds, tensor, spelling, spelling, spelling, **traits)


def _comparison(name: str, symbol: str, device: str) -> Function:
    spelling, symmetric = f"{{0}} {symbol} {{1}}", name in ("eq", "ne")
    kinds, tensor = ANY if symmetric else NUMBER, getattr(torch, name)
    return Function(name, 2, kinds, tensor, spelling, spelling, device + "({0}, {1})", True, symmetric)


def _rounding(name: str, python: str, triton: str, cutedsl: str) -> Function:
    scalar = f"float({python}({{0}})) if math.isfinite({{0}}) else {{0}}"
    return Function(name, 1, FLOAT, getattr(torch, name), scalar, triton + "({0})", cutedsl + "({0})", keeps_zero=True)


def _field(dtype: DType) -> Function:
    """`and_xor`, as the bits of a 16-bit float. Only the CuTe DSL backend makes it, and only of tiles."""

    def tensor(word: torch.Tensor, mask: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
        return (word & mask ^ bits).to(torch.int16).view(torch_dtype(dtype))

    return Function(f"{dtype}_field", 3, INT, tensor, "", "", f"{dtype}_field({{0}}, {{1}}, {{2}})", gives=dtype)


NIBBLE_UNITS = {BF16: 0.25, F16: 1.0}
E2M1_BITS, E2M1_BIAS = -(1 << 31) | 7 << 22, 2.0**126  # its place in an f32, and the factor that this leaves out


def _nibble(dtype: DType) -> Function:
    """The lower or `upper` half of a byte, with some bits flipped, less `zero`, in `NIBBLE_UNITS`. Likewise."""

    def tensor(byte: torch.Tensor, upper: torch.Tensor, flips: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
        return ((byte >> 4 * upper & 15 ^ flips).float() - zero) * NIBBLE_UNITS[dtype]

    return Function(f"{dtype}_nibble", 4, INT, tensor, "", "", f"{dtype}_nibble({{}}, {{}}, {{}}, {{}})", gives=dtype)


def _e2m1(dtype: DType) -> Function:
    """The 4-bit float in the lower or `upper` half of a byte. Likewise."""

    def tensor(byte: torch.Tensor, upper: torch.Tensor) -> torch.Tensor:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=byte.device)
        return torch.cat([sizes, -sizes])[(byte >> 4 * upper & 15).long()]

    return Function(f"{dtype}_e2m1", 2, INT, tensor, "", "", f"{dtype}_e2m1({{0}}, {{1}})", gives=dtype)


_DEFINITIONS = (
    # Each user of `cast` spells it for itself, as it needs the result's dtype.
    Function("cast", 1, ANY, torch.clone, python="{0}", triton="{0}", cutedsl="{0}", keeps_zero=True),
    # Likewise. The host never computes one, and it is never folded.
    Function("bitcast", 1, NUMBER, torch.clone, python="{0}", triton="{0}", cutedsl="{0}"),
    _operator("add", "+", NUMBER, torch.add, commutes=True, keeps_zero=True),
    _operator("sub", "-", NUMBER, torch.sub, keeps_zero=True),
    _operator("mul", "*", NUMBER, torch.mul, commutes=True, keeps_zero=True),
    _operator("and", "&", BITS, torch.bitwise_and, commutes=True, keeps_zero=True),
    _operator("or", "|", BITS, torch.bitwise_or, commutes=True, keeps_zero=True),
    _operator("xor", "^", BITS, torch.bitwise_xor, commutes=True, keeps_zero=True),
    _comparison("eq", "==", "equal"),
    _comparison("ne", "!=", "not_equal"),
    _comparison("lt", "<", "less"),
    _comparison("le", "<=", "less_equal"),
    _comparison("gt", ">", "greater"),
    _comparison("ge", ">=", "greater_equal"),
    Function(
        "div", 2, FLOAT, torch.div,
        python="{0} / {1} if {1} else {0} * math.copysign(math.inf, {1})",
        triton="{0} / {1}",
        cutedsl="divide({0}, {1})",
    ),
    Function(
        "floordiv", 2, INT, _dividing(torch.floor_divide),
        python="{0} // {1} if {1} else 0",
        triton="floordiv({0}, {1})",
        cutedsl="floordiv({0}, {1})",
    ),
    Function(
        "mod", 2, INT, _dividing(torch.remainder),
        python="{0} % {1} if {1} else 0",
        triton="mod({0}, {1})",
        cutedsl="mod({0}, {1})",
    ),
    # Only passes make these two: no operand is negative, and a divisor is 0 only where nobody reads the result.
    Function(
        "udiv", 2, INT, _dividing(torch.floor_divide),
        python="{0} // {1} if {1} else 0",
        triton="{0} // {1}",
        cutedsl="udiv({0}, {1})",
    ),
    Function(
        "umod", 2, INT, _dividing(torch.remainder),
        python="{0} % {1} if {1} else 0",
        triton="{0} % {1}",
        cutedsl="umod({0}, {1})",
    ),
    # Only passes make this too: both operands fit in 32 bits without a sign, so one instruction multiplies them.
    Function("umul", 2, INT, torch.mul, "{0} * {1}", "{0} * {1}", "umul({0}, {1})", commutes=True, keeps_zero=True),
    # And this. ptxas would not join the two operations if both had a constant.
    Function(
        "and_xor", 3, INT, lambda a, b, c: a & b ^ c,
        python="{0} & {1} ^ {2}",
        triton="({0} & {1}) ^ {2}",
        cutedsl="and_xor({0}, {1}, {2})",
    ),
    *(function(dtype) for function in (_field, _nibble, _e2m1) for dtype in (BF16, F16)),
    # C's exact remainder, which has the sign of the dividend. torch's gives NaN if the quotient overflows its dtype.
    Function(
        "fmod", 2, FLOAT, lambda a, b: torch.fmod(a.double(), b.double()).to(a.dtype),
        python="math.fmod({0}, {1}) if {1} and math.isfinite({0}) else math.nan",
        triton="fmod({0}, {1})",
        cutedsl="fmod({0}, {1})",
    ),
    Function(
        "pow", 2, FLOAT, torch.pow,
        # Python's own power raises, or turns complex, outside this region.
        python="{0} ** {1} if 1e-9 < {0} < 1e9 and -30 < {1} < 30 else (torch.tensor({0}, dtype=float) ** {1}).item()",
        triton="power({0}, {1})",
        cutedsl="power({0}, {1})",
    ),
    Function("neg", 1, NUMBER, torch.neg, python="-{0}", triton="-{0}", cutedsl="negate({0})", keeps_zero=True),
    Function(
        "abs", 1, NUMBER, torch.abs, python="abs({0})", triton="tl.abs({0})", cutedsl="absolute({0})", keeps_zero=True
    ),
    Function(
        "not", 1, BITS, torch.bitwise_not,
        python="not {0} if isinstance({0}, bool) else ~{0}",
        triton="~{0}",
        cutedsl="invert({0})",
    ),
    Function(
        "shl", 2, INT, torch.bitwise_left_shift,
        python="{0} << {1} if 0 <= {1} < 64 else 0",
        triton="{0} << {1}",
        cutedsl="shl({0}, {1})",
    ),
    Function(
        "shr", 2, INT, torch.bitwise_right_shift,
        python="{0} >> {1} if 0 <= {1} < 64 else {0} >> 63",
        triton="{0} >> {1}",
        cutedsl="shr({0}, {1})",
    ),
    Function(
        "maximum", 2, NUMBER, torch.maximum,
        python="{0} if {0} > {1} or {0} != {0} else {1}",
        triton="tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
        cutedsl="maximum({0}, {1})",
        commutes=True, keeps_zero=True,
    ),
    Function(
        "minimum", 2, NUMBER, torch.minimum,
        python="{0} if {0} < {1} or {0} != {0} else {1}",
        triton="tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
        cutedsl="minimum({0}, {1})",
        commutes=True, keeps_zero=True,
    ),
    Function(
        "where", 3, ANY, torch.where,
        python="{1} if {0} else {2}",
        triton="tl.where({0}, {1}, {2})",
        cutedsl="where({0}, {1}, {2})",
    ),
    Function(
        "exp", 1, FLOAT, torch.exp,
        python="math.inf if {0} > 709 else math.exp({0})",
        triton="tl.exp2({0} * 1.4426950408889634)",
        cutedsl="exp2({0} * 1.4426950408889634)",
    ),
    Function(
        "exp2", 1, FLOAT, torch.exp2,
        python="math.inf if {0} > 1023 else 2.0 ** {0}",
        triton="tl.exp2({0})",
        cutedsl="exp2({0})",
    ),
    Function(
        "log", 1, FLOAT, torch.log,
        python="math.log({0}) if {0} > 0 else -math.inf if {0} == 0 else math.nan",
        triton="tl.log({0})",
        cutedsl="log2({0}) * 0.6931471805599453",
    ),
    Function(
        "sqrt", 1, FLOAT, torch.sqrt,
        python="math.sqrt({0}) if {0} >= 0 else math.nan",
        triton="tl.sqrt({0})",
        cutedsl="sqrt({0})",
        keeps_zero=True,
    ),
    Function(
        "rsqrt", 1, FLOAT, torch.rsqrt,
        python="{0} ** -0.5 if {0} > 0 else math.copysign(math.inf, {0}) if {0} == 0 else math.nan",
        triton="tl.rsqrt({0})",
        cutedsl="rsqrt({0})",
    ),
    Function(
        "log2", 1, FLOAT, torch.log2,
        python="math.log2({0}) if {0} > 0 else -math.inf if {0} == 0 else math.nan",
        triton="tl.log2({0})",
        cutedsl="log2({0})",
    ),
    Function(
        "log1p", 1, FLOAT, torch.log1p,
        python="math.log1p({0}) if {0} > -1 else -math.inf if {0} == -1 else math.nan",
        triton="tl.where({0} > 1e30, tl.log({0}), log1p({0}))",
        cutedsl="log1p({0})",
        instructions=16,
        keeps_zero=True,
    ),
    Function(
        "expm1", 1, FLOAT, torch.expm1,
        python="math.inf if {0} > 709 else math.expm1({0})",
        triton="expm1({0})",
        cutedsl="expm1({0})",
        instructions=11,
        keeps_zero=True,
    ),
    Function(
        "sin", 1, FLOAT, torch.sin,
        python="math.sin({0}) if math.isfinite({0}) else math.nan",
        triton="tl.sin({0})",
        cutedsl="sin({0})",
        instructions=20,
        keeps_zero=True,
    ),
    Function(
        "cos", 1, FLOAT, torch.cos,
        python="math.cos({0}) if math.isfinite({0}) else math.nan",
        triton="tl.cos({0})",
        cutedsl="cos({0})",
        instructions=20,
    ),
    Function(
        "erf", 1, FLOAT, torch.erf,
        python="math.erf({0})",
        triton="tl.erf({0})",
        cutedsl="erf({0})",
        instructions=20,
        keeps_zero=True,
    ),
    _rounding("floor", python="math.floor", triton="tl.floor", cutedsl="round_down"),
    _rounding("ceil", python="math.ceil", triton="tl.ceil", cutedsl="round_up"),
    _rounding("round", python="round", triton="round_to_even", cutedsl="round_to_even"),
    Function("tanh", 1, FLOAT, torch.tanh, "math.tanh({0})", triton="tanh({0})", cutedsl="tanh({0})", instructions=13),
    Function(
        "sigmoid", 1, FLOAT, torch.sigmoid,
        python="0.0 if {0} < -709 else 1 / (1 + math.exp(-{0}))",
        triton="1.0 / (1.0 + tl.exp2({0} * -1.4426950408889634))",
        cutedsl="rcp(1.0 + exp2({0} * -1.4426950408889634))",
    ),
    Function(
        "silu", 1, FLOAT, functional.silu,
        python="{0} * 0.0 if {0} < -709 else {0} / (1 + math.exp(-{0}))",
        triton="{0} / (1.0 + tl.exp2({0} * -1.4426950408889634))",
        cutedsl="{0} * rcp(1.0 + exp2({0} * -1.4426950408889634))",
        keeps_zero=True,
    ),
    Function(
        "gelu", 1, FLOAT, functional.gelu,
        python="0.5 * {0} * (1 + math.erf({0} * 0.7071067811865476))",
        triton="0.5 * {0} * (1.0 + tl.erf({0} * 0.7071067811865476))",
        cutedsl="0.5 * {0} * (1.0 + erf({0} * 0.7071067811865476))",
        instructions=24,
        keeps_zero=True,
    ),
    Function(
        "gelu_tanh", 1, FLOAT, lambda x: functional.gelu(x, approximate="tanh"),
        python="0.5 * {0} * (1 + math.tanh(0.7978845608028654 * {0} * (1 + 0.044715 * {0} * {0})))",
        # (1 + tanh(u)) / 2 is sigmoid(2u), which costs one exponential and does not cancel.
        triton="{0} / (1.0 + tl.exp2({0} * (-2.302208198144325 - 0.1029432395800235 * {0} * {0})))",
        cutedsl="{0} * rcp(1.0 + exp2({0} * (-2.302208198144325 - 0.1029432395800235 * {0} * {0})))",
        keeps_zero=True,
    ),
    Function(
        "softplus", 1, FLOAT, functional.softplus,
        python="{0} if {0} > 20 else math.log1p(math.exp({0}))",
        triton="tl.where({0} > 20.0, {0}, log1p(tl.exp2({0} * 1.4426950408889634)))",
        cutedsl="where(greater({0}, 20.0), {0}, log1p(exp2({0} * 1.4426950408889634)))",
        instructions=17,
    ),
)  # fmt: skip

FUNCTIONS: dict[str, Function] = {function.name: function for function in _DEFINITIONS}
