"""Scans and reductions by a combiner, and the positions of extremes."""

import math

import pytest
import torch

import tilec
from tests.language.sources import kernel

# Composing maps h -> a * h + b does not commute, so any element that is out of order shows.
THEN = "def then(first, second):\n    return first[0] * second[0], first[1] * second[0] + second[1]\n"
RECURRENCE = """
    running, total = tc.empty([M, N]), tc.empty([{kept}])
    for m, n in tc.grid(tc.tiles(M, size={rows}), tc.tiles(N, size={columns})):
        _, running[m, n] = tc.scan(then, (a[m, n], b[m, n]), {axis}, (1.0, 0.0), reverse={reverse})
        if m.id + n.id == 0:
            _, total[{tile}] = tc.reduce(then, (a[m, n], b[m, n]), {axis}, (1.0, 0.0))
    return running, total
"""


def recurrence(a, b, axis):
    states = [torch.zeros(())]
    for factor, term in zip(a.unbind(axis), b.unbind(axis)):
        states.append(states[-1] * factor + term)
    return torch.stack(states[1:], axis)


@pytest.mark.parametrize(
    ("shape", "axis", "reverse"),
    [((100, 32), 0, False), ((100, 32), 0, True), ((2, 3000), 1, False), ((3, 50), 1, True)],
)
def test_a_combiner_meets_the_elements_in_order(shape, axis, reverse, device):
    rows, columns = (1 << (size - 1).bit_length() for size in shape)
    kept = "M" if axis else "N"
    body = RECURRENCE.format(rows=rows, columns=columns, axis=axis, reverse=reverse, kept=kept, tile=kept.lower())
    a, b, flips = 1 - torch.rand(shape) / shape[axis], torch.randn(shape), [axis] * reverse
    running, total = kernel(body, "a: tc.Tensor[M, N], b: tc.Tensor[M, N]", THEN)(a.to(device), b.to(device))
    expected = recurrence(a.flip(flips), b.flip(flips), axis).flip(flips), recurrence(a, b, axis).select(axis, -1)
    torch.testing.assert_close((running.cpu(), total.cpu()), expected, rtol=1e-4, atol=1e-3)


def test_a_combiner_may_branch_and_mix_dtypes(device):
    helper = """
        def restarting(earlier, later):
            if later[0]:
                return later
            return earlier[0], earlier[1] + later[1]
    """
    body = """
        for m in tc.grid(tc.tiles(M, size=256)):
            _, out[0, m] = tc.scan(restarting, (x[m] % 7 == 0, x[m] << 33), 0, (False, 0))
            out[1, m] = tc.scan(tc.maximum, x[m], 0, 0)
            out[2, m] = tc.reduce(lambda a, b: a ^ b, x[m], 0, 0, keepdim=True) + tc.reduce(tc.minimum, x[m], 0, 999)
    """
    x, out = torch.randint(1, 999, (200,)), torch.empty(3, 200, dtype=torch.int64, device=device)
    kernel(body, "x: tc.Tensor[M], out: tc.Tensor[3, M]", helper)(x.to(device), out)
    sums, total, parity = [], 0, 0
    for each in x.tolist():
        total, parity = each + total * (each % 7 != 0), parity ^ each
        sums.append(total << 33)
    assert out.tolist() == [sums, x.cummax(0).values.tolist(), [parity + x.min().item()] * 200]


def test_a_product_is_scanned_in_its_own_layout(device):
    body = "for i in tc.grid(1):\n    out[:, :] = tc.scan(tc.maximum, a[:, :] @ a[:, :].T, 0, -tc.inf)"
    a, out = torch.randint(-3, 4, (64, 32)).bfloat16(), torch.empty(64, 64, device=device)
    kernel(body, "a: tc.Tensor[M, K], out: tc.Tensor[M, M]")(a.to(device), out)
    assert torch.equal(out.cpu(), (a.float() @ a.float().T).cummax(0).values)


def test_extremes_are_the_first_among_equals_and_nan_beats_all(device):
    body = """
        for m in tc.grid(tc.tiles(M, size=4)):
            places[m, 0], places[m, 1] = tc.argmax(x[m, :], axis=1), tc.argmin(x[m, :].T, 0)
            values[m, :], places[m, 2:] = tc.topk(x[m, :], 3, axis=1)
    """
    x = torch.randint(-3, 3, (7, 37)).float()
    x[0], x[1, 5], x[1, 30], x[2, 1:] = -math.inf, math.nan, math.nan, -math.inf
    values, places = torch.empty(7, 3, device=device), torch.empty(7, 5, dtype=torch.int32, device=device)
    kernel(body, "x: tc.Tensor[M, N], values: tc.Tensor[M, 3], places: tc.Tensor[M, 5]")(x.to(device), values, places)
    ranked = x.sort(stable=True, descending=True)
    assert places.tolist() == torch.cat([x.argmax(1, True), x.argmin(1, True), ranked.indices[:, :3]], 1).tolist()
    torch.testing.assert_close(values.cpu(), ranked.values[:, :3], equal_nan=True)


def test_topk_of_a_short_tile_runs_out(device):
    body = "for m in tc.grid(tc.tiles(M, size=4)):\n    out[m.id, 0, :], out[m.id, 1, :] = tc.topk(x[m], 2)"
    out = torch.empty(2, 2, 2, device=device)
    kernel(body, "x: tc.Tensor[M], out: tc.Tensor[2, 2, 2]")(torch.tensor([1, 9, 3, 9, -5], device=device), out)
    assert out.tolist() == [[[9, 9], [1, 3]], [[-5, 0], [0, -1]]]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("tc.scan(lambda a, b: a + b * s, x[m], 0, 0.0)", "only its arguments and constants, and this one uses `s`"),
        ("tc.scan(lambda a, b: a + x[0], x[m], 0, 0.0)", "only do arithmetic on scalars"),
        ("tc.scan(lambda a, b: a[0], (x[m], x[m]), 0, (0, 0))", "must return 2 scalars"),
        ("tc.scan(lambda a, b: a, (x[m], x[m]), 0, 0.0)", "the identity must be 2 constants"),
        ("tc.reduce(lambda a, b: a / b, m.index, 0, 1)", "is given i64 and returns a run-time f32"),
        ("tc.reduce(3, x[m], 0, 1)", "cannot be called"),
        ("tc.topk(x[:], 5)", "cannot take 5"),
        ("tc.sum(x[m], keepdim=s)", "`keepdim` must be True or False"),
    ],
)
def test_a_misused_fold_is_refused_with_its_line(expression, message):
    with pytest.raises(tilec.CompileError, match=message) as raised:
        kernel(f"for m in tc.grid(tc.tiles(M)):\n    y = {expression}", "x: tc.Tensor[M], s: float")(torch.ones(4), 1.0)
    assert raised.value.location.line == 7
