"""Each way to damage a plan is reported, whatever the interleaving."""

from dataclasses import replace

import pytest

from tests.simulator.plans import planned, source_of
from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator import faults
from tilec.ir import I32, Const, Map, Value

PLAIN = "m=128 n=128 k=64 warps=4 stages=2 split=1 blocks=1"
DOT = "acc += a[m, k] @ b[k, n]"
SEEDS = pytest.mark.parametrize("seed", range(3))


def product(options="cluster=1 pingpong=false persistent=true", **sizes):
    return planned("product", f"{PLAIN} {options}", **sizes)


def chained():
    return planned("chained", "m=64 n=64 warps=4 stages=2 cluster=1 pingpong=false")


def test_the_undamaged_plans_pass():
    for each in (product(), product("cluster=2 pingpong=true"), chained(), planned("shifted", "warps=4")):
        each.check()


@SEEDS
def test_a_stage_that_is_never_released_deadlocks(seed):
    fault = product().without("compute", p.ConsumerRelease).fault(seed)
    assert (fault.kind, source_of(fault)) == (faults.DEADLOCK, DOT)
    assert "loader of block" in fault.message and '"empty" barrier of a_b[0]' in fault.message


def test_bytes_that_never_come_deadlock():
    fault = product().changed("loader", p.ProducerAcquire, lambda op: [replace(op, bytes=op.bytes + 16)]).fault()
    assert fault.kind == faults.DEADLOCK and "16 bytes to come" in fault.message


@SEEDS
def test_a_dot_that_does_not_wait_reads_before_arrival(seed):
    fault = product().without("compute", p.ConsumerWait).fault(seed)
    assert (fault.kind, source_of(fault)) == (faults.EARLY_READ, DOT)


@SEEDS
def test_a_loader_that_waits_for_the_wrong_phase_is_caught(seed):
    def with_the_phase_before(op):
        flipped = Map(Value(I32), "xor", (op.phase, (one := Const(Value(I32), 1)).result))
        return [one, flipped, replace(op, phase=flipped.result)]

    damaged = product().changed("loader", p.ProducerAcquire, with_the_phase_before)
    assert damaged.fault(seed).kind == faults.DEADLOCK


@SEEDS
def test_a_stage_released_before_its_dot_is_overwritten(seed):
    early = product().without("compute", p.ConsumerRelease)
    early = early.changed("compute", p.ConsumerWait, lambda op: [op, p.ConsumerRelease(op.pipeline, op.stage)])
    assert early.fault(seed).kind == faults.OVERWRITE


@SEEDS
def test_a_stage_released_under_a_running_dot_is_overwritten(seed):
    fault = product().setting("compute", p.MmaWait, lambda op: op.pending == 1, pending=2).fault(seed)
    assert (fault.kind, source_of(fault)) == (faults.OVERWRITE, DOT)
    assert "Mma of line 13" in fault.message


def test_a_result_is_not_read_before_its_wait():
    fault = product().setting("compute", p.MmaWait, ready=()).fault()
    assert (fault.kind, source_of(fault)) == (faults.EARLY_READ, "out[m, n] = acc")


@SEEDS
@pytest.mark.parametrize(("make", "line"), [(product, "out[m, n] = acc"), (chained, "acc = acc * 0.5")])
def test_threads_must_fence_what_an_asynchronous_unit_reads(make, line, seed):
    fault = make().without("compute", p.ProxyFence).fault(seed)
    assert fault.kind == faults.NO_FENCE
    assert source_of(fault).startswith(line) or "LoadShared" in fault.message


def test_a_fence_must_come_before_the_barrier():
    late = product().without("compute", p.ProxyFence).changed("compute", p.Sync, lambda op: [op, p.ProxyFence()])
    assert late.fault().kind == faults.NO_FENCE


def test_threads_must_meet_before_a_dot_reads_what_they_wrote():
    fault = chained().without("compute", p.Sync).fault()
    assert fault.kind == faults.NO_SYNC and source_of(fault).startswith("acc = acc * 0.5")


def test_threads_must_meet_before_one_loads_what_another_stored():
    fault = planned("shifted", "warps=4").without("compute", p.Sync).fault()
    assert (fault.kind, source_of(fault)) == (faults.NO_SYNC, "out[row, d] = x[row, d + 1]")


def test_staging_is_not_reused_while_tma_reads_it():
    fault = product().without("compute", p.TmaStoreWait).fault()
    assert fault.kind == faults.OVERWRITE and "TmaStore" in fault.message


def test_a_block_waits_for_its_last_store():
    plans = product()
    last = plans.plans[0].roles[0].body[-1]
    assert plans.without("compute", p.TmaStoreWait, lambda op: op is last).fault().kind == faults.UNFINISHED


def test_live_buffers_may_not_overlap():
    plans = product()
    a, b = dict.fromkeys(op.buffer for op in plans.ops(p.TmaLoad))
    offsets = plans.plans[0].memory.offsets
    assert plans.with_memory(offsets={**offsets, b: offsets[a]}).fault().kind == faults.OVERWRITE


@SEEDS
def test_a_multicast_stage_is_released_in_every_block(seed):
    damaged = product("cluster=2 pingpong=false").with_pipeline("a_b", release_reach="block")
    assert damaged.fault(seed).kind in (faults.BARRIER, faults.OVERWRITE)


def test_a_block_outlives_the_releases_of_its_cluster():
    fault = product("cluster=2 pingpong=false").without("loader", p.ProducerTail).fault()
    assert fault.kind == faults.UNFINISHED and "after that block has gone" in fault.message


@SEEDS
def test_ping_pong_needs_its_order_barrier(seed):
    damaged = product("cluster=1 pingpong=true").without("compute", p.ProducerAcquire)
    assert damaged.fault(seed).kind == faults.BARRIER


def test_an_unguarded_edge_is_out_of_bounds():
    def unguarded(op):
        indices = tuple(replace(each, high=None) if isinstance(each, p.Slice) else each for each in op.access.indices)
        return [replace(op, access=replace(op.access, indices=indices))]

    assert product("cluster=1", N=131).changed("compute", p.StoreGlobal, unguarded).fault().kind == faults.OUT_OF_BOUNDS


def test_a_misaligned_vector_is_illegal():
    assert product("cluster=1", N=131).setting("compute", p.StoreGlobal, vector=2).fault().kind == faults.ILLEGAL


def test_layouts_must_agree():
    damaged = product().changed("compute", p.Mma, lambda op: [replace(op, tiled=replace(op.tiled, swapped=True))])
    assert damaged.fault().kind == faults.ILLEGAL


def test_skipped_rows_are_poisoned():
    plans = product(M=128, N=128)
    half = plans.changed(
        "loader", p.TmaLoad, lambda op: [replace(op, skipped=op.buffer.extents[0] // 2, map=replace(op.map, rows=32))]
    )
    with pytest.raises(AssertionError, match="is nan"):
        half.changed("loader", p.ProducerAcquire, lambda op: [replace(op, bytes=op.bytes // 2)]).check()
