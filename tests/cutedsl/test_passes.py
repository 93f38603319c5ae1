"""What each pass does to a plan. The simulator then checks that the plan still gives the right numbers."""

import pytest

from tests.simulator.plans import ROOT, SAMPLES, planned
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.layout import spread
from tilec.backends.cutedsl.targets.sm90 import WGMMA
from tilec.errors import ScheduleError
from tilec.ir import For, Map, Value
from tilec.ir.walk import walk
from tilec.kernels.benchmarks.orders import reordered

ATTENTION, DECODE = "examples/flash_attention.tile", "kernels/gdn_decode.tile"
SMALL_SCAN = {"file": "kernels/mamba2.tile", "Batch": 1, "L": 200, "H": 2}
PLAIN = "cluster=1 split=1 pingpong=false"
DIVIDE = """\
import tilec as tc


@tc.kernel
@tc.example(d=DIVISOR, dtype=tc.i32)
def divide(out: tc.Tensor[4, 3, 2], d: int):
    tc.require(d > 0)
    for i in tc.grid(4):
        for j, x in enumerate((i, d - 1 + i, 2**30 - 1 - i)):
            out[i, j, 0] = x // d
            out[i, j, 1] = x % d
"""


def test_few_rows_become_the_columns_of_the_instruction():
    plan = planned("product", f"m=16 n=64 k=64 warps=4 {PLAIN}", M=16)
    assert [(op.tiled.swapped, op.tiled.width) for op in plan.ops(p.Mma)] == [(True, 16)]
    plan.check()


def test_a_carried_operand_stays_in_registers():
    plan = planned("mamba2", "t=64 chunk=64 warps=4 blocks=2", **SMALL_SCAN)
    assert plan.roles == ["compute", "loader", "vectors"]
    scratch = {op.view.buffer.name for op in plan.ops(p.StoreShared, "compute") if not op.view.buffer.pipeline}
    assert scratch == {"attention"}


@pytest.mark.parametrize(("persistent", "count"), [("true", 2), ("false", 1)])
def test_a_persistent_grids_resident_blocks_are_launched_as_one(persistent, count):
    plan = planned("mamba2", f"t=64 chunk=64 warps=4 blocks=2 persistent={persistent}", **SMALL_SCAN)
    assert plan.plans[-1].packing.count == count


def test_rows_that_only_pad_a_tile_are_not_loaded():
    plan = planned("product", f"m=40 n=256 k=64 warps=4 {PLAIN}")
    assert {op.buffer.extents[0] - op.skipped for op in plan.ops(p.TmaLoad) if op.map.tensor.name == "a"} == {40}
    plan.check()


def test_consecutive_loops_share_their_stages():
    plan = planned("flash_attention", "m=128 n=128 d=128 warps=8", file=ATTENTION, Batch=1, H=1, G=1, L=300)
    assert [pipeline.name for pipeline in plan.plans[0].memory.barriers] == ["q", "k", "v"]
    assert plan.plans[0].options.stages == 2
    plan.check()


def test_only_the_short_tile_is_masked():
    plan = planned("chained", f"m=64 n=64 warps=4 persistent=false {PLAIN}")
    loops = [op for op in plan.plans[0].roles[0].body if isinstance(op, For)]
    assert [any(isinstance(op, p.MaskTail) for op in walk(loop.body)) for loop in loops] == [False, True]
    plan.check()


@pytest.mark.parametrize(
    ("m", "n", "subtiles"), [(128, 168, {(128, 64), (128, 32), (128, 8)}), (256, 128, {(128, 64)})]
)
def test_a_result_leaves_in_subtiles_that_cost_no_stage(m, n, subtiles):
    plan = planned("product", f"m={m} n={n} k=64 warps=8 {PLAIN}")
    assert {op.buffer.extents for op in plan.ops(p.TmaStore)} == subtiles
    assert plan.plans[0].options.stages >= 4
    plan.check()


def test_only_first_tiles_are_prefetched_and_only_under_an_overlapped_launch():
    def prefetched(schedule):
        block = planned("product", f"m=128 n=128 k=64 blocks=1 {schedule}").plans[0].prologue
        return [op.map.tensor.name for op in walk(block) if isinstance(op, p.TmaPrefetch)]

    assert prefetched(PLAIN) == ["a", "b"]
    assert prefetched(f"{PLAIN} overlap_launch=false") == []


@pytest.mark.parametrize("tokens", [0, 1, 3])
def test_loads_wait_together(tokens):
    plan = planned("gdn_decode", "j=8 warps=1", file=DECODE, Batch=2, T=tokens, H=1)
    waves = [set()]
    for op in plan.plans[0].roles[0].body:
        if isinstance(op, p.SchedulingBarrier):
            waves.append(set())
        elif isinstance(op, p.LoadGlobal):
            waves[-1].add(op.access.tensor.name)
    assert waves == [{"slots", "dt_bias", "A_log", "q", "k", "v", "a", "b"}, {"pool"}, set()]
    plan.check()


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 65535, 2**29 + 1, 2**30 - 1])
def test_a_division_by_an_argument_is_an_exact_multiplication(divisor, tmp_path):
    (file := tmp_path / "divide.tile").write_text(DIVIDE.replace("DIVISOR", str(divisor)))
    plan = planned("divide", "", file=str(file))
    assert [op.remainder for op in plan.ops(p.FastDivide)] == [False, True] * 3
    plan.check()


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        ("m=256 n=256 k=128 stages=4", "bytes of shared memory"),
        ("warps=6", "whole warpgroups"),
        ("cluster=3", "a cluster has 1, 2, 4 or 8 blocks"),
        ("cluster=4x4", "and not 16"),
        ("pingpong=true stages=0", "needs a pipeline"),
    ],
)
def test_a_schedule_that_cannot_be_met_is_refused(schedule, reason):
    with pytest.raises(ScheduleError, match=reason):
        planned("product", schedule)


def test_layouts():
    assert str(p.TiledMma.divide(WGMMA, 128, 168, 2).accumulator()) == "[8l 2r 8w, 2r 4l 21r]"
    assert p.TiledMma.divide(WGMMA, 192, 256, 3, widest=192).width == 128
    assert str(spread((8, 128), 1, 4, 1, (False, True))) == "[2l 4r, 4r 16l 2r]"


def test_an_operand_that_was_also_stored_is_copied(tmp_path):
    """Without the copy, ptxas stores a stale register."""

    def copies(plan):
        return {bool(op.zeros) for op in plan.ops(p.Mma) if isinstance(op.a, Value)}

    update, file = "acc = acc * 0.5", tmp_path / "stored.tile"
    file.write_text(SAMPLES.replace(update, f"out[m, n] = weights\n            {update}"))
    assert copies(planned("chained", "m=64 n=64 warps=4")) == {False}
    assert copies(planned("chained", "m=64 n=64 warps=4", file=str(file))) == {True}


def test_a_padded_tile_is_stored_from_its_registers():
    """Staged, it would take the slow copy that is meant for a tensor's last tile."""
    plan = planned("product", f"m=48 n=48 k=64 warps=4 {PLAIN}")
    assert not plan.ops(p.CopyToGlobal) and "its tile is padded" in plan.plans[0].losses[0].text
    plan.check()


@pytest.mark.parametrize("length", [1000, 1001, 200])
def test_only_the_last_tile_of_a_loop_with_no_dots_is_masked(length):
    plan = planned("log_softmax", "r=2 v=256 w=256 warps=1", file="tests/cutedsl/plain.tile", M=3, N=length)
    full, last, _ = plan.ops(For)
    assert [any(isinstance(op, p.MaskTail) for op in walk(loop.body)) for loop in (full, last)] == [False, True]
    plan.check()


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("rows", [129, 170, 250])
def test_a_short_tile_is_loaded_in_partial_boxes(rows, cluster):
    plan = planned("product", f"m=128 n=128 k=64 warps=4 {PLAIN} cluster={cluster}", M=rows)
    # The rows of `b` are summed, so those beyond it must be zeros.
    assert [op.partial and op.partial.map.tensor.name for op in plan.ops(p.TmaLoad)] == ["a", None, None, None]
    plan.check()


@pytest.mark.parametrize("order", ["last first", "shuffled"])
def test_dots_run_in_one_order_however_they_are_written(order, tmp_path):
    def dots(plan):
        return [op.result.name for op in walk(plan.plans[-1].compute.body) if isinstance(op, p.Mma)][:4]

    (file := tmp_path / "mamba2.tile").write_text(reordered((ROOT / SMALL_SCAN["file"]).read_text(), order))
    plan = planned("mamba2", "t=64 chunk=64 warps=4 blocks=2", **SMALL_SCAN | {"file": str(file)})
    assert dots(plan) == ["CB", "C_state", "state", "out"]
    plan.check()


def test_a_fence_comes_just_before_the_barrier_that_it_is_for():
    plan = planned("mamba2", "t=64 chunk=64 warps=4 blocks=2", **SMALL_SCAN)
    body = list(walk(plan.plans[-1].compute.body))
    after = [following for op, following in zip(body, body[1:]) if isinstance(op, p.ProxyFence)]
    assert after and not any(isinstance(op, (Map, p.MmaWait, p.StoreShared)) for op in after)


@pytest.mark.parametrize("name", ["w4a16", "mxfp4"])
def test_packed_weights_are_released_after_their_dot(name):
    plan = planned(name, "m=16 n=64 k=256 warps=4", file="examples/quantised.tile", N=72, K=640)
    loop = next(op for op in plan.ops(For, "compute") if any(isinstance(each, p.Mma) for each in op.body))
    after_the_dot = loop.body[next(n for n, op in enumerate(loop.body) if isinstance(op, p.MmaWait)) :]
    assert any("w" in op.pipeline.name for op in after_the_dot if isinstance(op, p.ConsumerRelease))
    plan.check()


def test_copies_take_a_ragged_grids_tiles_in_turn():
    """Each copy would otherwise be left with whichever slots have tiles."""
    schedule = "m=64 i=64 k=64 2.warps=4 r=64 n=64 j=64 3.warps=4 3.pingpong=true"
    plan = planned("moe", schedule, file="examples/moe.tile", Tokens=96, E=6, I=64, K=128)
    [loop] = [op for op in walk(plan.plans[-1].compute.body) if isinstance(op, For) and alternates(op)]
    assert loop.range.independent and loop.range.axis
    plan.check()


def alternates(loop):
    return any(isinstance(op, p.Advance) and op.pipeline.name == "rotation" for op in loop.body)


@pytest.mark.parametrize("order", ["as written", "last first", "shuffled"])
def test_the_loader_first_fetches_what_has_furthest_to_go(order, tmp_path):
    (path := tmp_path / "scan.tile").write_text(reordered((ROOT / SMALL_SCAN["file"]).read_text(), order))
    first = planned("mamba2", "t=64 chunk=64 warps=4", **SMALL_SCAN | {"file": path, "span": 128}).plans[0]
    assert [op.map.tensor.name for op in first.ops if isinstance(op, p.TmaLoad)] == ["x", "B"]


TWO_STORES = """\
import tilec as tc

N = tc.dims("N")


@tc.kernel
@tc.example(N=1024, start=8, dtype=tc.f32)
def stores(out: tc.Tensor[4, 2, N], start: int):
    for i in tc.grid(4):
        for step in range(STEPS):
            first = start * i + 256 * step
            out[i, 0, first : first + 256] = tc.arange(256) + step
            out[i, ROW, first + SHIFT : first + SHIFT + 256] = tc.arange(256) * 2 + step
"""


@pytest.mark.parametrize(
    ("row", "shift", "steps", "waits"),
    [(1, 3, 1, False), (0, 256, 1, False), (0, -256, 1, False), (0, 255, 1, True), (0, 259, "start // 4", True)],
)
def test_accesses_that_lie_apart_need_no_barrier(row, shift, steps, waits, tmp_path):
    text = TWO_STORES.replace("ROW", str(row)).replace("SHIFT", str(shift)).replace("STEPS", str(steps))
    (tmp_path / "stores.tile").write_text(text)
    plan = planned("stores", "warps=4", file=tmp_path / "stores.tile")
    assert bool(plan.ops(p.Sync)) == waits
    plan.check()


UPDATE = """\
import tilec as tc

M, N = tc.dims("M N")


@tc.kernel
@tc.example(M=4, N=WIDTH, dtype=tc.f32)
def update(x: tc.Tensor[M, 2, N]):
    for i in tc.grid(M):
        order = N - 1 - tc.arange(WIDTH)
        old = x[i, i % 2, order]
        x[i, 0, STORED] = VALUE
"""


@pytest.mark.parametrize(
    ("width", "stored", "value", "waits"),
    [
        (128, "order", "old * 2.0", False),
        (64, "order", "old * 2.0", False),  # two warps would hold copies
        (16, "order", "old * 2.0", True),  # and here lanes
        (128, "tc.arange(128)", "old * 2.0", True),
    ],
)
def test_an_update_in_place_needs_no_barrier(width, stored, value, waits, tmp_path):
    text = UPDATE.replace("WIDTH", str(width)).replace("STORED", stored).replace("VALUE", value)
    (tmp_path / "update.tile").write_text(text)
    plan = planned("update", "warps=4", file=tmp_path / "update.tile")
    assert bool(plan.ops(p.Sync)) == waits
    plan.check()
