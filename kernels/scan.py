"""Mamba-2's chunk scan."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import torch

import tilec as tc
from tilec.kernels.keywords import check_keywords
from tilec.kernels.scan_gradients import differentiable_scan, scan

_STATE_BYTES = 65536  # The largest state, in x's dtype, that fits in shared memory beside a chunk.
_LARGEST_CHUNK = 128  # Segments are multiples of this, so that only the last one has a short chunk.
_BLOCKS_PER_SM = 2

# The costs by which segments are chosen. The unit is the time that one block takes to scan one token.
_LONE_BLOCK_COST = 0.7  # A token, to a block that has its SM to itself.
_STATES_ONLY_COST = 0.5  # A token in the first grid, which writes no output.
_LAUNCH_COST = 200
_STATE_PASSING_COST = 20  # Adding one earlier segment's state to a block's initial state.

# The keywords of SGLang's function of this name that would change the result, and their neutral values.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(["out", "state_dtype", "track_seq_idx", "track_end_locs"]),
    **dict.fromkeys(["return_intermediate_states", "return_track_states"], False),
}
_HARMLESS = ("chunk_indices", "chunk_offsets")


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
    **keywords: object,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """The scan, with mamba-ssm's arguments. `chunk_size` changes nothing: the schedule picks the chunk.

    Returns `y`, followed by the final states (f32) and the state at the end of each sequence of
    `cu_seqlens` (in `C`'s dtype) if they are asked for. With the latter it has no gradients.
    """
    if keywords:
        check_keywords(mamba_chunk_scan_combined, keywords, _UNSUPPORTED, _HARMLESS)
    if x.ndim != 4 or B.ndim != 4:
        shapes = f"{list(x.shape)} and {list(B.shape)}"
        raise tc.ArgumentError(f"x must be [batch, length, heads, P] and B [batch, length, groups, N], not {shapes}")
    batch, length, heads, _ = x.shape
    if not return_varlen_states:
        cu_seqlens = None
    elif cu_seqlens is None or cu_seqlens.numel() == 0:
        raise tc.ArgumentError("return_varlen_states needs cu_seqlens, with at least one entry")
    per_head, per_channel = (D, None) if D is None or D.ndim == 1 else (None, D)
    choose_span = _traced_segment_length if torch.compiler.is_compiling() else segment_length
    span = choose_span(batch * heads, length, x.device)
    kernel = scan if return_varlen_states else differentiable_scan

    def run(x: torch.Tensor, skip: torch.Tensor | None, z: torch.Tensor | None, states: torch.Tensor | None) -> Any:
        return kernel(
            x, dt, A, B, C, span, per_head, skip, z, dt_bias, states, seq_idx, cu_seqlens,
            bool(return_final_states), bool(dt_softplus), *dt_limit,
        )  # fmt: skip

    if x.shape[3] * B.shape[3] * x.element_size() <= _STATE_BYTES:
        return run(x, per_channel, z, initial_states)
    # A head's channels are independent, so a state that is too large for the chip is scanned in halves.
    parts = (_halves(x, -1), _halves(per_channel, -1), _halves(z, -1), _halves(initial_states, -2))
    first, second = (run(*half) for half in zip(*parts))
    if not isinstance(first, tuple):
        return torch.cat([first, second], -1)
    y = torch.cat([first[0], second[0]], -1)
    states = [torch.cat(pair, -2) for pair in zip(first[1:], second[1:])]
    return y, *states


def _halves(tensor: torch.Tensor | None, dim: int) -> Any:
    return (None, None) if tensor is None else tensor.tensor_split(2, dim)


@lru_cache(maxsize=4096)
def segment_length(scans: int, length: int, device: torch.device) -> int:
    """How many tokens one block scans. Cutting fills an idle GPU, at the price of reading x and B twice."""
    wave = _blocks_per_wave(device)

    def waves(blocks: int) -> float:
        full_waves, rest = divmod(blocks, wave)
        if not rest:
            return full_waves
        return full_waves + (_LONE_BLOCK_COST if rest <= wave // _BLOCKS_PER_SM else 1)

    def cost(span: int) -> float:
        segments = math.ceil(length / span)
        first_grid = waves(scans * (segments - 1)) * span * _STATES_ONLY_COST
        second_grid = waves(scans * segments) * (span + _STATE_PASSING_COST * (segments - 1))
        return second_grid + first_grid + _LAUNCH_COST * (segments > 1)

    chunks = max(math.ceil(length / _LARGEST_CHUNK), 1)
    spans = (math.ceil(chunks / segments) * _LARGEST_CHUNK for segments in range(1, min(chunks, wave) + 1))
    return min(spans, key=cost)


def _traced_segment_length(scans: int, length: int, device: torch.device) -> int:
    """A search would tie torch.compile's graph to these sizes, so this only fills one wave."""
    chunks = torch.sym_max((length + _LARGEST_CHUNK - 1) // _LARGEST_CHUNK, 1)
    segments_in_a_wave = _blocks_per_wave(device) // torch.sym_max(scans, 1)
    segments = torch.sym_max(torch.sym_min(segments_in_a_wave, chunks // 4), 1)
    return (chunks + segments - 1) // segments * _LARGEST_CHUNK


def _blocks_per_wave(device: torch.device) -> int:
    sms = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    return _BLOCKS_PER_SM * sms
