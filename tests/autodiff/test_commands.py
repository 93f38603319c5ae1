"""`--backward` on the command line, and the gradients that `verify` checks."""

from pathlib import Path

import torch

from tilec.autodiff import derivatives
from tilec.cli import main
from tilec.harness import bench
from tilec.harness.example_cases import example_cases
from tilec.runtime.derived import derivation_of

CASES = str(Path(__file__).with_name("cases.tile"))


def test_explain_says_what_is_saved(capsys):
    assert main(["explain", CASES, "--kernel", "log_softmax", "--backward", "--backend", "triton"]) == 0
    assert "saved by the forward pass: 160 bytes" in capsys.readouterr().out  # two vectors of 19, padded to 20


def test_the_compiled_backward_is_a_module(capsys):
    assert main(["compile", CASES, "--kernel", "steered", "--backward", "--backend", "triton"]) == 0
    assert "def steered_backward(x, scale, grad_out, *" in capsys.readouterr().out


def test_verify_runs_the_backward_and_notices_a_wrong_gradient(capsys, monkeypatch):
    command = ["verify", CASES, "--kernel", "steered", "--jobs", "0", "--backend", "interpreter"]
    assert main([*command, "--backend", "simulator", "--backward"]) == 0
    assert "saving for gradients" in " ".join(capsys.readouterr().out.split())
    derivation_of.cache_clear()
    monkeypatch.setitem(derivatives.DERIVATIVES, "mul", (lambda y, a, b: b, lambda y, a, b: b))
    assert main(command) == 1
    assert "the derived gradient of x[" in capsys.readouterr().out
    derivation_of.cache_clear()


def test_bench_has_a_case_for_the_backward():
    (case,) = (each for each in example_cases(Path(CASES), backward=True) if each.name.startswith("mlp"))
    (ours,) = bench.contenders(case, ["interpreter"], peers=[])
    cpu = torch.device("cpu")
    assert not bench.check(case, ours, bench.expected_outputs(case, cpu), cpu).problem
