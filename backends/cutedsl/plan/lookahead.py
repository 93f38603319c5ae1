"""Finds the work of a recurrence that does not need its state, and that a warpgroup can therefore do ahead of it."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tilec.analysis.dataflow import Dataflow, read_after_write
from tilec.backends.cutedsl.targets import Architecture
from tilec.ir import Arrange, Block, Dot, For, Op, Value
from tilec.ir.walk import definitions, free_values, results, walk, written
from tilec.schedule import GridSchedule

LOOKAHEAD_WARPS = 4


def lookahead_obstacle(body: Block, architecture: Architecture, options: GridSchedule) -> str | None:
    if not stateless_dots(body):
        return "no innermost loop has both a dot that needs what it carries and one that does not"
    atoms = {architecture.atom_for(op) for op in walk(body) if isinstance(op, Dot)}
    if any(atom.accumulator != "registers" or atom.dtypes[0].itemsize != 2 for atom in atoms):
        return "that takes Hopper's tensor cores, and operands of 16 bits"
    return "that does not go with ping-pong" if options.pingpong else None


def stateless_dots(body: Block) -> frozenset[Value]:
    """The results of the dots that need nothing that is carried, in innermost loops whose other dots do."""
    found: set[Value] = set()
    for loop in _innermost_loops(body):
        free = _dots(_stateless_ops(body, loop, _dots(loop.body)))
        found |= free if free != _dots(loop.body) else set()
    return frozenset(found)


def work_ahead(body: Block, dots: Collection[Value]) -> Iterator[tuple[For, list[Op]]]:
    """For each loop with some of these dots: those, and what follows from them without the state.

    A broadcast ends that, as it is cheaper to hand over the vector.
    """
    for loop in _innermost_loops(body):
        ops, made = list[Op](), set[Value]()
        for op in _stateless_ops(body, loop, dots):
            if _dots([op]) or (not isinstance(op, Arrange) and made.intersection(free_values((op,)))):
                ops.append(op)
                made.update(results(op))
        if ops:
            yield loop, ops


def _dots(ops: Collection[Op]) -> set[Value]:
    return {op.result for op in walk(ops) if isinstance(op, Dot)}


def _innermost_loops(body: Block) -> list[For]:
    loops = (op for op in walk(body) if isinstance(op, For) and _dots(op.body))
    return [loop for loop in loops if not any(isinstance(op, For) for op in walk(loop.body))]


def _stateless_ops(body: Block, loop: For, dots: Collection[Value]) -> list[Op]:
    """Those of the loop that need no state, no dots but these, and no matrix that is read before the loop."""
    inside = definitions((loop,))
    carried = (value for op in walk(body) if isinstance(op, For) and _dots(op.body) for value in op.carried)
    read = (value for op in walk(body) if op.reads for value in results(op) if len(value.shape) > 1)
    others = (value for value in _dots(body) if value not in dots or value not in inside)
    seeds = [*carried, *others, *(value for value in read if value not in inside), *read_after_write(body)]
    tied, free = Dataflow(body).dependents(seeds), []
    for op in loop.body:
        if written((op,)) or tied.intersection((*free_values((op,)), *definitions((op,)))):
            tied.update(results(op))
        else:
            free.append(op)
    return free
