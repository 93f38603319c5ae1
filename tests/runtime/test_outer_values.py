"""A kernel reads helpers and globals as a Python function does, in every variant and on every path."""

import gc
import importlib
import linecache
import sys
import weakref
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tilec as tc
from tilec.runtime import arguments

SOURCE = """
import tilec as tc

N = tc.dims("N")

def make():
    shift = 0
    def shifted(v):
        return v + shift
    def set_shift(value):
        nonlocal shift
        shift = value
    return shifted, set_shift

@tc.kernel
def k(x: tc.Tensor[N]):
    out = tc.empty([N + EXTRA], x.dtype)
    for n in tc.grid(tc.tiles(N)):
        out[n] = shifted(helper(x[n])) * SCALE + config.inner.bias + sum(TERMS[0]) + abs(0)
    return out

def helper(v, by=1):
    return v + by

SCALE, EXTRA, TERMS = 2.0, 0, ([0],)
shifted, set_shift = make()
"""
CHANGES = {
    "SCALE = 10.0": 20,
    "def helper(v):\n    return v + 2": 6,
    "helper.__defaults__ = (3,)": 8,
    "helper.__code__ = (lambda v, by: v - by).__code__": 0,
    "set_shift(5)": 14,
    "config.inner.bias = 7": 11,
    "config.inner = type(config.inner)(bias=8)": 12,
    "TERMS[0].append(9)": 13,
    "TERMS[0][0] = 1": 5,
    "abs = lambda v: 3": 7,
    "N = 77": 4,  # a dimension stays what it was in the signature
}


@pytest.fixture
def notebook(tmp_path):
    """A module whose `run` executes a cell in it."""
    module = ModuleType("notebook")

    def run(cell):
        path = tmp_path / f"cell_{len(list(tmp_path.iterdir()))}.py"
        path.write_text(cell)
        exec(compile(cell, path, "exec"), vars(module))

    module.run = run
    module.config = ModuleType("config")
    module.config.inner = SimpleNamespace(bias=0)
    run(SOURCE)
    return module


@pytest.fixture
def checks(monkeypatch):
    made, check = [], arguments.check
    monkeypatch.setattr(arguments, "check", lambda *given: made.append(given[0].name) or check(*given))
    return made


@pytest.mark.parametrize("change", CHANGES)
def test_old_and_new_variants_and_traced_graphs_see_a_change(notebook, change):
    x = torch.ones(3)
    graph = make_fx(lambda x: notebook.k(x))(x)
    assert notebook.k(x).tolist() == [4] * 3
    notebook.run(change)
    for result in (notebook.k(x), notebook.k(x.half()), notebook.k.with_schedule("n=2")(x), graph(x)):
        assert result.tolist() == [CHANGES[change]] * 3


def test_every_backend_sees_a_change(notebook, device):
    x = torch.ones(3, device=device)
    for notebook.SCALE in (2.0, 3.0, 2.0):
        assert notebook.k(x).tolist() == [2 * notebook.SCALE] * 3


def test_torch_compile_traces_again_and_a_fixed_graph_refuses_another_shape(notebook):
    torch.compiler.reset()
    x, kernel = torch.ones(3), notebook.k
    compiled = torch.compile(lambda x: kernel(x)[:3] + kernel(x).shape[0], backend="aot_eager", fullgraph=True)
    graph = make_fx(lambda x: kernel(x))(x)
    assert compiled(x).tolist() == [7] * 3
    notebook.run("SCALE = float('2')")
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)
    notebook.run("EXTRA = 2")
    assert compiled(x).tolist() == [9] * 3
    with pytest.raises(tc.TilecError, match="has changed what k returns"):
        graph(x)


def test_only_another_value_is_checked_again(notebook, checks):
    class Config:
        inner = property(lambda _: SimpleNamespace(bias=bias + 0.5))  # new objects at each read

    notebook.config, x = Config(), torch.ones(1)
    for bias in (0, 0, 1, 0, 1):
        assert notebook.k(x).item() == 4.5 + bias
    assert checks == ["k", "k"]


def test_a_deleted_name_is_an_error_and_an_old_object_is_freed(notebook):
    notebook.config = torch.nn.Module()
    notebook.config.inner = SimpleNamespace(bias=0)
    notebook.k(torch.ones(1))
    alive = weakref.ref(notebook.config)
    del notebook.config
    gc.collect()
    assert alive() is None
    with pytest.raises(tc.CompileError, match="unknown name `config`"):
        notebook.k(torch.ones(1))


def test_what_a_constant_reads_is_followed(notebook):
    notebook.run(APPLY)
    x, settings = torch.ones(1), type("Settings", (), {})()
    for settings.scale, shift in ((2, 0), (3, 0), (3, 1)):
        notebook.set_shift(shift)
        assert notebook.apply(x, notebook.shifted, settings).item() == (1 + shift) * settings.scale


APPLY = """
@tc.kernel
def apply(x: tc.Tensor[N], function: tc.Const, settings: tc.Const):
    out = tc.empty([N])
    for n in tc.grid(tc.tiles(N)):
        out[n] = function(x[n]) * settings.scale
    return out
"""
HELPERS = """\
def inner(v):
    return v + 1
def outer(v):
    return inner(v)
"""
USER = """
@tc.kernel
def user(x: tc.Tensor[N]):
    for n in tc.grid(tc.tiles(N)):
        x[n] = helpers.outer(x[n])
"""


@pytest.fixture
def helpers(notebook, tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("helpers") / "edited_helpers.py"
    path.write_text(HELPERS)
    monkeypatch.syspath_prepend(path.parent)
    notebook.helpers = importlib.import_module("edited_helpers")
    yield path
    del sys.modules["edited_helpers"]


@pytest.mark.parametrize("edit", [("+ 1", "+ 100"), ("def inner", "\n\ndef inner"), ("def", "@"), (HELPERS, "")])
def test_an_edited_file_counts_only_once_it_is_reloaded(notebook, helpers, edit):
    notebook.run(USER)
    helpers.write_text(HELPERS.replace(*edit))
    x = torch.zeros(1)
    notebook.user(x)
    assert x.item() == 1
    helpers.write_text(HELPERS.replace("+ 1", "+ 20"))
    importlib.reload(notebook.helpers)
    notebook.user(x)
    assert x.item() == 21


@pytest.mark.parametrize("edit", ["+ 100", "+ 1.0", "- 1", "+ v"])
def test_a_file_that_was_edited_before_any_kernel_named_it_is_refused(notebook, helpers, edit):
    helpers.write_text(HELPERS.replace("+ 1", edit))
    notebook.run(USER)
    with pytest.raises(tc.CompileError, match="source of `inner` in .* is not what Python ran"):
        notebook.user(torch.zeros(1))


@pytest.mark.parametrize("edit", [("1.0", "22.0"), ("[N]", "[2 * N]")])
def test_a_factory_in_an_edited_file_is_refused(notebook, tmp_path, edit):
    cell = """\
from __future__ import annotations
def factory():
    @tc.kernel
    def fill(x: tc.Tensor[N]):
        for i in tc.grid(N):
            x[i] = 1.0
"""
    notebook.run(cell)
    (tmp_path / "cell_1.py").write_text(cell.replace(*edit))
    with pytest.raises(tc.CompileError, match="source of `fill` in .* is not what Python ran"):
        notebook.factory()


def test_a_cell_whose_statements_were_compiled_one_by_one_is_read(notebook, monkeypatch):
    """As IPython does. The bytecode of `tc.grid(...)` then differs from that of the whole cell."""
    body = "@tc.kernel\ndef fill(x: tc.Tensor[N]):\n    for i in tc.grid(N):\n        x[i] = tc.exp(0.0)\n"
    lines = f"import tilec as tc\n{body}".splitlines(keepends=True)
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, lines, "<cell>"))
    exec(compile(f"\n{body}", "<cell>", "exec"), vars(notebook))
    x = torch.zeros(1)
    notebook.fill(x)
    assert x.item() == 1
