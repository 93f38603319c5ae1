"""Swizzled addresses, `ldmatrix`, `stmatrix` and TMA boxes, against CuTe's swizzled layouts and copy atoms."""

import itertools
import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.memory import transfer
from tilec.backends.cutedsl.plan.tma import box_rows
from tilec.backends.cutedsl.targets.sm90 import WGMMA
from tilec.backends.cutedsl.targets.sm100 import TCGEN05
from tilec.ir import BF16

cutlass = pytest.importorskip("cutlass")

from cutlass import BFloat16, Float8E4M3FN, Float32, cute  # noqa: E402

from tests.device.layouts import as_matrix, elements_of, swizzle_bytes, swizzled_matrix, traced  # noqa: E402
from tilec.backends.cutedsl.emit.device import shared, tma  # noqa: E402
from tilec.backends.cutedsl.emit.device.shared import Shared  # noqa: E402

ADDRESS = 3072
PANELS = [
    (dtype, width * 8 // dtype.width) for dtype in (Float8E4M3FN, BFloat16, Float32) for width in (16, 32, 64, 128)
]


def by_cute(buffer):
    """The address of each element, by the tile's axes."""
    return buffer.address + swizzled_matrix(buffer.dtype, buffer.extents, buffer.panel).transpose(buffer.dims)


def check_offsets(buffer):
    expected = by_cute(buffer)
    assert np.array_equal(buffer.address + shared.offset_in(buffer, np.indices(expected.shape)), expected)


@pytest.mark.parametrize("dims", [(0, 1), (1, 0)])
@pytest.mark.parametrize(("dtype", "panel"), PANELS)
def test_offsets_are_those_of_cutes_swizzle_atoms(dtype, panel, dims):
    check_offsets(Shared(dtype, ADDRESS, (48, 3 * panel), panel, dims=dims))


@cache
def copy_atom(loads, transposed, count):
    """`[lane, i]` numbers the element that is `i` past the lane's address, and the one in its register `i`."""

    def find():
        operation = cute.nvgpu.warp.LdMatrix8x8x16bOp if loads else cute.nvgpu.warp.StMatrix8x8x16bOp
        atom = cute.make_copy_atom(operation(transposed, count), BFloat16)
        sides = as_matrix(atom.layout_src_tv, 32), as_matrix(atom.layout_dst_tv, 32)
        return sides if loads else sides[::-1]

    return traced(find, "sm_90a")


def check_matrices(buffer, layout, threads, shift=(0, 0)):
    """The buffer holds the part of the fragment's tile that begins `shift` before its first element."""
    view = p.View(p.Buffer("tile", BF16, buffer.extents, buffer.panel), buffer.dims)
    count, expected, seen = transfer(view, layout).matrices, by_cute(buffer), set()
    elements = np.array([elements_of(layout, thread) for thread in range(threads)]) + shift
    everyone = SimpleNamespace(thread=np.arange(threads), threads=threads)
    with mock.patch.object(shared, "extreme", lambda name, a, b: {"max": np.maximum, "min": np.minimum}[name](a, b)):
        instructions = list(shared.matrices(buffer, layout.axes, everyone, shift, count))
    for registers, addresses, transposed in instructions:
        held = np.stack([elements[:, i, j] for i, j in registers], axis=1)
        wanted = expected[held[..., 0], held[..., 1]]
        for loads in (True, False):
            in_memory, in_registers = copy_atom(loads, transposed, count)
            lanes = 8 * count  # the others' addresses are ignored
            reached = np.empty((threads // 32, 64 * count), np.int64)
            reached[:, in_memory[:lanes]] = addresses.reshape(-1, 32, 1)[:, :lanes] + 2 * np.arange(8)
            assert np.array_equal(reached[:, in_registers].reshape(wanted.shape), wanted)
        seen.update(wanted.flat)
    assert len(seen) == expected.size


@pytest.mark.parametrize("dims", [(0, 1), (1, 0)])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    ("atom", "rows", "columns", "warpgroups"),
    [(WGMMA, 128, 128, 1), (WGMMA, 128, 24, 2), (WGMMA, 64, 96, 2), (WGMMA, 192, 8, 3), (TCGEN05, 128, 128, 2)],
)
def test_matrices_reach_the_elements_of_their_registers(atom, rows, columns, warpgroups, swapped, dims):
    layout = p.TiledMma.divide(atom, rows, columns, warpgroups, swapped=swapped).accumulator()
    extents = tuple(layout.extents[dim] for dim in dims)
    for panel in (8, 16, 32, 64):
        if extents[1] % panel == 0:
            check_matrices(Shared(BFloat16, ADDRESS, extents, panel, dims=dims), layout, warpgroups * 128)


def test_matrices_of_an_epilogue_subtile():
    layout = p.TiledMma.divide(WGMMA, 128, 128, 2).accumulator()
    check_matrices(Shared(BFloat16, ADDRESS, (128, 32), 32, dims=(0, 1)), layout, 256, shift=(0, -64))


def box_layout(buffer, rows):
    """The swizzle and the layout that the tensor map is made with."""
    start = SimpleNamespace(toint=lambda: 0)
    tensor = SimpleNamespace(element_type=buffer.dtype, shape=(512, 512), stride=(512, 1), iterator=start)
    with mock.patch.object(tma.cpasync, "make_tiled_tma_atom", return_value=(None, None)) as made:
        tma.tensor_map(tensor, (1, 0), buffer.panel, rows, "load")
    _, _, box, tile = made.call_args.args
    assert tile == (buffer.panel, rows)
    return box


def corners_of_boxes(buffer, rows, first_row, count):
    """The (column, row) at which each box begins in the tensor, and its offset in the buffer."""
    with mock.patch.multiple(tma, cute=mock.DEFAULT, cpasync=mock.DEFAULT, swizzled=mock.DEFAULT) as mocks:
        list(tma.boxes(buffer, (None, None), rows, (0, 0), first_row, count))
    corners = [tuple(map(int, call.args[0])) for call in mocks["cute"].domain_offset.call_args_list]
    return zip(corners, [call.args[1] for call in mocks["swizzled"].call_args_list], strict=True)


def check_boxes(buffer, blocks, rows=None):
    """Each of the `blocks` of a cluster loads its share of the rows. TMA swizzles the bits of whole addresses."""
    share, landed = buffer.extents[0] // blocks, np.full(buffer.extents, -1)
    rows = rows or box_rows(share)

    def land():
        box = box_layout(buffer, rows)
        within = as_matrix(box.outer, buffer.panel).T * (buffer.dtype.width // 8)
        for rank in range(blocks):
            for (column, row), offset in corners_of_boxes(buffer, rows, rank * share, share):
                assert (buffer.address + offset) % 128 == 0
                addresses = swizzle_bytes(box.inner, buffer.address + offset + within)
                landed[row : row + rows, column : column + buffer.panel] = addresses

    traced(land, "sm_90a")
    assert np.array_equal(landed, by_cute(buffer))


@pytest.mark.parametrize(("dtype", "panel"), PANELS)
def test_boxes_land_in_cutes_swizzle_atoms(dtype, panel):
    buffer = Shared(dtype, ADDRESS, (48, 3 * panel), panel, dims=(0, 1))
    check_boxes(buffer, blocks=1)
    check_boxes(buffer, blocks=2, rows=8)


def test_a_tile_that_is_higher_than_any_box():
    check_boxes(Shared(BFloat16, ADDRESS, (320, 128), 64, dims=(0, 1)), blocks=1)


def test_wrong_swizzles_and_lanes_are_noticed(monkeypatch):
    buffer = Shared(BFloat16, ADDRESS, (128, 128), 64, dims=(0, 1))
    layout = p.TiledMma.divide(WGMMA, 128, 128, 1).accumulator()
    with pytest.raises(AssertionError):
        check_boxes(replace(buffer, address=ADDRESS + 128), blocks=1)
    narrower, matrices = tma.swizzle_of, shared.matrices

    def always_transposed(*arguments):
        return [(registers, address, True) for registers, address, _ in matrices(*arguments)]

    for module, name, wrong, check in [
        (shared, "swizzle_bits", lambda _: 0x30, lambda: check_offsets(buffer)),
        (shared, "swizzle_bits", lambda _: 0x30, lambda: check_matrices(buffer, layout, 128)),
        (shared, "matrices", always_transposed, lambda: check_matrices(buffer, layout, 128)),
        (tma, "swizzle_of", lambda width: narrower(width // 2), lambda: check_boxes(buffer, blocks=1)),
    ]:
        check()
        with monkeypatch.context() as patch, pytest.raises(AssertionError):
            patch.setattr(module, name, wrong)
            check()


def test_every_matrix_copy_compiles_to_its_instruction(tmp_path):
    def copies():
        for count, transposed in itertools.product((2, 4), (False, True)):
            address = cute.arch.thread_idx()[0] * 16
            shared.store_matrices(address + 1024, transposed, shared.load_matrices(address, transposed, count))

    @cute.kernel
    def kernel():
        copies()

    @cute.jit
    def host():
        kernel().launch(grid=(1, 1, 1), block=(32, 1, 1))

    cute.compile(host, options=f"--gpu-arch sm_90a --keep-ptx --dump-dir '{tmp_path}'")
    found = re.findall(r"(ld|st)matrix\S*\.x(\d)(\.trans)?", next(tmp_path.glob("*.ptx")).read_text())
    assert sorted(found) == list(itertools.product(("ld", "st"), "24", ("", ".trans")))
