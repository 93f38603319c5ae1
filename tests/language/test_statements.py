"""Loops around grids, and `assert` and `print`."""

import ctypes

import pytest
import torch

import tilec
from tests.language.sources import kernel


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_launches_in_a_loop(steps, device):
    body = """
        both = tc.zeros([2, M])
        for m in tc.grid(tc.tiles(M)):
            both[0, m] = x[m]
        for i in range(steps):
            distance = 1 << i
            for m in tc.grid(tc.tiles(M, size=8)):
                both[1 - i % 2, m] = both[i % 2, m] + both[i % 2, m - distance]
            for j in reversed(range(i, steps, 2)):
                for m in tc.grid(tc.tiles(j + 1)):
                    x[m] = x[m] * 0.5 + j
        return both
    """
    x = torch.randint(0, 9, (20,)).float()
    expected, given = [sum(x[max(at + 1 - 2**steps, 0) : at + 1]) for at in range(20)], x.clone().to(device)
    both = kernel(body, "x: tc.Tensor[M], steps: int")(given, steps)
    for j in (j for i in range(steps) for j in reversed(range(i, steps, 2))):
        x[: j + 1] = x[: j + 1] * 0.5 + j
    assert both[steps % 2].tolist() == expected and torch.equal(given.cpu(), x)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("assert i > 0", "tc.require"),
        ("total += i", "cannot change `total`"),
        ("y = tc.empty([i])", "a new tensor cannot be in"),
    ],
)
def test_a_loop_around_grids_carries_allocates_and_asserts_nothing(line, message):
    with pytest.raises(tilec.CompileError, match=message):
        kernel(f"total = 0\nfor i in range(M):\n    {line}", "x: tc.Tensor[M]")(torch.ones(3))


def test_a_loop_around_grids_has_no_derived_gradient():
    body = """
        out = tc.zeros([M])
        for i in range(M):
            for m in tc.grid(tc.tiles(M)):
                out[m] += x[m]
        return out
    """
    with pytest.raises(tilec.TilecError, match="launches grids in a run-time loop"):
        kernel(body, "x: tc.Tensor[M]")(torch.ones(3, requires_grad=True)).sum().backward()


CHECKED = """
    for m in tc.grid(tc.tiles(M, size=4)):
        assert x[m] > 0, "100% positive"
        if m.id == 1:
            print("tile", m.id, x[m])
        x[m] += 1
"""


def test_an_assertion_is_checked_by_the_interpreter_alone():
    with pytest.raises(AssertionError, match="an assertion failed: 100% positive") as raised:
        kernel(CHECKED, "x: tc.Tensor[M]")(torch.tensor([1.0, 1, -1]))
    assert raised.value.location.line == 7
    with tilec.use_backend("simulator"):
        kernel(CHECKED, "x: tc.Tensor[M]")(x := torch.tensor([-1.0]))
    assert x.item() == 0


def test_every_backend_prints_and_asserts_when_debugging(device, monkeypatch, capfd):
    monkeypatch.setenv("TILEC_DEBUG", "1")
    checked, x = kernel(CHECKED, "x: tc.Tensor[M]"), torch.tensor([1, 1, 1, 1, 7.25, 8.5], device=device)
    checked(x)
    assert x.tolist() == [2, 2, 2, 2, 8.25, 9.5]
    ctypes.CDLL(None).fflush(None)  # the driver prints through C's buffer
    shown = capfd.readouterr().out
    assert "tile" in shown and shown.count("7.25") == shown.count("8.5") == 1
    if not x.is_cuda:  # a GPU's failed assertion ends its context
        with pytest.raises(AssertionError, match="positive"):
            checked(-x)
