"""The views that real callers pass reach the kernels as they are."""

import pytest
import torch

import tilec
from tests.library.calls import decode_arguments, scan_arguments
from tilec import kernels


def interleaved_heads():
    a, b = torch.randn(2, 2, 24, 3, 32).bfloat16()
    return {"a": a.transpose(1, 2), "b": b.permute(0, 2, 3, 1)}


CALLS = {
    "matmul": interleaved_heads,
    "dual_gemm": lambda: {"x": torch.randn(2, 3, 40)[..., :32], "gate_up_weight": torch.randn(32, 16).T},
    "mamba_chunk_scan_combined": lambda: scan_arguments("cpu", 2, 20, z=torch.randn(2, 20, 4, 40)[..., :32]),
    "fused_sigmoid_gating_delta_rule_update": lambda: decode_arguments("cpu", steps=2),
}


@pytest.mark.parametrize("name", CALLS)
def test_nothing_is_copied(monkeypatch, name):
    launch, addresses = tilec.Kernel.__call__, set()

    def watched(kernel, *arguments, **keywords):
        addresses.update(each.data_ptr() for each in (*arguments, *keywords.values()) if torch.is_tensor(each))
        return launch(kernel, *arguments, **keywords)

    monkeypatch.setattr(tilec.Kernel, "__call__", watched)
    arguments = CALLS[name]()
    getattr(kernels, name)(**arguments)
    assert {each.data_ptr() for each in arguments.values() if torch.is_tensor(each)} <= addresses
