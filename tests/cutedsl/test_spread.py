"""A grid with no dots may spread each iteration over the blocks of a cluster."""

import pytest

from tests.cutedsl.compiled import scheduled
from tests.simulator.plans import ON_BOTH, planned
from tilec.backends.cutedsl import plan as p

NORM, STEP = ("examples/rms_norm.tile", "rms_norm"), ("kernels/mixer_decode.tile", "delta_step")


@pytest.mark.parametrize(("rows", "width", "blocks"), [(8, 65536, 8), (32, 32768, 4), (8, 4096, 1), (512, 32768, 1)])
def test_a_few_long_rows_are_spread_by_default(rows, width, blocks):
    assert scheduled(*NORM, Rows=rows, Width=width)[1].grid(0).cluster_size == blocks


def test_pinning_one_block_keeps_all_the_warps():
    assert scheduled(*NORM, pinned="cluster=1", Rows=8, Width=32768)[1].grid(0).warps == 32


@ON_BOTH
@pytest.mark.parametrize("schedule", ["warps=4 cluster=8", "warps=1 cluster=2 persistent=true blocks=1"])
def test_a_sum_spans_the_blocks(schedule, on_gpu):
    plan = planned(NORM[1], schedule, file=NORM[0], Rows=9, Width=5000)
    (launch,) = plan.plans
    assert launch.compute.warps == launch.warps * launch.spread > launch.warps and plan.ops(p.ReduceAcrossWarps)
    plan.check(on_gpu=on_gpu)


@ON_BOTH
def test_slices_and_joins_span_the_blocks(on_gpu):
    plan = planned(STEP[1], "warps=2 cluster=4", file=STEP[0], Tokens=2)
    assert plan.ops(p.StoreShared) and plan.plans[0].spread == 4
    plan.check(on_gpu=on_gpu)
