"""The fields that describe an architecture and its matrix instructions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from tilec.analysis.grid import GridAnalysis, free_tiling
from tilec.ir import Dot, DType, Grid

Space = Literal["registers", "shared", "tmem"]


@dataclass(frozen=True)
class MmaAtom:
    """A family of instructions for `D[M, N] += A[M, K] @ B[K, N]`. B always comes from shared memory."""

    name: str
    dtypes: tuple[DType, ...]  # of A and B
    shapes: tuple[tuple[int, int], ...]  # each M, the preferred one first, with the number that N is a multiple of
    depth: int  # K
    issuer: Literal["every thread", "warp", "warpgroup", "one thread"]
    accumulator: Space
    a_spaces: tuple[Space, ...]
    macs_per_cycle: int  # in one multiprocessor
    most_columns: int = 256  # N
    asynchronous: bool = True
    tf32: bool = False  # it drops 13 bits of each f32 operand, so a dot must allow that
    k_major_only: bool = False  # both operands must be contiguous along K
    most_depth: int | None = None  # of a dot; a deeper one would lose too many bits in the instruction's own sums
    promotes: bool = False  # its sums are less exact than f32, so each product is added to the accumulator separately
    longest_side: int | None = None  # it is only for dots whose result can be no longer along either axis
    pairs: bool = False  # two blocks can run one instruction together (`cta_group::2`)

    @property
    def group_warps(self) -> int:
        """The warps that hold one instruction's result."""
        return 1 if self.issuer == "warp" else 4

    def takes(self, dot: Dot) -> bool:
        """A tile that the schedule sizes counts as long, since the search can grow it to suit a faster atom."""
        limit = self.longest_side
        is_short = not limit or all(not free_tiling(axis) and axis.capacity <= limit for axis in dot.result.shape)
        return dot.a.dtype in self.dtypes and (dot.tf32 or not self.tf32) and is_short

    @property
    def least_rows(self) -> int:
        return min(rows for rows, _ in self.shapes)

    @property
    def least_columns(self) -> int:
        return min(columns for _, columns in self.shapes)


@dataclass(frozen=True)
class Architecture:
    """The sizes that differ between cards of one architecture, such as the number of SMs, are in `Target`."""

    names: tuple[str, ...]
    atoms: tuple[MmaAtom, ...]
    tmem_columns: int = 0  # of 128 lanes of 32 bits
    cluster_launch_control: bool = False
    partial_boxes: bool = False  # TMA is slow on rows beyond a tensor, so a short tile is better loaded in small boxes
    cluster_sizes: tuple[int, ...] = (1, 2, 4, 8)
    most_warps: int = 32  # in a block
    named_barriers: int = 16
    lane_registers: int = 512  # for each lane of each of a multiprocessor's four schedulers
    reserved_shared_bytes: int = 1024  # the driver's, in each block
    shared_bytes_per_cycle: int = 128

    def for_grid(self, grid: Grid) -> Architecture:
        """With an atom for short dots only if padding them would make work for the threads. It is slower otherwise."""
        atoms = tuple(atom for atom in self.atoms if not atom.longest_side)
        return replace(self, atoms=atoms) if GridAnalysis(grid).only_multiplies else self

    def atom_for(self, dot: Dot) -> MmaAtom:
        """The first atom that takes the dot's operands and shape, and is exact enough."""
        return next(atom for atom in self.atoms if atom.takes(dot))
