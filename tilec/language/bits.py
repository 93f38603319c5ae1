"""What is computed from bits: bitcasts, the values of packed tensors, and random numbers."""

from __future__ import annotations

from typing import Any

from tilec.ir import F32, I32, DType, Map
from tilec.ir.functions import E2M1_BIAS, E2M1_BITS
from tilec.ir.types import E2M1, I4, PACKED
from tilec.language.arithmetic import apply, where
from tilec.language.coercion import as_tile, cast, need_dtype, need_numeric
from tilec.language.context import Context
from tilec.language.sizes import Formula
from tilec.language.values import PackedRef, TensorRef, Tile, describe, kind_of

PACKED_BITS = 4
_WORD = 2**32 - 1
_PHILOX_ROUNDS, _PHILOX_MULTIPLIER, _PHILOX_KEY_STEP = 10, 0xD256D193, 0x9E3779B9


def bitcast(cx: Context, x: Any, dtype: Any) -> Tile:
    cx.need_grid("tc.bitcast")
    need_numeric(cx, x)
    tile, dtype = as_tile(cx, x), need_dtype(cx, dtype)
    if tile.dtype == dtype:
        return tile
    if "bool" in (tile.dtype.kind, dtype.kind) or tile.dtype.itemsize != dtype.itemsize or dtype.itemsize == 2:
        hint = (
            "it joins f32 and i32, or two 8-bit dtypes; arithmetic gives i64 or f32, so convert with `.to(...)` first"
        )
        raise cx.error(f"tc.bitcast cannot make {dtype} of {tile.dtype}", hint)
    return cx.make(Map, dtype, tile.axes, "bitcast", (tile.value,))


def view(cx: Context, memory: TensorRef, packed: Any) -> PackedRef:
    if not isinstance(packed, DType) or packed not in PACKED:
        hint = "to see a tile's bits as another dtype use tc.bitcast; reshape a tensor before the call"
        raise cx.error(f"a tensor's `.view` takes tc.u4, tc.i4 or tc.e2m1, not {describe(packed)}", hint)
    if isinstance(memory, PackedRef) or memory.tensor.dtype.kind != "int" or not memory.sizes:
        message = f"{describe(memory)} is not a tensor of integers, so it cannot be viewed as {packed}"
        raise cx.error(message, "pass the packed values as they are stored, in torch.uint8 or torch.int32")
    count, size = values_in(memory.tensor.dtype), memory.sizes[-1]
    halved = isinstance(size, Formula) and (size.symbol, size.right) == ("//", count)
    return PackedRef(
        memory.tensor, (*memory.sizes[:-1], size.left if halved else apply(cx, "mul", size, count)), packed
    )


def values_in(dtype: DType) -> int:
    """How many packed values one element holds."""
    return 8 * dtype.itemsize // PACKED_BITS


def unpacked(cx: Context, words: Tile, places: Any, packed: DType) -> Any:
    """The value at each place of `words`, counted from the low bits."""
    lowest = apply(cx, "shr", words, apply(cx, "mul", places, PACKED_BITS))
    if packed != E2M1:
        code = apply(cx, "and", lowest, 15)
        return apply(cx, "sub", apply(cx, "xor", code, 8), 8) if packed == I4 else code
    # Moves the sign to bit 31, and the rest to the low end of an f32's exponent and the top of its fraction.
    # What remains is the difference of the two biases.
    highest = cast(cx, apply(cx, "shl", lowest, 28), I32)
    bits = apply(cx, "and", apply(cx, "shr", highest, 6), E2M1_BITS)
    return apply(cx, "mul", bitcast(cx, cast(cx, bits, I32), F32), E2M1_BIAS)


def rand(cx: Context, seed: Any, index: Any) -> Any:
    """Philox2x32-10. Its key is the seed's low word. Its counter is half the index, with the seed's high word mixed in.

    Two neighbours take a word each, so a thread that holds both computes them once.
    """
    cx.need_grid("tc.rand")
    for name, item in (("seed", seed), ("index", index)):
        need_numeric(cx, item)
        if kind_of(item) != "int":
            raise cx.error(f"the {name} of tc.rand must be an integer, not {describe(item)}", "convert it with `int`")
    key, index = as_tile(cx, seed), as_tile(cx, index)
    low = apply(cx, "and", apply(cx, "shr", index, 1), _WORD)
    high = apply(cx, "xor", apply(cx, "shr", index, 33), apply(cx, "mul", apply(cx, "shr", key, 32), _PHILOX_KEY_STEP))
    for _ in range(_PHILOX_ROUNDS):
        product = apply(cx, "mul", low, _PHILOX_MULTIPLIER)
        mixed = apply(cx, "xor", apply(cx, "xor", apply(cx, "shr", product, 32), key), high)
        low, high, key = apply(cx, "and", mixed, _WORD), product, apply(cx, "add", key, _PHILOX_KEY_STEP)
    word = where(cx, apply(cx, "eq", apply(cx, "and", index, 1), 0), low, apply(cx, "and", high, _WORD))
    return apply(cx, "mul", cast(cx, apply(cx, "shr", word, 8), I32), 2.0**-24)
