"""Imports point one way. Those inside functions and under `TYPE_CHECKING` count too."""

import ast
import graphlib
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRONT_END = ("tilec.language", "tilec.ir", "tilec.analysis", "tilec.passes")
ON_TOP = ("tilec.runtime", "tilec.harness", "tilec.kernels")
CUTEDSL = "tilec.backends.cutedsl"


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "tilec" else ("tilec", *parts)).removesuffix(".__init__")


@cache
def imports():
    paths = [path for folder in ("tilec", "backends", "kernels") for path in (ROOT / folder).rglob("*.py")]
    files = {module_name(path): path for path in paths}

    def imported(node):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "this test follows only absolute imports"
            members = [f"{node.module}.{each.name}" for each in node.names]
            return [member if member in files else node.module for member in members]
        return [each.name for each in node.names] if isinstance(node, ast.Import) else []

    return {
        name: {each for node in ast.walk(ast.parse(path.read_text())) for each in imported(node) if each in files}
        for name, path in files.items()
    }


def inside(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def test_there_is_no_cycle():
    assert f"{CUTEDSL}.plan" in imports()[f"{CUTEDSL}.planner"]
    graphlib.TopologicalSorter(imports()).prepare()  # which raises with the cycle


@pytest.mark.parametrize(
    ("lower", "higher"),
    [
        (["tilec.ir"], ["tilec.language", "tilec.analysis", "tilec.passes"]),
        (["tilec.analysis"], ["tilec.language", "tilec.passes"]),
        (FRONT_END, ["tilec.backends", *ON_TOP]),
        (["tilec.backends"], ["tilec.language", *ON_TOP]),
        ([f"{CUTEDSL}.targets"], [f"{CUTEDSL}.plan", f"{CUTEDSL}.passes"]),
        ([f"{CUTEDSL}.plan"], [f"{CUTEDSL}.passes"]),
        ([f"{CUTEDSL}.plan", f"{CUTEDSL}.passes"], [f"{CUTEDSL}.emit", f"{CUTEDSL}.tuning"]),
        ([f"{CUTEDSL}.emit"], [f"{CUTEDSL}.passes", f"{CUTEDSL}.tuning"]),
    ],
)
def test_a_layer_imports_none_above_it(lower, higher):
    edges = [(name, each) for name, imported in imports().items() if inside(name, lower) for each in imported]
    assert edges and [edge for edge in edges if inside(edge[1], higher)] == []
