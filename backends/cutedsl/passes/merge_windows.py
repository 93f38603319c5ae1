"""Takes a slice of a slice from the whole, as each might be a trip through shared memory and a barrier.

y = window x, 128;  z = window y, 64      ->      z = window x, 192
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.plan import Plan
from tilec.ir import Block, Op, Window
from tilec.ir.walk import definitions, expand


def merge_windows(plan: Plan) -> Plan:
    defined, merged = definitions(plan.compute.body), set()

    def rewrite(op: Op) -> Block:
        while isinstance(op, Window) and isinstance(inner := defined.get(op.operand), Window) and inner.dim == op.dim:
            op = replace(op, operand=inner.operand, offset=inner.offset + op.offset)
            merged.add(inner)
        return (op,)

    body = expand(plan.compute.body, rewrite)
    return plan.with_compute(Dataflow(body).slice(lambda op: op.has_effect)) if merged else plan
