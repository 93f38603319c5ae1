"""The library's contracts in plain torch, one token at a time. They compute in float64 and round nowhere."""

from __future__ import annotations

import math
from functools import partial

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
    step = dt.double() if dt_bias is None else dt.double() + dt_bias.double()
    step = (functional.softplus(step) if dt_softplus else step).clamp(*dt_limit)
    kept = torch.exp(step * A.double())
    state = x.new_zeros(batch, heads, width, B.shape[3]) if initial_states is None else initial_states.double()
    bounds = cu_seqlens.tolist() if return_varlen_states and cu_seqlens is not None else [0]
    ending = {stop - 1: i for i, (start, stop) in enumerate(zip(bounds, bounds[1:])) if stop > start}
    picked = x.new_zeros(len(bounds) - 1, *state.shape[1:])
    y = x.new_empty(x.shape)
    for t in range(length):
        if seq_idx is not None and t > 0:
            state = torch.where((seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None], state, 0.0)
        written = (step[:, t, :, None] * x[:, t])[..., None] * B[:, t, group, None, :]
        state = kept[:, t, :, None, None] * state + written
        y[:, t] = (state * C[:, t, group, None, :]).sum(-1)
        if t in ending:
            picked[ending[t]] = state[0]
    if D is not None:
        y = y + D.double().reshape(heads, -1) * x
    if z is not None:
        y = y * functional.silu(z.double())
    states = [state] * return_final_states + [picked] * return_varlen_states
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
    batch, length, heads, _ = v.shape
    bounds = [i * length for i in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    q, k = (u.double().flatten(0, 1).repeat_interleave(heads // u.shape[2], dim=1) for u in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (u / torch.sqrt(u.square().sum(-1, keepdim=True) + 1e-6) for u in (q, k))
    q = q * (k.shape[-1] ** -0.5 if scale is None else scale)
    rate = functional.softplus(a.double().reshape(-1, heads) + dt_bias.double(), softplus_beta, softplus_threshold)
    kept = torch.exp(-A_log.double().exp() * rate)
    beta = b.double().reshape(-1, heads).sigmoid()
    values = v.double().flatten(0, 1)
    out = values.new_zeros(values.shape)
    for i, slot in enumerate(initial_state_indices.tolist()):
        if slot < 0:
            continue
        row = i if intermediate_state_indices is None else int(intermediate_state_indices[i])
        state = initial_state_source[slot].double()
        for t in range(bounds[i], bounds[i + 1]):
            state = state * kept[t, :, None, None]
            correction = beta[t, :, None] * (values[t] - (state * k[t, :, None, :]).sum(-1))
            state = state + correction[..., None] * k[t, :, None, :]
            out[t] = (state * q[t, :, None, :]).sum(-1)
            if intermediate_states_buffer is not None and row >= 0:
                intermediate_states_buffer[row, t - bounds[i]] = state
        if not disable_state_update:
            initial_state_source[slot] = state
    return out.view(v.shape)
