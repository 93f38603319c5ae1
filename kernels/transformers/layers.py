"""A forward for each family of layers: its own projections, around one of the library's mixers.

Each takes the arguments of the forward that it replaces. The cache is named `cache_params` in earlier releases.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilec import kernels
from tilec.kernels.transformers.caches import Layer, mix

_SILU = ("silu", "swish")


def mamba2_obstacle(layer: Any) -> str | None:
    if type(layer.conv1d) is not nn.Conv1d or type(layer.conv1d.weight) is not nn.Parameter:
        return "its convolution is quantised, sharded or adapted"
    return None if layer.activation in _SILU else f"its activation is {layer.activation}"


def delta_obstacle(layer: Any) -> str | None:
    gate = _delta_norm(layer).activation
    return mamba2_obstacle(layer) or (None if gate in (*_SILU, "sigmoid") else f"its gate is {gate}")


def mamba2(
    layer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **keywords: Any
) -> Any:
    """Mamba-2's, Bamba's, Nemotron-H's, Falcon-H1's, Granite's and Zamba2's."""
    hidden_states = _masked(hidden_states, attention_mask)
    if hasattr(layer, "mup_vector"):  # Falcon-H1's
        projected = layer.in_proj(hidden_states * layer.ssm_in_multiplier)
        projected = (projected * layer.mup_vector).to(projected.dtype)
    else:
        projected = layer.in_proj(hidden_states)
    z, xBC, dt = projected.split([layer.intermediate_size, layer.conv_dim, layer.num_heads], dim=-1)
    step = partial(
        kernels.mamba2_mixer,
        conv_weight=layer.conv1d.weight[:, 0],
        conv_bias=layer.conv1d.bias,
        A=-layer.A_log.float().exp(),
        D=layer.D,
        dt_bias=layer.dt_bias,
        groups=layer.n_groups,
        **_mamba2_norm(layer),
    )
    # transformers limits the time step in a prefill, and not in a decode step.
    prefill = partial(step, dt_limit=tuple(layer.time_step_limit))
    inputs = {"xBC": xBC, "dt": dt, "z": z} | ({} if attention_mask is None else {"token_mask": attention_mask})
    state_shape = (layer.num_heads, layer.head_dim, layer.ssm_state_size)
    mixed = mix(Layer(layer, prefill, step, state_shape, False), inputs, cache, attention_mask, keywords)
    return layer.out_proj(mixed)


def qwen3_next(
    layer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **keywords: Any
) -> Any:
    """Its projections interleave q, k, v and z by key head, so they are copied into the convolution's order."""
    hidden_states = _masked(hidden_states, attention_mask)
    keys, values = layer.head_k_dim, layer.value_dim // layer.num_k_heads
    projected = layer.in_proj_qkvz(hidden_states)
    parts = projected.unflatten(-1, (layer.num_k_heads, -1)).split([keys, keys, values, values], dim=-1)
    ordered, start = torch.empty_like(projected), 0
    for part in parts:
        stop = start + layer.num_k_heads * part.shape[-1]
        ordered[..., start:stop].view(part.shape).copy_(part)
        start = stop
    qkv, z = ordered.split([layer.conv_dim, layer.value_dim], dim=-1)
    b, a = layer.in_proj_ba(hidden_states).unflatten(-1, (layer.num_k_heads, 2, -1)).movedim(3, 0).flatten(3)
    return layer.out_proj(_delta(layer, layer, (qkv, a, b, z), cache, attention_mask, keywords))


def qwen3_5(
    layer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **keywords: Any
) -> Any:
    """Qwen3.5's and Qwen4's."""
    hidden_states = _masked(hidden_states, attention_mask)
    projections = (layer.in_proj_qkv, layer.in_proj_a, layer.in_proj_b, layer.in_proj_z)
    inputs = tuple(projection(hidden_states) for projection in projections)
    return layer.out_proj(_delta(layer, layer, inputs, cache, attention_mask, keywords))


def olmo_hybrid(
    layer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **keywords: Any
) -> Any:
    hidden_states = _masked(hidden_states, attention_mask)
    a, b, z = (projection(hidden_states) for projection in (layer.a_proj, layer.b_proj, layer.g_proj))
    return layer.o_proj(_delta(layer, layer, (_qkv(layer, hidden_states), a, b, z), cache, attention_mask, keywords))


def kimi_linear(
    layer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **keywords: Any
) -> Any:
    hidden_states, gate = _masked(hidden_states, attention_mask), layer.forget_gate
    a = gate.f_b_proj(gate.f_a_proj(hidden_states)).unflatten(-1, (layer.num_heads, -1))
    z = layer.g_b_proj(layer.g_a_proj(hidden_states))
    inputs = (_qkv(layer, hidden_states), a, layer.b_proj(hidden_states), z)
    return layer.o_proj(_delta(layer, gate, inputs, cache, attention_mask, keywords))


def _delta(
    layer: Any, gate: Any, inputs: tuple[Tensor, ...], cache: Any, mask: Tensor | None, keywords: dict[str, Any]
) -> Tensor:
    """`inputs` are qkv, a, b and z, and `gate` is the module that holds the decay's parameters."""
    qkv, _, b, z = inputs
    norm, heads = _delta_norm(layer), b.shape[-1]
    key_heads = getattr(layer, "num_k_heads", heads)
    mixer = partial(
        kernels.delta_mixer,
        conv_weight=layer.conv1d.weight[:, 0],
        conv_bias=layer.conv1d.bias,
        A_log=gate.A_log.flatten(),
        dt_bias=gate.dt_bias,
        norm_weight=norm.weight,
        key_heads=key_heads,
        eps=norm.variance_epsilon,
        gate=norm.activation,
        allow_neg_eigval=getattr(layer, "allow_neg_eigval", False),
        max_seqlen=qkv.shape[1],
    )
    state_shape = (heads, z.shape[-1] // heads, (qkv.shape[-1] - z.shape[-1]) // (2 * key_heads))
    named = dict(zip(("qkv", "a", "b", "z"), inputs))
    return mix(Layer(layer, mixer, mixer, state_shape, True), named, cache, mask, keywords)


def _delta_norm(layer: Any) -> Any:
    return layer.o_norm if hasattr(layer, "o_norm") else layer.norm


def _mamba2_norm(layer: Any) -> dict[str, Any]:
    if not getattr(layer, "mamba_rms_norm", True):  # as Falcon-H1 allows
        return {"norm_weight": None}
    norm = layer.norm
    groups = layer.intermediate_size // norm.group_size if hasattr(norm, "group_size") else getattr(norm, "n_groups", 1)
    return {
        "norm_weight": norm.weight,
        "eps": norm.variance_epsilon,
        "norm_groups": groups,
        "norm_before_gate": getattr(norm, "norm_before_gate", False),
    }


def _qkv(layer: Any, hidden_states: Tensor) -> Tensor:
    return torch.cat([projection(hidden_states) for projection in (layer.q_proj, layer.k_proj, layer.v_proj)], dim=-1)


def _masked(hidden_states: Tensor, mask: Tensor | None) -> Tensor:
    return hidden_states if mask is None else hidden_states * mask[..., None].to(hidden_states.dtype)
