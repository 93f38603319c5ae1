"""The keywords that the language's own functions take, which `inspect.signature` cannot show."""

import torch

import tilec as tc

M, N = tc.dims(names="M N")


@tc.kernel
@tc.example(M=8, N=16, x=tc.draw(dtype=tc.f32, scale=2.0, order=(1, 0), pad=8, shift=1))
def keywords(x: tc.Tensor[M, N]):
    tc.require(condition=N > 1, message="two columns")
    out = tc.empty(shape=[M, N], dtype=tc.f32)
    for m in tc.grid(tc.tiles(0, M, size=2)):
        xs = x[m, :] + tc.zeros(shape=[m, N], dtype=tc.f32)
        ones = tc.full(shape=[N, N], value=1, dtype=tc.f32)
        xs = tc.dot(a=xs, b=ones, precision="f32") + tc.cumsum(tile=xs, axis=1, reverse=True)
        xs = tc.cat(tiles=[xs[:, 1:], xs[:, :1]], axis=1)
        extremes = tc.sum(tile=xs, axis=1) + tc.max(tile=xs, axis=1) + tc.min(tile=xs, axis=1)
        clamped = tc.maximum(a=tc.minimum(a=xs, b=9), b=tc.abs(x=-3))
        out[m, :] = tc.where(tc.arange(size=N) > 0, clamped, extremes[:, None]).to(dtype=tc.f32)
    return out


x = torch.arange(12.0).view(3, 4)
xs = (x.sum(1, keepdim=True) + x.flip(1).cumsum(1).flip(1)).roll(-1, 1)
expected = xs.clamp(3, 9)
expected[:, 0] = xs.sum(1) + xs.amax(1) + xs.amin(1)
torch.testing.assert_close(keywords(x), expected)
