"""Sums that are kept relative to a running maximum, as in an online softmax, are differentiated as plain sums.

    for n with top, total:                          for n with total:
      new = maximum(top, max(x))            ->        total += sum(exp(x - TOP))
      total = total * exp(top - new)
              + sum(exp(x - new))                   where TOP is the first loop's result

Both give the same total. The second loop is no recurrence: it needs no tape, and its
iterations can be interchanged. Only its gradient is ever computed, and the first loop still gives the values.

The maximum is then a constant. That is right if the source detached it, or if nothing that is stored would change were
it shifted, which `Shift` proves.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from tilec.analysis.dataflow import read_after_write
from tilec.analysis.rescaling import Effect, RescaledLoop, Shift, as_rescaled, effect_on
from tilec.autodiff.activity import Activity
from tilec.autodiff.draft import Draft, renamed_with_yields
from tilec.ir import (
    Block,
    Const,
    Custom,
    Detach,
    For,
    GradientRule,
    Value,
)
from tilec.ir.builder import Builder
from tilec.ir.walk import map_blocks, results, users, uses, walk


def settle_rescaled_sums(draft: Draft, activity: Activity) -> None:
    constants = {op.result: op.value for op in draft.host.ops if isinstance(op, Const)}
    for position, grid in enumerate(draft.grids):
        if not read_after_write(grid.body):
            settler = _Settler(grid.body, activity, constants)
            draft.grids[position] = replace(grid, body=settler.rewrite(grid.body))


class _Settler:
    def __init__(self, body: Block, activity: Activity, constants: Mapping[Value, float]) -> None:
        self.activity, self.constants, self.users = activity, constants, users(body)

    def rewrite(self, block: Block) -> Block:
        chains: list[list[RescaledLoop]] = []
        for op in block:
            if isinstance(op, For) and (found := as_rescaled(op)):
                if chains and self._continues(chains[-1][-1], found):
                    chains[-1].append(found)
                else:
                    chains.append([found])
        ending = {chain[-1].loop: chain for chain in chains if self._may_fix_maximum(chain[-1], block)}
        build = Builder()
        for op in block:
            build.emit(map_blocks(op, self.rewrite) if op not in ending else op)
            if isinstance(op, For) and op in ending:
                build.location = op.location
                _add_plain_sums(build, ending[op])
        return build.finish()

    def _continues(self, first: RescaledLoop, second: RescaledLoop) -> bool:
        kinds = [{at: (found.function, found.dims) for at, found in each.sums.items()} for each in (first, second)]
        alone = all(self.users.get(result) == [second.loop] for result in first.loop.results)
        inside = {value for op in walk(second.loop.body) for value in uses(op)}
        return (
            first.loop.results == second.loop.initial
            and kinds[0] == kinds[1]
            and alone
            and inside.isdisjoint(first.loop.results)
        )

    def _may_fix_maximum(self, last: RescaledLoop, block: Block) -> bool:
        top = last.loop.results[last.top]
        if top not in self.activity.varied:
            return True
        effects = {last.loop.results[at]: effect_on(found) for at, found in last.sums.items()}
        shift = Shift(effects | {top: Effect(False, 1.0, tuple(range(len(top.shape))))}, self.constants)
        shift.follow(block[block.index(last.loop) + 1 :])
        inside = set(walk(block))
        leaves = any(user not in inside for value in shift.effects for user in self.users.get(value, ()))
        return not shift.escapes and not leaves


def _add_plain_sums(build: Builder, chain: list[RescaledLoop]) -> None:
    """Follows the chain's last loop, and defines its results again."""
    first, last, location = chain[0], chain[-1], build.location

    def detached(value: Value) -> Value:
        return build.define(Detach(replace(value), value, location=location))

    values = [detached(result) for result in last.loop.results]
    top = values[last.top]
    distance = build.map("sub", first.loop.initial[first.top], top)
    distance = build.map("where", build.map("eq", top, -math.inf), 0.0, distance)
    totals = []
    for at, found in first.sums.items():
        initial = first.loop.initial[at]
        factor = build.arrange(build.map(found.function, distance), initial.shape, found.dims)
        totals.append(build.map("mul", initial, factor))

    for each in chain:
        loop, new = each.loop, each.loop.yields[each.top]
        carried = tuple(loop.carried[at] for at in each.sums)
        fixed = {new: top, loop.carried[each.top]: top} | {s.product: loop.carried[at] for at, s in each.sums.items()}
        kept = tuple(op for op in loop.body if fixed.keys().isdisjoint(results(op)))
        body, yields = renamed_with_yields(kept, tuple(loop.yields[at] for at in each.sums), fixed)
        initial_values, totals = tuple(totals), [replace(total) for total in totals]
        build.emit(For(tuple(totals), loop.range, initial_values, carried, body, yields, location=loop.location))

    build.emit(Detach(last.loop.results[last.top], top, location=location))
    for at, total in zip(last.sums, totals, strict=True):
        gradient = replace(total)
        passing = GradientRule((replace(total), replace(total)), (), (gradient,), (), (gradient,))
        build.emit(Custom(last.loop.results[at], 0, (values[at],), (total,), (), passing, location=location))
