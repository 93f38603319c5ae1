"""lark and Python's own parser agree."""

import ast
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tilec import CompileError
from tilec.language.parser import parse
from tilec.language.source import Source

ROOT = Path(__file__).parents[2]
NAMES = ["x", "t", "Δ", "状態", "ﬁ", "_a1", "iffy", "note", "inside", "match", "r", "e1"]
LITERALS = ["0", "1_000", "0xfE", "0b11", "1.", ".5", "2e-3", "1.5E+2", "None", "True", "...", "'a'", '"é\\"#"']
LITERALS += ["r'\\d' 'b'", '"""a\n"b" """', "''", "()", "[]"]
OPERATORS = "+ - * / // % ** @ & | ^ << >>".split()
# Each `_` is an expression. There are no brackets around operands, so that precedence is what is tested.
EXPRESSIONS = [f"_ {symbol} _" for symbol in (*OPERATORS, *"< > <= >= == != in is and or".split(), "not in", "is not")]
EXPRESSIONS += [
    "-_",
    "+_",
    "~_",
    "(not _)",
    "(_)",
    "(_,)",
    "(_,\n _)",
    "[_, _,]",
    "(_ if _ else _)",
    "(_).T",
    "_ \\\n + _",
]
EXPRESSIONS += ["f()", "f(_, k=_,)", "f(_  # why\n)", "a[_]", "a[_, :]", "a[_:_, None,]", "a[::_]", "a[:_:]", "a[_:]"]
EXPRESSIONS += ["[_ for i in _]", "[_ for i, (j, k) in _ if _ for q in _]", "f(_ for i in _)", "(lambda p, q=_: _)"]
SIMPLE = ["_", "x = _", "x = y = _, _", "x, (y, z) = _", "[x, y] = _,", "a[_] = _", "x: _ = _", "x: _", "return"]
SIMPLE += ["return _, _", "pass", "break", "continue", "x = not _; y = _;", "x = _ if _ else _ if _ else _"]
SIMPLE += ["import tilec as tc", "from tilec import (a as b, c,)", *(f"a[_] {symbol}= _" for symbol in OPERATORS)]
COMPOUND = [["if _:"], ["if not _:", "else:"], ["if _:", "elif _:", "else:"], ["for i in _:"], ["for i, j in _, _:"]]
COMPOUND += [["def f():"], ["def f(a, /, b: t = _, *, c: t[_], d=_,) -> _:"], ["@_\n@f(_)\ndef f(a):"]]


def expression(choose, depth):
    if depth == 0 or choose.random() < 0.2:
        return choose.choice(NAMES + LITERALS)
    return filled(choose, choose.choice(EXPRESSIONS), depth - 1)


def filled(choose, template, depth=3):
    first, *rest = template.split("_")
    return first + "".join(expression(choose, depth) + part for part in rest)


def block(choose, indent, depth):
    for _ in range(choose.randint(1, 3)):
        if depth == 0 or choose.random() < 0.5:
            yield indent + filled(choose, choose.choice(SIMPLE)) + choose.choice(["", " ", "  # é", "\n", "\n  # x"])
            continue
        for header in choose.choice(COMPOUND):
            line = indent + filled(choose, header.replace("\n", "\n" + indent), 2)
            if choose.random() < 0.2:
                yield f"{line} {filled(choose, 'x = _')}"
            else:
                yield line
                yield from block(choose, indent + choose.choice(["    ", " ", "\t"]), depth - 1)


programs = st.randoms(use_true_random=True).map(lambda choose: "\n".join(block(choose, "", 3)))
seeded = settings(
    max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def with_lark(text):
    return parse(Source("test.tile", text.split("\n")))


def places(tree):
    spans = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
    starts = [node for node in ast.walk(tree) if isinstance(node, (ast.stmt, ast.arg, ast.keyword))]
    return [(n.lineno, n.col_offset, n.end_lineno, n.end_col_offset) for n in spans], [
        (n.lineno, n.col_offset) for n in starts
    ]


def assert_agree(text):
    ours, theirs = with_lark(text), ast.parse(text)
    assert ast.dump(ours) == ast.dump(theirs)
    assert places(ours) == places(theirs)


@seeded
@given(programs)
def test_generated_programs_give_the_same_tree_and_places(text):
    assert_agree(text)


@pytest.mark.filterwarnings("ignore")
@seeded
@given(programs, st.randoms(use_true_random=True))
def test_a_damaged_program_is_refused_or_read_as_python_reads_it(text, choose):
    cut = choose.randrange(len(text))
    text = text[:cut] + choose.choice(["", *" \n\t()[],:=*.'\\1x"]) + text[cut + choose.randint(0, 2) :]
    try:
        ours = with_lark(text)
    except CompileError as error:
        assert error.location.line >= 1
    else:
        assert ast.dump(ours) == ast.dump(ast.parse(text + "\n"))


@pytest.mark.parametrize(
    "path", sorted([*ROOT.glob("kernels/*.tile"), *ROOT.glob("examples/*.tile")]), ids=lambda p: p.name
)
def test_the_library_gives_the_same_tree(path):
    assert_agree(path.read_text(encoding="utf-8"))
