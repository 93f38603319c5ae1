"""Plain tensors, whose values lie at their address, and those that only torch's dispatcher can read."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch._C import _functorch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor


@lru_cache(maxsize=4096)
def _dense_strides(size: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(size, device="meta").stride()


def empty_on_gpu(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty` for the current device, in half the time. It skips the dispatcher, as torch.compile's code does."""
    return _empty_strided_cuda(size, _dense_strides(size), dtype)  # type: ignore[no-any-return]


def is_plain_type(kind: type) -> bool:
    """Whether it is Tensor, or a subclass such as Parameter that leaves every operator to torch."""
    return issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it stands for other values, as a DTensor, a fake tensor or a tensor inside vmap does."""
    return (
        not is_plain_type(type(tensor))
        or _functorch.is_functorch_wrapped_tensor(tensor)
        or _functorch.is_legacy_batchedtensor(tensor)
        or torch._is_functional_tensor(tensor)
        or tensor._is_zerotensor()
    )


def belongs_to_tracer(tensor: torch.Tensor) -> bool:
    """Such a tensor supports every operator, and its errors mean something to the tracer that made it."""
    return isinstance(tensor, FakeTensor | FunctionalTensor)


def has_null_storage(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() == tensor.storage_offset() * tensor.element_size()


def lacks_memory(tensor: torch.Tensor) -> bool:
    """True of a parameter whose storage FSDP has freed, for example."""
    try:
        return tensor.numel() > 0 and not tensor.is_meta and has_null_storage(tensor)
    except RuntimeError:  # it has no storage at all
        return True
