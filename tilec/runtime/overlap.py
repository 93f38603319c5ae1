"""Whether strided views share an element. Views of one buffer often interleave without doing so."""

from __future__ import annotations

from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy
import torch

_MOST_WORK = 100_000  # the general question is NP-complete; views of real buffers take a few steps
_ORIGIN = 2**56  # an imaginary address that stays positive at any real distance


class Footprint(NamedTuple):
    """The bytes that a tensor covers, from its first."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @staticmethod
    def of(tensor: torch.Tensor) -> Footprint:
        itemsize = tensor.element_size()
        return Footprint(tuple(tensor.shape), tuple(stride * itemsize for stride in tensor.stride()), itemsize)

    @property
    def extent(self) -> int:
        if 0 in self.shape:
            return 0
        return self.itemsize + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))


@lru_cache(maxsize=4096)
def overlaps(first: Footprint, second: Footprint, distance: int) -> bool:
    """Whether they share a byte when `second` starts `distance` bytes after `first`, as far as can be told."""
    try:
        return bool(numpy.shares_memory(_array(first, 0), _array(second, distance), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except numpy.exceptions.TooHardError:
        return False


def overlaps_itself(footprint: Footprint) -> bool:
    """Whether two different indices have the same address.

    Take the first axis on which they differ. Subtracting the smaller position from both keeps their addresses equal,
    so it is enough to compare, for each axis, the slice at position 0 with the slices after it.
    """
    shape, strides, itemsize = footprint
    for dim, (size, stride) in enumerate(zip(shape, strides)):
        if size > 1 and footprint.extent:
            first_slice = Footprint(shape[dim + 1 :], strides[dim + 1 :], itemsize)
            later_slices = Footprint((size - 1, *first_slice.shape), strides[dim:], itemsize)
            if overlaps(first_slice, later_slices, stride):
                return True
    return False


def _array(footprint: Footprint, offset: int) -> numpy.ndarray:
    """An array at an imaginary address, for NumPy's solver. Nothing reads it."""
    interface = {
        "version": 3,
        "data": (_ORIGIN + offset, True),
        "shape": footprint.shape,
        "strides": footprint.strides,
        "typestr": f"|V{footprint.itemsize}",
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))
