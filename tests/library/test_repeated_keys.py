"""Prefill on keys that are alike, beside the textbook chunked form with the roundings that fla-core makes."""

import pytest
import torch

from tilec import kernels
from tilec.kernels import delta_rule, reference


def repeated_keys(device, dtype, beta, noise, length=200, heads=2, width=64):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    shape = (1, length, heads, width)
    tensors = {"q": normal(*shape), "k": normal(heads, width) + noise * normal(*shape), "v": normal(*shape)}
    tensors |= {"g": torch.zeros(shape[:3]), "beta": torch.full(shape[:3], beta)}
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return {name: each.to(device, dtype) for name, each in tensors.items()} | options


def with_textbook_roundings(q, k, v, beta, **_):
    """With no decay. The inverse is exact, and every operand of a product is rounded to the inputs' dtype."""
    dtype = v.dtype

    def rounded(x):
        return x.to(dtype).double()

    q, k, v, beta = (each[0].double().transpose(0, 1) for each in (q, k, v, beta[..., None]))
    q, k = (rounded(torch.nn.functional.normalize(each, dim=-1)) for each in (q, k))
    state, outputs = k.new_zeros(len(k), k.shape[2], v.shape[2]), []
    for qs, ks, vs, betas in zip(*(each.split(64, dim=1) for each in (q, k, v, beta))):
        identity = torch.eye(ks.shape[1]).to(ks)
        A_inv = rounded(torch.linalg.inv(identity + (betas * ks @ ks.mT).tril(-1)))
        w, u = (rounded(A_inv @ rounded(betas * each)) for each in (ks, vs))
        v_new = rounded(u - w @ rounded(state))
        outputs.append(qs @ rounded(state) + rounded(qs @ ks.mT).tril() @ v_new)
        state = state + ks.mT @ v_new
    return rounded(torch.cat(outputs, dim=1).transpose(0, 1)[None] * k.shape[2] ** -0.5), state[None]


def check(arguments):
    expected = reference.chunk_gated_delta_rule(**arguments)
    ours, theirs = kernels.chunk_gated_delta_rule(**arguments), with_textbook_roundings(**arguments)
    for result, peer, want in zip(ours, theirs, expected):
        assert (result - want).norm() <= 2 * (peer - want).norm()


@pytest.mark.parametrize(("dtype", "noise"), [(torch.bfloat16, 0.0), (torch.float16, 0.5)])
def test_on_each_backend(device, dtype, noise):
    check(repeated_keys(device, dtype, 1.9, noise, length=128, heads=1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("beta", "noise", "length"),
    [
        (1.9, 0.0, 200),
        (0.9, 0.0, 200),
        (1.7, 0.0, 500),
        (2.0, 0.0, 130),
        (1.9, 0.02, 200),
        (2.0, 0.1, 64),
        (2.0, 2.0, 200),
    ],
)
def test_other_strengths_and_lengths(dtype, beta, noise, length):
    check(repeated_keys("cpu", dtype, beta, noise, length))


@pytest.mark.parametrize(
    ("beta", "noise", "length"), [(1.9, 0.0, 200), (0.9, 0.0, 200), (2.0, 0.0, 130), (2.0, 0.1, 64)]
)
def test_with_the_chunks_solved_on_chip(beta, noise, length, monkeypatch):
    monkeypatch.setattr(delta_rule, "solves_on_chip", lambda *_, **__: True)
    check(repeated_keys("cpu", torch.bfloat16, beta, noise, length))
