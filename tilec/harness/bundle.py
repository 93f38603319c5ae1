"""Joins the modules of several kernels into one, renaming the helpers that would hide each other."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping


def bundle(sources: Mapping[str, str]) -> str:
    """`sources` are by kernel name. The function that has that name keeps it."""
    trees = {kernel: ast.parse(source) for kernel, source in sources.items()}
    defined = {kernel: _top_level_names(tree) for kernel, tree in trees.items()}
    taken = set(re.findall(r"\w+", "\n".join(sources.values())))
    imports: set[str] = set()
    parts = []
    for kernel, source in sources.items():
        renamed: dict[str, str] = {}
        for name in sorted(defined[kernel] - {kernel}):
            if any(name in names for other, names in defined.items() if other != kernel):
                new = f"{kernel}_{name}"
                while new in taken:
                    new += "_"
                taken.add(renamed.setdefault(name, new))
        lines = _renaming(source, trees[kernel], renamed)
        ours = {line for line in lines if line.startswith(("import ", "from ")) and "(" not in line}
        parts.append(re.sub(r"\n{4,}", "\n\n\n", "\n".join(line for line in lines if line not in imports)).rstrip())
        imports |= ours
    return "\n\n\n".join(parts) + "\n"


def _top_level_names(tree: ast.Module) -> set[str]:
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    assignments = [node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    targets = [node for each in assignments for node in ast.walk(each) if isinstance(node, ast.Name)]
    return names | {node.id for node in targets if isinstance(node.ctx, ast.Store)}


def _renaming(source: str, tree: ast.Module, renamed: Mapping[str, str]) -> list[str]:
    """The source's lines. Editing them in place, and not printing the tree, keeps the comments."""
    lines = source.encode().split(b"\n")  # the tree's columns count bytes
    edits: list[tuple[int, int, str]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            edits.append((node.lineno, node.col_offset, node.id))
        elif isinstance(node, ast.arg):
            edits.append((node.lineno, node.col_offset, node.arg))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            keyword = "def " if isinstance(node, ast.FunctionDef) else "class "
            edits.append((node.lineno, node.col_offset + len(keyword), node.name))
        elif isinstance(node, ast.Global):
            words = re.finditer(rb"[^\s,]+", lines[node.lineno - 1])
            edits += [(node.lineno, word.start(), word[0].decode()) for word in words]
    for number, column, name in sorted(edits, reverse=True):
        if name in renamed:
            line = lines[number - 1]
            lines[number - 1] = line[:column] + renamed[name].encode() + line[column + len(name.encode()) :]
    return [line.decode() for line in lines]
