"""The faults that generated programs have found in the CuTe DSL backend and its simulator, each cut down."""

import pytest
import torch

from tests.generated.trial import numbered, try_program
from tests.language.sources import module

MATRICES = "a: tc.Tensor[M, K], b: tc.Tensor[K, N], c: tc.Tensor[M, N], s: tc.Tensor[M]"
FOUND = {
    "two launches with layouts of one name": (
        """
        for m in tc.grid(tc.tiles(M)):
            c[m, :] = a[m, :] @ b[:, :] * tc.arange(N)
        for i in tc.grid(M):
            c[i, :] += tc.arange(N)
        """,
        "m=64",
    ),
    "a loop with no loads between two loads of one kind": (
        """
        for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
            acc = tc.zeros([m, n])
            for k in tc.tiles(K):
                left = a[m, k]
                for i in range(k.id):
                    left = tc.tanh(left).to(a.dtype)
                acc += left @ b[k, n]
            c[m, n] = acc
        """,
        "m=64 n=64 k=64 warps=4",
    ),
    "a commit between two copies into one stage": (
        """
        for m in tc.grid(tc.tiles(M)):
            acc = tc.zeros([m])
            for n in tc.tiles(N):
                acc += tc.sum(c[m.index // 3, n], axis=1)
                product = a[m, :] @ b[tc.arange(K) // 3, n]
                acc += tc.sum(product * b[m.index % 3, n], axis=1)
            s[m] = acc
        """,
        "m=64 n=32 warps=4 split=1",
    ),
    "a scan of pairs among the vectors that run ahead": (
        """
        for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
            acc = tc.zeros([m, n])
            for k in tc.tiles(K, size=64):
                steps = (0.5 * tc.sigmoid(s[k]), s[k].to(tc.f32))
                _, h = tc.scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), steps, 0, (1.0, 0.0))
                acc += (a[m, k] * h * s[k]).to(a.dtype) @ b[k, n]
            c[m, n] = acc
        """,
        "m=64 n=64 warps=4",
    ),
    "ping-pong whose idle copy repeats a scalar that the busy one shares": (
        """
        for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
            acc = tc.zeros([m, n]) + (max(K, m.start) - m.start)
            for k in reversed(tc.tiles(m.start, K)):
                acc += a[m, k] @ b[k, n]
            c[m, n] = acc
        """,
        "m=64 n=64 k=32 warps=4 pingpong=1",
    ),
    "ping-pong with a role for vectors": (
        """
        for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
            c[m, n] = tc.cumsum(a[m, :] @ b[:, n] * s[m][:, None], axis=1)
        """,
        "m=8 n=8 warps=4 pingpong=1",
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_it_stays_fixed(name):
    body, schedule = FOUND[name]
    source = module(body, MATRICES).replace("@tc.kernel", "@tc.kernel\n@tc.example(M=136, N=64, K=128, dtype=tc.bf16)")
    result = try_program(source, "simulator", pinned=schedule)
    assert result.compared, result.detail
    pytest.importorskip("cutlass")
    result = try_program(source, "cutedsl", pinned=schedule, compile_only=not torch.cuda.is_available())
    assert not result.kind, result.detail


def test_a_fence_before_a_wait_does_not_crash_ptxas():
    pytest.importorskip("cutlass")
    pinned = "m2=32 k37=48 warps=8 blocks=1 persistent=true group=3"
    assert not try_program(numbered(46, 99), "cutedsl", compile_only=True, pinned=pinned).kind
