"""The library and the examples compile for Blackwell, to the instructions that are meant and with no spills."""

import re

import pytest

from tests.cutedsl.compiled import disassemble, scheduled
from tests.simulator.plans import ROOT, kernels_of
from tilec.backends import cutedsl
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.targets import SM100
from tilec.ir.walk import walk

FILES = sorted(
    str(path.relative_to(ROOT))
    for folder in ("kernels", "examples")
    for path in ROOT.glob(f"{folder}/*.tile")
    if path.stem not in ("moe", "paged_decode", "quantised", "streaming")  # which would take minutes to compile
)
DOTS = ("UTCHMMA", "LDTM", "UTMALDG", "UTMASTG")
INSTRUCTIONS = {
    ("kernels/matmul.tile", "matmul"): (*DOTS, "UTCHMMA.2CTA", "UGETNEXTWORKID"),
    ("kernels/dual_gemm.tile", "dual_gemm"): DOTS,
    ("kernels/mamba2.tile", "mamba2"): (*DOTS, "STTM"),
    ("examples/flash_attention.tile", "flash_attention"): (*DOTS, "STTM"),
    ("kernels/gdn_decode.tile", "gdn_decode"): (),
    ("examples/experts.tile", "experts"): DOTS,
    ("examples/quantised.tile", "w4a16"): ("UTCHMMA", "LDTM", "UTMALDG", "STTM"),  # too small a result to stage
    ("kernels/scaled_gemm.tile", "scaled_matmul"): ("UTCQMMA.2CTA", "LDTM", "UTMALDG", "UTMASTG"),
    ("examples/rms_norm.tile", "rms_norm"): (),
}
# Both architectures get the same plans, so a product and a chain of dots stand for all on the second.
COMPILED = [(*kernel, "sm_100a") for kernel in INSTRUCTIONS]
COMPILED += [(*kernel, "sm_103a") for kernel in INSTRUCTIONS if kernel[1] in ("matmul", "flash_attention")]


@pytest.mark.parametrize(("file", "name", "arch"), COMPILED)
def test_the_instructions(file, name, arch):
    sass = disassemble(*scheduled(file, name, arch))
    assert arch in sass and set(re.findall(r"STACK:(\d+)", sass)) == {"0"}
    assert [each for each in INSTRUCTIONS[file, name] if each not in sass] == []
    assert ("UTC" in sass) == bool(INSTRUCTIONS[file, name])


KERNELS = [(file, name) for file in FILES for name in kernels_of(file)]
HOPPER_ONLY = [(f"kernels/{name}.tile", name) for name in ("gdn_on_chip", "kda_on_chip")]  # as the library calls them


@pytest.mark.parametrize(("file", "name"), [each for each in KERNELS if each not in (*INSTRUCTIONS, *HOPPER_ONLY)])
def test_no_other_kernel_spills(file, name):
    """With the schedule that a call on that GPU gets, which gives way to another if it spills."""
    sass = disassemble(*scheduled(file, name, "sm_100a", assembles=True))
    assert max(map(int, re.findall(r"STACK:(\d+)", sass))) == 0


@pytest.mark.parametrize("file", FILES)
def test_every_kernel_is_within_the_budgets(file):
    for name in kernels_of(file):
        variant, schedule = scheduled(file, name, "sm_100a")
        for plan in cutedsl.plan_program(variant, schedule)[1]:
            columns = [op.columns for op in walk(plan.roles[0].body) if isinstance(op, p.AllocateTmem)]
            assert sum(columns) <= SM100.tmem_columns and plan.memory.bytes <= variant.target.shared_bytes


def test_a_kernel_without_dots_is_the_same_as_for_hopper():
    variant, schedule = scheduled("examples/rms_norm.tile", "rms_norm", "sm_90a")
    blackwell = scheduled("examples/rms_norm.tile", "rms_norm", "sm_100a")[0]
    assert cutedsl.emit(blackwell, schedule) == cutedsl.emit(variant, schedule).replace("sm_90a", "sm_100a")


def test_explain_shows_the_pair_the_columns_and_the_pipelines():
    text = cutedsl.explain(*scheduled("kernels/matmul.tile", "matmul", "sm_100a"))
    assert re.search(r"mma: dot acc by tcgen05.mma 256x\d+ on two SMs", text)
    assert "TMEM, 512 columns:\n    at 0: acc, 2 stages of" in text
    assert "acc: PipelineUmmaAsync, 2 stages" in text
