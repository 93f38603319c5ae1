"""What to call a value that the kernel's source left nameless: the tensor it came from, or the operation that made it.

out[m, :] = tc.exp(x[m, :] - peak)      ->      x_tile = load_global(x, ...)
                                                x_exp = exp2((x_tile - peak) * ...)
"""

from __future__ import annotations

from tilec.backends.cutedsl import plan as p
from tilec.ir import Arrange, Const, For, If, Iota, Map, Op, Program, Reduce, Scan, Value
from tilec.ir.walk import definitions, uses

# What follows the operand's name. A function that is not listed is its own word, as in `x_exp`.
_FUNCTION_WORDS = {
    "add": "plus", "sub": "minus", "mul": "times", "div": "over", "floordiv": "over", "udiv": "over", "umod": "mod",
    "maximum": "max", "minimum": "min", "where": "selected", "neg": "negated",
    "eq": "is", "ne": "is_not", "lt": "below", "le": "at_most", "gt": "above", "ge": "at_least",
}  # fmt: skip
_WITHOUT_SECOND = {
    "add": "offset", "sub": "offset", "mul": "scaled", "div": "scaled", "floordiv": "quotient", "udiv": "quotient",
    "umod": "remainder", "mod": "remainder", "maximum": "clamped", "minimum": "clamped",
    "eq": "matches", "ne": "differs", "lt": "is_below", "le": "is_below", "gt": "is_above", "ge": "is_above",
    "and": "bits", "or": "bits", "xor": "bits",
}  # fmt: skip
_LIMIT_WORDS = {"maximum": "at_least", "minimum": "at_most"}
_OPERATION_WORDS: dict[type[Op], str] = {Scan: "cumsum", p.MaskTail: "masked", p.Subtile: "subtile"}


class ValueNames:
    """A value's `subject` is the nearest name in what it is computed from. Its `hint` adds what was done to that."""

    def __init__(self, program: Program, plan: p.Plan) -> None:
        on_host = (*(op for op in program.body if isinstance(op, (Const, Map))), *plan.host)
        self._defined = definitions((*on_host, *plan.prologue, *(op for role in plan.roles for op in role.body)))
        self._stored = {op.view.buffer: op.value for op in plan.ops if isinstance(op, (p.StoreShared, p.StoreTmem))}
        self._bounds = _loop_bounds(plan)
        self._subjects: dict[Value, str] = {}
        for value in self._defined:  # in program order, so that no search goes deep
            self._subject(value)

    def hint(self, value: Value) -> str:
        op = self._defined.get(value)
        if op is None:
            return value.name
        if isinstance(op, p.Reciprocal):
            return f"{self.hint(op.value)}_reciprocal"
        copied = isinstance(op, Arrange) or (isinstance(op, Map) and op.function == "cast")
        if value.name and not (copied and value.name == uses(op)[0].name):
            return value.name
        if value in self._bounds:
            return self._bounds[value]
        if isinstance(op, Map) and op.function in _LIMIT_WORDS and (limit := self._small_constant(op.operands[1])):
            return f"{self.hint(op.operands[0])}_{_LIMIT_WORDS[op.function]}_{limit}"
        parts = (self._subject(value), self._action(value, op))
        return "_".join(filter(None, parts))

    def buffer_hint(self, buffer: p.Buffer) -> str:
        if buffer.name:
            return buffer.name
        return self.hint(self._stored[buffer]) if buffer in self._stored else "scratch"

    def _small_constant(self, value: Value) -> str:
        op = self._defined.get(value)
        return str(int(op.value)) if isinstance(op, Const) and op.value in (0, 1) else ""

    def _subject(self, value: Value) -> str:
        if isinstance(self._defined.get(value), Const):  # equal constants are one value, so its name may mislead
            return ""
        if value not in self._subjects:
            self._subjects[value] = ""  # a loop's values depend on themselves
            self._subjects[value] = value.name or self._origin(value)
        return self._subjects[value]

    def _origin(self, value: Value) -> str:
        match op := self._defined.get(value):
            case None:
                return ""
            case p.LoadGlobal():
                return op.access.tensor.name
            case p.LoadShared() | p.LoadTmem():
                return self._operand_subject(op.view)
            case p.Mma() | p.WarpMma() | p.FmaDot():
                return self._operand_subject(op.a)
            case Iota():
                return value.shape[0].name
            case Map(function="where"):
                sources = [*op.operands[1:], op.operands[0]]
            case For() if value in (*op.carried, *op.results):
                position = (*op.carried, *op.results).index(value) % len(op.carried)
                sources = [op.yields[position], op.initial[position]]
            case If():
                position = op.results.index(value)
                sources = [op.then_yields[position], op.otherwise_yields[position]]
            case _:
                sources = sorted(uses(op), key=lambda operand: -len(operand.shape))
        return next(filter(None, map(self._subject, sources)), "")

    def _operand_subject(self, operand: Value | p.View) -> str:
        if isinstance(operand, Value):
            return self._subject(operand)
        stored = self._stored.get(operand.buffer)
        return operand.buffer.name or (self._subject(stored) if stored else "")

    def _action(self, value: Value, op: Op) -> str:
        match op:
            case Map(function="cast"):
                return value.dtype.name
            case Map(operands=(_, _)):
                return self._binary_action(op)
            case Map():
                return _FUNCTION_WORDS.get(op.function, op.function)
            case p.FastDivide():
                return "remainder" if op.remainder else "quotient"
            case Arrange() if isinstance(source := self._defined.get(op.operand), Const):
                return "filled" if source.value else "zeros"
            case Arrange():
                return "transposed" if len(op.dims) == len(value.shape) else "broadcast"
            case Reduce():
                return op.kind
            case Iota():
                return "indices"
            case p.Mma() | p.WarpMma() | p.FmaDot():
                return f"dot_{self._operand_subject(op.b)}"
            case p.LoadGlobal() | p.LoadShared() | p.LoadTmem():
                return "tile" if value.shape else "element"
            case For():
                return "index" if value is op.range.index else "carried"
            case If():
                return "selected"
        return next((word for kind, word in _OPERATION_WORDS.items() if isinstance(op, kind)), "result")

    def _binary_action(self, op: Map) -> str:
        """`times_y` in `x_times_y`, or `scaled` in `x_scaled` if the second operand has no name of its own."""
        if op.result.dtype.kind == "bool" and op.function in ("and", "or", "xor"):
            return "mask" if op.result.shape else "condition"
        first, second = map(self._subject, op.operands)
        if first == self._subject(op.result) and second not in ("", first):
            return f"{_FUNCTION_WORDS.get(op.function, op.function)}_{second}"
        return _WITHOUT_SECOND.get(op.function, op.function)


def _loop_bounds(plan: p.Plan) -> dict[Value, str]:
    """`k_start` and `k_stop`, for the bounds of the loop over `k`."""
    found: dict[Value, str] = {}
    for each in (op.range for op in plan.ops if isinstance(op, For) and op.range.index.name):
        found |= {each.start: f"{each.index.name}_start", each.stop: f"{each.index.name}_stop"}
    return found
