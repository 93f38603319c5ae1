"""Where each element of a tile lives: in which thread, and in which of its registers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

WARP = 32
WARPGROUP = 128
ROW_LANES = 16  # along a row that is summed: fewer lanes each hold more of the row, and more lanes take more shuffles
CROSSED_LANES = 4  # along each axis at least, of a tile that is loaded along one and stored along the other


class Digit(NamedTuple):
    """One mixed-radix digit of an index: it counts threads `stride` apart, or registers if that is 0."""

    size: int
    stride: int = 0

    @property
    def across_warps(self) -> bool:
        return self.stride >= WARP

    def __str__(self) -> str:
        return f"{self.size}{'w' if self.across_warps else 'l' if self.stride else 'r'}"


Digits = tuple[Digit, ...]


@dataclass(frozen=True)
class Layout:
    """For each axis, the digits of its index, the least significant first.

    A 64 x 16 accumulator has rows (8 lanes 4 apart, 2 registers, 4 warps) and columns (2 registers,
    4 lanes, 2 registers). Row 27 is 3 + 8 * (1 + 2 * 1) and column 13 is 1 + 2 * (2 + 4 * 1), so that
    element is in thread 3 * 4 + 1 * 32 + 2, at [1, 3] of its 2 x 4 fragment.

    Threads that differ only in what no digit counts hold copies. So dropping an axis gives the layout
    of a reduction over it, which is also the one that a broadcast along it needs.
    """

    axes: tuple[Digits, ...] = ()

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(prod(digit.size for digit in axis) for axis in self.axes)

    @property
    def fragment(self) -> tuple[int, ...]:
        """The shape of what one thread holds."""
        return tuple(prod(digit.size for digit in axis if not digit.stride) for axis in self.axes)

    @property
    def holders(self) -> int:
        """How many threads hold different elements."""
        return prod(self.extents) // prod(self.fragment)

    @property
    def lanes(self) -> int:
        """How many of a warp's lanes do."""
        return prod(digit.size for axis in self.axes for digit in axis if 0 < digit.stride < WARP)

    def select(self, dims: Iterable[int]) -> Layout:
        return Layout(tuple(self.axes[dim] for dim in dims))

    def without(self, dim: int) -> Layout:
        return Layout(self.axes[:dim] + self.axes[dim + 1 :])

    def by_thread(self, dim: int) -> Layout:
        """With one element along `dim` for each thread that holds a part of it."""
        threads = digits(*(digit for digit in self.axes[dim] if digit.stride))
        return Layout((*self.axes[:dim], threads, *self.axes[dim + 1 :]))

    def run(self, dim: int) -> int:
        """How many consecutive elements along `dim` one thread holds."""
        axis = self.axes[dim]
        return axis[0].size if axis and not axis[0].stride else 1

    def period(self, dim: int) -> int:
        """The distance along `dim` after which the same threads hold the next elements."""
        axis = self.axes[dim]
        return self.extents[dim] // (axis[-1].size if axis and not axis[-1].stride else 1)

    def resized(self, dim: int, extent: int) -> Layout:
        """With more or fewer registers along `dim`, to an `extent` that is a multiple of its period."""
        axis = self.axes[dim]
        lesser = axis[:-1] if axis and not axis[-1].stride else axis
        resized = digits(*lesser, (extent // self.period(dim), 0))
        return Layout((*self.axes[:dim], resized, *self.axes[dim + 1 :]))

    def split(self, dim: int, inner: int) -> Layout:
        """With axis `dim` as an outer axis and one of `inner` elements. All its digits are powers of two."""
        lesser, greater = [], []
        for size, stride in self.axes[dim]:
            share = gcd(size, inner)
            lesser.append((share, stride))
            greater.append((size // share, stride * share))
            inner //= share
        return Layout((*self.axes[:dim], digits(*greater), digits(*lesser), *self.axes[dim + 1 :]))

    def merged(self, dim: int) -> Layout:
        """With axes `dim` and `dim + 1` as one."""
        return Layout((*self.axes[:dim], digits(*self.axes[dim + 1], *self.axes[dim]), *self.axes[dim + 2 :]))

    def crosses_warps(self, dim: int) -> bool:
        return any(digit.across_warps for digit in self.axes[dim])

    def __str__(self) -> str:
        return "[" + ", ".join(" ".join(map(str, axis)) or "1" for axis in self.axes) + "]"


def digits(*parts: tuple[int, int]) -> Digits:
    """The canonical form, so that equal layouts compare equal: no ones, and neighbours merged."""
    merged: list[Digit] = []
    for digit in (Digit(*part) for part in parts if part[0] > 1):
        last = merged[-1] if merged else None
        if last and digit.stride == last.stride * last.size and digit.across_warps == last.across_warps:
            merged[-1] = Digit(last.size * digit.size, last.stride)
        else:
            merged.append(digit)
    return tuple(merged)


def spread(
    extents: Sequence[int],
    contiguous: int,
    vector: int,
    warps: int,
    reduced: Sequence[bool],
    crossing: tuple[int, int] | None = None,
) -> Layout:
    """The layout for memory access: vectors and then lanes along the `contiguous` axis.

    The other threads go first to axes that are not `reduced`, because summing across lanes takes
    shuffles and summing across warps takes shared memory.

    `crossing` has the axis and the vector of an access that runs the other way. A thread then holds a block with
    vectors along both, which it transposes in its own registers.
    """
    left = list(extents)
    taken = {kind: [1] * len(extents) for kind in ("run", "lanes", "warps")}

    def take(kind: str, dims: Iterable[int], total: int) -> None:
        for dim in dims:
            share = gcd(left[dim], max(total // prod(taken[kind]), 1))
            taken[kind][dim] *= share
            left[dim] //= share

    order = [contiguous, *(dim for dim in reversed(range(len(extents))) if dim != contiguous)]
    kept = [dim for dim in order if not reduced[dim]]
    # Short vectors are better than idle lanes.
    take("run", [contiguous], gcd(vector, max(1, prod(extents) // WARP)))
    if crossing:
        across, wanted = crossing
        take("run", [across], gcd(taken["run"][contiguous] * wanted, max(1, prod(extents) // (warps * WARP))))
        take("lanes", [contiguous], WARP // CROSSED_LANES if taken["run"][across] == wanted else CROSSED_LANES)
        take("lanes", [across], WARP)
    take("lanes", [contiguous], ROW_LANES if any(reduced) else WARP)
    take("warps", reversed(kept), warps)
    take("lanes", kept + order, WARP)
    take("warps", order, warps)

    axes: list[Digits] = [()] * len(extents)
    lane, warp = 1, WARP
    for dim in order:
        run, lanes, warps_here = (taken[kind][dim] for kind in ("run", "lanes", "warps"))
        axes[dim] = digits((run, 0), (lanes, lane), (warps_here, warp), (left[dim], 0))
        lane, warp = lane * lanes, warp * warps_here
    return Layout(tuple(axes))
