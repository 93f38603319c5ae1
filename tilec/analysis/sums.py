"""Takes an index apart into terms and a constant, so that two indices can be compared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tilec.analysis.bounds import Bounds
from tilec.ir import Const, Map, Op, Value

MOST_TERMS = 64  # that are looked at, as a sum may share its parts many times over


class Sum(NamedTuple):
    """An integer as other ones, each with its factor, and a constant."""

    terms: frozenset[tuple[Value, int]]
    constant: int


def as_sum(value: Value, defined: Mapping[Value, Op], bounds: Bounds, grain: int = 0) -> Sum:
    """A term that is known to be a multiple of a `grain` is not taken apart, as less may be known of its parts."""
    factors: Counter[Value] = Counter()
    pending, total = [(value, 1)], 0
    for _ in range(MOST_TERMS):
        if not pending:
            break
        term, sign = pending.pop()
        op = defined.get(term)
        if (constant := int(op.value) if isinstance(op, Const) else bounds.constant(term)) is not None:
            total += sign * constant
        elif isinstance(op, Map) and op.function in ("add", "sub") and (not grain or bounds.multiple(term) % grain):
            pending += [(op.operands[0], sign), (op.operands[1], sign if op.function == "add" else -sign)]
        elif isinstance(op, Map) and bounds.is_exact_cast(op) and not grain:
            pending.append((op.operands[0], sign))
        else:
            factors[term] += sign
    for term, sign in pending:
        factors[term] += sign
    return Sum(frozenset(pair for pair in factors.items() if pair[1]), total)
