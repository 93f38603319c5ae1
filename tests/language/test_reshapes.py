"""Reshapes, permutations, stacks and strided slices, of whole axes and of short loop tiles."""

import pytest
import torch

import tilec
from tests.language.sources import kernel

SIGNATURE = "x: tc.Tensor[M, N], out: tc.Tensor[M, N]"
# `t` is the tile [m, N].
WHOLE = {
    "tc.stack([-t[:, 1::2], x[m, 0::2]], -1).reshape(t.shape)": lambda x: torch.stack(
        [-x[:, 1::2], x[:, ::2]], -1
    ).flatten(1),
    "(t.reshape(m, -1, 16) - tc.max(t.reshape([m, N // 16, 16]), 2, keepdim=True)).reshape(-1, N)": lambda x: (
        x.view(len(x), -1, 16) - x.view(len(x), -1, 16).amax(2, True)
    ).flatten(1),
    "t.reshape(m, 2, 1, -1, 4).permute(0, 4, 2, 1, 3).reshape(m, N)": lambda x: (
        x.view(len(x), 2, 1, -1, 4).permute(0, 4, 2, 1, 3).flatten(1)
    ),
    "tc.cat([t[:, 3::4], t[:, 1 : N // 4 * 3 + 1]], 1)": lambda x: torch.cat(
        [x[:, 3::4], x[:, 1 : x.shape[1] // 4 * 3 + 1]], 1
    ),
}


@pytest.mark.parametrize("columns", [64, 48])
@pytest.mark.parametrize("expression", WHOLE)
def test_whole_axes_are_rearranged_as_in_torch(expression, columns, device):
    body = f"for m in tc.grid(tc.tiles(M, size=16)):\n    t = x[m, :]\n    out[m, :] = {expression}"
    x, out = torch.randn(19, columns).bfloat16().float(), torch.empty(19, columns, device=device)
    kernel(body, SIGNATURE)(x.bfloat16().to(device), out)
    assert torch.equal(out.cpu(), WHOLE[expression](x))


def test_strided_stores_and_steps_of_three(device):
    body = """
        for m in tc.grid(tc.tiles(M, size=4)):
            out[m, 0::3], out[m, 1::3], out[m, 2::3] = x[m, 2::3], x[m, :][:, 0::3], x[m, :].reshape(m, -1, 3)[:, :, 1]
    """
    x, out = torch.randn(5, 12), torch.empty(5, 12, device=device)
    kernel(body, SIGNATURE)(x.to(device), out)
    assert torch.equal(out.cpu(), x.view(5, 4, 3).roll(1, 2).flatten(1))


@pytest.mark.parametrize("columns", [128, 24])
def test_a_product_with_interleaved_columns(columns, device):
    body = """
        for i in tc.grid(1):
            both = a[:, :] @ b[:, :].T
            out[:, :] = both[:, 0::2] * both[:, 1::2]
    """
    a, b = torch.randint(-3, 4, (64, 32)).float(), torch.randint(-3, 4, (columns, 32)).float()
    out = torch.empty(64, columns // 2, device=device)
    gated = kernel(body, "a: tc.Tensor[M, K], b: tc.Tensor[N, K], out: tc.Tensor[M, N // 2]")
    gated(a.half().to(device), b.half().to(device), out)
    assert torch.equal(out.cpu(), (a @ b[::2].T) * (a @ b[1::2].T))


def test_what_a_short_tile_lacks_stays_missing(device):
    body = """
        for m in tc.grid(tc.tiles(M, size=32)):
            t = x[m] + 1
            groups = t.reshape(4, 8)
            out[0, m.id * 4 : m.id * 4 + 4] = tc.min(groups, axis=1)
            out[1, m] = (groups - tc.sum(groups, 1, keepdim=True)).reshape([m])
            out[2, m.id * 16 : m.id * 16 + 16] = t[0::2] * t[1::2]
            out[3, m.id] = tc.sum(t[8:] + 1)
    """
    x, out = torch.randint(1, 9, (43,)).float(), torch.full((4, 43), -1.0, device=device)
    kernel(body, "x: tc.Tensor[M], out: tc.Tensor[4, M]")(x.to(device), out)
    t, expected = x + 1, torch.full((4, 43), -1.0)
    expected[0, :6] = torch.stack([group.min() for group in t.split(8)])
    expected[1] = torch.cat([group - group.sum() for group in t.split(8)])
    expected[2, :21] = t[0:42:2] * t[1::2]
    expected[3, :2] = torch.stack([(tile[8:] + 1).sum() for tile in t.split(32)])
    assert torch.equal(out.cpu(), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y = x[m, :].reshape(m, 5, -1)", r"cannot be reshaped to \[m, 5, -1\]"),
        ("y = x[m, :].reshape(m, 5, 2)", r"the fixed lengths \[12\] hold 12 elements"),
        ("y = x[m, :].reshape(2, m, 6)", "the schedule sizes `m`"),
        ("y = x[0, :].reshape(m, 12)", "the schedule sizes `m`"),
        ("y = x[0, :].reshape(5, 2)", "hold 12 elements"),
        ("y = x[m, :].reshape(-1)", "the schedule sizes `m`"),
        ("y = x[m, :].reshape(-1, -1)", "only one length"),
        ("y = x[m, :][0::2]", "has no `size=`"),
        ("y = x[m, :][:, ::-1]", "must be positive"),
        ("y = x[m, :].permute(0, 0)", "not an order of the axes"),
        ("y = x[k, :].reshape(48)", "missing elements would be scattered"),
        ("x[0:2, 0:2] = x[0, k].reshape(2, 2)", "may lack part of a row"),
    ],
)
def test_a_reshape_that_cannot_be_is_refused_with_its_line(line, message):
    body = f"for m, k in tc.grid(tc.tiles(M), tc.tiles(M, size=4)):\n    {line}"
    with pytest.raises(tilec.CompileError, match=message) as raised:
        kernel(body, "x: tc.Tensor[M, N]")(torch.ones(3, 12))
    assert raised.value.location.line == 7
