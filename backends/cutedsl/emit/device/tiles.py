"""One thread's part of a tile, and the functions that apply to each element."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cutlass.cute as cute
import numpy as np
from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, scf

from tilec.backends.cutedsl.emit.device.scalars import (
    Half,
    Scalar,
    choose,
    convert,
    differs,
    extreme,
    floored,
    from_words,
    instruction,
    operation,
    pack,
    pack_bytes,
    ptx,
    to_words,
    typed,
    unpack_bytes,
    unsigned,
    widen,
)
from tilec.backends.cutedsl.emit.device.source_lines import source_location

# For each axis, the digits of its index, the least significant first. A digit is (size, stride):
# it counts threads that are `stride` apart, or registers if the stride is 0.
Digits = tuple[tuple[int, int], ...]
Layout = tuple[Digits, ...]


def elementwise(function: Callable[..., Scalar]) -> Callable[..., Any]:
    """Lifts a function of registers to tiles. What a broadcast repeats is computed once."""

    def lifted(*operands: Any) -> Any:
        tiles = [x for x in operands if isinstance(x, Tile)]
        if not tiles:
            return function(*operands)
        count = tiles[0].registers.size
        columns = [list(x.registers.flat) if isinstance(x, Tile) else [x] * count for x in operands]
        rows = {tuple(map(id, row)): row for row in zip(*columns, strict=True)}
        results = {key: function(*row) for key, row in rows.items()}
        return Tile([results[tuple(map(id, row))] for row in zip(*columns, strict=True)], tiles[0].registers.shape)

    return lifted


def binary(function: Callable[[Scalar, Scalar], Scalar]) -> tuple[Any, Any]:
    return elementwise(lambda a, b: function(typed(a), b)), elementwise(lambda b, a: function(typed(a), b))


class Tile:
    """The registers that hold this thread's elements, as an array with the tile's axes."""

    def __init__(self, registers: Any, shape: tuple[int, ...]) -> None:
        self.registers = np.fromiter(registers, object, math.prod(shape)).reshape(shape)

    __add__, __radd__ = binary(operator.add)
    __sub__, __rsub__ = binary(operator.sub)
    __mul__, __rmul__ = binary(operator.mul)
    __and__, __rand__ = binary(operator.and_)
    __or__, __ror__ = binary(operator.or_)
    __xor__, __rxor__ = binary(operator.xor)


def from_array(registers: Any) -> Any:
    return Tile(registers.flat, registers.shape) if registers.ndim else registers.item()


def as_array(x: Any) -> Any:
    return (x if isinstance(x, Tile) else Tile([typed(x)], ())).registers


def fragment_shape(layout: Layout) -> tuple[int, ...]:
    return tuple(math.prod(size for size, stride in axis if not stride) for axis in layout)


def digit_of(thread: Any, size: int, stride: int) -> Any:
    if size & (size - 1) or stride & (stride - 1):
        return thread // stride % size
    return (thread >> stride.bit_length() - 1) & size - 1


def thread_index(axis: Digits, thread: Any) -> Any:
    """The index of the thread's first element along an axis."""
    index, weight = thread * 0, 1
    for size, stride in axis:
        if stride:
            index = index + digit_of(thread, size, stride) * weight
        weight *= size
    return index


def register_indices(axis: Digits) -> list[int]:
    """How far each of a thread's elements lies beyond its first."""
    indices, weight = [0], 1
    for size, stride in axis:
        if not stride:
            indices = [index + digit * weight for digit in range(size) for index in indices]
        weight *= size
    return indices


def runs(shape: tuple[int, ...], dim: int | None, vector: int) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each vector of a fragment: the position of its first register, and an index for all of them."""
    for first in itertools.product(*(range(0, n, vector if d == dim else 1) for d, n in enumerate(shape))):
        yield first, (*(slice(i, i + (vector if d == dim else 1)) for d, i in enumerate(first)), ...)


def subtile(x: Tile, dim: int, first: int, count: int) -> Any:
    """`count` of the thread's registers along `dim`. Beyond either end, the nearest register stands in."""
    return from_array(x.registers.take(range(first, first + count), dim, mode="clip"))


def iota(layout: Layout, thread: Scalar) -> Tile:
    first = thread_index(layout[0], thread if any(stride for _, stride in layout[0]) else Int32(0))
    return Tile((first + index for index in register_indices(layout[0])), fragment_shape(layout))


def arrange(x: Any, dims: tuple[int, ...], layout: Layout) -> Tile:
    """Transposes and broadcasts, which moves nothing: axis `i` of `x` becomes axis `dims[i]`."""
    shape = fragment_shape(layout)
    ordered = as_array(x).transpose(np.argsort(dims).astype(int))
    unbroadcast = [size if dim in dims else 1 for dim, size in enumerate(shape)]
    return from_array(np.broadcast_to(ordered.reshape(unbroadcast), shape))


def reshape(x: Tile, layout: Layout) -> Tile:
    """Splits or merges axes, which moves nothing: the layouts have the same digits."""
    return Tile(x.registers.flat, fragment_shape(layout))


@contextmanager
def when(condition: Scalar) -> Iterator[None]:
    """An `if` for device functions, which CuTe DSL does not rewrite."""
    statement = scf.IfOp(Boolean(condition).ir_value(), loc=source_location())
    with ir.InsertionPoint(statement.then_block):
        yield
        scf.YieldOp([], loc=statement.location)


@contextmanager
def loop(start: Scalar, stop: Scalar, step: int = 1) -> Iterator[Scalar]:
    """A `for` for device functions, which is never unrolled."""
    statement = scf.ForOp(*(Int32(x).ir_value() for x in (start, stop, step)), loc=source_location())
    statement.attributes["loop_annotation"] = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    with ir.InsertionPoint(statement.body):
        yield Int32(statement.induction_variable)
        scf.YieldOp([], loc=statement.location)


class Variable:
    """Registers that a loop or a branch may assign to.

    Neighbouring 16-bit floats are kept in pairs, as a dot or a store takes them. Others are kept as f32, and 8-bit
    floats as bits.
    """

    def __init__(self, dtype: Any, layout: Layout = (), initial: Any = None) -> None:
        self.dtype, self.shape = dtype, fragment_shape(layout)
        dims = [dim for dim, axis in enumerate(layout) if axis and axis[0][0] % 2 == axis[0][1] == 0]
        self.pairs = [pair for _, pair in runs(self.shape, dims[-1], 2)] if dims and dtype.width == 16 else []
        self.kept = Int32 if self.pairs or dtype.width <= 8 else Float32 if dtype.width == 16 else dtype
        self.storage = cute.make_rmem_tensor(len(self.pairs) or math.prod(self.shape), self.kept)
        if initial is not None:
            assign(self, initial)


def assign(variable: Variable, x: Any) -> None:
    registers = as_array(x)
    for i, pair in enumerate(variable.pairs):
        variable.storage[i] = pack(*registers[pair].flat)
    for i, element in enumerate(() if variable.pairs else registers.flat):
        variable.storage[i] = pack_bytes([element]) if variable.dtype.width == 8 else convert(element, variable.kept)


def value(variable: Variable) -> Any:
    dtype, registers = variable.dtype, np.empty(variable.shape, object)
    for i, pair in enumerate(variable.pairs):
        registers[pair] = Tile(from_words([variable.storage[i]], dtype, 2), registers[pair].shape).registers
    if variable.pairs:
        return from_array(registers)
    kept = (variable.storage[i] for i in range(registers.size))
    elements = (unpack_bytes(x, dtype)[0] if dtype.width == 8 else convert(x, dtype) for x in kept)
    return from_array(Tile(elements, variable.shape).registers)


def mask_tail(x: Tile, dim: int, count: Scalar, fill: Scalar, layout: Layout, thread: Scalar) -> Tile:
    """Overwrites the padding of `dim`. Full tiles branch past the selects."""
    sample = typed(x.registers.flat[0])
    dtype = sample.dtype if isinstance(sample, Half) else type(sample)
    if dtype.width == 16:  # so that each is rounded once, after the branches meet
        wide = elementwise(lambda half: widen(half) if half.unrounded is None else half.unrounded)(x)
        return cast(mask_tail(wide, dim, count, fill, layout, thread), dtype)  # type: ignore[no-any-return]
    result = Variable(dtype, layout, x)
    with when(typed(count) < math.prod(size for size, _ in layout[dim])):
        assign(result, mask_short(x, dim, count, fill, layout, thread))
    return value(result)  # type: ignore[no-any-return]


def mask_short(x: Tile, dim: int, count: Scalar, fill: Scalar, layout: Layout, thread: Scalar) -> Tile:
    """`mask_tail` with no branch. It compares with constants, since positions would be hoisted into registers."""
    sample = typed(x.registers.flat[0])
    left = typed(count) - thread_index(layout[dim], thread)
    real = Tile((left > index for index in register_indices(layout[dim])), fragment_shape((layout[dim],)))
    filler = convert(fill, sample.dtype if isinstance(sample, Half) else type(sample))
    return where(arrange(real, (dim,), layout), x, filler)  # type: ignore[no-any-return]


def scale_unless_one(x: Tile, factor: Tile, layout: Layout) -> Tile:
    """`x * factor`. A warp branches past the multiplications if they would change nothing."""
    changes = Boolean(False)
    for register in {id(each): each for each in factor.registers.flat}.values():
        changes = changes | differs(register, 1.0)
    result = Variable(Float32, layout, x)
    with when(cute.arch.vote_any_sync(changes)):
        assign(result, x * factor)
    return value(result)  # type: ignore[no-any-return]


def log_one_plus(x: Scalar) -> Scalar:
    """log(1 + x) as 2 atanh(s) near zero, where the hardware logarithm has only absolute accuracy."""
    s = x * instruction("rcp.approx.ftz.f32", x + 2.0)
    square = s * s
    series = s * (2.0 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9)))))
    return choose(instruction("abs.f32", x) < 0.4, series, instruction("lg2.approx.f32", x + 1.0) * math.log(2))


def hyperbolic_tangent(x: Scalar) -> Scalar:
    """`tanh.approx` has only eleven good bits, so this is a series near zero and an exponential beyond."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    growth = instruction("ex2.approx.ftz.f32", x * (2 / math.log(2)))
    return choose(square < 0.09, series, 1.0 - 2.0 * instruction("rcp.approx.ftz.f32", growth + 1.0))


def exp_minus_one(x: Scalar) -> Scalar:
    """The exponential form cancels near zero, where a series takes over."""
    rest = 1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))))
    growth = instruction("ex2.approx.ftz.f32", x * (1 / math.log(2)))
    return choose(instruction("abs.f32", x) < 0.4, x + x * x * rest, growth - 1.0)


cast = elementwise(convert)
bitcast = elementwise(lambda x, dtype: from_words(to_words([x]), dtype, 1)[0])
where = elementwise(choose)
less = elementwise(lambda a, b: typed(a) < b)
less_equal = elementwise(lambda a, b: typed(a) <= b)
greater = elementwise(lambda a, b: typed(a) > b)
greater_equal = elementwise(lambda a, b: typed(a) >= b)
equal = elementwise(lambda a, b: typed(a) == b)
not_equal = elementwise(differs)
maximum = elementwise(lambda a, b: extreme("max", a, b))
minimum = elementwise(lambda a, b: extreme("min", a, b))
negate = elementwise(lambda x: -typed(x))
absolute = elementwise(lambda x: instruction("abs.f32", x) if type(typed(x)) is Float32 else extreme("max", x, -x))
invert = elementwise(lambda x: choose(x, False, True) if type(typed(x)) is Boolean else typed(x) ^ -1)
divide = elementwise(lambda a, b: instruction("div.full.f32", a, b))
floordiv = elementwise(lambda a, b: floored(a, b)[0])
mod = elementwise(lambda a, b: floored(a, b)[1])
fmod = elementwise(lambda a, b: operation(arith.remf, a, b))
udiv = elementwise(lambda a, b: unsigned(arith.divui, a, b))
umod = elementwise(lambda a, b: unsigned(arith.remui, a, b))
umul = elementwise(lambda a, b: ptx("mul.wide.u32 $0, $1, $2;", [Int64], Int32(a), Int32(b), pure=True)[0])
and_xor = elementwise(lambda a, b, c: ptx("lop3.b32 $0, $1, $2, $3, 0x6a;", [Int32], a, b, c, pure=True)[0])
shl = elementwise(lambda a, b: operation(arith.shli, a, b))
shr = elementwise(lambda a, b: operation(arith.shrsi, a, b))
exp2 = elementwise(lambda x: Float32(cute.math.exp2(typed(x), approx=True, ftz=True)))
log2 = elementwise(lambda x: instruction("lg2.approx.f32", x))
rcp = elementwise(cute.arch.rcp_approx)
sqrt = elementwise(lambda x: instruction("sqrt.approx.f32", x))
rsqrt = elementwise(lambda x: Float32(cute.math.rsqrt(typed(x), approx=True)))
erf = elementwise(lambda x: Float32(cute.math.erf(typed(x))))
log1p = elementwise(lambda x: log_one_plus(typed(x)))
tanh = elementwise(lambda x: hyperbolic_tangent(typed(x)))
power = elementwise(lambda a, b: Float32(cute.math.pow(typed(a), typed(b))))
expm1 = elementwise(lambda x: exp_minus_one(typed(x)))
sin = elementwise(lambda x: Float32(cute.math.sin(typed(x))))
cos = elementwise(lambda x: Float32(cute.math.cos(typed(x))))
round_down = elementwise(lambda x: instruction("cvt.rmi.f32.f32", x))
round_up = elementwise(lambda x: instruction("cvt.rpi.f32.f32", x))
round_to_even = elementwise(lambda x: instruction("cvt.rni.f32.f32", x))
