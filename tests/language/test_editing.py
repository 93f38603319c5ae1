"""What an editor and a type checker see, and the hints for names from Triton and torch."""

import inspect
import os
import re
from pathlib import Path

import pytest
import torch

import tilec
from tests.language.sources import kernel
from tilec.language.builtins import IMPLEMENTATIONS
from tilec.language.surface import Builtin

FUNCTIONS = [name for name in IMPLEMENTATIONS if isinstance(getattr(tilec, name, None), Builtin)]

CALLS = """\
import tilec as tc

M = tc.dims("M")


@tc.kernel
def total(x: tc.Tensor[M], scale: float = 1.0) -> None:
    for m in tc.grid(tc.tiles(M, size=4)):
        x[m] = tc.sum(x[m], axis=0, keepdim=True)
        x[m] = tc.sum(x[m], dim=0)  # wrong
        x[m] = tc.maximum(x[m])  # wrong


total(None, scale=2.0)
total.with_schedule("warps=4")(None, scale="2")  # wrong
total(None, gain=2.0)  # wrong
"""


def test_every_function_has_the_signature_that_the_checker_takes_and_a_docstring_of_its_own():
    assert len(FUNCTIONS) == len([name for name in IMPLEMENTATIONS if "." not in name]) - len(("dims", "draw"))
    assert len({getattr(tilec, name).__doc__ for name in FUNCTIONS} - {None, Builtin.__doc__}) == len(FUNCTIONS)
    for name in FUNCTIONS:
        _, *taken = inspect.signature(IMPLEMENTATIONS[name]).parameters.values()
        shown = inspect.signature(getattr(tilec, name)).parameters.values()
        assert [(p.name, p.kind, p.default) for p in shown] == [(p.name, p.kind, p.default) for p in taken]


def test_a_kernel_shows_its_signature():
    shown = inspect.signature(kernel("pass", "x: tc.Tensor[M, 2 * N] | None, *, eps: float = 0.5"))
    assert str(shown) == "(x: 'tc.Tensor[M, 2 * N] | None', *, eps: 'float' = 0.5)"


def test_a_type_checker_rejects_only_the_wrong_calls(tmp_path):
    """torch is left unread, which would take a minute."""
    checker = pytest.importorskip("mypy.api")
    (tmp_path / "calls.py").write_text(CALLS)
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {Path(tilec.__file__).parents[1]}\nfollow_imports = silent\nno_site_packages = True\n"
    )
    options = ["--config-file", tmp_path / "mypy.ini", "--cache-dir", os.devnull, tmp_path / "calls.py"]
    report, *_ = checker.run(list(map(str, options)))
    wrong = [number for number, line in enumerate(CALLS.splitlines(), 1) if line.endswith("# wrong")]
    assert sorted(set(map(int, re.findall(r"calls.py:(\d+): error", report)))) == wrong, report


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("y = tl.load(x + m)", r"`x\[m, n\]` loads"),
        ("y = tl.arange(0, 4)", "use `tc.arange`"),
        ("y = torch.clamp(x[m], 0)", "`tc.maximum` and `tc.minimum`"),
        ("y = x[m].sum()", r"`tc.sum\(...\)`"),
        ("y = x[m].view(2, -1)", "x.reshape"),
        ("y = tc.associative_scan(x[m], 0, max)", "tc.scan"),
        ("y = tc.softmax(x[m])", r"tc.exp\(x - tc.max"),
        ("y = x[m].pow(2)", r"x \*\* 2"),
        ("y = round(x[m])", "use `tc.round`"),
        ("y = x.sum()", r"`tc.sum\(x\[...\]\)`"),
        ("y = x.stride(0)", "works out the addresses"),
        ("y = tc.max(x[m], 0).values", "`tc.argmax` positions"),
        ("y = tc.dot(x[m], x[m], x[m])", r"acc \+= a @ b"),
        ("x.index_add_(0, m, 1)", "tc.atomic_add"),
    ],
)
def test_a_name_from_triton_or_torch_gets_a_hint(line, hint):
    with pytest.raises(tilec.CompileError, match=hint):
        kernel(f"for m in tc.grid(tc.tiles(M)):\n    {line}", "x: tc.Tensor[M]")(torch.ones(4))


def test_an_unsupported_dtype_is_refused_with_its_line():
    with pytest.raises(tilec.ArgumentError, match="has dtype torch.int16") as raised:
        kernel("pass", "x: tc.Tensor[M]")(torch.ones(4, dtype=torch.int16))
    assert raised.value.location.line == 5
