import tilec as tc

M, N, K = tc.dims("M N K")


@tc.kernel
@tc.example(M=4096, N=4096, K=4096, dtype=tc.bf16)
def matmul(a: tc.Tensor[M, K], b: tc.Tensor[K, N]):
    out = tc.empty([M, N], a.dtype)
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        acc = tc.zeros([m, n])
        for k in tc.tiles(K):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc
    return out
