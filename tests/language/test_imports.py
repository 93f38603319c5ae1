"""A .tile file that imports from those beside it."""

import pickle

import pytest
import torch

import tilec

COMMON = "import tilec as tc\nfrom .constants import *\n\ndef fade(x):\n    return x * RATE\n"
MAIN = """import tilec as tc
from .common import fade as dim
from .constants import RATE

N = tc.dims("N")

@tc.kernel
def faded(x: tc.Tensor[N]):
    out = tc.empty([N])
    for n in tc.grid(tc.tiles(N)):
        out[n] = dim(x[n]) + RATE
    return out
"""


def load(folder, **changes):
    for name, text in ({"main": MAIN, "common": COMMON, "constants": "RATE = 0.5\n"} | changes).items():
        (folder / f"{name}.tile").write_text(text)
    return tilec.load(folder / "main.tile").faded


def test_helpers_and_constants_are_imported_and_follow_edits(tmp_path):
    assert load(tmp_path)(torch.ones(1)).item() == 1
    assert load(tmp_path, constants="RATE = 2.0\n")(torch.ones(1)).item() == 4


def test_a_pickle_holds_the_imported_files(tmp_path):
    pickled = pickle.dumps(load(tmp_path))
    for path in tmp_path.glob("*.tile"):
        path.unlink()
    assert pickle.loads(pickled)(torch.ones(1)).item() == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"constants": "from .main import N\n"}, "constants.tile:1.*main.tile imports common.tile imports constants"),
        ({"common": "from .absent import x\n"}, "common.tile:1.*there is no file .*absent.tile"),
        ({"common": "def faded(x):\n    return x\n"}, "(?s)main.tile:2.*common.tile has no `fade`.*mean `faded`"),
        ({"common": "def fade(x):\n    return y\n"}, "(?s)common.tile:2.*main.tile:11"),
        ({"common": "from ..other import fade\n"}, "common.tile:1"),
    ],
)
def test_a_mistake_is_shown_at_its_line(tmp_path, changes, message):
    with pytest.raises(tilec.CompileError, match=message):
        load(tmp_path, **changes)(torch.ones(1))
