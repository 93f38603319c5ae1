"""Derived gradients as a caller meets them: eagerly, compiled, and under torch.func."""

import itertools
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import tilec as tc
from tests.runtime.test_transforms import REVERSE, X
from tilec import kernels

pytestmark = pytest.mark.filterwarnings("ignore:vmap launches", "ignore::DeprecationWarning")

CASES = tc.load(Path(__file__).with_name("cases.tile"))
M, N = tc.dims("M N")


def torch_mlp(x, w1, bias, w2):
    return functional.gelu(x @ w1.T * 0.2 + bias) @ w2.T


def mlp_arguments(rows=9, device="cpu"):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 8), (12, 8), (12,), (4, 12))]


def gradients(function, arguments):
    return torch.autograd.grad(function(*arguments).sum(), [each for each in arguments if each.requires_grad])


def test_a_kernel_trains(device):
    arguments = mlp_arguments(device=device)
    torch.testing.assert_close(gradients(CASES.mlp, arguments), gradients(torch_mlp, arguments), atol=1e-4, rtol=1e-4)


def test_only_what_is_read_is_saved():
    x, w1, bias, w2 = mlp_arguments()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda t: t):
        out = CASES.mlp(x.detach(), w1.detach(), bias.detach(), w2)
    assert saved == [(9, 12)]  # the hidden layer, and no argument
    torch.testing.assert_close(torch.autograd.grad(out.sum(), w2), gradients(torch_mlp, [x, w1, bias, w2])[3:])


def test_under_torch_compile_with_changing_shapes():
    torch.compiler.reset()
    compiled = torch.compile(lambda *each: CASES.mlp(*each).sin(), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (9, 21):
        arguments = mlp_arguments(rows)
        expected = gradients(lambda *each: torch_mlp(*each).sin(), arguments)
        torch.testing.assert_close(gradients(compiled, arguments), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", sorted(REVERSE.keys() - {"grad twice"}))
def test_under_a_transform(name):
    expected = REVERSE[name](lambda x: x.log_softmax(-1), X)
    torch.testing.assert_close(REVERSE[name](CASES.log_softmax, X), expected)


def test_a_nested_grad_is_refused():
    with pytest.raises(tc.TilecError, match="differentiated again"):
        REVERSE["grad twice"](CASES.log_softmax, X)


def torch_dual_gemm(x, weight):
    gate, up = (x @ weight.T).chunk(2, dim=1)
    return functional.silu(gate) * up


def test_create_graph_gives_gradients_that_refuse_only_a_second_derivative():
    x, weight, incoming = (torch.randn(shape, requires_grad=True) for shape in ((5, 8), (12, 8), (5, 6)))
    out = kernels.dual_gemm(x, weight)
    found = torch.autograd.grad(out, (x, weight), incoming, create_graph=True)
    expected = torch.autograd.grad(torch_dual_gemm(x, weight), (x, weight), incoming)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    for gradient, leaf in itertools.product(found, (x, weight, incoming)):
        with pytest.raises(tc.TilecError, match="differentiated again"):
            torch.autograd.grad(gradient.square().sum() + leaf.sum(), leaf, retain_graph=True)
    scale = torch.ones((), requires_grad=True)  # the gradients do not depend on it
    torch.testing.assert_close(torch.autograd.grad((found[0] * scale).sum(), scale)[0], found[0].sum())
    torch.testing.assert_close(torch.autograd.grad(out, (x, weight), incoming), found)


@tc.kernel
def squared_sums(x: tc.Tensor[M, N]):
    out = tc.empty([M])
    for m in tc.grid(tc.tiles(M)):
        total = tc.zeros([m])
        for n in tc.tiles(N):
            total += tc.sum(x[m, n], axis=1)
        out[m] = total * total
    return out


@pytest.mark.parametrize("wrap", [lambda f: f, make_fx], ids=["eager", "traced"])
def test_a_second_derivative_through_what_the_forward_pass_saved_is_refused(wrap):
    """This backward reads neither the argument nor the result, but only the sums."""

    def penalised(x):
        (gradient,) = torch.autograd.grad(squared_sums(x).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.sum() + x.sum(), x)

    with pytest.raises(tc.TilecError, match="differentiated again"):
        wrap(penalised)(X.clone().requires_grad_())


def rounded(v):
    return tc.round(v)


@tc.kernel
def quantise(x: tc.Tensor[M, N]):
    out, unused, signs = tc.empty([M, N]), tc.empty([M, N]), tc.empty([M, N], tc.i32)
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        out[m, n], unused[m, n], signs[m, n] = rounded(x[m, n]), x[m, n], x[m, n] > 0
    return out, x, out, unused, signs


def test_results_may_repeat_or_be_arguments_and_a_rule_may_come_later():
    def gradient():
        x = X.clone().requires_grad_()
        first, same, second, _, signs = quantise(x)
        assert not signs.requires_grad
        return torch.autograd.grad((first + 10 * same + 100 * second).sum(), x)[0].unique().tolist()

    assert gradient() == [10]

    @tc.gradient(rounded)
    def straight_through(grad, result, v):
        return grad

    assert gradient() == [111]


def test_a_pinned_schedule_is_the_forward_passs():
    x = X.clone().requires_grad_()
    with tc.use_schedule("m=1 n=2"):
        CASES.log_softmax(x)[:, 0].sum().backward()
    torch.testing.assert_close(x.grad, torch.func.grad(lambda x: x.log_softmax(-1)[:, 0].sum())(X))
