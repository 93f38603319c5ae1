import math

import torch


def launch(a, b, low, scale, *, empty=torch.empty):
    """Runs the kernel on arguments that are known to fit this variant."""
    Batch = a.shape[0]
    M = a.shape[1]
    K = a.shape[2]
    N = b.shape[0]
    scale = float(scale)
    device = a.device
    # gated.tile:14: out = tc.empty([Batch, M, N], a.dtype)
    out = empty(size=(Batch, M, N), dtype=torch.bfloat16, device=device)
    # gated.tile:15: for i, m, n in tc.grid(Batch, tc.tiles(M), tc.tiles(N)):
    m_count = (M + 63) // 64
    n_count = (N + 47) // 48
    if Batch > 0 and m_count > 0 and n_count > 0:
        if Batch * m_count * n_count > 2146435072:
            raise ValueError('a grid may have at most 2146435072 iterations')
        gated_launch.run(low, out if Batch and M and N else out.new_zeros((1, 1, 1)), a if Batch and M and K else a.new_zeros((1, 1, 1)), b if N and K else b.new_zeros((1, 1)), Batch, M, N, K, scale)
    return out


def expect(condition, message):
    if not condition:
        raise ValueError(message)


def gated(a, b, low, scale, *, empty=torch.empty):
    """Checks that the arguments fit this variant of the kernel, and runs it."""
    expect(torch.is_tensor(a) and a.dtype == torch.bfloat16 and a.dim() == 3, 'gated: a must be a bfloat16 tensor with 3 axes')
    expect(torch.is_tensor(b) and b.dtype == torch.bfloat16 and b.dim() == 2, 'gated: b must be a bfloat16 tensor with 2 axes')
    expect(torch.is_tensor(low) and low.dtype == torch.bfloat16 and low.dim() == 2, 'gated: low must be a bfloat16 tensor with 2 axes')
    expect(isinstance(scale, (int, float)), 'gated: scale must be a number')
    Batch = a.shape[0]
    M = a.shape[1]
    K = a.shape[2]
    N = b.shape[0]
    expect(a.is_cuda, 'gated: a must be on a GPU')
    expect(a.shape == (Batch, M, K), 'gated: a must have the shape [Batch, M, K]')
    expect(a.stride(0) % 8 == 0 or Batch == 1 or a.numel() == 0, 'gated: the stride of axis 0 of a must be a multiple of 8')
    expect(a.stride(0) != 0 or Batch == 1 or a.numel() == 0, 'gated: axis 0 of a must not have stride 0')
    expect(a.stride(1) % 8 == 0 or M == 1 or a.numel() == 0, 'gated: the stride of axis 1 of a must be a multiple of 8')
    expect(a.stride(1) != 0 or M == 1 or a.numel() == 0, 'gated: axis 1 of a must not have stride 0')
    expect(a.stride(2) == 1 or K == 1 or a.numel() == 0, 'gated: axis 2 of a must have stride 1')
    expect(a.data_ptr() % 16 == 0 or a.numel() == 0, 'gated: a must start at a multiple of 16 bytes')
    expect(b.device == a.device, 'gated: b must be on the device of a')
    expect(b.shape == (N, K), 'gated: b must have the shape [N, K]')
    expect(b.stride(0) % 8 == 0 or N == 1 or b.numel() == 0, 'gated: the stride of axis 0 of b must be a multiple of 8')
    expect(b.stride(0) != 0 or N == 1 or b.numel() == 0, 'gated: axis 0 of b must not have stride 0')
    expect(b.stride(1) == 1 or K == 1 or b.numel() == 0, 'gated: axis 1 of b must have stride 1')
    expect(b.data_ptr() % 16 == 0 or b.numel() == 0, 'gated: b must start at a multiple of 16 bytes')
    expect(low.device == a.device, 'gated: low must be on the device of a')
    expect(low.shape == (M, 16), 'gated: low must have the shape [M, 16]')
    expect(low.stride(0) % 8 == 0 or M == 1 or low.numel() == 0, 'gated: the stride of axis 0 of low must be a multiple of 8')
    expect(low.stride(0) != 0 or M == 1 or low.numel() == 0, 'gated: axis 0 of low must not have stride 0')
    expect(low.stride(1) == 1 or 16 == 1 or low.numel() == 0, 'gated: axis 1 of low must have stride 1')
    expect(low.data_ptr() % 16 == 0 or low.numel() == 0, 'gated: low must start at a multiple of 16 bytes')
    expect(N % 8 == 0, 'gated: the rows of out must be a multiple of 8 long')
    expect(max((Batch, M, K, N)) < 1073741824, 'gated: every size must be less than 1073741824')
    with torch.cuda.device_of(a):
        return launch(a, b, low, scale, empty=empty)
