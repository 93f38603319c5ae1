import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from tilec import cache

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
