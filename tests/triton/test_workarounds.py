"""Valid programs that Triton's compiler gets wrong or aborts on, unless they are spelt with care."""

import contextlib
import ctypes
import os
import runpy
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.triton.compiled import compile_text, pipelined_ir, planned
from tests.triton.test_targets import MATRICES, PRODUCT, SQUARE
from tilec.backends import triton as backend
from tilec.backends.triton.prelude import called_by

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


def test_a_wide_product_waits_once_an_iteration():
    schedule = "m=128 n=256 k=64 warps=8 stages=4"
    sass = compile_text(PRODUCT, MATRICES, schedule, dtype=torch.bfloat16, **SQUARE)["sass"]
    assert sass.count("HGMMA") == 4 and sass.count("WARPGROUP.DEPBAR") == 2


@pytest.mark.parametrize(("version", "by_tma"), [("3.6.0", False), ("3.7.0", True)])
@pytest.mark.parametrize("arch", ["sm_100a", "sm_120"])
def test_blackwell_has_tma_only_where_triton_mends_its_descriptors(arch, version, by_tma, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    schedule = "m=128 n=128 k=64 warps=4 stages=2"
    launch = planned(PRODUCT, MATRICES, schedule, arch, torch.bfloat16, **SQUARE)
    assert ("TensorDescriptor" in backend.emit(*launch)) == by_tma
    assert ("Triton 3.6 lacks the workaround" in backend.explain(*launch)) != by_tma
    assert "TensorDescriptor" in backend.emit(*planned(PRODUCT, MATRICES, schedule, "sm_90a", torch.bfloat16, **SQUARE))


def test_a_blackwell_module_with_tma_refuses_triton_3_6(monkeypatch, tmp_path):
    monkeypatch.setattr(triton, "__version__", "3.7.0")
    launch = planned(PRODUCT, MATRICES, "m=128 n=128 k=64 stages=2", "sm_100a", torch.bfloat16, **SQUARE)
    (tmp_path / "emitted.py").write_text(backend.emit(*launch))
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    with pytest.raises(RuntimeError, match=r"needs Triton 3\.7 on Blackwell"):
        runpy.run_path(str(tmp_path / "emitted.py"))


def test_on_blackwell_a_load_for_a_dot_in_a_branch_has_no_descriptor(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.7.0")
    body = """
        for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
            acc, other = tc.zeros([m, n]), tc.zeros([m, n])
            for k in tc.tiles(K):
                x, w = b[m, k], a[n, k]
                acc += a[m, k] @ b[n, k].T
                if k.id % 2 == 0:
                    other += x @ w.T
            out[m, n] = acc + other
    """
    launch = planned(body, MATRICES, "m=64 n=64 k=64 stages=2", "sm_100a", torch.bfloat16, **SQUARE)
    assert backend.explain(*launch).count("by TMA") == 2


@pytest.mark.parametrize(
    ("other_ptxas", "driver", "swaps"), [("12.9", 12080, True), ("13.1", 13000, True), ("13.1", 12080, False)]
)
def test_ptxas_12_8_is_replaced_only_by_one_that_the_driver_loads(other_ptxas, driver, swaps, monkeypatch, recwarn):
    tools = SimpleNamespace(
        ptxas=SimpleNamespace(version="12.8"),
        ptxas_blackwell=SimpleNamespace(version=other_ptxas, path="the other ptxas"),
        scope=contextlib.nullcontext,
    )

    def get_version(pointer):
        pointer._obj.value = driver

    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(cuDriverGetVersion=get_version))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    stand_in = SimpleNamespace(knobs=SimpleNamespace(nvidia=tools), JITFunction=SimpleNamespace, backends=mock.Mock())
    names = {"triton": stand_in} | {module.__name__: module for module in (torch, contextlib, ctypes, os, warnings)}
    exec("\n".join(called_by("carefully_assembled")), names)
    kernel = SimpleNamespace(_do_compile=lambda: (tools.ptxas == "the other ptxas", "DISABLE_MMA_V3" in os.environ))
    assert names["carefully_assembled"](kernel)._do_compile() == (swaps, not swaps)
    assert any("mma.sync in place of" in str(each.message) for each in recwarn) != swaps
    assert "DISABLE_MMA_V3" not in os.environ


def test_triton_can_be_told_to_use_no_wgmma(monkeypatch):
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    code = pipelined_ir(*planned(PRODUCT, MATRICES, "m=64 n=64 k=64 stages=2", dtype=torch.bfloat16, **SQUARE))
    assert "tt.dot" in code and "warp_group_dot" not in code
