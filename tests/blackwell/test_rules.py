"""Each rule of tensor memory, commits, pairs and work stealing is one that the simulator can fail."""

from dataclasses import replace

import pytest

from tests.simulator.plans import planned, source_of
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.blackwell import plan as b
from tilec.backends.cutedsl.layout import MmaShape
from tilec.backends.simulator import faults
from tilec.ir import Const, For, If, Map

SEEDS = pytest.mark.parametrize("seed", range(2))


def product(cluster=2):
    return planned("product", f"m=128 n=64 k=64 warps=4 stages=2 split=1 persistent=true cluster={cluster}", "sm_100a")


def paired():
    plans = planned("product", "m=128 n=128 k=64 warps=4 stages=2 split=1 persistent=true cluster=2", "sm_100a", M=1032)
    assert all(op.paired for op in plans.ops(b.TensorMma))
    return plans


def chained(warps=4):
    return planned("chained", f"m=128 n=64 warps={warps} stages=2 cluster=1", "sm_100a")


def on(name):
    return lambda op: op.ring.name == name


def test_the_undamaged_plans_pass():
    for each in (product(1), product(), paired(), chained(), chained(8)):
        each.check()


@SEEDS
def test_sums_are_loaded_only_after_a_commit(seed):
    early = product(1).changed("mma", b.Commit, lambda op: [p.Arrive(op.ring, op.side, op.slot)], on("acc"))
    assert early.fault(seed).kind == faults.EARLY_READ


@SEEDS
def test_operands_are_released_only_by_a_commit(seed):
    early = product(1).changed("mma", b.Commit, lambda op: [p.Arrive(op.ring, op.side, op.slot)], on("a_b"))
    fault = early.fault(seed)
    assert (fault.kind, source_of(fault)) == (faults.OVERWRITE, "acc += a[m, k] @ b[k, n]")


def test_sums_are_not_overwritten_before_the_epilogue_has_them():
    assert product(1).without("mma", p.Wait, on("acc")).fault().kind in (faults.OVERWRITE, faults.BARRIER)


@pytest.mark.parametrize(("role", "side"), [("compute", "before"), ("compute", "after"), ("mma", "after")])
@pytest.mark.parametrize("make", [paired, chained])
def test_a_barrier_orders_tensor_memory_only_between_fences(make, role, side):
    plans = make()
    first = plans.ops(b.TensorFence, role)[: 2 if role == "compute" else 1]  # those of the allocation
    damaged = plans.without(role, b.TensorFence, lambda op: op.side == side and op not in first)
    assert damaged.fault().kind == faults.NO_FENCE


def test_all_warps_have_stored_before_one_starts_the_dot():
    assert chained().without("compute", p.Sync).fault().kind == faults.NO_SYNC


def test_the_first_turn_does_not_add_to_stale_sums():
    assert product(1).setting("mma", b.TensorMma, adds=True).fault().kind == faults.EARLY_READ


def test_a_warp_reaches_only_its_own_lanes():
    def as_on_hopper(op):
        return [replace(op, result=replace(op.result, layout=MmaShape(128, 64, 1, 1).accumulator()))]

    assert "lanes" in product(1).changed("compute", b.LoadTensor, as_on_hopper).fault().message


@pytest.mark.parametrize(
    ("columns", "kind"),
    [(96, faults.ILLEGAL), (1024, faults.ILLEGAL), (16, faults.ILLEGAL), (32, faults.OUT_OF_BOUNDS)],
)
def test_an_allocation_is_a_sufficient_power_of_two(columns, kind):
    assert product(1).setting("compute", b.AllocateColumns, columns=columns).fault().kind == kind


def test_a_block_allocates_once():
    assert "right to allocate" in product(1).changed("compute", b.AllocateColumns, lambda op: [op, op]).fault().message


def test_the_address_is_read_after_the_allocation():
    assert product(1).without("mma", p.Wait, on("columns")).fault().kind == faults.EARLY_READ


def test_columns_are_freed():
    assert product(1).without("compute", b.FreeColumns).fault().kind == faults.UNFINISHED


@SEEDS
def test_a_pair_frees_only_when_both_have_finished(seed):
    fault = paired().without("compute", p.Wait, lambda op: on("columns")(op) and op.side == "empty").fault(seed)
    assert fault.kind == faults.OVERWRITE and "freed" in fault.message


def test_only_the_even_block_starts_a_pair_of_dots():
    odd = paired().changed("mma", Map, lambda op: [replace(op, function="ne")], lambda op: op.result.name == "leads")
    assert "even block" in odd.without("mma", p.Wait, on("a_b")).fault().message


def test_the_even_block_expects_the_bytes_of_both():
    halved = paired().changed("loader", p.Arrive, lambda op: [replace(op, bytes=op.bytes // 2)])
    assert halved.fault().kind in (faults.EARLY_READ, faults.BARRIER, faults.DEADLOCK)


def test_a_pair_commits_to_both_blocks():
    assert paired().setting("mma", b.Commit, reach="block").fault().kind == faults.DEADLOCK


def test_both_epilogues_release_to_the_even_block():
    own = paired().changed("compute", b.ArriveAtLeader, lambda op: [p.Arrive(op.ring, "empty", op.slot)], on("acc"))
    assert own.fault().kind in (faults.DEADLOCK, faults.BARRIER)


def test_a_launch_has_one_kind_of_instruction():
    assert "mixes" in paired().setting("mma", b.Commit, paired=False).fault().message


def test_a_block_outlives_the_commits_that_arrive_in_it():
    fault = product().without("loader", For, lambda op: op.range.index.name == "turn").fault()
    assert fault.kind == faults.UNFINISHED and "commit" in fault.message


@pytest.mark.parametrize(("role", "ring"), [("mma", "acc"), ("scheduler", "work")])
def test_a_block_outlives_the_releases_of_the_others(role, ring):
    fault = paired().without(role, For, lambda op: op.range.index.name == "turn").fault()
    assert fault.kind == faults.UNFINISHED and "another block" in fault.message and ring in fault.message


def test_an_answer_is_fenced_before_the_next_overwrites_it():
    assert product(1).without("loader", p.Fence).fault().kind == faults.NO_FENCE


def test_work_is_not_asked_for_after_a_refusal():
    def again(op):
        return [op, *op.body[:3]]

    assert "refusal" in product(1).changed("scheduler", b.WorkLoop, again).fault().message


def test_a_cluster_has_one_scheduler():
    def always(op):
        return [Const(op.condition, True), op]

    assert product().changed("scheduler", If, always).fault().kind == faults.BARRIER
