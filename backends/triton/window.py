"""Prints a `Window`. Triton cannot slice a tile, but it can halve one, repeat one and gather from one.

Any element will do outside the operand, so positions wrap. Halving and repeating usually move nothing between
threads, and a gather that changes a tile's size can abort Triton's compiler, so only rotations use one.
"""

from __future__ import annotations

from tilec.backends.triton.values import Values, converted, stretched
from tilec.ir import BOOL, I32, Window

_LANES = 32


def window(values: Values, op: Window) -> str:
    dim, dtype = op.dim, op.result.dtype
    shape = [values.plan.size(axis) for axis in op.operand.shape]
    size, wanted, rank = shape[dim], values.plan.size(op.result.shape[dim]), len(shape)
    moved = I32 if dtype == BOOL else dtype
    text, offset = converted(values.whole(op.operand), dtype, moved), op.offset % size

    def along(*sizes: int) -> tuple[int, ...]:
        return (*shape[:dim], *sizes, *shape[dim + 1 :])

    if rank == 1 and wanted < size and size > _LANES and values.plan.warps > 1:
        return converted(f"tl.gather({text}, (tl.arange(0, {wanted}) + {offset}) & {size - 1}, 0)", moved, dtype)
    if offset % min(size, wanted):
        index = stretched(f"(tl.arange(0, {size}) + {offset}) & {size - 1}", [dim], rank)
        text, offset = f"tl.gather({text}, tl.broadcast_to({index}, {along(size)}), {dim})", 0
    if wanted > size:
        repeated = f"tl.broadcast_to(tl.expand_dims({text}, {dim}), {along(wanted // size, size)})"
        text = f"tl.reshape({repeated}, {along(wanted)})"
    pairs_last = (*range(dim), *range(dim + 1, rank + 1), dim)
    while wanted < size:
        size //= 2
        half, offset = divmod(offset, size)
        text = f"tl.split(tl.permute(tl.reshape({text}, {along(2, size)}), {pairs_last}))[{half}]"
    return converted(text, moved, dtype)
