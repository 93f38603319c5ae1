"""The functions whose backward is derived, against float64 autograd of the plain references.

The derivation is the same for every backend, and planning these on a CPU takes long, so no simulator runs them.
"""

import pytest
import torch

from tests.library.calls import prefill_arguments
from tests.library.test_gradients import check_gradients
from tests.library.test_mixers import layer

BACKENDS = ["interpreter", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("triton", "cutedsl"))]


def check_extreme_gates(name, arguments):
    arguments["g"][:, 10:80] = 0
    arguments["g"][:, 100:110] = -60
    assert all(each.isfinite().all() for each in check_gradients(name, arguments).values())


@pytest.mark.parametrize("device", BACKENDS, indirect=True)
def test_the_delta_rule_with_gates_of_zero_and_strong_decay(device):
    check_extreme_gates("chunk_gated_delta_rule", prefill_arguments(device, length=140, keys=16, values=16))


def test_kda_with_gates_of_zero_and_strong_decay():
    torch.manual_seed(0)
    arguments = prefill_arguments("cpu", length=140, keys=16, values=16, dtype=torch.float32)
    check_extreme_gates("chunk_kda", arguments | {"g": -torch.rand(*arguments["g"].shape, 16) / 4})


@pytest.mark.parametrize("kind", ["mamba2", "delta"])
def test_a_layer_of_packed_sequences(kind):
    torch.manual_seed(0)
    arguments = layer(kind, "cpu", 90, pool=0, dtype=torch.float32, cu_seqlens=[0, 2, 2, 70, 85])
    check_gradients(f"{kind}_mixer", arguments)
