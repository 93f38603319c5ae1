"""`frozen/export` is what the release wrote for tests/stored/1/gated.tile, but for NVIDIA's runtime library."""

import inspect
import platform
import shutil

import pytest
import torch

import tilec

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the export holds x86-64 code")


@pytest.fixture
def gated(tmp_path):
    from cutlass.runtime import find_runtime_libraries

    folder = shutil.copytree("export", tmp_path / "export")
    (library,) = (path for path in find_runtime_libraries(enable_tvm_ffi=False) if path.endswith("dsl_runtime.so"))
    (folder / "libcute_dsl_runtime.so").symlink_to(library)
    return tilec.load(folder).gated


def test_it_loads_and_knows_its_architecture(gated):
    assert str(inspect.signature(gated)) == "(a, b, low, scale=0.5)"
    with pytest.raises(tilec.BackendError, match="sm_90a.*cpu"):
        gated(torch.ones(2, 8, 8), torch.ones(8, 8), torch.ones(8, 16))


@pytest.mark.gpu
def test_it_runs(gated):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    a, b, low = (torch.randn(shape, device="cuda").bfloat16() for shape in ((2, 70, 40), (24, 40), (70, 16)))
    expected = torch.nn.functional.silu(a.float() @ b.float().T * 0.5) * low.float().sum(1, keepdim=True)
    torch.testing.assert_close(gated(a, b, low), expected.bfloat16(), rtol=1e-2, atol=1e-3)
