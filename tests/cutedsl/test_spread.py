"""A grid with no dots may spread each iteration over the blocks of a cluster."""

import pytest

from tests.cutedsl.compiled import scheduled
from tests.simulator.plans import ON_BOTH, planned
from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator import faults

NORM, STEP = ("examples/rms_norm.tile", "rms_norm"), "kernels/mixer_decode.tile"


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
@pytest.mark.parametrize(("name", "example"), [("mamba2_step", 0), ("mamba2_step", 2), ("delta_step", 0)])
@pytest.mark.parametrize("schedule", ["warps=2 cluster=4", "warps=8 cluster=8 blocks=1"])
def test_slices_and_joins_span_the_blocks_with_no_barrier(name, example, schedule, on_gpu):
    plan = planned(name, schedule, file=STEP, example=example, Tokens=2)
    assert plan.ops(p.Receive) and not plan.ops(p.Sync)
    plan.check(on_gpu=on_gpu)


def test_a_read_before_its_mailbox_is_full_is_found():
    plan = planned("delta_step", "warps=2 cluster=4", file=STEP, Tokens=2)
    assert plan.without("compute", p.Receive).fault().kind == faults.NO_SYNC
    assert plan.without("compute", p.StoreShared).fault().kind == faults.DEADLOCK


def test_blocks_that_are_to_be_alone_leave_no_memory_for_another():
    plans = (planned(NORM[1], f"cluster=4 {each}", file=NORM[0]).plans[0] for each in ("blocks=1", ""))
    assert [2 * plan.memory.bytes > plan.variant.target.shared_bytes for plan in plans] == [True, False]


EXCHANGES = """\
import tilec as tc

M, N = tc.dims("M N")


@tc.kernel
@tc.example(M=3, N=1024, dtype=tc.DTYPE)
def exchange(x: tc.Tensor[M, N]):
    out = tc.empty([M, N], x.dtype)
    for i in tc.grid(M):
        xs = x[i, :]
        out[i, :] = VALUE
    return out
"""


@ON_BOTH
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("f32", "tc.cumsum(xs, axis=0) - tc.max(xs, axis=0)"),
        ("f32", "xs - tc.argmax(xs, axis=0)"),
        ("f32", "tc.cat([xs[24:], xs[:24]])"),
        ("f32", "(xs.reshape([8, 128]) - tc.sum(xs.reshape([8, 128]), axis=0)).reshape([-1])"),
        ("bf16", "tc.cat([xs[24:], xs[:24]])"),
        ("bf16", "xs - tc.sum(xs, axis=0) if i > 0 else xs * 1.0"),
    ],
)
def test_any_exchange_spans_the_blocks(dtype, value, on_gpu, tmp_path):
    (tmp_path / "exchange.tile").write_text(EXCHANGES.replace("DTYPE", dtype).replace("VALUE", value))
    plan = planned("exchange", "warps=2 cluster=4", file=tmp_path / "exchange.tile")
    assert plan.plans[0].memory.mailboxes
    plan.check(on_gpu=on_gpu)
