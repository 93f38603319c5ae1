"""Gives every tiled axis the size that the schedule chose, and makes constants of all that is now known.

    grid %n: i64 in tiles(0, %N) as n:          grid %n: i64 in tiles(0, %N, 128) as n:
      %0: i64 = tile_size tiling=n         ->     %0: i64 = add %n, 128
      %1: i64 = add %n, %0

What only steers gradients is dropped. It does not judge whether a size suits the hardware:
each backend does.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from tilec.errors import ScheduleError
from tilec.ir import Axis, Const, Custom, Detach, Op, Program, TileSize, Tiling, Value
from tilec.ir.walk import expand, ranges, walk
from tilec.passes.rebuild import rebuild
from tilec.schedule import LARGEST_TILE


def tilings(program: Program) -> list[Tiling]:
    """Every tiling, in order of first use. A schedule gives sizes to those that are not `fixed`."""
    found: list[Tiling] = []
    for op in walk(program.body):
        found += [op.tiling] if isinstance(op, TileSize) else []
        found += [each.axis.tiling for each in ranges(op) if each.axis and each.axis.tiling]
    return list(dict.fromkeys(found))


def tile_sizes(program: Program, tiles: Mapping[str, int]) -> dict[Tiling, int]:
    """The size of each tiling, or a `ScheduleError`."""
    known = {tiling.name: tiling for tiling in tilings(program)}
    for name, size in tiles.items():
        if name not in known:
            hint = f"its tiles are {', '.join(known)}" if known else "it has no tiles"
            raise ScheduleError(f"the schedule sizes a tile {name!r}, which {program.name} does not have", hint=hint)
        if isinstance(size, bool) or not isinstance(size, int) or not 1 <= size <= LARGEST_TILE:
            raise ScheduleError(f"the size of tile {name!r} must be an integer from 1 to {LARGEST_TILE}, not {size!r}")
        if known[name].fixed not in (None, size):
            raise ScheduleError(f"{program.name} fixes tile {name!r} at {known[name].fixed}, so it cannot be {size}")
    if missing := [name for name, tiling in known.items() if tiling.fixed is None and name not in tiles]:
        raise ScheduleError(f"the schedule gives no size for tile {missing[0]!r} of {program.name}")
    return {tiling: tiling.fixed or tiles[name] for name, tiling in known.items()}


def specialise(program: Program, tiles: Mapping[str, int]) -> Program:
    sizes = tile_sizes(program, tiles)
    steered = {op.result: op.operand for op in walk(program.body) if isinstance(op, (Detach, Custom))}

    @cache
    def sized(item: Any) -> Any:
        if item in steered:
            return sized(steered[item])
        if isinstance(item, Axis) and item.tiling:
            return replace(item, size=sizes[item.tiling])
        if isinstance(item, Value) and item.shape:
            return replace(item, shape=tuple(map(sized, item.shape)))
        return item

    def constant(op: Op) -> Iterable[Op]:
        if isinstance(op, (Detach, Custom)):
            return []
        return [Const(op.result, sizes[op.tiling], location=op.location) if isinstance(op, TileSize) else op]

    whole = dict(program.whole)
    fixed = [Const(each.value, whole[each.value.name]) for each in program.dimensions if each.value.name in whole]
    dimensions = tuple(each for each in program.dimensions if each.value.name not in whole)
    return rebuild(replace(program, dimensions=dimensions, body=(*fixed, *expand(program.body, constant))), sized)
