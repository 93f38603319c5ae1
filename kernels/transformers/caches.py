"""Runs a mixer on a batch `[rows, length, ...]`, from and into transformers' cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Layer(NamedTuple):
    module: Any
    prefill: Callable[..., Tensor]  # a mixer, with the module's parameters
    step: Callable[..., Tensor]
    state_shape: tuple[int, int, int]  # as the mixer has it
    transposed: bool  # whether the cache has a state's last two axes the other way round

    def oriented(self, states: Tensor) -> Tensor:
        return states.mT if self.transposed else states

    @property
    def taps(self) -> int:
        return self.module.conv1d.weight.shape[-1]  # type: ignore[no-any-return]


def mix(layer: Layer, inputs: dict[str, Tensor], cache: Any, mask: Tensor | None, keywords: dict[str, Any]) -> Tensor:
    """The first of the inputs is the convolution's. `keywords` are those that the model gave the layer."""
    x = next(iter(inputs.values()))
    cache = keywords.get("cache_params", cache)
    packed = _packed_bounds(x, mask, keywords)
    stored = None if cache is None else cache.layers[layer.module.layer_idx]
    continues = stored is not None and stored.has_previous_state[0]
    if stored is None:
        mixed = _prefill(layer, inputs, packed)
    elif continues and packed is None and not stored.record_past:
        mixed = _in_place(layer, inputs, stored)
    elif not continues and _needs_gradient(layer, inputs):
        # A call that writes to pools has no gradient, so the cache is filled by a call of its own.
        mixed = _prefill(layer, inputs, packed)
        with torch.no_grad():
            _through_copies(layer, inputs, packed, cache)
    else:
        mixed = _through_copies(layer, inputs, packed, cache)
    return mixed.unflatten(0, x.shape[:2])


def _needs_gradient(layer: Layer, inputs: dict[str, Tensor]) -> bool:
    return torch.is_grad_enabled() and any(
        each.requires_grad for each in (*inputs.values(), *layer.module.parameters())
    )


def _row_bounds(x: Tensor) -> Tensor:
    return torch.arange(0, (len(x) + 1) * x.shape[1], x.shape[1], dtype=torch.int32, device=x.device)


def _packed_bounds(x: Tensor, mask: Tensor | None, keywords: dict[str, Any]) -> Tensor | None:
    """Where the sequences begin, if a row may hold several. Beside a mask, attention's bounds leave out the padding."""
    if x.shape[1] == 1:
        return None
    if keywords.get("cu_seq_lens_q") is not None and mask is None:
        return keywords["cu_seq_lens_q"]  # type: ignore[no-any-return]
    if keywords.get("seq_idx") is None:
        return None
    begins = functional.pad(keywords["seq_idx"].diff(dim=1) != 0, (1, 0), value=True)
    return functional.pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0].int()


def _prefill(layer: Layer, inputs: dict[str, Tensor], packed: Tensor | None, **pools: Tensor) -> Tensor:
    bounds = _row_bounds(next(iter(inputs.values()))) if packed is None else packed
    return layer.prefill(
        **{name: each.flatten(0, 1) for name, each in inputs.items()}, cu_seqlens=bounds, **_aliases(pools)
    )


def _step(layer: Layer, inputs: dict[str, Tensor], token: int, **pools: Tensor) -> Tensor:
    return layer.step(**{name: each[:, token] for name, each in inputs.items()}, **_aliases(pools))


def _aliases(pools: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without `torch.no_grad`, a pool that a kernel has written would require a gradient at the next call."""
    return {name: pool.detach() for name, pool in pools.items()}


def _in_place(layer: Layer, inputs: dict[str, Tensor], stored: Any) -> Tensor:
    """The cache's tensors are the pools. It keeps one more of the convolution's inputs than anything reads."""
    length = next(iter(inputs.values())).shape[1]
    pools = {"conv_states": stored.conv_states[0][..., 1:], "states": layer.oriented(stored.recurrent_states[0])}
    mixed = _step(layer, inputs, 0, **pools) if length == 1 else _prefill(layer, inputs, None, **pools)
    if hasattr(stored, "cumulative_length_linear"):  # which later releases have
        stored.cumulative_length_linear.add_(length)
    return mixed


def _through_copies(layer: Layer, inputs: dict[str, Tensor], packed: Tensor | None, cache: Any) -> Tensor:
    """Uses pools of its own, and then gives the cache what it keeps.

    That is each row's last state. For assisted generation it is also the states after the last few tokens, which are
    taken a step at a time.
    """
    x, index, history = next(iter(inputs.values())), layer.module.layer_idx, layer.taps - 1
    (rows, length, channels), stored = x.shape, cache.layers[index]
    sequences = rows if packed is None else len(packed) - 1
    conv_states = x.new_zeros(sequences, channels, history)
    states = x.new_zeros(sequences, *layer.state_shape, dtype=torch.float32)
    pools = {"conv_states": conv_states, "states": states}
    first: Any = slice(None)  # of each row's sequences
    last: Any = slice(None)
    if packed is not None:
        found = torch.searchsorted(packed, _row_bounds(x).to(packed.dtype))
        first, last = found[:-1], found[1:] - 1
    if stored.has_previous_state[0]:
        window = stored.conv_states[0]
        conv_states[first] = functional.pad(window, (history - window.shape[-1], 0)).to(x.dtype)
        states[first] = layer.oriented(stored.recurrent_states[0]).float()

    steps = min(getattr(stored, "recurrent_states_to_keep", 0), length) if stored.record_past and packed is None else 0
    if length == 1 and stored.has_previous_state[0]:
        steps = 1
    outputs, kept = [], []
    if steps < length:
        head = {name: each[:, : length - steps] for name, each in inputs.items()}
        outputs.append(_prefill(layer, head, packed, **pools).unflatten(0, (rows, -1)))
    for token in range(length - steps, length):
        if token:
            kept.append(layer.oriented(states).clone())
        outputs.append(_step(layer, inputs, token, **pools)[:, None])

    cache.update_conv_state(x.detach().mT, index, conv_kernel_size=layer.taps)
    if packed is not None and not stored.record_past:  # The last sequence may be shorter than the window.
        stored.conv_states[0][..., 1:] = conv_states[last]
    final = layer.oriented(states[last])
    cache.update_recurrent_state([*kept, final] if kept else final, index)
    return (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]).flatten(0, 1)
