import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilec
from tilec.cli import main
from tilec.harness.bundle import bundle
from tilec.harness.problems import small_problems

ROOT = Path(__file__).parents[2]
MATMUL, GATED = str(ROOT / "kernels/matmul.tile"), str(ROOT / "kernels/dual_gemm.tile")


@pytest.mark.parametrize("backend", ["triton", "cutedsl"])
def test_source_has_a_function_for_each_kernel(backend, tmp_path):
    assert main(["compile", MATMUL, "--backend", backend, "--arch", "sm_90a", "-o", str(tmp_path / "out.py")]) == 0
    tree = ast.parse((tmp_path / "out.py").read_text())
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    assert {"matmul", "batched_matmul"} <= set(names) and len(set(names)) == len(names)


def test_bundled_kernels_keep_their_own_helpers():
    template = (
        "import math\nSIZE = {1}\ndef launch(é=0):\n    return é + SIZE  # launch\ndef {0}():\n    return launch()\n"
    )
    source, scope = bundle({name: template.format(name, size) for name, size in [("f", 1), ("g", 2)]}), {}
    exec(source, scope)
    assert (scope["f"](), scope["g"](), source.count("import math"), source.count("# launch")) == (1, 2, 1, 2)


def test_binaries_go_to_a_folder(tmp_path):
    for emit in ("ptx", "cubin"):
        arguments = ["--backend", "triton", "--arch", "sm_80", "--emit", emit, "-o", str(tmp_path / emit)]
        assert main(["compile", GATED, *arguments]) == 0
    (ptx,), (cubin,) = (tmp_path / "ptx").iterdir(), (tmp_path / "cubin").iterdir()
    assert ".target sm_80" in ptx.read_text() and cubin.read_bytes().startswith(b"\x7fELF")


def test_set_and_schedule_reach_the_code(capsys):
    settings = ["--backend", "triton", "--set", "M=512", "--set", "activation=tc.gelu", "--schedule", "m=32"]
    assert main(["explain", GATED, *settings]) == 0
    assert "m=32" in capsys.readouterr().out
    assert main(["compile", GATED, *settings, "--emit", "ir"]) == 0
    assert "gelu" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "absent.tile"], "there is no file absent.tile"),
        (["compile", MATMUL, "--kernel", "gemm"], "the kernels are matmul, batched_matmul"),
        (["compile", MATMUL, "--set", "Q=1"], "cannot change 'Q'"),
        (["compile", MATMUL, "--set", "M=-1"], "at least 0"),
        (["compile", MATMUL, "--arch", "hopper"], "not an architecture"),
        (["compile", MATMUL, "--example", "3"], "no example 3"),
        (["compile", MATMUL, "--backend", "triton", "--emit", "cubin"], "-o FOLDER"),
        (["compile", MATMUL, "--backend", "triton", "--schedule", "rows=8"], "no such loop"),
        (["compile", MATMUL, "--backend", "triton", "-o", str(ROOT)], "Is a directory"),
        (["bench", "gemm"], "no workload 'gemm'"),
        (["bench", "matmul:^3x"], "no case of matmul"),
    ],
)
def test_a_mistake_exits_1_with_a_message(arguments, message, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.py", "def f(:\n", "a.py:1:7"),
        ("a.py", "x = 1\ny = z\n", "a.py:2: NameError"),
        ("a.tile", "import tilec as tc\n", "has no kernel"),
        ("a.tile", "import tilec as tc\n@tc.kernel\ndef f(x: tc.Tensor[4]):\n    return x\n", "has no example"),
    ],
)
def test_a_bad_file_is_a_message(tmp_path, capsys, name, text, message):
    (tmp_path / name).write_text(text)
    assert main(["compile", str(tmp_path / name)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine with no GPU")
def test_with_no_gpu_each_command_says_what_it_cannot_do(capsys):
    assert main(["verify", GATED, "--backend", "cutedsl"]) == 1
    assert "not run: cutedsl: it needs tensors on an NVIDIA GPU" in capsys.readouterr().out
    for command in (["bench", "overhead"], ["tune", GATED]):
        assert main(command) == 1
        assert "GPU" in capsys.readouterr().err


@pytest.mark.parametrize("path", [*ROOT.glob("kernels/*.tile"), *ROOT.glob("examples/*.tile")], ids=lambda p: p.name)
def test_the_library_and_the_examples_verify(path, capsys):
    """The library meets every backend in tests/library, so here only its examples' declarations are at stake."""
    is_long = path.parent.name == "kernels" or path.stem in ("moe", "paged_decode", "quantised")
    backends = ["--backend", "interpreter"] if is_long else []
    assert main(["verify", str(path), "--jobs", "0", "--small", *backends]) == 0, capsys.readouterr().out
    assert re.search(r"\d+ passed, 0 failed", capsys.readouterr().out)


def test_verify_in_child_processes():
    command = [sys.executable, "-m", "tilec", "verify", "examples/quick_start.py", "--jobs", "1", "--backend", "triton"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and " passed, 0 failed" in done.stdout, done.stdout + done.stderr


@pytest.mark.gpu
def test_bench_writes_its_files(tmp_path):
    files = ["--json", str(tmp_path / "out.json")]
    assert main(["bench", "matmul:^128x5376x4096", "overhead", "--peers", "cublas,torch", "--jobs", "2", *files]) == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [len([e for e in result["entries"] if e["microseconds"] > 0]) for result in results] == [2, 2]


def test_verify_gives_a_loop_with_loaded_bounds_several_tiles():
    definition = tilec.load(ROOT / "examples/experts.tile").experts.definition
    sizes = small_problems(definition, definition.examples[0])["odd"].sizes
    assert sizes["Routed"] > 128 * sizes["E"]
