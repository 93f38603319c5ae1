"""A mixture of experts' projections, beside a gather and `torch._grouped_mm`."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilec.harness.bench import Case
from tilec.kernels.benchmarks.sources import EVERYDAY, EXAMPLES, peer, source_case

_PEER = "gather + _grouped_mm"


def cases() -> list[Case]:
    return [projection(2048, 32, 1024, 2048), projection(8192, 32, 1024, 2048), swiglu(4096, 128, 768, 2048)]


def projection(tokens: int, experts: int, n: int, k: int) -> Case:
    routed = 4 * tokens
    return source_case(
        EXAMPLES / "experts.tile",
        "experts",
        {"Tokens": tokens, "E": experts, "N": n, "K": k},
        _projected,
        peer(_PEER, _grouped),
        moved=2 * (tokens * k + experts * n * k + routed * n),
        operations=2 * routed * n * k,
    )


def swiglu(tokens: int, experts: int, i: int, k: int) -> Case:
    routed = 8 * tokens
    return source_case(
        EVERYDAY,
        "moe_swiglu",
        {"T": tokens, "E": experts, "I": i, "K": k},
        _activated,
        peer(_PEER, _grouped_then_activation, compile_parts=1),
        moved=2 * (tokens * k + 2 * experts * i * k + routed * i),
        operations=4 * routed * i * k,
    )


def _projected(x: Tensor, weight: Tensor, rows: Tensor, bounds: Tensor) -> Tensor:
    groups = (rows[start:stop] for start, stop in pairwise(bounds.tolist()))
    return torch.cat([x[group].float() @ expert.float().T for group, expert in zip(groups, weight)])


def _activated(x: Tensor, w: Tensor, rows: Tensor, bounds: Tensor) -> Tensor:
    gate, up = _projected(x, w, rows, bounds).chunk(2, dim=1)
    return functional.silu(gate) * up


def _grouped(x: Tensor, weight: Tensor, rows: Tensor, bounds: Tensor) -> Callable[[], Any]:
    ends, indices = bounds[1:].clone(), rows.long()
    return lambda: torch._grouped_mm(x.index_select(0, indices), weight.mT, offs=ends)


def _grouped_then_activation(x: Tensor, w: Tensor, rows: Tensor, bounds: Tensor) -> Callable[[], Any]:
    from tilec.kernels.benchmarks.activation import silu_and_multiply

    product = _grouped(x, w, rows, bounds)
    return lambda: silu_and_multiply(product())
