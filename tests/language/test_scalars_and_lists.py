"""The corners where a compiler could part from Python. `test_against_cpython.py` searches for more."""

import enum
import itertools
import math

import numpy
import pytest
import torch

import tilec
from tests.language.snippets import in_python, in_tilec, kernel_of
from tests.language.sources import from_tile, module, program_for, run
from tilec.backends import cutedsl, triton
from tilec.language import from_function
from tilec.variant import Target, describe

M = tilec.dims("M")
SCALARS = [{"n": n, "q": q, "s": 0.5} for n, q in ((3, -2), (0, 2), (-1, 0))]

LIKE_PYTHON = [
    "out[0], out[1], out[2] = 2 ** -(one + 1), 2**q, 2 ** ints[6]",
    "out[0], out[1], out[2], out[3] = 3 * 2**q + 1, int(2**q * 8), 2**q > 0, 7 % 2**q",
    "out[0] = ints[2**one] + (5 & 2 ** abs(q))",
    "x = 2**q if n > 0 else 5\nif n == 0:\n    x = 2**n\nout[0] = x",
    "out[0], out[1], out[2] = ~+(n > 0), ~sum([n > 0]), bool(range(n)) + bool(range(0))",
    "nan = floats[0] * float('inf')\nout[0], out[1] = max(s, nan), min(s, nan)",
    "out[0], out[1], out[2] = [1] == (1,), [1] is [1], (1, [2]) == (1, [2])",
    "a = [1]\nb = a\nextend(a)\na *= 2\na += range(2)\nout[0] = len(b)",
    "a = [1]\nif n > 0:\n    a += [2]\nelse:\n    a += [3]\nout[0] = a[1]",
    "a = [0]\nx = bump(a) if n > 0 else 0\ny = q > 0 and bump(a)\nz = 0 < n < bump(a)\nout[0] = a[0]",
    "a = [1, 2, 3]\nfor i, v in enumerate(a):\n    a[(i + 1) % 3] += v\nout[0] = a[2]",
    "a = [1]\nfor v in a:\n    if v < 4:\n        a.append(v + 1)\nout[0] = sum(a)",
    "a, b = [1], [2]\nif n > 0:\n    a[0] = 5\n    c = a\nelse:\n    c = b\nout[0] = c[0]",
    "a = [1]\nif n > 0:\n    c = a\nelse:\n    c = a\nc[0] = 9\nout[0] = a[0]",
    "a, b = [1], [2]\nfor i in range(n):\n    a[0] += b[0]\n    a, b = b, a\nout[0], out[1] = a[0], b[0]",
    "a = [1]\nfor i in range(n):\n    a[0] += i\n    if i == 1:\n        a = [0]\nout[0] = a[0]",
    "out[0] = " + "".join(f"{i} if n == {i} else " for i in range(30)) + "-1",
]
REFUSED = {
    "a, b = [1], [2]\nc = either(n > 0, a, b)\nc[0] = 5\nout[0] = a[0]": "whether this is the list that line",
    "a, b = [1], [2]\nc = either(n > 0, a, b)\nout[0] = c is a": "whether these are one list",
    "a = [1]\nif n > 0:\n    extend(a)\nout[0] = len(a)": "length of this list depends",
    "a, b = [1], [2]\nfor i in range(n):\n    a[0] += b[0]\n    a = b": "one list two names",
    "pairs = zip([1], [2])\nout[0] = len(list(pairs)) + len(list(pairs))": "second time",
    "pairs = zip([1], [2])\nfor i in range(n):\n    out[0] += len(list(pairs))": "second time",
    "x = 1\nlazy = (x for _ in range(2))\nx = 2\nout[0] = sum(lazy)": "has changed since",
    "for i in range(n):\n    if i > 0:\n        out[0] = LIMIT\n    LIMIT = i": "read before",
    "f = abs\nfor i in range(n):\n    out[i] = f(-1)\n    def f(x): return x": "enters the loop as the function",
    "out[0] = range(2) == range(2)": "cannot compare a range",
    "out[0] = n << -1": "negative count",
    "a = [0]\na[0] = a\nout[0] = a == a": "holds itself",
    "a = [[[0] * 4096] * 4096] * 4096\nout[0] = a == a": "items of lists",
    "a, b = [[[0] * 4096] * 4096] * 4096, [[[1] * 4096] * 4096] * 4096\nif n:\n    a = b": "items of lists",
    "a = [[[0] * 4096] * 4096] * 4096\nfor i in range(n):\n    a[0][0][0] = i": "items of lists",
    "out[0] = 0x" + "f" * 5000: "too large",
    "out[0] = n + 2**64": "does not fit in i64",
    "for t in tc.tiles(2**64): pass": "must fit in 64 bits",
}


@pytest.mark.parametrize("code", LIKE_PYTHON, ids=lambda code: code[:60])
def test_a_snippet_gives_what_python_gives(code):
    kernel = kernel_of(code)
    for scalars in SCALARS:
        assert in_tilec(kernel, **scalars) == in_python(code, **scalars)


@pytest.mark.parametrize("code", REFUSED, ids=lambda code: code[:60])
def test_a_snippet_that_would_differ_is_refused(code):
    with pytest.raises(tilec.CompileError, match=REFUSED[code]):
        in_tilec(kernel_of(code), **SCALARS[0])


ELEMENTWISE = """
    for m in tc.grid(tc.tiles(M)):
        a, b, count = x[m], y[m], counts[m]
        reals[0, m], reals[1, m], reals[2, m] = a % b, a // b, (2**count)[None][0]
        ints[0, m], ints[1, m] = -5 << count, -5 >> count
        ints[2, m], ints[3, m] = count << 70, count >> 70
"""
OPERANDS = "x: tc.Tensor[M], y: tc.Tensor[M], counts: tc.Tensor[M], reals: tc.Tensor[3, M], ints: tc.Tensor[4, M]"


def elementwise_arguments(device):
    pairs = itertools.product([0.3, 1.0, -1.0, 5.5, 1e10, -1e10, 3e38, -1e-20], [0.1, -0.1, 3.0, 1e-30, math.inf])
    x, y = torch.tensor(list(pairs), device=device).T.contiguous()
    counts = torch.tensor([-100, -1, 0, 1, 31, 32, 60, 64, 65, 100] * 4, device=device, dtype=torch.int32)
    reals, ints = (
        torch.zeros(rows, 40, dtype=dtype, device=device) for rows, dtype in ((3, x.dtype), (4, torch.int64))
    )
    return {"x": x, "y": y, "counts": counts, "reals": reals, "ints": ints}


def test_remainders_powers_and_long_shifts_on_every_backend(device):
    given = elementwise_arguments(device)
    tilec.Kernel(from_tile(module(ELEMENTWISE, OPERANDS)))(**given)
    rows = list(zip(*(given[name].tolist() for name in ("x", "y", "counts"))))
    expected = torch.tensor([[a % b, a // b, float(2**count)] for a, b, count in rows]).T
    assert given["reals"][0].tolist() == expected[0].tolist()
    torch.testing.assert_close(given["reals"].cpu(), expected, rtol=1e-6, atol=0)
    shifts = [[-5 << c, -5 >> c, 0, c >> 70] if 0 <= c < 64 else [0, -1, 0, c >> 70] for *_, c in rows]
    assert given["ints"].T.tolist() == shifts


@pytest.mark.parametrize(("backend", "arch"), [(cutedsl, "sm_90a"), (triton, "sm_80"), (triton, "gfx942")])
def test_remainders_powers_and_long_shifts_compile(backend, arch):
    given = elementwise_arguments("cpu")
    program = program_for(from_tile(module(ELEMENTWISE, OPERANDS)), **given)
    variant = describe(program, list(given.values()), Target(arch))
    (binary,) = backend.binaries(variant, backend.choose_schedule(variant, {"M": 40}, tilec.Schedule({"m": 32})))
    assert binary.code.startswith(b"\x7fELF")


@pytest.mark.parametrize("code", ["x = 0\nfor i in range(n):\n    x += 2**q", "x = tc.sum(2 ** ints[:])"])
def test_dropping_the_fraction_of_a_power_warns(code):
    with pytest.warns(UserWarning, match="drops the fraction if n is negative"):
        in_tilec(kernel_of(code), **SCALARS[0])


@pytest.mark.filterwarnings("error")
def test_what_is_surely_meant_does_not_warn():
    code = "x = 0\nfor i in range(n):\n    x += 2 ** (2 * i + 1)\nfor i in range(2):\n    x += ints[i - 1]\nout[0] = x"
    assert in_tilec(kernel_of(code), **SCALARS[0])[0] == 42


@pytest.mark.parametrize("code", ["out[0] = floats[-1]", "out[-1] = 1.0", "out[0] = floats[-LIMIT]"])
def test_a_literal_negative_index_of_a_tensor_is_out_of_range_and_warns(code):
    with pytest.warns(UserWarning, match=r"\[-\w+\]` on line \d+: a negative index") as said:
        assert not any(in_tilec(kernel_of(f"for i in range(2):\n    {code}"), **SCALARS[0]))
    assert [(each.filename, f"line {each.lineno}:" in str(each.message)) for each in said] == [("test.tile", True)]


def test_print_and_require_in_an_arm_that_is_not_taken(capsys):
    helpers = "def positive(n):\n    tc.require(n > 0)\n    return n\ndef shown(n):\n    print(n)\n    return n"
    body = "size = positive(n) if n != 0 else 7\nfor i in tc.grid(1):\n    x[i] = n > 0 and shown(size)"
    kernel, x = tilec.Kernel(from_tile(module(body, "x: tc.Tensor[M], n: int", helpers))), torch.ones(1)
    kernel(x, 0)
    kernel(x, 3)
    assert capsys.readouterr().out == "3\n"
    with pytest.raises(tilec.ArgumentError, match="n > 0"):
        kernel(x, -1)


def test_a_kernel_cannot_change_a_list_inside_a_global():
    text = module("TABLE[0][0] += 1", "x: tc.Tensor[M]", "TABLE = [[0]]\nTABLE[0][0] = 1")
    with pytest.raises(tilec.CompileError, match="cannot be assigned into"):
        program_for(from_tile(text), x=torch.ones(1))


Mode = enum.Flag("Mode", "FIRST SECOND")


@pytest.mark.parametrize("option", [numpy.False_, numpy.True_, Mode(0), Mode.FIRST, frozenset()])
def test_pythons_own_objects_keep_their_truth_and_equality(option):
    @from_function
    def kernel(x: tilec.Tensor[M], option: tilec.Const):
        for i in tilec.grid(1):
            x[i] = bool(option) + 2 * (option == 1)

    x = torch.zeros(1)
    run(kernel, x=x, option=option)
    assert x.item() == bool(option) + 2 * (option == 1)
