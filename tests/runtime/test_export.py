"""What `compile -o` and `export` write must run where tilec, and for an export CuTe DSL too, cannot be imported."""

import itertools
import json
import platform
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad

import tilec
from tilec.cli import main
from tilec.export.loader import cpu_features

SOURCE = """
import tilec as tc

M, N, K = tc.dims("M N K")

@tc.kernel
@tc.example(M=512, N=256, K=128, dtype=tc.bf16, bias=None)
@tc.example(M=8, N=256, K=128, dtype=tc.f16, function=tc.tanh)
def layer(
    x: tc.Tensor[M, K], w: tc.Tensor[K, N], bias: tc.Tensor[N] | None = None, *, function: tc.Const = tc.abs
):
    out = tc.empty([M, N], x.dtype)
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        acc = tc.zeros([m, n])
        for k in tc.tiles(K):
            acc += x[m, k] @ w[k, n]
        out[m, n] = function(acc if bias is None else acc + bias[n])
    return out
"""
OPERANDS = "x, w = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in [(70, 40), (40, 24)])"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "layer.tile"
    path.write_text(SOURCE)
    return path


@pytest.fixture(scope="module")
def exported(source):
    assert main(["export", str(source), "--schedule", "split=1", "-o", str(source.with_name("built"))]) == 0
    return source.with_name("built")


def run_without(modules, folder, code):
    script = f"import sys, torch\nsys.modules.update(dict.fromkeys({modules}))\n{code}"
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize(
    ("backend", "place"),
    [("triton", "cpu"), *(pytest.param(backend, "cuda", marks=pytest.mark.gpu) for backend in ("triton", "cutedsl"))],
)
def test_compiled_source_runs_without_tilec(source, backend, place, tmp_path, monkeypatch):
    arguments = ["--backend", backend, "--example", "2", "--set", "function=tc.abs", "-o", str(tmp_path / "out.py")]
    if place == "cpu":  # Triton's own interpreter has no overlapped launch
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        arguments += ["--schedule", "overlap_launch=false"]
    assert main(["compile", str(source), *arguments]) == 0
    code = f"""
from out import layer
device = {place!r}
{OPERANDS}
x, w = x.half(), w.half()
assert torch.equal(layer(x, w, w[0]), (x @ w + w[0]).abs())
"""
    run_without(["tilec"], tmp_path, code)


@pytest.mark.gpu
def test_an_export_runs_without_tilec_or_a_compiler(exported):
    code = f"""
from built import layer
device = "cuda"
{OPERANDS}
with torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda.synchronize()
    assert torch.equal(layer(x, w), (x @ w).abs())
    x, w = x.half(), w.half()
    torch.testing.assert_close(layer(x, w, w[0], function="tc.tanh"), (x @ w + w[0]).tanh())
"""
    run_without(["tilec", "cutlass", "triton"], exported.parent, code)


def test_an_export_loads_without_tilec_or_a_compiler(exported):
    code = """
import inspect, pickle, built
assert pickle.loads(pickle.dumps(built.layer)) is built.layer
print(inspect.signature(built.layer))
try:
    built.layer(torch.ones(2, 8), torch.ones(8, 8))
except RuntimeError as error:
    print(error)
"""
    printed = run_without(["tilec", "cutlass", "triton"], exported.parent, code)
    assert (
        "(x, w, bias=None, *, function='tc.abs')" in printed and "for sm_90a, and these tensors are on cpu" in printed
    )


class OnGpu(torch.Tensor):
    """Passes the host code's checks, so that a call gets as far as the compiled launch, which refuses it."""

    device, is_cuda = torch.device("cuda:0"), True


def test_a_call_reaches_the_variant_that_fits(exported, monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, dtype, device: empty(size, dtype=dtype))
    monkeypatch.setattr(torch.cuda, "device_of", lambda _: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    x, layer = torch.ones(8, 8).half().as_subclass(OnGpu), tilec.load(exported).layer
    with pytest.raises(tilec.BackendError, match="exported for sm_90a, and these tensors are on sm_80"):
        layer(x, x)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with pytest.raises(ValueError, match=r"(?s)function must be 'tc.tanh'.*x must be a bfloat16 tensor"):
        layer(x, x)
    with pytest.raises(ValueError, match=r"bias: Tensor\(.*float16\).*expected device_type=cuda"):
        layer(x, x, x[0], function=tilec.tanh)
    with pytest.raises(ValueError, match="`w` must be a dense tensor"):
        layer(x, x._neg_view())
    with forward_ad.dual_level(), pytest.raises(ValueError, match="`w` has a tangent"):
        layer(x, forward_ad.make_dual(x, torch.ones(8, 8).half()).as_subclass(OnGpu))


def test_host_code_is_for_the_baseline_processor_or_says_what_it_needs(exported):
    import cutlass

    needed = json.loads((exported / "manifest.json").read_text())["cpu_features"]
    if cutlass.__version__.startswith("4.8."):
        assert needed == sorted(cpu_features()) != []
        return
    assert needed == []
    if platform.machine() == "x86_64":  # objdump comes with the linker that exporting needs
        command = ["objdump", "-d", "--no-show-raw-insn", *exported.glob("variant_*.so")]
        mnemonics = set(re.findall(r":\t(\w+)", subprocess.check_output(command, text=True)))
        assert "mov" in mnemonics
        assert not [name for name in mnemonics if re.match("v|(sh[lr]|sar|mul|ror)x|andn$", name)]  # AVX and BMI


def test_a_compiled_launch_is_not_shared_between_toolchains(monkeypatch):
    import cutlass

    from tilec.backends.cutedsl import build

    keys = []
    monkeypatch.setattr(build, "cached_file", lambda key, *_: keys.append(repr(key)))
    for version, cuda, features in itertools.product(("4.8.1", "4.9.0"), (12, 13), ({"avx2"}, {"avx2", "avx512f"})):
        monkeypatch.setattr(cutlass, "__version__", version)
        monkeypatch.setattr(cutlass, "CUDA_VERSION", SimpleNamespace(major=cuda, minor=1))
        monkeypatch.setattr(build, "cpu_features", features.copy)
        build.artefact("source", 0, ".o")
    assert [keys.index(key) for key in keys] == [0, 1, 2, 3, 4, 4, 6, 6]  # only 4.8 builds for the local processor


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "in format 2"),
        ({"host": "vax"}, "exported on vax"),
        ({"cpu_features": ["avx4096"]}, "a processor with avx4096, which this one lacks"),
    ],
)
def test_another_format_or_machine_is_refused(exported, tmp_path, change, message):
    (tmp_path / "manifest.json").write_text(json.dumps(json.loads((exported / "manifest.json").read_text()) | change))
    with pytest.raises(tilec.BackendError, match=message):
        tilec.load(tmp_path)


def test_only_an_earlier_export_is_replaced(source, exported, tmp_path, capsys, monkeypatch):
    folder = shutil.copytree(exported, tmp_path / "again")
    command = ["export", str(source), "--schedule", "split=1", "--example", "1", "-o", str(folder)]
    assert main(command) == 0 and len(list(folder.glob("variant_*.py"))) == 1
    before = sorted(folder.iterdir())
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main(command) == 1 and "needs a C compiler" in capsys.readouterr().err
    assert sorted(folder.iterdir()) == before and list(tmp_path.iterdir()) == [folder]
    (folder / "notes.txt").write_text("mine")
    assert main(command) == 1 and "holds notes.txt" in capsys.readouterr().err
