"""CuTe DSL's pipelines count and signal as the plan does, which is what the simulator has run."""

import re

import pytest

from tests.cutedsl.compiled import scheduled
from tests.simulator.plans import planned
from tilec.backends import cutedsl
from tilec.backends.cutedsl.build import compile_launches
from tilec.backends.cutedsl.emit.operations.pipelines import cute_class

cutlass = pytest.importorskip("cutlass")

from cutlass import Int32, cute  # noqa: E402
from cutlass._mlir.dialects import llvm  # noqa: E402

from tilec.backends.cutedsl.emit.device.launching import shared_memory  # noqa: E402
from tilec.backends.cutedsl.emit.device.pipelines import make_pipeline  # noqa: E402

ARCH = "sm_100a"
TWO_LOOPS = """\
import tilec as tc

P, Q, N, K = tc.dims("P Q N K")


@tc.kernel
@tc.example(P=104, Q=120, N=64, K=136, dtype=tc.bf16)
def kernel(x: tc.Tensor[P, K], y: tc.Tensor[Q, K], w: tc.Tensor[K, N]):
    first, second = tc.empty([P, N], x.dtype), tc.empty([Q, N], x.dtype)
    for n in tc.grid(tc.tiles(N)):
        upper, lower = tc.zeros([P, n]), tc.zeros([Q, n])
        for k in tc.tiles(K):
            upper += x[:, k] @ w[k, n]
        for j in tc.tiles(K):
            lower += y[:, j] @ w[j, n]
        first[:, n] = upper
        second[:, n] = lower
    return first, second
"""


def product(rows, cluster):
    return scheduled(None, "product", ARCH, f"m={rows} n=128 k=64 warps=4 split=1 persistent=true cluster={cluster}")


@pytest.mark.parametrize(
    ("file", "name", "kinds"),
    [
        ("kernels/matmul.tile", "matmul", {"TmaUmma", "UmmaAsync", "ClcFetchAsync"}),
        ("kernels/mamba2.tile", "mamba2", {"TmaAsync", "TmaMultiConsumersAsync", "UmmaAsync", "Async"}),
    ],
)
def test_only_the_tmem_address_is_handed_over_without_a_pipeline(file, name, kinds):
    kernels = cutedsl.emit(*scheduled(file, name, ARCH)).partition("# Device library")[0]
    assert set(re.findall(r"make_pipeline\(\s*pipelines.Pipeline(\w+)", kernels)) >= kinds
    assert set(re.findall(r"(\w+) = MbarrierPipeline", kernels)) == {"tmem_address_pipeline"}


def test_tracing_fails_if_the_plan_counts_other_arrivals():
    source = cutedsl.emit(*product(128, 4))
    wrong = re.sub(r"(PipelineTmaUmma, [^=]*arrivals)=\(1, 2\)", r"\1=(1, 4)", source)
    with pytest.raises(Exception, match=r"a pipeline counts \(1, 2\) arrivals, and the plan \(1, 4\)"):
        compile_launches(wrong)


def test_loops_that_share_a_pipeline_each_expect_their_own_bytes(tmp_path):
    (file := tmp_path / "two_loops.tile").write_text(TWO_LOOPS)
    options = "n=32 k=64 j=64 warps=4 cluster=1 split=1"
    planned("kernel", options, ARCH, str(file)).check()
    source = cutedsl.emit(*scheduled(str(file), "kernel", ARCH, options))
    assert len(re.findall(r"make_pipeline\(\s*pipelines.PipelineTmaUmma", source)) == 1
    ptx = compile_launches(source)[0].assembly
    counts = re.findall(r"mov.b32\s+(%r\d+), (\d+);\s+mbarrier.arrive.expect_tx.* \1;", ptx)
    assert [int(count) for _, count in counts] == [(rows + 32) * 64 * 2 for rows in (104, 120)]


def signalled(pipeline, reach, rank):
    """By the plan: a commit's mask of blocks, or the rank of the block that a warp arrives in."""
    size = pipeline.blocks_in(reach)
    first = rank // size * size
    return first if reach.endswith("leader") else (1 << size) - 1 << first


@pytest.mark.parametrize(("rows", "cluster"), [(128, 2), (128, 4), (64, 2), (64, 4)])
def test_each_block_signals_those_that_the_plan_says(rows, cluster, monkeypatch, tmp_path):
    """With the block's rank a constant, what each pipeline has worked out can be read from the PTX."""
    (plan,) = cutedsl.plan_program(*product(rows, cluster))[1]
    expected = []

    def probe(found, wanted):
        llvm.inline_asm(None, [Int32(found).ir_value()], "// probe $0", "n", has_side_effects=True)
        expected.append(int(wanted))

    def probe_block(rank):
        monkeypatch.setattr(cute.arch, "block_idx_in_cluster", lambda **_: Int32(rank))
        monkeypatch.setattr(cute.arch, "block_idx", lambda **_: (Int32(cluster + rank), Int32(0), Int32(0)))
        monkeypatch.setattr(cute.arch, "make_warp_uniform", lambda x, **_: x)
        for each in plan.pipelines:
            if not (kind := cute_class(each, plan)):
                continue
            how = (each.consumer_warps, each.cluster, each.paired, each.commit_reach, each.release_reach)
            arrivals = (each.full_arrivals, each.empty_arrivals)
            made = make_pipeline(getattr(cutlass.pipeline, kind), 1, shared_memory(), arrivals, *how)
            if each.producer == "umma":
                mask = made.producer_mask
                probe(1 << rank if mask is None else mask, signalled(each, each.commit_reach, rank))
            if each.release_reach != "block":
                probe(made.consumer_mask, signalled(each, each.release_reach, rank))
            if each.producer == "umma" or each.umma_consumer:
                assert (made.cta_group == cute.nvgpu.tcgen05.CtaGroup.TWO) == each.paired == (rows == 128)
            if kind == "PipelineTmaUmma":
                probe(made.is_leader_cta, not (each.paired and rank % 2))

    def probe_blocks():
        for rank in range(cluster):
            probe_block(rank)

    @cute.kernel
    def kernel():
        probe_blocks()

    @cute.jit
    def host():
        kernel().launch(grid=(cluster, 1, 1), block=(32, 1, 1), smem=16)

    cute.compile(host, options=f"--gpu-arch {ARCH} --keep-ptx --dump-dir '{tmp_path}'")
    found = re.findall(r"// probe (\d+)", next(tmp_path.glob("*.ptx")).read_text())
    assert list(map(int, found)) == expected and len(expected) >= 4 * cluster
