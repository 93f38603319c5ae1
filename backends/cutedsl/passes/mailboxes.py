"""In a role that is spread over a cluster, lets what is written once reach the other blocks with no barrier.

    store_shared a;  sync;  load_shared a       ->      store_shared a;  receive a;  load_shared a

The cluster's barrier has a fence, which waits for every earlier store to global memory. So such a buffer gets an
mbarrier of its own in each block, its mailbox, which counts the bytes that `st.async` brings. That moves whole words.
Whatever does not need the buffer goes before the wait.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.passes.allocate_shared import MBARRIER_BYTES, round_up
from tilec.backends.cutedsl.plan import AcrossWarps, Buffer, Plan, Receive, SharedLayout, StoreGlobal, StoreShared
from tilec.ir import Arrange, Const, Map, Op
from tilec.ir.walk import results, uses, walk
from tilec.variant import WORD


def mailboxes(plan: Plan) -> Plan:
    if plan.spread == 1:
        return plan
    body, memory = plan.compute.body, plan.memory
    sent = [buffer for op in body if (buffer := _written_in_words(op)) and _lies_alone(buffer, memory)]
    start = round_up(memory.bytes, MBARRIER_BYTES)
    end = start + MBARRIER_BYTES * len(sent)
    if not sent or end > plan.shared_budget:
        return plan

    ops: list[Op] = []
    coming: list[Buffer] = []
    left = list(body)
    while left:
        read = {place for each in walk(left[:1]) for place in each.reads}
        if due := [buffer for buffer in coming if buffer in read]:
            early = _ready(left)
            ops += [*early, *(Receive(buffer, location=left[0].location) for buffer in due)]
            left, coming = [op for op in left if op not in early], [each for each in coming if each not in due]
        ops.append(op := left.pop(0))
        if isinstance(op, StoreShared) and op.view.buffer in sent:
            coming.append(op.view.buffer)
    ops += map(Receive, coming)  # A block may not exit while anything is on its way to it.
    places = dict(zip(sent, range(start, end, MBARRIER_BYTES), strict=True))
    return replace(plan.with_compute(tuple(ops)), shared=replace(memory, mailboxes=places, bytes=end))


def _ready(ops: list[Op]) -> list[Op]:
    """The arithmetic and the stores to global memory that may go before all of these operations."""
    ready: list[Op] = []
    late: set[object] = set()  # the others' results, and the memory that they touch
    for op in ops:
        if isinstance(op, (StoreGlobal, Const, Map, Arrange)) and late.isdisjoint((*uses(op), *op.writes)):
            ready.append(op)
        elif any(each.ordered for each in walk([op])):
            break
        else:
            late |= {*results(op), *(place for each in walk([op]) for place in (*each.reads, *each.writes))}
    return ready


def _written_in_words(op: Op) -> Buffer | None:
    if isinstance(op, StoreShared) and op.transfer.vector * op.value.dtype.itemsize >= WORD:
        return op.view.buffer
    return op.scratch if isinstance(op, AcrossWarps) and op.scratch.dtype.itemsize >= WORD else None


def _lies_alone(buffer: Buffer, memory: SharedLayout) -> bool:
    return not any(memory.overlap(buffer, other) for other in memory.offsets if other is not buffer)
