"""Atomics, and the filled tensors that they start from."""

import math

import pytest
import torch

import tilec
from tests.language.sources import kernel

SCATTER = """
    out = tc.full([K, N], start, x.dtype)
    for m, n in tc.grid(tc.tiles(M, size=8), tc.tiles(N)):
        combine(out[ids[m], n], x[m, n])
    return out
"""
SCATTER_SIGNATURE = "x: tc.Tensor[M, N], ids: tc.Tensor[M], like: tc.Tensor[K], start: float, combine: tc.Const"
COMBINERS = {"sum": tilec.atomic_add, "amax": tilec.atomic_max, "amin": tilec.atomic_min}


@pytest.mark.parametrize(
    ("how", "dtype", "columns"),
    [
        ("sum", torch.float32, 16),
        ("sum", torch.float16, 24),
        ("sum", torch.bfloat16, 16),
        ("sum", torch.bfloat16, 5),
        ("sum", torch.int64, 5),
        ("amax", torch.float32, 16),
        ("amin", torch.float32, 5),
        ("amax", torch.int32, 5),
        ("amin", torch.int64, 8),
    ],
)
def test_equal_indices_and_iterations_meet_at_an_element(how, dtype, columns, device):
    x, ids = torch.randint(-9, 9, (21, columns)).to(dtype), torch.randint(-1, 6, (21,))
    if dtype == torch.float32:
        x[0, 0], x[1, 1], ids[:2] = math.nan, -math.nan, 2
    kept = (ids >= 0) & (ids < 5)
    expected = torch.full((5, columns), -2).to(dtype)
    expected.scatter_reduce_(0, ids[kept, None].expand(-1, columns), x[kept], how)
    arguments = (x.to(device), ids.to(device), torch.empty(5, device=device), -2.0, COMBINERS[how])
    torch.testing.assert_close(kernel(SCATTER, SCATTER_SIGNATURE)(*arguments).cpu(), expected, equal_nan=True)


TOTALS = """
    total, columns, count = tc.zeros([1]), tc.zeros([N]), tc.zeros([], tc.i32)
    for m in tc.grid(tc.tiles(M, size=4)):
        tc.atomic_add(total[0], tc.sum(x[m, :]))
        tc.atomic_add(columns[:], tc.sum(x[m, :], axis=0))
        tc.atomic_add(count[()], len(m))
    return total, columns, count
"""


def test_what_several_threads_hold_is_added_once(device):
    x = torch.randn(10, 6, device=device)
    total, columns, count = kernel(TOTALS, "x: tc.Tensor[M, N]")(x)
    torch.testing.assert_close((total[0], columns, count.item()), (x.sum(), x.sum(0), 10))


def test_a_float_sum_has_a_fixed_order_or_raises_if_one_is_required(request):
    totals, x = kernel(TOTALS, "x: tc.Tensor[M, N]"), torch.ones(10, 6)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert totals(x)[0].item() == 60
    x = x.to("cuda" if torch.cuda.is_available() else "cpu")
    with tilec.use_backend("triton"):
        with pytest.raises(RuntimeError, match="deterministic implementation, because tc.atomic_add on line 8"):
            totals(x)
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match="deterministic"):
            assert totals(x)[0].item() == 60


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x[m] = out[m]", "`out` is loaded in the grid that gives it tc.atomic_add on line 7"),
        ("out[m] = 0.0", "`out` is stored in the grid"),
        ("tc.atomic_max(out[m], 1.0)", "`out` is given tc.atomic_max in the grid"),
        ("tc.atomic_add(out, 1.0)", "changes elements of a tensor, not the tensor `out`"),
        ("tc.atomic_max(x[m], 1.0)", "takes a tensor of f32, i32, i64, but `x` is bf16"),
    ],
)
def test_a_misused_atomic_is_refused_with_its_line(line, message):
    body = f"for m in tc.grid(tc.tiles(M)):\n    tc.atomic_add(out[m], 1.0)\n    {line}"
    with pytest.raises(tilec.CompileError, match=message) as raised:
        kernel(body, "x: tc.Tensor[M], out: tc.Tensor[M]")(torch.zeros(4).bfloat16(), torch.zeros(4))
    assert raised.value.location.line == 8
