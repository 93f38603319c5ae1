"""Gated delta-rule prefill at Qwen3-Next's heads, beside FlashInfer's and fla-core's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from tilec import kernels
from tilec.harness.bench import Case, Inputs, Peer

WIDTH = 128  # of keys and of values
_CHUNK = 128


def lengths() -> list[Case]:
    return [case(1, length) for length in (1024, 2048, 4096, 8192, 16384, 32768)]


def options() -> list[Case]:
    few_heads = [case(1, 8192, heads=8), case(1, 8192, heads=4), case(1, 32768, heads=8)]
    return [case(8, 2048), case(8, 2000, packed=True), *few_heads]


def case(sequences: int, length: int, heads: int = 16, packed: bool = False) -> Case:
    """There are twice as many value heads as key heads."""
    tokens = sequences * length
    peers = (
        Peer("FlashInfer", partial(_flashinfer, False)),
        Peer("FlashInfer, in segments", partial(_flashinfer, True)),
        Peer("fla-core", _fla, compile_parts=4),
    )
    return Case(
        f"b={sequences} L={length} H={heads} HV={2 * heads}{' packed' * packed}",
        partial(_inputs, sequences, length, heads, packed),
        _ours,
        peers,
        _expected,
        moved=heads * WIDTH * (12 * tokens + 16 * sequences * WIDTH),
        operations=12 * tokens * heads * WIDTH * WIDTH,
    )


def _inputs(sequences: int, length: int, heads: int, packed: bool, device: torch.device) -> Inputs:
    """q, k and v are views of one projection, as in the model."""
    tokens = (1, sequences * length) if packed else (sequences, length)
    normal = partial(torch.randn, device=device)
    q, k, v = normal(*tokens, 4 * heads, WIDTH, dtype=torch.bfloat16).split([heads, heads, 2 * heads], dim=2)
    return {
        "q": q,
        "k": k,
        "v": v,
        "g": -functional.softplus(normal(*tokens, 2 * heads)) * torch.logspace(-3, 0, 2 * heads, device=device),
        "beta": normal(*tokens, 2 * heads).sigmoid().bfloat16(),
        "initial_state": normal(sequences, 2 * heads, WIDTH, WIDTH),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": torch.arange(sequences + 1, device=device) * length if packed else None,
    }


def _expected(inputs: Inputs) -> Any:
    """The recurrence in f32, a chunk at a time."""
    state = inputs["initial_state"]
    q, k, v, g, beta = (
        inputs[name].float().flatten(0, 1).unflatten(0, (len(state), -1)).transpose(1, 2)
        for name in ("q", "k", "v", "g", "beta")
    )
    q, k = (functional.normalize(u, dim=-1).repeat_interleave(2, dim=1) for u in (q, k))
    outs = []
    for qs, ks, vs, gs, betas in zip(*(u.split(_CHUNK, dim=2) for u in (q, k, v, g, beta[..., None]))):
        g_cumsum = gs.cumsum(-1)[..., None]
        gamma = g_cumsum.exp()
        decay = (g_cumsum - g_cumsum.mT).clamp(max=0).exp().tril()
        A = betas * decay * (ks @ ks.mT)
        v_residual = vs - gamma * (ks @ state)
        v_new = torch.linalg.solve_triangular(A, betas * v_residual, upper=False, unitriangular=True)
        outs.append(gamma * (qs @ state) + (decay * (qs @ ks.mT)) @ v_new)
        state = state * gamma[..., -1:, :] + (ks.mT * decay[..., -1:, :]) @ v_new
    return torch.cat(outs, dim=2).transpose(1, 2).reshape(inputs["v"].shape) * WIDTH**-0.5, state


def _ours(inputs: Inputs) -> Callable[[], Any]:
    """Like FlashInfer, it is told on the host how long the sequences are."""
    bounds = inputs["cu_seqlens"]
    return partial(kernels.chunk_gated_delta_rule, **inputs, cu_seqlens_cpu=None if bounds is None else bounds.cpu())


def _fla(inputs: Inputs) -> Callable[[], Any]:
    """It would copy the strided views at each call; here that is done once, outside the timing."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    options = {name: inputs[name].contiguous() for name in "qkv"}
    if inputs["cu_seqlens"] is None:
        return partial(chunk_gated_delta_rule, **inputs | options)
    return partial(chunk_gated_delta_rule, **inputs | options, use_graph=True)


def _flashinfer(segments: bool, inputs: Inputs) -> Callable[[], Any]:
    """It takes dense packed tokens, the decay itself and transposed states, which are made outside the timing.

    With `segments` it cuts each sequence into parts that run side by side. Its L2 norm is timed, as ours is.
    """
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    operands = (inputs["q"], inputs["k"], inputs["v"], inputs["g"].exp(), inputs["beta"].float())
    q, k, v, decay, beta = (each.flatten(0, 1).contiguous() for each in operands)
    initial = inputs["initial_state"].mT.contiguous()
    out, final = torch.empty_like(v), torch.empty_like(initial)
    length = len(v) // len(initial)
    options = {
        "initial_state": initial,
        "output_final_state": True,
        "cu_seqlens": torch.arange(len(initial) + 1, device=v.device) * length,
        "max_seqlen": length,
        "use_qk_l2norm_in_kernel": True,
        "use_cp": segments,
        "backend": "flashinfer",
    }

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        chunk_gated_delta_rule(q, k, v, decay, beta, output=out, output_state=final, **options)
        return out, final.mT

    return call
