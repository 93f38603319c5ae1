"""The text of the device functions that an emitted module needs."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

MODULES = (
    "source_lines",
    "scalars",
    "tiles",
    "nibbles",
    "tile_order",
    "roles",
    "collectives",
    "memory",
    "shared",
    "cp_async",
    "tma",
    "hopper",
    "mma_sync",
    "blackwell",
    "pipelines",
    "launching",
)
IMPORTS = """\
import itertools
import linecache
import math
import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from types import FrameType
from typing import Any

import cutlass
import cutlass.cute as cute
import numpy as np
import torch
from cutlass import BFloat16, Boolean, Float8E4M3FN, Float8E5M2, Float8E8M0FNU, Float16, Float32
from cutlass import Int8, Int16, Int32, Int64, Uint8
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, cf, llvm, scf
from cutlass._mlir_helpers.op import loc_transform
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
"""


@dataclass(frozen=True)
class _Definition:
    text: str
    needs: frozenset[str]


def _names_in(tree: ast.AST) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))


@cache
def _definitions() -> dict[str, _Definition]:
    found = {}
    for module in MODULES:
        source = (Path(__file__).parent / "device" / f"{module}.py").read_text()
        lines = source.splitlines()
        for node in ast.parse(source).body:
            if isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Assign)):
                name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
                first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
                while lines[first - 1].startswith("#"):
                    first -= 1
                text = "\n".join(line.partition("  # type: ignore")[0] for line in lines[first : node.end_lineno])
                assert name not in found, f"two device modules define {name}"
                found[name] = _Definition(text, _names_in(node))
    return found


@cache
def reserved_names() -> frozenset[str]:
    imported = (alias.asname or alias.name for node in ast.parse(IMPORTS).body for alias in node.names)  # type: ignore[attr-defined]
    return frozenset((*imported, *_definitions()))


def library_for(code: str) -> str:
    """The definitions that `code` uses, directly or not, in their order."""
    definitions = _definitions()
    needed: set[str] = set()
    fresh = definitions.keys() & _names_in(ast.parse(code))
    while fresh:
        needed |= fresh
        fresh = {name for each in fresh for name in definitions[each].needs if name in definitions} - needed
    texts = [definition.text for name, definition in definitions.items() if name in needed]
    gaps = ["\n" if "\n" not in text + following else "\n\n\n" for text, following in zip(texts, [*texts[1:], "\n"])]
    return "".join(text + gap for text, gap in zip(texts, gaps))


def imports_for(code: str) -> str:
    """The lines of `IMPORTS`, with only the names that `code` mentions."""
    words, lines = set(re.findall(r"\w+", code)), []
    for line in IMPORTS.splitlines():
        start, _, listed = line.rpartition("import ")
        if used := [name for name in listed.split(", ") if not words.isdisjoint(name.split()[-1:])]:
            lines.append(f"{start}import {', '.join(used)}")
        elif not line:
            lines.append("")
    return "\n".join(lines) + "\n"
