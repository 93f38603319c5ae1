"""The library's plans for Hopper under schedules that the cost model seldom picks."""

import pytest
import torch

import tilec
from tests.simulator.plans import ROOT, planned
from tilec.cli import main

OPTIONS = [
    "warps=4 stages=0",
    "warps=4 stages=1 persistent=true",
    "warps=8 stages=3 persistent=true group=2 cluster=2",
    "warps=4 stages=2 pingpong=true cluster=4",
    "warps=4 stages=4 pingpong=true split=3",
    "warps=12 blocks=1 split=2 cluster=2",
    "warps=4 stages=2 persistent=true cluster=2x4",
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    "depth", [0, 8, 72, 328], ids=["no iteration", "one iteration", "two iterations", "many iterations"]
)
def test_a_product(options, depth):
    planned("product", f"m=64 n=96 k=64 {options}", M=200, K=depth).check(seed=depth)


@pytest.mark.parametrize("options", ["warps=4 stages=1", "warps=8 persistent=true", "warps=4 pingpong=true"])
def test_the_scan(options):
    planned("mamba2", options, file="kernels/mamba2.tile", example=1, L=200, G=1, Seqs=3).check()


@pytest.mark.parametrize("options", ["warps=4 stages=0", "m=96 n=48 d=24 warps=8", "m=64 warps=4 pingpong=true"])
def test_attention(options):
    planned("flash_attention", options, file="examples/flash_attention.tile", example=1, L=200, G=1).check()


def test_the_interleaving_does_not_change_the_bits():
    product = tilec.load(ROOT / "kernels/matmul.tile").matmul
    a, b = torch.randn(200, 136).bfloat16(), torch.randn(136, 264).bfloat16()
    with tilec.use_backend("simulator"), tilec.use_schedule("m=64 n=64 warps=4 pingpong=true cluster=2"):
        first, second = product(a, b), product(a, b)
    assert torch.equal(first, second)
    torch.testing.assert_close(first.float(), a.float() @ b.float(), rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize(("arch", "status"), [("sm_90a", 0), ("sm_100a", 1)])
def test_verify_simulates_the_architecture_that_it_is_given(arch, status, capsys):
    command = ["verify", str(ROOT / "kernels/matmul.tile"), "--kernel", "matmul", "--backend", "simulator"]
    small = ["--set", "M=72", "--set", "N=72", "--set", "K=72", "--jobs", "0"]
    assert main([*command, *small, "--arch", arch, "--schedule", "pingpong=true"]) == status
    printed = capsys.readouterr()
    assert ("no ping-pong on sm_100a" in printed.out + printed.err) == bool(status)
