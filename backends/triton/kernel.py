"""Prints the body of one Triton kernel from its plan."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from tilec.backends.triton.barriers import Barrier
from tilec.backends.triton.folds import write_fold
from tilec.backends.triton.memory import Memory
from tilec.backends.triton.operands import Await, Copy
from tilec.backends.triton.pins import Pin
from tilec.backends.triton.prelude import called_by
from tilec.backends.triton.sparse import SparseFor
from tilec.backends.triton.streaming import SchedulingBarrier
from tilec.backends.triton.targets import tf32_precision
from tilec.backends.triton.values import Values, bracketed, converted, reinterpreted, stretched, widened
from tilec.backends.triton.window import window
from tilec.ir import (
    F32,
    I8,
    I32,
    I64,
    Arrange,
    Assert,
    Block,
    Const,
    Dot,
    Fold,
    For,
    If,
    Iota,
    Load,
    Map,
    Mask,
    Op,
    Pick,
    Print,
    Range,
    Reduce,
    Reshape,
    Scan,
    Store,
    Value,
    Window,
)
from tilec.ir.functions import FUNCTIONS
from tilec.ir.walk import uses

_LONGEST_INLINED = 70
_IMPRECISE_TERMS = 128  # 8-bit products that a tensor core may sum before the sum moves to f32, as in cuBLAS
_ONLY_A_CALL = re.compile(r"[\w.]+\([\w.{}, ]+\)")  # its operands need no brackets


class KernelBody:
    """`counts` holds the literal or the variable that counts each of the grid's ranges."""

    def __init__(self, values: Values, memory: Memory, counts: Mapping[Range, str]) -> None:
        self.values, self.memory, self.counts = values, memory, counts
        self.plan, self.names, self.out = values.plan, values.names, values.writer

    def write(self) -> None:
        grid, block = self.plan.grid, self.names.fresh("block")
        if self.plan.overlaps:
            self.out.line("overlap_launch()")
        self.out.source(grid.location)
        if self.plan.resident is None:
            self.out.line(f"{block} = tl.program_id(0)")
            self.iteration(block)
            return
        total = " * ".join(self.counts[each] for each in grid.ranges) or "1"
        with self.out.block(f"for {block} in range(tl.program_id(0), {total}, tl.num_programs(0)):"):
            self.iteration(block)

    def iteration(self, block: str) -> None:
        ranges = self.plan.grid.ranges
        for each, coordinate in zip(ranges, self.coordinates(block, ranges), strict=True):
            if each.reverse:
                coordinate = f"{self.counts[each]} - 1 - {bracketed(coordinate)}"
            offset = converted(coordinate, I32, each.index.dtype)
            if each.axis:
                offset = f"{bracketed(offset)} * {each.axis.capacity}"
            start = "" if self.plan.constants.get(each.start) == 0 else f"{self.values.loose(each.start)} + "
            self.out.line(f"{self.names.of(each.index)} = {start}{offset}")
            self.enter(each)
        self.block(self.plan.grid.body)

    def coordinates(self, block: str, ranges: Sequence[Range]) -> list[str]:
        """A block's iteration in each range. The launch has one axis, because CUDA's others stop at 65,535."""
        counts = [self.counts[each] for each in ranges]
        coordinates = []
        for position, count in enumerate(counts):
            inner = [count for count in counts[position + 1 :] if count != "1"]
            quotient = f"{block} // {bracketed(' * '.join(inner))}" if inner else block
            coordinates.append(f"{quotient} % {count}" if position else quotient)
        if self.plan.group == 1:
            return coordinates
        rows, columns = counts[-2:]
        within, band, first, height = map(self.names.fresh, ("within", "band", "first_row", "height"))
        self.out.line(
            f"# Blocks go down bands of {self.plan.group} rows, so that those which run together share their loads."
        )
        self.out.line(f"{within} = {block}" + (f" % ({rows} * {columns})" if len(counts) > 2 else ""))
        self.out.line(f"{band} = {within} // {columns} // {self.plan.group}")
        self.out.line(f"{first} = {band} * {self.plan.group}")
        self.out.line(f"{height} = tl.minimum({rows} - {first}, {self.plan.group})")
        place = f"({within} - {first} * {columns})"
        return [*coordinates[:-2], f"{first} + {place} % {height}", f"{place} // {height}"]

    def enter(self, each: Range) -> None:
        """Prints the number of real elements in the current tile, if that varies."""
        if each.axis is None or self.plan.bounds.is_full(each):
            return
        left = f"{bracketed(self.values.loose(each.stop))} - {self.names.of(each.index)}"
        if each.index.dtype == I64 or self.plan.size(each.axis) != each.axis.capacity:
            left = converted(f"tl.minimum({left}, {each.axis.capacity})", each.index.dtype, I32)
        self.values.reals[each.axis] = name = self.names.fresh(f"{each.axis.name}_real")
        self.out.line(f"{name} = {left}")

    def block(self, block: Block) -> None:
        own = set(block)
        for op in block:
            if isinstance(op, Const):
                continue
            if isinstance(op, (Load, Store, Fold, Print, Assert, For, If, Barrier, SchedulingBarrier)):
                self.out.source(op.location)
                self.statement(op)
                continue
            result, text = op.result, self.expression(op)  # type: ignore[attr-defined]
            if text.isidentifier() or (len(text) <= _LONGEST_INLINED and self.is_used_once_nearby(op, result, own)):
                self.values.texts[result] = text
            else:
                self.out.source(op.location)
                self.values.define(result, text, op.function if isinstance(op, Map) else type(op).__name__.lower())

    def is_used_once_nearby(self, op: Op, value: Value, block: set[Op]) -> bool:
        """Whether `value` is better written out where it is used, in the same source line."""
        match self.plan.survey.users.get(value, []):
            case [Map() as user]:
                once = FUNCTIONS[user.function].triton.count(f"{{{user.operands.index(value)}}}") == 1
            case [Dot() | Arrange() | Reduce() | Scan() | Mask() as user]:
                once = True
            case [Store() as user]:
                once = user.value is value
            case [For() as user] if value in user.initial:
                return user in block and isinstance(op, Arrange)
            case _:
                return False
        return once and user in block and user.location.line == op.location.line

    def statement(self, op: Op) -> None:
        match op:
            case Load():
                hint = f"{op.tensor.name}_tile" if op.result.shape else f"{op.tensor.name}_value"
                self.values.define(op.result, self.memory.load(op), hint)
            case Store():
                self.out.line(self.memory.store(op))
            case Fold():
                write_fold(self.values, op)
            case Print():
                text = " ".join(part if isinstance(part, str) else "_" for part in op.parts)
                with self.out.block("if is_first_thread():") if self.plan.capability else nullcontext():
                    self.out.line(f"tl.device_print({', '.join([repr(text), *map(self.values.typed, uses(op))])})")
            case Assert():
                self.out.line(f"tl.device_assert({self.values.typed(op.condition)}, {op.text!r})")
            case Barrier():
                self.out.line("tl.debug_barrier()")
            case SchedulingBarrier():
                self.out.line("scheduling_barrier()")
            case For():
                self.loop(op)
            case If():
                self.branch(op)

    def assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """All at once, as one carried value may become another."""
        if targets:
            self.out.line(f"{', '.join(map(self.names.of, targets))} = {', '.join(map(self.values.whole, sources))}")

    def loop(self, op: For) -> None:
        for carried, initial, result in zip(op.carried, op.initial, op.results, strict=True):
            self.assign([carried], [initial])
            self.values.texts[result] = self.names.of(carried)
        with self.sparse_iterations(op) if isinstance(op, SparseFor) else self.iterations(op):
            self.enter(op.range)
            with self.memory.inside(op.range):
                self.block(op.body)
            self.assign(op.carried, op.yields)

    @contextmanager
    def iterations(self, op: For) -> Iterator[None]:
        each, index = op.range, self.names.of(op.range.index)
        write = self.values.loose if each.index.dtype == I32 else self.values.typed
        start, stop, step = write(each.start), write(each.stop), each.step
        if each.single:  # as a loop it would be pipelined, and its addresses kept in registers
            with self.out.block(f"if {start} < {stop}:"):
                self.out.line(f"{index} = {self.values.typed(each.start)}")
                yield
            return
        variable = self.names.fresh(f"{each.index.name}_forward") if each.reverse else index
        with self.header(op, variable, start, stop, step):
            if each.reverse:
                last = f"{stop} - 1" if step == 1 else f"{start} + ({stop} - 1 - {start}) // {step} * {step}"
                self.out.line(f"{index} = {last} - ({variable} - {start})")
            yield

    @contextmanager
    def sparse_iterations(self, op: SparseFor) -> Iterator[None]:
        each, pending = op.range, self.names.fresh("pending")
        self.out.line(f"{pending} = {self.values.typed(op.bits)}")
        with self.header(op, self.names.fresh("visit"), "0", self.values.typed(op.count), 1):
            distance = f"{converted(f'lowest_bit({pending})', I32, each.index.dtype)} * {each.step}"
            sign = "-" if each.reverse else "+"
            self.out.line(f"{self.names.of(each.index)} = {self.values.typed(op.first)} {sign} {distance}")
            self.out.line(f"{pending} = {pending} & ({pending} - 1)")
            yield

    @contextmanager
    def header(self, op: For, variable: str, start: str, stop: str, step: int) -> Iterator[None]:
        bounds, stages = f"{start}, {stop}" + (f", {step}" if step > 1 else ""), self.plan.stages_of(op)
        options = f", num_stages={stages}" * (stages is not None) + ", disable_licm=True" * self.plan.lean
        indices = f"tl.range({bounds}{options})" if options else f"range({bounds})"
        with (
            self.out.block(f"if {start} < {stop}:") if op in self.plan.guarded else nullcontext(),
            self.out.block(f"for {variable} in {indices}:"),
        ):
            yield

    def branch(self, op: If) -> None:
        with self.out.block(f"if {self.values.typed(op.condition)}:"):
            self.block(op.then)
            self.assign(op.results, op.then_yields)
        if op.otherwise or op.results:
            with self.out.block("else:"):
                self.block(op.otherwise)
                self.assign(op.results, op.otherwise_yields)

    def expression(self, op: Op) -> str:
        values = self.values
        match op:
            case Map():
                return self.map(op)
            case Iota():
                return converted(values.positions(op.result.shape[0]), I32, op.result.dtype)
            case Arrange():
                return self.arrange(op)
            case Dot():
                return self.dot(op)
            case Reduce():
                return self.reduce(op)
            case Scan():
                return f"tl.cumsum({values.whole(op.operand)}, {op.dim}{', reverse=True' if op.reverse else ''})"
            case Mask():
                return self.mask(op)
            case Pin():
                return f"pinned({values.whole(op.operand)})"
            case Await(for_old_ptxas=True):
                return f"opaque_to_old_ptxas({values.whole(op.operand)})"
            case Await() | Copy():
                return f"opaque({values.whole(op.operand)})"
            case Pick():
                return self.pick(op)
            case Reshape():
                return f"tl.reshape({values.whole(op.operand)}, {values.shape(op.result.shape)})"
            case Window():
                return window(values, op)
        raise TypeError(f"the Triton backend cannot print {type(op).__name__}")

    def reduce(self, op: Reduce) -> str:
        """Triton moves the reduction of a load out of its loop without checking that it may, so hide the load."""
        operand = self.values.whole(op.operand)
        if op.operand.dtype == F32 and op.result.shape and self.plan.survey.is_loaded(op.operand):
            operand = f"{bracketed(operand)} + 0.0"
        return f"{'tl.sum' if op.kind == 'sum' else f'reduce_{op.kind}'}({operand}, {op.dim})"

    def dot(self, op: Dot) -> str:
        arguments = [self.values.whole(value) for value in (op.a, op.b, op.accumulator) if value]
        if op.a.dtype == F32:
            precision = tf32_precision(self.plan.variant.target) if op.tf32 else "ieee"
            arguments.append(f'input_precision="{precision}"')
        elif op.a.dtype == I8:
            arguments.append("out_dtype=tl.int32")
        elif op.a.dtype.itemsize == 1:
            arguments.append(f"max_num_imprecise_acc={min(self.plan.size(op.a.shape[1]), _IMPRECISE_TERMS)}")
            if op.accumulator and self.plan.uses_wgmma:  # given the sum, Triton waits after every instruction
                total = bracketed(arguments.pop(2))
                return f"{total} + tl.dot({', '.join(arguments)})"
        return f"tl.dot({', '.join(arguments)})"

    def map(self, op: Map) -> str:
        values = self.values
        values.present[op.result] = frozenset().union(*map(values.dims, op.operands))
        if op.function == "cast":
            return converted(values.typed(op.operands[0]), op.operands[0].dtype, op.result.dtype)
        if self.plan.uses_wgmma and self.plan.survey.is_repeating(op):
            size, period = self.plan.size(op.result.shape[0]), self.plan.constants[op.operands[1]]
            return converted(f"repeating({size}, {period})", I32, op.result.dtype)
        if op.function == "bitcast":
            return reinterpreted(values.typed(op.operands[0]), op.result.dtype)
        spelling = FUNCTIONS[op.function].triton
        deciding = op.operands[1:] if op.function == "where" else op.operands
        bare = not called_by(spelling) and any(operand not in self.plan.constants for operand in deciding)
        texts = map(values.loose if bare else values.typed, op.operands)
        return spelling.format(*(texts if _ONLY_A_CALL.fullmatch(spelling) else map(bracketed, texts)))

    def arrange(self, op: Arrange) -> str:
        values = self.values
        if op.operand in self.plan.constants:
            return values.full(op.result.shape, self.plan.constants[op.operand], op.result.dtype)
        values.present[op.result] = frozenset(op.dims[dim] for dim in values.dims(op.operand))
        text = values.typed(op.operand)
        if not values.present[op.result]:
            return text
        order = sorted(range(len(op.dims)), key=op.dims.__getitem__)
        if order != sorted(order):
            text = f"tl.trans({text})" if len(order) == 2 else f"tl.permute({text}, {tuple(order)})"
        return stretched(text, sorted(op.dims), len(op.result.shape))

    def mask(self, op: Mask) -> str:
        values = self.values
        real = values.real(op.operand.shape[op.dim])
        values.present[op.result] = values.dims(op.operand) | ({op.dim} if real else set())
        if real is None:
            return values.typed(op.operand)
        fill = values.number(op.fill, op.result.dtype)
        return f"tl.where({stretched(real, [op.dim], len(op.result.shape))}, {values.typed(op.operand)}, {fill})"

    def pick(self, op: Pick) -> str:
        """Triton cannot index a tile, so this gathers from a vector that spans warps, or sums a masked tile."""
        values, axis, dtype = self.values, op.operand.shape[op.dim], op.result.dtype
        if not op.result.shape and dtype in (F32, I32, I64) and self.plan.warps > 1 and self.plan.size(axis) > 32:
            limit = f"tl.minimum({values.reals[axis]}, {axis.capacity})" if axis in values.reals else axis.capacity
            return f"element({values.whole(op.operand)}, {values.typed(op.index)}, {limit})"
        chosen = f"{values.positions(axis)} == {bracketed(values.loose(op.index))}"
        chosen = f"({chosen}) & ({real})" if (real := values.real(axis)) else chosen
        summed = widened(dtype)
        tile = converted(values.whole(op.operand), dtype, summed)
        picked = f"tl.where({stretched(chosen, [op.dim], len(op.operand.shape))}, {tile}, {values.number(0, summed)})"
        return converted(f"tl.sum({picked}, {op.dim})", summed, dtype)
