"""A layer's convolution and gated norm, with their backward passes."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

import tilec as tc
from tilec.kernels.gemm_gradients import Gradients, unbroadcast

_kernels = tc.load(Path(__file__).with_name("mixer_backward.tile"))


def _conv_backward(
    dout: Tensor,
    x: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor,
    taps: int,
    bias: Tensor | None,
    token_mask: Tensor | None,
) -> Gradients:
    tokens = torch.arange(len(x), dtype=cu_seqlens.dtype, device=x.device)
    depth = tokens - cu_seqlens[torch.searchsorted(cu_seqlens.contiguous(), tokens, right=True) - 1]
    dx, parts = _kernels.conv_backward(unbroadcast(dout), x, weight.T.contiguous(), depth, taps, bias, token_mask)
    dfilter = parts.sum(0)
    dbias = None if bias is None else dfilter[taps].to(bias.dtype)
    return {"x": dx, "weight": dfilter[:taps].T.to(weight.dtype), "bias": dbias}


def _norm_backward(
    dout: Tensor,
    y: Tensor,
    z: Tensor,
    is_real: Tensor,
    weight: Tensor | None,
    gate: object,
    norm_before_gate: bool,
    eps: float,
) -> Gradients:
    dy, dz, parts = _kernels.norm_backward(unbroadcast(dout), y, z, is_real, weight, gate, norm_before_gate, eps)
    return {"y": dy, "z": dz, "weight": None if weight is None else parts.sum(0).to(weight.dtype)}


causal_conv = tc.load(Path(__file__).with_name("convolution.tile")).causal_conv.with_backward(_conv_backward)
gated_norm = tc.load(Path(__file__).with_name("gated_norm.tile")).gated_norm.with_backward(_norm_backward)
