"""The drop-ins against the functions that they replace, where those are installed."""

from functools import partial

import pytest
import torch

import tilec
from tests.library.calls import check_decode, decode_arguments, prefill_arguments, scan_arguments, sequence_ids
from tilec import kernels

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["triton", "cutedsl"], autouse=True)
def backend(request):
    torch.manual_seed(0)
    with tilec.use_backend(request.param):
        yield


@pytest.fixture
def mamba_ssm(monkeypatch):
    """Its autotuner is held to one candidate, which saves minutes."""
    monkeypatch.setenv("MAMBA_DETERMINISTIC", "1")
    return pytest.importorskip("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined


def assert_agree(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert (result.float() - expected.float()).norm() <= 1e-2 * expected.float().norm()  # both round to bf16


def workspace(call):
    """The most memory that a call holds beside its result."""
    call()
    torch.cuda.reset_peak_memory_stats()
    result = call()
    held = torch.cuda.memory_allocated()
    del result
    return torch.cuda.max_memory_allocated() - held


@pytest.mark.parametrize("name", ["plain", "D and z", "steps", "states", "packed"])
def test_scan_matches_mamba_ssm(mamba_ssm, name):
    def normal(*shape):
        return torch.randn(shape, device="cuda")

    bounds = [0, 70, 333, 600]
    options = {
        "plain": {},
        "D and z": {"D": normal(4, 64), "z": normal(1, 600, 4, 64).bfloat16()},
        "steps": {"D": normal(4), "dt_bias": normal(4) - 3, "dt_softplus": True, "dt_limit": (0.02, 0.1)},
        "states": {"initial_states": normal(1, 4, 64, 128), "return_final_states": True},
        "packed": {
            "seq_idx": sequence_ids(bounds, "cuda"),
            "cu_seqlens": torch.tensor(bounds, dtype=torch.int32, device="cuda"),
            "return_final_states": True,
            "return_varlen_states": True,
        },
    }[name]
    arguments = scan_arguments("cuda", length=600, width=64, state=128, **options)
    ours, theirs = kernels.mamba_chunk_scan_combined(**arguments), mamba_ssm(**arguments)
    for result, expected in zip(ours, theirs, strict=True) if isinstance(theirs, tuple) else [(ours, theirs)]:
        assert_agree(result, expected)


def test_the_scan_needs_under_a_quarter_of_the_workspace(mamba_ssm):
    arguments = scan_arguments("cuda", length=32768, heads=16, width=64, state=128, chunk_size=256)
    ours, theirs = (workspace(partial(scan, **arguments)) for scan in (kernels.mamba_chunk_scan_combined, mamba_ssm))
    assert ours < theirs / 4


@pytest.mark.parametrize("name", ["plain", "raw", "bf16 pool", "packed", "speculative"])
def test_decode_matches_sglang(name):
    peer = pytest.importorskip("sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent")

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    options = {
        "plain": {},
        "raw": {"use_qk_l2norm_in_kernel": False, "scale": 0.3, "softplus_beta": 2.0, "softplus_threshold": 1.0},
        "bf16 pool": {"initial_state_source": torch.randn(5, 4, 48, 32, device="cuda").bfloat16()},
        "packed": {"batch": 1, "steps": 7, "cu_seqlens": integers(0, 2, 5), "initial_state_indices": integers(4, 1)},
        "speculative": {
            "steps": 2,
            "disable_state_update": True,
            "intermediate_states_buffer": torch.zeros(4, 2, 4, 48, 32, device="cuda"),
            "intermediate_state_indices": integers(3, 0, 1),
        },
    }[name]
    check_decode(decode_arguments("cuda", **options), peer.fused_sigmoid_gating_delta_rule_update)


def test_gradients_match_mamba_ssm_in_less_memory(mamba_ssm):
    arguments = scan_arguments("cuda", batch=2, length=4096, heads=80, groups=1, width=64, state=128, chunk_size=256)
    leaves = {name: arguments[name].detach().requires_grad_() for name in ("x", "dt", "A", "B", "C")}
    dy = torch.randn_like(leaves["x"])

    def step(scan):
        return torch.autograd.grad(scan(**arguments | leaves), list(leaves.values()), dy)

    for result, expected in zip(step(kernels.mamba_chunk_scan_combined), step(mamba_ssm)):
        assert_agree(result, expected)
    assert workspace(partial(step, kernels.mamba_chunk_scan_combined)) <= workspace(partial(step, mamba_ssm))


@pytest.mark.parametrize("packed", [False, True])
def test_prefill_matches_fla(packed):
    peer = pytest.importorskip("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    options = {"sequences": 3, "cu_seqlens": torch.tensor([0, 70, 333, 600], device="cuda")} if packed else {}
    arguments = prefill_arguments("cuda", length=600, keys=128, values=128, **options)
    for result, expected in zip(kernels.chunk_gated_delta_rule(**arguments), peer(**arguments), strict=True):
        assert_agree(result, expected)
