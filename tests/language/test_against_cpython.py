"""Random programs on scalars and lists give what CPython gives, or are refused.

For a longer search, with new programs each time, set `TILEC_TEST_EXAMPLES=1000`.
"""

import ast
import os
import textwrap
from collections import Counter

import numpy
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import tilec
from tests.language.snippets import FLOATS, INTEGERS, RESULTS, in_python, in_tilec, kernel_of

LONGER = int(os.environ.get("TILEC_TEST_EXAMPLES", 0))


def search(examples):
    return settings(
        max_examples=LONGER or examples,
        derandomize=not LONGER,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # a smaller seed is no smaller a program
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )


# Hypothesis picks the seed. Its own draws would favour the first choice, and so the dullest programs.
randoms = st.randoms(use_true_random=True)

LEAVES = ["0", "1", "2", "2", "-3", "5", "65", "True", "False", "0.5", "-2.0", "n", "q", "n", "q", "s", "M", "one"]
LEAVES += [f"ints[{at}]" for at in range(len(INTEGERS))] + [f"floats[{at}]" for at in range(len(FLOATS))]
FORMS = [f"# {symbol} #" for symbol in "+ - * / // % ** & | ^ << >> < <= > >= == != and or".split()]
FORMS += ["-#", "+#", "~+#", "not #", "2 ** #", "2 ** #", "2 ** -#", "# ** 2", "# ** -1", "# < # <= #", "# == # != #"]
FORMS += ["abs(#)", "int(#)", "float(#)", "bool(#)", "min(#, #)", "max(#, #, #)", "sum([#, #])", "# if # else #"]
FORMS += ["# in (#, #)", "[#, #] == [#, #]", "either(#, #, #)", "len(range(#, #))", "bool(range(#, #, #))"]


def expression(random, depth):
    if depth == 0 or random.random() < 0.15:
        return random.choice(LEAVES)
    first, *rest = random.choice(FORMS).split("#")
    return first + "".join(f"({expression(random, depth - 1)}){piece}" for piece in rest)


def exact_value(text, scalars):
    """CPython's value, or None if it raises or if any step would overflow i64 or round in f32."""
    has_floats = any(mark in text for mark in (".", "/ ", "**", "float", "(s)"))

    def checked(value):
        if isinstance(value, complex) or isinstance(value, int) and abs(value) >= 2 ** (24 if has_floats else 62):
            raise OverflowError
        if isinstance(value, float) and not (abs(value) < 2**24 and float(numpy.float32(value)) == value):
            raise OverflowError
        return value

    def small(count):
        if abs(count) > 2000:  # CPython would take long over such a power or shift
            raise OverflowError
        return count

    class Checked(ast.NodeTransformer):
        def visit_BinOp(self, node):
            self.generic_visit(node)
            if isinstance(node.op, (ast.Pow, ast.LShift)):
                node.right = ast.Call(ast.Name("small"), [node.right], [])
            return ast.Call(ast.Name("checked"), [node], [])

    code = f"out[0] = checked({ast.unparse(Checked().visit(ast.parse(text, mode='eval')))})"
    try:
        return in_python(code, checked=checked, small=small, **scalars)[0]
    except (ArithmeticError, TypeError, ValueError):
        return None


def is_accepted(text, scalars):
    try:
        in_tilec(kernel_of(f"out[0] = {text}"), **scalars)
    except tilec.CompileError:
        return False
    return True


def test_scalar_expressions():
    outcomes = Counter()

    @search(12)
    @given(randoms)
    def agrees(random):
        scalars = {"n": random.randint(-6, 6), "q": random.choice([-70, -2, 0, 3, 40, 64]), "s": random.choice(FLOATS)}
        cases = {}
        while len(cases) < RESULTS:
            text = expression(random, 3)
            if (value := exact_value(text, scalars)) is not None:
                accepted = is_accepted(text, scalars)
                outcomes[accepted] += 1
                cases |= {text: value} if accepted else {}
        kernel = kernel_of("".join(f"out[{at}] = {text}\n" for at, text in enumerate(cases)))
        for backend in ("interpreter", "triton"):  # the second covers the passes and the emitted host code too
            with tilec.use_backend(backend):
                device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
                floats = in_tilec(kernel, torch.float32, device, **scalars)
                integers = in_tilec(kernel, torch.int64, device, **scalars)
            for (text, value), real, integer in zip(cases.items(), floats, integers, strict=True):
                assert real == pytest.approx(float(value), rel=1e-5), (backend, text, scalars)
                assert isinstance(value, float) or integer == value, (backend, text, scalars)

    agrees()
    assert outcomes[True] > 3 * outcomes[False]


LISTS = ("a", "b", "c")
LIST_VALUES = [
    "@",
    "@",
    "@",
    "[$, $]",
    "@[:]",
    "list(@)",
    "@[::-1]",
    "[v + 1 for v in @]",
    "either(?, @, @)",
    "rows[^]",
]
NUMBERS = ["1", "5", "x", "y", "n", "@[^]", "@[^]", "x + @[^]", "len(@)", "sum(@)", "rows[^][^]", "bump(@)"]
NUMBERS += ["(bump(@) if ? else y)", "(? and bump(@))", "(? or swap(@)) + 0", "(0 < n < bump(@)) + 0", "(@ is @) + 0"]
CONDITIONS = ["n > 0", "q > 0", "x % 2 == 0", "@[^] > 2", "@ == @", "True", "False"]
STATEMENTS = ["@ = &", "@ = &", "@, @ = &, &", "@[^] = $", "@[^] += $", "@[^] += $", "x = $", "y += $", "swap(@)"]
STATEMENTS += ["rows[^] = &", "rows = [&, &]", "rows = [&] * 2", "rows[^][^] += $", "x, y = y, x"]
GROWING = ["@ += [$]", "@.append($)", "extend(@)", "@ *= 2", "@ += @", "rows[^] += ($,)", "@ = @ + [$]"]
GROWING += ["it = zip(@, @)", "it = (v + x for v in @)", "y += len(list(it))", "x += sum(w * 2 for w in @)"]
BLOCKS = ["if ?:", "if ?:", "for i in range(n):", "for j in range(q):", "for k in range(2):", "for x in @[:2]:"]
BLOCKS += ["for y, x in enumerate(@):", "for x, y in zip(@, reversed(@)):"]


def filled(random, form):
    """`@` stands for a list's name, `&` for a list, `$` for a number, `?` for a condition and `^` for an index."""
    choices = {"@": LISTS, "&": LIST_VALUES, "$": NUMBERS, "?": CONDITIONS, "^": ("0", "1", "-1")}
    return "".join(filled(random, random.choice(choices[each])) if each in choices else each for each in form)


def block(random, depth, count, in_loop=False):
    lines = []
    for _ in range(count):
        if depth and random.random() < 0.4:
            header = random.choice(BLOCKS)
            headers = [header] + ["else:"] * (header.startswith("if") and random.random() < 0.5)
            for each in headers:
                inner = block(random, depth - 1, random.randint(1, 3), in_loop or header.startswith("for"))
                lines += [filled(random, each), textwrap.indent(inner, "    ")]
        elif in_loop and random.random() < 0.05:
            lines.append(filled(random, "if ?: continue"))
        else:
            grows = not in_loop and random.random() < 0.2  # in a loop over the same list, CPython would never end
            lines.append(filled(random, random.choice(GROWING if grows else STATEMENTS)))
    return "\n".join(lines)


def list_program(random):
    """It shows only some of its lists, so that the others may go stale."""
    start = "a, b, x, y, it = [1, 2], [3, 4], 7, 8, zip()\n" + filled(random, "c = a\nc = [5, 6] if ^ else c\n")
    shown = ["x", "y", *(f"{name}[{at}]" for name in random.sample([*LISTS, "rows[0]"], 2) for at in (0, 1, -1))]
    stores = "".join(f"out[{at}] = {text}\n" for at, text in enumerate(shown))
    return f"{start}rows = [[9, 10], b]\n{block(random, 2, random.randint(2, 4))}\n{stores}"


def test_programs_on_lists():
    outcomes = Counter()

    @search(150)
    @given(randoms)
    def agrees(random):
        code = list_program(random)
        kernel = kernel_of(code)
        for n, q in ((0, 2), (3, 0), (2, 3), (1, -1)):
            try:
                found = in_tilec(kernel, torch.int64, n=n, q=q, s=0.0)
            except tilec.CompileError:
                outcomes["refused"] += 1
                return
            wrapped = [(value + 2**63) % 2**64 - 2**63 for value in in_python(code, n=n, q=q)]
            assert found == wrapped, f"with n={n} and q={q}:\n{code}"
        outcomes["accepted"] += 1

    agrees()
    assert outcomes["accepted"] > outcomes["refused"] / 2
