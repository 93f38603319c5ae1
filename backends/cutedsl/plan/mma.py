"""How a dot is divided into instructions and among warpgroups, and the layouts that follow from that."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd

from tilec.backends.cutedsl.plan.layout import WARP, Digits, Layout, digits
from tilec.backends.cutedsl.targets import MmaAtom

LOADED_TOGETHER = 16  # columns of `mma.sync`'s B operand, by one `ldmatrix`


@dataclass(frozen=True)
class TiledMma:
    """A `rows` x `columns` product in instructions of `height` x `width`. Further groups repeat the work.

    A group is the warps that hold one instruction's result: a warpgroup, or for `mma.sync` one warp.

    If `swapped`, the instructions compute `(b.T @ a.T).T`, and the rows are the columns of the dot as it was written.

    A warp holds consecutive rows of each instruction. Each 16 of them are laid out as `mma.m16n8` has
    it: lane `l` has rows `l // 4` and `l // 4 + 8`, and columns `2 * (l % 4)` and the next of every eight. TMEM is
    read in the same pattern.
    """

    atom: MmaAtom
    rows: int
    columns: int
    row_groups: int
    column_groups: int
    height: int
    widest: int
    swapped: bool = False

    @classmethod
    def divide(
        cls, atom: MmaAtom, rows: int, columns: int, groups: int, widest: int | None = None, swapped: bool = False
    ) -> TiledMma:
        """Groups divide the rows if they can. `widest` limits an instruction whose result is in registers."""
        if widest is None or atom.accumulator != "registers":
            widest = atom.most_columns
        whole_width = _widest_divisor(columns, atom.most_columns, atom.least_columns)
        height = next(height for height, step in atom.shapes if rows % height == 0 and whole_width % step == 0)
        row_groups = gcd(rows // height, groups)
        step = gcd(columns, LOADED_TOGETHER) if atom.issuer == "warp" else atom.least_columns
        column_groups = gcd(columns // step, groups // row_groups)
        return cls(atom, rows, columns, row_groups, column_groups, height, min(widest, atom.most_columns), swapped)

    @property
    def width(self) -> int:
        """The columns of one instruction. Where one thread issues it, it covers the shares of all warpgroups."""
        sharers = 1 if self.atom.issuer == "one thread" else self.column_groups
        return _widest_divisor(self.columns // sharers, self.widest, self.atom.least_columns)

    @property
    def dims(self) -> tuple[int, int]:
        """For each axis of the dot's tiles as they were written, the instruction's axis."""
        return (1, 0) if self.swapped else (0, 1)

    def accumulator(self) -> Layout:
        """The layout of the result, with its axes as they were written."""
        share = self.columns // self.column_groups
        columns = digits((2, 0), (4, 1), (share // 8, 0), self._column_groups())
        return Layout((self._rows(), columns)).select(self.dims)

    def register_operand(self, depth: int) -> Layout:
        """The layout of a computed A operand, with its axes as they were written.

        A warpgroup that issues its own instructions needs all of the depth. Through TMEM, each stores only a share.
        """
        if self.atom.tf32:  # a register holds one element, and not two neighbours
            return Layout((self._rows(), digits((4, 1), (depth // 4, 0)))).select(self.dims)
        sharers = gcd(depth // 16, self.column_groups) if "tmem" in self.atom.a_spaces else 1
        return replace(self, columns=depth, column_groups=sharers).accumulator()

    def loaded_operands(self) -> tuple[Layout, Layout]:
        """The instruction's A and B for one step of `mma.sync`, with its own axes."""
        depth = digits((2, 0), (4, 1), (self.atom.depth // 8, 0))
        columns = digits((8, 4), (self.columns // self.column_groups // 8, 0), self._column_groups())
        return Layout((self._rows(), depth)), Layout((depth, columns))

    def _column_groups(self) -> tuple[int, int]:
        return self.column_groups, WARP * self.atom.group_warps * self.row_groups

    def _rows(self) -> Digits:
        instructions, warps = self.rows // self.height // self.row_groups, self.atom.group_warps
        return digits((8, 4), (self.height // warps // 8, 0), (warps * self.row_groups, WARP), (instructions, 0))

    def __str__(self) -> str:
        shape = f"{self.height}x{self.width}x{self.atom.depth}"
        groups = f"{self.row_groups}x{self.column_groups}"
        unit = "warps" if self.atom.issuer == "warp" else "warpgroups"
        return f"{self.atom.name} {shape} on {groups} {unit}" + ", swapped" * self.swapped


def _widest_divisor(columns: int, most: int, step: int) -> int:
    return next(width for width in range(max(min(columns, most) // step, 1) * step, 0, -step) if columns % width == 0)
