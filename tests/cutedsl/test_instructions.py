"""Every library and example kernel compiles for Hopper, to the instructions that are meant and with no spills."""

import re

import pytest

from tests.cutedsl.compiled import disassemble, scheduled

DOTS = ("HGMMA", "UTMALDG", "UTMASTG", "STSM", "SYNCS")
INSTRUCTIONS = {
    ("kernels/matmul.tile", "matmul"): DOTS,
    ("kernels/matmul.tile", "batched_matmul"): DOTS,
    ("kernels/dual_gemm.tile", "dual_gemm"): ("HGMMA.64x16x16", "UTMALDG", "UTMAPF"),
    ("kernels/mamba2.tile", "mamba2"): (*DOTS, "LDSM", "USETMAXREG"),
    ("kernels/gdn_decode.tile", "gdn_decode"): ("LDG.E.128", "STG.E.EF.128", "SHFL"),
    ("kernels/gdn_prefill.tile", "gdn_prefill"): DOTS,
    ("kernels/mamba2_backward.tile", "mamba2_backward"): DOTS,
    ("kernels/scaled_gemm.tile", "scaled_matmul"): ("QGMMA", "UTMALDG", "UTMASTG"),
    ("kernels/scaled_gemm.tile", "scaled_dual_gemm"): ("QGMMA", "UTMALDG"),
    ("examples/flash_attention.tile", "flash_attention"): DOTS,
    ("examples/quantised.tile", "w4a16"): ("HGMMA", "UTMALDG", "HMUL2.BF16"),
    ("examples/rms_norm.tile", "rms_norm"): ("LDG.E.128", "STG.E.128"),
}


def assert_tight(sass):
    assert set(re.findall(r"STACK:(\d+)", sass)) == {"0"}
    # Where ptxas serialises the tensor cores, it waits after every instruction.
    assert 2 * sass.count("WARPGROUP.DEPBAR") <= sass.count("GMMA")


@pytest.mark.parametrize(("file", "name"), INSTRUCTIONS)
def test_the_default_schedule(file, name):
    sass = disassemble(*scheduled(file, name))
    assert [each for each in INSTRUCTIONS[file, name] if each not in sass] == []
    assert_tight(sass)


@pytest.mark.parametrize("schedule", ["m=192 n=256 warps=12", "m=128 n=208 warps=4 pingpong=true"])
def test_tiles_that_take_nearly_every_register(schedule):
    assert_tight(disassemble(*scheduled("kernels/matmul.tile", "matmul", pinned=f"{schedule} k=64")))


def test_a_cluster_shares_its_loads():
    sass = disassemble(*scheduled("kernels/matmul.tile", "matmul", pinned="cluster=2"))
    assert "MULTICAST" in sass
    assert_tight(sass)


def test_unaligned_operands_still_use_the_tensor_cores():
    sass = disassemble(*scheduled("kernels/matmul.tile", "matmul", M=129, N=131, K=77))
    assert "HGMMA" in sass and "UTMALDG" not in sass


def test_only_a_narrow_read_repacks_what_it_loads():
    """If the wide one did, it would wait for its loads before the next read started."""
    sass = disassemble(*scheduled("tests/cutedsl/plain.tile", "row_norms"))
    assert "LDG.E.128" in sass and 2 * sass.count("F2FP") == sass.count("LDG.E.U16") > 0


def test_descriptors_stay_in_uniform_registers():
    """This kernel has no `setmaxnreg`, which would tell ptxas that a role's warps do not diverge."""
    sass = disassemble(*scheduled("examples/quantised.tile", "w4a16", pinned="n=112 k=128 warps=8"))
    assert "USETMAXREG" not in sass and 2 * sass.count("R2UR") < sass.count("HGMMA")


def test_a_factor_of_an_operand_is_applied_in_pairs():
    sass = disassemble(*scheduled("kernels/benchmarks/edits.tile", "prologue"))
    assert "HMUL2.BF16" in sass and "FMUL" not in sass
