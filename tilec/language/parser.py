"""Parses a `.tile` file with lark into Python's own `ast` nodes, so that the checker reads one kind of tree."""

from __future__ import annotations

import ast
import keyword
import sys
import unicodedata
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import lark
from lark import Lark, Token, v_args
from lark.exceptions import UnexpectedInput, VisitError
from lark.lark import PostLex
from lark.visitors import Transformer_NonRecursive

from tilec.cache import cached_file
from tilec.errors import CompileError
from tilec.language import limits
from tilec.language.grammar import GRAMMAR
from tilec.language.source import Source
from tilec.language.subset import vet

Node = TypeVar("Node", bound=ast.AST)

_BINARY = {
    **{"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv, "%": ast.Mod, "**": ast.Pow},
    **{"@": ast.MatMult, "&": ast.BitAnd, "|": ast.BitOr, "^": ast.BitXor, "<<": ast.LShift, ">>": ast.RShift},
}
_UNARY = {"+": ast.UAdd, "-": ast.USub, "~": ast.Invert, "not": ast.Not}
_COMPARATORS = {
    **{"<": ast.Lt, ">": ast.Gt, "<=": ast.LtE, ">=": ast.GtE, "==": ast.Eq, "!=": ast.NotEq},
    **{"in": ast.In, "not in": ast.NotIn, "is": ast.Is, "is not": ast.IsNot},
}
_WORDS = {"pass": ast.Pass, "break": ast.Break, "continue": ast.Continue}
_SINGLETONS = {"None": None, "True": True, "False": False, "...": ...}


class _Malformed(Exception):
    """Text that the grammar lets through and Python's would not."""

    def __init__(self, line: int | None, column: int | None, message: str = "invalid syntax") -> None:
        self.line, self.column, self.message = line or 1, column or 1, message


class _Indentation(PostLex):
    """Makes blocks of indentation, and drops line ends inside brackets."""

    always_accept = ("_NEWLINE",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        indents, brackets = [""], 0
        for number, token in enumerate(stream):
            if not number and token.type != "_NEWLINE" and token.column != 1:
                raise _Malformed(token.line, token.column, "the first line is indented")
            if token.type != "_NEWLINE":
                brackets += (token in ("(", "[")) - (token in (")", "]"))
                if brackets + len(indents) > limits.SYNTAX_DEPTH:
                    message = f"this code is nested more than {limits.SYNTAX_DEPTH} levels deep"
                    raise _Malformed(token.line, token.column, message)
                yield token
            elif not brackets:
                yield token
                yield from self._changes(indents, token)

    def _changes(self, indents: list[str], token: Token) -> Iterator[Token]:
        indent = token.rpartition("\n")[2].rpartition("\f")[2]
        if indent != indents[-1] and indent.startswith(indents[-1]):
            indents.append(indent)
            yield Token.new_borrow_pos("_INDENT", indent, token)
        elif indent not in indents:
            raise _Malformed(token.end_line, token.end_column, "the indentation matches no enclosing block")
        while indent != indents[-1]:
            indents.pop()
            yield Token.new_borrow_pos("_DEDENT", indent, token)


@v_args(meta=True)
class _ToAst(Transformer_NonRecursive[Token, ast.Module]):
    """One method for each rule of the grammar."""

    def __init__(self, source: Source) -> None:
        super().__init__(visit_tokens=False)
        self.lines = source.lines

    def _offset(self, line: int, column: int) -> int:
        text = self.lines[line - 1]
        return column - 1 if text.isascii() else len(text[: column - 1].encode())

    def _at(self, meta: Any, node: Node) -> Node:
        vars(node).update(
            lineno=meta.line,
            col_offset=self._offset(meta.line, meta.column),
            end_lineno=meta.end_line,
            end_col_offset=self._offset(meta.end_line, meta.end_column),
        )
        return node

    def _compound(self, meta: Any, node: Node, last: ast.stmt) -> Node:
        vars(node).update(lineno=meta.line, col_offset=self._offset(meta.line, meta.column))
        vars(node).update(end_lineno=last.end_lineno, end_col_offset=last.end_col_offset)
        return node

    def module(self, meta: Any, items: list[Any]) -> ast.Module:
        return ast.Module(items, [])

    def suite(self, meta: Any, items: list[Any]) -> list[Any]:
        return items

    parameters = lambda_parameters = suite

    def group(self, meta: Any, items: list[Any]) -> Any:
        return items[0]

    decorator = marker = group

    def expression_statement(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Expr(items[0]))

    def assignment(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Assign([_target(each) for each in items[:-1]], items[-1]))

    def augmented(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.AugAssign(_target(items[0], single=True), _BINARY[items[1][:-1]](), items[2]))

    def annotated(self, meta: Any, items: list[Any]) -> ast.AST:
        target = _target(items[0], single=True)
        return self._at(meta, ast.AnnAssign(target, items[1], items[2], int(isinstance(target, ast.Name))))

    def return_(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Return(items[0]))

    def word(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, _WORDS[items[0]]())

    def assert_(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Assert(*items))

    def import_(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Import(items))

    def import_from(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.ImportFrom(items[1], items[2:], int(items[0] is not None)))

    def beside(self, meta: Any, items: list[Any]) -> bool:
        return True

    def alias(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.alias(items[0], items[1] and _identifier(items[1])))

    def everything(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.alias("*"))

    def dotted(self, meta: Any, items: list[Any]) -> str:
        return ".".join(map(_identifier, items))

    def header(self, meta: Any, items: list[Any]) -> tuple[Any, ...]:
        return meta, _identifier(items[0]), _arguments(items[1]), items[2]

    def function(self, meta: Any, items: list[Any]) -> ast.AST:
        *decorators, (place, name, arguments, returns), body = items
        node = ast.FunctionDef(name, arguments, body, decorators, returns, None)
        vars(node)["type_params"] = []  # a field since Python 3.12
        return self._compound(place, node, body[-1])

    def parameter(self, meta: Any, items: list[Any]) -> tuple[ast.arg, ast.expr | None]:
        name, annotation, default = items
        node = self._at(name, ast.arg(_identifier(name), annotation))
        if annotation:
            node.end_lineno, node.end_col_offset = annotation.end_lineno, annotation.end_col_offset
        return node, default

    def lambda_parameter(self, meta: Any, items: list[Any]) -> tuple[ast.arg, ast.expr | None]:
        return self._at(items[0], ast.arg(_identifier(items[0]))), items[1]

    def conditional(self, meta: Any, items: list[Any]) -> ast.AST:
        test, body, rest = items
        otherwise: list[ast.stmt] = [rest] if isinstance(rest, ast.If) else rest or []
        return self._compound(meta, ast.If(test, body, otherwise), (otherwise or body)[-1])

    def loop(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._compound(meta, ast.For(_target(items[0]), items[1], items[2], []), items[2][-1])

    def choice(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.IfExp(items[1], items[0], items[2]))

    def lambda_(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Lambda(_arguments(items[0]), items[1]))

    def disjunction(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.BoolOp(ast.Or(), items))

    def conjunction(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.BoolOp(ast.And(), items))

    def comparison(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Compare(items[0], items[1::2], items[2::2]))

    def comparator(self, meta: Any, items: list[Any]) -> ast.AST:
        return _COMPARATORS[" ".join(items)]()

    def unary(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.UnaryOp(_UNARY[items[0]](), items[1]))

    def binary(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.BinOp(items[0], _BINARY[items[1]](), items[2]))

    def attribute(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Attribute(items[0], _identifier(items[1]), ast.Load()))

    def subscript(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Subscript(items[0], items[1], ast.Load()))

    def slice_(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Slice(*items))

    def call(self, meta: Any, items: list[Any]) -> ast.AST:
        function, *arguments = items
        keywords = [each for each in arguments if isinstance(each, ast.keyword)]
        count = len(arguments) - len(keywords)
        if arguments[count:] != keywords:
            raise _Malformed(meta.line, meta.column)
        return self._at(meta, ast.Call(function, arguments[:count], keywords))

    def keyword(self, meta: Any, items: list[Any]) -> ast.AST:
        if not isinstance(items[0], ast.Name):
            raise _Malformed(meta.line, meta.column)
        return self._at(meta, ast.keyword(items[0].id, items[1]))

    def name(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Name(_identifier(items[0]), ast.Load()))

    def number(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Constant(_literal(items[0])))

    def string(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Constant("".join(map(_literal, items)), "u" if items[0][0] == "u" else None))

    def singleton(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Constant(_SINGLETONS[items[0]]))

    def tuple_(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.Tuple(items, ast.Load()))

    def list_(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.List(items, ast.Load()))

    def comprehension(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.ListComp(items[0], items[1:]))

    def generator(self, meta: Any, items: list[Any]) -> ast.AST:
        return self._at(meta, ast.GeneratorExp(items[0], items[1:]))

    def clause(self, meta: Any, items: list[Any]) -> ast.AST:
        return ast.comprehension(_target(items[0]), items[1], items[2:], 0)


def _identifier(token: Token) -> str:
    if not token.isidentifier() or keyword.iskeyword(token):
        raise _Malformed(token.line, token.column)
    return unicodedata.normalize("NFKC", token.value)


def _literal(token: Token) -> Any:
    try:
        return ast.literal_eval(token.value)
    except (SyntaxError, ValueError):
        raise _Malformed(token.line, token.column) from None


def _target(node: Any, single: bool = False) -> Any:
    if isinstance(node, (ast.Tuple, ast.List)) and not single:
        for item in node.elts:
            _target(item)
    elif not isinstance(node, (ast.Name, ast.Subscript, ast.Attribute)):
        raise _Malformed(node.lineno, node.col_offset + 1)
    node.ctx = ast.Store()
    return node


def _arguments(items: list[Any]) -> ast.arguments:
    found, starred = ast.arguments([], [], None, [], [], None, []), False
    for item in items:
        if isinstance(item, Token):
            if starred or (item is items[-1] if item == "*" else found.posonlyargs or not found.args):
                raise _Malformed(item.line, item.column)
            starred = item == "*"
            if not starred:
                found.posonlyargs, found.args = found.args, []
        elif starred:
            found.kwonlyargs.append(item[0])
            found.kw_defaults.append(item[1])
        elif found.defaults and not item[1]:
            raise _Malformed(item[0].lineno, item[0].col_offset + 1)
        else:
            found.args.append(item[0])
            found.defaults += [item[1]] if item[1] else []
    return found


@cache
def _lark() -> Lark:
    """Building the tables takes half a second, and reading them back a twentieth of that."""

    def build(path: Path) -> None:
        options = {"start": "module", "parser": "lalr", "lexer": "basic", "propagate_positions": True}
        with path.open("wb") as file:
            Lark(GRAMMAR, postlex=_Indentation(), **options).save(file)

    key = (GRAMMAR, Path(__file__).read_bytes(), lark.__version__, sys.version)
    with cached_file(key, ".lark", build).open("rb") as file:
        return Lark.load(file)


def parse(source: Source) -> ast.Module:
    text = "\n".join(source.lines) + "\n"
    with warnings.catch_warnings(action="ignore"):  # of unknown escapes, which docstrings are full of
        try:
            module = _ToAst(source).transform(_lark().parse(text))
        except (UnexpectedInput, _Malformed, VisitError) as error:
            cause = error.orig_exc if isinstance(error, VisitError) else error
            if not isinstance(cause, (UnexpectedInput, _Malformed)):
                raise
            raise _diagnosis(source, text, cause) from None
    vet(source, module.body)
    return module


def _diagnosis(source: Source, text: str, error: UnexpectedInput | _Malformed) -> CompileError:
    """Python's parser, which runs nothing, has the better words for a mistake and knows the syntax that we lack."""
    message = getattr(error, "message", "this syntax is not part of the kernel language")
    place = source.at(max(error.line, 1), max(error.column, 1) - 1)
    if "nested" in message:
        return CompileError(message, place, "break it up with variables and helpers")
    try:
        vet(source, ast.parse(text).body)
    except CompileError as refusal:
        return refusal
    except SyntaxError as mistake:
        message = mistake.msg
        if mistake.lineno:
            place = source.at(mistake.lineno, max(mistake.offset or 1, 1) - 1)
    except (ValueError, MemoryError, RecursionError):
        pass
    return CompileError(message, place, "a .tile file is written in Python's syntax")
