"""Loops that carry a state through a chain of dots."""

import pytest

from tests.cutedsl.compiled import scheduled
from tests.simulator.plans import ON_BOTH, planned
from tilec.backends import cutedsl
from tilec.backends.cutedsl import plan as p
from tilec.ir import For
from tilec.ir.walk import walk

FILE = "tests/cutedsl/recurrences.tile"


def chunk_loops(plan):
    return [op for op in plan.ops(For, "compute") if op.range.axis]


@ON_BOTH
def test_an_inner_loop_costs_neither_the_vector_warps_nor_the_peeling(on_gpu):
    plan = planned("weighted_keys", "warps=4 blocks=1 lookahead=false", file=FILE)
    full, last = ([op for op in walk(loop.body) if isinstance(op, p.MaskTail)] for loop in chunk_loops(plan))
    assert "vectors" in plan.roles and last and not [op for op in full if len(op.result.shape) > 1]
    plan.check(on_gpu=on_gpu)


def test_an_operand_that_is_summed_along_each_axis_goes_to_shared_memory_once():
    full, _ = chunk_loops(planned("weighted_keys", "warps=4 blocks=1 lookahead=false", file=FILE))
    stored = [op.value for op in full.body if isinstance(op, p.StoreShared)]
    assert sum([axis.name for axis in tile.shape] == ["t", "D"] for tile in stored) == 1


@ON_BOTH
@pytest.mark.parametrize(("warps", "loads"), [(8, 0), (4, 1)])
def test_an_inner_loop_loads_a_tile_again_if_registers_are_short(warps, loads, on_gpu):
    plan = planned("weighted_keys", f"warps={warps} blocks=1 lookahead=false", file=FILE)
    [inner] = [op for op in chunk_loops(plan)[0].body if isinstance(op, For)]
    assert sum(isinstance(op, p.LoadShared) for op in inner.body) == loads
    plan.check(on_gpu=on_gpu)


@ON_BOTH
@pytest.mark.parametrize("length", [64, 200])
def test_small_stores_in_a_row_share_a_stage(length, on_gpu):
    plan = planned("three_results", "warps=4 blocks=1", file=FILE, T=length)
    stores = [op for op in walk(chunk_loops(plan)[0].body) if isinstance(op, p.TmaStore)]
    assert len({op.stage for op in stores}) == 1 and sorted(op.buffer.start for op in stores) == [0, 4096, 8192]
    plan.check(on_gpu=on_gpu)


@pytest.mark.parametrize("before", range(7))
def test_the_state_stays_in_registers_after_any_number_of_other_dots(before):
    plan = planned("long_preamble", "warps=8 lookahead=false", file=FILE, before=before)
    assert not [op for op in plan.ops(p.StoreShared) if [axis.name for axis in op.value.shape] == ["D", "D"]]


def test_a_short_loop_gives_up_a_stage_before_the_main_one_gives_up_its_tiles():
    variant, schedule = scheduled("kernels/kda_prefill.tile", "kda_prefill", H=8, span=2048)
    stages = cutedsl.plan_program(variant, schedule)[1][-1].memory.stages
    counts = {pipeline.name.split("_")[0]: count for pipeline, count in stages.items()}
    assert schedule.tiles["j"] == 64 and (counts["transitions"], counts["k"]) == (1, 2)
