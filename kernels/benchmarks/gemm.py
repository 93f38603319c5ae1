"""Matmul and dual GEMM, beside cuBLAS and QuACK."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from tilec import kernels
from tilec.harness.bench import Case, Inputs, Peer
from tilec.kernels.reference import ACTIVATIONS

GEMMA_3_27B = ((8192, 5376), (5376, 4096), (43008, 5376), (5376, 21504))  # N, K
_UNTUNED = (
    (777, 8192, 5376),
    (777, 4096, 14336),
    (1, 4096, 4096),
    (32, 6144, 4096),
    (256, 3584, 18944),
    (1024, 28672, 4096),
    (3000, 4608, 3584),
    (4096, 8192, 28672),
)
# N and K of Qwen3-32B's and Llama-3.2-3B's layers. The cost model's constants were fitted to none of them.
_UNSEEN = (
    *((10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)),
    *((5120, 3072), (3072, 3072), (16384, 3072), (3072, 8192)),
)
_WITHOUT_SCHEDULES = ((7168, 2048), (2560, 9728))  # N and K of layers that no stored schedule serves
_ROWS = (1, 8, 16, 48, 96, 160, 320, 512, 777, 1024, 1500, 2048, 3000, 4096, 8192)
GATED = ((2048, 7168), (4096, 3584), (4096, 7168), (4096, 14336), (4096, 18944), (8192, 14336))  # K, I
_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}

_PLAINEST = "m=64 n=64 k=64 warps=4 stages=0 persistent=0 group=1 cluster=1 pingpong=0 split=1 overlap_launch=0"
_RUNGS = {
    "128x256 tiles": "m=128 n=256 warps=8",
    "pipeline": "stages=4",
    "persistent": "persistent=1",
    "tile order": "group=8",
    "cluster": "cluster=2",
    "overlapped launch": "overlap_launch=1",
}


def gemma_layers() -> list[Case]:
    return [_matmul_case(m, n, k) for m in (128, 512, 2048, 8192) for n, k in GEMMA_3_27B]


def other_shapes() -> list[Case]:
    orders = [_matmul_case(4096, 4096, 4096, order) for order in ("nt", "nn", "tn", "tt")]
    dtypes = [_matmul_case(4096, 4096, 4096, dtype=dtype) for dtype in ("f16", "f32")]
    return [*orders, *dtypes, _matmul_case(8192, 8192, 8192), *(_matmul_case(*shape) for shape in _UNTUNED)]


def unseen_layers() -> list[Case]:
    return [_matmul_case(m, n, k) for n, k in _UNSEEN for m in (32, 200, 384, 777, 2048)]


def every_height() -> list[Case]:
    return [_matmul_case(m, n, k) for n, k in _WITHOUT_SCHEDULES for m in _ROWS]


def ladder() -> list[Case]:
    """Each option is switched on in turn. In a schedule's text, a later entry overrides an earlier one."""
    schedules: dict[str, str | None] = {"plainest": (text := _PLAINEST)}
    for label, step in _RUNGS.items():
        schedules[f"+ {label}"] = text = f"{text} {step}"
    return [replace(_matmul_case(8192, 8192, 5376), schedules={**schedules, "as chosen": None})]


def overhead() -> list[Case]:
    case = _matmul_case(128, 128, 128)
    peers = (Peer("torch.mm", partial(_call, torch.mm)),)
    return [replace(case, name="an eager matmul, on the host", peers=peers, host=True, moved=0, operations=0)]


def gated_decode() -> list[Case]:
    return [_gated_case(m, k, i, dtype) for dtype, m, (k, i) in product(("bf16", "f16"), (1, 8, 16), GATED)]


def gated_prefill() -> list[Case]:
    return [_gated_case(m, 4096, 14336, "bf16") for m in (64, 512, 2048, 8192)]


def _matmul_case(m: int, n: int, k: int, order: str = "nt", dtype: str = "bf16") -> Case:
    """In `order`, "t" marks an operand that is the transpose of a contiguous matrix."""
    quack = (Peer("QuACK, untuned", _quack, compile_parts=1),) if dtype != "f32" else ()
    return Case(
        f"{m}x{n}x{k} {order} {dtype}",
        partial(_matmul_inputs, m, n, k, order, _DTYPES[dtype]),
        partial(_call, kernels.matmul),
        (Peer("cuBLAS", partial(_call, torch.matmul)), *quack),
        _matmul_expected,
        moved=(m * k + k * n + m * n) * _DTYPES[dtype].itemsize,
        operations=2 * m * n * k,
    )


def _matmul_inputs(m: int, n: int, k: int, order: str, dtype: torch.dtype, device: torch.device) -> Inputs:
    normal = partial(torch.randn, dtype=dtype, device=device)
    return {
        "a": normal(k, m).T if order[0] == "t" else normal(m, k),
        "b": normal(n, k).T if order[1] == "t" else normal(k, n),
    }


def _matmul_expected(inputs: Inputs) -> torch.Tensor:
    return inputs["a"].float() @ inputs["b"].float()


def _call(function: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
    return partial(function, *inputs.values())


def _quack(inputs: Inputs) -> Callable[[], Any]:
    from quack.gemm_interface import gemm

    return partial(gemm, inputs["a"], inputs["b"], tuned=False)


def _gated_case(m: int, k: int, i: int, dtype: str) -> Case:
    return Case(
        f"M={m} K={k} I={i} {dtype}",
        partial(_gated_inputs, m, k, i, _DTYPES[dtype]),
        partial(_call, kernels.dual_gemm),
        (Peer("cuBLAS + activation", _cublas_then_activation, 1), Peer("QuACK, untuned", _quack_gated, 1)),
        _gated_expected,
        moved=(m * k + 2 * i * k + m * i) * 2,
        operations=4 * m * i * k,
    )


def _gated_inputs(m: int, k: int, i: int, dtype: torch.dtype, device: torch.device) -> Inputs:
    weight = torch.empty(2 * i, k, dtype=dtype, device=device).normal_(std=k**-0.5)
    return {"x": torch.randn(m, k, dtype=dtype, device=device), "weight": weight}


def _gated_expected(inputs: Inputs) -> torch.Tensor:
    gate, up = (inputs["x"].float() @ inputs["weight"].float().T).chunk(2, dim=-1)
    return ACTIVATIONS["silu"](gate) * up  # type: ignore[operator]


def _cublas_then_activation(inputs: Inputs) -> Callable[[], Any]:
    from tilec.kernels.benchmarks.activation import silu_and_multiply

    x, weight = inputs["x"], inputs["weight"].T
    return lambda: silu_and_multiply(x @ weight)


def _quack_gated(inputs: Inputs) -> Callable[[], Any]:
    """With `concat_layout` it takes the gate's rows first, as they are here."""
    from quack.gemm_interface import gemm_act

    options = {"activation": "swiglu", "store_preact": False, "tuned": False, "concat_layout": ("B",)}
    x, weight = inputs["x"], inputs["weight"].T
    return lambda: gemm_act(x, weight, **options)[1]
