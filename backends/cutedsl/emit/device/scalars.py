"""Arithmetic on one register, and the inline PTX that CuTe DSL has no spelling for."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float8E5M2, Float8E8M0FNU, Float16, Float32, Int8, Int32, Int64, Uint8
from cutlass._mlir.dialects import arith, llvm

from tilec.backends.cutedsl.emit.device.source_lines import source_location

Scalar = Any  # a CuTe DSL number, a Half, or a Python literal

BYTES = (Int8, Uint8, Float8E8M0FNU)
CONSTRAINTS = {Float32: "f", Int32: "r", Int64: "l", Boolean: "b"}


@dataclass(frozen=True)
class Half:
    """A 16-bit float: an f32 that is still to be rounded, or one half of a packed word.

    Putting both off lets neighbours be rounded by one instruction, and be moved without unpacking.
    An 8-bit float is kept likewise. Its `word` is f16, and it remembers its `place` among the `loaded` bytes.
    The types in `BYTES` are only ever such a place.
    """

    dtype: Any
    unrounded: Scalar = None
    word: Scalar = None
    upper: bool = False
    loaded: Scalar = None
    place: Scalar = 0
    pending: tuple[Any, ...] = ()  # an instruction on pairs or a function of two halves, and this half's operands

    def __sub__(self, other: "Half") -> "Half":
        return Half(self.dtype, pending=("sub", self, other))

    def __mul__(self, other: "Half") -> "Half":
        return Half(self.dtype, pending=("mul", self, other))


def typed(x: Scalar) -> Scalar:
    literal = {bool: Boolean, int: Int32, float: Float32}.get(type(x))
    return literal(x) if literal else x


def ptx(text: str, outputs: list[Any], *inputs: Scalar, pure: bool = False, tied: int = 0) -> list[Scalar]:
    """Inline PTX. `$0...` are the outputs, then the inputs; the first `tied` inputs share the outputs' registers."""
    values = [typed(x) for x in inputs]
    kinds = [str(i) if i < tied else CONSTRAINTS[type(x)] for i, x in enumerate(values)]
    constraints = ",".join([f"={CONSTRAINTS[kind]}" for kind in outputs] + kinds + ([] if pure else ["~{memory}"]))
    types = [kind.mlir_type for kind in outputs]
    result_type = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None
    operands = [x.ir_value() for x in values]
    with source_location():
        result = llvm.inline_asm(result_type, operands, text, constraints, has_side_effects=not pure)
        if len(outputs) == 1:
            return [outputs[0](result)]
        return [kind(llvm.extractvalue(kind.mlir_type, result, [i])) for i, kind in enumerate(outputs)]


def instruction(name: str, *operands: Scalar) -> Scalar:
    """One PTX instruction from f32 to f32."""
    places = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return ptx(f"{name} {places};", [Float32], *operands, pure=True)[0]


def anchored(x: Scalar) -> Scalar:
    """An integer from which LLVM hoists nothing out of a loop. ptxas still may, but it counts registers first."""
    x = typed(x)
    return ptx(f"mov.b{type(x).width} $0, $1;", [type(x)], x)[0]


def operation(build: Any, *operands: Scalar) -> Scalar:
    """One MLIR operation whose result has the type of its last operand."""
    values = [typed(x) for x in operands]
    return type(values[-1])(build(*(x.ir_value() for x in values), loc=source_location()))


def reinterpret(x: Scalar, dtype: Any) -> Scalar:
    return dtype(arith.bitcast(dtype.mlir_type, typed(x).ir_value(), loc=source_location()))


def permute_bytes(first: Scalar, second: Scalar, selector: Scalar) -> Scalar:
    """Each nibble of `selector` names one of the eight bytes. If its top bit is set, that byte's sign fills it."""
    return ptx("prmt.b32 $0, $1, $2, $3;", [Int32], first, second, selector, pure=True)[0]


def pair_type(dtype: Any) -> str:
    return "bf16x2" if dtype is BFloat16 else "f16x2"


def pack(low: Half, high: Half) -> Scalar:
    if low.word is not None and low.word is high.word and (low.upper, high.upper) == (False, True):
        return low.word
    if low is high and low.word is not None:  # which an instruction on pairs does for nothing
        half = f"h{int(low.upper)}"
        text = f"{{.reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; mov.b32 $0, {{{half}, {half}}};}}"
        return ptx(text, [Int32], low.word, pure=True)[0]
    name = pair_type(low.dtype)
    if low.pending and low.pending[:1] == high.pending[:1] and callable(low.pending[0]):
        return low.pending[0](low, high)
    if low.pending[:1] == high.pending[:1] in (("sub",), ("mul",)):
        operands = map(pack, low.pending[1:], high.pending[1:])
        return ptx(f"{low.pending[0]}.rn.{name} $0, $1, $2;", [Int32], *operands, pure=True)[0]
    wide = [widen(x) if x.unrounded is None else x.unrounded for x in (high, low)]
    return ptx(f"cvt.rn.{name}.f32 $0, $1, $2;", [Int32], *wide, pure=True)[0]


def byte_pairs(dtype: Any) -> str:
    return "e5m2x2" if dtype is Float8E5M2 else "e4m3x2"


def pack_bytes(elements: list[Half]) -> Scalar:
    """As many as four 8-bit floats, from the low end of a word."""
    first = elements[0]
    if any(x.loaded is not None for x in elements):  # moved as bits, since a conversion would saturate an infinity
        if all(x.loaded is first.loaded and x.place == first.place + i for i, x in enumerate(elements[1:], 1)):
            return first.loaded >> 8 * first.place
        return sum((pack_bytes([x]) & 255) << 8 * i for i, x in enumerate(elements))
    wide, cvt = [x.unrounded for x in elements], f"cvt.rn.satfinite.{byte_pairs(first.dtype)}.f32"
    if len(wide) <= 2:  # If half of a word went unused, ptxas would keep a register for it round the whole loop.
        return ptx(f"{{.reg .b16 h; {cvt} h, $2, $1; cvt.u32.u16 $0, h;}}", [Int32], wide[0], wide[-1], pure=True)[0]
    text = f"{{.reg .b16 h0, h1; {cvt} h0, $2, $1; {cvt} h1, $4, $3; mov.b32 $0, {{h0, h1}};}}"
    return ptx(text, [Int32], *wide, pure=True)[0]


def unpack_bytes(word: Scalar, dtype: Any) -> list[Half]:
    if dtype in BYTES:
        return [Half(dtype, loaded=word, place=i) for i in range(4)]
    split = f"{{.reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.rn.f16x2.{byte_pairs(dtype)} $0"
    pairs = [ptx(f"{split}, h{i};}}", [Int32], word, pure=True)[0] for i in (0, 1)]
    return [Half(dtype, word=pairs[i // 2], upper=bool(i % 2), loaded=word, place=i) for i in range(4)]


def widen_byte(x: Half) -> Scalar:
    """An e8m0 is an f32's exponent. 2 ** -127 is subnormal and becomes zero, as a load out of range must."""
    if x.dtype is Int8:
        return x.loaded << 24 - 8 * x.place >> 24
    bits = x.loaded >> 8 * x.place & 255
    return bits if x.dtype is Uint8 else reinterpret(choose(bits == 255, 2**31 - 1, bits << 23), Float32)


def exponent_pair(word: Scalar, half: int) -> Scalar:
    """Likewise for two of a word's four, as bf16. The greatest gives an infinity, which times zero is its NaN."""
    bits = permute_bytes(word, 0, 0x4140 + 0x202 * half) << 7
    return ptx("fma.rn.bf16x2 $0, $1, $2, $1;", [Int32], bits, 0, pure=True)[0]


def exponent_bits(x: Scalar) -> Scalar:
    """Those of the e8m0 that is nearest to an f32."""
    bits = reinterpret(instruction("min.f32", instruction("abs.f32", x), 2.0**127), Int32)
    return choose(differs(x, x), 255, choose(bits > 0x400000, bits + 0x400000 >> 23, 0))


def widen(x: Half) -> Scalar:
    if x.dtype in BYTES:
        return widen_byte(x)
    if x.word is None and x.dtype.width == 8:
        x = unpack_bytes(pack_bytes([x]), x.dtype)[0]
    word = pack(x, x) if x.word is None else x.word
    if x.dtype is BFloat16:
        return reinterpret(word & -65536 if x.upper else word << 16, Float32)
    text = f"{{.reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{int(x.upper)};}}"
    return ptx(text, [Float32], word, pure=True)[0]


def convert(x: Scalar, dtype: Any) -> Scalar:
    if isinstance(x, Half) and x.dtype is dtype and dtype.width == 8:
        return x
    if isinstance(x, Half) and x.loaded is not None and x.dtype not in BYTES and dtype is Float16:
        return Half(dtype, word=x.word, upper=x.upper)
    if isinstance(x, Half) and x.dtype is Float8E8M0FNU and dtype is BFloat16 and isinstance(x.place, int):
        return Half(dtype, word=exponent_pair(x.loaded, x.place // 2), upper=bool(x.place % 2))
    x = widen(x) if isinstance(x, Half) else typed(x)
    if dtype in BYTES:
        return Half(dtype, loaded=exponent_bits(convert(x, Float32)) if dtype is Float8E8M0FNU else convert(x, Int32))
    if dtype.width in (8, 16):
        return Half(dtype, unrounded=convert(x, Float32))
    if dtype is Boolean and type(x) is not Boolean:
        return differs(x, type(x)(0))
    if type(x) is Boolean and dtype is not Boolean:
        return choose(x, dtype(1), dtype(0))
    return x if type(x) is dtype else x.to(dtype)


def differs(a: Scalar, b: Scalar) -> Scalar:
    return choose(typed(a) == typed(b), False, True)  # so that NaN differs from itself


def is_literal(x: Half) -> bool:
    return x.word is None and not x.pending and isinstance(x.unrounded.value, float)


def choose(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, Half) and a.dtype.width == 8:
        return unpack_bytes(choose(condition, pack_bytes([a]), pack_bytes([b])), a.dtype)[0]
    if isinstance(a, Half) and (packed := [x for x in (a, b) if not is_literal(x)]):
        if all(x.word is not None and x.upper == packed[0].upper for x in packed):  # nothing need be rounded again
            words = (pack(x, x) if x.word is None else x.word for x in (a, b))
            return Half(a.dtype, word=choose(condition, *words), upper=packed[0].upper)
    if isinstance(a, Half):
        either = (widen(x) if x.unrounded is None else x.unrounded for x in (a, b))
        return Half(a.dtype, unrounded=choose(condition, *either))
    return operation(arith.select, condition, a, b)


def extreme(name: str, a: Scalar, b: Scalar) -> Scalar:
    """The "max" or "min", which keeps NaN. With `cute.arch.fmax`, some kernels get other machine code."""
    if type(typed(a)) is Float32:
        return instruction(f"{name}.NaN.f32", a, b)
    return operation(arith.maxsi if name == "max" else arith.minsi, a, b)


def floored(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """Python's `divmod`, but zeros for a divisor of zero."""
    a, b = typed(a), typed(b)
    zero, one = type(a)(0), type(a)(1)
    divisor = choose(b == zero, one, b)
    quotient, rest = operation(arith.divsi, a, divisor), operation(arith.remsi, a, divisor)
    wraps = (rest != zero) & ((rest ^ divisor) < zero)
    return choose(b == zero, zero, choose(wraps, quotient - one, quotient)), choose(wraps, rest + divisor, rest)


def unsigned(build: Any, a: Scalar, b: Scalar) -> Scalar:
    return operation(build, a, extreme("max", b, type(typed(b))(1)))


def to_words(elements: list[Scalar]) -> list[Scalar]:
    """The 32-bit words that hold consecutive elements. One narrow element takes the low bits of a word."""
    first = typed(elements[0])
    if isinstance(first, Half) and first.dtype.width == 8:
        return [pack_bytes(elements[i : i + 4]) for i in range(0, len(elements), 4)]
    if isinstance(first, Half):
        return [pack(low, high) for low, high in zip(elements[::2], elements[1::2] or elements, strict=True)]
    if type(first) is Int64:
        return [word for x in elements for word in ptx("mov.b64 {$0, $1}, $2;", [Int32, Int32], x, pure=True)]
    return [reinterpret(x, Int32) if type(first) is Float32 else convert(x, Int32) for x in elements]


def from_words(words: list[Scalar], dtype: Any, count: int) -> list[Scalar]:
    if dtype.width == 8:
        return [x for word in words for x in unpack_bytes(word, dtype)][:count]
    if dtype.width == 16:
        return [Half(dtype, word=word, upper=upper) for word in words for upper in (False, True)][:count]
    if dtype is Int64:
        pairs = zip(words[::2], words[1::2], strict=True)
        return [ptx("mov.b64 $0, {$1, $2};", [Int64], *pair, pure=True)[0] for pair in pairs]
    return [reinterpret(word, dtype) if dtype is Float32 else convert(word, dtype) for word in words]


def itemsize(dtype: Any) -> int:
    return max(1, int(dtype.width) // 8)


def places(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def access_type(size: int) -> str:
    return {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size]


def shared_pointer(dtype: Any, address: Scalar, alignment: int) -> Any:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=alignment)


def load_vector(space: str, address: Scalar, dtype: Any, count: int, guard: Scalar = None) -> list[Scalar]:
    """`count` consecutive elements, or zeros unless `guard` holds. In PTX, the guard is the load's predicate."""
    size = count * itemsize(dtype)
    n = -(-size // 4)
    text = f"ld.{space}.{access_type(size)} {places(0, n)}, "
    if guard is None:
        return from_words(ptx(f"{text}[${n}];", [Int32] * n, address), dtype, count)
    words = ptx(f"@${2 * n + 1} {text}[${2 * n}];", [Int32] * n, *[0] * n, address, guard, tied=n)
    return from_words(words, dtype, count)


def store_vector(space: str, address: Scalar, dtype: Any, elements: list[Scalar], guard: Scalar = None) -> None:
    words = to_words(elements)
    text = f"st.{space}.{access_type(len(elements) * itemsize(dtype))} [$0], {places(1, len(words))};"
    if guard is None:
        ptx(text, [], address, *words)
    else:
        ptx(f"@${len(words) + 1} {text}", [], address, *words, guard)


def all_of(*conditions: Scalar) -> Scalar:
    """The conjunction, where None stands for "always"."""
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else result & condition
    return result
