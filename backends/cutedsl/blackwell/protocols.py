"""Finds which of CuTe DSL's pipelines each ring is, from who fills it and who releases it.

    loader:  wait empty; expect bytes; read          PipelineTmaUmma:  producer_acquire; read
    mma:     wait full; dot; commit empty                              consumer_wait; dot; consumer_release

It does not look at a ring's own counts. The pipeline works out its own, and tracing asserts that they agree.
The ring that hands over the block's columns is no pipeline, as each block of a cluster waits on both its sides.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilec.backends.cutedsl.blackwell import plan as b
from tilec.backends.cutedsl.blackwell.rewriting import rings_in
from tilec.backends.cutedsl.plan import Arrive, BulkRead, Plan, Ring, Role
from tilec.ir import Op, Value
from tilec.ir.walk import walk

Kind = Literal["TmaUmma", "TmaAsync", "TmaMultiConsumersAsync", "UmmaAsync", "ClcFetchAsync", "Async"]


@dataclass(frozen=True)
class Protocol:
    """`cutlass.pipeline.Pipeline<kind>`. In each block, `warps` warps release a slot by arriving."""

    kind: Kind
    warps: int
    cluster: int = 1  # 1 if the ring stays inside its block
    paired: bool = False
    multicast: bool = False
    bytes: int = 0  # that fill a slot, in the first loop that loads it


def protocols_of(plan: Plan) -> dict[Ring, Protocol]:
    """Empty for a launch that has nothing of Blackwell's."""
    ops = plan.ops
    if not any(isinstance(op, (b.AllocateColumns, b.StealWork)) for op in ops):
        return {}
    columns = rings_in(op for op in ops if isinstance(op, b.AllocateColumns))
    found = {ring: _protocol(ring, plan, ops) for ring in plan.memory.barriers if ring not in columns}
    return {ring: protocol for ring, protocol in found.items() if protocol}


def bytes_read(ops: list[Op], slot: Value) -> int:
    """What one turn's reads count on a slot's barrier. A pair's even block counts for both."""
    reads = [op for op in ops if isinstance(op, BulkRead) and op.slot is slot]
    return sum(op.buffer.bytes_moved(op.skipped) * (1 + isinstance(op, b.PairRead)) for op in reads)


def _protocol(ring: Ring, plan: Plan, ops: list[Op]) -> Protocol | None:
    def arrives(role: Role, side: str) -> bool:
        arrivals = (op for op in walk(role.body) if isinstance(op, (Arrive, b.ArriveAtLeader)) and op.ring is ring)
        return any(getattr(op, "side", "empty") == side for op in arrivals)

    warps = sum(role.warps * role.copies for role in plan.roles if arrives(role, "empty"))
    commits = [op for op in ops if isinstance(op, b.Commit) and op.ring is ring]
    paired = any(op.paired for op in commits)
    if reads := [op for op in ops if isinstance(op, BulkRead) and op.buffer.ring is ring]:
        kind: Kind = "TmaAsync" if not commits else "TmaMultiConsumersAsync" if warps else "TmaUmma"
        multicast = any(op.map.kind == "multicast" for op in reads)
        cluster = plan.cluster if paired or multicast else 1
        return Protocol(kind, warps, cluster, paired, multicast, bytes_read(ops, reads[0].slot))
    if commits:
        return Protocol("UmmaAsync", warps, plan.cluster if paired else 1, paired)
    if ring in rings_in(op for op in ops if isinstance(op, b.StealWork)):
        return Protocol("ClcFetchAsync", warps - 1, plan.cluster)  # less the scheduler, of which a cluster has one
    return Protocol("Async", warps) if any(arrives(role, "full") for role in plan.roles) else None
