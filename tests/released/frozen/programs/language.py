import torch

import tilec as tc

M, N = tc.dims("M N")


@tc.kernel
@tc.example(M=4096, N=8192, dtype=tc.bf16)
def row_norms(x: tc.Tensor[M, N], eps: float = 0.0):
    out = tc.empty([M], tc.f32)
    for m in tc.grid(tc.tiles(M)):  # independent iterations, in one launch
        total = tc.zeros([m])
        for n in tc.tiles(N):  # in order
            total += tc.sum(x[m, n] ** 2, axis=1)
        out[m] = tc.sqrt(total + eps)
    return out


x = torch.randn(5, 300)
torch.testing.assert_close(row_norms(x), x.norm(dim=1))

@tc.kernel
def peek(x: tc.Tensor[M, N]):
    for m in tc.grid(tc.tiles(M, size=2)):
        if m.id == 1:
            print("rows", m, "sum to", tc.sum(x[m, :], axis=1))


with tc.use_backend("interpreter"):
    peek(x)
