"""The calls whose first use `tilec bench startup` times, and whose batch it sweeps."""

from __future__ import annotations

from functools import partial

from tilec.harness.bench import Case
from tilec.harness.startup import Sweep
from tilec.kernels.benchmarks import delta_rule, gemm, scan


def sweeps() -> list[Sweep]:
    return [
        Sweep("matmul", partial(gemm._matmul_case, n=8192, k=5376), 512),
        Sweep("dual_gemm", partial(gemm._gated_case, k=4096, i=14336, dtype="bf16"), 16),
        Sweep("mamba2", _scan, 2),
        Sweep("gdn_decode", delta_rule.case, 128),
    ]


def _scan(batch: int) -> Case:
    return scan.case(scan.Shape(batch, 4096, 80))
