"""One-line edits of the matmul, beside cuBLAS for as many products.

Each edit equals a plain product of other operands. cuBLAS is given those, which are made outside the timing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilec.harness.bench import Case, Inputs, Peer
from tilec.kernels.benchmarks import gemm
from tilec.kernels.benchmarks.sources import HERE, peer, source_case

Operands = Callable[..., tuple[Tensor, Tensor]]

_GUARDED_BLOCK = 128
_PADDING = 4  # elements after each row, so that rows start at multiples of 8 bytes only


def cases(size: int = 4096) -> list[Case]:
    plain = replace(gemm._matmul_case(size, size, size, "nn"), peers=(peer("cuBLAS", partial(_cublas, _same)),))
    unaligned = replace(plain, name="unaligned rows", make=partial(_padded_inputs, size))
    edits: dict[str, Operands] = {
        "minus": _minus,
        "halved": _halved,
        "prologue": _prologue,
        "guarded": _guarded,
        "normed_product": _normed,
        "widened": _widened,
        "gathered": _gathered,
    }
    products = [
        _case(name, size, partial(_product, operands), peer("cuBLAS", partial(_cublas, operands)))
        for name, operands in edits.items()
    ]
    residual = _case("residual", size, _residual, peer("cuBLAS", _cublas_accumulating))
    tf32 = _case("tf32", size, partial(_product, _same), peer("cuBLAS", _cublas_tf32))
    tf32 = replace(tf32, moved=2 * tf32.moved, operations=2 * tf32.operations)  # the roofline is for 16 bits
    return [replace(plain, name="no edit"), *products, residual, unaligned, tf32]


def _case(kernel: str, size: int, expected: Callable[..., Tensor], cublas: Peer) -> Case:
    sizes = {"M": size, "N": size, "K": size}
    operations = 2 * size**3
    if kernel == "guarded":
        sizes["Blocks"] = size // _GUARDED_BLOCK
        operations = 0  # it depends on the data
    case = source_case(HERE / "edits.tile", kernel, sizes, expected, cublas, moved=6 * size**2, operations=operations)
    return replace(case, name=kernel, moved=case.moved if operations else 0)


def _padded_inputs(size: int, device: torch.device) -> Inputs:
    return {name: torch.randn(size, size + _PADDING, dtype=torch.bfloat16, device=device)[:, :size] for name in "ab"}


def _same(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a, b


def _minus(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return -a, b


def _halved(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a / 2, b


def _prologue(a: Tensor, b: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    return a * gain, b


def _guarded(a: Tensor, b: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    kept = (live != 0).repeat_interleave(_GUARDED_BLOCK)
    return a[:, kept], b[kept]


def _normed(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().square().mean(dim=1, keepdim=True).rsqrt()
    return (x * scale).to(x.dtype), w.T


def _widened(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a, b.to(a.dtype)


def _gathered(a: Tensor, b: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    return a[rows], b


def _product(operands: Operands, **arguments: Tensor) -> Tensor:
    a, b = operands(**arguments)
    return a.float() @ b.float()


def _residual(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a.float() @ b.float() + c


def _cublas(operands: Operands, **arguments: Tensor) -> Callable[[], Any]:
    return partial(torch.matmul, *operands(**arguments))


def _cublas_accumulating(a: Tensor, b: Tensor, c: Tensor) -> Callable[[], Any]:
    """It adds in place, because `torch.addmm` would copy `c` first."""
    return partial(c.clone().addmm_, a, b)


def _cublas_tf32(a: Tensor, b: Tensor) -> Callable[[], Any]:
    def call() -> Tensor:
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            return a @ b
        finally:
            torch.set_float32_matmul_precision(precision)

    return call
