"""Everything but the clock: a stand-in takes the place of the GPU's timing."""

import io
import json
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from rich.console import Console

import tilec
from tilec.cli import main
from tilec.harness import bench, commands, report, startup, timing, tune
from tilec.harness.example_cases import example_cases
from tilec.harness.jobs import problem_job
from tilec.harness.problems import example_call
from tilec.kernels import benchmarks
from tilec.kernels.benchmarks import gemm
from tilec.runtime.launchers import plan
from tilec.schedule import format_schedule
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
    monkeypatch.setattr(
        timing, "device_microseconds", lambda replays, *_, **__: [40 / (1 + i) for i in range(len(replays))]
    )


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
    assert report.read_json([tmp_path / "out.json"]).results == result.results[:1]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_short_calls_are_also_timed_with_a_kernel_between_them(no_clock, monkeypatch, tmp_path):
    spaced = []
    monkeypatch.setattr(timing, "spacer", lambda device: lambda: spaced.append(device))
    monkeypatch.setattr(bench, "_SPACERS", 1)
    times = iter([[8, 10, 12], [12, 14, 14, 2], [80, 100, 120]])  # a short case, the same apart, and a long case
    monkeypatch.setattr(timing, "device_microseconds", lambda *_: next(times))
    case = gemm._matmul_case(40, 24, 72)
    result = bench.bench([case, replace(case, name="long")], ["interpreter", "triton"], peers=["cublas"], jobs=0)
    short, long = result.results
    assert len(spaced) == 3 * 2 + 1  # after each contender's call on each set of buffers, and alone
    assert [entry.apart for entry in short.entries] == [10, 12, 12]
    assert (short.speedup(short.entries[0]), short.speedup_apart(short.entries[0])) == (1.5, 1.2)
    assert [entry.apart for entry in long.entries] == [None] * 3
    text = io.StringIO()
    report.print_report(result, Console(file=text, width=200))
    assert re.search(r"interpreter +8.00 +12.00 +1.50 +\d+% +10.00 +1.20", text.getvalue())
    report.write_json(result, tmp_path / "out.json")
    assert report.read_json([tmp_path / "out.json"]).results == result.results


def test_the_backends_are_compared_with_each_other():
    def result(cutedsl, triton):
        return bench.Result(
            "w", "c", None, (bench.Entry("cutedsl", True, cutedsl), bench.Entry("triton", True, triton))
        )

    text = io.StringIO()
    found = bench.Report(timing.Roofline("a card", 1, 1), (result(10, 80), result(20, 10)), {})
    report.print_report(found, Console(file=text, width=200))
    assert "cutedsl beside triton, 2 of 2 cases: geometric mean 2.00×, worst 0.50×" in text.getvalue()


def test_a_files_examples_are_cases(no_clock, tmp_path):
    source = (ROOT / "examples/rms_norm.tile").read_text().replace("Rows=8192, Width=4096", "Rows=3, Width=40")
    (tmp_path / "small.tile").write_text(source)
    (result,) = bench.bench(example_cases(tmp_path / "small.tile"), ["triton"], jobs=0).results
    assert (result.case, result.entries[0].microseconds) == ("rms_norm Rows=3 Width=40", 40)
    assert "warps=" in result.entries[0].schedule


def test_a_start_is_timed_cold_and_warm_and_a_sweep_is_counted(no_clock, monkeypatch, tmp_path, capsys):
    for name in ("TILEC_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    transposed = partial(gemm._matmul_case, n=24, k=40, order="tn")  # so that the batch decides the alignment
    monkeypatch.setattr("tilec.kernels.benchmarks.startup.sweeps", lambda: [startup.Sweep("small", transposed, 3)])
    monkeypatch.setattr(startup, "BATCHES", (500, 502, 504, 512))
    monkeypatch.setattr(startup, "default_device", lambda: CPU)
    path = tmp_path / "out.json"
    assert main(["bench", "startup", "--backend", "triton", "--jobs", "0", "--json", str(path)]) == 0
    (found,), printed = report.read_json([path]).startups, capsys.readouterr().out
    assert 0 < found.passes < found.cold and found.warm > 0 and found.variants == 2
    assert re.search(rf"small +triton +{1e3 * found.cold:.0f} .* 2", printed)
    assert main(["bench", "--from", str(path)]) == 0 and capsys.readouterr().out == printed


@pytest.fixture
def private_matmul(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    return tilec.load(shutil.copy(ROOT / "kernels/matmul.tile", tmp_path)).matmul


def test_the_search_stores_the_fastest_that_is_right(private_matmul, monkeypatch, no_clock):
    from tilec.backends import triton

    definition = private_matmul.definition
    call, problem = example_call(definition, definition.examples[0], {"M": 40, "N": 24, "K": 32})
    wrong, crashing, right = (plan(call, "triton", Target(), f"m={m} n=16")[1] for m in (16, 32, 64))
    load = triton.load

    def loading(variant, schedule):
        def run(*arguments, **options):
            out = load(variant, schedule)(*arguments, **options)
            out[-1, -1] += 4 * (schedule == wrong)
            return out if options else {wrong: 1, right: 2}.get(schedule, 3) / (schedule != crashing)

        return run

    monkeypatch.setattr(triton, "load", loading)
    monkeypatch.setattr(triton, "candidates", lambda *_: [wrong, crashing, right], raising=False)
    monkeypatch.setattr(timing, "device_microseconds", lambda replays, *_, **__: [each[0] for each in replays])
    job = problem_job(call, problem, "triton", CPU)
    ((_, tuning),) = tune.search([job, replace(job)], tune.Settings(processes=0))
    assert (tuning.schedule, tuning.microseconds, len(tuning.rejected)) == (right, 2, 2)
    assert tuning.finalists == (format_schedule(right),)
    assert "out[39, 23]" in tuning.rejected[format_schedule(wrong)]
    assert plan(call, "triton", Target())[1] == right


def test_a_workload_is_tuned_into_a_folder(no_clock, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(benchmarks.WORKLOADS, "small", lambda: [gemm._matmul_case(m, 24, 32) for m in (8, 40)])
    monkeypatch.setattr(commands, "default_device", lambda: CPU)
    monkeypatch.setattr(tune, "require_gpu", lambda *_: None)
    files = ["-o", str(tmp_path), "--json", str(tmp_path / "times.json")]
    search = ["--backend", "triton", "--jobs", "0", "--candidates", "2", "--schedule", "n=16 k=16"]
    assert main(["tune", "small", *search, *files]) == 0, capsys.readouterr().out
    table = json.loads((tmp_path / "matmul.matmul.sm_90a.json").read_text())["schedules"]["triton"]
    tunings = json.loads((tmp_path / "times.json").read_text())["tunings"]
    assert [table[each["class"]] for each in tunings] == [each["best"] for each in tunings]
    assert [each["sizes"]["M"] for each in tunings] == [8, 40] and not tunings[0]["rejected"]
    assert "k=16" in list(tunings[0]["times"])[1]


@pytest.mark.gpu
def test_tuning_leaves_the_callers_tensors_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tune, "Settings", partial(tune.Settings, candidates=3))
    kernel = tilec.load(shutil.copy(ROOT / "kernels/gdn_decode.tile", tmp_path)).gdn_decode
    q, k, v = torch.randn(3, 4, 1, 2, 128, device="cuda").bfloat16()
    a, b = torch.randn(2, 4, 2, device="cuda")
    pool = torch.randn(4, 2, 128, 128, device="cuda")
    before = pool.clone()
    tuning = tilec.tune(kernel, q, k, v, a, b, a[0], b[0], pool, torch.arange(4, device="cuda"), scale=0.1)
    assert torch.equal(pool, before)
    assert tuning.path.parent == tmp_path / "schedules" and not tuning.rejected
