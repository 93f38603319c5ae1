"""Dots that are short on both sides go to `mma.sync`."""

import pytest

from tests.simulator.plans import ON_BOTH, planned
from tilec.backends.cutedsl import plan as p

FILE, SQUASHED = "kernels/benchmarks/short.tile", "tests/cutedsl/short.tile"


@ON_BOTH
@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize(("m", "n", "k"), [(16, 16, 16), (32, 24, 80), (8, 32, 256), (29, 8, 13)])
def test_a_short_product_is_not_padded_to_a_wgmma(m, n, k, warps, on_gpu):
    plan = planned("squashed_products", f"warps={warps}", file=SQUASHED, B=40, M=m, N=n, K=k)
    (dot,) = plan.ops(p.WarpMma)
    assert max(dot.tiled.rows, dot.tiled.columns) < max(m, n) + 16 and not plan.ops(p.Mma)
    plan.check(on_gpu=on_gpu)


@ON_BOTH
def test_a_result_stays_in_registers_as_the_next_operand(on_gpu):
    plan = planned("window_attention", "warps=4", file=FILE, B=5, H=2, M=16, D=16)
    assert [isinstance(dot.a, p.View) for dot in plan.ops(p.WarpMma)] == [True, False]
    plan.check(on_gpu=on_gpu)


@ON_BOTH
def test_each_dot_of_a_loop_has_its_own_atom(on_gpu):
    plan = planned("short_chunks", "warps=4", file=FILE, B=2, H=3, T=100)
    assert {dot.tiled.rows for dot in plan.ops(p.WarpMma)} == {16}
    assert {dot.tiled.columns for dot in plan.ops(p.Mma)} == {16, 64}
    plan.check(on_gpu=on_gpu)


def test_a_stage_that_the_threads_have_read_is_fenced_before_its_release():
    plan = planned("squashed_products", "warps=4 blocks=1 stages=2 persistent=true", file=SQUASHED, B=40)
    assert "fence" in plan.without("compute", p.ProxyFence).fault().message


def test_a_tile_that_the_schedule_sizes_keeps_wgmma():
    assert not planned("product", "m=16 n=32 k=64 warps=4").ops(p.WarpMma)


@pytest.mark.parametrize(("name", "file"), [("small_products", FILE), ("long_sum", SQUASHED)])
def test_so_does_a_dot_whose_padding_makes_no_work_for_the_threads(name, file):
    plan = planned(name, "warps=4", file=file, B=5)
    assert plan.ops(p.Mma) and not plan.ops(p.WarpMma)
    plan.check()
