"""Writes a random well-typed kernel, with its example, as the text of a `.tile` file.

Programs grow backwards from their stores: `value(axes)` writes lines that compute a tile of those axes.
Each has no race and keeps its numbers moderate, and nothing discontinuous is applied to a rounded value,
so a right backend agrees with the interpreter. Results may depend on the tile sizes.
"""

from contextlib import nullcontext
from dataclasses import replace
from math import prod

from hypothesis import strategies

from tests.generated.draft import PLAIN, TILED, Axis, Draft, Variable

UNARY = (
    "tc.tanh({})", "tc.sigmoid({})", "tc.silu({})", "tc.gelu({})", "tc.gelu_tanh({})", "tc.softplus({})",
    "tc.exp(tc.minimum({}, 0.5))", "tc.exp2(-tc.abs({}))", "tc.log(2.0 + tc.abs({}))", "tc.sqrt(1.0 + tc.abs({}))",
    "tc.rsqrt(1.0 + {0} * {0})", "1.0 / (1.0 + tc.abs({}))", "{} * gain", "{} + 0.5", "-{}",
)  # fmt: skip
BINARY = (
    "{} + {}", "{} * {}", "tc.maximum({}, {})", "tc.minimum({}, {})", "{} / (2.0 + tc.abs({}))",
    "{} - 0.5 * {}",  # with fused multiply-adds, a product less itself is not quite zero
)  # fmt: skip
SUMS = ("{0} += {1}", "{0} -= {1}", "{0} += {1}", "{0} = gain * ({1}) + {0}", "{0} += {1}", "{0} -= ({1}) / 3.0")
LARGEST_RANK_3 = 2**15  # elements, if a loop's tiles hold 32


def write_program(random, dtype=None, empty=False, large=False):
    """`random` is a `random.Random`. `dtype` names that of the dots, which is otherwise bf16, f16 or f32."""
    writer = Writer(random, dtype, empty, large)
    # The reference for a large program runs only some iterations, so no second grid may depend on them all.
    for _ in range(1 if large else 1 + writer.chance(0.1)):
        writer.grid()
    return writer.source()


programs = strategies.randoms(use_true_random=False).map(write_program)


def subscript(indices):
    return f"[{', '.join(indices)}]"


def stretched(text, dim, rank):
    return text + subscript(":" if each == dim else "None" for each in range(rank)) if rank > 1 else text


class Writer(Draft):
    grids = 0

    def grid(self):
        random = self.random
        self.grids += 1
        self.with_dots, self.fuel = self.chance(0.8), random.randint(3, 8) if self.grids == 1 else 2
        scalars = [Axis(self.fresh(dim.lower()), dim, "scalar") for dim in PLAIN if self.chance(0.35)]
        tiles = [self.tile_axis(dim, covers=self.chance(0.9)) for dim in TILED[: random.choice((1, 2, 2, 1, 0))]]
        self.own = scalars + tiles or [Axis(self.fresh("b"), "B", "scalar")]
        if self.chance(0.15):
            random.shuffle(self.own)
        if self.large:
            self.fill_the_gpu(self.own)
        ranges = [self.grid_range(axis) for axis in self.own]
        if self.own[-1].kind == "tile" and sum(self.sizes.values()) % 3 == 0:
            ranges[-1] = f"reversed({ranges[-1]})"
        with self.block(f"for {', '.join(map(str, self.own))} in tc.grid({', '.join(ranges)})", self.own):
            for _ in range(1 + self.chance(0.25)):
                self.output()

    def grid_range(self, axis):
        dim = self.dimension(axis.dim)
        if axis.kind == "scalar":
            return dim
        parts = (("count", dim), ("8", f"{dim} - 8"), (f"{dim} // 2",), (f"{dim} + 5",))
        return self.tiles(*((dim,) if axis.covers else self.random.choice(parts)))

    def tile_axis(self, dim, **traits):
        return Axis(self.fresh(dim.lower()), dim, "tile", **traits)

    def tiles(self, *bounds):
        size = f", size={self.random.choice((64, 32, 16, 24))}" if self.chance(0.1) else ""
        return f"tc.tiles({', '.join(bounds)}{size})"

    def output(self):
        """Statements that end in a store."""
        roomy = sum(axis.kind == "tile" for axis in self.own) < 2 and len(self.scopes) < 3
        kind = self.weighted(store=6, loop=4 * roomy, branch=1)
        if kind == "branch":
            with self.block(f"if {self.condition()}", certain=False):
                self.store(self.value(self.stored_axes(), 4))
        elif kind == "loop":
            state = self.random.sample(self.axes("whole"), self.random.choice((2, 2, 1, 0)))
            result = self.loop(tuple(state), 4, storing=True)
            if self.chance(0.6):
                self.store(result)
        else:
            self.store(self.value(self.stored_axes(), 4))

    def stored_axes(self):
        axes = self.axes("tile")[-2:]
        for whole in self.random.sample(self.axes("whole"), 2):
            if len(axes) < 2 and self.chance(0.9):
                axes.append(whole)
        return tuple(axes[::-1] if self.chance(0.15) else axes)

    def store(self, value):
        """To a new tensor, with an axis for each of the grid's. Gives the text that loads it back."""
        shared_out = {axis.parts for axis in value.axes}
        others = [axis for axis in self.own if axis not in value.axes and axis not in shared_out]
        others += [axis for axis in self.axes("scalar") if axis not in self.own and self.chance(0.5)]
        axes = self.interleaved(others, value.axes)
        indices = [f"{axis}.id" if axis in others and axis.kind == "tile" else axis.index for axis in axes]
        tiles = [axis for axis in axes if axis.kind == "tile"]
        complete = all(scope.certain for scope in self.scopes) and all(axis.covers for axis in axes)
        complete = complete and len(set(tiles)) == len(tiles) and not set(tiles) & set(others)
        complete = complete and all(axis in axes for axis in self.axes("tile") + self.axes("scalar"))
        allocated = complete and self.chance(0.7)
        if tiles and not allocated and self.chance(0.2):
            axis = self.random.choice(tiles)
            if axis not in others:
                # Past the end of their tensor the indices load as zeros, and two stores to element 0 would race.
                scatter = self.chance(0.5) and (axis.covers or axis.parts) and self.indices(axis, "distinct=True")
                indices[axes.index(axis)] = scatter or f"{axis} + {self.random.choice((8, -1, 3))}"
        dtype = self.half if self.chance(0.6) and value.size < 500 else "f32"
        traits = {"allocated": allocated, "written_by": self.grids, "size": value.size}
        dims = ["4" if axis in others and axis.kind == "tile" else axis.dim for axis in axes]
        place = self.tensor("out", dims, dtype, **traits).name + subscript(indices)
        self.line(f"{place} {'+=' if not allocated and self.chance(0.4) else '='} {value}")
        return replace(value, name=place, dtype=dtype)

    def interleaved(self, scalars, axes):
        merged = list(axes)
        for axis in reversed(scalars):
            merged.insert(self.random.randint(0, max(len(merged) - 1, 0)) if self.chance(0.4) else 0, axis)
        return merged

    def indices(self, axis, settings=""):
        """A loaded tile of indices into the axis's dimension, some of them out of range."""
        values = ", ".join(filter(None, [f"low=-2, high={axis.dim} + 2", settings]))
        return f"{self.tensor('at', [axis.dim], self.weighted(i32=2, i64=1), values).name}[{axis.index}]"

    def integer(self, low, high):
        """A scalar that is loaded from an argument."""
        axes = self.axes("scalar")
        dim, index = (axes[-1].dim, axes[-1].index) if axes else ("H", "0")
        return f"{self.tensor('n', [dim], self.weighted(i32=2, i64=1), f'low={low}, high={high}').name}[{index}]"

    def condition(self):
        options = [f"{axis}.id % 2 == 0" for axis in self.axes("tile")] + [f"{a} != 1" for a in self.axes("scalar")]
        return f"{self.integer(-1, 3)} >= 0" if self.chance(0.4) else self.random.choice([*options, "count > 0"])

    def value(self, axes, depth):
        """A variable of exactly these axes."""
        axes = tuple(axes)
        known = [variable for variable in self.variables() if variable.axes in (axes, axes[::-1])]
        if known and self.chance(0.3 if depth > 0 and self.fuel > 0 else 0.6) and depth < 4:
            found = self.random.choice(known)
            return found if found.axes == axes else replace(found, name=f"{found}.T", axes=axes)
        if depth <= 0 or self.fuel <= 0:
            return self.load(axes)
        self.fuel -= 1
        rank, nested = len(axes), len(self.scopes) - 2
        elements = prod(self.sizes[axis.dim] if axis.kind == "whole" else 32 for axis in axes)
        small = any(elements * self.sizes[axis.dim] <= LARGEST_RANK_3 for axis in self.axes("whole"))
        production = self.weighted(
            load=3 * (depth < 4),
            dot=14 * (rank == 2 and self.with_dots),
            loop=(7, 2, 0)[min(nested, 2)],
            shared_operand=(12 if self.large else 3) * (rank == 2 and self.with_dots and nested < 1),
            unary=4,
            binary=7,
            select=3 * (rank > 0),
            reduce=10 if rank < 2 else int(rank == 2 and small and not self.with_dots),
            scan=(0, 4, 2, 1)[rank],
            pick=3 * (rank < 2),
            transpose=rank == 2,
            rotate=any(axis.kind == "whole" for axis in axes),
            branch=nested < 3,
            recurrence=2 * (nested < 2),
            matrix_by_vector=2 * (rank == 1 and self.with_dots),
            reload=nested < 2 and 0 < rank < 3,
        )
        return getattr(self, production)(axes, depth - 1)

    def tame(self, value):
        """Scaled, if need be, to a size that a function or a 16-bit dtype takes well."""
        if value.size <= 4:
            return value
        return self.define(f"{value} * {1 / value.size:.2g}", value.axes)

    def load(self, axes, depth=0):
        scalars = [axis for axis in self.axes("scalar") if self.chance(0.6)][:2]
        flipped = len(axes) == 2 and self.chance(0.3)
        places = self.interleaved(scalars, axes[::-1] if flipped else axes) or [Axis("0", "H", "scalar")]
        dims = tuple(axis.dim for axis in places)
        readable = [t for t in self.tensors if t.dims == dims and not t.settings and t.written_by != self.grids]
        if readable and self.chance(0.9 if readable[-1].written_by else 0.3):
            tensor = readable[-1]
        else:
            tensor = self.tensor("x", dims, self.half if self.chance(0.9 if len(axes) > 1 else 0.5) else "f32")
        indices = [axis.index for axis in places]
        if self.chance(0.18):
            at = self.random.randrange(len(places))
            axis = places[at]
            if axis.kind == "scalar":
                indices[at] = self.integer(-1, 4)
            elif self.chance(0.4):
                indices[at] = self.indices(axis)
            elif axis.kind == "whole":
                start = self.random.choice(("count", "count * 8", self.integer(-9, 9)))
                indices[at] = f"{start} : {start} + {self.dimension(axis.dim)}"
            else:
                indices[at] += self.random.choice((" + 8", " - 1", " + count", " - 16", f" - {axis}.start"))
        return self.define(tensor.name + subscript(indices) + ".T" * flipped, axes, tensor.dtype, tensor.size)

    def operand(self, axes, depth):
        value = self.tame(self.value(axes, depth if self.chance(0.6) else 0))
        return value.name if value.dtype == self.half else f"{value}.to(tc.{self.half})"

    def other_axis(self, axes):
        """One to contract or reduce."""
        unused = [axis for axis in self.axes("tile") if axis not in axes]
        if unused and self.chance(0.7):
            return unused[-1]
        return self.random.choice(self.axes("whole") * 2 + self.axes("tile"))

    def product(self, axes, depth, inner):
        return self.spelt_product(self.operand((axes[0], inner), depth), self.operand((inner, axes[1]), depth))

    def spelt_product(self, a, b):
        return f'tc.dot({a}, {b}, precision="tf32")' if self.half == "f32" and self.chance(0.4) else f"{a} @ {b}"

    def dot(self, axes, depth):
        inner = self.other_axis(axes)
        return self.define(self.product(axes, depth, inner), axes, size=1 + self.sizes[inner.dim] ** 0.5)

    def shared_operand(self, axes, depth):
        """A loop of dots, in which a loaded operand has a second reader: before the dot or after, or in an `if`."""
        header, inner, length = self.loop_header(tiled=True)
        side = self.random.randrange(2)
        reader = self.weighted(sum=3, dot=2, function=2, transposed_dot=1, store=1)
        other_axes = {"sum": (axes[side],), "transposed_dot": axes[::-1]}.get(reader, axes)
        total = self.define(self.filled(axes), axes, size=2 + length**0.6, stem="state")
        other = self.define(self.filled(other_axes), other_axes, size=total.size, stem="state")
        del self.scopes[-1].variables[-2:]  # nothing else in the loop reads them
        with self.block(header, [inner], certain=inner.covers):
            operands = [self.loaded_operand((axes[0], inner)), self.loaded_operand((inner, axes[1]))]
            # A wgmma reads a computed first operand from registers, which the next iteration must not overwrite.
            first = f"({operands[0]} * gain).to(tc.{self.half})" if self.chance(0.25) else operands[0]
            steps = [
                lambda: self.line(f"{total} += {self.spelt_product(first, operands[1])}"),
                lambda: self.read_again(reader, operands, side, other),
            ]
            self.random.shuffle(steps)
            for step in steps:
                with self.block(f"if {self.condition()}", certain=False) if self.chance(0.2) else nullcontext():
                    step()
        term = {"sum": stretched(other.name, side, 2), "transposed_dot": f"{other}.T"}.get(reader, other.name)
        return self.define(f"{total} + {term}", axes, size=2 * total.size)

    def loaded_operand(self, axes):
        value = self.load(axes)
        return value if value.dtype == self.half else self.define(f"{value}.to(tc.{self.half})", axes, self.half)

    def read_again(self, reader, operands, side, state):
        shared, pair = operands[side], list(operands)
        if reader == "store":
            self.store(shared)
        elif reader == "sum":
            self.line(f"{state} += tc.sum({shared}, axis={1 - side})")
        elif reader == "transposed_dot":
            self.line(f"{state} += {self.spelt_product(f'{pair[1]}.T', f'{pair[0]}.T')}")
        elif reader == "function":
            pair[side] = f"tc.tanh({shared}).to(tc.{self.half})"
            self.line(f"{state} += {self.spelt_product(*pair)}")
        else:
            pair[1 - side] = self.loaded_operand(pair[1 - side].axes)
            self.line(f"{state} += {self.spelt_product(*pair)}")

    def unary(self, axes, depth):
        return self.define(self.random.choice(UNARY).format(self.tame(self.value(axes, depth))), axes)

    def smaller(self, axes, depth):
        """A value that stretches to these axes."""
        if not axes or self.chance(0.4):
            return self.tame(self.value(axes, depth))
        if self.chance(0.2):
            return self.tame(self.value((), depth))
        dim = self.random.randrange(len(axes))
        vector = self.tame(self.value([axes[dim]], depth))
        return replace(vector, name=stretched(vector.name, dim, len(axes)))

    def binary(self, axes, depth):
        operands = [self.tame(self.value(axes, depth)), self.smaller(axes, depth)]
        self.random.shuffle(operands)
        return self.define(self.random.choice(BINARY).format(*operands), axes, size=sum(v.size for v in operands))

    def select(self, axes, depth):
        places = [f"{a}.index" if a.kind == "tile" else f"tc.arange({self.dimension(a.dim)})" for a in axes]
        first, last = stretched(places[0], 0, len(axes)), stretched(places[-1], len(axes) - 1, len(axes))
        kind = self.weighted(causal=2 * (len(axes) > 1), stripes=1, loaded=1, runs=1)
        if kind == "loaded":
            condition = f"{self.load(axes)} > 0"
        elif kind == "runs":
            runs = f"tc.cumsum(({self.load(axes[:1])} > 1).to(tc.i32), axis=0)"
            condition = f"{stretched(runs, 0, len(axes))} % 2 == 0"
        else:
            condition = f"{first} >= {last}" if kind == "causal" else f"({first} - count + {last} // 3) % 5 != 0"
        value = self.value(axes, depth)
        other = self.smaller(axes, depth) if self.chance(0.3) else Variable("0.0", (), value.dtype)
        return self.define(f"tc.where({condition}, {value}, {other}).to(tc.f32)", axes, size=value.size)

    def widened(self, axes, depth, extra=None):
        """A value with one more axis, and where that lies."""
        dim = self.random.randint(0, len(axes))
        if len(axes) == 2:
            extra = min(self.axes("whole"), key=lambda axis: self.sizes[axis.dim])
        wider = (*axes[:dim], extra or self.other_axis(axes), *axes[dim:])
        return self.value(wider, depth if len(wider) < 3 else 0), dim

    def reduce(self, axes, depth, extra=None):
        value, dim = self.widened(axes, depth, extra)
        kind = self.weighted(sum=3, max=2, min=1)
        growth = 1 + self.sizes[value.axes[dim].dim] ** 0.7 if kind == "sum" else 2
        return self.define(f"tc.{kind}({value}, axis={dim})", axes, size=value.size * growth)

    def scan(self, axes, depth):
        value, dim = self.value(axes, depth), self.random.randrange(len(axes))
        text = f"tc.cumsum({value}, axis={dim}{', reverse=True' * self.chance(0.3)})"
        return self.define(text, axes, size=value.size * (1 + self.sizes[axes[dim].dim] ** 0.7))

    def pick(self, axes, depth):
        value, dim = self.widened(axes, depth)
        index = self.random.choice(("-1", "0", "count"))
        return self.define(f"{value}[{':, ' * dim}{index}]", axes, value.dtype, value.size)

    def transpose(self, axes, depth):
        value = self.value(axes[::-1], depth)
        return self.define(f"{value}.T", axes, value.dtype, value.size)

    def rotate(self, axes, depth):
        """Slices and joins along a whole axis. Adding zeros gives the axis its name again."""
        dim = self.random.choice([dim for dim, axis in enumerate(axes) if axis.kind == "whole"])
        first, length = self.tame(self.value(axes, depth)), self.sizes[axes[dim].dim]
        if length == 1:
            return first
        second = self.tame(self.value(axes, 0)) if self.chance(0.4) else first
        cut = length // 2 if self.chance(0.6) else self.random.randint(1, length - 1)
        parts = f"{first}[{':, ' * dim}{cut}:], {second}[{':, ' * dim}:{cut}]"
        return self.define(f"{self.filled(axes)} + tc.cat([{parts}], axis={dim})", axes, size=first.size)

    def filled(self, axes, fill=None):
        shape = subscript(self.dimension(axis.dim) if axis.kind == "whole" else axis.index for axis in axes)
        return (f"tc.full({shape}, {fill})" if fill else f"tc.zeros({shape})") if axes else fill or "0.0"

    def branch(self, axes, depth):
        value, result = self.tame(self.value(axes, depth)), self.fresh("v")
        self.line(f"{result} = {value}.to(tc.f32)")
        for header in (f"if {self.condition()}", "else")[: 1 + self.chance(0.5)]:
            with self.block(header, certain=False):
                self.line(f"{result} = {result} * 0.5 + {self.tame(self.value(axes, depth))}")
        return Variable(result, axes, size=3)

    def recurrence(self, axes, depth):
        """Carries a short float, an integer and a flag, swaps two tiles, and skips iterations."""
        first, second, steps, flag = (self.fresh(stem) for stem in ("state", "state", "steps", "flag"))
        starts = f"{self.operand(axes, 0)}, {self.filled(axes)}.to(tc.{self.half})" if axes else "0.5, 0.0"
        dtype = self.half if axes else "f32"
        self.line(f"{first}, {second}, {steps}, {flag} = {starts}, 0, True")
        header, axis, _ = self.loop_header(tiled=self.chance(0.3))
        with self.block(header, [axis], certain=False):
            if self.chance(0.4):
                with self.block(f"if {self.condition()}"):
                    self.line("continue")
            self.scopes[-1].variables.append(Variable(first, axes, dtype))
            term = self.tame(self.value(axes, depth))
            self.line(f"{first}, {second} = tc.tanh({second} + {term}).to(tc.{dtype}), {first}")
            self.line(f"{steps}, {flag} = ({steps} * 3 + 1) % 7, not {flag}")
        return self.define(f"{first} + tc.where({flag}, {second}, {steps} * 0.1)", axes, size=2)

    def matrix_by_vector(self, axes, depth):
        inner = self.other_axis(axes)
        text = f"{self.operand((axes[0], inner), depth)} @ {self.operand((inner,), depth)}"
        return self.define(text, axes, size=1 + self.sizes[inner.dim] ** 0.5)

    def reload(self, axes, depth):
        """Through memory, where program order holds."""
        stored = self.store(self.value(axes, depth))
        return self.define(stored.name, axes, stored.dtype, stored.size)

    def loop_header(self, tiled):
        """The header, its axis and about how many elements or iterations it has."""
        if not tiled:
            stop = self.weighted(H=2, count=1, loaded=1, literal=1)
            stop = {"loaded": lambda: self.integer(0, 4), "literal": lambda: "2"}.get(stop, lambda: stop)()
            axis = Axis(self.fresh("i"), self.dimension("H"), "scalar", covers=stop == "H")
            return f"for {axis} in range({stop})", axis, 3
        taken = {axis.dim for axis in self.axes("tile")}
        dim = self.dimension(self.random.choice([dim for dim in TILED if dim not in taken] or TILED))
        scalars, outer = [axis for axis in self.own if axis.kind == "scalar"], self.axes("tile")
        kind = self.weighted(all=6, packed=3 * bool(scalars), causal=2 * bool(outer), loaded=1)
        axis, bounds = self.tile_axis(dim, covers=kind == "all"), [dim]
        if kind == "packed":
            axis = replace(axis, parts=scalars[0])
            edges = self.tensor("edges", [f"{scalars[0].dim} + 1"], "i32", f"offsets={dim}").name
            bounds = [f"{edges}[{scalars[0]}]", f"{edges}[{scalars[0]} + 1]"]
        elif kind == "causal":
            bounds = self.random.choice(([f"{outer[0]}.stop"], [f"{outer[0]}.start", dim]))
        elif kind == "loaded":
            bounds = [self.integer(-2, 20), self.integer(0, f"{dim} + 9")]
        over = f"reversed({self.tiles(*bounds)})" if self.chance(0.15) else self.tiles(*bounds)
        return f"for {axis} in {over}", axis, max(self.sizes[dim], 1)

    def loop(self, axes, depth, storing=False):
        """Carries a tile of these axes, and perhaps a second value."""
        header, axis, length = self.loop_header(tiled=storing or self.chance(0.8))
        shapes = [axes, *[axes if self.chance(0.5) else axes[:1]] * self.chance(0.3)]
        states, sums = [], self.chance(0.5) and not storing
        for shape in shapes:
            initial = f"{self.tame(self.value(shape, 0))}.to(tc.f32)" if self.chance(0.25) else None
            states.append(Variable(self.fresh("state"), shape, size=2 + length**0.6))
            self.line(f"{states[-1]} = {initial or self.filled(shape, '0.25' * self.chance(0.1))}")
        with self.block(header, [axis], certain=axis.covers):
            if not sums:  # the terms may then read what is carried, through a function that bounds it
                for state in states:
                    self.define(f"tc.tanh({state} * {1 / state.size:.2g})", state.axes)
            if storing:
                self.store(self.value(self.stored_axes(), depth))
            for state in states:
                term = self.term(state.axes, depth, axis)
                self.line(self.update(state, term, sums))
        if len(states) == 1:
            return states[0]
        second = stretched(states[1].name, 0, len(axes)) if shapes[1] != axes else states[1].name
        return self.define(f"{states[0]} + tc.silu({second})", axes, size=states[0].size)

    def update(self, state, term, sums):
        if self.chance(0.1):
            return f"{state} = tc.maximum({state}, {term})"
        if sums:
            return self.sum_into(state, term)
        keep = "0.5" if self.chance(0.5) else f"tc.sigmoid({self.smaller(state.axes, 1)})"
        return f"{state} = {state} * {keep} + {term}"

    def sum_into(self, state, term):
        """The spelling follows from the text so far, and takes nothing from the random stream."""
        return SUMS[len(self.lines) % len(SUMS)].format(state, term)

    def term(self, axes, depth, axis):
        """What one iteration of a loop over `axis` adds to a tile of `axes`."""
        if axis.kind == "tile" and len(axes) == 2 and self.with_dots:
            return self.product(axes, depth, axis)
        if axis.kind == "tile" and len(axes) < 2:
            return self.reduce(axes, depth if self.chance(0.6) else 0, axis)
        if axis.kind == "tile":
            return f"{self.tame(self.value(axes, depth))} * {self.tame(self.reduce((), 0, axis))}"
        return self.tame(self.value(axes, depth))
