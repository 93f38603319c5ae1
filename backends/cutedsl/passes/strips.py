"""Loads a grid's short last tile in strips, as a row beyond the tensor costs the copy engine three real ones.

    for k: bulk read a[m, k]        if m's tile is short:  for k: bulk read a[m, k], its real rows in strips
                                    else:                  for k: bulk read a[m, k]

The loop is written twice, because a loader with branches in it holds up small tiles. The costs are Hopper's.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from tilec.backends.cutedsl.plan import BulkRead, Strips, TensorMap
from tilec.ir import Block, For, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, walk
from tilec.passes.rebuild import rebuild

LEAST_SPARED = 16  # rows, that pay for the further instructions


def strips_for(real: Value, whole: TensorMap, height: int) -> Strips | None:
    """For a read that moves `height` rows. Each strip takes the loader as long as two dozen rows."""
    rows = 32 if height > 64 else 16
    most = (height - LEAST_SPARED) // rows * rows
    return Strips(real, most, replace(whole, rows=rows)) if most > 0 else None


def spare_full_tiles(loader: Block) -> Block:
    return expand(loader, lambda op: _twice(op) if isinstance(op, For) else (op,))


def _twice(loop: For) -> Block:
    inner, own = list(walk(loop.body)), definitions((loop,))
    limits = dict.fromkeys((op.strips.real, op.strips.most) for op in inner if isinstance(op, BulkRead) and op.strips)
    if not limits or any(isinstance(op, For) for op in inner) or any(real in own for real, _ in limits):
        return (loop,)

    def plain(op: Op) -> Block:
        return (replace(op, strips=None) if isinstance(op, BulkRead) else op,)

    builder = Builder(loop.location)
    tests = [builder.map("le", real, most, name="short") for real, most in limits]
    short = reduce(lambda a, b: builder.map("or", a, b, name="short"), tests)
    first, second = (
        rebuild(replace(loop, body=body), lambda item: replace(item) if item in own else item)
        for body in (loop.body, expand(loop.body, plain))
    )
    branch = If(loop.results, short, (first,), first.results, (second,), second.results, location=loop.location)
    return (*builder.finish(), branch)
