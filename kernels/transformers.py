"""Switches a Hugging Face transformers model to the library, and back.

Only the model's own modules change. Their classes, and so every other model, stay as they are.
"""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

import tilec as tc
from tilec import kernels

__all__ = ["restore", "switch"]

# By name, since other families' MLPs have the same parts and a different formula.
_GATED = {f"{family}MLP" for family in "Llama Gemma Gemma2 Gemma3 Mistral Qwen2 Qwen3 Qwen3Next".split()}
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh"}


def switch(model: nn.Module) -> list[str]:
    """Runs the model's Mamba-2 mixers, Qwen3-Next linear attention and gated MLPs on tilec. Returns their names."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise tc.ArgumentError("the model has weights that are offloaded or not loaded", hint="load it onto devices")
    forwards = {name: (module, forward) for name, module in model.named_modules() if (forward := _forward_for(module))}
    if not forwards:
        hint = "tilec knows Mamba-2, Qwen3-Next, and the MLPs of Llama, Gemma, Mistral and Qwen"
        raise tc.ArgumentError(f"{type(model).__name__} has no layer that tilec can run", hint=hint)
    for module, forward in forwards.values():
        if not hasattr(module, "_tilec_replaced"):
            slot = "_old_forward" if hasattr(module, "_old_forward") else "forward"  # which accelerate's hooks call
            vars(module).update({"_tilec_replaced": (slot, vars(module).get(slot)), slot: MethodType(forward, module)})
        if forward is _gated_forward:
            _pack(module)
    return list(forwards)


def restore(model: nn.Module) -> None:
    """Undoes `switch`."""
    for module in model.modules():
        if hasattr(module, "_tilec_replaced"):
            slot, previous = vars(module).pop("_tilec_replaced")
            delattr(module, slot)
            if previous is not None:
                setattr(module, slot, previous)
        if vars(module).pop("_tilec_weight", None) is not None:
            for weight in _weights(module):
                weight.data = weight.data.clone()


def _forward_for(module: Any) -> Callable[..., Any] | None:
    kind: Any = type(module)
    if not kind.__module__.startswith("transformers."):
        return None
    if kind.__name__ in _GATED:
        if reason := _unfit(module):
            warnings.warn(f"tilec leaves a {kind.__name__} as it is: {reason}", stacklevel=4)
        return None if reason else _gated_forward
    if kind.__name__ == "Qwen3NextGatedDeltaNet":
        return _delta_rule_forward(kind)
    return _rebound(kind.forward, mamba2_chunk_scan=_scan, mamba2_split_conv1d_scan_combined=_unfused)


@cache
def _rebound(function: Any, **replacements: Callable[..., Any]) -> Callable[..., Any] | None:
    """A copy that calls these in place of its module's functions, as its helpers do. None if none calls the first."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return None
    home, names = function.__globals__, function.__code__.co_names
    helpers = {
        name: copy
        for name in names
        if name.endswith("_forward") and name in home and (copy := _rebound(_plain(home[name]), **replacements))
    }
    if not helpers and next(iter(replacements)) not in names:
        return None
    # Without a name, or torch.compile would look the functions up in the module that has it.
    scope = {name: item for name, item in (home | helpers | replacements).items() if name != "__name__"}
    rebound = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def _plain(helper: Any) -> Any:
    """transformers wraps some of its functions in modules, so that kernels from its hub can take their place."""
    if isinstance(helper, nn.Module):
        return inspect.getclosurevars(type(helper).forward).nonlocals.get("func")
    return helper


def _scan(*arguments: Any, **keywords: Any) -> Any:
    """A layer passes on whatever keywords the model was called with."""
    return kernels.mamba_chunk_scan_combined(*arguments, **{k: v for k, v in keywords.items() if k in _SCAN_OPTIONS})


def _unfused(*_: Any, **__: Any) -> None:
    """Tells a mixer that is training to take the path that calls the scan."""


_SCAN_OPTIONS = frozenset(inspect.signature(kernels.mamba_chunk_scan_combined).parameters) - {"keywords"}


def _prefill(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **keywords: Any) -> Any:
    names = ("g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens")
    return kernels.chunk_gated_delta_rule(q, k, v, **{name: keywords[name] for name in names})


@cache
def _delta_rule_forward(kind: Any) -> Callable[..., Any] | None:
    general = _rebound(kind.forward, torch_chunk_gated_delta_rule=_prefill)
    if general is None:
        return None
    home = sys.modules[kind.__module__]
    cache_name = general.__code__.co_varnames[2]  # which differs between releases

    def forward(self: Any, hidden_states: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip((cache_name, "attention_mask"), arguments)) | keywords
        past: Any = given.get(cache_name)
        continues = past is not None and past.has_previous_state(self.layer_idx)
        if not continues or hidden_states.shape[1] != 1 or past.layers[self.layer_idx].record_past:
            return general(self, hidden_states, *arguments, **keywords)
        return _decode(self, home.apply_mask_to_padding_states(hidden_states, given.get("attention_mask")), past, home)

    return forward


def _decode(layer: Any, tokens: torch.Tensor, past: Any, home: Any) -> torch.Tensor:
    """One token a sequence. The kernel takes in the gates' arithmetic, the grouping of heads and the cache's update."""
    *parts, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(tokens), layer.in_proj_ba(tokens))
    channels = torch.cat([part.flatten(2) for part in parts], dim=2).mT
    states, conv = past.layers[layer.layer_idx], layer.conv1d
    if hasattr(home, "causal_conv1d_forward"):  # in later releases, where it also counts the tokens
        channels = home.causal_conv1d_forward(conv, channels, past, layer.layer_idx, activation=layer.activation)
    else:
        channels = home.causal_conv1d_update(
            channels, states.conv_states[0], conv.weight[:, 0], conv.bias, layer.activation
        )
    mixed = channels.mT.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=2)
    q, k, v = (each.view(part.shape) for each, part in zip(mixed, parts))
    slots = torch.arange(len(tokens), dtype=torch.int32, device=tokens.device)
    out = kernels.fused_sigmoid_gating_delta_rule_update(
        layer.A_log, a, layer.dt_bias, 1.0, 20.0, q, k, v, b, states.recurrent_states[0].mT, slots, None, True
    )
    return layer.out_proj(layer.norm(out.flatten(0, 2), z.flatten(0, 2)).view(len(tokens), 1, -1))  # type: ignore[no-any-return]


def _unfit(mlp: Any) -> str | None:
    projections = (mlp.gate_proj, mlp.up_proj)
    if any(type(each) is not nn.Linear or type(each.weight) is not nn.Parameter for each in projections):
        return "its projections are quantised, sharded or adapted"
    if any(each.bias is not None for each in projections):
        return "its projections have a bias"
    return None if type(mlp.act_fn).__name__ in _ACTIVATIONS else f"its activation is {type(mlp.act_fn).__name__}"


def _weights(mlp: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return mlp.gate_proj.weight, mlp.up_proj.weight


@torch.compiler.assume_constant_result  # addresses cannot be traced, so this is done while tracing
def _pack(mlp: Any) -> None:
    """Makes the two weights the halves of one, unless they are. Moving or copying a model parts them."""
    (gate, up), packed = _weights(mlp), vars(mlp).get("_tilec_weight")
    if packed is None or (gate.data_ptr(), up.data_ptr()) != (packed.data_ptr(), packed.data_ptr() + gate.nbytes):
        with torch.inference_mode(gate.is_inference()), torch.no_grad():
            mlp._tilec_weight = torch.cat([gate, up])
            gate.data, up.data = mlp._tilec_weight.chunk(2)


def _gated_forward(self: Any, x: torch.Tensor) -> torch.Tensor:
    gate, up = self.gate_proj, self.up_proj
    if type(gate) is not nn.Linear or type(up) is not nn.Linear:
        raise tc.TilecError("this MLP's projections were replaced after it was switched", hint="restore it first")
    if torch.is_grad_enabled() and (gate.weight.requires_grad or up.weight.requires_grad):
        weight = torch.cat([gate.weight, up.weight])
    else:
        _pack(self)
        weight = self._tilec_weight
    return self.down_proj(kernels.dual_gemm(x, weight, _ACTIVATIONS[type(self.act_fn).__name__]))  # type: ignore[no-any-return]
