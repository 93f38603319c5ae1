"""Offsets past 2**31 and grids past 65,535. The far-flung tensors touch only a few pages of their buffers."""

import pytest
import torch

import tilec
from tests.library.calls import assert_close, check_decode, check_scan, decode_arguments, scan_arguments
from tilec import kernels
from tilec.kernels import reference


def spread(tensor):
    """The same values, with the last slice of the first axis more than 2**31 elements from the first."""
    stride = 8 * (2**28 // (len(tensor) - 1) + 1)
    buffer = tensor.new_empty(stride * (len(tensor) - 1) + tensor[0].numel())
    return buffer.as_strided(tensor.shape, (stride, *tensor[0].contiguous().stride())).copy_(tensor)


def test_far_offsets_in_products(device):
    x, weight = (torch.randn(rows, 64, device=device).bfloat16() for rows in (24, 48))
    assert_close(kernels.matmul(spread(x), weight.T), reference.matmul(x, weight.T))
    assert_close(kernels.dual_gemm(x, spread(weight)), reference.dual_gemm(x, weight))


def test_far_offsets_in_the_scan(device):
    arguments = scan_arguments(device, batch=3, length=70, heads=2)
    check_scan(arguments | {"x": spread(arguments["x"])})


def test_far_offsets_in_the_pool(device):
    pool = spread(torch.randn(5, 4, 48, 32, device=device).bfloat16())
    indices = torch.tensor([4, 0, 3], dtype=torch.int32, device=device)
    check_decode(decode_arguments(device, initial_state_source=pool, initial_state_indices=indices))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cutedsl"])
def test_grids_past_65535(backend):
    many = 70_000
    with tilec.use_backend(backend):
        a, b = torch.randn(2, many, 16, 16, device="cuda").bfloat16()
        assert_close(kernels.matmul(a, b), reference.matmul(a, b))
        check_scan(scan_arguments("cuda", batch=many, length=3, heads=2))
        arguments = decode_arguments("cuda", batch=many, heads=1, value_heads=1, slots=many)
        pool = arguments["initial_state_source"].clone()
        out = kernels.fused_sigmoid_gating_delta_rule_update(**arguments)
    for rows in (slice(0, 20), slice(65_530, 65_550), slice(-20, None)):
        part = {name: arguments[name][rows] for name in ("q", "k", "v", "a", "b", "initial_state_indices")}
        expected = reference.fused_sigmoid_gating_delta_rule_update(**arguments | part | {"initial_state_source": pool})
        assert_close(out[rows], expected)
        slots = part["initial_state_indices"]
        assert_close(arguments["initial_state_source"][slots], pool[slots])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cutedsl"])
def test_cuda_graphs_on_side_streams(backend):
    """A capture fails if anything in it waits for the GPU."""
    scan = scan_arguments("cuda", length=2048, return_final_states=True)
    decode = decode_arguments("cuda", disable_state_update=True)
    x, weight = (torch.randn(rows, 4096, device="cuda").bfloat16() for rows in (8, 256))

    def everything():
        decoded = kernels.fused_sigmoid_gating_delta_rule_update(**decode)
        return *kernels.mamba_chunk_scan_combined(**scan), decoded, kernels.dual_gemm(x, weight)

    with tilec.use_backend(backend):
        everything()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = everything()
        for tensor in (scan["x"], decode["v"], x):
            tensor.normal_()
        graph.replay()
        graph.replay()
        assert all(torch.equal(*pair) for pair in zip(captured, everything(), strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cutedsl"])
def test_split_products_on_two_streams_at_once(backend):
    xs, weight = torch.randn(2, 8, 4096, device="cuda").bfloat16(), torch.randn(256, 4096, device="cuda").bfloat16()
    streams, results = [torch.cuda.Stream() for _ in xs], []
    with tilec.use_backend(backend), tilec.use_schedule("split=4"):
        alone = [kernels.dual_gemm(x, weight) for x in xs]
        torch.cuda.synchronize()
        for _ in range(100):
            for x, stream in zip(xs, streams):
                with torch.cuda.stream(stream):
                    results.append(kernels.dual_gemm(x, weight))
    torch.cuda.synchronize()
    assert_close(alone[0], reference.dual_gemm(xs[0], weight))
    assert all(torch.equal(result, alone[iteration % 2]) for iteration, result in enumerate(results))
