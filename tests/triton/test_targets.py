"""The library through Triton, compiled with no GPU, and the decisions that make it fast."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.triton.compiled import compile_text, planned
from tilec import BackendError, ScheduleError
from tilec.backends import triton
from tilec.harness.problems import example_call
from tilec.language import load_file
from tilec.runtime.devices import target_named
from tilec.schedule import Schedule
from tilec.variant import Target, describe

pytest.importorskip("triton")

KERNELS = Path(__file__).parents[2] / "kernels"
TENSOR_CORES = {"sm_80": "mma.sync", "sm_90a": "wgmma.mma_async", "sm_100a": "tcgen05.mma", "gfx942": "v_mfma"}
PRODUCT = """
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        acc = tc.zeros([m, n])
        for k in tc.tiles(K):
            acc += a[m, k] @ b[n, k].T
        out[m, n] = acc
"""
MATRICES = "a: tc.Tensor[M, K], b: tc.Tensor[N, K], out: tc.Tensor[M, N]"
SQUARE = dict.fromkeys(("a", "b", "out"), (4096, 4096))


@pytest.mark.parametrize("arch", TENSOR_CORES)
@pytest.mark.parametrize("name", ["matmul", "dual_gemm", "gdn_decode", "mamba2"])
def test_the_library_compiles_within_shared_memory(name, arch):
    definition = load_file(KERNELS / f"{name}.tile")[name]
    call, _ = example_call(definition, definition.examples[0], {"M": 2048} if name == "dual_gemm" else {})
    variant = describe(call.program, call.arguments, target_named(arch))
    binaries = triton.binaries(variant, triton.choose_schedule(variant, call.sizes, Schedule()))
    assert {binary.code[:4] for binary in binaries} == {b"\x7fELF"}
    if name == "gdn_decode":
        assert re.search(r"ld\.global\.v4|_load_dwordx4", binaries[0].assembly)
    else:
        assert any(TENSOR_CORES[arch] in binary.assembly for binary in binaries)


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float8_e4m3fn, "e4m3")])
def test_an_aligned_product_is_fed_by_tma_and_waits_for_the_launch_before(dtype, name):
    ptx = compile_text(PRODUCT, MATRICES, dtype=dtype, **SQUARE)["ptx"]
    assert re.search(rf"wgmma\.mma_async\S*\.{name}\.{name}", ptx)
    assert ptx.index("griddepcontrol.wait") < ptx.index("cp.async.bulk.tensor")


def test_an_unaligned_product_is_slower_and_says_why():
    shapes = {"a": (64, 67), "b": (64, 67), "out": (64, 64)}
    explained = triton.explain(*planned(PRODUCT, MATRICES, dtype=torch.bfloat16, **shapes))
    assert "not aligned to 16 bytes" in explained and "TMA" not in explained


def test_a_loops_vector_is_loaded_an_iteration_early_and_computed_once():
    body = PRODUCT.replace("a[m, k] @", "(a[m, k] * tc.tanh(gate[k])).to(a.dtype) @")
    shapes = {**SQUARE, "gate": (4096,)}
    arguments = (body, f"{MATRICES}, gate: tc.Tensor[K]", "m=64 n=64 k=64 warps=4 stages=2")
    code = compile_text(*arguments, dtype=torch.bfloat16, **shapes)
    assert re.search(r"scf\.for .*tensor<64xbf16", code["ttgir"])
    assert code["ptx"].count("ex2.approx") == 1


@pytest.mark.parametrize(
    ("schedule", "arch", "message"),
    [
        ("cluster=2", "sm_90a", "has no clusters"),
        ("pingpong=1", "sm_90a", "has no ping-pong"),
        ("warps=12", "sm_90a", "power of two"),
        ("overlap_launch=1", "sm_80", "no overlapped launches"),
        ("m=2048 n=1024", "sm_90a", "more than Triton's"),
        ("m=64 n=64 k=256 stages=8", "sm_90a", r"needs \d+ bytes of shared memory"),
    ],
)
def test_a_schedule_that_cannot_be_met_is_refused_at_its_line(schedule, arch, message):
    with pytest.raises(ScheduleError, match=message) as caught:
        triton.binaries(*planned(PRODUCT, MATRICES, schedule, arch, torch.bfloat16, **SQUARE))
    assert caught.value.location.line


HELD = """
    for m in tc.grid(tc.tiles(M)):
        held, total = x[m, :], tc.zeros([m])
        for n in tc.tiles(K):
            total += tc.max(held @ w[n, :].T, axis=1)
        out[m] = total + EXTRA
"""


@pytest.mark.parametrize(
    ("schedule", "extra", "by_tma"),
    [("m=64", "0", True), ("m=32", "0", False), ("m=64 persistent=true", "0", False), ("m=64", "held[:, 0]", False)],
)
def test_a_large_tile_that_only_a_loops_dots_read_is_loaded_by_tma(schedule, extra, by_tma):
    signature = "x: tc.Tensor[M, N], w: tc.Tensor[K, N], out: tc.Tensor[M]"
    shapes = {"x": (512, 256), "w": (512, 256), "out": (512,)}
    launch = planned(
        HELD.replace("EXTRA", extra), signature, f"{schedule} n=64 stages=2 split=1", dtype=torch.bfloat16, **shapes
    )
    assert ("from x by TMA" in triton.explain(*launch)) == by_tma
    assert triton.binaries(*launch)


def test_eight_bits_are_refused_before_ada():
    with pytest.raises(BackendError, match="e4m3 needs sm_89"):
        triton.emit(*planned(PRODUCT, MATRICES, "", "sm_80", torch.float8_e4m3fn, **SQUARE))


def test_the_source_stands_alone_and_checks_its_arguments(tmp_path):
    source = triton.emit(*planned(PRODUCT, MATRICES, dtype=torch.bfloat16, **SQUARE))
    assert not re.search(r"^\s*(import|from) tilec", source, re.MULTILINE)
    (tmp_path / "emitted.py").write_text(source)
    a = torch.zeros(16, 16, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="axis 0 of b must be a multiple of 8"):
        runpy.run_path(str(tmp_path / "emitted.py"))["kernel"](a, a.T, a.clone())


def test_a_large_f32_product_gives_each_thread_many_elements():
    _, schedule = planned(PRODUCT, MATRICES, **SQUARE)
    assert schedule.tiles["m"] * schedule.tiles["n"] >= 64 * 32 * schedule.grid(0).warps


@pytest.mark.parametrize(("arch", "instruction"), [("gfx942", r"v_mfma\w+xf32"), ("gfx950", r"v_mfma\w+bf16")])
def test_tf32_uses_the_tensor_cores_of_amd(arch, instruction):
    body = PRODUCT.replace("a[m, k] @ b[n, k].T", 'tc.dot(a[m, k], b[n, k].T, precision="tf32")')
    launch = planned(body, MATRICES, "m=32 n=32 k=32", arch, **dict.fromkeys(SQUARE, (32, 32)))
    assert re.search(instruction, triton.binaries(*launch)[0].assembly)
    a, b, out = torch.randn(3, 32, 32)
    triton.load(*launch)(a, b, out)
    torch.testing.assert_close(out, a @ b.T, atol=0.05, rtol=0)


def test_gfx950_has_its_own_limits():
    assert target_named("gfx950") == Target("gfx950", 256, 160 * 1024)


REMAINDER = ("for m in tc.grid(tc.tiles(M)):\n    x[m] = x[m] % 0.3 + 5.5 % (x[m] + 1)", "x: tc.Tensor[M]")


@pytest.mark.parametrize("arch", [*TENSOR_CORES, "gfx950"])
def test_a_float_remainder_comes_from_the_targets_device_library(arch):
    assert re.search(r"__nv_fmodf|__ocml_fmod_f32", compile_text(*REMAINDER, "m=128", arch, x=(128,))["ttir"])


def test_a_module_with_a_float_remainder_runs_in_tritons_own_interpreter(tmp_path):
    (tmp_path / "emitted.py").write_text(triton.emit(*planned(*REMAINDER, "overlap_launch=false", x=(3,))))
    use = "import torch, emitted; x = torch.tensor([-2.5, 1.0, 3e7]); emitted.kernel(x); print(*x.tolist())"
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", use], cwd=tmp_path, env=environment, capture_output=True, text=True)
    divisor = torch.tensor(0.3).item()
    expected = [x % divisor + 5.5 % (x + 1) for x in (-2.5, 1.0, 3e7)]
    assert [float(each) for each in done.stdout.split()] == pytest.approx(expected, rel=1e-6), done.stderr


def test_the_backends_own_passes_are_verified(monkeypatch):
    launch = planned(PRODUCT, MATRICES, "m=64 n=64 k=64", dtype=torch.bfloat16, **SQUARE)
    monkeypatch.setattr("tilec.backends.triton.plan.pin_vectors", lambda body, loaded: body[1:])
    with pytest.raises(BackendError, match="after `pin_vectors`: .* not defined"):
        triton.emit(*launch)
