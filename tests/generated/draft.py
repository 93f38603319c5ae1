"""A kernel that is being written: its lines, its variables in scope, its tensors and their sizes."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from math import ceil

TILED, WHOLE, PLAIN = ("M", "N", "K", "L"), ("P", "Q", "R"), ("B", "H")
USUAL_TILE = 128
LARGE_GRID = (450, 900)  # iterations at the usual tile: from three to seven for each multiprocessor of an H100
LONG_LOOP = (1024, 4096)  # elements


@dataclass(frozen=True)
class Axis:
    index: str  # as it is written in a subscript
    dim: str
    kind: str  # "tile", "whole" or "scalar"
    covers: bool = True  # its loop visits the whole dimension
    parts: "Axis | None" = None  # the grid axis whose iterations share out this dimension by loaded bounds

    def __str__(self):
        return self.dim if self.kind == "whole" else self.index


@dataclass(frozen=True)
class Variable:
    name: str
    axes: tuple[Axis, ...]
    dtype: str = "f32"
    size: float = 1.0  # roughly, of its elements

    def __str__(self):
        return self.name


@dataclass
class Tensor:
    name: str
    dims: tuple[str, ...]
    dtype: str
    settings: str = ""  # of tc.draw, for its values
    allocated: bool = False
    written_by: int | None = None  # which grid
    size: float = 1.0


@dataclass
class Scope:
    axes: list[Axis] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    certain: bool = True  # it runs at least once whatever the data


class Draft:
    def __init__(self, random, dtype=None, empty=False, large=False):
        self.random, self.large = random, large
        self.half = dtype or self.weighted(bf16=6, f16=3, f32=1)  # of most tensors and dots
        self.aligned = self.chance(0.75)
        self.sizes = {dim: self.tiled_size() for dim in TILED}
        self.sizes |= {dim: self.whole_size() for dim in WHOLE}
        self.sizes |= {dim: random.choice((2, 1, 3)) for dim in PLAIN}
        if large:
            self.sizes |= {dim: self.ragged(random.randint(*LONG_LOOP)) for dim in TILED}
        elif self.chance(0.06) or empty:
            self.sizes[random.choice(TILED + PLAIN)] = 0
        self.tensors, self.lines, self.scopes = [], [], [Scope()]
        self.used = set()
        self.names = 0

    def chance(self, probability):
        return self.random.random() > 1 - probability

    def weighted(self, **weights):
        return self.random.choice([name for name, weight in weights.items() for _ in range(weight)])

    def tiled_size(self):
        if self.chance(0.12):
            return self.random.choice((1, 2, 7, 8, 16))
        if self.chance(0.2):
            return self.random.choice((64, 128, 256))
        return 8 * self.random.randint(3, 37) if self.chance(0.6 * self.aligned) else self.random.randint(17, 200)

    def ragged(self, size):
        """About `size`: whole tiles, whole vectors of 16 bytes, or neither."""
        multiple = self.random.choice((USUAL_TILE, 16, 16) if self.aligned else (1, 1, 8))
        return -(-size // multiple) * multiple

    def fill_the_gpu(self, axes):
        """Sizes the dimensions of a grid's axes so that it has several blocks for each multiprocessor."""
        blocks = self.random.randint(*LARGE_GRID)
        for position, axis in enumerate(axes):
            count = ceil(blocks ** (1 / (len(axes) - position)))
            self.sizes[axis.dim] = self.ragged(count * USUAL_TILE - 64) if axis.kind == "tile" else count
            blocks /= count

    def whole_size(self):
        if self.chance(0.1 if self.aligned else 0.6):
            return self.random.choice((5, 1, 2, 12, 20, 33, 61, 100))
        return self.random.choice((64, 64, 64, 32, 32, 16, 8, 48, 80, 96, *[128] * 2 * (self.half != "f32")))

    def fresh(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def line(self, text):
        self.lines.append("    " * len(self.scopes) + text)

    @contextmanager
    def block(self, header, axes=(), certain=True):
        self.line(f"{header}:")
        self.scopes.append(Scope(list(axes), certain=certain))
        yield
        self.scopes.pop()

    def axes(self, kind):
        """Those in scope."""
        if kind == "whole":
            return [Axis(":", dim, kind) for dim in WHOLE]
        return [axis for scope in self.scopes for axis in scope.axes if axis.kind == kind]

    def variables(self):
        return [variable for scope in self.scopes for variable in scope.variables]

    def define(self, text, axes, dtype="f32", size=1.0, stem="v"):
        variable = Variable(self.fresh(stem), tuple(axes), dtype, size)
        self.line(f"{variable} = {text}")
        self.scopes[-1].variables.append(variable)
        return variable

    def tensor(self, stem, dims, dtype, settings="", **traits):
        self.tensors.append(Tensor(self.fresh(stem), tuple(dims), dtype, settings, **traits))
        return self.tensors[-1]

    def dimension(self, dim):
        """For use in arithmetic: some argument must then give its size."""
        self.used.add(dim)
        return dim

    def storage(self, tensor):
        """The settings of tc.draw that lay a tensor out in memory."""
        rank, settings = len(tensor.dims), []
        order = list(range(rank))
        if rank > 1 and self.chance(0.3):
            order = self.random.sample(order, rank) if self.chance(0.3) else [*order[:-2], *order[:-3:-1]]
            settings.append(f"order={tuple(order)}")
        if self.aligned and self.chance(0.95):
            unit = 16 if tensor.dtype in ("e4m3", "e5m2") else 8
            pad = -self.sizes.get(tensor.dims[order[-1]], 4) % unit + unit * self.chance(0.2)
            return [*settings, f"pad={pad}"] if pad and rank > 1 else settings
        if self.chance(0.2) and not tensor.settings:
            strides, step = [], self.random.choice((1, 2, 3))
            for dim in reversed(tensor.dims):
                strides.insert(0, 0 if tensor.written_by is None and self.chance(0.3) else step)
                step *= max(self.sizes.get(dim, 4), 1)
            return [f"strides={tuple(strides)}"]
        return [*settings, f"pad={self.random.choice((0, 1, 3))}", f"shift={self.random.choice((0, 1, 2))}"]

    def source(self):
        given = {dim for tensor in self.tensors if not tensor.allocated for dim in tensor.dims}
        needed = self.used | {dim for tensor in self.tensors if tensor.allocated for dim in tensor.dims}
        for dim in sorted(needed - given) or ["B"] * (not given):
            self.tensor("sizing", [dim], "f32")
        arguments = [tensor for tensor in self.tensors if not tensor.allocated]
        allocated = [tensor for tensor in self.tensors if tensor.allocated]
        dims = [dim for dim in self.sizes if any(dim in text for tensor in arguments for text in tensor.dims)]
        draws = {t.name: ", ".join(filter(None, [f"tc.{t.dtype}", t.settings, *self.storage(t)])) for t in arguments}
        sizes = ", ".join(f"{dim}={self.sizes[dim]}" for dim in dims)
        return "\n".join([
            "import tilec as tc",
            f'{", ".join(self.sizes)} = tc.dims("{" ".join(self.sizes)}")',
            "@tc.kernel",
            "@tc.example(",
            f"    {sizes}, gain=0.75, count={self.random.randint(0, 3)},",
            *(f"    {name}=tc.draw({settings})," for name, settings in draws.items()),
            ")",
            "def kernel(",
            *(f"    {tensor.name}: tc.Tensor[{', '.join(tensor.dims)}]," for tensor in arguments),
            "    gain: float, count: int,",
            "):",
            *(f"    {t.name} = tc.empty([{', '.join(t.dims)}], tc.{t.dtype})" for t in allocated),
            *self.lines,
            f"    return {', '.join(tensor.name for tensor in allocated)}".rstrip(),
            "",
        ])  # fmt: skip
