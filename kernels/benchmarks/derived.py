"""Forward and backward passes together, with the backward derived."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from tilec import kernels
from tilec.harness.bench import Case, Inputs, Peer, Setup
from tilec.harness.example_cases import example_inputs, example_setup
from tilec.kernels.benchmarks import attention, prefill, scan
from tilec.kernels.benchmarks.sources import EXAMPLES, HERE
from tilec.kernels.scan_gradients import scan as plain_scan

_LIBRARY = HERE.parent
_SCAN_LEAVES = ("x", "dt", "A", "B", "C", "D", "dt_bias")


def cases() -> list[Case]:
    compiled, by_hand = partial(Peer, "torch.compile"), partial(Peer, "tilec, by hand")
    own = HERE / "derived.tile"
    return [
        _example(EXAMPLES / "rms_norm.tile", "rms_norm", {}, _rms_norm, compiled(partial(_compiled, _rms_norm))),
        _example(own, "log_softmax", {}, _log_softmax, compiled(partial(_compiled, _log_softmax))),
        _example(own, "mlp", {}, _mlp, compiled(partial(_compiled, _mlp))),
        _example(_LIBRARY / "matmul.tile", "matmul", {}, _matmul, by_hand(partial(_plainly, kernels.matmul))),
        _example(_LIBRARY / "dual_gemm.tile", "dual_gemm", {"M": 2048}, _gated, compiled(partial(_compiled, _gated))),
        _attention(),
        *map(_scan, scan.MODELS[1:3]),
        _delta_rule(1, 8192),
        _delta_rule(8, 2048),
    ]


def trained(forward: Case, leaves: tuple[str, ...] | None = None, name: str = "") -> Case:
    """The case with a backward pass after each call. The gradients are of `leaves`, or of every tensor."""
    differentiated = partial(_differentiated, leaves)
    return replace(
        forward,
        name=f"{name} {forward.name}".strip(),
        ours=partial(differentiated, forward.ours),
        peers=tuple(replace(each, setup=partial(differentiated, each.setup)) for each in forward.peers),
        expected=partial(_in_f32, partial(differentiated, partial(_deferred, forward.expected))),
        moved=forward.moved * 5 // 2,
        operations=forward.operations * 3,
    )


def _differentiated(names: tuple[str, ...] | None, setup: Setup, inputs: Inputs) -> Callable[[], Any]:
    chosen = names or [name for name, each in inputs.items() if torch.is_tensor(each)]
    leaves = {name: inputs[name].detach().requires_grad_() for name in chosen}
    forward = setup(inputs | leaves)
    incoming: list[torch.Tensor] = []

    def call() -> tuple[torch.Tensor, ...]:
        # On this thread, so that the harness's choice of backend reaches the backward pass.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            result = forward()
            result = result[0] if isinstance(result, tuple) else result
            if not incoming:  # the first call is never timed
                incoming.append(_gradient_of(result.shape, result.device).to(result.dtype))
            return result.detach(), *torch.autograd.grad(result, list(leaves.values()), incoming)

    return call


def _gradient_of(shape: torch.Size, device: torch.device) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(1), device=device).bfloat16()


def _deferred(function: Callable[[Inputs], Any], inputs: Inputs) -> Callable[[], Any]:
    return partial(function, inputs)


def _in_f32(setup: Setup, inputs: Inputs) -> Any:
    floats = {name: each for name, each in inputs.items() if torch.is_tensor(each) and each.is_floating_point()}
    return setup(inputs | {name: each.float() for name, each in floats.items()})()


def _example(path: Path, kernel: str, sizes: Mapping[str, int], plain: Callable[..., Any], peer: Peer) -> Case:
    make, ours = partial(example_inputs, path, kernel, 0, sizes), partial(example_setup, path, kernel, [])
    return trained(Case(kernel, make, ours, (peer,), partial(_by_name, plain)))


def _by_name(function: Callable[..., Any], inputs: Inputs) -> Any:
    return function(**inputs)


def _plainly(function: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
    return partial(function, *inputs.values())


def _compiled(function: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
    return partial(torch.compile(function, dynamic=False), **inputs)


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def _log_softmax(x: torch.Tensor) -> torch.Tensor:
    return x.log_softmax(1)


def _mlp(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return functional.gelu(x @ up.T, approximate="tanh") @ down.T


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def _gated(x: torch.Tensor, weight: torch.Tensor, activation: object) -> torch.Tensor:
    gate, up = (x @ weight.T).chunk(2, dim=1)
    return functional.silu(gate) * up


def _attention() -> Case:
    forward = attention.case(2, 16, 4096, 128)
    return trained(replace(forward, peers=tuple(p for p in forward.peers if "SDPA" in p.name)), name="attention")


def _scan(shape: scan.Shape) -> Case:
    forward = scan.case(shape)
    peers = (replace(forward.peers[0], compile_parts=12), Peer("tilec, by hand", forward.ours))
    return trained(replace(forward, ours=_derived_scan, peers=peers), _SCAN_LEAVES, "mamba2")


def _derived_scan(inputs: Inputs) -> Callable[[], Any]:
    """Each sequence is one segment."""
    tensors = {name: inputs[name] for name in _SCAN_LEAVES}
    return partial(plain_scan, **tensors, span=-(-inputs["x"].shape[1] // 128) * 128, softplus=True)


def _delta_rule(sequences: int, length: int) -> Case:
    """cuDNN's gradients of q and k are not comparable, as it takes them normalised, so those go unchecked."""
    forward = prefill.case(sequences, length)
    case = trained(replace(forward, peers=()), ("v", "g", "beta", "q", "k"), "delta rule")
    peer = Peer("FlashInfer and cuDNN", partial(_flashinfer_and_cudnn, forward.peers[0].setup))
    return replace(
        case, ours=partial(_without_last_two, case.ours), expected=partial(_all_but_two, case.expected), peers=(peer,)
    )


def _without_last_two(setup: Setup, inputs: Inputs) -> Callable[[], Any]:
    call = setup(inputs)
    return lambda: call()[:-2]


def _all_but_two(expected: Callable[[Inputs], Any], inputs: Inputs) -> Any:
    return expected(inputs)[:-2]


def _flashinfer_and_cudnn(flashinfer: Setup, inputs: Inputs) -> Callable[[], Any]:
    """FlashInfer's forward pass and cuDNN's backward, which is given dense, normalised and repeated q and k."""
    from cudnn.linear_attention.hopper import cuda_bwd_host

    forward, v = flashinfer(inputs), inputs["v"]
    sequences, length, heads, width = v.shape
    q, k = (functional.normalize(inputs[name].float(), dim=-1).to(v.dtype).repeat_interleave(2, 2) for name in "qk")
    tokens = {"q": q, "k": k, "v": v, "g": inputs["g"], "beta": inputs["beta"].float()}
    tensors = {name: each.flatten(0, 1).contiguous() for name, each in tokens.items()}
    tensors |= {f"d{name}": torch.empty_like(each) for name, each in tensors.items()}
    state = inputs["initial_state"].mT.contiguous()
    room = cuda_bwd_host.workspace_bytes(sequences * length, heads, sequences, True)
    tensors |= {
        "dO": _gradient_of(v.shape, v.device),
        "initial_state": state,
        "d_initial_state": torch.zeros_like(state),
        "d_final_state": torch.zeros_like(state),
        "cu_seqlens": torch.arange(sequences + 1, dtype=torch.int32, device=v.device) * length,
        "workspace": v.new_empty(room, dtype=torch.uint8),
    }
    sizes = {"total_tokens": sequences * length, "n_seqs": sequences, "n_heads": heads, "device": v.device.index}

    def call() -> tuple[torch.Tensor, ...]:
        out, _ = forward()
        addresses = {name: each.data_ptr() for name, each in tensors.items()}
        stream = torch.cuda.current_stream().cuda_stream
        cuda_bwd_host.launch(stream=stream, scale=width**-0.5, scalar_gate=True, **addresses, **sizes)
        return out.view(v.shape), *(tensors[f"d{name}"].view(inputs[name].shape) for name in ("v", "g", "beta"))

    return call
