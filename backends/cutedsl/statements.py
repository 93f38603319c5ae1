"""Prints a role's operations, one call of a device function each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.layout import Layout
from tilec.backends.naming import Names, Writer, literal, tuple_of
from tilec.ir import I64, Arrange, Block, Const, DType, For, If, Iota, Map, Op, Reduce, Scan, Value
from tilec.ir.functions import FUNCTIONS, Number
from tilec.ir.walk import results, users

TYPES = {
    "f32": "Float32", "f16": "Float16", "bf16": "BFloat16", "e4m3": "Float8E4M3FN", "e5m2": "Float8E5M2",
    "i32": "Int32", "i64": "Int64", "bool": "Boolean",
}  # fmt: skip
LONGEST_INLINED = 60


def constant(number: Number, dtype: DType) -> str:
    """Device functions take Python's own numbers for bool, i32 and f32."""
    if dtype.is_short_float:
        return f"cast({literal(number)}, {TYPES[dtype.name]})"
    return f"Int64({number})" if dtype == I64 else literal(number)


def call(function: str, *arguments: object, **keywords: object) -> str:
    """Keywords that are false are left to their defaults."""
    named = [f"{name}={argument}" for name, argument in keywords.items() if argument]
    return f"{function}({', '.join([*map(str, arguments), *named])})"


class Statements:
    """The locals `team` and `copy` say which thread and which copy of the role this is."""

    def __init__(self, out: Writer, names: Names, known: Mapping[Value, str], plan: p.Plan) -> None:
        self.out, self.names, self.cluster, self.tenants = out, names, plan.cluster, plan.tenants
        self.known = known
        self.texts: dict[Value, str] = {}  # of constants and of inlined expressions
        self.layouts: dict[Layout, str] = {}
        self._readers: dict[Value, list[Op]] = {}

    def write(self, body: Block, lines: Mapping[int, str] | None = None) -> None:
        """Each of `lines` goes after that many of the body's operations."""
        self._readers, self.texts = users(body), dict(self.known)
        done = 0
        for position, line in sorted((lines or {}).items()):
            self.block(body[done:position])
            self.out.line(line)
            done = position
        self.block(body[done:])

    def text(self, item: Value | p.View | None) -> str:
        if isinstance(item, p.View):
            slot = [self.text(item.slot)] if item.slot else []
            return call("view", self.names.of(item.buffer), item.dims, *slot)
        return "None" if item is None else self.texts.get(item) or self.names.of(item)

    def optional(self, item: Value | None) -> str | None:
        return self.text(item) if item else None

    def layout(self, value: Value) -> str:
        layout = p.layout_of(value)
        if layout.axes and layout not in self.layouts:
            self.layouts[layout] = self.names.fresh("_".join([*(axis.name for axis in value.shape), "layout"]))
        return self.layouts.get(layout, "()")

    def block(self, block: Block) -> None:
        here = set(block)
        for op in block:
            if isinstance(op, Const):
                self.texts[op.result] = constant(op.value, op.result.dtype)
                continue
            self.out.source(op.location)
            if isinstance(op, For):
                self.loop(op)
            elif isinstance(op, If):
                self.branch(op)
            elif self.inlines(op, expression := self.expression(op), here):
                self.texts[results(op)[0]] = f"({expression})" if _has_operator(expression) else expression
            else:
                targets = ", ".join(map(self.text, results(op)))
                self.out.line(f"{targets} = {expression}" if targets else expression)

    def inlines(self, op: Op, expression: str, block: set[Op]) -> bool:
        """A nameless step of an expression is written inside the next one."""
        if not isinstance(op, (Map, Arrange, Iota)) or len(expression) > LONGEST_INLINED:
            return False
        match self._readers.get(op.result, []):
            case [Map() as reader] if reader in block and (not op.result.name or isinstance(op, Arrange)):
                return FUNCTIONS[reader.function].cutedsl.count(f"{{{reader.operands.index(op.result)}}}") == 1
        return False

    def declare(self, values: tuple[Value, ...], initial: tuple[Value, ...] = ()) -> list[str]:
        variables = [self.names.fresh(f"{value.name}_variable") for value in values]
        for position, (variable, value) in enumerate(zip(variables, values, strict=True)):
            first = map(self.text, initial[position : position + 1])
            self.out.line(f"{variable} = {call('Variable', TYPES[value.dtype.name], self.layout(value), *first)}")
        return variables

    def fetch(self, values: tuple[Value, ...], variables: list[str]) -> None:
        for value, variable in zip(values, variables, strict=True):
            self.out.line(f"{self.text(value)} = value({variable})")

    def body(self, block: Block, yields: tuple[Value, ...], variables: list[str]) -> None:
        self.block(block)
        for variable, value in zip(variables, yields, strict=True):
            self.out.line(call("assign", variable, self.text(value)))

    def loop(self, op: For) -> None:
        variables, each = self.declare(op.carried, op.initial), op.range
        bounds = [each.start, each.stop]
        step = [each.axis.capacity] if each.axis else []
        turns = call("cutlass.range", *map(self.text, bounds), *step, unroll=1)
        with self.out.block(f"for {self.text(each.index)} in {turns}:"):
            self.fetch(op.carried, variables)
            self.body(op.body, op.yields, variables)
        self.fetch(op.results, variables)

    def branch(self, op: If) -> None:
        variables = self.declare(op.results)
        with self.out.block(f"if {self.text(op.condition)}:"):
            self.body(op.then, op.then_yields, variables)
        if op.otherwise or variables:
            with self.out.block("else:"):
                self.body(op.otherwise, op.otherwise_yields, variables)
        self.fetch(op.results, variables)

    def expression(self, op: Op) -> str:
        return self.arithmetic(op) or self.movement(op) or self.ordering(op)

    def arithmetic(self, op: Op) -> str | None:
        text = self.text
        match op:
            case Map(function="cast", operands=(operand,)):
                same = operand.dtype == op.result.dtype
                return text(operand) if same else call("cast", text(operand), TYPES[op.result.dtype.name])
            case Map():
                return FUNCTIONS[op.function].cutedsl.format(*map(text, op.operands))
            case Iota():
                indices = call("iota", self.layout(op.result), "team.thread")
                return call("cast", indices, "Int64") if op.result.dtype == I64 else indices
            case Arrange():
                return call("arrange", text(op.operand), op.dims, self.layout(op.result))
            case p.Fill():
                where = (self.layout(op.result), "team.thread")
                return call(
                    "fill", text(op.operand), op.dim, text(op.count), constant(op.fill, op.result.dtype), *where
                )
            case Reduce() | Scan():
                scratch = [f"{self.names.of(buffer)}.address" for buffer in p.buffers_of(op)]
                where = (self.layout(op.operand), "team", *scratch)  # type: ignore[assignment]
                if isinstance(op, Scan):
                    return call("scan", text(op.operand), op.dim, op.reverse, *where)
                return call("reduce", repr(op.kind), text(op.operand), op.dim, *where)
            case p.Mma():
                operands = (text(op.a), text(op.b), text(op.accumulator), "team")
                function, groups = (
                    "mma_transposed" if op.transposed else "mma",
                    (op.shape.row_groups, op.shape.column_groups),
                )
                how = {"rows": op.shape.rows, "groups": groups, "width": op.shape.width, "copied": op.copied}
                return call(function, *operands, **how)
            case p.FmaDot():
                return call("fma_dot", text(op.a), text(op.b), text(op.accumulator), self.layout(op.result), "team")
        return None

    def access(self, access: p.Access) -> tuple[str, str]:
        def index(each: p.Cut | p.Gather | Value) -> str:
            if isinstance(each, p.Cut):
                return call("Cut", self.text(each.offset), low=self.optional(each.low), high=self.optional(each.high))
            if isinstance(each, p.Gather):
                return call("Gather", self.text(each.indices), self.text(each.size), high=self.optional(each.high))
            return self.text(each)

        return self.names.of(access.tensor), tuple_of(map(index, access.indices))

    def movement(self, op: Op) -> str | None:
        text = self.text
        match op:
            case p.Read() | p.Write():
                tile = [self.layout(op.result)] if isinstance(op, p.Read) else [text(op.value), self.layout(op.value)]
                how = {"valid": self.optional(op.access.valid), "vector": op.vector > 1 and op.vector}
                how["aligned"] = isinstance(op, p.Read) and self.optional(op.aligned)
                how["streaming"] = isinstance(op, p.Write) and op.streaming
                return call(
                    "read" if isinstance(op, p.Read) else "write", *self.access(op.access), *tile, "team", **how
                )
            case p.ReadShared():
                how = {"vector": op.transfer.vector > 1 and op.transfer.vector, "ldmatrix": op.transfer.matrices}
                return call("read_shared", text(op.view), self.layout(op.result), "team", shift=op.shift, **how)
            case p.WriteShared():
                how = {"vector": op.transfer.vector > 1 and op.transfer.vector, "stmatrix": op.transfer.matrices}
                tile = [text(op.value), self.layout(op.value)]
                return call("write_shared", text(op.view), *tile, "team", shift=op.shift, **how)
            case p.ClearShared():
                return call("clear_shared", text(op.view), op.dim, text(op.count), "team")
            case p.CopyOut():
                valid = self.optional(op.access.valid)
                return call("copy_out", *self.access(op.access), text(op.view), op.shift, "team", valid=valid)
            case p.BulkPrefetch():
                tile = [self.names.of(op.buffer), self.names.of(op.map), str(op.map.rows)]
                sharing = {"rank": self.optional(op.rank), "cluster": op.rank and self.cluster}
                return call("bulk_prefetch", *tile, tuple_of(map(text, op.origin)), **sharing, skipped=op.skipped)
            case p.BulkRead() | p.BulkWrite():
                slot = call("view", self.names.of(op.buffer), slot=text(op.slot))
                tile = [slot, self.names.of(op.map), str(op.map.rows), tuple_of(map(text, op.origin))]
                if isinstance(op, p.BulkWrite):
                    return call("bulk_write", *tile, "team")
                barrier = self.full_barrier(op.buffer.ring, op.slot)
                sharing = {"rank": self.optional(op.rank), "cluster": op.rank and self.cluster}
                few = op.strips
                strips = few and f"({text(few.real)}, {few.most}, {self.names.of(few.map)}, {few.map.rows})"
                return call("bulk_read", *tile, barrier, **sharing, skipped=op.skipped, strips=strips)
        return None

    def set_up(self, rings: Iterable[p.Ring]) -> None:
        with self.out.block("if cute.arch.thread_idx()[0] == 0:"):
            for ring in rings:
                self.out.line(call("initialise", self.names.of(ring), ring.fillers, ring.drainers))

    def full_barrier(self, ring: p.Ring | None, slot: Value | None) -> str:
        return call("barrier_of", self.names.of(ring), "'full'", self.text(slot))

    def ordering(self, op: Op) -> str:
        match op:
            case p.Advance():
                return call("advance", self.names.of((op.ring, "cursor"), f"{op.ring.name}_cursor"))
            case p.Wait():
                return call("wait", self.names.of(op.ring), repr(op.side), self.text(op.slot), self.text(op.phase))
            case p.Arrive():
                barrier = (self.names.of(op.ring), repr(op.side), self.text(op.slot))
                return call("arrive", *barrier, "team", expect=op.bytes, cluster=op.everywhere and self.cluster)
            case p.MmaWait():
                return call("mma_wait", op.pending, *map(self.text, op.ready))
            case p.Identity(of="block") if self.tenants > 1:
                return "cute.arch.block_idx()[0] + tenant * cute.arch.grid_dim()[0]"
            case p.Identity():
                return "cute.arch.block_idx()[0]" if op.of == "block" else "copy"
        return {p.Sync: "sync(team)", p.Pin: "pin()", p.Fence: "fence()", p.BulkWait: "bulk_wait()"}[type(op)]


def _has_operator(expression: str) -> bool:
    """Whether there is a space outside all brackets."""
    depth = 0
    for character in expression:
        depth += (character == "(") - (character == ")")
        if character == " " and not depth:
            return True
    return False
