"""Every schedule that the release stored is served to a call of its shape class."""

import json
import re
import shutil
from pathlib import Path

import pytest

STORED = sorted((Path(__file__).parent / "frozen").glob("*/schedules/*.json"))

# What an example needs besides the sizes that a shape class names.
SETTINGS = {
    "dual_gemm": "dtype=tc.bf16",
    "flash_attention": "G=H, scale=0.1, dtype=tc.bf16",
    "gdn_decode": "Batch=Seqs, Tokens=Seqs, Slots=Seqs + 3, H=8, scale=0.1, dtype=tc.bf16, A_log=tc.f32, slots=tc.i32,"
    " cu_seqlens=None, drafts=None, draft_rows=None",
    "mamba2": "G=1, dtype=tc.bf16, A=tc.f32, D=tc.f32, dt_bias=tc.f32, D_channel=None, z=None, initial_states=None,"
    " seq_idx=None, cu_seqlens=None, softplus=True",
    "matmul": "dtype=tc.bf16",
    "scaled_matmul": "dtype=tc.f32, a=tc.e4m3, bias=None",
}
LAYOUTS = {
    "b:16@0": "b=tc.draw(order=(1, 0))",
    "b:8@0": "b=tc.draw(tc.e4m3, order=(1, 0))",
    "a_scale:32@Noneb": "a_scale=tc.draw(strides=(0,))",
    "b_scale:32@Noneb": "b_scale=tc.draw(strides=(0,))",
    "pool:32@2": "pool=tc.draw(tc.f32, order=(0, 1, 3, 2))",
    "pool:32@3": "pool=tc.f32",
}


def example(kernel, shape_class):
    sizes, tensors = (part.split() for part in shape_class.split("|"))
    settings = [size.replace("<=", "=") for size in sizes] + [LAYOUTS[each] for each in tensors if each in LAYOUTS]
    return f"@tc.example({', '.join(settings)}, {SETTINGS[kernel]})\n"


@pytest.mark.filterwarnings("error:ignoring")
@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_each_entry_is_served(path, command, tmp_path):
    stem, kernel, arch = path.stem.split(".")
    shutil.copytree(path.parent, tmp_path / "schedules")
    source, file = (path.parents[1] / f"{stem}.tile").read_text(), tmp_path / f"{stem}.tile"
    for backend, entries in json.loads(path.read_text())["schedules"].items():
        for shape_class, stored in entries.items():
            file.write_text(source.replace("@tc.kernel\n", "@tc.kernel\n" + example(kernel, shape_class), 1))
            printed = command("explain", file, "--kernel", kernel, "--backend", backend, "--arch", arch)
            served = re.search(r"--schedule '(.*)'", printed)[1]
            assert set(stored.split()) <= set(served.split()), (backend, shape_class)
