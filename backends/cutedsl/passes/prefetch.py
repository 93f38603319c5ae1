"""Has the loader bring its first tiles into the L2 while the previous kernel is still finishing.

    for item: for k: wait empty; bulk read a[m, k]        the first item: the first k's: prefetch a[m, k]

A prefetch is not a read: whatever that kernel still writes goes through the L2 too. A tile whose place
depends on a load is left out.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import BulkPrefetch, BulkRead, Read
from tilec.ir import Block, For, Op
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, walk

BYTES_AHEAD = 96 * 1024  # about what a multiprocessor streams in the gap between two kernels


def first_tiles(loader: Block, resident: int) -> Block:
    flow = Dataflow(loader)
    loaded = flow.dependents(op.result for op in walk(loader) if isinstance(op, Read))
    early = {op for op in walk(loader) if isinstance(op, BulkRead) and not loaded.intersection(flow.needs(op))}

    def shorten(op: Op) -> Block:
        if isinstance(op, BulkRead):
            hint = BulkPrefetch(op.buffer, op.map, op.origin, op.rank, op.skipped, location=op.location)
            return (hint,) if op in early else ()
        if not isinstance(op, For):
            return (op,)
        size = sum(each.bytes for each in op.body if isinstance(each, BulkPrefetch))
        nested = any(isinstance(each, For) for each in walk(op.body))
        turns = 1 if nested or not size else max(1, BYTES_AHEAD // resident // size)
        builder, each = Builder(op.location), op.range
        limit = builder.map("add", each.start, turns * (each.axis.capacity if each.axis else 1))
        stop = builder.map("minimum", each.stop, limit)
        return (*builder.finish(), replace(op, range=replace(each, stop=stop)))

    return Dataflow(expand(loader, shorten)).slice(lambda op: isinstance(op, BulkPrefetch))
