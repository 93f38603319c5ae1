"""The Mamba-2 scan with the statements of its loops in other orders, beside the order in which it is written.

Every order is a copy of the library's source, so none has a stored schedule.
"""

from __future__ import annotations

import ast
import random
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import tilec as tc
from tilec.cache import cached_file
from tilec.harness.bench import Case, Inputs, Peer
from tilec.kernels.benchmarks import scan
from tilec.runtime.arguments import Call
from tilec.runtime.guards import Run
from tilec.runtime.kernel import substituting
from tilec.runtime.operators import allocate_results

_WRITTEN = "as written"
# Each order picks the next statement from the positions of those that may come next.
ORDERS: dict[str, Callable[[list[int]], int]] = {
    _WRITTEN: min,
    "last first": max,
    "shuffled": lambda ready: random.Random(sum(ready)).choice(ready),
}


def cases() -> list[Case]:
    return [case(shape, order) for shape in scan.MODELS for order in ORDERS if order != _WRITTEN]


def case(shape: scan.Shape, order: str) -> Case:
    usual = scan.case(shape)
    peer = Peer(f"tilec, {_WRITTEN}", partial(_setup, usual, _WRITTEN), compile_parts=1)
    return replace(usual, name=f"{usual.name} {order}", ours=partial(_setup, usual, order), peers=(peer,))


def reordered(source: str, order: str) -> str:
    """The source with the body of each loop in another order that has the same meaning."""
    tree = ast.parse(source)
    for loop in ast.walk(tree):
        if isinstance(loop, ast.For):
            loop.body = _sorted(loop.body, ORDERS[order])
    return ast.unparse(tree) + "\n"


def _sorted(body: list[ast.stmt], pick: Callable[[list[int]], int]) -> list[ast.stmt]:
    waiting, placed = list(range(len(body))), []
    while waiting:
        ready = [at for at in waiting if not any(_conflict(body[each], body[at]) for each in waiting if each < at)]
        chosen = pick(ready)
        waiting.remove(chosen)
        placed.append(body[chosen])
    return placed


def _conflict(first: ast.stmt, second: ast.stmt) -> bool:
    return bool(_written(first) & _names(second) or _written(second) & _names(first))


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _written(statement: ast.stmt) -> set[str]:
    """The names that a statement assigns, and the tensors that it stores to."""
    targets = (each for each in ast.walk(statement) if isinstance(getattr(each, "ctx", None), ast.Store))
    return {name for each in targets for name in _names(each.value if isinstance(each, ast.Subscript) else each)}


@cache
def _kernel(path: Path, name: str, order: str) -> tc.Kernel:
    source = reordered(path.read_text(encoding="utf-8"), order)
    return tc.load(cached_file([source], ".tile", lambda draft: draft.write_text(source, encoding="utf-8")))[name]


def _setup(usual: Case, order: str, inputs: Inputs) -> Callable[[], Any]:
    """The copy is given the arguments that the library's function gives its own kernel."""
    calls = []

    def record(call: Call) -> Run:
        calls.append(call)
        return lambda *arguments: allocate_results(call.program, arguments)

    with substituting(record):
        usual.ours(inputs)()
    (call,) = calls
    return partial(_kernel(Path(call.definition.location.file), call.definition.name, order), **call.named)
