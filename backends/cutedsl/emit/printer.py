"""Prints blocks of operations. `operations/` says how each one is spelled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import singledispatch

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.emit.names import ValueNames
from tilec.backends.cutedsl.emit.syntax import TYPES, call, constant, without_brackets
from tilec.backends.cutedsl.plan.layout import Layout
from tilec.backends.naming import Names, Writer
from tilec.ir import Arrange, Block, Combiner, Const, For, If, Iota, Map, Op, Program, Shape, Value
from tilec.ir.functions import FUNCTIONS, Number
from tilec.ir.walk import results, users

LONGEST_INLINED = 60
_INLINABLE = (Map, Arrange, Iota)


@singledispatch
def spell(op: Op, printer: Printer) -> str | None:
    """The expression that performs an operation and gives its results, or None if it has printed its own lines."""
    raise NotImplementedError(f"no spelling is registered for {type(op).__name__}")


class Printer:
    """The locals `warp_group` and `copy` say which thread and copy of the role this is. `tmem` is TMEM's address."""

    def __init__(self, program: Program, plan: p.Plan, names: Names, constants: Mapping[Value, Number]) -> None:
        self.plan, self.names, self.out = plan, names, Writer()
        self.values = ValueNames(program, plan)
        self.layouts: dict[Layout, str] = {}
        self.combiners: dict[Combiner, str] = {}  # the names of their functions, which the module defines
        self._numbers = dict(constants)
        # Of the values that have no variable of their own.
        self._texts = {value: constant(number, value.dtype) for value, number in constants.items()}
        self.left_in: dict[Value, str] = {}  # the `Variable` of each result that has not been fetched from it
        self._readers: dict[Value, list[Op]] = {}
        self._used_later: set[Value] = set()
        self._here: set[Op] = set()  # the operations of the block that is being printed

    def write(self, body: Block, used_later: Iterable[Value] = ()) -> None:
        self._readers, self._used_later = users(body), set(used_later)
        self.block(body)

    def block(self, block: Block) -> None:
        outer, self._here = self._here, set(block)
        for op in block:
            if isinstance(op, Const):
                self._numbers[op.result] = op.value
                self._texts[op.result] = constant(op.value, op.result.dtype)
                continue
            if not isinstance(op, _INLINABLE):  # it may print its own lines
                self.out.source(op.location)
            expression = spell(op, self)
            if expression is None:
                continue
            if self._is_inlined(op, expression):
                self._texts[results(op)[0]] = expression if expression.isidentifier() else f"({expression})"
                continue
            self.out.source(op.location)
            for value in results(op):
                self._texts.pop(value, None)  # another role may have inlined it
            targets = ", ".join(map(self.text, results(op)))
            self.statement(f"{targets} = {expression}" if targets else expression)
        self._here = outer

    def statement(self, text: str) -> None:
        self.out.line(without_brackets(text))

    def _is_inlined(self, op: Op, expression: str) -> bool:
        """Another name for a value is not printed, and a nameless step of an expression goes inside the next one."""
        if expression.isidentifier():
            return True
        if not isinstance(op, _INLINABLE) or len(expression) > LONGEST_INLINED:
            return False
        match self._only_reader(op.result):
            case If() as reader:
                return reader.condition is op.result
            case For():
                return isinstance(op, Arrange) and not op.dims and self.only_starts_a_loop(op.result)
            case Map() as reader if not op.result.name or isinstance(op, Arrange):
                placeholder = f"{{{reader.operands.index(op.result)}}}"
                return FUNCTIONS[reader.function].cutedsl.count(placeholder) == 1
        return False

    def _only_reader(self, value: Value) -> Op | None:
        """The operation that reads a value, if only one does, once, and is in this block."""
        readers = self._readers.get(value, [])
        is_alone = len(readers) == 1 and value not in self._used_later
        return readers[0] if is_alone and readers[0] in self._here else None

    def only_starts_a_loop(self, value: Value) -> bool:
        reader = self._only_reader(value)
        return isinstance(reader, For) and value in reader.initial

    def is_read(self, value: Value) -> bool:
        return value in self._readers or value in self._used_later

    def number(self, value: Value) -> Number | None:
        return self._numbers.get(value)

    # Operands

    def text(self, item: Value | p.View | None) -> str:
        if item is None:
            return "None"
        if isinstance(item, p.View):
            return self._tmem_view(item) if item.in_tmem else self._shared_view(item)
        return self._texts.get(item) or self.names.of(item, self.values.hint(item))

    def optional(self, item: Value | None) -> str | None:
        return self.text(item) if item else None

    def layout(self, value: Value) -> str:
        """The name of the module's constant that holds a value's layout."""
        return self.named_layout(p.layout_of(value), value.shape)

    def named_layout(self, layout: Layout, shape: Shape) -> str:
        if layout.axes and layout not in self.layouts:
            self.layouts[layout] = self.names.fresh("_".join([*(axis.name for axis in shape), "layout"]))
        return self.layouts.get(layout, "()")

    def divisor(self, divisor: p.Divisor) -> str:
        """The kernel makes those that have a reciprocal once, at its start."""
        if divisor.reciprocal:
            return self.names.of(divisor, f"{self.values.hint(divisor.value)}_divisor")
        return call("Divisor", self.text(divisor.value))

    def pipeline(self, pipeline: p.Pipeline) -> str:
        return self.names.of(pipeline, f"{pipeline.name}_pipeline")

    def state(self, pipeline: p.Pipeline) -> str:
        return self.names.of((pipeline, "state"), f"{pipeline.name}_state")

    def full_barrier(self, buffer: p.Buffer, stage: Value | None) -> str:
        assert buffer.pipeline
        return call("full_barrier", self.pipeline(buffer.pipeline), self.text(stage))

    def buffer(self, buffer: p.Buffer) -> str:
        return self.names.of(buffer, f"{self.values.buffer_hint(buffer)}_shared")

    def _shared_view(self, view: p.View) -> str:
        is_permuted = view.dims != tuple(range(len(view.dims)))
        return call("view", self.buffer(view.buffer), dims=is_permuted and view.dims, stage=self.optional(view.stage))

    def _tmem_view(self, view: p.View) -> str:
        buffer, address = view.tmem, "tmem"
        if buffer.offset:
            address += f" + {buffer.offset}"
        if view.stage:
            address += f" + {self.text(view.stage)} * {buffer.columns}"
        dtype = TYPES[buffer.dtype.name]
        return call("TmemTile", dtype, address, buffer.extents, buffer.height, transposed=view.dims != (0, 1))
