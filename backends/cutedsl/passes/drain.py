"""Keeps a block alive until all that arrives on its barriers has landed.

    loader:  for k: wait empty; bulk read        loader:  for k: wait empty; bulk read
                                                          for each slot: wait empty

A producer goes once more round each ring that other blocks or commits release. That is over before the last
epilogue ends, whereas an ordered cluster barrier after it costs half a microsecond. A role that has taken no slot,
as in a pair's odd block, passes at once.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.blackwell.plan import ArriveAtLeader, Commit
from tilec.backends.cutedsl.passes.roles import advance
from tilec.backends.cutedsl.plan import Arrive, Memory, Ring, Role, Wait
from tilec.ir import I32, For, Op, Range, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import walk


def await_releases(roles: list[Role], memory: Memory) -> list[Role]:
    def drained(role: Role) -> Role:
        builder = Builder()
        for ring in dict.fromkeys(op.ring for op in walk(role.body) if isinstance(op, Wait) and op.side == "empty"):
            if ring in late:
                step = advance(ring)
                turns = Range(Value(I32, name="turn"), builder.const(0, I32), builder.const(memory.slots[ring], I32))
                builder.emit(For((), turns, (), (), (step, Wait(ring, "empty", *step.results)), ()))
        return replace(role, body=role.body + builder.finish())

    late = {_released_late(op) for role in roles for op in walk(role.body)}
    return [roles[0], *map(drained, roles[1:])]


def _released_late(op: Op) -> Ring | None:
    match op:
        case Commit(side="empty") | Arrive(side="empty", everywhere=True):
            return op.ring
        case ArriveAtLeader() if op.group > 1:
            return op.ring
    return None
