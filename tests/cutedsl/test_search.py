"""Default schedules do not spill or idle, pinned options get sensible tiles, and lengths share few variants."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.cutedsl.compiled import scheduled
from tests.simulator.plans import kernels_of
from tilec import ScheduleError
from tilec.backends import cutedsl, triton
from tilec.backends.cutedsl.tuning.search import alternatives, predicted_cycles
from tilec.backends.cutedsl.tuning.workload import workloads
from tilec.backends.resources import Resources, resources_of
from tilec.backends.spills import Alternative, launches_of, least_spilling, without_spills
from tilec.harness.problems import example_call
from tilec.runtime import compile_cache, stored
from tilec.runtime.arguments import bind
from tilec.runtime.launchers import plan, read_schedule
from tilec.schedule import GridSchedule, Schedule, format_schedule
from tilec.variant import Target, describe

MATMUL = ("kernels/matmul.tile", "matmul")
ATTENTION = ("examples/flash_attention.tile", "flash_attention")
EVERYDAY = "kernels/benchmarks/everyday.tile"


@pytest.mark.parametrize(
    ("backend", "spilling"), [(cutedsl, "m=256 n=128 k=32 warps=4"), (triton, "m=256 n=128 k=32 warps=4 stages=3")]
)
def test_a_choice_that_spills_gives_way(backend, spilling):
    variant, sizes = scheduled(*MATMUL)[0], dict.fromkeys("MNK", 4096)
    pinned, first = (read_schedule(variant.program, text) for text in ("k=32", spilling))
    first = backend.choose_schedule(variant, sizes, first)
    second = backend.avoid_spills(variant, sizes, pinned, first)
    before, after = (resources_of(backend.binaries(variant, each)[0]).spilled for each in (first, second))
    assert before > 0 == after and second.tiles["k"] == 32 and second.tiles["m"] * second.tiles["n"] >= 128 * 128


def test_a_small_spill_gives_way_to_the_same_tiles_turned_round():
    variant, schedule = scheduled(EVERYDAY, "int8_gemm", assembles=True)
    assert schedule.tiles["m"] * schedule.tiles["n"] == 128 * 256
    assert not resources_of(*cutedsl.binaries(variant, schedule)).spilled


def test_a_spill_does_not_cut_a_long_loop_into_single_elements():
    variant, schedule = scheduled("examples/moe.tile", "moe")
    sizes = {"Tokens": 4096, "E": 32, "I": 1024, "K": 2048}
    others = {
        each.schedule.tiles["t_2"]: each.slowdown for each in alternatives(variant, sizes, Schedule(), schedule, 1)
    }
    assert others[1] > 100 and others[schedule.tiles["t_2"]] == 1


def test_a_compiled_plan_is_checked_for_spills_once(monkeypatch, tmp_path):
    checked, lighter = [], Schedule({"m": 64, "n": 64, "k": 64})
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cutedsl, "avoid_spills", lambda *arguments: checked.append(arguments) or lighter)
    call = product(40, 168, 200)
    assert plan(call, "cutedsl", Target())[1].tiles != lighter.tiles and not checked
    assert [plan(call, "cutedsl", Target(), assembles=True)[1].tiles for _ in range(2)] == [lighter.tiles] * 2
    assert len(checked) == 1


@pytest.mark.parametrize(
    ("backend", "file", "name", "kept"),
    [
        (cutedsl, "kernels/kda_on_chip.tile", "kda_on_chip", "j=128"),
        (triton, "kernels/mamba2_packed.tile", "mamba2_packed", "chunk=64"),
    ],
)
def test_a_small_spill_is_mended_without_smaller_tiles(backend, file, name, kept):
    definition = kernels_of(file)[name]
    call, _ = example_call(definition, definition.examples[0], {})
    variant = describe(call.program, call.arguments, Target())
    schedule = backend.avoid_spills(
        variant, call.sizes, Schedule(), backend.choose_schedule(variant, call.sizes, Schedule())
    )
    assert kept in format_schedule(schedule).split()
    assert not any(resources_of(each).spilled for each in backend.binaries(variant, schedule))


def test_one_stage_is_preferred_to_a_large_spill():
    _, schedule = scheduled("kernels/kda_on_chip.tile", "kda_on_chip", normalise=False)
    assert (schedule.tiles["j"], schedule.grid(0).warps, schedule.grid(0).stages) == (128, 8, 1)


SERIALISED = -1


@pytest.mark.parametrize(
    ("spills", "others", "compiled", "chosen"),
    [
        ({0: 0}, [(1.0, 50)], [0], 0),
        ({0: 8, 1: 0}, [(3.0, 100)], [0, 1], 1),  # however slow, one that does not spill is taken
        ({0: 24, 1: 0}, [(1.0, -64)], [0, 1], 1),  # a small spill may be gone in any other shape
        ({0: 900, 2: 0}, [(1.0, 10), (1.1, 30)], [0, 2], 2),  # but a large one only where most is freed
        ({0: 8, 1: 8, 2: 8, 3: 8, 6: 0}, [*[(1.0, 0)] * 5, (2.0, 40)], [0, 1, 2, 3, 6], 6),
        ({0: 80, 1: None, 2: 0}, [(1.0, 50), (1.1, 50)], [0, 1, 2], 2),  # the first cannot be planned
        ({0: 900, 1: 500, 2: 100}, [(1.0, 50), (4.0, 100)], [0, 1, 2], 1),  # all spill, so it takes the cheapest
        (dict.fromkeys(range(12), 300) | {20: 0}, [(1.0, 50 * n) for n in range(1, 21)], [*range(12), 20], 20),
        ({0: 300, 1: 600, 2: 0}, [(1.1, 32, True), (2.0, 35)], [0, 1, 2], 2),  # `lean` made it worse
        ({0: SERIALISED, 1: 8, 2: 0}, [(1.0, 8), (1.1, 8)], [0, 1, 2], 2),
        ({0: SERIALISED}, [(2.0, 100)], [0], 0),  # that is no spill, and costs less than half the speed
    ],
)
def test_few_alternatives_are_compiled(spills, others, compiled, chosen):
    def assembled(schedule):
        seen.append(number := schedule.tiles["m"])
        if spills[number] is None:
            raise ScheduleError("no room")
        return Resources(255, max(spills[number], 0), spills[number] == SERIALISED)

    seen, alternatives = [], [Alternative(Schedule({"m": n}), *each) for n, each in enumerate(others, start=1)]
    assert least_spilling(Schedule({"m": 0}), assembled, lambda: alternatives).tiles["m"] == chosen
    assert seen == compiled


@pytest.mark.parametrize(
    ("pinned", "most", "chosen"),
    [
        ({}, {0: 64, 1: 64}, 64),
        ({}, {0: 64, 1: 32}, 32),
        ({}, {0: 16, 1: 32}, 16),
        ({}, {0: 64, 1: 8}, 64),  # No size would end the spill.
        ({}, {0: 32, 1: 32, 2: 0}, 64),  # Nor here, as the last grid has no share in the tiling.
        ({"t": 64}, {0: 32, 1: 32}, 64),
    ],
)
def test_a_shared_tiling_shrinks_only_if_that_ends_every_spill(pinned, most, chosen):
    def choose(given):
        return Schedule({"t": 64, **given.tiles}, (GridSchedule(),) * len(most))

    def assembled(position, schedule):
        return Resources(255, 8 * (schedule.tiles["t"] > most[position]))

    pinned, shared = Schedule(pinned), {position: {"t"} if position < 2 else set() for position in most}
    assert without_spills(pinned, choose(pinned), shared, choose, assembled, lambda *_: []).tiles == {"t": chosen}


def test_a_grid_answers_for_the_launch_that_merges_its_parts():
    launched = [SimpleNamespace(position=each) for each in (0, None, 1, 3, None)]
    assert [launches_of(position, launched) for position in (0, 1, 3)] == [[0, 1], [2], [3, 4]]


TWO_PRODUCTS = """\
import tilec as tc

M, D = tc.dims("M D")


@tc.kernel
@tc.example(M=8192, D=256, dtype=tc.bf16)
def twice(x: tc.Tensor[M, D], w: tc.Tensor[D, D]):
    rows, y, z = tc.tiles(M), tc.empty([M, D], x.dtype), tc.empty([M, D], x.dtype)
    for m in tc.grid(rows):
        y[m, :] = x[m, :] @ w[:, :]
    for m in tc.grid(rows):
        z[m, :] = y[m, :] @ w[:, :]
    return z
"""


@pytest.mark.parametrize("backend", [cutedsl, triton])
def test_grids_that_share_a_tiling_are_chosen_again_together(backend, tmp_path):
    (tmp_path / "twice.tile").write_text(TWO_PRODUCTS)
    variant, sizes = scheduled(tmp_path / "twice.tile", "twice")[0], {"M": 8192, "D": 256}
    pinned, first = (read_schedule(variant.program, text) for text in ("warps=4", "warps=4 rows=128"))
    first = backend.choose_schedule(variant, sizes, first)
    second = backend.avoid_spills(variant, sizes, pinned, first)
    before, after = ([resources_of(each).spilled for each in backend.binaries(variant, s)] for s in (first, second))
    assert all(before) and after == [0, 0] and second.tiles["rows"] == 64


@pytest.mark.parametrize(
    ("kernel", "pinned", "least"),
    [
        (MATMUL, "stages=20", 64 * 64),
        (ATTENTION, "pingpong=true", 64 * 64),
        ((EVERYDAY, "int8_gemm"), "", 64 * 128),
    ],
)
def test_tiles_shrink_only_as_far_as_they_must(kernel, pinned, least):
    tiles = scheduled(*kernel, pinned=pinned)[1].tiles
    assert tiles["m"] * tiles["n"] >= least


def test_a_result_with_no_room_of_its_own_is_staged_over_the_finished_operands():
    text = cutedsl.explain(*scheduled(EVERYDAY, "mla_decode", pinned="h=64 warps=8"))
    offsets = dict(map(reversed, re.findall(r"at (\d+): (\w+),", text)))
    assert "store out by TMA" in text and offsets["out"] == offsets["latent"]


def test_no_overlap_is_called_lost_where_there_was_none_to_have():
    (planned,) = cutedsl.plan_program(*scheduled(*MATMUL, pinned="m=128 n=208 k=64 warps=4 pingpong=true"))[1]
    assert not planned.losses


@pytest.mark.parametrize(("pinned", "reason"), [("warps=6", "whole warpgroups"), ("split=2", "cannot be split")])
def test_an_option_that_no_tile_meets_is_refused(pinned, reason):
    with pytest.raises(ScheduleError, match=reason):
        scheduled(*ATTENTION, pinned=pinned)


@pytest.mark.parametrize(("heads", "length"), [(2, 4096), (8, 1024)])
def test_attention_over_few_rows_fills_the_gpu(heads, length):
    schedule = scheduled(*ATTENTION, Batch=1, H=heads, G=heads, L=length)[1]
    assert heads * length // schedule.tiles["m"] > Target().multiprocessors // 2


def product(m, n, k):
    empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    return bind(kernels_of(MATMUL[0])["matmul"], {"a": empty(m, k), "b": empty(n, k).T})


def test_every_length_shares_sixteen_variants_and_stored_shapes_keep_theirs():
    lengths = [1, 2, 3, 8, 9, 17, 40, *range(64, 1025, 32), *range(1100, 8192, 200), 2048, 8192]
    schedules = {m: plan(product(m, 8192, 5376), "cutedsl", Target())[1] for m in lengths}
    assert 8 <= len(set(schedules.values())) <= 16
    for m in (128, 512, 2048, 8192):
        call = product(m, 8192, 5376)
        text = stored.lookup(call, "cutedsl", plan(call, "cutedsl", Target())[0])
        assert schedules[m] == read_schedule(call.program, text)
    for m in (40, 320, 704, 3100):
        variant, sizes = plan(product(m, 8192, 5376), "cutedsl", Target())[0], {"M": m, "N": 8192, "K": 5376}
        own, works = cutedsl.choose_schedule(variant, sizes, Schedule()), workloads(variant, sizes)
        assert predicted_cycles(works, schedules[m]) < 1.15 * predicted_cycles(works, own)


def test_a_new_process_does_not_plan_a_band_of_lengths_again(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_cache, "_WORTH_KEEPING", -1)
    first = plan(product(20, 1024, 512), "cutedsl", Target())[1]
    monkeypatch.setattr(compile_cache, "_chosen", {})
    monkeypatch.setattr("tilec.backends.cutedsl.tuning.lengths._kept", pytest.fail)
    assert plan(product(21, 1024, 512), "cutedsl", Target())[1] == first
