"""The role that runs a recurrence's stateless dots ahead of the compute role."""

import re
import shutil
from pathlib import Path

import pytest

from tests.cutedsl.compiled import disassemble, scheduled
from tests.simulator.plans import ON_BOTH, planned
from tilec.backends import cutedsl
from tilec.backends.cutedsl import plan as p
from tilec.backends.resources import resources_of
from tilec.errors import ScheduleError
from tilec.schedule import format_schedule, parse_schedule

FILE, ON_CHIP = "tests/cutedsl/recurrences.tile", ("kernels/gdn_on_chip.tile", "gdn_on_chip")
AHEAD = "lookahead=true warps=4"


def test_only_the_dots_that_need_no_state_go_ahead():
    plan = planned("mixed_keys", AHEAD, file=FILE)
    assert plan.roles == ["compute", "lookahead", "loader", "vectors"]
    lines = {role: {op.location.text.split()[0] for op in plan.ops(p.Mma, role)} for role in plan.roles[:2]}
    assert lines == {"lookahead": {"gram", "squared"}, "compute": {"residual", "update", "state"}}
    consumers = {each.name: each.consumer_warps for each in plan.plans[-1].pipelines if each.has_barriers}
    assert consumers == {"k": 8, "v": 4, "vectors": 8, "lookahead": 4}


def test_a_vector_is_handed_over_before_it_is_broadcast():
    stores = planned("mixed_keys", AHEAD, file=FILE).ops(p.StoreShared, "lookahead")
    assert {(op.value.dtype.name, len(op.value.shape)) for op in stores if op.view.stage} == {("f32", 1), ("bf16", 2)}


@ON_BOTH
@pytest.mark.parametrize("length", [30, 31, 94, 158, 500])
@pytest.mark.parametrize("schedule", ["warps=4 persistent=true", "warps=8 persistent=false", "warps=4 stages=1"])
def test_any_number_of_iterations(schedule, length, on_gpu):
    planned("mixed_keys", f"lookahead=true {schedule}", file=FILE, T=length).check(seed=length, on_gpu=on_gpu)


@ON_BOTH
@pytest.mark.parametrize("schedule", ["persistent=true", "stages=0", "blocks=2"])
def test_a_loop_with_nothing_ahead_still_releases_its_stages(schedule, on_gpu):
    planned("two_loops", f"{AHEAD} {schedule}", file=FILE).check(on_gpu=on_gpu)


@ON_BOTH
@pytest.mark.parametrize("schedule", ["channels=32 persistent=true", "channels=64 stages=1"])
def test_a_loop_that_needs_no_state_goes_ahead_whole(schedule, on_gpu):
    plan = planned("inner_loops", f"{AHEAD} {schedule}", file=FILE)
    lines = {role: {op.location.text.split()[0] for op in plan.ops(p.Mma, role)} for role in plan.roles[:2]}
    assert lines == {"lookahead": {"gram", "power"}, "compute": {"mixed", "state"}}
    plan.check(on_gpu=on_gpu)


@ON_BOTH
@pytest.mark.parametrize("edit", ["", "scaled", "shared"])
@pytest.mark.parametrize("schedule", ["warps=4 persistent=true", "warps=8 persistent=false", "warps=4 stages=0"])
def test_the_dots_may_take_a_matrix_from_before_the_loop(edit, schedule, on_gpu):
    plan = planned("projected_keys", f"lookahead=true {schedule}", file=FILE, edit=edit)
    assert {op.location.text.split()[0] for op in plan.ops(p.Mma, "lookahead")} == {"keys", "gram"}
    plan.check(on_gpu=on_gpu)


@ON_BOTH
def test_each_role_loads_such_a_matrix_itself_if_threads_must_zero_its_end(on_gpu):
    plan = planned("short_weights", AHEAD, file=FILE)
    assert {op.map.tensor.name for op in plan.ops(p.TmaLoad)} == {"k"}
    plan.check(on_gpu=on_gpu)


@pytest.mark.parametrize(
    ("role", "kind"), [("compute", p.ConsumerWait), ("compute", p.ConsumerRelease), ("lookahead", p.ProducerAcquire)]
)
def test_each_wait_is_needed(role, kind):
    plan = planned("mixed_keys", f"{AHEAD} stages=4", file=FILE, B=1)
    assert plan.without(role, kind, lambda op: op.pipeline.name == "lookahead").fault()


def test_what_is_handed_to_the_tensor_cores_is_fenced():
    assert "fence" in planned("mixed_keys", AHEAD, file=FILE, B=1).without("lookahead", p.ProxyFence).fault().message


@pytest.mark.parametrize(
    ("name", "file", "arch", "reason"),
    [("product", None, "sm_90a", "no loop has both"), ("mixed_keys", FILE, "sm_100a", "Hopper's tensor cores")],
)
def test_it_is_refused_with_the_reason(name, file, arch, reason):
    with pytest.raises(ScheduleError, match=reason):
        planned(name, AHEAD, arch, file)


def test_a_stored_schedule_may_size_a_loop_of_that_name():
    schedule = parse_schedule("lookahead=64 lookahead=true", 1)
    assert schedule.tiles == {"lookahead": 64} and schedule.grid(0).lookahead is True
    assert parse_schedule(format_schedule(schedule), 1) == schedule


def test_a_chain_of_stateless_dots_goes_ahead_by_default_and_a_lone_one_does_not():
    assert scheduled(*ON_CHIP)[1].grid(0).lookahead
    assert not any(options.lookahead for options in scheduled("kernels/mamba2.tile", "mamba2")[1].grids)


@pytest.mark.parametrize("normalise", [True, False])
def test_dots_that_would_not_fit_together_wait_so_that_ptxas_need_not_serialise_them(normalise):
    sass = disassemble(*scheduled(*ON_CHIP, normalise=normalise))
    assert 4 * len(re.findall(r"DEPBAR.LE gsb", sass)) < sass.count("HGMMA")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("o * q_scale[:, None]", "o * q_scale[:, None] + v[b, t, h, j]"),
        ("tc.rsqrt(tc.sum(qs * qs, axis=1) + 1e-6)", "inverse_norms(qs @ qs.T, position)"),
        ("gamma[:, None] * q_state", "gamma[:, None] * (qs @ state_operand)"),
        (" * (1.0 / column_scale)[:, None]", ""),
        ("ks.T @ (v_new * to_end[:, None]).to(dtype)", "(ks * to_end[:, None]).to(dtype).T @ v_new.to(dtype)"),
        ("gamma[:, None] * q_state", "(qs * gamma[:, None]).to(dtype) @ state_operand"),
    ],
)
def test_nor_after_an_edit_that_moves_the_dots_or_reads_a_tile_twice(old, new, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "kernels", tmp_path / "kernels")
    file = folder / "gdn_on_chip.tile"
    assert old in (text := file.read_text())
    file.write_text(text.replace(old, new))
    variant, schedule = scheduled(file, "gdn_on_chip")
    assert schedule.grid(0).lookahead and not resources_of(*cutedsl.binaries(variant, schedule)).serialised
