"""Where threads hold copies of a tile that only leads to stores, lets the first of them alone load it.

    w = load_global x[0:+64];  store_global x[0:+64], w + 1      ->      w = load_global x[0:+64], once;  ...

That thread also stores it. So where a grid updates a tensor in place, `barriers` then finds that none is needed.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import LoadGlobal, Plan, StoreGlobal, StoreShared, layout_of
from tilec.backends.cutedsl.plan.layout import WARP
from tilec.ir import Block, Map, Op, Value
from tilec.ir.walk import expand, users, walk, written


def load_once(plan: Plan) -> Plan:
    if plan.atoms:
        return plan
    body, threads = plan.compute.body, plan.compute.warps * WARP
    readers, updated = users(body), written(body)
    only_stored: set[Value] = set()

    def stores(op: Op, value: Value) -> bool:
        if isinstance(op, (StoreGlobal, StoreShared)):
            return op.value is value
        return isinstance(op, Map) and op.result in only_stored

    for op in reversed(list(walk(body))):
        if isinstance(op, (LoadGlobal, Map)) and all(stores(each, op.result) for each in readers.get(op.result, ())):
            only_stored.add(op.result)

    def once(op: Op) -> Block:
        if isinstance(op, LoadGlobal) and op.access.tensor in updated and op.result in only_stored:
            # The lanes that hold copies would share a store to a cluster's blocks.
            layout = layout_of(op.result)
            if layout.holders < threads and layout.lanes == WARP:
                return (replace(op, once=True),)
        return (op,)

    return plan.with_compute(expand(body, once))
