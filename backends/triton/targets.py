"""What Triton can do on each GPU, and in each of its releases."""

from __future__ import annotations

import importlib
import importlib.util

from tilec.variant import Target

ADA, HOPPER, BLACKWELL = 89, 90, 100
REGISTERS, THREAD_REGISTERS = 65536, 255  # of a multiprocessor, and the most that one thread may have
WARP_GROUP_ROWS, WARP_GROUP_WARPS = 64, 4  # the least that a wgmma takes, or Blackwell's MMA
_LAST_WITH_TENSOR_MEMORY = 119  # sm_120 is a Blackwell whose dots read registers, as Ampere's do


def triton_version() -> str | None:
    return str(importlib.import_module("triton").__version__) if importlib.util.find_spec("triton") else None


def can_compile() -> bool:
    """Under TRITON_INTERPRET, Triton makes every kernel a Python function."""
    return bool(triton_version()) and not importlib.import_module("triton").knobs.runtime.interpret


def capability_of(target: Target) -> int:
    """90 for sm_90a, and 0 for an AMD GPU."""
    return int(target.arch[3:].rstrip("af")) if target.arch.startswith("sm_") else 0


def lanes_of(target: Target) -> int:
    return 64 if target.arch.startswith("gfx9") else 32


def has_asynchronous_dots(target: Target) -> bool:
    """Whether its tensor cores read operands from shared memory while the warps run on."""
    return HOPPER <= capability_of(target) <= _LAST_WITH_TENSOR_MEMORY


def lacks_tma_workaround(target: Target) -> bool:
    """On Blackwell, NVIDIA's driver encodes a faulty TMA descriptor for a strided tensor of less than 128 KiB.

    Triton mends the descriptor from release 3.7 on.
    """
    return capability_of(target) >= BLACKWELL and (triton_version() or "").startswith("3.6.")


def tf32_precision(target: Target) -> str:
    """Of AMD's GPUs only gfx942 has tf32. On the others, three bf16 products are at least as exact."""
    return "tf32" if capability_of(target) or target.arch == "gfx942" else "bf16x3"
