"""The library: ready-made kernels behind the signatures that their callers already use."""

from tilec.kernels._unshadow import step_aside
from tilec.kernels.delta_rule import chunk_gated_delta_rule, chunk_kda, fused_sigmoid_gating_delta_rule_update
from tilec.kernels.gemm import dual_gemm, matmul
from tilec.kernels.mixers import delta_mixer, mamba2_mixer
from tilec.kernels.scaled_gemm import scaled_dual_gemm, scaled_matmul
from tilec.kernels.scan import mamba_chunk_scan_combined, selective_state_update

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "delta_mixer",
    "dual_gemm",
    "fused_sigmoid_gating_delta_rule_update",
    "mamba2_mixer",
    "mamba_chunk_scan_combined",
    "matmul",
    "scaled_dual_gemm",
    "scaled_matmul",
    "selective_state_update",
]

if __name__ == "kernels":
    step_aside()
