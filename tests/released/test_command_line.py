import re

import pytest

BUILD = "--arch sm_90a --kernel k --example 1 --set M=1 --set N=1 --schedule m=16"
RUN = "--jobs 0 --timeout 1.5"
BACKENDS = "--backend cutedsl --backend triton"
USES = [
    f"compile a.tile {BUILD} {BACKENDS} --emit source --emit ir --emit ptx --emit cubin -o out",
    f"explain a.tile {BUILD} {BACKENDS}",
    f"export a.tile b.py {BUILD} -o out",
    f"verify a.tile b.py --kernel k --set M=1 --schedule m=16 --small {RUN} {BACKENDS} --backend interpreter"
    " --backend simulator --arch sm_90a --arch sm_100a --arch sm_103a",
    f"tune a.tile matmul --kernel k --set M=1 --example 1 --candidates 4 --schedule m=16 --seconds 0.5 {RUN}"
    f" {BACKENDS} -o out --json out.json",
    f"bench matmul a.tile --list --schedule m=16 --peers none --seconds 0.5 {RUN} {BACKENDS} --json out.json"
    " --plot out.png --from a.json b.json",
    "cache show",
    "cache clear",
]
WORKLOADS = """
    matmul matmul-other matmul-unseen matmul-ladder dual_gemm dual_gemm-prefill matmul-fp8 dual_gemm-fp8 mamba2
    mamba2-options mamba2-length mamba2-training gdn_decode gdn_decode-options gdn_prefill gdn_prefill-options attention
    models overhead startup
""".split()
NORM = "examples/rms_norm.tile"


@pytest.mark.parametrize("use", USES, ids=lambda use: use.split()[0])
def test_the_flags_remain(use, command):
    """A value that a flag no longer takes is refused before `--help` is reached."""
    offered = re.findall(r"--?[\w-]+", command(*use.split(), "--help"))
    assert {word for word in use.split() if word.startswith("-")} <= set(offered)


def test_the_workloads_remain(command):
    assert set(WORKLOADS) <= {line.partition(":")[0] for line in command("bench", "--list", *WORKLOADS).splitlines()}


def test_the_tutorials_commands(command, tmp_path):
    assert " passed, 0 failed" in command("verify", "programs/tutorial.py", "--jobs", 0, "--backend", "interpreter")
    assert "log_softmax" in command("explain", "programs/tutorial.py")
    command("compile", "programs/tutorial.py", "--backend", "triton", "-o", tmp_path / "out.py")
    assert "def log_softmax(x, temperature" in (tmp_path / "out.py").read_text()


@pytest.mark.parametrize(("arch", "module"), [("sm_90a", "cutlass"), ("sm_80", "triton"), ("gfx942", "triton")])
def test_an_architecture_keeps_its_default_backend(arch, module, command):
    assert f"import {module}" in command("compile", NORM, "--arch", arch, "--set", "Rows=8,Width=64")


def test_a_mistake_exits_1(command):
    command("compile", "absent.tile", status=1)
    command("compile", NORM, "--no-such-flag", status=1)


def test_the_cache_is_where_the_variable_says(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path))
    assert str(tmp_path) in command("cache")
