"""Generated programs that also have folds, reshapes, quantised loads, paired indices, atomics and ragged grids."""

from dataclasses import replace

from tests.generated.draft import Axis
from tests.generated.programs import Writer, stretched, subscript

THEN = "lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])"


def write_extended_program(random, dtype=None):
    writer = ExtendedWriter(random, dtype)
    writer.ragged_grid() if writer.chance(0.2) else writer.grid()
    return writer.source()


class ExtendedWriter(Writer):
    def ragged_grid(self):
        self.grids, self.with_dots, self.fuel = 1, self.chance(0.8), self.random.randint(3, 6)
        segment = Axis(self.fresh("e"), "B", "scalar")
        rows, columns = self.tile_axis("M", covers=False, parts=segment), self.tile_axis("N")
        self.own = [segment, rows, columns]
        edges = self.tensor("edges", ["B + 1"], "i32", f"offsets={self.dimension('M')}").name
        header = f"for ({segment}, {rows}), {columns} in tc.grid(tc.ragged({edges}), tc.tiles({self.dimension('N')}))"
        with self.block(header, self.own):
            self.output()

    def output(self):
        if self.chance(0.8) or not (axes := self.stored_axes()):
            return super().output()
        value, kind = self.tame(self.value(axes, 4)), self.weighted(add=3, max=1, min=1)
        indices = [axis.index for axis in value.axes]
        if self.chance(0.5):
            indices[0] = self.indices(value.axes[0])
        target = self.tensor("out", [axis.dim for axis in value.axes], "f32", written_by=self.grids)
        return self.line(f"tc.atomic_{kind}({target.name}{subscript(indices)}, {value})")

    def value(self, axes, depth):
        axes = tuple(axes)
        if len(axes) > 2 or self.fuel <= 0 or self.chance(0.6):
            return super().value(axes, depth)
        rank, deep = len(axes), depth > 0
        distinct = rank and len({axis.dim for axis in axes}) == rank
        production = self.weighted(
            fold=3 * (deep and rank > 0),
            folded=2 * (deep and rank < 2),
            ranked=2 * (rank < 2),
            regrouped=3 * (deep and any(map(self.is_even, axes))),
            quantised=3 * bool(distinct),
            paired=bool(distinct),
            noise=rank > 0,
            byte_dot=2 * (rank == 2 and self.with_dots),
            batched=deep and rank == 2 and self.with_dots,
        )
        self.fuel -= 1
        return getattr(self, production)(axes, depth - 1)

    def is_even(self, axis):
        return axis.kind == "whole" and self.sizes[axis.dim] % 2 == 0

    def positions(self, axis):
        return f"{axis}.index" if axis.kind == "tile" else f"tc.arange({self.dimension(axis.dim)})"

    def steps(self, value):
        """Of a recurrence that forgets quickly."""
        return f"{THEN}, (0.5 * tc.sigmoid({value}), {value})"

    def fold(self, axes, depth):
        value, dim = self.tame(self.value(axes, depth)), self.random.randrange(len(axes))
        text = f"tc.scan({self.steps(value)}, {dim}, (1.0, 0.0), reverse={self.chance(0.3)})[1]"
        return self.define(text, axes, size=2 * value.size)

    def folded(self, axes, depth):
        value, dim = self.widened(axes, depth)
        value = self.tame(value)
        return self.define(f"tc.reduce({self.steps(value)}, {dim}, (1.0, 0.0))[1]", axes, size=2 * value.size)

    def ranked(self, axes, depth):
        """Of a loaded tile, whose order no rounding changes."""
        wider = (*axes, self.other_axis(axes))
        tile = self.tensor("x", [axis.dim for axis in wider], self.half).name + subscript(a.index for a in wider)
        if self.chance(0.5) or wider[-1].kind == "whole" and self.sizes[wider[-1].dim] < 2:
            return self.define(f"tc.arg{self.weighted(max=1, min=1)}({tile}, -1) * 0.01", axes)
        return self.define(f"tc.topk({tile}, 2)[{self.random.randrange(2)}][..., 1] * 0.1", axes, size=4)

    def regrouped(self, axes, depth):
        dim = self.random.choice([dim for dim, axis in enumerate(axes) if self.is_even(axis)])
        value, before = self.tame(self.value(axes, depth)), ":, " * dim
        shape = [self.dimension(axis.dim) if axis.kind == "whole" else axis.index for axis in axes]
        if self.chance(0.5):
            halves = f"tc.stack([{value}[{before}1::2], -{value}[{before}0::2]], axis={dim + self.chance(0.7)})"
        else:
            parts = self.random.choice((["-1", "2"], ["2", "-1"]))
            grouped = f"{value}.reshape({subscript([*shape[:dim], *parts, *shape[dim + 1 :]])})"
            halves = f"({grouped} + tc.max({grouped}, axis={dim + self.chance(0.5)}, keepdim=True))"
        return self.define(f"{halves}.reshape({subscript(shape)})", axes, size=2 * value.size)

    def quantised(self, axes, depth):
        dims, indices = [axis.dim for axis in axes], [axis.index for axis in axes]
        words = self.tensor("w", dims, self.weighted(u8=3, i8=1, i32=1), "low=0, high=128").name
        if axes[-1].kind == "whole":
            indices[-1] = f"0:{self.dimension(axes[-1].dim)}"
        values = words + self.random.choice(("", ".view(tc.u4)", ".view(tc.i4)", ".view(tc.e2m1)")) + subscript(indices)
        scales = self.tensor("scales", dims, self.weighted(f16=1, e8m0=1), "low=0.01, high=0.04").name
        dim = self.random.randrange(len(axes))
        indices[dim] = f"{self.positions(axes[dim])} // {self.random.choice((2, 16, 32, 128, 24))}"
        return self.define(f"{self.filled(axes)} + {values} * {scales}{subscript(indices)}", axes, size=3)

    def paired(self, axes, depth):
        dims, indices = [axis.dim for axis in axes], [axis.index for axis in axes]
        dim, at = self.random.randrange(len(axes)), self.random.randint(1, len(axes))
        indices[dim], at = self.indices(axes[dim]), max(at, dim + 1)
        dims.insert(at, "H")
        indices.insert(at, f"{self.positions(axes[dim])} % 3")
        return self.define(self.tensor("x", dims, self.half).name + subscript(indices), axes, self.half)

    def noise(self, axes, depth):
        terms = (stretched(f"({self.positions(axis)} << {20 * dim})", dim, len(axes)) for dim, axis in enumerate(axes))
        return self.define(f"tc.rand(count, {' + '.join(terms)})", axes)

    def bytes(self, axes):
        flipped = self.chance(0.5)
        stored = axes[::-1] if flipped else axes
        name = self.tensor("w", [axis.dim for axis in stored], "i8", "low=-9, high=9").name
        return name + subscript(axis.index for axis in stored) + ".T" * flipped

    def byte_dot(self, axes, depth):
        inner = self.other_axis(axes)
        product = f"{self.bytes((axes[0], inner))} @ {self.bytes((inner, axes[1]))}"
        return self.define(f"{product} * 0.03", axes, size=1 + self.sizes[inner.dim] ** 0.5)

    def batched(self, axes, depth):
        inner = self.other_axis(axes)
        both = f"tc.stack([{self.operand((axes[0], inner), depth)}, {self.operand((axes[0], inner), 0)}])"
        product = self.define(f"tc.sum({both} @ {self.operand((inner, axes[1]), 0)}, axis=0)", axes)
        return replace(product, size=2 + 2 * self.sizes[inner.dim] ** 0.5)
