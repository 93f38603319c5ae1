"""In a role that is spread over a cluster, lets what is written once reach the other blocks with no barrier.

    store_shared a;  sync;  load_shared a       ->      store_shared a;  receive a;  load_shared a

The cluster's barrier has a fence, which waits for every earlier store to global memory. So such a buffer gets an
mbarrier of its own in each block, its mailbox, which counts the bytes that `st.async` brings. That moves whole words.
Whatever does not need the buffer goes before the wait. Any other buffer is a loss, with its reason.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.passes.allocate_shared import MBARRIER_BYTES, round_up
from tilec.backends.cutedsl.plan import AcrossWarps, Buffer, Plan, Receive, StoreGlobal, StoreShared
from tilec.backends.summary import Loss
from tilec.ir import Arrange, Const, For, Map, Op
from tilec.ir.walk import results, uses, walk
from tilec.variant import WORD

CLUSTER_BARRIER = "the blocks that share an iteration wait at the cluster's barrier"


def mailboxes(plan: Plan) -> Plan:
    if plan.spread == 1:
        return plan
    body, memory = plan.compute.body, plan.memory
    sent: dict[Buffer, int] = {}  # where each one's mailbox lies
    end = memory.bytes
    for op in walk(body):
        if isinstance(op, (StoreShared, AcrossWarps)):
            (buffer,), place = op.writes, round_up(end, MBARRIER_BYTES)
            if obstacle := _obstacle(op, plan, place):
                plan = plan.with_losses(Loss(op.location.line, f"{CLUSTER_BARRIER}: {obstacle}"))
            else:
                sent[buffer], end = place, place + MBARRIER_BYTES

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
    return replace(plan.with_compute(tuple(ops)), shared=replace(memory, mailboxes=sent, bytes=end))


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


def _obstacle(op: StoreShared | AcrossWarps, plan: Plan, place: int) -> str | None:
    """Why what `op` stores can have no mailbox at `place`."""
    (buffer,), memory = op.writes, plan.memory
    if op not in plan.compute.body:
        repeats = any(isinstance(outer, For) and op in walk(outer.body) for outer in plan.ops)
        return f"they exchange a tile in a {'loop' if repeats else 'branch'}"
    if isinstance(op, StoreShared) and op.transfer.vector * buffer.element_bytes < WORD:
        return f"they exchange a large tile of {buffer.dtype}, in pieces of under {WORD} bytes"
    is_reused = any(memory.overlap(buffer, other) for other in memory.offsets if other is not buffer)
    if is_reused or place + MBARRIER_BYTES > plan.shared_budget:
        return "shared memory cannot hold all the tiles that they exchange"
    return None
