"""e4m3 and e5m2 on every backend."""

import pytest
import torch

import tilec as tc

M, N, K = tc.dims("M N K")
LARGEST = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0}
pytestmark = pytest.mark.parametrize("dtype", LARGEST, ids=["e4m3", "e5m2"])


@tc.kernel
def copy(x: tc.Tensor[M], out: tc.Tensor[M]):
    for m in tc.grid(tc.tiles(M)):
        out[m] = x[m]


@tc.kernel
def product(a: tc.Tensor[M, K], b: tc.Tensor[N, K], rows: tc.Tensor[M], scale: float):
    out = tc.empty([M, N])
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        acc = tc.zeros([m, n])
        for k in tc.tiles(K):
            acc += a[m, k] @ b[n, k].T
            acc += tc.where(k.index[None, :] > 2, a[rows[m], k], 1.0) @ (b[n, k] * scale).to(a.dtype).T
        out[m, n] = acc
    return out


def test_every_value_loads_exactly(dtype, device):
    x = torch.arange(256, dtype=torch.uint8).view(dtype)
    out = torch.empty(256, device=device)
    copy(x.to(device), out)
    torch.testing.assert_close(out.cpu(), x.float(), rtol=0, atol=0, equal_nan=True)


def test_a_store_rounds_to_even_and_saturates(dtype, device):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num(0, 0, 0).unique()
    halfway = (values[1:] + values[:-1]) / 2
    inside = torch.cat([values, halfway, halfway * 1.01, halfway * 0.99])
    beyond = torch.tensor([1e6, -1e6, torch.inf, -torch.inf, torch.nan])
    out = torch.empty(len(inside) + len(beyond), dtype=dtype, device=device)
    copy(torch.cat([inside, beyond]).to(device), out)
    expected = torch.cat([inside.to(dtype).float(), torch.tensor([1, -1, 1, -1, torch.nan]) * LARGEST[dtype]])
    torch.testing.assert_close(out.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


def test_products_of_small_integers_are_exact(dtype, device):
    a, b, rows = torch.randint(-3, 4, (40, 176)).float(), torch.randint(-3, 4, (24, 176)).float(), torch.randperm(40)
    out = product(a.to(dtype).to(device), b.to(dtype).to(device), rows.to(device), 2.0)
    assert torch.equal(out.cpu(), a @ b.T + torch.where(torch.arange(176) > 2, a[rows], 1.0) @ (2 * b).T)
