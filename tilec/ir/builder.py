"""Collects operations into a block, inferring the types of their results."""

from __future__ import annotations

from tilec.errors import NOWHERE, Location
from tilec.ir.functions import FUNCTIONS, Number
from tilec.ir.ops import Arrange, Block, Const, Map, Op
from tilec.ir.types import BOOL, F32, I64, DType, Shape, Value
from tilec.ir.walk import results

_PYTHON_TYPES = {"bool": bool, "int": int, "float": float}


class Builder:
    """`location` is given to the operations that the builder makes, and may be changed as it goes."""

    def __init__(self, location: Location = NOWHERE) -> None:
        self.location = location
        self.ops: list[Op] = []

    def emit(self, op: Op) -> None:
        self.ops.append(op)

    def define(self, op: Op) -> Value:
        """Emits an operation that has one result, and gives that result."""
        self.emit(op)
        return results(op)[0]

    def const(self, value: Number, dtype: DType) -> Value:
        return self.define(Const(Value(dtype), _PYTHON_TYPES[dtype.kind](value), location=self.location))

    def map(self, function: str, *operands: Value | Number, name: str = "") -> Value:
        """Python numbers take the dtype of the other operands; if there are none, bool, i64 or f32."""
        first = 1 if function == "where" else 0
        dtype = _common_dtype(operands[first:])
        values = tuple(
            operand if isinstance(operand, Value) else self.const(operand, BOOL if position < first else dtype)
            for position, operand in enumerate(operands)
        )
        shape = max((value.shape for value in values), key=len)
        result = Value(FUNCTIONS[function].result_dtype([value.dtype for value in values]), shape, name)
        return self.define(Map(result, function, values, location=self.location))

    def cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype == dtype:
            return value
        return self.define(Map(Value(dtype, value.shape, value.name), "cast", (value,), location=self.location))

    def arrange(self, value: Value, shape: Shape, dims: tuple[int, ...] = ()) -> Value:
        return self.define(Arrange(Value(value.dtype, shape, value.name), value, dims, location=self.location))

    def finish(self) -> Block:
        """The operations so far. The builder starts afresh."""
        block, self.ops = tuple(self.ops), []
        return block


def _common_dtype(operands: tuple[Value | Number, ...]) -> DType:
    for operand in operands:
        if isinstance(operand, Value):
            return operand.dtype
    if any(isinstance(operand, float) for operand in operands):
        return F32
    return BOOL if all(isinstance(operand, bool) for operand in operands) else I64
