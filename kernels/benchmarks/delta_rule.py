"""Gated delta-rule decode at Qwen3-Next's heads on two GPUs, beside SGLang's three kernels and FlashInfer's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilec import kernels
from tilec.harness.bench import Case, Inputs, Peer
from tilec.kernels import reference

H, HV, K, V = 8, 16, 128, 128


def batches() -> list[Case]:
    return [case(batch) for batch in (1, 16, 128, 256)]


def options() -> list[Case]:
    return [case(batch, option) for option in ("bf16 pool", "transposed pool", "4 drafts") for batch in (1, 16, 128)]


def case(batch: int, option: str = "") -> Case:
    peers = [Peer("SGLang Triton", _sglang_triton, compile_parts=1)]
    if option != "4 drafts":
        peers += [Peer("SGLang packed", _sglang_packed, compile_parts=1), Peer("FlashInfer", _flashinfer)]
        peers += [Peer("SGLang CuTe", _sglang_cute)]
    state = HV * V * K * (2 if option == "bf16 pool" else 4)
    return Case(
        f"batch={batch} {option}".strip(),
        partial(_inputs, batch, option),
        partial(_call, kernels.fused_sigmoid_gating_delta_rule_update),
        tuple(peers),
        _expected,
        moved=batch * state * (5 if option == "4 drafts" else 2),
    )


def _inputs(batch: int, option: str, device: torch.device) -> Inputs:
    """q, k and v are views of one projection, as in the model."""
    steps = 4 if option == "4 drafts" else 1
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    # SGLang takes the second stride for the token's even when T = 1, and `unflatten` would not keep it.
    q, k, v = normal(batch, steps, 2 * H + HV, K).split([H, H, HV], dim=2)
    pool = normal(batch, HV, V, K, dtype=torch.bfloat16 if option == "bf16 pool" else torch.float32)
    inputs: Inputs = {
        "A_log": torch.rand(HV, device=device) * 3 - 2,
        "a": normal(batch * steps, HV),
        "dt_bias": normal(HV),
        "softplus_beta": 1.0,
        "softplus_threshold": 20.0,
        "q": q,
        "k": k,
        "v": v,
        "b": normal(batch * steps, HV),
        "initial_state_source": pool.mT if option == "transposed pool" else pool,
        "initial_state_indices": torch.randperm(batch, device=device).int(),
        "use_qk_l2norm_in_kernel": True,
    }
    if steps > 1:
        inputs |= {
            "disable_state_update": True,
            "intermediate_states_buffer": pool.new_zeros(batch, steps, HV, V, K),
            "intermediate_state_indices": torch.arange(batch, dtype=torch.int32, device=device),
        }
    return inputs


def _call(function: Callable[..., torch.Tensor], inputs: Inputs) -> Callable[[], Any]:
    written = inputs.get("intermediate_states_buffer", inputs["initial_state_source"])
    return lambda: (function(**inputs), written)


def _expected(inputs: Inputs) -> Any:
    return _call(reference.fused_sigmoid_gating_delta_rule_update, inputs)()


def _with_own_pool(inputs: Inputs) -> Inputs:
    """No peer takes the transposed pool, so each is timed on a copy in the layout that it prefers."""
    return inputs | {"initial_state_source": inputs["initial_state_source"].contiguous()}


def _sglang_triton(inputs: Inputs) -> Callable[[], Any]:
    from sglang.kernels.ops.attention.linear import fused_sigmoid_gating_recurrent

    return _call(fused_sigmoid_gating_recurrent.fused_sigmoid_gating_delta_rule_update, _with_own_pool(inputs))


def _sglang_cute(inputs: Inputs) -> Callable[[], Any]:
    """It would copy the strided views at each call; here that is done once, outside the timing."""
    from sglang.kernels.ops.attention.cutedsl_gdn import cutedsl_fused_sigmoid_gating_delta_rule_update

    dense = {name: inputs[name].clone(memory_format=torch.contiguous_format) for name in "qkv"}
    return _call(cutedsl_fused_sigmoid_gating_delta_rule_update, _with_own_pool(inputs) | dense)


def _sglang_packed(inputs: Inputs) -> Callable[[], Any]:
    from sglang.kernels.ops.attention.fla.fused_recurrent import fused_recurrent_gated_delta_rule_packed_decode

    return partial(
        fused_recurrent_gated_delta_rule_packed_decode,
        torch.cat([inputs[name].flatten(1) for name in "qkv"], dim=1),
        *(inputs[name] for name in ("a", "b", "A_log", "dt_bias")),
        scale=K**-0.5,
        initial_state=_with_own_pool(inputs)["initial_state_source"],
        out=inputs["v"].new_empty(inputs["v"].shape),
        ssm_state_indices=inputs["initial_state_indices"],
        use_qk_l2norm_in_kernel=True,
    )


def _flashinfer(inputs: Inputs) -> Callable[[], Any]:
    """It is given its output, which it would otherwise clear with a launch of its own."""
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose

    return partial(
        gated_delta_rule_decode_pretranspose,
        *(inputs[name].clone(memory_format=torch.contiguous_format) for name in "qkv"),
        state=None,
        A_log=inputs["A_log"],
        a=inputs["a"][:, None],
        dt_bias=inputs["dt_bias"],
        b=inputs["b"][:, None],
        output=inputs["v"].new_empty(inputs["v"].shape),
        initial_state=_with_own_pool(inputs)["initial_state_source"],
        initial_state_indices=inputs["initial_state_indices"],
    )
