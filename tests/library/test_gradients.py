"""Against float64 autograd of the plain references."""

import pytest
import torch

from tests.library.calls import assert_close, check_scan, scan_arguments, sequence_ids
from tilec import kernels
from tilec.kernels import reference


def gradients(function, arguments, exact=False, using=slice(None)):
    """Of the results, weighted by fixed random numbers, by each floating-point argument."""
    leaves = {
        name: (each.double() if exact else each).detach().requires_grad_()
        for name, each in arguments.items()
        if torch.is_tensor(each) and each.is_floating_point()
    }
    results = function(**arguments | leaves)
    results = (results if isinstance(results, tuple) else (results,))[using]
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in results]
    return dict(zip(leaves, torch.autograd.grad(results, list(leaves.values()), weights, materialize_grads=True)))


def check_gradients(name, arguments, function=None, **options):
    precision = next(iter(arguments.values())).dtype
    ours = gradients(function or getattr(kernels, name), arguments, **options)
    for key, expected in gradients(getattr(reference, name), arguments, exact=True, **options).items():
        assert ours[key].dtype == arguments[key].dtype
        assert_close(ours[key], expected, precision, label=key)
    return ours


def check_scan_gradients(arguments, **options):
    return check_gradients("mamba_chunk_scan_combined", arguments, **options)


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device, dtype=dtype)


def every_option(device, dtype, batch=1, length=150):
    return scan_arguments(
        device, batch, length, dtype=dtype, dt=normal(device, batch, length, 4, dtype=dtype),
        D=torch.randn(4, 32, device=device), z=normal(device, batch, length, 4, 32, dtype=dtype),
        dt_bias=torch.randn(4, device=device) / 2 - 3, dt_softplus=True, dt_limit=(0.01, 0.2),
        initial_states=torch.randn(batch, 4, 32, 16, device=device), return_final_states=True,
    )  # fmt: skip


@pytest.mark.parametrize(("left", "right"), [((40, 72), (72, 24)), ((2, 1, 24, 32), (3, 32, 16)), ((32,), (32, 16))])
def test_matmul(device, left, right):
    check_gradients("matmul", {"a": normal(device, *left), "b": normal(device, *right)})


def test_a_transposed_weight_gets_its_gradient_in_its_own_order(device):
    assert check_gradients("matmul", {"a": normal(device, 40, 72), "b": normal(device, 24, 72).T})[
        "b"
    ].T.is_contiguous()


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_dual_gemm(device, activation):
    x, weight = normal(device, 2, 20, 64, dtype=torch.float16), normal(device, 80, 64, dtype=torch.float16) / 8
    x[0, 3] = 0
    check_gradients("dual_gemm", {"x": x, "gate_up_weight": weight, "activation": activation})


def test_the_scan_at_a_models_sizes_gives_the_same_bits_each_run(device):
    arguments = scan_arguments(device, length=200, heads=3, groups=1, width=64, state=128)
    arguments["D"] = torch.randn(3, device=device)
    first, second = check_scan_gradients(arguments), gradients(kernels.mamba_chunk_scan_combined, arguments)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_scan_with_every_option(device, dtype):
    ids = torch.cat([sequence_ids(bounds, device) for bounds in ([0, 37, 150], [0, 64, 128, 129, 150])])
    check_scan_gradients(every_option(device, dtype, batch=2) | {"seq_idx": ids})


def test_a_state_that_is_too_large_for_the_chip(device):
    options = {"D": torch.randn(1, 128, device=device), "initial_states": torch.randn(1, 1, 128, 256, device=device)}
    sizes = {"length": 20, "heads": 1, "groups": 1, "width": 128, "state": 256}
    arguments = scan_arguments(device, dtype=torch.float32, return_final_states=True, **sizes, **options)
    check_scan(arguments)
    check_scan_gradients(arguments)


def test_a_gradient_that_comes_only_from_the_final_states():
    check_scan_gradients(every_option("cpu", torch.float32), using=slice(1, 2))


@pytest.mark.parametrize(("batch", "length"), [(0, 20), (1, 0), (1, 1)])
def test_short_and_empty_scans(device, batch, length):
    arguments = scan_arguments(device, batch, length, initial_states=torch.randn(batch, 4, 32, 16, device=device))
    check_scan_gradients(arguments | {"return_final_states": True}, using=slice(0 if length else 1, None))


def test_a_step_of_zero_still_has_a_gradient():
    arguments = scan_arguments("cpu", length=40, dtype=torch.float32)
    arguments["dt"][:, 10:30] = 0
    assert check_scan_gradients(arguments)["dt"][:, 10:30].all()


def test_strong_decay(device):
    """The decay's gradient is then tiny beside the others, and a difference of rounded sums would lose it."""
    arguments = scan_arguments(device)
    arguments["dt"].add_(0.5)
    check_scan_gradients(arguments | {"A": torch.full((4,), -16.0, device=device)})
    arguments["dt"].mul_(torch.logspace(-3, 6, 150, device=device).roll(70)[:, None])
    extreme = gradients(kernels.mamba_chunk_scan_combined, arguments | {"A": torch.full((4,), -1e4, device=device)})
    assert all(each.isfinite().all() for each in extreme.values())


@pytest.mark.parametrize("name", ["matmul", "dual_gemm", "mamba_chunk_scan_combined"])
def test_under_torch_compile(name):
    arguments = {
        "matmul": {"a": normal("cpu", 2, 12, 24), "b": normal("cpu", 16, 24).T},
        "dual_gemm": {"x": normal("cpu", 2, 12, 24), "gate_up_weight": normal("cpu", 16, 24) / 4},
        "mamba_chunk_scan_combined": every_option("cpu", torch.float32, length=20),
    }[name]
    compiled = torch.compile(getattr(kernels, name), backend="aot_eager", fullgraph=True, dynamic=True)
    check_gradients(name, arguments, compiled)


def test_per_sequence_states_have_a_derived_gradient():
    arguments = scan_arguments("cpu", length=9, cu_seqlens=torch.tensor([0, 4, 9]), return_varlen_states=True)
    check_gradients("mamba_chunk_scan_combined", arguments)


@pytest.mark.parametrize("poisoned", ["initial state", "final state's gradient"])
def test_a_nan_does_not_cross_a_restart(device, poisoned):
    """The other sequence's gradients keep their bits, though both sequences have tokens in the middle chunk."""
    arguments = scan_arguments(device, length=300, heads=1, groups=1, seq_idx=sequence_ids([0, 170, 300], device))
    leaves = {name: arguments[name].detach().requires_grad_() for name in ("x", "dt", "B", "C")}
    dy, state = normal(device, 1, 300, 1, 32), torch.randn(1, 1, 32, 16, device=device)

    def token_gradients(initial, dfinal):
        options = {"initial_states": initial, "return_final_states": True}
        results = kernels.mamba_chunk_scan_combined(**arguments | leaves | options)
        return torch.autograd.grad(results, list(leaves.values()), (dy, dfinal))

    if poisoned == "initial state":
        spoilt, spared = token_gradients(state * torch.nan, state), slice(170, None)
    else:
        spoilt, spared = token_gradients(state, state * torch.nan), slice(170)
    assert spoilt[1].isnan().any()
    for result, clean in zip(spoilt, token_gradients(state, state)):
        assert torch.equal(result[:, spared], clean[:, spared])
