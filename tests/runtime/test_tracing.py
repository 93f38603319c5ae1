import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tilec as tc
from tests.runtime.samples import M, add_into, affine, halves


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


def model(x, total, seen):
    add_into(total[:, 1:], affine(x + 1, x[0], shift=x.shape[0], scale=x.shape[1] ** -0.5))
    upper, same, sums, again = halves(total, function=tc.silu, seen=seen)
    return upper + again, same * 2, sums[1:]


def assert_like_eager(function, rows, device):
    inputs = [torch.randn(shape, device=device) for shape in ((2 * rows, 7), (2 * rows, 8), (rows,))]
    copies = copy.deepcopy(inputs)
    torch.testing.assert_close((function(*inputs), inputs), (model(*copies), copies))


@pytest.mark.parametrize(
    ("backend", "place"),
    [("eager", "cpu"), ("aot_eager", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)],
)
def test_one_graph_serves_every_size(backend, place):
    function = compiled(model, backend)
    assert_like_eager(function, 3, place)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(function, 11, place)


def test_inductor_keeps_the_writes():
    """Nothing here but kernels, so that it needs no C++ compiler."""
    function = compiled(lambda x, total: add_into(total, affine(x)), "inductor")
    total = torch.ones(4, 3)
    function(torch.ones(4, 3), total)
    assert total.unique().tolist() == [3]


def test_a_changed_constant_kernel_or_whole_dimension_is_noticed():
    def double(x):
        return 2 * x

    def square(x):
        return x * x

    function = compiled(lambda kernel, x, constant: kernel(x, constant)[0])
    for constant, width, expected in [(double, 3, 6), (square, 3, 9), (tc.abs, 3, 3), (tc.abs, 5, 3)]:
        assert function(halves, torch.full((4, width), 3.0), constant).tolist() == [[expected] * width] * 2
    with pytest.raises(tc.ScheduleError, match="no such loop"):
        function(halves.with_schedule("rows=8"), torch.ones(4, 5), tc.abs)


def test_a_dtype_from_a_table_is_a_constant():
    @tc.kernel
    def converted(x: tc.Tensor[M], dtype: tc.Const):
        out = tc.empty([M], dtype)
        for m in tc.grid(tc.tiles(M)):
            out[m] = x[m]
        return out

    table = {torch.bfloat16: tc.bf16, torch.float16: tc.f16}
    function = compiled(lambda x, dtype: converted(x, table[dtype]))
    assert [function(torch.ones(3), dtype).dtype for dtype in table] == list(table)


def test_the_backend_is_chosen_when_the_graph_runs():
    function = compiled(lambda x: affine(x))
    function(torch.ones(2, 3))
    with tc.use_backend("cutedsl"), pytest.raises(tc.BackendError, match="needs tensors on an NVIDIA GPU"):
        function(torch.ones(2, 3))


def test_a_graph_that_writes_an_argument_runs_and_a_gradient_is_refused():
    def function(x):
        total = torch.zeros_like(x)
        add_into(total, x)
        return x + total

    out = compiled(function)(torch.ones(2, 3, requires_grad=True))
    assert out.unique().tolist() == [2]
    with pytest.raises(tc.TilecError, match="writes its argument"):
        out.sum().backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: affine.as_operator(x.T, x[:, 0], shift=3),
        lambda x: add_into.as_operator(x, x + 1),
        lambda x: halves.as_operator(x, tc.exp, torch.zeros(2)),
    ],
)
def test_opcheck(call):
    assert set(torch.library.opcheck(*call(torch.randn(4, 3))).values()) == {"SUCCESS"}


def test_other_tracers_see_the_operator():
    x = torch.ones(4, 3)
    affine(x)
    assert make_fx(lambda x: affine(x))(x)(3 * x).unique().tolist() == [6]
    with FakeTensorMode():
        assert [each.shape for each in halves(torch.empty(10, 3), tc.exp)] == [(5, 3), (6,)]

    class Scale(torch.nn.Module):
        def forward(self, x):
            return affine(x)

    exported = torch.export.export(Scale(), (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert exported.module()(torch.ones(9, 3)).tolist() == [[2] * 3] * 9


def test_a_result_whose_shape_follows_the_schedule_cannot_be_traced():
    @tc.kernel
    def sums(x: tc.Tensor[M]):
        chunks = tc.tiles(M)
        out = tc.empty([chunks.count], tc.f32)
        for m in tc.grid(chunks):
            out[m.id] = tc.sum(x[m], axis=0)
        return out

    with FakeTensorMode(), pytest.raises(tc.CompileError, match="depends on a tile size"):
        sums(torch.empty(9))
