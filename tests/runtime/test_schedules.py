import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tilec
from tilec.harness.problems import example_call
from tilec.runtime import stored
from tilec.runtime.arguments import bind
from tilec.runtime.launchers import plan
from tilec.schedule import GridSchedule, Schedule, format_schedule, parse_schedule
from tilec.variant import Target

TUNED = Schedule({"m": 16, "n": 32, "k": 16})


def test_text_form():
    schedule = parse_schedule("m=128, tile.group=8 stages=0 1.stages=3 1.persistent=true", grids=2)
    grids = (GridSchedule(stages=0), GridSchedule(stages=3, persistent=True))
    assert schedule == Schedule({"m": 128, "group": 8}, grids)
    assert parse_schedule(format_schedule(schedule), grids=2) == schedule


@pytest.mark.parametrize("text", ["m", "m=0", "m=big", "warps=0", "pingpong=2", "1.stages=2", "0.speed=9"])
def test_bad_text(text):
    with pytest.raises(tilec.ScheduleError):
        parse_schedule(text, grids=1)


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Plans a private copy of matmul, for which one schedule has been stored."""
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    source = shutil.copy(Path(tilec.kernels.__file__).with_name("matmul.tile"), tmp_path)
    definition = tilec.load(source).matmul.definition

    def call(**sizes):
        return example_call(definition, definition.examples[0], sizes)[0]

    def planned(pinned=None, target=Target(), **sizes):  # noqa: B008
        return plan(call(**sizes), "triton", target, pinned)[1].tiles

    planned.path = stored.store(stored.Place.of(call(), "triton", plan(call(), "triton", Target())[0]), TUNED)
    return planned


def test_a_stored_schedule_serves_its_shape_class_and_slightly_smaller_ones(planned):
    assert planned.path.name == "matmul.matmul.sm_90a.json"
    assert planned() == planned(M=4000) == planned(M=3700) == planned(M=3900, N=3704) == TUNED.tiles
    assert TUNED.tiles not in (planned(M=3400), planned(M=4100), planned(M=3700, N=3704), planned(K=4095))
    assert planned(target=Target("sm_80")) != TUNED.tiles
    assert planned("m=64")["m"] == 64


SCALED = """\
import tilec as tc

M = tc.dims("M")


@tc.kernel
def scaled(x: tc.Tensor[M], how: tc.Const):
    for m in tc.grid(tc.tiles(M)):
        x[m] = x[m] * 2
"""


@pytest.mark.parametrize(
    ("first", "same", "second"),
    [
        (64, 64, 128),
        ((1, tilec.silu), (1, tilec.silu), (1, tilec.gelu)),
        (tilec.bf16, torch.bfloat16, tilec.f16),
        ("M<=64 | x", "M<=64 | x", "M<=65 | x"),
        (test_text_form, test_text_form, None),
    ],
)
def test_each_constant_keeps_its_own_schedule(first, same, second, tmp_path, monkeypatch):
    def call(how):
        return bind(definition, {"x": torch.empty(4096, device="meta"), "how": how})

    def served(how):
        return stored.lookup(call(how), "triton", variant)

    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "scaled.tile").write_text(SCALED)
    definition = tilec.load(tmp_path / "scaled.tile").scaled.definition
    variant = plan(call(first), "triton", Target())[0]
    places = [stored.Place.of(call(how), "triton", variant) for how in (first, second)]
    stored.store(places[0], Schedule({"m": 32}))
    assert (served(same), served(second)) == ("m=32", None)
    stored.store(replace(places[0], shape_class="M<=4096 | x:32@0"), Schedule({"m": 16}))
    assert (served(same), served(second)) == ("m=32", "m=16")
    stored.store(places[1], Schedule({"m": 64}))
    assert (served(same), served(second), served("another")) == ("m=32", "m=64", "m=16")


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:40], lambda text: text.replace("k=16", "gone=16"), lambda _: json.dumps({"format": 9})],
)
def test_a_damaged_or_stale_file_is_ignored_with_a_warning(planned, damage):
    planned.path.write_text(damage(planned.path.read_text()))
    stored._read.cache_clear()
    with pytest.warns(UserWarning, match="ignoring"):
        assert planned() != TUNED.tiles


def test_a_stored_schedule_may_size_a_loop_that_has_a_later_options_name():
    assert parse_schedule("lean=64", 1) == Schedule({"lean": 64}, (GridSchedule(),))
    assert parse_schedule("lean=true", 1) == Schedule({}, (GridSchedule(lean=True),))
