"""Tensors that reveal stray accesses: they start filled with NaN, and lie between guard bands of NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tilec.errors import ArgumentError
from tilec.language import Draw
from tilec.runtime.overlap import Footprint, overlaps_itself

BAND = 4096  # bytes on each side
POISON = 0xFF  # NaN in every float type, and -1 in every integer type


@dataclass(frozen=True)
class TensorSpec:
    """How to make one argument, in any process."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    shift: int  # in elements, from an aligned address
    values: Draw | Path  # how to draw them, or the file that holds them

    @property
    def extent(self) -> int:
        """In elements."""
        return Footprint(self.shape, self.strides, 1).extent

    @property
    def overlaps_itself(self) -> bool:
        return overlaps_itself(Footprint(self.shape, self.strides, 1))

    def meta(self) -> torch.Tensor:
        buffer = torch.empty(self.shift + self.extent, dtype=self.dtype, device="meta")
        return buffer.as_strided(self.shape, self.strides, self.shift)


@dataclass
class Arena:
    """The memory of one run."""

    device: torch.device
    blocks: list[tuple[str, torch.Tensor, torch.Tensor]] = field(default_factory=list)  # name, bytes, the view

    def argument(self, spec: TensorSpec, generator: torch.Generator) -> torch.Tensor:
        tensor = self._allocate(f"`{spec.name}`", spec.dtype, spec.shape, spec.strides, spec.shift)
        distinct = _unexpanded(tensor)
        if isinstance(spec.values, Path):
            distinct.copy_(torch.load(spec.values, mmap=True))
        else:
            distinct.copy_(_draw(spec, spec.values, distinct.shape, generator))
        return tensor

    def empty(self, size: Sequence[int], *, dtype: torch.dtype, device: Any = None) -> torch.Tensor:
        """Stands in for `torch.empty`."""
        strides = torch.empty(size, device="meta").stride()
        return self._allocate(f"the allocated tensor of shape {list(size)}", dtype, size, strides, 0)

    def trespass(self) -> str | None:
        """Says where a byte that belongs to no element was changed: in a band, or between the elements."""
        for name, buffer, view in self.blocks:
            rest = buffer.clone()
            elements = rest.as_strided(
                (*view.shape, view.itemsize),
                (*(stride * view.itemsize for stride in view.stride()), 1),
                view.storage_offset() * view.itemsize,
            )
            _unexpanded(elements).fill_(POISON)
            if rest.min() != POISON:
                first_byte = int((rest != POISON).to(torch.uint8).argmax())
                offset = first_byte // view.itemsize - view.storage_offset()
                return f"wrote outside {name}, at element offset {offset} from its start"
        return None

    def _allocate(
        self, name: str, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], shift: int
    ) -> torch.Tensor:
        elements = shift + Footprint(tuple(shape), tuple(strides), 1).extent
        buffer = torch.full((2 * BAND + elements * dtype.itemsize,), POISON, dtype=torch.uint8, device=self.device)
        view = buffer.view(dtype).as_strided(tuple(shape), tuple(strides), BAND // dtype.itemsize + shift)
        self.blocks.append((name, buffer, view))
        return view


def saved(name: str, tensor: torch.Tensor, folder: Path) -> TensorSpec:
    """The spec of a copy of a caller's tensor, with its strides and alignment."""
    path = folder / f"{name}.pt"
    torch.save(_unexpanded(tensor.detach()).to("cpu", copy=True), path)
    shift = tensor.data_ptr() % 256 // tensor.itemsize
    return TensorSpec(name, tensor.dtype, tuple(tensor.shape), tensor.stride(), shift, path)


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def _draw(spec: TensorSpec, draw: Any, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    random: dict[str, Any] = {"generator": generator, "device": generator.device}
    count, floating = math.prod(shape), spec.dtype.is_floating_point
    low, high = (0, 2 if spec.dtype == torch.bool else 8) if draw.high is None else (draw.low or 0, draw.high)
    if count == 0:
        return torch.empty(shape)
    if draw.offsets is not None:
        if draw.offsets < 0:
            raise ArgumentError(f"the example asks for offsets up to {draw.offsets} in `{spec.name}`")
        values = torch.randint(0, draw.offsets + 1, shape, **random).sort().values
        values[..., -1], values[..., 0] = draw.offsets, 0
        return values
    if floating and draw.high is None:
        values = torch.randn(shape, **random).mul_(draw.scale)
    elif floating:
        values = torch.rand(shape, **random).mul_(high - low).add_(low)
    else:
        high = low + count if draw.distinct and draw.high is None else high
        values = _integers(spec, range(math.ceil(low), math.ceil(high)), draw.distinct, count, random).view(shape)
    return values.sort().values if draw.sorted else values


def _integers(spec: TensorSpec, choices: range, distinct: bool, count: int, random: dict[str, Any]) -> torch.Tensor:
    low, high = choices.start, choices.stop
    refusal = f"the example cannot draw {count}{' distinct' * distinct} values for `{spec.name}` from {low} to {high}"
    if high - low < (count if distinct else 1):
        raise ArgumentError(refusal)
    if low < -(2**63) or high >= 2**63:
        raise ArgumentError(f"{refusal}: the bounds must fit in 64 bits")
    if not distinct:
        return torch.randint(low, high, [count], **random)
    if high - low > (2 if spec.dtype == torch.bool else 256**spec.dtype.itemsize):
        raise ArgumentError(f"{refusal}: {spec.dtype} cannot tell that many apart")
    # Adding its rank to each of a sorted sample makes them distinct, in memory that does not grow with the range.
    ascending = torch.randint(low, high - count + 1, [count], **random).sort().values
    ascending += torch.arange(count, device=ascending.device)
    return ascending[torch.randperm(count, **random)]
