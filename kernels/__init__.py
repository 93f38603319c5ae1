"""The library: ready-made kernels behind the signatures that their callers already use."""

from tilec.kernels.delta_rule import fused_sigmoid_gating_delta_rule_update
from tilec.kernels.gemm import dual_gemm, matmul
from tilec.kernels.scan import mamba_chunk_scan_combined

__all__ = ["dual_gemm", "fused_sigmoid_gating_delta_rule_update", "mamba_chunk_scan_combined", "matmul"]
