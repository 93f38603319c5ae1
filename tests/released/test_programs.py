"""The programs of the release's README, manual and examples. They check their own results."""

import runpy
from pathlib import Path

import pytest
import torch

PROGRAMS = sorted((Path(__file__).parent / "frozen/programs").glob("*.py"))


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_of_the_manual_runs(path):
    torch.manual_seed(0)
    assert runpy.run_path(str(path))


def test_the_readmes_kernel_multiplies():
    a, b = torch.randn(5, 7), torch.randn(7, 3)
    torch.testing.assert_close(runpy.run_path("programs/readme.py")["matmul"](a, b), a @ b)


def test_the_quick_start(capsys):
    runpy.run_path("examples/quick_start.py", run_name="__main__")
    assert "matches torch" in capsys.readouterr().out


def test_the_training_example():
    expected, found = zip(*runpy.run_path("examples/train_mamba2.py")["train"](steps=2, length=16))
    assert found == pytest.approx(expected, rel=0.03)
