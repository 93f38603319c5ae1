"""CuTe's layouts as arrays."""

from functools import cache

import numpy as np
import pytest

cutlass = pytest.importorskip("cutlass")

from cutlass import cute  # noqa: E402

from tilec.backends.cutedsl.emit.device.tiles import register_indices, thread_index  # noqa: E402


def traced(function, arch="sm_100a"):
    """CuTe's layouts exist only while it traces. Nothing is left to compile once the function has run."""

    class Finished(BaseException):
        pass

    def record():
        raise Finished(function())

    @cute.jit
    def trace():
        record()

    with pytest.raises(Finished) as finished:
        cute.compile(trace, options=f"--gpu-arch {arch}")
    return finished.value.args[0]


def leaves(nested):
    return [leaf for part in nested for leaf in leaves(part)] if isinstance(nested, tuple) else [nested]


def offsets(layout):
    """What the layout gives for each of its indices, in order."""
    found = np.zeros(1, np.int64)
    for size, stride in zip(leaves(layout.shape), leaves(layout.stride), strict=True):
        found = (np.arange(size)[:, None] * stride + found).ravel()
    return found


def as_matrix(layout, rows):
    """Of a layout whose first modes count `rows` rows, and whose others count columns."""
    return offsets(layout).reshape(-1, rows).T


def swizzle_bytes(swizzle, addresses):
    """A swizzle permutes the 16-byte chunks of every 1024 bytes."""
    layout = cute.make_composed_layout(swizzle, 0, cute.make_layout(1024))
    chunks = np.array([int(layout(chunk)) for chunk in range(0, 1024, 16)])
    return addresses // 1024 * 1024 + chunks[addresses % 1024 // 16] + addresses % 16


@cache
def swizzled_matrix(dtype, extents, panel):
    """The byte offset of each element of a matrix that is tiled with CuTe's swizzle atom, down the rows first."""
    size, warpgroup = dtype.width // 8, cute.nvgpu.warpgroup
    kind = {16: "K_INTER", 32: "K_SW32", 64: "K_SW64", 128: "K_SW128"}[panel * size]

    def find():
        atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind[kind], dtype)
        whole = cute.tile_to_shape(atom, extents, (0, 1))
        return swizzle_bytes(whole.inner, as_matrix(whole.outer, extents[0]) * size)

    return traced(find, "sm_90a")


def elements_of(layout, thread):
    """For each register of a thread's fragment, the (row, column) of the element that the plan puts there."""
    rows, columns = (thread_index(axis, thread) + np.array(register_indices(axis)) for axis in layout.axes)
    return np.stack(np.meshgrid(rows, columns, indexing="ij"), axis=-1)
