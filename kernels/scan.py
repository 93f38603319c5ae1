"""Mamba-2's chunk scan, and its step for one token."""

from __future__ import annotations

import math
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

import tilec as tc
from tilec.kernels.keywords import check_keywords
from tilec.kernels.scan_gradients import differentiable_scan, scan
from tilec.kernels.segments import multiprocessors

_update = tc.load(Path(__file__).with_name("mamba2_update.tile")).mamba2_update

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
# The same for SGLang's and vLLM's selective_state_update.
_UNSUPPORTED_IN_UPDATE: dict[str, object] = {
    **dict.fromkeys(["out", "intermediate_states_buffer", "intermediate_state_indices", "retrieve_parent_token"]),
    **dict.fromkeys(["dst_state_batch_indices", "num_accepted_tokens", "cu_seqlens", "null_block_id"]),
    **dict.fromkeys(["disable_state_update", "enable_stochastic_rounding"], False),
    "pad_slot_id": -1,
}
_HARMLESS_IN_UPDATE = ("cache_steps", "cache_philox_rounds")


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
    `cu_seqlens` (in `C`'s dtype) if they are asked for.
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

    if fits_on_chip(x, B):
        return run(x, per_channel, z, initial_states)
    parts = (halves(x, -1), halves(per_channel, -1), halves(z, -1), halves(initial_states, -2))
    first, second = (run(*half) for half in zip(*parts))
    if not isinstance(first, tuple):
        return torch.cat([first, second], -1)
    y = torch.cat([first[0], second[0]], -1)
    states = [torch.cat(pair, -2) for pair in zip(first[1:], second[1:])]
    return y, *states


def selective_state_update(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: torch.Tensor | None = None,
    **keywords: object,
) -> torch.Tensor:
    """Advances `state` `[slots, H, P, N]` in place by one token, with mamba-ssm's arguments. Returns `y`.

    The axis of heads, and that of B's and C's groups, may be left out. A negative index is padding.
    """
    if keywords:
        check_keywords(selective_state_update, keywords, _UNSUPPORTED_IN_UPDATE, _HARMLESS_IN_UPDATE)
    has_heads = state.ndim > 3
    state = state if has_heads else state[:, None]
    x, dt, B, C, z = (_with_axis(each, 3, 1) for each in (x, dt, B, C, z))
    A, D, dt_bias = _with_axis(A, 3, 0), _with_axis(D, 2, 0), _with_axis(dt_bias, 2, 0)
    tied = A.stride()[1:] == (0, 0) and dt.stride(-1) == 0 and (dt_bias is None or dt_bias.stride(-1) == 0)
    y = _update(state, x, dt, A, B, C, D, z, dt_bias, state_batch_indices, bool(dt_softplus), tied)
    return y if has_heads else y[:, 0]


def _with_axis(tensor: torch.Tensor | None, rank: int, dim: int) -> Any:
    return tensor.unsqueeze(dim) if tensor is not None and tensor.ndim == rank - 1 else tensor


def fits_on_chip(x: torch.Tensor, B: torch.Tensor) -> bool:
    """A head's channels are independent, so a state that does not fit is scanned in halves."""
    return x.shape[3] * B.shape[3] * x.element_size() <= _STATE_BYTES


def halves(tensor: torch.Tensor | None, dim: int) -> Any:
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
    return _BLOCKS_PER_SM * multiprocessors(device)
