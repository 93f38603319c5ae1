"""Lets a function's statements assign to a name again, as a person would, once its last value is no longer read.

    acc_1 = value(acc_variable)               acc = value(acc_variable)
    acc_2 = mma(a, b, acc_1)          ->      acc = mma(a, b, acc)
    assign(acc_variable, acc_2)               assign(acc_variable, acc)

A block never assigns to a name that it can see outside, because CuTe DSL would then carry that through the block.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from tilec.backends.naming import Names


def reuse_names(function: str, names: Names) -> str:
    """`function` is the source of one function whose values each got a name of their own from `names`."""
    (definition,) = ast.parse(function).body
    assert isinstance(definition, ast.FunctionDef)
    renamer = _Renamer(definition, names)
    renamer.block(definition.body, {argument.arg: argument.arg for argument in definition.args.args})
    lines = function.split("\n")
    for node, name in sorted(renamer.renamed.items(), key=lambda item: -item[0].col_offset):
        line = lines[node.lineno - 1]
        lines[node.lineno - 1] = line[: node.col_offset] + name + line[node.end_col_offset :]
    return "\n".join(lines)


class _Renamer:
    def __init__(self, function: ast.FunctionDef, names: Names) -> None:
        self.names = names
        self.renamed: dict[ast.Name, str] = {}
        self.local = {node.id for node in _names_in(function) if isinstance(node.ctx, ast.Store)}

    def block(self, statements: list[ast.stmt], outside: dict[str, str], index: ast.expr | None = None) -> None:
        """`outside` has the new name for each old one that is bound before the block. `index` is its loop's."""
        last_use = {node.id: position for position, each in enumerate(statements) for node in _names_in(each)}
        bound = dict(outside)
        busy_until = dict.fromkeys(outside.values(), len(statements))  # the last statement that needs each new name

        def bind(target: ast.expr, position: int) -> None:
            for node in _names_in(target):
                if node.id not in bound:
                    free = (name for name in self.candidates(node.id) if busy_until.get(name, -1) <= position)
                    name = bound[node.id] = next(free)
                    # Even a value that is never read keeps its name from the other targets of its statement.
                    needed = len(statements) if target is index else last_use[node.id]
                    busy_until[name] = max(needed, position + 1)
                self.renamed[node] = bound[node.id]

        if index:
            bind(index, -1)
        for position, statement in enumerate(statements):
            match statement:
                case ast.For():
                    self.read(statement.iter, bound)
                    self.block(statement.body, bound, statement.target)
                case ast.If() | ast.While():
                    self.read(statement.test, bound)
                    self.block(statement.body, bound)
                    self.block(statement.orelse, bound)
                case ast.Assign(targets=[target]):
                    self.read(statement.value, bound)
                    bind(target, position)
                case _:
                    self.read(statement, bound)

    def read(self, tree: ast.AST, bound: dict[str, str]) -> None:
        for node in _names_in(tree):
            assert isinstance(node.ctx, ast.Load), f"{node.id} is assigned by a kind of statement that is not known"
            self.renamed[node] = bound.get(node.id, node.id)

    def candidates(self, name: str) -> Iterator[str]:
        """The names with its stem, but not those of globals. A name that was not made by `names` stays."""
        stem = self.names.stems.get(name)
        if stem is None:
            yield name
            return
        for candidate in itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1))):
            is_ours = candidate in self.local and candidate in self.names.stems
            if is_ours or self.names.is_free(candidate):
                yield candidate


def _names_in(tree: ast.AST) -> Iterator[ast.Name]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Name))
