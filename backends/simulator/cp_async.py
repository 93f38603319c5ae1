"""`cp.async`, whose copies land some time before the arrival that follows them."""

from __future__ import annotations

from functools import cache

import torch

from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator.faults import ILLEGAL, require
from tilec.backends.simulator.onchip import POISON
from tilec.backends.simulator.ordering import Barrier, Clock
from tilec.backends.simulator.warp_group import Pause, Steps, WarpGroup, executes
from tilec.variant import ALIGNMENT, WORD


@executes(p.CopyAsync)
def _copy_async(group: WarpGroup, op: p.CopyAsync) -> None:
    memory = group.cluster.memory
    region = memory.region(op.access, group.values, op.layout.extents)
    touch = group.touch(op, writes=True)
    if region:
        alignment = ALIGNMENT if op.aligned else WORD
        aligned = memory.row_alignment(region, op.access, op.view.dims.index(1)) % alignment == 0
        require(aligned, ILLEGAL, f"a row of {region.tensor.name} does not start at a multiple of {alignment} bytes")
        reading = group.touch_tensor(op, region, group.clock, None, asynchronous=True)
        reading.done = touch.done  # the tensor is read until the bytes have landed
    tile = group.view(touch, op.view)
    group.unfenced.remove(touch)  # a fence of this thread's would come before the bytes
    touch.done.clear()
    touch.copied = True
    tile.permute(op.view.dims).view(torch.uint8).fill_(POISON)
    group.copies.append((touch, cache(lambda: memory.read(region, tile))))  # it lands once


def arrive_when_copied(group: WarpGroup, op: p.ProducerCommit, barrier: Barrier) -> None:
    """`cp.async.mbarrier.arrive.noinc`, by every thread. It follows all their copies, another pipeline's too."""
    copies, clock = group.copies, Clock(group.clock)
    group.copies = [
        (touch, copy) for touch, copy in copies if touch.buffer and touch.buffer.pipeline is not op.pipeline
    ]

    def land() -> Steps:
        yield Pause()
        for touch, copy in copies:
            copy()
            touch.done.append(barrier.ending)
        barrier.arrive(group.threads, clock, barrier.ending)

    group.start(op, land())
