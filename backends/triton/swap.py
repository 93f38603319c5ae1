"""Computes a grid's products as `(b.T @ a.T).T`, if fewer operands then have to be written to shared memory.

A wgmma can take its first operand from registers. Its second must lie in shared memory, and unless it has 16 bits,
with the contracted axis contiguous. So a second operand that is computed, or that lies the other way, costs a store
and a barrier in every iteration, which it does not as the first.

    %w: bf16[k, n] = cast %weights                  %w: bf16[k, n] = cast %weights
    %acc: f32[m, n] = dot %x, %w, %c        ->      %acc: f32[n, m] = dot %w.T, %x.T, %c

Whatever is computed elementwise from a product is held transposed too, also round loops.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from tilec.analysis.dataflow import closure
from tilec.backends.triton.operands import Copy
from tilec.backends.triton.survey import Sizes, Survey, byte_size, uses_tensor_cores
from tilec.backends.triton.targets import HOPPER, WARP_GROUP_ROWS, capability_of
from tilec.ir import Arrange, Block, Dot, For, Grid, If, Map, Mask, Op, Program, Reduce, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, map_blocks, results, substitute, uses, walk
from tilec.passes.simplify import simplify

_LOOP_WEIGHT = 16  # how many iterations a loop is assumed to have
_TRANSPOSABLE = (Dot, Map, Mask, For, If)


def is_better_swapped(survey: Survey, size: Sizes) -> bool:
    if capability_of(survey.variant.target) != HOPPER:
        return False
    if any(size(dot.b.shape[1]) < WARP_GROUP_ROWS or not uses_tensor_cores(dot) for dot in survey.dots):
        return False
    saved = 0
    for dot in survey.dots:
        for operand, contracted, sign in ((dot.b, 0, 1), (dot.a, 1, -1)):
            if survey.prefers_registers(operand, contracted):
                saved += sign * byte_size(operand, size) * _LOOP_WEIGHT ** survey.depths.get(survey.source(operand), 0)
    return saved > 0


def swap_operands(program: Program, grids: Collection[Grid]) -> Program:
    """The program with all the dots of these grids swapped."""
    body = tuple(map_blocks(op, _swapped) if op in grids else op for op in program.body)
    return simplify(replace(program, body=body)) if grids else program


def feed_from_registers(body: Block, survey: Survey) -> Block:
    """Triton would transpose a first operand as it copies it to shared memory, an element at a time."""

    def fed(op: Op) -> Iterator[Op]:
        if isinstance(op, Dot) and uses_tensor_cores(op) and survey.lies_across(op.a, 1):
            yield (copy := Copy(replace(op.a, name="copy"), op.a, location=op.location))
            op = replace(op, a=copy.result)
        yield op

    return expand(body, fed)


def _swapped(body: Block) -> Block:
    """Transposes the operands and the results of each operation that changes. `simplify` cancels those that meet."""
    twins = {value: replace(value, shape=value.shape[::-1]) for value in _like_products(body)}

    def twin(build: Builder, value: Value) -> Value:
        if value in twins or not value.shape:
            return twins.get(value, value)
        return build.arrange(value, value.shape[::-1], (1, 0))

    def passed(build: Builder, values: tuple[Value, ...], targets: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(twin(build, value) if to in twins else value for value, to in zip(values, targets, strict=True))

    def renamed(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(twins.get(value, value) for value in values)

    def restored(values: tuple[Value, ...], op: Op) -> Block:
        return tuple(Arrange(each, twins[each], (1, 0), location=op.location) for each in values if each in twins)

    def yielding(block: Block, yields: tuple[Value, ...], op: For | If) -> tuple[Block, tuple[Value, ...]]:
        build = Builder(op.location)
        yields = passed(build, yields, op.results)
        return (*block, *build.finish()), yields

    def rewritten(op: Op) -> Iterator[Op]:
        build, new = Builder(op.location), op
        match op:
            case Dot() | Map() | Mask() if op.result in twins:
                new = replace(substitute(op, {each: twin(build, each) for each in uses(op)}), result=twins[op.result])
                if isinstance(new, Dot):
                    new = replace(new, a=new.b, b=new.a)
                elif isinstance(new, Mask):
                    new = replace(new, dim=1 - new.dim)
            case Reduce() if op.operand in twins:
                new = replace(op, operand=twins[op.operand], dim=1 - op.dim)
            case For():
                block, yields = yielding((*restored(op.carried, op), *op.body), op.yields, op)
                new = replace(op, results=renamed(op.results), initial=passed(build, op.initial, op.carried))
                new = replace(new, carried=renamed(op.carried), body=block, yields=yields)
            case If():
                then, then_yields = yielding(op.then, op.then_yields, op)
                otherwise, otherwise_yields = yielding(op.otherwise, op.otherwise_yields, op)
                new = replace(op, results=renamed(op.results), then=then, then_yields=then_yields)
                new = replace(new, otherwise=otherwise, otherwise_yields=otherwise_yields)
        yield from (*build.finish(), new, *restored(results(op), op))

    return expand(body, rewritten)


def _like_products(body: Block) -> set[Value]:
    """The products, and the matrices that meet them elementwise. Triton lays a transposed one out badly."""
    neighbours: dict[Value, list[Value]] = {}
    for op in walk(body):
        edges: list[tuple[Value, Value]] = []
        if isinstance(op, (Map, Mask)):
            edges = [(operand, op.result) for operand in uses(op) if operand.shape]
        elif isinstance(op, For):
            edges = [*zip(op.initial, op.carried), *zip(op.yields, op.carried), *zip(op.carried, op.results)]
        elif isinstance(op, If):
            edges = [*zip(op.then_yields, op.results), *zip(op.otherwise_yields, op.results)]
        for one, other in edges:
            neighbours.setdefault(one, []).append(other)
            neighbours.setdefault(other, []).append(one)
    found = closure((op.result for op in walk(body) if isinstance(op, Dot)), neighbours)
    return {value for value, op in definitions(body).items() if value in found and isinstance(op, _TRANSPOSABLE)}
