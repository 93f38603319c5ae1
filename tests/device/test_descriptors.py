"""Every `tcgen05.mma` of compiled kernels reads and writes each element where the plan put it."""

from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from tests.device import ptx
from tests.simulator.plans import planned
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.build import artefact

cutlass = pytest.importorskip("cutlass")

from tilec.backends.cutedsl.emit.device.shared import Shared, offset_in  # noqa: E402

FILE = str(Path(__file__).with_name("products.tile"))
COMMON = "warps=4 stages=2 split=1 persistent=false blocks=1"
# A kernel, its example and a schedule.
KERNELS = {
    "several panels and instructions": ("both_ways", 0, "m=256 n=128 k=64 cluster=1"),
    "64 rows, deeper than a panel": ("both_ways", 1, "m=64 n=32 k=128 cluster=1"),
    "32-byte swizzle": ("both_ways", 0, "m=128 n=48 k=16 cluster=1"),
    "no swizzle": ("both_ways", 0, "m=192 n=24 k=32 cluster=1"),
    "pair": ("both_ways", 0, "m=128 n=256 k=32 cluster=2"),
    "pair with narrow halves": ("both_ways", 0, "m=256 n=32 k=32 cluster=2"),
    "swapped": ("both_ways", 0, "m=16 n=128 k=64 cluster=1"),
    "wider than an instruction": ("both_ways", 0, "m=64 n=384 k=16 cluster=1"),
    "fp8": ("eight_bits", 0, "m=64 n=40 k=32 cluster=1"),
    "fp8 pair": ("eight_bits", 1, "m=128 n=256 k=128 cluster=2"),
    "A in TMEM": ("chained", 0, "m=256 n=32 cluster=1"),
    "64 rows of A in TMEM": ("chained", 0, "m=64 n=48 cluster=1"),
}


@cache
def compiled(case):
    name, example, schedule = KERNELS[case]
    plans = planned(name, f"{COMMON} {schedule}", "sm_100a", FILE, example)
    return plans, artefact(plans.source, 0, ".ptx").read_text()


def stages_of(view, plan):
    return range(plan.memory.stages[view.buffer.pipeline] if view.stage else 1)


def shared_addresses(view, plan, stage):
    """By the view's axes. `test_shared_memory` ties `offset_in` to TMA's boxes and to CuTe's layouts."""
    buffer = view.buffer
    start = ptx.SHARED_BASE + plan.memory.offsets[buffer] + stage * plan.memory.strides.get(buffer, 0)
    dtype = {1: cutlass.Float8E4M3FN, 2: cutlass.Float16}[buffer.dtype.itemsize]
    tile = Shared(dtype, start, buffer.extents, buffer.panel, dims=view.dims)
    return start + offset_in(tile, np.indices([buffer.extents[dim] for dim in view.dims]))


def tmem_address(view, stage, row, column):
    """Lane 0, and a column of 32 bits. `test_tmem` ties this to the threads' loads and stores."""
    buffer = view.tmem
    element = row // buffer.height * buffer.extents[1] + column
    return ptx.TMEM_BASE + buffer.offset + stage * buffer.columns + element * buffer.dtype.itemsize // 4


def corners(op):
    """The first row, column and index of the depth of each instruction."""
    depth = op.b.buffer.extents[op.b.dims[0]]
    tiled = op.tiled
    return list(
        product(
            range(0, tiled.rows, tiled.height), range(0, tiled.columns, tiled.width), range(0, depth, tiled.atom.depth)
        )
    )


def stages_used(op, plan, run):
    """The stages of the accumulator, A and B with which the instructions in `run` are `op`."""
    height, width, depth, blocks = op.tiled.height, op.tiled.width, op.tiled.atom.depth, 1 + op.paired
    views = op.accumulator, op.a, op.b
    possible = [set(stages_of(view, plan)) for view in views]
    places = [{s: shared_addresses(v, plan, s) for s in stages_of(v, plan) if not v.in_tmem} for v in views]
    assert len(run) == len(corners(op))
    for (row, column, k), each in zip(corners(op), run, strict=True):
        fields, size = ptx.decode(each.descriptor, ptx.INSTRUCTION_FIELDS), ptx.ITEMSIZES[each.kind]
        types = [ptx.OPERAND_TYPES[each.kind].get(fields[name]) for name in ("a_type", "b_type")]
        assert types == [op.a.buffer.dtype.name, op.b.buffer.dtype.name] and fields["d_type"] == ptx.F32
        assert (each.blocks, fields["m"] << 4, fields["n"] << 3) == (blocks, height * blocks, width)
        assert width <= 256 and width % (8 if height * blocks == 64 else 16) == 0
        assert each.accumulates is (True if k else op.accumulates if isinstance(op.accumulates, bool) else None)
        assert each.a_in_tmem == op.a.in_tmem
        possible[0] = {s for s in possible[0] if each.d == tmem_address(op.accumulator, s, row, column)}
        if each.a_in_tmem:
            assert not fields["transpose_a"]
            possible[1] = {s for s in possible[1] if each.a == tmem_address(op.a, s, row, k)}
        else:
            read = ptx.matrix_addresses(each.a, height, size, fields["transpose_a"])
            part = np.s_[row : row + height, k : k + depth]
            possible[1] = {s for s in possible[1] if np.array_equal(read, places[1][s][part])}
        # Each block of a pair holds half of the columns of B, and the instruction reads both at one address.
        read = ptx.matrix_addresses(each.b, width // blocks, size, fields["transpose_b"])
        part = np.s_[k : k + depth, column // blocks : (column + width) // blocks]
        possible[2] = {s for s in possible[2] if np.array_equal(read.T, places[2][s][part])}
        assert all(possible)
    return [stages.pop() for stages in possible]


def check(plans, instructions):
    """LLVM may move a dot's instructions as a whole, so each run is matched with any dot. Gives the stages seen."""
    (plan,), unseen, stages = plans.plans, set(plans.ops(p.Umma)), set()
    while instructions:
        matches = []
        for op in plans.ops(p.Umma):
            try:
                stages.update(stages_used(op, plan, instructions[: len(corners(op))]))
                matches.append(op)
            except AssertionError:
                continue
        assert matches, f"no dot of the plan begins with {instructions[0]}"
        unseen -= set(matches)
        instructions = instructions[len(corners(matches[0])) :]
    assert not unseen
    return stages


@pytest.mark.parametrize("case", KERNELS)
def test_each_instruction_reads_and_writes_where_the_plan_says(case):
    plans, text = compiled(case)
    assert 0 in check(plans, ptx.instructions(text, stage=0))
    assert 1 in check(plans, ptx.instructions(text, stage=1))


def test_the_kernels_have_every_form():
    dots = [op for case in KERNELS for op in compiled(case)[0].ops(p.Umma)]

    def forms(views, depth_axis):
        return {
            ("K" if view.dims[depth_axis] == 1 else "MN", view.buffer.panel * view.buffer.dtype.itemsize)
            for view in views
            if not view.in_tmem
        }

    assert forms((op.a for op in dots), 1) >= {("K", 32), ("K", 64), ("K", 128), ("MN", 128)}
    assert forms((op.b for op in dots), 0) >= {("MN", 16), *product(("K", "MN"), (32, 64, 128))}
    assert {op.b.buffer.dtype.name for op in dots} == {"f16", "bf16", "e4m3", "e5m2"}
    assert {(op.tiled.height, op.a.in_tmem) for op in dots} == set(product((64, 128), (False, True)))
    assert {op.b.buffer.dtype.itemsize for op in dots if op.paired} == {1, 2}
    assert any(op.tiled.swapped for op in dots) and any(op.tiled.width < op.tiled.columns for op in dots)


def test_any_wrong_bit_is_noticed():
    """An MN-major A of two panels uses every field of its descriptor."""
    plans, text = compiled("32-byte swizzle")
    right = ptx.instructions(text, stage=0)
    position = next(
        i for i, each in enumerate(right) if ptx.decode(each.descriptor, ptx.INSTRUCTION_FIELDS)["transpose_a"]
    )
    good = right[position]
    flips = [("descriptor", range(32)), ("a", range(64)), ("d", range(32))]
    wrong = [replace(good, **{name: getattr(good, name) ^ 1 << bit}) for name, bits in flips for bit in bits]
    wrong += [replace(good, blocks=2), replace(good, accumulates=False), replace(good, b=good.b + 1)]
    survivors = []
    for each in wrong:
        try:
            if check(plans, [*right[:position], each, *right[position + 1 :]]) == {0}:
                survivors.append(each)
        except AssertionError:
            continue
    assert survivors == []
