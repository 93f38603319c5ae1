"""What atomics, bitcasts and folds mean on torch tensors. The interpreter and the simulator share it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilec.ir.functions import FUNCTIONS, convert, torch_dtype
from tilec.ir.ops import Atomic, Combiner, Const, Fold
from tilec.ir.types import DType, Value

Conversion = Callable[[torch.Tensor, DType], torch.Tensor]

_ATOMICS: dict[str, Callable[..., torch.Tensor]] = {"add": torch.add, "max": torch.maximum, "min": torch.minimum}


def put(target: torch.Tensor, key: tuple[Any, ...], tile: torch.Tensor, atomic: Atomic | None) -> None:
    """`target[key] = tile`, or an atomic. `key` holds only slices or only arrays, whose repeats are taken in order."""
    tile = tile.to(target.dtype)
    if not atomic:
        bits = torch.uint8 if target.itemsize == 1 else target.dtype  # torch cannot index every 8-bit float
        target.view(bits)[key] = tile.view(bits)
    elif all(part is ... or isinstance(part, slice) for part in key):
        target[key] = _ATOMICS[atomic](target[key], tile)
    else:
        *indices, tile = (each.flatten() for each in torch.broadcast_tensors(*map(torch.as_tensor, key), tile))
        elements = torch.zeros_like(indices[0])
        for along, size in zip(indices, target.shape, strict=True):
            elements = elements * size + along
        repeats = _earlier_repeats(elements)
        for repeat in repeats.unique():
            chosen = repeats == repeat
            distinct = tuple(along[chosen] for along in indices)
            target[distinct] = _ATOMICS[atomic](target[distinct], tile[chosen])


def _earlier_repeats(numbers: torch.Tensor) -> torch.Tensor:
    """For each number, how often it has come before."""
    ordered, order = numbers.sort(stable=True)
    ranks = torch.arange(len(numbers), device=numbers.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).index_put_((order,), ranks)


def bitcast(tile: torch.Tensor, source: DType, dtype: DType) -> torch.Tensor:
    """`tile` may hold its values in a wider dtype than `source`."""
    return tile.to(torch_dtype(source)).view(torch_dtype(dtype))


def fold(op: Fold, tiles: Sequence[torch.Tensor], conversion: Conversion = convert) -> list[torch.Tensor]:
    """A scan by doubling: after each step, an element has combined twice as many of those up to it."""
    flips = [0] * op.reverse
    tiles = [tile.movedim(op.dim, 0).flip(flips) for tile in tiles]
    distance = 1
    while distance < len(tiles[0]):
        earlier, later = [tile[:-distance] for tile in tiles], [tile[distance:] for tile in tiles]
        combined = _combined(op.combiner, [*earlier, *later], conversion)
        tiles = [torch.cat([old[:distance], new.expand_as(old[distance:])]) for old, new in zip(tiles, combined)]
        distance *= 2
    return [tile.flip(flips).movedim(0, op.dim) if op.running else tile[-1] for tile in tiles]


def _combined(combiner: Combiner, arguments: list[torch.Tensor], conversion: Conversion) -> list[torch.Tensor]:
    values: dict[Value, torch.Tensor] = dict(zip(combiner.parameters, arguments, strict=True))
    for op in combiner.steps:
        if isinstance(op, Const):
            widest = torch.float64 if op.result.dtype.kind == "float" else torch.int64
            result = torch.tensor(op.value, dtype=widest, device=arguments[0].device)
        elif op.function == "bitcast":
            result = bitcast(values[op.operands[0]], op.operands[0].dtype, op.result.dtype)
        else:
            result = FUNCTIONS[op.function].tensor(*(values[operand] for operand in op.operands))
        values[op.result] = conversion(result, op.result.dtype)
    return [values[value] for value in combiner.yields]
