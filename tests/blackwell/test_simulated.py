"""Plans for Blackwell give the right numbers in the simulator, with the roles and instructions that are meant."""

import pytest

from tests.generated.trial import numbered, try_program
from tests.simulator.plans import planned
from tilec.backends.cutedsl import plan as p
from tilec.errors import ScheduleError
from tilec.ir import Reduce

ARCH = "sm_100a"
TILE = "m=128 n=256 k=64 warps=4 split=1"


def test_a_product_has_four_roles_and_two_stages_of_accumulators():
    plans = planned("product", f"{TILE} cluster=2 persistent=true group=2", ARCH)
    (dot,) = plans.ops(p.Umma, "mma")
    assert plans.roles == ["compute", "loader", "mma", "scheduler"]
    assert dot.paired and dot.b.buffer.extents == (64, 128)
    assert plans.plans[0].memory.stages[dot.accumulator.buffer.pipeline] == 2
    assert [op.columns for op in plans.ops(p.AllocateTmem)] == [512]
    assert len(plans.ops(p.LoadTmem)) == len(plans.ops(p.TmaStore)) > 1
    for seed in range(4):
        plans.check(seed)


def test_two_pairs_share_each_half_by_multicast():
    plans = planned("product", f"{TILE} cluster=4 persistent=true", ARCH, M=1032)
    assert [op.map.kind for op in plans.ops(p.PairTmaLoad)] == ["load", "multicast"]
    for seed in range(3):
        plans.check(seed)


@pytest.mark.parametrize(
    "options",
    [
        "m=128 n=96 warps=4 stages=0 persistent=true",
        "m=128 n=128 warps=8 stages=1 persistent=true cluster=2",
        "m=256 n=96 warps=8 cluster=2 persistent=false",
        "m=64 n=72 warps=12 cluster=4 persistent=true",
        "m=128 n=64 warps=4 split=3 cluster=2 persistent=true blocks=2",
    ],
)
@pytest.mark.parametrize(
    "depth", [0, 8, 72, 328], ids=["no iteration", "one iteration", "two iterations", "many iterations"]
)
def test_a_product(options, depth):
    planned("product", f"k=64 {options}", ARCH, M=264, K=depth).check(seed=depth)


def test_unaligned_accumulators_stay_in_tmem_round_the_loop():
    plans = planned("product", "m=128 n=64 k=32 warps=4 cluster=1 persistent=false split=1", ARCH, M=131, N=67, K=149)
    assert plans.roles == ["compute"] and len(plans.ops(p.StoreTmem)) == len(plans.ops(p.LoadTmem)) == 1
    plans.check()


def test_a_direct_store_also_takes_the_accumulators_in_subtiles():
    plans = planned("product", f"{TILE} cluster=1".replace("split=1", "split=2"), ARCH, M=136)
    assert [p.layout_of(op.result).extents for op in plans.ops(p.LoadTmem)] == [(128, 64)] * 4
    plans.check()


@pytest.mark.parametrize("tokens", [1, 16, 100])
def test_few_tokens_are_the_columns(tokens):
    plans = planned(
        "dual_gemm", f"m={max(tokens // 8 * 8, 8)} n=128", ARCH, "kernels/dual_gemm.tile", M=tokens, K=200, I=264
    )
    assert [(op.tiled.rows, op.tiled.columns) for op in plans.ops(p.Umma, "mma")] == [
        (128, max(tokens // 8 * 8, 8))
    ] * 2
    plans.check()


@pytest.mark.parametrize("options", ["", "m=128 warps=4 persistent=true", "m=64 n=48 d=24 warps=8 stages=1"])
def test_attention(options):
    plans = planned("flash_attention", options, ARCH, "examples/flash_attention.tile", 1, L=200, G=1)
    assert plans.ops(Reduce) and plans.ops(p.Umma, "mma")
    plans.check()


@pytest.mark.parametrize("options", ["", "warps=4 persistent=true", "warps=8 stages=0"])
def test_the_scan(options):
    planned("mamba2", options, "sm_103a", "kernels/mamba2.tile", 1, L=200, G=1, Seqs=3).check()


@pytest.mark.parametrize("number", range(100, 130))
def test_generated_programs(number):
    result = try_program(numbered(0, number), "simulator", arch=ARCH)
    assert not result.kind, f"{result.kind}\n{result.schedule}\n{result.detail}"


def test_too_many_columns_are_refused():
    with pytest.raises(ScheduleError, match="needs 512 columns of TMEM and a block has 256"):
        planned("product", "m=256 n=256 k=16 warps=8 blocks=2 stages=1", ARCH)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("mamba2_backward", {"Batch": 1, "L": 136, "H": 2}), ("gdn_prefill", {"T": 136, "H": 1})],
)
def test_long_chains_of_dots(name, sizes):
    planned(name, "", ARCH, file=f"kernels/{name}.tile", **sizes).check()
