"""The baseline's fused activation. It is plain Triton, so that the baseline owes nothing to tilec."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit
def _silu_and_multiply(packed: tl.tensor, out: tl.tensor, width: tl.tensor, block: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    gate = tl.load(packed + 2 * row * width + columns, mask=inside).to(tl.float32)
    up = tl.load(packed + (2 * row + 1) * width + columns, mask=inside).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, mask=inside)


def silu_and_multiply(packed: torch.Tensor) -> torch.Tensor:
    rows, width = packed.shape[0], packed.shape[1] // 2
    out = packed.new_empty(rows, width)
    _silu_and_multiply[rows, triton.cdiv(width, _BLOCK)](packed, out, width, _BLOCK)
    return out
