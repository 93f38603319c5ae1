"""Mamba-2's chunk scan."""

from __future__ import annotations

import math
from functools import lru_cache
from pathlib import Path

import torch

import tilec as tc

_kernels = tc.load(Path(__file__).with_name("mamba2.tile"))

_GRAIN = 128  # segments are multiples of this, so that only the last has a short chunk
_RESIDENT = 2  # blocks on one multiprocessor
# Costs, in the time that one block takes to scan one token.
_SUMMARY_COST = 0.4  # of a token in the first grid, which makes no output
_LAUNCH_COST = 200
_FOLD_COST = 20  # of each earlier segment


def mamba_chunk_scan_combined(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    chunk_size: int,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """The forward scan, with mamba-ssm's arguments. `chunk_size` changes nothing: the schedule picks the chunk.

    Returns `y`, followed by the final states (f32) and the state at the end of each sequence of
    `cu_seqlens` (in `C`'s dtype) if they are asked for.
    """
    if x.ndim != 4 or B.ndim != 4:
        shapes = f"{list(x.shape)} and {list(B.shape)}"
        raise tc.ArgumentError(f"x must be [batch, length, heads, P] and B [batch, length, groups, N], not {shapes}")
    batch, length, heads, width = x.shape
    state = (heads, width, B.shape[3])
    final = x.new_empty((batch, *state), dtype=torch.float32) if return_final_states else None
    picked = None
    if not return_varlen_states:
        cu_seqlens = None
    elif cu_seqlens is None or cu_seqlens.numel() == 0:
        raise tc.ArgumentError("return_varlen_states needs cu_seqlens, with at least one entry")
    else:
        picked = C.new_empty((cu_seqlens.numel() - 1, *state))
    per_head, per_channel = (D, None) if D is None or D.ndim == 1 else (None, D)
    span = segment_length(batch * heads, length, x.device)
    y = _kernels.mamba2(
        x, dt, A, B, C, span, per_head, per_channel, z, dt_bias, initial_states, seq_idx, cu_seqlens,
        final, picked, bool(dt_softplus), *dt_limit,
    )  # fmt: skip
    states = [each for each in (final, picked) if each is not None]
    return (y, *states) if states else y


@lru_cache(maxsize=4096)
def segment_length(scans: int, length: int, device: torch.device) -> int:
    """How many tokens one block scans. Cutting fills an idle GPU, at the price of reading x and B twice."""
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    wave = _RESIDENT * multiprocessors

    def cost(span: int) -> float:
        segments = math.ceil(length / span)
        scan = math.ceil(scans * segments / wave) * (span + _FOLD_COST * (segments - 1))
        summaries = math.ceil(scans * (segments - 1) / wave) * span * _SUMMARY_COST
        return scan + summaries + _LAUNCH_COST * (segments > 1)

    grains = max(math.ceil(length / _GRAIN), 1)
    return min((math.ceil(grains / parts) * _GRAIN for parts in range(1, min(grains, wave) + 1)), key=cost)
