"""The passes for grids with no dots."""

import pytest

from tests.simulator.plans import planned
from tilec.backends.cutedsl import plan as p
from tilec.ir import If

PLAIN, STREAMING = "tests/cutedsl/plain.tile", "examples/streaming.tile"
EVERYDAY = "kernels/benchmarks/everyday.tile"


def interior_branches(plan):
    return [op for op in plan.ops(If) if op.condition.name == "interior"]


@pytest.mark.parametrize(("rows", "columns"), [(100, 1024), (33, 776), (1, 8)])
def test_a_stencil_shares_its_loads_and_checks_only_at_the_edges(rows, columns):
    plan = planned("stencil", "m=16 n=256 warps=4", file=PLAIN, M=rows, N=columns)
    [branch] = interior_branches(plan)
    loads = [op for op in branch.then if isinstance(op, p.LoadGlobal)]
    assert (len(loads), sum(bool(op.overlap) for op in loads)) == (5, 3)
    assert not any(index.low or index.high for op in loads for index in op.access.indices)
    plan.check()


def test_a_wrong_overlap_is_noticed():
    plan = planned("stencil", "m=16 n=256 warps=4", file=PLAIN, M=100, N=1024)
    damaged = plan.changed(
        "compute",
        p.LoadGlobal,
        lambda op: [p.LoadGlobal(op.result, op.access, overlap=p.Overlap(op.overlap.tile, 0, 2))],
        where=lambda op: op.overlap,
    )
    with pytest.raises(AssertionError):
        damaged.check()


def test_a_grid_that_cuts_no_axis_into_tiles_has_no_interior():
    assert not interior_branches(planned("mamba2_step", "", file="kernels/mixer_decode.tile"))


@pytest.mark.parametrize("length", [200, 64, 5])
def test_a_loop_asks_for_its_next_tiles(length):
    plan = planned("recurrence", "t=64 c=64 warps=4", file=STREAMING, B=2, T=length, C=72)
    assert {op.access.tensor.name for op in plan.ops(p.PrefetchGlobal)} == {"a", "x"}
    plan.check()


@pytest.mark.parametrize("length", [100, 32, 5])
def test_an_unrolled_loop_asks_for_its_next_rows_at_once(length):
    plan = planned("linear_scan", "c=32 warps=1", file=EVERYDAY, B=2, T=length, C=40)
    asked = {(op.access.tensor.name, op.layout.extents) for op in plan.ops(p.PrefetchGlobal)}
    assert asked == {("a", (32, 32)), ("x", (32, 32))}
    plan.check()


def test_only_a_block_that_computes_much_asks_for_a_later_blocks_tile():
    plan = planned("conv1d_seqidx", "t=16 c=256 warps=4", file=EVERYDAY, T=70, C=520)
    [branch] = interior_branches(plan)
    assert [op.access.tensor.name for op in branch.then if isinstance(op, p.PrefetchGlobal)] == ["x"]
    plan.check()
    assert not planned("stencil", "m=16 n=256 warps=4", file=PLAIN, M=100, N=1024).ops(p.PrefetchGlobal)


def test_a_reversed_loop_asks_for_its_next_tiles_too():
    plan = planned("backwards_sums", "m=16 n=256 warps=4", file=PLAIN, M=100, N=520)
    assert {op.access.tensor.name for op in plan.ops(p.PrefetchGlobal)} == {"x"}
    plan.check()
