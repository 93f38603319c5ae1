"""Makes two copies of the compute role take the work loop's iterations in turn.

    for item:                       for item:
        main loop; epilogue             if it is my turn: wait for the baton; main loop; pass it on; epilogue
                                        else: only count the slots that the other copy takes

So one copy's epilogue runs under the other's dots. The baton also keeps a copy from waiting on a slot
more than one phase ahead, which a barrier's single phase bit could not tell from the current one.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl.passes.roles import Pipeline, advance
from tilec.backends.cutedsl.plan import Advance, Arrive, Identity, Ring, Role, Sync, Wait
from tilec.ir import I32, For, If, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import walk


def take_turns(role: Role) -> tuple[Role, list[Pipeline]]:
    work = next(op for op in role.body if isinstance(op, For))
    baton, turns = Ring("baton", 1, role.warps), Ring("turn")
    step, turn = advance(baton), advance(turns)
    waits = [n for n, op in enumerate(work.body) if any(isinstance(each, Wait) for each in walk([op]))]
    first, last = waits[0], waits[-1] + 1
    take, give = Wait(baton, "empty", *step.results), Arrive(baton, "empty", step.results[0])
    # Until all of this copy's warps have passed the baton on, it looks as it will when it has come back.
    mine = (*work.body[:first], Sync(), take, *work.body[first:last], give, *work.body[last:])
    theirs = Dataflow(work.body).slice(lambda op: isinstance(op, Advance) and bool(op.ring.fillers))

    builder = Builder(work.location)
    builder.ops += [step, turn]
    copy = builder.define(Identity(Value(I32, name="copy"), "copy"))
    builder.emit(If((), builder.map("eq", turn.results[0], copy, name="mine"), mine, (), theirs))
    body = tuple(replace(work, body=builder.finish()) if op is work else op for op in role.body)
    return replace(role, body=body, copies=2), [Pipeline(baton, 1, 1), Pipeline(turns, 2, 2)]
