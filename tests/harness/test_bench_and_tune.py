"""Everything but the clock: a stand-in takes the place of the GPU's timing."""

import io
import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from rich.console import Console

import tilec
from tilec.harness import bench, report, timing, tune
from tilec.harness.example_cases import example_cases
from tilec.harness.problems import example_call
from tilec.harness.workers import Workers
from tilec.kernels.benchmarks import gemm
from tilec.runtime.launchers import plan
from tilec.variant import Target

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


@pytest.fixture
def no_clock(monkeypatch):
    monkeypatch.setattr(bench, "default_device", lambda: CPU)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(timing, "measure_roofline", lambda: timing.Roofline("a card", 1e9, 1e12))
    monkeypatch.setattr(timing, "sets_past_cache", lambda _: 2)
    monkeypatch.setattr(timing, "Replay", lambda thunks: [thunk() for thunk in thunks])
    monkeypatch.setattr(timing, "device_microseconds", lambda replays, _: [40 / (1 + i) for i in range(len(replays))])


def missing(inputs):
    import a_peer_that_is_absent  # noqa: F401


def test_a_failing_contender_never_stops_the_rest(no_clock, tmp_path):
    case = gemm._matmul_case(40, 24, 72)
    wrong = bench.Peer("wrong", lambda inputs: lambda: 2 * inputs["a"] @ inputs["b"])
    case = replace(case, peers=(bench.Peer("absent", missing), wrong, case.peers[0])).with_schedules([None, "rows=1"])
    result = bench.bench([case, case], ["interpreter"], jobs=0)
    entries = {entry.name: entry for entry in result.results[0].entries}
    assert {name: entry.microseconds for name, entry in entries.items() if not entry.problem} == {
        "interpreter": 40,
        "cuBLAS": 20,
    }
    text = io.StringIO()
    report.print_report(result, Console(file=text, width=200))
    for words in ("a card", "geometric mean 0.50×", "slower in 2", "not installed", "wrong: ", "no such loop"):
        assert words in text.getvalue()
    report.write_json(result, tmp_path / "out.json")
    report.write_plot(result, tmp_path / "out.png")
    assert json.loads((tmp_path / "out.json").read_text())["results"][0]["entries"][0]["speedup"] == 0.5
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_files_examples_are_cases(no_clock, tmp_path):
    source = (ROOT / "examples/rms_norm.tile").read_text().replace("Rows=8192, Width=4096", "Rows=3, Width=40")
    (tmp_path / "small.tile").write_text(source)
    (result,) = bench.bench(example_cases(tmp_path / "small.tile"), ["triton"], jobs=0).results
    assert (result.case, result.entries[0].microseconds) == ("rms_norm Rows=3 Width=40", 40)
    assert "warps=" in result.entries[0].schedule


@pytest.fixture
def private_matmul(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    return tilec.load(shutil.copy(ROOT / "kernels/matmul.tile", tmp_path)).matmul


def test_the_search_stores_the_fastest_that_is_right(private_matmul, monkeypatch):
    from tilec.backends import triton

    definition = private_matmul.definition
    call, problem = example_call(definition, definition.examples[0], {"M": 40, "N": 24, "K": 32})
    wrong, crashing, right = (plan(call, "triton", Target(), f"m={m} n=16")[1] for m in (16, 32, 64))
    load = triton.load

    def loading(variant, schedule):
        run = load(variant, schedule)
        return (lambda *arguments, **options: 2 * run(*arguments, **options)) if schedule == wrong else run

    def measure(context, schedules):
        return [{wrong: 1, right: 2}.get(each, 3) / (each != crashing) for each in schedules]

    monkeypatch.setattr(triton, "load", loading)
    monkeypatch.setattr(triton, "candidates", lambda *_: [wrong, crashing, right], raising=False)
    monkeypatch.setattr(tune, "_measure", measure)
    tuning = tune.search(call, problem, "triton", CPU, Workers(0, 60))
    assert (tuning.schedule, tuning.microseconds, len(tuning.rejected)) == (right, 2, 2)
    assert plan(call, "triton", Target())[1] == right


@pytest.mark.gpu
def test_tuning_leaves_the_callers_tensors_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tune, "search", partial(tune.search, most=3))
    kernel = tilec.load(shutil.copy(ROOT / "kernels/gdn_decode.tile", tmp_path)).gdn_decode
    q, k, v = torch.randn(3, 4, 1, 2, 128, device="cuda").bfloat16()
    a, b = torch.randn(2, 4, 2, device="cuda")
    pool = torch.randn(4, 2, 128, 128, device="cuda")
    before = pool.clone()
    tuning = tilec.tune(kernel, q, k, v, a, b, a[0], b[0], pool, torch.arange(4, device="cuda"), scale=0.1)
    assert torch.equal(pool, before)
    assert tuning.path.parent == tmp_path / "schedules" and not tuning.rejected
