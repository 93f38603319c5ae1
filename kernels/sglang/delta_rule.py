"""SGLang's kernel for gated delta-rule layers, on tilec: decode, prefill and the verification of drafts."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

import tilec as tc
from tilec.kernels.delta_rule import fused_sigmoid_gating_delta_rule_update, gdn_prefill
from tilec.kernels.segments import delta_span

log = logging.getLogger("tilec.sglang")

_BACKEND = "sglang.srt.layers.attention.linear.gdn_backend"
_SAME_POOL = ("TritonGDNKernel", "FlashInferGDNKernel")  # Their states are [slots, HV, V, K], as ours are.
_DRAFT_BUFFERS = ("intermediate_states_buffer", "u_states_buffer", "k_states_buffer", "g_states_buffer")
_WARM_TOKENS = (1, 2, 512, 2047, 2048, 16384)
_WARM_SEQUENCES = (1, 2, 256)
_ROUNDED_BETA = "a model that rounds beta to its inputs' dtype"


class TilecGDNKernel(TritonGDNKernel):
    """What it does not cover goes to its base class. SGLang also keeps some paths for that class alone."""

    def __init__(self, *, round_beta_to_input_dtype: bool = False) -> None:
        super().__init__(round_beta_to_input_dtype=round_beta_to_input_dtype)
        self.rounds_beta = round_beta_to_input_dtype

    def packed_decode(self, mixed_qkv: Tensor, a: Tensor, b: Tensor, **keywords: Any) -> Any:
        if keywords.get("replayssm_d") is not None and keywords.get("replayssm_write_pos") is not None:
            _stays("decode with ReplaySSM")
            return super().packed_decode(mixed_qkv, a, b, **keywords)
        _, heads, width, key_width = keywords["ssm_states"].shape
        keys = (mixed_qkv.shape[1] - heads * width) // 2
        q, k, v = mixed_qkv[:, None].split([keys, keys, heads * width], dim=2)
        q, k, v = q.unflatten(2, (-1, key_width)), k.unflatten(2, (-1, key_width)), v.unflatten(2, (heads, width))
        return _update(q, k, v, a, b, keywords, scale=keywords["scale"]).transpose(0, 1)

    def decode(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **keywords: Any) -> Any:
        if self.rounds_beta:
            _stays(f"decode for {_ROUNDED_BETA}")
            return super().decode(q, k, v, a, b, **keywords)
        return _update(q, k, v, a, b, keywords, cu_seqlens=keywords["query_start_loc"])

    def extend(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **keywords: Any) -> Any:
        """Returns the output, and neither the last states, which are in the pool, nor every chunk's."""
        if keywords.get("out") is not None or not keywords.get("inplace_update", True):
            _stays("multi-item scoring")
            return super().extend(q, k, v, g, beta, **keywords)
        if keywords.get("needs_track_state") and keywords.get("track_state") is None:
            _stays("a prefill that wants every chunk's state")
            return super().extend(q, k, v, g, beta, **keywords)
        o = gdn_prefill(
            q, k, v, g, beta, k.shape[-1] ** -0.5, cu_seqlens=keywords["query_start_loc"], keep_final=False,
            normalise=bool(keywords.get("use_qk_l2norm_in_kernel", True)), span=delta_span(v),
            states=keywords["ssm_states"], slots=keywords["cache_indices"], snapshots=keywords.get("track_state"),
            snapshot_chunks=keywords.get("track_chunk_idx"),
        )  # fmt: skip
        return o, None, None

    def target_verify(
        self, A_log: Tensor, dt_bias: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **keywords: Any
    ) -> Any:
        if self.rounds_beta or keywords.get("retrieve_parent_token") is not None:
            _stays(f"verification for {_ROUNDED_BETA}" if self.rounds_beta else "the verification of a tree of drafts")
            return super().target_verify(A_log, dt_bias, q, k, v, a, b, **keywords)
        return _update(
            q, k, v, a, b, keywords | {"A_log": A_log, "dt_bias": dt_bias}, cu_seqlens=keywords["query_start_loc"],
            disable_state_update=True, intermediate_state_indices=keywords["intermediate_state_indices"],
            **{name: keywords.get(name) for name in _DRAFT_BUFFERS},
        )  # fmt: skip


def _update(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, given: dict[str, Any], **options: Any) -> Tensor:
    sequences = len(q) if options.get("cu_seqlens") is None else len(options["cu_seqlens"]) - 1
    return fused_sigmoid_gating_delta_rule_update(
        given["A_log"], a, given["dt_bias"], 1.0, 20.0, q, k, v, b, given["ssm_states"],
        given["cache_indices"][:sequences], use_qk_l2norm_in_kernel=True, **options,
    )  # fmt: skip


@torch.compiler.assume_constant_result
def _stays(what: str) -> None:
    _log_once(f"{what} stays on SGLang's kernel")


@cache
def _log_once(message: str) -> None:
    log.warning("tilec: %s", message)


def add_hooks() -> None:
    HookRegistry.register(f"{_BACKEND}.GDNKernelDispatcher.__init__", _take_over, HookType.AFTER)
    HookRegistry.register(f"{_BACKEND}.use_track_state_snapshot", _takes_snapshots, HookType.AROUND)
    HookRegistry.register(f"{_BACKEND}.GDNAttnBackend.prewarm_flashinfer_extend", _compile_prefill, HookType.AFTER)


def _take_over(_: None, dispatcher: Any, *__: Any, round_beta_to_input_dtype: bool = False, **___: Any) -> None:
    """SGLang lays out the buffers of drafts for the verification kernel that it chose, so only Triton's is replaced."""
    ours, taken = TilecGDNKernel(round_beta_to_input_dtype=round_beta_to_input_dtype), []
    for mode in ("decode", "extend", "verify", "tree_verify"):
        theirs = type(getattr(dispatcher, f"{mode}_kernel")).__name__
        if theirs in (_SAME_POOL[:1] if "verify" in mode else _SAME_POOL):
            setattr(dispatcher, f"{mode}_kernel", ours)
            taken.append(mode)
        else:
            _log_once(f"{mode} stays on SGLang's {theirs}")
    dispatcher.supports_packed_decode = getattr(dispatcher.decode_kernel, "supports_packed_decode", False)
    log.info("tilec: took over the gated delta rule's %s", ", ".join(taken) or "nothing")


def _takes_snapshots(original: Callable[[Any], bool], kernel: Any) -> bool:
    """The prefix cache needs one state from within each prompt. Asking for that spares storing every chunk's."""
    return isinstance(kernel, TilecGDNKernel) or original(kernel)


def _compile_prefill(_: None, backend: Any, model: torch.nn.Module) -> None:
    """At start-up, where SGLang warms its own prefill. Decode and verification compile as it captures their graphs."""
    from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

    kernel, pool = backend.kernel_dispatcher.extend_kernel, backend.state_pool.mamba_cache.temporal[0]
    if not isinstance(kernel, TilecGDNKernel):
        return
    for key_heads in {layer.num_k_heads for layer in model.modules() if isinstance(layer, RadixLinearAttention)}:
        prefill = partial(_empty_prefill, kernel, pool, key_heads, backend._model_runner.dtype)
        tc.precompile(prefill, tokens=_WARM_TOKENS, sequences=_WARM_SEQUENCES, tracks=(False, True))


def _empty_prefill(
    kernel: TilecGDNKernel, pool: Tensor, key_heads: int, dtype: torch.dtype, tokens: int, sequences: int, tracks: bool
) -> None:
    """A call with the layouts that SGLang gives: dense q, k and v, and gates in f32."""
    _, heads, width, key_width = pool.shape
    empty = partial(torch.empty, device=pool.device)
    q, v = empty(1, tokens, key_heads, key_width, dtype=dtype), empty(1, tokens, heads, width, dtype=dtype)
    gates, indices = empty(1, tokens, heads), empty(sequences + 1, dtype=torch.int32)
    tracking = {"track_state": empty(sequences, *pool.shape[1:]), "track_chunk_idx": indices[:-1]} if tracks else {}
    kernel.extend(
        q, q, v, gates, gates, ssm_states=pool, cache_indices=indices[:-1], query_start_loc=indices, **tracking
    )
