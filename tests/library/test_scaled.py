import pytest
import torch

import tilec
from tests.library.calls import assert_close
from tilec import kernels
from tilec.kernels import reference

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def normal(device, *shape, dtype=E4M3):
    return torch.randn(shape, device=device).to(dtype)


def scales(device, *shape):
    return torch.rand(shape, device=device) / 4 + 0.05


@pytest.mark.parametrize(
    ("rows", "n", "k", "per_row", "dtypes"),
    [
        ((136,), 72, 272, True, (E4M3, E4M3)),
        ((2, 5), 40, 144, False, (E5M2, E5M2)),
        ((24,), 40, 64, True, (E5M2, E4M3)),
        ((1,), 35, 67, False, (E4M3, E4M3)),
        ((0,), 16, 32, True, (E4M3, E4M3)),
        ((8,), 16, 0, True, (E4M3, E4M3)),
    ],
    ids=str,
)
def test_scaled_matmul(device, rows, n, k, per_row, dtypes):
    a, b = normal(device, *rows, k, dtype=dtypes[0]), normal(device, n, k, dtype=dtypes[1]).T
    factors = (scales(device, *rows, 1), scales(device, 1, n)) if per_row else (scales(device), scales(device, 1))
    out = kernels.scaled_matmul(a, b, *factors)
    assert out.dtype == torch.bfloat16
    assert_close(out, reference.scaled_matmul(a, b, *factors))


def test_a_bias_and_operands_whose_depth_is_not_contiguous(device):
    arguments = normal(device, 48, 32).T, normal(device, 48, 64), scales(device, 32), scales(device), scales(device, 64)
    assert_close(kernels.scaled_matmul(*arguments, out_dtype=torch.float16), reference.scaled_matmul(*arguments))


@pytest.mark.parametrize(("count", "activation"), [(1, "silu"), (2, "silu"), (144, "gelu_tanh")])
def test_scaled_dual_gemm(device, count, activation):
    x, weight = normal(device, 2, 4, 144), normal(device, 144, 144)
    arguments = x, weight, scales(device, 2, 4, 1), scales(device, count), activation
    assert_close(kernels.scaled_dual_gemm(*arguments), reference.scaled_dual_gemm(*arguments))


def test_under_torch_compile():
    def layer(x, weight, x_scale, weight_scale):
        gated = kernels.scaled_dual_gemm(x, weight, x_scale, weight_scale, out_dtype=torch.float16)
        return gated, kernels.scaled_matmul(x, weight.T, x_scale, weight_scale)

    arguments = normal("cpu", 2, 5, 32), normal("cpu", 48, 32), scales("cpu", 2, 5, 1), scales("cpu", 48)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert all(map(torch.equal, compiled(*arguments), layer(*arguments)))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cutedsl"])
def test_long_sums_are_as_accurate_as_torchs(backend):
    """Products of one sign show what the tensor cores' short accumulator loses."""
    a, b = (torch.rand(256, 16384, device="cuda").to(E4M3) for _ in range(2))
    arguments = a, b.T, scales("cuda"), scales("cuda")
    with tilec.use_backend(backend):
        results = [each(*arguments, out_dtype=torch.float32) for each in (kernels.scaled_matmul, torch._scaled_mm)]
    ours, theirs = ((each - reference.scaled_matmul(*arguments)).norm() for each in results)
    assert ours <= 1.25 * theirs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.ones(4, 8)}, "a must hold rows of float8"),
        ({"scale_a": 1.0}, r"scale_a must be a tensor of one element or of the shape \[4, 1\] or \[4\], not a float"),
        ({"scale_b": torch.ones(4)}, r"scale_b must be .* not the shape \[4\]"),
        ({"scale_b": torch.ones(2, 3)}, r"scale_b must be .* not the shape \[2, 3\]"),
        ({"scale_a": torch.ones(2, 2)}, "scale_a must be"),
        ({"a": normal("cpu", 8, 8), "scale_a": torch.ones(1, 8)}, "scale_a must be"),
        ({"a": normal("cpu", 2, 3, 8), "scale_a": torch.ones(3, 2, 1)}, "scale_a must be"),
        ({"out_dtype": torch.int32}, "out_dtype"),
        ({"b": normal("cpu", 7, 6)}, "K"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"a": normal("cpu", 4, 8), "b": normal("cpu", 8, 6), "scale_a": torch.ones(1), "scale_b": torch.ones(6)}
    with pytest.raises(tilec.ArgumentError, match=message):
        kernels.scaled_matmul(**good | change)


@pytest.mark.parametrize("shape", [(1, 2), (4, 3), (6, 2)])
def test_block_scales_are_not_taken_for_a_weights_rows(shape):
    with pytest.raises(tilec.ArgumentError, match="weight_scale must be"):
        kernels.scaled_dual_gemm(normal("cpu", 4, 256), normal("cpu", 12, 256), torch.ones(1), torch.ones(shape))


@pytest.mark.filterwarnings("error")
def test_each_spelling_of_a_scale():
    x, weight = normal("cpu", 2, 3, 16), normal("cpu", 8, 16)
    rows, columns = scales("cpu", 6), scales("cpu", 8)
    product = reference.scaled_matmul(x, weight.T, rows, columns)
    for row_shape, column_shape in [((6,), (8,)), ((6, 1), (1, 8)), ((2, 3), (8, 1)), ((2, 3, 1), (8,))]:
        assert_close(kernels.scaled_matmul(x, weight.T, rows.view(row_shape), columns.view(column_shape)), product)
    gated = reference.scaled_dual_gemm(x, weight, rows, columns)
    for shape in [(8, 1), (1, 8), (2, 4), (2, 4, 1)]:
        assert_close(kernels.scaled_dual_gemm(x, weight, rows, columns.view(shape)), gated)


def test_a_scale_that_could_run_along_k_warns():
    x, weight, one = normal("cpu", 4, 8), normal("cpu", 8, 8), torch.ones(())
    with pytest.warns(UserWarning, match="scales its columns"):
        kernels.scaled_matmul(x, weight.T, one, torch.ones(8, 1))
    with pytest.warns(UserWarning, match="scales its rows"):
        kernels.scaled_dual_gemm(x, weight, one, torch.ones(1, 8))
