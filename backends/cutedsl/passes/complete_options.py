"""Checks a grid's options, and makes the plainest choice for those that are still open.

    warps=8            ->     warps=8 blocks=1 persistent=false cluster=1 overlap_launch=true

Nothing is open if the schedule came from the search. A grid with no dots has no loads to multicast, so its cluster
is one CTA with all the blocks' warps. It also finds the dots that the option `lookahead` is for.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import Plan
from tilec.backends.cutedsl.plan.lookahead import lookahead_obstacle, stateless_dots
from tilec.errors import ScheduleError
from tilec.ir import Value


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
    ahead = stateless_dots(plan.compute.body) if options.lookahead else frozenset()
    if options.lookahead and (obstacle := _obstacle(plan, ahead)):
        raise ScheduleError(f"nothing can look ahead: {obstacle}", location, "use lookahead=false")
    if not has_dots and isinstance(options.cluster, int):
        spread = replace(plan.compute, warps=warps * options.cluster)
        plan = replace(plan, roles=(spread,), spread=options.cluster)
    persistent = bool(options.persistent or options.pingpong)
    completed = replace(
        options,
        warps=warps,
        cluster=options.cluster or 1,
        blocks=options.blocks or (1 if has_dots or persistent else None),  # None leaves the registers to ptxas
        persistent=persistent,
        overlap_launch=options.overlap_launch is not False,
    )
    return replace(plan, options=completed, ahead=ahead)


def _obstacle(plan: Plan, ahead: frozenset[Value]) -> str | None:
    if not ahead:
        return "no loop has both a dot that needs what it carries and one that needs only what it loads"
    if plan.options.pingpong:
        return "that does not go with ping-pong"
    return lookahead_obstacle(plan.dots, plan.architecture)
