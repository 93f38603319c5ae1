"""`verify` must fail a kernel that races, though a CPU runs its iterations in order, and pass one that does not."""

import re
import textwrap

import pytest

from tests.generated.trial import numbered
from tilec.cli import main
from tilec.harness import races, verify
from tilec.harness.problems import example_call
from tilec.language import load_text

HEADER = """import tilec as tc
M, N, K = tc.dims("M N K")
@tc.kernel
@tc.example(**SETTINGS)
def kernel(x: tc.Tensor[M, N], ids: tc.Tensor[M], out: tc.Tensor[K, N]):
"""
FIRST_LINE = 6  # of a body


def source(body, **changes):
    settings = {"M": 1024, "N": 8, "K": "M", "ids": "tc.draw(tc.i32, low=0, high=K)"} | changes
    header = HEADER.replace("**SETTINGS", ", ".join(f"{name}={value}" for name, value in settings.items()))
    return header + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n"


def race_in(text, schedule=None):
    (check,) = verify._race_checks(load_text(text, "k.tile")["kernel"], schedule, None)
    return verify.run_race_check(check).verdict.fault


def summary(fault):
    """The element, then each access as its line in the body, its iteration and what it does."""
    accesses = re.findall(r"^k.tile:(\d+):\d+: iteration \((.*)\) (\w+)", fault, re.MULTILINE)
    element = re.match(r"race on (.*?):", fault)[1]
    return element, *(f"{int(line) - FIRST_LINE + 1} {iteration} {does}" for line, iteration, does in accesses)


RACES = {
    "two writes": (
        """
        for i in tc.grid(M):
            out[i // 2, :] = x[i, :]
        """,
        {},
        ("out[0, 0]", "2 i=0 writes", "2 i=1 writes"),
    ),
    "a read before the write": (
        """
        for i in tc.grid(M):
            below = x[i + 1, 2:4]
            x[i, 3] = tc.sum(below)
        """,
        {},
        ("x[1, 3]", "3 i=1 writes", "2 i=0 reads"),
    ),
    "a read after the write, in a workspace": (
        """
        sums = tc.empty([M])
        for i in tc.grid(M):
            sums[i] = x[i, 0]
            out[i, 0] = sums[i - 1]
        """,
        {},
        ("sums[0]", "3 i=0 writes", "4 i=1 reads"),
    ),
    "a gather of what others write": (
        """
        for m in tc.grid(tc.tiles(M)):
            x[m, :] = x[M - 1 - m.index, :]
        """,
        {},
        ("x[295, 0]", "2 m=256:384 writes", "2 m=0:128 reads"),
    ),
    "equal indices in a scatter": (
        """
        for m in tc.grid(tc.tiles(M)):
            out[m.index // 2 * 2, :] = x[m, :]
        """,
        {},
        ("out[0, 0]", "2 m=0:128 has"),
    ),
    "attention's dQ": (
        """
        for n in tc.grid(tc.tiles(M)):
            for m in tc.tiles(n.start, M):
                out[m, :] += tc.sum(x[n, :], axis=0)
        """,
        {},
        ("out[128, 0]", "3 n=0:128 writes", "3 n=128:256 writes"),
    ),
    "a dimension shorter than any usual tile": (
        """
        for m in tc.grid(tc.tiles(M)):
            x[m, :] = x[m - 1, :]
        """,
        {"M": 4},
        ("x[7, 0]", "2 m=0:8 writes", "2 m=8:16 reads"),
    ),
    "a fixed tile longer than the example": (
        """
        for m in tc.grid(tc.tiles(M, size=2048)):
            x[m, 0] = x[m - 1, 0]
        """,
        {},
        ("x[2047, 0]", "2 m=0:2048 writes", "2 m=2048:4096 reads"),
    ),
    "only at the example's own size, far along one axis": (
        """
        for i, n in tc.grid(M, tc.tiles(N)):
            out[i % 200, n] = x[i, n]
        """,
        {"M": 2**16, "N": 2**16},
        ("out[0, 0]", "2 i=0, n=0:128 writes", "2 i=200, n=0:128 writes"),
    ),
    "addresses from an earlier grid": (
        """
        rows = tc.empty([M], tc.i32)
        for m in tc.grid(tc.tiles(M)):
            rows[m] = tc.minimum(m.index, 5)
        for i in tc.grid(M):
            out[rows[i], :] = x[i, :]
        """,
        {},
        ("out[5, 0]", "5 i=5 writes", "5 i=6 writes"),
    ),
    "another name for the tensor": (
        """
        same = x
        for i in tc.grid(M):
            same[i, :] = x[i + 2, :]
        """,
        {},
        ("x[2, 0]", "3 i=2 writes", "3 i=0 reads"),
    ),
    "rows that overlap in memory": (
        """
        for i in tc.grid(M):
            out[i, :] = x[i, :]
        """,
        {"out": "tc.draw(strides=(6, 1))"},
        ("the element at offset 6 of `out`", "2 i=0 writes", "2 i=1 writes"),
    ),
}


@pytest.mark.parametrize(("body", "changes", "expected"), RACES.values(), ids=RACES)
def test_a_race_is_named_with_its_element_iterations_and_lines(body, changes, expected):
    assert summary(race_in(source(body, **changes))) == expected


SOUND = {
    "in place": "for m in tc.grid(tc.tiles(M)):\n    x[m, :] += 1\n    x[m, :] *= x[m, :]",
    "a later grid": "for i in tc.grid(M):\n    out[i, :] = x[i, :]\nfor j in tc.grid(M):\n    x[j, :] = out[j + 1, :]",
    "a sequential histogram": "for _ in tc.grid(1):\n    for i in range(M):\n        out[ids[i], 0] += 1",
    "dropped stores": "for m in tc.grid(tc.tiles(M)):\n    out[tc.where(m.index > 3, m.index, -1), :] = x[m, :]",
    "other columns": "for i in tc.grid(M):\n    x[i, :4] = x[i + 1, 4:]",
    "interleaved rows": "for m in tc.grid(tc.tiles(M)):\n    x[2 * m.index, :] = x[2 * m.index + 3, :]",
    "one iteration stores": "for i in tc.grid(M):\n    if i == M - 1:\n        out[0, :] = x[i, :]",
    "a repeated gather": "for m in tc.grid(tc.tiles(M)):\n    x[m, :] = out[ids[m], :]",
}


@pytest.mark.parametrize("body", SOUND.values(), ids=SOUND)
def test_a_sound_kernel_has_no_race(body):
    assert race_in(source(body)) == ""


def test_indices_race_unless_the_example_makes_them_distinct():
    body = "for i in tc.grid(M):\n    out[ids[i], :] += x[i, :]"
    assert "distinct=True" in race_in(source(body))
    assert race_in(source(body, ids="tc.draw(tc.i32, low=0, high=K, distinct=True)")) == ""


def test_a_pinned_tile_size_is_the_only_one_traced():
    text = source("for m in tc.grid(tc.tiles(M)):\n    out[m.start // 128, :] = tc.sum(x[m, :], axis=0)")
    assert race_in(text) and not race_in(text, "m=128")


def test_addresses_that_a_partial_trace_never_stored_raise_no_alarm(monkeypatch):
    monkeypatch.setattr(races, "SMALL_BUDGET", 1000)
    body = """
        rows = tc.empty([M], tc.i32)
        for i in tc.grid(M):
            rows[M - 1 - i] = i
        for j in tc.grid(M):
            out[tc.maximum(rows[j], 0), :] = x[j, :]
    """
    assert race_in(source(body)) == ""


@pytest.mark.parametrize("number", range(6))
def test_generated_programs_have_no_race(number):
    definition = load_text(numbered(0, number), "generated.tile")["kernel"]
    assert races.find_race([example_call(definition, definition.examples[0], {})[1]], {}) is None


def test_a_race_fails_the_command(tmp_path, capsys):
    (tmp_path / "k.tile").write_text(source(RACES["two writes"][0]))
    assert main(["verify", str(tmp_path / "k.tile"), "--jobs", "0", "--small", "--backend", "interpreter"]) == 1
    report = capsys.readouterr().out
    assert "race on out[0, 0]" in report and "race check: FAILED for kernel" in report and ", 1 failed" in report


def test_a_trace_prints_nothing(capsys):
    assert race_in(source("for i in tc.grid(M):\n    print(x[i, :])\n    out[i, :] = x[i, :]")) == ""
    assert capsys.readouterr().out == ""


def test_strides_that_fit_only_the_examples_own_sizes_raise_no_alarm():
    body = "for i, n in tc.grid(M, tc.tiles(N)):\n    out[i, n] = x[i, n]"
    assert race_in(source(body, out="tc.draw(strides=(8, 1))")) == ""
