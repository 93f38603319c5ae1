from contextvars import Context

import pytest
import torch

import tilec as tc
from tests.runtime.samples import affine, halves
from tilec.runtime.selection import named_backend


def affine_backward(grad, scale, *, needs):
    return {"x": affine(grad, scale=scale), "bias": grad.sum(0) if "bias" in needs else None}


def halves_backward(grads, x, function, *, result):
    assert function == tc.exp
    upper, sums = (torch.zeros_like(each) if grad is None else grad for grad, each in zip(grads, result))
    return {"x": torch.cat([upper * result[0], sums[1:, None].expand(-1, x.shape[1])])}


smooth_affine, smooth_halves = affine.with_backward(affine_backward), halves.with_backward(halves_backward)


def ours(x, bias):
    upper, sums = smooth_halves(smooth_affine(x, bias, 0.5), tc.exp)
    return upper.sum() + sums.square().sum() + smooth_halves(x, tc.exp)[1].sum()


def plain(x, bias):
    upper, lower = (0.5 * x + bias).chunk(2)
    return upper.exp().sum() + lower.sum(1).square().sum() + x.chunk(2)[1].sum()


def assert_same_gradients(function, device, rows=6):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 5), (5,))]
    torch.testing.assert_close(*(torch.autograd.grad(each(*inputs), inputs) for each in (function, plain)))


def test_gradients_follow_the_backward(device):
    assert_same_gradients(ours, device)


def test_gradients_under_torch_compile():
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_gradients(compiled, "cpu")
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_gradients(compiled, "cpu", rows=14)


def test_a_differentiable_operator_passes_opcheck():
    x = torch.randn(6, 5, requires_grad=True)
    assert set(torch.library.opcheck(*smooth_halves.as_operator(x, tc.exp)).values()) == {"SUCCESS"}


def test_only_what_the_backward_names_is_saved():
    x = torch.ones(2, 3, requires_grad=True)
    middle = x * 1
    out = smooth_affine(middle)
    middle += 1
    out += 1
    out.sum().backward()
    assert x.grad.unique().tolist() == [2]


def test_the_backward_runs_on_the_backend_of_the_forward():
    seen = []
    kernel = affine.with_backward(lambda grad: seen.append(named_backend()) or {"x": grad}).with_schedule("m=16")
    with tc.use_backend("triton"):
        out = kernel(torch.ones(2, 3, requires_grad=True))
    Context().run(out.sum().backward)
    assert seen == ["triton"]


def test_a_backend_that_is_named_around_backward_reaches_it(device):
    seen, x = [], torch.ones(3, device=device, requires_grad=True)
    x.register_hook(lambda _: seen.append(named_backend()))
    (2 * x).sum().backward()
    assert seen == [named_backend()] != [None]


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (None, "must be a function"),
        (lambda: {}, "must be a function"),
        (lambda grad, weight: {}, "unknown `weight`"),
        (lambda grad: grad, "dict of gradients"),
        (lambda grad: {"x": grad}, "no gradient for `bias`"),
    ],
)
def test_a_faulty_backward_is_told_why(backward, message):
    x, bias = torch.ones(2, 3, requires_grad=True), torch.ones(3, requires_grad=True)
    with pytest.raises(tc.TilecError, match=message):
        affine.with_backward(backward)(x, bias).sum().backward()


def test_a_kernel_that_writes_an_argument_is_not_differentiable():
    upper, *_ = smooth_halves(torch.ones(2, 3, requires_grad=True), tc.exp, torch.zeros(1))
    with pytest.raises(tc.TilecError, match="writes its argument"):
        upper.sum().backward()
