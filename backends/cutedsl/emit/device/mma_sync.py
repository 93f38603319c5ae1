"""`mma.sync`: each warp multiplies 16 x 16 by 16 x 8 in its own registers."""

from typing import Any

import numpy as np
from cutlass import BFloat16, Float32

from tilec.backends.cutedsl.emit.device.hopper import transpose
from tilec.backends.cutedsl.emit.device.roles import WarpGroup
from tilec.backends.cutedsl.emit.device.scalars import places, ptx, to_words
from tilec.backends.cutedsl.emit.device.shared import Shared, load_shared
from tilec.backends.cutedsl.emit.device.tiles import Layout, Tile, fragment_shape, from_array


def mma_sync(
    a: Any, b: Any, accumulator: Tile | None, layouts: tuple[Layout, Layout], group: WarpGroup, swapped: bool = False
) -> Any:
    """`a @ b + accumulator`. The `layouts` are those of the instruction's A and B for 16 of the depth."""
    if swapped:
        return transpose(mma_sync(transpose(b), transpose(a), transpose(accumulator), layouts, group))
    rows, columns = fragment_shape(layouts[0])[0], fragment_shape(layouts[1])[1]
    sums = accumulator.registers.copy() if accumulator else np.full((rows, 2 * columns), 0.0, object)
    kind = "bf16" if b.dtype is BFloat16 else "f16"
    registers = ", ".join(places(first, count) for first, count in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {registers};"
    for k in range(0, b.extents[b.dims[0]], 16):
        if isinstance(a, Shared):
            left = load_shared(a, layouts[0], group, (0, k), ldmatrix=4).registers
        else:
            left = a.registers[:, k // 4 : k // 4 + 4]
        # `ldmatrix` takes eight columns at a time only in pairs.
        vector, matrices = 1 + (b.dims[0] == 1), 4 * (columns % 2 == 0)
        right = load_shared(b, layouts[1], group, (k, 0), vector, matrices).registers
        for m, n in np.ndindex(rows // 2, columns):
            words = [to_words(list(left[2 * m + row, 2 * half : 2 * half + 2]))[0] for half, row in np.ndindex(2, 2)]
            part = sums[2 * m : 2 * m + 2, 2 * n : 2 * n + 2]
            words += to_words(list(right[:, n]))
            part[...] = Tile(ptx(text, [Float32] * 4, *words, *part.flat), part.shape).registers
    return from_array(sums)
