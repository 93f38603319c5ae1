"""How a prefill is divided among blocks: the length of the segments of segments.tile, and where chunks are solved.

The host knows only the number of tokens, not how packed sequences share them. So a segment gets an even share of all
the work, and only a sequence of two shares or more is cut.
"""

from __future__ import annotations

import torch

from tilec.runtime.devices import automatic_backend, target_of
from tilec.runtime.precompiled import either
from tilec.runtime.selection import chosen_schedule, named_backend

_SCAN_BLOCKS_PER_SM = 2
_LEAST_SCAN_SPAN = 512  # Shorter segments gain less than the launch that finds their states costs.

_DELTA_COLUMNS = 64  # of the state, in one block
_LEAST_DELTA_SEGMENTS = 3  # A cut sequence is walked twice, so two segments gain nothing.
_LEAST_DELTA_TOKENS = 2048
_LEAST_DELTA_SPAN = 256
_ON_CHIP_WIDTH = 128  # of keys and values
_ON_CHIP_PERCENT = 80  # of its waves that a batch must fill, since a launch of their own spreads the solves evenly
_LEAST_KDA_WAVES = 8  # A head of strong decay takes nearly twice as long, and fewer would not even that out.


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def scan_span(tokens: int, heads: int, device: torch.device) -> int:
    segments = max(_SCAN_BLOCKS_PER_SM * multiprocessors(device) // max(heads, 1), 1)
    return torch.sym_max(tokens // segments, _LEAST_SCAN_SPAN)


def _trains(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def solves_on_chip(
    k: torch.Tensor,
    v: torch.Tensor,
    sequences: int,
    longest: int | None,
    *others: torch.Tensor | None,
    is_kda: bool = False,
) -> bool:
    """Whether one launch beats two. Each wave of its blocks takes as long as the `longest` sequence, if known."""
    if longest is None or not (v.is_cuda and k.ndim == v.ndim == 4 and v.dtype == torch.bfloat16):
        return False
    if not k.shape[3] == v.shape[3] == _ON_CHIP_WIDTH or _trains(k, v, *others):
        return False
    (batch, tokens, heads, _), at_once = v.shape, multiprocessors(v.device)
    if 100 * sequences * heads <= _ON_CHIP_PERCENT * at_once * (_LEAST_KDA_WAVES if is_kda else 1):
        return False
    places = (sequences * heads + at_once - 1) // at_once * at_once
    fills = 100 * batch * tokens * heads > _ON_CHIP_PERCENT * places * longest
    return suits_one_launch(v.device) and (bool(fills) if torch.compiler.is_dynamo_compiling() else either(fills))


def suits_one_launch(device: torch.device) -> bool:
    """One launch has been timed only through CuTe DSL on Hopper. A pinned schedule may name the grids of the two."""
    if torch.compiler.is_dynamo_compiling():
        from tilec.runtime.dynamo import asked_once

        return asked_once(_runs_unpinned_on_hopper, device)
    return _runs_unpinned_on_hopper(device)


def _runs_unpinned_on_hopper(device: torch.device) -> bool:
    if device.type != "cuda" or chosen_schedule.get() is not None:
        return False
    return (named_backend() or automatic_backend(device)) == "cutedsl" and target_of(device).arch == "sm_90a"


def delta_span(v: torch.Tensor, *others: torch.Tensor | None) -> int | None:
    """For values `[batch, tokens, HV, V]`. None if whole sequences fill enough of the GPU.

    Also None if a gradient is wanted, as the backward would keep and differentiate the states of both walks.
    """
    if v.ndim != 4 or _trains(v, *others):
        return None
    batch, tokens, heads, width = v.shape
    blocks = batch * heads * ((width + _DELTA_COLUMNS - 1) // _DELTA_COLUMNS)
    segments = multiprocessors(v.device) // torch.sym_max(blocks, 1)
    if segments < _LEAST_DELTA_SEGMENTS or tokens < _LEAST_DELTA_TOKENS:
        return None
    return torch.sym_max(tokens // segments, _LEAST_DELTA_SPAN)
