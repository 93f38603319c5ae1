"""The IR as text. Operations that this module does not know are printed from their dataclass fields.

kernel double(x: f32[%N]):
  %N: i64 = x.shape[0]
  grid %n: i64 in tiles(0, %N) as n:
    %0: f32[n] = load x[%n:+n]
    %1: f32[n] = mul %0, 2.0
    store x[%n:+n], %1
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from tilec.ir.ops import (
    Block,
    Const,
    Custom,
    Dimension,
    Empty,
    Fold,
    For,
    Grid,
    If,
    Load,
    Map,
    Op,
    Program,
    Range,
    Span,
    Store,
)
from tilec.ir.types import Axis, DType, Tensor, Tiling, Value
from tilec.ir.walk import results


def print_program(program: Program) -> str:
    printer = Printer(program.body)
    parameters = ", ".join(printer.declare(parameter) for parameter in program.parameters)
    lines = [*map(printer.dimension, program.dimensions), *printer.block(program.body)]
    if program.returns is not None:
        lines.append(f"return {printer.show(program.returns)}")
    return "\n".join([f"kernel {program.name}({parameters}):", *indented(lines)])


def print_block(block: Block) -> str:
    return "\n".join(Printer(block).block(block))


def indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _is_block(item: object) -> bool:
    return isinstance(item, tuple) and bool(item) and all(isinstance(part, Op) for part in item)


class Printer:
    """Constants are printed where they are used."""

    positional: tuple[type, ...] = (Value,)  # the kinds of operand that need no field's name before them

    def __init__(self, block: Block) -> None:
        self.names: dict[Value, str] = {op.result: repr(op.value) for op in block if isinstance(op, Const)}
        self.counts: dict[str, int] = {}

    def name(self, value: Value) -> str:
        if value not in self.names:
            count = self.counts[value.name] = self.counts.get(value.name, -1) + 1
            suffix = f".{count}" if count else ""
            self.names[value] = f"%{value.name}{suffix}" if value.name else f"%{count}"
        return self.names[value]

    def declare(self, item: Value | Tensor) -> str:
        if isinstance(item, Tensor):
            return f"{item.name}: {item.dtype}[{self.list(item.sizes)}]"
        return f"{self.name(item)}: {item.dtype}" + (f"[{self.list(item.shape)}]" if item.shape else "")

    def list(self, items: tuple[Any, ...]) -> str:
        return ", ".join(map(self.show, items))

    def show(self, item: Any) -> str:
        match item:
            case Value():
                return self.name(item)
            case Tensor() | Axis() | DType() | Tiling():
                return item.name
            case Span():
                return f"{self.name(item.offset)}:+{item.axis.name}"
            case Range():
                return self.range(item)
            case tuple():
                return f"({self.list(item)})"
        if is_dataclass(item) and type(item).__dataclass_params__.repr and "__str__" not in vars(type(item)):  # type: ignore[attr-defined,union-attr]
            return f"{type(item).__name__}({self.fields(item)})"
        return repr(item) if isinstance(item, str) else str(item)

    def fields(self, item: Any) -> str:
        """Operands are given by position, the rest by name unless it has its default."""
        shown = []
        for field in fields(item):
            value = getattr(item, field.name)
            if field.name in ("location", "result", "results") or _is_block(value):
                continue
            if isinstance(value, self.positional) and field.default is MISSING:
                shown.append(self.show(value))
            elif field.default is MISSING or value != field.default:
                shown.append(f"{field.name}={self.show(value)}")
        return ", ".join(shown)

    def range(self, each: Range) -> str:
        bounds = f"{self.name(each.start)}, {self.name(each.stop)}"
        size = f", {each.axis.size}" if each.axis and each.axis.size else ""
        values = f"tiles({bounds}{size}) as {each.axis}" if each.axis else f"range({bounds})"
        flags = "reversed " * each.reverse + "full " * each.full + "single " * each.single
        return f"{self.declare(each.index)} in {flags}{values}"

    def dimension(self, dimension: Dimension) -> str:
        size = f"{dimension.tensor.name}.shape[{dimension.dim}]"
        if (dimension.scale, dimension.offset) != (1, 0):
            size = f"({size} - {dimension.offset}) // {dimension.scale}"
        return f"{self.declare(dimension.value)} = {size}"

    def block(self, block: Block, yields: tuple[Value, ...] = ()) -> Iterator[str]:
        for op in block:
            if isinstance(op, Const):
                self.names[op.result] = repr(op.value)
                continue
            defined = ", ".join(map(self.declare, results(op)))
            head, *rest = self.operation(op)
            yield f"{defined} = {head}" if defined else head
            yield from rest
        if yields:
            yield f"yield {self.list(yields)}"

    def operation(self, op: Op) -> Iterator[str]:
        match op:
            case Map():
                yield f"{op.function} {self.list(op.operands)}"
            case Load() if type(op) is Load:
                yield f"load {op.tensor.name}[{self.list(op.indices)}]"
            case Store() if type(op) is Store:
                verb = f"atomic_{op.atomic}" if op.atomic else "store"
                yield f"{verb} {op.tensor.name}[{self.list(op.indices)}], {self.name(op.value)}"
            case Fold():
                yield f"{'scan' if op.running else 'reduce'} {self.list(op.operands)}, dim={op.dim}" + (
                    f"{', reversed' * op.reverse} from {op.combiner.identity} by ({self.list(op.combiner.parameters)}):"
                )
                yield from indented(self.block(op.combiner.steps, op.combiner.yields))
            case Empty():
                filled = f" filled with {self.name(op.fill)}" if op.fill else ""
                yield f"empty {self.declare(op.tensor)}{filled}" + (f" in {op.reuses}" if op.reuses else "")
            case Grid():
                yield f"grid {self.list(op.ranges)}{' for each ' * bool(op.loops)}{self.list(op.loops)}:"
                yield from indented(self.block(op.body))
            case For():
                carried = [f"{self.name(a)} = {self.name(b)}" for a, b in zip(op.carried, op.initial, strict=True)]
                yield f"for {self.range(op.range)}{' with ' * bool(carried)}{', '.join(carried)}:"
                yield from indented(self.block(op.body, op.yields))
            case If():
                yield f"if {self.name(op.condition)}:"
                yield from indented(self.block(op.then, op.then_yields))
                if op.otherwise or op.otherwise_yields:
                    yield "else:"
                    yield from indented(self.block(op.otherwise, op.otherwise_yields))
            case Custom():
                rule = op.rule
                yield f"custom {self.name(op.operand)} of {self.show(op.inputs)}, gradient {self.show(rule.incoming)}:"
                yield from indented([*self.block(rule.body), f"yield {self.list(rule.gradients)}"])
            case _:
                yield from self.generic(op)

    def generic(self, op: Op) -> Iterator[str]:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(op).__name__).lower()
        yield f"{words} {self.fields(op)}".rstrip()
        for field in fields(op):
            if _is_block(inner := getattr(op, field.name)):
                yield from indented([f"{field.name}:", *indented(self.block(inner))])
