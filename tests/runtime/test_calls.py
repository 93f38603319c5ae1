import gc
import threading
import weakref
from contextlib import contextmanager

import numpy
import pytest
import torch

import tilec as tc
from tests.runtime.samples import M, add_into, affine
from tilec.runtime import kernel as kernel_module
from tilec.runtime import launchers


@tc.kernel
def fill(type: tc.Tensor[M], float: tc.Const, _: float = 0.0):
    for m in tc.grid(tc.tiles(M)):
        type[m] = tc.zeros([m]) + (float + _)


@pytest.fixture
def launches(monkeypatch):
    """The backend and tile sizes of every call that took the slow path."""
    seen = []

    def recording(call, backend, pinned):
        found = launchers.launcher(call, backend, pinned)
        seen.append((backend, dict(found.schedule.tiles)))
        return found

    monkeypatch.setattr(kernel_module, "launcher", recording)
    kernel_module.forget_choices()
    return seen


def test_defaults_keywords_and_absent_arguments(device):
    x, bias = torch.randn(5, 7, device=device), torch.randn(7, device=device)
    torch.testing.assert_close(affine(x), 2 * x)
    torch.testing.assert_close(affine(x, bias, 3, shift=numpy.int64(4)), 3 * x + 4 + bias)
    torch.testing.assert_close(affine(scale=0.5, x=x, shift=-(2**40)), 0.5 * x - 2**40)


def test_a_repeated_call_takes_the_fast_path(launches):
    for scale in (1.0, 2.0, 3.0):
        assert affine(torch.ones(2, 3), scale=scale)[0, 0] == scale
    assert len(launches) == 1
    affine(torch.ones(3, 2).T)
    assert len(launches) == 2


def test_the_fast_path_keeps_no_tensor_alive():
    x, y = torch.ones(11, 3), torch.ones(11, 3)
    add_into(x, y)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_parameters_may_have_any_name_and_constants_are_told_apart():
    x = torch.empty(3)
    for constant in (1, 2.5, 1):
        fill(x, constant, 1.0)
        assert x.tolist() == [constant + 1] * 3


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (([1.0],), {}, "`x` must be a torch.Tensor, not list"),
        ((None,), {}, "`x` must be a torch.Tensor, not None"),
        ((torch.ones(2),), {}, "`x`"),
        ((torch.ones(2, 3), torch.ones(4)), {}, "`bias`"),
        ((torch.ones(2, 3).double(),), {}, "`x` has dtype torch.float64"),
        ((torch.ones(2, 3).to_sparse(),), {}, "dense"),
        ((torch.ones(2, 3), torch.ones(3, device="meta")), {}, "`bias` is on meta, but `x` is on cpu"),
        ((torch.ones(2, 3),), {"scale": "2"}, "`scale` must be a number"),
        ((torch.ones(2, 3),), {"scale": torch.tensor(2.0)}, "`scale` must be a number"),
        ((torch.ones(2, 3),), {"shift": 0.0}, "`shift` must be an integer"),
        ((torch.ones(2, 3),), {"shift": 2**63}, "64 bits"),
    ],
)
def test_bad_arguments_are_refused_even_after_a_good_call(arguments, keywords, message):
    affine(torch.ones(2, 3))
    with pytest.raises(tc.ArgumentError, match=message):
        affine(*arguments, **keywords)


def test_a_missing_argument_is_the_usual_type_error():
    with pytest.raises(TypeError, match=r"add_into\(\) missing 1 required positional argument: 'source'"):
        add_into(torch.ones(2, 3))


def test_overlap_is_refused_at_every_call_before_anything_is_written():
    buffer = torch.ones(4, 16)
    add_into(buffer[:, :8], buffer[:, 8:])  # interleaved, but apart
    add_into(buffer[:, 8:], buffer[:, :8])
    before = buffer.clone()
    for source in (buffer[:, :8], buffer[:, 4:12]):
        with pytest.raises(tc.ArgumentError, match="`target` is written, but it shares memory with `source`"):
            add_into(buffer[:, :8], source)
    assert torch.equal(buffer, before)


@pytest.mark.parametrize("strides", [(0, 1), (2, 1)])
def test_a_written_tensor_may_not_overlap_itself(strides):
    with pytest.raises(tc.ArgumentError, match="elements share memory"):
        add_into(torch.ones(12).as_strided((2, 3), strides), torch.ones(2, 3))


def test_a_gradient_is_refused_and_never_dropped(device):
    x = torch.ones(2, 3, device=device, requires_grad=True)
    with torch.no_grad():
        assert not affine(x).requires_grad
    target = torch.zeros(2, 3, device=device)
    add_into(target, x)
    with pytest.raises(tc.TilecError, match="writes its argument"):
        (target + x).sum().backward()
    with pytest.raises(tc.ArgumentError, match="requires a gradient"):
        add_into(x, target)


def test_autograd_notices_a_write_to_a_saved_tensor(device):
    saved = torch.ones(2, 3, device=device)
    loss = (torch.ones(2, 3, device=device, requires_grad=True) * saved).sum()
    add_into(saved, torch.ones_like(saved))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device):
    with torch.inference_mode():
        x = torch.ones(2, 3, device=device)
        add_into(x, affine(x))
    assert x.unique().tolist() == [3]


def test_a_named_backend_runs_or_raises(monkeypatch, launches):
    x = torch.ones(2, 3)
    affine(x)
    monkeypatch.setenv("TILEC_BACKEND", "cutedsl")
    with pytest.raises(tc.BackendError, match="needs tensors on an NVIDIA GPU"):
        affine(x)
    with tc.use_backend("triton"):
        affine(x)
    assert [backend for backend, _ in launches] == ["interpreter", "triton"]
    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    with pytest.raises(tc.BackendError, match="no backend 'cuda'"):
        affine(x)


def test_another_threads_choice_is_its_own():
    results = []
    with tc.use_backend("cutedsl"):
        thread = threading.Thread(target=lambda: results.append(affine(torch.ones(2, 3))))
        thread.start()
        thread.join()
    assert results[0].unique().tolist() == [2]


def test_pinning_a_schedule(launches):
    x = torch.ones(40, 40)
    with tc.use_backend("triton"), tc.use_schedule("m=16 n=32"):
        affine(x)
        affine.with_schedule(tc.Schedule({"m": 32, "n": 16}))(x)
    assert launches == [("triton", {"m": 16, "n": 32}), ("triton", {"m": 32, "n": 16})]
    with pytest.raises(tc.ScheduleError, match="did you mean `stages`"):
        affine.with_schedule("stage=2")(x)


def test_a_sweep_of_sizes_compiles_few_variants(monkeypatch):
    from tilec.backends import triton

    loaded = []
    monkeypatch.setattr(launchers, "_loaded", {})
    monkeypatch.setattr(triton, "load", lambda *compiled: loaded.append(compiled) or (lambda *_: None))
    fresh = affine.with_schedule(None)
    with tc.use_backend("triton"):
        for rows in range(1, 513):
            fresh(torch.empty(rows, 4096))
    assert 1 <= len(loaded) <= 10


def test_loading_files(tmp_path):
    source = "import tilec as tc\nN = tc.dims('N')\n@tc.kernel\ndef clear(x: tc.Tensor[N]):\n"
    source += "    for i in tc.grid(N):\n        x[i] = 0.0\n"
    for name in ("a.tile", "a.py"):
        (tmp_path / name).write_text(source)
        kernels, x = tc.load(tmp_path / name), torch.ones(3)
        kernels.clear(x)
        assert not x.any() and list(kernels) == [kernels["clear"]]
    with pytest.raises(AttributeError, match="has no kernel 'clean'; it has clear"):
        kernels.clean(x)
    with pytest.raises(tc.CompileError, match="there is no file"):
        tc.load(tmp_path / "b.tile")


def test_a_launch_makes_its_device_current_and_then_restores_the_other(monkeypatch):
    current = [0]

    @contextmanager
    def selecting(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", selecting)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    for index, during in ((0, [0]), (1, [0, 1])):
        assert launchers._switching_to(torch.device("cuda", index), current.copy)() == during
        assert current == [0]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    for name in ("cuda:0", "cuda:1"):
        out = affine(torch.ones(40, 40, device=name))
        assert str(out.device) == name and out.unique().tolist() == [2]
    assert torch.cuda.current_device() == 0
