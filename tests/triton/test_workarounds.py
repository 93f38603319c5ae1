"""Valid programs that Triton's compiler gets wrong or aborts on, unless they are spelt with care."""

import pytest
import torch

from tests.triton.compiled import compile_text
from tests.triton.test_targets import MATRICES, PRODUCT, SQUARE

triton = pytest.importorskip("triton")


@pytest.mark.parametrize("update", ["total + tc.max(x[m, k], axis=1)", "total * 0.5 + tc.sum(x[m, k], axis=1)"])
def test_a_reduction_stays_in_its_loop(update):
    body = f"""
        tc.require(N % 256 == 0)
        for m in tc.grid(tc.tiles(M)):
            total = tc.zeros([m])
            for k in tc.tiles(N):
                total = {update}
            out[m] = total
    """
    code = compile_text(body, "x: tc.Tensor[M, N], out: tc.Tensor[M]", "m=8 k=256", x=(64, 512), out=(64,))["ttgir"]
    assert code.count('"tt.reduce"') == 1 and code.index('"tt.reduce"') < code.index("scf.yield")


def test_a_slice_of_one_row_compiles():
    body = "for m in tc.grid(tc.tiles(M)):\n    a = x[:, m]\n    x[:, m] = tc.cat([a[1:], a[:1]])"
    assert "tt.gather" not in compile_text(body, "x: tc.Tensor[N, M]", "m=32 warps=8", x=(2, 64))["ttgir"]


def test_a_loop_that_triton_will_not_pipeline_has_no_descriptors():
    body = """
        for m in tc.grid(M):
            for k in tc.tiles(K):
                tile = x[k, :]
                gram = tile @ tile.T
                for i in range(m):
                    out[m, i, k, k] = gram
    """
    signature, shapes = "x: tc.Tensor[K, N], out: tc.Tensor[M, M, K, K]", {"x": (256, 128), "out": (2, 2, 256, 256)}
    code = compile_text(body, signature, "k=64 stages=2", dtype=torch.bfloat16, **shapes)
    assert "descriptor_load" not in code["ttir"]


def test_hopper_products_are_not_assembled_by_ptxas_12_8():
    body = "for m in tc.grid(tc.tiles(M)):\n    x[m, :] = (x[m, :] @ w[:, :].T).to(x.dtype) @ w[:, :]"
    signature, before = "x: tc.Tensor[M, N], w: tc.Tensor[K, N]", triton.knobs.nvidia.ptxas
    version_in_keys = triton.backends.nvidia.compiler.get_ptxas_version
    version_in_keys.cache_clear()
    code = compile_text(body, signature, "m=64", dtype=torch.bfloat16, x=(64, 16), w=(64, 16))
    assert "wgmma" in code["ptx"] and ".version 8.7" not in code["ptx"]
    assert triton.knobs.nvidia.ptxas == before and version_in_keys(90) == version_in_keys.__wrapped__(90)


def test_a_wide_product_waits_once_a_turn():
    schedule = "m=128 n=256 k=64 warps=8 stages=4"
    sass = compile_text(PRODUCT, MATRICES, schedule, dtype=torch.bfloat16, **SQUARE)["sass"]
    assert sass.count("HGMMA") == 4 and sass.count("WARPGROUP.DEPBAR") == 2
