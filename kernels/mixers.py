"""Whole Mamba-2 and delta-rule layers: all that lies between a layer's input and output projections."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tilec as tc
from tilec.kernels.delta_rule import gdn_on_chip, gdn_prefill, kda_on_chip, kda_prefill
from tilec.kernels.mixer_gradients import causal_conv, gated_norm
from tilec.kernels.scan import fits_on_chip, halves
from tilec.kernels.scan_gradients import packed_scan
from tilec.kernels.segments import delta_span, multiprocessors, scan_span, solves_on_chip, suits_one_launch

_steps = tc.load(Path(__file__).with_name("mixer_decode.tile"))
_real_tokens = tc.load(Path(__file__).with_name("segments.tile")).real_tokens

_GATES = {"silu": tc.silu, "swish": tc.silu, "sigmoid": tc.sigmoid}
_WIDEST_CHANNEL_TILE = 1024
_PIECE = 8192  # elements of state in a tile of a decode step
_LONGEST_BLOCK = 32768  # elements of state that one block takes, which fill half of a multiprocessor's registers
_MANY_BLOCKS = 48  # that draw much of the memory's bandwidth
_LARGEST_CLUSTER = 65536  # elements of state
_LARGE_STEP = 2**25  # elements of state, whose traffic dwarfs a second launch. Smaller steps gain from smaller tiles.


class _Sequences(NamedTuple):
    """The arguments that say where the sequences lie, and where their states are."""

    conv_states: torch.Tensor | None
    states: torch.Tensor | None
    slots: torch.Tensor | None
    cu_seqlens: torch.Tensor | None
    has_initial_state: torch.Tensor | None


def mamba2_mixer(
    xBC: torch.Tensor,
    dt: torch.Tensor,
    z: torch.Tensor,
    *,
    conv_weight: torch.Tensor,
    conv_bias: torch.Tensor | None = None,
    A: torch.Tensor,
    D: torch.Tensor,
    dt_bias: torch.Tensor,
    norm_weight: torch.Tensor | None,
    groups: int,
    eps: float = 1e-5,
    conv_states: torch.Tensor | None = None,
    states: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    has_initial_state: torch.Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    norm_before_gate: bool = False,
    norm_groups: int | None = None,
    token_mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """A Mamba-2 layer's convolution, scan and gated norm, for inputs `[tokens, channels]`. Returns `[tokens, H * P]`.

    With `cu_seqlens` it is a packed prefill, and without it a decode step of one token a sequence. The pools
    `conv_states` `[slots, channels, W - 1]` and `states` `[slots, H, P, N]` are updated in place at `slots`.
    """
    _check_ranks(xBC=(xBC, 2), dt=(dt, 2), z=(z, 2), conv_weight=(conv_weight, 2))
    (tokens, channels), heads, inner, taps = xBC.shape, dt.shape[1], z.shape[1], conv_weight.shape[1]
    width = _share(inner, "z's channels", heads, "dt's heads")
    heads_per_group = _share(heads, "dt's heads", groups, "groups")
    state_size = _share(channels - inner, "xBC's channels beyond z's", 2 * groups, "B and C of each group")
    norm_groups = groups if norm_groups is None or norm_weight is None else norm_groups
    norm_width = _share(inner, "z's channels", norm_groups, "norm_groups")
    sequences = _checked(_Sequences(conv_states, states, slots, cu_seqlens, has_initial_state), xBC, conv_weight)
    if sequences.cu_seqlens is None:
        fuses, piece = _decode_form(tokens * groups, inner // groups * state_size, xBC.device, norm_groups == groups)
        joins_heads = piece > _PIECE and width & (width - 1) == 0  # Other widths are slow to reshape.
        rows = _rows_at_once(piece // state_size, width, heads_per_group if joins_heads else 1)
        return _steps.mamba2_step(
            xBC, dt, z, conv_weight, A, D, dt_bias, conv_states, states, (heads_per_group, width, state_size, taps),
            norm_width, rows, fuses, conv_bias, norm_weight, slots, has_initial_state, token_mask,
            bool(norm_before_gate), eps, *dt_limit,
        )  # fmt: skip

    _check_floats(
        xBC, dt=(dt, tokens, heads), z=(z, tokens, inner), A=(A, heads), D=(D, heads), dt_bias=(dt_bias, heads),
        norm_weight=(norm_weight, inner), states=(states, _pool_size(sequences), heads, width, state_size),
    )  # fmt: skip
    dt_min, dt_max, eps = float(dt_limit[0]), float(dt_limit[1]), float(eps)
    mixed = _convolve(xBC, conv_weight, conv_bias, sequences, token_mask)[None]
    x, B, C = mixed.split([inner, groups * state_size, groups * state_size], dim=2)
    x, B, C = x.unflatten(2, (heads, width)), B.unflatten(2, (groups, -1)), C.unflatten(2, (groups, -1))
    span = scan_span(tokens, heads, xBC.device)

    def scan(x: torch.Tensor, states: torch.Tensor | None) -> Any:
        bounds = sequences.cu_seqlens
        return packed_scan(
            x, dt[None], A, B, C, D, dt_bias, bounds, span, states, slots, has_initial_state, dt_min, dt_max
        )

    if fits_on_chip(x, B):
        y = scan(x, states)
    else:
        y = torch.cat([scan(*half) for half in zip(halves(x, -1), halves(states, -2))], dim=-1)
    by_group = (norm_groups, norm_width)
    is_real = _real_tokens(sequences.cu_seqlens, tokens, slots)
    y, z = y.view(tokens, *by_group), z.unflatten(1, by_group)
    weight = None if norm_weight is None else norm_weight.unflatten(0, by_group)
    return gated_norm(y, z, is_real, weight, tc.silu, bool(norm_before_gate), eps).flatten(1)


def delta_mixer(
    qkv: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    z: torch.Tensor,
    *,
    conv_weight: torch.Tensor,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    norm_weight: torch.Tensor,
    key_heads: int,
    eps: float = 1e-6,
    conv_states: torch.Tensor | None = None,
    states: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    has_initial_state: torch.Tensor | None = None,
    conv_bias: torch.Tensor | None = None,
    gate: str = "silu",
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    max_seqlen: int | None = None,
) -> torch.Tensor:
    """A gated delta-rule layer's convolution, recurrence and gated norm. Returns `[tokens, HV * V]`.

    `a` is `[tokens, HV]`, or `[tokens, HV, K]` for KDA. The sequences and pools are as for `mamba2_mixer`, with
    `states` `[slots, HV, V, K]`. `max_seqlen`, the length of the longest sequence, only helps to choose a kernel.
    """
    _check_ranks(qkv=(qkv, 2), b=(b, 2), z=(z, 2), conv_weight=(conv_weight, 2))
    (tokens, channels), heads, inner, taps = qkv.shape, b.shape[1], z.shape[1], conv_weight.shape[1]
    width = _share(inner, "z's channels", heads, "b's heads")
    heads_per_key = _share(heads, "b's heads", key_heads, "key_heads")
    key_width = _share(channels - inner, "qkv's channels beyond z's", 2 * key_heads, "q and k of each key head")
    if gate not in _GATES:
        raise tc.ArgumentError(f"gate must be one of {', '.join(map(repr, _GATES))}, not {gate!r}")
    is_kda, most_beta = a.ndim == 3, 2 if allow_neg_eigval else 1
    if lower_bound is not None and not (is_kda and lower_bound < 0):
        raise tc.ArgumentError("lower_bound must be negative, and is for KDA, whose `a` is [tokens, HV, K]")
    gate_shape = (heads, key_width) if is_kda else (heads,)
    if not isinstance(max_seqlen, int | torch.SymInt | None):
        raise tc.ArgumentError(f"max_seqlen must be an int or None, not {type(max_seqlen).__name__}")
    if is_kda and dt_bias.shape == (heads * key_width,):
        dt_bias = dt_bias.unflatten(0, gate_shape)
    sequences = _checked(_Sequences(conv_states, states, slots, cu_seqlens, has_initial_state), qkv, conv_weight)
    if sequences.cu_seqlens is None:
        fuses, piece = _decode_form(tokens * key_heads, heads_per_key * width * key_width, qkv.device)
        rows = _rows_at_once(piece // key_width, width)
        gates = (None, None, a, dt_bias) if is_kda else (a, dt_bias, None, None)
        return _steps.delta_step(
            qkv, b, z, conv_weight, A_log, norm_weight, conv_states, states, (heads_per_key, width, key_width, taps),
            rows, fuses, *gates, conv_bias, slots, has_initial_state, _GATES[gate], most_beta, lower_bound, eps,
        )  # fmt: skip

    _check_floats(
        qkv, a=(a, tokens, *gate_shape), b=(b, tokens, heads), z=(z, tokens, inner), A_log=(A_log, heads),
        dt_bias=(dt_bias, *gate_shape), norm_weight=(norm_weight, width),
        states=(states, _pool_size(sequences), heads, width, key_width),
    )  # fmt: skip
    eps = float(eps)
    mixed = _convolve(qkv, conv_weight, conv_bias, sequences, None)[None]
    q, k, v = mixed.split([key_heads * key_width, key_heads * key_width, inner], dim=2)
    q, k = (each.unflatten(2, (key_heads, key_width)) for each in (q, k))
    v = v.unflatten(2, (heads, width))
    arguments = (
        q, k, v, a[None], b[None], key_width**-0.5, None, sequences.cu_seqlens, A_log, dt_bias, most_beta, True, False,
        False,
    )  # fmt: skip
    parameters, pool = (a, b, A_log, dt_bias), (states, slots, has_initial_state)
    last = (*pool, lower_bound) if is_kda else pool
    if solves_on_chip(k, v, len(sequences.cu_seqlens) - 1, max_seqlen, *parameters, is_kda=is_kda):
        o = (kda_on_chip if is_kda else gdn_on_chip)(*arguments, *last)
    else:
        o = (kda_prefill if is_kda else gdn_prefill)(*arguments, delta_span(v, *parameters), *last)
    is_real, z = _real_tokens(sequences.cu_seqlens, tokens, slots), z.unflatten(1, (heads, width))
    return gated_norm(o[0], z, is_real, norm_weight.expand(heads, width), _GATES[gate], True, eps).flatten(1)


def _convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    sequences: _Sequences,
    token_mask: torch.Tensor | None,
) -> torch.Tensor:
    _check_floats(x, conv_weight=(weight, x.shape[1], weight.shape[1]), conv_bias=(bias, x.shape[1]))
    multiple = math.gcd(int(x.shape[1]), _WIDEST_CHANNEL_TILE)
    return causal_conv(
        x, weight, sequences.cu_seqlens, weight.shape[1], multiple, bias, sequences.conv_states, sequences.slots,
        sequences.has_initial_state, token_mask,
    )  # fmt: skip


def _decode_form(blocks: int, elements: int, device: torch.device, can_fuse: bool = True) -> tuple[bool, int]:
    """Whether one launch gives each of these blocks that many elements of state, and the most elements of a tile.

    In a small step the compiler spreads each block over a cluster. Without that, a few long blocks would outlast two
    launches. In a large step short ones keep the memory busier.
    """
    total = blocks * elements
    if can_fuse and elements > _PIECE and _spreads(blocks, elements, device):
        return True, _LARGEST_CLUSTER
    is_middling = blocks >= _MANY_BLOCKS and total < _LARGE_STEP
    if can_fuse and (elements <= _PIECE or (elements <= _LONGEST_BLOCK and is_middling)):
        return True, _PIECE
    return False, _PIECE if total >= _LARGE_STEP else _PIECE // 2


def _spreads(blocks: int, elements: int, device: torch.device) -> bool:
    """Whether the GPU has room for a cluster of four to each block, or of eight if one block could not hold it."""
    needed = blocks * (4 if elements <= _LONGEST_BLOCK else 8)
    return elements <= _LARGEST_CLUSTER and bool(needed <= multiprocessors(device)) and suits_one_launch(device)


def _rows_at_once(most: int, rows: int, heads: int = 1) -> int:
    """At most so many, which divide a head's `rows`, or are those of some of these `heads`."""
    parts = range(max(min(most, heads * rows), 1), 0, -1)
    return next(part for part in parts if rows % part == 0 or part % rows == heads * rows % part == 0)


def _share(total: int, whole: str, parts: int, among: str) -> int:
    if not isinstance(parts, int | torch.SymInt) or parts < 1 or total < 1 or total % parts:
        raise tc.ArgumentError(f"{whole} ({total}) cannot be shared evenly among {among} ({parts})")
    return total // parts


def _pool_size(sequences: _Sequences) -> int:
    return 0 if sequences.conv_states is None else sequences.conv_states.shape[0]


def _checked(sequences: _Sequences, x: torch.Tensor, conv_weight: torch.Tensor) -> _Sequences:
    """Without pools, a decode step is a prefill of sequences of one token."""
    conv_states, states, slots, cu_seqlens, has_initial_state = sequences
    if conv_weight.shape[1] < 1:
        raise tc.ArgumentError("conv_weight must be [channels, W], with at least one tap")
    if cu_seqlens is not None and (cu_seqlens.ndim != 1 or len(cu_seqlens) < 1):
        raise tc.ArgumentError(f"cu_seqlens must be [sequences + 1], not {list(cu_seqlens.shape)}")
    for name, indices in (("slots", slots), ("cu_seqlens", cu_seqlens)):
        if indices is not None and indices.dtype not in (torch.int32, torch.int64):
            raise tc.ArgumentError(f"{name} must be i32 or i64, not {indices.dtype}")
    if (conv_states is None) != (states is None):
        raise tc.ArgumentError("conv_states and states must be given together")
    if conv_states is None:
        if slots is not None or has_initial_state is not None:
            raise tc.ArgumentError("slots and has_initial_state need the pools conv_states and states")
        if cu_seqlens is None:
            cu_seqlens = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device)
        return _Sequences(None, None, None, cu_seqlens, None)
    _check_ranks(conv_states=(conv_states, 3))
    count = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    if slots is None and len(conv_states) < count:
        raise tc.ArgumentError(
            f"without slots the pools need a slot for each of {count} sequences, not {len(conv_states)}"
        )
    return sequences


def _check_ranks(**expected: tuple[torch.Tensor, int]) -> None:
    for name, (tensor, rank) in expected.items():
        if not isinstance(tensor, torch.Tensor) or tensor.ndim != rank:
            found = list(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise tc.ArgumentError(f"{name} must be a tensor with {rank} dimensions, not {found}")


def _check_floats(like: torch.Tensor, **expected: tuple[Any, ...]) -> None:
    """A prefill is several kernels, and the first writes to a pool. So the later ones' arguments are checked ahead."""
    for name, (tensor, *shape) in expected.items():
        if tensor is None:
            continue
        if not isinstance(tensor, torch.Tensor) or list(tensor.shape) != shape:
            found = list(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise tc.ArgumentError(f"{name} must be a tensor of shape {shape}, not {found}")
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16) or tensor.device != like.device:
            given = f"{tensor.dtype} on {tensor.device}"
            raise tc.ArgumentError(f"{name} must be f32, bf16 or f16 on {like.device}, not {given}")
