"""Small kernels that between them use every kind of parameter and result."""

import tilec as tc

M, N = tc.dims("M N")


@tc.kernel
def affine(x: tc.Tensor[M, N], bias: tc.Tensor[N] | None = None, scale: float = 2.0, *, shift: int = 0):
    out = tc.empty([M, N], x.dtype)
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        value = x[m, n] * scale + shift
        if bias is not None:
            value += bias[n]
        out[m, n] = value
    return out


@tc.kernel
def add_into(target: tc.Tensor[M, N], source: tc.Tensor[M, N]):
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        target[m, n] = target[m, n] + source[m, n]


@tc.kernel
def halves(x: tc.Tensor[2 * M, N], function: tc.Const, seen: tc.Tensor[M] | None = None):
    """The function of the upper half, and the lower half's row sums after one spare element."""
    upper, sums = tc.empty([M, N], x.dtype), tc.empty([tc.maximum(M, 1) + 1], tc.f32)
    for m in tc.grid(tc.tiles(M)):
        upper[m, :] = function(x[m, :])
        sums[m + 1] = tc.sum(x[M + m, :], axis=1)
        if seen is not None:
            seen[m] = seen[m] + 1
    for i in tc.grid(1):
        sums[i] = 0.0
    if seen is not None:
        return upper, seen, sums, upper
    return upper, sums
