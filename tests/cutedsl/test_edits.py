"""A small change to a usual kernel keeps its fast paths."""

import pytest

from tests.cutedsl.compiled import scheduled
from tests.simulator.plans import ON_BOTH, planned
from tilec.backends import cutedsl
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.tuning.search import predicted_cycles
from tilec.backends.cutedsl.tuning.workload import workloads
from tilec.backends.resources import resources_of

FILE = "tests/cutedsl/edits.tile"


@ON_BOTH
@pytest.mark.parametrize(
    "schedule",
    ["m=128 n=256 warps=8 persistent=false", "m=128 n=256 warps=8 persistent=true cluster=2", "m=64 n=64 warps=4"],
)
def test_the_loop_that_masks_an_operand_shares_the_stages_of_the_one_that_does_not(schedule, on_gpu):
    plan = planned("lower_product", f"{schedule} k=64 blocks=1 split=1", file=FILE)
    loaded = [each for each in plan.plans[0].pipelines if each.producer == "tma"]
    assert len(loaded) == 2 and all(plan.plans[0].memory.stages[each] >= 4 for each in loaded)
    assert any(wait.pending for wait in plan.ops(p.MmaWait))  # the unmasked loop leaves its dots running
    plan.check(on_gpu=on_gpu)


@ON_BOTH
def test_each_block_of_a_cluster_moves_some_of_a_tile_of_few_rows(on_gpu):
    plan = planned("banded", "m=128 n=128 k=64 warps=8 cluster=2 stages=2", file=FILE)
    assert any(op.partial and op.multicast for op in plan.ops(p.TmaLoad))
    plan.check(on_gpu=on_gpu)


def test_no_cluster_lies_along_an_axis_of_one_tile():
    variant, schedule = scheduled(FILE, "short_rows")
    sizes = {"D": 3584, "M": 56, "N": 128, "K": 1152}
    alone, paired = (scheduled(FILE, "short_rows", pinned=f"m=64 n=128 cluster={n}")[1] for n in (1, 2))
    times = [predicted_cycles(workloads(variant, sizes), each) for each in (alone, paired)]
    assert schedule.grid(0).cluster == 1 and times[1] > 1.25 * times[0]


def test_an_operand_that_threads_store_has_a_tile_that_they_share_evenly():
    tiles = scheduled(FILE, "both_computed")[1].tiles
    assert tiles["m"] % 64 == tiles["n"] % 64 == 0


@ON_BOTH
@pytest.mark.parametrize(
    ("schedule", "width", "is_parked"),
    [
        ("m=128 n=128 warps=8", 128, True),
        ("m=64 n=64 warps=4", 128, False),
        ("m=128 n=64 warps=8 stages=3", 256, False),
    ],
    ids=["two warpgroups", "one", "no room"],
)
def test_queries_that_are_scaled_before_the_loop_wait_in_shared_memory(schedule, width, is_parked, on_gpu):
    plan = planned("scaled_queries", f"{schedule} split=1", file=FILE, D=width)
    assert isinstance(plan.ops(p.Mma)[0].a, p.View) == is_parked
    plan.check(on_gpu=on_gpu)


@ON_BOTH
def test_keys_that_are_widened_leave_each_rows_maximum_in_one_warp(on_gpu):
    plan = planned("scaled_queries", "m=64 n=64 warps=4 split=1", file=FILE, example=1)
    assert not plan.ops(p.ReduceAcrossWarps)
    plan.check(on_gpu=on_gpu)


def test_a_long_function_in_a_loop_is_priced():
    sizes, times = {"M": 65536, "N": 4096, "D": 128}, []
    for capped in (False, True):
        variant, schedule = scheduled(FILE, "scaled_queries", pinned="m=128 n=64 warps=8", capped=capped, **sizes)
        times.append(predicted_cycles(workloads(variant, sizes), schedule))
    assert times[1] > 1.5 * times[0]


@ON_BOTH
@pytest.mark.parametrize(
    ("file", "name", "example", "schedule"),
    [
        ("tests/cutedsl/plain.tile", "transpose", 0, "m=128 n=64 warps=4"),
        (FILE, "transposed_totals", 0, "m=64 n=32 warps=1"),
        (FILE, "transposed_totals", 1, "m=128 n=128 warps=8"),
    ],
)
def test_threads_transpose_whole_vectors_in_their_own_registers(file, name, example, schedule, on_gpu):
    plan = planned(name, schedule, file=file, example=example, M=208, N=136)
    assert [max(op.vector for op in plan.ops(kind)) for kind in (p.LoadGlobal, p.StoreGlobal)] == [8, 8]
    assert not plan.ops(p.StoreShared)
    plan.check(on_gpu=on_gpu)


def test_a_thread_with_half_as_many_elements_stores_half_vectors():
    plan = planned("transpose", "m=64 n=64 warps=4", file="tests/cutedsl/plain.tile", M=200, N=136)
    assert [max(op.vector for op in plan.ops(kind)) for kind in (p.LoadGlobal, p.StoreGlobal)] == [8, 4]
    assert not plan.ops(p.StoreShared)
    plan.check()


def test_a_transposing_thread_has_eight_vectors_by_default():
    schedule = scheduled("tests/cutedsl/plain.tile", "transpose")[1]
    assert schedule.tiles["m"] * schedule.tiles["n"] == 64 * 32 * schedule.grid(0).warps


@pytest.mark.parametrize(("rows", "tile"), [(65536, 16), (1024, 4)])
def test_tiles_grow_to_spare_atomics_while_the_gpu_stays_full(rows, tile):
    assert scheduled(FILE, "column_totals", M=rows)[1].tiles["m"] == tile


def test_the_launch_that_merges_many_parts_does_not_spill():
    variant, schedule = scheduled(FILE, "moments", pinned="n=64 split=64")
    assert [resources_of(each).spilled for each in cutedsl.binaries(variant, schedule)] == [0, 0]
