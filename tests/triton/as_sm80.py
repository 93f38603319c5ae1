"""Runs the code that the Triton backend writes for sm_80 on a later NVIDIA GPU.

tilec is told that the GPU is an A100, and Triton writes PTX for sm_80. Only ptxas is given the real architecture,
since a cubin does not run on a later one. It is also a plugin for pytest:

    pytest -p tests.triton.as_sm80 tests/library -k triton
"""

from contextlib import contextmanager
from unittest import mock

import pytest

from tilec.runtime import devices

A100 = [8, 0, 108, 163 * 1024]  # compute capability, multiprocessors and shared memory


@contextmanager
def as_sm80():
    import triton
    from triton.backends.nvidia.compiler import CUDABackend

    make_ptx = CUDABackend.make_ptx

    def make_sm80_ptx(backend, source, metadata, options, capability):
        return make_ptx(backend, source, metadata, options, 80)

    with (
        triton.knobs.runtime.scope(),
        mock.patch.object(CUDABackend, "make_ptx", make_sm80_ptx),
        mock.patch.object(devices, "_driver_attributes", return_value=A100),
    ):
        triton.knobs.runtime.override_arch = "sm80"
        devices.target_of.cache_clear()
        try:
            yield
        finally:
            devices.target_of.cache_clear()


@pytest.fixture(autouse=True, scope="session")
def every_test_as_sm80():
    with as_sm80():
        yield
