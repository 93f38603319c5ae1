"""Compiling ahead, so that no call waits."""

import pytest
import torch

import tilec
from tilec import kernels
from tilec.harness import precompile as ahead
from tilec.runtime import compile_cache, precompiled

M, N = tilec.dims("M N")


@tilec.kernel
def doubled(x: tilec.Tensor[M, N], calls: tilec.Tensor[1]):
    out = tilec.empty([M, N])
    for m, n in tilec.grid(tilec.tiles(M), tilec.tiles(N)):
        out[m, n] = 2 * x[m, n]
    for i in tilec.grid(1):
        calls[i] += 1
    return out


@pytest.fixture(autouse=True)
def forgotten(monkeypatch):
    monkeypatch.setattr(precompiled, "_tables", {})


@pytest.mark.parametrize("jobs", [0, 1])
def test_no_call_in_the_ranges_chooses_a_schedule(device, jobs, monkeypatch, request):
    if jobs and "simulator" not in request.node.name and device.type == "cpu":
        pytest.skip("one backend is enough for the child processes")
    calls = torch.zeros(1, device=device)

    def step(batch, length):
        return doubled(torch.ones(batch, length, device=device), calls)

    modules = tilec.precompile(step, jobs=jobs, batch=[2], length=range(60, 72))
    assert (modules > 0) == ("interpreter" not in request.node.name) and calls.item() == 0
    monkeypatch.setattr(compile_cache, "choose_schedule", None)
    for length in (63, 67, 68, 70):  # each alignment of the rows
        assert step(2, length).eq(2).all()
    assert calls.item() == 4


def test_a_call_far_outside_gets_its_own_schedule(monkeypatch):
    def step(length):
        return doubled(torch.ones(2, length), torch.zeros(1))

    with tilec.use_backend("simulator"):
        tilec.precompile(step, jobs=0, length=[64])
        monkeypatch.setattr(compile_cache, "choose_schedule", lambda *_, **__: 1 / 0)
        assert step(96).eq(2).all()
        with pytest.raises(ZeroDivisionError):
            step(1024)


def test_both_sides_of_a_marked_choice_are_compiled(monkeypatch):
    def step(length):
        dtype = torch.float16 if precompiled.either(length == 72) else torch.float32
        return doubled(torch.ones(2, length, dtype=dtype), torch.zeros(1))

    with tilec.use_backend("simulator"):
        tilec.precompile(step, jobs=0, length=range(64, 97, 32))
        monkeypatch.setattr(compile_cache, "choose_schedule", None)
        assert step(72).eq(2).all() and step(80).eq(2).all()


@pytest.mark.gpu
def test_no_batch_of_the_delta_rule_chooses_a_schedule(monkeypatch):
    def prefill(batch):
        x, gates = torch.zeros(batch, 128, 3, 128, device="cuda").bfloat16(), torch.zeros(batch, 128, 3, device="cuda")
        return kernels.chunk_gated_delta_rule(x, x, x, gates, gates)[0]

    tilec.precompile(prefill, jobs=4, batch=range(24, 65))  # Only 36 to 44 fill a Hopper's one wave.
    monkeypatch.setattr(compile_cache, "choose_schedule", None)
    assert not any(prefill(batch).any() for batch in range(24, 65))


def test_a_range_is_sampled_twice_to_a_doubling():
    samples = ahead._samples("length", range(5, 101))
    assert [size for size, own in samples.items() if own] == [5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 100]
    assert {65, 66} <= samples.keys() and set(ahead._samples("length", range(32, 0, -16))) == {16, 32}


def test_mistakes_are_named():
    with pytest.raises(tilec.ArgumentError, match="batch must be a range or a list"):
        tilec.precompile(print, batch=8)
    with tilec.use_backend("simulator"), tilec.use_schedule("warps=3 cluster=64"):
        with pytest.raises(tilec.BackendError, match="cannot compile doubled ahead"):
            tilec.precompile(lambda: doubled(torch.ones(2, 8), torch.zeros(1)), jobs=0)
