"""Gives a wgmma its own copy of a register operand whose words may repeat, to avoid a fault in ptxas 13.4.

An operand takes four consecutive registers. If two of its words are equal, one register is a copy of the other. When
those registers have two readers, ptxas may make the copy only after the first has read them. The readers may be a
vector store and a wgmma, or two wgmmas that take the same words of a constant or a broadcast.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from tilec.backends.cutedsl.plan import MaskTail, Mma, Plan, StoreGlobal, StoreShared, Subtile
from tilec.backends.cutedsl.plan.dots import instruction_operands
from tilec.ir import Arrange, Block, If, Map, Op, Value
from tilec.ir.walk import definitions, expand, walk

OPERAND_WORDS = 4


def copy_operands(plan: Plan) -> Plan:
    return plan.map_computing(lambda role: _with_copies(role.body))


def _with_copies(body: Block) -> Block:
    defined = definitions(body)
    stored: set[Value] = set()

    @cache
    def varies(tile: Value) -> bool:
        """Whether the compiler must take the elements of a matrix to be different."""
        match defined.get(tile):
            case Map(operands=operands):
                return any(map(varies, operands))
            case Arrange(operand=operand) | MaskTail(operand=operand) | Subtile(operand=operand):
                return varies(operand)
            case If() as branch:
                position = branch.results.index(tile)
                return varies(branch.then_yields[position]) or varies(branch.otherwise_yields[position])
        return len(tile.shape) == 2

    zeros: dict[Value, int] = {}
    for op in walk(body):
        if isinstance(op, (StoreGlobal, StoreShared)):
            stored.add(_origin(op.value, defined))
        elif isinstance(op, Mma) and isinstance(operand := instruction_operands(op)[0], Value):
            zeros[op.result] = int(_origin(operand, defined) in stored) if varies(operand) else OPERAND_WORDS

    def rewrite(op: Op) -> Block:
        return (replace(op, zeros=zeros[op.result]),) if isinstance(op, Mma) and op.result in zeros else (op,)

    return expand(body, rewrite)


def _origin(value: Value, defined: Mapping[Value, Op]) -> Value:
    """`value` before any casts, transposes and masks."""
    while True:
        match defined.get(value):
            case Map(function="cast", operands=(operand,)) | Arrange(operand=operand) | MaskTail(operand=operand):
                value = operand
            case _:
                return value
