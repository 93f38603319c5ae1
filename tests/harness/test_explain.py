"""`tilec explain` opens with what a user can act on."""

import re
import subprocess
from pathlib import Path

import pytest

from tilec.cli import main

ROOT = Path(__file__).parents[2]
BACKENDS = pytest.mark.parametrize("backend", ["cutedsl", "triton"])
KERNELS = """import tilec as tc

M, N, K = tc.dims("M N K")


@tc.kernel
@tc.example(M=4096, N=4096, dtype=tc.bf16, picks=tc.draw(tc.i32, low=0, high=N))
def pick_columns(x: tc.Tensor[M, N], picks: tc.Tensor[N], function: tc.Const = tc.abs):
    out = tc.empty([M, N], x.dtype)
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        out[m, n] = function(x[m, picks[n]].to(tc.f32))
    for m in tc.grid(M - M):
        out[m, 0] = 0.0
    return out


@tc.kernel
@tc.example(M=64, N=64, K=65536, dtype=tc.f32)
def fading_maximum(a: tc.Tensor[M, K], b: tc.Tensor[K, N]):
    out = tc.empty([M, N], a.dtype)
    for m, n in tc.grid(tc.tiles(M, size=32), tc.tiles(N, size=32)):
        best = tc.zeros([m, n])
        for k in tc.tiles(K, size=16):
            best = tc.maximum(best * 0.5, a[m, k] @ b[k, n])
        out[m, n] = best
    return out


@tc.kernel
@tc.example(M=8192, N=4096, dtype=tc.bf16)
def by_element(x: tc.Tensor[M, N]):
    for m, n in tc.grid(M, N):
        x[m, n] *= 2


@tc.kernel
@tc.example(M=4096, N=4096, K=4096, dtype=tc.bf16, scales=tc.f32)
def scaled_blocks(a: tc.Tensor[M, K], b: tc.Tensor[N, K], scales: tc.Tensor[M, K // 64], edit: tc.Const = None):
    out, partial = tc.empty([M, N], a.dtype), tc.empty([K // 64, M, N], a.dtype)
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        acc = tc.zeros([m, n])
        for k in tc.tiles(K, size=64):
            rows = tc.abs(a[m, k]).to(a.dtype) if edit == 1 else a[m, k]
            if edit != 2 or scales[0, k.id] > 0:
                acc += (rows @ b[n, k].T) * scales[m, k.id][:, None]
            if edit == 3:
                partial[k.id, m, n] = acc
        out[m, n] = acc
    return out, partial


@tc.kernel
@tc.example(M=65536, N=1024, dtype=tc.bf16)
def column_totals(x: tc.Tensor[M, N]):
    out = tc.zeros([N], tc.f32)
    for m in tc.grid(tc.tiles(M)):
        tc.atomic_add(out[:], tc.sum(x[m, :], axis=0))
    return out


@tc.kernel
@tc.example(M=4, N=65536, links=tc.draw(tc.i64, low=0, high=N))
def chased(links: tc.Tensor[N], visits: tc.Tensor[M, N]):
    for i in tc.grid(M):
        at = links[i]
        for _ in range(N):
            tc.atomic_add(visits[i, at], 1.0)
            at = links[at]
"""


@pytest.fixture
def summary(tmp_path, capsys):
    def explained(kernel, backend, *flags, file=tmp_path / "kernels.tile"):
        assert main(["explain", str(file), "--kernel", kernel, "--backend", backend, "--arch", "sm_90a", *flags]) == 0
        return capsys.readouterr().out.split("\n\n")[1]

    (tmp_path / "kernels.tile").write_text(KERNELS)
    return explained


@BACKENDS
def test_a_large_product_is_bound_by_the_tensor_cores_and_loses_nothing(backend, summary):
    text = summary("matmul", backend, "--schedule", "m=128 n=256 k=64 warps=8", file=ROOT / "kernels/matmul.tile")
    assert 140 < float(re.search(r"predicted (\d+) µs, bound by the tensor cores", text)[1]) < 260
    assert "512" in text and "3.88 waves, at 1 on each of 132" in text
    assert "no spills" in text and "slow" not in text


@BACKENDS
def test_a_gather_along_rows_is_blamed(backend, summary):
    text = summary("pick_columns", backend, "--schedule", "m=1 n=256 warps=4")
    assert "bound by memory bandwidth" in text and "65536 blocks of 128 threads" in text and "no spills" in text
    assert re.findall("slow: (.*)", text) == [
        "line 11: this load cannot move 16 bytes at a time: axis 1 of `x`, which has the stride of 1, is gathered"
    ]
    assert "launch 1 (line 12): not launched at these sizes" in text


def test_rows_that_triton_cannot_pipeline_are_blamed(summary):
    text = summary("matmul", "triton", "--set", "K=4097", file=ROOT / "kernels/matmul.tile")
    assert "`a` is loaded without a pipeline: its rows are not known to start at multiples of 4 bytes" in text


@BACKENDS
def test_an_idle_gpu_and_a_dot_without_tensor_cores(backend, summary):
    text = summary("fading_maximum", backend)
    assert "line 21: 128 multiprocessors are idle" in text
    assert "line 24: this f32 dot runs without tensor cores" in text


@BACKENDS
def test_a_grid_of_scalars_is_blamed_unless_it_is_small(backend, summary):
    text = summary("by_element", backend)
    assert float(re.search(r"at least (\d+) µs", text)[1]) > 1000
    assert "slow: line 32: each load and store moves at most 1 element" in text
    assert "slow" not in summary("by_element", backend, "--set", "M=1")


@BACKENDS
def test_registers_and_spills_are_those_of_the_cubin(backend, summary, tmp_path):
    flags = ["--schedule", "m=128 n=128 k=16 warps=4 blocks=4"]
    text = summary("matmul", backend, *flags, file=ROOT / "kernels/matmul.tile")
    command = ["compile", str(ROOT / "kernels/matmul.tile"), "--kernel", "matmul", "--backend", backend]
    assert main([*command, "--arch", "sm_90a", "--emit", "cubin", "-o", str(tmp_path / "out"), *flags]) == 0
    cuobjdump = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/cuobjdump"
    dump = subprocess.run([cuobjdump, "-res-usage", *(tmp_path / "out").iterdir()], capture_output=True, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump.stdout).groups()
    assert f"{registers} registers a thread" in text and f" {stack} bytes spilled" in text
    assert "do not fit in registers" in text


@BACKENDS
def test_atomics_that_take_turns_are_blamed(backend, summary):
    text = summary("column_totals", backend, "--schedule", "m=2")
    assert "bound by atomics on the same elements" in text and "slow: line 57: 32768 iterations take turns" in text


def test_atomics_whose_address_a_loop_carries_are_not(summary):
    text = summary("chased", "triton")
    assert "at least" in text and "the same elements" not in text


def test_a_choice_that_gave_way_is_named(capsys):
    file = str(ROOT / "kernels/benchmarks/everyday.tile")
    assert main(["explain", file, "--kernel", "int8_gemm", "--backend", "cutedsl", "--arch", "sm_90a"]) == 0
    _, summary, replaced, *_ = capsys.readouterr().out.split("\n\n")
    assert "no spills" in summary and re.search(r"choice was --schedule 'm=.*\n.* launch 0 spills \d+ bytes", replaced)


def test_a_sines_table_is_no_spill(summary):
    assert "no spills" in summary("pick_columns", "triton", "--set", "function=tc.sin", "--schedule", "m=1 n=128")


def test_an_amd_kernels_registers_are_read_too(tmp_path, capsys):
    (tmp_path / "kernels.tile").write_text(KERNELS)
    assert main(["explain", str(tmp_path / "kernels.tile"), "--kernel", "pick_columns", "--arch", "gfx942"]) == 0
    assert re.search(r"\d+ registers a thread, no spills", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("edit", "schedule", "reason"),
    [
        (0, "m=64 n=64", None),
        (0, "m=64 n=192", "a second product would not fit the registers"),
        (0, "m=64 n=64 stages=1", "the schedule has one stage"),
        (1, "m=64 n=64", "an operand is computed in the loop"),
        (2, "m=64 n=64", "line 44 branches in the loop"),
        (3, "m=64 n=64", "line 47 stores in the loop"),
    ],
)
def test_a_product_that_the_next_does_not_overlap(edit, schedule, reason, summary):
    text = summary("scaled_blocks", "cutedsl", "--set", f"edit={edit}", "--schedule", f"{schedule} warps=4 blocks=1")
    found = re.findall("line 45: the tensor cores wait while this product is added to its sum: (.*)", text)
    assert [each[: len(reason or "")] for each in found] == [reason] * bool(reason)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ((), None),
        (("--schedule", "lookahead=false"), "the schedule leaves out `lookahead=true`"),
        (("--set", "K=256"), "the tiles of both would not fit"),
    ],
)
def test_a_recurrence_that_does_not_look_ahead(flags, reason, summary):
    text = summary("gdn_on_chip", "cutedsl", *flags, file=ROOT / "kernels/gdn_on_chip.tile")
    assert ("dots that need no state wait" in text) == bool(reason) and (reason or "") in text


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("edit='scaled'", None),
        ("edit='squared'", "which is made before the loop"),
        ("edit='late'", "which loads for the others"),
    ],
)
def test_dots_that_are_held_back_by_how_they_are_written(setting, reason, summary):
    text = summary("projected_keys", "cutedsl", "--set", setting, file=ROOT / "tests/cutedsl/recurrences.tile")
    assert ("dots that need no state wait" in text) == bool(reason) and (reason or "") in text


def test_dots_that_the_assembler_serialises(summary):
    options = ("--schedule", "m=192 n=256 warps=12", "--set", "D=128")
    text = summary("attention", "cutedsl", *options, file=ROOT / "kernels/benchmarks/attention.tile")
    assert "the assembler waits for each instruction of every dot" in text
