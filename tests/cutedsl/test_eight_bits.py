"""How dots of 8-bit floats are planned, for both architectures."""

import pytest

from tests.simulator.plans import planned
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan import Umma
from tilec.ir import E4M3, F16

GEMM = {"file": "kernels/scaled_gemm.tile", "M": 136, "K": 400}
DOTS = {"sm_90a": p.Mma, "sm_100a": Umma}


def test_hopper_adds_each_product_in_f32():
    plan = planned("scaled_matmul", "m=128 n=96 k=128 warps=8 split=1", N=104, **GEMM)
    assert {(op.a.buffer.dtype, op.accumulator) for op in plan.ops(p.Mma)} == {(E4M3, None)}
    plan.check()


@pytest.mark.parametrize("arch", DOTS)
@pytest.mark.parametrize(("depth", "dtype"), [(48, E4M3), (128, E4M3), (256, F16)])
def test_a_dot_that_is_too_deep_is_made_in_f16(arch, depth, dtype):
    plan = planned("scaled_matmul", f"m=64 n=64 k={depth} warps=4", arch, N=72, **GEMM)
    assert {op.b.buffer.dtype for op in plan.ops(DOTS[arch])} == {dtype}
    plan.check()


@pytest.mark.parametrize("arch", DOTS)
def test_few_tokens_with_a_split_sum(arch):
    planned("scaled_dual_gemm", "k=128 split=2", arch, I=136, **GEMM | {"M": 5}).check()
