"""Each feature of the language against torch or Python."""

import itertools
import math
import textwrap

import pytest
import torch

from tests.language.sources import from_python, from_tile, module, program_for, run
from tilec.ir import BF16, F32, Arrange, Const, Dot, For, Map, Store
from tilec.ir.walk import axis_ranges, definitions, walk

SIGNATURE = "x: tc.Tensor[M, N], w: tc.Tensor[N, N], v: tc.Tensor[N], at: tc.Tensor[M], n: int, C: tc.Const = 3"
X, W, V = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in ((10, 6), (6, 6), (6,)))
AT = torch.tensor([3, -1, 0, 9, 10, 2, 2, 7, 5, 1], dtype=torch.int32)
ROWS, COLUMNS = torch.arange(10)[:, None], torch.arange(6)
ARGUMENTS = {"x": X, "w": W, "v": V, "at": AT, "n": 5}
HELPERS = """
def affine(a, gain=2.0, *, shift=0.0):
    return a * gain + shift

def parts(a):
    return tc.maximum(a, 0.0), tc.minimum(a, 0.0)

def sign(i):
    if i < 0:
        return -1
    if i > 0:
        return 1
    return 0

def double_first(items):
    items[0] = items[0] * 2
"""


def rows(body):
    """A kernel that stores `r` for each tile `m` of rows, given `a = x[m, :]`."""
    inside = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    head = "out = tc.empty([M, N])\nfor m in tc.grid(tc.tiles(M)):\n    a = x[m, :]\n"
    return module(f"{head}{inside}\n    out[m, :] = r\nreturn out", SIGNATURE, HELPERS)


def by_tile(function):
    return torch.cat([function(tile).expand_as(tile) for tile in X.split(4)])


CASES = {
    "r = a @ w[:, :].T": X @ W.T,
    "r = (a @ v[:])[:, None]": (X @ V)[:, None],
    "r = v[:] @ w[:, :]": V @ W,
    "r = v[:][None, :] @ w[:, :]": V @ W,
    "r = v[:] @ v[:]": V @ V,
    "r = a[:, 0][:, None] @ v[:][None, :]": X[:, :1] * V,
    "r = tc.dot(a, w[:, :], precision='f32')": X @ W,
    "r = a - tc.max(a, axis=-1)[:, None] + tc.min(a, 1)[:, None]": X - X.amax(1, True) + X.amin(1, True),
    "r = tc.sum(w[:, :])": W.sum(),
    "r = tc.sum(a > 0, axis=1)[:, None]": (X > 0).sum(1, True),
    "r = tc.sum(a[:, :, None] * w[:, :][None], axis=1)": X @ W,
    "r = tc.cumsum(a, axis=1, reverse=True)": X.flip(1).cumsum(1).flip(1),
    "r = a[-1] + a[0]": by_tile(lambda tile: tile[-1] + tile[0]),
    "r = a[3]": by_tile(lambda tile: tile[3] if len(tile) > 3 else torch.zeros(6)),
    "r = (a[:, -1] * a[:, n])[:, None]": X[:, -1:] * X[:, 5:],
    "r = tc.cat([-a[:, N // 2 :], a[:, : N // 2]], axis=1)": torch.cat([-X[:, 3:], X[:, :3]], 1),
    "r = tc.cat([a[:, -1][:, None], x[m, 1:3], a[:, :-3]], axis=-1)": torch.cat([X[:, -1:], X[:, 1:3], X[:, :3]], 1),
    "r = a + tc.full([m, 6], 2)": X + 2,
    "r = a @ (w[:, :][0:6] + tc.zeros([6, 6]))": X @ W,
    "r = v[n - 6 : n - 6 + N]": torch.cat([torch.zeros(1), V[:5]]),
    "r = x[m - 1, :]": torch.cat([torch.zeros(1, 6), X[:-1]]),
    "r = x[n + m, ...]": torch.cat([X[5:], torch.zeros(5, 6)]),
    "r = x[at[m], :]": X[AT.clamp(0, 9).long()] * ((AT >= 0) & (AT < 10))[:, None],
    "r = m.index[:, None] * 10 + tc.arange(N)": ROWS * 10 + COLUMNS,
    "r = m.id * 1000 + m.start * 100 + m.stop + len(m) / 8": torch.tensor([4.5] * 4 + [1408.5] * 4 + [2810.25] * 2)[
        :, None
    ],
    "r = ((m.index - n) // 3 * 10 + (m.index - n) % 3)[:, None]": (ROWS - 5) // 3 * 10 + (ROWS - 5) % 3,
    "r = a // 0.5 + a % 0.75": X // 0.5 + X % 0.75,
    "r = n / 2 + n**5 + n**0 + n**-1 + 2**n + N**-0.5": 2.5 + 5**5 + 1 + 0.2 + 32 + 6**-0.5,
    "r = a**2 + abs(a) ** 1.5 + 2.0**a": X**2 + X.abs() ** 1.5 + 2**X,
    "r = (n << 2 | 3) ^ (~n >> 1 & 6)": (5 << 2 | 3) ^ (~5 >> 1 & 6),
    "r = tc.where((a > 0) & ~(a > 1), a, -1)": torch.where((X > 0) & (X <= 1), X, -1),
    "r = (2 <= m.index < n)[:, None]": (2 <= ROWS) & (ROWS < 5),
    "r = a if n > 3 and not N == 5 or n < 0 else -a": X,
    "r = (n - 5 or 7) + (n and 2) + (n in (1, 5)) + (x.shape == (M, 6))": 11,
    "r = min(n, M, 7) + max([n, 9]) + int(-n / 2) + float(n) + len(v) + sum([1, n])": 5 + 9 - 2 + 5 + 6 + 6,
    "r = tc.maximum(a, float('-inf')).to(tc.bf16)": X.bfloat16(),
    "r = tc.zeros(a.shape, a.dtype) + a.shape[1] + x.shape[0]": 16,
    "r = a if x.dtype == tc.f32 else undefined": X,
    "high, low = parts(affine(a, shift=1.0))\nr = high - low": (2 * X + 1).abs(),
    "r = sign(at[m.id])": torch.tensor([1] * 4 + [-1] * 4 + [0] * 2)[:, None],
    "def shifted(by):\n    return a + by\nr = shifted(1) * (lambda b, c=2: b * c)(a)": (X + 1) * X * 2,
    "r = sum([a * i for i in range(C + 2) if i != 1])": X * 9,
    "s = [a] * C\nfor i in range(n):\n    for j in range(C):\n        s[j] += j\nr = s[0] + s[2]": 2 * X + 10,
    "s = [a, -a]\nfor i in range(n):\n    s = [s[1], s[0] + 1]\nr = s[0]": 2 - X,
    "s = [a, a]\nalias = s\nfor i in range(n):\n    s[1] = s[1] + 1\nr = alias[1]": X + 5,
    "s = [a]\nif n > 0:\n    double_first(s)\nr = s[0]": 2 * X,
    "s = []\nfor i, (p, q) in enumerate(zip((1, 2), (3, 4))):\n    s.append(i + p * q)\nr = s[0] * 10 + s[-1]": 39,
    "p, q = 0, 1\nfor i in range(n):\n    p, q = q, p + q\nr = p": 5,
    "r = 0.0\nfor i in range(n):\n    if i == 2:\n        continue\n    r += i": 8,
    "r = 0\nfor i in range(C):\n    if i == 2:\n        break\n    r += 1": 2,
    "r = 0\nfor i in range(100000000, 100000100):\n    r += i % 2": 50,
    "r = a\nif m.id == 0:\n    r = 1\nelif m.id == 1:\n    r = -a": torch.cat([torch.ones(4, 6), -X[4:8], X[8:]]),
    "r = a\nfor k in tc.tiles(M):\n    a = x[k, :]\n    r += tc.sum(a, axis=0)": X + X.sum(0),
    "r = tc.zeros([m, 6])\nfor i in range(n):\n    r = r + a": 5 * X,
    "chunks = tc.tiles(1, M)\nr = chunks.count\nfor k in reversed(chunks):\n    r = r * 10 + k.start": 3951,
    "r = tc.tiles(n, 0).count + tc.tiles(M, size=3).count": 4,
    "out[m, :] = a\nout[m, :] += 1\nr = out[m, :] * 2": 2 * X + 2,
}


@pytest.mark.parametrize("body", CASES)
def test_a_tile_file_and_a_python_function_mean_what_torch_means(body, tmp_path):
    expected = torch.as_tensor(CASES[body]).float().expand(10, 6)
    for definition in (from_tile(rows(body)), from_python(rows(body), tmp_path)):
        torch.testing.assert_close(run(definition, **ARGUMENTS), expected)


@pytest.mark.parametrize("step", ["1", "-1", "3", "-2", "step"])
@pytest.mark.parametrize("order", ["", "reversed"])
def test_ranges_visit_what_pythons_do(step, order):
    body = f"""
        for _ in tc.grid(1):
            seen = 0
            for i in {order}(range(start, stop, {step})):
                seen = seen * 20 + i + 10
            out[0] = seen
    """
    definition = from_tile(module(body, "out: tc.Tensor[1], start: int, stop: int, step: int"))
    for start, stop, given in itertools.product((-3, 0, 4), (-4, 0, 5), (2, -3)):
        out, expected = torch.zeros(1, dtype=torch.int64), 0
        run(definition, out=out, start=start, stop=stop, step=given)
        for i in range(start, stop, given if step == "step" else int(step))[:: -1 if order else 1]:
            expected = expected * 20 + i + 10
        assert out.item() == expected


def test_optional_arguments_are_decided_at_compile_time():
    body = """
        out = tc.empty([M], x.dtype)
        if bias is not None:
            copy = tc.empty([M])
        if scale is None:
            scale = M**-0.5
        for m in tc.grid(tc.tiles(M)):
            out[m] = x[m] * scale
            if bias is not None:
                copy[m] = bias[m]
        if bias is None:
            return out
        return out, copy
    """
    definition = from_tile(
        module(body, "x: tc.Tensor[M], bias: tc.Tensor[M] | None = None, scale: float | None = None")
    )
    torch.testing.assert_close(run(definition, x=V, scale=None), V / math.sqrt(6))
    torch.testing.assert_close(run(definition, x=V, bias=-V, scale=2.0), (2 * V, -V))


def test_whole_dimensions_become_constants_everywhere():
    body = "for m in tc.grid(M):\n    x[m, :] = y[m, 0] * N"
    program = program_for(from_tile(module(body, "x: tc.Tensor[M, 2 * N], y: tc.Tensor[M, N + 1]")), x=X, y=X[:, :4])
    defined = definitions(program.body)
    assert program.whole == (("N", 3),)
    assert [dimension.value.name for dimension in program.dimensions] == ["M"]
    assert [defined[tensor.sizes[1]].value for tensor in program.parameters] == [6, 4]


def test_tilings_are_named_after_variables_and_each_loop_has_its_own_axis():
    body = """
        chunks = tc.tiles(N)
        for m in tc.grid(tc.tiles(M)):
            for t in chunks:
                x[m, t] = 0.0
            for t in chunks:
                x[m, t] = 1.0
            for t in tc.tiles(N, size=2):
                x[m, t] = 2.0
            for t in tc.tiles(N):
                x[m, t] = 3.0
    """
    axes = axis_ranges(program_for(from_tile(module(body, "x: tc.Tensor[M, N]")), x=X).body)
    assert [(axis.name, axis.tiling.name, axis.tiling.fixed) for axis in axes] == [
        ("m", "m", None),
        ("t", "chunks", None),
        ("t_2", "chunks", None),
        ("t_3", "t", 2),
        ("t_4", "t_2", None),
    ]


def ops_of(body, kind, **changes):
    return [
        op for op in walk(program_for(from_tile(rows(body)), **{**ARGUMENTS, **changes}).body) if isinstance(op, kind)
    ]


def test_functions_apply_before_a_broadcast():
    body = "r = a * tc.exp(v[:][None, :] * 2.0)"
    assert [len(op.result.shape) for op in ops_of(body, Map)] == [1, 1, 2]
    assert len(ops_of(body, Arrange)) == 1


@pytest.mark.parametrize(
    ("fill", "dtype"), [("0.0", BF16), ("-tc.inf", BF16), ("a", BF16), ("0.1", F32), ("a * 2", F32)]
)
def test_where_keeps_a_half_float_unless_it_would_round(fill, dtype):
    maps = ops_of(f"r = tc.where(a > 0, a, {fill})", Map, x=X.bfloat16())
    assert [op.result.dtype for op in maps if op.function == "where"] == [dtype]


def test_only_what_changes_is_carried():
    (loop,) = ops_of("r, s = a, [a, a]\nfor i in range(n):\n    s[0] += 1\n    if C == 0:\n        r = 0.0", For)
    assert len(loop.carried) == 1


def test_operations_have_lines_and_values_have_names():
    (dot,) = ops_of("product = a @ w[:, :]\nr = product", Dot)
    assert (dot.result.name, dot.a.name, dot.location.text.strip()) == ("product", "a", "product = a @ w[:, :]")
    assert all(op.location.line for op in ops_of("r = affine(a)", (Const, Map, Store)))


def test_print_shows_tiles_on_the_interpreter(capsys):
    run(from_tile(rows("r = a\nif m.id == 2:\n    print('rows', m, 'of', M)")), **ARGUMENTS)
    shown = capsys.readouterr().out
    assert shown.startswith("rows ") and "[8, 9]" in shown and shown.endswith("of 10\n")
