"""Products with leading axes."""

import pytest
import torch

from tests.language.sources import kernel

SIGNATURE = "a: tc.Tensor[B, M, K], b: tc.Tensor[B, K, N], out: tc.Tensor[B, M, N]"


def run(body, batch, depth, device):
    a, b = torch.randint(-3, 4, (batch, 20, depth)).float(), torch.randint(-3, 4, (batch, depth, 24)).float()
    out = torch.zeros(batch + 1, 20, 24, device=device)
    kernel(body, SIGNATURE, 'B = tc.dims("B")')(a.half().to(device), b.half().to(device), out[:batch])
    assert not out[batch].any()
    return a, b, out[:batch].cpu()


@pytest.mark.parametrize("tiles", ["B", "B - 2, size=2"])
def test_tiles_of_a_batch(tiles, device):
    body = f"""
        for i, m, n in tc.grid(tc.tiles({tiles}), tc.tiles(M), tc.tiles(N)):
            acc = tc.zeros([i, m, n])
            for k in tc.tiles(K):
                acc += a[i, m, k] @ b[i, k, n]
            out[i, m, n] = acc + i.index[:, None, None]
    """
    a, b, out = run(body, 5, 80, device)
    expected = a @ b + torch.arange(5)[:, None, None]
    expected[5 if tiles == "B" else 3 :] = 0
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("a[...] @ b[0, :, :] - tc.sum(a[...] @ b[...], 0)", lambda a, b: a @ b[0] - (a @ b).sum(0)),
        ("a[0:2, :, 0:2] @ b[0:2, 0:2, :]", lambda a, b: a[..., :2] @ b[:, :2]),
        ("tc.sum(a[...].reshape(B, 1, M, K) @ b[0:2, :, :], 1)", lambda a, b: a @ b.sum(0)),
        ("(a[...] @ b[0, :, 0])[..., None] + a[:, 0, None, :] @ b[...]", lambda a, b: a @ b[0, :, :1] + a[:, :1] @ b),
    ],
    ids=["stretched", "an axis twice", "two leading axes", "vectors"],
)
def test_a_whole_batch(expression, expected, device):
    body = f"for i in tc.grid(1):\n    out[...] = {expression}"
    a, b, out = run(body, 2, 16, device)
    assert torch.equal(out, expected(a, b))
