"""Lays out shared memory, and gives each pipeline its stages.

    | staging | scratch, for each copy of the compute role | a: 4 stages | b: 4 stages | mbarriers |

Pipelines get their least number of stages, and then more while they fit. Scratch buffers share memory only if they
must, because that costs barriers.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilec.backends.cutedsl.plan import Buffer, Pipeline, Plan, SharedLayout, shared_buffers_of
from tilec.backends.cutedsl.plan.pipelines import MOST_STAGES
from tilec.backends.cutedsl.plan.structure import shared_budget
from tilec.errors import ScheduleError
from tilec.ir import Block, For
from tilec.ir.walk import blocks

LARGEST_ALIGNMENT = 1024
MBARRIER_BYTES = 8

Lifetimes = Mapping[Buffer, tuple[int, int]]


def allocate_shared(plan: Plan) -> Plan:
    shared = lay_out_shared(plan)
    if plan.spread > 1 and plan.options.blocks:  # Only a lack of memory keeps further blocks off a multiprocessor.
        one_more = shared_budget(plan.architecture, plan.variant, plan.options.blocks + 1)
        shared = replace(shared, bytes=max(shared.bytes, one_more + LARGEST_ALIGNMENT))
    return replace(plan, shared=shared, options=replace(plan.options, stages=shared.mainloop_stages))


def lay_out_shared(plan: Plan) -> SharedLayout:
    options, budget = plan.options, plan.shared_budget
    buffers = list(dict.fromkeys(buffer for op in plan.ops for buffer in shared_buffers_of(op)))
    stages = {each: (options.stages or 2) if each.mainloop else each.least_stages for each in plan.pipelines}
    lifetimes: list[Lifetimes] = [{buffer: (0, 1) for buffer in buffers if not buffer.pipeline}]

    def laid_out(stages: dict[Pipeline, int]) -> SharedLayout:
        return _lay_out(buffers, stages, lifetimes, copies=2 if options.pingpong else 1)

    if plan.ahead:  # Its loads are held for a stage longer, so it has more use for the memory.
        lifetimes = [_alternating(_lifetimes(role.body)) for role in plan.computing]
    if laid_out(stages).bytes > budget:
        lifetimes = [_lifetimes(role.body) for role in plan.computing]
    if (needed := laid_out(stages).bytes) > budget:
        message = f"the schedule needs {needed} bytes of shared memory and a block has {budget}"
        hint = "use smaller tiles, or fewer stages or resident blocks"
        raise ScheduleError(f"{message} ({_largest(buffers, stages)})", plan.grid.location, hint)

    # Shallow pipelines grow first. At equal depth the main loop's grow together, and then the others one by one.
    for depth in range(2, min(options.stages or MOST_STAGES, MOST_STAGES) + 1):
        growing = [each for each in plan.pipelines if stages[each] < depth <= each.most_stages]
        for together in (
            [each for each in growing if each.mainloop],
            *([each] for each in growing if not each.mainloop),
        ):
            grown = stages | {each: stages[each] + 1 for each in together}
            if together and laid_out(grown).bytes <= budget:
                stages = grown
    return laid_out(stages)


def mainloop_depth(plan: Plan) -> int:
    """The stages that the main loop would get, or -1 if the plan does not fit."""
    try:
        return lay_out_shared(plan).mainloop_stages
    except ScheduleError:
        return -1


def _largest(buffers: list[Buffer], stages: Mapping[Pipeline, int]) -> str:
    counts = {buffer: stages[buffer.pipeline] if buffer.pipeline else 1 for buffer in buffers}
    largest = sorted(buffers, key=lambda buffer: -buffer.bytes * counts[buffer])[:4]
    return ", ".join(f"{buffer.name or 'a tile'}: {counts[buffer]} x {buffer.bytes}" for buffer in largest)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _lay_out(buffers: list[Buffer], stages: dict[Pipeline, int], by_role: list[Lifetimes], copies: int) -> SharedLayout:
    strides = {buffer: round_up(buffer.bytes, buffer.alignment) for buffer in buffers}
    buffers = sorted(buffers, key=lambda buffer: -buffer.alignment)

    # All stores of a role share the stages of one staging pipeline.
    staged = [buffer for buffer in buffers if buffer.pipeline and buffer.private]
    stage_bytes = round_up(max((buffer.start + buffer.bytes for buffer in staged), default=0), LARGEST_ALIGNMENT)
    strides |= dict.fromkeys(staged, stage_bytes)
    staging_end = max((stage_bytes * stages[buffer.pipeline] for buffer in staged if buffer.pipeline), default=0)
    overlays = any(pipeline.overlays for pipeline in stages)
    end = 0 if overlays else staging_end

    scratch: dict[Buffer, int] = {}
    for lifetimes in by_role:
        scratch |= _place_scratch([each for each in buffers if each in lifetimes and not each.pipeline], lifetimes, end)
        end = max((offset + buffer.bytes for buffer, offset in scratch.items()), default=end)
    staging_start = round_up(end, LARGEST_ALIGNMENT) if overlays else 0
    offsets = {buffer: staging_start + buffer.start for buffer in staged} | scratch
    private_bytes = round_up(end, LARGEST_ALIGNMENT) if copies > 1 else 0
    end += private_bytes * (copies - 1)

    for buffer in buffers:
        if buffer.pipeline and not buffer.private:
            offsets[buffer] = round_up(end, buffer.alignment)
            end = offsets[buffer] + strides[buffer] * stages[buffer.pipeline]
    end = max(end, staging_start + staging_end)
    barriers = {}
    for pipeline in stages:
        if pipeline.has_barriers:
            barriers[pipeline] = round_up(end, MBARRIER_BYTES)
            end = barriers[pipeline] + 2 * MBARRIER_BYTES * stages[pipeline]
    return SharedLayout(stages, offsets, strides, barriers, end, private_bytes)


def _place_scratch(buffers: list[Buffer], lifetimes: Lifetimes, start: int) -> dict[Buffer, int]:
    """Each at the lowest offset where it meets no buffer that is live at the same time."""
    offsets: dict[Buffer, int] = {}
    for buffer in buffers:
        (first, last), offset = lifetimes[buffer], round_up(start, buffer.alignment)
        for other in sorted(offsets, key=offsets.__getitem__):
            live_together = lifetimes[other][0] <= last and first <= lifetimes[other][1]
            if live_together and offsets[other] < offset + buffer.bytes:
                offset = max(offset, round_up(offsets[other] + other.bytes, buffer.alignment))
        offsets[buffer] = offset
    return offsets


def _alternating(lifetimes: Lifetimes) -> Lifetimes:
    """Each buffer lasts until the next is filled, whose barrier then also says that this one has been read."""
    starts = sorted(first for buffer, (first, _) in lifetimes.items() if not buffer.pipeline)
    return {
        buffer: (first, next((start for start in starts if start > last), last))
        for buffer, (first, last) in lifetimes.items()
    }


def _lifetimes(body: Block) -> Lifetimes:
    """The first and last position at which each buffer matters. One that a loop finds filled lasts to its end."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    position = 0

    def visit(block: Block) -> None:
        nonlocal position
        for op in block:
            start = position = position + 1
            for inner in blocks(op):
                visit(inner)
            for buffer in shared_buffers_of(op):
                first, _ = lifetimes.get(buffer, (position, position))
                lifetimes[buffer] = (first, position)
            for buffer, (first, last) in lifetimes.items() if isinstance(op, For) else ():
                if first < start < last:
                    lifetimes[buffer] = (first, position)

    visit(body)
    return lifetimes
