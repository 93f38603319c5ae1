"""Each rule of TMEM, commits, pairs and cluster launch control is one that the simulator can fail."""

from dataclasses import replace

import pytest

from tests.simulator.plans import planned, source_of
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.mma import TiledMma
from tilec.backends.cutedsl.targets.sm90 import WGMMA
from tilec.backends.simulator import faults
from tilec.ir import Const, If

SEEDS = pytest.mark.parametrize("seed", range(2))


def product(cluster=2):
    return planned("product", f"m=128 n=64 k=64 warps=4 stages=2 split=1 persistent=true cluster={cluster}", "sm_100a")


def paired():
    plans = planned("product", "m=128 n=128 k=64 warps=4 stages=2 split=1 persistent=true cluster=2", "sm_100a", M=1032)
    assert all(op.paired for op in plans.ops(p.Umma))
    return plans


def chained(warps=4):
    return planned("chained", f"m=128 n=64 warps={warps} stages=2 cluster=1", "sm_100a")


def on(name):
    return lambda op: op.pipeline.name == name


def test_the_undamaged_plans_pass():
    for each in (product(1), product(), paired(), chained(), chained(8)):
        each.check()


@SEEDS
def test_accumulators_are_loaded_only_after_a_commit(seed):
    early = product(1).changed("mma", p.UmmaCommit, lambda op: [p.ProducerCommit(op.pipeline, op.stage)], on("acc"))
    assert early.fault(seed).kind == faults.EARLY_READ


@SEEDS
def test_operands_are_released_only_by_a_commit(seed):
    early = product(1).changed("mma", p.UmmaCommit, lambda op: [p.ConsumerRelease(op.pipeline, op.stage)], on("a_b"))
    fault = early.fault(seed)
    assert (fault.kind, source_of(fault)) == (faults.OVERWRITE, "acc += a[m, k] @ b[k, n]")


def test_accumulators_are_not_overwritten_before_the_epilogue_has_them():
    assert product(1).without("mma", p.ProducerAcquire, on("acc")).fault().kind in (faults.OVERWRITE, faults.BARRIER)


@pytest.mark.parametrize(("role", "side"), [("compute", "before"), ("compute", "after"), ("mma", "after")])
@pytest.mark.parametrize("make", [paired, chained])
def test_a_barrier_orders_tmem_only_between_fences(make, role, side):
    plans = make()
    first = plans.ops(p.TmemFence, role)[: 2 if role == "compute" else 1]  # those of the allocation
    damaged = plans.without(role, p.TmemFence, lambda op: op.side == side and op not in first)
    assert damaged.fault().kind == faults.NO_FENCE


def test_all_warps_have_stored_before_one_starts_the_dot():
    assert chained().without("compute", p.Sync).fault().kind == faults.NO_SYNC


def test_the_first_iteration_does_not_add_to_stale_accumulators():
    assert product(1).setting("mma", p.Umma, accumulates=True).fault().kind == faults.EARLY_READ


def test_a_warp_reaches_only_its_own_lanes():
    def as_on_hopper(op):
        return [replace(op, result=replace(op.result, layout=TiledMma.divide(WGMMA, 128, 64, 1).accumulator()))]

    assert "lanes" in product(1).changed("compute", p.LoadTmem, as_on_hopper).fault().message


@pytest.mark.parametrize(
    ("columns", "kind"),
    [(96, faults.ILLEGAL), (1024, faults.ILLEGAL), (16, faults.ILLEGAL), (32, faults.OUT_OF_BOUNDS)],
)
def test_an_allocation_is_a_sufficient_power_of_two(columns, kind):
    assert product(1).setting("compute", p.AllocateTmem, columns=columns).fault().kind == kind


def test_a_block_allocates_once():
    assert "right to allocate" in product(1).changed("compute", p.AllocateTmem, lambda op: [op, op]).fault().message


def test_the_address_is_read_after_the_allocation():
    assert product(1).without("mma", p.ConsumerWait, on("tmem_address")).fault().kind == faults.EARLY_READ


def test_columns_are_freed():
    assert product(1).without("compute", p.FreeTmem).fault().kind == faults.UNFINISHED


@SEEDS
def test_a_pair_frees_only_when_both_have_finished(seed):
    fault = paired().without("compute", p.ProducerAcquire, on("tmem_address")).fault(seed)
    assert fault.kind == faults.OVERWRITE and "freed" in fault.message


def test_only_the_even_block_starts_a_pair_of_dots():
    odd = paired().changed("mma", If, lambda op: [replace(op, then=(), otherwise=op.then)])
    assert "even block" in odd.without("mma", p.ConsumerWait, on("a_b")).fault().message


def test_the_even_block_expects_the_bytes_of_both():
    halved = paired().changed("loader", p.ProducerAcquire, lambda op: [replace(op, bytes=op.bytes // 2)])
    assert halved.fault().kind in (faults.EARLY_READ, faults.BARRIER, faults.DEADLOCK)


def test_a_launch_has_one_kind_of_instruction():
    assert "mixes" in paired().with_pipeline("acc", paired=False).fault().message


def test_a_block_outlives_the_commits_that_arrive_in_it():
    fault = product().without("loader", p.ProducerTail).fault()
    assert fault.kind == faults.UNFINISHED and "commit" in fault.message


@pytest.mark.parametrize(("role", "pipeline"), [("mma", "acc"), ("scheduler", "work")])
def test_a_block_outlives_the_releases_of_the_others(role, pipeline):
    fault = paired().without(role, p.ProducerTail).fault()
    assert fault.kind == faults.UNFINISHED and "another block" in fault.message and pipeline in fault.message


def test_a_response_is_fenced_before_the_next_overwrites_it():
    assert product(1).without("loader", p.ProxyFence).fault().kind == faults.NO_FENCE


def test_work_is_not_asked_for_after_a_refusal():
    def again(op):
        return [op, *op.body[:3]]

    assert "refusal" in product(1).changed("scheduler", p.WorkLoop, again).fault().message


def test_a_cluster_has_one_scheduler():
    def always(op):
        return [Const(op.condition, True), op]

    assert product().changed("scheduler", If, always).fault().kind == faults.BARRIER
