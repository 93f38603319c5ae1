"""A generated module reads as one that a person wrote."""

import ast
import re
import textwrap
from functools import cache

import pytest

from tests.cutedsl.compiled import scheduled
from tilec.backends import cutedsl
from tilec.backends.cutedsl.emit.module import ENTRY_HEADING, LIBRARY_HEADING
from tilec.backends.cutedsl.emit.renaming import reuse_names
from tilec.backends.naming import Names

each_kernel = pytest.mark.parametrize(
    "case",
    [
        ("kernels/matmul.tile", "matmul"),
        ("kernels/matmul.tile", "matmul", "sm_100a"),
        ("kernels/gdn_decode.tile", "gdn_decode"),
        ("kernels/mamba2.tile", "mamba2"),
        ("examples/flash_attention.tile", "flash_attention"),
    ],
    ids=lambda case: "-".join(case[1:]),
)


@cache
def module(case):
    return cutedsl.emit(*scheduled(*case))


def kernel_nodes(case):
    return list(ast.walk(ast.parse(module(case).partition(LIBRARY_HEADING)[0])))


@each_kernel
def test_the_kernel_comes_before_its_library(case):
    text = module(case)
    assert text.rindex("@cute.kernel") < text.index(LIBRARY_HEADING) < text.index(ENTRY_HEADING)


@each_kernel
def test_few_values_are_nameless(case):
    assigned = [
        node.id for node in kernel_nodes(case) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
    nameless = [name for name in assigned if re.fullmatch(r"(v|result)(_\d+)?", name)]
    assert 10 * len(nameless) < len(assigned)


@each_kernel
def test_no_arithmetic_is_an_identity(case):
    identities = {ast.Add: ("0", "Int64(0)"), ast.Mult: ("1", "Int64(1)"), ast.BitAnd: ("True",), ast.BitOr: ("False",)}
    operations = [node for node in kernel_nodes(case) if isinstance(node, ast.BinOp)]
    assert operations
    for node in operations:
        neutral = identities.get(type(node.op), ())
        assert ast.unparse(node.left) not in neutral and ast.unparse(node.right) not in neutral, ast.unparse(node)


def test_the_tile_order_and_each_division_are_one_call():
    kernels = module(("examples/flash_attention.tile", "flash_attention")).partition(LIBRARY_HEADING)[0]
    assert kernels.count("tile_order(") == kernels.count("fast_divide(") == 1  # though two roles need them
    assert "shr(" not in kernels


def renamed(body):
    names = Names(["f"])
    for name in set(re.findall(r"\b[xk](?:_\d)?\b", body)):
        names.fresh(name[0])
    header = "def kernel():\n"
    text = reuse_names(header + textwrap.indent(textwrap.dedent(body), "    "), names)
    return textwrap.dedent(text.removeprefix(header))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x = f()\nx_1 = f(x)\nf(x_1)\n", "x = f()\nx = f(x)\nf(x)\n"),
        ("x_1 = f()\nx = f(x_1)\nf(x_1, x)\n", "x = f()\nx_1 = f(x)\nf(x, x_1)\n"),
        ("x = f()\nx_1 = f()\nif f():\n    f(x)\n", "x = f()\nx_1 = f()\nif f():\n    f(x)\n"),
        ("x_1 = f()\nfor k in f(x_1):\n    x = f()\n", "x = f()\nfor k in f(x):\n    x_1 = f()\n"),
        (
            "for k in f():\n    x = k\nfor k_1 in f():\n    x_1 = k_1\n",
            "for k in f():\n    x = k\nfor k in f():\n    x = k\n",
        ),
        ("x_1, x = f()\nf(x)\n", "x, x_1 = f()\nf(x_1)\n"),
    ],
    ids=["dead", "live", "live in a branch", "outside a loop", "in the next loop", "two results"],
)
def test_a_name_is_used_again_only_if_its_value_is_dead_and_of_this_block(before, after):
    assert renamed(before) == after
