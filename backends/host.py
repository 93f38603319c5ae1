"""The Python entry points of an emitted module, printed from the lowered host program.

`launch` trusts its arguments and does as little as it can. The function that is named after the kernel
first checks all that the variant fixed, for those who run the module without tilec. The module must
import `math` and `torch`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from tilec.analysis.bounds import Bounds, range_of
from tilec.backends.naming import Names, Writer, literal, tuple_of
from tilec.ir import Const, DType, Empty, Grid, Load, LoopIndex, Map, Program, Range, Require, Store, Tensor, Value
from tilec.ir.evaluate import host_loops
from tilec.ir.functions import FUNCTIONS, Number, fit
from tilec.ir.walk import free_values, uses, walk
from tilec.variant import ALIGNMENT, NARROW_LIMIT, Variant

RESERVED = ("math", "torch", "launch", "empty", "device", "expect", "warnings")
_MAY_OVERFLOW = ("cast", "add", "sub", "mul", "shl", "neg", "abs", "floordiv")


def constants(program: Program) -> dict[Value, Number]:
    return {op.result: op.value for op in program.body if isinstance(op, Const)}


def scalar_inputs(program: Program, grid: Grid) -> list[Value]:
    """The host scalars, constants apart, that a grid's ranges and body name. Sizes of tensors are not counted."""
    known = constants(program)
    return [value for value in free_values((grid,)) if value not in known]


def _spent_workspaces(program: Program, grids: list[Grid]) -> dict[Grid, list[Tensor]]:
    """The workspaces that each grid is the last to use. A later `tc.empty` can have their memory."""
    last = {op.tensor: grid for grid in grids for op in walk(grid.body) if isinstance(op, (Load, Store))}
    workspaces = [op.tensor for op in program.body if isinstance(op, Empty) and op.tensor not in program.returned]
    return {grid: [tensor for tensor in workspaces if last.get(tensor) is grid and not grid.loops] for grid in grids}


class Host:
    """Prints the entry points, and tells a backend what the host's values are called in `launch`.

    `reserved` are the module's globals and the locals that the backend's launch lines use.
    """

    def __init__(self, variant: Variant, program: Program, writer: Writer, reserved: Iterable[str] = ()) -> None:
        self.variant, self.program, self.writer = variant, program, writer
        self.names = Names((*RESERVED, *reserved))
        self.entry = self.names.fresh(program.name)
        self.parameters = [self.names.of(parameter) for parameter in program.parameters]
        self._constants = constants(program)
        self._bounds = Bounds(program, variant.wide)
        self._arguments = [parameter for parameter in program.parameters if isinstance(parameter, Tensor)]
        self._varying: set[Value] = set()  # the indices of the host's loops, and what depends on them
        for op in program.body:
            if isinstance(op, LoopIndex) or (isinstance(op, Map) and self._varying.intersection(op.operands)):
                self._varying.add(op.result)
        self._counts: dict[Range, str] = {}
        self._strides: set[Tensor] = set()

    def name(self, item: Value | Tensor) -> str:
        """A tensor's or a scalar's variable, or a constant's literal."""
        if isinstance(item, Value) and item in self._constants:
            return literal(self._constants[item])
        return self.names.of(item)

    def count(self, each: Range) -> str:
        """The number of iterations of one of the launching grid's ranges, which is at least 1."""
        return self._counts[each]

    def stride(self, tensor: Tensor, dim: int, *, tidy: bool = True) -> str:
        """A stride in elements. If `tidy`, it is aligned as the storage says even where the real one is arbitrary.

        This may print a line, so ask before starting one.
        """
        storage = self.variant.storage_of(tensor)
        if dim == storage.unit_dim:
            return "1"
        if tensor in self._arguments:
            strides = self.names.of((tensor, "strides"), f"{tensor.name}_strides")
            if tensor not in self._strides:
                self._strides.add(tensor)
                self.writer.line(f"{strides} = {self.name(tensor)}.stride()")
            stride = f"{strides}[{dim}]"
        else:
            inner = tensor.sizes[dim + 1 :]
            factor = math.prod(int(self._constants[size]) for size in inner if size in self._constants)
            varying = [self.name(size) for size in inner if size not in self._constants]
            if not varying:
                return str(factor)
            return " * ".join(varying if factor == 1 else [*varying, str(factor)])
        if not storage.aligned or not tidy:
            return stride
        unit = ALIGNMENT // tensor.dtype.itemsize
        return f"({stride} & -{unit})" if storage.broadcast else f"({stride} & -{unit} or {unit})"

    def write(self, launch_grid: Callable[[int, Grid], None], *, gpu_only: bool = True) -> None:
        """Prints both functions. `launch_grid(position, grid)` prints the lines of one launch; `device` is set."""
        self._write_launch(launch_grid)
        self.writer.line("\n")
        self._write_entry(gpu_only)

    def _signature(self, name: str) -> str:
        return f"def {name}({', '.join([*self.parameters, '*', 'empty=torch.empty'])}):"

    def _write_launch(self, launch_grid: Callable[[int, Grid], None]) -> None:
        body, out = self.program.body, self.writer
        with out.block(self._signature("launch")):
            out.line('"""Runs the kernel on arguments that are known to fit this variant."""')
            grids = [op for op in body if isinstance(op, Grid)]
            allocations = [op for op in body if isinstance(op, Empty)]
            roots = [value for op in body if isinstance(op, (Require, Empty)) for value in uses(op)]
            roots += free_values(tuple(grids))
            roots += [
                size for tensor in (*self._arguments, *(op.tensor for op in allocations)) for size in tensor.sizes
            ]
            self._write_scalars(roots)
            self._write_requirements(allocations)
            self._write_determinism_check()
            first = self.name(self._arguments[0]) if self._arguments else None
            out.line(
                f"device = {first}.device"
                if first
                else 'device = torch.device("cuda" if torch.cuda.is_available() else "cpu")'
            )
            spent = _spent_workspaces(self.program, grids)
            workspaces = {op.tensor.name: op.tensor for op in allocations}
            for op in body:
                if isinstance(op, Empty) and op.reuses:
                    out.line(f"{self.name(op.tensor)} = {self.name(workspaces[op.reuses])}  # written over it")
                elif isinstance(op, Empty):
                    out.source(op.location)
                    shape, dtype = tuple_of(map(self.name, op.tensor.sizes)), op.tensor.dtype.torch_name
                    # By keyword, because torch parses a tuple in that place up to three times as slowly.
                    out.line(f"{self.name(op.tensor)} = empty(size={shape}, dtype=torch.{dtype}, device=device)")
                    if op.fill:
                        out.line(f"{self.name(op.tensor)}.{self._filling(op.fill, op.tensor.dtype)}")
                elif isinstance(op, Grid) and op.loops:
                    looped = [grid for grid in grids if grid.loops[:1] == op.loops[:1]]
                    if op is looped[0]:
                        self._write_loops(
                            looped, 0, lambda grid: self._write_grid(grids.index(grid), grid, launch_grid)
                        )
                elif isinstance(op, Grid):
                    self._write_grid(grids.index(op), op, launch_grid)
                    if spent[op] and op is not grids[-1]:
                        out.line(f"del {', '.join(map(self.name, spent[op]))}")
            returns = self.program.returns
            if returns is not None:
                out.line(
                    f"return {self.name(returns) if isinstance(returns, Tensor) else tuple_of(map(self.name, returns))}"
                )

    def _write_loops(self, grids: list[Grid], depth: int, write_grid: Callable[[Grid], None]) -> None:
        for loop, body in host_loops(self.program, grids, depth):
            if loop is None:
                for grid in body:
                    self._write_maps(self._needed(free_values((grid,))) & self._varying)
                    write_grid(grid)
                continue
            self.writer.source(loop.location)
            self._write_maps(self._needed(uses(loop)) & self._varying)
            indices = f"range({self.name(loop.start)}, {self.name(loop.stop)})"
            with self.writer.block(
                f"for {self.name(loop.result)} in {f'reversed({indices})' if loop.reverse else indices}:"
            ):
                self._write_loops(body, depth + 1, write_grid)

    def _filling(self, fill: Value, dtype: DType) -> str:
        if fill in self._constants:
            number = fit(self._constants[fill], dtype)
            return f"fill_({literal(number)})" if number else "zero_()"
        return f"fill_({self._converted(self.name(fill), fill.dtype, dtype, rounded=True)})"

    def _write_determinism_check(self) -> None:
        """As torch's own operations do, a float sum with no fixed order raises or warns if one was asked for."""
        stores = (op for op in walk(self.program.body) if isinstance(op, Store))
        unordered = next((op for op in stores if op.atomic == "add" and op.value.dtype.kind == "float"), None)
        if unordered is None:
            return
        message = (
            f"{self.program.name} does not have a deterministic implementation, because tc.atomic_add on line "
            f"{unordered.location.line} sums floats in any order, but torch.use_deterministic_algorithms(True) is set"
        )
        with self.writer.block("if torch.are_deterministic_algorithms_enabled():"):
            with self.writer.block("if not torch.is_deterministic_algorithms_warn_only_enabled():"):
                self.writer.line(f"raise RuntimeError({message!a})")
            self.writer.line("import warnings")
            self.writer.line(f"warnings.warn({message!a}, stacklevel=2)")

    def _write_scalars(self, roots: Iterable[Value]) -> None:
        """Prints the dimensions and scalars that `roots` depend on, but for those that change in a loop."""
        needed = self._needed(roots)
        for each in self.program.dimensions:
            if each.value in needed:
                size = f"{self.name(each.tensor)}.shape[{each.dim}]"
                size = f"({size} - {literal(each.offset)})" if each.offset else size
                self.writer.line(f"{self.name(each.value)} = {size}" + (f" // {each.scale}" if each.scale != 1 else ""))
        for parameter in self.program.parameters:
            if isinstance(parameter, Value) and parameter.dtype.kind == "float" and parameter in needed:
                self.writer.line(f"{self.name(parameter)} = float({self.name(parameter)})")
        self._write_maps(needed - self._varying)

    def _needed(self, roots: Iterable[Value]) -> set[Value]:
        needed = set(roots)
        for op in reversed(self.program.body):
            if isinstance(op, (Map, LoopIndex)) and op.result in needed:
                needed.update(uses(op))
        return needed

    def _write_maps(self, wanted: set[Value]) -> None:
        for op in self.program.body:
            if isinstance(op, Map) and op.result in wanted:
                self.writer.line(f"{self.name(op.result)} = {self._expression(op)}")

    def _expression(self, op: Map) -> str:
        operands, dtype = [self.name(operand) for operand in op.operands], op.result.dtype
        text = FUNCTIONS[op.function].python.format(*operands)
        if op.function == "cast":
            text = self._converted(text, op.operands[0].dtype, dtype)
        if op.function in ("floordiv", "mod", "div") and self._constants.get(op.operands[1]):
            text = text.partition(" if ")[0]
        if op.function in ("shl", "shr") and self._constants.get(op.operands[1]) in range(64):
            text = text.partition(" if ")[0]
        if op.function in ("maximum", "minimum") and dtype.kind == "int":
            text = text.replace(f" or {operands[0]} != {operands[0]}", "")
        may_wrap = op.function in _MAY_OVERFLOW and op.operands[0].dtype.kind != "bool"
        if dtype.kind == "int" and may_wrap and self._bounds.interval(op.result) == range_of(dtype):
            bits = 8 * dtype.itemsize
            return (
                f"(({text}) + 2**{bits - 1}) % 2**{bits} - 2**{bits - 1}" if dtype.signed else f"({text}) % 2**{bits}"
            )
        return text

    def _converted(self, name: str, source: DType, dtype: DType, rounded: bool = False) -> str:
        """Unless it is to be `rounded`, an f32 stays a Python float and an integer does not wrap."""
        if rounded and dtype.kind == "int":
            return f"torch.tensor({name}).to(torch.{dtype.torch_name}).item()"
        if dtype.is_short_float or (rounded and dtype.kind == "float"):
            clamp = f".clamp(-{dtype.saturation}, {dtype.saturation})" if dtype.saturation else ""
            return f"torch.tensor({name}, dtype=float){clamp}.to(torch.{dtype.torch_name}).item()"
        if (source.kind, dtype.kind) == ("float", "int"):
            return f"int({name}) if math.isfinite({name}) else 0"
        return name if source.kind == dtype.kind else f"{dtype.kind}({name})"

    def _write_requirements(self, allocations: list[Empty]) -> None:
        for op in self.program.body:
            if isinstance(op, Require) and not self._constants.get(op.condition):
                self._refuse(f"not {self.name(op.condition)}", f"{self.program.name} requires {op.text}")
        inputs = {each.value for each in self.program.dimensions}
        for op in allocations:
            for size in op.tensor.sizes:
                if size not in inputs and self._constants.get(size, -1) < 0:
                    inputs.add(size)
                    self._refuse(
                        f"{self.name(size)} < 0", f"{self.program.name}: {op.tensor.name} would have a negative size"
                    )

    def _refuse(self, condition: str, message: str) -> None:
        with self.writer.block(f"if {condition}:"):
            self.writer.line(f"raise ValueError({message!a})")

    def _write_grid(self, position: int, grid: Grid, launch_grid: Callable[[int, Grid], None]) -> None:
        self.writer.source(grid.location)
        self._strides.clear()  # an earlier grid may have been skipped
        for each in grid.ranges:
            self._counts[each] = self._count(each)
        unsure = dict.fromkeys(n for n in map(self.count, grid.ranges) if not n.isdigit() or n == "0")
        if not unsure:
            launch_grid(position, grid)
            return
        with self.writer.block(f"if {' and '.join(f'{count} > 0' for count in unsure)}:"):
            launch_grid(position, grid)

    def _count(self, each: Range) -> str:
        size = each.axis.capacity if each.axis else 1
        start, stop = self._constants.get(each.start), self._constants.get(each.stop)
        if start is not None and stop is not None:
            return str(max(-((int(start) - int(stop)) // size), 0))
        length = self.name(each.stop) if start == 0 else f"{self.name(each.stop)} - {self.name(each.start)}"
        if size == 1 and start == 0:
            return length
        name = self.names.fresh(f"{each.index.name}_count")
        self.writer.line(f"{name} = {length}" if size == 1 else f"{name} = ({length} + {size - 1}) // {size}")
        return name

    def _write_entry(self, gpu_only: bool) -> None:
        out = self.writer
        with out.block("def expect(condition, message):"), out.block("if not condition:"):
            out.line("raise ValueError(message)")
        out.line("\n")
        with out.block(self._signature(self.entry)):
            out.line('"""Checks that the arguments fit this variant of the kernel, and runs it."""')
            for parameter in self.program.parameters:
                self._check_type(parameter)
            self._write_scalars(size for tensor in self._tensors() for size in tensor.sizes)
            for tensor in self._arguments:
                self._check_argument(tensor, gpu_only)
            self._check_sizes()
            call = f"return launch({', '.join([*self.parameters, 'empty=empty'])})"
            if not self._arguments:
                out.line(call)
                return
            with out.block(f"with torch.cuda.device_of({self.name(self._arguments[0])}):"):
                out.line(call)

    def _tensors(self) -> list[Tensor]:
        return [*self._arguments, *(op.tensor for op in self.program.body if isinstance(op, Empty))]

    def _expect(self, condition: str, message: str) -> None:
        self.writer.line(f"expect({condition}, {f'{self.program.name}: {message}'!a})")

    def _check_type(self, parameter: Tensor | Value) -> None:
        name, dtype = self.name(parameter), parameter.dtype
        if isinstance(parameter, Tensor):
            rank = len(parameter.sizes)
            condition = (
                f"torch.is_tensor({name}) and {name}.dtype == torch.{dtype.torch_name} and {name}.dim() == {rank}"
            )
            self._expect(condition, f"{parameter.name} must be a {dtype.torch_name} tensor with {rank} axes")
        elif dtype.kind == "int":
            limit = 2**63 if self.variant.wide else NARROW_LIMIT
            condition = f"isinstance({name}, int) and abs({name}) < {limit}"
            self._expect(condition, f"{parameter.name} must be an integer less than {limit} in magnitude")
        else:
            self._expect(f"isinstance({name}, (int, float))", f"{parameter.name} must be a number")

    def _check_argument(self, tensor: Tensor, gpu_only: bool) -> None:
        name, storage, first = self.name(tensor), self.variant.storage_of(tensor), self._arguments[0]
        if tensor is not first:
            self._expect(
                f"{name}.device == {self.name(first)}.device", f"{tensor.name} must be on the device of {first.name}"
            )
        elif gpu_only:
            self._expect(f"{name}.is_cuda", f"{tensor.name} must be on a GPU")
        wanted = ", ".join(str(self._constants.get(size, size.name or "...")) for size in tensor.sizes)
        self._expect(
            f"{name}.shape == {tuple_of(map(self.name, tensor.sizes))}", f"{tensor.name} must have the shape [{wanted}]"
        )
        unit = storage.alignment // tensor.dtype.itemsize
        for dim, size in enumerate(tensor.sizes):
            unused = f"{self.name(size)} == 1 or {name}.numel() == 0"
            stride, place = f"{name}.stride({dim})", f"axis {dim} of {tensor.name}"
            if dim == storage.unit_dim:
                self._expect(f"{stride} == 1 or {unused}", f"{place} must have stride 1")
                continue
            if unit > 1:
                self._expect(
                    f"{stride} % {unit} == 0 or {unused}", f"the stride of {place} must be a multiple of {unit}"
                )
            if not storage.broadcast:
                self._expect(f"{stride} != 0 or {unused}", f"{place} must not have stride 0")
        if unit > 1:
            condition = f"{name}.data_ptr() % {storage.alignment} == 0 or {name}.numel() == 0"
            self._expect(condition, f"{tensor.name} must start at a multiple of {storage.alignment} bytes")

    def _check_sizes(self) -> None:
        for each in self.program.dimensions:
            if each.offset:
                self._expect(f"{self.name(each.value)} >= 0", f"{each.value.name} must not be negative")
        for tensor in self._tensors()[len(self._arguments) :]:
            unit = self.variant.storage_of(tensor).alignment // tensor.dtype.itemsize
            if len(tensor.sizes) > 1 and unit > 1 and tensor.sizes[-1] not in self._constants:
                message = f"the rows of {tensor.name} must be a multiple of {unit} long"
                self._expect(f"{self.name(tensor.sizes[-1])} % {unit} == 0", message)
        sizes = dict.fromkeys(
            self.name(size) for t in self._tensors() for size in t.sizes if size not in self._constants
        )
        if sizes and not self.variant.wide:
            self._expect(f"max({tuple_of(sizes)}) < {NARROW_LIMIT}", f"every size must be less than {NARROW_LIMIT}")
