"""`verify` must fail when a backend is wrong. Each test plants one fault in a stand-in backend."""

import itertools
import re
from types import SimpleNamespace

import pytest
import torch

import tilec as tc
from tilec.harness import judge, verify
from tilec.harness.problems import small_problems
from tilec.interpreter import interpret

M, N, G = tc.dims("M N G")


@tc.kernel
@tc.example(M=512, N=24, dtype=tc.bf16, state=tc.draw(tc.f32, pad=8))
def causal_sum(x: tc.Tensor[M, N], state: tc.Tensor[N, N]):
    out = tc.empty([M, N], x.dtype)
    for m in tc.grid(tc.tiles(M)):
        out[m, :] = tc.where(m.index[:, None] >= 1, x[m, :] * 3.0, 0.0)
    for i in tc.grid(N):
        state[i, :] = state[i, :] * 0.5
    return out


def plant(monkeypatch, fault):
    def load(variant, schedule):
        def run(x, state, empty):
            out = interpret(variant.program, (x, state), schedule.tiles, empty=empty)
            if len(x) > 100:
                fault(x, state, out)
            return out

        return run

    backend = SimpleNamespace(
        choose_schedule=lambda variant, sizes, pinned: tc.Schedule({"m": 64, **pinned.tiles}),
        emit=lambda *_: "",
        load=load,
    )
    monkeypatch.setattr(verify, "backend_module", lambda _: backend)
    return verify.verify([causal_sum.definition], ["triton"], small=True, jobs=0)


def beyond(tensor, offset):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


def test_a_right_backend_passes_under_two_tile_sizes(monkeypatch):
    result = plant(monkeypatch, lambda *_: None)
    assert result.passed
    assert {outcome.schedule for outcome in result.outcomes} == {"m=64", "m=32"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(lambda x, state, out: out[-1].zero_(), r"out\[295, \d+\] \(tile m=4\) is 0 ", id="dropped tail"),
        pytest.param(lambda x, state, out: out[0].copy_(3 * x[0]), r"out\[0, \d+\] \(tile m=0\)", id="wrong mask"),
        pytest.param(lambda x, state, out: state.copy_(state.T.clone()), r"state\[\d+, \d+\]", id="transposed state"),
        pytest.param(
            lambda x, state, out: out[70, 3].fill_(torch.nan),
            r"out\[70, 3\] \(tile m=1\) is nan \(never written\?\)",
            id="unwritten element",
        ),
        pytest.param(lambda x, state, out: out.mul_(1.02), "times the interpreter's by norm", id="slightly off"),
        pytest.param(lambda x, state, out: beyond(out, out.numel()).zero_(), "outside .* offset 7104", id="after"),
        pytest.param(lambda x, state, out: beyond(state, -1).zero_(), "outside `state`, .* offset -1", id="before"),
        pytest.param(lambda x, state, out: beyond(state, 24).zero_(), "outside `state`, .* offset 24", id="padding"),
        pytest.param(lambda x, state, out: x[2, 1].zero_(), r"changed x\[2, 1\], which the kernel only", id="input"),
        pytest.param(lambda *_: 1 / 0, "ZeroDivisionError", id="exception"),
    ],
)
def test_a_planted_fault_is_named(monkeypatch, fault, message):
    result = plant(monkeypatch, fault)
    assert not result.passed
    assert re.search(message, result.outcomes[0].verdict.fault)


def test_runs_that_differ_in_one_bit_fail(monkeypatch):
    monkeypatch.setitem(judge.RUNS, "cpu", 3)
    flips = itertools.cycle([0, 0, 1])
    result = plant(monkeypatch, lambda x, state, out: out.view(torch.int16)[9, 2].bitwise_xor_(next(flips)))
    assert "two runs differ, first in out[9, 2]" in result.outcomes[0].verdict.fault


def test_an_unwritten_element_is_found_outside_the_sampled_iterations(monkeypatch):
    monkeypatch.setattr(judge, "LARGE", 0)
    monkeypatch.setattr(judge, "SAMPLED_ITERATIONS", 2)
    assert plant(monkeypatch, lambda *_: None).passed
    assert (
        "state[7, 1]"
        in plant(monkeypatch, lambda x, state, out: state[7, 1].fill_(torch.nan)).outcomes[0].verdict.fault
    )


def test_a_kernel_that_depends_on_its_tile_size_fails():
    @tc.kernel
    @tc.example(M=512)
    def local_sums(x: tc.Tensor[M]):
        for m in tc.grid(tc.tiles(M)):
            x[m] = tc.cumsum(x[m], axis=0)

    assert not verify.verify([local_sums.definition], ["interpreter"], jobs=0).passed


def test_a_kernel_that_computes_nothing_does_not_pass():
    @tc.kernel
    @tc.example(M=512)
    def idle(x: tc.Tensor[M]):
        return tc.empty([M], x.dtype)

    assert verify.verify([idle.definition], ["interpreter"], jobs=0).vacuous == ["idle"]


def test_small_sizes_are_ragged_and_meet_the_requirements():
    @tc.kernel
    @tc.example(M=4096, N=40, G=8)
    def grouped(x: tc.Tensor[N, M], scale: tc.Tensor[G]):
        tc.require(N % G == 0 and N > G)
        for i, m in tc.grid(N, tc.tiles(M)):
            x[i, m] = x[i, m] * scale[i // (N // G)]

    sizes = small_problems(grouped.definition, grouped.definition.examples[0])["odd"].sizes
    assert sizes["M"] % 2 and sizes["M"] < 200 and sizes["G"] < sizes["N"] <= 8 and sizes["N"] % sizes["G"] == 0
