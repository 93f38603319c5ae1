"""Mamba-2's scan, beside mamba-ssm's and vLLM's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from tilec import kernels
from tilec.harness.bench import Case, Inputs, Peer, Setup

_CHUNK = 256  # the models' own setting
_PARTS = 3


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    heads: int
    groups: int = 1
    width: int = 64
    state: int = 128
    option: str = ""  # "z", "packed", "states" or "token-major"


MODELS = (Shape(4, 16384, 8), Shape(8, 4096, 80), Shape(1, 8192, 80), Shape(2, 4096, 128, groups=8))


def models() -> list[Case]:
    return [case(shape, Peer("vLLM", _vllm, _PARTS)) for shape in MODELS]


def options() -> list[Case]:
    usual = Shape(8, 4096, 80)
    shapes = [replace(usual, state=size) for size in (64, 256)]
    shapes += [replace(usual, option=option) for option in ("z", "states", "token-major")]
    return [case(shape) for shape in (*shapes, Shape(1, 32768, 80, option="packed"))]


def lengths() -> list[Case]:
    return [case(Shape(1, length, 24)) for length in (4096, 16384, 65536, 262144)]


def training() -> list[Case]:
    return [training_case(shape) for shape in MODELS]


def training_case(shape: Shape) -> Case:
    """The forward and backward passes. The backward one reads x and dy, writes dx, and has twice the products."""
    forward = case(shape)
    return Case(
        forward.name,
        partial(_training_inputs, shape),
        partial(_differentiated, _ours),
        (Peer("mamba-ssm", partial(_differentiated, _mamba_ssm), 4 * _PARTS),),
        _expected_gradients,
        moved=forward.moved * 5 // 2,
        operations=forward.operations * 3,
    )


def case(shape: Shape, *peers: Peer) -> Case:
    b, length, h, g, p, n = shape.batch, shape.length, shape.heads, shape.groups, shape.width, shape.state
    per_token = h * p * (3 if shape.option == "z" else 2) + 2 * g * n + h
    return Case(
        f"b={b} L={length} H={h} G={g} N={n} {shape.option}".strip(),
        partial(_inputs, shape),
        _ours,
        (Peer("mamba-ssm", _mamba_ssm, _PARTS), *peers),
        _expected,
        moved=2 * b * length * per_token + (8 * b * h * p * n if shape.option == "states" else 0),
        operations=4 * b * length * h * p * n,
    )


def _inputs(shape: Shape, device: torch.device) -> Inputs:
    """As a model passes them: x, B and C are views of one projection, and z and dt of another."""
    b, length, h, g, p, n = shape.batch, shape.length, shape.heads, shape.groups, shape.width, shape.state
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    x, B, C = normal(b, length, h * p + 2 * g * n).split([h * p, g * n, g * n], dim=-1)
    z, dt = normal(b, length, h * p + h).split([h * p, h], dim=-1)
    if shape.option == "token-major":
        x = normal(b, h * p, length).mT
    inputs: Inputs = {
        "x": x.unflatten(-1, (h, p)),
        "dt": dt,
        "A": torch.empty(h, device=device).uniform_(-16, -1),
        "B": B.unflatten(-1, (g, n)),
        "C": C.unflatten(-1, (g, n)),
        "chunk_size": _CHUNK,
        "D": torch.randn(h, device=device),
        "dt_bias": torch.empty(h, device=device).uniform_(-7, -2),
        "dt_softplus": True,
    }
    if shape.option == "z":
        inputs["z"] = z.unflatten(-1, (h, p))
    if shape.option == "packed":
        starts = torch.rand(b, length, device=device) < 1 / 1000
        inputs["seq_idx"] = (starts.cumsum(1) - starts[:, :1].long()).int()
    if shape.option == "states":
        inputs |= {"initial_states": torch.randn(b, h, p, n, device=device), "return_final_states": True}
    return inputs


def _expected(inputs: Inputs) -> Any:
    """The recurrence in f32, a chunk at a time, since a token at a time would take minutes here."""
    x, B = inputs["x"], inputs["B"]
    batch, length, heads, width = x.shape
    steps = functional.softplus(inputs["dt"].float() + inputs["dt_bias"])
    sequence = inputs.get("seq_idx", x.new_zeros(batch, length, dtype=torch.int32))[:, None]
    state = inputs.get("initial_states", x.new_zeros(batch, heads, width, B.shape[3], dtype=torch.float32))
    y = x.new_empty(x.shape, dtype=torch.float32)
    for start in range(0, length, _CHUNK):
        t = slice(start, start + _CHUNK)
        xs, delta, ids = x[:, t].float().transpose(1, 2), steps[:, t].mT, sequence[..., t]
        bs, cs = (u[:, t].float().transpose(1, 2).repeat_interleave(heads // B.shape[2], 1) for u in (B, inputs["C"]))
        dA_cumsum = (delta * inputs["A"][:, None]).cumsum(-1)
        causal = (ids[..., None] == ids[..., None, :]).tril()
        difference = dA_cumsum[..., None] - dA_cumsum[..., None, :]
        decay = torch.where(causal, difference, -torch.inf).exp() * delta[..., None, :]
        continues = ids == sequence[..., max(start - 1, 0), None]
        state_decay = (dA_cumsum.exp() * continues)[..., None]
        out = (cs @ bs.mT * decay) @ xs + state_decay * (cs @ state.mT) + inputs["D"][:, None, None] * xs
        y[:, t] = out.transpose(1, 2)
        state = state * state_decay[..., -1:, :] + (xs.mT * decay[..., -1:, :]) @ bs
    if "z" in inputs:
        y *= functional.silu(inputs["z"].float())
    return (y, state) if "initial_states" in inputs else y


def _training_inputs(shape: Shape, device: torch.device) -> Inputs:
    inputs = _inputs(shape, device)
    return inputs | {"dy": torch.randn(inputs["x"].shape, dtype=torch.bfloat16, device=device)}


def _differentiated(setup: Setup, inputs: Inputs) -> Callable[[], Any]:
    leaves = {name: inputs[name].detach().requires_grad_() for name in ("x", "dt", "A", "B", "C", "D", "dt_bias")}
    forward = setup({name: each for name, each in inputs.items() if name != "dy"} | leaves)

    def call() -> tuple[torch.Tensor, ...]:
        # On this thread, so that the harness's choice of schedule reaches the backward pass.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            y = forward()
            return y.detach(), *torch.autograd.grad(y, list(leaves.values()), inputs["dy"].to(y.dtype))

    return call


def _expected_gradients(inputs: Inputs) -> Any:
    widened = {name: each.float() if torch.is_tensor(each) else each for name, each in inputs.items()}
    return _differentiated(lambda leaves: partial(_expected, leaves), widened)()


def _ours(inputs: Inputs) -> Callable[[], Any]:
    return partial(kernels.mamba_chunk_scan_combined, **inputs)


def _mamba_ssm(inputs: Inputs) -> Callable[[], Any]:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    return partial(mamba_chunk_scan_combined, **inputs)


def _vllm(inputs: Inputs) -> Callable[[], Any]:
    """It takes the batch as packed sequences, and tables of their chunks, which are made outside the timing."""
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen

    x = inputs["x"]
    batch, length = x.shape[:2]
    chunks = length // _CHUNK
    counting = partial(torch.arange, dtype=torch.int32, device=x.device)
    out = x.new_empty(batch * length, *x.shape[2:])
    arguments = inputs | {name: inputs[name].flatten(0, 1) for name in ("x", "dt", "B", "C")}
    arguments |= {
        "cu_seqlens": counting(batch + 1) * length,
        "cu_chunk_seqlens": counting(batch * chunks + 1) * _CHUNK,
        "last_chunk_indices": counting(1, batch + 1) * chunks - 1,
        "seq_idx": counting(batch * chunks) // chunks,
    }

    def call() -> torch.Tensor:
        mamba_chunk_scan_combined_varlen(**arguments, out=out)
        return out

    return call
