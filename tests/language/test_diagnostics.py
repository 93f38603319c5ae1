"""Each mistake gives its place, its cause and what to do."""

import textwrap

import pytest
import torch

from tests.language.sources import HEADER, from_python, from_tile, module, program_for
from tilec import ArgumentError, CompileError
from tilec.language import bind_sizes

SIGNATURE = "a: tc.Tensor[M, K], b: tc.Tensor[N, K], out: tc.Tensor[M, N], size: int, z: tc.Tensor[M] | None = None"
ARGUMENTS = {"a": torch.empty(5, 8).bfloat16(), "b": torch.empty(7, 8).bfloat16(), "out": torch.empty(5, 7)}
HELPERS = """
def ping(x):
    return pong(x)

def pong(x):
    return ping(-x)

def scaled(x, gain):
    return x * gain

def clear(items):
    items[0] = 0.0
"""

# Code, the text under the caret, part of the message, and part of the hint.
IN_GRID = [
    ("c = a[m, :] @ b[n, :]", "a[m, :] @ b[n, :]", "[m, K] @ [n, K]", "right operand with `.T`"),
    ("c = (a[m, :] * 2) @ b[n, :].T", "(a[m, :] * 2) @ b[n, :].T", "f32 and bf16", ".to(tc.bf16)"),
    ("c = out[m, n] + out[m, n].T", "out[m, n] + out[m, n].T", "[m, n] and [n, m]", ".T"),
    ("c = out[m, n] - a[m, 0]", "out[m, n] - a[m, 0]", "[m, n] and [m]", "[:, None]"),
    ("out[m, n] = a[m, :]", "out[m, n]", "[m, K] does not fit the stored axes [m, n]", "same loop or dimension"),
    ("out[m, n.start] = out[m, n]", "out[m, n.start]", "does not fit", "tc.sum"),
    ("total = 1\nc = totl", "totl", "unknown name `totl`", "did you mean `total`"),
    ("c = exp(1.0)", "exp", "unknown name", "tc.exp"),
    ("c = tc.sigmod(1.0)", "tc.sigmod", "no `tc.sigmod`", "tc.sigmoid"),
    ("c = tc.load(a)", "tc.load", "no `tc.load`", "index the tensor"),
    ("c = open('x')", "open", "not part of the kernel language", "range"),
    ("c = a[m, :].sum(1)", "a[m, :].sum", "no attribute `sum`", "tc.sum"),
    ("c = m.idx", "m.idx", "no attribute `idx`", "did you mean"),
    ("while size: pass", "while size: pass", "`while`", "range"),
    ("c = {'k': 1}", "{'k': 1}", "a dict", "list"),
    ("print(f'{size}')", "f'{size}'", "f-string", "one by one"),
    ("c = scaled(*[1, 2])", "*[1, 2]", "unpacking", "name each"),
    (
        "c = 0.0\nfor k in range(size): c += out[m, n]",
        "for k in range(size): c += out[m, n]",
        "f32 scalar but ends an iteration as a tile f32[m, n]",
        "tc.zeros",
    ),
    (
        "c = a[m, :]\nfor k in range(size): c *= 2",
        "for k in range(size): c *= 2",
        "bf16[m, K] but ends an iteration as a tile f32",
        ".to(",
    ),
    ("c = 0\nfor k in range(size): c += 0.5", "for k in range(size): c += 0.5", "i64 scalar", "0.0"),
    ("for k in range(size): c = k\nd = (c)", "c", "only inside the loop on line", "before the loop"),
    ("if size: c = 1\nd = (c)", "c", "only one branch", "else"),
    ("c = a[m, :]\nif size: c = b[n, :]\nd = (c)", "c", "bf16[n, K] if the condition", "same axes"),
    ("c = ping(1)", "ping(-x)", "recursion", "loop"),
    ("c = scaled(1)", "scaled(1)", "needs a value for `gain`", "scaled(x, gain)"),
    ("c = scaled(1, gian=2)", "scaled(1, gian=2)", "no parameter `gian`", "gain"),
    ("c = tc.sum(a[m, :], dim=1)", "tc.sum(a[m, :], dim=1)", "'dim'", "axis=None"),
    ("c = tc.sum(a[m, :], axis=2)", "tc.sum(a[m, :], axis=2)", "no axis 2", "-2 to 1"),
    ("c = tc.max(a[m, :], 0.0)", "tc.max(a[m, :], 0.0)", "reduces one tile", "tc.maximum"),
    ("c = kernel(a)", "kernel(a)", "cannot call a kernel", "plain `def`"),
    (
        "out[m, 0] = tc.sum(out[m, n], axis=1)",
        "out[m, 0]",
        "every `n` of the grid writes the same elements of `out`",
        "index the store with `n`",
    ),
    ("for k in tc.tiles(N): out[m, k] += 1", "out[m, k] += 1", "every `n` of the grid", "loop inside"),
    ("c = a[m]", "a[m]", "has 2 axes, but is indexed along 1", "`:`"),
    ("c = a[m, size / 2]", "a[m, size / 2]", "f32 scalar", "//"),
    ("c = a + 1", "a + 1", "the tensor `a`", "indexing"),
    ("c = m < size", "m < size", "loop tile `m`", ".index"),
    ("c = z[m]", "z[m]", "`None` cannot be indexed", "is not None"),
    ("if a[m, 0] > 0: pass", "a[m, 0] > 0", "needs a scalar", "tc.where"),
    ("c = tc.zeros([m, size])", "tc.zeros([m, size])", "compile time", "tc.Const"),
    ("c = tc.zeros([K, 100000])", "tc.zeros([K, 100000])", "too large to hold", "tile its longest axis"),
    ("c = a[m, :][0:2]", "a[m, :][0:2]", "not taken whole", "offset"),
    ("c = a[m, :][:, 8]", "a[m, :][:, 8]", "outside an axis of length 8", "-8 to 7"),
    ("c = tc.cat([a[m, :], a[m, :]])", "tc.cat([a[m, :], a[m, :]])", "tiled axis `m`", "whole"),
    ("c = a[m, :]\nc[0] = 1.0", "c[0]", "cannot be assigned into", "tc.where"),
    ("c = [1, 2][size]", "[1, 2][size]", "run-time", "tc.Const"),
    ("c = []\nfor k in range(size): c.append(k)", "c.append(k)", "cannot grow", "unroll"),
    ("c = [1.0]\nfor k in range(size): clear(c)", "for k in range(size): clear(c)", "by a helper", "return a new list"),
    ("for k in range(size):\n    if k: break", "break", "run-time condition", "bound"),
    ("if size: return", "return", "cannot leave", "continue"),
    ("c = tc.empty([M])", "tc.empty([M])", "inside a grid", "move it out"),
    ("for k in tc.grid(K): pass", "tc.grid(K)", "inside a grid", "outer"),
    ("c = a[m, 0] > 0 & a[m, 1] > 0", "0 & a[m, 1]", "bitwise", "brackets"),
    ("c, d = 1, 2, 3", "c, d", "3 values", "one name for each"),
    ("c = size // 0", "size // 0", "divides by zero", "divisor"),
    ("out[m, n] == 1.0", "out[m, n] == 1.0", "never used", "="),
]
OUTSIDE = [
    ("c = a[0, 0]", "a[0, 0]", "must be inside a grid", "tc.grid"),
    ("for m in tc.tiles(M): pass", "tc.tiles(M)", "must be inside a grid", "tc.grid"),
    ("if M > 4: pass", "M > 4", "compile time", "tc.Const"),
    ("for m, n in tc.grid(M): pass", "m, n", "has 1 axes, but the loop names 2", "one name"),
    ("return M", "return M", "returns tensors", "tc.empty"),
    ("c = 0\nfor m in tc.grid(M): c += 1\nd = (c)", "c", "iterations are independent", "tensor"),
    ("c = tc.empty([M / 2])", "tc.empty([M / 2])", "must be an integer", "//"),
    ("c = tc.empty([tc.dims('Q')])", "tc.empty([tc.dims('Q')])", "`Q` has no size", "tc.Tensor"),
]
FILES = [
    ("import os", "import os", "only tilec", ".py file"),
    ("print('hello')", "print('hello')", "top level", "never executed"),
    ("X = tc.exp(1.0)", "tc.exp(1.0)", "only constants", "into the kernel"),
    ("X = tc.__dict__", "tc.__dict__", "no `tc.__dict__`", ""),
    ("def f(x:\n    pass", "(", "never closed", "Python's syntax"),
    ("def f(x)\n    pass", "", "expected ':'", "Python's syntax"),
    ("@tc.kernel\ndef f(x): pass", "x", "no annotation", "tc.Tensor"),
    ("@tc.kernel\ndef f(x: tc.Tensor): pass", "x: tc.Tensor", "needs sizes", "tc.Tensor[M, N]"),
    ("@tc.kernel\ndef f(x: tc.Tensor[M * N]): pass", "x: tc.Tensor[M * N]", "cannot be worked out", "size `M`"),
    ("@tc.kernel\n@tc.example(m=4)\ndef f(x: tc.Tensor[M]): pass", "tc.example(m=4)", "`m`", "did you mean `M`"),
    ("@tc.kernel\n@tc.example()\ndef f(x: tc.Tensor[M]): pass", "tc.example()", "no size for the dimension `M`", "M="),
    ("@tc.kernel\n@tc.example()\ndef f(n: int): pass", "tc.example()", "no value for `n`", "default"),
    ("@tc.kernel\n@tc.example(x=None)\ndef f(x: tc.Tensor[4]): pass", "tc.example(x=None)", "absent", "| None"),
    (
        "@tc.kernel\n@tc.example(x=tc.draw(order=(1,)))\ndef f(x: tc.Tensor[4]): pass",
        "tc.example(x=tc.draw(order=(1,)))",
        "`order`",
        "tc.draw",
    ),
    ("@tc.example()\n@tc.kernel\ndef f(): pass", "tc.example()", "decorator", "below"),
]


def expect(caught, marked, cause, advice):
    error = caught.value
    place = error.location
    assert place.text[place.column : place.column + place.width] == marked
    assert cause in error.message
    assert advice in error.hint
    assert f"{place.file}:{place.line}:" in str(error) and "^" in str(error)


def in_grid(code):
    return "for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):\n" + textwrap.indent(code, "    ")


@pytest.mark.parametrize("front", ["tile", "python"])
@pytest.mark.parametrize("case", [*IN_GRID, *OUTSIDE], ids=lambda case: case[0])
def test_a_mistake_in_a_kernel(case, front, tmp_path):
    text = module(in_grid(case[0]) if case in IN_GRID else case[0], SIGNATURE, HELPERS)
    with pytest.raises(CompileError) as caught:
        program_for(from_tile(text) if front == "tile" else from_python(text, tmp_path), **ARGUMENTS)
    expect(caught, *case[1:])


@pytest.mark.parametrize("case", FILES, ids=lambda case: case[0])
def test_a_mistake_in_a_file(case):
    with pytest.raises(CompileError) as caught:
        from_tile(HEADER + case[0])
    expect(caught, *case[1:])


def test_an_error_in_a_helper_shows_the_call():
    text = module(in_grid("é = scaled(a[m, :], b[n, :])"), SIGNATURE, "def scaled(x, gain):\n\treturn x * gain")
    with pytest.raises(CompileError) as caught:
        program_for(from_tile(text), **ARGUMENTS)
    assert str(caught.value).splitlines()[:6] == [
        "test.tile:4:9: the axes [m, K] and [n, K] do not match",
        "    return x * gain",
        "           ^^^^^^^^",
        "test.tile:8:13: called from here",
        "    é = scaled(a[m, :], b[n, :])",
        "        ^^^^^^^^^^^^^^^^^^^^^^^^",
    ]


@pytest.mark.parametrize(
    "code",
    [
        "if n.id == 0: out[m, 0] = 1.0",
        "out[m, n.id] = 1.0",
        "for k in tc.tiles(n.start, n.stop): out[m, k] = 1.0",
        "out[m, b[n, 0].to(tc.i32)] = 1.0",
    ],
)
def test_stores_that_may_differ_by_iteration_are_allowed(code):
    assert program_for(from_tile(module(in_grid(code), SIGNATURE)), **ARGUMENTS).body


@pytest.mark.parametrize(
    ("shapes", "marked", "cause"),
    [
        ({"x": (4,), "y": (4, 7, 3)}, "x: tc.Tensor[M, 2 * N + 1]", "rank 2"),
        ({"x": (4, 6), "y": (4, 3)}, "x: tc.Tensor[M, 2 * N + 1]", "not `2 * N + 1` for any size `N`"),
        ({"x": (4, 7), "y": (5, 3)}, "y: tc.Tensor[M, 3]", "size 5, but `M` is 4 (M = 4 from `x`)"),
        ({"x": (4, 7), "y": (4, 2)}, "y: tc.Tensor[M, 3]", "must have size 3"),
        ({"x": (4, 7)}, "y: tc.Tensor[M, 3]", "needs a tensor"),
    ],
)
def test_shapes_that_do_not_fit(shapes, marked, cause):
    definition = from_tile(module("pass", "x: tc.Tensor[M, 2 * N + 1], y: tc.Tensor[M, 3]"))
    assert bind_sizes(definition, {"x": (4, 7), "y": (4, 3)}) == {"M": 4, "N": 3}
    with pytest.raises(ArgumentError) as caught:
        bind_sizes(definition, shapes)
    expect(caught, marked, cause, "")
