"""Whole layers with f32 pools, beside the launches that SGLang makes for the same work."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilec import kernels
from tilec.harness.bench import Case, Inputs, Peer
from tilec.kernels import reference

P, N, WIDTH, TAPS = 64, 128, 128, 4  # WIDTH is that of the delta rule's keys and values.
_BATCHES = (1, 16, 128)
_PROMPTS = ((1, 8192), (8, 2048))
_CHUNK = 128


def mamba2() -> list[Case]:
    return [mamba2_case(batch) for batch in _BATCHES] + [mamba2_case(*prompts) for prompts in _PROMPTS]


def delta() -> list[Case]:
    return [delta_case(batch, heads=8) for batch in _BATCHES] + [delta_case(*prompts) for prompts in _PROMPTS]


def updates() -> list[Case]:
    peers = (Peer("mamba-ssm", _mamba_ssm_update, compile_parts=1), Peer("SGLang", _sglang_update, compile_parts=1))
    ours, expected = partial(_update, kernels.selective_state_update), _expected_update
    return [
        Case(f"batch={batch}", partial(_update_inputs, batch), ours, peers, expected, moved=8 * batch * 64 * P * N)
        for batch in _BATCHES
    ]


def mamba2_case(sequences: int, length: int | None = None, heads: int = 64, groups: int = 8) -> Case:
    """Without a length it is a decode step."""
    make = partial(_mamba2_inputs, sequences, length, heads, groups)
    peers = [Peer("SGLang's launches", _sglang_mamba2, compile_parts=1 if length is None else 4)]
    channels = 3 * heads * P + 2 * groups * N
    return _case(sequences, length, f"H={heads} G={groups}", make, peers, channels, heads * P * N)


def delta_case(sequences: int, length: int | None = None, heads: int = 16) -> Case:
    """There are twice as many value heads as key heads."""
    make = partial(_delta_inputs, sequences, length, heads)
    if length is None:
        peers = [Peer("SGLang's launches", _sglang_delta_step, compile_parts=1)]
    else:
        peers = [Peer("SGLang's launches", _sglang_delta_prefill)]
    return _case(sequences, length, f"H={heads} HV={2 * heads}", make, peers, 8 * heads * WIDTH, 2 * heads * WIDTH**2)


def _case(
    sequences: int, length: int | None, heads: str, make: Any, peers: list[Peer], channels: int, state: int
) -> Case:
    """`channels` counts those of the inputs and of the result, and `state` the elements of a sequence's."""
    name = f"decode b={sequences} {heads}" if length is None else f"prefill b={sequences} L={length} {heads}"
    moved = sequences * (2 * (length or 1) * channels + 8 * state)
    return Case(name, make, _ours, tuple(peers), _expected, moved=moved)


def _mixer(library: Any, inputs: Inputs) -> Callable[[], Any]:
    mixer = library.mamba2_mixer if "xBC" in inputs else library.delta_mixer
    return lambda: (mixer(**inputs), inputs["states"], inputs["conv_states"])


def _ours(inputs: Inputs) -> Callable[[], Any]:
    """The delta mixer's prefill is told the longest length, as FlashInfer is on the other side."""
    if "qkv" in inputs and "cu_seqlens" in inputs:
        inputs = inputs | {"max_seqlen": len(inputs["qkv"]) // len(inputs["slots"])}
    return _mixer(kernels, inputs)


def _expected(inputs: Inputs) -> Any:
    return _mixer(reference, inputs)()


def _shared_inputs(sequences: int, length: int | None, channels: int, state: tuple[int, ...], device: Any) -> Inputs:
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    inputs = {
        "conv_weight": normal(channels, TAPS) / 2,
        "conv_states": normal(sequences, channels, TAPS - 1),
        "states": normal(sequences, *state, dtype=torch.float32),
        "slots": torch.randperm(sequences, device=device).int(),
    }
    if length is not None:
        inputs["cu_seqlens"] = torch.arange(sequences + 1, dtype=torch.int32, device=device) * length
        inputs["has_initial_state"] = torch.ones(sequences, dtype=torch.bool, device=device)
    return inputs


def _mamba2_inputs(sequences: int, length: int | None, heads: int, groups: int, device: torch.device) -> Inputs:
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    sizes = [heads * P, heads * P + 2 * groups * N, heads]
    z, xBC, dt = normal(sequences * (length or 1), sum(sizes)).split(sizes, dim=1)
    return _shared_inputs(sequences, length, sizes[1], (heads, P, N), device) | {
        "xBC": xBC,
        "dt": dt,
        "z": z,
        "conv_bias": normal(sizes[1]),
        "A": -1 - 15 * torch.rand(heads, device=device),
        "D": torch.randn(heads, device=device),
        "dt_bias": -2 - 4 * torch.rand(heads, device=device),
        "norm_weight": normal(sizes[0]),
        "groups": groups,
    }


def _delta_inputs(sequences: int, length: int | None, heads: int, device: torch.device) -> Inputs:
    normal, tokens = partial(torch.randn, dtype=torch.bfloat16, device=device), sequences * (length or 1)
    qkv, z = normal(tokens, 6 * heads * WIDTH).split([4 * heads * WIDTH, 2 * heads * WIDTH], dim=1)
    return _shared_inputs(sequences, length, qkv.shape[1], (2 * heads, WIDTH, WIDTH), device) | {
        "qkv": qkv,
        "a": normal(tokens, 2 * heads),
        "b": normal(tokens, 2 * heads),
        "z": z,
        "A_log": torch.linspace(-7, 0, 2 * heads, device=device),
        "dt_bias": normal(2 * heads),
        "norm_weight": normal(WIDTH),
        "key_heads": heads,
    }


def _sglang_convolution(x: Tensor, inputs: Inputs) -> Callable[[], Tensor]:
    from sglang.kernels.ops.mamba import causal_conv1d_triton as conv

    weight, bias, pool, slots = inputs["conv_weight"], inputs.get("conv_bias"), inputs["conv_states"], inputs["slots"]
    if "cu_seqlens" not in inputs:
        return partial(conv.causal_conv1d_update, x, pool, weight, bias, "silu", conv_state_indices=slots)
    bounds = inputs["cu_seqlens"]
    arguments = (x.T, weight, bias, pool, bounds, bounds.diff().tolist(), slots, inputs["has_initial_state"])
    return partial(conv._causal_conv1d_fn_triton, *arguments)


def _sglang_mamba2(inputs: Inputs) -> Callable[[], Any]:
    """Its convolution and norm, around its decode kernel or mamba-ssm's scan."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
    from sglang.kernels.ops.attention.fla.layernorm_gated import rms_norm_gated
    from sglang.kernels.ops.mamba.triton_ops.mamba_ssm import selective_state_update

    z, dt, states, slots, groups = (inputs[name] for name in ("z", "dt", "states", "slots", "groups"))
    A, D, dt_bias, heads = inputs["A"], inputs["D"], inputs["dt_bias"], dt.shape[1]
    convolve, rows, is_prefill = _sglang_convolution(inputs["xBC"], inputs), slots.long(), "cu_seqlens" in inputs

    def call() -> tuple[Tensor, Tensor, Tensor]:
        mixed = convolve().T.unflatten(0, (len(slots), -1)) if is_prefill else convolve()
        x, B, C = mixed.split([heads * P, groups * N, groups * N], dim=-1)
        x, B, C = x.unflatten(-1, (heads, P)), B.unflatten(-1, (groups, N)), C.unflatten(-1, (groups, N))
        if is_prefill:
            y, states[rows] = mamba_chunk_scan_combined(
                x, dt.unflatten(0, x.shape[:2]), A, B, C, _CHUNK, D, None, dt_bias, states[rows], dt_softplus=True,
                return_final_states=True,
            )  # fmt: skip
        else:
            y = x.new_empty(x.shape)
            selective_state_update(
                states, x, _tied(dt), _tied(A)[..., None].expand(-1, -1, N), B, C, _tied(D), None, _tied(dt_bias), True,
                slots, out=y,
            )  # fmt: skip
        out = rms_norm_gated(
            x=y.view(z.shape), weight=inputs["norm_weight"], bias=None, z=z, eps=1e-5, group_size=z.shape[1] // groups,
            norm_before_gate=False, is_rms_norm=True,
        )  # fmt: skip
        return out, states, inputs["conv_states"]

    return call


def _tied(per_head: Tensor) -> Tensor:
    return per_head[..., None].expand(*per_head.shape, P)


def _sglang_head_norm(inputs: Inputs) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
    """It needs a dense gate, which is copied outside the timing."""
    from sglang.kernels.ops.attention.fla.layernorm_gated import rms_norm_gated

    z = inputs["z"].reshape(-1, WIDTH)
    norm = partial(rms_norm_gated, weight=inputs["norm_weight"], bias=None, z=z, is_rms_norm=True)
    return lambda o: (norm(x=o.view(z.shape)), inputs["states"], inputs["conv_states"])


def _sglang_delta_step(inputs: Inputs) -> Callable[[], Any]:
    from sglang.kernels.ops.attention.fla.fused_recurrent import fused_recurrent_gated_delta_rule_packed_decode

    convolve, norm = _sglang_convolution(inputs["qkv"], inputs), _sglang_head_norm(inputs)
    gates, o = [inputs[name] for name in ("a", "b", "A_log", "dt_bias")], inputs["z"].new_empty(inputs["z"].shape)

    def call() -> Any:
        fused_recurrent_gated_delta_rule_packed_decode(
            convolve(), *gates, scale=WIDTH**-0.5, initial_state=inputs["states"], out=o.view(len(o), 1, -1, WIDTH),
            ssm_state_indices=inputs["slots"], use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        return norm(o)

    return call


def _flashinfer_operands(mixed: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, ...]:
    """Dense q, k and v, the first two normalised, then the decay and beta."""
    heads = a.shape[1] // 2
    q, k, v = mixed.unflatten(1, (-1, WIDTH)).split([heads, heads, 2 * heads], dim=1)
    q, k = (functional.normalize(each.float(), dim=2).to(v.dtype) for each in (q, k))
    return q, k, v.contiguous(), torch.exp(-A_log.exp() * functional.softplus(a.float() + dt_bias)), b.float().sigmoid()


def _sglang_delta_prefill(inputs: Inputs) -> Callable[[], Any]:
    """Its convolution and norm around FlashInfer's kernel, whose operands torch.compile prepares."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    convolve, norm = _sglang_convolution(inputs["qkv"], inputs), _sglang_head_norm(inputs)
    prepare = torch.compile(_flashinfer_operands, dynamic=False)
    gates = [inputs[name] for name in ("a", "b", "A_log", "dt_bias")]
    states, rows, bounds = inputs["states"], inputs["slots"].long(), inputs["cu_seqlens"].long()
    o, final = inputs["z"].new_empty(inputs["z"].shape).unflatten(1, (-1, WIDTH)), torch.empty_like(states)

    def call() -> Any:
        chunk_gated_delta_rule(
            *prepare(convolve().T, *gates), initial_state=states[rows], output_final_state=True, cu_seqlens=bounds,
            max_seqlen=len(o) // len(rows), output=o, output_state=final, backend="flashinfer",
        )  # fmt: skip
        states[rows] = final
        return norm(o)

    return call


def _update_inputs(batch: int, device: torch.device) -> Inputs:
    layer = _mamba2_inputs(batch, None, 64, 8, device)
    x, B, C = layer["xBC"].split([64 * P, 8 * N, 8 * N], dim=1)
    return {
        "state": layer["states"],
        "x": x.unflatten(1, (-1, P)),
        "dt": _tied(layer["dt"]),
        "A": _tied(layer["A"])[..., None].expand(-1, -1, N),
        "B": B.unflatten(1, (-1, N)),
        "C": C.unflatten(1, (-1, N)),
        "D": _tied(layer["D"]),
        "dt_bias": _tied(layer["dt_bias"]),
        "dt_softplus": True,
        "state_batch_indices": layer["slots"],
    }


def _update(function: Callable[..., Tensor], inputs: Inputs) -> Callable[[], Any]:
    return lambda: (function(**inputs), inputs["state"])


def _expected_update(inputs: Inputs) -> Any:
    return _update(reference.selective_state_update, inputs)()


def _mamba_ssm_update(inputs: Inputs) -> Callable[[], Any]:
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update

    return _update(selective_state_update, inputs)


def _sglang_update(inputs: Inputs) -> Callable[[], Any]:
    from sglang.kernels.ops.mamba.triton_ops.mamba_ssm import selective_state_update

    out = inputs["x"].new_empty(inputs["x"].shape)

    def call() -> tuple[Tensor, Tensor]:
        selective_state_update(**inputs, out=out)
        return out, inputs["state"]

    return call
