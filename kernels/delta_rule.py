"""Gated delta-rule decode."""

from __future__ import annotations

from pathlib import Path

import torch

import tilec as tc

_kernels = tc.load(Path(__file__).with_name("gdn_decode.tile"))


def fused_sigmoid_gating_delta_rule_update(
    A_log: torch.Tensor,
    a: torch.Tensor,
    dt_bias: torch.Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    b: torch.Tensor,
    initial_state_source: torch.Tensor,
    initial_state_indices: torch.Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    is_kda: bool = False,
    *,
    disable_state_update: bool = False,
    intermediate_states_buffer: torch.Tensor | None = None,
    intermediate_state_indices: torch.Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: torch.Tensor | None = None,
) -> torch.Tensor:
    """Advances each sequence's state in the pool `[slots, HV, V, K]`, with SGLang's arguments.

    A negative index is padding: its output is zero and nothing is stored. For speculative decoding,
    `intermediate_states_buffer` `[rows, steps, HV, V, K]` gets the state after each token, in the row
    that `intermediate_state_indices` names (by default, the sequence's number). Its shape makes
    `cache_steps` redundant.
    """
    if is_kda or retrieve_parent_token is not None:
        raise NotImplementedError(
            "per-channel gates (is_kda) and draft trees (retrieve_parent_token) are not supported"
        )
    if a.ndim == 3:
        a = a.flatten(0, 1)
    if b.ndim == 3:
        b = b.flatten(0, 1)
    if scale is None:
        scale = max(k.shape[-1], 1) ** -0.5
    out = _kernels.gdn_decode(
        q, k, v, a, b, A_log, dt_bias, initial_state_source, initial_state_indices, scale, cu_seqlens,
        intermediate_states_buffer, intermediate_state_indices, softplus_beta, softplus_threshold,
        bool(use_qk_l2norm_in_kernel), not disable_state_update,
    )  # fmt: skip
    # With no sequence at all, no iteration is there to clear the padding tokens.
    return out if initial_state_indices.numel() else out.zero_()
