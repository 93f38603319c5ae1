"""Blackwell: the B200 and B300. The rates are NVIDIA's figures for a B200, not measurements."""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.targets.architecture import Architecture, MmaAtom
from tilec.backends.cutedsl.targets.sm90 import FMA
from tilec.ir import BF16, E4M3, E5M2, F16, F32

TCGEN05 = MmaAtom(
    name="tcgen05.mma",
    dtypes=(F16, BF16),
    shapes=((128, 16), (64, 8)),
    depth=16,
    issuer="one thread",
    accumulator="tmem",
    a_spaces=("tmem", "shared"),
    macs_per_cycle=4096,
    pairs=True,
)

TCGEN05_FP8 = replace(
    TCGEN05,
    dtypes=(E4M3, E5M2),
    depth=32,
    a_spaces=("shared",),
    macs_per_cycle=8192,
    k_major_only=True,
    most_depth=128,
)

TCGEN05_TF32 = replace(
    TCGEN05, dtypes=(F32,), depth=8, a_spaces=("shared",), macs_per_cycle=2048, tf32=True, k_major_only=True
)

SM100 = Architecture(
    names=("sm_100a", "sm_103a"),
    atoms=(TCGEN05, TCGEN05_FP8, TCGEN05_TF32, replace(FMA, shapes=TCGEN05.shapes)),
    tmem_columns=512,
    cluster_launch_control=True,
)
