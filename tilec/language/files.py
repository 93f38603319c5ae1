"""Reads `.tile` files. Nothing in one is executed: its top level is imports, constants and functions."""

from __future__ import annotations

import ast
import codecs
import difflib
import io
import os
import re
import tokenize
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from tilec.errors import CompileError
from tilec.language import limits
from tilec.language.attributes import package_member
from tilec.language.builtins import PACKAGE
from tilec.language.context import Context, Frame
from tilec.language.definition import Definition
from tilec.language.expressions import assign, define, evaluate, keywords_of
from tilec.language.lists import afford_walk
from tilec.language.signature import define_kernel, evaluate_annotations
from tilec.language.source import Function, Scope, Source
from tilec.language.surface import Builtin
from tilec.language.values import Package

FORMAT_VERSION = 1
_VERSION_LINE = re.compile(r"#\s*tilec\s*:\s*(?:version\s*)?(\d{1,9})\s*")


def load_file(path: str | os.PathLike[str]) -> dict[str, Definition]:
    """The kernels of a file, by name and in order."""
    name = os.fspath(path)
    return load_text(_read(name), name)


def load_text(text: str, filename: str = "<text>", imported: Mapping[str, str] | None = None) -> dict[str, Definition]:
    """`imported` has the texts of files that it imports, by name. Any other is read from beside `filename`."""
    return _Loader(dict(imported or {})).load(text, filename)[0]


@dataclass
class _Loader:
    """Loads a file and those that it imports, each once."""

    texts: dict[str, str]
    scopes: dict[str, dict[str, Any]] = field(default_factory=dict)
    loading: list[str] = field(default_factory=list)

    def load(self, text: str, filename: str) -> tuple[dict[str, Definition], dict[str, Any]]:
        """The file's kernels, and all its names."""
        _check_size(filename, len(text))
        source = Source(filename, re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), self.texts)
        _check_version(source)
        module = _parsed(filename, tuple(source.lines))
        scope = Scope({})
        cx = Context(Frame(source, scope), module)
        kernels: dict[str, Definition] = {}
        self.loading.append(Path(filename).name)
        for node in module.body:
            with cx.at(node):
                if isinstance(node, ast.ImportFrom) and node.level:
                    scope.variables |= self.names_from(cx, node, filename)
                elif definition := _top_level(cx, node):
                    if definition.name in kernels:
                        raise cx.error(f"two kernels are called `{definition.name}`", "rename one")
                    kernels[definition.name] = definition
        self.loading.pop()
        return kernels, scope.variables

    def names_from(self, cx: Context, node: ast.ImportFrom, importer: str) -> dict[str, Any]:
        name = f"{node.module}.tile"
        path = os.path.join(os.path.dirname(importer), name)
        if name in self.loading:
            circle = " imports ".join([*self.loading[self.loading.index(name) :], name])
            raise cx.error(f"the import is circular: {circle}", "move what they share to another file")
        if len(self.loading) > limits.IMPORT_DEPTH:
            raise cx.error(f"imports are nested more than {limits.IMPORT_DEPTH} deep")
        if name not in self.texts:
            if not os.path.isfile(path):
                raise cx.error(f"there is no file {path}", "a .tile file can import from the .tile files beside it")
            self.texts[name] = _read(path)
        if name not in self.scopes:
            self.scopes[name] = self.load(self.texts[name], path)[1]
        known = self.scopes[name]
        found: dict[str, Any] = {}
        for alias in node.names:
            if alias.name == "*":
                found |= {each: item for each, item in known.items() if not each.startswith("_")}
            elif alias.name in known:
                found[alias.asname or alias.name] = known[alias.name]
            else:
                similar = difflib.get_close_matches(alias.name, known, n=1)
                raise cx.error(f"{name} has no `{alias.name}`", f"did you mean `{similar[0]}`?" if similar else None)
        return found


@lru_cache(maxsize=32)  # Several files import the same one.
def _parsed(filename: str, lines: tuple[str, ...]) -> ast.Module:
    from tilec.language.parser import parse  # lark is not needed by those who only decorate functions

    return parse(Source(filename, lines))


def _read(name: str) -> str:
    try:
        with open(name, "rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise CompileError(f"cannot read {name}: {error.strerror}", hint="check the path") from None
    _check_size(name, len(data))
    return _decode(name, data)


def _check_size(name: str, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise CompileError(f"{name} is larger than {limits.FILE_BYTES // 1024} KiB", hint="split it into several files")


def _decode(name: str, data: bytes) -> str:
    encoding = "utf-8"
    for marks, marked in (
        ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
        ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ):
        if data.startswith(marks):
            encoding = marked
            break
    else:
        try:
            encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        except SyntaxError:
            pass
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        lines = data[: error.start].decode(encoding, errors="replace").split("\n")
        place = Source(name, data.decode(encoding, errors="replace").split("\n")).at(len(lines), len(lines[-1]))
        raise CompileError(
            f"this is not {encoding.removesuffix('-sig')} text", place, "save the file as UTF-8"
        ) from None
    except (LookupError, UnicodeError):
        raise CompileError(f"{name} is not {encoding} text", hint="save the file as UTF-8") from None


def _check_version(source: Source) -> None:
    """The comments that open a file may say `# tilec: 1`. Without that, it is version 1."""
    for number, line in enumerate(source.lines, 1):
        if line.strip() and not line.lstrip().startswith("#"):
            return
        found = _VERSION_LINE.fullmatch(line.strip())
        if found and not 1 <= int(found[1]) <= FORMAT_VERSION:
            message = (
                f"the file is in version {found[1]} of the language, and this tilec reads version {FORMAT_VERSION}"
            )
            raise CompileError(message, source.at(number, 0, len(line)), "upgrade tilec")


def _top_level(cx: Context, node: ast.stmt) -> Definition | None:
    if isinstance(node, ast.FunctionDef):
        return _function(cx, node)
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        _import(cx, node)
    elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
        item = evaluate(cx, node.value)
        afford_walk(cx, item)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            assign(cx, target, item)
    elif not isinstance(node, ast.Pass) and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        raise cx.error(
            "the top level of a .tile file holds only `import tilec`, constants and functions",
            "the file is never executed; call its kernels from Python, through tilec.load",
        )
    return None


def _import(cx: Context, node: ast.Import | ast.ImportFrom) -> None:
    variables = cx.frame.scope.variables
    for alias in node.names:
        module = node.module if isinstance(node, ast.ImportFrom) else alias.name
        if module == "__future__":
            continue
        if module != "tilec":
            hint = "write `from .name import ...` for a .tile file beside this one, or put the kernel in a .py file"
            raise cx.error(f"a .tile file can import only tilec, not `{module}`", hint)
        if alias.name == "*":
            variables.update(PACKAGE)
        else:
            member = Package() if isinstance(node, ast.Import) else package_member(cx, alias.name)
            variables[alias.asname or alias.name] = member


def _function(cx: Context, node: ast.FunctionDef) -> Definition | None:
    function, is_kernel = define(cx, node), False
    examples: list[tuple[dict[str, Any], Any]] = []
    for decorator in node.decorator_list:
        with cx.at(decorator):
            callee = evaluate(cx, decorator.func if isinstance(decorator, ast.Call) else decorator)
            if callee == Builtin("kernel") and not isinstance(decorator, ast.Call) and not is_kernel:
                is_kernel = True
            elif callee == Builtin("example") and isinstance(decorator, ast.Call) and not decorator.args and is_kernel:
                examples.append((keywords_of(cx, decorator), cx.location))
            elif callee == Builtin("gradient") and isinstance(decorator, ast.Call) and len(node.decorator_list) == 1:
                helpers = [evaluate(cx, argument) for argument in decorator.args]
                if len(helpers) != 1 or decorator.keywords or not isinstance(helpers[0], Function):
                    hint = "name a plain `def` from above: `@tc.gradient(helper)`"
                    raise cx.error("tc.gradient takes one helper", hint)
                helpers[0].gradient.append(function)
            else:
                hint = "a kernel has `@tc.kernel`, and below it any number of `@tc.example(name=value, ...)`"
                raise cx.error("this decorator cannot be used here", hint)
    afford_walk(cx, (*function.defaults.values(), *(tuple(settings.values()) for settings, _ in examples)))
    definition = define_kernel(function, evaluate_annotations(cx, node), examples) if is_kernel else None
    cx.frame.scope.variables[node.name] = definition or function
    return definition
