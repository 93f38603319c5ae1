"""The gated delta rule and KDA: decode and prefill."""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path

import torch

import tilec as tc
from tilec.kernels.keywords import check_keywords, warn
from tilec.kernels.segments import delta_span, solves_on_chip

_kernels = tc.load(Path(__file__).with_name("gdn_decode.tile"))
gdn_prefill = tc.load(Path(__file__).with_name("gdn_prefill.tile")).gdn_prefill
gdn_on_chip = tc.load(Path(__file__).with_name("gdn_on_chip.tile")).gdn_on_chip
kda_on_chip = tc.load(Path(__file__).with_name("kda_on_chip.tile")).kda_on_chip
kda_prefill = tc.load(Path(__file__).with_name("kda_prefill.tile")).kda_prefill

# The keywords of other libraries' functions of these names that would change the result, and their neutral values.
_UNSUPPORTED_IN_DECODE: dict[str, object] = {
    # SGLang's
    **dict.fromkeys(["lower_bound", "ring_indices"]),
    **dict.fromkeys(["replayssm_rawv", "replayssm_rawk", "replayssm_g", "replayssm_beta"]),
    **dict.fromkeys(["cache_ring", "match_cutedsl_decode", "round_beta_to_input_dtype"], False),
    # vLLM's
    **dict.fromkeys(["beta", "threshold", "initial_state", "ssm_state_indices", "num_accepted_tokens"]),
    "inplace_final_state": True,
    "beta_scale": 1.0,
}
_UNSUPPORTED_IN_PREFILL: dict[str, object] = {
    # SGLang's
    **dict.fromkeys(["initial_state_indices", "out", "output_indices", "track_state", "track_chunk_idx"]),
    "inplace_update": False,
    # vLLM's
    **dict.fromkeys(["core_attn_out", "checkpoint_state", "checkpoint_offsets"]),
    # FlashInfer's
    **dict.fromkeys(["output", "output_state", "state_indices", "output_state_indices", "prefix_lens", "train_states"]),
    **dict.fromkeys(["state_checkpoints", "checkpoint_cu_starts", "checkpoint_state_indices"]),
    "checkpoint_every_n_tokens": 0,
    "gate_domain": "log",
    "beta_is_logit": False,
}
_HARMLESS_IN_PREFILL = ("chunk_size", "chunk_offsets")
_HARMLESS_IN_KDA = ("chunk_size", "chunk_indices")
_STATE_ORDER = "SGLang and vLLM keep states as [sequences, HV, V, K], which needs state_v_first=True here"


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
    u_states_buffer: torch.Tensor | None = None,
    k_states_buffer: torch.Tensor | None = None,
    g_states_buffer: torch.Tensor | None = None,
    **keywords: object,
) -> torch.Tensor:
    """Advances each sequence's state in the pool `[slots, HV, V, K]`, with SGLang's arguments.

    A negative index is padding: its output is zero and nothing is stored. For speculative decoding,
    `intermediate_states_buffer` `[rows, steps, HV, V, K]` gets the state after each token, in the row
    that `intermediate_state_indices` names (by default, the sequence's number). Its shape makes
    `cache_steps` redundant. The `u_`, `k_` and `g_states_buffer` get, in the same way, the value, the key and the
    logarithm of the decay with which each token updated the state.
    """
    if keywords:
        check_keywords(fused_sigmoid_gating_delta_rule_update, keywords, _UNSUPPORTED_IN_DECODE)
    if is_kda or retrieve_parent_token is not None:
        raise NotImplementedError(
            "per-channel gates (is_kda) and draft trees (retrieve_parent_token) are not supported"
        )
    if not (u_states_buffer is None) == (k_states_buffer is None) == (g_states_buffer is None):
        raise tc.ArgumentError("u_states_buffer, k_states_buffer and g_states_buffer must be given together")
    if a.ndim == 3:
        a = a.flatten(0, 1)
    if b.ndim == 3:
        b = b.flatten(0, 1)
    if scale is None:
        scale = max(k.shape[-1], 1) ** -0.5
    out = _kernels.gdn_decode(
        q, k, v, a, b, A_log, dt_bias, initial_state_source, initial_state_indices, scale, cu_seqlens,
        intermediate_states_buffer, intermediate_state_indices, softplus_beta, softplus_threshold,
        bool(use_qk_l2norm_in_kernel), not disable_state_update, u_states_buffer, k_states_buffer, g_states_buffer,
    )  # fmt: skip
    # With no sequence at all, the grid is empty, so the kernel has not cleared the padding tokens.
    return out if initial_state_indices.numel() else out.zero_()


def chunk_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    chunk_indices: torch.Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    transpose_state_layout: bool = False,
    head_first: bool = False,
    **ignored: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Prefill, with fla-core's arguments. Returns the output, and the final states in f32 or None.

    States are `[sequences, HV, K, V]`, or `[sequences, HV, V, K]` like decode's pool with `state_v_first`.
    `cu_seqlens_cpu` may make it faster, and the rest that only steer fla-core's own kernels are ignored.
    An unknown keyword warns.
    """
    if ignored:
        # fla-core's function takes any keyword, so its callers may rely on that.
        check_keywords(
            chunk_gated_delta_rule, ignored, _UNSUPPORTED_IN_PREFILL, _HARMLESS_IN_PREFILL, allow_misspelling=True
        )
    if cp_context is not None or return_intermediate_states or head_first:
        raise NotImplementedError("cp_context, return_intermediate_states and head_first are not supported")
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    elif A_log is None:
        raise tc.ArgumentError("use_gate_in_kernel needs A_log")
    keys_first = not (state_v_first or transpose_state_layout)
    has_states = initial_state is not None or output_final_state is not False
    if keys_first and has_states and ignored.get("chunk_offsets") is not None:
        warn(f"chunk_gated_delta_rule: `chunk_offsets` is not fla-core's keyword. {_STATE_ORDER}")
    return _prefill(
        gdn_prefill, (q, k, v, g, beta), scale, initial_state, cu_seqlens, (A_log, dt_bias),
        _most_beta(use_beta_sigmoid_in_kernel, allow_neg_eigval), use_qk_l2norm_in_kernel, output_final_state,
        keys_first, _longest(cu_seqlens_cpu),
    )  # fmt: skip


def chunk_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    transpose_state_layout: bool = False,
    **ignored: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Prefill with a decay for each key channel, `g` `[B, T, HV, K]`, and fla-core's arguments.

    The rest is as for `chunk_gated_delta_rule`. Any decay is safe, so `safe_gate` changes nothing.
    """
    if ignored:
        check_keywords(chunk_kda, ignored, _UNSUPPORTED_IN_PREFILL, _HARMLESS_IN_KDA, allow_misspelling=True)
    if cp_context is not None or return_intermediate_states:
        raise NotImplementedError("cp_context and return_intermediate_states are not supported")
    if g.ndim != 4:
        raise tc.ArgumentError(f"g must be [B, T, HV, K], not {list(g.shape)}")
    if lower_bound is not None and not lower_bound < 0:
        raise tc.ArgumentError(f"lower_bound must be negative, not {lower_bound}")
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    elif A_log is None:
        A_log = g.new_zeros(g.shape[2])
    if dt_bias is not None and dt_bias.shape == (g.shape[2] * g.shape[3],):
        dt_bias = dt_bias.unflatten(0, g.shape[2:])
    return _prefill(
        kda_prefill, (q, k, v, g, beta), scale, initial_state, cu_seqlens, (A_log, dt_bias),
        _most_beta(use_beta_sigmoid_in_kernel, allow_neg_eigval), use_qk_l2norm_in_kernel, output_final_state,
        not (state_v_first or transpose_state_layout), _longest(cu_seqlens_cpu), lower_bound=lower_bound,
    )  # fmt: skip


def _most_beta(use_beta_sigmoid_in_kernel: bool, allow_neg_eigval: bool) -> int | None:
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise tc.ArgumentError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    return (2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else None


def _longest(cu_seqlens_cpu: object) -> int | None:
    """A trace cannot read it, and a tensor on the GPU would have to be waited for."""
    is_at_hand = isinstance(cu_seqlens_cpu, torch.Tensor) and cu_seqlens_cpu.is_cpu and cu_seqlens_cpu.ndim == 1
    if not is_at_hand or torch.compiler.is_compiling():
        return None
    return max((stop - start for start, stop in pairwise(cu_seqlens_cpu.tolist())), default=None)  # type: ignore[attr-defined]


def _prefill(
    kernel: tc.Kernel,
    inputs: tuple[torch.Tensor, ...],
    scale: float | None,
    initial_state: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    gate_parameters: tuple[torch.Tensor | None, torch.Tensor | None],
    most_beta: int | None,
    normalise: bool,
    keep_final: bool,
    keys_first: bool,
    longest: int | None = None,
    **options: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    _, k, v, _, _ = inputs
    for name, flag in (("output_final_state", keep_final), ("use_qk_l2norm_in_kernel", normalise)):
        if isinstance(flag, torch.Tensor) and flag.ndim > 0:
            hint = "the positions are fla-core's, which differ from SGLang's and vLLM's after initial_state"
            raise tc.ArgumentError(f"{name} must be a bool, not a tensor", hint=hint)
    if initial_state is not None and initial_state.ndim == 4 and not keys_first:
        initial_state = initial_state.mT
    if scale is None:
        scale = max(k.shape[-1], 1) ** -0.5
    choices, tensors = (most_beta, bool(normalise), bool(keep_final), keys_first), (*inputs, initial_state)
    arguments, is_kda = (*inputs, scale, initial_state, cu_seqlens, *gate_parameters, *choices), kernel is kda_prefill
    if isinstance(cu_seqlens, torch.Tensor):
        sequences = cu_seqlens.numel() - 1
    elif cu_seqlens is None and v.ndim == 4:
        sequences, longest = v.shape[:2]
    else:  # The kernel will name the bad argument.
        sequences, longest = 0, None
    if solves_on_chip(k, v, sequences, longest, *tensors, *gate_parameters, is_kda=is_kda):
        result = (kda_on_chip if is_kda else gdn_on_chip)(*arguments, **options)
    else:
        result = kernel(*arguments, delta_span(v, *tensors), **options)
    return result if keep_final else (result, None)
