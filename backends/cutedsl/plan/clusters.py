"""The shape of a cluster: the grid's axes that its blocks lie along, and the loads that they share by multicast."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from tilec.analysis.dataflow import Dataflow, untransposed
from tilec.backends.cutedsl.plan.memory import Slice
from tilec.backends.cutedsl.plan.operations import AsyncLoad
from tilec.backends.cutedsl.plan.structure import Plan
from tilec.errors import ScheduleError
from tilec.ir import Value
from tilec.ir.walk import definitions, walk
from tilec.variant import Target

SWIZZLE_ROWS = 8  # each block moves whole groups of these


@dataclass(frozen=True)
class ClusterAxis:
    position: int  # among the grid's axes
    blocks: int
    loads: frozenset[Value]  # that are the same for all of them
    saved: int  # the bytes of those
    stride: int = 1  # between their ranks in the cluster


def usable_multiprocessors(target: Target, cluster: int) -> int:
    """A cluster lies within one GPC. Those differ in size from chip to chip, and only pairs are sure to fill them."""
    return target.multiprocessors if cluster <= 2 else max(target.multiprocessors * 10 // 11, cluster)


def cluster_axes(plan: Plan) -> tuple[ClusterAxis, ...]:
    """A shape gives the blocks along the grid's last two axes. A plain number takes the axis that saves most bytes."""
    shape, count = plan.options.cluster, len(plan.grid.ranges)
    if plan.cluster == 1:
        return ()
    if not isinstance(shape, tuple):
        choices = [_along(plan, position, plan.cluster) for position in reversed(range(count))]
        axes = sorted(choices, key=lambda axis: -axis.saved)[:1]
    elif count < 2:
        raise ScheduleError("a cluster with a shape needs a grid of two axes", plan.grid.location, "use a plain number")
    else:
        rows, columns = shape
        both = _along(plan, count - 2, rows), replace(_along(plan, count - 1, columns), stride=rows)
        axes = [axis for axis in both if axis.blocks > 1]
    if len(axes) > 1 and plan.architecture.tmem_columns:
        raise ScheduleError(f"on {plan.variant.target.arch} a cluster lies along one axis", plan.grid.location)
    if not axes or not all(axis.saved for axis in axes):
        message = f"a cluster of {plan.cluster} needs a TMA load that neighbouring iterations share, and there is none"
        raise ScheduleError(message, plan.grid.location, "use cluster=1")
    return tuple(axes)


def _along(plan: Plan, position: int, blocks: int) -> ClusterAxis:
    body, geometry = plan.compute.body, plan.geometry
    dataflow, defined = Dataflow(body), definitions(body)
    differs = dataflow.dependents([plan.grid.ranges[position].index])
    loads = [op for op in walk(body) if isinstance(op, AsyncLoad) and op.method == "tma"]
    if any(differs.intersection(dataflow.control[load]) for load in loads):
        loads = []  # the blocks of a cluster must make their loads in step
    # Two blocks that run an instruction together hold a shared B operand only once, which saves as much again.
    halved = {untransposed(geometry.operands(dot)[1], defined) for dot in plan.dots if plan.atoms[dot.result].pairs}
    saved = {}
    for load in loads:
        origin = [index.offset if isinstance(index, Slice) else index for index in load.access.indices]
        extents = geometry.extents(load.result.shape)
        rows = extents[1 if plan.contiguous(load.access) == 0 else 0]
        if not differs.intersection(origin) and rows % (SWIZZLE_ROWS * blocks) == 0:
            saved[load.result] = prod(extents) * load.result.dtype.itemsize * (2 if load.result in halved else 1)
    return ClusterAxis(position, blocks, frozenset(saved), sum(saved.values()))
