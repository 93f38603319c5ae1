"""Blackwell's tensor cores: their limits, and how a product in tensor memory is spread over threads."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import gcd

from tilec.backends.cutedsl.layout import MMA_COLUMNS, MMA_ROWS, WARP, Digits, Layout, MmaShape, digits
from tilec.ir import F32, Dot
from tilec.variant import Target

BLACKWELL = ("sm_100a", "sm_103a")
LANES = 128  # the rows of a multiprocessor's tensor memory; a warp reaches only its own quarter of them
COLUMNS = 512  # of 32 bits
LEAST_COLUMNS = 32  # an allocation is a power of two, and at least this


def uses_tensor_memory(target: Target, dots: Iterable[Dot]) -> bool:
    """Any other grid is planned as for Hopper. True f32 dots do not run on tensor cores."""
    return target.arch in BLACKWELL and any(dot.a.dtype != F32 for dot in dots)


def column_budget(blocks: int) -> int:
    return max(LEAST_COLUMNS, COLUMNS >> (blocks - 1).bit_length())


@dataclass(frozen=True)
class TensorShape(MmaShape):
    """A product that `height` x `width` instructions make in tensor memory, and the warpgroups that read it.

    At a height of 128, warp `w` of a warpgroup holds rows `32 w` to `32 w + 31`. At 64 it holds `16 w` to
    `16 w + 15`, in the first half of its lanes. Each 16 rows are read as on Hopper, eight columns at a time.
    """

    height: int = MMA_ROWS

    @classmethod
    def divide(cls, rows: int, columns: int, warpgroups: int, widest: int = MMA_COLUMNS) -> TensorShape:
        """No register limits an instruction here, so `widest` does not apply."""
        height = MMA_ROWS if rows % LANES or cls(rows, columns, 1, 1).width % 16 else LANES
        row_groups = gcd(rows // height, warpgroups)
        return cls(rows, columns, row_groups, gcd(columns // 8, warpgroups // row_groups), height=height)

    @property
    def width(self) -> int:
        return MmaShape(self.rows, self.columns, 1, 1).width

    def left_operand(self, depth: int) -> Layout:
        """It goes through tensor memory, so each warpgroup stores only its share."""
        return replace(self, columns=depth, column_groups=gcd(depth // 16, self.column_groups)).accumulator()

    def _rows(self) -> Digits:
        blocks = self.rows // self.height // self.row_groups
        return digits((8, 4), (self.height // 32, 0), (4 * self.row_groups, WARP), (blocks, 0))
