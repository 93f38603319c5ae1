"""Divides a body between a producer and a consumer, where one hands values to the other through a pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilec.analysis.dataflow import Dataflow
from tilec.ir import Block, Op
from tilec.ir.walk import map_blocks, walk


@dataclass(frozen=True)
class Handover:
    """The operations that stand in for one, in the producer and in the consumer."""

    producer: Block
    consumer: Block


def producer_body(body: Block, handovers: Mapping[Op, Handover]) -> Block:
    """The backward slice of the producer's stand-ins."""
    stand_ins = {op: each.producer for op, each in handovers.items()}
    own = set(walk(op for block in stand_ins.values() for op in block))
    return Dataflow(with_stand_ins(body, stand_ins)).slice(lambda op: op.has_effect and op in own)


def consumer_body(body: Block, handovers: Mapping[Op, Handover]) -> Block:
    """The body without what only the producer needs."""
    stand_ins = {op: each.consumer for op, each in handovers.items()}
    return Dataflow(with_stand_ins(body, stand_ins)).slice(lambda op: op.has_effect)


def with_stand_ins(block: Block, stand_ins: Mapping[Op, Block]) -> Block:
    ops: list[Op] = []
    for op in block:
        ops += stand_ins[op] if op in stand_ins else [map_blocks(op, lambda inner: with_stand_ins(inner, stand_ins))]
    return tuple(ops)
