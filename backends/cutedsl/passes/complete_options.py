"""Checks a grid's options, and makes the plainest choice for those that are still open.

    warps=8            ->     warps=8 blocks=1 persistent=false cluster=1 overlap_launch=true

Nothing is open if the schedule came from the search.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import Plan
from tilec.errors import ScheduleError


def complete_options(plan: Plan) -> Plan:
    options, location, has_dots = plan.options, plan.grid.location, bool(plan.dots)
    warps = plan.compute.warps
    if has_dots and warps % 4:
        raise ScheduleError(f"dots need whole warpgroups, and warps={warps} is no multiple of 4", location)
    if plan.cluster not in plan.architecture.cluster_sizes:
        *smaller, largest = plan.architecture.cluster_sizes
        sizes = f"{', '.join(map(str, smaller))} or {largest}"
        raise ScheduleError(f"a cluster has {sizes} blocks, and not {plan.cluster}", location)
    if options.pingpong and options.persistent is False:
        raise ScheduleError("ping-pong needs a persistent grid", location)
    persistent = bool(options.persistent or options.pingpong)
    completed = replace(
        options,
        warps=warps,
        cluster=options.cluster or 1,
        blocks=options.blocks or (1 if has_dots or persistent else None),  # None leaves the registers to ptxas
        persistent=persistent,
        overlap_launch=options.overlap_launch is not False,
    )
    return replace(plan, options=completed)
