"""Overlaps the launch with its neighbours in the stream, by programmatic dependent launch.

    prologue:  the loader's warp: tma_prefetch the first tiles;  every warp: grid_dependency_wait
    loader:    for k: acquire;  tma_load
               launch_dependents

A prefetch is not a read: whatever the previous kernel still writes goes through the L2 too. A tile whose address
depends on a load is not prefetched. The loader signals after its last load, because the L2 would forget what the next
kernel prefetched any sooner. A launch with no producer signals at once, and waits just before its first access.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import (
    GridDependencyWait,
    Identity,
    LaunchDependents,
    LoadGlobal,
    Plan,
    TmaLoad,
    TmaPrefetch,
)
from tilec.backends.cutedsl.plan.operations import is_scalar_arithmetic
from tilec.ir import I32, Block, For, If, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import expand, walk

PREFETCHED_BYTES = 96 * 1024  # about what a multiprocessor streams in the gap between two kernels


def dependent_launch(plan: Plan) -> Plan:
    if not plan.options.overlap_launch:
        return plan
    compute, *producers = plan.roles
    if not producers:
        head = tuple(takewhile(is_scalar_arithmetic, compute.body))
        plan = plan.with_compute((*head, GridDependencyWait(), *compute.body[len(head) :]))
        return replace(plan, prologue=(*plan.prologue, LaunchDependents()))

    loader, builder = next((role for role in producers if role.name == "loader"), producers[0]), Builder()
    if not plan.uses_tmem and (prefetch := _first_tiles(loader.body, plan.resident)):
        warp = builder.define(Identity(Value(I32, name="warp"), "warp"))
        builder.emit(If((), builder.map("eq", warp, plan.first_warp(loader.name), name="is_loader"), prefetch))
    loading = [n for n, op in enumerate(loader.body) if any(isinstance(each, TmaLoad) for each in walk([op]))]
    done = loading[-1] + 1 if loading else len(loader.body)
    signalling = (*loader.body[:done], LaunchDependents(), *loader.body[done:])
    prologue = (*plan.prologue, *builder.finish(), GridDependencyWait())
    return replace(plan.map_roles(lambda role: signalling if role is loader else role.body), prologue=prologue)


def _first_tiles(loader: Block, resident: int) -> Block:
    """The loader's body with prefetches for loads, and each loop cut short."""
    dataflow = Dataflow(loader)
    loaded = dataflow.dependents(op.result for op in walk(loader) if isinstance(op, LoadGlobal))
    known = {op for op in walk(loader) if isinstance(op, TmaLoad) and not loaded.intersection(dataflow.needs(op))}

    def shorten(op: Op) -> Block:
        if isinstance(op, TmaLoad):
            prefetch = TmaPrefetch(op.buffer, op.map, op.origin, op.multicast, op.skipped, location=op.location)
            return (prefetch,) if op in known else ()
        if not isinstance(op, For):
            return (op,)
        size = sum(each.bytes for each in op.body if isinstance(each, TmaPrefetch))
        nested = any(isinstance(each, For) for each in walk(op.body))
        iterations = 1 if nested or not size else max(1, PREFETCHED_BYTES // resident // size)
        builder, each = Builder(op.location), op.range
        limit = builder.map("add", each.start, iterations * (each.axis.capacity if each.axis else 1))
        stop = builder.map("minimum", each.stop, limit, name="prefetch_stop")
        return (*builder.finish(), replace(op, range=replace(each, stop=stop)))

    return Dataflow(expand(loader, shorten)).slice(lambda op: isinstance(op, TmaPrefetch))
