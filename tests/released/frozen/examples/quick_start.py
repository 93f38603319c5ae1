"""Write a kernel, call it, and call the library. It runs on a GPU if there is one, else in the interpreter."""

import torch

import tilec as tc
from tilec.kernels import dual_gemm

M, N, K = tc.dims("M N K")


@tc.kernel
@tc.example(M=4096, N=4096, K=4096, dtype=tc.bf16)
def linear_gelu(x: tc.Tensor[M, K], weight: tc.Tensor[N, K], bias: tc.Tensor[N]):
    out = tc.empty([M, N], x.dtype)
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        acc = tc.zeros([m, n])
        for k in tc.tiles(K):
            acc += x[m, k] @ weight[n, k].T
        out[m, n] = tc.gelu(acc + bias[n])
    return out


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, weight, bias = (torch.randn(shape, device=device).bfloat16() for shape in [(300, 520), (200, 520), (200,)])

    expected = torch.nn.functional.gelu(x.float() @ weight.float().T + bias)
    torch.testing.assert_close(linear_gelu(x, weight, bias), expected.bfloat16(), atol=1e-3, rtol=1e-2)
    print(f"linear_gelu matches torch on {device}")

    print("dual_gemm gives", list(dual_gemm(x, weight, activation="silu").shape))
