"""What to write in place of the names that people bring from torch and Triton."""

from __future__ import annotations

from tilec.language.builtins import PACKAGE

_NO_POINTERS = "index the tensor, as in `x[m, n]`; tilec works out the addresses"

INSTEAD = {
    **dict.fromkeys(("load", "store"), "index the tensor: `x[m, n]` loads, and `x[m, n] = ...` stores"),
    **dict.fromkeys(("program_id", "block_id", "num_programs"), "loop with `for i in tc.grid(...)`"),
    **dict.fromkeys(("trans", "transpose", "t", "mT", "permute"), "transpose with `.T`, or write `x.permute(1, 0, 2)`"),
    **dict.fromkeys(("reshape", "view", "flatten", "unflatten", "ravel"), "write `x.reshape([m, 2, -1])`"),
    **dict.fromkeys(("unsqueeze", "expand_dims"), "add an axis with `[:, None]`"),
    **dict.fromkeys(("expand", "broadcast_to"), "a `None` axis stretches by itself, or write `tc.full(shape, x)`"),
    **dict.fromkeys(("split", "chunk", "unbind", "squeeze"), "slice or index the tile: `x[:, :32]`, `x[:, 0]`"),
    **dict.fromkeys(("join", "interleave"), "write `tc.stack([a, b], axis=-1)`, and reshape it to interleave them"),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "clip", "relu"), "write it with `tc.maximum` and `tc.minimum`"),
    **dict.fromkeys(("zeros_like", "new_zeros"), "write `tc.zeros(x.shape, x.dtype)`"),
    **dict.fromkeys(("full_like", "ones", "ones_like"), "write `tc.full(x.shape, 1.0, x.dtype)`"),
    **dict.fromkeys(("empty_like", "new_empty"), "write `tc.empty(x.shape, x.dtype)`, outside the grids"),
    **dict.fromkeys(("make_block_ptr", "make_tensor_descriptor", "advance", "stride", "data_ptr"), _NO_POINTERS),
    **dict.fromkeys(("contiguous", "clone", "item", "debug_barrier"), "leave it out"),
    **dict.fromkeys(("multiple_of", "max_contiguous", "assume"), "write `tc.require(N % 8 == 0)`, outside the grids"),
    **dict.fromkeys(("range", "static_range"), "write Python's `range`, or `tc.tiles` for tiles"),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), "write it with `tc.exp(x - tc.max(x, 1, keepdim=True))`"),
    **dict.fromkeys(("sort", "argsort"), "`tc.topk(x, k)` gives the greatest in order, and their positions"),
    **dict.fromkeys(("tril", "triu"), "write `tc.where(m.index[:, None] >= n.index, x, 0.0)`"),
    **dict.fromkeys(("any", "all"), "count with `tc.sum(tc.where(mask, 1, 0))`"),
    **dict.fromkeys(("pow", "square"), "write `x ** 2`"),
    **dict.fromkeys(("concat", "concatenate"), "use `tc.cat`"),
    **dict.fromkeys(("rand_like", "dropout", "bernoulli"), "write it with `tc.rand(seed, index)`"),
    **dict.fromkeys(("associative_scan", "cumprod", "cummax"), "write `tc.scan(combine, x, axis, identity)`"),
    **dict.fromkeys(("index_add_", "scatter_add_"), "write `tc.atomic_add(out[ids[m], n], value)`"),
    **dict.fromkeys(("gather", "index_select"), "index the tensor with a vector: `x[ids[m], n]`"),
    **dict.fromkeys(("device_assert", "static_assert"), "write `assert` in a grid, or `tc.require` outside"),
    "device_print": "write `print`",
    "masked_fill": "write `tc.where(mask, value, x)`",
    "mean": "write `tc.sum(x, axis) / n`",
    "amax": "write `tc.max(x, axis)`",
    "amin": "write `tc.min(x, axis)`",
    "size": "write `x.shape`",
    "bfloat16": "write `tc.bf16`, as in `x.to(tc.bf16)`",
    "bool": "compare, as in `x != 0`; a tensor holds the result as `tc.u8`",
    "flip": "index the tensor with a vector: `x[m, N - 1 - n.index]`",
    "isnan": "write `x != x`",
    "sign": "write it with `tc.where`",
    "fma": "write `a * b + c`",
    "reciprocal": "write `1 / x`",
    "log_sigmoid": "write `-tc.softplus(-x)`",
    "next_power_of_2": "leave it out, since an axis may have any length",
    "int8": "write `tc.i8`",
    "uint8": "write `tc.u8`",
    **dict.fromkeys(("astype", "cast", "type", "type_as", "float", "half", "long", "int"), "convert with `.to(dtype)`"),
    "cdiv": "count tiles with `tc.tiles(n).count`",
    **dict.fromkeys(("matmul", "mm", "bmm", "einsum", "linear"), "multiply with `@`"),
    **dict.fromkeys(("float8_e4m3fn", "float8e4nv"), "write `tc.e4m3`"),
    **dict.fromkeys(("float8_e5m2", "float8e5"), "write `tc.e5m2`"),
    **dict.fromkeys(("f64", "float64", "double"), "the widest float is `tc.f32`"),
    "float32": "write `tc.f32`",
    "float16": "write `tc.f16`",
    "int32": "write `tc.i32`",
    "int64": "write `tc.i64`",
    "constexpr": "write `tc.Const`",
}


def instead_of(name: str, otherwise: str = "a kernel uses only tc's functions") -> str:
    return f"use `tc.{name}`" if name in PACKAGE else INSTEAD.get(name, otherwise)
