"""The library compiles with the Triton and CuTe DSL that are installed. `./dev oldest` repeats it with the oldest."""

import os
from importlib import import_module
from pathlib import Path

import pytest

from tilec.cli import main

SOURCES = sorted((Path(__file__).parents[1] / "kernels").glob("*.tile"))
if os.environ.get("TILEC_EXPECTED_VERSIONS"):  # one file of each kind is enough to try another release of the tools
    KINDS = ("matmul", "dual_gemm", "scaled_gemm", "mamba2", "gdn_decode", "gdn_prefill", "gated_norm")
    SOURCES = [path for path in SOURCES if path.stem in KINDS]


@pytest.mark.parametrize("pin", os.environ.get("TILEC_EXPECTED_VERSIONS", "").split())
def test_the_release_that_was_asked_for_is_the_one_imported(pin):
    package, version = pin.split("==")
    assert import_module({"nvidia-cutlass-dsl": "cutlass"}.get(package, package)).__version__.startswith(version)


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
@pytest.mark.parametrize("backend", ["cutedsl", "triton"])
def test_the_library_compiles(backend, source, tmp_path):
    options = ["--backend", backend, "--arch", "sm_90a", "--emit", "cubin", "-o", str(tmp_path)]
    assert main(["compile", str(source), *options]) == 0
    assert {path.read_bytes()[:4] for path in tmp_path.iterdir()} == {b"\x7fELF"}
