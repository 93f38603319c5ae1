"""Copies by `cp.async`, for what TMA cannot describe: gathered rows, and rows that are not 16-byte aligned."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd

from tilec.backends.cutedsl.plan.layout import WARP, Layout, digits
from tilec.backends.cutedsl.plan.memory import Access, Buffer, View
from tilec.ir import Op, Tensor
from tilec.variant import ALIGNMENT

ROW_LANES = 8  # which cover one 128-byte line, and all banks of shared memory


@dataclass(frozen=True, eq=False)
class CopyAsync(Op):
    """Starts `view[i] = access[i]`, with zeros outside the access. Threads take 16-byte chunks as `layout` says.

    Unless the chunks are known to be `aligned` to 16 bytes, each moves in parts of 8 or 4, as its address allows.
    The pipeline's next `ProducerCommit` arrives when the copy has landed.
    """

    view: View
    access: Access
    layout: Layout
    aligned: bool = True

    @property
    def reads(self) -> tuple[Tensor]:
        return (self.access.tensor,)

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.view.buffer,)


def chunk_layout(view: View, warps: int) -> Layout:
    """Neighbouring lanes take neighbouring chunks of a row, so that each thread has as few rows as may be."""
    rows, columns = view.buffer.extents
    chunk = ALIGNMENT // view.buffer.dtype.itemsize
    across = gcd(columns // chunk, ROW_LANES)
    down = gcd(rows, WARP // across)
    row_warps = gcd(rows // down, warps)
    column_warps = gcd(columns // chunk // across, warps // row_warps)
    row_digits = digits((down, across), (row_warps, WARP), (rows // down // row_warps, 0))
    repeats = columns // chunk // across // column_warps
    column_digits = digits((chunk, 0), (across, 1), (column_warps, WARP * row_warps), (repeats, 0))
    return Layout((row_digits, column_digits)).select(view.dims)
