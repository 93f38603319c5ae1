import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from operator import call

import pytest
import torch

import tilec as tc
from tests.runtime.samples import M, affine
from tilec import kernels
from tilec.kernels.gemm_gradients import matrix_product

SOURCE = """
import tilec as tc
M = tc.dims("M")

@tc.kernel
def triple(x: tc.Tensor[M]):
    out = tc.empty([M])
    for m in tc.grid(tc.tiles(M)):
        out[m] = 3 * x[m]
    return out
"""


def halve(x: tc.Tensor[M]):
    out = tc.empty([M])
    for m in tc.grid(tc.tiles(M)):
        out[m] = x[m] / 2
    return out


def backward(grad):
    return {"x": 3 * grad}


def restored(value):
    return pickle.loads(pickle.dumps(value))


def gradient(kernel):
    x = torch.ones(2, requires_grad=True)
    kernel(x).sum().backward()
    return x.grad.tolist()


@pytest.mark.parametrize("value", [affine, kernels.matmul, tc.bf16])
def test_what_has_a_name_comes_back_as_itself(value):
    assert restored(value) is copy.deepcopy(value) is copy.copy(value) is value


def test_a_schedule_is_kept():
    with pytest.raises(tc.ScheduleError, match="no such loop"):
        restored(affine.with_schedule(tc.Schedule({"rows": 8})))(torch.ones(2, 3))


def test_a_kernel_made_without_the_decorator():
    assert restored(tc.kernel(halve))(torch.ones(1)).item() == 0.5


def test_a_tile_files_kernel_needs_no_file(tmp_path):
    path = tmp_path / "k.tile"
    path.write_text(SOURCE)
    file = tc.load(path)
    path.unlink()
    assert restored(file)["triple"](torch.ones(1)).item() == 3
    assert gradient(restored(file.triple.with_backward(backward))) == [3, 3]


def test_a_python_files_kernel_keeps_a_backward_that_has_no_name(tmp_path):
    path = tmp_path / "k.py"
    path.write_text(SOURCE + "triple = triple.with_backward(lambda grad: {'x': 3 * grad})\n")
    triple = tc.load(path).triple
    assert gradient(restored(triple)) == gradient(restored(triple.with_schedule("m=1"))) == [3, 3]


def test_a_local_kernel_fails_as_a_local_function_does():
    @tc.kernel
    def local(x: tc.Tensor[M]):
        pass

    with pytest.raises((pickle.PicklingError, AttributeError), match="local object"):
        pickle.dumps(local)


def test_a_module_that_holds_kernels_is_saved():
    module = torch.nn.Module()
    module.product, module.affine, module.activation = matrix_product, affine, tc.silu
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    x = torch.ones(2, 2, requires_grad=True)
    loaded.product(x, loaded.affine(x.detach())).sum().backward()
    assert x.grad.unique().tolist() == [4] and loaded.activation == tc.silu


def test_a_spawned_process_runs_a_kernel_that_it_is_given():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(call, affine.with_schedule("m=1"), torch.ones(1, 2)).result().tolist() == [[2, 2]]
