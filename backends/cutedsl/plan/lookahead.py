"""Finds the work of a recurrence that does not need its state, and that a warpgroup can therefore do ahead of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Set

from tilec.analysis.dataflow import Dataflow, read_after_write
from tilec.backends.cutedsl.targets import Architecture
from tilec.ir import Arrange, Block, Dot, For, Op, Value
from tilec.ir.walk import definitions, free_values, read, results, walk, written

LOOKAHEAD_WARPS = 4


def lookahead_obstacle(dots: Iterable[Dot], architecture: Architecture) -> str | None:
    """For a grid that has `stateless_dots`."""
    for dot in dots:
        if architecture.atom_for(dot).accumulator != "registers":
            return "that takes Hopper's tensor cores"
        if dot.a.dtype.itemsize != 2:
            return f"that takes operands of 16 bits, and those on line {dot.location.line} are {dot.a.dtype.name}"
    return None


def stateless_dots(body: Block) -> frozenset[Value]:
    """The results of the dots that need nothing that is carried, in loops whose other dots do."""
    return frozenset(dot for _, free in _recurrences(body) for dot in free)


def work_ahead(body: Block, dots: Collection[Value]) -> Iterator[tuple[For, list[Op]]]:
    """For each loop with some of these dots: those, and what follows from them without the state.

    A broadcast ends that, as it is cheaper to hand over the vector.
    """
    for loop, _ in _recurrences(body) if dots else ():
        ops, made = list[Op](), set[Value]()
        for op in _stateless_ops(body, loop, dots):
            if _dots([op]) or (not isinstance(op, Arrange) and made.intersection(free_values((op,)))):
                ops.append(op)
                made.update(results(op))
        if ops:
            yield loop, ops


def is_chain(body: Block, dots: Set[Value]) -> bool:
    """Whether one of these waits for another. If none does, the compute role hides them behind its own."""
    dataflow = Dataflow(body)
    return any(len(dataflow.dependents([dot]) & dots) > 1 for dot in dots)


def held_back(body: Block) -> Iterator[tuple[Dot, str]]:
    """The first of each chain of dots that need no state and yet are no `stateless_dots`, with the reason."""
    dataflow, stateless = Dataflow(body), stateless_dots(body)
    for loop in (op for op in walk(body) if isinstance(op, For)):
        dots = [op for op in loop.body if isinstance(op, Dot)]
        tied = dataflow.dependents(_state(body, loop))
        free = [dot for dot in dots if dot.result not in tied]
        left = [dot for dot in free if dot.result not in stateless]
        if not left or len(free) == len(dots) or not is_chain(body, {dot.result for dot in free}):
            continue
        earlier = (op for op in walk(body) if isinstance(op, Dot) and op.result not in definitions((loop,)))
        if product := next((op for op in earlier if left[0].result in dataflow.dependents([op.result])), None):
            yield left[0], f"they take the product of line {product.location.line}, which is made before the loop"
        elif inner := next(filter(_loads_in_a_loop, loop.body[: loop.body.index(left[0])]), None):
            yield left[0], f"they come after the loop of line {inner.location.line}, which loads for the others"


def _dots(ops: Collection[Op]) -> set[Value]:
    return {op.result for op in walk(ops) if isinstance(op, Dot)}


def _recurrences(body: Block) -> list[tuple[For, set[Value]]]:
    """The innermost of the loops that have both kinds of dot, and their stateless ones."""
    loops = [op for op in walk(body) if isinstance(op, For) and len(_dots(op.body)) > 1]
    free = {loop: _dots(_stateless_ops(body, loop, _dots(loop.body))) for loop in loops}
    mixed = {loop for loop in loops if set() < free[loop] < _dots(loop.body)}
    return [(loop, free[loop]) for loop in loops if loop in mixed and mixed.isdisjoint(walk(loop.body))]


def _stateless_ops(body: Block, loop: For, dots: Collection[Value]) -> list[Op]:
    """Those of the loop that need no state and no dots but these."""
    inside = definitions((loop,))
    others = (value for value in _dots(body) if value not in dots or value not in inside)
    tied, free = Dataflow(body).dependents([*_state(body, loop), *others]), []
    for op in loop.body:
        is_tied = written((op,)) or tied.intersection((*free_values((op,)), *definitions((op,))))
        if (is_tied or not _dots([op])) and _loads_in_a_loop(op):
            break  # The loader would wait here for the compute role, which starts only when the work ahead is done.
        if is_tied:
            tied.update(results(op))
        else:
            free.append(op)
    return free


def _state(body: Block, loop: For) -> list[Value]:
    nested = set(walk(loop.body))  # What these carry starts afresh in each iteration.
    loops = (op for op in walk(body) if isinstance(op, For) and _dots(op.body) and op not in nested)
    return [*(value for op in loops for value in op.carried), *read_after_write(body)]


def _loads_in_a_loop(op: Op) -> bool:
    return any(isinstance(each, For) and read((each,)) for each in walk([op]))
