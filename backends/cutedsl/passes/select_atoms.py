"""Chooses an MMA atom for each dot, and fits the dot to what that atom demands.

An 8-bit or tf32 atom reads shared memory only along the depth. Any other fp8 dot is made in f16, which holds both
formats exactly, and so is an i8 dot with no atom. Any other tf32 or i8 operand is copied through registers, from where
it can be laid out afresh:

    acc = dot a, (load b[k, n])          ->      acc = dot a, (cast (load b[k, n]))

Where an atom's own sums are less exact than f32, each product is added separately:

    acc = dot a, b, accumulator=acc      ->      product = dot a, b;  acc = add acc, product
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import summed_dims, summed_operands
from tilec.backends.cutedsl.plan import Plan
from tilec.backends.cutedsl.targets import Architecture
from tilec.errors import ScheduleError
from tilec.ir import F16, F32, I8, I32, Block, Dot, DType, Load, Map, Op, Span, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, walk
from tilec.variant import Variant

EXACT_I8_DEPTH = 2**24 // 128**2


def select_atoms(plan: Plan) -> Plan:
    architecture = plan.architecture
    body = fit_operands(plan.compute.body, architecture, plan.variant)
    plan = plan.with_compute(_promoted(body, architecture))
    plan = replace(plan, atoms={dot.result: architecture.atom_for(dot) for dot in plan.dots})
    if plan.options.pingpong and plan.uses_tmem:
        hint = "leave it out: a persistent grid already runs one tile's epilogue under the next one's dots"
        raise ScheduleError(f"there is no ping-pong on {plan.variant.target.arch}", plan.grid.location, hint)
    return plan


def k_major_dims(body: Block, architecture: Architecture) -> dict[Value, set[int]]:
    """The tiles that must be contiguous along the depth of a dot, and for each the axes that dots sum over."""
    return summed_dims(_k_major_dots(body, architecture), definitions(body))


def fit_operands(body: Block, architecture: Architecture, variant: Variant) -> Block:
    if not any(I8 in atom.dtypes for atom in architecture.atoms):
        body = expand(body, lambda op: _in_f16(op) if isinstance(op, Dot) and op.a.dtype == I8 else (op,))
    dots = _k_major_dots(body, architecture)
    if not dots:
        return body
    defined, dims = definitions(body), k_major_dims(body, architecture)

    def is_k_major(source: Value, dim: int) -> bool:
        return dims[source] == {dim} and _contiguous_dim(defined.get(source), variant) in (None, dim)

    def fit(op: Op) -> Block:
        if not isinstance(op, Dot) or op not in dots:
            return (op,)
        atom, builder = architecture.atom_for(op), Builder(op.location)
        fits = [is_k_major(*each) for each in summed_operands(op, defined)]
        if op.a.dtype == I8 and any(len(dims[source]) > 1 for source, _ in summed_operands(op, defined)):
            return _in_f16(op)
        if atom.tf32 or op.a.dtype == I8:
            a, b = (x if fitting else _copied(x, x.dtype, builder) for x, fitting in zip((op.a, op.b), fits))
        elif all(fits) and not (atom.most_depth and op.a.shape[1].capacity > atom.most_depth):
            a, b = op.a, op.b
        else:
            a, b = (_copied(x, F16, builder) for x in (op.a, op.b))
        return (*builder.finish(), replace(op, a=a, b=b))

    return expand(body, fit)


def _in_f16(dot: Dot) -> Block:
    """A product of i8 by way of floats, in which its sums are exact."""
    if dot.a.shape[1].capacity > EXACT_I8_DEPTH:
        message = f"a product of i8 is made in floats here, which are exact only up to a depth of {EXACT_I8_DEPTH}"
        raise ScheduleError(message, dot.location, "loop over the summed axis with tc.tiles")
    builder = Builder(dot.location)
    a, b = (_copied(x, F16, builder) for x in (dot.a, dot.b))
    product = builder.define(Dot(replace(dot.result, dtype=F32), a, b, location=dot.location))
    function, operands = (
        ("add", (dot.accumulator, builder.cast(product, I32))) if dot.accumulator else ("cast", (product,))
    )
    return (*builder.finish(), Map(dot.result, function, operands, location=dot.location))


def _copied(tile: Value, dtype: DType, builder: Builder) -> Value:
    return builder.define(Map(Value(dtype, tile.shape, tile.name), "cast", (tile,), location=builder.location))


def _promoted(body: Block, architecture: Architecture) -> Block:
    def promote(op: Op) -> Block:
        if not (isinstance(op, Dot) and op.accumulator and architecture.atom_for(op).promotes):
            return (op,)
        product = replace(op, result=replace(op.result, name="product"), accumulator=None)
        return product, Map(op.result, "add", (op.accumulator, product.result), location=op.location)

    return expand(body, promote)


def _k_major_dots(body: Block, architecture: Architecture) -> list[Dot]:
    return [op for op in walk(body) if isinstance(op, Dot) and architecture.atom_for(op).k_major_only]


def _contiguous_dim(op: Op | None, variant: Variant) -> int | None:
    """The axis along which TMA would lay a loaded tile."""
    if not isinstance(op, Load):
        return None
    tiled = [dim for dim, index in enumerate(op.indices) if isinstance(index, Span) or index.shape]
    unit = variant.storage_of(op.tensor).unit_dim
    return tiled.index(unit) if unit in tiled else None
