"""The registers that Hopper's `mma` gives to each instruction, against CuTe's `partition_A` and `partition_C`.

The device function runs for one thread at a time, on registers that hold the (row, column) of their element.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tilec.backends.cutedsl.plan import TiledMma
from tilec.backends.cutedsl.targets.sm90 import WGMMA

cutlass = pytest.importorskip("cutlass")

from cutlass import BFloat16, Float32, cute  # noqa: E402
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup  # noqa: E402

from tests.device.layouts import elements_of, traced  # noqa: E402
from tilec.backends.cutedsl.emit.device import hopper  # noqa: E402
from tilec.backends.cutedsl.emit.device.shared import Shared  # noqa: E402
from tilec.backends.cutedsl.emit.device.tiles import Tile  # noqa: E402

DEPTH = 32
# Rows, columns, warpgroups and the widest instruction.
SHAPES = [
    (64, 8, 1, 256),
    (128, 24, 1, 256),
    (128, 16, 2, 256),
    (256, 16, 2, 8),
    (64, 48, 2, 256),
    (64, 64, 2, 16),
    (192, 16, 3, 256),
    (64, 48, 3, 256),
    (128, 32, 4, 256),
    (256, 8, 4, 256),
    (64, 8, 2, 256),
]


@cache
def partition(operand, columns):
    """`[thread, register]` is the (row, column) that CuTe gives to it, in 64 rows of operand "A" or "C"."""

    def find():
        shape, major = (64, columns if operand == "C" else 8, 16), OperandMajorMode.K
        atom = warpgroup.MmaF16BF16Op(BFloat16, Float32, shape, warpgroup.OperandSource.RMEM, major, major)
        tiled, identity = cute.make_tiled_mma(atom), cute.make_identity_tensor((64, columns))
        parts = [getattr(tiled.get_slice(thread), f"partition_{operand}")(identity) for thread in range(128)]
        steps = np.array([parts[0][i] for i in range(cute.size(parts[0]))])
        return np.array([part[0] for part in parts])[:, None] + steps

    return traced(find, "sm_90a")


class Operand(dict):
    """Registers by their number, or the `start` of rows or columns in shared memory."""

    start = None

    def __getitem__(self, at):
        return self if isinstance(at, tuple) else super().__getitem__(at)


def in_shared_memory(buffer, outer, start, extent):
    operand = Operand()
    operand.start = start
    return operand


@pytest.fixture
def issued(monkeypatch):
    """The (A, B, accumulator) of each instruction that the device library issues."""
    instructions, same = [], lambda operand, *_: operand
    thread = SimpleNamespace(partition_A=same, partition_B=same)
    tiled = SimpleNamespace(get_slice=lambda _: thread, make_fragment_A=same, make_fragment_B=same, set=same)
    tiled.partition_shape_A = tiled.partition_shape_C = same
    recorder = SimpleNamespace(make_tiled_mma=lambda _: tiled, make_rmem_tensor=lambda *_: Operand())
    recorder.recast_tensor = same
    recorder.gemm = lambda _, result, a, b, accumulator: instructions.append((a, b, accumulator))
    stand_ins = {"cute": recorder, "warpgroup": mock.Mock(), "mma_operand": in_shared_memory, "typed": same}
    for name, stand_in in {**stand_ins, "to_words": lambda pair: [pair]}.items():
        monkeypatch.setattr(hopper, name, stand_in)
    monkeypatch.setattr(hopper, "source_location", mock.MagicMock())
    return instructions


def labelled(layout, thread, dims):
    """A fragment whose registers hold their elements' coordinates, in the order of the instruction's axes."""
    elements = elements_of(layout, thread)[..., dims]
    return Tile(map(tuple, elements.reshape(-1, 2).tolist()), elements.shape[:2])


def check(issued, tiled, accumulator_layout, operand_layout, threads):
    """Without an `operand_layout`, A is in shared memory."""
    corners = set()
    for thread in range(threads):
        a = Shared(BFloat16, 0, (tiled.rows, DEPTH), panel=32, dims=tiled.dims)
        a = labelled(operand_layout, thread, tiled.dims) if operand_layout else a
        b = Shared(BFloat16, 0, (DEPTH, tiled.columns), panel=8, dims=tiled.dims)
        start, group = labelled(accumulator_layout, thread, tiled.dims), SimpleNamespace(warp=thread // 32)
        group.threads = threads
        how = {"rows": tiled.rows, "groups": (tiled.row_groups, tiled.column_groups), "width": tiled.width}
        function, operands = (hopper.mma_transposed, (b, a)) if tiled.swapped else (hopper.mma, (a, b))
        issued.clear()
        result = function(*operands, start, group, **how)
        assert result.registers.tolist() == start.registers.tolist()
        for left, right, accumulator in issued:
            row = left.start
            if operand_layout:
                held = np.array([left[i] for i in range(len(left))]).reshape(-1, 2)
                row = held[0, 0] // 64 * 64
                assert np.array_equal(held, partition("A", DEPTH)[thread % 128] + (row, 0))
            held = [accumulator[i] for i in range(len(accumulator))]
            assert np.array_equal(held, partition("C", tiled.width)[thread % 128] + (row, right.start))
            corners.add((thread % 128, row, right.start))
    rows, columns = range(0, tiled.rows, 64), range(0, tiled.columns, tiled.width)
    assert corners == {(thread, row, column) for thread in range(128) for row in rows for column in columns}


@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(("rows", "columns", "warpgroups", "widest"), SHAPES)
def test_each_register_is_where_cute_partitions_it(issued, rows, columns, warpgroups, widest, swapped, in_registers):
    tiled = TiledMma.divide(WGMMA, rows, columns, warpgroups, widest, swapped)
    check(issued, tiled, tiled.accumulator(), in_registers and tiled.register_operand(DEPTH), warpgroups * 128)


def test_layouts_that_the_instruction_does_not_have_are_noticed(issued):
    tiled = TiledMma.divide(WGMMA, 128, 32, 2)
    by_columns, taller = replace(tiled, row_groups=1, column_groups=2), replace(tiled, height=128, row_groups=1)
    for accumulator, operand in [
        (replace(by_columns, rows=64, columns=64).accumulator(), None),
        (tiled.accumulator(), taller.register_operand(DEPTH)),
    ]:
        with pytest.raises(AssertionError):
            check(issued, tiled, accumulator, operand, 256)
