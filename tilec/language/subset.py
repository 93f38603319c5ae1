"""Which of Python's syntax the language has, and what to write in place of the rest."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from tilec.language import limits
from tilec.language.source import Source

_REFUSED: dict[type[ast.AST], tuple[str, str]] = {
    ast.While: ("`while`", "loop with `for i in range(bound)`, and guard the body with `if`"),
    ast.Try: ("`try`", "nothing in a kernel raises: an index out of range loads zero"),
    ast.With: ("`with`", "move it to the Python code that calls the kernel"),
    ast.Raise: ("`raise`", "write tc.require(...) outside the grids, or `assert` inside one"),
    ast.Delete: ("`del`", "remove it: a value is freed after its last use"),
    ast.Global: ("`global`", "pass the value in as an argument, and return the new one"),
    ast.Nonlocal: ("`nonlocal`", "pass the value in as an argument, and return the new one"),
    ast.ClassDef: ("`class`", "use plain functions and tuples"),
    ast.Match: ("`match`", "use `if` and `elif`"),
    ast.Dict: ("a dict", "use a list, a tuple or separate variables"),
    ast.DictComp: ("a dict", "use a list, a tuple or separate variables"),
    ast.Set: ("a set", "use a tuple"),
    ast.SetComp: ("a set", "use a list"),
    ast.JoinedStr: ("an f-string", 'give print its parts one by one: `print("acc", acc)`'),
    ast.NamedExpr: ("`:=`", "assign on a line of its own"),
    ast.Starred: ("unpacking with `*`", "name each item"),
    ast.Yield: ("`yield`", "return a list"),
    ast.YieldFrom: ("`yield`", "return a list"),
    ast.Await: ("`await`", "remove it: the compiler overlaps loads with arithmetic by itself"),
    ast.AsyncFunctionDef: ("`async`", "use a plain `def`"),
    ast.AsyncFor: ("`async`", "use a plain `for`"),
}


def vet(source: Source, roots: Iterable[ast.AST]) -> None:
    """Refuses the first piece of syntax that the language lacks, even in a branch that is never taken."""
    pending = [(root, root, 1) for root in reversed(list(roots))]
    while pending:
        node, place, depth = pending.pop()
        place = node if hasattr(node, "lineno") else place
        if refused := _refusal(node):
            raise source.error(place, f"{refused[0]} is not part of the kernel language", refused[1])
        if depth > limits.SYNTAX_DEPTH:
            message = f"this code is nested more than {limits.SYNTAX_DEPTH} levels deep"
            raise source.error(place, message, "break it up with variables and helpers")
        pending += [(child, place, depth + 1) for child in reversed(list(ast.iter_child_nodes(node)))]


def _refusal(node: ast.AST) -> tuple[str, str] | None:
    if isinstance(node, ast.For) and node.orelse:
        return "`else` after a loop", "put its statements after the loop"
    if isinstance(node, ast.arguments) and (node.vararg or node.kwarg):
        return "`*args` or `**kwargs`", "name each parameter, or take a list"
    if isinstance(node, ast.keyword) and node.arg is None:
        return "unpacking with `**`", "name each argument"
    if isinstance(node, ast.Constant) and isinstance(node.value, (bytes, complex)):
        return f"a {type(node.value).__name__} literal", "use integers and floats"
    return _REFUSED.get(type(node))
