"""Runs an emitted module in Triton's interpreter, on CPU tensors.

`TRITON_INTERPRET=1` must be set before Triton is imported, and then nothing can be compiled. Instead this
patches Triton's language for the length of one launch, as the interpreter itself does, and mends where
the interpreter differs from a GPU: it rounds short floats wrongly, ignores the declared types of scalars, and
runs loops over Python integers. While it runs, no other thread may have Triton compile a kernel.
"""

from __future__ import annotations

import ctypes
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction

from tilec.errors import FailedAssertion
from tilec.ir import BF16, E4M3, E5M2
from tilec.ir.functions import convert, torch_dtype

LANGUAGE_LOCK = threading.RLock()

_SCALARS = {tl.int32: np.int32, tl.int64: np.int64, tl.float32: np.float32}
_AS_BITS = {tl.bfloat16: BF16, tl.float8e4nv: E4M3, tl.float8e5: E5M2}  # NumPy has no such types


def interpreted(module: ModuleType, kernels: Sequence[str]) -> Callable[..., Any]:
    """The module's `launch`, with its kernels interpreted. The module itself is left as it is."""
    names = {
        **vars(module),
        "range": _range,
        "aligned": lambda pointer, size: pointer,
        "pinned": lambda vector: vector,
        "opaque": lambda tile: tile,
        "fmod": lambda a, b: a % b,  # exact in the interpreter, which has no libdevice
        "opaque_to_old_ptxas": lambda tile: tile,
        "overlap_launch": lambda: None,
        "scheduling_barrier": lambda: None,
        "is_first_thread": lambda: True,
        "reduce_max": partial(_reduce, np.max),
        "reduce_min": partial(_reduce, np.min),
    }
    for name in kernels:
        names[name] = _Kernel(_rebound(names[name].fn, names))
    return _rebound(module.launch, {**names, "range": range})


def _rebound(function: Any, names: dict[str, Any]) -> FunctionType:
    copy = FunctionType(function.__code__, names, function.__name__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    return copy


class _Kernel:
    def __init__(self, function: FunctionType) -> None:
        self.function = InterpretedFunction(function)
        self.types = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*arguments: Any, **options: Any) -> None:
            with LANGUAGE_LOCK, _patched_language(), np.errstate(all="ignore"), torch.no_grad():
                typed = [
                    _scalar(a, t) if isinstance(t, tl.dtype) else a for a, t in zip(arguments, self.types, strict=True)
                ]
                _run(self.function.rewrite(), grid[0], typed, self.types)

        return launch


def _run(function: Callable[..., None], blocks: int, arguments: list[Any], types: list[Any]) -> None:
    """Triton's own executor would copy each tensor's storage out and back, which CPU tensors do not need."""
    values = [a if t is tl.constexpr else interpreter._implicit_cvt(a) for a, t in zip(arguments, types, strict=True)]
    builder = interpreter.interpreter_builder
    builder.set_grid_dim(blocks, 1, 1)
    for block in range(blocks):
        builder.set_grid_idx(block, 0, 0)
        function(*values)


def _scalar(number: float, dtype: tl.dtype) -> tl.tensor:
    return tl.tensor(TensorHandle(np.array([number], dtype=_SCALARS[dtype]), dtype), dtype)


def _range(*bounds: Any, **options: Any) -> Iterator[tl.tensor]:
    wide = any(isinstance(bound, tl.tensor) and bound.dtype == tl.int64 for bound in bounds)
    return (_scalar(index, tl.int64 if wide else tl.int32) for index in range(*bounds))


def _reduce(function: Callable[..., Any], tile: tl.tensor, axis: int) -> tl.tensor:
    """The interpreter would run a combining function of ours once for each element."""
    data = function(tile.handle.data, axis=axis)
    kind = tl.block_type(tile.dtype, list(data.shape)) if data.shape else tile.dtype
    return tl.tensor(TensorHandle(np.atleast_1d(data), tile.dtype), kind)


def _scan(tiles: tuple[tl.tensor, ...], axis: int, combine: Any, reverse: bool = False) -> tuple[tl.tensor, ...]:
    """Likewise. This runs it on whole tiles, once for each doubling of the distance."""

    def wrapped(arrays: list[Any]) -> list[tl.tensor]:
        return [tl.tensor(TensorHandle(array, tile.dtype), tile.type) for array, tile in zip(arrays, tiles)]

    flips = (axis,) * reverse
    arrays = [np.flip(tile.handle.data, flips) for tile in tiles]
    positions = np.indices(arrays[0].shape)[axis]
    for bit in range((arrays[0].shape[axis] - 1).bit_length()):
        combined = combine(*wrapped([np.roll(array, 1 << bit, axis) for array in arrays]), *wrapped(arrays))
        arrays = [np.where(positions >> bit, new.handle.data, old) for new, old in zip(combined, arrays, strict=True)]
    return tuple(wrapped([np.flip(array, flips).copy() for array in arrays]))


def _assert(condition: tl.tensor, text: str) -> None:
    if not condition.handle.data.all():
        raise FailedAssertion(f"an assertion failed: {text}")


def _widened(handle: TensorHandle) -> TensorHandle:
    if not (dtype := _AS_BITS.get(handle.dtype.scalar)):
        return handle
    bits = torch.from_numpy(handle.data.astype(f"i{dtype.itemsize}"))
    return TensorHandle(bits.view(torch_dtype(dtype)).float().numpy(), tl.float32)


def _rounded(data: Any, kind: tl.dtype) -> TensorHandle:
    dtype = _AS_BITS[kind]
    rounded = convert(torch.from_numpy(np.array(data, dtype=np.float32)), dtype)
    bits = rounded.view(torch.int16 if dtype.itemsize == 2 else torch.int8)
    return TensorHandle(bits.numpy().view(f"u{dtype.itemsize}"), kind)


@cache
def _device_function(function: FunctionType) -> Callable[..., Any]:
    return InterpretedFunction(function).rewrite()  # type: ignore[no-any-return]


@contextmanager
def _patched_language() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    cast, dot, splat = builder.cast_impl, builder.create_dot, builder.create_splat

    def exact_splat(kind: Any, scalar: TensorHandle) -> TensorHandle:
        """The interpreter labels the result of a comparison with the type of its operands."""
        return splat(kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == np.bool_ else scalar)

    def exact_cast(source: TensorHandle, kind: Any) -> TensorHandle:
        wide = _widened(source)
        return _rounded(wide.data, kind.scalar) if kind.scalar in _AS_BITS else cast(wide, kind)

    atomic = builder.create_atomic_rmw

    def exact_atomic(op: Any, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle, *order: Any) -> Any:
        """The interpreter cannot add bf16, so those elements are loaded, added and stored one at a time."""
        if values.dtype.scalar != tl.bfloat16:
            return atomic(op, pointers, values, mask, *order)
        kept = mask.data.astype(bool)
        for address, term in zip(pointers.data[kept].tolist(), _widened(values).data[kept], strict=True):
            cell = ctypes.c_uint16.from_address(address)
            old = _widened(TensorHandle(np.array([cell.value], np.uint16), tl.bfloat16))
            cell.value = int(_rounded(old.data + term, tl.bfloat16).data[0])
        return values

    # Triton's own functions, such as `tl.sum`, reach the language through `tl.core`.
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        scope.set_attr(
            JITFunction, "__call__", lambda self, *args, **kwargs: _device_function(self.fn)(*args, **kwargs)
        )
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(tl, "range", _range)
        scope.set_attr(tl, "device_assert", _assert)
        scope.set_attr(tl, "associative_scan", _scan)
        scope.set_attr(builder, "create_splat", exact_splat)
        scope.set_attr(builder, "create_atomic_rmw", exact_atomic)
        scope.set_attr(builder, "cast_impl", exact_cast)
        scope.set_attr(builder, "create_fp_to_fp", lambda source, kind, rounding: exact_cast(source, kind))
        scope.set_attr(builder, "create_dot", lambda a, b, *rest: dot(_widened(a), _widened(b), *rest))
        scope.set_attr(builder, "get_bf16", lambda number: _rounded([number], tl.bfloat16))
        precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3")  # which stands for tf32 on AMD
        scope.set_attr(builder, "options", replace(builder.options, allowed_dot_input_precisions=precisions))
        yield
    finally:
        scope.restore()
