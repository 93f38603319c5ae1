"""Each register of `mma.sync` holds the element that the PTX ISA's tables for m16n8k16 say it does."""

from types import SimpleNamespace

import numpy as np
import pytest

from tilec.backends.cutedsl.plan import TiledMma
from tilec.backends.cutedsl.targets.sm90 import MMA_SYNC

cutlass = pytest.importorskip("cutlass")

from tests.device.layouts import elements_of  # noqa: E402
from tilec.backends.cutedsl.emit.device import mma_sync  # noqa: E402
from tilec.backends.cutedsl.emit.device.shared import Shared  # noqa: E402
from tilec.backends.cutedsl.emit.device.tiles import Tile  # noqa: E402

DEPTH = 32


def labelled(axes, thread, shift=(0, 0)):
    elements = elements_of(SimpleNamespace(axes=axes), thread) + shift
    return Tile(map(tuple, elements.reshape(-1, 2).tolist()), elements.shape[:2])


@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize(("rows", "columns", "warps"), [(16, 8, 4), (32, 32, 4), (48, 24, 4), (16, 48, 12)])
def test_each_instruction_gets_the_elements_that_it_multiplies(rows, columns, warps, in_registers, monkeypatch):
    tiled, covered = TiledMma.divide(MMA_SYNC, rows, columns, warps), set()

    def instruction(text, outputs, *inputs):
        a, b, c = np.concatenate(inputs[:4]), np.concatenate(inputs[4:6]), np.array(inputs[6:])
        lane = np.array(divmod(thread % 32, 4)) * (1, 2)
        (row, column), k = c[0] - lane, a[0, 1] - lane[1]
        assert (a - lane - (row, k)).tolist() == [[i // 2 % 2 * 8, i // 4 * 8 + i % 2] for i in range(8)]
        assert (b - lane[::-1] - (k, column)).tolist() == [[i // 2 * 8 + i % 2, 0] for i in range(4)]
        assert (c - c[0]).tolist() == [[0, 0], [0, 1], [8, 0], [8, 1]]
        covered.add((row, column, k))
        return inputs[6:]

    monkeypatch.setattr(mma_sync, "ptx", instruction)
    monkeypatch.setattr(mma_sync, "to_words", lambda halves: list(zip(halves[::2], halves[1::2])))
    monkeypatch.setattr(mma_sync, "load_shared", lambda _, axes, __, shift, *a, **k: labelled(axes, thread, shift))
    a, b = (Shared(cutlass.BFloat16, 0, each, panel=8, dims=(0, 1)) for each in ((rows, DEPTH), (DEPTH, columns)))
    for thread in range(32 * warps):
        left = labelled(tiled.register_operand(DEPTH).axes, thread) if in_registers else a
        start = labelled(tiled.accumulator().axes, thread)
        result = mma_sync.mma_sync(left, b, start, [each.axes for each in tiled.loaded_operands()], None)
        assert result.registers.tolist() == start.registers.tolist()
    assert covered == {(16 * m, 8 * n, 16 * k) for m, n, k in np.ndindex(rows // 16, columns // 8, DEPTH // 16)}
