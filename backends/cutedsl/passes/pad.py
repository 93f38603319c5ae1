"""Pads each axis to a size that threads and tensor cores can divide, and divides each dot into instructions.

An axis of a dot grows to a multiple of its atom's M, K or N, so that a tile such as 128 x 224 is exact:

    dot [m: 100, k: 40] @ [k: 40, n: 220]      ->      m: 128, k: 48, n: 224

Any other axis grows to a power of two, or to a multiple of a large one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import gcd

from tilec.analysis.grid import axes_of
from tilec.backends.cutedsl.plan import Plan, TiledMma
from tilec.backends.cutedsl.plan.geometry import Geometry
from tilec.backends.cutedsl.plan.lookahead import LOOKAHEAD_WARPS
from tilec.backends.cutedsl.plan.registers import widest_instruction
from tilec.backends.cutedsl.targets import MmaAtom
from tilec.ir import Axis, Dot, Value

LARGEST_MULTIPLE = 2048


def pad(plan: Plan) -> Plan:
    atoms = {dot: plan.atoms[dot.result] for dot in plan.dots}
    widest = widest_instruction(plan.architecture, plan.options)
    sizes = {axis: axis.capacity for axis in axes_of(plan.grid)}
    return replace(plan, geometry=padded_geometry(sizes, atoms, plan.swapped, plan.compute.warps, widest, plan.ahead))


def padded_geometry(
    sizes: Mapping[Axis, int],
    atoms: Mapping[Dot, MmaAtom],
    swapped: frozenset[Value],
    warps: int,
    widest: int | None = None,
    ahead: frozenset[Value] = frozenset(),
) -> Geometry:
    mma_axes = {dot: dot.result.shape[:: -1 if dot.result in swapped else 1] for dot in atoms}
    multiples: dict[Axis, int] = {}
    for dot, (rows, columns) in mma_axes.items():
        atom = atoms[dot]
        for axis, multiple in ((rows, atom.least_rows), (dot.a.shape[1], atom.depth), (columns, atom.least_columns)):
            multiples[axis] = max(multiples.get(axis, 1), multiple)

    padded = {}
    for axis, size in sizes.items():
        held = max(size, 1)
        multiple = multiples.get(axis) or min(1 << (held - 1).bit_length(), LARGEST_MULTIPLE)
        padded[axis] = -(-held // multiple) * multiple

    mmas: dict[Value, TiledMma] = {}
    widths: dict[Axis, int] = {}
    for dot, (rows, columns) in mma_axes.items():
        groups = (LOOKAHEAD_WARPS if dot.result in ahead else warps) // atoms[dot].group_warps
        tiled = TiledMma.divide(atoms[dot], padded[rows], padded[columns], groups, widest, dot.result in swapped)
        mmas[dot.result] = tiled
        if atoms[dot].issuer != "warp":
            widths[columns] = gcd(widths.get(columns, 0), tiled.width)
    return Geometry(padded, mmas, widths)
