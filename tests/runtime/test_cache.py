import errno
import importlib.util
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilec
from tilec import cache
from tilec.backends import triton
from tilec.runtime import compile_cache
from tilec.runtime.kernel import bound
from tilec.runtime.launchers import plan
from tilec.variant import Target

KERNEL = """
import tilec as tc
N = tc.dims("N")

def helper(x):
    return {}

@tc.kernel
def k(x: tc.Tensor[N], factor: tc.Const):
    for n in tc.grid(tc.tiles(N)):
        x[n] = helper(x[n]) * factor
"""
WRITER = """
import os, sys, time
from tilec.cache import cached_file

def build(path):
    print("built", flush=True)
    path.write_text("half")
    if sys.argv[1] == "die":
        os._exit(1)
    time.sleep(0.2)
    path.write_text("whole")

print(cached_file(["shared"], ".txt", build).read_text())
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def writer(mode):
    command = [sys.executable, "-c", WRITER, mode]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2])


def test_a_killed_writer_and_then_eight_at_once_build_one_whole_file():
    assert writer("die").communicate()[0] == "built\n"
    words = [word for each in [writer("live") for _ in range(8)] for word in each.communicate()[0].split()]
    assert sorted(words) == ["built"] + ["whole"] * 8


def test_a_damaged_entry_is_built_again():
    cache.cached_file(["key"], ".bin", lambda path: path.write_text("right")).write_text("wrong")
    assert cache.cached_file(["key"], ".bin", lambda path: path.write_text("right")).read_text() == "right"
    assert cache.cached_file(["key"], ".bin", pytest.fail).read_text() == "right"


def test_an_unusable_folder_is_passed_over(root):
    root.write_text("a file where the folder should be")
    assert cache.cached_file(["key"], ".bin", lambda path: path.write_text("right")).read_text() == "right"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_is_still_read(root, monkeypatch, code):
    cache.cached_file(["old"], ".bin", lambda path: path.write_text("kept"))
    replace = os.replace

    def refusing(source, target):
        if root in Path(target).parents:
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    assert cache.cached_file(["old"], ".bin", pytest.fail).read_text() == "kept"
    assert cache.cached_file(["new"], ".bin", lambda path: path.write_text("right")).read_text() == "right"
    assert not list(root.rglob(".partial-*"))


def test_a_warm_start_runs_no_pass_and_any_change_is_a_miss(tmp_path, monkeypatch):
    def start(factor=2, helper="x * x", pinned=None, arch="sm_90a", compiler="one"):
        """As a new process would: the source, and the steps that were not skipped."""
        monkeypatch.setattr(compile_cache, "_chosen", {})
        monkeypatch.setattr(compile_cache, "compiler_digest", lambda: compiler)
        steps.clear()
        (tmp_path / "k.tile").write_text(KERNEL.format(helper))
        call = bound(tilec.load(tmp_path / "k.tile").k, (torch.ones(4096), factor), {})
        return compile_cache.source("triton", *plan(call, "triton", Target(arch), pinned)), list(steps)

    steps = []
    for step in (triton.choose_schedule, triton.emit):
        monkeypatch.setattr(triton, step.__name__, lambda *a, step=step: steps.append(step.__name__) or step(*a))
    monkeypatch.setattr(compile_cache, "_WORTH_KEEPING", -1)
    source, cold = start()
    assert cold == ["choose_schedule", "emit"] and start() == (source, [])
    for change in ({"factor": 3}, {"helper": "x + x"}, {"pinned": "n=32"}, {"arch": "sm_80"}, {"compiler": "two"}):
        changed, taken = start(**change)
        assert taken == cold and (changed != source or "compiler" in change)


def test_the_key_covers_every_module_that_a_backend_imports():
    text = "".join(path.read_text() for path in Path(triton.__file__).parents[1].rglob("*.py"))
    names = set(re.findall(r"^from (tilec[\w.]*) import", text, re.MULTILINE))
    names.discard("tilec.export.loader")  # for the processor's features, which keys hold themselves
    files = {Path(importlib.util.find_spec(name).origin) for name in names}
    assert len(files) > 20 and files <= set(cache._compiler_files())


def test_a_generated_module_has_readable_source():
    source = "def answer():\n    return 'é'\n"
    module = cache.module_from_source(source)
    assert module.answer() == "é" and inspect.getsource(module.answer) == source
    assert cache.module_from_source(source) is module


def test_clearing_leaves_other_files(root):
    cache.cached_file(["key"], ".bin", lambda path: path.write_text("right"))
    (root / "v1-notes").mkdir()
    assert len(cache.entries()) == 1
    cache.clear()
    assert [path.name for path in root.iterdir()] == ["v1-notes"]
