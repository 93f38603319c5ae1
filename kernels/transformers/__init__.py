"""Switches a Hugging Face transformers model to the library, and back.

Only the `forward` of the model's own modules changes. Their classes and their weights stay as they are.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

import tilec as tc
from tilec.kernels.transformers import layers, mlp

__all__ = ["restore", "switch"]


class _Replacement(NamedTuple):
    forward: Callable[..., Any]
    obstacle: Callable[[Any], str | None]  # why a module of this class cannot be switched, if so


# By name, since other families' layers have the same parts and a different formula.
_CLASSES = {
    _Replacement(layers.mamba2, layers.mamba2_obstacle): (
        "Mamba2Mixer BambaMixer NemotronHMamba2Mixer FalconH1Mixer GraniteMoeHybridMambaLayer Zamba2MambaMixer"
    ),
    _Replacement(layers.qwen3_next, layers.delta_obstacle): "Qwen3NextGatedDeltaNet",
    _Replacement(layers.qwen3_5, layers.delta_obstacle): (
        "Qwen3_5GatedDeltaNet Qwen3_5MoeGatedDeltaNet Qwen4TextGatedDeltaNet Qwen4MoeTextGatedDeltaNet "
        "Qwen4ExpTextGatedDeltaNet"
    ),
    _Replacement(layers.olmo_hybrid, layers.delta_obstacle): "OlmoHybridGatedDeltaNet",
    _Replacement(layers.kimi_linear, layers.delta_obstacle): "KimiLinearDeltaAttention",
    _Replacement(mlp.gated, mlp.obstacle): (
        "LlamaMLP GemmaMLP Gemma2MLP Gemma3MLP MistralMLP Qwen2MLP Qwen3MLP Qwen3NextMLP Qwen3_5MLP"
    ),
}
_REPLACEMENTS = {name: replacement for replacement, names in _CLASSES.items() for name in names.split()}


def switch(model: nn.Module) -> list[str]:
    """Runs the model's Mamba-2 layers, delta-rule layers and gated MLPs on tilec. Returns their names."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise tc.ArgumentError("the model has weights that are offloaded or not loaded", hint="load it onto devices")
    switched = []
    for name, module in model.named_modules():
        kind = type(module)
        replacement = _REPLACEMENTS.get(kind.__name__) if kind.__module__.startswith("transformers.") else None
        if replacement is None:
            continue
        if reason := replacement.obstacle(module):
            warnings.warn(f"tilec leaves a {kind.__name__} as it is: {reason}", stacklevel=2)
            continue
        if not hasattr(module, "_tilec_replaced"):
            slot = "_old_forward" if hasattr(module, "_old_forward") else "forward"  # which accelerate's hooks call
            # Unlike a bound method, a partial can be pickled with its module.
            forward = partial(replacement.forward, module)
            vars(module).update({"_tilec_replaced": (slot, vars(module).get(slot)), slot: forward})
        switched.append(name)
    if not switched:
        hint = f"tilec knows {', '.join(_REPLACEMENTS)}"
        raise tc.ArgumentError(f"{type(model).__name__} has no layer that tilec can run", hint=hint)
    return switched


def restore(model: nn.Module) -> None:
    """Undoes `switch`."""
    for module in model.modules():
        if hasattr(module, "_tilec_replaced"):
            slot, previous = vars(module).pop("_tilec_replaced")
            delattr(module, slot)
            if previous is not None:
                setattr(module, slot, previous)
