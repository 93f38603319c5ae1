"""Describes an access to the copy engine, for the passes that give it loads and stores."""

from __future__ import annotations

from typing import Literal

from tilec.backends.cutedsl.context import Context
from tilec.backends.cutedsl.plan import Access, Cut, TensorMap, View
from tilec.ir import I32, Value
from tilec.ir.builder import Builder
from tilec.variant import NARROW_LIMIT

LONGEST_BOX = 256
FAR = NARROW_LIMIT + 2**20  # outside every tensor, with room for a tile on either side


def tensor_map(access: Access, view: View, kind: Literal["read", "multicast", "write"], share: int) -> TensorMap:
    """`share` is how many rows one block moves."""
    rows, columns = (access.tiled[view.dims.index(stored)] for stored in (0, 1))
    others = [dim for dim in range(len(access.indices)) if dim not in (rows, columns)]
    box_rows = next(n for n in range(min(share, LONGEST_BOX), 0, -8) if share % n == 0)
    assert view.buffer.panel
    return TensorMap(access.tensor, (columns, rows, *others), view.buffer.panel, box_rows, kind)


def origin_of(access: Access, copier: TensorMap, builder: Builder, context: Context) -> tuple[Value, ...]:
    """The 32-bit coordinates of the tile's first element."""
    origin = []
    for dim in copier.dims:
        index = access.indices[dim]
        start = index.offset if isinstance(index, Cut) else index
        assert isinstance(start, Value)
        low, high = context.bounds.interval(start)
        if low < -FAR or high > FAR:
            start = builder.map("minimum", builder.map("maximum", start, -FAR), FAR)
        origin.append(builder.cast(start, I32))
    return tuple(origin)
