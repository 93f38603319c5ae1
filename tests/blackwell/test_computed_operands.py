"""An MMA warp issues the dots on computed operands, and a correction warpgroup rescales their sum in TMEM."""

from dataclasses import replace

import pytest

from tests.simulator.plans import planned
from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator import faults

ARCH, FED = "sm_100a", "tests/blackwell/fed.tile"
DEPTHS = pytest.mark.parametrize("depth", [0, 8, 72, 328], ids=["no iteration", "one", "two", "many"])


def attention(options="m=128 n=128 warps=8"):
    return planned("attention", options, ARCH, "kernels/benchmarks/attention.tile", Batch=1, H=2, G=1, L=392, D=64)


def on(name):
    return lambda op: op.pipeline.name == name


@pytest.mark.parametrize("options", ["m=128 n=128 warps=8", "m=64 n=64 warps=4 persistent=true stages=1"])
def test_attention_has_softmax_correction_and_mma_warps(options):
    plans = attention(options)
    assert plans.roles[:5] == ["compute", "correction", "loader", "mma", "second_mma"]
    assert not plans.ops(p.Umma, "compute") and not plans.plans[0].losses
    # The sum is stored once and loaded only by the epilogue, though the mask has split the loop.
    (total,) = {op.accumulator.buffer for op in plans.ops(p.Umma, "second_mma")}
    assert len(plans.ops(p.Umma, "second_mma")) == 2
    assert sum(op.view.buffer is total for op in plans.ops(p.StoreTmem, "compute")) == 1
    for seed in range(3):
        plans.check(seed)


@DEPTHS
@pytest.mark.parametrize("options", ["m=128 n=64 warps=4 cluster=2", "m=256 n=48 warps=8 persistent=true"])
def test_a_sum_that_is_not_rescaled_needs_no_correction(options, depth):
    plans = planned("scaled_operand", f"k=64 split=1 {options}", ARCH, FED, K=depth)
    assert plans.ops(p.Umma, "mma") and not plans.ops(p.Umma, "compute") and "correction" not in plans.roles
    plans.check(seed=depth)


@pytest.mark.parametrize("depth", [0, 200])
@pytest.mark.parametrize("along", [0, 1, None], ids=["rows", "columns", "scalar"])
def test_a_sum_of_two_dots_is_rescaled_once(along, depth):
    plans = planned("decayed", "m=128 n=64 k=64 warps=4 persistent=true", ARCH, FED, K=depth, along=along)
    assert len(plans.ops(p.Umma, "mma")) == 2 and len(plans.ops(p.ProducerCommit, "correction")) == 1
    plans.check(seed=depth)


def test_the_warp_that_issues_a_dot_clears_its_operand():
    plans = planned("cut_short", "m=128 n=64 warps=4 cluster=1", ARCH, FED)
    assert plans.ops(p.ClearShared, "second_mma") and not plans.ops(p.ClearShared, "compute")
    plans.check()


def test_a_sum_stays_with_the_compute_role_if_tmem_is_short():
    plans = planned("two_sums", "m=128 n=256 ks=64 warps=8 cluster=1", ARCH, FED)
    assert "mma" not in plans.roles
    assert ["TMEM has no room" in loss.text for loss in plans.plans[0].losses].count(True) == 2
    plans.check()


@pytest.mark.parametrize(
    ("role", "kind", "pipeline"),
    [
        ("correction", p.ConsumerWait, "acc_scale"),
        ("correction", p.ProducerAcquire, "acc_corrected"),
        ("second_mma", p.ConsumerWait, "acc_corrected"),
        ("second_mma", p.ConsumerWait, "acc_operand"),
        ("compute", p.ProducerAcquire, "acc_operand"),
        ("compute", p.ProducerAcquire, "acc_scale"),
        ("compute", p.ConsumerWait, "acc"),
        ("compute", p.ProducerTail, "acc_operand"),
        ("correction", p.ProducerTail, "acc_corrected"),
    ],
)
def test_each_wait_is_needed(role, kind, pipeline):
    damaged = attention().without(role, kind, on(pipeline))
    assert damaged.fault() and damaged.source != attention().source


@pytest.mark.parametrize("side", ["before", "after"])
def test_the_correction_is_fenced(side):
    plans = attention()
    of_the_allocation = plans.ops(p.TmemFence, "correction")[0]
    damaged = plans.without("correction", p.TmemFence, lambda op: op.side == side and op is not of_the_allocation)
    assert damaged.fault().kind == faults.NO_FENCE


def test_the_correction_starts_a_warpgroup():
    compute, correction, loader, *others = attention().plans[0].roles
    roles = tuple(replace(role, registers=None) for role in (compute, loader, correction, *others))
    assert "other lanes of TMEM" in str(attention().with_fields(roles=roles).fault())
