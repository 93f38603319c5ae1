"""On Hopper, an operand that would have to be stored to shared memory goes first."""

import pytest
import torch

from tests.triton.compiled import planned
from tests.triton.test_loops import ON_GPU, agrees
from tilec.backends.triton.barriers import Barrier
from tilec.backends.triton.plan import plan_launches
from tilec.ir import Dot
from tilec.ir.walk import walk

pytest.importorskip("triton")

SIGNATURE = "a: tc.Tensor[M, K], b: tc.Tensor[K, N], out: tc.Tensor[M, N]"
COMPUTED = """
for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
    acc = tc.zeros([m, n])
    for k in tc.tiles(K):
        acc += a[m, k] @ tc.abs(b[k, n]).to(a.dtype)
    out[m, n] = acc - tc.max(acc, axis=1)[:, None]
"""
SHAPES = {"a": (20, 72), "b": (72, 80), "out": (20, 80)}


def operations(kind, launch):
    return [op for op in walk(plan_launches(*launch)[1][0].grid.body) if isinstance(op, kind)]


@pytest.mark.parametrize(("arch", "rows"), [("sm_90a", 128), ("sm_80", 32)])
def test_a_computed_operand_goes_first_on_hopper(arch, rows):
    launch = planned(COMPUTED, SIGNATURE, "m=32 n=128 k=32", arch, torch.bfloat16, **SHAPES)
    assert {op.result.shape[0].capacity for op in operations(Dot, launch)} == {rows}


@pytest.mark.parametrize("schedule", [pytest.param("m=32 n=128 k=32 stages=3", marks=ON_GPU)])
def test_the_result_is_the_same(schedule):
    torch.manual_seed(0)
    arguments = [torch.randint(-2, 3, shape).bfloat16() for shape in SHAPES.values()]
    agrees(*planned(COMPUTED, SIGNATURE, schedule, dtype=torch.bfloat16, **SHAPES), *arguments)


@pytest.mark.parametrize(("row", "barriers"), [("2 * i + 1", 0), ("2 * i", 1), ("i", 1)])
def test_only_accesses_that_may_meet_have_a_barrier_between(row, barriers):
    body = f"for i in tc.grid(M):\n    out[2 * i, :] = b[0, :]\n    out[{row}, :] = b[1, :]\n"
    assert len(operations(Barrier, planned(body, SIGNATURE, **SHAPES))) == barriers
