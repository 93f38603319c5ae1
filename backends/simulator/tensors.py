"""Global memory: which elements an access reaches, whether it may, and races between a block's threads."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import gcd, prod
from typing import Any

import numpy as np
import torch

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.layout import Layout
from tilec.backends.cutedsl.plan.tma import LONGEST_BOX
from tilec.backends.simulator.faults import ILLEGAL, OUT_OF_BOUNDS, require
from tilec.backends.simulator.onchip import Touch, clash
from tilec.backends.simulator.ordering import Clock
from tilec.ir import Atomic, Tensor, Value
from tilec.ir.tensors import put
from tilec.variant import ALIGNMENT

MANY = -1  # in place of a thread's number


@dataclass(frozen=True)
class Region:
    """The tile's elements at the product of `positions` are the tensor's at `indices`."""

    tensor: Tensor
    indices: list[Any]  # an array for each of the tensor's axes
    positions: list[Any]  # and for each of the tile's
    paired: list[int | None] | None = None  # if some indices pair up, the tile's axis for each of the tensor's

    @property
    def keyed_shape(self) -> tuple[int, ...]:
        """The shape of `tensor[in_tensor]`."""
        return self.shape if self.paired else tuple(map(len, self.indices))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.positions))

    @property
    def in_tensor(self) -> Any:
        if not self.paired:
            return _key(self.indices)
        shapes = ([-1 if each == dim else 1 for each in range(len(self.positions))] for dim in self.paired)
        return tuple(along.reshape(shape) for along, shape in zip(self.indices, shapes, strict=True))

    @property
    def in_tile(self) -> Any:
        return _key(self.positions)


def _key(axes: list[Any]) -> Any:
    if all(len(axis) and (np.diff(axis) == 1).all() for axis in axes):
        return (*(slice(axis[0], axis[-1] + 1) for axis in axes), ...)
    return np.ix_(*axes)


@cache
def threads_of(layout: Layout) -> Any:
    """For each element, the first thread that holds it."""
    total = np.zeros((), np.int32)
    for axis, extent in zip(layout.axes, layout.extents, strict=True):
        rest, thread = np.arange(extent), np.zeros(extent, np.int32)
        for size, stride in axis:
            rest, thread = rest // size, thread + rest % size * stride
        total = total[..., None] + thread
    return total


class GlobalMemory:
    """Races are looked for only within a block, since the author promises that iterations are independent."""

    def __init__(self, tensors: Mapping[Tensor, torch.Tensor], written: set[Tensor]) -> None:
        self.tensors = tensors
        self.touches: list[tuple[Hashable, Touch | None]] = [(None, None)]
        # For reads and for writes: each element's latest touch, and the thread that made it.
        self.latest = {tensor: np.zeros((2, 2, *tensors[tensor].shape), np.int32) for tensor in written}
        # A workspace that another one reuses has the same elements.
        shared = {id(tensors[tensor]): touches for tensor, touches in self.latest.items()}
        self.latest |= {tensor: shared[id(made)] for tensor, made in tensors.items() if id(made) in shared}

    def region(
        self, access: p.Access, values: Mapping[Value, Any], extents: Sequence[int], shift: Sequence[int] = ()
    ) -> Region | None:
        """What the access's own guards let through, which must be inside the tensor. None if that is nothing."""
        if access.valid and not values[access.valid]:
            return None
        indices: list[Any] = []
        reached, dims = [np.ones(extent, bool) for extent in extents], access.dims
        for index, dim in zip(access.indices, dims, strict=True):
            if isinstance(index, Value) or dim is None:
                indices.append(np.array([values[index]]))  # type: ignore[index]
                continue
            moved = np.arange(extents[dim]) + (shift[dim] if shift else 0)
            kept = moved < (values[index.high] if index.high else np.inf)
            if isinstance(index, p.Slice):
                found, kept = moved + values[index.offset], kept & (moved >= (values[index.low] if index.low else 0))
            else:
                found = values[index.indices].numpy().astype(np.int64)
                kept &= (found >= 0) & (found < values[index.size])
            indices.append(found)
            reached[dim] &= kept
        indices = [found if dim is None else found[reached[dim]] for found, dim in zip(indices, dims, strict=True)]
        positions = [kept.nonzero()[0] for kept in reached]
        if not all(map(len, indices)):
            return None
        for dim, (found, size) in enumerate(zip(indices, self.tensors[access.tensor].shape, strict=True)):
            text = f"indices {found.min()} to {found.max()} on axis {dim} of {access.tensor.name}, of size {size}"
            require(found.min() >= 0 and found.max() < size, OUT_OF_BOUNDS, text)
        return Region(access.tensor, indices, positions, dims if len(access.gathers) > 1 else None)

    def box(self, described: p.TensorMap, origin: Sequence[int], extents: Sequence[int]) -> Region | None:
        """What TMA moves, as a tile with the tensor's order of axes."""
        tensor, name = self.tensors[described.tensor], described.tensor.name
        lengths = dict(zip(described.dims, (extents[1], extents[0])))
        legal = described.rows <= LONGEST_BOX and not extents[0] % described.rows and not extents[1] % described.panel
        require(legal, ILLEGAL, f"boxes of {described.rows} x {described.panel} do not make up a tile of {name}")
        require(described.kind != "write" or min(origin) >= 0, ILLEGAL, f"a bulk write to {name} starts at {origin}")
        if tensor.numel():
            strides = [tensor.stride(dim) for dim in described.dims[1:] if tensor.shape[dim] > 1]
            offsets = [tensor.data_ptr(), *(n * tensor.itemsize for n in (origin[0], *strides))]
            aligned = all(strides) and not any(offset % ALIGNMENT for offset in offsets)
            require(aligned, ILLEGAL, f"a TMA copy of {name} is not aligned to {ALIGNMENT} bytes")
        indices, positions = [], []
        for dim, size in enumerate(tensor.shape):
            found = np.arange(lengths.get(dim, 1)) + origin[described.dims.index(dim)]
            # A single zero stands in for an empty tensor.
            kept = (found >= 0) & (found < max(size, 1))
            indices.append(found[kept])
            positions += [kept.nonzero()[0]] * (dim in lengths)
        if not all(map(len, indices)):
            return None
        require(tensor.numel() or described.kind != "write", OUT_OF_BOUNDS, f"a bulk write to {name}, which is empty")
        return Region(described.tensor, indices, positions) if tensor.numel() else None

    def check_vectors(self, region: Region, access: p.Access, layout: Layout, vector: int) -> None:
        tensor = self.tensors[region.tensor]
        strides = [stride if size > 1 else 0 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)]
        first = sum(int(found[0]) * stride for found, stride in zip(region.indices, strides, strict=True))

        def suits(dim: int) -> bool:
            kept, others = region.positions[dim], [n for d, n in enumerate(strides) if d != access.tiled[dim]]
            counts = [layout.run(dim), kept[0], len(kept), tensor.data_ptr() // tensor.itemsize + first, *others]
            return strides[access.tiled[dim]] == 1 and not any(count % vector for count in counts)

        text = f"vectors of {vector} elements of {region.tensor.name} are misaligned, or cross an edge"
        require(any(map(suits, range(len(region.positions)))), ILLEGAL, text)

    def row_alignment(self, region: Region, access: p.Access, contiguous: int) -> int:
        """The greatest number of bytes that divides the address of every row along the tile's axis `contiguous`."""
        tensor, along = self.tensors[region.tensor], access.tiled[contiguous]
        first = sum(int(found[0]) * stride for found, stride in zip(region.indices, tensor.stride(), strict=True))
        varying = [dim for dim, found in enumerate(region.indices) if dim != along and min(found) < max(found)]
        steps = [tensor.stride(dim) for dim in varying]
        return gcd(tensor.data_ptr() + first * tensor.itemsize, *(step * tensor.itemsize for step in steps))

    def read(self, region: Region | None, tile: torch.Tensor) -> torch.Tensor:
        tile.zero_()
        if region:
            tile[region.in_tile] = self.tensors[region.tensor][region.in_tensor].reshape(region.shape)
        return tile

    def write(self, region: Region, tile: torch.Tensor, atomic: Atomic | None = None) -> None:
        part = tile[region.in_tile].reshape(region.keyed_shape)
        put(self.tensors[region.tensor], region.in_tensor, part, atomic)

    def record(self, region: Region, block: Hashable, new: Touch, clock: Clock, layout: Layout | None) -> None:
        """`layout` is given if it says which single thread touches each element."""
        if region.tensor not in self.latest or (isinstance(new.op, p.StoreGlobal) and new.op.atomic):
            return
        key, shape = region.in_tensor, region.keyed_shape
        threads = threads_of(layout)[region.in_tile].reshape(shape) if layout else np.full(shape, MANY)
        for writes, (touches, holders) in enumerate(self._planes(region.tensor)):
            numbers = touches[key]
            for number in np.unique(numbers) if prod(shape) and numbers.any() else ():
                place, old = self.touches[number]
                if place is not block or old is None or old.precedes(clock):
                    continue
                others = (numbers == number) & (
                    (holders[key] != threads) | (threads == MANY) | (old.group != new.group)
                )
                if others.any() and (writes or new.writes):
                    raise clash(new, old, region.tensor.name)
                threads = np.where(others, MANY, threads)
        touches, holders = self._planes(region.tensor)[new.writes]
        touches[key], holders[key] = len(self.touches), threads
        self.touches.append((block, new))

    def _planes(self, tensor: Tensor) -> list[tuple[Any, Any]]:
        return [(self.latest[tensor][writes, 0, ...], self.latest[tensor][writes, 1, ...]) for writes in (0, 1)]
