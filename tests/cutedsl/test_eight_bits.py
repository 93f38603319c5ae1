"""How dots of 8-bit floats are planned, for both architectures."""

import re

import pytest

from tests.cutedsl.compiled import disassemble, scheduled
from tests.simulator.plans import ON_BOTH, planned
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan import Umma
from tilec.ir import E4M3, F16

GEMM = {"file": "kernels/scaled_gemm.tile", "M": 136, "K": 400}
BLOCK_SCALED = ("kernels/benchmarks/everyday.tile", "fp8_block_gemm")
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


@ON_BOTH
@pytest.mark.parametrize("depth", [128, 1024, 2432])
def test_a_scaled_product_starts_before_the_last_is_added(depth, on_gpu):
    plan = planned(BLOCK_SCALED[1], "m=128 warps=8 stages=2", file=BLOCK_SCALED[0], M=300, N=256, K=depth)
    assert [op.pending for op in plan.ops(p.MmaWait)] == [1] * 7 + [0, 0]
    plan.check(on_gpu=on_gpu)


@ON_BOTH
def test_so_do_those_of_a_loop_with_two_dots(on_gpu):
    plan = planned("scaled_dual_gemm", "m=64 n=64 k=128 warps=4 blocks=1 split=1", I=136, **GEMM | {"K": 1200})
    assert [op.pending for op in plan.ops(p.MmaWait)][:8] == [1] * 7 + [0]
    plan.check(on_gpu=on_gpu)


def test_it_does_not_if_a_second_product_would_not_fit_the_registers():
    plan = planned(BLOCK_SCALED[1], "m=192 warps=12", file=BLOCK_SCALED[0], M=300, N=256, K=1024)
    assert [op.pending for op in plan.ops(p.MmaWait)] == [0]


@pytest.mark.parametrize("kernel", [BLOCK_SCALED, ("kernels/scaled_gemm.tile", "scaled_matmul")])
def test_two_products_in_flight_do_not_spill(kernel):
    sass = disassemble(*scheduled(*kernel, pinned="m=128 n=128 k=128 warps=8 cluster=2 split=3"))
    assert set(re.findall(r"STACK:(\d+)", sass)) == {"0"} and "DEPBAR.LE gsb0, 0x1" in sass
