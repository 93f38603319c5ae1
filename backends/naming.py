"""Writing Python source in which users' names and text are only ever data."""

from __future__ import annotations

import builtins
import keyword
import math
import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath

from tilec.errors import Location

_PYTHON_NAMES = frozenset((*keyword.kwlist, *keyword.softkwlist, *dir(builtins)))
_LONGEST_NAME = 40
_LONGEST_COMMENT = 110


class Names:
    """Unique ASCII identifiers that resemble the names asked for."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*_PYTHON_NAMES, *reserved}
        self.stems: dict[str, str] = {}  # of each name that was given out, without its number
        self._counts: dict[str, int] = {}
        self._names: dict[Hashable, str] = {}

    def fresh(self, hint: str = "") -> str:
        letters = unicodedata.normalize("NFKD", hint).encode("ascii", "ignore").decode()
        # Leading underscores go, because Python and the DSLs give such names meanings of their own.
        stem = re.sub(r"\W+", "_", letters).strip("_")[:_LONGEST_NAME]
        name = stem = stem if stem[:1].isalpha() else f"v{stem}"
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        self.stems[name] = stem
        return name

    def is_free(self, name: str) -> bool:
        return name not in self._taken

    def of(self, item: Hashable, hint: str | None = None) -> str:
        """The same name each time for one item: a value, a tensor or any key. The hint defaults to its `name`."""
        if item not in self._names:
            self._names[item] = self.fresh(getattr(item, "name", "") if hint is None else hint)
        return self._names[item]


def one_line(text: str) -> str:
    """`text` in printable ASCII, fit to follow a `#`."""
    line = " ".join(text.split()).encode("ascii", "backslashreplace").decode()
    line = re.sub(r"[^ -~]", "?", line).rstrip("\\ ")
    return line if len(line) <= _LONGEST_COMMENT else line[: _LONGEST_COMMENT - 3] + "..."


def source_comment(location: Location) -> str:
    """`# file:line: text`, or nothing for generated code."""
    return f"# {one_line(f'{PurePath(location.file).name}:{location.line}: {location.text}')}" if location.line else ""


def literal(number: bool | int | float) -> str:
    """A number as an operand: it needs no import, and no further brackets."""
    if isinstance(number, float) and not math.isfinite(number):
        return f'float("{number}")'
    text = repr(number)
    return f"({text})" if text.startswith("-") else text


def tuple_of(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


class Writer:
    """Lines of source, indented by the blocks that are open."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0
        self._statements = 0
        self._comment = ""  # the last one that was printed
        self._pending = ""

    def line(self, text: str = "") -> None:
        """Adds one or more lines."""
        if text.strip() and self._pending:
            self._comment, self._pending = self._pending, ""
            self.lines.append("    " * self._depth + self._comment)
        self.lines += ["    " * self._depth + part if part else "" for part in text.split("\n")]
        self._statements += bool(text) and not text.startswith("#")

    def source(self, location: Location) -> None:
        """Comments the next line with its source line, unless the last such comment says the same."""
        if comment := source_comment(location):
            self._pending = comment if comment != self._comment else ""

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """`header` ends with its colon."""
        self.line(header)
        before = self._statements
        self._depth += 1
        yield
        self._pending = ""
        if self._statements == before:
            self.line("pass")
        self._depth -= 1
        if not self._depth:  # the next function names its source afresh
            self._comment = ""

    def text(self) -> str:
        return "\n".join(self.lines) + "\n"
