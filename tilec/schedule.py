"""How a kernel is to be run, as plain data apart from the kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class GridSchedule:
    """The options of one launch. `None` leaves the choice to the backend."""

    warps: int | None = None  # that compute; four make a warpgroup
    stages: int | None = None  # slots in each pipeline of loads; 0 loads without one
    blocks: int | None = None  # resident on one multiprocessor, which divides its registers and memory
    persistent: bool | None = None  # launch only the resident blocks, and loop over the iterations
    group: int | None = None  # visit the last two grid axes in bands of this many rows, for the L2
    cluster: int | None = None  # neighbouring iterations that share their common loads
    pingpong: bool | None = None  # two consumers take iterations in turn
    split: int | None = None  # parts of the reduction loop, summed in a fixed order
    overlap_launch: bool | None = None  # programmatic dependent launch


@dataclass(frozen=True)
class Schedule:
    """Tile sizes by loop name, and the options of each grid in order. What is left out is chosen."""

    tiles: Mapping[str, int] = field(default_factory=dict)
    grids: tuple[GridSchedule, ...] = ()

    def grid(self, position: int) -> GridSchedule:
        return self.grids[position] if position < len(self.grids) else GridSchedule()

    def __hash__(self) -> int:
        return hash((frozenset(self.tiles.items()), self.grids))
