"""What `tc.draw` gives: the recipe for one tensor of an example."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from tilec.ir import DType
from tilec.language.sizes import Size, evaluate


@dataclass(frozen=True, kw_only=True)
class Draw:
    """How an example makes one tensor. Any number here may be an expression of dimensions."""

    dtype: DType | None = None

    # Values. With none of these, floats are normal with deviation `scale` and integers are small.
    scale: float = 1.0
    low: Size | float | None = None  # with `high`: uniform, `low <= value < high`
    high: Size | float | None = None
    distinct: bool = False  # no value repeats
    sorted: bool = False  # ascending along the last axis
    offsets: Size | int | None = None  # ascending along the last axis, from exactly 0 to exactly this

    # Memory. With none of these, the tensor is contiguous and aligned.
    order: tuple[int, ...] | None = None  # the axes from the slowest to the fastest
    pad: Size | int = 0  # unused elements after each run of the fastest axis
    strides: tuple[Size | int, ...] | None = None  # in elements, instead of `order` and `pad`
    shift: Size | int = 0  # elements between an aligned address and the first element

    def at(self, sizes: Mapping[str, int]) -> Draw:
        """The same, with plain numbers for every expression."""
        return replace(self, **{each.name: evaluate(getattr(self, each.name), sizes) for each in fields(self)})

    def strides_for(self, shape: tuple[int, ...], sizes: Mapping[str, int]) -> tuple[int, ...]:
        if self.strides is not None:
            return tuple(evaluate(stride, sizes) for stride in self.strides)
        strides = [0] * len(shape)
        step = 1
        pad = evaluate(self.pad, sizes)
        for dim in reversed(self.order or range(len(shape))):
            strides[dim] = step
            step *= max(shape[dim], 1) + pad
            pad = 0  # only the fastest axis is padded
        return tuple(strides)
