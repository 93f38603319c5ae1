"""What only decorated functions have: closures, module constants, aliases and postponed annotations."""

from __future__ import annotations

import math
from types import SimpleNamespace

import pytest
import torch

import tilec
import tilec as other_name
from tests.language.sources import run
from tilec import CompileError, Tensor, grid, tiles
from tilec.language import from_function

M = tilec.dims("M")
SETTINGS = SimpleNamespace(gain=3, dtype=torch.float16)
X = torch.linspace(-2, 2, 9)


@from_function
def activate(x: Tensor[M], act: tilec.Const):
    out = other_name.empty([M], x.dtype)
    for m in grid(tiles(M)):
        out[m] = act(x[m])
    return out


def relu(x):
    return tilec.maximum(x, 0.0)


def make_scaler(gain):
    def scale(x):
        return x * gain

    return scale


PAIR = lambda x: x + 1, lambda x: x - 1


@pytest.mark.parametrize(
    ("act", "expected"),
    [
        (tilec.silu, X * X.sigmoid()),
        (relu, X.relu()),
        (abs, X.abs()),
        (make_scaler(5), X * 5),
        (PAIR[0], X + 1),
        (PAIR[1], X - 1),
        (lambda x: math.exp(x) * math.cos(math.pi), -X.exp()),
    ],
)
def test_a_constant_may_be_any_function_of_the_language(act, expected):
    torch.testing.assert_close(run(activate, x=X, act=act), expected)


def test_closures_later_helpers_and_local_dimensions():
    Length = tilec.dims("Length")

    @from_function
    def kernel(x: Tensor[Length]):
        out = tilec.empty(x.shape, SETTINGS.dtype)
        for m in grid(tiles(len(x))):
            out[m] = later(x[m]) * SETTINGS.gain
        return out

    def later(x):
        return x + shift

    shift = 1
    torch.testing.assert_close(run(kernel, x=X), ((X + 1) * 3).half())


def test_examples_are_completed():
    H, G = tilec.dims("H G")

    @from_function
    @tilec.example(H=4 * G, G=2, dtype=tilec.bf16, at=tilec.draw(distinct=True, low=0, high=H), n=H - 1, z=None)
    @tilec.example(H=1, G=1, n=0, M=5, x=tilec.draw(order=(1, 0), pad=3))
    def kernel(x: Tensor[H, G], at: Tensor[G], n: int, z: Tensor[M] | None = None, flag: tilec.Const = True):
        pass

    first, second = kernel.examples
    assert first.sizes_at() == {"G": 2, "H": 8} and first.sizes_at({"G": 3}) == {"G": 3, "H": 12}
    assert first.dtypes == {"x": tilec.bf16, "at": tilec.i32}
    assert (first.scalars_at(first.sizes_at()), first.constants) == ({"n": 7}, {"flag": True})
    assert first.tensors["at"].at(first.sizes_at()).high == 8
    assert second.tensors["x"].strides_for((5, 2), {}) == (1, 8) and "z" in second.tensors


def test_torch_is_not_the_language():
    with pytest.raises(CompileError, match="use `tc.exp`"):
        run(activate, x=X, act=lambda x: torch.exp(x))


def test_a_function_with_no_source_is_refused():
    with pytest.raises(CompileError, match="source of `<lambda>` cannot be read"):
        run(activate, x=X, act=eval("lambda x: x"))


def test_the_language_cannot_be_called_from_python():
    with pytest.raises(CompileError, match="only inside a kernel"):
        tilec.exp(1.0)
