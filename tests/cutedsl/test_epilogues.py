"""An epilogue keeps within the registers that a large accumulator leaves."""

import re

import pytest

from tests.cutedsl.compiled import disassemble, scheduled
from tests.simulator.plans import planned
from tilec.backends.cutedsl import plan as p

FILE = "tests/cutedsl/epilogues.tile"
LARGE = "m=128 n=256 k=64 warps=8 cluster=1 split=1"


def loads_of(plans, tensor="c"):
    return [op for op in plans.ops(p.LoadGlobal, "compute") if op.access.tensor.name == tensor]


@pytest.mark.parametrize("name", ["biased", "wide", "gathered", "in_place", "two_results"])
@pytest.mark.parametrize("schedule", [LARGE, "m=128 n=176 k=64 warps=4 pingpong=true cluster=1 split=1"])
def test_a_residual_is_loaded_in_subtiles(name, schedule):
    plans = planned(name, schedule, file=FILE)
    assert len(loads_of(plans)) > 2
    plans.check()


@pytest.mark.parametrize("sizes", [{"N": 131}, {"M": 1, "N": 8}])
def test_subtiles_beyond_a_short_tile_load_nothing(sizes):
    planned("biased", LARGE, file=FILE, **sizes).check()


def test_the_loads_run_one_subtile_ahead():
    plans = planned("biased", LARGE, file=FILE)
    loads = loads_of(plans)
    order = [op for op in plans.ops((p.LoadGlobal, p.StoreShared), "compute") if op in loads or op.writes]
    assert "".join("l" if op in loads else "s" for op in order) == "llslslss"


@pytest.mark.parametrize(
    ("name", "schedule"),
    [("kept", LARGE), ("updated_and_copied", LARGE), ("normalised", LARGE), ("biased", LARGE.replace("256", "64"))],
    ids=["overwritten", "needed after its update", "reduced", "small"],
)
def test_otherwise_it_is_loaded_whole(name, schedule):
    plans = planned(name, schedule, file=FILE)
    plans.check()
    assert len(loads_of(plans)) == 1


@pytest.mark.parametrize("name", ["biased", "in_place"])
def test_blackwell_cuts_it_with_the_accumulator(name):
    plans = planned(name, "m=128 n=256 k=64 warps=4 cluster=1 split=1", "sm_100a", FILE)
    assert len(loads_of(plans)) > 2
    plans.check()


def test_a_bias_an_activation_and_a_residual_leave_the_largest_tile_without_spills():
    variant, schedule = scheduled(FILE, "biased", M=4096, N=4096, K=4096)
    assert schedule.tiles["m"] * schedule.tiles["n"] == 128 * 256
    assert set(re.findall(r"STACK:(\d+)", disassemble(variant, schedule))) == {"0"}


@pytest.mark.parametrize(("columns", "branches"), [(256, False), (64, True)])
def test_masks_do_not_branch_beside_a_large_accumulator(columns, branches):
    schedule = f"m=128 columns={columns} k=64 warps=8 blocks=1 pingpong=false cluster=1 split=1"
    plans = planned("reduced", schedule, file=FILE)
    assert {op.branches for op in plans.ops(p.MaskTail, "compute")} == {branches}
    plans.check()
    assert set(re.findall(r"STACK:(\d+)", disassemble(plans.plans[0].variant, plans.schedule))) == {"0"}


def test_a_long_chain_of_arithmetic_goes_by_subtiles():
    plans = planned("dropped", LARGE, file=FILE)
    assert {p.layout_of(op.value).extents for op in plans.ops(p.StoreShared, "compute")} == {(128, 64)}
    plans.check()


def test_bytes_that_are_stored_singly_take_no_registers_round_the_loop():
    variant, schedule = scheduled(FILE, "in_bytes", pinned="m=128 k=64 warps=8 blocks=1 persistent=true", M=4096)
    assert set(re.findall(r"STACK:(\d+)", disassemble(variant, schedule))) == {"0"}


@pytest.mark.parametrize(("shift", "by_tma"), [(0, True), (64, False)])
def test_the_stores_of_two_branches_count_as_one_if_they_go_to_the_same_place(shift, by_tma):
    plans = planned("either_way", "warps=4", file=FILE, shift=shift)
    assert bool(plans.ops(p.TmaStore)) == by_tma
    plans.check()
