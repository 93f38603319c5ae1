"""The corners of the language, on every backend."""

import math

import pytest
import torch

import tilec
from tests.language.sources import from_tile, kernel, module
from tests.language.test_meaning import ARGUMENTS, CASES, rows
from tilec.harness.memory import Arena
from tilec.language.arithmetic import FLOAT_FUNCTIONS


@pytest.mark.parametrize("body", CASES)
def test_each_feature_means_what_torch_means(body, device):
    arguments = {name: item.to(device) if torch.is_tensor(item) else item for name, item in ARGUMENTS.items()}
    fixed = rows(body).replace("tc.tiles(M)", "tc.tiles(M, size=4)").replace("tc.tiles(1, M)", "tc.tiles(1, M, size=4)")
    out = tilec.Kernel(from_tile(fixed))(**arguments)
    torch.testing.assert_close(out.cpu(), torch.as_tensor(CASES[body]).float().expand(10, 6), rtol=1e-5, atol=1e-5)


def test_functions_are_accurate_from_tiny_to_huge(device):
    stores = "".join(f"    out[{row}, m] = tc.{name}(x[m])\n" for row, name in enumerate(FLOAT_FUNCTIONS))
    apply = kernel(f"for m in tc.grid(tc.tiles(M)):\n{stores}", "x: tc.Tensor[M], out: tc.Tensor[N, M]")
    sizes = torch.tensor([1e-30, 1e-8, 1e-3, 0.29, 0.31, 0.36, 1, 3, 19.9, 20.1, 80, 200, 1e4, 1e10])
    x = torch.cat([sizes, -sizes, torch.tensor([0, math.nan])])
    out, expected = torch.empty(len(FLOAT_FUNCTIONS), len(x), device=device), torch.empty(len(FLOAT_FUNCTIONS), len(x))
    apply(x.to(device), out)
    with tilec.use_backend("interpreter"):
        apply(x, expected)
    torch.testing.assert_close(out.cpu(), expected, rtol=1e-5, atol=1e-6, equal_nan=True)


def test_padding_never_reaches_a_result_and_nan_always_does(device):
    body = """
        for i in tc.grid(M):
            for k in tc.tiles(N, size=16):
                inverse = 1.0 / x[i, k]
                out[i, 0], out[i, 1] = tc.sum(inverse), tc.max(-inverse)
                out[i, 2] = tc.cumsum(inverse, axis=0, reverse=True)[0]
    """
    x, out = torch.tensor([[1, 2, 4], [1, math.nan, 4]], device=device), torch.empty(2, 3, device=device)
    kernel(body, "x: tc.Tensor[M, N], out: tc.Tensor[M, 3]")(x, out)
    torch.testing.assert_close(out.cpu(), torch.tensor([[1.75, -0.25, 1.75], [math.nan] * 3]), equal_nan=True)


def test_a_loaded_index_out_of_range_touches_no_other_memory(device):
    body = """
        for i in tc.grid(K):
            seen[0, i, :] = x[at[i], :]
            seen[1, i, :] = x[0, at[i] : at[i] + N]
            out[0, at[i], :] = 1.0
        for k in tc.grid(tc.tiles(K)):
            seen[2, k, :] = x[at[k], :]
            out[1, at[k], :] = 1.0
    """
    signature = "x: tc.Tensor[M, N], at: tc.Tensor[K], seen: tc.Tensor[3, K, N], out: tc.Tensor[2, M, N]"
    at = torch.tensor([-8, 8, 2**31, 2**32, 2**32 + 1, -(2**32), 2**61, -(2**63), 2**63 - 1], device=device)
    arena = Arena(device)
    x, seen, out = (arena.empty(shape, dtype=torch.float32).fill_(7) for shape in ((3, 8), (3, len(at), 8), (2, 3, 8)))
    kernel(body, signature)(x, at, seen, out)
    assert (seen == 0).all() and (out == 7).all() and arena.trespass() is None


GATHERED_PRODUCT = """
    for i in tc.grid(K):
        out[i, :, :] = a[:, :] @ b[at[i], 0:64, 0:64] + b[0, at[i] * 8 : at[i] * 8 + 64, 0:64] @ a[:, :]
"""
GATHERED = "a: tc.Tensor[64, 64], b: tc.Tensor[M, N, Width], at: tc.Tensor[K], out: tc.Tensor[K, 64, 64]"


@pytest.mark.parametrize("shape", [(0, 64, 64), (3, 0, 64), (3, 64, 0), (0, 0, 0), (1, 64, 64), (3, 64, 64)])
def test_a_dot_reads_zeros_from_an_empty_tensor_or_from_far_outside(shape, device):
    text = module(GATHERED_PRODUCT, GATHERED, 'Width = tc.dims("Width")')
    at = torch.tensor([0] * (0 in shape) + [-8, 8, 2**27, -(2**27), 2**30, 2**31, 2**32, -(2**40)], device=device)
    a, b = (torch.ones(each, dtype=torch.bfloat16, device=device) for each in ((64, 64), shape))
    out = torch.ones(len(at), 64, 64, device=device)
    tilec.Kernel(from_tile(text))(a, b, at, out)
    assert (out == 0).all()
