import pytest
import torch

import tilec
from tests.library.calls import assert_close
from tilec import kernels
from tilec.kernels import reference


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device, dtype=dtype)


def check_matmul(a, b):
    out = kernels.matmul(a, b)
    assert out.dtype == a.dtype
    assert_close(out, reference.matmul(a, b))


@pytest.mark.parametrize("order", ["nn", "nt", "tn", "tt"])
def test_operand_orders(device, order):
    a = normal(device, 200, 136).T if order[0] == "t" else normal(device, 136, 200)
    b = normal(device, 72, 200).T if order[1] == "t" else normal(device, 200, 72)
    check_matmul(a, b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dtypes(device, dtype):
    check_matmul(normal(device, 72, 136, dtype=dtype), normal(device, 136, 40, dtype=dtype))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 64, 64), (64, 1, 64), (33, 17, 1), (35, 67, 131), (0, 8, 8), (8, 8, 0)])
def test_one_row_odd_width_and_empty(device, m, n, k):
    check_matmul(normal(device, m, k), normal(device, n, k).T)


def test_unaligned_and_strided_operands(device):
    check_matmul(normal(device, 40, 73)[:, 1:], normal(device, 144, 48)[::2, ::2])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 24, 32), (3, 32, 16)),
        ((2, 3, 24, 32), (32, 16)),
        ((24, 32), (2, 32, 16)),
        ((2, 1, 24, 32), (3, 32, 16)),
        ((2, 1, 2, 8, 32), (1, 2, 1, 32, 16)),
        ((0, 24, 32), (0, 32, 16)),
        ((32,), (2, 32, 16)),
        ((24, 32), (32,)),
        ((32,), (32,)),
    ],
)
def test_batches_and_vectors_follow_torch(device, left, right):
    check_matmul(normal(device, *left), normal(device, *right))


@pytest.mark.parametrize(
    ("shape", "inner", "dtype", "activation"),
    [
        ((1, 136), 200, torch.bfloat16, "silu"),
        ((2, 8, 136), 72, torch.float16, "gelu_tanh"),
        ((150, 64), 72, torch.bfloat16, "gelu"),
        ((67,), 35, torch.bfloat16, "silu"),
        ((0, 64), 16, torch.bfloat16, "silu"),
        ((3, 2, 0), 16, torch.bfloat16, "silu"),
    ],
)
def test_dual_gemm(device, shape, inner, dtype, activation):
    x, weight = normal(device, *shape, dtype=dtype), normal(device, 2 * inner, shape[-1], dtype=dtype) / 8
    assert_close(kernels.dual_gemm(x, weight, activation), reference.dual_gemm(x, weight, activation))


def test_dual_gemm_takes_any_strides(device):
    x, weight = normal(device, 9, 73)[:, 1:], normal(device, 72, 80).T / 8
    assert_close(kernels.dual_gemm(x, weight), reference.dual_gemm(x, weight))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.matmul(torch.ones(2, 3), torch.ones(4, 2)), "K"),
        (lambda: kernels.matmul(torch.ones(2, 3), torch.ones(3, 2).half()), "one dtype"),
        (lambda: kernels.matmul(torch.ones(2, 2, 3), torch.ones(3, 3, 2)), "do not broadcast"),
        (lambda: kernels.dual_gemm(torch.ones(2, 3), torch.ones(5, 3)), "weight"),
        (lambda: kernels.dual_gemm(torch.ones(2, 3), torch.ones(4, 3), "relu"), "not one of silu"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(tilec.ArgumentError, match=message):
        call()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["matmul", "dual_gemm"])
def test_autocast(name, compiled):
    """The result has autocast's dtype, and each gradient its operand's."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = normal(device, 2, 8, 16, dtype=torch.float16).requires_grad_()
    weight = (normal(device, 16, 16, dtype=torch.float32) / 4).requires_grad_()
    function = getattr(kernels, name)
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    with torch.autocast(device, torch.bfloat16):
        out = function(x, weight)
    expected = getattr(reference, name)(x.bfloat16(), weight.bfloat16())
    assert out.dtype == torch.bfloat16
    assert_close(out, expected)
    ours, theirs = (torch.autograd.grad(each.sum(), (x, weight)) for each in (out, expected))
    for gradient, want in zip(ours, theirs):
        assert gradient.dtype == want.dtype
        assert_close(gradient, want, torch.bfloat16)
    assert function(weight, weight).dtype == torch.float32


def test_autocast_leaves_doubles_alone():
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(tilec.ArgumentError, match="float64"):
        kernels.matmul(torch.ones(2, 2).double(), torch.ones(2, 2))
