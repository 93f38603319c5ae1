"""Tidies the scalar arithmetic that the other passes wrote, and removes what nothing needs.

    b = 0 + position;  valid = True & inside;  x = 1 * n      ->      b;  inside;  n

Equal scalars are computed once, and those that several roles compute at their start move to the prologue, unless
the grid is `lean`. Tiles are left alone: each is recomputed or kept where an earlier pass decided.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import Advance, BlockSync, Identity, Plan, TileOrder
from tilec.backends.cutedsl.plan.operations import is_scalar_arithmetic
from tilec.ir import Block, For, If, Map, Op, Value
from tilec.ir.functions import Number
from tilec.ir.walk import definitions, expand, free_values, results, substitute, uses
from tilec.passes.rebuild import rebuild
from tilec.passes.simplify import Simplifier


def simplify(plan: Plan) -> Plan:
    plan = _folded(plan)
    return _without_dead_code(plan if plan.options.lean else _with_shared_scalars_once(plan))


def _folded(plan: Plan) -> Plan:
    simplifier = _ScalarSimplifier(plan)
    simplifier.visit(plan.host)
    prologue = simplifier.kernel_part(plan.prologue)
    plan = plan.map_roles(lambda role: simplifier.kernel_part(role.body))
    host = (*simplifier.constants.values(), *simplifier.scopes[0].ops)
    blocks = simplifier.replaced.get(plan.blocks, plan.blocks) if plan.blocks else None

    renamed = {value: replace(value, name=name) for value, name in simplifier.names.items()}

    def named(item: Any) -> Any:
        return rebuild(item, lambda each: renamed.get(each, each))

    return replace(
        plan.map_roles(lambda role: named(role.body)), host=named(host), blocks=named(blocks), prologue=named(prologue)
    )


class _ScalarSimplifier(Simplifier):
    """Applies the tile IR's identities to scalars only, and moves nothing."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.bounds = plan.bounds
        self.names: dict[Value, str] = {}  # for values that now stand for one with a better name

    def kernel_part(self, block: Block) -> Block:
        return self.nested(block, (), ())[0]

    def nested(
        self, block: Block, bound: tuple[Value, ...], yields: tuple[Value, ...]
    ) -> tuple[Block, tuple[Value, ...]]:
        """Roles, and the two sides of a branch, may define the same values. So a replacement ends with its block."""
        outside = dict(self.replaced)
        simplified = super().nested(block, bound, yields)
        self.replaced = outside
        return simplified

    def visit(self, block: Block) -> None:
        for original in block:
            op = substitute(original, self.replaced)
            if isinstance(op, For):
                self.loop(op)
            elif isinstance(op, If):
                self.branch(op)
            elif isinstance(op, Map) and op.function == "cast" and op.operands[0].dtype == op.result.dtype:
                self.replace_value(op.result, op.operands[0])
            elif is_scalar_arithmetic(op) and not isinstance(op, TileOrder):
                self.replace_value(results(op)[0], self.value_of(op))
            else:
                self.append(op)

    def replace_value(self, old: Value, new: Value) -> None:
        self.alias((old,), (new,))
        maker = self.definitions.get(new)
        if old.name and maker and (isinstance(maker, TileOrder) or not new.name):
            self.names.setdefault(new, old.name)

    def number(self, value: Value) -> Number | None:
        own = super().number(value)
        return self.bounds.constant(value) if own is None else own

    def depth_for(self, op: Op, result: Value) -> int:
        return len(self.scopes) - 1


def _with_shared_scalars_once(plan: Plan) -> Plan:
    prefetches = [op.then for op in plan.prologue if isinstance(op, If)]
    bodies = [*prefetches, *(role.body for role in plan.roles)]
    definers = Counter(value for body in bodies for op in body for value in results(op))
    moved: dict[Value, Op] = {}
    for body in bodies:
        own = definitions(body)
        for op in body:
            same_everywhere = is_scalar_arithmetic(op) and not (isinstance(op, Identity) and op.of == "copy")
            available = all(value in moved or value not in own for value in uses(op))
            if same_everywhere and available and definers[results(op)[0]] > 1 and results(op)[0] not in moved:
                moved |= dict.fromkeys(results(op), op)

    def without_moved(block: Block) -> Block:
        return expand(block, lambda op: () if is_scalar_arithmetic(op) and results(op)[0] in moved else (op,))

    prologue = without_moved(plan.prologue)
    start = next((n + 1 for n, op in enumerate(prologue) if isinstance(op, BlockSync)), 0)
    prologue = (*prologue[:start], *dict.fromkeys(moved.values()), *prologue[start:])
    return replace(plan.map_roles(lambda role: without_moved(role.body)), prologue=prologue)


def _without_dead_code(plan: Plan) -> Plan:
    plan = plan.map_roles(lambda role: _needed(role.body, ()))
    used = [value for role in plan.roles for value in free_values(role.body)]
    prologue = _needed(plan.prologue, used)
    host = _needed(plan.host, [*used, *free_values(prologue), plan.blocks])
    return replace(plan, prologue=prologue, host=host)


def _needed(block: Block, used_later: Iterable[Value | None]) -> Block:
    """An `Advance` stays even if its stage is not used, as the role's next one depends on it."""
    wanted = set(used_later)
    return Dataflow(block).slice(
        lambda op: op.has_effect or isinstance(op, Advance) or not wanted.isdisjoint(results(op))
    )
