"""Each of torch's transforms and tensor subclasses gives what plain torch gives, or a tilec error."""

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import tilec as tc
from tests.runtime.samples import M, add_into, affine, halves

pytestmark = pytest.mark.filterwarnings("ignore:vmap launches", "ignore::DeprecationWarning")

scaled = affine.with_backward(lambda grad, scale: {"x": scaled(grad, scale=scale)})


def ours(x):
    return scaled(x.sin(), scale=3.0, shift=1)


def theirs(x):
    return 3 * x.sin() + 1


def ours_in_place(x):
    total = x.sin()
    add_into(total[:, 1:3], x[:, :-1])
    return total


def theirs_in_place(x):
    total = x.sin()
    total[:, 1:3] += x[:, :-1]
    return total


def loss(function):
    return lambda x: function(x).square().sum()


def batch(x):
    return torch.stack([x, 2 * x, -x], dim=1)


def counted(function, x):
    with FlopCounterMode(display=False):
        return function(x)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def without_tangents(function, x):
    with forward_ad.dual_level():
        return function(x)


FORWARD = {
    "vmap": lambda f, x: func.vmap(f, in_dims=1)(batch(x)),
    "vmap twice": lambda f, x: func.vmap(func.vmap(f, in_dims=1), in_dims=1)(batch(batch(x))),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "functionalize vmap": lambda f, x: func.functionalize(func.vmap(f, in_dims=1))(batch(x)),
    "vmap functionalize": lambda f, x: func.vmap(func.functionalize(f), in_dims=1)(batch(x)),
    "make_fx": lambda f, x: make_fx(f)(x + 1)(x),
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x + 1)(x),
    "make_fx functionalize": lambda f, x: make_fx(func.functionalize(f))(x + 1)(x),
    "vmap of a graph": lambda f, x: func.vmap(make_fx(f)(x + 1), in_dims=1)(batch(x)),
    "jit.trace": lambda f, x: torch.jit.trace(f, x + 1, check_trace=False)(x),
    "dispatch mode": counted,
    "no tangent": without_tangents,
    "jvp of another input": lambda f, x: func.jvp(lambda y: f(x) * y, (x,), (x,)),
    "grad of another input": lambda f, x: func.grad(lambda y: (f(x) * y).sum())(x),
    "wrapper subclass": lambda f, x: f(TwoTensor(x, 2 * x)).b,
}
REVERSE = {
    "grad": lambda f, x: func.grad(loss(f))(x),
    "grad twice": lambda f, x: func.grad(loss(func.grad(loss(f))))(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "per-sample gradients": lambda f, x: func.vmap(func.grad(loss(f)), in_dims=1)(batch(x)),
    "grad vmap": lambda f, x: func.grad(loss(func.vmap(f, in_dims=1)))(batch(x)),
    "grad functionalize": lambda f, x: func.grad(loss(func.functionalize(f)))(x),
    "autograd vmap": lambda f, x: torch.autograd.grad(loss(func.vmap(f))(y := batch(x).requires_grad_()), y),
    "batched gradients": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "graph": lambda f, x: torch.autograd.grad(loss(make_fx(f)(x))(y := x.clone().requires_grad_()), y),
    "jit.trace": lambda f, x: torch.autograd.grad(loss(torch.jit.trace(f, y := x.clone().requires_grad_()))(y), y),
    "compiled": lambda f, x: compiled(func.vmap(func.grad(loss(f)), in_dims=1))(batch(x)),
}
X = torch.linspace(-1, 1, 6).view(2, 3)


@pytest.mark.parametrize("name", FORWARD)
@pytest.mark.parametrize(("function", "reference"), [(ours, theirs), (ours_in_place, theirs_in_place)])
def test_a_transform_gives_what_torch_gives(name, function, reference):
    function(X)  # so that the fast path knows these shapes
    torch.testing.assert_close(FORWARD[name](function, X), FORWARD[name](reference, X))


def test_a_backend_gets_only_real_memory(device):
    x = X.to(device)
    ours_in_place(x)
    for name in ("functionalize", "vmap", "wrapper subclass"):
        torch.testing.assert_close(FORWARD[name](ours_in_place, x), FORWARD[name](theirs_in_place, x))


@pytest.mark.parametrize("name", REVERSE)
def test_a_gradient_comes_from_the_backward_function(name):
    torch.testing.assert_close(REVERSE[name](ours, X), REVERSE[name](theirs, X))


@pytest.mark.parametrize("name", sorted(REVERSE.keys() - {"compiled"}))
def test_through_a_written_argument_a_gradient_is_refused(name):
    with pytest.raises(tc.TilecError, match="writes its argument|requires a gradient"):
        REVERSE[name](ours_in_place, X)


def dual(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    "transform",
    [
        dual,
        lambda f, x: torch.no_grad()(dual)(f, x),
        lambda f, x: dual(make_fx(f)(x), x),
        lambda f, x: dual(compiled(f), x),
        lambda f, x: dual(func.vmap(f), batch(x)),
        lambda f, x: counted(lambda x: dual(f, x), x),
        lambda f, x: func.jvp(f, (x,), (x,)),
        lambda f, x: func.jvp(make_fx(f)(x), (x,), (x,)),
        lambda f, x: func.jacfwd(f)(x),
        lambda f, x: func.hessian(loss(f))(x),
        lambda f, x: func.linearize(f, x),
    ],
)
@pytest.mark.parametrize("function", [ours, ours_in_place])
def test_a_tangent_is_refused_and_never_dropped(transform, function):
    function(X)
    with pytest.raises(tc.TilecError, match="no forward-mode derivative"):
        transform(function, X)


def test_a_function_of_ones_own_can_give_the_tangent():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda x: affine(x))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        jvp = staticmethod(lambda ctx, tangent: affine(tangent))

    torch.testing.assert_close(func.jvp(Double.apply, (X,), (X + 1,)), (2 * X, 2 * X + 2))
    with forward_ad.dual_level():
        torch.testing.assert_close(forward_ad.unpack_dual(Double.apply(forward_ad.make_dual(X, X + 1)))[1], 2 * X + 2)


def test_functionalize_writes_to_its_input_as_torch_does():
    total = torch.zeros(2, 3)
    func.functionalize(add_into)(total, X)
    assert torch.equal(total, X)


def test_what_a_transform_cannot_do_is_named():
    total = torch.zeros(2, 3)
    with pytest.raises(tc.ArgumentError, match="`target` is written, so vmap must map over it"):
        func.vmap(lambda x: add_into(total, x) or x)(torch.ones(4, 2, 3))
    with pytest.raises(tc.ArgumentError, match="`target` is written, which this transform does not allow"):
        func.functionalize(lambda x: add_into(total, x))(X)
    with pytest.raises(tc.TilecError, match="inside torch.func.functionalize"):
        func.functionalize(func.grad(loss(ours)))(X)
    with pytest.raises(tc.TilecError, match="empty batch"):
        func.vmap(affine)(torch.ones(0, 2, 3))
    assert not total.any()


def test_vmap_says_that_it_loops_and_returns_arguments_as_themselves():
    seen = torch.zeros(3, 1)
    with pytest.warns(UserWarning, match="once for each item"):
        upper, same, sums, _ = func.vmap(lambda x, seen: halves(x, tc.abs, seen))(batch(X).transpose(0, 1), seen)
    assert seen.tolist() == same.tolist() == [[1]] * 3
    torch.testing.assert_close((upper[1], sums[1, 1]), (2 * X[:1].abs(), 2 * X[1].sum()))


def test_subclasses_with_memory_of_their_own_run(device):
    class Tagged(torch.Tensor):
        pass

    class Forwarding(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            return super().__torch_dispatch__(operator, types, args, kwargs)

    x = X.to(device)
    for each in (torch.nn.Parameter(x), x.as_subclass(Tagged), torch.Tensor._make_subclass(Forwarding, x)):
        assert affine(each).tolist() == (2 * x).tolist()


def test_a_dtensor_is_refused():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        sharded = DTensor.from_local(X, init_device_mesh("cpu", (2,)), [Shard(0)])
        with pytest.raises(tc.ArgumentError, match="(?s)`x` is a DTensor.*to_local"):
            affine(sharded)
    finally:
        torch.distributed.destroy_process_group()


def test_meta_and_fake_tensors_give_shapes(device):
    for x in (torch.empty(10, 3, device="meta"), FakeTensorMode().from_tensor(torch.empty(10, 3))):
        upper, sums = halves(x.half(), tc.exp)
        assert (type(upper), upper.device, upper.dtype) == (type(x), x.device, torch.half)
        assert (upper.shape, sums.shape) == ((5, 3), (6,))
        add_into(x, x + 1)
    x = torch.empty(2, 3, device="meta", requires_grad=True)
    ours(x).sum().backward()
    assert x.grad.is_meta


def test_meta_tensors_must_meet_the_requirements():
    @tc.kernel
    def even(x: tc.Tensor[M]):
        tc.require(M % 2 == 0)

    with pytest.raises(tc.ArgumentError, match="requires M % 2 == 0"):
        even(torch.empty(3, device="meta"))
