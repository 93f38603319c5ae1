"""Triton's pipeliner overwrites some operands too early. The backend avoids that, as the compiled code shows."""

import textwrap

import pytest
import torch

from tests.triton.compiled import pipelined_ir, planned
from tests.triton.sass import overwritten_operand
from tilec import BackendError
from tilec.backends import triton
from tilec.backends.triton import plan
from tilec.backends.triton.hazards import find_hazard

compile_launch = pytest.importorskip("tilec.backends.triton.compiler").compile_launch

SIGNATURE = "a: tc.Tensor[M, K], b: tc.Tensor[N, K], c: tc.Tensor[N, K], out: tc.Tensor[M, N], copy: tc.Tensor[M, K]"
SHAPES = dict.fromkeys(("a", "b", "c", "out", "copy"), (2048, 2048))
BY_TMA, BY_CP_ASYNC = "m=128 n=128 k=64 warps=8 stages=3", "m=64 n=32 k=32 warps=4 stages=2"
DOT, SUM = "acc += x @ w.T", "rows += tc.sum(x * x, axis=1)"
IN_BRANCH = "if k.id % 3 == 0:\n    other += x @ c[n, k].T"

RACES = {
    "a sum of the first operand": ("sm_90a", BY_TMA, [SUM, DOT]),
    "a sum of the second operand": ("sm_90a", BY_CP_ASYNC, [DOT, "columns += tc.sum(w, axis=1)"]),
    "a store": ("sm_90a", BY_TMA, [DOT, "if n.id == 0:\n    copy[m, k] = x"]),
    "a function of the operand": ("sm_90a", BY_TMA, ["other += tc.tanh(x).to(a.dtype) @ w.T", DOT]),
    "a second dot too small for a wgmma": ("sm_90a", BY_CP_ASYNC, [DOT, "flipped += w @ x.T"]),
    "arithmetic that Triton folds": ("sm_90a", BY_TMA, [SUM, "acc += 1.0 * ((x * 1.0).to(a.dtype) @ w.T)"]),
    "a dot in a branch": ("sm_90a", BY_TMA, [SUM, DOT, IN_BRANCH]),
    "a late dot on Blackwell": (
        "sm_100a",
        "m=64 n=64 k=64 warps=4 stages=2",
        [
            "other = other * 0.5 + c[m, k] @ (w * w).to(a.dtype).T",
            "scores = (x @ c[n, k].T * 0.5).to(a.dtype)",
            "rows += tc.sum(scores @ w, axis=1)",
        ],
    ),
    "a computed operand of two dots on Blackwell": (
        "sm_100a",
        BY_TMA,
        ["y = (x * x).to(a.dtype)", "acc += y @ w.T", "other += y @ c[n, k].T"],
    ),
    "a dot in a branch on Blackwell": ("sm_100a", BY_TMA, [DOT, IN_BRANCH]),
}
FROM_REGISTERS = {
    "alone": ["other += (x * x).to(a.dtype) @ w.T"],
    "after a dot from shared memory": ["acc += c[m, k] @ w.T", "other += (x * x).to(a.dtype) @ w.T"],
}
SOUND = {
    "one dot": ("sm_90a", BY_TMA, [DOT]),
    "two dots of one tile": ("sm_90a", BY_TMA, [DOT, "other += x @ c[n, k].T"]),
    "a tile and its transpose": ("sm_90a", BY_TMA, [DOT, "flipped += w @ x.T"]),
    "a later dot that is awaited": ("sm_90a", BY_TMA, [SUM, DOT, "other += tc.tanh(x @ c[n, k].T)"]),
    "a branch with only dots": ("sm_90a", BY_TMA, [DOT, IN_BRANCH]),
    "Ampere": ("sm_80", BY_TMA, [SUM, DOT, IN_BRANCH]),
    "Blackwell": ("sm_100a", BY_TMA, [SUM, DOT, "acc += c[m, k] @ b[n, k].T"]),
}


def looping(arch, schedule, lines):
    body = textwrap.dedent("""
        for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
            acc, other, flipped = tc.zeros([m, n]), tc.zeros([m, n]), tc.zeros([n, m])
            rows, columns = tc.zeros([m]), tc.zeros([n])
            for k in tc.tiles(K):
                x, w = a[m, k], b[n, k]
        {}
            out[m, n] = acc + other + flipped.T + rows[:, None] + columns[None, :]
    """).format(textwrap.indent("\n".join(lines), " " * 8))
    return planned(body, SIGNATURE, schedule, arch, torch.bfloat16, **SHAPES)


def unprotect(monkeypatch):
    monkeypatch.setattr(plan, "protect_operands", lambda body, pipeliner: body)


@pytest.mark.parametrize("name", RACES)
def test_no_stage_is_refilled_while_it_is_read(name, monkeypatch):
    variant, schedule = looping(*RACES[name])
    assert find_hazard(pipelined_ir(variant, schedule)) is None
    assert "refill" in triton.explain(variant, schedule)
    unprotect(monkeypatch)
    assert find_hazard(pipelined_ir(variant, schedule))


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loop_is_left_alone(name):
    variant, schedule = looping(*SOUND[name])
    assert "opaque" not in triton.emit(variant, schedule)
    assert find_hazard(pipelined_ir(variant, schedule)) is None


@pytest.mark.parametrize("name", FROM_REGISTERS)
def test_no_register_is_overwritten_while_a_wgmma_reads_it(name, monkeypatch):
    def sass():
        variant, schedule = looping("sm_90a", BY_TMA, FROM_REGISTERS[name])
        emitted = triton.write_module(variant, schedule)
        return compile_launch(emitted, emitted.launches[0], variant.target).asm["sass"]

    has_old_ptxas = triton.tool_version().startswith(("3.6.", "3.7.", "3.8."))
    protected = sass()
    assert overwritten_operand(protected) is None
    if name == "alone" and not has_old_ptxas:
        assert "DEPBAR.LE gsb0, 0x1" in protected
    else:
        unprotect(monkeypatch)
        assert overwritten_operand(sass())


def test_a_hazard_that_remains_is_refused(monkeypatch):
    unprotect(monkeypatch)
    with pytest.raises(BackendError, match=r"refill the shared memory of `x` while") as caught:
        triton.binaries(*looping("sm_90a", BY_CP_ASYNC, [SUM, DOT]))
    assert "stages=1" in caught.value.hint and caught.value.location.line


def on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in SHAPES.values()]


@pytest.mark.gpu
def test_a_hazard_that_remains_is_never_launched(monkeypatch):
    tensors = on_hopper()
    before = tensors[3].clone()
    unprotect(monkeypatch)
    run = triton.load(*looping("sm_90a", BY_TMA, [SUM, DOT]))
    for _ in range(2):
        with pytest.raises(BackendError, match="refill"):
            run(*tensors)
    assert torch.equal(tensors[3], before)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arch", "schedule", "lines"),
    [
        *(case for case in RACES.values() if case[0] == "sm_90a"),
        *(("sm_90a", BY_TMA, lines) for lines in FROM_REGISTERS.values()),
    ],
)
def test_a_pipeline_gives_the_result_of_one_stage(arch, schedule, lines):
    tensors, results = on_hopper(), []
    for each in (schedule, schedule[:-1] + "1"):
        triton.load(*looping(arch, each, lines))(*tensors)
        results.append(tensors[3].clone())
    torch.testing.assert_close(*results, atol=0.01, rtol=2**-7)
