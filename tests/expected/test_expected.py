"""The plans and modules of the main kernels are as checked in beside this file. `./dev expected` writes them anew.

A change to the compiler then shows in the diff of what it generates.
"""

import re
from pathlib import Path

import pytest

from tilec.backends.cutedsl.emit.module import ENTRY_HEADING, LIBRARY_HEADING
from tilec.cli import main

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
KERNELS = {
    "matmul": "kernels/matmul.tile",
    "dual_gemm": "kernels/dual_gemm.tile",
    "gdn_decode": "kernels/gdn_decode.tile",
    "mamba2": "kernels/mamba2.tile",
    "flash_attention": "examples/flash_attention.tile",
}
CASES = [*((name, "sm_90a") for name in KERNELS), ("matmul", "sm_100a"), ("flash_attention", "sm_100a")]


def without_device_library(printed):
    """That is a copy of files in emit/device, as are the imports that it needs."""
    printed = re.sub(f"(?s)(?<={LIBRARY_HEADING}\n).*(?={ENTRY_HEADING}\n)", "\n", printed)
    return re.sub(r"(?m)^(from \S+ )?import .*\n+", "", printed)


@pytest.mark.parametrize("kind", ["plan", "source"])
@pytest.mark.parametrize(("name", "arch"), CASES)
def test_the_output_is_as_expected(name, arch, kind, capsys, request):
    command = ["compile", str(ROOT / KERNELS[name]), "--kernel", name, "--backend", "cutedsl", "--arch", arch]
    assert main([*command, "--emit", kind]) == 0
    printed, expected = capsys.readouterr().out, HERE / f"{name}.{arch}.{kind}.txt"
    printed = without_device_library(printed)
    if request.config.getoption("--refresh-expected"):
        expected.write_text(printed)
    assert printed == expected.read_text(), "if the change is meant, run ./dev expected"
