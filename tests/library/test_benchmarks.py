"""What can be checked of the workloads without a GPU: their inputs, their calls and their expected results."""

import pickle

import pytest
import torch

from tests.library.calls import assert_close
from tilec.harness import bench
from tilec.harness.jobs import case_jobs
from tilec.kernels import benchmarks, reference
from tilec.kernels.benchmarks import (
    attention,
    delta_rule,
    derived,
    edits,
    examples,
    experts,
    fused,
    gemm,
    kda,
    mixers,
    orders,
    prefill,
    scaled,
    scan,
    streaming,
)
from tilec.runtime.devices import default_device

CPU = torch.device("cpu")
SCANS = [scan.case(scan.Shape(2, 300, 4, 2, 32, 16, each)) for each in ("", "z", "states", "token-major", "packed")]
WRITTEN = [
    *edits.cases(256),
    experts.projection(16, 3, 32, 64),
    experts.swiglu(8, 3, 32, 64),
    streaming.convolution(70, 24),
    streaming.rope(5, 3),
    streaming.linear_scan(2, 20, 24),
    streaming.paged_decode(2, 8),
    streaming.mla_decode(2, 4, 3),
    fused.block_scaled(48, 256, 256),
    fused.cross_entropy(24, 64, 300),
    fused.four_bits(8, 48, 256),
    fused.eight_bits(32, 48, 64),
    fused.kda(150, 1),
    examples.four_bits("w4a16", 3, 48, 256),
    examples.four_bits("mxfp4", 3, 48, 64),
    examples.eight_bits(32, 48, 64),
    examples.mixture(20, 6, 32, 64),
    examples.paged_decode(2, 9),
    examples.recurrence(2, 70, 24),
    examples.rope(5, 3),
    examples.dropout(300),
    examples.embedding_backward(20, 24, 7),
]
SMALL = [
    *WRITTEN,
    attention.case(1, 3, 150, 32, attention.ONE_LOOP),
    gemm._matmul_case(40, 24, 72, "tn"),
    gemm._gated_case(8, 64, 40, "f16"),
    attention.case(1, 2, 150, 32),
    *SCANS,
    *(orders.case(scan.Shape(1, 150, 2, 1, 32, 16), order) for order in ("last first", "shuffled")),
    scan.training_case(scan.Shape(1, 300, 4, 2, 32, 16)),
    derived.trained(attention.case(1, 2, 70, 16), name="derived"),
    prefill.case(2, 150, heads=1),
    prefill.case(3, 70, heads=1, packed=True),
    kda.case(2, 40, heads=1),
    *(mixers.mamba2_case(2, length, heads=2, groups=1) for length in (None, 20)),
    *(mixers.delta_case(2, length, heads=1) for length in (None, 20)),
    mixers.updates()[0],
    scaled.matmul_case(24, 32, 64, per_row=False),
    scaled.matmul_case(24, 32, 64, per_row=True),
    scaled.gated_case(8, 64, 40),
    *(delta_rule.case(2, option) for option in ("", "bf16 pool", "transposed pool", "4 drafts")),
]


@pytest.mark.parametrize("case", SMALL, ids=lambda case: case.name)
def test_our_call_gives_what_is_expected(case):
    (ours,) = bench.contenders(case, ["interpreter"], peers=[])
    entry = bench.check(case, ours, bench.expected_outputs(case, CPU), CPU)
    assert not entry.problem and 0 < entry.error < 0.01


@pytest.mark.parametrize("case", [case for case in WRITTEN if case.peers], ids=lambda case: case.name)
def test_torchs_calls_give_what_is_expected(case):
    (peer,) = bench.contenders(case, [])
    if case.name.startswith(("moe_swiglu", "fp8_block_gemm", "kda_chunk")) and not torch.cuda.is_available():
        pytest.skip("the peer runs only on a GPU")
    if peer.name == "fla-core":
        pytest.importorskip("fla")
    with torch.compiler.set_stance("force_eager"):
        entry = bench.check(case, peer, bench.expected_outputs(case, default_device()), default_device())
    assert not entry.problem and entry.error < 0.01


def test_statements_are_reordered_only_where_the_meaning_stays():
    source = "for i in r:\n a = x[i]\n b = y[i]\n x[i] = b\n c = a\n a += 1"
    lines = orders.reordered(source, "last first").split("\n    ")[1:]
    assert lines == ["b = y[i]", "a = x[i]", "c = a", "a += 1", "x[i] = b\n"]


def test_no_stored_schedule_serves_the_untuned_matmuls():
    for case in benchmarks.select("matmul-untuned"):
        for backend in ("cutedsl", "triton"):
            assert [job.stored for job in case_jobs(case, backend, torch.device("meta"))] == [None]


@pytest.mark.parametrize("case", SCANS, ids=lambda case: case.name)
def test_the_chunked_expectation_is_the_recurrence(case):
    inputs = case.make(CPU)
    if "seq_idx" in inputs:
        inputs["seq_idx"] = (torch.arange(300) // torch.tensor([[100], [128]])).int()
    chunked, plain = case.expected(inputs), reference.mamba_chunk_scan_combined(**inputs)
    for result, expected in zip(chunked, plain, strict=True) if isinstance(plain, tuple) else [(chunked, plain)]:
        assert_close(result, expected, torch.float16)


@pytest.mark.parametrize("workload", benchmarks.WORKLOADS)
def test_cases_can_go_to_a_child_process(workload):
    names = [case.name for case in pickle.loads(pickle.dumps(benchmarks.select(workload)))]
    assert names and len(set(names)) == len(names)


@pytest.mark.parametrize(("batch", "stored"), [(1, None), (16, "0.warps=8")])
def test_a_mamba2_step_finds_its_stored_schedule_unless_clusters_are_to_run_it(batch, stored):
    (case,) = benchmarks.select("mamba2_mixer", f"decode b={batch} ")
    assert [job.stored for job in case_jobs(case, "cutedsl", torch.device("meta"))] == [stored]
