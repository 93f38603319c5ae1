"""The plugin, in SGLang's release. Its unpacked wheel on `PYTHONPATH` is enough."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tilec.kernels import sglang

ROOT = Path(__file__).parents[2]
INSTALLED = (spec := find_spec("sglang")) and any(
    Path(each, "srt/plugins").is_dir() for each in spec.submodule_search_locations
)
needs_sglang = pytest.mark.skipif(not INSTALLED, reason="needs SGLang")


def run_layer(folder, switch):
    """SGLang finds the plugin by the entry points that pyproject.toml declares."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [line for group, points in groups.items() for line in (f"[{group}]", *map("=".join, points.items()))]
    (installed := folder / "tilec-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: tilec\nVersion: 0\n")
    (installed / "entry_points.txt").write_text("\n".join(lines))
    path = os.pathsep.join([str(folder), str(ROOT), os.environ.get("PYTHONPATH", "")])
    changes = {"PYTHONPATH": path, "TILEC_SGLANG": switch, "TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}
    command = [sys.executable, "-P", Path(__file__).with_name("sglang_layer.py")]
    done = subprocess.run(command, env=os.environ | changes, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_without_the_variable_the_plugin_imports_nothing(monkeypatch):
    monkeypatch.delenv("TILEC_SGLANG", raising=False)
    sglang.register()
    assert "tilec.kernels.sglang.delta_rule" not in sys.modules


@needs_sglang
def test_installing_alone_changes_nothing(tmp_path):
    assert run_layer(tmp_path, "")[0] == {"kernel": "TritonGDNKernel"}


@needs_sglang
def test_decode_prefill_and_verification(tmp_path):
    report, logged = run_layer(tmp_path, "1")
    assert report.pop("kernel") == "TilecGDNKernel"
    assert {name: called for name, (called, *_) in report.items()} == {
        **dict.fromkeys(["decode", "drafts", "lossless drafts"], ["gdn_decode"]),
        **dict.fromkeys(["prefill", "prefix cache"], ["gdn_prefill"]),
        "tree": [],
    }
    assert all(error < 1e-4 for _, *errors in report.values() for error in errors), report
    assert logged.count("a tree of drafts stays on SGLang's kernel") == 1
