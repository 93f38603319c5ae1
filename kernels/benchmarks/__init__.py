"""The workloads of `tilec bench`: their shapes, their inputs and their peers."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from tilec.errors import TilecError
from tilec.harness.bench import Case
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
    models,
    orders,
    prefill,
    scaled,
    scan,
    short,
    streaming,
)

WORKLOADS: dict[str, Callable[[], list[Case]]] = {
    "matmul": gemm.gemma_layers,
    "matmul-other": gemm.other_shapes,
    "matmul-unseen": gemm.unseen_layers,
    "matmul-untuned": gemm.every_height,
    "matmul-edits": edits.cases,
    "matmul-ladder": gemm.ladder,
    "dual_gemm": gemm.gated_decode,
    "dual_gemm-prefill": gemm.gated_prefill,
    "matmul-fp8": scaled.gemma_layers,
    "dual_gemm-fp8": scaled.gated_decode,
    "mamba2": scan.models,
    "mamba2-options": scan.options,
    "mamba2-length": scan.lengths,
    "mamba2-orders": orders.cases,
    "mamba2-training": scan.training,
    "gdn_decode": delta_rule.batches,
    "gdn_decode-options": delta_rule.options,
    "gdn_prefill": prefill.lengths,
    "gdn_prefill-options": prefill.options,
    "kda": kda.cases,
    "kda-options": kda.options,
    "mamba2_update": mixers.updates,
    "mamba2_mixer": mixers.mamba2,
    "delta_mixer": mixers.delta,
    "attention": attention.causal,
    "attention-one-loop": attention.one_loop,
    "experts": experts.cases,
    "streaming": streaming.cases,
    "linear_scan": streaming.recurrences,
    "quantised": examples.quantised,
    "moe": examples.mixtures,
    "memory-bound": examples.memory_bound,
    "fused": fused.cases,
    "fused-other": fused.others,
    "short-dots": short.cases,
    "derived": derived.cases,
    "models": models.cases,
    "overhead": gemm.overhead,
}


def select(workload: str, pattern: str = "") -> list[Case]:
    """The cases of a workload in whose names the regular expression is found."""
    if workload not in WORKLOADS:
        raise TilecError(f"there is no workload {workload!r}", hint=f"the workloads are {', '.join(WORKLOADS)}")
    return [replace(case, workload=workload) for case in WORKLOADS[workload]() if re.search(pattern, case.name)]
