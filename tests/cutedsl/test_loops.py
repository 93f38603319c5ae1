"""Loops that differ from a plain product's keep their pipelines and their overlap, and stay right."""

import re

import pytest

from tests.cutedsl.compiled import disassemble, scheduled
from tests.simulator.plans import planned
from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator import faults
from tilec.ir import For, If
from tilec.ir.walk import walk

FILE = "tests/cutedsl/loops.tile"
TILES = "m=64 n=64 k=64 warps=4 stages=2 cluster=1 split=1"
ARCHITECTURES = pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
DEPTHS = pytest.mark.parametrize("depth", [0, 8, 72, 330], ids=["no iteration", "one", "two", "many, in words"])


def loop(name, options=TILES, arch="sm_90a", **sizes):
    return planned(name, options, arch, FILE, **sizes)


def pending_in_loops(plan):
    """How many dots each wait in an innermost loop leaves running."""
    loops = [op for op in plan.ops(For, "compute") if not any(isinstance(each, For) for each in walk(op.body))]
    return [op.pending for each in loops for op in walk(each.body) if isinstance(op, p.MmaWait)]


@ARCHITECTURES
@DEPTHS
def test_gathered_rows_are_copied_ahead(arch, depth):
    plan = loop("gathered", arch=arch, K=depth)
    assert [op.aligned for op in plan.ops(p.CopyAsync, "loader")] == [depth % 8 == 0]
    assert not plan.ops(p.LoadGlobal, "compute")
    plan.check(seed=depth)


@pytest.mark.parametrize("sizes", [{"Tokens": 72, "E": 3, "N": 40, "K": 136}, {"Tokens": 1, "E": 1, "N": 1, "K": 1}])
def test_gathered_rows_in_a_ragged_loop(sizes):
    planned("experts", "", "sm_90a", "examples/experts.tile", **sizes).check()


def test_rows_that_are_not_whole_words_say_why_they_have_no_pipeline():
    plan = loop("gathered", K=73)
    assert "not known to start at multiples of 4 bytes" in " ".join(loss.text for loss in plan.plans[0].losses)
    plan.check()


@pytest.mark.parametrize(
    ("role", "kind", "fault"),
    [("compute", p.ProxyFence, faults.NO_FENCE), ("compute", p.ConsumerWait, faults.EARLY_READ)],
)
def test_a_copy_needs_its_wait_and_its_fence(role, kind, fault):
    assert loop("gathered").without(role, kind).fault().kind == fault


def test_only_one_warp_may_start_a_tma_copy():
    assert loop("gathered").changed("loader", If, lambda op: op.then).fault().kind == faults.BARRIER


@DEPTHS
def test_an_operand_is_computed_while_the_last_dot_runs(depth):
    plan = loop("scaled", K=depth)
    [rotated] = [op for op in plan.ops(For, "compute") if any(isinstance(each, p.Mma) for each in op.body)]
    kinds = [type(op) for op in rotated.body]
    assert p.LoadShared in kinds[kinds.index(p.Mma) : kinds.index(p.MmaWait)]
    plan.check(seed=depth)


@pytest.mark.parametrize("keys", [1, 64, 65, 264])
def test_a_chained_dot_runs_under_the_next_ones_arithmetic(keys):
    plan = planned(
        "flash_attention", "m=64 n=64 d=64 warps=4", "sm_90a", "examples/flash_attention.tile", 1, L=keys, G=1
    )
    assert pending_in_loops(plan)[:2] == [1, 0]
    plan.check(seed=keys)


@DEPTHS
@pytest.mark.parametrize("options", ["pingpong=false", "pingpong=true"])
def test_a_guarded_dot_runs_on_into_the_next_iteration(depth, options):
    plan = loop("guarded", f"m=64 n=64 warps=4 stages=2 split=1 {options}", K=depth)
    assert pending_in_loops(plan) == [1]
    plan.check(seed=depth)


@ARCHITECTURES
@pytest.mark.parametrize("example", [0, 1], ids=["b by rows", "b by columns"])
def test_tf32_runs_on_the_tensor_cores(arch, example):
    plan = loop("tf32", "m=64 n=64 k=32 warps=4", arch, example=example)
    assert all(op.tiled.atom.tf32 for op in plan.ops((p.Mma, p.Umma))) and not plan.ops(p.FmaDot)
    plan.check()


def test_an_operand_whose_words_repeat_is_copied():
    plan = loop("repeated", "m=64 n=64 warps=4")
    assert [op.zeros for op in plan.ops(p.Mma)] == [4]
    assert not any(op.zeros for op in loop("scaled").ops(p.Mma))
    plan.check()


def test_a_ragged_loop_is_shared_among_blocks_in_one_launch():
    plan = loop("grouped", "m=64 n=64 k=64")
    assert plan.schedule.grid(0).split > 1 and len(plan.plans) == 1
    plan.check()


@pytest.mark.parametrize("rows", [0, 3, 75])
def test_a_serial_loop_starts_many_loads_at_once(rows):
    plan = loop("recurrence", "n=32 warps=1", M=rows)
    batched = plan.ops(For)[0]
    order = [type(op) for op in walk(batched.body) if isinstance(op, (p.LoadGlobal, p.StoreGlobal))]
    assert order.index(p.StoreGlobal) >= 16
    plan.check()


def test_a_serial_loop_over_large_tiles_is_not_unrolled():
    assert len(loop("recurrence", "n=2048 warps=1", N=4096).ops(For)) == 1


def test_a_join_of_halves_stays_in_registers():
    plan = loop("swapped", "m=32 warps=4")
    assert not plan.ops(p.StoreShared)
    plan.check()


@pytest.mark.parametrize(
    ("name", "instruction"), [("gathered", "LDGSTS"), ("guarded", "HGMMA"), ("tf32", r"HGMMA\S*TF32")]
)
def test_ptxas_does_not_serialise_the_dots(name, instruction):
    sass = disassemble(*scheduled(FILE, name, pinned="m=64 n=64 k=64 warps=4 blocks=1"))
    assert re.search(instruction, sass)
    assert 2 * sass.count("WARPGROUP.DEPBAR") <= sass.count("HGMMA")


@pytest.mark.parametrize("columns", [16, 64])
def test_a_constant_operand_is_made_once_in_shared_memory(columns):
    plan = loop("chunk_sums", f"n={columns} warps=4 split=1")
    [store] = plan.ops(p.StoreShared)
    assert store in plan.plans[0].compute.body
    assert all(store.view in (dot.a, dot.b) for dot in plan.ops(p.Mma))
    plan.check()
    assert plan.without("compute", p.ProxyFence).fault()


def test_a_stage_is_kept_for_a_reader_that_follows_the_next_product():
    plan = planned("products_and_sums", "m=64 warps=4 blocks=1 split=1", file=FILE)
    assert any(op.pending for op in plan.ops(p.MmaWait))
    plan.check()


def test_products_do_not_overlap_beside_a_pipeline_that_may_have_one_stage():
    plan = planned("weighted_products", "m=64 n=64 warps=4 blocks=1 split=1", file=FILE)
    assert not any(op.pending for op in plan.ops(p.MmaWait))
    plan.check()
