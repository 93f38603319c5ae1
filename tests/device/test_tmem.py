"""Blackwell's fragments and operands against CuTe's own, element by element."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tilec.backends.cutedsl.plan import TiledMma
from tilec.backends.cutedsl.targets.sm100 import TCGEN05

cutlass = pytest.importorskip("cutlass")

from cutlass import BFloat16, Float32, cute  # noqa: E402
from cutlass.utils import blackwell_helpers  # noqa: E402

from tests.device.layouts import as_matrix, traced  # noqa: E402
from tilec.backends.cutedsl.emit.device import blackwell as device  # noqa: E402
from tilec.backends.cutedsl.emit.device.hopper import mma_operand  # noqa: E402
from tilec.backends.cutedsl.emit.device.shared import Shared  # noqa: E402
from tilec.backends.cutedsl.emit.device.tiles import fragment_shape, register_indices, thread_index  # noqa: E402
from tilec.backends.cutedsl.emit.device.tma import swizzle_of  # noqa: E402

DEPTH = 64
ROW_MAJOR = Shared(BFloat16, 0, (128, DEPTH), panel=64, dims=(0, 1))


def copied_words(loads, size, words):
    """For each thread of a warpgroup, where in a region CuTe's copy takes or puts each of its registers."""
    tiled_copy, region = device.tmem_copy(device.tmem_operation(loads, size, words), 0, words)
    places, identity = as_matrix(region.layout, 64), cute.make_identity_tensor(region.shape)

    def part(thread):
        mine = tiled_copy.get_slice(thread)
        return (mine.partition_D if loads else mine.partition_S)(identity)

    def place(coordinate):
        (row, warp), column = coordinate
        return places[row + 16 * warp, column]

    first = part(0)
    assert cute.size(first) == words
    return np.add.outer([place(part(thread)[0]) for thread in range(128)], [place(first[i]) for i in range(words)])


def check_accesses(tile, layout, threads, loads, expected):
    """`expected[row, column]` is where the tensor cores have the element, counted in elements."""
    size, copies, seen = tile.dtype.width // 8, {}, set()
    for thread in range(threads):
        indices = [thread_index(axis, thread) + np.array(register_indices(axis)) for axis in layout]
        registers = []
        for address, words in device.tmem_accesses(tile, layout, thread, ()):
            if len(words) not in copies:
                copies[len(words)] = copied_words(loads, size, len(words))
            for word, positions in zip(address + copies[len(words)][thread % 128], words, strict=True):
                for part, position in enumerate(positions):
                    element = tuple(along[at] for along, at in zip(indices, position, strict=True))
                    element = element[::-1] if tile.transposed else element
                    assert word * 4 // size + part == expected[element]
                    seen.add(element)
                registers += positions
        assert sorted(registers) == list(np.ndindex(fragment_shape(layout)))
    assert len(seen) == expected.size


SHAPES = [(128, 48, 1), (128, 64, 2), (256, 32, 2), (256, 16, 1), (64, 24, 1), (64, 32, 2), (192, 16, 3), (128, 8, 1)]


@pytest.mark.parametrize(("rows", "columns", "warpgroups"), SHAPES)
def test_fragments_of_accumulators_are_where_the_tensor_cores_put_them(rows, columns, warpgroups):
    shape = TiledMma.divide(TCGEN05, rows, columns, warpgroups)

    def check():
        for paired in (False, True)[: 1 + (shape.height == 128)]:
            tiled = device.tiled_umma(ROW_MAJOR, ROW_MAJOR, shape.height, shape.width, paired)
            fragment = tiled.make_fragment_C(tiled.partition_shape_C((shape.height * (1 + paired), columns)))
            block = as_matrix(fragment.layout, shape.height)
            expected = np.concatenate([block + m * columns for m in range(rows // shape.height)])
            for loads, transposed in [(True, paired), (False, not paired)][: 2 - paired]:
                tile = device.TmemTile(Float32, 0, (rows, columns), shape.height, transposed)
                layout = shape.accumulator().select((1, 0) if transposed else (0, 1))
                check_accesses(tile, layout.axes, warpgroups * 128, loads, expected)

    traced(check)


@pytest.mark.parametrize(("rows", "warpgroups"), [(128, 1), (128, 2), (256, 1), (64, 1), (64, 2)])
def test_a_stored_operand_is_where_the_tensor_cores_read_it(rows, warpgroups):
    shape = TiledMma.divide(TCGEN05, rows, 64, warpgroups)
    tile = device.TmemTile(BFloat16, 0, (rows, DEPTH), shape.height)

    def check():
        tiled = device.tiled_umma(tile, ROW_MAJOR, shape.height, shape.width, False)
        block = as_matrix(tiled.make_fragment_A(tiled.partition_shape_A((shape.height, DEPTH))).layout, shape.height)
        expected = np.concatenate([block + m * DEPTH for m in range(rows // shape.height)])
        check_accesses(tile, shape.register_operand(DEPTH).axes, warpgroups * 128, False, expected)

    traced(check)


def test_a_fragment_in_the_wrong_lanes_is_noticed():
    shape = TiledMma.divide(TCGEN05, 128, 16, 1)
    tile = device.TmemTile(Float32, 0, (128, 16), 128)
    expected = np.add.outer(np.arange(128) << 16, np.arange(16))
    traced(lambda: check_accesses(tile, shape.accumulator().axes, 128, True, expected))
    as_on_hopper = replace(shape, height=64).accumulator()
    with pytest.raises(AssertionError):
        traced(lambda: check_accesses(tile, as_on_hopper.axes, 128, True, expected))


def test_operands_in_shared_memory_are_laid_out_as_cute_would():
    def check():
        for paired, a_dims, b_dims in itertools.product((False, True), *[((0, 1), (1, 0))] * 2):
            held = 256 // (1 + paired)
            a = Shared(BFloat16, 0, tuple((128, DEPTH)[dim] for dim in a_dims), panel=64, dims=a_dims)
            b = Shared(BFloat16, 0, tuple((DEPTH, held)[dim] for dim in b_dims), panel=64, dims=b_dims)
            tiled, tile = device.tiled_umma(a, b, 128, 256, paired), (128 * (1 + paired), 256, DEPTH)
            for ours, helper, rows in (
                (mma_operand(a, 0, 0, 128), blackwell_helpers.make_smem_layout_a, 128),
                (mma_operand(b, 1, 0, held), blackwell_helpers.make_smem_layout_b, held),
            ):
                theirs = helper(tiled, tile, BFloat16, 1)
                assert str(theirs.inner) == str(swizzle_of(128))
                ours = device.by_instruction(ours, 16).layout
                assert np.array_equal(as_matrix(ours, rows), as_matrix(theirs.outer, rows))

    traced(check)
