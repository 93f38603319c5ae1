"""Makes a loop that only adds up products of i8 do so in i32, which is what the tensor cores accumulate in.

    %s: i64 = for %k ... with %c = %first:          %t: i32 = for %k ... with %c = 0:
      %p: i32 = dot %a, %b                    ->      %p: i32 = dot %a, %b
      yield add %c, (cast %p)                         yield add %c, %p
                                                    %s: i64 = add %first, (cast %t)

The sum can then wrap, so this is part of the kernel's meaning, and the interpreter sees it too.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilec.ir import I32, I64, Block, Dot, For, Map, Op, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import definitions, expand, users, walk


def sum_products_in_i32(body: Block) -> Block:
    if not any(isinstance(op, Dot) and op.result.dtype == I32 for op in walk(body)):
        return body
    return expand(body, lambda op: _narrowed(op) if isinstance(op, For) else [op])


def _narrowed(loop: For) -> Iterable[Op]:
    before, after = Builder(loop.location), Builder(loop.location)
    rows = []
    for result, initial, carried, last in zip(loop.results, loop.initial, loop.carried, loop.yields, strict=True):
        if not (additions := _additions(loop, carried, last)):
            rows.append((result, initial, carried, last))
            continue
        total = start = replace(carried, dtype=I32)
        narrow: dict[Op, Op] = {}
        for addition, product in additions:
            earlier, total = total, replace(total)
            narrow[addition] = replace(addition, result=total, operands=(earlier, product))
        loop = replace(loop, body=tuple(narrow.get(op, op) for op in loop.body))
        rows.append((replace(total), before.arrange(before.const(0, I32), total.shape), start, total))
        after.emit(Map(result, "add", (initial, after.cast(rows[-1][0], I64)), location=loop.location))
    if after.ops:
        results, initials, carrieds, yields = zip(*rows, strict=True)
        loop = replace(loop, results=results, initial=initials, carried=carrieds, yields=yields)
    return [*before.finish(), loop, *after.finish()]


def _additions(loop: For, value: Value, last: Value) -> list[tuple[Map, Value]]:
    """The additions that lead from a carried value to its yield, each with its product, if nothing else reads them."""
    readers, defined, found = users(loop.body), definitions(loop.body), []
    while value is not last and value not in loop.yields:
        match readers.get(value, []):
            case [Map(function="add") as addition] if addition in loop.body:
                term = defined.get(addition.operands[addition.operands[0] is value])
            case _:
                return []
        widens = isinstance(term, Map) and term.function == "cast" and term.operands[0].dtype == I32
        if not (isinstance(term, Map) and widens and isinstance(defined.get(term.operands[0]), Dot)):
            return []
        found.append((addition, term.operands[0]))
        value = addition.result
    return found if value is last and last not in readers and loop.yields.count(last) == 1 else []
