"""The library: ready-made kernels behind the signatures that their callers already use."""

from tilec.kernels._unshadow import step_aside
from tilec.kernels.delta_rule import chunk_gated_delta_rule, fused_sigmoid_gating_delta_rule_update
from tilec.kernels.gemm import dual_gemm, matmul
from tilec.kernels.scaled_gemm import scaled_dual_gemm, scaled_matmul
from tilec.kernels.scan import mamba_chunk_scan_combined

__all__ = [
    "chunk_gated_delta_rule",
    "dual_gemm",
    "fused_sigmoid_gating_delta_rule_update",
    "mamba_chunk_scan_combined",
    "matmul",
    "scaled_dual_gemm",
    "scaled_matmul",
]

if __name__ == "kernels":
    step_aside()
