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
        BODY
    return out
"""


def exchange(folder, lines, dtype="f32", **sizes):
    (folder / "exchange.tile").write_text(EXCHANGES.replace("DTYPE", dtype).replace("BODY", "\n        ".join(lines)))
    return planned("exchange", "warps=2 cluster=4", file=folder / "exchange.tile", **sizes)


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
    plan = exchange(tmp_path, [f"out[i, :] = {value}"], dtype)
    assert plan.plans[0].memory.mailboxes
    plan.check(on_gpu=on_gpu)


ROTATION = "tc.cat([ys[3:], ys[:3]])"


@ON_BOTH
@pytest.mark.parametrize(
    "narrow", ["xs.to(tc.bf16)", "xs.to(tc.f16)", "xs.to(tc.e4m3)", "(xs * 9).to(tc.i8)", "xs > 0"]
)
def test_elements_narrower_than_a_word_need_no_barrier(narrow, on_gpu, tmp_path):
    plan = exchange(tmp_path, [f"ys = {narrow}", f"out[i, :] = {ROTATION}.to(tc.f32)"], N=256)
    (launch,) = plan.plans
    assert any(buffer.widened for buffer in launch.memory.mailboxes)
    assert not plan.ops(p.Sync) and not launch.losses
    plan.check(on_gpu=on_gpu)


@ON_BOTH
@pytest.mark.parametrize(
    ("length", "lines", "at", "reason"),
    [
        (1024, ["if i > 0:", "    xs -= tc.max(xs, axis=0)", "out[i, :] = xs"], 1, "a tile in a branch"),
        (1024, ["for j in range(i):", "    xs -= tc.max(xs, axis=0)", "out[i, :] = xs"], 1, "a tile in a loop"),
        (1024, ["out[i, :] = xs", "out[i, 0] = out[i, 700]"], 1, "may have stored these elements of `out`"),
        (8192, ["ys = xs > 0", f"out[i, :] = {ROTATION}.to(tc.f32)"], 0, "a large tile of bool"),
        (32768, ["ys = xs", f"ys = {ROTATION}", f"out[i, :] = {ROTATION}"], 1, "shared memory cannot hold"),
    ],
)
def test_a_wait_at_the_clusters_barrier_is_a_loss(length, lines, at, reason, on_gpu, tmp_path):
    plan, line = exchange(tmp_path, lines, N=length), EXCHANGES.splitlines().index("        BODY") + 1 + at
    (text,) = {loss.text for loss in plan.plans[0].losses if loss.line == line}
    assert "the cluster's barrier" in text and reason in text
    plan.check(on_gpu=on_gpu)


@ON_BOTH
def test_a_loop_stays_after_the_wait_for_what_it_reads(on_gpu, tmp_path):
    lines = ["ys = xs", f"ys = {ROTATION}", "for j in range(i):", "    xs = xs * 0.5 + ys", "out[i, :] = xs"]
    plan = exchange(tmp_path, lines)
    assert plan.ops(p.Receive)
    plan.check(on_gpu=on_gpu)
