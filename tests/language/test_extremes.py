"""Absurd numbers and very long chains work, or are refused with a reason."""

import pytest
import torch

import tilec
from tests.language.sources import from_tile, module
from tilec.cli import main

PRODUCT = """
    out = tc.empty([M, N], a.dtype)
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        acc = tc.zeros([m, n])
        for k in tc.tiles(K):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc * scale
    return out
"""
COUNTED_OPTIONS = ("warps", "stages", "blocks", "group", "cluster", "split")


def saved(folder, body, signature, example):
    path = folder / "kernel.tile"
    path.write_text(module(body, signature).replace("@tc.kernel", f"@tc.kernel\n@tc.example({example})"))
    return str(path)


@pytest.mark.parametrize(
    ("flags", "example", "message"),
    [
        *((f"--schedule {name}={10**12}", "", f"{name}={10**12}, but") for name in (*COUNTED_OPTIONS, "m")),
        ("--schedule stages=" + "9" * 5000, "", "from 0 to 256"),
        ("--schedule stages=256 --backend triton", "", "shared memory"),
        ("--schedule stages=256 --backend cutedsl", "", "shared memory"),
        (f"--set M={10**20}", "", "`a` is too large"),
        (f"--set M={2**40},N={2**40},K=1", "", "bytes of out would not fit"),
        (f"--set scale={10**400}", "", "`scale` is too large for a float"),
        ("", "a=tc.draw(strides=(2**70, 1))", "`a` is too large"),
        ("", "a=tc.draw(tc.i64, low=0, high=2**70)", "must fit in 64 bits"),
        ("--arch sm_99", "", "not an architecture"),
        ("--arch gfx999", "", "not an architecture"),
    ],
    ids=lambda value: value[:40],
)
def test_an_absurd_setting_is_refused(flags, example, message, tmp_path, capsys):
    signature = "a: tc.Tensor[M, K], b: tc.Tensor[K, N], scale: float = 1.0"
    path = saved(tmp_path, PRODUCT, signature, f"M=256, N=256, K=4096, dtype=tc.bf16, {example}")
    assert main(["explain", path, *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("value", [-1, 10**12, 2.5, "4"])
@pytest.mark.parametrize("name", COUNTED_OPTIONS)
def test_a_schedule_made_in_python_is_checked_too(name, value):
    with pytest.raises(tilec.ScheduleError, match=f"gives {name}="):
        tilec.GridSchedule(**{name: value})


@pytest.mark.parametrize("flags", ["--timeout nan", "--timeout -1", f"--jobs {10**20}"])
def test_an_absurd_flag_is_refused(flags, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["verify", "kernel.tile", *flags.split()])
    assert "is not a" in capsys.readouterr().err


@pytest.mark.parametrize(("step", "count"), [("min(stop, N + i)", 1200), ("min(stop, stop)", 60)])
def test_a_long_chain_bounds_a_loop(step, count, tmp_path):
    body = f"""
        stop, fits, count = N, N > 0, {count}
        for i in range(count):
            stop, fits = {step}, fits and N != 200 + i
        tc.require(fits)
        for t in tc.grid(tc.tiles(stop)):
            y[t] = x[t]
    """
    path = saved(tmp_path, body, "x: tc.Tensor[N], y: tc.Tensor[N]", "N=100")
    assert main(["explain", path, "--backend", "cutedsl"]) == 0


def test_the_least_integer_wraps_when_it_is_negated(device):
    body = "for i in tc.grid(1):\n    x[0], x[1], x[2] = -n, abs(n), n // -1"
    x = torch.zeros(3, dtype=torch.int64, device=device)
    tilec.Kernel(from_tile(module(body, "x: tc.Tensor[N], n: int")))(x, -(2**63))
    assert x.tolist() == [-(2**63)] * 3


def test_a_size_computed_from_a_float_is_the_same_on_every_backend(device):
    body = "out = tc.empty([int(N * share)])\nfor i in tc.grid(len(out)):\n    out[i] = x[i]\nreturn out"
    kernel = tilec.Kernel(from_tile(module(body, "x: tc.Tensor[N], share: float")))
    assert len(kernel(torch.ones(100, device=device), 0.29)) == int(100 * 0.29) == 28
