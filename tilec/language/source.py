"""Source text, the functions in it, and the scopes in which their names are looked up."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilec.errors import CompileError, Location


@dataclass(frozen=True, eq=False)
class Source:
    file: str
    lines: Sequence[str]
    imported: dict[str, str] = field(default_factory=dict)  # the text of each `.tile` file that it needs, by name

    def at(self, line: int, column: int, width: int = 1, caller: Location | None = None) -> Location:
        text = self.lines[line - 1].rstrip("\r\n") if 0 < line <= len(self.lines) else ""
        return Location(self.file, line, column, width, text, caller)

    def locate(self, node: Any, caller: Location | None = None) -> Location:
        """Where a node lies, up to the end of its first line."""
        text = self.lines[node.lineno - 1].rstrip("\r\n")
        start = _characters(text, node.col_offset)
        stop = _characters(text, node.end_col_offset) if node.end_lineno == node.lineno else len(text.rstrip())
        return Location(self.file, node.lineno, start, stop - start, text, caller)

    def error(self, node: ast.AST, message: str, hint: str | None = None) -> CompileError:
        return CompileError(message, self.locate(node), hint)


def _characters(text: str, offset: int) -> int:
    """`ast` counts columns in UTF-8 bytes."""
    return offset if text.isascii() else len(text.encode()[:offset].decode(errors="ignore"))


@dataclass(eq=False)
class Scope:
    """Variables by name. A `foreign` scope holds Python's own objects, which are converted when read."""

    variables: dict[str, Any]
    parent: Scope | None = None
    foreign: bool = False
    born: int = -1  # how many regions had been opened when it was made; -1 outside any kernel

    def holder(self, name: str) -> Scope | None:
        scope: Scope | None = self
        while scope and name not in scope.variables:
            scope = scope.parent
        return scope

    def names(self) -> list[str]:
        return [*self.variables, *(self.parent.names() if self.parent else ())]


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    """A kernel's body or a helper, with the scope that it was defined in."""

    node: ast.FunctionDef | ast.Lambda
    source: Source
    scope: Scope
    defaults: Mapping[str, Any] = field(default_factory=dict)
    foreign: bool = False  # the defaults are Python's own objects
    gradient: list[Any] = field(default_factory=list)  # the rule that `tc.gradient` gave it, if any

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "lambda")

    def __repr__(self) -> str:
        return self.name


def parameters_of(node: ast.FunctionDef | ast.Lambda) -> list[ast.arg]:
    return [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]


def defaults_of(node: ast.FunctionDef | ast.Lambda) -> dict[str, ast.expr]:
    arguments = node.args
    positional = zip(reversed([*arguments.posonlyargs, *arguments.args]), reversed(arguments.defaults), strict=False)
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return {parameter.arg: default for parameter, default in (*positional, *keywords) if default}
