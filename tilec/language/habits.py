"""What to write in place of the names that people bring from torch and Triton."""

from __future__ import annotations

from tilec.language.builtins import PACKAGE

INSTEAD = {
    **dict.fromkeys(("load", "store"), "index the tensor: `x[m, n]` loads, and `x[m, n] = ...` stores"),
    **dict.fromkeys(("program_id", "block_id"), "loop with `for i in tc.grid(...)`"),
    **dict.fromkeys(("trans", "transpose", "t", "mT", "permute"), "transpose with `.T`, or write `x.permute(1, 0, 2)`"),
    **dict.fromkeys(("reshape", "view", "flatten", "unflatten", "ravel"), "write `x.reshape([m, 2, -1])`"),
    **dict.fromkeys(("unsqueeze", "expand_dims"), "add an axis with `[:, None]`"),
    **dict.fromkeys(("expand", "broadcast_to"), "a `None` axis stretches by itself, or write `tc.full(shape, x)`"),
    **dict.fromkeys(("split", "chunk", "unbind", "squeeze"), "slice or index the tile: `x[:, :32]`, `x[:, 0]`"),
    **dict.fromkeys(("join", "interleave"), "write `tc.stack([a, b], axis=-1)`, and reshape it to interleave them"),
    **dict.fromkeys(("clamp", "clip", "relu"), "write it with `tc.maximum` and `tc.minimum`"),
    **dict.fromkeys(("zeros_like", "full_like", "ones"), "write `tc.zeros(x.shape)` or `tc.full(x.shape, 1.0)`"),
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
    "bfloat16": "write `tc.bf16`",
    "int8": "write `tc.i8`",
    "uint8": "write `tc.u8`",
    **dict.fromkeys(("astype", "float", "half", "long", "int"), "convert with `.to(dtype)`"),
    "cdiv": "count tiles with `tc.tiles(n).count`",
    "matmul": "multiply with `@`",
    "float32": "write `tc.f32`",
    "float16": "write `tc.f16`",
    "int32": "write `tc.i32`",
    "int64": "write `tc.i64`",
    "constexpr": "write `tc.Const`",
}


def instead_of(name: str, otherwise: str = "a kernel uses only tc's functions") -> str:
    return f"use `tc.{name}`" if name in PACKAGE else INSTEAD.get(name, otherwise)
