"""Writes the code that merges the results of a split loop's parts, in the order of the parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilec.analysis.reductions import Extreme, Reduction, RescaledSum, Selection, Sum
from tilec.ir import Value
from tilec.ir.builder import Builder


class Merge:
    """`of_part(position, part)` is what one part gave for a carried value. Parts count in the loop's order."""

    def __init__(
        self,
        build: Builder,
        kinds: Sequence[Reduction],
        initial: Sequence[Value],
        of_part: Callable[[int, int], Value],
        parts: int,
    ) -> None:
        self.build, self.kinds, self.initial, self.of_part, self.parts = build, kinds, initial, of_part, parts
        self.running: dict[int, list[Value]] = {}

    def total(self, position: int) -> Value:
        return self.so_far(position)[-1]

    def so_far(self, position: int) -> list[Value]:
        """The value before any part, and after each."""
        if position not in self.running:
            kind, first = self.kinds[position], self.initial[position]
            if isinstance(kind, RescaledSum):
                first = self.rescaled(kind, first, self.initial[kind.top])
            values = self.running[position] = [first]
            for part in range(self.parts):
                values.append(self.with_part(position, values[-1], part))
        return self.running[position]

    def with_part(self, position: int, before: Value, part: int) -> Value:
        build, own = self.build, self.of_part(position, part)
        match kind := self.kinds[position]:
            case Sum():
                return build.map("add", before, own, name=own.name)
            case Extreme():
                return build.map(kind.function, before, own, name=own.name)
            case Selection():
                wins = build.map(kind.comparison, self.of_part(kind.best, part), self.so_far(kind.best)[part])
                return build.map("where", wins, own, before, name=own.name)
            case RescaledSum():
                return build.map("add", before, self.rescaled(kind, own, self.of_part(kind.top, part)), name=own.name)

    def rescaled(self, kind: RescaledSum, value: Value, own_top: Value) -> Value:
        """A sum that is relative to `own_top`, made relative to the greatest of all. Both may be -inf."""
        build, top = self.build, self.total(kind.top)
        distance = build.map("where", build.map("eq", own_top, top), 0.0, build.map("sub", own_top, top))
        factor = build.map(kind.rescaling.function, distance, name="rescale")
        stretched = build.arrange(factor, value.shape, kind.rescaling.dims) if factor.shape else factor
        return build.map("mul", value, stretched, name=value.name)
