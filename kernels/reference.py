"""The library's contracts in plain torch, one token at a time. They compute in float64 and round nowhere."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="none"),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.double() @ b.double()


def dual_gemm(x: torch.Tensor, gate_up_weight: torch.Tensor, activation: str = "silu") -> torch.Tensor:
    gate, up = (x.double() @ gate_up_weight.double().T).tensor_split(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up  # type: ignore[operator]


def scaled_matmul(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return _dequantised(a, scale_a) @ _dequantised(b.T, scale_b).T + (0 if bias is None else bias.double())


def scaled_dual_gemm(
    x: torch.Tensor,
    gate_up_weight: torch.Tensor,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    activation: str = "silu",
) -> torch.Tensor:
    return dual_gemm(_dequantised(x, x_scale), _dequantised(gate_up_weight, weight_scale), activation)


def _dequantised(rows: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Each scale serves an equal run of the rows."""
    each = scale.double().flatten().repeat_interleave(math.prod(rows.shape[:-1]) // max(scale.numel(), 1))
    return rows.double() * each.view(*rows.shape[:-1], 1)


def mamba_chunk_scan_combined(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    chunk_size: int,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    batch, length, heads, width = x.shape
    group = torch.arange(heads, device=x.device) // (heads // B.shape[2])
    x, B, C = x.double(), B.double(), C.double()
    delta = dt.double() if dt_bias is None else dt.double() + dt_bias.double()
    delta = (functional.softplus(delta) if dt_softplus else delta).clamp(*dt_limit)
    decay = torch.exp(delta * A.double())
    state = x.new_zeros(batch, heads, width, B.shape[3]) if initial_states is None else initial_states.double()
    bounds = cu_seqlens.tolist() if return_varlen_states and cu_seqlens is not None else [0]
    ending = {stop - 1: i for i, (start, stop) in enumerate(zip(bounds, bounds[1:])) if stop > start}
    varlen_states = x.new_zeros(len(bounds) - 1, *state.shape[1:])
    y = x.new_empty(x.shape)
    for t in range(length):
        if seq_idx is not None and t > 0:
            state = torch.where((seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None], state, 0.0)
        written = (delta[:, t, :, None] * x[:, t])[..., None] * B[:, t, group, None, :]
        state = decay[:, t, :, None, None] * state + written
        y[:, t] = (state * C[:, t, group, None, :]).sum(-1)
        if t in ending:
            varlen_states[ending[t]] = state[0]
    if D is not None:
        y = y + D.double().reshape(heads, -1) * x
    if z is not None:
        y = y * functional.silu(z.double())
    states = [state] * return_final_states + [varlen_states] * return_varlen_states
    return (y, *states) if states else y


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
    *,
    disable_state_update: bool = False,
    intermediate_states_buffer: torch.Tensor | None = None,
    intermediate_state_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    heads, bounds = v.shape[2], _bounds(v, cu_seqlens)
    q, k = _queries_and_keys(q, k, heads, scale, use_qk_l2norm_in_kernel)
    dt = functional.softplus(a.double().reshape(-1, heads) + dt_bias.double(), softplus_beta, softplus_threshold)
    decay = torch.exp(-A_log.double().exp() * dt)
    beta = b.double().reshape(-1, heads).sigmoid()
    values = v.double().flatten(0, 1)
    out = values.new_zeros(values.shape)
    for i, slot in enumerate(initial_state_indices.tolist()):
        if slot < 0:
            continue
        row = i if intermediate_state_indices is None else int(intermediate_state_indices[i])
        state = initial_state_source[slot].double()
        for t in range(bounds[i], bounds[i + 1]):
            out[t], state = _delta_step(state, q[t], k[t], values[t], decay[t], beta[t])
            if intermediate_states_buffer is not None and row >= 0:
                intermediate_states_buffer[row, t - bounds[i]] = state
        if not disable_state_update:
            initial_state_source[slot] = state
    return out.view(v.shape)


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
    *,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    heads, bounds = v.shape[2], _bounds(v, cu_seqlens)
    q, k = _queries_and_keys(q, k, heads, scale, use_qk_l2norm_in_kernel)
    values, g, beta = (u.double().flatten(0, 1) for u in (v, g, beta))
    if use_gate_in_kernel and A_log is not None:
        g = -A_log.double().exp() * functional.softplus(g if dt_bias is None else g + dt_bias.double())
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    states = values.new_zeros(len(bounds) - 1, heads, v.shape[3], k.shape[2])
    if initial_state is not None:
        states.copy_(initial_state if state_v_first else initial_state.mT)
    out = values.new_zeros(values.shape)
    for i in range(len(states)):
        for t in range(bounds[i], bounds[i + 1]):
            out[t], states[i] = _delta_step(states[i].clone(), q[t], k[t], values[t], g[t].exp(), beta[t])
    return out.view(v.shape), (states if state_v_first else states.mT) if output_final_state else None


def chunk_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    lower_bound: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if use_gate_in_kernel:
        biased = g.double() + (0 if dt_bias is None else dt_bias.double().reshape(g.shape[2:]))
        rate = 1.0 if A_log is None else A_log.double().exp()[:, None]
        g = -rate * functional.softplus(biased) if lower_bound is None else lower_bound * (rate * biased).sigmoid()
    return chunk_gated_delta_rule(q, k, v, g, beta, **options)


def selective_state_update(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Every argument has its axis of heads or groups."""
    delta = dt.double() if dt_bias is None else dt.double() + dt_bias.double()
    delta = functional.softplus(delta) if dt_softplus else delta
    B, C = (u.double().repeat_interleave(x.shape[1] // u.shape[1], dim=1)[:, :, None] for u in (B, C))
    y = x.new_zeros(x.shape, dtype=torch.float64)
    for i, slot in enumerate(range(len(x)) if state_batch_indices is None else state_batch_indices.tolist()):
        if slot >= 0:
            updated = state[slot] * torch.exp(delta[i, ..., None] * A) + (delta[i] * x[i])[..., None] * B[i]
            y[i] = (updated * C[i]).sum(-1) + (0 if D is None else D.double() * x[i])
            state[slot] = updated
    return y if z is None else y * functional.silu(z.double())


def mamba2_mixer(
    xBC: torch.Tensor,
    dt: torch.Tensor,
    z: torch.Tensor,
    *,
    conv_weight: torch.Tensor,
    conv_bias: torch.Tensor | None = None,
    A: torch.Tensor,
    D: torch.Tensor,
    dt_bias: torch.Tensor,
    norm_weight: torch.Tensor | None,
    groups: int,
    eps: float = 1e-5,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    norm_before_gate: bool = False,
    norm_groups: int | None = None,
    token_mask: torch.Tensor | None = None,
    **sequences: Any,
) -> torch.Tensor:
    heads, inner, out = dt.shape[1], z.shape[1], z.new_zeros(z.shape, dtype=torch.float64)
    for tokens, mixed, initial, final in _convolved_sequences(xBC, conv_weight, conv_bias, **sequences):
        mixed = mixed if token_mask is None else torch.where(token_mask[tokens, None] != 0, mixed, 0.0)
        x = mixed[None, :, :inner].unflatten(2, (heads, -1))
        B, C = mixed[None, :, inner:].unflatten(2, (2, groups, -1)).unbind(2)
        y, state = mamba_chunk_scan_combined(
            x, dt[None, tokens], A, B, C, 0, D, None, dt_bias, initial, None, None, True, dt_limit, True
        )
        if final is not None:
            final.copy_(state)
        y, gate, parts = y[0].flatten(1), functional.silu(z[tokens].double()), norm_groups or groups
        if norm_weight is None:
            out[tokens] = y * gate
        else:
            normed = _rms_norm(y, parts, eps) * gate if norm_before_gate else _rms_norm(y * gate, parts, eps)
            out[tokens] = normed * norm_weight
    return out


def delta_mixer(
    qkv: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    z: torch.Tensor,
    *,
    conv_weight: torch.Tensor,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    norm_weight: torch.Tensor,
    key_heads: int,
    eps: float = 1e-6,
    conv_bias: torch.Tensor | None = None,
    gate: str = "silu",
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    **sequences: Any,
) -> torch.Tensor:
    heads, inner, out = b.shape[1], z.shape[1], z.new_zeros(z.shape, dtype=torch.float64)
    for tokens, mixed, initial, final in _convolved_sequences(qkv, conv_weight, conv_bias, **sequences):
        q, k = mixed[None, :, :-inner].unflatten(2, (2, key_heads, -1)).unbind(2)
        o, state = chunk_kda(
            q, k, mixed[None, :, -inner:].unflatten(2, (heads, -1)), torch.atleast_3d(a)[None, tokens], b[None, tokens],
            use_gate_in_kernel=True, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound, initial_state=initial,
            output_final_state=True, use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=allow_neg_eigval, state_v_first=True,
        )  # fmt: skip
        if final is not None and state is not None:
            final.copy_(state)
        gates = z[tokens].double().sigmoid() if gate == "sigmoid" else functional.silu(z[tokens].double())
        out[tokens] = _rms_norm(o[0].flatten(1), heads, eps) * norm_weight.repeat(heads) * gates
    return out


def _convolved_sequences(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    conv_states: torch.Tensor | None = None,
    states: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    has_initial_state: torch.Tensor | None = None,
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor | None, torch.Tensor | None]]:
    """For each sequence but padding: its tokens, their convolution, its initial state and the place for its last."""
    bounds = list(range(len(x) + 1)) if cu_seqlens is None else cu_seqlens.tolist()
    for i, slot in enumerate(range(len(bounds) - 1) if slots is None else slots.tolist()):
        if slot < 0:
            continue
        tokens, length = slice(bounds[i], bounds[i + 1]), bounds[i + 1] - bounds[i]
        place = None if states is None else states[slot : slot + 1]
        history, initial = x.new_zeros(weight.shape[1] - 1, x.shape[1]), None
        if conv_states is not None and (has_initial_state is None or has_initial_state[i]):
            history, initial = conv_states[slot].T, place
        inputs = torch.cat([history.double(), x[tokens].double()])
        if conv_states is not None:
            conv_states[slot] = inputs[length:].T
        total = torch.stack([inputs[tap : tap + length] * weight[:, tap] for tap in range(weight.shape[1])]).sum(0)
        yield tokens, functional.silu(total if bias is None else total + bias), initial, place


def _rms_norm(y: torch.Tensor, groups: int, eps: float) -> torch.Tensor:
    y = y.unflatten(1, (groups, -1))
    return (y * torch.rsqrt(y.square().mean(2, keepdim=True) + eps)).flatten(1)


def _bounds(v: torch.Tensor, cu_seqlens: torch.Tensor | None) -> list[int]:
    return [i * v.shape[1] for i in range(len(v) + 1)] if cu_seqlens is None else cu_seqlens.tolist()


def _queries_and_keys(
    q: torch.Tensor, k: torch.Tensor, heads: int, scale: float | None, normalise: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`[tokens, HV, K]`."""
    q, k = (u.double().flatten(0, 1).repeat_interleave(heads // u.shape[2], dim=1) for u in (q, k))
    if normalise:
        q, k = (u / torch.sqrt(u.square().sum(-1, keepdim=True) + 1e-6) for u in (q, k))
    return q * (k.shape[-1] ** -0.5 if scale is None else scale), k


def _delta_step(
    state: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, decay: torch.Tensor, beta: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One token's output, and the state `[HV, V, K]` after it. `decay` is `[HV]` or `[HV, K]`."""
    state = state * decay.reshape(len(state), 1, -1)
    v_new = beta[:, None] * (v - (state * k[:, None, :]).sum(-1))
    state = state + v_new[..., None] * k[:, None, :]
    return (state * q[:, None, :]).sum(-1), state
