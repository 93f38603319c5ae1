"""Fields of bits as 16-bit floats. Two neighbours are unpacked together, into the halves of one word."""

from typing import Any

import cutlass.cute as cute
import torch
from cutlass import BFloat16, Float16, Int32

from tilec.backends.cutedsl.emit.device.scalars import Half, Scalar, pair_type, permute_bytes, ptx, typed, widen_byte
from tilec.backends.cutedsl.emit.device.tiles import and_xor, elementwise


def float_bits(low: float, high: float, dtype: Any) -> int:
    """The word of two constants."""
    halves = torch.tensor([low, high], dtype=torch.bfloat16 if dtype is BFloat16 else torch.float16)
    return int(halves.view(torch.int32))


def field_pair(low: Half, high: Half) -> Scalar:
    (_, first, mask, bits), second = low.pending, high.pending[1]
    return and_xor(permute_bytes(first, second, 0x5410), mask * 0x10001, bits * 0x10001)


def common_byte(low: Half, high: Half) -> tuple[Scalar, Scalar]:
    """A word, and the place in it of a byte that has both nibbles. Usually they were loaded so."""
    (first, first_upper), (second, second_upper) = low.pending[1:3], high.pending[1:3]
    uppers = [typed(upper.loaded).value for upper in (first_upper, second_upper)]
    if first is second and all(isinstance(upper, int) for upper in uppers) and uppers == [0, 1]:
        return first.loaded, first.place
    return widen_byte(first) >> first_upper.loaded * 4 & 15 | widen_byte(second) >> second_upper.loaded * 4 << 4, 0


def nibble_pair(low: Half, high: Half) -> Scalar:
    """Both halves take the byte and keep their own nibble where it is. One multiply-add makes up for the difference.

    The upper nibble reaches into a bf16's exponent, where only subnormals go on counting evenly. No factor can
    raise those to more than quarters.
    """
    (word, place), (flips, zero) = common_byte(low, high), (each.loaded.value for each in low.pending[3:])
    if low.dtype is BFloat16:
        exponents, factors, biases = 0x4300, (1 / 4, 2.0**127), ((128 + zero) / -4, zero / -4)
    else:
        exponents, factors, biases = 0x64006400, (1, 1 / 16), (-1024 - zero, -64 - zero)
    fields = and_xor(permute_bytes(word, 0, place * 0x1111), 0xF0000F, exponents | flips * 0x100001)
    # An instruction takes one constant. ptxas would load the other again for each, so it must not know it.
    constants = float_bits(*factors, low.dtype) * cute.arch.grid_dim()[2], float_bits(*biases, low.dtype)
    return ptx(f"fma.rn.{pair_type(low.dtype)} $0, $1, $2, $3;", [Int32], fields, *constants, pure=True)[0]


def e2m1_pair(low: Half, high: Half) -> Scalar:
    """Each nibble, with its sign extended, goes to the low end of the exponent. A factor corrects the bias."""
    word, place = common_byte(low, high)
    shift, factor = (2, 2.0**126) if low.dtype is BFloat16 else (5, 2.0**14)
    extended = permute_bytes(word << 4, word, place * 0x1111 + 0xC480)
    fields = extended << shift & (0x70007 << 4 + shift) + 0x80008000 - 2**32
    factors = float_bits(factor, factor, low.dtype)
    return ptx(f"mul.rn.{pair_type(low.dtype)} $0, $1, $2;", [Int32], fields, factors, pure=True)[0]


def in_pairs(pair: Any, dtype: Any) -> Any:
    return elementwise(lambda *operands: Half(dtype, pending=(pair, *operands)))


bf16_field = in_pairs(field_pair, BFloat16)
f16_field = in_pairs(field_pair, Float16)
bf16_nibble = in_pairs(nibble_pair, BFloat16)
f16_nibble = in_pairs(nibble_pair, Float16)
bf16_e2m1 = in_pairs(e2m1_pair, BFloat16)
f16_e2m1 = in_pairs(e2m1_pair, Float16)
