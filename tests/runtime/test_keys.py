"""The fast path gives what the slow path would, whatever was called before."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

import tilec as tc
from tests.runtime.samples import M, affine
from tilec.runtime import kernel as kernel_module
from tilec.runtime.arguments import constant_key


@dataclass(frozen=True)
class Settings:
    value: object


class Pair(NamedTuple):
    first: object


@tc.kernel
def cancel(x: tc.Tensor[M], constant: tc.Const):
    out = tc.empty([M], tc.f32)
    for m in tc.grid(tc.tiles(M)):
        out[m] = x[m] * constant[0][0] + 1 - x[m]
    return out


def test_constants_that_compare_equal_have_different_keys():
    numbers = [1, 1.0, True, 0, 0.0, -0.0, False]
    forms = [lambda v: v, lambda v: (v,), lambda v: ((2, v),), Settings, Pair, lambda v: (Settings(v),)]
    keys = [[constant_key(form(number)) for form, number in itertools.product(forms, numbers)] for _ in range(2)]
    assert len(set(keys[0])) == len(forms) * len(numbers) and keys[0] == keys[1]
    assert constant_key(float("nan")) == constant_key(float("nan"))


def test_a_type_inside_a_tuple_reaches_the_program():
    x = torch.tensor([2**30], dtype=torch.int32)  # adding 1 to it is exact as an integer, and lost as a float
    assert [cancel(x, ((one,),)).item() for one in (1, 1.0, 1)] == [1, 0, 1]


def freed(offset=0):
    x = torch.ones(offset + 6)[offset:].view(2, 3)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, 3)._neg_view(), "lazily negated"),
        (lambda: torch.ones(2, 3, dtype=torch.cfloat).conj(), "complex64"),
        (lambda: torch.ones(2, 3).to_sparse(), "sparse_coo"),
        (lambda: torch.ones(2, 3).to_sparse_csr(), "sparse_csr"),
        (lambda: torch.nested.nested_tensor([torch.ones(3), torch.ones(3)]), "nested"),
        (lambda: torch.nested.nested_tensor([torch.ones(3), torch.ones(3)], layout=torch.jagged), "nested"),
        (lambda: torch.quantize_per_tensor(torch.ones(2, 3), 1.0, 0, torch.qint8), "qint8"),
        (lambda: torch.masked.masked_tensor(torch.ones(2, 3), torch.ones(2, 3).bool()), "MaskedTensor"),
        (torch.nn.UninitializedParameter, "not initialised"),
        (freed, "has no memory"),
        (lambda: freed(offset=4), "has no memory"),
    ],
)
def test_a_tensor_that_is_not_its_memory_is_refused_after_a_good_call(make, message):
    affine(torch.ones(2, 3))
    with pytest.raises(tc.ArgumentError, match=f"`x` .*{message}"):
        affine(make())


def test_a_lazy_zero_is_read_as_zeros(device):
    affine(torch.ones(2, 3, device=device), shift=1)
    assert affine(torch._efficientzerotensor((2, 3), device=device), shift=1).unique().tolist() == [1]


def test_a_float_that_fails_a_requirement_is_the_same_error_each_time(device):
    @tc.kernel
    def fill(x: tc.Tensor[M], value: float):
        tc.require(value > 0)
        for m in tc.grid(tc.tiles(M)):
            x[m] = tc.zeros([m]) + value

    x = torch.zeros(3, device=device)
    fill(x, 1.0)
    with pytest.raises(tc.ArgumentError, match="requires value > 0"):
        fill(x, -1.0)
    assert x.tolist() == [1] * 3


def test_a_float_that_sets_a_size_is_part_of_the_key(monkeypatch):
    @tc.kernel
    def rows(x: tc.Tensor[M], fraction: float):
        return tc.empty([2, int(M * fraction)])

    seen, launcher = [], kernel_module.launcher
    monkeypatch.setattr(
        kernel_module, "launcher", lambda call, *rest: seen.append(call.named["fraction"]) or launcher(call, *rest)
    )
    assert [rows(torch.ones(8), fraction).shape[1] for fraction in (0.5, 0.375, 0.375)] == [4, 3, 3]
    assert seen == [0.5, 0.375]  # rows of 4 are aligned, and rows of 3 need another variant


def test_a_call_with_no_tensors_follows_the_default_device():
    @tc.kernel
    def make(length: int):
        return tc.empty([length])

    assert make(3).device.type == "cpu"
    with torch.device("meta"):
        assert make(3).is_meta
