"""Four layers of real models' widths, run by transformers: switched to tilec, and on their usual kernels."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilec.harness.bench import Case, Inputs, Peer

_COMMON = {"num_hidden_layers": 4, "vocab_size": 1024}
_MODELS: dict[str, dict[str, Any]] = {
    "Mamba2-2.7B": {"model_type": "mamba2", "hidden_size": 2560, "num_heads": 80, "head_dim": 64, "n_groups": 1},
    # Its defaults are the 80B model's. A dense MLP as wide as the active experts stands in for them.
    "Qwen3-Next": {"model_type": "qwen3_next", "mlp_only_layers": [0, 1, 2, 3], "intermediate_size": 5632},
    "Llama-3-8B": {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
}
# Without these, transformers runs slow reference code, which is no peer.
_USUAL = {"mamba2": ("mamba-ssm", "mamba_ssm"), "qwen3_next": ("fla", "fla"), "llama": ("cuBLAS", "torch")}
_PROMPT = 128  # before decoding
_REFERENCE_CHUNK = 64  # At Mamba-2's own 256, transformers' torch code takes 43 GB for one long row.
# Not cuDNN's, which makes a plan for each new length, and would charge that to whichever contender got there first.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def cases() -> list[Case]:
    models = _MODELS.items()
    eager = [case(name, settings, *step) for name, settings in models for step in ((2, 4096), (16, 1))]
    graphs = [case(name, settings, 16, 1, in_graph=True) for name, settings in models]
    return eager + graphs + [layer_case(name, settings, 2, 4096) for name, settings in list(models)[:2]]


def case(name: str, settings: dict[str, Any], batch: int, length: int, in_graph: bool = False) -> Case:
    step = f"decode b={batch}" if length == 1 else f"prefill b={batch} L={length}"
    return _case(
        f"{name} {step}{' in a graph' * in_graph}", settings, partial(_inputs, settings, batch, length), in_graph
    )


def layer_case(name: str, settings: dict[str, Any], batch: int, length: int) -> Case:
    """The first recurrent layer alone, with its projections."""
    make = partial(_layer_inputs, settings, batch, length)
    return _case(f"{name} layer's prefill b={batch} L={length}", settings, make, in_graph=True)


def _case(name: str, settings: dict[str, Any], make: Callable[[torch.device], Inputs], in_graph: bool) -> Case:
    label, package = _USUAL[settings["model_type"]]
    peer = Peer(f"with {label}", partial(_usual, package), compile_parts=1 if package == "torch" else 3)
    exact, rounded = partial(_reference, torch.float32), partial(_reference, torch.bfloat16)
    return Case(name, make, _switched, (peer,), exact, eager=not in_graph, rounded=rounded)


def _layer_inputs(settings: dict[str, Any], batch: int, length: int, device: torch.device) -> Inputs:
    model = _inputs(settings | {"num_hidden_layers": 1}, batch, length, device)["model"]
    layer = next(module for module in model.modules() if hasattr(module, "conv1d"))
    return {"model": layer, "hidden": torch.randn(batch, length, layer.hidden_size, device=device).bfloat16()}


def _inputs(settings: dict[str, Any], batch: int, length: int, device: torch.device) -> Inputs:
    from transformers import AutoConfig, AutoModel

    with device:
        model = AutoModel.from_config(AutoConfig.for_model(**_COMMON | settings), dtype=torch.bfloat16)
        draw = partial(torch.randint, model.config.vocab_size)
        prompt = draw((batch, _PROMPT)) if length == 1 else None
        inputs = {"model": model.eval().requires_grad_(False), "prompt": prompt, "tokens": draw((batch, length))}
    return inputs | dict(model.named_parameters())  # by which the harness sees how much of the L2 a step fills


def _step(inputs: Inputs) -> Callable[[], Any]:
    model, past = inputs["model"], {}
    if "hidden" in inputs:
        return partial(model, inputs["hidden"])
    if inputs["prompt"] is not None:
        first = model(inputs["prompt"], use_cache=True)
        name = next(name for name in ("cache", "past_key_values", "cache_params") if name in first)
        past = {name: first[name]}

    def step() -> Any:
        with sdpa_kernel(_ATTENTION):
            return model(inputs["tokens"], use_cache=True, **past).last_hidden_state

    return step


def _reference(dtype: torch.dtype, inputs: Inputs) -> torch.Tensor:
    """The step by transformers' own torch code, on the same weights. It takes a row at a time, to save memory."""
    model = copy.deepcopy(inputs["model"])
    if dtype == torch.float32:  # A conversion to bf16 would also round the buffers that the model keeps in f32.
        model.float()
    for module in model.modules():
        if hasattr(module, "chunk_size"):
            module.chunk_size = _REFERENCE_CHUNK
    if "hidden" in inputs:
        rows = [{"hidden": row.to(dtype)} for row in inputs["hidden"].split(1)]
    else:
        tokens, prompt = inputs["tokens"], inputs["prompt"]
        rows = [
            {"tokens": tokens[n : n + 1], "prompt": None if prompt is None else prompt[n : n + 1]}
            for n in range(len(tokens))
        ]
    # As for an export, transformers then passes over mamba-ssm and fla-core, which multiply f32 matrices as tf32.
    with patch("transformers.integrations.hub_kernels.is_torchdynamo_exporting", lambda: True):
        result = torch.cat([_step(row | {"model": model})() for row in rows])
    torch.cuda.empty_cache()  # which the allocator cannot do for itself while a graph is captured
    return result


def _usual(package: str, inputs: Inputs) -> Callable[[], Any]:
    import_module(package)
    return _step(inputs)


def _switched(inputs: Inputs) -> Callable[[], Any]:
    from tilec.kernels.transformers import switch

    switch(model := copy.deepcopy(inputs["model"]))
    return _step(inputs | {"model": model})
