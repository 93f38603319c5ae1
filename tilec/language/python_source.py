"""Finds the source of a Python function as it was when the function was made.

Python keeps only a function's bytecode, and its file may since have been edited. So a file's text is accepted only if
it compiles to that bytecode, and every text that has been seen is kept.
"""

from __future__ import annotations
import __future__

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tilec.errors import CompileError
from tilec.language.outer import Closure
from tilec.language.source import Source, parameters_of

Node = ast.FunctionDef | ast.Lambda

LIBRARIES = ("torch", "numpy", "triton")  # their functions are never helpers

# Python compiles `module.function()` differently if it sees the import, which it does not in a notebook's cell.
_IGNORED = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR"}

_texts: dict[str, dict[str, None]] = {}  # by file, from the oldest to the newest


def find_source(function: FunctionType) -> tuple[Source, Node]:
    code = function.__code__
    texts = _remember(code.co_filename)
    for text in reversed(texts):
        source, nodes = _parse(code.co_filename, text)
        for node in nodes.get((code.co_firstlineno, code.co_name), ()):
            if _is_body(node, code) and _compiles_to(text, node, code) and _has_annotations(node, function):
                return source, node
    if any(texts):
        raise CompileError(
            f"the source of `{code.co_name}` in {code.co_filename} is not what Python ran",
            hint="if the file has changed since it was imported, reload its module or restart Python",
        )
    raise CompileError(
        f"the source of `{code.co_name}` cannot be read from {code.co_filename}",
        hint="define it with a plain `def`, in a file or a notebook cell",
    )


def remember_helpers(function: FunctionType) -> None:
    """Reads the files of the functions that this one names, directly or through others, before they can be edited."""
    pending: list[tuple[Any, frozenset[str]]] = [(function, frozenset())]  # with the names that its user mentions
    seen = set()
    while pending:
        item, names = pending.pop()
        visit = (id(item), names if isinstance(item, ModuleType) else None)
        if visit in seen:
            continue
        seen.add(visit)
        if isinstance(item, (tuple, list)):
            pending += [(each, names) for each in item]
        elif isinstance(item, ModuleType) and not _in_library(item.__name__):
            pending += [(vars(item).get(name), names) for name in names]
        elif isinstance(item, FunctionType) and not _in_library(item.__module__):
            _remember(item.__code__.co_filename)
            names = frozenset(name for code in _nested(item.__code__) for name in code.co_names)
            pending += [(each, names) for each in _mentioned(item, names)]


def closure_of(function: FunctionType) -> Closure:
    return Closure(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _in_library(module: str | None) -> bool:
    return module == "tilec" or (module or "").partition(".")[0] in LIBRARIES


def _mentioned(function: FunctionType, names: frozenset[str]) -> Iterator[Any]:
    closure = closure_of(function)
    yield from (closure[name] for name in closure)
    yield from (function.__globals__.get(name) for name in names)
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()


def _remember(file: str) -> list[str]:
    linecache.checkcache(file)
    texts = _texts.setdefault(file, {})
    texts["".join(linecache.getlines(file))] = None
    return list(texts)


@lru_cache(maxsize=16)
def _parse(file: str, text: str) -> tuple[Source, dict[tuple[int, str], list[Node]]]:
    """The functions by first line and name, as code objects know them."""
    found: dict[tuple[int, str], list[Node]] = {}
    module = _compile(text, ast.PyCF_ONLY_AST)
    for node in ast.walk(module) if module else ():
        if isinstance(node, Node):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault((first, getattr(node, "name", "<lambda>")), []).append(node)
    return Source(file, text.split("\n")), found


@lru_cache(maxsize=32)
def _compile(text: str, flags: int) -> Any:
    """Nothing runs the result. It is None if the text is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return compile(text, "<source>", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return None


def _is_body(node: Node, code: CodeType) -> bool:
    """Several lambdas may start on one line; the positions of the instructions tell them apart."""
    if isinstance(node, ast.FunctionDef):
        return True
    names = tuple(each.arg for each in parameters_of(node))
    if code.co_varnames[: len(names)] != names:
        return False
    body = node.body
    start, stop = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [((line, column), (last, end)) for line, last, column, end in code.co_positions() if end]
    return any(start <= first and last <= stop for first, last in spans)  # type: ignore[operator]


@lru_cache(maxsize=256)
def _compiles_to(text: str, node: Node, code: CodeType) -> bool:
    module = _compile(text, code.co_flags & __future__.annotations.compiler_flag)
    place = (code.co_firstlineno, code.co_name)
    compiled = [each for each in _nested(module) if (each.co_firstlineno, each.co_name) == place] if module else []
    return any(_is_body(node, each) and _meaning(each) == _meaning(code) for each in compiled)


def _has_annotations(node: Node, function: FunctionType) -> bool:
    """Postponed annotations are evaluated from the text, and are no part of the bytecode."""
    if not function.__code__.co_flags & __future__.annotations.compiler_flag or hasattr(function, "__wrapped__"):
        return True
    for parameter in parameters_of(node):
        kept = function.__annotations__.get(parameter.arg)
        if isinstance(kept, str) and parameter.annotation:
            if ast.dump(ast.parse(kept, mode="eval").body) != ast.dump(parameter.annotation):
                return False
    return True


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _meaning(code: CodeType) -> list[object]:
    """The parameters and the instructions, without what depends on how the code was compiled."""
    instructions: list[dis.Instruction] = []
    index_at = {}  # by byte offset
    for instruction in dis.get_instructions(code):
        index_at[instruction.offset] = len(instructions)
        if instruction.opname not in _IGNORED:
            instructions.append(instruction)

    def operand(instruction: dis.Instruction) -> object:
        if instruction.opcode in dis.hasjrel:
            return index_at[instruction.argval]
        if instruction.opcode in dis.hasconst:
            constant = code.co_consts[instruction.arg or 0]
            if isinstance(constant, CodeType):
                return _meaning(constant)
            return constant if isinstance(constant, frozenset) else repr(constant)  # `repr` tells 1 from 1.0
        return instruction.argval

    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    steps = [(_SYNONYMS.get(each.opname, each.opname), operand(each)) for each in instructions]
    return [parameters, code.co_argcount, *steps]
