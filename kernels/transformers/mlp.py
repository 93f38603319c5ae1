"""The forward of a gated MLP."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

import tilec as tc
from tilec.kernels.gemm import dual_gemm_apart

_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh"}


def obstacle(mlp: Any) -> str | None:
    projections = (mlp.gate_proj, mlp.up_proj)
    if any(type(each) is not nn.Linear or type(each.weight) is not nn.Parameter for each in projections):
        return "its projections are quantised, sharded or adapted"
    if any(each.bias is not None for each in projections):
        return "its projections have a bias"
    return None if type(mlp.act_fn).__name__ in _ACTIVATIONS else f"its activation is {type(mlp.act_fn).__name__}"


def gated(mlp: Any, x: torch.Tensor) -> Any:
    gate, up = mlp.gate_proj, mlp.up_proj
    if type(gate) is not nn.Linear or type(up) is not nn.Linear:
        raise tc.TilecError("this MLP's projections were replaced after it was switched", hint="restore it first")
    return mlp.down_proj(dual_gemm_apart(x, gate.weight, up.weight, _ACTIVATIONS[type(mlp.act_fn).__name__]))
