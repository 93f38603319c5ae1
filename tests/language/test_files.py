"""Files as people save them, and files past the limits."""

import codecs
import sys

import pytest
import torch

import tilec
from tests.language.sources import HEADER, from_tile, module, program_for
from tilec import CompileError, Schedule
from tilec.backends import cutedsl, triton
from tilec.ir.printer import print_program
from tilec.language import limits, load_file
from tilec.variant import Target, describe

PLAIN = module(
    """
    out = tc.empty([M], x.dtype)
    for m in tc.grid(tc.tiles(M)):
        if m.id > 0:
            out[m] = x[m] * 2.0 + 1.0
    return out
    """,
    "x: tc.Tensor[M]",
)
X = torch.empty(5)

SAVED = {
    "byte-order mark": codecs.BOM_UTF8 + PLAIN.encode(),
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "UTF-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "declared encoding": ("# coding: cp1252\n# café\n" + PLAIN).encode("cp1252"),
    "tabs": PLAIN.replace("    ", "\t").encode(),
    "two spaces": PLAIN.replace("    ", "  ").encode(),
    "no final newline": PLAIN.rstrip().encode(),
    "final comment": (PLAIN + "        # the end").encode(),
    "trailing spaces and blank lines": PLAIN.replace("\n", "  \n \t\n\f\n").encode(),
    "comments": PLAIN.replace("\n", "  # Δ 状態 \u2028 ( ' \n# \\\n").encode(),
    "docstrings": (
        '"""A "file".\n\n\\d"""\n' + PLAIN.replace("]):\n", "]):\n    r'''A # kernel.\nDone.'''\n", 1)
    ).encode(),
    "wrapped in brackets": PLAIN.replace("(", "(  # why\n ").replace("[", "[\n\n").encode(),
    "wrapped with backslashes": PLAIN.replace(" + ", " \\\r\n + ").encode(),
    "version": ("# tilec: 1\n" + PLAIN).encode(),
    "other imports": PLAIN.replace("import tilec as tc", "from tilec import *").replace("tc.", "").encode(),
}


def load(tmp_path, data):
    path = tmp_path / "saved.tile"
    path.write_bytes(data)
    return load_file(path)["kernel"]


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_file_compiles_alike(form, tmp_path):
    expected = print_program(program_for(from_tile(PLAIN), x=X))
    assert print_program(program_for(load(tmp_path, SAVED[form]), x=X)) == expected


@pytest.mark.parametrize("name", ["Δ", "状態", "गति", "tl", "cute", "range", "torch", "match", "_", "if_", "note"])
def test_any_name_runs_on_every_backend(name, device, tmp_path):
    body = f"""
        for m in tc.grid(tc.tiles(M)):
            {name} = x[m] + 1.0
            for {name}_2 in tc.tiles(M, size=2):
                {name} = {name} * 2.0
            x[m] = {name}
    """
    x = torch.zeros(5, device=device)
    tilec.Kernel(load(tmp_path, module(body, "x: tc.Tensor[M]").encode()))(x)
    assert x.tolist() == [8.0] * 5


@pytest.mark.parametrize(("backend", "package"), [(triton, "triton"), (cutedsl, "cutlass")], ids=["triton", "cutedsl"])
def test_names_of_the_emitted_code_compile_as_parameters_and_variables(backend, package):
    pytest.importorskip(package)
    parameters = "tl cute cutlass torch range launch stream warp_group empty num_warps self 状態".split()
    variables = "triton math value read where block shared warp tanh pinned device Int32 float Δ".split()
    lines = [f"y = {' + '.join(f'{name}[m]' for name in parameters)}"]
    lines += [f"{name} = tc.tanh(y); y = {name} * {name}" for name in variables]
    body = "for m in tc.grid(tc.tiles(M)):\n" + "".join(f"    {line}\n" for line in [*lines, "tl[m] = y"])
    text = module(body, ", ".join(f"{name}: tc.Tensor[M]" for name in parameters))
    program = program_for(from_tile(text), **dict.fromkeys(parameters, X))
    variant = describe(program, [X] * len(parameters), Target())
    (binary,) = backend.binaries(variant, backend.choose_schedule(variant, {"M": 5}, Schedule()))
    assert binary.code.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("data", "line", "cause"),
    [
        ((HEADER + "# café\n").encode("cp1252"), 3, "not utf-8 text"),
        (PLAIN.replace("        if", "\tif").encode(), 8, "tabs|indent"),
        (PLAIN.replace('"M N K"', "“M N K”").encode(), 2, "invalid character"),
        (("# tilec: 2\n" + PLAIN).encode(), 1, "version 2"),
        ((HEADER + "X = \0").encode(), 3, "syntax|null"),
    ],
)
def test_a_damaged_file_is_refused_at_its_line(data, line, cause, tmp_path):
    with pytest.raises(CompileError, match=cause) as caught:
        load(tmp_path, data)
    assert caught.value.location.line == line


def calls_made(action):
    """A measure of work that does not depend on the machine."""
    count = 0

    def tally(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count // 2


def grid(lines, helpers=""):
    body = "for m in tc.grid(tc.tiles(M)):\n    y, n = x[m], 1000\n" + "".join(f"    {line}\n" for line in lines)
    return module(body + "    x[m] = y", "x: tc.Tensor[M]", helpers)


def doubling(depth):
    return "def f0(y): return y\n" + "".join(f"def f{i + 1}(y): return f{i}(f{i}(y))\n" for i in range(depth))


PAST_LIMITS = {
    "larger than 512 KiB": PLAIN + "#" * limits.FILE_BYTES,
    "nested more than 100 levels": grid(["y = " + "(" * 5000 + "y" + ")" * 5000]),
    "more than 100 levels deep": grid(["y = " + "-" * 2000 + "y"]),
    "nested more than 20 deep": grid([" " * i + "if m.id:" for i in range(30)] + [" " * 30 + "y += 1"]),
    "at most 4096 items": grid(["for i in range(n * n * n): y += 1"]),
    "may have at most 4096": grid(["s = [y] * 10**12"]),
    "unrolls and inlines more than 4096": grid(["for i in range(n):", " for j in range(n): pass"]),
    "inlines more than 4096 times": grid(["y = f20(y)"], doubling(20)),
    "more than 24 deep": grid(["y = f40(y)"], doubling(40)),
    "more than 50000 operations": grid(["for i in range(n):", *[" y += 1"] * 100]),
    "constant is too large": grid(["y = 9**9**9**9"]),
}


@pytest.mark.parametrize("limit", PAST_LIMITS)
def test_a_file_past_a_limit_is_refused_after_little_work(limit):
    from_tile(PLAIN)  # builds the parser

    def refused():
        with pytest.raises(CompileError, match=limit):
            program_for(from_tile(PAST_LIMITS[limit]), x=X)

    assert calls_made(refused) < 600_000


@pytest.mark.parametrize(
    "lines",
    [
        ["y{i} = y * 2.0", "y = y{i} + tc.sum(y)"],
        ["y{i} = y", "if m.id > {i}: y = y{i} + 1.0"],
        ["y{i} = y", "for k in tc.tiles(M): y += tc.sum(x[k])"],
    ],
)
def test_ten_times_the_program_is_ten_times_the_work(lines):
    from_tile(PLAIN)
    texts = [grid([line.format(i=i) for i in range(count) for line in lines]) for count in (20, 200)]
    small, large = (calls_made(lambda text=text: program_for(from_tile(text), x=X)) for text in texts)
    assert large < 11 * small


@pytest.mark.parametrize("backend", [triton, cutedsl], ids=["triton", "cutedsl"])
@pytest.mark.parametrize(
    "lines",
    [
        ["for k in tc.tiles(M): y += tc.sum(x[k])"],
        ["x[m] = y", "if m.id > {i}: y = x[m] + 1.0"],
        ["p = (y[:, None] * y).to(tc.bf16)", "y = tc.sum(p @ p, axis=0)"],
    ],
)
def test_planning_and_emitting_are_linear_too(lines, backend):
    def work(count):
        program = program_for(from_tile(grid([line.format(i=i) for i in range(count) for line in lines])), x=X)
        variant = describe(program, [X], Target())
        return calls_made(lambda: backend.emit(variant, backend.choose_schedule(variant, {"M": 5}, Schedule())))

    work(1)  # imports and caches
    assert work(80) < 15 * work(8)
