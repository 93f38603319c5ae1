"""Hopper: the H100 and H200."""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.targets.architecture import Architecture, MmaAtom
from tilec.ir import BF16, E4M3, E5M2, F16, F32, I8

WGMMA = MmaAtom(
    name="wgmma",
    dtypes=(F16, BF16),
    shapes=((64, 8),),
    depth=16,
    issuer="warpgroup",
    accumulator="registers",
    a_spaces=("registers", "shared"),
    macs_per_cycle=2048,
)

# An accumulator's elements are in the wrong threads for an 8-bit A operand, so A goes through shared memory.
# The instruction keeps only about 14 bits of a sum.
WGMMA_FP8 = replace(
    WGMMA,
    dtypes=(E4M3, E5M2),
    depth=32,
    a_spaces=("shared",),
    macs_per_cycle=4096,
    k_major_only=True,
    most_depth=128,
    promotes=True,
)

WGMMA_I8 = replace(WGMMA_FP8, dtypes=(I8,), shapes=((64, 16),), most_depth=None, promotes=False)
WGMMA_TF32 = replace(WGMMA, dtypes=(F32,), depth=8, macs_per_cycle=1024, tf32=True, k_major_only=True)

# Each warp loads its operands into registers and waits for its own product. That is slower than wgmma, but wgmma would
# pad an axis to 64, and with it every tile that has that axis.
MMA_SYNC = replace(
    WGMMA,
    name="mma.sync",
    shapes=((16, 8),),
    issuer="warp",
    macs_per_cycle=1024,
    most_columns=8,
    asynchronous=False,
    longest_side=32,
)

# True f32. Each thread computes the elements that it would hold of a wgmma, so that the two meet without a copy.
FMA = replace(
    WGMMA,
    name="fma",
    dtypes=(F32,),
    issuer="every thread",
    a_spaces=("shared",),
    macs_per_cycle=128,
    asynchronous=False,
)

SM90 = Architecture(
    names=("sm_90a",), atoms=(MMA_SYNC, WGMMA, WGMMA_FP8, WGMMA_I8, WGMMA_TF32, FMA), partial_boxes=True
)
