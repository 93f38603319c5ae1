"""The meaning of the language: runs checked or lowered programs with torch, on a CPU or a GPU.

A tile at an edge really is shorter, so there is no padding and a `Mask` does nothing. Scalars are Python
numbers. Each operation is prepared once, as a closure over its slots in one list of values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilec.errors import ArgumentError, FailedAssertion
from tilec.ir import (
    F32,
    Arrange,
    Assert,
    Axis,
    Block,
    Const,
    Custom,
    Detach,
    Dot,
    DType,
    Empty,
    Fold,
    For,
    Grid,
    If,
    Iota,
    Load,
    LoopIndex,
    Map,
    Mask,
    Op,
    Pick,
    Print,
    Program,
    Range,
    Reduce,
    Require,
    Reshape,
    Scan,
    Span,
    Store,
    Tensor,
    TileSize,
    Tiling,
    Value,
    Window,
    tensors,
)
from tilec.ir.evaluate import evaluate_host, launches, read_arguments
from tilec.ir.functions import FUNCTIONS, Number, convert, fit, torch_dtype
from tilec.ir.walk import indexed_shape, tile_dims, written
from tilec.passes.specialise import tile_sizes, tilings

DEFAULT_TILE = 64

_Gather = Callable[[torch.Tensor], tuple[tuple[torch.Tensor, ...], torch.Tensor]]
Step = Callable[[], None]

_TAKE_A_NUMBER = ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")  # as their second operand, in torch


@dataclass(frozen=True)
class Sample:
    """Asks for only some iterations of some launches. The caller sees to it that they need none of the others.

    Afterwards `written` holds a bool tensor, by name, for each output that such a launch stores to: true where it
    was stored. Nothing is known of its other elements.
    """

    iterations: Mapping[int, Sequence[int]]  # by the number of the launch. A grid's last range varies fastest.
    written: dict[str, torch.Tensor] = field(default_factory=dict)


def interpret(
    program: Program,
    arguments: Sequence[Any],
    tiles: Mapping[str, int],
    *,
    float64: bool = False,
    empty: Callable[..., torch.Tensor] = torch.empty,
    sample: Sample | None = None,
) -> Any:
    """Runs `program` on arguments that fit its parameters. Tiles that are not given hold `DEFAULT_TILE`.

    With `float64`, every float is computed and allocated as one. A store to an argument still rounds
    to that tensor's dtype, so pass float64 copies of those that are written.
    """
    check_host(program, arguments, tiles)
    machine = Machine(program, arguments, tile_sizes_of(program, tiles), float64, empty)
    with torch.no_grad(), torch.autocast(machine.device.type, enabled=False):
        machine.run(sample or Sample({}))
    returns = program.returns
    if isinstance(returns, tuple):
        return tuple(machine.tensors[tensor] for tensor in returns)
    return machine.tensors[returns] if returns else None


def check_host(program: Program, arguments: Sequence[Any], tiles: Mapping[str, int]) -> None:
    """Raises `ArgumentError` for a `tc.require` that fails, or a `tc.empty` of an impossible size."""
    inputs = read_arguments(program, arguments)
    values = evaluate_host(program, inputs, lambda tiling: tiles.get(tiling.name, DEFAULT_TILE))
    given = ", ".join(f"{value.name}={number}" for value, number in inputs.items())
    for op in program.body:
        if isinstance(op, Require) and not values[op.condition]:
            raise ArgumentError(
                f"{program.name} requires {op.text}", op.location, f"this call has {given}" if given else None
            )
    for op in program.body:
        if isinstance(op, Empty):
            shape = [values[size] for size in op.tensor.sizes]
            if min(shape, default=0) < 0:
                raise ArgumentError(f"{op.tensor.name} would have a negative size: {shape}", op.location)
            if math.prod(max(size, 1) for size in shape) * op.tensor.dtype.itemsize >= 2**63:
                raise ArgumentError(f"the bytes of {op.tensor.name} would not fit in 64 bits: {shape}", op.location)


def check_assertion(op: Assert, holds: bool) -> None:
    if not holds:
        raise FailedAssertion(f"an assertion failed: {op.text}", op.location)


def tile_sizes_of(program: Program, tiles: Mapping[str, int]) -> dict[Tiling, int]:
    defaults = {tiling.name: DEFAULT_TILE for tiling in tilings(program) if tiling.fixed is None}
    return tile_sizes(program, {**defaults, **tiles})


def _as_tf32(tile: torch.Tensor) -> torch.Tensor:
    """Tensor cores read only the upper 19 bits of an f32."""
    return (tile.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)


def _rounds_f32_products(device: torch.device) -> bool:
    """Whether the caller has allowed torch to multiply f32 matrices at a lower precision."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("ieee", "none")


def _window(tile: torch.Tensor, dim: int, offset: int, length: int) -> torch.Tensor:
    result = tile.new_zeros((*tile.shape[:dim], length, *tile.shape[dim + 1 :]))
    low, high = max(offset, 0), min(offset + length, tile.shape[dim])
    if low < high:
        result.narrow(dim, low - offset, high - low).copy_(tile.narrow(dim, low, high - low))
    return result


@dataclass
class _Place:
    """The part of a tensor that an access reaches, and where that lies in the tile. A gathered axis is whole."""

    inner: tuple[int | slice, ...]
    outer: tuple[slice, ...] | None  # None if it is the whole tile


class Machine:
    """One run of a program. The race check subclasses it, so that a plain call pays nothing for that."""

    def __init__(
        self,
        program: Program,
        arguments: Sequence[Any],
        sizes: Mapping[Tiling, int],
        float64: bool,
        empty: Callable[..., torch.Tensor],
    ) -> None:
        self.program, self.sizes, self.float64, self.empty = program, sizes, float64, empty
        self.tensors = {p: a for p, a in zip(program.parameters, arguments, strict=True) if isinstance(p, Tensor)}
        self.device = next((tensor.device for tensor in self.tensors.values()), torch.device("cpu"))
        self.written = set(written(program.body))
        self.marks: dict[Tensor, torch.Tensor] = {}  # where a sample has stored
        self.values: list[Any] = []
        self.slots: dict[Value | Axis, int] = {}  # an axis's slot holds its number of real elements
        self.constants: dict[Value, Number] = {}
        self.scalars = read_arguments(program, arguments)
        for value, number in self.scalars.items():
            self.values[self.slot(value)] = self.fitting(value.dtype)(number)

    def run(self, sample: Sample) -> None:
        for number, grid in enumerate(self.launches()):
            if number == 0 and sample.iterations:
                self.mark_stores(sample)
            count, run = self.iterations(grid)
            for iteration in sample.iterations.get(number, range(count)):
                run(iteration)

    def mark_stores(self, sample: Sample) -> None:
        grids = [grid for grid, _ in launches(self.program, self.scalars, self.sizes.__getitem__)]
        for tensor in written(tuple(grids[number] for number in sample.iterations)):
            if tensor in (*self.program.parameters, *self.program.returned):
                marks = torch.zeros(self.tensors[tensor].shape, dtype=torch.bool, device=self.device)
                self.marks[tensor] = sample.written[tensor.name] = marks

    def launches(self) -> Iterator[Grid]:
        """Allocates the tensors, and gives each launch in order once the host's scalars are set for it."""
        self.set_scalars(evaluate_host(self.program, self.scalars, self.sizes.__getitem__))
        for op in self.program.body:
            if isinstance(op, Empty):
                self.allocate(op)
        for grid, host in launches(self.program, self.scalars, self.sizes.__getitem__):
            if any(isinstance(op, LoopIndex) for op in self.program.body):
                self.set_scalars(host)
            yield grid

    def set_scalars(self, host: Mapping[Value, Number]) -> None:
        for op in self.program.body:
            if isinstance(op, (Const, TileSize, Map)):
                self.prepare(op)()
            # Emitted host code computes floats as Python does, and a size such as `int(N * 0.29)` must agree with it.
            if isinstance(op, (Map, LoopIndex)) and op.result.dtype.kind != "float":
                self.values[self.slot(op.result)] = host[op.result]

    def slot(self, item: Value | Axis) -> int:
        if item not in self.slots:
            self.slots[item] = len(self.values)
            self.values.append(item.size if isinstance(item, Axis) else None)
        return self.slots[item]

    def reader(self, items: Iterable[Value | Axis]) -> Callable[[], list[Any]]:
        values, slots = self.values, [self.slot(item) for item in items]
        return lambda: [values[slot] for slot in slots]

    def stored(self, dtype: DType) -> torch.dtype:
        return torch.float64 if self.float64 and dtype.kind == "float" else torch_dtype(dtype)

    def dtype(self, dtype: DType) -> torch.dtype:
        """The dtype that holds a tile. Torch can do little with 8-bit floats, so their values are held in f32."""
        return self.stored(F32 if dtype.saturation else dtype)

    def conversion(self, dtype: DType) -> Callable[[torch.Tensor], torch.Tensor]:
        held, limit = self.dtype(dtype), dtype.saturation
        if limit and self.float64:
            return lambda tile: tile.to(held).clamp(-limit, limit)
        return (lambda tile: convert(tile, dtype).to(held)) if limit else lambda tile: tile.to(held)

    def fitting(self, dtype: DType) -> Callable[[Any], Number]:
        if not self.float64 or dtype.kind != "float":
            return lambda number: fit(number, dtype)
        limit = dtype.saturation
        return (
            (lambda number: math.copysign(limit, number) if abs(number) > limit else float(number)) if limit else float
        )

    def block(self, block: Block) -> Step:
        steps = [self.prepare(op) for op in block]

        def run() -> None:
            for step in steps:
                step()

        return run

    def prepare(self, op: Op) -> Step:
        match op:
            case For():
                return self.loop(op)
            case If():
                return self.branch(op)
            case Store():
                return self.store(op)
            case Fold():
                return self.fold(op)
            case Assert():
                return lambda: check_assertion(op, self.values[self.slot(op.condition)])
            case Detach() | Custom():
                return self.copier((op.result,), (op.operand,))
            case Print():
                return lambda: print(*(p if isinstance(p, str) else self.values[self.slot(p)] for p in op.parts))
        values, slot, compute = self.values, self.slot(op.result), self.expression(op)  # type: ignore[attr-defined]
        return lambda: values.__setitem__(slot, compute())

    def expression(self, op: Op) -> Callable[[], Any]:
        match op:
            case Const() | TileSize():
                number = self.fitting(op.result.dtype)(op.value if isinstance(op, Const) else self.sizes[op.tiling])
                self.constants[op.result] = number
                return lambda: number
            case Map(function="bitcast"):
                return self.bitcast(op)
            case Map():
                return self.tile_map(op) if op.result.shape else self.scalar_map(op)
            case Load():
                return self.load(op)
            case Dot():
                return self.dot(op)
            case Iota():
                count, dtype = self.reader(op.result.shape), self.dtype(op.result.dtype)
                return lambda: torch.arange(*count(), dtype=dtype, device=self.device)
            case Arrange():
                return self.arrange(op)
            case Reshape():
                return self.reshape(op)
            case Window() | Pick() | Reduce() | Scan() | Mask():
                values, slot, function = self.values, self.slot(op.operand), self.along_axis(op)
                return (lambda: function(values[slot])) if op.result.shape else lambda: function(values[slot]).item()
        raise TypeError(f"the interpreter cannot run {type(op).__name__}")

    def allocate(self, op: Empty) -> None:
        tensor, shape = op.tensor, tuple(self.reader(op.tensor.sizes)())
        self.tensors[tensor] = self.empty(shape, dtype=self.stored(tensor.dtype), device=self.device)
        if op.fill:
            self.tensors[tensor].fill_(self.fitting(tensor.dtype)(self.values[self.slot(op.fill)]))

    def stepping(self, each: Range) -> tuple[Callable[[], range], Callable[[int], None]]:
        """A function that gives the range's indices, and one that enters the iteration at an index."""
        values, index, start, stop = self.values, *map(self.slot, (each.index, each.start, each.stop))
        axis = each.axis
        if axis is None:
            size = 1
        elif axis.size is None and axis.tiling:
            size = self.sizes[axis.tiling]
        else:
            size = axis.capacity
        count = self.slot(axis) if axis else None

        def enter(first: int) -> None:
            values[index] = first
            if count is not None:
                values[count] = min(size, values[stop] - first)

        direction = -1 if each.reverse else 1
        return lambda: range(values[start], values[stop], size)[::direction], enter

    def iterations(self, op: Grid) -> tuple[int, Callable[[int], None]]:
        """How many this launch has, and a function that runs one."""
        steppers = [self.stepping(each) for each in reversed(op.ranges)]
        indices = [(given(), enter) for given, enter in steppers]
        body = self.block(op.body)

        def run(iteration: int) -> None:
            for each, enter in indices:
                iteration, position = divmod(iteration, len(each))
                enter(each[position])
            body()

        return math.prod(len(each) for each, _ in indices), run

    def copier(self, targets: tuple[Value, ...], sources: tuple[Value, ...]) -> Step:
        values, slots, read = self.values, [self.slot(target) for target in targets], self.reader(sources)

        def copy() -> None:
            for slot, value in zip(slots, read()):
                values[slot] = value

        return copy

    def loop(self, op: For) -> Step:
        (indices, enter), body = self.stepping(op.range), self.block(op.body)
        begin, carry = self.copier(op.carried, op.initial), self.copier(op.carried, op.yields)
        end = self.copier(op.results, op.carried)

        def run() -> None:
            begin()
            for index in indices():
                enter(index)
                body()
                carry()
            end()

        return run

    def branch(self, op: If) -> Step:
        values, condition = self.values, self.slot(op.condition)
        then = self.block(op.then), self.copier(op.results, op.then_yields)
        otherwise = self.block(op.otherwise), self.copier(op.results, op.otherwise_yields)

        def run() -> None:
            for step in then if values[condition] else otherwise:
                step()

        return run

    def scalar_map(self, op: Map) -> Callable[[], Number]:
        function, read, fitted = FUNCTIONS[op.function].scalar, self.reader(op.operands), self.fitting(op.result.dtype)
        return lambda: fitted(function(*read()))

    def as_tensor(self, value: Value) -> Callable[[], torch.Tensor]:
        values, slot, dtype = self.values, self.slot(value), self.dtype(value.dtype)
        if value.shape:
            return lambda: values[slot]
        if value in self.constants:
            constant = torch.full((), self.constants[value], dtype=dtype, device=self.device)
            return lambda: constant
        return lambda: torch.full((), values[slot], dtype=dtype, device=self.device)

    def tile_map(self, op: Map) -> Callable[[], torch.Tensor]:
        function: Callable[..., torch.Tensor] = FUNCTIONS[op.function].tensor
        if op.function == "cast":
            function = self.conversion(op.result.dtype)
        if all(operand.shape for operand in op.operands) or (op.function in _TAKE_A_NUMBER and op.operands[0].shape):
            read = self.reader(op.operands)
            return lambda: function(*read())
        operands, shape = [self.as_tensor(operand) for operand in op.operands], self.reader(op.result.shape)
        if any(operand.shape for operand in op.operands):
            return lambda: function(*[operand() for operand in operands])
        return lambda: function(*[operand() for operand in operands]).expand(shape())

    def bitcast(self, op: Map) -> Callable[[], Any]:
        operand, held = self.as_tensor(op.operands[0]), self.dtype(op.result.dtype)

        def compute() -> Any:
            tile = tensors.bitcast(operand(), op.operands[0].dtype, op.result.dtype).to(held)
            return tile if op.result.shape else tile.item()

        return compute

    def reshape(self, op: Reshape) -> Callable[[], torch.Tensor]:
        read, lengths, dim = self.reader([op.operand]), self.reader(op.result.shape[op.dim :][: 1 + op.splits]), op.dim
        if op.splits:
            return lambda: _window(read()[0], dim, 0, math.prod(lengths())).unflatten(dim, lengths())
        return lambda: _window(read()[0].flatten(dim, dim + 1), dim, 0, *lengths())

    def fold(self, op: Fold) -> Step:
        read, slots = self.reader(op.operands), [self.slot(result) for result in op.results]

        def run() -> None:
            tiles = tensors.fold(op, read(), lambda tile, dtype: self.conversion(dtype)(tile))
            for slot, tile in zip(slots, tiles, strict=True):
                self.values[slot] = tile if tile.ndim else tile.item()

        return run

    def arrange(self, op: Arrange) -> Callable[[], Any]:
        if not op.result.shape:
            read = self.reader([op.operand])
            return lambda: read()[0]
        operand, shape = self.as_tensor(op.operand), self.reader(op.result.shape)
        order = sorted(range(len(op.dims)), key=op.dims.__getitem__)
        if len(op.dims) == len(op.result.shape):
            return lambda: operand().permute(order)
        key = tuple(slice(None) if dim in op.dims else None for dim in range(len(op.result.shape)))
        return lambda: operand().permute(order)[key].expand(shape())

    def along_axis(self, op: Window | Pick | Reduce | Scan | Mask) -> Callable[[torch.Tensor], torch.Tensor]:
        dim, dtype = op.dim, self.dtype(op.result.dtype)
        match op:
            case Reduce(kind="sum"):
                return lambda tile: tile.sum(dim, dtype=dtype)
            case Reduce():
                extreme = torch.amax if op.kind == "max" else torch.amin
                return lambda tile: extreme(tile, dim)
            case Scan(reverse=True):
                return lambda tile: tile.flip(dim).cumsum(dim, dtype=dtype).flip(dim)
            case Scan():
                return lambda tile: tile.cumsum(dim, dtype=dtype)
            case Window():
                length = self.reader([op.result.shape[dim]])
                return lambda tile: _window(tile, dim, op.offset, *length())
            case Pick():
                values, index, shape = self.values, self.slot(op.index), self.reader(op.result.shape)
                return lambda tile: (
                    tile.select(dim, values[index]) if 0 <= values[index] < tile.shape[dim] else tile.new_zeros(shape())
                )
        return lambda tile: tile

    def dot(self, op: Dot) -> Callable[[], torch.Tensor]:
        read = self.reader((op.a, op.b, *([op.accumulator] if op.accumulator else [])))
        dtype = self.dtype(op.result.dtype)
        truncate = op.tf32 and op.a.dtype == F32 and not self.float64
        working = torch.float64 if op.a.dtype.kind == "int" or _rounds_f32_products(self.device) else dtype

        def compute() -> torch.Tensor:
            a, b, *accumulator = read()
            if truncate:
                a, b = _as_tf32(a), _as_tf32(b)
            product = torch.mm(a.to(working), b.to(working)).to(dtype)
            return product.add_(accumulator[0]) if accumulator else product

        return compute

    def locator(self, op: Load | Store) -> Callable[[], _Place | None]:
        """A function that finds where the access lies now. It gives None if no element is in range."""
        values, dims = self.values, tile_dims(op.indices)
        parts = [
            (self.slot(index.offset), self.slot(index.axis), size)
            if isinstance(index, Span)
            else (None if index.shape else self.slot(index), None, size)
            for index, size in zip(op.indices, self.tensors[op.tensor].shape, strict=True)
        ]

        def locate() -> _Place | None:
            inner: list[int | slice] = []
            outer: list[slice] = []
            clipped = False
            for (first, count, size), dim in zip(parts, dims, strict=True):
                if first is None:
                    if not size:
                        return None
                    inner.append(slice(None))
                    if dim == len(outer):
                        outer.append(slice(None))
                    continue
                start = values[first]
                stop = start + (1 if count is None else values[count])
                low, high = max(start, 0), min(stop, size)
                if low >= high:
                    return None
                inner.append(start if count is None else slice(low, high))
                if count is not None:
                    outer.append(slice(low - start, high - start))
                    clipped = clipped or low != start or high != stop
            return _Place(tuple(inner), tuple(outer) if clipped else None)

        return locate

    def gather_of(self, op: Load | Store) -> _Gather | None:
        """If the access has vectors: a function that gives its key into the located part, and what is in range."""
        tiled = [(index, dim) for index, dim in zip(op.indices, tile_dims(op.indices)) if dim is not None]
        if all(isinstance(index, Span) for index, _ in tiled):
            return None
        rank = len(indexed_shape(op.indices))
        slots = [(None if isinstance(index, Span) else self.slot(index), dim) for index, dim in tiled]

        def gather(part: torch.Tensor) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
            key, kept = [], torch.ones((), dtype=torch.bool, device=self.device)
            for (slot, dim), size in zip(slots, part.shape, strict=True):
                along = torch.arange(size, device=self.device) if slot is None else self.values[slot].long()
                along = along.reshape(-1, *[1] * (rank - dim - 1))
                key.append(along.clamp(0, size - 1))
                kept = kept if slot is None else kept & (key[-1] == along)
            return tuple(key), kept

        return gather

    def load(self, op: Load) -> Callable[[], Any]:
        tensor, locate, gather = self.tensors[op.tensor], self.locator(op), self.gather_of(op)
        if not op.result.shape:
            zero = fit(0, op.result.dtype)
            return lambda: tensor[place.inner].item() if (place := locate()) else zero
        dtype, shape, copy = self.dtype(op.result.dtype), self.reader(op.result.shape), op.tensor in self.written

        def compute() -> torch.Tensor:
            place = locate()
            if place is None:
                return torch.zeros(shape(), dtype=dtype, device=self.device)
            part = tensor[place.inner]
            if gather:
                key, kept = gather(part)
                part = part[key].to(dtype).masked_fill(~kept, 0)
            if place.outer is None:
                return part.to(dtype, copy=copy)
            tile = torch.zeros(shape(), dtype=dtype, device=self.device)
            tile[place.outer] = part
            return tile

        return compute

    def store(self, op: Store) -> Step:
        tensor, marks = self.tensors[op.tensor], self.marks.get(op.tensor)
        values, slot, locate, gather = self.values, self.slot(op.value), self.locator(op), self.gather_of(op)
        assert op.value.shape == indexed_shape(op.indices)

        def run() -> None:
            place = locate()
            if place is None:
                return
            key: tuple[Any, ...] = (...,)
            target = tensor[place.inner]
            tile = values[slot] if place.outer is None else values[slot][place.outer]
            if not op.value.shape:
                tile = torch.tensor(tile, dtype=self.dtype(op.value.dtype), device=self.device)
            if gather:
                key, kept = gather(target)
                kept = kept.expand_as(tile)
                key, tile = tuple(along.expand_as(kept)[kept] for along in key), tile[kept]
            tensors.put(target, key, tile, op.atomic)
            if marks is not None:
                marks[place.inner][key] = True

        return run
