"""What can be checked of the workloads without a GPU: their inputs, their calls and their expected results."""

import pickle

import pytest
import torch

from tests.library.calls import assert_close
from tilec.harness import bench
from tilec.kernels import benchmarks, reference
from tilec.kernels.benchmarks import attention, delta_rule, gemm, prefill, scaled, scan

CPU = torch.device("cpu")
SCANS = [scan.case(scan.Shape(2, 300, 4, 2, 32, 16, each)) for each in ("", "z", "states", "token-major", "packed")]
SMALL = [
    gemm._matmul_case(40, 24, 72, "tn"),
    gemm._gated_case(8, 64, 40, "f16"),
    attention.case(1, 2, 150, 32),
    *SCANS,
    scan.training_case(scan.Shape(1, 300, 4, 2, 32, 16)),
    prefill.case(2, 150, heads=1),
    prefill.case(3, 70, heads=1, packed=True),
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
