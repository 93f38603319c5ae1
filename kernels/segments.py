"""How long the segments of segments.tile are. The host knows only the number of tokens, not how sequences share them.

So a segment gets an even share of all the work, and only a sequence of two shares or more is cut.
"""

from __future__ import annotations

import torch

_SCAN_BLOCKS_PER_SM = 2
_LEAST_SCAN_SPAN = 512  # Shorter segments gain less than the launch that finds their states costs.

_DELTA_COLUMNS = 64  # of the state, in one block
_LEAST_DELTA_SEGMENTS = 3  # A cut sequence is walked twice, so two segments gain nothing.
_LEAST_DELTA_TOKENS = 2048
_LEAST_DELTA_SPAN = 256


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def scan_span(tokens: int, heads: int, device: torch.device) -> int:
    segments = max(_SCAN_BLOCKS_PER_SM * multiprocessors(device) // max(heads, 1), 1)
    return torch.sym_max(tokens // segments, _LEAST_SCAN_SPAN)


def _trains(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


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
