"""Breaks the long lines of generated Python inside their brackets."""

from __future__ import annotations

import re
from collections.abc import Iterator

WIDTH = 120
_INDENT = "    "
# Strings and comments are matched whole, so that nothing in them counts as a bracket or a comma.
_TOKENS = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|#.*|[][(){},]""")


def wrap_lines(source: str) -> str:
    """`source` may have no string that spans lines. A line with no brackets stays as it is."""
    return "\n".join(part for line in source.split("\n") for part in _wrapped(line))


def _wrapped(line: str) -> list[str]:
    if len(line) <= WIDTH or not (brackets := _outer_brackets(line)):
        return [line]
    margin = line[: len(line) - len(line.lstrip())]
    if len(brackets) > 1 and (assignment := re.fullmatch(r"( *[\w, ]+ = )([^#]*)", line)):
        whole = margin + _INDENT + assignment[2]
        if len(whole) <= WIDTH:  # better than to break one operand of an operator
            return [f"{assignment[1]}(", whole, f"{margin})"]
    start, stop = max(brackets, key=lambda span: span[1] - span[0])
    if start == stop:
        return [line]
    inside = _filled(list(_items(line[start:stop])), margin + _INDENT)
    return [line[:start], *(part for row in inside for part in _wrapped(row)), margin + line[stop:]]


def _punctuation(text: str) -> Iterator[tuple[int, str]]:
    """The commas that are outside all brackets, and the outermost brackets themselves."""
    depth = 0
    for token in _TOKENS.finditer(text):
        depth -= token[0] in ")]}"
        if not depth:
            yield token.start(), token[0]
        depth += token[0] in "([{"


def _outer_brackets(line: str) -> list[tuple[int, int]]:
    """Where the contents of each outermost pair begin and end."""
    positions = [position for position, token in _punctuation(line) if token in "([{)]}"]
    return [(opening + 1, closing) for opening, closing in zip(positions[::2], positions[1::2])]


def _items(text: str) -> Iterator[str]:
    """Each keeps its comma."""
    ends = [position + 1 for position, token in _punctuation(text) if token == ","]
    for start, stop in zip([0, *ends], [*ends, len(text)], strict=True):
        if item := text[start:stop].strip():
            yield item


def _filled(items: list[str], margin: str) -> list[str]:
    rows: list[str] = []
    for item in items:
        if rows and len(rows[-1]) + 1 + len(item) <= WIDTH:
            rows[-1] += f" {item}"
        else:
            rows.append(margin + item)
    return rows
